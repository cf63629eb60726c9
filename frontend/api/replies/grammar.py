"""Grammars under which a model can write only valid calls, in its own syntax."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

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
PYTHON_WORDS = {"boolean": '"True" | "False"', "null": '"None"'}
# How a reply begins that is a call without any tag.
BARE_PYTHON_CALL = r"/\s*\[(?s:.*)/"
BARE_JSON_CALL = r"/\s*(\[\s*)?\{(?s:.*)/"


class Member(NamedTuple):
    """Of an object."""

    key: str  # as an expression of the grammar
    schema: Schema
    often: str  # Lark's sign for how often it comes: nothing, ? or *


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
        self._syntax = syntax
        self._functions = functions
        self._parallel = parallel
        self._lenient = lenient
        self._guidance = layout | {"lenient": lenient}
        self._lark = LarkWriter(added_tokens)
        self._gemma_rules: dict[tuple[int, bytes], str] = {}  # by the schema's root and text
        self._num_nodes = 0
        self._num_bytes = 0

    def only_calls(self) -> str:
        return self._lark.grammar(self._forced())

    def calls_or_answer(self, schema: Any, reasoning: ReasoningSyntax | None) -> str:
        opening = ""
        if reasoning and reasoning.answer_start:
            opening = f"({self._lark.literal(reasoning.answer_start)})?"
        return self._lark.grammar(f"{self._forced()} | {opening} {self._json(schema)}")

    def text_with_calls(self, reasoning: ReasoningSyntax | None) -> str:
        """Any text, in which whatever begins as a call is a valid one."""
        lark = self._lark
        triggered = [spelling for spelling in self._syntax.spellings if spelling.trigger]
        bare = [self._calls(spelling) for spelling in self._syntax.spellings if not spelling.trigger]
        text = without(*dict.fromkeys(spelling.trigger for spelling in triggered))
        if bare:
            beginning = BARE_PYTHON_CALL if self._syntax.arguments == "python" else BARE_JSON_CALL
            text += f" & ~{beginning}"

        marked = [self._calls(spelling, text) for spelling in triggered]
        if reasoning is not None:
            for mark in (reasoning.answer_start, *reasoning.framing):
                if mark:
                    marked.append(lark.until(text, mark))
        free = lark.terminal(text)
        if marked:
            free = f"{either(marked)}* {free}"
        return lark.grammar(either([free, *bare]))

    def _forced(self) -> str:
        spellings = self._syntax.spellings[: self._syntax.num_forced]
        space = self._pattern(("",), {})
        return f"{space} {either(map(self._calls, spellings))}"

    def _calls(self, spelling: Spelling, text_before: str | None = None) -> str:
        """One call or more. With `text_before`, a terminal, a text leads up to the trigger."""
        opening = spelling.opening
        call = self._call(spelling.call)
        if text_before is None:
            first = f"{self._pattern(opening, {})} {call}"
        elif opening:
            rest = f"{self._pattern(opening[1:], {})} {call}"
            first = f"{self._lark.until(text_before, spelling.trigger)} {rest}"
        else:
            rest = self._call(spelling.call[1:])
            first = f"{self._lark.until(text_before, spelling.trigger)} {rest}"

        # Calls that each have their own trigger follow one another as they follow any text.
        follows_as_text = text_before is not None and not opening
        more = ""
        if self._parallel and spelling.separator is not None and not follows_as_text:
            more = f"({self._pattern(spelling.separator, {})} {call})*"
        return self._lark.rule(f"{first} {more} {self._pattern(spelling.closing, {})}")

    def _call(self, pattern: Pattern) -> str:
        if Slot.OBJECT in pattern:
            slots = {Slot.OBJECT: self._json(self._any_call())}
            return self._lark.rule(self._pattern(pattern, slots))
        options = []
        for name, parameters in self._functions.items():
            slots = {Slot.NAME: quoted(name), Slot.ARGUMENTS: self._arguments(parameters)}
            options.append(self._pattern(pattern, slots | NUMBERS))
        return self._lark.rule(either(options))

    def _any_call(self) -> Json:
        """The schema of an object that holds a function's name and its arguments."""
        calls = []
        definitions = {}
        for place, (name, schema) in enumerate(self._functions.items()):
            reference = f"#/$defs/{place}"
            properties = {"name": {"const": name}, self._syntax.arguments_key: {"$ref": reference}}
            calls.append(NO_PARAMETERS | {"properties": properties, "required": list(properties)})
            definitions[str(place)] = moved(schema, reference)
        return {"anyOf": calls, "$defs": definitions}

    def _pattern(self, pattern: Pattern, slots: Mapping[Slot, str]) -> str:
        return " ".join(self._pattern_part(part, slots) for part in pattern)

    def _pattern_part(self, part: str | Slot | Maybe, slots: Mapping[Slot, str]) -> str:
        if isinstance(part, Slot):
            return slots[part]
        if isinstance(part, Maybe):
            return either(map(self._lark.literal, part.texts)) + "?"
        if part.strip():
            return self._lark.literal(part)
        if part:  # a model may leave out space
            return f"{quoted(part)}?"
        return r"/[ \n]/?"

    def _arguments(self, parameters: Json) -> str:
        notation = self._syntax.arguments
        schema = Schema.of(parameters)
        if notation == "json":
            return self._json(parameters)
        if notation == "gemma":
            return self._gemma_value(schema, 0)
        options = []
        for branch in self._branches(schema):
            if notation == "python":
                options.append(self._python_arguments(branch))
            else:
                options.append(self._tagged_arguments(notation, branch))
        return self._lark.rule(either(options))

    def _members(self, schema: Schema, is_sorted: bool = False) -> Iterator[Member]:
        fields = self._checked(schema).fields
        properties = fields.get("properties") or {}
        required = fields.get("required") or []
        if not isinstance(properties, dict) or not isinstance(required, list):
            raise InvalidRequestError("In a function's schema, properties must be an object, and required a list.")
        names = list(dict.fromkeys([*properties, *map(str, required)]))
        if is_sorted:
            names.sort(key=str.lower)
        for name in names:
            member = schema.member(name)
            if member.node is not False:
                yield Member(quoted(name), member, "" if name in required else "?")
        others = fields.get("additionalProperties")
        if not properties and others is not False:
            yield Member(ANY_KEY, schema.child(others), "*")

    def _joined(self, members: list[tuple[str, str]], separator: str) -> str:
        """The members in order, with the separator only between those that are there."""
        # Rules for the members from some place on.
        after_another = '""'
        as_first = '""'
        for expression, often in reversed(members):
            member = self._lark.rule(expression)
            later = after_another
            after_another = self._lark.rule(f"({separator} {member}){often} {later}")
            if often == "*":
                as_first = self._lark.rule(f"{member} {after_another} | {as_first}")
            elif often == "?":
                as_first = self._lark.rule(f"{member} {later} | {as_first}")
            else:
                as_first = self._lark.rule(f"{member} {later}")
        return as_first

    def _tagged_arguments(self, pattern: Pattern, schema: Schema) -> str:
        members = [(self._tagged(pattern, member), member.often) for member in self._members(schema)]
        return self._joined(members, "")

    def _tagged(self, pattern: Pattern, member: Member) -> str:
        at = pattern.index(Slot.VALUE)
        head, after = pattern[:at], pattern[at + 1 :]
        line_end = ""
        if head[-1] == "\n":  # the value stands on lines of its own
            line_end = "\n"
            head, after = head[:-1], after[1:]
        closer, tail = after[0], after[1:]
        assert isinstance(closer, str)
        # Where no tag tells the type, a value without one in its schema is read as a string.
        untyped = ALL_TYPES if Slot.TYPE in head or Slot.IS_STRING in head else ("string",)

        options = []
        for branch in self._branches(member.schema):
            for kind in _types(branch, untyped):
                if kind == "string":
                    text = self._raw_string(branch, closer, str(head[0]))
                    value = self._lark.until(text, line_end + closer)
                else:
                    typed = self._json(self._standalone(_with_type(branch, kind)))
                    value = f"{typed} {self._lark.literal(line_end + closer)}"
                slots = {slot: quoted(word) for slot, word in type_slots(str(kind)).items()}
                slots[Slot.KEY] = member.key
                options.append(f"{self._pattern(head, slots)} {self._lark.literal(line_end)} {value}")
        return f"{either(options)} {self._pattern(tail, {})}"

    def _python_arguments(self, schema: Schema) -> str:
        members = []
        for member in self._members(schema):
            value = either(map(self._python_value, self._branches(member.schema)))
            members.append((f'{member.key} "=" {value}', member.often))
        comma = self._pattern((",", " "), {})
        return f'"(" {self._joined(members, comma)} ")"'

    def _python_value(self, branch: Schema) -> str:
        if "const" in branch.fields:
            return quoted(python_text(branch.fields["const"]))
        if words := PYTHON_WORDS.get(str(branch.fields.get("type"))):
            return words
        return self._json(self._standalone(branch))

    def _gemma_value(self, schema: Schema, depth: int) -> str:
        identity = id(schema.root), msgspec.json.encode(schema.node)
        if identity in self._gemma_rules:
            return self._gemma_rules[identity]
        if depth > MAX_NESTING:
            raise InvalidRequestError(f"A function's schema nests over {MAX_NESTING} levels.")
        name = f"value_{len(self._gemma_rules)}"
        self._gemma_rules[identity] = name  # before its body, which may refer to it
        options = []
        for branch in self._branches(schema):
            for kind in _types(branch, ALL_TYPES):
                options.append(self._gemma_typed(_with_type(branch, kind), depth + 1))
        self._lark.define(name, either(options))
        return name

    def _gemma_typed(self, schema: Schema, depth: int) -> str:
        quote = self._lark.literal(GEMMA_QUOTE)
        match self._checked(schema).fields:
            case {"const": value}:
                # Only the quotes are tags. What stands between them is the caller's text.
                return f" {quote} ".join(map(quoted, gemma_text(value).split(GEMMA_QUOTE)))
            case {"type": "string"}:
                text = self._lark.until(self._raw_string(schema, GEMMA_QUOTE), GEMMA_QUOTE)
                return f"{quote} {text}"
            case {"type": "object"}:
                return self._gemma_object(schema, depth)
            case {"type": "array"}:
                return self._gemma_array(schema, depth)
        return self._json(self._standalone(schema))

    def _gemma_object(self, schema: Schema, depth: int) -> str:
        members = []
        for member in self._members(schema, is_sorted=True):
            value = self._gemma_value(member.schema, depth)
            members.append((f'{member.key} ":" {value}', member.often))
        return '"{" ' + self._joined(members, '","') + ' "}"'

    def _gemma_array(self, schema: Schema, depth: int) -> str:
        item = self._gemma_value(schema.child(schema.fields.get("items")), depth)
        least, most = _bounds(schema.fields, "Items")
        if most == 0:
            return '"[" "]"'
        more = ""
        if most != 1:
            most_more = None if most is None else most - 1
            more = f'("," {item}){_times(max(least - 1, 0), most_more)}'
        often = "" if least else "?"
        return f'"[" ({item} {more}){often} "]"'

    def _raw_string(self, schema: Schema, *marks: str) -> str:
        """A terminal for a string without quotes or escapes, which therefore cannot hold `marks`."""
        fields = self._checked(schema).fields
        if "const" in fields:
            return quoted(fields["const"])
        conditions = [without(*marks)]
        least, most = _bounds(fields, "Length")
        if least or most is not None:
            conditions.append(f"/(?s:.{_times(least, most)})/")
        pattern = fields.get("pattern")
        if isinstance(pattern, str):
            if terminal := _texts_that_match(pattern):
                conditions.append(terminal)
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
        definitions = {"root": moved(schema.root, "#/$defs/root")}
        return dict(moved(fields, "#/$defs/root")) | {"$defs": definitions}

    def _json(self, schema: Any) -> str:
        fields = schema if isinstance(schema, dict) else {"allOf": [schema]}
        text = msgspec.json.encode(fields | {"x-guidance": self._guidance}).decode()
        self._num_bytes += len(text)
        if self._num_bytes > MAX_SCHEMA_BYTES:
            raise InvalidRequestError("The functions' schemas are too large to enforce. Offer fewer tools.")
        return self._lark.rule(f"%json {text}")


