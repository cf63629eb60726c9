"""`python -m tercet.core.transport.fork_server MODULE...`: import the modules, then fork for each request.

Standard input is the socket to the parent, and the server ends when that closes. A request is four descriptors: the
fork's standard streams, and a socket from which the fork reads its `ForkRequest` and to which it writes its pid,
and then `READY` once it is set up. `forks.py` has the reasons, and the parent's side.
"""

import atexit
import contextlib
import gc
import importlib
import logging
import os
import pickle
import runpy
import signal
import socket
import sys
import tempfile
import time
import weakref
from collections.abc import Sequence

from tercet.core.transport import forks
from tercet.core.transport.contexts import collector_paused
from tercet.core.transport.log_format import configure_logging
from tercet.core.transport.processes import ENDING_SIGNALS

log = logging.getLogger("tercet.forks")

ADOPTION_POLL_SECONDS = 0.0005


class QuickExit:
    """Ends the process after all other exit handlers, as taking torch's modules apart would copy their pages."""

    def __init__(self) -> None:
        self.status = 1
        atexit.register(self._exit)

    def _exit(self) -> None:
        forks.servers.close()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(self.status)


def main(modules: Sequence[str]) -> None:
    for number in ENDING_SIGNALS:  # they are for the parent, which may need a fork while it drains
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    ending = QuickExit()
    requests = socket.socket(fileno=os.dup(0))
    _become_server()
    try:
        _preload(modules)
    except Exception:  # a worker that starts as a new program will report a fault in its imports
        configure_logging()
        log.debug("There is no fork server, so each model does its own imports.", exc_info=True)
        return

    request = _serve(requests, modules)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        runpy.run_module(request.module, run_name="__main__", alter_sys=True)
        ending.status = 0
    except SystemExit as end:
        if end.code is None or isinstance(end.code, int):
            ending.status = end.code or 0
        raise


def _become_server() -> None:
    """Let go of the standard input and output, whose ends others wait for."""
    forks.prctl(forks.PR_SET_NAME, b"tercet.forks")
    with open(os.devnull, "r+b") as nowhere:
        os.dup2(nowhere.fileno(), 0)
        os.dup2(nowhere.fileno(), 1)


def _preload(modules: Sequence[str]) -> None:
    with collector_paused():
        for name in modules:
            importlib.import_module(name)
        gc.freeze()  # or each fork's first collection would copy the pages that they share
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False  # or each fork would unregister torch's operators as it ends
    if len(os.listdir("/proc/self/task")) > 1:
        raise RuntimeError("An import has started a thread, whose locks would stay held in a fork.")


def _serve(requests: socket.socket, modules: Sequence[str]) -> forks.ForkRequest:
    """Returns only in a fork, once that is set up."""
    while True:
        with requests:
            *streams, descriptor = _next_fork(requests)
        with socket.socket(fileno=descriptor) as caller:
            request = _take_request(caller, streams)
            if not request.forks_too:
                return request
            ours, requests = socket.socketpair()
            if pid := os.fork():
                requests.close()
                forks.servers.inherit(modules, forks.ForkServer(forks.Fork(pid), ours))
                return request
            ours.close()  # this copy goes round again, as the fork's own server
            _become_server()


def _next_fork(requests: socket.socket) -> list[int]:
    """Returns only in a fork, with the descriptors that were sent for it."""
    with contextlib.suppress(ConnectionError):  # the parent has ended
        requests.sendall(forks.READY)
        while descriptors := socket.recv_fds(requests, 1, 4)[1]:
            with contextlib.suppress(OSError):  # the caller sees its socket close
                if _fork_orphan():
                    return descriptors
            for descriptor in descriptors:
                os.close(descriptor)
    os._exit(0)


def _fork_orphan() -> bool:
    """True in the new process, once it has been adopted."""
    if middle := os.fork():
        os.waitpid(middle, 0)
        return False
    middle = os.getpid()
    try:
        is_middle = os.fork() != 0
    except OSError:
        is_middle = True
    if is_middle:
        os._exit(0)
    while os.getppid() == middle:
        time.sleep(ADOPTION_POLL_SECONDS)
    return True


def _take_request(caller: socket.socket, streams: Sequence[int]) -> forks.ForkRequest:
    try:
        with caller.makefile("rb") as source:
            request: forks.ForkRequest = pickle.load(source)
        if os.getppid() != request.parent:
            os._exit(1)
        caller.sendall(b"%d" % os.getpid())
        _take_streams(streams)
        tempfile.tempdir = None
        request.take_on()
        caller.sendall(forks.READY)
    except (OSError, EOFError, pickle.UnpicklingError):  # the caller has ended, has given up, or will start a program
        os._exit(1)
    return request


def _take_streams(streams: Sequence[int]) -> None:
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", buffering=1 if os.isatty(1) else -1, closefd=False)  # noqa: SIM115


if __name__ == "__main__":
    main(sys.argv[1:])
