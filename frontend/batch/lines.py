"""A row to its responder. One with a url is that route's body, and a plain one is a shorthand."""

import difflib
from collections.abc import Mapping
from typing import Any

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.pooling import require_task
from tercet.frontend.api.chat import TemplateOptions
from tercet.frontend.api.field_names import SYNONYMS
from tercet.frontend.api.fields import read
from tercet.frontend.api.generation_settings import CONSTRAINT_FIELDS, ChatSettings
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.openai import chat_completions, completions, responses
from tercet.frontend.api.openai.chat_completions import ChatBody, ChatResponder
from tercet.frontend.api.openai.completions import CompletionBody, CompletionResponder
from tercet.frontend.api.openai.response_events import ResponsesResponder
from tercet.frontend.api.responder import Responder
from tercet.frontend.api.served import ServedModel
from tercet.frontend.batch.media import is_recording
from tercet.frontend.batch.options import Format
from tercet.frontend.batch.rows import GENERATION_ROUTES, Row, route_of
from tercet.frontend.inputs.chat import user_message
from tercet.frontend.tasks.pooling import endpoints as pooling
from tercet.frontend.tasks.speech import endpoints as speech
from tercet.frontend.tasks.speech.options import SAMPLING_SETTINGS
from tercet.frontend.tasks.table import ENDPOINTS

RECORDING_FIELDS = {*speech.TranscriptionBody.__struct_fields__, *SAMPLING_SETTINGS}
COMPLETION_FIELDS = {*CompletionBody.__struct_fields__, "image"} - {"echo", "stream_options"}
CHAT_FIELDS = {*ChatBody.__struct_fields__, *ChatSettings.__struct_fields__, *TemplateOptions.__struct_fields__}
# A row that has a field on the left has set the flag on the right.
OTHER_NAMES = {name: group[0] for name, group in SYNONYMS.items()} | dict.fromkeys(
    (*CONSTRAINT_FIELDS, "grammar_string", "regex_pattern"), "structured_outputs"
)
# The part of that table which fingerprints follow. Stored outputs depend on it, so it never grows.
FINGERPRINTED_NAMES = {"max_completion_tokens": "max_tokens"} | dict.fromkeys(
    ("response_format", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), "structured_outputs"
)


def with_defaults(row: Row, defaults: Json, other_names: Mapping[str, str] = OTHER_NAMES) -> Json:
    overridden = {other_names.get(name) for name in row.fields}
    match row.fields:
        case {"input": _, "text": {"format": dict()}}:  # where a Responses body has its constraint
            overridden.add("structured_outputs")
    return {name: value for name, value in defaults.items() if name not in overridden} | row.fields


def prepare(model: ServedModel, fields: Json, as_chat: bool, format: Format) -> Responder[Any]:
    """`as_chat` makes a user's message of a prompt. Raises `InvalidRequestError`."""
    info = model.engine.info
    if is_recording(fields):
        require_task(info, "transcribe")
        fields.setdefault("response_format", "verbose_json" if fields.get("timestamps") else "json")
    elif info.speech and route_of(fields.get("url"), ENDPOINTS) is None:
        raise InvalidRequestError('This model only transcribes speech. Give it a recording, like {"audio": "a.mp3"}.')

    if "url" in fields:
        return _routed(model, fields.pop("url"), fields, format)
    if info.speech:
        _refuse_unknown(fields, RECORDING_FIELDS)
        return speech.transcribe(model, fields)
    if info.pooling:
        return _plain_pooling(model, fields, info.pooling.task)
    if as_chat:
        fields["messages"] = [user_message(fields.pop("prompt"), fields.pop("image", []))]
    if ("messages" in fields) == ("prompt" in fields or "image" in fields):
        raise _lacks("either prompt or messages", fields)
    if "messages" in fields:
        _refuse_unknown(fields, CHAT_FIELDS)
        return _chat(model, fields)
    _refuse_unknown(fields, COMPLETION_FIELDS)
    return _plain_prompt(model, fields)


def _routed(model: ServedModel, url: str, fields: Json, format: Format) -> Responder[Any]:
    route = route_of(url, [*GENERATION_ROUTES, *ENDPOINTS])
    if route is None:
        paths = [f"/v1/{name}" for name in GENERATION_ROUTES] + [each.paths[0] for each in ENDPOINTS.values()]
        raise InvalidRequestError(f"The url must be {', '.join(paths[:-1])} or {paths[-1]}, not {url[:200]!r}.")
    if route in ENDPOINTS:
        return ENDPOINTS[route].respond(model, fields)
    if route == "completions":
        return completions.respond(model, fields)
    if route == "chat/completions":
        return _chat(model, fields)
    prepared = responses.prepare(model, fields)
    if format == "flat":  # whose record is the same for every route
        return ChatResponder(model, prepared.chat, prepared.settings)
    return ResponsesResponder(model, prepared, fields)


def _chat(model: ServedModel, fields: Json) -> Responder[Any]:
    count = fields.get("logprobs")
    if type(count) is int:  # as the flag has it
        fields = {"top_logprobs": count} | fields | {"logprobs": True}
    return chat_completions.respond(model, fields)


def _plain_pooling(model: ServedModel, fields: Json, models_task: str) -> Responder[Any]:
    """A plain line's fields say which route it is for. Its text may be named prompt."""
    if fields.keys() & {"messages", "image"}:
        raise InvalidRequestError("This model reads plain text, and takes no messages and no images.")
    if "prompt" in fields and "input" not in fields:
        fields["input"] = fields.pop("prompt")
    if "query" in fields:
        endpoint = ENDPOINTS["rerank"]
    elif fields.keys() & {"queries", "text_1"}:
        endpoint = ENDPOINTS["score"]
    elif "input" not in fields:
        raise _lacks("input, or a query and documents", fields)
    elif models_task == "embed":
        endpoint = ENDPOINTS["embeddings"]
    else:
        endpoint = ENDPOINTS["classify"]
    _refuse_unknown(fields, {*endpoint.body.__struct_fields__, *pooling.OTHER_NAMES})
    if "truncation" not in fields:  # only a line that names Jina's or Cohere's route asks for their cutting
        fields.setdefault("truncate", False)
    return endpoint.respond(model, fields)


def _lacks(needed: str, fields: Json) -> InvalidRequestError:
    return InvalidRequestError(
        f"It needs {needed}, but has {str(list(fields))[:200]}. If those are a table's columns, add --prompt."
    )


def _refuse_unknown(fields: Json, known: set[str]) -> None:
    """An OpenAI body may hold what only other servers know. In a plain line, such a field is likelier a slip."""
    for name in sorted(fields.keys() - known):
        close = difflib.get_close_matches(name[:100], known, n=1, cutoff=0.75)
        hint = f"Did you mean {close[0]!r}?" if close else 'Put your own fields under "metadata".'
        raise InvalidRequestError(f"There is no field {name[:100]!r}. {hint}")


def _plain_prompt(model: ServedModel, fields: Json) -> Responder[Any]:
    """Unlike OpenAI's completions, it may have images, and has no limit of 16 tokens."""
    body = read({"prompt": ""} | fields, CompletionBody)
    options: Json = {"priority": body.priority, "lora_request": model.adapter(body.model)}
    key = "prompt" if isinstance(body.prompt, str) else "prompt_token_ids"
    prompt = {key: body.prompt, "multi_modal_data": {"image": fields.get("image")}, "cache_salt": body.cache_salt}
    request = model.engine.prepare(prompt, body.params(), add_special_tokens=body.add_special_tokens, **options)
    return CompletionResponder(model, body, [request])
