"""One socket to a core, and the thread that reads it."""

import contextlib
import itertools
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

import msgspec
import zmq

from tercet.core.client.subscribers import Subscribers
from tercet.core.protocol import messages as wire
from tercet.core.protocol.controls import ControlAction
from tercet.core.protocol.errors import ERRORS, EngineError, InvalidRequestError, TercetError
from tercet.core.transport.processes import refuse_fork
from tercet.core.transport.sockets import open_dealer

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.1
SILENT_SECONDS = 0.5
TURN_SECONDS = 0.005  # for reading steps, before their readers are woken


class NoAnswerError(EngineError):
    """Nothing answers at an endpoint. A core may yet come there."""


class Listener(Protocol):
    """Receives one request's outputs, on the connection's thread. It must not block."""

    def on_start(self, num_cached_tokens: int) -> None: ...

    def on_version(self, weight_version: str) -> None: ...

    def on_prompt_logprobs(self, entries: list[wire.TokenLogprobs]) -> None: ...

    def on_prompt_experts(self, values: bytes) -> None: ...

    def on_routed_experts(self, index: int, values: bytes) -> None:
        """Those of a step's tokens all come before any of those tokens."""

    def on_token(self, index: int, token_id: int, logprob: float, details: wire.TokenLogprobs | None) -> None: ...

    def on_sampler_state(self, index: int, state: float) -> None: ...

    def on_vector(self, values: bytes) -> None: ...

    def on_end(self, ended: wire.Ended) -> None: ...

    def on_finish(self, error: TercetError | None) -> None:
        """Called exactly once and last, also when the engine dies or the connection closes."""


