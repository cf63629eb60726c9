"""From a file to the model's input."""

import io
import sys
import tracemalloc

import av
import numpy as np
import pytest
import transformers

from tercet import InvalidRequestError
from tercet.frontend.tasks.speech.audio import read_samples
from tercet.frontend.tasks.speech.spectrogram import Spectrogram, is_steady
from tests.frontend.speech.recordings import RATE, babble, encoded

TONE = (0.5 * np.sin(2 * np.pi * 440 * np.arange(RATE) / RATE)).astype(np.float32)


def samples_of(audio, limit=60):
    return np.concatenate(list(read_samples(audio, limit)))


def spectrogram_of(samples, bins=80, frames=3000):
    spectrogram = Spectrogram(lambda: iter(np.array_split(samples, 7)), bins, frames)
    list(spectrogram.scan())
    return spectrogram


def assert_is_the_tone(samples, seconds=1):
    assert abs(len(samples) / RATE - seconds) < 0.15 * seconds  # codecs pad
    middle = samples[-12_000:-4000]
    assert np.abs(np.fft.rfft(middle)).argmax() * 2 == 440 and middle.std() == pytest.approx(TONE.std(), rel=0.1)


@pytest.mark.parametrize(
    "form",
    [
        ("wav", "pcm_s16le", 8000, "mono"),
        ("wav", "pcm_u8", 11_025, "stereo"),
        ("wav", "pcm_s24le", 96_000, "7.1"),
        ("wav", "pcm_mulaw", 8000, "mono"),
        ("mp3", "libmp3lame", 44_100, "stereo"),
        ("ipod", "aac", 48_000, "stereo"),
        ("flac", "flac", 22_050, "5.1"),
        ("ipod", "alac", 44_100, "stereo"),
        ("adts", "aac", 32_000, "mono"),
        ("wav", "adpcm_ms", 22_050, "stereo"),
        ("ogg", "libopus", 48_000, "mono"),
        ("webm", "libopus", 48_000, "stereo", True),
        ("aiff", "pcm_s16be", 44_100, "mono"),
        ("mpeg", "mp2", 44_100, "stereo"),
        ("caf", "pcm_s16le", 44_100, "mono"),
        ("avi", "libmp3lame", 44_100, "mono"),
    ],
    ids=str,
)
def test_every_format_rate_and_layout_gives_the_same_sound(form):
    assert_is_the_tone(samples_of(encoded(TONE, *form)))


def test_a_tag_need_not_be_utf_8():
    wav = encoded(TONE, "wav", "pcm_s16le", 8000, "mono")
    assert b"Lavf" in wav  # the tag that names its writer
    assert_is_the_tone(samples_of(wav.replace(b"Lavf", b"Caf\xe9")))


def test_a_videos_sound_is_read():
    def video(with_sound):
        with av.open(file := io.BytesIO(), "w", "mp4") as container:
            pictures = container.add_stream("mpeg4", 1, width=16, height=16)
            if with_sound:
                sound, frame = container.add_stream("aac", RATE), av.AudioFrame.from_ndarray(TONE[None], "flt", "mono")
                frame.sample_rate, sound.codec_context.layout = RATE, "mono"
                container.mux([*sound.encode(frame), *sound.encode(None)])
            container.mux([*pictures.encode(av.VideoFrame(16, 16, "yuv420p")), *pictures.encode(None)])
        return file.getvalue()

    assert_is_the_tone(samples_of(video(with_sound=True)))
    with pytest.raises(InvalidRequestError, match="has no sound"):
        samples_of(video(with_sound=False))


def test_arrays_paths_and_files_that_were_joined_or_cut(tmp_path):
    (path := tmp_path / "no suffix").write_bytes(encoded(TONE))
    for audio in (path, str(path), (TONE, RATE), (np.stack([TONE] * 2), RATE), (np.stack([TONE] * 3, 1), RATE)):
        np.testing.assert_allclose(samples_of(audio), TONE, atol=1e-6)
    assert_is_the_tone(samples_of((np.repeat(TONE, 3).astype(np.float64), 3 * RATE)))
    first, second = (encoded(TONE, "mp3", "libmp3lame", *form) for form in [(44_100, "stereo"), (22_050, "mono")])
    assert_is_the_tone(samples_of(first + second[:-100]), seconds=2)


