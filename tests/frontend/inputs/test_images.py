import base64
import io

import cv2
import numpy as np
import pytest
import transformers
from PIL import Image

from tercet import CompletionOutput, EngineError, InvalidRequestError, RequestOutput, SamplingParams, document_blocks
from tercet.frontend.inputs.images import load_image
from tercet.frontend.inputs.vision import nemotron_parse
from tests.checkpoints import tiny_tokenizer
from tests.frontend.scripted import scripted_engine, tokenizer_named

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMALL_TILES = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
PLAIN = SamplingParams()
ODD_SIZES = [(1, 1), (40, 1), (40, 3), (3, 40), (3, 3), (7, 9)]


def noise(width, height, channels=3):
    return np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8)


def picture(width=50, height=30):
    return Image.fromarray(noise(width, height))


def saved(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def seen(source, max_pixels=10_000, allow_paths=True):
    return np.asarray(load_image(source, max_pixels, allow_paths))


def with_image(image, text=""):
    return {"prompt": text, "multi_modal_data": {"image": image}}


def chat_about(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": content}]


def test_every_kind_of_source_gives_the_same_pixels(tmp_path):
    data, path = saved(picture()), tmp_path / "é.png"
    path.write_bytes(data)
    urls = ["data:image/png;base64," + encode(data).decode() for encode in (base64.b64encode, base64.encodebytes)]
    for source in (picture(), data, path, str(path), *urls, urls[0].rstrip("=")):
        assert np.array_equal(seen(source), noise(50, 30))
    with pytest.raises(InvalidRequestError, match="must be a data URL"):
        seen(str(path), allow_paths=False)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "L"])
def test_clear_pixels_are_white(mode):
    grey = noise(20, 20, 1)[..., 0]
    clear = grey == grey[0, 0] if mode == "L" else grey < 100
    image, options = Image.fromarray(grey).convert(mode), {}
    if mode == "P":
        options["transparency"] = bytes([0] * 100 + [255] * 156)
    elif mode == "L":
        options["transparency"] = int(grey[0, 0])
    else:
        image.putalpha(Image.fromarray(np.where(clear, 0, 255).astype(np.uint8)))
    assert np.array_equal(seen(saved(image, **options)), np.dstack([np.where(clear, 255, grey)] * 3))


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6  # turn a quarter clockwise to view
    assert np.array_equal(seen(saved(picture(), exif=exif)), np.rot90(noise(50, 30), -1))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bits_are_scaled_not_clipped(format):
    grey = noise(20, 20, 1)
    deep = Image.fromarray(grey[..., 0].astype(np.uint16) * 257)
    assert np.array_equal(seen(saved(deep, format)), np.dstack([grey] * 3))


