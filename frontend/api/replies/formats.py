"""The forms in which other servers take a constraint, turned into `structured_outputs`."""

from typing import Any

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.api.fields import present
from tercet.frontend.api.json_text import Json, decode

LABELS = {"name", "description", "strict"}  # what may stand beside a schema
# For each type of format, the keys under which one server or another expects the constraint itself.
SCHEMA_KEYS = ("json_schema", "schema", "value")
GRAMMAR_KEYS = ("grammar", "value")
KEYS: dict[str, tuple[str, ...]] = {
    "text": (),
    "regex": ("regex", "pattern", "value"),
    "json_schema": SCHEMA_KEYS,
    "json_object": SCHEMA_KEYS,
    "json": SCHEMA_KEYS,
    "grammar": GRAMMAR_KEYS,
    "ebnf": GRAMMAR_KEYS,
    "gbnf": GRAMMAR_KEYS,
    "lark": GRAMMAR_KEYS,
}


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
    if key is None:
        return _without_value(kind, field)
    if KEYS[kind] == SCHEMA_KEYS:
        return from_schema(given[key], f"{field}.{key}", strict=bool(given.get("strict")))
    if kind == "regex":
        return {"regex": given[key]}
    return {"grammar": given[key]}


def _without_value(kind: str, field: str) -> Json:
    if kind == "json_schema":
        return {"json": {}}
    if KEYS[kind] == SCHEMA_KEYS:
        return {"json_object": True}
    raise InvalidRequestError(f"A {field} of type {kind} needs its text in {KEYS[kind][0]} or value.")


def from_schema(schema: Any, field: str, strict: bool = False) -> Json:
    """A JSON Schema, as an object or as text, and bare or in OpenAI's wrapper."""
    if isinstance(schema, str) and schema.lstrip().startswith("{"):
        schema = decode(schema.encode(), field)
    if not isinstance(schema, dict):
        raise InvalidRequestError(f"{field} must be a JSON Schema, which is an object.")
    strict = strict or schema.get("strict") is True
    if "schema" in schema:  # no keyword of JSON Schema, so this is the wrapper
        if extra := present(schema).keys() - LABELS - {"schema", "type"}:
            raise InvalidRequestError(f"{field}.{min(extra)[:100]} stands beside the schema. Move it into the schema.")
        return from_schema(present(schema).get("schema", {}), f"{field}.schema", strict)
    if schema.keys() <= LABELS:
        return {"json": {}}
    if strict:
        return {"json": schema}
    return {"json": schema, "lenient": True}