class Connection:
    """Every method may be called from any thread, listeners included, and none but `close` blocks."""

    def __init__(
        self,
        endpoint: str,
        *,
        keys: str | None = None,
        timeout: float = 10.0,
        after_outputs: Callable[[], object] = lambda: None,
        on_end: Callable[[], object] = lambda: None,
        watch: bool = False,
    ) -> None:
        """`after_outputs` runs once the listeners have had whole steps, so that their readers are
        woken together.

        `on_end` runs last of all, when the core is lost or the connection closed. With `watch`, the
        core is asked for its state often enough to keep `recovering` and `silent` true to it.
        """
        self.pid = os.getpid()
        self.recovering = False  # whether the core was restarting its workers when it last said
        self.error: EngineError | None = None  # set for good when the core is lost or the connection closed
        self.silent = False  # whether it is late with an answer, and sends nothing else
        self._after_outputs = after_outputs
        self._on_end = on_end
        self._heard = time.monotonic()
        self._watch = watch
        self._next_watch = 0.0
        self._listeners: dict[wire.RequestId, Listener] = {}
        self._stats_replies: deque[Future[wire.Stats]] = deque()
        self._controls: dict[wire.RequestId, Future[None]] = {}
        self._control_ids = itertools.count()
        self._subscribers = Subscribers()
        self._outbox: list[bytes] = []
        self._lock = threading.RLock()
        self._decoder = msgspec.msgpack.Decoder(wire.CoreMessage)
        self._context = zmq.Context()
        try:
            self._socket = open_dealer(self._context, endpoint, keys)
            self.info = self._handshake(endpoint, timeout)
        except BaseException:
            self._context.destroy(linger=0)
            raise
        self._wake_read, self._wake_write = os.pipe()
        self._thread = threading.Thread(target=self._run, name="tercet-connection", daemon=True)
        self._thread.start()

    def submit(self, request: wire.Request, listener: Listener) -> None:
        """Send a request whose id no open one has."""
        try:
            frame = msgspec.msgpack.encode(request)
        except (TypeError, OverflowError, UnicodeError) as error:
            raise InvalidRequestError(f"The request cannot be sent: {error}") from None
        if len(frame) > wire.MAX_FRAME_BYTES:
            raise InvalidRequestError(f"The request has {len(frame):,} bytes; the limit is {wire.MAX_FRAME_BYTES:,}.")
        with self._locked():
            self._send(frame)
            self._listeners[request.id] = listener

    def abort(self, request_id: wire.RequestId, index: int | None = None) -> None:
        """End a request or one of its samples.

        Its listener still gets what was on the way, and its `on_finish`.
        """
        with contextlib.suppress(EngineError):
            self._send(msgspec.msgpack.encode(wire.Abort(request_id, index)))

    def stats(self) -> Future[wire.Stats]:
        reply: Future[wire.Stats] = Future()
        reply.set_running_or_notify_cancel()  # replies are matched by order, so none can be called off
        with self._locked():
            self._send(msgspec.msgpack.encode(wire.GetStats()))
            self._stats_replies.append(reply)
        return reply

    def control(self, action: ControlAction) -> Future[None]:
        """Done once the core and all its workers have done the action."""
        reply: Future[None] = Future()
        reply.set_running_or_notify_cancel()
        with self._locked():
            control = wire.Control(next(self._control_ids), action)
            self._controls[control.id] = reply
            self._send(msgspec.msgpack.encode(control))
        return reply

    def subscribe(self, callback: Callable[[wire.Stats], object]) -> Callable[[], None]:
        """Call back with every step's statistics, until the function returned is called."""

        def update(subscribers: list[Callable[[wire.Stats], object]]) -> None:
            self._subscribers.callbacks = subscribers
            self._send(msgspec.msgpack.encode(wire.Subscribe(bool(subscribers))))

        def cancel() -> None:
            with contextlib.suppress(EngineError), self._locked():
                update([other for other in self._subscribers.callbacks if other is not callback])

        with self._locked():
            update([*self._subscribers.callbacks, callback])
        return cancel

    def close(self) -> None:
        if os.getpid() != self.pid:  # a fork is exiting
            return
        with self._lock:
            if self.error is None:
                self.error = EngineError("The engine is closed.")
                os.write(self._wake_write, b"!")
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _handshake(self, endpoint: str, timeout: float) -> wire.EngineInfo:
        try:
            self._socket.connect(endpoint)
        except zmq.ZMQError as error:
            raise EngineError(f"{endpoint!r} is not an endpoint like tcp://127.0.0.1:5555: {error}") from None
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._socket.send(msgspec.msgpack.encode(wire.Hello(wire.VERSION)))
        if not self._socket.poll(int(timeout * 1000)):
            raise NoAnswerError(
                f"No core answered at {endpoint} in {timeout:g} s. Is it running, and do the keys match?"
            )
        answer: wire.Welcome | wire.Error = msgspec.msgpack.decode(self._socket.recv(), type=wire.Welcome | wire.Error)
        if isinstance(answer, wire.Error):
            raise EngineError(answer.message)
        return answer.info

    def _locked(self) -> contextlib.AbstractContextManager[object]:
        refuse_fork(self.pid)  # first, because in a fork the lock may be held for ever
        return self._lock

    def _send(self, frame: bytes) -> None:
        with self._locked():
            if self.error is not None:
                raise EngineError(*self.error.args)
            if not self._outbox:  # first, so that Ctrl-C cannot leave a frame there with the thread asleep
                os.write(self._wake_write, b"!")
            self._outbox.append(frame)

    def _run(self) -> None:
        try:
            self._serve()
            cause = "The engine's core has died or cannot be reached."
        except EngineError as error:
            cause = str(error)
        except Exception as error:
            log.exception("The connection to the engine failed.")
            cause = f"The connection to the engine failed: {error!r}"
        self._shut_down(EngineError(cause))

    def _serve(self) -> None:
        """Until the connection is closed, or the core is gone."""
        poller = zmq.Poller()
        for source in (self._socket, self._monitor, self._wake_read):
            poller.register(source, zmq.POLLIN)
        timeout_ms = int(WATCH_SECONDS * 1000) if self._watch else None
        while self.error is None:
            if self._watch and not self._stats_replies and time.monotonic() >= self._next_watch:
                self._next_watch = time.monotonic() + WATCH_SECONDS
                self.stats()
            ready = dict(poller.poll(timeout_ms))
            if self._wake_read in ready:
                self._flush()
            if self._socket in ready:
                self._read()
            elif self._monitor in ready:  # only after its last words are read
                return
            elif self._watch:
                self.silent = time.monotonic() - self._heard > SILENT_SECONDS

    def _flush(self) -> None:
        with self._lock:
            os.read(self._wake_read, 64)
            frames = self._outbox
            self._outbox = []
        for frame in frames:
            self._socket.send(frame, copy=False)

    def _read(self) -> None:
        """Take the steps that have arrived, and wait for none.

        Readers that lag then catch up with one delta.
        """
        began = time.monotonic()
        while True:
            self._receive(self._socket.recv())
            self._heard = time.monotonic()
            self.silent = False
            if self._heard - began > TURN_SECONDS or not self._socket.poll(0):
                break
        self._after_outputs()

    def _receive(self, frame: bytes) -> None:
        try:
            message = self._decoder.decode(frame)
        except msgspec.ValidationError as error:
            if str(error).endswith("`$.type`"):  # a later core's message
                return
            raise
        match message:
            case wire.Outputs():
                self._dispatch(message)
            case wire.Stats(reply=True):
                self.recovering = message.state == "recovering"
                self._stats_replies.popleft().set_result(message)
            case wire.Stats():
                self._subscribers.publish(message)
            case wire.ControlDone(error=None):
                self._controls.pop(message.id).set_result(None)
            case wire.ControlDone():
                self._controls.pop(message.id).set_exception(_as_exception(message.error))
            case wire.Error():  # this client's messages are all well-formed, so the core has given it up
                raise EngineError(message.message)

    def _dispatch(self, outputs: wire.Outputs) -> None:
        listeners = self._listeners
        for started in outputs.started:
            listeners[started.id].on_start(started.num_cached_tokens)
        for versioned in outputs.versions:
            listeners[versioned.id].on_version(versioned.weight_version)
        for scored in outputs.prompt_logprobs:
            listeners[scored.id].on_prompt_logprobs(scored.entries)
        for prompt in outputs.prompt_experts:
            listeners[prompt.id].on_prompt_experts(prompt.values)
        for entry, experts in enumerate(outputs.routed_experts):
            listeners[outputs.ids[entry]].on_routed_experts(outputs.indexes[entry], experts)
        details = map(outputs.details.get, range(len(outputs.ids)))
        columns = zip(outputs.ids, outputs.indexes, outputs.token_ids, outputs.logprobs, details, strict=True)
        for request_id, index, token_id, logprob, detail in columns:
            listeners[request_id].on_token(index, token_id, logprob, detail)
        for entry, state in outputs.sampler_states.items():
            listeners[outputs.ids[entry]].on_sampler_state(outputs.indexes[entry], state)
        for vector in outputs.vectors:
            listeners[vector.id].on_vector(vector.values)
        for ended in outputs.ended:
            listeners[ended.id].on_end(ended)
        for finished in outputs.finished:
            listeners.pop(finished.id).on_finish(_as_exception(finished.error))

    def _shut_down(self, error: EngineError) -> None:
        with self._lock:
            self.error = self.error or error
        self._subscribers.close()
        self._context.destroy(linger=0)
        os.close(self._wake_read)
        os.close(self._wake_write)
        while self._stats_replies:
            self._stats_replies.popleft().set_exception(EngineError(*self.error.args))
        for reply in list(self._controls.values()):
            reply.set_exception(EngineError(*self.error.args))
        while self._listeners:
            _, listener = self._listeners.popitem()
            listener.on_finish(EngineError(*self.error.args))
        self._after_outputs()
        self._on_end()


def _as_exception(error: wire.Error | None) -> TercetError | None:
    if error is None:
        return None
    return ERRORS[error.code](error.message)
