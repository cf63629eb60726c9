"""The output as a stored format: what a second run makes of it."""

import hashlib
import json
import os
import resource
import shutil
import sys
from pathlib import Path

import pytest

from tercet.core.config import EngineConfig
from tercet.core.protocol.errors import EngineError, GenerationError
from tercet.frontend.batch import fingerprint
from tests.frontend.command_line import read_records, write_lines
from tests.frontend.scripted import scripted_engine

BATCH = "batch", "m", "-i", "in", "-o", "out"
A, B, C = ({"custom_id": name, "prompt": name} for name in "abc")


@pytest.fixture
def tercet(no_model):
    """Over a core that answers at once, or with `errors[prompt]`. `ran()` gives the prompts since it was last asked."""
    no_model.engine, core = scripted_engine()
    no_model.errors, prompts = {}, []

    def answer(request):
        prompts.append(no_model.engine.detokenize(request.prompt_token_ids, skip_special_tokens=True))
        core.emit([50], request=request.id)
        core.end("stop", request=request.id)
        core.finish(no_model.errors.get(prompts[-1]), request=request.id)

    core.on_submit = answer
    no_model.ran = lambda: "".join(prompts.pop(0) for _ in list(prompts))
    return no_model


def failed():
    return {name for name, record in read_records().items() if record.get("error")}


def test_a_run_resumes_from_any_byte(tercet):
    write_lines("in", A | {"metadata": "é"}, B)
    assert (tercet(*BATCH), tercet.ran()) == (0, "ab")
    whole = Path("out").read_bytes()
    first, accent = whole.index(b"\n"), whole.index("é".encode())
    for size in (0, 1, 6, 30, accent + 1, first - 1, first, first + 1, first + 2, len(whole) - 2, len(whole) - 1):
        Path("out").write_bytes(whole[:size] + bytes(64 * (size in (30, first + 1))))
        assert tercet(*BATCH) == 0, tercet.err
        assert tercet.ran() == "ab"[(size >= first) + (size == len(whole) - 1) :]
        assert read_records().keys() == {"a", "b"} and Path("out").read_bytes().endswith(b"}\n")


def test_a_finished_run_loads_no_model_and_appended_rows_run(tercet):
    write_lines("in", A, B)
    assert tercet(*BATCH) == 0
    Path("out").write_bytes(b"\xef\xbb\xbf" + Path("out").read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert (tercet(*BATCH), len(tercet.started), tercet.ran()) == (0, 1, "ab")
    write_lines("in", C, '{ "prompt" : "\\u0062", "custom_id":"b", "seed": null }')
    assert (tercet(*BATCH), tercet.ran(), read_records().keys()) == (0, "c", {"a", "b", "c"})
    assert "Rows: 2 finished, 0 failed." in tercet.err


def test_corrected_rows_replace_their_errors_and_others_wait_for_the_flag(tercet):
    tercet.errors["c"] = GenerationError("Bad luck.")
    write_lines("in", A, '{"custom_id": "b", "prompt"', C, {"custom_id": "d", "prompt": "d", "top_p": 7})
    Path("out").symlink_to("real")
    assert (tercet(*BATCH), tercet.ran(), failed()) == (3, "ac", {"2", "c", "d"})
    Path("real").chmod(0o600)
    assert (tercet(*BATCH), len(tercet.started)) == (3, 1)
    assert "--retry-errors" in tercet.err
    tercet.errors.clear()
    write_lines("in", A, B, C, {"custom_id": "d", "prompt": "d", "top_p": 0.7})
    assert (tercet(*BATCH), tercet.ran(), failed()) == (3, "bd", {"c"})
    assert (tercet(*BATCH, "--retry-errors"), tercet.ran(), read_records().keys()) == (0, "c", set("abcd"))
    assert Path("out").is_symlink() and Path("real").stat().st_mode & 0o777 == 0o600
    assert sorted(os.listdir()) == ["in", "out", "real"]


@pytest.mark.parametrize("replaced", [False, True])
def test_a_kill_while_errors_are_replaced_loses_nothing(tercet, monkeypatch, replaced):
    tercet.errors["b"] = GenerationError("Bad luck.")
    write_lines("in", A, B, C)
    assert (tercet(*BATCH), tercet.ran()) == (3, "abc")
    tercet.errors.clear()
    Path("killed").mkdir()

    def copy_the_disk(draft, target):
        os.replace(draft, target) if replaced else shutil.copy(draft, "killed")
        assert "Another run" in tercet.refusal(*BATCH)
        shutil.copy(target, "killed")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", copy_the_disk)
        tercet(*BATCH, "--retry-errors")
    assert (tercet(*BATCH, "--retry-errors", "-o", "killed/out"), tercet.ran()) == (0, "b")
    assert (read_records("killed/out").keys(), os.listdir("killed")) == ({"a", "b", "c"}, ["out"])


def test_a_dead_engine_fails_no_row(tercet):
    tercet.errors["b"] = EngineError("The core has died.")
    write_lines("in", A, B, C)
    assert (tercet(*BATCH), read_records().keys()) == (1, {"a"})
    assert "2 to go" in tercet.err and "The core has died." in tercet.err


def test_a_full_disk_stops_the_run_with_the_cause(tercet):
    write_lines("in", A, B)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400, limits[1]))  # room for the messages, but not for a record
    try:
        assert tercet(*BATCH) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "2 to go" in tercet.err and "too large" in tercet.err
    assert (tercet(*BATCH), read_records().keys()) == (0, {"a", "b"})


