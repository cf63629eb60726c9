"""Keeping callers' text as text on its way through a chat template, so that only the template writes control tokens."""

import contextlib
import hashlib
import inspect
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from tercet.frontend.inputs.chat.conversation import ImagePart, ToolCall, Turn
from tercet.frontend.inputs.markers import Markers, broken

ROLES = ("system", "developer", "user", "assistant", "tool")
REMOVAL = re.compile(r"""replace\(\s*(['"])([^'"\\]+)\1\s*,\s*(?:''|"")\s*\)""")  # as of SmolLM3's /think
CLOSING = "|｜>]"
REMEMBERED_TOOL_LISTS = 32


class Shield:
    """Puts a break in whatever could become a marker, alone or with what the template writes around it."""

    def __init__(self, markers: Markers, template: str, reply_marks: Iterable[str] = ()) -> None:
        """`reply_marks` are the texts with which the model sets off its reasoning and its calls."""
        self._markers = markers
        self._plain_tools: deque[bytes] = deque(maxlen=REMEMBERED_TOOL_LISTS)  # their digests
        self._removed = {found[2] for found in REMOVAL.finditer(template)}
        self._completion = _completion_pattern(markers.texts, template)
        marks = "\0".join(reply_marks)
        own = [marker for marker in markers.texts if marker in marks or marker in markers.markup]
        own.sort(key=len, reverse=True)
        self._own_marker = re.compile(f"({'|'.join(map(re.escape, own))})") if own else None

    def text(self, text: str) -> str:
        for removed in self._removed:
            if removed in text:  # what is left of the text may join to a marker
                text = self._markers.break_every_opening(text)
                break
        if self._completion and self._completion.match(text):
            text = broken(text)
        return self._markers.as_text(text)

    def value(self, value: Any) -> Any:
        """Every text in a JSON value, and every key."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, Mapping):
            return {self.value(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if isinstance(value, tuple):
            return tuple(self.value(item) for item in value)
        return value

    def tools(self, tools: Sequence[Any]) -> Sequence[Any]:
        """An agent sends the same tools with every turn, so those that needed no break are remembered."""
        if not tools:
            return tools
        try:
            digest = hashlib.sha256(msgspec.msgpack.encode(tools)).digest()
        except (TypeError, ValueError, OverflowError):  # they are not JSON, as Python's functions are not
            return list(map(self._tool, tools))
        if digest in self._plain_tools.copy():  # another thread may add to it
            return tools
        shielded = list(map(self._tool, tools))
        if shielded == tools:
            self._plain_tools.append(digest)
        return shielded

    def _tool(self, tool: Any) -> Any:
        if inspect.isfunction(tool) or inspect.ismethod(tool):
            from transformers.utils import get_json_schema

            with contextlib.suppress(Exception):  # rendering meets the same fault, and reports it
                tool = get_json_schema(tool)
        return self.value(tool)

    def turn(self, turn: Turn) -> Turn:
        role = turn.role if turn.role in ROLES else self.text(turn.role)
        shielded = self._reply if turn.role == "assistant" else self.text
        parts: list[str | ImagePart] = [shielded(part) if isinstance(part, str) else part for part in turn.parts]
        return Turn(role, parts, list(map(self._call, turn.calls)), self.value(turn.fields))

    def _call(self, call: ToolCall) -> ToolCall:
        name, text = self.text(call.name), self.text(call.arguments_text)
        return ToolCall(name, self.value(call.arguments), text, self.value(call.given))

    def _reply(self, text: str) -> str:
        """A client may send a reply back with its reasoning and calls still in it. Their markers divide no turns."""
        if self._own_marker is None:
            return self.text(text)
        pieces = self._own_marker.split(text)  # texts, with a marker between each two
        pieces[::2] = map(self.text, pieces[::2])
        return "".join(pieces)


def _completion_pattern(markers: list[str], template: str) -> re.Pattern[str] | None:
    """Matches a text that goes on with a marker which the template begins, as in '<' ~ key ~ '>'."""
    openings = {marker[:size] for marker in markers for size in (1, 2, 3) if size < len(marker)}
    left_open = [it for it in openings if re.search(re.escape(it) + r"""(['"]\s*[~+]|\{\{)""", template)]
    rests = set()
    for opening in left_open:
        for marker in markers:
            if marker.startswith(opening) and (name := marker.removeprefix(opening).rstrip(CLOSING)):
                rests.add(re.sub(r"[0-9]+", "[0-9]+", re.escape(name)))
    if not rests:
        return None
    return re.compile(rf"\s*(?:{'|'.join(sorted(rests))})(?:[{re.escape(CLOSING)}]|\s*\Z)")
