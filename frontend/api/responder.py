"""What every dialect turns a body into, and what their replies and errors have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from tercet.core.protocol.errors import EngineError, InvalidRequestError, QueueFullError, TercetError
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.outputs import Logprob, Logprobs, RequestOutput

MIN_LOGPROB = -9999.0  # JSON has no -inf


class Refusal(InvalidRequestError):
    """A bad request that has a status of its own."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: TercetError, invalid: int = 400) -> int:
    """A request that fails as it runs would fail again, so it gets TGI's 424 and not a 500, which clients retry."""
    if isinstance(error, Refusal):
        return error.status
    return {InvalidRequestError: invalid, QueueFullError: 429, EngineError: 503}.get(type(error), 424)


def floored(entry: Logprob) -> float:
    return max(entry.logprob, MIN_LOGPROB)


def best_first(entries: Logprobs) -> list[int]:
    return sorted(entries, key=lambda id_: entries[id_].rank)


class Responder(ABC):
    """The engine's requests for one body, and how their outputs become its reply."""

    terminator: ClassVar[bytes] = b""  # the last bytes of a stream
    requests: list[PreparedRequest]
    stream: bool

    @abstractmethod
    def response(self, outputs: Sequence[RequestOutput]) -> Any:
        """The reply's body, from each request's whole output."""

    @abstractmethod
    def events(self, place: int, delta: RequestOutput) -> Sequence[Any]:
        """The stream's next events, from a delta of the request at `place`."""
