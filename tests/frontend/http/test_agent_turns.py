"""The turns that must not end an agent's conversation, and the state that goes from one turn to the next."""

import json

import anthropic
import openai
import pytest

from tercet.frontend.http import exchange
from tests.frontend.http.servers import user
from tests.frontend.http.test_agents import (
    BUSY_REPLY,
    CITY,
    EVENT,
    PICTURE,
    WEATHER,
    message,
    model,  # noqa: F401
    named_events,
    respond,
    scripted_server,
)

# ruff: noqa: F811

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
URL = f"data:image/png;base64,{PICTURE}"
TOOLS = [{"type": "function", "name": "weather", "parameters": CITY}]
NO_IMAGE = "[An image was left out here: this model cannot see images.]"
NO_FILE = "[A file was left out here: this model cannot read files of its kind.]"


def after_a_call(path, result, after=()):
    """A body in which a tool has returned these parts, and a user's message has then brought those `after`."""
    if path == RESPONSES:
        call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
        output = {"type": "function_call_output", "call_id": "1", "output": result}
        return {"input": [user("Hi"), call, output, *([user(after)] if after else [])]}
    if path == MESSAGES:
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
        output = {"type": "tool_result", "tool_use_id": "1", "content": result}
        return {"messages": [user("Hi"), call, user([output, *after])], "max_tokens": 9}
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]}
    output = {"role": "tool", "tool_call_id": "1", "content": result}
    return {"messages": [user("Hi"), call, output, *([user(after)] if after else [])]}


@pytest.mark.parametrize(
    ("path", "part", "note"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": URL}}, NO_IMAGE),
        (CHAT, {"type": "file", "file": {"file_data": URL}}, NO_FILE),
        (CHAT, {"type": "input_audio", "input_audio": {"data": PICTURE}}, NO_FILE),
        (RESPONSES, {"type": "input_image", "image_url": URL}, NO_IMAGE),
        (RESPONSES, {"type": "input_file", "file_data": URL}, NO_FILE),
        (MESSAGES, {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}, NO_IMAGE),
        (MESSAGES, {"type": "document", "source": {"type": "base64", "data": PICTURE}}, NO_FILE),
    ],
)
def test_a_note_stands_for_a_tools_file_but_a_users_is_refused(model, path, part, note):
    model.ok(path, **after_a_call(path, [{"type": "text", "text": "Here:"}, part]))
    assert f"<tool>Here:\n{note}" in model.prompt
    model.ok(path, **after_a_call(path, "It follows.", after=[part]))
    assert f"<tool>It follows.<user>{note}" in model.prompt
    model.refusal(path, **{"input" if path == RESPONSES else "messages": [user([part])], "max_tokens": 9})


@pytest.mark.parametrize("length", [600, 200_000], ids=["counted", "not counted to its end"])
def test_a_full_context_is_told_in_each_apis_words(model, length):
    text = "1" * length
    for stream in (False, True):
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 512 maximum"):
            model.anthropic.messages.create(model="", max_tokens=999, messages=[user(text)], stream=stream)
    for path, body in {CHAT: {"messages": [user(text)]}, RESPONSES: {"input": text}}.items():
        reply = model.post(path, json=body)
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")
    error = model.post("/v1/completions", json={"prompt": ["a", text]}).json()["error"]
    assert error["code"] == "context_length_exceeded" and error["message"].startswith("prompt[1]: ")
    created, failed = named_events(model, RESPONSES, input=text, max_output_tokens=9)
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    assert EVENT.validate_python(created).response.id == failed["response"]["id"]


def test_a_response_may_ask_for_more_than_the_context_holds(model):
    assert respond(model, "Yes", input="Hi", max_output_tokens=32_000).output_text == "Yes"
    assert "max_output_tokens" in model.refusal(RESPONSES, input="Hi", max_output_tokens=-7)


@pytest.mark.parametrize("display", ["omitted", "updates", "summarized"])
def test_a_signature_carries_the_reasoning_back(model, display):
    thinking = {"type": "adaptive", "display": display}
    reply = message(model, "<think>Hm, é.</think>Yes", thinking=thinking)
    assert reply.content[0].thinking == ("Hm, é." if display == "summarized" else "")
    foreign = {"type": "thinking", "thinking": "", "signature": "EqQBCgIYAhIM"}
    blocks = [foreign, *(block.model_dump(exclude_none=True) for block in reply.content)]
    message(model, "No", thinking=thinking, messages=[user("Hi"), {"role": "assistant", "content": blocks}, user("So")])
    assert model.prompt == "<user>Hi<assistant>(Hm, é.)Yes<user>So"


def test_encrypted_content_carries_the_reasoning_back(model):
    fields = {"store": False, "include": ["reasoning.encrypted_content"]}
    reasoning, text = respond(model, "<think>Hm.</think>Yes", input="Hi", **fields).output
    bare = {"type": "reasoning", "summary": [], "encrypted_content": reasoning.encrypted_content}
    model.ok(RESPONSES, input=[user("Hi"), bare, text.model_dump(), user("So")])
    assert model.prompt == "<user>Hi<assistant>(Hm.)Yes<user>So"