def test_cmyk_keeps_its_colours():
    orange = Image.new("RGB", (16, 16), (240, 120, 0))
    assert np.abs(seen(saved(orange.convert("CMYK"), "JPEG")) - np.array([240, 120, 0])).max() < 4


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "damaged"),
        (b"%PDF-1.7", "is a PDF"),
        (b"%!PS-Adobe", "none of PNG"),
        (saved(picture(), "EPS"), "none of PNG"),
        (saved(picture())[:-300], "truncated"),
        (saved(Image.new("1", (4000, 4000))), "4,000 by 4,000 pixels; max_image_pixels is 10,000"),
        (Image.new("RGB", (0, 0)), "0 by 0"),
        ("data:image/png,abc", "must begin like"),
        ("data:image/png;base64,é", "cannot be read"),
        ("https://example.invalid/a.png", "not fetched"),
        ("missing.png", "No such file"),
        (5, "must be a Pillow image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_images_name_their_cause(source, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        seen(source)


def smolvlm(options=SMALL_TILES):
    image_token_id = tokenizer_named(SMOLVLM).convert_tokens_to_ids("<image>")
    info = {"image_shape": (3, 32, 32), "image_tokens": 64, "image_token_id": image_token_id, "max_images": 2}
    info["model_type"] = "idefics3"
    return scripted_engine(SMOLVLM, model=SMOLVLM, mm_processor_kwargs=options, max_model_len=8192, **info)[0]


@pytest.mark.parametrize("options", [SMALL_TILES, SMALL_TILES | {"do_image_splitting": False}])
def test_tiles_and_ids_equal_those_of_the_idefics3_processor(options):
    engine, processor = smolvlm(options), transformers.AutoProcessor.from_pretrained(SMOLVLM)
    chats = [[picture(*size), "What is it?"] for size in ODD_SIZES]
    for parts in [*chats, ["Compare ", picture(200, 90), "\n and ", picture(60, 300)]]:
        images = [part for part in parts if not isinstance(part, str)]
        text = processor.apply_chat_template(chat_about(*parts), add_generation_prompt=True)
        expected = processor(text=text, images=images, **options)
        prepared = engine.prepare_chat(chat_about(*parts), PLAIN)
        assert prepared.prompt_token_ids == expected["input_ids"][0]
        assert b"".join(prepared.request.images) == np.asarray(expected["pixel_values"], "<f4").tobytes()
        for prompt in (text, engine.tokenize(text), prepared.prompt_token_ids):
            key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
            assert (
                engine.prepare({key: prompt, "multi_modal_data": {"image": images}}, PLAIN).request == prepared.request
            )


def test_a_typed_image_token_is_text():
    engine = smolvlm()

    def marks(*parts):
        return engine.prepare_chat(chat_about(*parts), PLAIN).prompt_token_ids.count(engine.info.image_token_id)

    assert marks("What does <image> mean in SVG?") == 0
    assert marks("<image>" * 64, picture()) == marks(picture()) > 0


def test_image_limits():
    engine = smolvlm()
    for prompt, params, cause in [
        (with_image([picture()] * 3, "<image>" * 3), PLAIN, "limit_mm_per_prompt allows 2"),
        (with_image(picture(), "No place"), PLAIN, "1 images and 0 of <image>"),
        ("<image>", PLAIN, "0 images and 1 of <image>"),
        (with_image(picture(), "<image>"), SamplingParams(truncate_prompt_tokens=70), "would cut an image"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            engine.prepare(prompt, params)
    with pytest.raises(EngineError, match="no argument 'tiles'"):
        smolvlm({"tiles": 4})


def page_reader(tokenizer="tiny-encoder", **info):
    usual = {"encoder": "image", "image_shape": (3, 64, 48), "image_tokens": 5, "max_images": 1, "decoder_prompt": [2]}
    return scripted_engine(tokenizer, **usual | info)[0]


@pytest.mark.parametrize("kind", ["ViTImageProcessorPil", "DonutImageProcessorPil"])
def test_tiny_and_narrow_images_are_resized_or_refused(kind, tmp_path):
    processor = getattr(transformers, kind)(size={"height": 64, "width": 48})
    processor.save_pretrained(tmp_path)
    engine = page_reader(model=str(tmp_path))
    for size in [*ODD_SIZES, (300, 200)]:
        red = Image.new("RGB", size, "red")
        [pixels] = engine.prepare(with_image(red), PLAIN).request.images
        assert np.frombuffer(pixels, "<f4").reshape(3, 64, 48)[:, 31, 23].tolist() == [1, -1, -1]
    if "Donut" in kind:
        for width in (500, 50_000):
            with pytest.raises(InvalidRequestError, match=f"{width:,} by 1"):
                engine.prepare(with_image(picture(width, 1)), PLAIN)


@pytest.mark.parametrize("size", [(2480, 3508), (3296, 4096), (3000, 1000), (1649, 2049), (1024, 1280), (9000, 3)])
def test_nemotron_pixels_agree_with_opencv(size):
    page = noise(*size)
    width, height = size
    if height > 2048:
        width, height = int(2048 * (size[0] / size[1])), 2048
    if width > 1648:
        width, height = 1648, max(1, int(1648 / (size[0] / size[1])))
    top, left = (2048 - height) // 2, (1648 - width) // 2
    expected = np.full((2048, 1648, 3), 255, np.uint8)
    expected[top : top + height, left : left + width] = cv2.resize(
        page, (width, height), interpolation=cv2.INTER_LINEAR
    )
    pixels = nemotron_parse.pixels(page, (1648, 2048)).transpose(1, 2, 0)
    restored = (pixels * (0.26862954, 0.26130258, 0.27577711) + (0.48145466, 0.4578275, 0.40821073)) * 255
    assert np.abs(restored - expected).max() < 1e-3


def test_nemotron_prompts_become_the_standard_ids():
    tokenizer = tiny_tokenizer("<s> $A </s>", chat_template="unused")
    controls = ["<predict_bbox>", "<predict_classes>", "<output_markdown>"]
    tokenizer.add_tokens(controls)
    standard = [2, 0, *tokenizer.convert_tokens_to_ids(controls)]
    engine = page_reader(tokenizer, model_type="nemotron_parse", decoder_prompt=standard)
    for text in ("", " ", "</s><s>" + "".join(controls), "".join(controls) + "\n"):
        assert engine.prepare(with_image(picture(), text), PLAIN).prompt_token_ids == standard
        assert engine.prepare_chat(chat_about(text, picture()), PLAIN).prompt_token_ids == standard
    assert engine.prepare_chat(chat_about(picture()), PLAIN).prompt_token_ids == standard
    both = {"encoder_prompt": with_image(picture()), "decoder_prompt": "</s><s>" + controls[0]}
    assert engine.prepare(both, PLAIN).prompt_token_ids == standard[:3]


def test_blocks_lie_in_the_pixels_of_the_page():
    text = (
        "<x_0.25><y_0.375># A <b> title<tbc><x_0.75><y_0.5><class_Title>\n\n"
        "<x_0.0><y_0.0>a\nb<x_1.0><y_1.0><class_List-item><x_0.1><y_0.1>cut off"
    )
    result = RequestOutput("", "", [], None, None, 0, [CompletionOutput(0, text, [])], True)
    result.image_size, result.model_image_size = (3296, 2048), (1648, 2048)  # halved, with 512 rows of margin above
    assert [(block.kind, block.box, block.text) for block in document_blocks(result)] == [
        ("Title", (824, 512, 2472, 1024), "# A <b> title"),
        ("List-item", (0, 0, 3296, 2048), "a\nb"),
    ]
