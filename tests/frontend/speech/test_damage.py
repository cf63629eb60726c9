"""Files from which sound is missing, and whole files that could be taken for such."""

import io
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pytest

from tercet import InvalidRequestError
from tests.frontend.speech.recordings import RATE, babble, encoded
from tests.frontend.speech.test_audio import TONE, samples_of

SECONDS = 6
CODECS = {
    "wav": "pcm_s16le",
    "w64": "pcm_s16le",
    "aiff": "pcm_s16be",
    "caf": "pcm_s16le",
    "mp3": "libmp3lame",
    "avi": "libmp3lame",
    "asf": "libmp3lame",
    "flac": "flac",
    "ipod": "aac",
    "webm": "libopus",
    "ogg": "libopus",
}


@cache
def recording(format, live=False):
    return encoded(babble(SECONDS), format, CODECS[format], live=live)


def with_hole(data, fill):
    start, size = len(data) // 2, len(data) // 5
    return data[:start] + fill * size + data[start + size :]


def timed(starts, format="matroska", codec="pcm_s16le", video_codec=None, **options):
    """A second of the tone at each of these times."""
    with av.open(file := io.BytesIO(), "w", format, options=options) as container:
        sound = container.add_stream(codec, RATE, layout="mono")
        if video_codec:
            video = container.add_stream(video_codec, 1, width=16, height=16)
            for second in range(10):
                picture = av.VideoFrame(16, 16, "yuv420p")
                picture.pts = second
                container.mux(video.encode(picture))
            container.mux(video.encode(None))
        for start in starts:
            frame = av.AudioFrame.from_ndarray((TONE[None] * 2**15).astype(np.int16), "s16", "mono")
            frame.sample_rate, frame.pts, frame.time_base = RATE, start * RATE, Fraction(1, RATE)
            container.mux(sound.encode(frame))
        container.mux(sound.encode(None))
    return file.getvalue()


def sounding_seconds(audio):
    samples = samples_of(audio)
    return [start // RATE for start in range(0, len(samples) - RATE // 2, RATE) if samples[start:][:RATE].std() > 0.2]


@pytest.mark.parametrize("format", [name for name in CODECS if name != "ogg"])  # whose header has no length
def test_a_file_that_is_cut_is_refused(format):
    data = recording(format)
    assert len(samples_of(data)) / RATE == pytest.approx(SECONDS, abs=0.15)
    for damaged in (data[: len(data) * 2 // 3], with_hole(data, b"")):
        with pytest.raises(InvalidRequestError, match="damaged"):
            samples_of(damaged)


@pytest.mark.parametrize(
    ("format", "live"), [*((name, False) for name in ("mp3", "flac", "ipod", "webm", "ogg")), ("mp3", True)]
)
def test_a_file_with_a_stretch_of_zeros_is_refused(format, live):
    with pytest.raises(InvalidRequestError, match=r"damaged.* seconds"):
        samples_of(with_hole(recording(format, live), b"\0"))


def test_an_m4a_file_whose_index_comes_first_is_refused_when_cut():
    data = timed(range(6), "ipod", "aac", movflags="empty_moov", frag_duration="6000000")
    assert sounding_seconds(data) == list(range(6))
    with pytest.raises(InvalidRequestError, match=r"lasts about 6\.\d seconds, and only [23]\.\d are there"):
        samples_of(data[: len(data) // 2])


@pytest.mark.parametrize("format", ["wav", "mp3", "flac", "webm", "ogg"])
def test_a_file_that_was_streamed_is_whole(format):
    assert len(samples_of(recording(format, live=True))) / RATE == pytest.approx(SECONDS, abs=0.15)


@pytest.mark.parametrize("size", [0, 0x7FFF_0000, 0x7FFF_F000, 0x7FFF_FFFF, 0x8000_0000, 0xFFFF_FFFF], ids=hex)
def test_the_placeholder_in_a_piped_wav_file_is_no_length(size):
    data = bytearray(recording("wav"))
    place = data.index(b"data") + 4
    data[4:8] = min(size + place - 4, 0xFFFF_FFFF).to_bytes(4, "little")
    data[place : place + 4] = size.to_bytes(4, "little")
    assert len(samples_of(bytes(data), limit=10**6)) == SECONDS * RATE


def test_a_large_tag_between_two_files_is_no_hole():
    tag = b"ID3\4\0\0\0\1\0\0" + bytes(1 << 14)
    joined = recording("mp3") + tag + recording("mp3", live=True)
    assert len(samples_of(joined)) / RATE == pytest.approx(2 * SECONDS, abs=0.3)


@pytest.mark.parametrize(("format", "codec"), [("matroska", "flac"), ("matroska", "aac"), ("mp4", "aac")])
@pytest.mark.parametrize("video_codec", ["mpeg4", "libx264"])
def test_sound_that_begins_after_the_pictures_keeps_its_time(format, codec, video_codec):
    assert sounding_seconds(timed([3, 4], format, codec, video_codec=video_codec)) == [3, 4]


def test_times_follow_the_containers_clock():
    assert sounding_seconds(timed([0, 1, 14, 15, 20])) == [0, 1, 14, 15, 20]
    assert sounding_seconds(timed([7, 8, 10])) == [0, 1, 3]
    assert sounding_seconds(timed([3, 4], video_codec="mpeg4")) == [3, 4]  # so that subtitles fit the pictures
    with pytest.raises(InvalidRequestError, match="lasts over 60 seconds"):
        samples_of(timed([0, 10**6], live="1"))
