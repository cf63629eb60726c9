import json
import re
import runpy
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
import transformers

from tercet import Client, SamplingParams
from tercet.frontend.api.openai import chat_completions
from tercet.frontend.api.served import ServedModel
from tercet.frontend.engine.handle import Engine
from tercet.frontend.http.server_config import ServerConfig
from tests.checkpoints import BOS, CHAT_TEMPLATE, CONTEXT, tiny_checkpoint
from tests.frontend.http.servers import replying, user

URL = "/v1/chat/completions"
PLAIN_TEMPLATE = "{% for message in messages %}{{ message.role + ': ' + message.content }}\n{% endfor %}{{ end }}"

NAMING_TEMPLATE = "{# <tool_call> #}{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}" + PLAIN_TEMPLATE


class Place(pydantic.BaseModel, extra="forbid"):
    city: Literal["Paris", "Rome"]


class Weather(pydantic.BaseModel, extra="forbid"):
    place: Place  # a reference, which must survive when schemas are joined
    metric: bool


WEATHER = {"type": "function", "function": {"name": "weather", "parameters": Weather.model_json_schema()}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
SHORT = {"type": "function", "function": {"name": "go", "parameters": {"properties": {"to": {"enum": [1, 2]}}}}}
CALLS = '<tool_call>{"name": "clock", "arguments": {}}</tool_call>\n<tool_call>{"name": "go", "arguments": {"to": 2}}'


@pytest.fixture(scope="module")
def roomy(server_with):
    """The SDK, at a server whose template writes only the tools' names into the short context."""
    with server_with(chat_template=NAMING_TEMPLATE) as caller:
        yield caller.sdk()


def both_ways(sdk, **request):
    """The choice, once it is known to be the same streamed and whole."""
    known = {name: request.pop(name) for name in ("messages", "tools") if name in request}
    whole = sdk.chat.completions.create(model="", **known, extra_body=request).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in sdk.chat.completions.create(model="", **known, extra_body=request, stream=True):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot.choices[0]

    def gist(choice):
        message = choice.message
        reasoning = getattr(message, "reasoning", None)
        return message.role, message.content or "", reasoning, calls_of(choice), choice.finish_reason

    assert gist(streamed) == gist(whole)
    return whole


def allowing(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def prompt_of(server, **body):
    return server.ok("/detokenize", tokens=server.ok("/tokenize", **body)["tokens"])["prompt"]


def test_a_chat_has_the_ids_of_transformers_and_runs_to_the_end_of_the_context(server):
    messages = [{"role": "system", "content": "Be brief."}, user([{"type": "text", "text": "Hello"}])]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_checkpoint("llama"))
    ids = tokenizer.apply_chat_template(messages, tools=[CLOCK], add_generation_prompt=True)["input_ids"]
    reply = server.ok(URL, messages=messages, tools=[CLOCK], max_tokens=None, ignore_eos=True, return_token_ids=True)
    assert reply["prompt_token_ids"] == ids and ids.count(BOS) == 1
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (CONTEXT, "length")


def test_streams_begin_with_the_role_and_end_with_the_usage(server, sdk):
    assert both_ways(sdk, **replying("猫 🙂")).message.content == "猫 🙂"
    body = replying("Hello") | {"n": 2, "max_completion_tokens": 1, "max_tokens": 9}
    *events, last = server.events(URL, **body, stream_options={"include_usage": True})
    for index in range(2):
        choices = [choice for event in events for choice in event["choices"] if choice["index"] == index]
        assert (choices[0]["delta"]["role"], choices[-1]["finish_reason"]) == ("assistant", "length")
    assert {(event["object"], event["usage"]) for event in events} == {("chat.completion.chunk", None)}
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 2)


