"""`Client`: token ids straight to a core, blocking or async."""

import asyncio
import contextlib
import itertools
import queue
import struct
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, Self

from msgspec import Struct, ValidationError, convert
from msgspec.structs import asdict

from tercet.core.client.connection import Connection
from tercet.core.protocol.controls import FIRST_VERSION, ResetPrefixCache
from tercet.core.protocol.errors import InvalidRequestError, TercetError
from tercet.core.protocol.messages import (
    Adapter,
    Ended,
    FinishReason,
    Pooling,
    PoolingTask,
    Request,
    Stats,
    TokenLogprobs,
)
from tercet.core.protocol.params import SamplingParams, TokenParams
from tercet.core.transport.processes import refuse_fork
from tercet.core.wording import describe


class Tokens(Struct):
    """One of a request's sequences: all of it in a result, and what is new in a stream."""

    index: int
    token_ids: list[int] = []
    logprobs: list[float] = []
    top_logprobs: list[TokenLogprobs] = []  # if `logprobs` was set
    finish_reason: FinishReason | None = None
    stop_reason: int | None = None
    score: float | None = None  # a beam's
    # Only in a result: the experts of all tokens but the last, the prompt's too, as `info.routed_experts` says.
    routed_experts: bytes = b""


class TokenResult(Struct):
    outputs: list[Tokens] = []
    prompt_logprobs: list[TokenLogprobs] = []  # from the prompt's second token on
    num_cached_tokens: int = 0
    weight_version: str = FIRST_VERSION  # the last that it ran on


class Client:
    """Needs only pyzmq and msgspec. It may be shared between threads and event loops.

    `prompt` is the encoder's input if the model has a text encoder, and otherwise the decoder's.
    The options of a call are `decoder_prompt`, `images`, `priority`, `cache_salt` and `adapter`,
    which is a name in `lora_modules`. Leaving a call early aborts its request.
    """

    def __init__(self, endpoint: str, *, keys: str | None = None, timeout: float = 10.0) -> None:
        self._connection = Connection(endpoint, keys=keys, timeout=timeout)
        self.info = self._connection.info
        self._ids = itertools.count()
        self._close = weakref.finalize(self, self._connection.close)

    def generate(self, prompt: Sequence[int], params: SamplingParams | None = None, **options: Any) -> TokenResult:
        call = _Call(self, prompt, params, **options)
        for _ in call:
            pass
        return call.result()

    async def agenerate(
        self, prompt: Sequence[int], params: SamplingParams | None = None, **options: Any
    ) -> TokenResult:
        call = _Call(self, prompt, params, **options)
        async for _ in call:
            pass
        return call.result()

    def stream(self, prompt: Sequence[int], params: SamplingParams | None = None, **options: Any) -> Iterator[Tokens]:
        """Every token as it comes, and then each sequence's end.

        With `best_of`, all the samples are streamed.
        """
        return iter(_Call(self, prompt, params, **options))

    def astream(
        self, prompt: Sequence[int], params: SamplingParams | None = None, **options: Any
    ) -> AsyncIterator[Tokens]:
        return aiter(_Call(self, prompt, params, **options))

    def pool(self, prompt: Sequence[int], task: PoolingTask = "embed", **options: Any) -> list[float]:
        """An embedding, or a classifier's scores.

        It takes `priority`, `cache_salt` and the fields of `Pooling`.
        """
        call = _Call.for_vector(self, prompt, task, **options)
        for _ in call:
            pass
        return call.vector

    async def apool(self, prompt: Sequence[int], task: PoolingTask = "embed", **options: Any) -> list[float]:
        call = _Call.for_vector(self, prompt, task, **options)
        async for _ in call:
            pass
        return call.vector

    def stats(self) -> Stats:
        return self._connection.stats().result()

    async def astats(self) -> Stats:
        return await asyncio.wrap_future(self._connection.stats())

    def subscribe(self, callback: Callable[[Stats], object]) -> Callable[[], None]:
        """Call back, on another thread, with every step's statistics until the function returned is called."""
        return self._connection.subscribe(callback)

    def reset_prefix_cache(self) -> None:
        """Make the core forget the prompts and images that it has cached, for all of its clients."""
        self._connection.control(ResetPrefixCache()).result()

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _checked_token_params(params: SamplingParams) -> SamplingParams:
    params = params.checked()
    unset = asdict(SamplingParams())
    for name, value in asdict(params).items():
        if name not in TokenParams.__struct_fields__ and value != unset[name]:
            raise InvalidRequestError(f"{name} needs a tokenizer, and a Client has none. Use LLM.connect.")
    return params


