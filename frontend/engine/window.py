"""Running any number of tasks, a few at a time."""

import asyncio
import contextlib
import functools
import queue
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from tercet.core.protocol.errors import TercetError
from tercet.frontend.engine.handle import Engine
from tercet.frontend.engine.stream import Stream
from tercet.frontend.engine.task import Compute, Submit, Task, TaskRun, Wait
from tercet.frontend.inputs.prompts import PreparedRequest

T = TypeVar("T")
Event = Stream | Future[Any]  # something that a task waited for, and that has ended

MAX_BYTES_IN_FLIGHT = 1 << 29  # of the requests that one window holds
MAX_PAUSED_TASKS = 16  # that compute or wait: each may hold a file, and more would not be faster


@dataclass(slots=True)
class Outcome(Generic[T]):
    """How a task ended."""

    place: int  # among the window's tasks
    run: TaskRun[T]
    error: TercetError | None = None

    def result(self, label: str | None = None) -> T:
        """Raises the task's error. A label, such as "Page 3", goes before its message."""
        if self.error is None:
            return self.run.value
        if label is None:
            raise self.error
        raise type(self.error)(f"{label}: {self.error}")


@dataclass(slots=True)
class Submission:
    """A task's `Submit`, whose requests go to the engine as room comes free."""

    run: TaskRun[Any]
    num_unfinished: int
    has_failed: bool = False


class Window(Generic[T]):
    """The tasks that one caller has open: enough to keep the engine busy, in bounded memory.

    Any thread may call `notify` with an event, which the caller then gives to `handle` on its own
    thread. The tasks run there, and their deltas are dropped.
    """

    def __init__(self, engine: Engine, notify: Callable[[Event], object]) -> None:
        info = engine.info
        self.outcomes: deque[Outcome[T]] = deque()  # for the caller to take
        self._submit = functools.partial(engine.submit, wait_for_room=True)
        self._notify = notify
        self._room = min(4 * info.max_num_seqs, info.max_queued_requests) * engine.num_replicas
        self._places: dict[TaskRun[T], int] = {}  # of the open tasks
        self._unsent: deque[tuple[Submission, PreparedRequest]] = deque()
        self._in_flight: dict[Stream, tuple[Submission, int]] = {}  # with its request's bytes
        self._paused: dict[Future[Any], TaskRun[T]] = {}
        self._num_bytes = 0
        self._num_tasks = 0
        self._is_exhausted = False

    @property
    def is_finished(self) -> bool:
        return self._is_exhausted and not self._places

    def wants_more(self) -> bool:
        if self._is_exhausted or len(self._paused) >= MAX_PAUSED_TASKS:
            return False
        return self._has_room()

    def add(self, task: Task[T] | None) -> None:
        """Begin the next task. None says that there are no more."""
        if task is None:
            self._is_exhausted = True
            return
        run = TaskRun(task, self._submit)
        self._places[run] = self._num_tasks
        self._num_tasks += 1
        self._advance(run)
        self._send()

    def handle(self, event: Event) -> None:
        if isinstance(event, Stream):
            self._end_request(event)
        elif (error := event.exception()) is not None:
            self._advance(self._paused.pop(event), error=error)
        else:
            self._advance(self._paused.pop(event), event.result())
        if self._unsent:
            self._send()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for future in self._paused:
            future.cancel()
        for run in self._places:
            run.close()

    def _has_room(self) -> bool:
        return len(self._in_flight) < self._room and self._num_bytes < MAX_BYTES_IN_FLIGHT

    def _advance(self, run: TaskRun[T], answer: Any = None, error: BaseException | None = None) -> None:
        """Run a task until it has to wait, or ends."""
        try:
            step = run.resume(answer, error)
            while not run.done:
                if isinstance(step, Submit) and not step.requests:
                    step = run.resume([])
                elif isinstance(step, (Submit, Compute, Wait)):
                    self._begin(run, step)
                    return
                else:
                    step = run.resume()
        except TercetError as failure:
            self.outcomes.append(Outcome(self._places.pop(run), run, failure))
        else:
            self.outcomes.append(Outcome(self._places.pop(run), run))

    def _begin(self, run: TaskRun[T], step: Submit | Compute | Wait) -> None:
        if isinstance(step, Submit):
            run.streams = []
            submission = Submission(run, len(step.requests))
            for request in step.requests:
                self._unsent.append((submission, request))
            return
        future = _future_of(step)
        self._paused[future] = run
        future.add_done_callback(self._notify)

    def _send(self) -> None:
        while self._unsent and self._has_room():
            submission, request = self._unsent.popleft()
            if submission.has_failed:
                continue
            try:
                stream = self._submit(request)
            except TercetError as error:
                self._fail(submission, error)
                continue
            size = request.num_bytes
            submission.run.streams.append(stream)
            self._in_flight[stream] = submission, size
            self._num_bytes += size
            stream.add_done_callback(self._notify)

    def _end_request(self, stream: Stream) -> None:
        submission, size = self._in_flight.pop(stream)
        self._num_bytes -= size
        if submission.has_failed:
            return
        if stream.error is not None:
            self._fail(submission, stream.error)
            return
        submission.num_unfinished -= 1
        if not submission.num_unfinished:
            self._advance(submission.run, list(map(Stream.snapshot, submission.run.streams)))

    def _fail(self, submission: Submission, error: TercetError) -> None:
        submission.has_failed = True
        self._advance(submission.run, error=error)


def _future_of(step: Compute | Wait) -> Future[Any]:
    if isinstance(step, Wait):
        return step.future
    if step.threads is not None:
        return step.threads.submit(step.function)
    computed: Future[Any] = Future()
    try:
        computed.set_result(step.function())
    except TercetError as error:
        computed.set_exception(error)
    return computed


def as_completed(
    engine: Engine, tasks: Iterable[Task[T]], on_request_end: Callable[[], object] | None = None
) -> Generator[Outcome[T], None, None]:
    """Each task's outcome as it ends. Tasks are read only a little ahead. Leaving aborts the rest."""
    unread = iter(tasks)
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    window: Window[T] = Window(engine, events.put)
    with window:
        while not window.is_finished:
            is_reading = window.wants_more()
            if is_reading:
                window.add(next(unread, None))
            if not is_reading or not events.empty():
                event = events.get()
                window.handle(event)
                if on_request_end is not None and isinstance(event, Stream):
                    on_request_end()
            while window.outcomes:
                yield window.outcomes.popleft()
                engine.refuse_fork()


async def as_completed_async(engine: Engine, tasks: AsyncIterator[Task[T]]) -> AsyncGenerator[Outcome[T], None]:
    """As `as_completed`. No outcome is held up while the next task is awaited."""
    loop = asyncio.get_running_loop()
    events: asyncio.Queue[Event | asyncio.Future[Task[T] | None]] = asyncio.Queue()

    def notify(event: Event) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(events.put_nowait, event)

    async def read() -> Task[T] | None:
        return await anext(tasks, None)

    reading: asyncio.Future[Task[T] | None] | None = None
    window: Window[T] = Window(engine, notify)
    with window:
        try:
            while not window.is_finished:
                if reading is None and window.wants_more():
                    reading = loop.create_task(read())
                    reading.add_done_callback(events.put_nowait)
                event = await events.get()
                if isinstance(event, asyncio.Future):
                    reading = None
                    window.add(event.result())
                else:
                    window.handle(event)
                while window.outcomes:
                    yield window.outcomes.popleft()
        finally:
            if reading is not None:
                reading.cancel()
