"""The worker's side: starting, sharing and ending the constraints' processes. Only the step loop calls this."""

import contextlib
import socket
import subprocess
import threading
from collections import OrderedDict
from concurrent.futures import Future
from typing import Any

import msgspec

from tercet.core.protocol.steps import CommandDone, constraint_digest
from tercet.core.transport.processes import spawn
from tercet.workers.constraints.messages import Compile, Limits, MaskRequest, Reply, receive, send

# The processes that are kept for later requests while no request uses them.
MAX_IDLE_PROCESSES = 32
MAX_IDLE_BYTES = 256 << 20


class ConstraintServer:
    """The process that holds the tokenizer's tables. It starts with the first constraint, and again if it is lost."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._tokenizer: bytes | None = None
        # Writing a tokenizer out holds the GIL, so it is done before there are steps to pause.
        with contextlib.suppress(Exception):  # there is none, or some of it is written in Python
            described = tokenizer.backend_tokenizer.to_str().encode()
            self._tokenizer = msgspec.msgpack.encode(
                (described, vocab_size, tokenizer.eos_token_id, tokenizer.unk_token_id)
            )

    def fork(self, connection: socket.socket) -> None:
        """Have a new process serve the other end of `connection`. This may block."""
        if self._tokenizer is None:
            raise ValueError("it needs a fast tokenizer, one of the tokenizers library, and this model has none.")
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.close()
                self._socket, theirs = socket.socketpair()
                with theirs:
                    descriptor = theirs.fileno()
                    self._process = spawn("tercet.workers.constraints", str(descriptor), pass_fds=[descriptor])
                assert self._process.stdin is not None
                with self._process.stdin as pipe:
                    pipe.write(self._tokenizer)
            socket.send_fds(self._socket, [b"f"], [connection.fileno()])

    def close(self) -> None:
        if self._process is not None:
            self._socket.close()
            self._process.wait()
            self._process = None


class ConstraintProcess:
    """The process of one constraint, which all requests with that constraint share."""

    def __init__(self, server: ConstraintServer, constraint: dict[str, Any], limits: Limits) -> None:
        self.digest = constraint_digest(constraint)
        self.compiled: Future[None] = Future()
        self.error: str | None = None  # why it did not compile, or why it ended
        self.memory_bytes = 0
        self.request = MaskRequest()  # collects what the next step tells it
        self._limits = limits
        try:
            self._socket, theirs = socket.socketpair()
        except OSError as error:
            self._refuse(f"its process cannot be started: {error}")
        else:
            threading.Thread(target=self._compile, args=(server, theirs, constraint), daemon=True).start()

    def send_request(self) -> None:
        request, self.request = self.request, MaskRequest()
        if self.error is None:
            with contextlib.suppress(OSError):  # `receive_reply` finds out
                send(self._socket, request)

    def receive_reply(self) -> Reply | None:
        """The answer to `send_request`, or None if the process has ended."""
        if self.error is None:
            with contextlib.suppress(OSError):
                reply = receive(self._socket, Reply)
                self.memory_bytes = reply.memory_bytes
                return reply
        self.error = self.error or self._over_limits(f"{self._limits.mask_seconds * 1000:g} ms for each token")
        return None

    def is_usable(self) -> bool:
        """Whether it is compiling, or has compiled and is still alive."""
        if not self.compiled.done():
            return True
        try:
            return self.error is None and bool(self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def close(self) -> None:
        """End the process, even in the middle of compiling."""
        with contextlib.suppress(OSError, AttributeError):  # it has ended, or it never had a socket
            self._socket.shutdown(socket.SHUT_RDWR)
            self.compiled.add_done_callback(lambda _: self._socket.close())

    def _compile(self, server: ConstraintServer, theirs: socket.socket, constraint: dict[str, Any]) -> None:
        try:
            with theirs:
                server.fork(theirs)
            send(self._socket, Compile(constraint, self._limits))
            reply = receive(self._socket, Reply)
        except ConnectionError:
            self._refuse(self._over_limits(f"{self._limits.compile_seconds:g} s to compile"))
        except (OSError, ValueError) as error:
            self._refuse(str(error))
        else:
            self.memory_bytes = reply.memory_bytes
            if reply.errors:
                self._refuse(reply.errors[0])
            else:
                self.compiled.set_result(None)

    def _refuse(self, cause: str) -> None:
        self.error = f"Bad structured_outputs: {cause}"
        self.compiled.set_result(None)

    def _over_limits(self, time: str) -> str:
        return (
            f"the constraint is too complex. It needs over {time}, or over {self._limits.memory_bytes >> 20} MiB, or "
            "its rules refer to each other too deeply. Simplify it."
        )


class ConstraintProcesses:
    """The processes of the constraints that the core holds, each under a key, and of those used last."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self.limits = Limits()
        self._server = ConstraintServer(tokenizer, vocab_size)
        self._by_digest: OrderedDict[bytes, ConstraintProcess] = OrderedDict()  # the longest unused first
        self._held: dict[int, ConstraintProcess] = {}
        self._compiling: set[int] = set()  # the keys that the core waits to hear of
        self._ready: set[int] = set()  # the keys that it believes to be usable

    @property
    def is_compiling(self) -> bool:
        return bool(self._compiling)

    def hold(self, key: int, constraint: dict[str, Any]) -> ConstraintProcess:
        """Compile the constraint in the background, unless its process is still there."""
        digest = constraint_digest(constraint)
        if (process := self._by_digest.pop(digest, None)) is None or not process.is_usable():
            if process is not None:
                process.close()
            process = ConstraintProcess(self._server, constraint, self.limits)
        self._by_digest[digest] = self._held[key] = process
        self._compiling.add(key)
        return process

    def release(self, key: int) -> None:
        del self._held[key]
        self._compiling.discard(key)
        self._ready.discard(key)
        held, idle, idle_bytes = {process.digest for process in self._held.values()}, 0, 0
        for digest, process in reversed(list(self._by_digest.items())):
            if digest in held:
                continue
            sound = process.compiled.done() and process.error is None
            if sound and idle < MAX_IDLE_PROCESSES and idle_bytes + process.memory_bytes <= MAX_IDLE_BYTES:
                idle, idle_bytes = idle + 1, idle_bytes + process.memory_bytes
            else:
                self._by_digest.pop(digest).close()

    def find(self, constraint: dict[str, Any]) -> ConstraintProcess:
        """The process of a constraint that is held."""
        return self._by_digest[constraint_digest(constraint)]

    def take_reports(self) -> list[CommandDone]:
        """What the core has yet to hear: the constraints that are done compiling, and those that were lost since."""
        done = {key for key in self._compiling if self._held[key].compiled.done()}
        lost = {key for key in self._ready if self._held[key].error is not None}
        reports = [CommandDone(key, self._held[key].error) for key in done | lost]
        self._compiling -= done
        self._ready = (self._ready - lost) | {report.key for report in reports if report.error is None}
        return reports

    def close(self) -> None:
        for process in self._by_digest.values():
            process.close()
        self._server.close()
