"""What becomes of the fields that other servers know: each is honoured, refused by name, or harmless."""

import json
import re
from unittest import mock

import msgspec
import pytest

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.api import anthropic, tgi
from tercet.frontend.api.config import ApiConfig
from tercet.frontend.api.json_text import in_pieces, one_line
from tercet.frontend.api.openai import chat_completions, completions, responses, tokenizing
from tercet.frontend.api.served import ServedModel
from tercet.frontend.tasks.pooling import endpoints as pooling
from tests.frontend.scripted import scripted_engine

SCHEMA = {"enum": [1]}
STRICT, LENIENT = {"json": SCHEMA}, {"json": SCHEMA, "lenient": True}
MESSAGES = [{"role": "user", "content": "Hi"}]
chat, complete = chat_completions.respond, completions.respond


@pytest.fixture(scope="module")
def model():
    return ServedModel(scripted_engine(max_model_len=200_000, max_num_seqs=128)[0], ApiConfig())


def params_of(model, **fields):
    """The same in a chat and in a completion."""
    fields = {"max_tokens": 5} | fields
    params = chat(model, {"messages": MESSAGES} | fields).requests[0].params
    assert complete(model, {"prompt": "Hi"} | fields).requests[0].params == params
    return params


@pytest.mark.parametrize(
    ("given", "constraint"),
    [
        ({"type": "text"}, None),
        ({"type": "json_object", "value": None}, {"json_object": True}),
        ({"type": "json_object", "value": SCHEMA}, LENIENT),
        ({"type": "json_object", "schema": SCHEMA}, LENIENT),
        ({"type": "json", "value": json.dumps(SCHEMA)}, LENIENT),
        ({"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}, LENIENT),
        ({"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA, "strict": True}}, STRICT),
        ({"type": "json_schema", "name": "n", "schema": SCHEMA, "strict": True}, STRICT),
        ({"type": "json_schema", "value": {"schema": SCHEMA}}, LENIENT),
        ({"type": "json_schema", "json_schema": SCHEMA}, LENIENT),
        ({"type": "json_schema", "json_schema": {"name": "n"}}, {"json": {}}),
        ({"type": "json_schema"}, {"json": {}}),
        ({"type": "regex", "value": "a"}, {"regex": "a"}),
        ({"type": "regex", "pattern": "a"}, {"regex": "a"}),
        ({"type": "grammar", "grammar": 'root ::= "a"'}, {"grammar": 'root ::= "a"'}),
    ],
)
@pytest.mark.parametrize("field", ["response_format", "grammar"])
def test_typed_formats(model, field, given, constraint):
    assert params_of(model, **{field: given}).structured_outputs == constraint


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"json_schema": json.dumps(SCHEMA)}, {"structured_outputs": LENIENT}),
        ({"format": SCHEMA}, {"structured_outputs": LENIENT}),
        ({"format": "json"}, {"structured_outputs": {"json_object": True}}),
        ({"guided_json": SCHEMA}, {"structured_outputs": STRICT}),
        ({"regex_pattern": "a"}, {"structured_outputs": {"regex": "a"}}),
        ({"ebnf": 'root ::= "a"'}, {"structured_outputs": {"grammar": 'root ::= "a"'}}),
        ({"grammar": 'root ::= "a"'}, {"structured_outputs": {"grammar": 'root ::= "a"'}}),
        ({"max_tokens": None, "n_predict": 7, "max_new_tokens": 7}, {"max_tokens": 7}),
        ({"repeat_penalty": 1.2, "random_seed": 0}, {"repetition_penalty": 1.2, "seed": 0}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"grammar": "", "n_predict": -1, "num_beams": 1, "n_probs": 0, "samplers": [], "add_bos_token": True}, {}),
        (
            {"user": "u", "metadata": {"format": "x"}, "store": False, "service_tier": "auto", "prediction": {"a": 1}},
            {},
        ),
        ({"prompt_cache_key": "k", "safety_identifier": "s", "cache_prompt": True, "options": {"num_ctx": 9}}, {}),
        ({"guided_decoding_backend": "outlines", "modalities": ["text"], "keep_alive": "5m", "novel": 1}, {}),
        ({"search_id": "s", "tool_run": 1, "image_tag": "v1", "min_app_version": 3, "mode": "chat", "step": 2}, {}),
        ({"message_id": "m", "messageId": "m", "stream_id": "s", "tool_ids": ["t"], "model_id": "m"}, {}),
        ({"seed": -1, "repeat_last_n": -1, "dry_penalty_last_n": -1, "n_keep": 4, "id_slot": -1}, {}),
        ({"dry_multiplier": 1, "dry_penalty_last_n": 0}, {"dry_multiplier": 0}),
        ({"dry_multiplier": 1, "dry_penalty_last_n": 64}, {"dry_multiplier": 1, "dry_range": 64}),
        ({"temperature": 0.5, "dynatemp_range": 1}, {"temperature": 0.5, "dynatemp_min": 0, "dynatemp_max": 1.5}),
        ({"logit_bias": [[7, 1.5], [8, False]]}, {"logit_bias": {"7": 1.5}, "bad_token_ids": [[8]]}),
    ],
)
def test_other_spellings_are_honoured_and_harmless_fields_ignored(model, theirs, ours):
    assert params_of(model, **theirs) == params_of(model, **ours)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
        ({"response_format": {"type": "text", "schema": SCHEMA}}, "response_format.schema"),
        ({"response_format": {"type": "json_object", "properties": {}}}, "response_format.properties"),
        ({"response_format": {"type": "json_object", "schema": SCHEMA, "value": SCHEMA}}, "response_format.value"),
        ({"response_format": {"type": "regex"}}, "needs its text"),
        ({"json_schema": {"schema": {}, "required": ["a"]}}, "json_schema.required"),
        ({"json_schema": "{"}, "json_schema is not JSON"),
        ({"format": "yaml"}, "format must be"),
        ({"regex": "a", "guided_regex": "b"}, "only one of guided_regex and regex"),
        ({"max_tokens": 2, "max_new_tokens": 3}, "max_new_tokens means max_tokens"),
        ({"repeat_penalty": -1}, "Bad repeat_penalty"),
        ({"nvext": {"guided_json": SCHEMA}}, "nvext.guided_json"),
        ({"extra_body": {"options": {"temperature": 0}}}, "extra_body.options.temperature"),
        ({"guided_decoding": {"json": SCHEMA}}, "guided_decoding"),
        ({"responseFormat": {"type": "json_object"}}, "responseFormat"),
        ({"maxTokens": 3}, "maxTokens"),
        ({"num_beams": 4}, "num_beams"),
        ({"add_bos_token": False}, "add_bos_token"),
        ({"lora_path": "mine"}, "lora_path"),
        ({"system": "Be brief."}, "system"),
        ({"max_token": 5}, "There is no field 'max_token'. Did you mean 'max_tokens'?"),
        ({"stop_token_id": 5}, "Did you mean 'stop_token_ids'?"),
        ({"temprature": 0}, "Did you mean 'temperature'?"),
        ({"emperature": 0}, "Did you mean 'temperature'?"),
        ({"top-p": 0.5}, "Did you mean 'top_p'?"),
        ({"stpo": ["a"]}, "Did you mean 'stop'?"),
        ({"seeds": 1}, "Did you mean 'seed'?"),
        ({"repeat_penality": 1.1}, "Did you mean 'repeat_penalty'?"),
        ({"numBeams": 4}, "numBeams is not supported"),
        ({"post_sampling_probs": True}, "post_sampling_probs is not supported"),
        ({"samplers": ["min_p", "top_k"], "min_p": 0.1, "top_k": 5}, "cannot run in the order min_p, top_k"),
        ({"samplers": ["adaptive_p"]}, "samplers has 'adaptive_p'"),
        ({"logit_bias": [[1]]}, "logit_bias"),
        ({"max_tokens": -3}, "max_tokens"),
        ({"json_mode": True}, "json_mode is not supported"),
        ({"truncate_for_context_length": True}, "truncate_for_context_length is not supported"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(model, fields, words):
    for prepare, body in ((chat, {"messages": MESSAGES}), (complete, {"prompt": "Hi"})):
        with pytest.raises(InvalidRequestError, match=re.escape(words)):
            prepare(model, body | fields)


def test_llama_cpps_lengths_probabilities_and_samplers(model):
    assert params_of(model, n_probs=3).logprobs == 3
    assert params_of(model, repeat_last_n=64).repeat_last_n == 64
    (seven,) = model.engine.tokenize("7", False)
    assert params_of(model, logit_bias=[["7", -2]]).logit_bias == {seven: -2}
    for name in ("max_tokens", "n_predict", "max_completion_tokens"):
        for request in complete(model, {"prompt": "Hi", name: -1}).requests:  # and not OpenAI's default of 16
            assert request.resolved.max_tokens == 200_000 - len(request.prompt_token_ids)
        assert chat(model, {"messages": MESSAGES, name: -1}).requests[0].params.max_tokens is None
    filters = {"temperature": 0.5, "top_k": 5, "min_p": 0.1}
    usual = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
    assert params_of(model, samplers=usual, **filters) == params_of(model, temperature_last=True, tfs=1, **filters)
    few = params_of(model, samplers=["temperature", "top_k"], **filters)
    assert (few.temperature, few.temperature_last, few.top_k, few.min_p, few.repeat_last_n) == (0.5, False, 5, 0, 0)


def test_a_field_of_the_other_route_is_refused(model):
    for name in ("tools", "top_logprobs", "messages", "chat_template"):
        with pytest.raises(InvalidRequestError, match=f"{name} is not supported"):
            complete(model, {"prompt": "Hi", name: 2})


def test_the_template_gets_thinking_and_no_nulls():
    template = "{{ enable_thinking }} {{ 'tool_calls' in messages[0] }}"
    model = ServedModel(scripted_engine()[0], ApiConfig(chat_template=template))
    body = {"messages": [MESSAGES[0] | {"tool_calls": None}], "think": False}
    assert chat(model, body).requests[0].prompt == "False False"


def test_the_routes_that_only_tokenise_read_a_body_as_a_chat_does():
    template = "{{ enable_thinking }} {{ messages[0].content }}"
    model = ServedModel(scripted_engine()[0], ApiConfig(chat_template=template))
    body = {"messages": MESSAGES, "think": False, "temperature": 0, "user": "u"}
    ids = chat(model, body).requests[0].prompt_token_ids
    assert tokenizing.tokenize(model, body)["tokens"] == ids
    assert tgi.chat_tokenize(model, body)["templated_text"] == "False Hi"
    assert anthropic.count_tokens(model, body) == {"input_tokens": len(ids)}
    for route in (tokenizing.tokenize, tgi.chat_tokenize, anthropic.count_tokens):
        for name in ("functions", "truncate_prompt_tokens", "mm_processor_kwargs"):
            with pytest.raises(InvalidRequestError, match=f"{name} is not supported"):
                route(model, body | {name: 1})
    with pytest.raises(InvalidRequestError, match="messages is not supported"):
        tokenizing.tokenize(model, {"prompt": "Hi", "messages": MESSAGES})


def test_detokenize_can_skip_special_tokens(model):
    body = {"tokens": [*model.engine.tokenize("Hi", False), model.engine.tokenizer.eos_token_id]}
    assert tokenizing.detokenize(model, body)["prompt"] == "Hi" + model.engine.tokenizer.eos_token
    assert tokenizing.detokenize(model, body | {"skip_special_tokens": True})["prompt"] == "Hi"


@pytest.mark.parametrize("fields", [{"max_tokens_per_doc": 9}, {"embedding_types": ["int8"]}, {"top_n": 1}])
def test_a_setting_that_scoring_lacks_is_refused(model, monkeypatch, fields):
    monkeypatch.setattr(pooling, "require_task", lambda *_: None)
    with pytest.raises(InvalidRequestError, match=f"{min(fields)} is not supported"):
        pooling.score(model, {"queries": "a", "documents": "b"} | fields)


def test_an_agents_chat_is_prepared_once_though_its_length_is_over_the_context(model):
    settings = {"max_tokens": 2**31 - 1, "top_k": 3, "repeat_penalty": 1.5}
    with mock.patch.object(model.engine, "prepare_chat", wraps=model.engine.prepare_chat) as prepare:
        (first,) = anthropic.respond(model, {"messages": MESSAGES} | settings).requests
        second = responses.prepare(model, {"input": "Hi"} | settings).chat.request
    assert prepare.call_count == 2
    assert first.resolved == second.resolved
    assert (first.resolved.top_k, first.resolved.repetition_penalty) == (3, 1.5)
    assert first.resolved.max_tokens == 200_000 - len(first.prompt_token_ids)
    with pytest.raises(InvalidRequestError, match="compaction is not supported"):
        anthropic.respond(model, {"messages": MESSAGES, "compaction": {"type": "summarize"}} | settings)


def test_a_reply_that_could_be_too_large_is_refused_unless_its_length_was_left_open(model):
    body = {"messages": MESSAGES, "logprobs": True, "top_logprobs": 15, "n": 2}
    for fields in ({}, {"max_tokens": 2**15}):
        (request,) = chat(model, body | fields).requests
        assert request.request.params.max_tokens == request.resolved.max_tokens == 2**15
    with pytest.raises(InvalidRequestError, match="1,048,608 logprobs, and the limit is 1,048,576"):
        chat(model, body | {"max_tokens": 2**15 + 1})
    echo = {"prompt": [7] * 2**16, "echo": True, "n": 128}
    assert complete(model, echo | {"max_tokens": 0}).requests
    with pytest.raises(InvalidRequestError, match="tokens and logprobs, and the limit is 8,388,608"):
        complete(model, echo | {"max_tokens": 1})


def test_json_in_pieces_is_the_same_json():
    choice = {"text": "\u2028", "logprobs": {"ids": list(range(1000)), "top": [None, {"a": 0.5}], "none": []}}
    for value in ({"choices": [choice, choice], "usage": {}}, [choice], [[1], [2]], {}, [], "a"):
        assert b"".join(in_pieces(value)) == one_line(value)
    assert max(map(len, in_pieces({"choices": [choice]}))) < len(msgspec.json.encode(choice)) / 3
