"""The Responses and Messages routes, through their makers' SDKs, on a model whose replies are scripted."""

import asyncio
import base64
import contextlib
import json
import runpy
from pathlib import Path

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tercet.core.protocol.errors import GenerationError
from tercet.frontend.api.anthropic import ClientTool, _tool
from tests.checkpoints import EOS
from tests.frontend.http.servers import server_thread, user
from tests.frontend.scripted import scripted_engine

TEMPLATE = (
    "{# </think> #}{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}<{{ m.role }}>{{ '(' + m.reasoning_content + ')' if m.reasoning_content }}{{ m.content }}"
    '{% for c in m.tool_calls or [] %}<tool_call>{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}</tool_call>{% endfor %}{% endfor %}"
    "{{ '<think></think>' if add_generation_prompt and enable_thinking is false }}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = '<tool_call>{"name": "weather", "arguments": {"city": "Nîmes"}}</tool_call>'
CLOCK = '<tool_call>{"name": "clock", "arguments": {}}</tool_call>'
BUSY_REPLY = f"<think>Hm.</think>Wait.{WEATHER}{CLOCK}"
AFTER_RESULTS = f"weather <system>Be brief.<user>Hi<assistant>(Hm.)Wait.{WEATHER}{CLOCK}<tool>Sunny<tool>"

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class Verdict(pydantic.BaseModel):
    answer: bool


@pytest.fixture(scope="module")
def model():
    with scripted_server() as caller:
        yield caller


@contextlib.contextmanager
def scripted_server(info=None, **options):
    """Its model gives `replies` in turn, a token a step, and repeats the last. It begins once `may_begin` is set."""
    engine, core = scripted_engine(**info or {})

    def answer(request):
        caller.sent, caller.prompt = request, engine.detokenize(request.prompt_token_ids)
        reply = caller.replies.pop(0) if caller.replies[1:] else caller.replies[0]
        text, failure = reply if isinstance(reply, tuple) else (reply, None)
        ids = [*engine.tokenize(text, False), EOS][: request.params.max_tokens]

        async def generate():
            while not caller.may_begin:
                await asyncio.sleep(0.01)
            for token in ids:
                await asyncio.sleep(0)
                core.emit([token], request=request.id)
            await asyncio.sleep(0.01)
            if failure is None:
                core.end("stop" if ids[-1] == EOS else "length", request=request.id)
            core.finish(failure, request=request.id)

        caller.task = asyncio.ensure_future(generate())

    core.on_submit = answer
    usual = {"chat_template": TEMPLATE, "api_key": ["key", "other"], "served_model_name": ["local"]}
    with server_thread(engine, **usual | options) as caller:
        caller.replies, caller.may_begin = ["Done."], True
        caller.headers["authorization"] = "Bearer key"
        caller.openai = caller.sdk("key")
        plain = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
        caller.anthropic = anthropic.Anthropic(base_url=caller.url, api_key="key", max_retries=0, http_client=plain)
        yield caller


def without_ids(value):
    if isinstance(value, list):
        return list(map(without_ids, value))
    if not isinstance(value, dict):
        return value
    varying = ("id", "call_id", "created_at", "completed_at")
    return {key: without_ids(item) for key, item in value.items() if key not in varying}


def named_events(model, path, **body):
    reply = model.post(path, json=body | {"stream": True})
    assert reply.status_code == 200, reply.text
    frames = [frame.split("\ndata: ") for frame in reply.text.strip().split("\n\n")]
    events = [json.loads(data) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    return events


def respond(model, reply, **body):
    """The response, once its stream is known to agree with it, and both to have the SDK's types."""
    model.replies = [reply]
    whole, events = model.ok("/v1/responses", **body), named_events(model, "/v1/responses", **body)
    assert without_ids(events[-1]["response"]) == without_ids(whole)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events:
        EVENT.validate_python(event)
    for index, item in enumerate(whole["output"]):
        text = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        assert "".join(event.get("delta", "") for event in events if event.get("output_index") == index) == text
    return Response.model_validate(whole)


def test_a_response_has_reasoning_text_and_calls_which_go_back_as_one_turn(model):
    fields = {"instructions": "Be brief.", "tools": [{"type": "function", "name": "weather", "parameters": CITY}]}
    response = respond(model, BUSY_REPLY, input="Hi", **fields)
    reasoning, _, weather, clock = response.output
    assert (response.status, reasoning.content[0].text, response.output_text) == ("completed", "Hm.", "Wait.")
    assert (weather.name, weather.arguments, clock.name) == ("weather", '{"city": "Nîmes"}', "clock")
    thought = model.ok("/tokenize", prompt="<think>Hm.</think>", add_special_tokens=False)
    assert response.usage.output_tokens_details.reasoning_tokens == thought["count"]
    assert response.usage.input_tokens == len(model.sent.prompt_token_ids)
    results = [(clock, [{"type": "input_text", "text": "Noon"}]), (weather, "Sunny")]
    outputs = [{"type": "function_call_output", "call_id": call.call_id, "output": it} for call, it in results]
    with model.openai.responses.stream(model="", input=[user("Hi"), *response.output, *outputs], **fields) as stream:
        assert stream.get_final_response().output_text == "Wait."
    assert model.prompt == AFTER_RESULTS + "Noon"


def test_structured_text_and_settings_reach_the_engine(model):
    model.replies = ['<think>Hm.</think>{"answer": true}']
    settings = {"temperature": 0.5, "max_output_tokens": 99, "extra_body": {"top_k": 3}}
    parsed = model.openai.responses.parse(model="", input="Hi", text_format=Verdict, **settings).output_parsed
    params = model.sent.params
    assert (parsed.answer, params.temperature, params.max_tokens, params.top_k) == (True, 0.5, 99, 3)
    assert json.loads(params.structured_outputs["json"])["required"] == ["answer"]
    respond(model, "No", input="Hi", reasoning={"effort": "none"})
    assert model.prompt.endswith("<think></think>")


def test_the_tools_that_codex_sends(model):
    inner = {"type": "function", "name": "read", "parameters": CITY, "strict": False}
    tools = [{"type": "custom", "name": "patch"}, {"type": "web_search"}]
    tools.append({"type": "namespace", "name": "files", "description": "Files.", "tools": [inner]})
    reply = WEATHER.replace("weather", "files__read") + WEATHER.replace("weather", "patch").replace("city", "input")
    extras = {"include": ["reasoning.encrypted_content"], "prompt_cache_key": "k", "store": False}
    read, patch = respond(model, reply, input="Hi", tools=tools, **extras).output
    assert (read.namespace, read.name, patch.type, patch.input) == ("files", "read", "custom_tool_call", "Nîmes")
    result = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done"}
    model.openai.responses.create(model="", input=[user("Hi"), read, patch, result], tools=tools)
    assert model.prompt == f"patch files__read <user>Hi<assistant>{reply}<tool>Done"


def test_a_reply_that_is_cut_off_or_fails_says_so(model):
    response = respond(model, "1234567890", input="Hi", max_output_tokens=3)
    assert (response.output[0].status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    model.replies = [("Hello", GenerationError("It broke."))]
    last = named_events(model, "/v1/responses", input="Hi")[-1]
    assert (last["type"], last["response"]["error"]["message"]) == ("response.failed", "It broke.")
    with pytest.raises(anthropic.APIStatusError, match="It broke"):
        list(model.anthropic.messages.create(model="", max_tokens=9, messages=[user("Hi")], stream=True))


PICTURE = base64.b64encode(b"picture").decode()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"conversation": "conv_1"}, "conversation is not supported. This server stores only recent"),
        ({"instruction": "Be brief."}, "Did you mean 'instructions'?"),
        ({"input": []}, "input must hold"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "'function_call', cannot be read"),
        ({"input": [user([{"type": "input_file", "file_id": "1"}])]}, "No files are stored"),
        ({"input": [user([{"type": "input_image", "image_url": f"data:,{PICTURE}"}])]}, "takes no images"),
        ({"tools": [{"type": "file_search"}]}, "'file_search' is not supported"),
        ({"n": 2}, "n is not supported"),
        ({"top_logprobs": 2}, "no logprobs"),
        ({"truncation": "auto"}, "truncation"),
    ],
)
def test_what_responses_refuses(model, fields, words):
    assert words in model.refusal("/v1/responses", **{"input": "Hi"} | fields)


