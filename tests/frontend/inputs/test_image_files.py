"""What is in an image's file besides its pixels, and what decoding may cost."""

import contextlib
import io
import struct
import threading
import zlib
from unittest import mock

import numpy as np
import pytest
from PIL import Image, ImageOps, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from tercet import InvalidRequestError
from tercet.frontend.inputs.images import decoding
from tercet.frontend.inputs.vision import processor
from tests.frontend.inputs.test_images import PLAIN, noise, page_reader, picture, saved, seen, with_image

BAD_EXIF = [b"garbage!" * 4, b"II*\0\xff\xff\xff\x7f", b"MM\0*\0\0\0\x08\xff\xff\x01\x12", b"II+\0\x08\0\0\0"]


def chunk(kind, body, checksum=None):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", checksum or zlib.crc32(kind + body))


def segment(kind, body):
    return bytes([0xFF, kind]) + struct.pack(">H", len(body) + 2) + body


def turned(orientation):
    exif = Image.Exif()
    exif[Tag.Orientation] = orientation
    return exif


def tiff(*directories):
    """A file of images, each with its own tags. Pillow drops or checks some tags, so all are written under aliases."""
    aliases = {}
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for image, tags in directories:
            directory = TiffImagePlugin.ImageFileDirectory_v2()
            for tag, value in tags.items():
                alias = 65_535 - tag
                directory[alias] = value
                kind = directory.tagtype[alias]
                aliases[struct.pack("<HH", alias, kind)] = struct.pack("<HH", tag, kind)
            image.save(writer, "TIFF", tiffinfo=directory)
            writer.newFrame()
        data = file.getvalue()
    for alias, real in aliases.items():
        data = data.replace(alias, real)
    return data


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF"])
def test_every_orientation_equals_pillows(format):
    for orientation in range(1, 9):
        data = saved(picture(), format, exif=turned(orientation))
        assert np.array_equal(seen(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "1", "CMYK", "I;16"])
def test_strips_join_up(mode, monkeypatch):
    image = Image.fromarray(noise(50, 30, 4)).convert(mode)
    whole = seen(image)
    monkeypatch.setattr(decoding, "STRIP_PIXELS", 7 * 50)
    assert np.array_equal(seen(image), whole)


@pytest.mark.filterwarnings("ignore:.*EXIF", "ignore:Truncated")
def test_a_jpegs_bad_metadata_is_ignored():
    data = saved(picture(), "JPEG")
    bad = [segment(0xE1, b"Exif\0\0" + exif) for exif in BAD_EXIF]
    bad += [segment(0xE2, b"ICC_PROFILE\0"), segment(0xE2, b"MPF\0II*\0"), segment(0xED, b"Photoshop 3.0\x008BIM\1\1")]
    bad += [segment(0xE0, b"JFIF"), segment(0xEE, b"Adobe"), b"\xff\xe1\0\0"]
    for metadata in bad:
        assert np.array_equal(seen(data[:2] + metadata + data[2:]), Image.open(io.BytesIO(data)))


def test_an_orientation_holds_beside_bad_metadata():
    # An entry for the orientation, and one that claims the image's width is text.
    exif = (
        b"MM\0*\0\0\0\x08\0\2" + struct.pack(">HHI4s", 0x100, 2, 4, b"abc") + struct.pack(">HHIHH", 0x112, 3, 1, 6, 0)
    )
    xmp = b'http://ns.adobe.com/xap/1.0/\0<x tiff:Orientation="6"/>'
    data = saved(picture(), "JPEG")
    for metadata in (b"Exif\0\0" + exif + bytes(4), xmp):
        file = data[:2] + segment(0xE2, b"ICC_PROFILE\0") + segment(0xE1, metadata) + data[2:]
        assert np.array_equal(seen(file), np.rot90(seen(data), -1))
    png = saved(picture())
    file = png[:-12] + chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + xmp) + chunk(b"pHYs", b"") + png[-12:]
    assert np.array_equal(seen(file), np.rot90(noise(50, 30), -1))


@pytest.mark.filterwarnings("ignore:.*EXIF", "ignore:Truncated")
def test_a_pngs_bad_metadata_is_ignored():
    data, large = saved(picture()), zlib.compress(bytes(2 << 20))
    bad = [chunk(b"eXIf", exif) for exif in BAD_EXIF]
    bad += [chunk(kind, b"name\0\0" + large) for kind in (b"zTXt", b"iCCP")]
    bad += [chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + large), chunk(b"tEXt", b"Raw profile type exif\0\n\n\nzz")]
    bad += [chunk(b"tEXt", b"a\0b", checksum=1), chunk(b"gAMA", b""), chunk(b"iCCP", b"name\0\7")]
    bad += [chunk(b"tEXt", keyword + b"\0yes") for keyword in (b"transparency", b"interlace", b"bbox")]
    for metadata in bad:
        for place in (33, len(data) - 12):  # before and after the pixels
            assert np.array_equal(seen(data[:place] + metadata + data[place:]), noise(50, 30))


