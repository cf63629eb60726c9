"""Starting cores and workers as forks of a *fork server*, a process that has done their slow imports once.

Importing torch and transformers takes seconds and some 250 MB. Forks share both, so a further model costs little more
than its weights. `fork_server.py` is the server's side.

A fork is what the new program would have been: a child of its caller, with the caller's environment, folder and CPUs.
The server forks twice and lets the middle process end, and the caller adopts the orphan. So exit codes, signals and
lifelines work as for any child, and no running model needs the server. Only an ancestor can adopt, so a core gets a
server of its own for its workers, which it forks before it has any thread.

A server is reached through an unnamed socket that only its parent holds. Where there is none, or it fails, the process
starts as a new program.
"""

import atexit
import contextlib
import ctypes
import logging
import os
import pickle
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO

from tercet.core.transport.machine import has_gpu_driver
from tercet.core.transport.processes import ALLOCATOR_SETTINGS, ENDING_SIGNALS, child_environment, spawn

log = logging.getLogger(__name__)

ENGINE_MODULES = ("tercet.core.loop", "tercet.workers.process.preload")
TOKENIZER_MODULES = ("transformers.models.auto.tokenization_auto",)  # with which workers read a vocabulary
# The beginnings of the names of variables that libraries read as they load. A server serves one setting of them.
READ_AT_IMPORT = (
    *("HF_", "HUGGINGFACE_", "TRANSFORMERS_", "TORCH_", "PYTORCH_", "ATEN_"),
    *("OMP_", "GOMP_", "MKL_", "LD_", "HOME", "XDG_CACHE_HOME"),
)
THREADS = "OMP_NUM_THREADS"  # a worker applies it by itself, so that models may differ in it
READY = b"r"
IMPORT_SECONDS = 300.0
FORK_SECONDS = 10.0
WAIT_POLL_SECONDS = 0.002
PR_SET_NAME = 15
PR_SET_CHILD_SUBREAPER = 36

ImportSettings = frozenset[tuple[str, str]]


def prctl(option: int, value: int | bytes) -> bool:
    return bool(ctypes.CDLL(None).prctl(option, value, 0, 0, 0) == 0)


def can_fork() -> bool:
    if sys.platform != "linux":  # macOS's libraries do not survive a fork, and only Linux lets a process adopt another
        return False
    if has_gpu_driver():  # CUDA fails in the fork of a process whose imports have looked for it
        return False
    with _adopting() as is_allowed:  # an emulator or a sandbox may refuse
        return is_allowed


def import_settings(environment: Mapping[str, str]) -> ImportSettings:
    return frozenset(item for item in environment.items() if item[0].startswith(READ_AT_IMPORT) and item[0] != THREADS)


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it was removed, as when a release is replaced, and the fork server is still in it
        return os.curdir


@dataclass
class ForkRequest:
    """`python -m module arguments`, with what a child inherits from the process that makes the request."""

    module: str
    arguments: Sequence[str]
    environment: dict[str, str]
    new_session: bool = False
    forks_too: bool = False  # whether it gets a fork server of its own
    folder: str = field(default_factory=_working_folder)
    parent: int = field(default_factory=os.getpid)
    cpus: set[int] = field(default_factory=lambda: os.sched_getaffinity(0))
    open_files: tuple[int, int] = field(default_factory=lambda: resource.getrlimit(resource.RLIMIT_NOFILE))

    def take_on(self) -> None:
        """Runs in the fork."""
        if self.new_session:
            os.setsid()
        os.chdir(self.folder)
        os.sched_setaffinity(0, self.cpus)
        resource.setrlimit(resource.RLIMIT_NOFILE, self.open_files)
        os.environ.clear()
        os.environ.update(self.environment)
        path = filter(None, self.environment.get("PYTHONPATH", "").split(os.pathsep))
        sys.path[:] = dict.fromkeys([*path, *sys.path])
        sys.argv = [self.module, *self.arguments]
        sys.orig_argv = [sys.executable, "-m", *sys.argv]
        prctl(PR_SET_NAME, self.module.encode())  # for ps and top, as the command line stays the server's


