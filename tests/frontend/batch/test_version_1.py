"""An output that Tercet 0.1 began is finished by its rules, and a new one by today's."""

import hashlib
import json
from decimal import Decimal
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from tercet.core.protocol.messages import PoolingInfo
from tests.frontend.command_line import read_records, write_lines
from tests.frontend.scripted import scripted_engine

BATCH = "batch", "m", "-i", "in", "-o", "out", "--format", "flat"


def begin_as_version_1(prompt, settings=None):
    """Write the record that version 1 gave the first row, with the fingerprint that the docs describe."""
    parts = [json.dumps(part, separators=(",", ":")) for part in (prompt, {"model": "m"}, settings or {})]
    fingerprint = "-".join(hashlib.sha256(part.encode()).hexdigest()[:12] for part in parts)
    stamp = {"version": 1, "fingerprint": fingerprint, "line": 1}
    Path("out").write_text(json.dumps({"id": "1", "text": "old", "tercet": stamp}, separators=(",", ":")) + "\n")


def answering(text):
    engine, core = scripted_engine()

    def answer(request):
        core.emit(engine.tokenize(text, add_special_tokens=False), request=request.id)
        core.end(request=request.id)
        core.finish(request=request.id)

    core.on_submit = answer
    return engine, core


@pytest.mark.parametrize(
    ("cell", "kind", "old", "new"),
    [
        (0.1, pyarrow.float32(), "0.10000000149011612", "0.1"),
        ([("a", 1)], pyarrow.map_(pyarrow.string(), pyarrow.int8()), '[["a", 1]]', '{"a": 1}'),
        ([b"a"], pyarrow.list_(pyarrow.binary()), '["YQ=="]', '["a"]'),
        (Decimal(0), pyarrow.decimal128(10, 8), "0E-8", "0.00000000"),
    ],
)
def test_parquet_cells_keep_their_text(no_model, cell, kind, old, new):
    pyarrow.parquet.write_table(pyarrow.table({"cell": pyarrow.array([cell] * 2, kind)}), "in")
    no_model.engine, core = answering("a")
    begin_as_version_1({"prompt": old}, {"raw": True})
    for expected in ([old], [old], [old, new, new]):
        if len(expected) > 1:
            Path("out").unlink()
        assert no_model(*BATCH, "--raw", "--prompt", "{cell}") == 0, no_model.err
        assert [no_model.engine.detokenize(each.prompt_token_ids, True) for each in core.requests] == expected


def test_long_texts_to_embed_are_still_cut(no_model):
    no_model.engine, core = scripted_engine(pooling=PoolingInfo(task="embed", size=1), max_model_len=8)
    core.on_submit = lambda request: (core.open[request.id].on_vector(bytes(4)), core.finish(request=request.id))
    write_lines("in", {"input": "a"}, {"input": "the cat " * 50}, {"input": "the cat " * 50, "truncate": False})
    begin_as_version_1({"input": "a"})
    assert no_model(*BATCH) == 3
    records = read_records()
    assert records["2"]["tercet"]["truncated"] and records["2"]["tercet"]["version"] == 1 and "error" in records["3"]
    Path("out").unlink()
    assert no_model(*BATCH) == 3 and "truncate" in read_records()["2"]["error"]["message"]


def test_reasoning_stays_in_the_text(no_model):
    template = "{{ messages[0].content }}{# <think> </think> #}"
    chat = {"messages": [{"content": "Hi", "role": "user"}]}
    no_model.engine, _ = answering("<think>a</think>b")
    write_lines("in", chat, chat)
    begin_as_version_1(chat, {"chat_template": template})
    assert no_model(*BATCH, "--chat-template", template) == 0, no_model.err
    assert read_records()["2"]["text"] == "<think>a</think>b"
    Path("out").unlink()
    assert no_model(*BATCH, "--chat-template", template) == 0
    assert (read_records()["2"]["text"], read_records()["2"]["reasoning"]) == ("b", "a")
