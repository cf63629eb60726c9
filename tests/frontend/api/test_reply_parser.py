import json
import random

import pytest

from tercet.frontend.api.replies.parser import ReplyForm, ReplyParser
from tercet.frontend.inputs.chat.syntax import CALL_SYNTAXES, REASONING_SYNTAXES, THINK, marks_of
from tests.frontend.api.families import ARGUMENTS, FUNCTIONS, SAMPLES


def form_of(calls, reasoning=None, **fields):
    return ReplyForm(REASONING_SYNTAXES.get(reasoning), calls=CALL_SYNTAXES[calls], functions=FUNCTIONS, **fields)


HERMES, LLAMA, THINKING = form_of("hermes"), form_of("llama3_json"), form_of("hermes", "qwen3")
HARMONY, QWEN = form_of("openai", "openai_gptoss"), form_of("qwen3_coder", "qwen3")
NESTED = r'{"a": {"b": [1, {"c": "}]\"\\"}]}, "d": "</tool_call> é"}'


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def parsed(form, pieces, reason="length"):
    """Reasoning, content and calls, joined as a client joins them."""
    parser, texts, calls = ReplyParser(form), {"reasoning": "", "content": ""}, []
    for place, piece in enumerate(pieces, 1):
        for kind, text in parser.feed(piece, reason if place == len(pieces) else None):
            if kind == "call":
                calls.append((text, ""))
            elif kind == "arguments":
                calls[-1] = calls[-1][0], calls[-1][1] + text
            else:
                texts[kind] += text
    return *texts.values(), calls


def splits(text):
    return [[text], [*text, ""], *([text[:at], text[at:]] for at in range(len(text) + 1))]


