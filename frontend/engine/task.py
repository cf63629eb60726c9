"""A task is a generator that turns one call into requests, and their outputs into its result.

It yields steps, and is sent each step's answer or thrown its error. Whatever else it yields is a
delta for its caller. It never blocks, so the same task runs on a thread or on an event loop:

    def shout(request: PreparedRequest) -> Task[str]:
        (output,) = yield Submit([request])
        return output.outputs[0].text.upper()

`TaskRun` drives one task, and `window.py` drives many. When its caller leaves, a task is closed
and its requests are aborted.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeAlias, TypeVar

from tercet.core.protocol.errors import TercetError
from tercet.frontend.engine.stream import Stream
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.outputs import RequestOutput

T = TypeVar("T")
Task: TypeAlias = Generator[Any, Any, T]


@dataclass(slots=True)
class Submit:
    """Run these requests together. The answer is their outputs, in order.

    The first to fail aborts the others. With `stream` the answer is empty, and the caller gets the
    requests' deltas, each with its request's place as `index`. So no token passes through the task.
    """

    requests: Sequence[PreparedRequest]
    stream: bool = False


@dataclass(slots=True)
class Compute:
    """Call a function that takes too long for an event loop. The answer is what it returns."""

    function: Callable[[], Any]
    threads: Executor | None = None  # for callers that must not block


@dataclass(slots=True)
class Wait:
    """The answer is the future's result."""

    future: Future[Any]


def run_requests(requests: Sequence[PreparedRequest], stream: bool = False) -> Task[list[RequestOutput]]:
    """The plainest task."""
    outputs: list[RequestOutput] = yield Submit(requests, stream)
    return outputs


def deferred(make_task: Callable[[], Task[T]]) -> Task[T]:
    """The same task, for one that is slow to make, such as by tokenising."""
    task: Task[T] = yield Compute(make_task)
    return (yield from task)


class TaskRun(Generic[T]):
    """One task under way. Like a `Stream`, it is iterated for deltas, or gives a `result` or `wait`."""

    value: T  # what the task returned, once it is done

    def __init__(self, task: Task[T], submit: Callable[[PreparedRequest], Stream]) -> None:
        self.done = False
        self.streams: list[Stream] = []  # of the latest `Submit`
        self._task = task
        self._submit = submit

    def resume(self, answer: Any = None, error: BaseException | None = None) -> Any:
        """Run the task up to its next step or delta, and return that."""
        try:
            if error is None:
                return self._task.send(answer)
            self._abort_requests()
            return self._task.throw(error)
        except StopIteration as stop:
            self.done = True
            self.value = stop.value
            return None

    def close(self) -> None:
        if not self.done:
            self._abort_requests()
            self._task.close()

    def result(self) -> T:
        for _ in self:
            pass
        return self.value

    async def wait(self) -> T:
        with self:
            async for _ in self:
                pass
        return self.value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Generator[Any, None, None]:
        with self:
            step = self.resume()
            while not self.done:
                answer: Any = None
                try:
                    if isinstance(step, Submit):
                        answer = yield from self._run_blocking(step)
                    elif isinstance(step, Compute):
                        answer = step.function()
                    elif isinstance(step, Wait):
                        answer = step.future.result()
                    else:
                        yield step
                except TercetError as error:
                    step = self.resume(error=error)
                else:
                    step = self.resume(answer)

    async def __aiter__(self) -> AsyncGenerator[Any, None]:
        with self:
            step = self.resume()
            while not self.done:
                answer: Any = []
                try:
                    if isinstance(step, (Compute, Wait)):
                        answer = await _awaitable(step)
                    elif not isinstance(step, Submit):
                        yield step
                    elif not step.stream:
                        answer = await _outputs_of(self._submit_all(step))
                    elif len(step.requests) == 1:  # the path of almost every token
                        async for delta in self._submit_all(step)[0]:
                            yield delta
                    else:
                        async with contextlib.aclosing(_merged(self._submit_all(step))) as deltas:
                            async for delta in deltas:
                                yield delta
                except TercetError as error:
                    step = self.resume(error=error)
                else:
                    step = self.resume(answer)

    def _run_blocking(self, step: Submit) -> Generator[RequestOutput, None, list[RequestOutput]]:
        streams = self._submit_all(step)
        if not step.stream:
            return [stream.result() for stream in streams]
        for place, stream in enumerate(streams):
            for delta in stream:
                delta.index = place
                yield delta
        return []

    def _submit_all(self, step: Submit) -> list[Stream]:
        self.streams = []
        for request in step.requests:
            self.streams.append(self._submit(request))
        return self.streams

    def _abort_requests(self) -> None:
        for stream in self.streams:
            stream.abort()


def _awaitable(step: Compute | Wait) -> asyncio.Future[Any]:
    if isinstance(step, Wait):
        return asyncio.wrap_future(step.future)
    return asyncio.get_running_loop().run_in_executor(step.threads, step.function)


async def _outputs_of(streams: list[Stream]) -> list[RequestOutput]:
    if len(streams) == 1:  # which needs no asyncio task of its own
        return [await streams[0].wait()]
    waiters = [asyncio.create_task(stream.wait()) for stream in streams]
    try:
        return await asyncio.gather(*waiters)
    finally:
        for waiter in waiters:
            waiter.cancel()


async def _merged(streams: list[Stream]) -> AsyncGenerator[RequestOutput, None]:
    """Their deltas as they come. Behind a slow caller, tokens gather in the streams and not here."""
    arrived: asyncio.Queue[RequestOutput | Exception] = asyncio.Queue(len(streams))

    async def read(place: int, stream: Stream) -> None:
        try:
            async for delta in stream:
                delta.index = place
                await arrived.put(delta)
        except Exception as error:
            await arrived.put(error)

    readers = [asyncio.create_task(read(place, stream)) for place, stream in enumerate(streams)]
    unfinished = len(streams)
    try:
        while unfinished:
            delta = await arrived.get()
            if isinstance(delta, Exception):
                raise delta
            if delta.finished:
                unfinished -= 1
            yield delta
    finally:
        for reader in readers:
            reader.cancel()
