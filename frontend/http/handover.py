"""Passing the port from one server to the next, so that no connection is refused between them.

The old server sends its listening sockets through a Unix socket. Both then hold the same queue of connections, from
which one accepts at a time. SO_REUSEPORT would give each a queue of its own, which is lost when that server closes,
and would let unrelated servers share a port unnoticed.

The Unix socket is in Linux's abstract namespace, whose scope is that of the port. Anyone may connect to it or take
its name, so each side checks that the other runs as the same user.

A successor sends `TAKE` or `ASK`. It gets the sockets for `TAKE`, and for `ASK` only from a server that is stopping.
The port changes hands when it then sends `READY`, or when the old server hangs up.
"""

import contextlib
import logging
import os
import select
import socket
import struct
import sys
import threading
from collections.abc import Iterator
from typing import Self

log = logging.getLogger(__name__)

IS_SUPPORTED = sys.platform == "linux"
TAKE, ASK, READY, SOCKETS = b"T", b"A", b"R", b"S"
ANSWER_SECONDS = 5.0
POLL_SECONDS = 0.05
MAX_SOCKETS = 64
PEER = struct.Struct("iII")  # its process, user and group


class Handover:
    """A server's hold on its port."""

    def __init__(
        self,
        listeners: list[socket.socket],
        host: str,
        door: socket.socket | None = None,
        old: socket.socket | None = None,
    ) -> None:
        self.listeners = listeners
        self._host = host
        self._door = door  # where successors connect. It passes on with the listeners
        self._old = old  # to the server that still accepts on them
        self.may_accept = old is None
        self.is_ready = False  # set by the server, once it could answer at once
        self.is_stopping = False  # likewise
        self.has_successor = False  # which has the sockets, and may still be loading
        self.is_replaced = False
        self._ended = threading.Event()

    @classmethod
    def from_old_server(cls, host: str, port: int, even_if_serving: bool) -> Self | None:
        """None if no server of this user's hands the port over."""
        if not IS_SUPPORTED:
            return None
        old = socket.socket(socket.AF_UNIX)
        old.settimeout(ANSWER_SECONDS)
        descriptors: list[int] = []
        with contextlib.suppress(OSError):
            old.connect(_door_name(host, port))
            if _is_same_user(old):
                old.sendall(TAKE if even_if_serving else ASK)
                _, descriptors, _, _ = socket.recv_fds(old, len(SOCKETS), MAX_SOCKETS)
        if not descriptors:
            old.close()
            return None
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        door, *listeners = (socket.socket(fileno=descriptor) for descriptor in descriptors)
        return cls(listeners, host, door, old)

    @contextlib.contextmanager
    def kept(self) -> Iterator[Self]:
        """Meanwhile, a thread talks to the server before this one, and then to those after it."""
        thread = threading.Thread(target=self._keep, name="tercet-handover", daemon=True)
        thread.start()
        try:
            yield self
        finally:
            self._ended.set()
            thread.join()
            for listener in self.listeners:
                listener.close()

    def _keep(self) -> None:
        door = self._door or self._open_door()
        if door is None:
            return
        with door:
            if self._old is not None:
                self._succeed(self._old)
            while not (self._ended.is_set() or self.is_replaced):
                if _is_readable(door):
                    with contextlib.suppress(OSError):  # the caller has left
                        self._answer(door)

    def _open_door(self) -> socket.socket | None:
        """A server that has just closed the port may still have the name."""
        while IS_SUPPORTED and not self._ended.is_set():
            with contextlib.suppress(OSError):
                name = _door_name(self._host, self.listeners[0].getsockname()[1])
                return socket.create_server(name, family=socket.AF_UNIX)
            self._ended.wait(POLL_SECONDS)
        return None

    def _succeed(self, old: socket.socket) -> None:
        with old:
            while not self.is_ready and not _is_readable(old):
                if self._ended.is_set():
                    return
            self.may_accept = True
            with contextlib.suppress(OSError):  # it has hung up first
                old.sendall(READY)

    def _answer(self, door: socket.socket) -> None:
        door.settimeout(POLL_SECONDS)
        new, _ = door.accept()
        with new:
            new.settimeout(ANSWER_SECONDS)
            if not _is_same_user(new):
                return
            wish = new.recv(1)
            if wish != TAKE and not (wish == ASK and self.is_stopping):
                return
            socket.send_fds(new, [SOCKETS], [each.fileno() for each in (door, *self.listeners)])
            self.has_successor = True
            try:
                self.is_replaced = self._wait_for_successor(new)
            finally:
                self.has_successor = self.is_replaced

    def _wait_for_successor(self, new: socket.socket) -> bool:
        """Whether it takes the port."""
        log.info("A new server is starting, and will take this port.")
        while not _is_readable(new):
            if self.is_stopping or self._ended.is_set():
                return True
        if new.recv(1) == READY:
            return True
        log.warning("The new server has ended before it took the port, so this one goes on.")
        return False


def _door_name(host: str, port: int) -> str:
    return f"\0tercet-{os.geteuid()}-{port}-{host}"


def _is_same_user(connection: socket.socket) -> bool:
    _, user, _ = PEER.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, PEER.size))
    return bool(user == os.geteuid())


def _is_readable(connection: socket.socket) -> bool:
    """It waits a moment. select() would fail on a descriptor above 1,023."""
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(POLL_SECONDS * 1000))