class Fork:
    """A child that `subprocess` did not start, with the part of `Popen` that the engine uses."""

    def __init__(self, pid: int, stdin: IO[bytes] | None = None, stdout: IO[bytes] | None = None) -> None:
        self.pid = pid
        self.stdin = stdin
        self.stdout = stdout
        self.returncode: int | None = None
        self._lock = threading.RLock()  # once the child is reaped, its pid may be another's

    def poll(self) -> int | None:
        with self._lock:
            if self.returncode is None:
                try:
                    pid, status = os.waitpid(self.pid, os.WNOHANG)
                except ChildProcessError:  # SIGCHLD is ignored, so the status is lost
                    pid, status = self.pid, 0
                if pid:
                    self.returncode = os.waitstatus_to_exitcode(status)
            return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        began = time.monotonic()
        while (code := self.poll()) is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(WAIT_POLL_SECONDS)
        return code

    def kill(self) -> None:
        with self._lock:
            if self.poll() is None:
                os.kill(self.pid, signal.SIGKILL)


Child = subprocess.Popen[bytes] | Fork


class ForkServer:
    """The parent's side of one server."""

    def __init__(self, process: Child, requests: socket.socket) -> None:
        self.process = process
        self._requests = requests
        self._deadline = time.monotonic() + IMPORT_SECONDS

    @classmethod
    def start(cls, modules: Sequence[str], environment: Mapping[str, str]) -> "ForkServer":
        variables = dict(environment) | ALLOCATOR_SETTINGS
        variables |= {"OPENBLAS_NUM_THREADS": "1"}  # or importing numpy would start threads
        variables.pop(THREADS, None)
        command = [sys.executable, "-P", "-m", "tercet.core.transport.fork_server", *modules]
        ours, theirs = socket.socketpair()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)  # until the server has come to ignore them
        try:
            with theirs:
                process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=variables)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return cls(process, ours)

    @property
    def was_killed(self) -> bool:
        """One that ends by itself has found that it cannot serve, and another would find the same."""
        return (self.process.poll() or 0) < 0

    def is_importing(self, wait_seconds: float = 0) -> bool:
        if self._requests.fileno() < 0:
            return False
        poller = select.poll()
        poller.register(self._requests, select.POLLIN)  # READY is never taken, and so stays to be seen
        return not poller.poll(wait_seconds * 1000) and time.monotonic() < self._deadline

    def fork(self, request: ForkRequest, streams: Sequence[int]) -> int | None:
        """The pid of a new child with these three standard streams, or None if the server fails."""
        while self.is_importing(wait_seconds=1):
            pass
        ours, theirs = socket.socketpair()
        ours.settimeout(FORK_SECONDS)
        try:
            with ours, theirs, ours.makefile("rb") as answer, _adopting():
                socket.send_fds(self._requests, [b"f"], [*streams, theirs.fileno()], socket.MSG_NOSIGNAL)
                theirs.close()
                ours.sendall(pickle.dumps(request), socket.MSG_NOSIGNAL)
                number, is_ready, _ = answer.read().partition(READY)
                pid = int(number)
        except (OSError, ValueError) as error:
            log.debug("The fork server gave no %s, which starts as a new program: %r", request.module, error)
            if isinstance(error, TimeoutError):
                self.close()
            return None
        if not is_ready:  # it may not enter the folder by its name, say, which a new program just inherits
            log.debug("A fork could not be set up, so %s starts as a new program.", request.module)
            Fork(pid).wait()
            return None
        return pid

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._requests.close()


