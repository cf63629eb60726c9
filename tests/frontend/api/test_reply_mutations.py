"""A slip in a call gives the intended call, or visibly none. It never gives other arguments."""

import json
import random
import re
import sys

import pytest

from tercet.frontend.api.replies.parser import ReplyForm
from tercet.frontend.inputs.chat.syntax import CALL_SYNTAXES, REASONING_SYNTAXES, THINK, marks_of, write_calls
from tests.frontend.api.test_reply_parser import parsed

TEXT = {"type": "string"}
PROPERTIES = {"path": TEXT, "text": TEXT, "times": {"type": "integer"}, "style": {"type": "object"}, "mode": TEXT}
FUNCTIONS = {"save": {"type": "object", "properties": PROPERTIES, "required": ["path", "text"]}}
VALUES = {"path": "tides.txt", "text": "High at six,\nlow at noon", "times": 2, "style": {"a": 1, "b": [2]}}
FAMILIES = list({syntax: name for name, syntax in reversed(CALL_SYNTAXES.items())}.values())
TAGGED = [name for name in FAMILIES if not isinstance(CALL_SYNTAXES[name].arguments, str)]


def form_of(family):
    reasoning = REASONING_SYNTAXES["openai_gptoss"] if family == "openai" else THINK
    return ReplyForm(reasoning, calls=CALL_SYNTAXES[family], functions=FUNCTIONS)


def runnable(calls):
    """The calls that a client would run."""
    for name, arguments in calls:
        try:
            arguments = json.loads(arguments)
        except ValueError:
            continue
        if name in FUNCTIONS and isinstance(arguments, dict):
            yield arguments


def calls_in(family, text):
    whole = parsed(form_of(family), [text], "stop")
    assert parsed(form_of(family), [*text, ""], "stop") == whole
    return list(runnable(whole[2]))


def markers_of(family):
    syntax = CALL_SYNTAXES[family]
    notation = () if syntax.arguments in ("json", "python") else syntax.arguments
    return sorted({mark.strip() for mark in marks_of(syntax.spellings, notation)} - {"", ","})


def mutation(family, rng):
    """Some calls' arguments, and their text with one slip."""
    syntax, markers = CALL_SYNTAXES[family], markers_of(family)
    intended = []
    for _ in range(1 if family == "openai" else rng.randint(1, 2)):
        keys = ["path", "text", *rng.sample(["times", "style"], rng.randrange(3))]
        intended.append({key: VALUES[key] for key in rng.sample(keys, len(keys))})
    slip = rng.choice(["", "{0}{0}", '"{0}"', "`{0}`", "inside"])
    if slip == "inside":
        layout = rng.choice(["a {} b", "a{}b", "a\n{}\nb", "{} b", "a {}"])
        rng.choice(intended)[rng.choice(["path", "text"])] = layout.format(rng.choice(markers))
    text = write_calls(syntax, [("save", arguments) for arguments in intended])
    if slip != "inside":
        tags = [re.escape(marker) for marker in sorted(markers, key=len, reverse=True) if len(marker) > 1]
        found = rng.choice(
            list(re.finditer("|".join([*tags, "}"] if slip in ("", "{0}{0}") else tags), text)) or [None]
        )
        if found and not (found[0] == "}" and family in TAGGED):  # there a brace is a part of a value
            text = text[: found.start()] + slip.format(found[0]) + text[found.end() :]
    return intended, text


@pytest.mark.parametrize("family", FAMILIES)
def test_a_slip_never_gives_other_arguments(family):
    rng, form, num_read, num_meant = random.Random(0), form_of(family), 0, 0
    for _ in range(80):
        intended, text = mutation(family, rng)
        whole = parsed(form, [text], "stop")
        cuts = sorted(rng.choices(range(len(text)), k=30))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        assert parsed(form, pieces, "stop") == whole, pieces
        read = list(runnable(whole[2]))
        assert all(arguments in intended for arguments in read), text
        assert read or whole[1] or whole[2], text
        num_read, num_meant = num_read + len(read), num_meant + len(intended)
    assert num_read > num_meant / 3


