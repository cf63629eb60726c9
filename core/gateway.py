"""The core's side of the public wire. No client can make it block, or hold memory without bound."""

import functools
import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import Annotated, NamedTuple, cast

import msgspec

from tercet.core.protocol import messages as wire
from tercet.core.protocol.controls import ControlAction, ResetPrefixCache
from tercet.core.protocol.errors import InvalidRequestError, TercetError
from tercet.core.protocol.params import MAX_CONSTRAINT_BYTES
from tercet.core.protocol.validation import resolve_adapter
from tercet.core.scheduling.scheduler import Scheduler
from tercet.core.transport.router import RouterSocket
from tercet.core.wording import describe

MAX_OUTBOX_BYTES = 64 << 20
MAX_PLAIN_BYTES = 16 << 20  # of a frame, beside its images: decoded, these bytes take many times the room
MAX_UNTYPED_BYTES = 2 * MAX_CONSTRAINT_BYTES  # of those, where any value may nest: each byte can become an object
TURN_SECONDS = 0.02  # then the workers get their turn
PROBE_SECONDS = 0.25


class Peer(NamedTuple):
    router: RouterSocket
    identity: bytes


class Outbox:
    """What a peer's socket had no room for."""

    def __init__(self) -> None:
        self.frames: deque[bytes] = deque()
        self.size = 0
        self.overflowed = False


class MessageHead(msgspec.Struct):
    """Enough of a message to answer it, whatever is wrong with the rest."""

    type: str
    id: wire.RequestId


class RawParams(msgspec.Struct):
    structured_outputs: msgspec.Raw = msgspec.Raw()
    logits_processors: msgspec.Raw = msgspec.Raw()


class RawRequest(msgspec.Struct):
    """Enough of a message to weigh its parts, without decoding them."""

    params: RawParams | None = None
    images: Annotated[list[memoryview], msgspec.Meta(max_length=wire.MAX_IMAGES)] = []


