"""What every dialect turns a body into, and what their replies and errors have in common."""

import base64
import contextlib
import dataclasses
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from tercet.core.protocol.errors import EngineError, InvalidRequestError, QueueFullError, TercetError
from tercet.core.protocol.messages import EngineInfo
from tercet.core.protocol.params import SamplingParams, TokenParams
from tercet.frontend.api.framing import EVENTS, Framing
from tercet.frontend.engine.task import Task, run_requests
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.outputs import Logprob, Logprobs, RequestOutput

if TYPE_CHECKING:
    from tercet.frontend.api.served import ServedModel

T = TypeVar("T")

MIN_LOGPROB = -9999.0  # JSON has no -inf
MAX_PROMPTS = 2048
MAX_LOGPROBS = 1 << 20  # computed for one body: each is an object in memory until the reply is sent
MAX_REPLY_WEIGHT = 1 << 23  # the tokens and logprobs in a reply, which may give a prompt's once for each choice
PACKED = "tercet-1:"  # begins reasoning that a client holds for the server, and tells it from another server's


class Refusal(InvalidRequestError):
    """A bad request that has a status of its own, and perhaps the `code` and `param` that OpenAI gives it."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.openai_code, self.param = status, code, param


class ShortStream(NamedTuple):
    """A stream of named events that is complete without the engine."""

    events: Sequence[Any]


def status_of(error: TercetError, invalid: int = 400) -> int:
    """A request that fails as it runs would fail again, so it gets TGI's 424 and not a 500, which clients retry."""
    if isinstance(error, Refusal):
        return error.status
    if isinstance(error, InvalidRequestError):
        return invalid
    return {QueueFullError: 429, EngineError: 503}.get(type(error), 424)


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def packed_reasoning(text: str) -> str:
    """For a field that clients return unread, such as a thinking block's signature. It is encoded, and not secret."""
    return PACKED + base64.b64encode(text.encode()).decode()


def unpacked_reasoning(packed: Any) -> str:
    """Empty for whatever `packed_reasoning` did not make."""
    if isinstance(packed, str) and packed.startswith(PACKED):
        with contextlib.suppress(ValueError):
            return base64.b64decode(packed.removeprefix(PACKED), validate=True).decode()
    return ""


def floored(entry: Logprob) -> float:
    return max(entry.logprob, MIN_LOGPROB)


def best_first(entries: Logprobs) -> list[int]:
    return sorted(entries, key=lambda id_: entries[id_].rank)


class TextReply(NamedTuple):
    """A whole reply that is not JSON."""

    text: str
    media_type: str
    headers: dict[str, str]
    fields: dict[str, Any]  # which stand beside the text in a batch's record, where there are no headers


class Summary(NamedTuple):
    """What a batch counts of a result."""

    num_generated_tokens: int = 0
    truncated: bool = False  # an input was shortened
    cut_off: bool = False  # an output ran out of tokens
    met_the_limit: bool = False  # another `max_model_len` might have given another result


class Responder(ABC, Generic[T]):
    """The task for one body, and how its result becomes the reply. One that streams has `events` too."""

    terminator: ClassVar[bytes] = b""  # the last bytes of a stream
    framing: ClassVar[Framing] = EVENTS
    checks_as_it_runs: ClassVar[bool] = False  # until its first delta, the task may refuse its input

    stream = False
    held_bytes = 0  # of an upload that the task keeps while it runs

    @abstractmethod
    def task(self) -> Task[T]: ...

    @abstractmethod
    def response(self, result: T, /) -> Any:
        """The reply's body: whatever JSON can hold, or a `TextReply`."""

    def events(self, delta: Any) -> Sequence[Any]:
        """The stream's next events."""
        return []

    def gather(self, delta: Any) -> None:
        """For a whole reply that must see its task's deltas."""

    def last_events(self, result: T) -> Sequence[Any]:
        return []

    def ping_events(self) -> Sequence[Any]:
        """What shows that a silent stream is alive. If there are none, it gets a comment."""
        return []

    def failure_events(self, error: Any) -> Sequence[Any]:
        """The last events of a stream that has failed. `error` is the body of a whole reply."""
        return [error]

    def reply_weight(self, result: T) -> int:
        """The work of writing the reply, in tokens. A heavy one is written off the event loop."""
        return 0

    def delta_weight(self, delta: Any) -> int:
        return 0

    def log_counts(self) -> dict[str, Any] | None:
        """For the request's line in the log. With None, the line counts the tokens of its requests."""
        return None

    def summary(self, result: T, info: EngineInfo) -> Summary:
        return Summary()

    def flat_record(self, result: T) -> dict[str, Any]:
        """The fields of a batch's record in the format `flat`."""
        return dict(self.response(result))


class Endpoint(NamedTuple):
    """A route that runs a task."""

    paths: list[str]
    summary: str
    respond: Callable[["ServedModel", Any], Responder[Any]]  # takes the body's fields too
    body: type[Struct]
    read_form: Callable[[str, bytes], Any] | None = None  # for a multipart body, with its Content-Type
    task: str = "generate"  # what a model must be able to do for it, as `tasks_of` names that


