"""Sounds, and their files as recorders and editors write them."""

import io

import av
import numpy as np

RATE = 16_000


def babble(seconds, seed=0):
    """Noise in bursts, so that it is not taken for silence."""
    times = np.arange(int(seconds * RATE)) / RATE
    noise = np.random.default_rng(seed).normal(0, 0.05, len(times))
    return ((noise + 0.3 * np.sin(2000 * times * (1 + seed + times % 1))) * np.sin(4 * times) ** 4).astype(np.float32)


class _Pipe(io.BytesIO):
    def seekable(self):
        return False


def encoded(samples, format="wav", codec="pcm_f32le", rate=RATE, layout="mono", live=False):
    """A `live` file is written without going back, so its header lacks the duration."""
    file = _Pipe() if live else io.BytesIO()
    with av.open(file, "w", format, options={"live": "1"} if live and format == "webm" else {}) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(
            np.repeat(samples, stream.codec_context.layout.nb_channels)[None], "flt", layout
        )
        frame.sample_rate, frame.pts = RATE, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