def test_logprobs_carry_the_bytes_of_a_split_character(sdk):
    entries = both_ways(sdk, **replying("🙂"), logprobs=True, top_logprobs=3).logprobs.content
    assert [entry.bytes for entry in entries] == [[byte] for byte in "🙂".encode()]
    for entry in entries:
        best = [other.logprob for other in entry.top_logprobs]
        assert len(best) == 3 and best == sorted(best, reverse=True)
        assert all(bytes(other.bytes).decode(errors="replace") == other.token for other in entry.top_logprobs)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "hello 猫🙂 again"),
        ({"stop": ["🙂"]}, "hello 猫"),
        ({"stop": ["llo 猫", "x"]}, "he"),
        ({"stop": "gai", "include_stop_str_in_output": True}, "hello 猫🙂 agai"),
        ({"stop": "again!"}, "hello 猫🙂 again"),
    ],
)
def test_the_bytes_of_the_logprobs_join_to_the_reply(server, fields, text):
    body = replying("hello<s> 猫🙂 again") | {"logprobs": True} | fields
    (choice,) = server.ok(URL, **body)["choices"]
    entries = choice["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == choice["message"]["content"] == text
    assert all(entry["bytes"] for entry in entries)
    chunks = [event["choices"][0]["logprobs"] for event in server.events(URL, **body)[1:]]
    assert [entry for chunk in chunks for entry in chunk["content"]] == entries
    (choice,) = server.ok(URL, **body, return_token_ids=True)["choices"]
    assert len(choice["logprobs"]["content"]) == len(choice["token_ids"])
    assert [entry for entry in choice["logprobs"]["content"] if entry["bytes"]] == entries


def test_a_forced_call_that_is_cut_has_only_what_was_generated(roomy):
    script, seen = '<tool_call>{"name":"go","arguments":{"to":2}}', set()
    request = replying(script) | {"tools": [SHORT], "tool_choice": "required"}
    for length in range(1, len(script) + 1):
        choice = roomy.chat.completions.create(model="", messages=[], max_tokens=length, extra_body=request).choices[0]
        seen |= {call.function.arguments for call in choice.message.tool_calls or ()}
    assert {"", '{"to":2}'} <= seen and all('{"to":2}'.startswith(arguments) for arguments in seen)


def test_only_allowed_tools_are_called(roomy):
    tools = [CLOCK, SHORT, WEATHER]
    wish = replying('<tool_call>{"name": "go", "arguments": {}}</tool_call>')
    assert calls_of(both_ways(roomy, **wish, tools=tools)) == [("go", {})]
    for mode in ("auto", "required"):
        request = wish | {"tool_choice": allowing(mode, CLOCK), "max_tokens": 50, "seed": 0}
        (choice,) = roomy.chat.completions.create(model="", messages=[], tools=tools, extra_body=request).choices
        assert {call.function.name for call in choice.message.tool_calls} == {"clock"}
    assert (
        both_ways(roomy, **replying("No."), tools=tools, tool_choice=allowing("auto", CLOCK)).message.content == "No."
    )


def test_a_keyword_that_cannot_be_enforced_is_refused_only_under_strict(roomy):
    items = {"type": "array", "items": {"const": 1}, "minItems": 1, "maxItems": 1, "uniqueItems": True}
    schema = {"type": "object", "properties": {"a": items}, "required": ["a"], "additionalProperties": False}

    def answer(strict):
        wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema, "strict": strict}}
        return json.loads(both_ways(roomy, messages=[user("Hi")], response_format=wanted, seed=0).message.content)

    def arguments(strict):
        tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}
        return calls_of(both_ways(roomy, messages=[user("Hi")], tools=[tool], tool_choice=tool, seed=0))[0][1]

    for ask in (answer, arguments):
        assert ask(strict=False) == {"a": [1]}
        with pytest.raises(openai.BadRequestError, match="uniqueItems"):
            ask(strict=True)


def test_a_format_without_a_schema_allows_any_json_and_nothing_else(server):
    def reply(wish):
        body = replying(wish) | {"response_format": {"type": "json_schema"}, "max_tokens": 12, "seed": 0}
        return server.ok(URL, **body)["choices"][0]["message"]["content"]

    assert reply("[1,true]") == "[1,true]" and not reply("Hello").startswith("H")


def test_parse_gives_a_pydantic_model(sdk):
    reply = sdk.chat.completions.parse(model="tiny", messages=[user("Weather?")], response_format=Weather, seed=0)
    assert isinstance(reply.choices[0].message.parsed, Weather)
    choice = both_ways(sdk, **replying('{"a":1}'), response_format={"type": "json_object"})
    assert json.loads(choice.message.content) == {"a": 1}


def test_a_tool_round_trip(server, sdk):
    script = replying("Let me see. " + CALLS + "</tool_call>")
    choice = both_ways(sdk, **script, tools=[CLOCK])
    assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
    assert calls_of(choice) == [("clock", {}), ("go", {"to": 2})]
    assert len({call.id for call in choice.message.tool_calls}) == 2
    answer = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "<unk>Noon.<unk>"}
    messages = [user("Time?"), choice.message, answer]
    final = both_ways(sdk, **script | {"messages": messages}, tools=[CLOCK])
    assert (final.message.content, final.message.tool_calls, final.finish_reason) == ("Noon.", None, "stop")
    assert calls_of(both_ways(sdk, **script, tools=[CLOCK], parallel_tool_calls=False)) == [("clock", {})]
    assert both_ways(sdk, **script, tools=[CLOCK], tool_choice="none").message.content.count("<tool_call>") == 2


