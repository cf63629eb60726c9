"""`make gpu-check` at tiny sizes, so that it still works on the day that a GPU is at hand."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_check.__main__ import USUAL, run_part, table
from tests import forks


@pytest.mark.slow
def test_the_usual_parts_pass_on_the_cpu():
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--small"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with forks.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes) as run:
        printed, said = run.communicate()
    assert run.returncode == 0, printed + said
    assert re.findall(r"^(\w+): passed", printed, re.MULTILINE) == [part.__name__ for part in USUAL]


def test_a_failing_part_is_reported_and_not_raised():
    assert run_part(lambda bench: 1 / 0, None, 60).startswith("FAILED")


def test_the_table_says_which_targets_are_missed():
    figures = {"tercet ms a token": 6.0, "tercet tokens/s": 15000, "idle %": 4}
    verdicts = list(table(figures, "A card").columns[3].cells)
    assert [verdict for verdict in verdicts if verdict] == ["met", "MISSED", "MISSED"]