def test_routes_that_need_stored_state_say_so(model):
    responses = model.openai.responses
    for ask in (responses.cancel, model.openai.conversations.retrieve):
        with pytest.raises(openai.NotFoundError, match="stores only recent responses"):
            ask("resp_1")


def message(model, reply, **body):
    """The message, once its stream is known to agree with it, and it to have the SDK's type."""
    model.replies, body = [reply], {"model": "", "max_tokens": 200, "messages": [user("Hi")]} | body
    whole = anthropic.types.Message.model_validate(model.ok("/v1/messages", **body))
    with model.anthropic.messages.stream(**body) as stream:
        streamed = stream.get_final_message()
    assert without_ids(streamed.model_dump(exclude_none=True)) == without_ids(whole.model_dump(exclude_none=True))
    return whole


def test_a_message_has_thinking_text_and_calls_which_go_back_as_one_turn(model):
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief.")]
    fields = {"system": system, "tools": [{"name": "weather", "input_schema": CITY}]}
    fields["thinking"] = {"type": "enabled", "budget_tokens": 50}
    reply = message(model, BUSY_REPLY, **fields)
    thinking, text, weather, clock = reply.content
    assert (thinking.thinking, text.text, weather.input, clock.name) == ("Hm.", "Wait.", {"city": "Nîmes"}, "clock")
    assert (reply.stop_reason, model.sent.params.thinking_token_budget) == ("tool_use", 50)
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"} for call in (weather, clock)]
    results[1] |= {"is_error": True, "content": [{"type": "text", "text": "Broken"}]}
    messages = [user("Hi"), {"role": "assistant", "content": reply.content}]
    messages.append(user([*results, {"type": "text", "text": "And?"}]))
    usage = model.anthropic.messages.create(model="", max_tokens=9, messages=messages, **fields).usage
    assert model.prompt == AFTER_RESULTS + "Error:\nBroken<user>And?"
    counted = model.anthropic.messages.count_tokens(model="", messages=messages, **fields)
    assert counted.input_tokens == usage.input_tokens == len(model.sent.prompt_token_ids)


