"""What every dialect turns a body into, and what their replies and errors have in common."""

import base64
import contextlib
import dataclasses
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from msgspec.structs import replace

from tercet.core.protocol.errors import EngineError, InvalidRequestError, QueueFullError, TercetError
from tercet.core.protocol.params import SamplingParams, TokenParams
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.outputs import Logprob, Logprobs, RequestOutput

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
    return (
        invalid
        if isinstance(error, InvalidRequestError)
        else {QueueFullError: 429, EngineError: 503}.get(type(error), 424)
    )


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


class Responder(ABC):
    """The engine's requests for one body, and how their outputs become its reply."""

    terminator: ClassVar[bytes] = b""  # the last bytes of a stream
    names_events: ClassVar[bool] = False  # each event has a line that repeats its type

    def __init__(self, requests: list[PreparedRequest], stream: bool, prompt_copies: int) -> None:
        """The requests differ only in their prompts. `prompt_copies` is how often the reply gives each prompt back."""
        self.stream, self.prompt_copies = stream, prompt_copies
        params = requests[0].resolved
        self._logprobs_per_output_token = 0 if params.logprobs is None else params.logprobs + 1
        self._logprobs_per_prompt_token = 0 if params.prompt_logprobs is None else params.prompt_logprobs + 1
        self.requests = self._within_limits(requests)

    def weight(self, result: RequestOutput, with_prompt: bool) -> int:
        """The tokens and logprobs that an output or a delta adds to the reply: a measure of the work of writing it."""
        weight = 0
        for output in result.outputs:
            weight += len(output.token_ids) * (1 + self._logprobs_per_output_token)
        if with_prompt:
            weight += result.num_prompt_tokens * self.prompt_copies * (1 + self._logprobs_per_prompt_token)
        return weight

    def _within_limits(self, requests: list[PreparedRequest]) -> list[PreparedRequest]:
        """Refuse what could make too large a reply. If the caller set no `max_tokens`, it is lowered to fit."""
        params = requests[0].resolved
        asked = requests[0].params.max_tokens
        least = max(params.min_tokens or 0, 1) if asked is None else asked
        sequences = len(requests) * (params.best_of or 1)
        prompt_tokens = sum(len(each.prompt_token_ids) + len(each.encoder_prompt_token_ids or ()) for each in requests)
        in_prompt, in_output = self._logprobs_per_prompt_token, self._logprobs_per_output_token
        copied_tokens = prompt_tokens * self.prompt_copies
        for what, limit, fixed, per_step in (
            ("logprobs", MAX_LOGPROBS, prompt_tokens * in_prompt, sequences * in_output),
            ("tokens and logprobs", MAX_REPLY_WEIGHT, copied_tokens * (1 + in_prompt), sequences * (1 + in_output)),
        ):
            if (size := fixed + least * per_step) > limit:
                raise InvalidRequestError(
                    f"The reply could hold {size:,} {what}, and the limit is {limit:,}. "
                    "Lower n, max_tokens or logprobs, or send the prompts in parts."
                )
            if per_step:
                requests = [_capped(request, (limit - fixed) // per_step) for request in requests]
        return requests

    @abstractmethod
    def response(self, outputs: Sequence[RequestOutput]) -> Any:
        """The reply's body, from each request's whole output."""

    @abstractmethod
    def events(self, place: int, delta: RequestOutput) -> Sequence[Any]:
        """The stream's next events, from a delta of the request at `place`."""

    def ping_events(self) -> Sequence[Any]:
        """What shows that a silent stream is alive. If there are none, it gets a comment."""
        return []

    def failure_events(self, error: Any) -> Sequence[Any]:
        """The last events of a stream that has failed. `error` is the body that a whole reply would have had."""
        return [error]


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
