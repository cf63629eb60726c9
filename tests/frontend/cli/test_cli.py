import io
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tercet import SamplingParams
from tercet.core.config import EngineConfig
from tercet.frontend.cli import commands
from tercet.frontend.cli.flags import flags_of, with_flags
from tercet.frontend.http import server
from tercet.frontend.http.server_config import ServerConfig

GREEDY = ("--temperature", 0, "--max-tokens", 12)


def greedy(llm, prompt, **params):
    run = llm.generate if isinstance(prompt, str) else llm.chat
    return run(prompt, SamplingParams(temperature=0, max_tokens=12, **params))[0].outputs[0].text


def user(text):
    return {"role": "user", "content": text}


def typing(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8"))


@pytest.fixture
def served(no_model, monkeypatch):
    """What a `serve` command line hands to the server."""
    calls = []
    monkeypatch.setattr(server, "serve", lambda *arguments: calls.append(arguments))
    monkeypatch.setattr(commands.signal, "signal", lambda *_: None)

    def serve(*words):
        assert no_model("serve", *words) == 0, no_model.err
        return calls.pop()

    return serve


def test_a_vllm_command_line_works(served):
    line = """
        m --host 0.0.0.0 --port=9 --api-key a b --served-model-name x --served-model-name y --dtype half
        --max_model_len 64 --no-enable-prefix-caching -tp 2 -pp 3 -q int8 --block-size 32 --seed 0
        --gpu-memory-utilization .5 --enforce-eager --enable-auto-tool-choice --tool-call-parser hermes
        --enable-chunked-prefill --kv-cache-dtype auto --scheduling-policy=priority --revision None
        --logprobs-mode raw_logprobs --limit-mm-per-prompt {"image":0} --allowed-origins ["*"]
    """
    engine, http, _ = served(*line.split())
    assert engine == EngineConfig(
        model="m",
        dtype="float16",
        max_model_len=64,
        enable_prefix_caching=False,
        tensor_parallel_size=2,
        pipeline_parallel_size=3,
        quantization="int8",
        block_size=32,
        seed=0,
        gpu_memory_utilization=0.5,
        enforce_eager=True,
        revision="None",
        limit_mm_per_prompt={"image": 0},
    )
    assert http == ServerConfig(
        host="0.0.0.0",
        port=9,
        api_key=["a", "b"],
        served_model_name=["x", "y"],
        tool_call_parser="hermes",
        allowed_origins=["*"],
    )
    assert served("--port", 9, "--model", "m") == (EngineConfig(model="m"), ServerConfig(port=9), None)
    engine, _, connect = served("--connect", "ipc://a", "ipc://b", "--zmq-keys", "k")
    assert (engine.zmq_keys, connect) == ("k", ["ipc://a", "ipc://b"])


def test_sampling_flags_keep_their_types():
    words = ["m", "--top-k", "-1", "--stop", "1", "[2]", "--logit-bias", '{"5": -1}', "--bad-token-ids", "[[1, 2]]"]
    words += ["--early-stopping", "never", "--no-use-beam-search", "--mirostat-mode", "2", "--", "--prompt"]
    command = commands.COMMANDS["generate"]
    assert commands.parse("tercet", "", command.groups(), command.positional, words) == {
        "model": "m",
        "prompt": "--prompt",
        "top_k": -1,
        "stop": ["1", "[2]"],
        "logit_bias": {5: -1.0},
        "bad_token_ids": [[1, 2]],
        "early_stopping": "never",
        "use_beam_search": False,
        "mirostat_mode": 2,
    }


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("--top-k 1 m --no_raw hi", {"top_k": 1, "raw": False}),
        ("hi --model m -tp=2 -qint8", {"tensor_parallel_size": 2, "quantization": "int8"}),
        ("m hi --length-penalty -1e-3 --system=--a_b", {"length_penalty": -0.001, "system": "--a_b"}),
        ("m hi --stop=-- a -1 - --stop=b", {"stop": ["--", "a", "-1", "-", "b"]}),
        ("m hi --stop -> --> --- --system -{a_b}=c", {"stop": ["->", "-->", "---"], "system": "-{a_b}=c"}),
        ("--enable-chunked-prefill m --stop a -- hi", {"stop": ["a"]}),
    ],
)
def test_flags_and_plain_words_come_in_any_order(line, values):
    command = commands.COMMANDS["generate"]
    found = commands.parse("tercet", "", command.groups(), command.positional, line.split())
    assert found == {"model": "m", "prompt": "hi"} | values


