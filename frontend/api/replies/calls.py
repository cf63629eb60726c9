"""Reading the tool calls in a reply, by the spellings of the model's family."""

from collections.abc import Mapping

from tercet.frontend.api.json_text import Json
from tercet.frontend.api.replies import arguments
from tercet.frontend.api.replies.pieces import Pieces
from tercet.frontend.api.replies.reader import MAX_NAME_LENGTH, Reader, Reading, texts_of
from tercet.frontend.api.replies.schemas import Schema
from tercet.frontend.api.replies.tagged import TaggedArguments
from tercet.frontend.inputs.chat.syntax import CallSyntax, Pattern, Slot, Spelling

OBJECT_KEYS = {"name", "arguments", "id", "type", "index", "call_id"}  # of a whole call in JSON


class CallReader:
    """`functions` has the schema of each offered function's parameters."""

    def __init__(self, reader: Reader, pieces: Pieces, syntax: CallSyntax, functions: Mapping[str, Json]) -> None:
        self._reader = reader
        self._pieces = pieces
        self._syntax = syntax
        self._functions = functions
        self._spellings = () if syntax.has_headers else syntax.spellings
        self.triggers = tuple(spelling.trigger for spelling in self._spellings if spelling.trigger)
        self.closers = tuple(tag for spelling in self._spellings for tag in _last_tags(spelling))
        self.tried_until = 0  # the end of the text that was read as a call, and was none
        self._tagged: TaggedArguments | None = None
        if not isinstance(syntax.arguments, str):
            self._tagged = TaggedArguments(reader, syntax.arguments, self.triggers, self.closers)

    def read(self, trigger: str) -> Reading[bool]:
        """Read the calls that begin here, or stay put."""
        reader = self._reader
        start = reader.at
        for spelling in self._spellings:
            if spelling.trigger != trigger or (yield from reader.match(spelling.opening)) is None:
                continue
            if (yield from self._calls(spelling)):
                return True
            reader.at = start
        return False

    def read_json_call(self, name: str) -> Reading[None]:
        self._pieces.open_call(name)
        yield from arguments.json_arguments(self._reader, self._pieces.add_arguments)
        self._pieces.close_call(is_whole=not (yield from self._key_after_end()))

    def _calls(self, spelling: Spelling) -> Reading[bool]:
        reader = self._reader
        end = None
        while (yield from self._call(spelling)):
            yield from reader.skip(spelling.separator or ())
            if not spelling.trigger:
                yield from reader.take(",")
            end = reader.at
        self.tried_until = max(self.tried_until, reader.at)
        if end is None:
            return False
        reader.at = len(reader.text) if reader.is_cut_here else end  # cut in the opening of another call
        yield from reader.skip(spelling.closing)
        yield from reader.skip_space()
        return True

    def _call(self, spelling: Spelling) -> Reading[bool]:
        reader = self._reader
        head, body, tail = _divided(spelling.call)
        slots = yield from reader.match(head)
        if slots is None:
            return False
        if body is Slot.OBJECT:
            if not (yield from self._object(spelling)):
                return False
            end = reader.at
            while tail and (yield from self._object(spelling)):  # some put several calls between one pair of tags
                end = reader.at
            reader.at = end
        elif not self._is_function(slots[Slot.NAME], spelling) or not (yield from self._arguments(slots[Slot.NAME])):
            return False
        yield from reader.skip(tail)
        return True

    def _arguments(self, name: str) -> Reading[bool]:
        """Read a call if arguments follow. That tells a function's name from a word in a sentence."""
        reader, pieces, notation = self._reader, self._pieces, self._syntax.arguments
        yield from reader.skip_space()
        char = yield from reader.peek()
        if self._tagged is not None and char != "{":
            if not (yield from self._tagged.begin_here()):
                return False
            pieces.open_call(name)
            is_whole = yield from self._tagged.read(pieces.add_arguments, Schema.of(self._functions.get(name)))
            pieces.close_call(is_whole)
        elif notation in ("python", "gemma"):
            if char != ("(" if notation == "python" else "{"):
                return False
            pieces.open_call(name)
            yield from arguments.literal_as_json(reader, pieces.add_arguments, keywords=True)
            pieces.close_call(is_whole=not (yield from self._key_after_end()))
        elif char in ("", "<", "{", '"', "[", "`"):
            yield from self.read_json_call(name)
        else:
            return False
        return True

    def _object(self, spelling: Spelling) -> Reading[bool]:
        """Read {"name": ..., "arguments": ...}. The arguments stream if the name is known by then."""
        reader, pieces = self._reader, self._pieces
        if not (yield from reader.take("{")):
            return False
        fields: dict[str, str] = {}
        is_open = False
        while key := (yield from self._key()):
            if key == "arguments" and not is_open and self._open(fields, spelling):
                is_open = True
                yield from arguments.json_arguments(reader, pieces.add_arguments)
            else:
                fields[key] = yield from arguments.whole_json(reader)
            if not (yield from reader.take(",")):
                break
        is_closed = yield from reader.take("}")
        # A brace too few or too many moves arguments out of their object, or into another.
        has_strays = bool(fields.keys() - OBJECT_KEYS) or (yield from self._key_after_end())
        if not is_open:
            if not is_closed or has_strays or not self._open(fields, spelling):
                return False
            pieces.add_arguments(arguments.unquoted_arguments(fields.get("arguments", "")))
        lacks_inner_brace = not is_closed and not reader.is_cut_here and pieces.ends_in_inner_object
        pieces.close_call(is_whole=not has_strays and not lacks_inner_brace)
        return True

    def _key(self) -> Reading[str | None]:
        reader = self._reader
        if not (yield from reader.ahead(reader.take('"'))):
            return None
        key = arguments.json_string((yield from arguments.whole_json(reader)))
        if not (yield from reader.take(":")):
            return None
        return "arguments" if key == "parameters" else key

    def _key_after_end(self) -> Reading[bool]:
        """Whether another argument follows the bracket that seemed to end them."""
        reader = self._reader
        start, ran_out = reader.at, reader.ran_out
        while (yield from reader.take_any(("}", "]", ")"))):
            pass
        is_key = False
        if (yield from reader.take(",")):
            key = yield from reader.take_until(":=,({[<", MAX_NAME_LENGTH)
            is_key = len(key.split()) == 1 and (yield from reader.peek()) in (":", "=")
        reader.at, reader.ran_out = start, ran_out
        return is_key

    def _open(self, fields: dict[str, str], spelling: Spelling) -> bool:
        name = arguments.json_string(fields.get("name", ""))
        if not name or not self._is_function(name, spelling):
            return False
        self._pieces.open_call(name)
        return True

    def _is_function(self, name: str, spelling: Spelling) -> bool:
        """Without its first tag, only a known name tells a call from an answer that looks like one."""
        return name in self._functions or (bool(spelling.trigger) and not spelling.is_slip)


def _divided(call: Pattern) -> tuple[Pattern, Slot, Pattern]:
    """A call's pattern before its arguments, their slot, and the pattern after them."""
    body = Slot.OBJECT if Slot.OBJECT in call else Slot.ARGUMENTS
    return call[: call.index(body)], body, call[call.index(body) + 1 :]


def _last_tags(spelling: Spelling) -> list[str]:
    tail = _divided(spelling.call)[2]
    return [text for text in texts_of((*tail, *spelling.closing)) if text.startswith("<")]
