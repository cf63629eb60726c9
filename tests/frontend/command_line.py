"""Running `tercet`: in this process over the shared engine, or as a process of its own."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import psutil

from tercet.frontend import cli
from tests import forks
from tests.helpers import is_gone, wait_until

TERCET = [sys.executable, "-m", "tercet"]


class InProcess:
    """Call it with a command line. `engine` stands in for the one that the command would start."""

    def __init__(self, capture):
        self.engine, self.started, self._capture = None, [], capture

    def start(self, config):
        self.started.append(config)
        assert self.engine is not None, "a model was loaded"
        return contextlib.nullcontext(self.engine)

    def __call__(self, *words):
        self._capture.readouterr()
        status = cli.run(list(map(str, words)))
        self.out, self.err = self._capture.readouterr()
        return status

    def refusal(self, *words, status=1):
        """The one line with which a command ends before it loads a model."""
        started = len(self.started)
        assert self(*words) == status, self.err
        assert (self.out, self.err.count("\n"), len(self.started)) == ("", 1, started), self.err
        return self.err


def write_lines(name, *rows):
    Path(name).write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows), "utf-8")


def read_records(name="out"):
    """By id, of which none may be there twice."""
    lines = [json.loads(line) for line in Path(name).read_text("utf-8-sig").splitlines() if line.strip()]
    records = {line.get("custom_id", line["id"]): line for line in lines}
    assert len(records) == len(lines)
    return records


@contextlib.contextmanager
def process(*words, **options):
    """Once it has children, `family()` notes them. None may outlive it."""
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    children = []
    with forks.Popen([*TERCET, *map(str, words)], **options) as running:

        def family():
            children[:] = psutil.Process(running.pid).children(recursive=True)
            return children

        running.family = family
        try:
            yield running
        finally:
            running.kill()
    wait_until(lambda: all(map(is_gone, children)), 5)
