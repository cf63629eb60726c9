"""JSON Schemas as pydantic and zod write them, without the keywords that llguidance would refuse needlessly."""

import json
import re
from functools import cache
from typing import Any

from llguidance import LLMatcher

HOLD_DATA = {"const", "enum", "default", "examples", "x-guidance"}
HOLD_SCHEMAS_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
CONTENT_ANNOTATIONS = {"contentEncoding", "contentMediaType", "contentSchema"}

# In Lark, `%json` starts a schema and <name> is a token, unless they stand in a string, a comment or a regex.
LARK_PARTS = re.compile(r'"(?:\\.|[^"\\])*"|(?://|#).*|/(?:\\.|[^/\\])+/|(?P<schema>%json\s*)|(?P<token><[^<>\s]+>)')


def simplify_schema(schema: Any, *, lenient: bool) -> Any:
    """Drop the keywords that rule nothing out. With `lenient`, also drop the patterns that cannot be enforced."""
    if isinstance(schema, list):
        return [simplify_schema(item, lenient=lenient) for item in schema]
    if not isinstance(schema, dict):
        return schema
    simplified = {}
    for keyword, value in schema.items():
        if keyword in HOLD_SCHEMAS_BY_NAME and isinstance(value, dict):
            simplified[keyword] = {name: simplify_schema(inner, lenient=lenient) for name, inner in value.items()}
        elif not _can_drop(keyword, value, lenient):
            simplified[keyword] = value if keyword in HOLD_DATA else simplify_schema(value, lenient=lenient)
    return simplified


def simplify_lark_schemas(lark: str, *, lenient: bool) -> str:
    """Simplify each `%json` block of a Lark grammar. A block may also ask to be lenient itself, in `x-guidance`."""
    pieces, copied, position = [], 0, 0
    while match := LARK_PARTS.search(lark, position):
        position = match.end()
        if match["schema"] and lark.startswith("{", position):
            schema, position = json.JSONDecoder().raw_decode(lark, position)
            options = {"lenient": lenient} | schema.get("x-guidance", {})
            schema = simplify_schema(schema, lenient=options["lenient"]) | {"x-guidance": options}
            pieces += [lark[copied : match.end()], json.dumps(schema)]
            copied = position
    return "".join(pieces) + lark[copied:]


def _can_drop(keyword: str, value: Any, lenient: bool) -> bool:
    match keyword, value:
        case "format", str():  # the standard makes a format an annotation; those that llguidance knows still hold
            return not _can_enforce(keyword, value)
        case "pattern", str():  # such as one that looks ahead
            return lenient and not _can_enforce(keyword, value)
        case "propertyNames", dict():  # every name is a string
            return value.keys() <= {"type", *ANNOTATIONS} and value.get("type", "string") == "string"
        case ("propertyNames", True) | ("uniqueItems", False):
            return True
    return keyword in CONTENT_ANNOTATIONS


@cache
def _can_enforce(keyword: str, value: str) -> bool:
    grammar = LLMatcher.grammar_from_json_schema({"type": "string", keyword: value})
    return not LLMatcher.validate_grammar(grammar)