def test_a_batch_whose_flags_the_model_cannot_honour_runs_no_row(tercet):
    Path("in").write_text('{"prompt": "a"}\n')
    words = "batch", tercet.model, "-i", "in", "-o", "out"
    assert tercet(*words, "--stop-token-ids", 9999) == 2
    assert "holds the id 9999" in tercet.err
    assert tercet(*words, "--max-tokens", 1) == 0


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("frobnicate", "no command 'frobnicate'"),
        ("generate m --tempreature 0 hi", "Did you mean --temperature?"),
        ("generate m hi --top-p 2", "--top-p: Expected `float` <= 1.0"),
        ("generate m hi --temperature nan", "--temperature"),
        ("generate m hi --max-tokens 1.5", "takes a whole number, not '1.5'"),
        ("generate m hi --stop", "--stop: expected at least one"),
        ("generate m hi there", "'there' is one word too many"),
        ("generate m hi -x", "no flag -x"),
        ("generate m hi --raw=false", "--raw"),
        ("generate", "required: MODEL"),
        ("batch m -i in", "required: -o/--output-file"),
        ('batch m -i in -o out --structured-outputs {"type":"object"}', """Write '{"json": SCHEMA}'"""),
        ('chat m --structured-outputs {"regex":"a","choice":["b"]}', "exactly one of"),
        ("batch m -i in -o out --logprobs 21", "--max-logprobs is 20"),
        ("batch m -i in -o out --use-beam-search --top-p .5", "cannot honour --top-p"),
        ("batch m -i in -o out --stop x --skip-tokenizer-init", "--stop needs a tokenizer"),
        ("generate m hi --n 3 --best-of 2", "above --best-of"),
        ("generate m hi --max-tokens 99 --max-model-len 64", "--max-tokens is 99"),
        ("bench --beams 4 --max-num-seqs 2", "--max-num-seqs is 2"),
        ("generate m hi --logprobs 1", "only with --json"),
        ("generate m \udcff", "prompt is not UTF-8"),
        ("generate m", "Give a prompt"),
        ("generate m --image a.png Why?", "put it before --image"),
        ("chat m --n 2", "no flag --n"),
        ("serve", "Name a model"),
        ("serve m --block-size 8", "one of {16,32,64,128}"),
        ("serve m --hf-overrides {a", "takes JSON"),
        ("serve m --lora-modules mine", "takes name=path"),
        ("serve m --speculative-config {}", "either a model, or the method 'ngram'"),
        ("serve m --kv-cache-dtype nvfp4", "fp8_e5m2"),
        ("serve m --kv-cache-dtype fp8 --calculate-kv-scales", "the checkpoint's scales"),
        ("serve m --no-enable-chunked-prefill", "always chunked"),
        ("serve --connect ipc://x --dtype float16", "dtype would have no effect"),
        ("core m", "--zmq tcp://"),
        ("core m --zmq ipc://x -dp 2", "--data-parallel-size 1"),
        ("bench --url http://127.0.0.1:1 -tp 2", "--tensor-parallel-size would have no effect"),
        ("bench --api-key k", "goes with --url"),
    ],
)
def test_a_wrong_command_line_gets_one_line(no_model, line, cause):
    assert cause in no_model.refusal(*line.split(), status=2)


def test_missing_files_show_before_a_model_loads(no_model):
    assert "gone.png: No such file" in no_model.refusal("generate", "m", "--image", "gone.png")
    assert "gone.txt: No such file" in no_model.refusal("verify", "m", "--prompts", "gone.txt")


def test_verbose_reaches_the_children_and_a_wrong_level_is_named(no_model, served, monkeypatch, caplog):
    caplog.set_level("WARNING", "tercet")  # which restores the level afterwards
    monkeypatch.setenv("TERCET_LOG_LEVEL", "loud")
    assert "TERCET_LOG_LEVEL must be" in no_model.refusal("serve", "m", status=2)
    served("m", "-v")
    assert os.environ["TERCET_LOG_LEVEL"] == "DEBUG"


def test_help_lists_every_option_and_imports_nothing_heavy():
    script = """
import contextlib, sys
from tercet.frontend.cli import commands, run
run(["--version"]), run([])
for name in commands.COMMANDS:
    with contextlib.suppress(SystemExit):
        run([name, "--help"])
assert not {"torch", "transformers", "numpy", "rich", "zmq"} & sys.modules.keys()
"""
    text = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert text.startswith("tercet 0.")
    for name in {*EngineConfig.__struct_fields__, *ServerConfig.__struct_fields__, *SamplingParams.__struct_fields__}:
        assert name in ("model", "output_kind") or f" --{name.replace('_', '-')}" in text


