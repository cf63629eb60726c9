"""The handle on an engine that every entry point shares: prepare a request, submit it, read its stream."""

import contextlib
import dataclasses
import functools
import itertools
import secrets
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from tercet.checkpoints.files import hub_cache
from tercet.core.client.launchers import Launcher, LocalCores, RayCores, RunningCores
from tercet.core.config import EngineConfig
from tercet.core.protocol.controls import (
    Activity,
    Pause,
    PauseMode,
    ResetPrefixCache,
    Sleep,
    SleepLevel,
    SleepTag,
    Unpause,
    WakeUp,
)
from tercet.core.protocol.errors import EngineError, InvalidRequestError
from tercet.core.protocol.messages import Stats
from tercet.core.protocol.params import SamplingParams
from tercet.core.transport.processes import refuse_fork
from tercet.frontend.engine.control import Weights
from tercet.frontend.engine.detokenizer import Vocabulary
from tercet.frontend.engine.replicas import Replicas
from tercet.frontend.engine.stream import Stream
from tercet.frontend.inputs.adapters import AdapterChoice
from tercet.frontend.inputs.prompts import Messages, PreparedRequest, Preparer, Prompt
from tercet.frontend.inputs.tokenizer import load_tokenizer

T = TypeVar("T")


class Engine:
    """Every method may be called from any thread. An engine that is collected closes.

    Only `start`, `connect`, `close`, `save_weights` and those that tokenise take time. The
    others may run on an event loop.
    """

    def __init__(self, replicas: Replicas, tokenizer: Any, processor: str | None, trust_remote_code: bool) -> None:
        self.info = replicas.info
        self.num_replicas = len(replicas)
        self.tokenizer = tokenizer  # transformers'; None with skip_tokenizer_init
        self.vocabulary = None if tokenizer is None else Vocabulary(tokenizer)
        processor = processor or self.info.model
        self._preparer = Preparer(self.info, tokenizer, processor, trust_remote_code, replicas.launcher.adapter_store)
        self.chat_template = self._preparer.chat_template  # empty if the model has none
        self.template = self._preparer.template
        self.render_chat = self._preparer.from_chat
        self.text_encoder = self._preparer.text_encoder
        self.token_spans = self.text_encoder.spans
        self._replicas = replicas
        self._streams: dict[str, Stream] = {}
        self._id_prefix = secrets.token_hex(4)
        self._id_numbers = itertools.count()
        self._shared: dict[tuple[object, ...], Any] = {}
        self._sharing = threading.RLock()
        self._close = weakref.finalize(self, replicas.close)

    @classmethod
    def start(cls, config: EngineConfig) -> Self:
        """Start the processes and block until the model is loaded, or raise `EngineError` with the cause."""
        with hub_cache(config.download_dir), contextlib.ExitStack() as undo:
            launcher = _launch(config)
            undo.callback(launcher.close)
            tokenizer = None
            failure = None
            try:
                tokenizer = tokenizer_of(config)  # while the workers load
            except EngineError as error:
                failure = error
            replicas = Replicas(launcher, seed=config.seed)
            undo.callback(replicas.close)
            if failure is not None:  # only now, because a worker says best what is wrong with a model
                raise failure
            engine = cls(replicas, tokenizer, None, config.trust_remote_code)
            undo.pop_all()
        return engine

    @classmethod
    def connect(
        cls,
        endpoint: str | Sequence[str],
        *,
        keys: str | None = None,
        tokenizer: str | None = None,
        trust_remote_code: bool = False,
        timeout: float = 10.0,
    ) -> Self:
        """Join running cores. `tokenizer` replaces the name that they give, which may be a folder on their machine."""
        endpoints = [endpoint] if isinstance(endpoint, str) else endpoint
        replicas = Replicas(RunningCores(endpoints, keys), timeout)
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
        """Set for good once no core is left that could return, or the engine is closed."""
        return self._replicas.error

    @property
    def has_ready_replica(self) -> bool:
        """Whether, of several replicas, one was ready a moment ago."""
        return self._replicas.any_ready

    def shared(self, make: Callable[..., T], *arguments: object) -> T:
        """What `make(engine, *arguments)` gave the first time: a task's state for all its calls.

        It must not hold the engine, which would then outlive its last user.
        """
        self.refuse_fork()  # where the lock may be held for ever
        key = (make, *arguments)
        with self._sharing:
            if key not in self._shared:
                self._shared[key] = make(self, *arguments)
            made: T = self._shared[key]
        return made

    def refuse_fork(self) -> None:
        refuse_fork(self._replicas.pid)

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams,
        *,
        priority: int = 0,
        cache_salt: str = "",
        add_special_tokens: bool = True,
        allow_paths: bool = False,
        lora_request: AdapterChoice = None,
        stop_at_context: bool = False,
    ) -> PreparedRequest:
        """Tokenise, decode images, truncate and validate, or raise `InvalidRequestError`.

        An image is a Pillow image, bytes or a data URL. Only with `allow_paths` is any other string a file's path.
        With `stop_at_context`, a `max_tokens` that the context cannot hold is lowered, and not refused.
        """
        source = self._preparer.from_prompt(prompt, add_special_tokens)
        return self._preparer.prepare(source, params, priority, cache_salt, allow_paths, lora_request, stop_at_context)

    def prepare_chat(
        self,
        messages: Messages,
        params: SamplingParams,
        *,
        priority: int = 0,
        cache_salt: str = "",
        allow_paths: bool = False,
        lora_request: AdapterChoice = None,
        stop_at_context: bool = False,
        **template_options: Any,
    ) -> PreparedRequest:
        """As `prepare`, for OpenAI's messages as dicts. The `url` of an image part may be any image.

        The template's options are those of `Preparer.from_chat`.
        """
        source = self._preparer.from_chat(messages, **template_options)
        return self._preparer.prepare(source, params, priority, cache_salt, allow_paths, lora_request, stop_at_context)

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A text's ids, even if the model's context cannot hold them."""
        return self._preparer.tokenize(self._preparer.from_prompt(text, add_special_tokens))

    def tokenize_chat(self, messages: Messages, **template_options: Any) -> list[int]:
        return self._preparer.tokenize(self._preparer.from_chat(messages, **template_options))

    def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._preparer.detokenize(token_ids, skip_special_tokens)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a text, which may be part of a character. Empty without a tokenizer."""
        return b"" if self.vocabulary is None else self.vocabulary.bytes_of(token_id)

    def submit(
        self, prepared: PreparedRequest, *, request_id: str | None = None, wait_for_room: bool = False
    ) -> Stream:
        """Queue a request. If the queue is full, its stream raises `QueueFullError`.

        With `wait_for_room`, that happens only if other clients have filled the queue by themselves.

        `request_id` names it in its outputs and for `abort`, and is refused if an unfinished request has it.
        """
        self.refuse_fork()
        backlog = self._replicas.backlog
        streams = self._streams
        request = backlog.new_request(prepared)
        if request_id is None:
            request_id = f"{self._id_prefix}-{next(self._id_numbers)}"
        if request.images:  # the pixels end with the request, and its stream may be kept for longer
            prepared = dataclasses.replace(prepared, request=replace(request, images=[]))
        vocabulary = None if request.pooling else self.vocabulary
        abort = functools.partial(backlog.abort, request.id)
        stream = Stream(request_id, prepared, vocabulary, abort, self.info.routed_experts)

        def forget(stream: Stream) -> None:
            if streams.get(stream.request_id) is stream:
                del streams[stream.request_id]

        if streams.setdefault(stream.request_id, stream) is not stream:
            raise InvalidRequestError(f"An unfinished request already has the id {request_id!r}.")
        stream.add_done_callback(forget)
        try:
            backlog.submit(request, stream, wait_for_room)
        except BaseException:
            stream.abort()
            forget(stream)
            raise
        return stream

    def abort(self, request_id: str) -> None:
        """End a request. An id that is not open is ignored."""
        if stream := self._streams.get(request_id):
            stream.abort()

    def stats(self) -> Future[Stats]:
        """The statistics now, of each replica and summed: `.result()`, or `await asyncio.wrap_future(...)`."""
        return self._replicas.stats()

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_external: bool = True) -> Future[None]:
        """Done once every replica that is up, with all its workers, has forgotten what it had cached."""
        return self._replicas.control(ResetPrefixCache(bool(reset_running_requests), bool(reset_external)))

    @property
    def activity(self) -> Activity:
        """As this handle has left the engine. That of `stats` also shows what other clients have done."""
        return self._replicas.controller.activity

    def pause(self, mode: PauseMode = "abort", clear_cache: bool = True) -> Future[None]:
        return self._replicas.controller.perform(Pause(mode, clear_cache))

    def resume(self) -> Future[None]:
        return self._replicas.controller.perform(Unpause())

    def sleep(self, level: SleepLevel = 1, mode: PauseMode = "abort") -> Future[None]:
        return self._replicas.controller.perform(Sleep(level, mode))

    def wake_up(self, tags: list[SleepTag] | None = None) -> Future[None]:
        return self._replicas.controller.perform(WakeUp(tags))

    def save_weights(self, weights: Weights) -> Path:
        """Copy them to a folder for `load_saved_weights`."""
        return self._replicas.controller.save(weights)

    def new_weights_folder(self) -> Path:
        """An empty folder for `load_saved_weights`, for a caller or a worker that writes the files itself."""
        return self._replicas.controller.new_folder()

    def load_saved_weights(self, folder: Path, version: str | None = None, mode: PauseMode = "wait") -> Future[str]:
        """Whole or nothing. Gives the version's name. The engine deletes the folder once it has no use for it."""
        return self._replicas.controller.load(folder, self.info, version, mode)

    def subscribe(self, callback: Callable[[Stats], object]) -> Callable[[], None]:
        """Call back on another thread with every step's statistics, until the function returned is called."""
        return self._replicas.subscribe(callback)

    def close(self) -> None:
        """Fail the unfinished requests, and stop the processes that `start` began."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _launch(config: EngineConfig) -> Launcher:
    if config.data_parallel_backend == "ray":
        return RayCores(config)
    return LocalCores(config)


def tokenizer_of(config: EngineConfig) -> Any:
    if config.skip_tokenizer_init:
        return None
    if config.tokenizer:
        return load_tokenizer(config.tokenizer, None, config.trust_remote_code)
    return load_tokenizer(config.model, config.revision, config.trust_remote_code)