class _Call:
    """One request. It is sent when iteration begins."""

    def __init__(
        self,
        client: Client,
        prompt: Sequence[int],
        params: SamplingParams | None,
        *,
        decoder_prompt: Sequence[int] = (),
        images: Sequence[bytes] = (),
        priority: int = 0,
        cache_salt: str = "",
        adapter: str | None = None,
    ) -> None:
        self._client = client  # so that it is not collected, and closed, under a stream
        self._connection = client._connection
        params = _checked_token_params(params or SamplingParams())
        self._request = Request(
            id=next(client._ids),
            prompt_token_ids=list(prompt),
            params=params.for_core(),
            images=list(images),
            priority=priority,
            cache_salt=cache_salt,
        )
        if client.info.encoder == "text":
            self._request.encoder_token_ids = self._request.prompt_token_ids
            self._request.prompt_token_ids = list(decoder_prompt)
        elif decoder_prompt:
            raise InvalidRequestError("decoder_prompt is for models with a text encoder.")
        if adapter is not None:
            self._request.adapter = Adapter(adapter)
        self._n = params.n
        self._whole = TokenResult()
        self._prompt_experts = b""
        self._experts: dict[int, list[bytes]] = {}  # by index
        self._sequences: dict[int, Tokens] = {}
        self._error: TercetError | None = None
        self._put: Callable[[Tokens | None], object]
        self.vector: list[float] = []

    @classmethod
    def for_vector(
        cls, client: Client, prompt: Sequence[int], task: str, priority: int = 0, cache_salt: str = "", **fields: Any
    ) -> Self:
        call = cls(client, prompt, None, priority=priority, cache_salt=cache_salt)
        call._request.params = None
        try:
            call._request.pooling = convert(fields | {"task": task}, Pooling)
        except ValidationError as error:
            raise InvalidRequestError(f"Bad pooling parameter: {describe(error)}") from None
        return call

    def __iter__(self) -> Iterator[Tokens]:
        inbox = queue.SimpleQueue[Tokens | None]()
        self._put = inbox.put
        with self._submitted():
            for item in iter(inbox.get, None):
                yield item
                refuse_fork(self._connection.pid)

    async def __aiter__(self) -> AsyncIterator[Tokens]:
        inbox = asyncio.Queue[Tokens | None]()
        loop = asyncio.get_running_loop()

        def put(item: Tokens | None) -> None:
            with contextlib.suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(inbox.put_nowait, item)

        self._put = put
        with self._submitted():
            while (item := await inbox.get()) is not None:
                yield item
                refuse_fork(self._connection.pid)

    def result(self) -> TokenResult:
        outputs = [self._sequences[index] for index in sorted(self._sequences)]
        for output in outputs:
            output.routed_experts = self._prompt_experts + b"".join(self._experts.get(output.index, ()))
        if len(outputs) > self._n:
            outputs = sorted(outputs, key=lambda output: -sum(output.logprobs))[: self._n]
        for index, output in enumerate(outputs):
            output.index = index
        self._whole.outputs = outputs
        return self._whole

    def on_start(self, num_cached_tokens: int) -> None:
        self._whole.num_cached_tokens = num_cached_tokens

    def on_version(self, weight_version: str) -> None:
        self._whole.weight_version = weight_version

    def on_prompt_logprobs(self, entries: list[TokenLogprobs]) -> None:
        self._whole.prompt_logprobs += entries

    def on_prompt_experts(self, values: bytes) -> None:
        self._prompt_experts = values

    def on_routed_experts(self, index: int, values: bytes) -> None:
        self._experts.setdefault(index, []).append(values)

    def on_token(self, index: int, token_id: int, logprob: float, details: TokenLogprobs | None) -> None:
        new = Tokens(index, [token_id], [logprob])
        if details is not None:
            new.top_logprobs.append(details)
        self._add(new)

    def on_sampler_state(self, index: int, state: float) -> None:
        pass

    def on_vector(self, values: bytes) -> None:
        self.vector = list(struct.unpack(f"<{len(values) // 4}f", values))

    def on_end(self, ended: Ended) -> None:
        self._add(Tokens(ended.index, [], [], [], ended.finish_reason, ended.stop_token_id, ended.score))

    def on_finish(self, error: TercetError | None) -> None:
        self._error = error
        self._put(None)

    def _add(self, new: Tokens) -> None:
        whole = self._sequences.setdefault(new.index, Tokens(new.index))
        whole.token_ids += new.token_ids
        whole.logprobs += new.logprobs
        whole.top_logprobs += new.top_logprobs
        whole.finish_reason = new.finish_reason
        whole.stop_reason = new.stop_reason
        whole.score = new.score
        self._put(new)

    @contextlib.contextmanager
    def _submitted(self) -> Iterator[None]:
        self._connection.submit(self._request, self)
        try:
            yield
        except BaseException:
            self._connection.abort(self._request.id)
            raise
        if self._error is not None:
            raise self._error