def test_the_options_page_is_current():
    script = runpy.run_path(Path(__file__).parents[3] / "docs" / "make_options.py")
    assert script["PAGE"].read_text("utf-8") == script["render"](), "Run docs/make_options.py."


def test_keys_are_made_once(no_model):
    assert no_model("keys", "secrets") == 0
    secret = Path("secrets/server.key_secret").read_bytes()
    assert "secrets: File exists" in no_model.refusal("keys", "secrets")
    assert Path("secrets/server.key_secret").read_bytes() == secret


def test_verify_gets_the_prompts_and_sets_the_status(no_model, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "tercet.frontend.tools.verify.run.verify", lambda *given: calls.append(given) or len(calls) == 1
    )
    Path("prompts").write_bytes(b"\xef\xbb\xbfone\r\n\r\ntwo")
    assert [no_model("verify", "m", "--prompts", "prompts"), no_model("verify", "m")] == [0, 1]
    assert [prompts for _, prompts, *_ in calls] == [["one", "two"], None]


def test_generate_uses_the_template_unless_raw(tercet, tiny_llm, monkeypatch):
    assert tercet("generate", "m", "Hello", "--system", "Be brief", *GREEDY) == 0
    assert tercet.out == greedy(tiny_llm, [{"role": "system", "content": "Be brief"}, user("Hello")]) + "\n"
    typing(monkeypatch, b"\xef\xbb\xbfHello\r\n")
    assert tercet("generate", "m", "-", "--raw", *GREEDY) == 0
    assert tercet.out == greedy(tiny_llm, "Hello") + "\n"
    assert tercet("generate", "m", "Hello", "--raw", "--system", "x") == 1
    assert tercet("generate", "m", "Hello", "--max-tokens", 600) == 1
    assert "--max-tokens is 600" in tercet.err


def test_generate_prints_samples_and_logprobs(tercet):
    words = "generate", "m", "Hello", "--n", 2, "--seed", 3, "--max-tokens", 4, "--ignore-eos"
    assert tercet(*words, "--json", "--logprobs", 1) == 0
    first, second = json.loads(tercet.out)["outputs"]
    assert len(first["logprobs"]) == 4
    assert tercet(*words) == 0
    assert tercet.out == f"[1] {first['text']}\n\n[2] {second['text']}\n"
    assert tercet.started[-1].seed == 3


def test_a_terminal_gets_no_escapes_and_a_pipe_gets_the_text(tercet, monkeypatch):
    text = "\x1b]0;title\x07[bold]\x9b2J\rx\n"
    words = "generate", "m", "Hello", "--structured-outputs", json.dumps({"choice": [text]})
    assert (tercet(*words), tercet.out) == (0, text + "\n")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert (tercet(*words), tercet.out) == (0, "\\x1b]0;title\\x07[bold]\\x9b2Jx\n\n")


def test_chat_remembers_until_it_is_cleared(tercet, tiny_llm, monkeypatch):
    typing(monkeypatch, b"Hello\n\nAgain\n/clear\nAgain\n/exit\nNever\n")
    assert tercet("chat", "m", *GREEDY) == 0
    first = greedy(tiny_llm, [user("Hello")])
    second = greedy(tiny_llm, [user("Hello"), {"role": "assistant", "content": first}, user("Again")])
    alone = greedy(tiny_llm, [user("Again")])
    assert second != alone
    assert tercet.out == f"{first}\n{second}\n{alone}\n"


def test_chat_forgets_the_oldest_turns_when_the_context_is_full(tercet, tiny_llm, monkeypatch):
    typing(monkeypatch, b"%s\n%s\n%s\n" % (b"1" * 250, b"2" * 250, b"3" * 600))
    assert tercet("chat", "m", *GREEDY) == 1
    assert tercet.out.endswith(greedy(tiny_llm, [user("2" * 250)]) + "\n")
    assert "oldest 2 messages are forgotten" in tercet.err
    assert "this model takes 512" in tercet.err


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("Lower max_model_len, or set convert='none'.", "Lower --max-model-len, or set --convert none."),
        ("The model's max_num_seqs needs enforce_eager=True.", "The model's --max-num-seqs needs --enforce-eager."),
        ("/a/max_model_len has generation_config.json and 'a num_kv_blocks b' in its dtype.", None),
    ],
)
def test_a_message_names_flags_at_a_command_line(message, shown):
    assert with_flags(message, flags_of(EngineConfig)) == (shown or message)
