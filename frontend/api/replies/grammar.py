"""Grammars under which a model can write only valid calls, in its own syntax."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.replies.schemas import ALL_TYPES, Schema, moved
from tercet.frontend.inputs.chat.lark import ANYTHING, LarkWriter, either, quoted, without
from tercet.frontend.inputs.chat.syntax import (
    GEMMA_QUOTE,
    CallSyntax,
    Maybe,
    Pattern,
    ReasoningSyntax,
    Slot,
    Spelling,
    gemma_text,
    python_text,
    type_slots,
)

MAX_NODES = 20_000  # of the schemas that are turned into rules here
MAX_SCHEMA_BYTES = 1 << 24  # that are written, with each copy of the definitions
MAX_NESTING = 32
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
LAYOUT = {"item_separator": ", ?", "key_separator": ": ?", "whitespace_flexible": False}
NUMBERS = {Slot.ID: "/[a-zA-Z0-9]{9}/", Slot.INDEX: "/[0-9]{1,4}/"}
ANY_KEY = "/[a-zA-Z_][a-zA-Z0-9_]{0,63}/"
# Keywords that llguidance enforces or refuses in JSON, and that the rules written here do not enforce.
UNENFORCED = {
    *("allOf", "not", "if", "patternProperties", "minProperties", "maxProperties", "dependentRequired"),
    *("dependentSchemas", "prefixItems", "contains", "uniqueItems"),
    *("$ref", "anyOf", "oneOf", "enum"),  # these are left in a branch only if they are too large to unfold
}
LOOKAROUND_OR_ANCHOR = re.compile(r"\(\?[=!<]|\\[bB1-9]|(?<![\[\\])\^|(?<!\\)\$")


class CallGrammar:
    """Each public method gives a whole grammar. `functions` has the schema of each one's parameters."""

    def __init__(
        self,
        syntax: CallSyntax,
        functions: Mapping[str, Json],
        added_tokens: Mapping[str, int],
        *,
        parallel: bool,
        lenient: bool,
        layout: Json,
    ) -> None:
        self._syntax, self._functions, self._parallel, self._lenient = syntax, functions, parallel, lenient
        self._guidance = layout | {"lenient": lenient}
        self._lark = LarkWriter(added_tokens)
        self._gemma_rules: dict[tuple[int, bytes], str] = {}  # by the schema's root and text
        self._num_nodes = self._num_bytes = 0

    def only_calls(self) -> str:
        return self._lark.grammar(self._forced())

    def calls_or_answer(self, schema: Any, reasoning: ReasoningSyntax | None) -> str:
        opening = f"({self._lark.literal(reasoning.answer_start)})?" if reasoning and reasoning.answer_start else ""
        return self._lark.grammar(f"{self._forced()} | {opening} {self._json(schema)}")

    def text_with_calls(self, reasoning: ReasoningSyntax | None) -> str:
        """Any text, in which whatever begins as a call is a valid one."""
        lark, spellings = self._lark, self._syntax.spellings
        text = without(*dict.fromkeys(spelling.trigger for spelling in spellings if spelling.trigger))
        if bare := [self._calls(spelling) for spelling in spellings if not spelling.trigger]:
            text += r" & ~/\s*\[(?s:.*)/" if self._syntax.arguments == "python" else r" & ~/\s*(\[\s*)?\{(?s:.*)/"
        marked = [self._calls(spelling, text) for spelling in spellings if spelling.trigger]
        if reasoning is not None:
            marked += [lark.until(text, mark) for mark in (reasoning.answer_start, *reasoning.framing) if mark]
        free = (f"{either(marked)}* " if marked else "") + lark.terminal(text)
        return lark.grammar(either([free, *bare]))

    def _forced(self) -> str:
        spellings = self._syntax.spellings[: self._syntax.num_forced]
        return f"{self._pattern(('',), {})} {either(map(self._calls, spellings))}"

    def _calls(self, spelling: Spelling, text_before: str | None = None) -> str:
        """One call or more. With `text_before`, which is a terminal, a text leads up to the spelling's trigger."""
        opening, call = spelling.opening, self._call(spelling.call)
        if text_before is None:
            first = f"{self._pattern(opening, {})} {call}"
        else:
            rest = f"{self._pattern(opening[1:], {})} {call}" if opening else self._call(spelling.call[1:])
            first = f"{self._lark.until(text_before, spelling.trigger)} {rest}"
        # Calls that each have their own trigger follow one another as they follow any text.
        repeats = self._parallel and spelling.separator is not None and (text_before is None or opening)
        more = f"({self._pattern(spelling.separator or (), {})} {call})*" if repeats else ""
        return self._lark.rule(f"{first} {more} {self._pattern(spelling.closing, {})}")

    def _call(self, pattern: Pattern) -> str:
        if Slot.OBJECT in pattern:
            return self._lark.rule(self._pattern(pattern, {Slot.OBJECT: self._json(self._any_call())}))
        slots = ({Slot.NAME: quoted(name), Slot.ARGUMENTS: self._arguments(it)} for name, it in self._functions.items())
        return self._lark.rule(either(self._pattern(pattern, each | NUMBERS) for each in slots))

    def _any_call(self) -> Json:
        calls, definitions = [], {}
        for place, (name, schema) in enumerate(self._functions.items()):
            properties = {"name": {"const": name}, self._syntax.arguments_key: {"$ref": f"#/$defs/{place}"}}
            calls.append(NO_PARAMETERS | {"properties": properties, "required": list(properties)})
            definitions[str(place)] = moved(schema, f"#/$defs/{place}")
        return {"anyOf": calls, "$defs": definitions}

    def _pattern(self, pattern: Pattern, slots: Mapping[Slot, str]) -> str:
        def expression(part: str | Slot | Maybe) -> str:
            if isinstance(part, Slot):
                return slots[part]
            if isinstance(part, Maybe):
                return either(map(self._lark.literal, part.texts)) + "?"
            return self._lark.literal(part) if part.strip() else f"{quoted(part)}?" if part else r"/[ \n]/?"

        return " ".join(map(expression, pattern))

    def _arguments(self, parameters: Json) -> str:
        notation, schema = self._syntax.arguments, Schema.of(parameters)
        if notation == "json":
            return self._json(parameters)
        if notation == "gemma":
            return self._gemma_value(schema, 0)
        options = []
        for branch in self._branches(schema):
            if notation == "python":
                members = [(f'{key} "=" {self._python_value(it)}', need) for key, it, need in self._members(branch)]
                options.append(f'"(" {self._joined(members, self._pattern((",", " "), {}))} ")"')
            else:
                members = [(self._tagged(notation, key, it), need) for key, it, need in self._members(branch)]
                options.append(self._joined(members, ""))
        return self._lark.rule(either(options))

    def _members(self, schema: Schema, order: Any = None) -> Iterator[tuple[str, Schema, str]]:
        """For each member of an object: its key, its schema, and Lark's sign for how often it comes."""
        fields = self._checked(schema).fields
        properties, required = fields.get("properties") or {}, fields.get("required") or []
        if not isinstance(properties, dict) or not isinstance(required, list):
            raise InvalidRequestError("In a function's schema, properties must be an object, and required a list.")
        names = list(dict.fromkeys([*properties, *map(str, required)]))
        for name in sorted(names, key=order) if order else names:
            if (member := schema.member(name)).node is not False:
                yield quoted(name), member, "" if name in required else "?"
        if not properties and (others := fields.get("additionalProperties")) is not False:
            yield ANY_KEY, schema.child(others), "*"

    def _joined(self, members: list[tuple[str, str]], separator: str) -> str:
        """The members in order, with the separator only between those that are there."""
        after, first = '""', '""'  # the members from some place on: when one has come before, and when none has
        for member, often in reversed(members):
            member, later = self._lark.rule(member), after
            after = self._lark.rule(f"({separator} {member}){often} {after}")
            first = self._lark.rule(f"{member} {after if often == '*' else later}" + (f" | {first}" if often else ""))
        return first

    def _tagged(self, pattern: Pattern, key: str, schema: Schema) -> str:
        at = pattern.index(Slot.VALUE)
        on_own_lines = pattern[at - 1] == "\n"
        head, (closer, *tail) = pattern[: at - on_own_lines], pattern[at + 1 + on_own_lines :]
        assert isinstance(closer, str)
        line_end, options = "\n" * on_own_lines, []
        for branch in self._branches(schema):
            kind = branch.fields.get("type")
            for each in [kind] if kind else ALL_TYPES if Slot.TYPE in head or Slot.IS_STRING in head else ["string"]:
                if each == "string":
                    value = self._lark.until(self._raw_string(branch, closer, str(head[0])), line_end + closer)
                else:
                    typed = self._json(self._standalone(branch.child(branch.fields | {"type": each})))
                    value = f"{typed} {self._lark.literal(line_end + closer)}"
                slots = {slot: quoted(text) for slot, text in type_slots(str(each)).items()} | {Slot.KEY: key}
                options.append(f"{self._pattern(head, slots)} {self._lark.literal(line_end)} {value}")
        return f"{either(options)} {self._pattern(tuple(tail), {})}"

    def _python_value(self, schema: Schema) -> str:
        def value(branch: Schema) -> str:
            if "const" in branch.fields:
                return quoted(python_text(branch.fields["const"]))
            words = {"boolean": '"True" | "False"', "null": '"None"'}
            return words.get(str(branch.fields.get("type"))) or self._json(self._standalone(branch))

        return either(map(value, self._branches(schema)))

    def _gemma_value(self, schema: Schema, depth: int) -> str:
        identity = id(schema.root), msgspec.json.encode(schema.node)
        if identity not in self._gemma_rules:
            if depth > MAX_NESTING:
                raise InvalidRequestError(f"A function's schema nests over {MAX_NESTING} levels.")
            name = self._gemma_rules[identity] = f"value_{len(self._gemma_rules)}"
            options = [
                self._gemma_typed(branch.child(branch.fields | {"type": kind}), depth + 1)
                for branch in self._branches(schema)
                for kind in ([branch.fields["type"]] if branch.fields.get("type") else ALL_TYPES)
            ]
            self._lark.define(name, either(options))
        return self._gemma_rules[identity]

    def _gemma_typed(self, schema: Schema, depth: int) -> str:
        match self._checked(schema).fields:
            case {"const": value}:
                # Only the quotes are tags. What stands between them is the caller's text.
                return f" {self._lark.literal(GEMMA_QUOTE)} ".join(map(quoted, gemma_text(value).split(GEMMA_QUOTE)))
            case {"type": "string"}:
                text = self._lark.until(self._raw_string(schema, GEMMA_QUOTE), GEMMA_QUOTE)
                return f"{self._lark.literal(GEMMA_QUOTE)} {text}"
            case {"type": "object"}:
                members = self._members(schema, order=str.lower)
                written = [(f'{key} ":" {self._gemma_value(it, depth)}', often) for key, it, often in members]
                return '"{" ' + self._joined(written, '","') + ' "}"'
            case {"type": "array", **fields}:
                item = self._gemma_value(schema.child(fields.get("items")), depth)
                least, most = _bounds(fields, "Items")
                more = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}' * (most != 1)
                return '"[" "]"' if most == 0 else f'"[" ({item} {more}){"" if least else "?"} "]"'
        return self._json(self._standalone(schema))

    def _raw_string(self, schema: Schema, *marks: str) -> str:
        """A terminal for a string that is written without quotes or escapes, and so cannot hold `marks`."""
        from llguidance import regex_to_lark

        fields, conditions = self._checked(schema).fields, [without(*marks)]
        if "const" in fields:
            return quoted(fields["const"])
        if (bounds := _bounds(fields, "Length")) != (0, None):
            conditions.append(f"/(?s:.{{{bounds[0]},{'' if bounds[1] is None else bounds[1]}}})/")
        if isinstance(pattern := fields.get("pattern"), str):
            inner = re.sub(r"^\^|(?<!\\)\$$", "", pattern)
            if not LOOKAROUND_OR_ANCHOR.search(inner):
                before, after = not pattern.startswith("^"), pattern.endswith(inner)
                conditions.append(f"({ANYTHING * before} /({regex_to_lark(inner, 'dw')})/ {ANYTHING * after})")
            elif not self._lenient:
                raise InvalidRequestError(f"The pattern {pattern[:100]!r} cannot be enforced. Leave it or strict out.")
        return " & ".join(conditions)

    def _branches(self, schema: Schema) -> Iterable[Schema]:
        branches = schema.branches()
        self._num_nodes += len(branches)
        if self._num_nodes > MAX_NODES:
            raise InvalidRequestError(f"The functions' schemas have over {MAX_NODES:,} parts. Offer fewer tools.")
        if not branches:
            raise InvalidRequestError("A function's schema has an empty enum or anyOf, which no value can match.")
        return branches

    def _checked(self, schema: Schema) -> Schema:
        if not self._lenient and (found := [key for key in UNENFORCED if schema.fields.get(key)]):
            raise InvalidRequestError(f"{min(found)} cannot be enforced in this model's calls. Leave it or strict out.")
        return schema

    def _standalone(self, schema: Schema) -> Json:
        fields = schema.fields
        if b'"$ref"' not in msgspec.json.encode(fields):
            return fields
        return dict(moved(fields, "#/$defs/root")) | {"$defs": {"root": moved(schema.root, "#/$defs/root")}}

    def _json(self, schema: Any) -> str:
        fields = schema if isinstance(schema, dict) else {"allOf": [schema]}
        text = msgspec.json.encode(fields | {"x-guidance": self._guidance}).decode()
        self._num_bytes += len(text)
        if self._num_bytes > MAX_SCHEMA_BYTES:
            raise InvalidRequestError("The functions' schemas are too large to enforce. Offer fewer tools.")
        return self._lark.rule(f"%json {text}")


def _bounds(fields: Mapping[str, Any], of: str) -> tuple[int, int | None]:
    least, most = fields.get(f"min{of}", 0), fields.get(f"max{of}")
    if not isinstance(least, int) or not isinstance(most, int | None):
        raise InvalidRequestError(f"In a function's schema, min{of} and max{of} must be whole numbers.")
    return least, most
