"""A row to the engine's requests, and their outputs to a record."""

import difflib
import uuid
from collections.abc import Mapping, Sequence

from tercet.core.protocol.errors import InvalidRequestError, TercetError
from tercet.core.protocol.pooling import require_task
from tercet.frontend.api import pooling
from tercet.frontend.api.fields import SYNONYMS, read
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.openai import responses
from tercet.frontend.api.openai.bodies import CONSTRAINT_FIELDS, ChatBody, ChatInput, CompletionBody
from tercet.frontend.api.openai.completions import ChatResponder, CompletionResponder
from tercet.frontend.api.openai.service import OpenAI
from tercet.frontend.api.responder import Responder
from tercet.frontend.batch.config import Format
from tercet.frontend.batch.media import is_recording
from tercet.frontend.batch.rows import Row, route_of
from tercet.frontend.inputs.chat import user_message
from tercet.frontend.outputs import RequestOutput

COMPLETION_FIELDS = {*CompletionBody.__struct_fields__, "image"} - {"echo", "stream_options"}
CHAT_FIELDS = {*ChatBody.__struct_fields__, *ChatInput.__struct_fields__}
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


def prepare(api: OpenAI, fields: Json, as_chat: bool, format: Format) -> Responder:
    """`as_chat` makes a user's message of a prompt. Raises `InvalidRequestError`."""
    if is_recording(fields):
        require_task(api.engine.info, "transcribe")
    if (route := route_of(fields.get("url"))) in pooling.ROUTES or (api.engine.info.pooling and "url" not in fields):
        return _pooling_row(api, fields, route)
    if as_chat:
        fields["messages"] = [user_message(fields.pop("prompt"), fields.pop("image", []))]
    if (url := fields.pop("url", None)) is None:
        if ("messages" in fields) == ("prompt" in fields or "image" in fields):
            raise _lacks("either prompt or messages", fields)
        refuse_unknown(fields, CHAT_FIELDS if "messages" in fields else COMPLETION_FIELDS)
        if "messages" not in fields:
            return _plain_prompt(api, fields)
    elif route == "completions":
        return api.completion(fields)
    elif route == "responses":  # a flat record is the same for every route
        prepared = responses.prepare(api, fields)
        if format == "flat":
            return ChatResponder(api.engine, api.reply_name(prepared.chat.body.model), prepared.chat)
        return responses.ResponsesResponder(api, prepared, fields)
    elif route is None:
        raise InvalidRequestError(
            "The url must be /v1/completions, /v1/chat/completions, /v1/responses, /v1/embeddings, /rerank, /score "
            f"or /classify, not {url[:200]!r}."
        )
    if type(count := fields.get("logprobs")) is int:  # as the flag has it
        fields = {"top_logprobs": count} | fields | {"logprobs": True}
    return api.chat(fields)


def _pooling_row(api: OpenAI, fields: Json, route: str | None) -> Responder:
    """A plain line's fields say which route it is for. Its text may be named prompt."""
    if fields.pop("url", None) is None and api.engine.info.pooling:
        if fields.keys() & {"messages", "image"}:
            raise InvalidRequestError("This model reads plain text, and takes no messages and no images.")
        if "prompt" in fields and "input" not in fields:
            fields["input"] = fields.pop("prompt")
        if not fields.keys() & {"input", "query", "queries", "text_1"}:
            raise _lacks("input, or a query and documents", fields)
        route = "embeddings" if api.engine.info.pooling.task == "embed" else "classify"
        route = "rerank" if "query" in fields else "score" if fields.keys() & {"queries", "text_1"} else route
        refuse_unknown(fields, {*pooling.ROUTES[route].body.__struct_fields__, *pooling.OTHER_NAMES})
        if "truncation" not in fields:  # only a line that names Jina's or Cohere's route asks for their cutting
            fields.setdefault("truncate", False)
    return pooling.ROUTES[str(route)].respond(api, fields)


def _lacks(needed: str, fields: Json) -> InvalidRequestError:
    return InvalidRequestError(
        f"It needs {needed}, but has {str(list(fields))[:200]}. If those are a table's columns, add --prompt."
    )


def refuse_unknown(fields: Json, known: set[str]) -> None:
    """An OpenAI body may hold what only other servers know. In a plain line, such a field is likelier a slip."""
    for name in sorted(fields.keys() - known):
        close = difflib.get_close_matches(name[:100], known, n=1, cutoff=0.75)
        hint = f"Did you mean {close[0]!r}?" if close else 'Put your own fields under "metadata".'
        raise InvalidRequestError(f"There is no field {name[:100]!r}. {hint}")


def _plain_prompt(api: OpenAI, fields: Json) -> Responder:
    """Unlike OpenAI's completions, it may have images, and has no limit of 16 tokens."""
    body = read({"prompt": ""} | fields, CompletionBody)
    options: Json = {"priority": body.priority, "lora_request": api.adapter(body.model)}
    key = "prompt" if isinstance(body.prompt, str) else "prompt_token_ids"
    prompt = {key: body.prompt, "multi_modal_data": {"image": fields.get("image")}, "cache_salt": body.cache_salt}
    request = api.engine.prepare(prompt, body.params(), add_special_tokens=body.add_special_tokens, **options)
    return CompletionResponder(api.engine, api.reply_name(body.model), body, [request])


def success(format: Format, row: Row, responder: Responder, outputs: Sequence[RequestOutput], model_type: str) -> Json:
    reply = responder.response(outputs)
    if format == "openai":
        return answered(row, reply["id"], reply)
    if isinstance(responder, pooling.PoolingResponder):
        return {"id": row.id} | _flat_entries(reply) | {"prompt_tokens": reply["usage"]["prompt_tokens"]}
    choices = list(map(_flat_choice, reply["choices"]))
    if model_type == "nemotron_parse":
        from tercet.frontend.inputs.nemotron_parse import document_blocks

        for index, choice in enumerate(choices):
            choice["blocks"] = document_blocks(outputs[0], index)
    counts = {name: reply["usage"][name] for name in ("prompt_tokens", "completion_tokens")}
    asked_for = {name: reply[name] for name in ("prompt_token_ids", "prompt_logprobs") if name in reply}
    page = {"page": row.page, "page_size": outputs[0].image_size} if row.page else {}
    return {"id": row.id} | page | choices[0] | counts | asked_for | ({"choices": choices} if len(choices) > 1 else {})


def answered(row: Row, request_id: str, body: Json) -> Json:
    return _envelope(row) | {"response": {"status_code": 200, "request_id": request_id, "body": body}, "error": None}


def failure(format: Format, row: Row, error: TercetError) -> Json:
    head = _envelope(row) | {"response": None} if format == "openai" else {"id": row.id}
    return head | {"error": {"code": error.code, "message": f"{row.place}: {error}", "line": row.line}}


def _envelope(row: Row) -> Json:
    return {"id": f"batch_req_{uuid.uuid4().hex}", "custom_id": row.id}


def _flat_entries(reply: Json) -> Json:
    """The fields of a row's one embedding, class or score stand in the record itself."""
    match reply:
        case {"data": [entry]}:
            return {name: value for name, value in entry.items() if name not in ("object", "index")}
    return {name: reply[name] for name in ("data", "results") if name in reply}


def _flat_choice(choice: Json) -> Json:
    message = choice.get("message", {})
    rest = {name: value for name, value in (choice | message).items() if value is not None}
    for name in ("index", "message", "role", "content"):
        rest.pop(name, None)
    return {"text": message.get("content") or ""} | rest
