"""A row's result, or its error, to its record."""

import uuid
from typing import Any

from tercet.core.protocol.errors import TercetError
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.responder import GenerationResponder, Responder, TextReply, new_id
from tercet.frontend.batch.options import Format
from tercet.frontend.batch.rows import Row
from tercet.frontend.outputs import RequestOutput


def success(format: Format, row: Row, responder: Responder[Any], result: Any, model_type: str) -> Json:
    if format == "openai":
        return _answered(row, responder.response(result))
    if isinstance(responder, GenerationResponder):
        return _flat_generation(row, responder.response(result), result[0], model_type)
    return {"id": row.id} | responder.flat_record(result)


def failure(format: Format, row: Row, error: TercetError) -> Json:
    details = {"code": error.code, "message": f"{row.place}: {error}", "line": row.line}
    if format == "openai":
        return _envelope(row) | {"response": None, "error": details}
    return {"id": row.id, "error": details}


def _answered(row: Row, reply: Json | TextReply) -> Json:
    body = {"text": reply.text} | reply.fields if isinstance(reply, TextReply) else reply
    response = {"status_code": 200, "request_id": body.get("id") or new_id("req"), "body": body}
    return _envelope(row) | {"response": response, "error": None}


def _envelope(row: Row) -> Json:
    return {"id": f"batch_req_{uuid.uuid4().hex}", "custom_id": row.id}


def _flat_generation(row: Row, reply: Json, output: RequestOutput, model_type: str) -> Json:
    choices = list(map(_flat_choice, reply["choices"]))
    if output.image_size is not None:
        from tercet.frontend.inputs.vision.families import family_of  # and numpy

        if find_blocks := family_of(model_type).blocks:
            for index, choice in enumerate(choices):
                choice["blocks"] = find_blocks(output, index)
    record: Json = {"id": row.id}
    if row.page:
        record |= {"page": row.page, "page_size": output.image_size}
    record |= choices[0]
    for name in ("prompt_tokens", "completion_tokens"):
        record[name] = reply["usage"][name]
    for name in ("prompt_token_ids", "prompt_logprobs"):
        if name in reply:
            record[name] = reply[name]
    if len(choices) > 1:
        record["choices"] = choices
    return record


def _flat_choice(choice: Json) -> Json:
    message = choice.get("message", {})
    rest = {name: value for name, value in (choice | message).items() if value is not None}
    for name in ("index", "message", "role", "content"):
        rest.pop(name, None)
    return {"text": message.get("content") or ""} | rest
