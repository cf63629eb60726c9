"""Any reply is divided without an error, in the same way however it is cut, and with work that grows as it does."""

import itertools
import sys

from tercet.frontend.api.replies.parser import ReplyForm
from tercet.frontend.inputs.chat import harmony_marks
from tercet.frontend.inputs.chat.syntax import CALL_SYNTAXES, REASONING_SYNTAXES, Slot, marks_of, write, write_calls
from tests.frontend.api.families import ARGUMENTS, FUNCTIONS, JSON, OBJECTS, SAMPLES
from tests.frontend.api.test_reply_parser import parsed
from tests.fuzz.mutations import damaged, mutated

SYNTAXES = list({syntax: name for name, syntax in CALL_SYNTAXES.items()}.items())
REASONINGS = [None, *dict.fromkeys(REASONING_SYNTAXES.values())]
WORDS = [*"{}[]()<>\"'`,:;=\\ \n\t\0f1é\U0001f600\u2028", '"""', '{"name":', '"f"', '"arguments":', "city", "days"]
WORDS += ["f(", "null", "None", "1e999", "-", "\\ud800", '"\\ud800"', "\\x", "\\U000fffff", "to=", "json", "final"]
LONG_WORDS = ["9" * 5000, "[" * 2000, '{"a":' * 1000, "[" * 1100 + "]" * 1100, "a" * 257, " " * 600]
GROWTH = 4  # a long reply repeats a part so many times as often as a short one
LONG_REPLY = 30_000  # characters, which the cap on time leaves room for only if the work is linear


def draw_form(rng, syntax):
    reasoning = REASONING_SYNTAXES["openai_gptoss"] if syntax.has_headers else rng.choice(REASONINGS)
    functions = FUNCTIONS
    if rng.random() < 0.3:  # a schema is the caller's, and may be anything
        functions = FUNCTIONS | {"f": mutated(rng, FUNCTIONS["f"])}
    is_open, is_content, is_single, is_constrained = (rng.random() < 0.2 for _ in range(4))
    return ReplyForm(reasoning, is_open, is_content, syntax, functions, not is_single, is_constrained)


def draw_reply(rng, form, family, words):
    spelling = rng.choice(form.calls.spellings)
    slots = dict.fromkeys(Slot, "f") | {Slot.OBJECT: OBJECTS[0], Slot.ARGUMENTS: JSON}
    arguments = ARGUMENTS | {rng.choice([*ARGUMENTS]): "".join(rng.choices(words, k=2))}
    text = rng.choice(
        [
            "".join(rng.choices(words, k=rng.randrange(20))),
            write(spelling.opening) + write(spelling.call, slots) + write(spelling.closing),
            write_calls(form.calls, [("f", arguments), ("g", {})]),
            write_calls(form.calls, [("f", {"city": "x"})]),
            *(sample for name, sample in SAMPLES if name == family),
        ]
    )
    if form.reasoning is not None and rng.random() < 0.4:
        text = f"{form.reasoning.start}Hm.{rng.choice([form.reasoning.end, ''])}{text}"
    for _ in range(rng.randrange(4)):
        at = rng.randint(0, len(text))
        word = rng.choice(LONG_WORDS if rng.random() < 0.02 else words)
        text = rng.choice([damaged(rng, text), text[:at] + word + text[at:]])
    return text


def cut(text, places):
    return [text[start:end] for start, end in itertools.pairwise([0, *sorted(places), len(text)])]


def cost(form, text, reason):
    """The calls of functions that it takes to read a reply as it streams, and the size of the result."""
    pieces = cut(text, range(0, len(text), 16))
    events = itertools.count()
    sys.setprofile(lambda frame, event, argument: next(events))
    try:
        result = parsed(form, pieces, reason)
    finally:
        sys.setprofile(None)
    return next(events), len(repr(result))


def check_growth(rng, form, text, reason, words):
    start = rng.choice([0, rng.randint(0, len(text))])
    end = rng.choice([len(text), rng.randint(start, len(text))])
    part = rng.choice([text[start:end][:300], "".join(rng.choices(words, k=rng.randint(1, 3)))]) or " "
    times = max(4, 1500 // len(part))  # enough to go well past the limits on names and headers
    short, long = (cost(form, text[:start] + part * count + text[end:], reason) for count in (times, times * GROWTH))
    described = f"{text[:start]!r} + {part!r} * n + {text[end:]!r}"
    assert long[0] < 2 * GROWTH * short[0], f"the work grows too fast: {described}"
    assert long[1] < 2 * GROWTH * short[1], f"the result grows too fast: {described}"
    if rng.random() < 0.1:  # work within C, such as a search, makes no calls
        text = text[:start] + part * (LONG_REPLY // len(part)) + text[end:]
        assert parsed(form, cut(text, range(0, len(text), 4)), reason) == parsed(form, [text], reason), described


def attempt(rng, folder):
    syntax, family = rng.choice(SYNTAXES)
    form = draw_form(rng, syntax)
    marks = [*marks_of(syntax, form.reasoning), *(harmony_marks.HEADER_MARKS if syntax.has_headers else ())]
    words = WORDS + marks * 3
    text, reason = draw_reply(rng, form, family, words), rng.choice(["stop", "length"])
    reasoning, content, calls = whole = parsed(form, [text], reason)
    "".join([reasoning, content, *itertools.chain(*calls)]).encode()  # a lone surrogate could not be sent
    for places in (range(len(text) + 1), rng.choices(range(len(text) + 1), k=rng.randint(1, 9))):
        pieces = cut(text, places)
        assert parsed(form, pieces, reason) == whole, f"cutting changes the result: {family} {reason} {text!r}"
    if rng.random() < 0.03:
        check_growth(rng, form, text, reason, words)
        return "grown"
    return "with calls" if calls else "without calls"