def _types(branch: Schema, untyped: tuple[str, ...]) -> tuple[Any, ...]:
    kind = branch.fields.get("type")
    return (kind,) if kind else untyped


def _with_type(branch: Schema, kind: Any) -> Schema:
    return branch.child(branch.fields | {"type": kind})


def _texts_that_match(pattern: str) -> str | None:
    """A terminal for a schema's `pattern`, which may match anywhere. None if Lark cannot say it."""
    from llguidance import regex_to_lark

    inner = re.sub(r"^\^|(?<!\\)\$$", "", pattern)
    if LOOKAROUND_OR_ANCHOR.search(inner):
        return None
    before = "" if pattern.startswith("^") else ANYTHING
    after = ANYTHING if pattern.endswith(inner) else ""
    return f"({before} /({regex_to_lark(inner, 'dw')})/ {after})"


def _times(least: int, most: int | None) -> str:
    if most is None:
        return f"{{{least},}}"
    return f"{{{least},{most}}}"


def _bounds(fields: Mapping[str, Any], of: str) -> tuple[int, int | None]:
    least = fields.get(f"min{of}", 0)
    most = fields.get(f"max{of}")
    if not isinstance(least, int) or not isinstance(most, int | None):
        raise InvalidRequestError(f"In a function's schema, min{of} and max{of} must be whole numbers.")
    return least, most