class Gateway:
    def __init__(
        self,
        scheduler: Scheduler,
        info: wire.EngineInfo,
        stats: Callable[[bool], wire.Stats],
        *,
        allow_pickles: bool,
        allow_controls: bool,
    ) -> None:
        self._scheduler = scheduler
        self._info = info
        self._stats = stats
        self._allow_pickles = allow_pickles
        self._allow_controls = allow_controls  # from a socket that is not private
        self._decoder = msgspec.msgpack.Decoder(wire.ClientMessage)
        self._subscribers: set[Peer] = set()
        self._heard_from_us: set[Peer] = set()
        self._next_probe = 0.0
        self._outboxes: dict[Peer, Outbox] = {}

    @property
    def is_behind(self) -> bool:
        """Whether some client's socket was too full to take all that there is for it."""
        return bool(self._outboxes)

    def receive(self, router: RouterSocket) -> None:
        deadline = time.monotonic() + TURN_SECONDS
        while time.monotonic() < deadline and (frames := router.receive()) is not None:
            peer = Peer(router, frames[0])
            if peer in self._outboxes and self._outboxes[peer].overflowed:
                continue
            try:
                self._handle(peer, self._decode(frames[1:], router), len(frames[1]))
            except TercetError as error:
                self._refuse(peer, frames[1], wire.Error(error.code, str(error)[:1000]))

    def deliver(self) -> None:
        """Send what the scheduler has for each client, and what earlier turns could not."""
        for peer in list(self._outboxes):
            self._flush(peer)
        while outputs := self._scheduler.take_outputs():  # a send that fails ends requests, which makes more
            for client, message in outputs.items():
                self._send(cast(Peer, client), message)
        if time.monotonic() >= self._next_probe:
            self._probe()

    def publish_stats(self) -> None:
        if self._subscribers:
            stats = self._stats(False)
            for peer in list(self._subscribers):
                self._send(peer, stats)

    def say_farewell(self, error: wire.Error) -> None:
        peers = self._peers()
        for peer in peers:
            self._scheduler.fail_client(peer, error)
        self.deliver()
        for peer in peers:
            self._send(peer, error)

    def _decode(self, frames: list[bytes], router: RouterSocket) -> wire.ClientMessage:
        if len(frames) != 1:
            raise InvalidRequestError(f"A message is one frame, not {len(frames)}. Use a DEALER socket.")
        try:
            if len(frames[0]) > MAX_UNTYPED_BYTES:
                _weigh(frames[0], private=router.private)
            message: wire.ClientMessage = self._decoder.decode(frames[0])
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise InvalidRequestError(f"Bad message: {describe(error)}") from None
        return message

    def _handle(self, peer: Peer, message: wire.ClientMessage, size: int) -> None:
        match message:
            case wire.Request():
                self._check_request(peer, message)
                self._scheduler.add(peer, message, size)
            case wire.Abort():
                self._scheduler.abort(peer, message.id, message.index)
            case wire.Hello(version=wire.VERSION):
                self._send(peer, wire.Welcome(wire.VERSION, self._info))
            case wire.Hello():
                raise InvalidRequestError(f"This core speaks protocol version {wire.VERSION}, not {message.version}.")
            case wire.GetStats():
                self._send(peer, self._stats(True))
            case wire.Subscribe(enabled=True):
                self._subscribers.add(peer)
            case wire.Subscribe():
                self._subscribers.discard(peer)
            case wire.Control():
                self._check_control(peer, message.action)
                self._scheduler.controls.add(message.action, functools.partial(self._answer_control, peer, message.id))

    def _check_control(self, peer: Peer, action: ControlAction) -> None:
        """A stranger must not stop the engine, change its weights or make the workers read files."""
        is_harmless = isinstance(action, ResetPrefixCache) and not action.reset_running_requests
        if not (is_harmless or peer.router.private or self._allow_controls):
            raise InvalidRequestError(
                "Only the process that started this engine may pause it, put it to sleep or change its weights. "
                "Start it with zmq_controls to let every client do that."
            )

    def _check_request(self, peer: Peer, request: wire.Request) -> None:
        """For what depends on who sent it. The scheduler checks the rest."""
        if self._is_open(peer, request.id):
            raise InvalidRequestError(f"The id {request.id!r} is in use. The second request was dropped.")
        if _has_pickles(request) and not (peer.router.private and self._allow_pickles):
            raise InvalidRequestError(
                "Python logits processors go only to an engine that you started, with no remote workers. "
                "Start it with logits_processors=['module:name'], and ask by that name."
            )
        if request.adapter is not None and not peer.router.private:
            _refuse_paths(request.adapter, self._info)

    def _answer_control(self, peer: Peer, control_id: wire.RequestId, failure: str | None) -> None:
        done = wire.ControlDone(control_id)
        if failure is not None:
            done.error = wire.Error("invalid_request", failure)
        self._send(peer, done)

    def _refuse(self, peer: Peer, frame: bytes, error: wire.Error) -> None:
        """Under the message's id, if it has one that is free."""
        try:
            head = msgspec.msgpack.decode(frame, type=MessageHead)
        except (msgspec.DecodeError, ValueError, RecursionError):
            self._send(peer, error)
            return
        if head.type == "request" and not self._is_open(peer, head.id):
            self._scheduler.queues.outputs[peer].finished.append(wire.Finished(head.id, error))
        elif head.type == "control":
            self._send(peer, wire.ControlDone(head.id, error))
        else:
            self._send(peer, error)

    def _is_open(self, peer: Peer, request_id: wire.RequestId) -> bool:
        return self._scheduler.queues.find(peer, request_id) is not None

    def _send(self, peer: Peer, message: wire.CoreMessage) -> None:
        frame = msgspec.msgpack.encode(message)
        outbox = self._outboxes.setdefault(peer, Outbox())
        outbox.frames.append(frame)
        outbox.size += len(frame)
        self._heard_from_us.add(peer)
        self._flush(peer)
        if peer in self._outboxes and outbox.size > MAX_OUTBOX_BYTES and not outbox.overflowed:
            outbox.overflowed = True
            error = wire.Error(
                "generation_failed",
                f"Over {MAX_OUTBOX_BYTES:,} bytes were waiting for this client to read them. Its requests and its "
                "subscription are cancelled, and what it sent while it was that far behind is dropped.",
            )
            self._drop(peer, error)
            self._send(peer, error)

    def _flush(self, peer: Peer) -> None:
        outbox = self._outboxes[peer]
        try:
            while outbox.frames and peer.router.send(peer.identity, outbox.frames[0]):
                outbox.size -= len(outbox.frames.popleft())
        except ConnectionError:
            outbox.frames.clear()
            self._drop(peer, wire.Error("generation_failed", "The client is gone."))
        if not outbox.frames:
            del self._outboxes[peer]

    def _drop(self, peer: Peer, error: wire.Error) -> None:
        self._subscribers.discard(peer)
        self._scheduler.fail_client(peer, error)

    def _peers(self) -> set[Peer]:
        clients: set[Hashable] = {*self._scheduler.queues.jobs, *self._subscribers}
        return cast(set[Peer], clients)

    def _probe(self) -> None:
        """A ROUTER learns that a peer is gone only by sending to it, so those that wait in silence get a blank."""
        for peer in self._peers() - self._heard_from_us - self._outboxes.keys():
            self._send(peer, wire.Outputs())
        self._heard_from_us.clear()
        self._next_probe = time.monotonic() + PROBE_SECONDS


def _has_pickles(request: wire.Request) -> bool:
    if request.params is None:
        return False
    return any(isinstance(processor, bytes) for processor in request.params.logits_processors or ())


def _refuse_paths(adapter: wire.Adapter, info: wire.EngineInfo) -> None:
    """A stranger must not make the workers read files."""
    if resolve_adapter(adapter, info) not in (info.adapters or ()):
        raise InvalidRequestError(
            "An adapter's path goes only to an engine that you started. Name the adapter in its lora_modules."
        )


def _weigh(frame: bytes, *, private: bool) -> None:
    bulk = msgspec.msgpack.decode(frame, type=RawRequest)
    if len(frame) - sum(map(len, bulk.images)) > MAX_PLAIN_BYTES:
        raise InvalidRequestError(f"beside its images it has over {MAX_PLAIN_BYTES:,} bytes.")
    params = bulk.params or RawParams()
    if not private and len(params.structured_outputs) + len(params.logits_processors) > MAX_UNTYPED_BYTES:
        raise InvalidRequestError(f"structured_outputs and logits_processors have over {MAX_UNTYPED_BYTES:,} bytes.")
