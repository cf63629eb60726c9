"""What a worker and a constraint's process say to each other, and the limits of that process.

The worker sends `Compile`, and then a `MaskRequest` for each step. Each is answered by a `Reply`.
"""

import socket
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

T = TypeVar("T")


class Limits(Struct):
    """A process that passes one of these is ended. Times are CPU time, so a busy machine refuses nothing more."""

    memory_bytes: int = 768 << 20
    stack_bytes: int = 64 << 20  # llguidance recurses along chains of rules and lists of properties
    compile_seconds: float = 5.0
    mask_seconds: float = 0.01  # on average, for each token that is generated
    token_seconds: float = 0.0001  # for each token that a resumed sequence catches up with
    spare_seconds: float = 1.0  # how far slow masks may run ahead of those averages


class Compile(Struct):
    constraint: dict[str, Any]
    limits: Limits


class CursorMove(Struct, array_like=True):
    """Advance a cursor, which is one sequence's place in the grammar, and compute its mask. A new id starts one."""

    cursor_id: int
    token_ids: list[int]
    continues_text: bool  # whether the decoder's prompt holds more than a start token
    draft_ids: list[int] = []  # the mask is the one after these too, but the cursor stays before them


class MaskRequest(Struct):
    """Applied in the order of the fields."""

    forks: list[tuple[int, int]] = []  # (a new cursor, the one that it copies)
    dropped: list[int] = []
    moves: list[CursorMove] = []


class Reply(Struct):
    memory_bytes: int  # what the process has taken so far
    errors: dict[int, str] = {}  # by move; a constraint that does not compile has one, at 0
    complete: list[bool] = []  # for each move, whether the text so far satisfies the constraint
    masks: bytes = b""  # [moves, mask_bytes]: a bit for each token, lowest first


def mask_bytes(vocab_size: int) -> int:
    """llguidance writes whole words of 32 bits."""
    return 4 * ((vocab_size + 31) // 32)


def send(connection: socket.socket, message: Struct) -> None:
    frame = msgspec.msgpack.encode(message)
    connection.sendall(len(frame).to_bytes(4) + frame)


def receive(connection: socket.socket, kind: type[T]) -> T:
    """Raises `ConnectionError` if the other side is gone."""
    size = int.from_bytes(_read(connection, 4))
    return msgspec.msgpack.decode(_read(connection, size), type=kind)


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (part := connection.recv(size - len(data), socket.MSG_WAITALL)):
            raise ConnectionError
        data += part
    return data