def test_required_and_named_calls_are_enforced_on_a_random_model(roomy):
    sdk, names = roomy, set()
    request = {"messages": [user("Hi")], "tools": [WEATHER, CLOCK]}
    for seed in range(6):
        choice = both_ways(sdk, **request, tool_choice="required", parallel_tool_calls=False, seed=seed)
        ((name, arguments),) = calls_of(choice)
        assert Weather(**arguments) if name == "weather" else (name, arguments) == ("clock", {})
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
        names.add(name)
    assert names == {"weather", "clock"}
    request["tools"] = [openai.pydantic_function_tool(Weather)]
    named = {"type": "function", "function": {"name": "Weather"}}
    reply = sdk.chat.completions.parse(model="", **request, tool_choice=named, seed=0)
    assert isinstance(reply.choices[0].message.tool_calls[0].function.parsed_arguments, Weather)


def test_a_strict_call_that_the_model_begins_by_itself_is_valid(roomy):
    tools = [openai.pydantic_function_tool(Weather)]
    assert both_ways(roomy, **replying("No <tool."), tools=tools).message.content == "No <tool."
    choice = both_ways(roomy, **replying("Look. <tool_call>nonsense"), tools=tools, seed=0)
    ((name, arguments),) = calls_of(choice)
    assert (choice.message.content, name) == ("Look.", "Weather") and Weather(**arguments)


def test_with_a_response_format_the_model_may_answer_or_call(roomy):
    answer = {"type": "json_schema", "json_schema": {"name": "w", "schema": Weather.model_json_schema()}}
    request = {"tools": [CLOCK], "response_format": answer}
    assert calls_of(
        both_ways(roomy, **replying('<tool_call>{"name":"clock","arguments":{}}</tool_call>'), **request)
    ) == [("clock", {})]
    text = '{"place":{"city":"Rome"},"metric":true}'
    assert both_ways(roomy, **replying(text), **request).message.content == text


def test_the_template_tells_how_calls_are_written(server):
    def parsed(template, **options):
        with Engine.connect(server.endpoint) as engine:
            served = ServedModel(engine, ServerConfig(chat_template=template, **options))
            responder = chat_completions.respond(
                served, replying('{"name": "clock", "parameters": {}}') | {"tools": [CLOCK]}
            )
            reply = responder.response([engine.submit(responder.requests[0]).result()])
            return "tool_calls" in reply["choices"][0]["message"]

    assert parsed(NAMING_TEMPLATE.replace("<tool_call>", '"parameters"'))
    assert not parsed(CHAT_TEMPLATE) and parsed(CHAT_TEMPLATE, tool_call_parser="llama3_json")
    with pytest.raises(ValueError, match="does not read"):
        parsed(CHAT_TEMPLATE, enable_auto_tool_choice=False)