@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_other_formats_bad_metadata_is_ignored():
    for format in ("WEBP", "AVIF"):
        exif = Image.Exif()
        exif[Tag.Make] = "Camera"
        data = saved(picture(), format, exif=exif)
        assert data.count(b"MM\0*") == 1
        assert np.array_equal(seen(data.replace(b"MM\0*", b"????")), seen(data))
    for tags in (
        {Tag.XMLPacket: b"<x/>"},
        {Tag.XMLPacket: "text"},
        {Tag.XMLPacket: 5},
        {Tag.ExifOffset: -5},
        {Tag.ExifInteroperabilityOffset: 8},
    ):
        assert np.array_equal(seen(tiff((picture(), tags))), noise(50, 30))


def test_damaged_pixels_are_still_an_error():
    png, jpeg = saved(picture()), saved(picture(), "JPEG")
    for data in (png[:41] + bytes(20) + png[61:], png[:20], jpeg[:-400], jpeg[:30]):
        with pytest.raises(InvalidRequestError, match=r"cannot be read|damaged"):
            seen(data)


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "AVIF"])
def test_an_animation_is_refused_and_one_frame_is_not(format):
    with pytest.raises(InvalidRequestError, match="is an animation"):
        seen(saved(picture(), format, save_all=True, append_images=[picture().rotate(180)]))
    assert seen(saved(picture(), format, save_all=True)).shape == (30, 50, 3)


def test_a_second_page_is_refused():
    page, thumbnail = (picture(600, 400), {}), (picture(60, 40), {Tag.NewSubfileType: 1})
    for rest in ([page], [thumbnail, page], [(picture(300, 200), {})], [(picture(40, 60), {})], [thumbnail] * 64):
        with pytest.raises(InvalidRequestError, match="several pages"):
            seen(tiff(page, *rest), 10**6)
    with pytest.raises(InvalidRequestError, match="Only this file's thumbnail"):
        seen(tiff((picture(), {Tag.NewSubfileType: 1, Tag.SubIFDs: 8})))


def test_a_caller_may_choose_a_page():
    with Image.open(io.BytesIO(tiff((picture(), {}), (picture(9, 7), {})))) as pages:
        pages.seek(1)
        assert np.array_equal(seen(pages), noise(9, 7))


def test_thumbnails_pyramids_and_masks_are_not_pages():
    page, half = (picture(600, 400), {}), picture(300, 200)
    reduced, mask = (half, {Tag.NewSubfileType: 1}), (Image.new("1", (600, 400)), {Tag.NewSubfileType: 4})
    tiled = half, {Tag.TileWidth: 304, Tag.TileLength: 208}
    for others in ([reduced, mask], [(half, {Tag.SubfileType: 2})], [tiled], [(picture(160, 107), {})]):
        assert np.array_equal(seen(tiff(page, *others), 10**6), noise(600, 400))
    assert np.array_equal(seen(tiff(reduced, page), 10**6), noise(600, 400))
    photo = saved(picture(), "MPO", save_all=True, append_images=[picture(25, 15)])
    assert np.array_equal(seen(photo), seen(saved(picture(), "JPEG")))


def test_shapes_and_sizes_are_refused_from_the_header():
    def header(width, height):
        size = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0))
        return b"\x89PNG\r\n\x1a\n" + size + chunk(b"IDAT", b"")

    for data, cause in [
        (header(30_000_000, 1), "30,000,000 by 1 pixels; its aspect ratio may be at most 4,096"),
        (header(2, 8193), "aspect ratio"),
        (header(8945, 8945), "max_image_pixels is 80,000,000"),
        (tiff((picture(), {Tag.TileWidth: 16384, Tag.TileLength: 16384})), "its tiles have 268,435,456"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            seen(data, 80_000_000)
    assert seen(saved(picture(2, 8192)), 16_384).shape == (8192, 2, 3)
    assert seen(saved(picture(), "WEBP"), 2400).shape == (30, 50, 3)
    with pytest.raises(InvalidRequestError, match="for WEBP means 1,499"):
        seen(saved(picture(), "WEBP"), 2399)


def test_a_large_image_waits_for_memory_and_a_small_one_passes_it(monkeypatch):
    budget = decoding.MemoryBudget(100 * 100 * decoding.BYTES_PER_PIXEL)
    monkeypatch.setattr(processor, "DECODING_MEMORY", budget)
    engine, done = page_reader(model_type="nemotron_parse", decoder_prompt=[2]), []

    def prepare(side):
        done.append(engine.prepare(with_image(saved(picture(side, side))), PLAIN).image_size)

    waiting = threading.Event()
    real_wait = budget._changed.wait
    with mock.patch.object(budget._changed, "wait", lambda timeout: waiting.set() or real_wait(timeout)):
        with budget.reserve(80 * 100 * decoding.BYTES_PER_PIXEL):
            (large := threading.Thread(target=prepare, args=[200])).start()  # more than the whole budget
            assert waiting.wait(30)
            prepare(40)
            with contextlib.suppress(InvalidRequestError):  # a failure gives its share back
                engine.prepare(with_image(saved(picture(40, 40))[:-300]), PLAIN)
        large.join(30)
    assert done == [(40, 40), (200, 200)]
