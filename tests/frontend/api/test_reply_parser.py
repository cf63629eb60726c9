import random

import pytest

from tercet.frontend.api.replies.parser import ReplyForm, ReplyParser

HERMES = ReplyForm(calls="hermes", names=["f", "g"])
LLAMA = ReplyForm(calls="llama3_json", names=["f", "g"])
THINKING = ReplyForm(reasoning="tagged", calls="hermes")
NESTED = r'{"a": {"b": [1, {"c": "}]\"\\"}]}, "d": "</tool_call> é"}'


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def parsed(form, pieces):
    """Reasoning, content and calls, joined as a client joins them."""
    parser, reasoning, content, calls = ReplyParser(form), "", "", []
    for place, piece in enumerate(pieces, 1):
        delta = parser.feed(piece, last=place == len(pieces))
        reasoning += delta.get("reasoning", "")
        content += delta.get("content", "")
        for call in delta.get("tool_calls", ()):
            assert ("id" in call) == ("name" in call["function"]) == (call["index"] == len(calls))
            if "id" in call:
                calls.append([call["function"]["name"], ""])
            calls[call["index"]][1] += call["function"]["arguments"]
    return reasoning, content, [tuple(call) for call in calls]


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
    (HERMES, "Write <tool_call> to call.", "", "Write <tool_call> to call.", []),
    (
        ReplyForm(calls="hermes", parallel=False),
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
    (ReplyForm(calls="arguments", names=["g"]), NESTED, "", "", [("g", NESTED)]),
    (THINKING, "<think>\nHm, a < b.\n</think>\n\nYes. ", "Hm, a < b.", "Yes. ", []),
    (THINKING, "<think>Call.</think>" + tagged('{"name": "f"}'), "Call.", "", [("f", "{}")]),
    (THINKING, " No <think> first", "", " No <think> first", []),
    (THINKING, "<think>cut sho", "cut sho", "", []),
    (ReplyForm(reasoning="open"), "Hm.</think>Yes", "Hm.", "Yes", []),
]


@pytest.mark.parametrize(("form", "text", "reasoning", "content", "calls"), CASES)
def test_every_split_gives_the_same_message(form, text, reasoning, content, calls):
    splits = [[text], [*text, ""], *([text[:at], text[at:]] for at in range(len(text) + 1))]
    for pieces in splits:
        assert parsed(form, pieces) == (reasoning, content, calls), pieces


def test_splits_agree_on_any_jumble():
    words = ["<tool_call>", "</tool_call>", "<think>", "</think>", '{"name":', '"f"', ',"arguments":', '"\\ud800"']
    words += [*'{}[]",:;\\< \n1x']
    rng = random.Random(0)
    for _ in range(3000):
        text, form = "".join(rng.choices(words, k=rng.randrange(14))), rng.choice([HERMES, LLAMA, THINKING])
        assert parsed(form, [*text, ""]) == parsed(form, [text]), text


def test_text_and_arguments_come_before_the_end():
    parser = ReplyParser(HERMES)
    assert parser.feed("Let me <to", last=False) == {"content": "Let me"}
    (call,) = parser.feed('ol_call>{"name": "f", "arguments": {"x": "a', last=False)["tool_calls"]
    assert call["function"] == {"name": "f", "arguments": '{"x": "a'}