def test_an_input_that_changes_under_a_run_is_noticed(tercet, monkeypatch):
    write_lines("in", A, B)

    def start(config):
        write_lines("in", A, A, C, B | {"n": 1})
        return tercet.start(config)

    monkeypatch.setattr("tercet.frontend.cli.commands.start_engine", start)
    assert (tercet(*BATCH), read_records().keys()) == (1, {"a"})
    assert "in changed while it ran" in tercet.err


@pytest.mark.parametrize(
    ("row", "words", "cause"),
    [
        (A | {"prompt": "other"}, [], "its prompt changed"),
        (A | {"top_k": 2}, [], "its settings changed"),
        (A, ["--temperature", "0.5"], "its settings changed"),
        (A, ["--quantization", "int8"], "its model changed"),
        (A | {"image": "gone.png"}, [], "its row has broken since: There is no file"),
        (A, ["--format", "flat"], "written with --format openai"),
    ],
)
def test_a_finished_row_that_changed_is_refused_with_the_cause(tercet, row, words, cause):
    write_lines("in", A)
    assert tercet(*BATCH) == 0
    before = Path("out").read_bytes()
    write_lines("in", row, B)
    assert cause in tercet.refusal(*BATCH, *words)
    assert Path("out").read_bytes() == before


def test_what_cannot_change_a_result_does_not_count(tercet):
    write_lines("in", A | {"top_k": 5, "temperature": 1})
    assert tercet(*BATCH, "--top-k", 9) == 0
    write_lines("in", A | {"metadata": 1})
    same = "--top-k 5 --temperature 1.0 --n 1 --dtype auto --max-num-seqs 3 -tp 2 --reasoning-parser qwen3"
    assert (tercet(*BATCH, *same.split()), len(tercet.started)) == (0, 1)


def test_a_folder_is_the_same_model_if_its_contents_are(tercet):
    write_lines("in", A)
    Path("m").mkdir()
    Path("m/model.safetensors").write_bytes(bytes(1 << 20))
    assert tercet(*BATCH) == 0
    Path("m").rename("moved")
    assert tercet("batch", "moved", *BATCH[2:]) == 0
    Path("moved/model.safetensors").write_bytes(bytes(1 << 19) + b"\1" * (1 << 19))
    assert "its model changed" in tercet.refusal("batch", "moved", *BATCH[2:])


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_the_input_is_never_the_output(no_model, monkeypatch, link):
    write_lines("in", A)
    link("in", "out")
    with open("in") as reading, open("in", "a") as appending:
        monkeypatch.setattr(sys, "stdin", reading)
        for paths in (("-o", "in"), ("-o", "out"), ("-i", "-")):
            assert "same file as the input" in no_model.refusal(*BATCH, *paths)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", appending)
            assert "same file as the input" in no_model.refusal(*BATCH, "-o", "-")
    assert Path("in").read_text() == json.dumps(A) + "\n"


