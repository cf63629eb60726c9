import socket
import time

import psutil

from tercet import LLM


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def cores(parent=None):
    """The core processes that a process has started."""
    return [child for child in psutil.Process(parent).children() if _runs(child, "tercet.core")]


def workers(core):
    return [child for child in core.children() if _runs(child, "tercet.workers")]


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def start_watched(model, **options):
    """An `LLM`, and its core process."""
    before = set(cores())
    llm = LLM(model, device="cpu", **options)
    (core,) = set(cores()) - before
    return llm, core


def _runs(process, module):
    try:
        return module in (process.name(), *process.cmdline())
    except psutil.NoSuchProcess:
        return False
