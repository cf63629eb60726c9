"""A recording's file to samples of one channel at 16 kHz, a little at a time."""

import contextlib
import io
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.tasks.speech.options import Audio, check_audio_extra
from tercet.frontend.tasks.speech.track import Silence, Track

RATE = 16_000
RATES = range(1000, 768_001)
FORMATS = "WAV, MP3, M4A, MP4, AAC, FLAC, Ogg, WebM, Matroska, AIFF, CAF, AMR, WMA, AVI and MPEG"
# FFmpeg also reads playlists, which name other files and hosts, and has parsers for rare formats that few have audited.
FFMPEG_OPTIONS = {
    "format_whitelist": "wav,w64,mp3,mov,aac,flac,ogg,matroska,aiff,caf,amr,asf,avi,mpeg",
    "protocol_whitelist": "none",
    # As it opens a file, it would also decode a video's pictures.
    "codec_whitelist": "aac,mp2,mp3float,ac3,flac,opus,vorbis",
}
ARRAY_PIECE = 1 << 16

Samples = NDArray[np.float32]  # from -1 to 1


def read_samples(audio: Audio, max_seconds: float) -> Iterator[Samples]:
    check_audio_extra()
    import av

    try:
        frames = _array_frames(audio, max_seconds) if isinstance(audio, tuple) else _file_frames(audio, max_seconds)
        yield from _resampled(_within_limits(frames, max_seconds))
    except av.FFmpegError as error:
        raise InvalidRequestError(f"The recording is damaged, or is none of {FORMATS} ({error.strerror}).") from None
    except OSError as error:
        raise InvalidRequestError(f"The recording cannot be read: {error.strerror or error}.") from None


def _check_duration(seconds: float, limit: float, exact: bool = True) -> None:
    if seconds > limit:
        lasts = f"{seconds:,.0f}" if exact else f"over {limit:,g}"
        raise InvalidRequestError(
            f"The recording lasts {lasts} seconds, and max_audio_seconds is {limit:,g}. Cut it, or raise the limit."
        )


def _check_rate(rate: object) -> None:
    if not isinstance(rate, int | np.integer) or int(rate) not in RATES:
        raise InvalidRequestError(f"The sampling rate is {rate!r}, and must be from {RATES[0]:,} to {RATES[-1]:,}.")


def _open(audio: object) -> IO[bytes]:
    if isinstance(audio, bytes | bytearray | memoryview):
        return io.BytesIO(audio)
    if not isinstance(audio, str | os.PathLike):
        raise InvalidRequestError("A recording must be a file's path, its bytes, or a pair (samples, sampling rate).")
    if not os.path.isfile(path := os.path.expanduser(audio)):  # a pipe could not be read twice
        raise InvalidRequestError(f"There is no file {path[:200]!r}.")
    return open(path, "rb")


def _file_frames(audio: object, max_seconds: float) -> Iterator[Any]:
    import av

    with _open(audio) as file:
        if not file.read(1):
            raise InvalidRequestError("The recording's file is empty.")
        file.seek(0)
        # Before version 19, PyAV must be told to bear with tags that are not UTF-8. Since then it has no such option.
        tags: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
        with av.open(file, "r", container_options=FFMPEG_OPTIONS, **tags) as container:
            if not container.streams.audio:
                raise InvalidRequestError("The file has no sound.")
            _check_duration((container.duration or 0) / av.time_base, max_seconds)
            yield from Track(container, file).frames()


def _array_frames(audio: tuple[Any, ...], max_seconds: float) -> Iterator[Any]:
    import av

    samples: NDArray[Any] = np.zeros(0, int)
    with contextlib.suppress(ValueError, TypeError):
        samples = np.asarray(audio[0]) if len(audio) == 2 else samples
    if samples.dtype.kind != "f" or samples.ndim not in (1, 2):
        raise InvalidRequestError("A pair must be (samples, sampling rate), with an array of floats from -1 to 1.")
    _check_rate(rate := audio[1])
    if samples.ndim == 1 or len(samples) < samples.shape[1]:  # soundfile puts the channels last, and librosa first
        samples = np.atleast_2d(samples).T
    _check_duration(len(samples) / rate, max_seconds)
    for start in range(0, len(samples), ARRAY_PIECE):
        mono = samples[start : start + ARRAY_PIECE].mean(1, dtype=np.float32)
        frame = av.AudioFrame.from_ndarray(mono[None], "flt", "mono")
        frame.sample_rate = int(rate)
        yield frame


def _within_limits(frames: Iterable[Any], max_seconds: float) -> Iterator[Any]:
    """A header may lack the duration, as a browser's recording does, or be wrong."""
    seconds = 0.0
    for frame in frames:
        if isinstance(frame, Silence):
            seconds += frame.seconds
        else:
            _check_rate(frame.sample_rate)
            seconds += frame.samples / frame.sample_rate
        _check_duration(seconds, max_seconds, exact=False)
        yield frame


def _resampled(frames: Iterable[Any]) -> Iterator[Samples]:
    import av

    for form, run in itertools.groupby(frames, _form):
        if form is None:
            yield from _silence(sum(pause.seconds for pause in run))
            continue
        resampler = av.AudioResampler("flt", rate=RATE)
        for frame in itertools.chain(_joined(run), [None]):  # None asks for what it has held back
            for resampled in resampler.resample(frame):
                samples = resampled.to_ndarray().reshape(resampled.samples, -1)
                if not np.isfinite(samples).all():
                    raise InvalidRequestError("The recording has samples that are not finite numbers.")
                yield np.einsum("tc->t", samples) / samples.shape[1]  # `mean` is slow over so short an axis


def _joined(frames: Iterable[Any]) -> Iterator[Any]:
    """About a second at a time. A call to the resampler costs more than decoding a small frame does."""
    import av

    queue = av.AudioFifo()
    for frame in frames:
        frame.pts = None  # or the queue would insist that frames follow each other exactly
        queue.write(frame)
        if queue.samples >= frame.sample_rate:
            yield queue.read()
    if queue.samples:
        yield queue.read()


def _form(frame: Any) -> tuple[int, str, str] | None:
    """Files that were joined may change their form on the way. A pause has none."""
    if isinstance(frame, Silence):
        return None
    return frame.sample_rate, frame.format.name, frame.layout.name


def _silence(seconds: float) -> Iterator[Samples]:
    length = round(seconds * RATE)
    for start in range(0, length, ARRAY_PIECE):
        yield np.zeros(min(ARRAY_PIECE, length - start), np.float32)