class GenerationResponder(Responder[list[RequestOutput]]):
    """For prompts. A delta is that of the request whose place is its `index`."""

    def __init__(self, requests: list[PreparedRequest], stream: bool, prompt_copies: int) -> None:
        """The requests differ only in their prompts. The reply repeats each `prompt_copies` times."""
        self.stream = stream
        self.prompt_copies = prompt_copies
        params = requests[0].resolved
        self._logprobs_per_output_token = 0 if params.logprobs is None else params.logprobs + 1
        self._logprobs_per_prompt_token = 0 if params.prompt_logprobs is None else params.prompt_logprobs + 1
        self._outputs_begun: set[tuple[int, int]] = set()
        self.requests = self._within_limits(requests)

    def task(self) -> Task[list[RequestOutput]]:
        return run_requests(self.requests, self.stream)

    def reply_weight(self, result: list[RequestOutput]) -> int:
        return sum(map(self.delta_weight, result))

    def delta_weight(self, delta: RequestOutput) -> int:
        weight = 0
        for output in delta.outputs:
            weight += len(output.token_ids) * (1 + self._logprobs_per_output_token)
        if self.prompt_copies and self._begins_an_output(delta):
            weight += delta.num_prompt_tokens * self.prompt_copies * (1 + self._logprobs_per_prompt_token)
        return weight

    def summary(self, result: list[RequestOutput], info: EngineInfo) -> Summary:
        limits_met = [_met_the_limit(*pair, info) for pair in zip(self.requests, result, strict=True)]
        return Summary(
            num_generated_tokens=sum(output.num_generated_tokens for output in result),
            truncated=any(output.num_truncated_tokens for output in result),
            cut_off=any(each.finish_reason == "length" for output in result for each in output.outputs),
            met_the_limit=any(limits_met),
        )

    def _begins_an_output(self, delta: RequestOutput) -> bool:
        """An output's first event may repeat the prompt. So may a whole reply."""
        if not self.stream:
            return True
        before = len(self._outputs_begun)
        for output in delta.outputs:
            self._outputs_begun.add((delta.index, output.index))
        return len(self._outputs_begun) > before

    def _within_limits(self, requests: list[PreparedRequest]) -> list[PreparedRequest]:
        """Refuse what could make too large a reply. A `max_tokens` that was not set is lowered to fit."""
        params = requests[0].resolved
        least_steps = params.max_tokens or 0
        if requests[0].params.max_tokens is None:
            least_steps = max(params.min_tokens or 0, 1)
        sequences = len(requests) * (params.best_of or 1)
        prompt_tokens = 0
        for request in requests:
            prompt_tokens += len(request.prompt_token_ids) + len(request.encoder_prompt_token_ids or ())
        copied_tokens = prompt_tokens * self.prompt_copies
        in_prompt = self._logprobs_per_prompt_token
        in_output = self._logprobs_per_output_token
        for what, limit, fixed, per_step in (
            ("logprobs", MAX_LOGPROBS, prompt_tokens * in_prompt, sequences * in_output),
            ("tokens and logprobs", MAX_REPLY_WEIGHT, copied_tokens * (1 + in_prompt), sequences * (1 + in_output)),
        ):
            size = fixed + least_steps * per_step
            if size > limit:
                raise InvalidRequestError(
                    f"The reply could hold {size:,} {what}, and the limit is {limit:,}. "
                    "Lower n, max_tokens or logprobs, or send the prompts in parts."
                )
            if per_step:
                requests = [_capped(request, (limit - fixed) // per_step) for request in requests]
        return requests


def _met_the_limit(request: PreparedRequest, output: RequestOutput, info: EngineInfo) -> bool:
    """Whether `max_model_len` shortened a generation's prompt, or ended it."""
    prompt_length = len(output.prompt_token_ids)
    is_cut_as_asked = prompt_length == request.params.truncate_prompt_tokens
    if output.num_truncated_tokens and not info.encoder and not is_cut_as_asked:
        return True
    return any(prompt_length + len(each.token_ids) >= info.max_model_len for each in output.outputs)


def _capped(prepared: PreparedRequest, max_tokens: int) -> PreparedRequest:
    if (prepared.resolved.max_tokens or 0) <= max_tokens:
        return prepared
    params = replace(prepared.request.params or TokenParams(), max_tokens=max_tokens)
    request = replace(prepared.request, params=params)
    return dataclasses.replace(prepared, request=request, resolved=replace(prepared.resolved, max_tokens=max_tokens))


def with_default_length(
    prepare: Callable[[SamplingParams], PreparedRequest], params: SamplingParams, default: int
) -> PreparedRequest:
    """Prepare with an API's own default for `max_tokens`, or with as many as the context has room for."""
    if params.max_tokens is None:
        with contextlib.suppress(InvalidRequestError):  # if room is not the cause, the second try raises it again
            return prepare(replace(params, max_tokens=max(default, params.min_tokens or 0)))
    return prepare(params)