def test_a_stored_response_stands_for_its_conversation_and_its_items(model):
    model.replies = [BUSY_REPLY]
    create = model.openai.responses.create
    first = create(model="", input="Hi", instructions="Be brief.", tools=TOOLS)
    results = [{"type": "function_call_output", "call_id": it.call_id, "output": "Sun"} for it in first.output[2:]]
    model.replies = ["Fine."]
    create(model="", input=[user("Hi"), *first.output, *results], tools=TOOLS, store=False)
    whole = model.prompt
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    del references[0]["type"]
    create(model="", input=[user("Hi"), *references, *results], tools=TOOLS)
    assert model.prompt == whole
    second = named_events(model, RESPONSES, input=results, previous_response_id=first.id, tools=TOOLS)[-1]["response"]
    assert (model.prompt, second["previous_response_id"], second["store"]) == (whole, first.id, True)
    create(model="", input="And?", previous_response_id=second["id"], tools=TOOLS)
    assert model.prompt == whole + "<assistant>Fine.<user>And?"
    assert model.openai.responses.retrieve(first.id) == first


def is_stored(client, response):
    """Every way to name the response agrees."""
    asks = [
        lambda: client.responses.create(model="", input="Hi", previous_response_id=response.id, store=False),
        lambda: client.responses.create(model="", input=[{"id": response.output[0].id}, user("Hi")], store=False),
        lambda: client.responses.retrieve(response.id),
    ]
    found = set()
    for ask in asks:
        try:
            found.add(bool(ask()))
        except (openai.BadRequestError, openai.NotFoundError) as error:
            assert "not found. It has expired, or was never stored" in error.message
            found.add(False)
    (answer,) = found
    return answer


def test_a_response_is_stored_only_for_its_key_and_only_if_it_may_be(model):
    model.replies, responses = ["Yes"], model.openai.responses
    kept, twin = (responses.create(model="", input="Hi", extra_body={"request_id": "a/b"}) for _ in range(2))
    assert is_stored(model.openai, kept) and kept.id != twin.id
    assert not is_stored(model.sdk("other"), kept)
    assert not is_stored(model.openai, responses.create(model="", input="Hi", store=False))
    with pytest.raises(openai.NotFoundError):
        model.sdk("other").responses.delete(kept.id)
    responses.delete(kept.id)
    assert not is_stored(model.openai, kept) and is_stored(model.openai, twin)


def test_the_store_drops_what_was_used_least_recently_and_no_other_keys():
    with scripted_server(max_stored_response_bytes=8000, max_body_bytes=1000) as server:
        client, other = server.openai, server.sdk("other")
        used, unused = (client.responses.create(model="", input=text) for text in "ab")
        others = other.responses.create(model="", input="c")
        for number in range(6):
            client.responses.create(model="", input=str(number))
            assert is_stored(client, used)
        assert not is_stored(client, unused) and is_stored(other, others)
        assert "--max-body-bytes" in server.refusal(RESPONSES, 413, input=[{"id": used.output[0].id}] * 20)


def test_what_clients_add_unasked_blocks_nothing(model):
    added = {"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", "name": "weather"}]}
    handed_on = {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "Hi"}]}
    fields = {"text": {"verbosity": "low"}, "client_metadata": {"a": "b"}, "reasoning": {"context": "all_turns"}}
    fields["tools"] = [{"type": "tool_search", "execution": "client"}, {"type": "image_generation"}]
    (call,) = respond(model, WEATHER.replace("city", "input"), input=[added, handed_on], **fields).output
    assert (model.prompt, call.type, call.input) == ("weather <user>Hi", "custom_tool_call", "Nîmes")
    model.ok(CHAT, messages=[user("Hi")], verbosity="low", prompt_cache_retention="24h")
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "tides"}}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "clock"}},
    ]
    messages = [user("Hi"), {"role": "system", "content": changes}]
    model.ok(MESSAGES, messages=messages, max_tokens=9, tools=[{"name": "weather"}, {"name": "clock"}], speed="fast")
    assert model.prompt.startswith("weather tides <user>Hi")


@pytest.mark.parametrize(
    ("path", "body", "ping"),
    [
        (CHAT, {"messages": [user("Hi")]}, ": ping"),
        ("/v1/completions", {"prompt": "Hi"}, ": ping"),
        ("/generate_stream", {"inputs": "Hi"}, ": ping"),
        (MESSAGES, {"messages": [user("Hi")], "max_tokens": 9}, "event: ping"),
        (RESPONSES, {"input": "Hi"}, "event: response.in_progress"),
    ],
)
def test_a_stream_pings_while_it_waits_for_its_first_token(model, monkeypatch, path, body, ping):
    monkeypatch.setattr(exchange, "STATUS_SECONDS", 0.01)
    monkeypatch.setattr(exchange, "PING_SECONDS", 0.01)
    monkeypatch.setattr(model, "may_begin", False)
    model.replies, lines = ["7"], []
    with model.stream("POST", path, json=body | {"stream": True}) as reply:
        for line in reply.iter_lines():
            lines.append(line)
            model.may_begin = lines.count(ping) >= 3
    assert '"7"' in "".join(lines)
    if path == RESPONSES:
        events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
        assert [EVENT.validate_python(event).sequence_number for event in events] == list(range(len(events)))
        assert lines[0] == "event: response.created" and lines.count(lines[0]) == 1
