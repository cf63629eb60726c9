"""CSV, Parquet and plain JSON Lines as a batch's input."""

import contextlib
import datetime
import json
from decimal import Decimal
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from tercet.frontend import terminal
from tercet.frontend.batch.options import BatchConfig
from tercet.frontend.batch.tables import open_input
from tests.frontend.batch.test_batch import greedy
from tests.frontend.command_line import read_records, write_lines
from tests.frontend.scripted import scripted_engine
from tests.helpers import wait_until

PROMPT = 'Classify {text} ({Size in €}) as {"a": {"b": 1}}, not {{text}}'
TABLE = [
    {"id": "007", "text": 'Hi, "Zoé";\nbye', "Size in €": 1, "team": "a"},
    {"id": "8", "text": "{team} {Size in €} \\1", "Size in €": None, "team": "b"},
]
EXPECTED = [
    ("007", 'Classify Hi, "Zoé";\nbye (1) as {"a": {"b": 1}}, not {text}', {"team": "a"}, None),
    ("8", 'Classify {team} {Size in €} \\1 () as {"a": {"b": 1}}, not {text}', {"team": "b"}, None),
]
CSV = 'id|text|Size in €|team\n007|"Hi, ""Zoé"";\nbye"|1|a\n8|{team} {Size in €} \\1||b\n'
COMMAS, SEMICOLONS = CSV.replace("|", ","), CSV.replace("|", ";")
SAVED = {
    "clean": COMMAS.encode(),
    "semicolons, a mark and CRLF": SEMICOLONS.replace("\n", "\r\n").encode("utf-8-sig"),
    "tabs in UTF-16": CSV.replace("|", "\t").encode("utf-16"),
    "a title and empty rows": ("Tickets, March;;;\n;;;\n" + SEMICOLONS.replace("a\n8", "a\n\n;;;\n8") + ";;;").encode(),
    "a hint": ("sep=;\nTickets\n" + SEMICOLONS).encode(),
    "capitals": COMMAS.replace("id,text", "ID,Text").encode(),
    "typed with spaces": CSV.replace("|", ", ").rstrip().encode(),
    "two files joined": COMMAS.replace("a\n8", "a\n\ufeff" + COMMAS.partition("\n")[0] + "\n8").encode(),
    "JSON Lines": "\n\n".join(map(json.dumps, TABLE)).encode("utf-8-sig"),
}


def rows_of(path, prompt=PROMPT, **options):
    config = BatchConfig(input_file=str(path), output_file="-", prompt=prompt, **options)
    with contextlib.closing(open_input(config)) as rows:
        assert list(rows) == list(rows)
        return [(row.id, row.fields["prompt"], row.metadata, row.fault) for row in rows]


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_a_table_gives_the_same_rows_however_it_was_saved(tmp_path, data):
    (path := tmp_path / "t.CSV").write_bytes(data)
    assert rows_of(path, keep_columns=["*"]) == EXPECTED


def test_parquet_gives_them_too(tmp_path):
    table = pyarrow.Table.from_pylist([TABLE[0] | {"Size in €": 1.0}, TABLE[1]])
    pyarrow.parquet.write_table(table, path := tmp_path / "t.parquet", row_group_size=1)
    assert rows_of(path, keep_columns=["team"]) == EXPECTED
    assert [row[0] for row in rows_of(path, id_column="team") + rows_of(path, id_column="")] == ["a", "b", "1", "2"]


def test_times_as_a_data_frame_saves_them_can_be_kept_and_prompted(tmp_path):
    times = pyarrow.array([86_400 * 10**9], pyarrow.timestamp("ns"))
    table = pyarrow.table({"at": times, "all": pyarrow.ListArray.from_arrays([0, 1], times)})
    pyarrow.parquet.write_table(table, path := tmp_path / "t.parquet")
    ((_, prompt, kept, _),) = rows_of(path, "{ at } {all}", keep_columns=["at"])
    assert prompt.startswith('1970-01-02 00:00:00 ["1970-01-02') and json.dumps(kept).startswith('{"at": "1970-01-02')


FLOAT, NANOSECONDS = pyarrow.float32(), 86_400 * 10**9 + 5


