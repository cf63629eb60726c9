"""What `tercet batch` reads and writes."""

import base64
import io
import json
import os
import random
import sys
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from PIL import Image

from tercet import SamplingParams
from tercet.frontend.batch import rows
from tercet.frontend.batch.fingerprint import fingerprint
from tercet.frontend.batch.lines import CHAT_FIELDS, COMPLETION_FIELDS
from tercet.frontend.engine import window
from tests.checkpoints import tiny_tokenizer
from tests.frontend.command_line import read_records, write_lines
from tests.frontend.scripted import scripted_engine

FILES = "-i", "in", "-o", "out"
FLAT = *FILES, "--format", "flat", "--temperature", 0, "--max-tokens", 6
CHAT = [{"role": "user", "content": "Hello"}]


def greedy(llm, prompt, max_tokens=6):
    run = llm.generate if isinstance(prompt, str) else llm.chat
    return run(prompt, SamplingParams(temperature=0, max_tokens=max_tokens))[0].outputs[0].text


def openai_line(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


def answer_with(core, tokens):
    def answer(request):
        core.emit(tokens, request=request.id)
        core.end("stop", request=request.id)
        core.finish(request=request.id)

    core.on_submit = answer


def test_openai_lines_give_openai_records(tercet, tiny_llm):
    write_lines(
        "in",
        openai_line("chat", "/v1/chat/completions", model="gpt", messages=CHAT, max_completion_tokens=3, user="me"),
        openai_line("two", "/v1/completions", prompt=["Once", "Twice"], logprobs=1),
        {"prompt": "Once", "metadata": {"page": 4}},
    )
    assert tercet("batch", "m", *FILES, "--temperature", 0, "--max-tokens", 6, "--served-model-name", "gpt") == 0
    records = read_records()
    assert {(record["error"], record["response"]["status_code"]) for record in records.values()} == {(None, 200)}
    chat = ChatCompletion.model_validate(records["chat"]["response"]["body"])
    assert chat.choices[0].message.content == greedy(tiny_llm, CHAT, 3)
    two, plain = (Completion.model_validate(records[name]["response"]["body"]) for name in ("two", "3"))
    assert [choice.text for choice in two.choices] == [greedy(tiny_llm, "Once"), greedy(tiny_llm, "Twice")]
    assert (plain.choices[0].text, records["3"]["metadata"]) == (two.choices[0].text, {"page": 4})


def test_responses_lines_run_and_resume(tercet, tiny_llm):
    write_lines("in", openai_line("a", "/v1/responses", input="Hello", max_output_tokens=3))
    assert tercet("batch", "m", *FILES, "--temperature", 0, "--max-tokens", 6) == 0
    assert Response.model_validate(read_records()["a"]["response"]["body"]).output_text == greedy(tiny_llm, CHAT, 3)
    write_lines("in", openai_line("a", "/v1/responses", input="Bye", max_output_tokens=3))
    assert tercet("batch", "m", *FILES, "--temperature", 0, "--max-tokens", 6) == 1
    assert "its prompt changed" in tercet.err
    os.remove("out")
    write_lines("in", openai_line("a", "/v1/responses", input=CHAT))
    assert tercet("batch", "m", *FLAT) == 0 and read_records()["a"]["text"] == greedy(tiny_llm, CHAT)


def test_other_providers_lines_and_names_run(tercet, tiny_llm):
    urls = ["/chat/completions", "chat/completions/", "/openai/deployments/d/chat/completions?api-version=1", None]
    lines = [openai_line(str(place), url, messages=CHAT, max_new_tokens=3) for place, url in enumerate(urls)]
    write_lines("in", *lines, openai_line("text", "/completions", prompt="Once", regex="cat"))
    assert tercet("batch", "m", *FLAT) == 0
    texts = {name: record["text"] for name, record in read_records().items()}
    assert texts == dict.fromkeys("0123", greedy(tiny_llm, CHAT, 3)) | {"text": "cat"}


def test_a_row_that_overrides_a_flag_by_another_name_keeps_its_stored_fingerprint(tercet):
    write_lines("in", openai_line("a", "/v1/completions", prompt="Once", max_new_tokens=3))
    assert tercet("batch", "m", *FLAT) == 0
    fields = {"url": "/v1/completions", "prompt": "Once", "max_new_tokens": 3, "max_tokens": 6, "temperature": 0}
    stored = read_records()["a"]["tercet"]["fingerprint"]
    assert stored == fingerprint(fields, model=stored.split("-")[1])


def test_plain_lines_take_their_defaults_from_flags(tercet, tiny_llm):
    write_lines(
        "in",
        {"id": 7.0, "prompt": "Once", "max_tokens": None, "messages": None},
        {"messages": CHAT, "max_tokens": 2.0, "logprobs": 1},
        {"prompt": [0, 50, 60], "n": 2},
        {"prompt": "1" * 600, "truncate_prompt_tokens": 20, "structured_outputs": {"choice": ["a"]}},
    )
    assert tercet("batch", "m", *FLAT) == 0
    records = read_records()
    assert records["7"].pop("tercet").keys() == {"version", "fingerprint", "line", "cut_off", "dtype"}
    counts = {"prompt_tokens": len(tercet.engine.tokenize("Once")), "completion_tokens": 6}
    assert records["7"] == {"id": "7", "text": greedy(tiny_llm, "Once"), "finish_reason": "length"} | counts
    assert (records["2"]["text"], len(records["2"]["logprobs"]["content"])) == (greedy(tiny_llm, CHAT, 2), 2)
    assert [choice["text"] for choice in records["3"]["choices"]] == [records["3"]["text"]] * 2
    assert (records["4"]["text"], records["4"]["prompt_tokens"]) == ("a", 20)
    assert "Rows: 4 finished, 0 failed. Truncated inputs: 1. Cut-off outputs: 3." in tercet.err


def test_only_an_openai_completion_stops_at_16_tokens(tercet):
    write_lines("in", {"prompt": "1" * 480}, openai_line("openai", "/v1/completions", prompt="1" * 480))
    assert tercet("batch", "m", *FILES, "--format", "flat", "--ignore-eos") == 0
    assert {name: record["completion_tokens"] for name, record in read_records().items()} == {"1": 31, "openai": 16}


def test_each_bad_line_gets_an_error_record_and_the_rest_finish(tercet, monkeypatch):
    monkeypatch.setattr(rows, "MAX_ROW_BYTES", 20_000)
    bad = {
        '{"prompt": "torn': "JSON",
        '[{"prompt": "a"}]': "JSON array",
        '{"prompt": "caf\udce9"}': "not UTF-8",
        '{"prompt": "\\ud800 "}': "ud800",
        '{"prompt": "a", "temperature": NaN}': "NaN",
        '{"prompt": "%s"}' % ("a" * 50_000): "over 20,000 characters",
        '{"prompt": %s}' % ("[" * 5000 + "]" * 5000): "nests",
        '{"prompt": %s}' % ("[" * 300 + "]" * 300): "nests",
        json.dumps({"url": "/v1/moderations", "body": {"input": "a"}}): "/v1/moderations",
        json.dumps({"url": "/v1/completions", "body": {"prompt": "a", "stream": True}}): "cannot stream",
        json.dumps({"url": "/v1/completions", "body": {"prompt": "a", "model": "other"}}): "no model 'other'",
        json.dumps({"url": "/v1/completions", "body": {"prompt": "a"}, "n": 2}): "'n' stands beside its body",
        json.dumps({"url": "/v1/completions", "method": "GET", "body": {}}): "not 'POST'",
        json.dumps({"url": "/v1/completions"}): "needs a url and a body",
        json.dumps({"prompt": "1" * 600}): "this model takes 512",
        json.dumps({"prompt": "a", "max_token": 1}): "Did you mean 'max_tokens'?",
        json.dumps({"prompt": "a", "top_p": "high"}): "top_p",
        json.dumps({"prompt": ["a", "b"]}): "must be a string",
        json.dumps({"prompt": "a", "messages": CHAT}): "either prompt or messages",
        json.dumps({"text": "a"}): "either prompt or messages",
        json.dumps({"prompt": "a", "custom_id": [1]}): "Its id must be",
        json.dumps({"prompt": "a", "image": "gone.png"}): "no file 'gone.png'",
        json.dumps({"prompt": "a", "image": "a\0b"}): "no file",
        json.dumps({"prompt": "a", "structured_outputs": {"regex": "("}}): "regex",
    }
    Path("in").write_bytes("".join(f'{line}\n{{"prompt": "good"}}\n' for line in bad).encode(errors="surrogateescape"))
    assert tercet("batch", "m", *FILES, "--max-tokens", 2) == 3
    records = read_records()
    for number, cause in zip(range(1, len(records), 2), bad.values(), strict=True):
        error = records[str(number)]["error"]
        assert error["message"].startswith(f"Line {number}: ") and cause in error["message"], error
        assert (error["line"], records[str(number)]["response"]) == (number, None)
        assert records[str(number + 1)]["error"] is None
    assert f"{len(bad)} finished, {len(bad)} failed" in tercet.err


def test_reasoning_is_separate_when_the_template_shows_it(no_model):
    no_model.engine, core = scripted_engine()
    answer_with(core, no_model.engine.tokenize("Ok.\n</think>\n\nDone.", False))
    write_lines("in", {"messages": CHAT}, {"messages": CHAT, "separate_reasoning": False})
    template = "{{ messages[0].content }}<think>"
    assert no_model("batch", "m", *FILES, "--format", "flat", "--chat-template", template) == 0, no_model.err
    replies = [(record.get("reasoning"), record["text"]) for _, record in sorted(read_records().items())]
    assert replies == [("Ok.", "Done."), (None, "Ok.\n</think>\n\nDone.")]


def test_no_value_in_any_field_stops_a_run(no_model):
    no_model.engine, core = scripted_engine()
    answer_with(core, [50])
    draw = random.Random(0)
    values = [None, True, 0, -1, 2**70, 1e300, "", "x", [], {}, [[]], [0], ["x"], [{}], {"url": 1}, CHAT]
    values += [[{"role": "user", "content": [{"type": "image_url", "image_url": value}]}] for value in values]
    names = sorted(COMPLETION_FIELDS | CHAT_FIELDS | {"url", "body", "method", "metadata"})
    lines = []
    for name in names * 8:
        fields = draw.choice([{"prompt": "a"}, {"messages": CHAT}]) | {name: draw.choice(values)}
        lines.append(
            draw.choice([fields, {"url": "/v1" + "/chat" * ("messages" in fields) + "/completions", "body": fields}])
        )
    write_lines("in", *lines)
    for format in ("openai", "flat"):
        assert no_model("batch", "m", "-i", "in", "-o", format, "--format", format) == 3, no_model.err
        assert len(read_records(format)) == len(lines)


def test_a_broken_line_does_not_take_a_good_ones_id(tercet):
    write_lines("in", "{broken", {"custom_id": "1", "prompt": "a"})
    assert tercet("batch", "m", *FLAT) == 3
    assert {name: "error" in record for name, record in read_records().items()} == {"line-1": True, "1": False}


@pytest.mark.parametrize(
    ("start", "newline", "end"), [("\ufeff", "\r\n", ""), ("", "\r", "\r \r"), ("", "\n\ufeff", "")]
)
def test_a_file_as_editors_save_it_gives_the_same_records(tercet, start, newline, end):
    lines = ['{"prompt": "a\u2028b\x85c", "metadata": "\u2028"}', "", " \t", ' {"prompt": "é"} ']
    write_lines("in", *lines)
    assert tercet("batch", "m", *FLAT, "-o", "clean") == 0
    Path("in").write_bytes((start + newline.join(lines) + end).encode())
    assert tercet("batch", "m", *FLAT) == 0
    assert read_records() == read_records("clean")
    assert read_records().keys() == {"1", "4"}


TWO = [{"prompt": "a"}, {"prompt": "b"}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(TWO).encode(), "is a JSON array"),
        (json.dumps(TWO, indent=2).encode(), "is a JSON array"),
        (b'[{"prompt": "]"},\n{"prompt": "b"}]', "is a JSON array"),
        (json.dumps(TWO[0], indent=2).encode(), "pretty-printed"),
        (b'{"prompt": "a",\n "n": 2}', "pretty-printed"),
        *((json.dumps(TWO[0]).encode(name), "UTF-16") for name in ("utf-16", "utf-16-le", "utf-16-be")),
        (b"id,prompt\n1,a\n", "not JSON Lines"),
        (b"\r\n", "has no rows"),
        (
            b'{"custom_id": 1, "prompt": "a"}\n\n{"custom_id": "1", "prompt": "b"}',
            "Lines 1 and 3 have the same id, '1'",
        ),
        (b'{"custom_id": "2", "prompt": "a"}\n{"prompt": "b"}', "has its number as one"),
        (b'{"url": "/v1/completions", "body": {"model": "gpt", "prompt": "a"}}', "add --served-model-name gpt"),
    ],
)
def test_faults_of_the_whole_file_show_before_the_model_loads(no_model, content, cause):
    Path("in").write_bytes(content)
    assert cause in no_model.refusal("batch", "m", *FILES)
    assert not Path("out").exists()


