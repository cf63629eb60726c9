"""Tercet's processes as forks of a *template*, a process that has done their slow imports once.

A fork is what the command would have been: a child of its caller, with its streams, folder, environment and session.
So tests may signal it and wait for it. The tests that are about starting have the mark `fresh`, and get no forks.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import inspect
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from tercet.core.supervisor import ALLOCATOR_SETTINGS
from tercet.core.transport import processes

FORKED = ("tercet", "tercet.core", "tercet.workers", "benchmarks.gpu_check")
PRELOADED = (
    *("tercet.core.loop", "tercet.workers.process.worker", "tercet.frontend.cli.commands"),
    *("tercet.frontend.http.uvicorn_server", "transformers.models.auto.processing_auto"),
    *("transformers.models.auto.modeling_auto", "transformers.models.llama.modeling_llama"),
)
READ_AT_IMPORT = ("HF_", "TRANSFORMERS_", "OMP_", "CUDA_", "HOME")  # so a template serves only one setting of these
SIGNALS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL, signal.SIGUSR2: signal.SIG_DFL}
PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 15, 36
GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg")  # CUDA fails in the fork of a process whose imports have looked for it

enabled = sys.platform == "linux" and not any(map(os.path.exists, GPU_DRIVERS))
_own_settings = None  # in a template and its forks
_lock = threading.Lock()


class Command(NamedTuple):
    module: str
    words: list[str]
    path: list[str]
    folder: str
    environment: dict[str, str]
    new_session: bool
    prepare: Callable[[], object] | None


class Popen(subprocess.Popen):
    """For `python -m`. It forks if the module is one of the `FORKED`, and starts any other as usual."""

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        words, environment = list(map(str, given["args"])), dict(given["env"] or os.environ)
        is_safe = words[1] == "-P"  # which keeps its folder out of the path
        module, *words = words[words.index("-m") + 1 :]
        settings, folder = _settings(environment), str(given["cwd"] or os.getcwd())
        if not enabled or module not in FORKED or _own_settings not in (None, settings):
            return super()._execute_child(*arguments)
        path = [folder] * (not is_safe) + environment.get("PYTHONPATH", "").split(os.pathsep)
        session, prepare = given["start_new_session"], given["preexec_fn"]
        command = Command(module, words, list(filter(None, path)), folder, environment, session, prepare)
        ends = [given[name] for name in ("p2cread", "c2pwrite", "errwrite")]
        streams = [number if end == -1 else end for number, end in enumerate(ends)]
        self.pid, self._child_created = _fork(command, streams, settings), True
        pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        return self._close_pipe_fds(*(given[name] for name in pipes))


def install():
    """From now on, the engine starts its processes with this module's `Popen`."""
    processes.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": Popen})


def start_template():
    """Ahead of the first fork, for tests that count this process's children and files."""
    if enabled:
        _template(_settings(os.environ))


def _settings(environment):
    return frozenset(item for item in environment.items() if item[0].startswith(READ_AT_IMPORT))


@cache
def _template(settings):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    environment = dict(os.environ.items() - _settings(os.environ) | settings)
    environment |= ALLOCATOR_SETTINGS  # only a new program reads them
    with theirs:
        command = [sys.executable, "-m", __name__]
        process = subprocess.Popen(command, stdin=theirs, cwd=Path(__file__).parents[1], env=environment)
    atexit.register(lambda: (process.kill(), process.wait(), ours.close()))
    return ours


def _fork(command, streams, settings):
    """Returns the child's pid, once it is all set up."""
    reading, writing = os.pipe()
    with open(reading, "rb") as answer, _adopting() if _own_settings is None else contextlib.nullcontext():
        with open(writing, "wb"):
            if _own_settings is None:
                socket.send_fds(_template(settings), [pickle.dumps(command)], [*streams, writing])
            elif not os.fork():  # this process is a fork, so it has the imports too
                atexit._clear()
                _become(command, *streams, writing)
        return int(answer.read())


@contextlib.contextmanager
def _adopting():
    """The template's fork is an orphan, which goes to the nearest ancestor that asks for orphans."""
    with _lock:
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            yield
        finally:
            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _become(command, stdin, stdout, stderr, answer):
    """Run the command in this fork, and never return."""
    status = 1
    try:
        gc.freeze()  # the parent's sockets must never be collected, as their numbers will be used again
        signal.set_wakeup_fd(-1)
        for number, handler in SIGNALS.items():
            signal.signal(number, handler)
        for number, stream in enumerate([os.dup(stream) for stream in (stdin, stdout, stderr)]):
            os.dup2(stream, number)
        _take_on(command)
        os.write(answer, str(os.getpid()).encode())
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        runpy.run_module(command.module, run_name="__main__", alter_sys=True)
        status = 0
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            threading._shutdown()
            atexit._run_exitfuncs()
            sys.stdout.flush()
        finally:
            os._exit(status if isinstance(status, int) else 1)


def _take_on(command):
    if command.new_session:
        os.setsid()
    os.chdir(command.folder)
    os.environ.clear()
    os.environ.update(command.environment)
    sys.argv, tempfile.tempdir = [command.module, *command.words], None
    sys.orig_argv = [sys.executable, "-m", *sys.argv]
    sys.path[:] = dict.fromkeys([*command.path, *sys.path])
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout.reconfigure(line_buffering=os.isatty(1))
    ctypes.CDLL(None).prctl(PR_SET_NAME, command.module.encode(), 0, 0, 0)  # as its command line is the template's
    if command.prepare:
        command.prepare()


def _serve():
    """Be the template, until the tests end."""
    global _own_settings
    _own_settings = _settings(os.environ)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with processes.collector_paused():
        for name in PRELOADED:
            importlib.import_module(name)
        gc.freeze()
    install()
    requests = socket.socket(fileno=os.dup(0))
    while (request := socket.recv_fds(requests, 1 << 20, 4))[0]:
        command, descriptors = pickle.loads(request[0]), request[1]
        if not (middle := os.fork()):
            middle = os.getpid()
            if os.fork():
                os._exit(0)
            while os.getppid() == middle:
                time.sleep(0.001)
            _become(command, *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        os.waitpid(middle, 0)


if __name__ == "__main__":
    importlib.import_module(__spec__.name)._serve()  # under its own name, which the pickles use
