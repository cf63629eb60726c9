"""The handle on an engine that every door shares: prepare a request, submit it, read its stream."""

import contextlib
import dataclasses
import functools
import itertools
import queue
import secrets
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Self

from msgspec.structs import replace

from tercet.core.client.launch import CoreProcess
from tercet.core.config import EngineConfig
from tercet.core.protocol.errors import EngineError, InvalidRequestError, QueueFullError
from tercet.core.protocol.messages import Stats
from tercet.core.protocol.params import SamplingParams
from tercet.frontend.detokenizer import Vocabulary
from tercet.frontend.prompts import Messages, Prepared, Preparer, Prompt
from tercet.frontend.replicas import Replicas
from tercet.frontend.stream import Stream
from tercet.frontend.tokenizer import load_tokenizer

MAX_BYTES_IN_FLIGHT = 1 << 29  # of the requests that one call of `as_completed` holds


class Engine:
    """Every method may be called from any thread. Only `start`, `connect`, `close`, `as_completed` and those that
    tokenise take time; the others may run on an event loop. An engine that is collected closes.
    """

    def __init__(self, replicas: Replicas, tokenizer: Any, processor: str | None, trust_remote_code: bool) -> None:
        self.info = replicas.info
        self.num_replicas = len(replicas)
        self.tokenizer = tokenizer  # transformers'; None with skip_tokenizer_init
        self.vocabulary = None if tokenizer is None else Vocabulary(tokenizer)
        self._preparer = Preparer(self.info, tokenizer, processor or self.info.model, trust_remote_code)
        self.chat_template = self._preparer.chat_template  # empty if the model has none
        self._replicas = replicas
        self._streams: dict[str, Stream] = {}
        self._ids = map(f"{secrets.token_hex(4)}-{{}}".format, itertools.count())
        self._close = weakref.finalize(self, replicas.close)

    @classmethod
    def start(cls, config: EngineConfig) -> Self:
        """Start the processes and block until the model is loaded, or raise `EngineError` with the cause."""
        with contextlib.ExitStack() as undo:
            processes = []
            for replica in range(config.data_parallel_size):
                processes.append(CoreProcess(config, replica))
                undo.callback(processes[-1].close)
            tokenizer, failure = None, None
            if not config.skip_tokenizer_init:  # while the workers load
                name, revision = (config.tokenizer, None) if config.tokenizer else (config.model, config.revision)
                try:
                    tokenizer = load_tokenizer(name, revision, config.trust_remote_code)
                except EngineError as error:
                    failure = error
            for process in processes:
                process.wait_ready()  # first, because a worker says best what is wrong with a model
            if failure is not None:
                raise failure
            replicas = Replicas([process.endpoint for process in processes], processes)
            undo.callback(replicas.close)
            engine = cls(replicas, tokenizer, None, config.trust_remote_code)
            undo.pop_all()
        return engine

    @classmethod
    def connect(
        cls,
        endpoint: str,
        *,
        keys: str | None = None,
        tokenizer: str | None = None,
        trust_remote_code: bool = False,
        timeout: float = 10.0,
    ) -> Self:
        """Join a running core. `tokenizer` replaces the name that it gives, which may be a folder on its machine."""
        replicas = Replicas([endpoint], keys=keys, timeout=timeout)
        try:
            info = replicas.info
            name = tokenizer or info.tokenizer
            revision = info.revision if name == info.model else None
            loaded = load_tokenizer(name, revision, trust_remote_code) if name else None
            return cls(replicas, loaded, tokenizer, trust_remote_code)
        except BaseException:
            replicas.close()
            raise

    @property
    def error(self) -> EngineError | None:
        """Set for good once a core is lost or the engine is closed."""
        return self._replicas.error

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams,
        *,
        priority: int = 0,
        cache_salt: str = "",
        add_special_tokens: bool = True,
        allow_paths: bool = False,
    ) -> Prepared:
        """Tokenise, decode images, truncate and validate, or raise `InvalidRequestError`.

        An image is a Pillow image, bytes or a data URL. Only with `allow_paths` is any other string a file's path.
        """
        source = self._preparer.from_prompt(prompt, add_special_tokens)
        return self._preparer.prepare(source, params, priority, cache_salt, allow_paths)

    def prepare_chat(
        self,
        messages: Messages,
        params: SamplingParams,
        *,
        priority: int = 0,
        cache_salt: str = "",
        allow_paths: bool = False,
        **template_options: Any,
    ) -> Prepared:
        """As `prepare`, for OpenAI's messages as dicts. The `url` of an image part may be any image.

        The template's options are those of `Preparer.from_chat`.
        """
        source = self._preparer.from_chat(messages, **template_options)
        return self._preparer.prepare(source, params, priority, cache_salt, allow_paths)

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A text's ids, however many."""
        return self._preparer.tokenize(self._preparer.from_prompt(text, add_special_tokens))

    def tokenize_chat(self, messages: Messages, **template_options: Any) -> list[int]:
        return self._preparer.tokenize(self._preparer.from_chat(messages, **template_options))

    def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._preparer.detokenize(token_ids, skip_special_tokens)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a text, which may be part of a character. Empty without a tokenizer."""
        return b"" if self.vocabulary is None else self.vocabulary.bytes_of(token_id)

    def submit(self, prepared: Prepared, *, request_id: str | None = None) -> Stream:
        """Queue a request. If the queue is full, its stream raises `QueueFullError`.

        `request_id` names it in its outputs and for `abort`, and is refused if an unfinished request has it.
        """
        replica = self._replicas.choose(prepared.request)
        connection, streams = replica.connection, self._streams
        request = replace(prepared.request, id=connection.new_id())
        stream = Stream(
            next(self._ids) if request_id is None else request_id,
            dataclasses.replace(prepared, request=replace(request, images=[])),  # the pixels need not outlive this call
            self.vocabulary,
            functools.partial(connection.abort, request.id),
            replica.changed,
        )

        def forget(stream: Stream) -> None:
            replica.streams.discard(stream)
            if streams.get(stream.request_id) is stream:
                del streams[stream.request_id]

        if streams.setdefault(stream.request_id, stream) is not stream:
            raise InvalidRequestError(f"An unfinished request already has the id {request_id!r}.")
        replica.streams.add(stream)
        stream.add_done_callback(forget)
        try:
            connection.submit(request, stream)
        except BaseException:
            stream.abort()
            forget(stream)
            raise
        return stream

    def as_completed(self, requests: Iterable[Prepared]) -> Generator[tuple[int, Stream], None, None]:
        """Run any number of requests, reading only as far ahead as keeps the engine busy.

        Yields each one's place and its stream as it ends, failed or not. Leaving early aborts the rest.
        """
        unread = iter(requests)
        ended: queue.SimpleQueue[Stream] = queue.SimpleQueue()
        with Window(self, ended.put) as window:
            while not window.finished:
                if window.wants_more():
                    window.add(next(unread, None))
                    if ended.empty():
                        continue
                if (place := window.remove(stream := ended.get())) is not None:
                    yield place, stream

    def abort(self, request_id: str) -> None:
        """End a request. An id that is not open is ignored."""
        if stream := self._streams.get(request_id):
            stream.abort()

    def stats(self) -> Future[Stats]:
        """The statistics now, summed over the replicas: `.result()`, or `await asyncio.wrap_future(...)`."""
        return self._replicas.stats()

    def subscribe(self, callback: Callable[[Stats], object]) -> Callable[[], None]:
        """Call back on a connection's thread with every step's statistics, until the function returned is called."""
        return self._replicas.subscribe(callback)

    def close(self) -> None:
        """Fail the unfinished requests, and stop the processes that `start` began."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Window:
    """The requests that one caller has in flight: enough to keep the engine busy, and no more than its queue takes."""

    def __init__(self, engine: Engine, on_end: Callable[[Stream], object]) -> None:
        self._engine, self._on_end = engine, on_end
        self._room = min(4 * engine.info.max_num_seqs, engine.info.max_queued_requests) * engine.num_replicas
        self._places = itertools.count()
        self._running: dict[Stream, tuple[int, Prepared, bool]] = {}  # its place, and whether it was sent alone
        self._refused: deque[tuple[int, Prepared]] = deque()
        self._bytes = 0
        self._exhausted = False
        self._limit = self._room

    @property
    def finished(self) -> bool:
        return self._exhausted and not self._running

    def wants_more(self) -> bool:
        return not self._exhausted and len(self._running) < self._limit and self._bytes < MAX_BYTES_IN_FLIGHT

    def add(self, prepared: Prepared | None) -> None:
        """Submit the next request. None says that there are no more."""
        if prepared is None:
            self._exhausted = True
        else:
            self._bytes += prepared.num_bytes
            self._submit(next(self._places), prepared)

    def remove(self, stream: Stream) -> int | None:
        """Take a stream that has ended, and return its place, or None if it is to be tried again."""
        place, prepared, alone = self._running.pop(stream)
        retry = isinstance(stream.error, QueueFullError) and not alone
        if retry:  # the queue is full in bytes, or shared with other callers
            self._refused.append((place, prepared))
            self._limit = max(1, len(self._running))
        else:
            self._bytes -= prepared.num_bytes
            self._limit = min(self._limit + 1, self._room)
        while self._refused and len(self._running) < self._limit:
            self._submit(*self._refused.popleft())
        return None if retry else place

    def _submit(self, place: int, prepared: Prepared) -> None:
        stream = self._engine.submit(prepared)
        self._running[stream] = place, prepared, not self._running
        stream.add_done_callback(self._on_end)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for stream in self._running:
            stream.abort()