class ForkServers:
    """This process's servers: one, unless its engines differ in a variable that is read at import."""

    def __init__(self) -> None:
        self.modules: Sequence[str] = ()  # what a server imports. With none, every process is a new program
        # Imports change this process's own variables, as OpenCV's does LD_LIBRARY_PATH. If the settings from before
        # are given here, such a change is no reason for another server.
        self.own_settings: ImportSettings | None = None
        self._owner = os.getpid()
        self._servers: dict[ImportSettings, ForkServer] = {}
        self._lock = threading.Lock()

    def find(self, environment: Mapping[str, str]) -> ForkServer | None:
        """The server for children with this environment. It is started if there is none, or it was killed."""
        if not self.modules or os.getpid() != self._owner:
            return None
        settings = import_settings(environment)
        if self.own_settings is not None and settings == import_settings(os.environ):
            settings = self.own_settings
        with self._lock:
            if settings in self._servers and self._servers[settings].was_killed:
                self._servers.pop(settings).close()
            if settings not in self._servers:
                self._servers[settings] = ForkServer.start(self.modules, environment)
            return self._servers[settings]

    def inherit(self, modules: Sequence[str], server: ForkServer) -> None:
        """For a fork that has made a server of its own."""
        self.modules = modules
        self._owner = os.getpid()
        self._servers = {import_settings(os.environ): server}

    def close(self) -> None:
        if os.getpid() == self._owner:  # and not a fork that exits
            with self._lock:
                while self._servers:
                    self._servers.popitem()[1].close()


servers = ForkServers()
atexit.register(servers.close)
_adoption_lock = threading.Lock()


@contextlib.contextmanager
def fork_server(modules: Sequence[str] = ENGINE_MODULES + TOKENIZER_MODULES) -> Iterator[None]:
    """Meanwhile, cores and workers are forks where that is safe. The server begins its imports at once."""
    if servers.modules or not can_fork():
        yield
        return
    servers.modules = modules
    servers.own_settings = import_settings(os.environ)
    try:
        servers.find(child_environment())
        yield
    finally:
        servers.modules = ()
        servers.own_settings = None
        servers.close()


def would_wait(env: Mapping[str, str], wait_seconds: float = 0) -> bool:
    """Whether `start_child` would have to wait for a server's imports."""
    server = servers.find(child_environment(env))
    return server is not None and server.is_importing(wait_seconds)


def start_child(
    module: str, *arguments: str, env: Mapping[str, str] | None = None, reports: bool = False, forks_too: bool = False
) -> Child:
    """As `spawn`, by a fork if there is a server.

    A child that `reports` has a pipe for its standard output, and a session of its own, so that Ctrl-C reaches only
    the caller, which decides what to stop. Any other writes to the caller's standard error.
    """
    environment = child_environment(env)
    if server := servers.find(environment):
        request = ForkRequest(module, arguments, environment, new_session=reports, forks_too=forks_too)
        if child := _fork_with_pipes(server, request, reports):
            return child
    if reports:
        return spawn(module, *arguments, env=env, stdout=subprocess.PIPE, start_new_session=True)
    return spawn(module, *arguments, env=env, stdout=sys.stderr)


def _fork_with_pipes(server: ForkServer, request: ForkRequest, reports: bool) -> Fork | None:
    with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
        stdin, writing = os.pipe()
        theirs.callback(os.close, stdin)
        lifeline = ours.enter_context(open(writing, "wb"))
        stdout, output = 2, None
        if reports:
            reading, stdout = os.pipe()
            theirs.callback(os.close, stdout)
            output = ours.enter_context(open(reading, "rb"))
        if (pid := server.fork(request, [stdin, stdout, 2])) is None:
            return None
        ours.pop_all()
    return Fork(pid, lifeline, output)


@contextlib.contextmanager
def _adopting() -> Iterator[bool]:
    """An orphan goes to the nearest ancestor that asks for orphans. Asking for longer would collect strangers."""
    with _adoption_lock:
        try:
            yield prctl(PR_SET_CHILD_SUBREAPER, 1)
        finally:
            prctl(PR_SET_CHILD_SUBREAPER, 0)
