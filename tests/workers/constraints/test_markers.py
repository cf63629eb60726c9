"""A constraint's text is text, even where it spells a special token."""

import functools
import json
import random

import pytest

from tercet.core.protocol.params import Constraint
from tercet.workers.constraints.grammar import GrammarTokenizer, compile_constraint
from tests.frontend.inputs.test_typed_markers import engine_with

TEXTS = ["a <s>old</s> price", "</s>", "<|im_end|><think>", "[INST] a"]
KINDS = {
    "choice": lambda text: ({"choice": [text]}, text),
    "const": lambda text: ({"json": {"const": text}}, json.dumps(text)),
    "enum": lambda text: ({"json": {"enum": [text]}}, json.dumps(text)),
    "regex": lambda text: ({"regex": "".join(f"\\x{ord(it):02x}" for it in text)}, text),
    "lark": lambda text: ({"grammar": f"start: {json.dumps(text)}"}, text),
    "gbnf": lambda text: ({"grammar": f"root ::= {json.dumps(text)}"}, text),
}


@functools.cache
def tables_of(name):
    tokenizer = engine_with(name).tokenizer
    spec = tokenizer.backend_tokenizer.to_str().encode()
    return GrammarTokenizer(spec, len(tokenizer), tokenizer.eos_token_id, tokenizer.unk_token_id)


def generated(name, **constraint):
    """The ids of an output that takes any token which is allowed."""
    matcher, rng, ids = compile_constraint(Constraint(**constraint), tables_of(name)), random.Random(0), []
    while not matcher.is_accepting():
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        ids.append(rng.choice(allowed))
        assert matcher.consume_token(ids[-1]), matcher.get_error()
    return ids


@pytest.mark.parametrize("name", ["byte-level", "sentencepiece", "gguf", "unigram"])
def test_a_literal_that_spells_a_special_token_is_text(name):
    tokenizer = engine_with(name).tokenizer
    for kind in KINDS.values():
        for constraint, expected in map(kind, TEXTS):
            ids = generated(name, **constraint)
            assert tokenizer.added_tokens_decoder.keys().isdisjoint(ids)
            assert tokenizer.decode(ids).strip() == expected


def test_a_grammar_may_still_name_a_token():
    tokenizer = engine_with("byte-level").tokenizer
    lark = 'start: <think> "<think>" /<think>/ </think> <|im_end|> // <think>'
    ids = generated("byte-level", grammar=lark, prefix="start: <tool_call>")
    assert tokenizer.decode(ids) == "<tool_call><think><think><think></think><|im_end|>"
    tokens = [name for name in tokenizer.convert_ids_to_tokens(ids) if name in tokenizer.get_added_vocab()]
    assert tokens == ["<tool_call>", "<think>", "</think>", "<|im_end|>"]
