"""A bound ROUTER socket, which is safe by default: loopback only, unless it has keys."""

import ipaddress
import socket as sockets
from collections.abc import Callable
from urllib.parse import urlsplit

import zmq

from tercet.core.config import EngineConfig
from tercet.core.protocol.errors import EngineError
from tercet.core.protocol.messages import MAX_FRAME_BYTES
from tercet.core.transport.sockets import open_socket, read_key

PEER_TIMEOUT_MS = 30_000  # for a machine that has vanished; a process that ends is noticed at once


class RouterSocket:
    def __init__(self, endpoint: str, config: EngineConfig | None = None) -> None:
        """With a `config` the endpoint is the user's, and follows the config's rules.

        Without, it is private.
        """
        self.endpoint = endpoint
        self.private = config is None
        self._context = zmq.Context()
        self._stop_authenticator: Callable[[], None] = lambda: None
        self.socket = open_socket(self._context, zmq.ROUTER)
        self.socket.setsockopt(zmq.ROUTER_MANDATORY, 1)  # a full or missing peer is an error, not a silent drop
        self.socket.setsockopt(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
        self.socket.setsockopt(zmq.IPV6, "[" in endpoint)
        # A private peer is a parent or a child, whose end shows in other ways; it may well be
        # suspended.
        self.socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, 0 if self.private else PEER_TIMEOUT_MS)
        try:
            if config is not None:
                self._protect(endpoint, config)
            self.socket.bind(endpoint)
        except (zmq.ZMQError, EngineError, ValueError, OSError) as error:
            self.close()
            cause = str(error)
            if isinstance(error, zmq.ZMQError):
                cause = zmq.strerror(error.errno or 0)
            raise EngineError(f"Cannot listen on {endpoint}: {cause}") from None

    def receive(self) -> list[bytes] | None:
        """The sender's identity and its frames, if a message is waiting."""
        try:
            return self.socket.recv_multipart(zmq.DONTWAIT)
        except zmq.Again:
            return None

    def send(self, identity: bytes, frame: bytes) -> bool:
        """False if the peer cannot take more now. Raises `ConnectionError` if it is gone."""
        try:
            self.socket.send(identity, zmq.DONTWAIT | zmq.SNDMORE)
            self.socket.send(frame, zmq.DONTWAIT)
        except zmq.Again:
            return False
        except zmq.ZMQError as error:
            if error.errno == zmq.EHOSTUNREACH:
                raise ConnectionError from None
            raise
        return True

    def close(self, linger_ms: int = 0) -> None:
        self._stop_authenticator()
        self._context.destroy(linger=linger_ms)

    def _protect(self, endpoint: str, config: EngineConfig) -> None:
        if not endpoint.startswith(("tcp://", "ipc://")):
            raise EngineError("an endpoint is tcp://HOST:PORT or ipc://PATH.")
        if endpoint.startswith("ipc://"):
            with sockets.socket(sockets.AF_UNIX) as probe:  # ZeroMQ would take the path from its owner
                if probe.connect_ex(endpoint.removeprefix("ipc://")) == 0:
                    raise EngineError("Address already in use")
        if config.zmq_keys is not None:
            from zmq.auth.thread import ThreadAuthenticator

            self.socket.curve_publickey, self.socket.curve_secretkey = read_key(config.zmq_keys, "server.key_secret")
            self.socket.curve_server = True
            authenticator = ThreadAuthenticator(self._context)
            authenticator.start()
            self._stop_authenticator = authenticator.stop
            authenticator.configure_curve(location=config.zmq_keys)
        elif endpoint.startswith("tcp://") and not config.zmq_insecure and not _is_loopback(endpoint):
            raise EngineError("beyond 127.0.0.1 it needs zmq_keys (see `tercet keys`), or else zmq_insecure.")


def _is_loopback(endpoint: str) -> bool:
    try:
        return ipaddress.ip_address(urlsplit(endpoint).hostname or "").is_loopback
    except ValueError:
        return False
