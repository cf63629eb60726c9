"""Histories in templates that have the traits of real ones, and the tokenising of a chat that grows."""

import itertools
import random
import re

import pytest

from tercet.frontend.inputs.chat.syntax import CALL_SYNTAXES, REASONING_SYNTAXES
from tercet.frontend.inputs.chat.template import ChatTemplate
from tercet.frontend.inputs.tokenizer import TextEncoder
from tests.conftest import SMOLLM
from tests.frontend.scripted import tokenizer_named

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "clock")]
LISTED = "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
PLAIN = "<{{ m.role }}>{{ m.content }}"
REFUSE = "{{ raise_exception('No') }}"


def template(turn, before=LISTED):
    return before + "{% for m in messages %}" + turn + "{% endfor %}"


def for_calls(call):
    return "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"


def only_if(condition, then, otherwise=""):
    return "{% if " + condition + " %}" + then + "{% else %}" + otherwise + "{% endif %}"


BARE_CALL = '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
# Each with the syntax of calls that it shows.
TEMPLATES = {
    "three roles": (template(only_if("m.role in ('system', 'user', 'assistant')", PLAIN), ""), "hermes"),
    "no system": (template(only_if("m.role in ('user', 'assistant')", PLAIN), ""), "hermes"),
    "alternation": (template(only_if("m.role == ['user', 'assistant'][loop.index0 % 2]", PLAIN, REFUSE), ""), "hermes"),
    "no null tools": (template(PLAIN, LISTED.replace(" or []", "")), "hermes"),
    "content as parts": (template("{% for part in m.content %}{{ part.text }}{% endfor %}", ""), "hermes"),
    "one call, without its text": (
        template(
            only_if("'tool_calls' in m", only_if("m.tool_calls | length == 1", for_calls(BARE_CALL), REFUSE), PLAIN)
        ),
        "llama3_json",
    ),
    "ids of nine characters": (
        template(
            PLAIN
            + only_if("m.role == 'tool'", only_if("m.tool_call_id | length == 9", "#{{ m.tool_call_id }}", REFUSE))
            + for_calls(
                "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]"
                + only_if("c.id | length == 9", "{{ c.id }}", REFUSE)
                + "[ARGS]{{ c.function.arguments | tojson }}"
            )
        ),
        "mistral",
    ),
    "arguments as text": (
        template(
            PLAIN
            + for_calls(
                "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>"
                "{{ c.function.name + '<｜tool▁sep｜>' + c.function.arguments }}"
            )
        ),
        "deepseek_v31",
    ),
    "arguments as objects, and system only first": (
        template(
            only_if("m.role == 'system' and not loop.first", REFUSE, PLAIN)
            + for_calls(
                "<tool_call><function={{ c.function.name }}>"
                "{% for key, it in c.function.arguments.items() %}<parameter={{ key }}>{{ it }}</parameter>{% endfor %}"
            )
        ),
        "qwen3_coder",
    ),
    "tools but no calls": (template(PLAIN, "List of tools: " + LISTED), "lfm2"),
}


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


HISTORY = [
    {"role": "developer", "content": "text0"},
    {"role": "user", "content": "text1"},
    {"role": "assistant", "content": "text2", "tool_calls": []},
    {"role": "user", "content": "text3"},
    {
        "role": "assistant",
        "content": "text4",
        "tool_calls": [call("call_a", "weather", '{"city": "text5"}'), call("toolu_b", "clock", '{"cut": "text6')],
    },
    {"role": "tool", "tool_call_id": "toolu_b", "content": "text8"},
    {"role": "tool", "tool_call_id": "call_a", "content": [{"type": "text", "text": "text7"}]},
    {"role": "user", "content": "text9"},
    {"role": "system", "content": "text10"},
]


def on_tiny_tokenizer(text, call_syntax):
    return ChatTemplate(TextEncoder(tokenizer_named("tiny")), text, call_syntax)


def rendered(text, messages, tools=TOOLS, **variables):
    options = {"add_generation_prompt": True, "continue_final_message": False, "documents": None}
    return on_tiny_tokenizer(text, "auto").render(messages, tools, None, variables, **options)[0]