@pytest.mark.parametrize(
    ("audio", "cause"),
    [
        (b"", "is empty"),
        (b"Dear all,\n" * 100, "none of WAV"),
        (encoded(TONE)[:30], "damaged"),
        (encoded(TONE * np.nan), "not finite"),
        (encoded(TONE, rate=500), "sampling rate is 500"),
        ("missing.wav", "no file 'missing.wav'"),
        (TONE, "a pair"),
        ((TONE.astype(np.int16), RATE), "array of floats"),
        ((TONE, "fast"), "sampling rate is 'fast'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_recording_is_refused(audio, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        samples_of(audio)


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(encoded(TONE))
    with pytest.raises(InvalidRequestError, match="none of WAV"):
        samples_of(b"ffconcat version 1.0\nfile private.wav\n")


def test_the_duration_is_checked_before_decoding_and_again_if_the_header_lacks_it():
    for audio in (encoded(babble(3)), (babble(3), RATE)):
        with pytest.raises(InvalidRequestError, match="lasts 3 seconds, and max_audio_seconds is 2"):
            next(read_samples(audio, 2))
    with pytest.raises(InvalidRequestError, match="lasts over 2 seconds"):
        samples_of(encoded(babble(3), "webm", "libopus", 48_000, live=True), 2)


def test_a_missing_library_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InvalidRequestError, match=r"tercet\[audio\]"):
        samples_of(b"RIFF")


@pytest.mark.parametrize(("length", "bins"), [(9000, 80), (31_990, 128), (32_000, 80), (32_001, 80), (99_999, 80)])
def test_each_window_equals_that_part_of_transformers_spectrogram(length, bins):
    samples = babble(7)[:length] * np.linspace(1e-3, 1, length, dtype=np.float32)  # so the peak comes last
    whole = {"truncation": False, "padding": "longest"} if length > 2 * RATE else {}
    extractor = transformers.WhisperFeatureExtractor(bins, chunk_length=2)
    (expected,) = extractor(samples, sampling_rate=RATE, **whole).input_features
    spectrogram = spectrogram_of(samples, bins, 200)
    assert (spectrogram.seconds, spectrogram.is_long) == (length / RATE, bool(whole))
    for start in [start for start in (0, 36, 236, 436, 600) if start < spectrogram.num_frames]:
        padded = np.pad(expected, [(0, 0), (0, 200)])
        np.testing.assert_allclose(spectrogram.window(start), padded[:, start : start + 200], atol=2e-4)


def test_a_long_recording_is_never_held_whole():
    piece = babble(2)
    spectrogram_of(piece, frames=200)  # which imports what it needs
    tracemalloc.start()
    try:
        spectrogram = Spectrogram(lambda: (piece.copy() for _ in range(100)), 80, 200)
        list(spectrogram.scan())
        for start in range(0, spectrogram.num_frames, 200):
            window = spectrogram.window(start)
        assert tracemalloc.get_traced_memory()[1] < 100 * window.nbytes / 2
    finally:
        tracemalloc.stop()


def test_silence_hiss_and_hum_are_steady_but_a_faint_voice_is_not():
    hiss = np.random.default_rng(0).normal(0, 0.01, 10 * RATE).astype(np.float32)
    sounds = [0 * hiss, hiss, np.tile(TONE, 10) + hiss / 100, babble(10) / 1000, hiss + babble(10) / 5, TONE[:4000]]
    windows = [(each := spectrogram_of(sound)).window(0)[:, : each.num_frames] for sound in sounds]
    assert list(map(is_steady, windows)) == [True] * 3 + [False] * 3
