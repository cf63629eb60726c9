"""How a reply's tool calls are read, and the constraints that make a model write valid ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.api.config import ApiConfig
from tercet.frontend.api.json_text import Json, decode
from tercet.frontend.api.openai.bodies import ChatBody, Tool
from tercet.frontend.api.replies.parser import END_THINK, PYTHON_TAG, THINK, CallForm, ReplyForm
from tercet.frontend.inputs.chat import CALL, END_CALL

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def plan_calls(
    body: ChatBody, tools: Sequence[Tool], constraint: Json | None, form: CallForm | None, tags: Mapping[str, int]
) -> tuple[ReplyForm, Json | None]:
    """How to read calls out of the reply, and the constraint to generate it under.

    `form` is how the model writes calls by itself, and `tags` has the ids of the tags that are single tokens.
    """
    mode, allowed = read_choice(body.tool_choice)
    if mode == "none" or (mode == "auto" and not tools and not allowed):
        return ReplyForm(), constraint
    schemas = {tool.function.name: _parameters(tool) for tool in tools}
    if not tools or len(schemas) < len(tools):
        raise InvalidRequestError("tool_choice needs tools, each with a name of its own.")
    if allowed:
        if unknown := allowed - schemas.keys():
            raise InvalidRequestError(f"tool_choice names {min(unknown)[:256]!r}, which is not among the tools.")
        schemas = {name: schema for name, schema in schemas.items() if name in allowed}
    strict = {tool.function.name for tool in tools if tool.function.strict or tool.strict} & schemas.keys()
    parallel = body.parallel_tool_calls

    if mode == "auto" and constraint is None:
        if form is None:
            raise InvalidRequestError(
                'The server does not read the calls that this model makes by itself. Set tool_choice to "required" '
                "or to a name, or start it with --enable-auto-tool-choice and a --tool-call-parser."
            )
        if strict or allowed:
            schemas = {name: schema if name in strict else {"type": "object"} for name, schema in schemas.items()}
            constraint = {"grammar": _text_with_calls(schemas, form, tags)}
        return ReplyForm(calls=form, names=schemas, parallel=parallel), constraint

    options = {name: value for name, value in (constraint or {}).items() if "whitespace" in name}
    answer = _answer_schema(constraint) if constraint and constraint != options else None
    if not strict and (mode != "auto" or _is_lenient(constraint)):
        options["lenient"] = True
    if mode == "named":
        ((name, schema),) = schemas.items()
        return ReplyForm(calls="arguments", names=[name]), options | {"json": schema}
    call, definitions = _any_call(schemas, "arguments")
    if mode == "required":
        schema = {"type": "array", "items": call, "minItems": 1} | ({} if parallel else {"maxItems": 1})
    else:
        schema = {"anyOf": [call, {"$ref": "#/$defs/answer"}]}
        definitions["answer"] = _moved(answer, "#/$defs/answer")
    return ReplyForm(calls="llama3_json", names=schemas), options | {"json": schema | {"$defs": definitions}}


def read_choice(choice: str | Json) -> tuple[str, set[str]]:
    """A `tool_choice` as none, auto, required or named, and the functions that it narrows the tools to, if it does."""
    match choice:
        case ("none" | "auto" | "required") as mode:
            return mode, set()
        case "any":  # Mistral's word
            return "required", set()
        case {"type": "allowed_tools", **rest}:
            match rest.get("allowed_tools", rest):
                case {"mode": "auto", "tools": []}:
                    return "none", set()
                case {"mode": ("auto" | "required") as mode, "tools": [_, *_] as allowed}:
                    return mode, set(map(_function_name, allowed))
            raise InvalidRequestError("tool_choice.allowed_tools needs a mode, auto or required, and a list of tools.")
    return "named", {_function_name(choice)}


def _function_name(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}} | {"type": "function", "name": str(name)} | str(name):
            return name
    raise InvalidRequestError('tool_choice must name a function as {"type": "function", "function": {"name": ...}}.')


def _is_lenient(constraint: Json | None) -> bool:
    return not constraint or not constraint.get("json") or bool(constraint.get("lenient"))


def _parameters(tool: Tool) -> Json:
    return {"type": "object"} | (tool.function.parameters or tool.function.arguments or NO_PARAMETERS)


def call_form(template: str, config: ApiConfig) -> CallForm | None:
    if not config.enable_auto_tool_choice:
        return None
    if config.tool_call_parser != "auto":
        return config.tool_call_parser
    if CALL in template or "tools" not in template:
        return "hermes"
    return "llama3_json" if '"parameters"' in template else None


def _text_with_calls(schemas: dict[str, Json], form: CallForm, tags: Mapping[str, int]) -> str:
    """A Lark grammar: any text, in which whatever begins as a call is a valid one."""
    call, definitions = _any_call(schemas, "arguments" if form == "hermes" else "parameters")
    layout = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
    schema = msgspec.json.encode(call | {"$defs": definitions, "x-guidance": layout}).decode()
    token = {tag: f"<[{token_id}]>" for tag, token_id in tags.items()}  # such a token matches no text
    text = " | ".join(["TEXT", *(token[tag] for tag in (THINK, END_THINK) if tag in token)])
    if form == "llama3_json":
        start = r"/\s*[^{\s](?s:.*)/ | " + token.get(PYTHON_TAG, '" "') + '? call ("; " call)*'
    elif CALL in token and END_CALL in token:
        start = rf'({text} | {token[CALL]} "\n"? call "\n"? {token[END_CALL]})*'
    else:
        start = f'(opening "\\n"? call "\\n"? "{END_CALL}")* TEXT?\nopening[lazy]: /(?s:.*)/ "{CALL}"'
    return f"start: {start}\nTEXT: /(?s:.+)/\ncall: %json {schema}"


def _answer_schema(constraint: Json) -> Any:
    match constraint:
        case {"json": schema}:
            return decode(schema.encode(), "The schema") if isinstance(schema, str) else schema
        case {"json_object": True}:
            return {"type": "object"}
    raise InvalidRequestError("Only a JSON constraint can go with tools.")


def _any_call(schemas: dict[str, Json], key: str) -> tuple[Json, Json]:
    """The schema of a call to any of the functions, and the `$defs` that it needs at the root."""
    calls, definitions = [], {}
    for place, (name, schema) in enumerate(schemas.items()):
        properties = {"name": {"const": name}, key: {"$ref": f"#/$defs/{place}"}}
        calls.append(NO_PARAMETERS | {"properties": properties, "required": list(properties)})
        definitions[str(place)] = _moved(schema, f"#/$defs/{place}")
    return {"anyOf": calls}, definitions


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