def test_why_a_message_ends(model):
    assert message(model, "Hello", max_tokens=32_000).stop_reason == "end_turn"  # more than the context holds
    assert model.prompt == "<user>Hi<think></think>"
    stopped = message(model, "One, two", stop_sequences=[","])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("One", "stop_sequence", ",")
    length = model.ok("/tokenize", prompt=WEATHER.partition("îmes")[0], add_special_tokens=False)["count"]
    cut = message(model, WEATHER, max_tokens=length, tools=[{"name": "weather", "input_schema": CITY}])
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {"INVALID_JSON": '{"city": "N'})


def test_a_last_assistant_message_is_continued_and_a_choice_of_tool_is_forced(model):
    message(model, " yes", messages=[user("Hi"), {"role": "assistant", "content": "Well,"}])
    assert model.prompt.endswith("<assistant>Well,")
    tools = [{"name": name, "input_schema": CITY} for name in ("weather", "clock")]
    message(model, WEATHER, tools=tools, tool_choice={"type": "tool", "name": "weather"})
    assert "weather" in (grammar := model.sent.params.structured_outputs["grammar"]) and "clock" not in grammar


def test_an_empty_turn_a_documents_title_and_a_tools_examples_reach_the_prompt(model):
    document = {"type": "document", "title": "Menu", "context": "Old", "source": {"type": "text", "data": "Tea"}}
    message(model, "Yes", messages=[user([document]), {"role": "assistant", "content": "Well"}, user("")])
    assert model.prompt == "<user>Menu\n\nOld\n\nTea<assistant>Well<user><think></think>"
    cited = [user([document | {"citations": {"enabled": True}}])]
    assert "citations" in model.post("/v1/messages", json={"messages": cited, "max_tokens": 1}).text
    tool = _tool(ClientTool("weather", description="Now.", input_examples=[{"city": "Nîmes"}]))
    assert tool.definition["function"]["description"] == 'Now.\nAn example of its input: {"city":"Nîmes"}'


def test_anthropics_errors(model):
    def create(client=model.anthropic, **body):
        client.messages.create(**{"model": "", "max_tokens": 9, "messages": [user("Hi")]} | body)

    with pytest.raises(anthropic.AuthenticationError) as caught:
        create(model.anthropic.with_options(api_key="wrong"))
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "authentication_error")
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PICTURE}}
    for body, words in [
        ({"messages": [user([image])]}, "takes no images"),
        ({"messages": [user([{"type": "document", "source": {"type": "file"}}])]}, "type 'document'"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"messages": [user("1234567890" * 99)]}, "maximum context length"),
    ]:
        with pytest.raises(anthropic.BadRequestError, match=words):
            create(**body)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("library", ["openai_agents", "anthropic", "langchain"])
def test_an_agent_runs_two_tools_to_its_answer(model, library, stream, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    run = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "two_tools.py"))[f"with_{library}"]
    first, second = (WEATHER.replace("weather", name) for name in ("get_weather", "get_time"))
    model.replies = [first, second, "Sunny at 14:35."]
    assert run(model.url, "key", stream) == "Sunny at 14:35."
    assert f"there?<assistant>{first}<tool>Sunny, 21 degrees<assistant>{second}<tool>14:35" in model.prompt
