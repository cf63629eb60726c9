"""A batch stays in the number type that it began in, whatever "auto" is on the machine that resumes it."""

import contextlib
from pathlib import Path

import numpy as np
import pytest

from tercet.frontend.cli import commands
from tests.frontend.command_line import read_records, write_lines
from tests.frontend.scripted import scripted_engine
from tests.gguf_files import convert

BATCH = "batch", "m", "-i", "in", "-o", "out"


@pytest.fixture
def add_row(no_model, monkeypatch):
    """Runs one more row on a machine where "auto" is that type, and returns the type of the engine that answered."""
    rows = []
    Path("m").mkdir()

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


def forget_the_type():
    [record] = read_records().values()
    del record["tercet"]["dtype"]
    write_lines("out", record)


@pytest.mark.parametrize(("device", "expected"), [("cpu", "float32"), ("cuda:0", "bfloat16")])
def test_records_that_name_no_type_go_on_in_float32_on_a_cpu(add_row, device, expected):
    add_row("float32")
    forget_the_type()
    assert [add_row("bfloat16", device=device), add_row("bfloat16", device=device)] == [expected] * 2


@pytest.mark.parametrize(("stored", "expected"), [(np.float16, "float16"), (np.float32, "bfloat16")])
def test_records_that_name_no_type_follow_a_gguf_files_float16_on_a_gpu(add_row, stored, expected):
    convert(Path("m/model.gguf"), tensors={"token_embd.weight": np.zeros((512, 64), stored)})
    add_row(expected, device="cuda:0")
    forget_the_type()
    assert add_row("bfloat16", device="cuda:0") == expected


@pytest.mark.parametrize(("first", "is_named"), [("bfloat16", True), ("float32", True), ("float32", False)])
def test_the_flag_may_spell_out_the_first_type_and_no_other(add_row, no_model, first, is_named):
    add_row(first)
    if not is_named:
        forget_the_type()
    other = "bfloat16" if first == "float32" else "float32"
    assert no_model(*BATCH, "--dtype", other) == 1 and "its model changed" in no_model.err
    assert [add_row(other, "--dtype", first), add_row(other)] == [first] * 2


def test_a_type_that_was_asked_for_is_kept(add_row):
    assert [add_row("float32", "--dtype", "bfloat16") for _ in range(2)] == ["bfloat16"] * 2
