"""Code completion, on a model whose replies are scripted."""

import copy

import pytest
from tokenizers.pre_tokenizers import Metaspace

from tercet.frontend.api import infill
from tercet.frontend.inputs.infill import Gap, NearbyFile, infill_prompt
from tercet.frontend.inputs.tokenizer import TextEncoder
from tests.frontend.http.test_agents import scripted_server
from tests.frontend.scripted import tokenizer_named

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>", "<|endoftext|>"]
# What llama.vim sends, less the texts.
EDITOR = {
    "top_k": 40,
    "top_p": 0.9,
    "stop": [],
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "stream": False,
    "n_predict": 128,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 60_000,
    "response_fields": ["content", "timings/prompt_n", "truncated", "tokens_cached"],
}


def with_tokens(tokens):
    tokenizer = copy.deepcopy(tokenizer_named("tiny"))
    tokenizer.add_tokens(tokens, special_tokens=True)
    return tokenizer


@pytest.fixture(scope="module")
def coder():
    with scripted_server({"tokenizer": with_tokens(QWEN)}) as caller:
        yield caller


def test_a_suffix_makes_the_same_prompt_on_every_route(coder):
    coder.replies = ["b"]
    wanted = "<s><|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>"
    assert coder.openai.completions.create(model="local", prompt="a", suffix="c").choices[0].text == "b"
    assert coder.prompt == wanted and len(coder.sent.params.stop_token_ids) == len(QWEN)
    assert coder.ok("/api/generate", prompt="a", suffix="c", stream=False)["response"] == "b"
    assert coder.prompt == wanted
    reply = coder.ok("/infill", input_prefix="a", input_suffix="c")
    assert (reply["content"], reply["stop_type"], coder.prompt) == ("b", "eos", wanted)


def test_an_editors_request_gets_its_files_and_ends_with_the_block(coder):
    coder.replies = ["one\n    two\n  three\n    four"]
    texts = {"input_prefix": "def f():\n", "prompt": "    ", "input_suffix": "\n"}
    reply = coder.ok(
        "/infill", **EDITOR, **texts, n_indent=4, input_extra=[{"filename": "a.py", "text": "x", "time": 1}]
    )
    assert list(reply) == EDITOR["response_fields"] and reply["content"] == "one\n    two\n"
    context = "<s><|repo_name|>myproject\n<|file_sep|>a.py\nx<|file_sep|>filename\n"
    assert coder.prompt == f"{context}<|fim_prefix|>def f():\n    <|fim_suffix|>\n<|fim_middle|>"
    *chunks, last = coder.events("/infill", **texts, n_indent=4)
    assert "".join(chunk["content"] for chunk in chunks) == "one\n    two\n"
    assert (last["stop"], last["stop_type"]) == (True, "limit")


def test_only_infill_cuts_a_file_unasked(coder):
    coder.replies = ["b"]
    before, after = "far " * 999 + "near", "close" + " away" * 999
    assert "this model takes 512" in coder.refusal("/v1/completions", prompt=before, suffix=after)
    assert coder.ok("/infill", input_prefix=before, input_suffix=after, n_predict=12)["truncated"]
    assert len(coder.sent.prompt_token_ids) == 500 and "near<|fim_suffix|>close" in coder.prompt


def test_a_control_token_in_a_file_stays_text():
    text = TextEncoder(with_tokens(QWEN))
    typed = "".join(QWEN)
    ids = infill_prompt(text, Gap(typed, typed, [NearbyFile(typed, typed)]), 10_000).token_ids
    assert [ids.count(text.added_tokens[token]) for token in QWEN] == [1, 1, 1, 1, 2, 0]


def test_codestral_gets_the_suffix_first():
    tokenizer = with_tokens(["[PREFIX]", "[SUFFIX]"])
    assert tokenizer.decode(infill_prompt(TextEncoder(tokenizer), Gap("a", "c"), 100).token_ids).endswith(
        "[SUFFIX]c[PREFIX]a"
    )


def test_sentencepiece_keeps_every_space_of_an_indent():
    tokenizer = copy.deepcopy(tokenizer_named("llama2"))
    tokenizer.backend_tokenizer.normalizer = None
    tokenizer.backend_tokenizer.pre_tokenizer = Metaspace(prepend_scheme="first", split=False)
    tokenizer.add_tokens(["[PREFIX]", "[SUFFIX]"], special_tokens=True)
    ids = infill_prompt(TextEncoder(tokenizer), Gap("  b", "  c"), 100).token_ids
    assert "".join(tokenizer.convert_ids_to_tokens(ids)).endswith("[SUFFIX]▁▁c[PREFIX]▁▁▁b")  # as mistral-common


def test_a_line_that_ends_late_is_the_last(monkeypatch):
    limits = infill.LineLimits(0, seconds=1)
    monkeypatch.setattr(infill, "time", type("Clock", (), {"monotonic": iter([0, 0.5, 2, 3]).__next__}))
    assert [limits.feed(text) for text in ("a\n", "b\nc", "d\ne", "f")] == ["a\n", "b\nc", "d\n", ""]
