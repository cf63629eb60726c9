"""The tests start all of Tercet's processes from its fork server, and the commands too.

A fork is a child of its caller, so tests may signal it and wait for it. The tests that are about starting have the
mark `fresh`, and get no forks.
"""

import inspect
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass

from tercet.core.transport import forks
from tercet.core.transport.processes import child_environment

FORKED = ("tercet", "tercet.workers", "benchmarks.gpu_check")
PRELOADED = (
    *forks.ENGINE_MODULES,
    *(__name__, "tercet.frontend.cli.commands", "tercet.frontend.http.uvicorn_server"),
    *("transformers.models.auto.processing_auto", "transformers.models.llama.modeling_llama"),
)


@dataclass
class CommandRequest(forks.ForkRequest):
    prepare: Callable[[], object] | None = None

    def take_on(self):
        super().take_on()
        if self.prepare:
            self.prepare()
        if threads := os.environ.get(forks.THREADS):  # only a worker applies it by itself
            sys.modules["torch"].set_num_threads(int(threads))


class Popen(subprocess.Popen):
    """For `python -m`. It forks if the module is one of the `FORKED`, and starts any other as usual."""

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        words, environment = list(map(str, given["args"])), dict(given["env"] or os.environ)
        module, *words = words[words.index("-m") + 1 :]
        folder = str(given["cwd"] or os.getcwd())
        path = folder, environment.get("PYTHONPATH"), child_environment()["PYTHONPATH"]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, path))
        if module not in FORKED or (server := forks.servers.find(environment)) is None:
            return super()._execute_child(*arguments)
        request = CommandRequest(module, words, environment, given["start_new_session"], folder=folder)
        request.forks_too = module != "tercet.workers"
        request.prepare = given["preexec_fn"]
        ends = [given[name] for name in ("p2cread", "c2pwrite", "errwrite")]
        self.pid = server.fork(request, [number if end == -1 else end for number, end in enumerate(ends)])
        assert self.pid is not None, "the fork server has failed"
        self._child_created = True
        pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        return self._close_pipe_fds(*(given[name] for name in pipes))


def install():
    """From now on, the engine's processes are forks. The server starts when the first is needed."""
    if forks.can_fork():
        forks.servers.modules = PRELOADED


def start_server():
    """Ahead of the first fork, for tests that count this process's children and files."""
    forks.servers.find(child_environment())