CASES = [
    (HERMES, "Plain, with a < and a <tool and space. \n", "", "Plain, with a < and a <tool and space. \n", []),
    (HERMES, tagged('{"name": "f", "arguments": {}}'), "", "", [("f", "{}")]),
    (HERMES, tagged('{"name": "f"}'), "", "", [("f", "{}")]),
    (HERMES, tagged('{"name": "f", "arguments": null}'), "", "", [("f", "{}")]),
    (HERMES, tagged('{"name":"f","arguments":{"x":12}}'), "", "", [("f", '{"x":12}')]),
    (HERMES, tagged(f'{{"name": "f", "arguments": {NESTED}}}'), "", "", [("f", NESTED)]),
    (HERMES, tagged(f'{{"arguments": {NESTED}, "name": "f"}}'), "", "", [("f", NESTED)]),
    (HERMES, tagged(r'{"name": "f", "arguments": "{\"x\": 1}"}'), "", "", [("f", '{"x": 1}')]),
    (
        HERMES,
        "I will look.\n" + tagged('{"name": "f", "arguments": {"x": 1}}') + "\n" + tagged('{"name": "g"}') + "\n",
        *("", "I will look.", [("f", '{"x": 1}'), ("g", "{}")]),
    ),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"x": "cut', "", "", [("f", '{"x": "cut')]),
    (HERMES, '<tool_call>{"name": "f", "arguments": {}}</tool_c', "", "", [("f", "{}")]),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"x": 1</tool_call>', "", "", [("f", '{"x": 1')]),
    (HERMES, '<tool_call>{"name": "f", "arguments": ', "", "", [("f", "")]),
    (LLAMA, '[{"name":"f","arguments":', "", "", [("f", "")]),
    (HERMES, tagged('{"name": "f"}\n{"name": "g"}'), "", "", [("f", "{}"), ("g", "{}")]),
    (HERMES, tagged('[{"name": "f"}, {"name": "g"}]'), "", "", [("f", "{}"), ("g", "{}")]),
    (HERMES, "Write <tool_call> to call.", "", "Write <tool_call> to call.", []),
    (
        form_of("hermes", parallel=False),
        tagged('{"name": "f"}') + tagged('{"name": "g"}'),
        "",
        "",
        [("f", "{}")],
    ),
    (LLAMA, '{"name": "f", "parameters": {"x": 1.5}}', "", "", [("f", '{"x": 1.5}')]),
    (LLAMA, '<|python_tag|>{"type": "function", "name": "f", "parameters": {}}', "", "", [("f", "{}")]),
    (LLAMA, f'{{"name": "f", "parameters": {NESTED}}}; {{"name": "g"}}', "", "", [("f", NESTED), ("g", "{}")]),
    (LLAMA, '[{"name": "g", "arguments": {}}, {"name": "f", "arguments": {}}]', "", "", [("g", "{}"), ("f", "{}")]),
    (LLAMA, ' {"name": "Ada", "age": 36}', "", ' {"name": "Ada", "age": 36}', []),
    (LLAMA, "[1] is a list", "", "[1] is a list", []),
    (THINKING, "<think>\nHm, a < b.\n</think>\n\nYes. ", "Hm, a < b.", "Yes. ", []),
    (THINKING, "<think>Call.</think>" + tagged('{"name": "f"}'), "Call.", "", [("f", "{}")]),
    (THINKING, " No <think> first", "", " No <think> first", []),
    (THINKING, "<think>cut sho", "cut sho", "", []),
    (ReplyForm(THINK, reasoning_is_open=True), "Hm.</think>Yes", "Hm.", "Yes", []),
    (THINKING, '<think>Or <tool_call>{"name": "f"}?</think>No.', 'Or <tool_call>{"name": "f"}?', "No.", []),
    (
        form_of("hermes", "qwen3", reasoning_is_content=True),
        "<think>\nHm\n</think>\n\nNo",
        "",
        "<think>\nHm\n</think>\n\nNo",
        [],
    ),
    (QWEN, "<tool_call>\n<function=f>\n<parameter=city>\nPar", "", "", [("f", '{"city": "Par')]),
    (QWEN, "<tool_call>\n<function=f>\n", "", "", [("f", "")]),
    (form_of("pythonic"), "[h(1)] is no call", "", "[h(1)] is no call", []),
    (form_of("pythonic"), "[f(tags=['it\\'s', None],)]", "", "", [("f", '{"tags": ["it\'s", null]}')]),
    (form_of("gemma4", "gemma4"), "<|channel>thought\nHm.<channel|>Yes.", "Hm.", "Yes.", []),
    (form_of("mistral", "mistral"), "[THINK]Hm.[/THINK]Yes.", "Hm.", "Yes.", []),
    (
        HARMONY,
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
        *("Hm.", "Yes.", []),
    ),
    (
        HARMONY,
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        " to=functions.g<|channel|>commentary json<|message|>{}",
        *("", "Wait.", [("g", "{}")]),
    ),
]

HEADERS = [
    ("<|channel|>commentary to=functions.g code<|message|>{}", "", "", [("g", "{}")]),
    ("<|channel|>commentary to=functions.g <|constrain|> json<|message|>{}<|call|>", "", "", [("g", "{}")]),
    (" to=functions.g<|channel|>commentary to=functions.g<|constrain|>json<|message|> {}", "", "", [("g", "{}")]),
    ("<|channel|>commentary to=g json<|message|>{}", "", "", [("g", "{}")]),
    ('<|channel|>commentary to=functions.f json{"x": "<|end|>"}', "", "", [("f", '{"x": "<|end|>"}')]),
    ("<|channel|>final code<|message|>Yes.<|return|>", "", "Yes.", []),
    ("<|channel|>finalYes.\nNo.", "", "Yes.\nNo.", []),
    ("<|channel|>commentary to=assistant<|channel|>analysis<|message|>Hm.<|end|>", "Hm.", "", []),
    ("<|channel|> analysis<|message|>Hm.<|start|> assistant<|channel|> final<|message|>Yes.", "Hm.", "Yes.", []),
    ("<|channel|>analysis<|message|>Say to=functions.g now.\nOr not.", "Say to=functions.g now.\nOr not.", "", []),
    ("<|channel|>analysis to=python code<|message|>print(1)<|call|>", "print(1)", "", []),
    ("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant to=functions.g<|channel|>comm", "Hm.", "", []),
    ("It goes on.", "", "It goes on.", []),
]
CASES += [(HARMONY, *case) for case in HEADERS]


@pytest.mark.parametrize(("form", "text", "reasoning", "content", "calls"), CASES)
def test_every_split_gives_the_same_message(form, text, reasoning, content, calls):
    for pieces in splits(text):
        assert parsed(form, pieces) == (reasoning, content, calls), pieces


@pytest.mark.parametrize(("family", "text"), SAMPLES)
def test_each_family_is_read_at_every_split(family, text):
    form = form_of(family, "openai_gptoss" if family == "openai" else None)
    reasoning, content, calls = whole = parsed(form, [text], "stop")
    expected = [("f", ARGUMENTS)] + [("g", {})] * (family != "openai")
    assert (reasoning, content, [(name, json.loads(it)) for name, it in calls]) == ("", "", expected)
    assert all(parsed(form, pieces, "stop") == whole for pieces in splits(text))
    for length in range(len(text)):  # a call that is cut off has only what was generated
        for (_, begun), (_, arguments) in zip(parsed(form, [text[:length]])[2], calls, strict=False):
            assert arguments.startswith(begun), text[:length]


@pytest.mark.parametrize("family", CALL_SYNTAXES)
def test_splits_agree_on_any_jumble(family):
    form, rng = form_of(family, "openai_gptoss" if family == "openai" else "qwen3"), random.Random(0)
    words = [*marks_of(form.calls, form.reasoning), '{"name":', '"f"', ',"arguments":', '"\\ud800"']
    words += [*'{}[]()",:;=\\< \n1f']
    for _ in range(200):
        text, reason = "".join(rng.choices(words, k=rng.randrange(14))), rng.choice(["stop", "length"])
        assert parsed(form, [*text, ""], reason) == parsed(form, [text], reason), text


def test_reasoning_that_stays_in_the_content_repeats_nothing_when_it_begins_again():
    text = " <|channel>thought Hm.<channel|>Yes. <|channel>thought Or?<channel|>No."
    for pieces in splits(text):
        assert parsed(form_of("gemma4", "gemma4", reasoning_is_content=True), pieces) == ("", text, [])


def test_text_and_arguments_come_before_the_end():
    parser = ReplyParser(HERMES)
    assert parser.feed("Let me <to", None) == [("content", "Let me")]
    assert parser.feed('ol_call>{"name": "f", "arguments": {"x": "a', None) == [
        ("call", "f"),
        ("arguments", '{"x": "a'),
    ]
