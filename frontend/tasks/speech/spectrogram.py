"""Whisper's log-mel spectrogram, a window at a time. Its values are those that transformers gives for the whole."""

import functools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tercet.frontend.tasks.speech.audio import RATE, Samples

HOP, FRAME = 160, 400  # samples from one frame to the next, and in a frame
FRAME_RATE = RATE // HOP
HANN = np.hanning(FRAME + 1)[:-1].astype(np.float32)
LEAST_POWER = 1e-10
DYNAMIC_RANGE = 8.0  # powers of ten below the recording's peak
DECIBELS = 40  # in one unit of the model's input
BANDS, SMOOTHED_FRAMES = 8, 20
STEADY_DECIBELS = 4.0  # noise stays within 2.5, and speech rises by 5 or more even in noise that is twice as strong

Frames = NDArray[np.float32]  # [mel bins, frames]


class Spectrogram:
    """Its floor depends on the peak of the whole recording. So a long one is read twice, and never held whole."""

    def __init__(self, read: Callable[[], Iterator[Samples]], bins: int, window_frames: int) -> None:
        self._read, self._bins, self._window_frames = read, bins, window_frames
        self._num_samples = 0
        self._start, self._held = 0, np.zeros((bins, 0), np.float32)

    @property
    def seconds(self) -> float:
        return self._num_samples / RATE

    @property
    def num_frames(self) -> int:
        return self._num_samples // HOP

    @property
    def is_long(self) -> bool:
        return self._num_samples > self._window_frames * HOP

    def scan(self) -> Iterator[None]:
        """The first reading, which comes before all else. It yields after each window of a long recording."""
        peak = -np.inf
        for frames in _log_mels(self._counted(self._read()), self._bins, self._window_frames):
            peak = max(peak, frames.max(initial=peak))
            if self.is_long:
                yield
        self._floor = np.float32(peak - DYNAMIC_RANGE)
        self._unread = _log_mels(self._read(), self._bins, self._window_frames) if self.is_long else iter([frames])

    def window(self, start: int) -> Frames:
        """The model's input from the frame `start`, which lies in the last window or at its end."""
        held, self._start = self._held[:, start - self._start :], start
        while held.shape[1] < self._window_frames and (more := next(self._unread, None)) is not None:
            held = np.concatenate([held, (np.maximum(more, self._floor) + 4) / 4], axis=1)
        self._held, window = held, held[:, : self._window_frames]
        return np.pad(window, [(0, 0), (0, self._window_frames - window.shape[1])])

    def _counted(self, pieces: Iterable[Samples]) -> Iterator[Samples]:
        for piece in pieces:
            self._num_samples += len(piece)
            yield piece


def is_steady(frames: Frames) -> bool:
    """Whether no band of frequencies ever rises above its usual level: silence, hiss or hum, but not speech."""
    if np.ptp(frames) == 0:
        return True
    if frames.shape[1] < FRAME_RATE:  # one syllable could fill it
        return False
    inner = frames[:, 2:-2]  # a sound that is cut off clicks
    bands = np.stack([band.mean(0) for band in np.array_split(inner, BANDS)])
    levels = sliding_window_view(bands, SMOOTHED_FRAMES, axis=1).mean(2)
    return bool((levels.max(1) - np.median(levels, axis=1)).max() * DECIBELS < STEADY_DECIBELS)


def _log_mels(pieces: Iterable[Samples], bins: int, window_frames: int) -> Iterator[Frames]:
    """A recording that is shorter than a window is filled up with silence. Both ends are mirrored for half a frame."""
    blocks = _blocks(pieces, size := window_frames * HOP)
    first = next(blocks, np.zeros(0, np.float32))
    held = np.pad(np.pad(first, (0, size - len(first))), (FRAME // 2, 0), "reflect")
    for block in blocks:
        yield (frames := _log_mel(held, bins))
        held = np.concatenate([held[frames.shape[1] * HOP :], block])
    yield _log_mel(np.pad(held, (0, FRAME // 2), "reflect"), bins)[:, :-1]


def _blocks(pieces: Iterable[Samples], size: int) -> Iterator[Samples]:
    """The same samples, `size` at a time."""
    held, count = [], 0
    for piece in pieces:
        held.append(piece)
        count += len(piece)
        while count >= size:
            joined = np.concatenate(held)
            yield joined[:size]
            held, count = [joined[size:]], count - size
    if count:
        yield np.concatenate(held)


def _log_mel(samples: Samples, bins: int) -> Frames:
    frames = sliding_window_view(samples, FRAME)[::HOP]
    if not samples.any():
        return np.full((bins, len(frames)), np.log10(LEAST_POWER), np.float32)
    sounding = np.flatnonzero(frames.any(1))
    spectrum = np.fft.rfft(frames[sounding] * HANN)
    power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T)
    mel = np.zeros((bins, len(frames)), np.float32)
    # A filter covers few frequencies. A matrix product would wake BLAS's threads, to spin beside the model.
    mel[:, sounding] = [np.einsum("f,ft->t", weights, power[span]) for span, weights in _filters(bins)]
    return np.asarray(np.log10(np.maximum(mel, LEAST_POWER)))


@functools.cache
def _filters(bins: int) -> list[tuple[slice, NDArray[np.float32]]]:
    from transformers.audio_utils import mel_filter_bank

    bank = mel_filter_bank(FRAME // 2 + 1, bins, 0.0, RATE / 2, RATE, norm="slaney", mel_scale="slaney")
    filters = []
    for weights in bank.T.astype(np.float32):
        start = int(np.argmax(weights > 0))
        filters.append((span := slice(start, start + np.count_nonzero(weights)), weights[span]))
    return filters
