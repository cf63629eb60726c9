"""Many recordings at once, on threads: each spends most of its time waiting for the engine."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import os
from collections.abc import AsyncGenerator, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, TypeVar

from tercet.core.protocol.capacity import most_blocks, pool_size
from tercet.core.protocol.errors import TercetError
from tercet.core.protocol.params import SamplingParams
from tercet.frontend.engine.handle import Engine
from tercet.frontend.outputs import Segment, Transcription
from tercet.frontend.speech.options import Audio, SpeechOptions, check_audio_extra, check_sampling
from tercet.frontend.speech.tokens import SpeechTokens

if TYPE_CHECKING:
    from tercet.frontend.speech.transcriber import Transcriber

K = TypeVar("K")
CPUS_PER_READER = 4


class Speech:
    """A window takes several requests in turn. So only as many are begun as the KV pool can keep in between."""

    def __init__(self, engine: Engine) -> None:
        info, self._engine = engine.info, engine
        blocks = most_blocks(1, info.max_model_len, 1, info.image_tokens, info)
        self._room = max(1, min(info.max_num_seqs, pool_size(info) // blocks)) * engine.num_replicas
        self._threads = ThreadPoolExecutor(self._room, "tercet-speech")
        # Hours of sound take seconds to read. Here they wait for each other, and leave the model its threads and CPUs.
        self._readers = ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // CPUS_PER_READER), "tercet-audio")

    @functools.cached_property
    def _tokens(self) -> SpeechTokens:
        return SpeechTokens(self._engine)

    def open(self, audio: Audio, params: SamplingParams, options: SpeechOptions) -> Transcriber:
        """Raises `InvalidRequestError` for bad settings. The recording is not read yet."""
        from tercet.frontend.speech.transcriber import Transcriber  # and numpy, which would delay an engine's start

        transcriber = Transcriber(self._engine, self._tokens, audio, check_sampling(params), options)
        check_audio_extra()  # here it stops a batch, whose rows would otherwise each be recorded as failed
        return transcriber

    def run(self, transcribers: list[Transcriber]) -> list[Transcription]:
        """The results in order. The first failure ends them all."""
        with contextlib.closing(self.as_completed(enumerate(transcribers))) as ended:
            for index, outcome in ended:
                try:
                    outcome.result()
                except TercetError as error:
                    raise type(error)(f"Recording {index}: {error}") from None
        return [transcriber.result for transcriber in transcribers]

    def as_completed(
        self, transcribers: Iterable[tuple[K, Transcriber]]
    ) -> Generator[tuple[K, Future[Transcription]], None, None]:
        """Yields each one's key and outcome as it ends, reading only a little ahead. Leaving early aborts the rest."""
        unread = iter(transcribers)
        running: dict[Future[Transcription], tuple[K, Transcriber]] = {}
        try:
            while True:
                for key, transcriber in itertools.islice(unread, self._room - len(running)):
                    running[self._threads.submit(transcriber.finish)] = key, transcriber
                if not running:
                    return
                for ended in wait(running, return_when=FIRST_COMPLETED).done:
                    yield running.pop(ended)[0], ended
        finally:
            for _, transcriber in running.values():
                transcriber.abort()

    async def windows(self, transcriber: Transcriber) -> AsyncGenerator[list[Segment], None]:
        """As `Transcriber.windows`. Recordings take turns, a window at a time. Leaving early aborts it."""
        loop, steps, threads = asyncio.get_running_loop(), transcriber.steps(), self._threads
        try:
            while (step := await loop.run_in_executor(threads, next, steps, None)) is not None:
                if step == "reading":
                    threads = self._readers
                else:
                    threads = self._threads
                    yield step
        finally:
            transcriber.abort()
