"""The forms in which other servers take a constraint on the reply, turned into `structured_outputs`."""

from typing import Any

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.api.fields import present
from tercet.frontend.api.json_text import Json, decode

LABELS = {"name", "description", "strict"}  # what may stand beside a schema
# For each type of format, the keys under which one server or another expects the constraint itself.
SCHEMA_KEYS = ("json_schema", "schema", "value")
GRAMMAR_KEYS = ("grammar", "value")
KEYS: dict[str, tuple[str, ...]] = {"text": (), "regex": ("regex", "pattern", "value")}
KEYS |= dict.fromkeys(("json_schema", "json_object", "json"), SCHEMA_KEYS)
KEYS |= dict.fromkeys(("grammar", "ebnf", "gbnf", "lark"), GRAMMAR_KEYS)


def from_format(given: Json, field: str) -> Json:
    """An object with a `type`, as `response_format` and TGI's `grammar` are."""
    given = present(given)
    if not given:
        return {}
    kind = given.pop("type", None)
    if not isinstance(kind, str) or kind not in KEYS:
        raise InvalidRequestError(f"{field}.type must be one of {', '.join(KEYS)}.")
    key = next((key for key in KEYS[kind] if key in given), None)
    if extra := given.keys() - LABELS - {key}:
        raise InvalidRequestError(f"{field}.{min(extra)[:100]} is not supported in this format of type {kind}.")
    if kind == "text":
        return {}
    if KEYS[kind] != SCHEMA_KEYS:
        if key is None:
            raise InvalidRequestError(f"A {field} of type {kind} needs its text in {KEYS[kind][0]} or value.")
        return {"regex" if kind == "regex" else "grammar": given[key]}
    if key is None:
        return {"json": {}} if kind == "json_schema" else {"json_object": True}
    return from_schema(given[key], f"{field}.{key}", strict=bool(given.get("strict")))


def from_schema(schema: Any, field: str, strict: bool = False) -> Json:
    """A JSON Schema, as an object or as text, and either bare or in OpenAI's wrapper of name, strict and schema."""
    if isinstance(schema, str) and schema.lstrip().startswith("{"):
        schema = decode(schema.encode(), field)
    if not isinstance(schema, dict):
        raise InvalidRequestError(f"{field} must be a JSON Schema, which is an object.")
    strict = strict or schema.get("strict") is True
    if "schema" in schema:  # no keyword of JSON Schema, so this is the wrapper
        if extra := present(schema).keys() - LABELS - {"schema", "type"}:
            raise InvalidRequestError(f"{field}.{min(extra)[:100]} stands beside the schema. Move it into the schema.")
        return from_schema({} if schema["schema"] is None else schema["schema"], f"{field}.schema", strict)
    if schema.keys() <= LABELS:
        return {"json": {}}
    return {"json": schema} if strict else {"json": schema, "lenient": True}