OURS = b'{"id":"z","custom_id":"z","tercet":{"version":1,"fingerprint":"x"}}\n'


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"notes", "Line 1 of out is not a record"),
        (bytes(100), "Line 1 of out is not a record"),
        (b'{"id":"1","text":"another tool\'s"}', "Line 1 of out is not a record"),
        (OURS + b"notes", "Line 2 of out is not a record"),
        (OURS + b'{"id":"torn\n' + OURS, "Line 2 of out is not a record"),
        (OURS + OURS, "two records of 'z'"),
        (b'{"id":"z","tercet":{"version":3,"fingerprint":{}}}\n', "later release"),
    ],
)
def test_an_output_that_is_not_ours_is_left_alone(no_model, content, cause):
    write_lines("in", A)
    Path("out").write_bytes(content)
    assert cause in no_model.refusal(*BATCH)
    assert Path("out").read_bytes() == content


def test_each_engine_option_is_known_to_make_another_model_or_not():
    """A new option goes into MODEL_OPTIONS if it changes results, and otherwise here."""
    neutral = """
        kv_cache_share download_dir kv_offloading_size kv_offloading_dir
        trust_remote_code device ops_backend deterministic enforce_eager max_model_len max_num_seqs block_size
        max_num_batched_tokens num_kv_blocks gpu_memory_utilization enable_prefix_caching admission_policy
        num_speculative_tokens tensor_parallel_size pipeline_parallel_size data_parallel_size max_logprobs
        cpu_moe n_cpu_moe stream_experts enable_expert_parallel
        max_audio_seconds enable_lora max_loras max_lora_rank data_parallel_backend
        limit_mm_per_prompt max_image_pixels max_queued_requests max_queued_bytes worker_timeout max_worker_restarts
        zmq zmq_keys zmq_insecure zmq_controls worker_endpoint
        num_remote_workers worker_join_timeout speculative_config
    """
    among_the_settings = ["seed", "logits_processors"]
    assert set(EngineConfig.__struct_fields__) == {
        "model",
        *fingerprint.MODEL_OPTIONS,
        *neutral.split(),
        *among_the_settings,
        "lora_modules",  # the one that a row names counts as its model
    }


# batch_v1/ holds what version 1 wrote for these. Every later release must find nothing to do, so neither ever changes.
GOLDEN_INPUT = [
    {"prompt": "Héllo", "temperature": 0.5, "logit_bias": {"7": 1}},
    {"id": "chat", "messages": [{"role": "user", "content": "Hi"}], "max_completion_tokens": 3},
    {"custom_id": "openai", "method": "POST", "url": "/v1/completions", "body": {"prompt": ["a", "b"], "user": "me"}},
    {"custom_id": "image", "image": "folder/page.png"},
    "{broken",
]
GOLDEN_FLAGS = ["--max-tokens", 8, "--stop", "\n", "--dtype", "bfloat16", "--chat-template", "{{ messages }}"]
GOLDEN = {
    "lines": ("org/model -i in", 3),
    "folder": ("checkpoint -i folder --format flat --prompt Say:{text}", 0),
    "raw": ("org/model -i folder --format flat --raw", 0),
}


@pytest.mark.parametrize("name", GOLDEN)
def test_outputs_of_version_1_still_resume(no_model, name):
    Path("folder").mkdir()
    Path("checkpoint").mkdir()
    for file in ("folder/page.png", "folder/note.txt", "checkpoint/config.json", "checkpoint/model.safetensors"):
        Path(file).write_bytes(file.encode() * 50_000)
    write_lines("in", *GOLDEN_INPUT)
    Path("out").write_bytes(stored := Path(__file__).with_name("batch_v1").joinpath(f"{name}.jsonl").read_bytes())
    words, status = GOLDEN[name]
    assert no_model("batch", *words.split(), "-o", "out", *GOLDEN_FLAGS) == status, no_model.err
    assert Path("out").read_bytes() == stored


def test_the_fingerprint_is_as_documented(tercet):
    write_lines("in", {"prompt": "é", "top_p": 1.0})
    assert tercet(*BATCH, "--max-tokens", 8) == 0
    parts = [rb'{"prompt":"\u00e9"}', b'{"model":"m"}', b'{"max_tokens":8,"top_p":1}']
    expected = "-".join(hashlib.sha256(part).hexdigest()[:12] for part in parts)
    assert read_records()["1"]["tercet"] == {"version": 2, "fingerprint": expected, "line": 1, "dtype": "float32"}
