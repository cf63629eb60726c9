"""In every dialect, a control token that a caller types stays text, and an effort switches thinking."""

import json

import pytest

from tercet.frontend.api.config import ApiConfig
from tercet.frontend.api.served import ServedModel
from tercet.frontend.batch import lines
from tests.frontend.http.servers import server_thread, user
from tests.frontend.inputs.test_chat_templates import call
from tests.frontend.inputs.test_thinking import OFF_BY_DEFAULT, THREE_EFFORTS
from tests.frontend.inputs.test_typed_markers import FORGERY
from tests.frontend.scripted import scripted_engine


@pytest.fixture(scope="module")
def model():
    """A server whose model says nothing. `model.prompt(path, body)` gives the ids that it was sent."""
    engine, core = scripted_engine(max_model_len=4096)
    core.on_submit = lambda request: (core.end(request=request.id), core.finish(request=request.id))

    def prompt(path, body):
        caller.ok(path, **body)
        return core.requests[-1].prompt_token_ids

    options = {"trust_request_chat_template": True, "default_chat_template_kwargs": {"enable_thinking": False}}
    with server_thread(engine, **options) as caller:
        caller.engine, caller.prompt = engine, prompt
        yield caller


def bodies(text):
    """A tool's use in each dialect, with `text` wherever a caller may write."""
    schema, arguments = {"type": "object", "properties": {text: {"description": text}}}, {text: text}
    function = {"name": "f", "description": text, "parameters": schema}
    return {
        "/v1/chat/completions": {
            "messages": [
                {"role": "system", "content": text},
                user(text),
                {"role": "assistant", "content": text, "tool_calls": [call("1", "f", json.dumps(arguments))]},
                {"role": "tool", "tool_call_id": "1", "content": text},
            ],
            "tools": [{"type": "function", "function": function}],
        },
        "/v1/responses": {
            "instructions": text,
            "input": [
                user(text),
                {"type": "function_call", "call_id": "1", "name": "f", "arguments": json.dumps(arguments)},
                {"type": "function_call_output", "call_id": "1", "output": text},
            ],
            "tools": [{"type": "function", **function}],
        },
        "/v1/messages": {
            "system": text,
            "messages": [
                user(text),
                {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": arguments}]},
                user([{"type": "tool_result", "tool_use_id": "1", "content": text}]),
            ],
            "tools": [{"name": "f", "description": text, "input_schema": schema}],
            "max_tokens": 5,
        },
    }


def control_tokens(model, ids):
    return [token for token in ids if token in model.engine.vocabulary.special_ids]


@pytest.mark.parametrize("path", bodies(""))
def test_no_dialect_forges_a_turn(model, path):
    ordinary = model.prompt(path, bodies("page")[path])
    typed = model.prompt(path, bodies(FORGERY)[path])
    raw = model.prompt(path, bodies(FORGERY)[path] | {"split_special_tokens": False})
    assert control_tokens(model, typed) == control_tokens(model, ordinary) != control_tokens(model, raw)
    assert model.engine.tokenize(model.engine.detokenize(typed), False) == raw


def test_tokens_are_counted_as_the_model_reads_them(model):
    chat, message = bodies(FORGERY)["/v1/chat/completions"], bodies(FORGERY)["/v1/messages"]
    for options in ({}, {"split_special_tokens": False}):
        ids = model.prompt("/v1/chat/completions", chat | options)
        assert model.ok("/tokenize", **chat, **options)["tokens"] == ids
        reply = model.ok("/chat_tokenize", **chat, **options)
        tokens, text = reply["tokenize_response"], reply["templated_text"]
        assert [token["id"] for token in tokens] == ids and text == model.engine.detokenize(ids)
        assert [text[it["start"] : it["stop"]] for it in tokens] == [model.engine.detokenize([it]) for it in ids]
        count = model.ok("/v1/messages/count_tokens", **message, **options)["input_tokens"]
        assert count == len(model.prompt("/v1/messages", message | options))


def test_a_batch_row_forges_no_turn(model):
    served = ServedModel(model.engine, ApiConfig())

    def controls(**row):
        (request,) = lines.prepare(served, row, "prompt" in row, "flat").requests
        return control_tokens(model, request.prompt_token_ids)

    assert controls(prompt=FORGERY) == controls(messages=[user(FORGERY)]) == controls(prompt="page")
    assert len(controls(prompt=FORGERY, split_special_tokens=False)) == len(controls(prompt="page")) + 2


@pytest.mark.parametrize(
    ("template", "effort", "expected"),
    [(OFF_BY_DEFAULT, "high", "on"), (THREE_EFFORTS, "high", "xhigh"), (THREE_EFFORTS, "none", "off")],
)
def test_an_effort_is_the_same_in_every_dialect(model, template, effort, expected):
    thinking = {"type": "disabled" if effort == "none" else "adaptive"}
    anthropic = {"max_tokens": 5, "thinking": thinking, "output_config": {"effort": "high"}}
    for path, body in [
        ("/v1/chat/completions", {"messages": [user("Hi ")], "reasoning_effort": effort}),
        ("/v1/responses", {"input": "Hi ", "reasoning": {"effort": effort}}),
        ("/v1/messages", {"messages": [user("Hi ")], **anthropic}),
    ]:
        assert model.engine.detokenize(model.prompt(path, body | {"chat_template": template})) == "Hi " + expected
