"""An effort switches thinking, and becomes one that the template takes."""

import pytest

from tests.frontend.http.servers import user
from tests.frontend.scripted import scripted_engine

CONTENT = "{{ messages[0].content }}"
ON_BY_DEFAULT = CONTENT + "{{ 'off' if enable_thinking is false else 'on' }}"  # as SmolLM3's and Qwen3.5's
OFF_BY_DEFAULT = CONTENT + "{{ 'on' if enable_thinking else 'off' }}"  # as Gemma 4's
OTHER_NAME = CONTENT + "{{ 'on' if thinking is true else 'off' }}"  # as DeepSeek's
ALWAYS_ON = CONTENT + "{{ reasoning_effort | default('medium') }}"  # as gpt-oss's


def only(efforts):
    refusal = "{{ raise_exception('Unexpected effort') if effort not in " + str(efforts) + " }}"
    return "{% set effort = reasoning_effort | default('" + efforts[-1] + "') %}" + refusal + "{{ effort }}"


THREE_EFFORTS = (  # as Qwen3.8's
    CONTENT + "{% if enable_thinking is false %}off{% else %}" + only(["low", "medium", "xhigh"]) + "{% endif %}"
)
EFFORT_AS_SWITCH = CONTENT + only(["none", "high"])  # as Mistral Small 4's


@pytest.mark.parametrize(
    ("template", "variables", "expected"),
    [
        (ON_BY_DEFAULT, {}, "on"),
        (ON_BY_DEFAULT, {"reasoning_effort": "none"}, "off"),
        (ON_BY_DEFAULT, {"reasoning_effort": "high", "enable_thinking": False}, "off"),
        (OFF_BY_DEFAULT, {}, "off"),
        (OFF_BY_DEFAULT, {"reasoning_effort": "high"}, "on"),
        (OFF_BY_DEFAULT, {"reasoning_effort": "none"}, "off"),
        (OTHER_NAME, {"reasoning_effort": "low"}, "on"),
        (ALWAYS_ON, {"reasoning_effort": "high"}, "high"),
        (ALWAYS_ON, {"reasoning_effort": "none"}, "low"),
        (THREE_EFFORTS, {"reasoning_effort": "none"}, "off"),
        (THREE_EFFORTS, {"reasoning_effort": "none", "enable_thinking": True}, "xhigh"),
        (THREE_EFFORTS, {"reasoning_effort": "minimal"}, "low"),
        (THREE_EFFORTS, {"reasoning_effort": "medium"}, "medium"),
        (THREE_EFFORTS, {"reasoning_effort": "high"}, "xhigh"),
        (THREE_EFFORTS, {"reasoning_effort": "max"}, "xhigh"),
        (EFFORT_AS_SWITCH, {"reasoning_effort": "none"}, "none"),
        (EFFORT_AS_SWITCH, {"reasoning_effort": "high", "enable_thinking": False}, "none"),
        (EFFORT_AS_SWITCH, {"reasoning_effort": "minimal"}, "high"),
    ],
)
def test_an_effort_reaches_the_template_as_it_takes_it(template, variables, expected):
    engine = scripted_engine()[0]
    ids = engine.tokenize_chat([user("Hi ")], chat_template=template, chat_template_kwargs=variables)
    assert engine.detokenize(ids) == "Hi " + expected


def test_a_template_that_reads_no_reasoning_keeps_that_of_a_call():
    template = "{% for m in messages %}[{{ m.content }}]{% endfor %}{{ '<think></think>' if enable_thinking is false }}"
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [user("a"), {"role": "assistant", "reasoning": "Hm.", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "b"})
    engine = scripted_engine()[0]
    for is_on in (True, False):
        options = {"chat_template": template, "chat_template_kwargs": {"enable_thinking": is_on}}
        prompt = engine.detokenize(engine.tokenize_chat(messages, **options))
        assert ("[<think>\nHm.\n</think>\n<tool_call>" in prompt) == is_on
