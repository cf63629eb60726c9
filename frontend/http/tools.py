"""Offering tools to a model, and making it call them."""

from collections.abc import Sequence
from typing import Any

import msgspec

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.http.bodies import ChatBody, Json, Tool, decode
from tercet.frontend.http.config import ServerConfig
from tercet.frontend.http.replies import CALL, END_CALL, ReplyForm

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
INSTRUCTIONS = (
    "You may call these functions:\n{tools}\n"
    f'To call one, write {CALL}{{{{"name": NAME, "arguments": ARGUMENTS}}}}{END_CALL}'
)


def plan_calls(
    body: ChatBody, tools: Sequence[Tool], constraint: Json | None, template: str, config: ServerConfig
) -> tuple[ReplyForm, Json | None]:
    """How to read calls out of the reply, and the constraint to generate it under."""
    choice, parallel = body.tool_choice, body.parallel_tool_calls
    if choice == "none" or (choice == "auto" and not tools):
        return ReplyForm(), constraint
    schemas = {tool.function.name: {"type": "object"} | (tool.function.parameters or NO_PARAMETERS) for tool in tools}
    if not tools or len(schemas) < len(tools):
        raise InvalidRequestError("tool_choice needs tools, each with a name of its own.")
    options = {name: value for name, value in (constraint or {}).items() if "whitespace" in name}
    answer = _answer_schema(constraint) if constraint and constraint != options else None
    if isinstance(choice, Tool):
        if (name := choice.function.name) not in schemas:
            raise InvalidRequestError(f"tool_choice names {name!r}, which is not among the tools.")
        return ReplyForm(calls="arguments", names=[name]), options | {"json": schemas[name]}
    if choice == "auto" and not config.enable_auto_tool_choice:
        raise InvalidRequestError('tool_choice "auto" is turned off here. Use "required", "none" or a name.')
    if choice == "auto" and answer is None:
        return ReplyForm(calls=_native_form(template, config), names=schemas, parallel=parallel), constraint

    parts = [*schemas.values(), *([answer] if choice == "auto" else [])]
    definitions = {str(place): _moved(schema, f"#/$defs/{place}") for place, schema in enumerate(parts)}
    calls = [_call_schema(name, f"#/$defs/{place}") for place, name in enumerate(schemas)]
    schema: Json = {"type": "array", "items": {"anyOf": calls}, "minItems": 1} | ({} if parallel else {"maxItems": 1})
    if choice == "auto":
        schema = {"anyOf": [*calls, {"$ref": f"#/$defs/{len(calls)}"}]}
    return ReplyForm(calls="llama3_json", names=schemas), options | {"json": schema | {"$defs": definitions}}


def written_out(messages: list[Json], tools: Sequence[Json]) -> list[Json]:
    """For a chat template that knows nothing of tools: the tools and the calls so far as text, in Hermes's form."""

    def extended(message: Json, text: str) -> Json:
        content = message.get("content") or ""
        if isinstance(content, list):
            return message | {"content": [*content, {"type": "text", "text": text}]}
        return message | {"content": f"{content}\n\n{text}".lstrip()}

    messages = [
        extended(message, "\n".join(map(_call_text, calls))) if isinstance(calls, list) and calls else message
        for message in messages
        for calls in [message.get("tool_calls")]
    ]
    if tools:
        if messages[0].get("role") not in ("system", "developer"):
            messages.insert(0, {"role": "system"})
        listed = "\n".join(msgspec.json.encode(tool["function"]).decode() for tool in tools)
        messages[0] = extended(messages[0], INSTRUCTIONS.format(tools=listed))
    return messages


def _call_text(call: Any) -> str:
    match call:
        case {"function": {"name": str(name), "arguments": arguments}}:
            text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
            return f'{CALL}{{"name": {msgspec.json.encode(name).decode()}, "arguments": {text or "{}"}}}{END_CALL}'
    raise InvalidRequestError("Each of a message's tool_calls needs function.name and function.arguments.")


def _native_form(template: str, config: ServerConfig) -> Any:
    if config.tool_call_parser != "auto":
        return config.tool_call_parser
    if CALL in template or "tools" not in template:
        return "hermes"
    if '"parameters"' in template:
        return "llama3_json"
    raise InvalidRequestError(
        'This model writes calls in a form that the server cannot read. Set tool_choice to "required" or to a name.'
    )


def _answer_schema(constraint: Json) -> Any:
    match constraint:
        case {"json": schema}:
            return decode(schema.encode()) if isinstance(schema, str) else schema
        case {"json_object": True}:
            return {"type": "object"}
    raise InvalidRequestError("Only a JSON constraint can go with tools.")


def _call_schema(name: str, arguments: str) -> Json:
    properties = {"name": {"const": name}, "arguments": {"$ref": arguments}}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _moved(schema: Any, root: str) -> Any:
    """A schema whose references still hold when it stands at `root` in another."""
    if isinstance(schema, list):
        return [_moved(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items() if key != "$id" or not isinstance(value, str)}
    if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = root + target[1:]
    return moved