def test_paths_that_cannot_be_used_are_named(no_model):
    assert "in: No such file" in no_model.refusal("batch", "m", *FILES)
    write_lines("in", *TWO)
    assert "No such file" in no_model.refusal("batch", "m", "-i", "in", "-o", "no/out")
    assert "Is a directory" in no_model.refusal("batch", "m", "-i", "in", "-o", ".")
    Path("template").write_text("{{ messages }}", "utf-16")
    assert "not UTF-8" in no_model.refusal("run-batch", "--model", "m", *FILES, "--chat-template", "template")
    assert "are for a folder" in no_model.refusal("batch", "m", *FILES, "--raw")


def test_standard_input_resumes_and_standard_output_streams(tercet, monkeypatch):
    def piped(*words):
        reader, writer = os.pipe()
        os.write(writer, b'{"prompt": "a"}\n{"prompt": "b"}\n')
        os.close(writer)
        with open(reader) as pipe:
            monkeypatch.setattr(sys, "stdin", pipe)
            return tercet("batch", "m", *FLAT, "-i", "-", *words)

    assert piped() == piped() == 0
    assert len(tercet.started) == 1
    assert piped("-o", "-") == piped("-o", os.devnull) == piped("-o", "-") == 0
    assert {line["id"]: line for line in map(json.loads, tercet.out.splitlines())} == read_records()