@pytest.mark.parametrize(
    ("value", "kind", "text"),
    [
        (19.99, FLOAT, "19.99"),
        ({"a": [0.1, None]}, pyarrow.struct({"a": pyarrow.list_(FLOAT)}), '{"a": [0.1, null]}'),
        ([("a", 0.3)], pyarrow.map_(pyarrow.string(), FLOAT), '{"a": 0.3}'),
        (NANOSECONDS, pyarrow.timestamp("ns"), "1970-01-02 00:00:00.000000005"),
        ([NANOSECONDS], pyarrow.list_(pyarrow.timestamp("ns", "+01:00")), '["1970-01-02 01:00:00.000000005+01:00"]'),
        (NANOSECONDS, pyarrow.duration("ns"), "1 day, 0:00:00.000000005"),
        (1_000_001_005, pyarrow.time64("ns"), "00:00:01.000001005"),
        (datetime.date(2024, 2, 1), pyarrow.date32(), "2024-02-01"),
        (Decimal(0), pyarrow.decimal128(12, 8), "0.00000000"),
        ("a", pyarrow.dictionary(pyarrow.int8(), pyarrow.string()), "a"),
        (["é".encode()], pyarrow.list_(pyarrow.binary()), '["é"]'),
    ],
    ids=str,
)
def test_a_parquet_cell_reaches_the_model_as_what_it_is(tmp_path, value, kind, text):
    pyarrow.parquet.write_table(pyarrow.table({"a": pyarrow.array([value], kind)}), path := tmp_path / "t.parquet")
    ((_, prompt, kept, fault),) = rows_of(path, "{a}", keep_columns=["a"])
    assert (prompt, fault) == (text, None) and json.dumps(kept)


@pytest.mark.parametrize(
    "column",
    [
        pyarrow.array([b"\x89PNG", b"text"]),
        pyarrow.array([b"\1\0\0\0", b"text"]),
        pyarrow.array([b"caf\xe9", b"text"]).view(pyarrow.string()),
        pyarrow.array([{"bytes": b"\x89PNG", "path": "a.png"}, {"bytes": None, "path": "b.png"}]),
        pyarrow.array([10**15, 0], pyarrow.timestamp("ms")),
    ],
    ids=["a picture", "a number's bytes", "Latin-1", "a data set's picture", "the year 33,658"],
)
def test_a_parquet_cell_that_is_no_text_fails_its_row_by_name(tmp_path, column):
    pyarrow.parquet.write_table(pyarrow.table({"it": column}), path := tmp_path / "t.parquet")
    bad, good = (fault for *_, fault in rows_of(path, "{it}"))
    assert "cell under 'it'" in bad and good is None


@pytest.mark.parametrize(
    ("data", "texts"),
    [
        ('id\ttext\n1\t"Big" TV\n2\t"so\n3\tof 55"\n', ['"Big" TV', '"so', 'of 55"']),
        ('id\ttext\n1\t"if a:\n\tb"\n2\t"a ""b"""\n', ["if a:\n\tb", 'a "b"']),
        ('id,text\n1,"Dear Ann,\nyes, please"\n', ["Dear Ann,\nyes, please"]),
        ("id,text,note\n1,a\n2,b\n3,c,d\n", ["a", "b", "c"]),
        ("name,text,note\nAnn,a,x\nBo,b\n", ["a", "b"]),
    ],
    ids=["quotes as text", "quoted tabs", "quoted commas", "short rows", "a short row without an id"],
)
def test_quotes_and_short_rows_that_leave_no_doubt(tmp_path, data, texts):
    (path := tmp_path / "t.tsv").write_text(data)
    assert [(prompt, fault) for _, prompt, _, fault in rows_of(path, "{text}")] == [(text, None) for text in texts]


@pytest.mark.parametrize("data", ["id,text\n1,a\nlast,b", "id, text\n1, a\nlast, b", "id,text\n1, a\nlast, b"])
def test_a_row_may_have_a_word_for_its_id(tmp_path, data):
    (path := tmp_path / "t.csv").write_text(data)
    assert [row[0] for row in rows_of(path, "{text}")] == ["1", "last"]


def test_one_column_may_hold_commas_and_a_bad_row_fails_alone(tmp_path):
    (path := tmp_path / "t.csv").write_text("Notes\n\ntext\nOne, two\n\nThree\n")
    assert [row[:2] for row in rows_of(path, "{text}")] == [("1", "One, two"), ("2", "Three")]
    path.write_text("id,text\n1,One, two\n,Three\n3, \n4,text\n")
    faults = [fault and fault[:14] for *_, fault in rows_of(path, "{text}")]
    assert faults == ["It has 3 cells", "Its id must ha", "It has nothing", None]


