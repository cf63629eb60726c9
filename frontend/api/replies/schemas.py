"""Looking into the JSON Schema of a function's parameters. It is a caller's, so nothing about its form is assumed."""

from typing import Any
from urllib.parse import unquote

from msgspec import Struct

from tercet.frontend.api.json_text import Json
from tercet.frontend.inputs.chat.syntax import json_type_of

MAX_VISITS = 256  # of references and branches, in one look: they may form a cycle, or a very wide tree
MAX_BRANCHES = 2048
ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")


class Schema(Struct):
    """One node of a schema, and the root that its references point into."""

    node: Any
    root: Any

    @classmethod
    def of(cls, root: Any) -> "Schema":
        return cls(root, root)

    @property
    def fields(self) -> Json:
        """The node's keywords, with those of what it refers to."""
        fields = self.node if isinstance(self.node, dict) else {}
        for _ in range(MAX_VISITS):
            match fields:
                case {"$ref": str(reference), **others} if isinstance(target := self._find(reference), dict):
                    fields = target | others
                case {"allOf": [dict(only)], **others}:
                    fields = only | others
                case _:
                    break
        return fields

    def child(self, node: Any) -> "Schema":
        return Schema(node, self.root)

    def member(self, name: str) -> "Schema":
        """The schema of an object's member, in the first branch that has one."""
        for branch in (self, *self.branches()):
            if isinstance(properties := branch.fields.get("properties"), dict) and name in properties:
                return self.child(properties[name])
        return self.child(self.fields.get("additionalProperties"))

    def member_names(self) -> set[str]:
        """The members that any branch names."""
        every = (branch.fields.get("properties") for branch in (self, *self.branches()))
        return {name for properties in every if isinstance(properties, dict) for name in properties}

    def branches(self) -> list["Schema"]:
        """Schemas that together allow what this one does, each of one type or one value, or else of no known type."""
        found: list[Schema] = []
        pending = [self]
        for _ in range(MAX_VISITS):
            if not pending:
                return found
            match pending.pop(0).fields:
                case {"anyOf": list(options), **others} | {"oneOf": list(options), **others}:
                    pending[:0] = [self.child(others | self.child(option).fields) for option in options[:MAX_VISITS]]
                case {"const": value}:
                    found.append(self.child({"type": json_type_of(value), "const": value}))
                case {"enum": list(values)} if len(found) + len(values) <= MAX_BRANCHES:
                    found += [self.child({"type": json_type_of(value), "const": value}) for value in values]
                case {"type": list(types), **others} if len(types) <= len(ALL_TYPES) + 1:
                    found += [self.child(others | {"type": kind}) for kind in types]
                case fields:
                    found.append(self.child(fields))
        return [self]

    def types(self) -> set[str] | None:
        """The types that a value may have, or None for any."""
        types = [branch.fields.get("type") for branch in self.branches()]
        return {str(kind) for kind in types} if all(types) else None

    def _find(self, reference: str) -> Any:
        node = self.root if reference.startswith("#") else None
        for step in unquote(reference).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            if isinstance(node, list):
                node = dict(zip(map(str, range(len(node))), node, strict=True))
            node = node.get(step) if isinstance(node, dict) else None
        return node


def moved(schema: Any, root: str) -> Any:
    """A schema whose references still hold when it stands at `root` in another."""
    if isinstance(schema, list):
        return [moved(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {key: moved(value, root) for key, value in schema.items() if key != "$id" or not isinstance(value, str)}
    if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
        result["$ref"] = root + target[1:]
    return result
