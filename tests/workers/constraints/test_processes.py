"""The limits of a constraint's process, and when it starts and ends."""

import contextlib
import itertools

import psutil
import pytest

from tercet.workers.constraints import processes as module
from tercet.workers.constraints.messages import CursorMove, Limits
from tercet.workers.constraints.processes import ConstraintProcesses
from tests.checkpoints import VOCAB, tiny_tokenizer
from tests.helpers import is_gone, wait_until

TOKENIZER = tiny_tokenizer()
RUNAWAY = {"regex": "a?" * 50_000}
AMBIGUOUS = {"grammar": "start: text\ntext: text text | /[a-z ]/"}  # each mask costs more than the last
KEYS = itertools.count()


@pytest.fixture(scope="module")
def shared():
    processes = ConstraintProcesses(TOKENIZER, VOCAB)
    yield processes
    processes.close()


@pytest.fixture
def processes(shared):
    shared.limits = Limits()
    shared.release(compiled(shared, {"regex": "start"})[0])
    shared.take_reports()
    return shared


def compiled(processes, constraint):
    process = processes.hold(key := next(KEYS), constraint)
    process.compiled.result()
    return key, process


def server(processes):
    return psutil.Process(processes._server._process.pid)


def start(processes, constraint):
    """Its key, and its process as the system knows it."""
    before = set(server(processes).children())
    processes.hold(key := next(KEYS), constraint)
    (child,) = wait_until(lambda: set(server(processes).children()) - before)
    return key, child


def advance(process, text):
    process.request.moves.append(CursorMove(0, TOKENIZER.encode(text, add_special_tokens=False), continues_text=False))
    process.send_request()
    return process.receive_reply()


def test_a_cursor_may_have_several_rows_without_drafts(processes):
    """So it has if a draft begins with an end id. With this many rows, threads compute the masks."""
    key, process = compiled(processes, {"regex": "[a-z]+"})
    alone = advance(process, "cat")
    process.request.moves += [CursorMove(0, [], continues_text=False)] * 15
    together = advance(process, "")
    assert together.masks == alone.masks * 16 and not together.errors
    processes.release(key)


@pytest.mark.parametrize(
    ("limits", "cause"),
    [(Limits(compile_seconds=0.1, memory_bytes=1 << 40), "0.1 s"), (Limits(32 << 20, compile_seconds=1e3), "32 MiB")],
)
def test_each_limit_ends_a_runaway_compilation(processes, limits, cause):
    processes.limits = limits
    key, process = compiled(processes, RUNAWAY)
    assert "too complex" in process.error and cause in process.error
    assert [(report.key, report.error) for report in processes.take_reports()] == [(key, process.error)]
    processes.release(key)


LIKE_MACOS = """
import resource, sys
import psutil, tercet.workers.constraints.grammar
sys.platform = "darwin"
resource.setrlimit = lambda *_: None
"""


def test_memory_is_limited_and_counted_where_the_system_enforces_no_limit(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(LIKE_MACOS)
    monkeypatch.syspath_prepend(tmp_path)
    with contextlib.closing(ConstraintProcesses(TOKENIZER, VOCAB)) as processes:
        processes.limits = Limits(32 << 20, compile_seconds=1e3)
        _, small = compiled(processes, {"regex": "small"})
        (child,) = server(processes).children()
        assert child.rlimit(psutil.RLIMIT_DATA) == psutil.Process().rlimit(psutil.RLIMIT_DATA)
        assert advance(small, "small").complete == [True]
        assert 0 < small.memory_bytes < 32 << 20
        assert "32 MiB" in compiled(processes, RUNAWAY)[1].error


def test_a_slow_constraint_is_compiled_once_beside_others_and_stops_when_nobody_waits(processes):
    processes.limits = Limits(memory_bytes=2 << 30, compile_seconds=1e3)
    first, child = start(processes, RUNAWAY)
    slow = processes.hold(second := next(KEYS), RUNAWAY)
    quick, process = compiled(processes, {"regex": "quick"})
    assert advance(process, "quick").complete == [True]
    assert [(report.key, report.error) for report in processes.take_reports()] == [(quick, None)]
    processes.release(first)
    assert not slow.compiled.done() and not is_gone(child)
    processes.release(second)
    wait_until(lambda: is_gone(child), seconds=5)


def test_slow_masks_end_their_process_and_the_core_hears_of_it(processes):
    processes.limits = Limits(mask_seconds=0.0001, token_seconds=0, spare_seconds=0.05)
    key, process = compiled(processes, AMBIGUOUS)
    assert [report.error for report in processes.take_reports()] == [None]
    assert any(advance(process, "a") is None for _ in range(1000))
    (report,) = processes.take_reports()
    assert report.key == key and "0.1 ms for each token" in report.error
    assert compiled(processes, AMBIGUOUS)[1].error is None


def test_processes_that_were_killed_are_replaced(processes):
    key, child = start(processes, {"regex": "lost"})
    compiled(processes, {"regex": "lost"})
    processes.release(key)
    for victim in (child, server(processes)):
        victim.kill()
        wait_until(lambda victim=victim: is_gone(victim))
    assert advance(compiled(processes, {"regex": "lost"})[1], "lost").complete == [True]


def test_only_the_latest_unused_processes_are_kept(processes, monkeypatch):
    monkeypatch.setattr(module, "MAX_IDLE_PROCESSES", 2)
    held, kept = compiled(processes, {"regex": "held"})[1], {}
    for letter in "abcd":
        key, kept[letter] = compiled(processes, {"regex": letter})
        processes.release(key)
    assert [compiled(processes, {"regex": letter})[1] is kept[letter] for letter in "abcd"] == [
        False,
        False,
        True,
        True,
    ]
    assert advance(held, "held").complete == [True]


def test_a_tokenizer_that_llguidance_cannot_read_is_named():
    assert "fast tokenizer" in compiled(ConstraintProcesses(object(), VOCAB), {"regex": "a"})[1].error