def test_a_template_without_tools_gets_them_as_text(server_with, tmp_path):
    (tmp_path / "chat.jinja").write_text(PLAIN_TEMPLATE, encoding="utf-8-sig")
    call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    messages = [user("Time?"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Noon"}]
    with server_with(chat_template=str(tmp_path / "chat.jinja")) as caller:
        prompt = prompt_of(caller, messages=messages, tools=[CLOCK])
    assert (
        prompt.startswith('system: You may call these functions:\n{"name": "clock"}\n')
        and "answer in plain words" in prompt
    )
    result = "user: The function clock returned:\nNoon\n"
    assert prompt.endswith('assistant: <tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>\n' + result)


def test_reasoning_is_split_out_when_asked(sdk, server_with):
    text = "<think>\nHm.\n</think>\n\nYes."
    assert both_ways(sdk, **replying(text)).message.content == text
    with server_with(reasoning_parser="qwen3", trust_request_chat_template=True) as caller:
        opened = {"chat_template": PLAIN_TEMPLATE, "chat_template_kwargs": {"end": "<think>\n"}}
        for request in (replying(text), replying(text.removeprefix("<think>")) | opened):
            message = both_ways(caller.sdk(), **request).message
            assert (message.reasoning, message.content) == ("Hm.", "Yes.")
        message = both_ways(caller.sdk(), **replying(text), include_reasoning=False).message
        assert message.model_dump(exclude_none=True) == {"role": "assistant", "content": "Yes."}


@pytest.fixture(scope="module")
def thinker(server_with):
    """The SDK, at a server whose template shows that the model reasons, and which has no flag for that."""
    with server_with(chat_template="{# </think> #}" + NAMING_TEMPLATE) as caller:
        yield caller.sdk()


def test_a_constraint_starts_after_the_reasoning(thinker):
    def said(text, **fields):
        choice = both_ways(thinker, **replying(text), **fields, seed=0)
        return getattr(choice.message, "reasoning", None), choice.message.content, calls_of(choice)

    assert said("<think>Hm.</think>Yes") == ("Hm.", "Yes", [])
    assert said("Hm.\n</think>\n\nYes", chat_template_kwargs={"end": "<think>\n"}) == ("Hm.", "Yes", [])
    for together in ({"separate_reasoning": False}, {"reasoning_format": "none"}):
        assert said("<think>Hm.</think>Yes", **together) == (None, "<think>Hm.</think>Yes", [])
    assert said("<think>Hm.</think>Yes", guided_choice=["no"]) == ("Hm.", "no", [])
    assert said("Hm.</think>Yes", guided_choice=["no"], chat_template_kwargs={"end": "<think>\n"}) == ("Hm.", "no", [])
    assert said("no", guided_choice=["no"]) == (None, "no", [])
    off = {"chat_template_kwargs": {"end": "<think></think>\n"}}
    assert said("<think>Hm.</think>", guided_choice=["no"], **off) == (None, "no", [])
    assert said("<think>Hm.</think>Yes", tools=[CLOCK], tool_choice=CLOCK) == ("Hm.", None, [("clock", {})])


def test_a_budget_ends_the_reasoning(thinker):
    whole = {"seed": 0, "separate_reasoning": False}

    def said(text, budget, **fields):
        return both_ways(thinker, **replying(text), thinking_token_budget=budget, **fields, **whole).message

    opened = {"chat_template_kwargs": {"end": "<think>"}}
    assert said("<think>" + "1234567890" * 3, 4).content.startswith("<think>1234</think>")
    assert said("1234567890", 0, **opened).content.startswith("</think>")
    assert said("12🙂1234567890", 3, **opened).content.startswith("12🙂</think>")  # a character is finished first
    for unchanged in ("<think>1</think>123456789012345", "1234567890"):
        assert said(unchanged, 4).content == unchanged
    message = said("1234567890", 4, guided_choice=["no"], **opened)
    assert (message.reasoning, message.content) == ("1234", "no")


def test_the_example_runs(roomy, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["", str(roomy.base_url).removesuffix("/v1/")])
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "openai_client.py"))
    assert re.search(r"sentiment='(posi|nega)tive'\nWeather {\s*.city", capsys.readouterr().out)


def test_a_final_message_can_be_continued(server):
    messages = [user("Hi"), {"role": "assistant", "content": "Well,"}]
    assert prompt_of(server, messages=messages, continue_final_message=True).endswith("assistant\nWell,")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "Hi"}]}, "role"),
        ({"messages": [user([{"type": "input_audio"}])]}, "text and image_url"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "data:,"}}])]}, "takes no images"),
        ({"chat_template": "{{ 1 }}"}, "--trust-request-chat-template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "may not set chat_template"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": [CLOCK], "tool_choice": SHORT}, "not among the tools"),
        ({"tools": [CLOCK], "guided_regex": "a"}, "Only a JSON constraint"),
        ({"tools": [CLOCK], "tool_choice": {"type": "allowed_tools"}}, "needs a mode"),
        ({"tools": [CLOCK], "tool_choice": allowing("auto", SHORT)}, "'go', which is not among"),
        ({"messages": [user("Hi") | {"images": ["AAAA"]}]}, "messages[0].images is not supported"),
        ({"echo": True}, "echo is not supported"),
        ({"functions": [{"name": "clock"}]}, "functions is not supported"),
        ({"stream_options": {"include_usage": True}}, "needs stream"),
    ],
)
def test_refusals_name_the_cause(server, fields, words):
    assert words in server.refusal(URL, **{"messages": [user("Hi")]} | fields)


def test_a_budget_lets_a_plain_prompt_reason_before_its_constraint(server):
    body = {"prompt": "<think>", "guided_choice": ["no"], "logit_bias": {"20": 100}, "max_tokens": 30, "seed": 0}
    letter = server.ok("/detokenize", tokens=[20])["prompt"]
    assert server.ok("/v1/completions", **body)["choices"][0]["text"] == "no"
    text = server.ok("/v1/completions", **body, thinking_token_budget=3)["choices"][0]["text"]
    assert text.replace("\n", "") == f"{letter * 3}</think>no"
    with Client(server.endpoint) as client, pytest.raises(ValueError, match="needs a prefix"):
        client.generate([7], SamplingParams(thinking_token_budget=3, structured_outputs={"choice": ["no"]}))