def test_a_folder_of_texts_goes_through_the_prompt_and_the_template(tercet, tiny_llm):
    files = {"a.txt": b"\xef\xbb\xbfone\r\n{two}\r\n", "sub/b.md": b"three", ".hidden": b"x", "Thumbs.db": b"\xff"}
    files |= {"c.pdf": b"%PDF", "d.docx": b"PK\xff", "e.txt": b"\n", "f.txt": "x".encode("utf-16-le")}
    Path("in/sub").mkdir(parents=True)
    Path("in/sub/up").symlink_to("..")
    for name, content in files.items():
        Path("in", name).write_bytes(content)
    words = "batch", "m", *FLAT, "--prompt", "Say {text} {}"
    assert tercet(*words, "-o", "in/out") == tercet(*words, "-o", "in/out") == tercet(*words, "-o", "in/out") == 3
    records = read_records("in/out")
    assert records.pop("a.txt")["text"] == greedy(tiny_llm, [{"role": "user", "content": "Say one\n{two} {}"}])
    assert "text" in records.pop("sub/b.md")
    causes = {"c.pdf": "damaged PDF", "d.docx": "neither UTF-8 text", "e.txt": "empty", "f.txt": "neither UTF-8 text"}
    assert {name: causes[name] in record["error"]["message"] for name, record in records.items()} == dict.fromkeys(
        causes, True
    )
    assert tercet(*words, "--raw") == 3
    assert read_records()["sub/b.md"]["text"] == greedy(tiny_llm, "Say three {}")


