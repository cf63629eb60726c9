"""A batch stays in the number type that it began in, whatever "auto" is on the machine that resumes it."""

import contextlib

import pytest

from tercet.frontend.cli import commands
from tests.frontend.command_line import read_records, write_lines
from tests.frontend.scripted import scripted_engine

BATCH = "batch", "m", "-i", "in", "-o", "out"


@pytest.fixture
def add_row(no_model, monkeypatch):
    """Runs one more row on a machine where "auto" is that type, and returns the type of the engine that answered."""
    rows = []

    def run(auto, *flags, device="cpu"):
        answered = []

        def start(config):
            dtype = auto if config.dtype == "auto" else config.dtype
            engine, core = scripted_engine(dtype=dtype, device=device)

            def answer(request):
                answered.append(dtype)
                core.emit([50], request=request.id)
                core.end("stop", request=request.id)
                core.finish(None, request=request.id)

            core.on_submit = answer
            return contextlib.nullcontext(engine)

        monkeypatch.setattr(commands, "start_engine", start)
        rows.append({"custom_id": str(len(rows)), "prompt": "a"})
        write_lines("in", *rows)
        assert no_model(*BATCH, *flags) == 0, no_model.err
        [dtype] = answered
        return dtype

    return run


@pytest.mark.parametrize(("first", "later"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_another_machine_goes_on_in_the_first_type(add_row, first, later):
    assert [add_row(first), add_row(later), add_row(later)] == [first] * 3
    assert {record["tercet"]["dtype"] for record in read_records().values()} == {first}


@pytest.mark.parametrize(("device", "expected"), [("cpu", "float32"), ("cuda:0", "bfloat16")])
def test_records_that_name_no_type_go_on_in_float32_on_a_cpu(add_row, device, expected):
    add_row("float32")
    [record] = read_records().values()
    del record["tercet"]["dtype"]
    write_lines("out", record)
    assert [add_row("bfloat16", device=device), add_row("bfloat16", device=device)] == [expected] * 2


def test_a_type_that_was_asked_for_is_kept(add_row):
    assert [add_row("float32", "--dtype", "bfloat16") for _ in range(2)] == ["bfloat16"] * 2
