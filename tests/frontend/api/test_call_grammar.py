import json
import random
import re
from functools import cache

import jsonschema
import numpy as np
import pytest

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.params import Constraint, TokenParams
from tercet.frontend.api.replies.grammar import LAYOUT, CallGrammar
from tercet.frontend.inputs.chat.reasoning import allow_reasoning
from tercet.frontend.inputs.chat.syntax import CALL_SYNTAXES, REASONING_SYNTAXES, marks_of
from tercet.workers.constraints.grammar import GrammarTokenizer, compile_constraint
from tests.checkpoints import EOS, tiny_tokenizer
from tests.frontend.api.families import FUNCTIONS, SAMPLES
from tests.frontend.api.test_reply_parser import form_of, parsed

TAG = re.compile(r"｜DSML｜|<\|[^<>]+>|<\w+\|>|<｜[^<>]+｜>|\[/?[A-Z_]+\]|</?(?:tool_call|arg_key|arg_value|think)>")
BOTH_WAYS = pytest.mark.parametrize("tags_are_tokens", [False, True])


class Model:
    """A tokenizer, and what it can write under a constraint."""

    def __init__(self, tags_are_tokens):
        self.tokenizer = tiny_tokenizer()
        if tags_are_tokens:
            marks = " ".join(marks_of(*CALL_SYNTAXES.values(), *REASONING_SYNTAXES.values()))
            self.tokenizer.add_tokens(sorted(set(TAG.findall(marks))))
        self.added = self.tokenizer.get_added_vocab()
        self.tables = GrammarTokenizer(
            self.tokenizer.backend_tokenizer.to_str().encode(), len(self.tokenizer), EOS, None
        )

    def grammar(self, family, functions=FUNCTIONS, parallel=True, lenient=False):
        return CallGrammar(
            CALL_SYNTAXES[family], functions, self.added, parallel=parallel, lenient=lenient, layout=LAYOUT
        )

    def accepts(self, text, **constraint):
        matcher = compile_constraint(Constraint(**constraint), self.tables)
        return matcher.consume_tokens(self.tokenizer.encode(text, add_special_tokens=False)) and matcher.is_accepting()

    def babble(self, start, rng):
        matcher, ids = start.deep_copy(), []
        while not matcher.is_accepting():
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            ids.append(int(rng.choice(np.flatnonzero(mask))))
            assert matcher.consume_token(ids[-1]), (matcher.get_error(), self.tokenizer.decode(ids))
        return self.tokenizer.decode(ids)


model_with = cache(Model)


@BOTH_WAYS
@pytest.mark.parametrize(("family", "text"), SAMPLES)
def test_a_family_may_write_valid_calls_in_its_own_syntax_and_no_others(family, text, tags_are_tokens):
    model = model_with(tags_are_tokens)
    free = model.grammar(family).text_with_calls(None)
    grammars = [free]
    if not text.startswith("[TOOL_CALLS] ["):  # an older spelling, which is forced only if the template has it
        grammars += [
            model.grammar(family).only_calls(),
            model.grammar(family).calls_or_answer({"type": "object"}, None),
        ]
        assert model.accepts('{"a": 1}', grammar=grammars[2]) and not model.accepts("Hello", grammar=grammars[1])
        assert model.accepts(text, grammar=model.grammar(family, parallel=False).only_calls()) == (family == "openai")
    assert all(model.accepts(text, grammar=grammar) for grammar in grammars)
    for wrong in (text.replace("3", "0"), text.replace("75", "755"), text.replace("days", "nights")):
        assert not any(model.accepts(wrong, grammar=grammar) for grammar in grammars[:2])
    assert model.accepts("Just <b>{text}</b>.", grammar=free)
    assert text[0] in "{[" or model.accepts("Look. " + text, grammar=free)


@BOTH_WAYS
@pytest.mark.parametrize("family", CALL_SYNTAXES)
def test_whatever_a_forced_call_allows_is_read_as_a_valid_call(family, tags_are_tokens):
    model, rng = model_with(tags_are_tokens), random.Random(0)
    start = compile_constraint(
        Constraint(grammar=model.grammar(family, {"f": FUNCTIONS["f"]}).only_calls()), model.tables
    )
    for _ in range(3):
        _, content, calls = parsed(form_of(family), [text := model.babble(start, rng)], "stop")
        assert calls and not content, text
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), FUNCTIONS[name])


@BOTH_WAYS
@pytest.mark.parametrize("name", ["qwen3", "gemma4", "mistral", "openai_gptoss"])
def test_reasoning_may_come_before_a_constraint(name, tags_are_tokens):
    model, syntax = model_with(tags_are_tokens), REASONING_SYNTAXES[name]

    def accepts(prompt, text):
        allow_reasoning(params := TokenParams(structured_outputs={"json_object": True}), prompt, syntax, model.added)
        return model.accepts(text, **params.structured_outputs)

    prompt, answer = "<|end|><|start|>assistant", syntax.answer_start + '{"a": 1}'
    assert accepts(prompt, answer) and accepts(prompt, f"{syntax.start}\nA < b.{syntax.end}{answer}")
    assert accepts(prompt + syntax.start + "\n", f"Hm.{syntax.end}\n\n{answer}")
    assert not accepts(prompt + syntax.start, answer) and not accepts(prompt, f"{syntax.start}Hm.{syntax.end}Yes")


@pytest.mark.parametrize("family", ["gemma4", "qwen3_coder", "pythonic"])
def test_schemas_that_are_open_or_refer_to_themselves(family):
    model = model_with(False)
    tree = {"type": "object", "properties": {"left": {"$ref": "#"}, "any": {}, "map": {"type": "object"}}}
    for schema in (tree, {"type": "object"}):
        compile_constraint(Constraint(grammar=model.grammar(family, {"f": schema}).only_calls()), model.tables)
    closed = {"f": {"type": "object", "minProperties": 1}}
    assert model.grammar(family, closed, lenient=True).only_calls()
    with pytest.raises(InvalidRequestError, match="minProperties cannot be enforced"):
        model.grammar(family, closed).only_calls()


def test_a_constant_that_spells_a_tag_is_text():
    model = model_with(True)
    functions = {"f": {"type": "object", "properties": {"a": {"const": "x<think>"}}, "required": ["a"]}}
    assert f"<[{model.added['<think>']}]>" not in model.grammar("gemma4", functions).only_calls()