def marks_in(text):
    return list(map(int, re.findall(r"text(\d+)", str(text))))


@pytest.mark.parametrize(("text", "syntax"), TEMPLATES.values(), ids=TEMPLATES)
def test_every_part_of_a_history_is_written_once(text, syntax):
    assert on_tiny_tokenizer(text, "auto").calls.spellings[0] in CALL_SYNTAXES[syntax].spellings
    whole = rendered(text, HISTORY)
    assert [mark for mark in marks_in(whole) if mark not in (5, 6)] == [0, 1, 2, 3, 4, 7, 8, 9, 10]
    assert "weather" in rendered(text, HISTORY[:2])
    for start, end in itertools.combinations(range(len(HISTORY) + 1), 2):  # agents cut their histories anywhere
        part = HISTORY[start:end]
        assert sorted(marks_in(rendered(text, part, TOOLS[: start % 2]))) == sorted(marks_in(part)), (start, end)


@pytest.mark.parametrize("text", [text for text, _ in TEMPLATES.values()], ids=TEMPLATES)
def test_a_tool_loop_keeps_the_beginning_of_its_prompt(text):
    messages, before = HISTORY[:2], ""
    for turn in range(3):
        calls = [call(f"call_{turn}_{place}", "clock", "{}") for place in range(1 + turn % 2)]
        messages = [*messages, {"role": "assistant", "content": "Wait." * (turn == 2), "tool_calls": calls}]
        messages += [{"role": "tool", "tool_call_id": each["id"], "content": "Noon"} for each in calls]
        prompt = rendered(text, messages)
        assert prompt.startswith(before)
        before = prompt


def test_a_result_keeps_the_id_of_its_call():
    prompt = rendered(TEMPLATES["ids of nine characters"][0], HISTORY)
    ids = re.findall(r"\[CALL_ID\](\w{9})", prompt)
    assert len(set(ids)) == 2 and re.findall(r"#(\w{9})", prompt) == ids


def test_results_keep_their_order_when_ids_do_not_tell_their_calls_apart():
    names = ["weather", "clock", "weather"]
    messages = [HISTORY[1], {"role": "assistant", "tool_calls": [call(name, name, "{}") for name in names]}]
    messages += [{"role": "tool", "tool_call_id": it, "content": f"text{place}"} for place, it in enumerate(names, 2)]
    assert marks_in(rendered(template(PLAIN), messages)) == [1, 2, 3, 4]


def test_a_variable_may_have_any_name_that_transformers_leaves_free():
    assert rendered("{{ style }} {{ image_token }}", HISTORY[1:2], (), style="formal", image_token="a") == "formal a"


@pytest.mark.parametrize(("sign", "name"), [("</think>", "qwen3"), ("<|channel>", "gemma4"), ("Hello", None)])
def test_a_template_shows_its_reasoning(sign, name):
    assert on_tiny_tokenizer(template(PLAIN, sign), None).reasoning is REASONING_SYNTAXES.get(name)


@pytest.mark.parametrize("name", ["tiny", "llama2", SMOLLM])
def test_a_growing_chat_has_the_tokenizers_ids_and_only_its_end_is_tokenised(name, monkeypatch):
    tokenizer, rng, text, sizes = tokenizer_named(name), random.Random(0), "", []
    encoder = TextEncoder(tokenizer)
    encode = encoder.encode
    monkeypatch.setattr(encoder, "encode", lambda text, *rest: sizes.append(len(text)) or encode(text, *rest))
    for _ in range(20):
        words = rng.choices([" hello", "a", " ", "\n", "é", "猫", "<", "<s>", "<|im_start|>"], k=120)
        text += "".join(words) + tokenizer.eos_token
        sizes.clear()
        assert encoder.encode_up_to(text, False, 10**6, "left") == (
            tokenizer.encode(text, add_special_tokens=False),
            True,
        )
    assert 0 < sum(sizes) < len(text) / 5
