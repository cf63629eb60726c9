"""The examples that start an engine of their own. The two clients run in the tests of their servers."""

import re
import runpy
from pathlib import Path

import pytest

from tests.sweeps import slow

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("offline", "Paris"),
        ("extract_json", r"Person\(last_name='.*Lovelace', year_of_birth=1815\)"),
        ("summarize", r"(?s)\A-\d\.\d\d .*bridge.*\n-\d\.\d\d .*bridge"),
        slow("read_image", "(?i)invoice"),
        ("logits_processor", r"\A[^eE]{40,}\Z"),
    ],
)
def test_an_example_prints_its_answer(name, expected, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [name])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert re.search(expected, capsys.readouterr().out)
