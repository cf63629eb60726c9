"""The fork server, with a child that imports nothing slow."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tercet.core.client.launchers import LocalCores
from tercet.core.config import EngineConfig
from tercet.core.protocol.errors import EngineError
from tercet.core.transport import forks
from tercet.core.transport.processes import child_environment
from tests.helpers import is_gone, wait_until

PROBE = "tests.core.transport.probe"


@pytest.fixture(autouse=True)
def _own_servers(monkeypatch):
    monkeypatch.setattr(forks, "servers", forks.ForkServers())
    monkeypatch.setattr("tercet.core.transport.machine.GPU_DRIVERS", ())


@contextlib.contextmanager
def probe(action="wait", **options):
    child = forks.start_child(PROBE, action, reports=True, **options)
    with child.stdin, child.stdout:
        try:
            yield child, json.loads(child.stdout.readline())
        finally:
            child.kill()
            child.wait()


def server_process():
    return psutil.Process(forks.servers.find(child_environment()).process.pid)


def module_of(source, tmp_path, monkeypatch):
    (tmp_path / "preloaded.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    return "preloaded"


def test_a_fork_is_a_child_with_its_callers_surroundings(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with forks.fork_server([PROBE]):
        server = server_process()
        monkeypatch.setattr(sys, "path", list(map(os.path.abspath, sys.path)))
        monkeypatch.chdir(tmp_path)
        one_cpu = min(os.sched_getaffinity(0))
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: {one_cpu})
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))  # as importing OpenCV does
        variables = {"OMP_NUM_THREADS": "3", "CUDA_VISIBLE_DEVICES": "5"}
        with probe(env=variables) as (child, report):
            assert report["imported_by"] == server.pid
            assert (report["parent"], report["session"]) == (os.getpid(), child.pid)
            assert (report["folder"], report["cpus"]) == (str(tmp_path), [one_cpu])
            assert report["variables"].items() >= variables.items()
            assert report["descriptors"] == 4, "the three streams, and the folder that lists them"
            assert psutil.Process(child.pid).name() == PROBE[:15]
        assert server.environ().items() >= forks.ALLOCATOR_SETTINGS.items()
        assert [(link.laddr, link.raddr) for link in server.net_connections("all")] == [("", "")]
        with probe(env={"HF_HOME": str(tmp_path)}) as (child, report):
            assert report["imported_by"] not in (server.pid, child.pid), "this variable is read at import"
    assert is_gone(server) and not psutil.pid_exists(report["imported_by"])


def test_forks_go_on_once_the_working_folder_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(map(os.path.abspath, sys.path)))
    with forks.fork_server([PROBE]):
        server = server_process()
        monkeypatch.chdir(tmp_path)
        tmp_path.rmdir()
        with probe() as (_, report):
            assert report["imported_by"] == server.pid


def test_a_fork_that_cannot_enter_its_callers_folder_gives_way_to_a_new_program(tmp_path, monkeypatch, capfd):
    """As under sudo, from another user's home. Root may enter any folder, so this one does not exist."""
    folder = os.getcwd()
    monkeypatch.setattr(sys, "path", list(map(os.path.abspath, sys.path)))
    with forks.fork_server([PROBE]):
        children = set(psutil.Process().children())
        monkeypatch.setattr(os, "getcwd", lambda: str(tmp_path / "closed"))
        with probe() as (child, report):
            assert (report["imported_by"], report["folder"]) == (child.pid, folder)
        assert set(psutil.Process().children()) <= children, "the fork is reaped"
    assert capfd.readouterr().err == ""


def test_exit_codes_signals_and_lifelines(capfd):
    with forks.fork_server([PROBE]):
        with probe("exit") as (child, _):
            assert child.wait(10) == 7
        with probe("raise") as (child, _):
            assert child.wait(10) == 1
            assert "RuntimeError: The probe fails." in capfd.readouterr().err
        with probe() as (child, _):
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(0.01)
            os.kill(child.pid, signal.SIGUSR1)
            assert child.wait(10) == -signal.SIGUSR1
        with probe() as (child, _):
            child.stdin.close()
            assert child.wait(10) == 0


def test_a_fork_forks_its_own_children_which_end_with_it():
    with forks.fork_server([PROBE]), probe("nest", forks_too=True) as (child, report):
        assert report["child"]["imported_by"] == server_process().pid
        assert report["child"]["parent"] == child.pid
        family = psutil.Process(child.pid).children()
        assert len(family) == 2, "its server and its child"
        child.kill()
        wait_until(lambda: all(map(is_gone, family)))


def test_threads_may_ask_at_once():
    def parent_of_a_fork(_):
        with probe() as (_, report):
            return report["parent"], report["imported_by"]

    with forks.fork_server([PROBE]), ThreadPoolExecutor(4) as pool:
        assert set(pool.map(parent_of_a_fork, range(8))) == {(os.getpid(), server_process().pid)}


def test_a_lost_server_harms_no_fork_and_is_replaced(monkeypatch):
    with forks.fork_server([PROBE]), probe() as (first, _):
        server = server_process()
        server.terminate()  # as systemd does to a service that is still to drain
        with probe() as (_, report):
            assert report["imported_by"] == server.pid
        server.kill()
        wait_until(lambda: is_gone(server))
        with probe() as (_, report):
            assert report["imported_by"] == server_process().pid != server.pid

        server = server_process()
        server.suspend()
        with monkeypatch.context() as patch:
            patch.setattr(forks, "FORK_SECONDS", 0.05)
            with probe() as (child, report):
                assert report["imported_by"] == child.pid
        assert is_gone(server) and server_process().is_running()
        assert first.poll() is None


@pytest.mark.parametrize(
    "source", ["raise ImportError", "import threading, time\nthreading.Thread(target=time.sleep, args=[1]).start()"]
)
def test_a_server_that_cannot_fork_safely_gives_way_to_new_programs(source, tmp_path, monkeypatch, capfd):
    with forks.fork_server([PROBE, module_of(source, tmp_path, monkeypatch)]):
        server = forks.servers.find(child_environment())
        with probe() as (child, report):
            assert report["imported_by"] == child.pid
        server.process.wait(10)
        assert forks.servers.find(child_environment()) is server, "no other is tried"
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("machine", ["macOS", "GPU", "no adoption"])
def test_there_is_no_server_where_forks_are_unsafe(machine, monkeypatch):
    if machine == "macOS":
        monkeypatch.setattr(sys, "platform", "darwin")
        monkeypatch.delattr(forks, "prctl")
        monkeypatch.delattr(os, "sched_getaffinity")
    elif machine == "GPU":
        monkeypatch.setattr("tercet.core.transport.machine.GPU_DRIVERS", (os.devnull,))
    else:
        monkeypatch.setattr(forks, "prctl", lambda *_: False)
    with forks.fork_server([PROBE]), probe() as (child, report):
        assert forks.servers.find(child_environment()) is None
        assert report["imported_by"] == child.pid


def test_a_launcher_neither_starts_nor_closes_slowly_while_the_server_imports(tmp_path, monkeypatch):
    endless = module_of("import threading\nthreading.Event().wait()", tmp_path, monkeypatch)
    with forks.fork_server([endless]), ThreadPoolExecutor(1) as pool:
        launcher = LocalCores(EngineConfig(model="none"))
        waiting = pool.submit(launcher.wait_ready)
        launcher.close()
        with pytest.raises(EngineError, match="shut down"):
            waiting.result(10)
        assert launcher.processes == []
