"""How a reply's tool calls are read, and the constraints that make a model write valid ones."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.api.json_text import Json, decode
from tercet.frontend.api.openai.bodies import ChatBody, Tool
from tercet.frontend.api.replies.grammar import LAYOUT, NO_PARAMETERS, CallGrammar
from tercet.frontend.api.replies.parser import ReplyForm
from tercet.frontend.inputs.chat.syntax import CallSyntax, ReasoningSyntax


def plan_calls(
    body: ChatBody,
    tools: Sequence[Tool],
    constraint: Json | None,
    syntax: CallSyntax,
    reasoning: ReasoningSyntax | None,
    added_tokens: Mapping[str, int],
) -> tuple[ReplyForm, Json | None]:
    """How to read calls out of the reply, and the constraint to generate it under."""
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
    form = ReplyForm(calls=syntax, functions=schemas, parallel=body.parallel_tool_calls and mode != "named")

    options = {name: value for name, value in (constraint or {}).items() if "whitespace" in name}
    answer = _answer_schema(constraint) if constraint and constraint != options else None
    is_free = mode == "auto" and answer is None
    if is_free:
        if not strict and not allowed:
            return form, constraint
        schemas = {name: schema if name in strict else _without_rules(schema) for name, schema in schemas.items()}
    form = replace(form, is_constrained=True)
    lenient = not strict and (mode != "auto" or _is_lenient(constraint))
    layout = _layout(options)
    grammar = CallGrammar(syntax, schemas, added_tokens, parallel=form.parallel, lenient=lenient, layout=layout)
    if mode != "auto":
        return form, {"grammar": grammar.only_calls()}
    if is_free:
        return form, {"grammar": grammar.text_with_calls(reasoning)}
    return form, {"grammar": grammar.calls_or_answer(answer, reasoning)}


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


def _without_rules(schema: Json) -> Json:
    """Any arguments. The names that the schema has may be ones that a free key could not spell."""
    properties = schema.get("properties")
    names = properties if isinstance(properties, dict) else ()
    return {"type": "object"} if all(name.isidentifier() and name.isascii() for name in names) else schema


def _layout(options: Json) -> Json:
    if options.get("disable_any_whitespace"):
        return {"whitespace_flexible": False}
    return {"whitespace_pattern": options["whitespace_pattern"]} if "whitespace_pattern" in options else LAYOUT


def _answer_schema(constraint: Json) -> Any:
    match constraint:
        case {"json": schema}:
            return decode(schema.encode(), "The schema") if isinstance(schema, str) else schema
        case {"json_object": True}:
            return {"type": "object"}
    raise InvalidRequestError("Only a JSON constraint can go with tools.")