@pytest.mark.parametrize(
    "text",
    [
        "<parameter=path>\ntides.txt\n<parameter=text>\nHigh at six\n</parameter>\n</function>\n</tool_call>",
        "<parameter=path>\ntides.txt\n</parameter>\n<parameter=text>\nHigh at six\n</function>\n</tool_call>",
        "<parameter=path>\ntides.txt\n<parameter=text>\nHigh at six\n</function>\n</tool_call>\nSaved.",
        '<parameter="path">\ntides.txt\n</parameter>\n<parameter=text>High at six</parameter>',
        '{"path": "tides.txt", "text": "High at six"}</function>',
    ],
)
@pytest.mark.parametrize("opening", ["<tool_call>\n<function=save>\n", "I will.\n<function=save>\n"])
def test_usual_slips_give_the_intended_call(opening, text):
    assert calls_in("qwen3_coder", opening + text) == [{"path": "tides.txt", "text": "High at six"}]


def test_a_call_without_its_first_tag_needs_an_offered_function():
    text = "Write <function=other>\n</function> there."
    assert parsed(form_of("qwen3_coder"), [text], "stop") == ("", text, [])


@pytest.mark.parametrize("family", TAGGED)
def test_a_value_may_hold_its_own_tags(family):
    syntax = CALL_SYNTAXES[family]
    closer = [part for part in syntax.arguments if isinstance(part, str) and part.strip()][-1]
    opener = closer.replace("</", "<").replace("close", "open")
    example = write_calls(syntax, [("save", {"path": "a", "text": "b"})] * 2)
    for value in (f"<config>{opener}1{closer}<x/></config>", f"End with {closer} here.", f"Like so:\n{example}\nOK?"):
        arguments = {"text": value, "path": "tides.txt"}
        assert calls_in(family, write_calls(syntax, [("save", arguments)])) == [arguments]


def test_a_value_that_the_reply_ends_in_is_not_taken_for_whole():
    assert calls_in("qwen3_coder", "<tool_call>\n<function=save>\n<parameter=path>\n/home") == []


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("pythonic", "[save(times=2 mode=3)]"),
        ("pythonic", "[save(times=2mode=3)]"),
        ("pythonic", "[save(path=a.txt mode=w)]"),
        ("gemma4", "<|tool_call>call:save{times:2mode:3}<tool_call|>"),
        ("gemma4", "<|tool_call>call:save{times:true mode:3}<tool_call|>"),
    ],
)
def test_a_dropped_comma_does_not_join_two_arguments(family, text):
    assert calls_in(family, text) == []


@pytest.mark.parametrize("word", ["12:30", "2024-01-01T10:00", "https://a.example/?b=c"])
def test_a_value_without_its_quotes_may_hold_a_colon(word):
    assert calls_in("gemma4", f"<|tool_call>call:save{{mode:{word}}}<tool_call|>") == [{"mode": word}]


@pytest.mark.parametrize(
    ("types", "text", "value"),
    [
        (["string", "null"], "none", "none"),
        (["string", "null"], "NULL", "NULL"),
        (["string", "null"], "None", None),
        (["string", "null"], "null", None),
        (["string", "array"], "[draft]", "[draft]"),
        (["string", "array"], "['a', True, 1]", ["a", True, 1]),
        (None, "(see above)", "(see above)"),
        (None, "{'a': None}", {"a": None}),
        (["array"], "[a, b]", ["a", "b"]),
        (["boolean"], "TRUE", True),
    ],
)
def test_a_text_that_may_be_a_string_is_another_value_only_if_it_is_spelled_as_one(types, text, value):
    functions = {"save": {"properties": {"mode": {"type": types}}}}
    form = ReplyForm(calls=CALL_SYNTAXES["qwen3_coder"], functions=functions)
    reply = write_calls(form.calls, [("save", {"mode": text})])
    assert list(runnable(parsed(form, [reply], "stop")[2])) == [{"mode": value}]


def work(family, text, size):
    """The Python calls that parsing takes."""
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += 1

    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    sys.setprofile(profile)
    try:
        parsed(form_of(family), pieces, "stop")
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    ("family", "opening", "repeated", "closing"),
    [
        ("hermes", "<think>", "<tool_call>", "</think>"),
        ("hermes", "<think>", "<tool_call>", ""),
        ("hermes", "a<tool_call>", " \n", "b"),
        ("hermes", "", '<tool_call>{"a":"\\"', ""),
        ("phi4_mini_json", "", 'functools[{"a":[', ""),
        ("qwen3_coder", "<function=save><parameter=text>", "</function>", "</parameter>."),
        ("qwen3_coder", "", "<function=save><parameter=text><parameter></parameter></function>", ""),
        ("openai", "", "to=functions.a\n", ""),
    ],
)
@pytest.mark.parametrize("size", [4, 10**6])
def test_work_grows_with_the_length(family, opening, repeated, closing, size):
    short, long = (work(family, opening + repeated * times + closing, size) for times in (20, 200))
    assert long < 12 * short