def test_images_come_from_a_folder_a_path_or_a_data_url(no_model):
    tokenizer = tiny_tokenizer()
    page = {"model_type": "nemotron_parse", "encoder": "image", "image_shape": (3, 32, 32), "image_tokens": 4}
    no_model.engine, core = scripted_engine(tokenizer, decoder_prompt=[2, 0], max_images=1, **page)
    answer_with(core, tokenizer.encode("<x_0.0><y_0.0># Hi<x_0.5><y_1.0><class_Title>", add_special_tokens=False))
    Image.new("RGB", (64, 64), "red").save(picture := io.BytesIO(), "PNG")
    Path("pages").mkdir()
    Path("pages/1.PNG").write_bytes(picture.getvalue())
    assert no_model("batch", "m", "-i", "pages", "-o", "out", "--format", "flat") == 0
    assert read_records()["1.PNG"]["blocks"] == [{"kind": "Title", "box": [0, 0, 32, 64], "text": "# Hi"}]

    url = "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
    parts = [{"url": "1.PNG"}, "1.PNG", {"url": Path("pages/1.PNG").absolute().as_uri()}]
    chats = [{"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": p}]}]} for p in parts]
    write_lines("pages/.in", {"image": "1.PNG"}, {"prompt": "", "image": [url]}, *chats)
    assert no_model("batch", "m", "-i", "pages/.in", "-o", "lines") == 0, no_model.err
    assert [request.images for request in core.requests] == [core.requests[0].images] * 6
    Image.new("RGB", (64, 64), "blue").save("pages/1.PNG")
    assert "its prompt changed" in no_model.refusal("batch", "m", "-i", "pages/.in", "-o", "lines")


@pytest.mark.parametrize(("most_bytes", "most_requests"), [(1 << 29, 64), (4000, 10)])
def test_work_in_flight_is_bounded_and_each_result_is_on_disk_at_once(no_model, monkeypatch, most_bytes, most_requests):
    monkeypatch.setattr(window, "MAX_BYTES_IN_FLIGHT", most_bytes)
    no_model.engine, core = scripted_engine()
    unwritten = []

    def hold_back(request):
        unwritten.append(len(core.requests) - Path("out").read_bytes().count(b"\n"))
        while len(core.open) >= most_requests or (core.open and len(core.requests) == 300):
            core.finish(request=next(iter(core.open)))

    core.on_submit = hold_back
    write_lines("in", *[{"prompt": list(range(10))}] * 300)
    assert no_model("batch", "m", *FILES) == 0
    assert max(unwritten) == most_requests
