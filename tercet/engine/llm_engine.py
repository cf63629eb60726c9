"""vLLM's `LLMEngine`, for programs that add requests and then call `step` in a loop.

The core runs in its own process and does not wait for `step`. So a step here takes whatever has come since the last
one, which may be several tokens of a request.
"""

import functools
import queue
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self, Unpack

from tercet.core.protocol.errors import InvalidRequestError, TercetError
from tercet.core.protocol.params import RequestOutputKind, SamplingParams
from tercet.frontend.engine.stream import Stream
from tercet.frontend.inputs.prompts import Prompt
from tercet.frontend.llm.base_llm import BaseLLM, Options, output_kind
from tercet.frontend.outputs import RequestOutput, accumulate

__all__ = ["LLMEngine"]


@dataclass(eq=False)
class _OpenRequest:
    request_id: str
    stream: Stream
    kind: RequestOutputKind
    last: RequestOutput | None = None  # what `step` last gave


class LLMEngine(BaseLLM):
    """An engine that one thread drives."""

    _open: dict[str, _OpenRequest]
    _changed: queue.SimpleQueue[_OpenRequest]  # the connection's thread adds to it
    _failures: deque[TercetError]  # that `step` has yet to raise

    def __new__(cls, *args: object, **options: object) -> Self:
        self = super().__new__(cls)  # `connect` makes one without `__init__`
        self._open = {}
        self._changed = queue.SimpleQueue()
        self._failures = deque()
        return self

    def add_request(self, request_id: str, prompt: Prompt, params: SamplingParams, **options: Unpack[Options]) -> str:
        """Queue a request, or raise `InvalidRequestError`. Returns its id."""
        if request_id in self._open:
            raise InvalidRequestError(f"An unfinished request already has the id {request_id!r}.")
        prepared = self._preparation(prompt, params, options)()
        # The engine gets an id of its own making, so that the caller's is free as soon as it is aborted.
        request = _OpenRequest(request_id, self._engine.submit(prepared, wait_for_room=True), output_kind(params))
        self._open[request_id] = request
        self._changed.put(request)
        return request_id

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """`step` gives nothing more of them. An id that is not open is ignored."""
        if isinstance(request_ids, str):
            request_ids = [request_ids]
        for request_id in request_ids:
            if request := self._open.pop(request_id, None):
                request.stream.abort()

    def get_num_unfinished_requests(self) -> int:
        return len(self._open) + len(self._failures)

    def has_unfinished_requests(self) -> bool:
        return self.get_num_unfinished_requests() > 0

    def step(self) -> list[RequestOutput]:
        """Wait for news, and return an output for each request that has some. That may be none of them.

        A request that has failed raises its error here, once. The others go on.
        """
        self._engine.refuse_fork()
        if self._failures:
            raise self._failures.popleft()
        if not self._open:
            return []
        changed = {self._changed.get(): None}
        while not self._changed.empty():
            changed[self._changed.get()] = None
        outputs = []
        for request in changed:
            if self._open.get(request.request_id) is request and (output := self._take(request)):
                output.request_id = request.request_id
                outputs.append(output)
        return outputs

    def _take(self, request: _OpenRequest) -> RequestOutput | None:
        stream = request.stream
        look_again = functools.partial(self._changed.put, request)
        try:
            output = stream.poll(look_again)
        except TercetError as error:
            del self._open[request.request_id]
            self._failures.append(type(error)(f"Request {request.request_id!r}: {error}"))
            return None
        if output is not None and output.finished:
            del self._open[request.request_id]
        elif stream.done:  # its error follows its last tokens, and no change will announce that
            look_again()
        if output is None or request.kind is RequestOutputKind.DELTA:
            return output
        if request.kind is RequestOutputKind.FINAL_ONLY:
            return stream.snapshot() if output.finished else None
        if request.last is not None:
            output = accumulate(request.last, output)
        request.last = output
        return output
