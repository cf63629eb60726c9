"""Socket options that both ends agree on: heartbeats, and CURVE keys."""

from pathlib import Path

import zmq

from tercet.core.protocol.errors import EngineError
from tercet.core.protocol.messages import HEARTBEAT_MS, HEARTBEAT_TIMEOUT_MS

Socket = zmq.Socket[bytes]


def open_socket(context: zmq.Context[Socket], kind: int) -> Socket:
    socket = context.socket(kind)
    socket.setsockopt(zmq.LINGER, 0)
    # At this mark libzmq stops reading, heartbeats too, and aborts the process if the peer then
    # leaves.
    socket.setsockopt(zmq.RCVHWM, 0)
    socket.setsockopt(zmq.HEARTBEAT_IVL, HEARTBEAT_MS)
    socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, HEARTBEAT_TIMEOUT_MS)
    return socket


def open_dealer(context: zmq.Context[Socket], endpoint: str, keys: str | None) -> Socket:
    """A socket to a core, not yet connected.

    It has no high-water marks, so it neither blocks nor stops reading.
    """
    socket = open_socket(context, zmq.DEALER)
    socket.setsockopt(zmq.SNDHWM, 0)
    socket.setsockopt(zmq.IPV6, "[" in endpoint)
    if keys is not None:
        socket.curve_serverkey = read_key(keys, "server.key")[0]
        socket.curve_publickey, socket.curve_secretkey = read_key(keys, "client.key_secret")
    return socket


def create_keys(folder: str) -> None:
    """Write a server's and a client's key pair.

    The core admits the holders of every *.key in the folder.
    """
    from zmq.auth import create_certificates

    Path(folder).mkdir(mode=0o700, parents=True)
    for name in ("server", "client"):
        Path(create_certificates(folder, name)[1]).chmod(0o600)


def read_key(folder: str, name: str) -> tuple[bytes, bytes]:
    """The public key, and the secret one if the file has it."""
    from zmq.auth import load_certificate

    try:
        public, secret = load_certificate(Path(folder, name))
    except (OSError, ValueError) as error:
        raise EngineError(f"Cannot read the key {name}: {error}. `tercet keys FOLDER` makes a set.") from None
    return public, secret or b""
