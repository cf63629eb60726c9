"""A worker's two sockets to the core: one for steps, and one for its pulse."""

import os
import socket
import sys
import threading
from urllib.parse import urlsplit

import msgspec
import zmq

from tercet.core.protocol import steps
from tercet.core.protocol.errors import EngineError
from tercet.core.transport.sockets import open_dealer
from tercet.workers import progress

PULSE_MS = 250


class Link:
    def __init__(self, endpoint: str, rank: int, keys: str | None, *, rejoin: bool) -> None:
        """With `rejoin`, the process starts afresh when the core drops it.

        Otherwise the core replaces it.
        """
        self.loading = True
        self._decoder = msgspec.msgpack.Decoder(steps.ToWorker)
        context = zmq.Context()
        self._socket = open_dealer(context, endpoint, keys)
        pulse = open_dealer(context, endpoint, keys)
        monitor = pulse.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        try:
            self._socket.connect(endpoint)
            pulse.connect(endpoint)
            address = _free_address(endpoint)
        except (zmq.ZMQError, OSError, ValueError) as error:
            raise EngineError(f"Cannot reach a core at {endpoint}: {error}") from None
        self.send(steps.Register(rank, address))

        def beat() -> None:
            while not monitor.poll(PULSE_MS):
                if self.loading:  # a download may take any time
                    progress.tick()
                pulse.send(msgspec.msgpack.encode(steps.Progress(rank, progress.counter)))
            if rejoin:
                os.execv(sys.executable, sys.orig_argv)
            os._exit(1)

        threading.Thread(target=beat, name="pulse", daemon=True).start()

    def send(self, message: steps.FromWorker) -> None:
        self._socket.send(msgspec.msgpack.encode(message))

    def has_message(self, timeout_ms: int) -> bool:
        return bool(self._socket.poll(timeout_ms))

    def receive(self, timeout_ms: int | None = None) -> steps.ToWorker | None:
        """None if nothing came in time, or only a probe."""
        if timeout_ms is not None and not self.has_message(timeout_ms):
            return None
        frame = self._socket.recv()
        return self._decoder.decode(frame) if frame else None


def _free_address(endpoint: str) -> str | None:
    """A free port on the interface that leads to the core, where other machines can reach this worker too."""
    parts = urlsplit(endpoint)
    if parts.scheme != "tcp":
        return None
    family, *_, core = socket.getaddrinfo(parts.hostname, parts.port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route, socket.socket(family) as listener:
        route.connect(core)  # sends nothing
        listener.bind((route.getsockname()[0], 0))
        host, port = listener.getsockname()[:2]
    if family == socket.AF_INET6:
        host = f"[{host}]"
    return f"{host}:{port}"