@pytest.mark.parametrize(
    ("data", "flags", "cause"),
    [
        (
            b"id;texts\n1;a",
            ["{text} {more}"],
            "no column 'text' or 'more'. Its columns are 'id', 'texts'. Did you mean",
        ),
        (b"id,body\n1,text\n2,b", ["{text}"], "no column 'text'. Its columns are 'id', 'body'."),
        (b",id,body\n0,7,a\n1,8,b", ["{text}"], "Its columns are 'id', 'body'."),
        (b"Tickets\nid,body\n1,a\n2,b,c", ["{text}"], "Its columns are 'id', 'body'."),
        (b"id,text\n1,a", ["{id} {text:.50}"], "no column 'text:.50'. Its columns are 'id', 'text'. Did you mean"),
        (b"id,text\n1,a", ["{text}", "--keep-columns", "team"], "no column 'team'"),
        (b"id,text\n1,a", ["Classify"], "needs a --prompt with a column's name in braces. Its columns are"),
        (b"text,text\na,b", ["{text}"], "two columns named 'text'"),
        (b"id,text\n1,a\n1,b", ["{text}"], "Lines 2 and 3 have the same id, '1'. Each needs its own. Name another"),
        (b'id,text\n1,"a\n2,b', ["{text}"], "from line 2 on"),
        (b'id\ttext\na\t"Big\nb\tTV\nc\tof 55"\nd\tend', ["{text}"], "a quote on line 2 that ends on line 4"),
        (b'text\tn\n"Big\t1\nof 55"\t2', ["{text}"], "a quote on line 2 that ends on line 3"),
        (b'id,text,n\n1,"Big,a\n2,of 55",b', ["{text}"], "a quote on line 2 that ends on line 3"),
        (b'"id"\t"text"\n"1"\t"a \\"b\\" c"', ["{text}"], "from line 2 on"),
        (b"id,text\n1,One\nand two\n2,b", ["{text}"], "only 1 of its 2 cells on line 3"),
        (b"text,n\nOne\nand two,1\nb,2", ["{text}"], "only 1 of its 2 cells on line 2"),
        (b"id,text,n\n1,One\nand two,a\n2,b,c", ["{text}"], "only 2 of its 3 cells on line 3"),
        (b"id,n,text\n1,a,One\ntwo, three\n2,b,c", ["{text}"], "only 2 of its 3 cells on line 3"),
        (b"name,text,n\nAnn,One\nand two,a\nBo,b,c", ["{text}"], "only 2 of its 3 cells on line 3"),
        (b"id,text\n1,Dear Ann\nThanks, Bob\n2,b", ["{text}"], "prose on line 3"),
        (b"id,text\n1,One\ntwo, three, four\n2,b", ["{text}"], "prose on line 3"),
        (b"id,text\n1,caf\xe9", ["{text}"], "not UTF-8"),
        (b"id,text\n", ["{text}"], "has no rows"),
        (b"PK\x03\x04", ["{text}"], "workbook"),
        (b"PAR1", ["{text}"], "damaged"),
    ],
)
def test_a_table_that_cannot_be_used_is_refused_before_the_model_loads(no_model, data, flags, cause):
    Path("t.csv").write_bytes(data)
    assert cause in no_model.refusal("batch", "m", "-i", "t.csv", "-o", "out", "--prompt", *flags)


def test_a_table_runs_and_resumes_in_another_format_with_a_prompt_and_a_schema_from_files(tercet, tiny_llm):
    Path("t.csv").write_text(COMMAS, "utf-8")
    Path("prompt.txt").write_text("Say {text}\n", "utf-8-sig", newline="\r\n")
    words = "batch", "m", "--format", "flat", "--temperature", 0, "--max-tokens", 6
    assert tercet(*words, "-i", "t.csv", "-o", "out", "--prompt-file", "prompt.txt", "--keep-columns", "team") == 0
    record = read_records()["007"]
    assert record["text"] == greedy(tiny_llm, [{"role": "user", "content": f"Say {TABLE[0]['text']}"}])
    assert record["metadata"] == {"team": "a"}
    write_lines("t.jsonl", *TABLE)
    assert tercet(*words, "-i", "t.jsonl", "-o", "out", "--prompt", "Say {text}") == 0
    assert len(tercet.started) == 1
    Path("schema.json").write_text('{"const": 7}', "utf-8-sig")
    assert tercet(*words, "-i", "t.csv", "-o", "json", "--prompt", "{text}", "--json-schema", "schema.json") == 0
    assert {record["text"] for record in read_records("json").values()} == {"7"}


def test_a_redirected_batch_reports_in_lines(monkeypatch):
    monkeypatch.setattr(terminal, "LINE_SECONDS", 0.01)
    monkeypatch.setattr(terminal, "say", (lines := []).append)
    with terminal.progress_bar(scripted_engine()[0], 10, 2) as advance:
        advance()
        wait_until(lambda: any(line.startswith("3 of 10 rows") and line.endswith("left") for line in lines))
