"""How a reply's tool calls are read, and the constraints that make a model write valid ones."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.api.json_text import Json, decode
from tercet.frontend.api.replies.grammar import LAYOUT, NO_PARAMETERS, CallGrammar
from tercet.frontend.api.replies.parser import ReplyForm
from tercet.frontend.inputs.chat.syntax import CallSyntax, ReasoningSyntax


class ChatTool(NamedTuple):
    """A function that the model is offered."""

    name: str
    parameters: Json | None  # a JSON Schema
    strict: bool
    definition: Json  # what the chat template gets, and may write whole


class CallChoice(NamedTuple):
    """Whether the model may or must call a function. With `named` it makes exactly one call."""

    mode: Literal["none", "auto", "required", "named"] = "auto"
    names: frozenset[str] = frozenset()  # if there are any, only these may be called


def chat_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> ChatTool:
    function: Json = {"name": name}
    if description is not None:
        function["description"] = description
    if parameters is not None:
        function["parameters"] = parameters
    if strict:
        function["strict"] = True
    return ChatTool(name, parameters, bool(strict), {"type": "function", "function": function})


def chat_call(call_id: str, name: str, arguments: str | Json) -> Json:
    """An earlier call, as it stands in a message."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def arguments_object(arguments: str) -> Json:
    """For a dialect that has no text here. Arguments that are cut off or broken must not pass for whole ones."""
    with contextlib.suppress(InvalidRequestError):
        if isinstance(value := decode(arguments.encode()), dict):
            return value
    return {"INVALID_JSON": arguments}


def plan_calls(
    tools: Sequence[ChatTool],
    choice: CallChoice,
    parallel: bool,
    constraint: Json | None,
    syntax: CallSyntax,
    reasoning: ReasoningSyntax | None,
    added_tokens: Mapping[str, int],
) -> tuple[ReplyForm, Json | None]:
    """How to read calls out of the reply, and the constraint to generate it under."""
    must_call = choice.mode in ("required", "named")
    if choice.mode == "none" or not (must_call or tools or choice.names):
        return ReplyForm(), constraint
    schemas = _allowed_schemas(tools, choice)
    strict = {tool.name for tool in tools if tool.strict and tool.name in schemas}
    form = ReplyForm(calls=syntax, functions=schemas, parallel=parallel and choice.mode != "named")

    spacing = {name: value for name, value in (constraint or {}).items() if "whitespace" in name}
    answer = None
    if constraint and constraint != spacing:
        answer = _answer_schema(constraint)
    is_free = not must_call and answer is None
    if is_free:
        if not strict and not choice.names:
            return form, constraint
        loose = {name: _without_rules(schemas[name]) for name in schemas if name not in strict}
        schemas = schemas | loose

    grammar = CallGrammar(
        syntax,
        schemas,
        added_tokens,
        parallel=form.parallel,
        lenient=not strict and (must_call or _is_lenient(constraint)),
        layout=_layout(spacing),
    )
    if must_call:
        text = grammar.only_calls()
    elif is_free:
        text = grammar.text_with_calls(reasoning)
    else:
        text = grammar.calls_or_answer(answer, reasoning)
    return replace(form, is_constrained=True), {"grammar": text}


def _allowed_schemas(tools: Sequence[ChatTool], choice: CallChoice) -> dict[str, Json]:
    """The schema of the parameters of each function that may be called."""
    schemas = {tool.name: {"type": "object"} | (tool.parameters or NO_PARAMETERS) for tool in tools}
    if not tools or len(schemas) < len(tools):
        raise InvalidRequestError("tool_choice needs tools, each with a name of its own.")
    if not choice.names:
        return schemas
    if unknown := choice.names - schemas.keys():
        raise InvalidRequestError(f"tool_choice names {min(unknown)[:256]!r}, which is not among the tools.")
    return {name: schema for name, schema in schemas.items() if name in choice.names}


def _is_lenient(constraint: Json | None) -> bool:
    if not constraint or not constraint.get("json"):
        return True
    return bool(constraint.get("lenient"))


def _without_rules(schema: Json) -> Json:
    """Any arguments, unless the schema has names that a free key could not spell."""
    properties = schema.get("properties")
    if isinstance(properties, dict):
        for name in properties:
            if not (name.isidentifier() and name.isascii()):
                return schema
    return {"type": "object"}


def _layout(spacing: Json) -> Json:
    if spacing.get("disable_any_whitespace"):
        return {"whitespace_flexible": False}
    if "whitespace_pattern" in spacing:
        return {"whitespace_pattern": spacing["whitespace_pattern"]}
    return LAYOUT


def _answer_schema(constraint: Json) -> Any:
    match constraint:
        case {"json": str(text)}:
            return decode(text.encode(), "The schema")
        case {"json": schema}:
            return schema
        case {"json_object": True}:
            return {"type": "object"}
    raise InvalidRequestError("Only a JSON constraint can go with tools.")
