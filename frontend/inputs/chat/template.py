"""A chat template, what it can write, and fitting a conversation to it.

A template is a program that may refuse a conversation, or leave parts of it out in silence. Only running it shows
which. So a sample conversation shows how it wants fields spelled, and a request's own conversation is tried with a mark
in place of each text, and repaired until every mark comes out.
"""

import contextlib
import functools
import hashlib
import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

from msgspec.structs import replace

from tercet.checkpoints.tokenizer import first_line
from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.inputs.chat import repairs
from tercet.frontend.inputs.chat.conversation import ImagePart, Messages, ToolCall, Turn, read_turns
from tercet.frontend.inputs.chat.reasoning import EFFORTS, NO_EFFORT, nearest_effort, with_thinking_switch
from tercet.frontend.inputs.chat.repairs import REPAIRS, ChatHistory, Repair, repaired
from tercet.frontend.inputs.chat.shield import Shield
from tercet.frontend.inputs.chat.syntax import (
    CALL_SYNTAXES,
    REASONING_SYNTAXES,
    THINK,
    CallSyntax,
    CallSyntaxChoice,
    Spelling,
    marks_of,
    write_calls,
)
from tercet.frontend.inputs.markers import unbroken
from tercet.frontend.inputs.tokenizer import TextEncoder

MARK = re.compile(r"mark(\d+)end", re.IGNORECASE)
READS_REASONING = re.compile(r"""reasoning_content|[.'"](reasoning|thinking)\b""")  # a message's field
QUESTION, FUNCTION, UNCALLED, KEY, RESULT = (f"mark{number}end" for number in range(5))
SAMPLE_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": []}
SAMPLE_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": SAMPLE_PARAMETERS}}
    for name in (FUNCTION, UNCALLED)
]
SAMPLE_TURNS = [
    Turn("user", [QUESTION]),
    Turn("assistant", [""], [ToolCall(FUNCTION, {KEY: 1}, f'{{"{KEY}": 1}}', {"id": "call_1", "type": "function"})]),
    Turn("tool", [RESULT], fields={"tool_call_id": "call_1"}),
]
IdStyle = Literal["given", "nine_characters", "with_name"]  # the last two are Mistral's and Kimi's


class FieldStyle(NamedTuple):
    """How a template wants the fields of a message."""

    content_as_parts: bool = False
    tools_as_list: bool = False  # even if there are none
    arguments_as_text: bool = False
    null_content: bool = False  # for a turn that has only calls
    ids: IdStyle = "given"


class ChatTemplate:
    def __init__(self, encoder: TextEncoder, text: str, call_syntax: CallSyntaxChoice | None) -> None:
        """`call_syntax` is the one in which calls will be read out of the reply, if they will."""
        self.text = text
        self._tokenizer = tokenizer = encoder.tokenizer
        self._reserved = inspect.signature(tokenizer.apply_chat_template).parameters.keys()
        self.reasoning = next((it for it in REASONING_SYNTAXES.values() if any(s in text for s in it.signs)), None)

        question = ChatHistory(SAMPLE_TURNS[:1], SAMPLE_TOOLS, CALL_SYNTAXES["hermes"])
        styles = itertools.starmap(FieldStyle, itertools.product((False, True), repeat=2))
        toolless = replace(question, tools=())
        self._style = next((style for style in styles if QUESTION in self._try(toolless, style)), FieldStyle())
        writes_tools = UNCALLED in self._try(question, self._style)
        written_call = self._learn_style(replace(question, turns=SAMPLE_TURNS))

        named = None if call_syntax is None or call_syntax == "auto" else CALL_SYNTAXES[call_syntax]
        own = _recognise([named] if named else list(CALL_SYNTAXES.values()), written_call, text) or named
        if own is None and writes_tools and not written_call:
            own = _by_special_token(tokenizer)
        self.calls = own or CALL_SYNTAXES["hermes"]
        if own is None and call_syntax is not None:  # its calls could not be read, so the model is asked for others
            writes_tools, written_call = False, ""

        knows_results = writes_tools or written_call or (own and re.search(r"""['"]tool['"]""", text))
        needed = {
            repairs.developer_as_system: "developer" not in text,
            repairs.tools_as_text: not writes_tools,
            repairs.calls_as_text: not written_call,
            repairs.results_as_text: not knows_results,
            repairs.complete_turns: not knows_results or self._style.ids != "given",
        }
        self._always = frozenset(repair for repair, is_needed in needed.items() if is_needed)
        self._markers = encoder.markers
        self._shield = Shield(self._markers, text, self._reply_marks())

    def render(
        self,
        messages: Messages,
        tools: Sequence[Any],
        image_token: str | None,
        variables: Mapping[str, Any],
        split_special_tokens: bool = True,
        **options: Any,
    ) -> tuple[str, list[Any]]:
        """The prompt and its images. `options` are those of transformers' `apply_chat_template`.

        With `split_special_tokens`, each marker that came from the caller has a break in it.
        """
        if options["add_generation_prompt"] and options["continue_final_message"]:
            raise InvalidRequestError("Only one of continue_final_message and add_generation_prompt may be true.")
        if taken := variables.keys() & self._reserved:
            raise InvalidRequestError(f"chat_template_kwargs may not set {min(taken)}.")
        if options["documents"] and "documents" not in self.text:
            raise InvalidRequestError("The chat template has no place for documents. Put them in a message.")
        variables = self._with_thinking(variables)
        turns = read_turns(messages, self.text)
        if split_special_tokens:
            try:
                turns = list(map(self._shield.turn, turns))
                tools = self._shield.tools(tools)
                options["documents"] = self._shield.value(options["documents"])
                variables = {name: self._shield.value(value) for name, value in variables.items()}
            except RecursionError:
                raise InvalidRequestError("A value in the messages or the tools is nested too deeply.") from None

        def apply(conversation: ChatHistory) -> str:
            return self._markers.settled(self._apply(conversation, self._style, image_token, **options, **variables))

        given = ChatHistory(turns, tools, self.calls)
        if variables.get("enable_thinking") is not False and not READS_REASONING.search(self.text):
            given.reasoning = self.reasoning
        if not tools and all(turn.role in ("user", "assistant") and not turn.calls for turn in given.turns):
            with contextlib.suppress(Exception):  # a template that drops such turns means to
                return apply(given), _images(given.turns)
        conversation = repaired(given, self._find_repairs(given, apply, image_token))
        try:
            return apply(conversation), _images(conversation.turns)
        except Exception as error:  # a template may raise anything
            cause = unbroken(first_line(error))
            raise InvalidRequestError(f"The chat template refused the messages: {cause}") from None

    def _with_thinking(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The variables, with the switch for thinking and its effort as this template takes them."""
        variables = with_thinking_switch(given)
        if "enable_thinking" in variables and "enable_thinking" not in self.text:  # DeepSeek's and Kimi's name for it
            variables.setdefault("thinking", variables["enable_thinking"])
        effort = variables.get("reasoning_effort")
        if variables.get("enable_thinking") is False and self._no_effort:
            variables["reasoning_effort"] = self._no_effort
        elif effort in EFFORTS:
            variables["reasoning_effort"] = nearest_effort(effort, self._efforts)
        elif effort in NO_EFFORT:
            if re.search(r"enable_thinking|\bthinking is\b", self.text):
                del variables["reasoning_effort"]
            else:  # gpt-oss always reasons
                variables["reasoning_effort"] = nearest_effort("low", self._efforts)
        return variables

    @functools.cached_property
    def _no_effort(self) -> str | None:
        """The effort that turns thinking off, if the template names one."""
        if "reasoning_effort" not in self.text:
            return None
        named = (word for word in NO_EFFORT if re.search(f"['\"]{word}['\"]", self.text))
        return next(filter(self._takes, named), None)

    @functools.cached_property
    def _efforts(self) -> list[str]:
        return list(filter(self._takes, EFFORTS))

    def _takes(self, effort: str) -> bool:
        question = ChatHistory(SAMPLE_TURNS[:1], (), self.calls)
        return bool(self._try(question, self._style, reasoning_effort=effort, enable_thinking=True, thinking=True))

    def _reply_marks(self) -> list[str]:
        reasoning = self.reasoning or THINK
        if reasoning.framing:  # the same tokens divide its turns, and no reply's content holds them
            return []
        return [reasoning.start, reasoning.end, *marks_of(self.calls.spellings, self.calls.arguments)]

    def _find_repairs(
        self, given: ChatHistory, apply: Callable[[ChatHistory], str], image_token: str | None
    ) -> frozenset[Repair]:
        """Add repairs until the template writes everything, and then take back those that it does not need."""
        marked, owners = _marked(given)
        results = (part for turn in given.turns if turn.role == "tool" for part in turn.parts)
        has_result_images = any(isinstance(part, ImagePart) for part in results)
        images_due = len(_images(given.turns)) if has_result_images and image_token else 0
        tool_name = _name_of(given.tools[-1]) if given.tools else ""
        tried: list[tuple[ChatHistory, list[int] | None]] = []

        def lost(chosen: frozenset[Repair]) -> list[int] | None:
            """The places of the turns that are not written whole, or None if the template raises or loses more."""
            conversation = repaired(marked, chosen)
            for earlier, result in tried:  # most repairs find nothing to change
                if earlier == conversation:
                    return result
            result = None
            with contextlib.suppress(Exception):
                text = apply(conversation)
                if text.count(image_token or "") >= images_due and tool_name in text:
                    result = _lost_turns(text, owners, given.turns)
            tried.append((conversation, result))
            return result

        optional = [repair for repair in REPAIRS if repair not in self._always]
        for count in range(len(optional) + 1):
            if lost(chosen := self._always.union(optional[:count])) == []:
                for repair in reversed(optional[:count]):
                    if lost(chosen - {repair}) == []:
                        chosen -= {repair}
                return chosen
        for place in lost(self._always) or ():
            if (turn := given.turns[place]).role not in ("user", "assistant") or turn.calls:
                raise InvalidRequestError(
                    f"The chat template leaves out messages[{place}], which has the role {unbroken(turn.role)[:64]!r}, "
                    "however it is written."
                )
        return self._always

    def _learn_style(self, sample: ChatHistory) -> str:
        """Find the style in which the template writes a call. Returns what follows the question, or nothing."""
        as_python = ""
        for ids, null_content, as_text in itertools.product(get_args(IdStyle), (False, True), (False, True)):
            style = self._style._replace(ids=ids, null_content=null_content, arguments_as_text=as_text)
            written = self._try(sample, style).rpartition(QUESTION)[2]
            if FUNCTION in written.partition(KEY)[0] and KEY in written:
                if f"{{'{KEY}'" not in written:  # or else it has printed a Python dict where JSON belongs
                    self._style = style
                    return written
                as_python = written
        return as_python

    def _try(self, conversation: ChatHistory, style: FieldStyle, **variables: Any) -> str:
        try:
            return self._apply(conversation, style, None, add_generation_prompt=True, **variables)
        except Exception:
            return ""

    def _apply(self, conversation: ChatHistory, style: FieldStyle, image_token: str | None, /, **options: Any) -> str:
        messages = list(_spelled(conversation.turns, style, image_token))
        tools = list(conversation.tools) if conversation.tools or style.tools_as_list else None
        apply = self._tokenizer.apply_chat_template
        return str(apply(messages, tools, chat_template=self.text, tokenize=False, **options))


def without_template(messages: Messages) -> tuple[str, list[Any]] | None:
    """The text and the images of a chat that is one user message."""
    first, *others = read_turns(messages, "")
    if others or first.role != "user" or first.calls:
        return None
    return _text(first), _images([first])


def _recognise(candidates: list[CallSyntax], written_call: str, template: str) -> CallSyntax | None:
    """The syntax of the sample call, with its spelling first. Failing that, one whose signs are in the template."""
    shown = "".join(written_call.split())
    matches = []
    for syntax in candidates:
        for spelling in syntax.spellings:
            if found := re.search(_sample_pattern(syntax, spelling), shown):
                ordered = (spelling, *(other for other in syntax.spellings if other is not spelling))
                matches.append((bool(spelling.trigger), len(found[0]), replace(syntax, spellings=ordered)))
    is_marked, _, best = max(matches, key=lambda match: match[:2], default=(False, 0, None))
    if is_marked or (written_call and not matches):
        return best
    for syntax in candidates:  # a bare call in the history may be of a model that is asked for a marked one
        if all(sign in template for sign in syntax.signs) and (syntax.spellings[0].trigger or not written_call):
            return syntax
    return best


def _sample_pattern(syntax: CallSyntax, spelling: Spelling) -> str:
    """A regex for the sample call up to its first argument's name, without space, and with any id."""
    text = write_calls(replace(syntax, spellings=(spelling,)), [(FUNCTION, {KEY: 1})])
    pattern = re.escape("".join(text[: text.index(KEY)].split()))
    pattern = re.sub(r"(?<!mark)0+", r"\\w+", pattern).replace("<\\|message", ".{0,20}<\\|message")
    return pattern.replace(f'"{syntax.arguments_key}"', '"(arguments|parameters)"')


def _by_special_token(tokenizer: Any) -> CallSyntax | None:
    added = tokenizer.get_added_vocab()
    known = (syntax for syntax in CALL_SYNTAXES.values() if syntax.arguments in ("json", "python"))
    return next((syntax for syntax in known if syntax.spellings[0].trigger in added), None)


def _name_of(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}} if name.isidentifier() and name.isascii():  # no template escapes these
            return name
    return ""


def _marked(conversation: ChatHistory) -> tuple[ChatHistory, list[int]]:
    """The conversation with a numbered mark for each text, and for each mark the place of its turn."""
    owners: list[int] = []

    def mark(place: int) -> str:
        owners.append(place)
        return f"mark{len(owners) - 1}end"

    def marked_call(call: ToolCall, place: int) -> ToolCall:
        name, value = mark(place), mark(place)
        if isinstance(call.arguments, Mapping):
            return ToolCall(name, {"key": value}, f'{{"key": "{value}"}}', call.given)
        return ToolCall(name, value, value, call.given)

    turns = []
    for place, turn in enumerate(conversation.turns):
        parts = [mark(place) if isinstance(part, str) and part.strip() else part for part in turn.parts]
        turns.append(replace(turn, parts=parts, calls=[marked_call(call, place) for call in turn.calls]))
    return replace(conversation, turns=turns), owners


def _lost_turns(text: str, owners: list[int], turns: list[Turn]) -> list[int]:
    """The turns with a mark that `text` lacks, and those whose words come only after their calls' results."""
    positions: dict[int, int] = {}
    for found in MARK.finditer(text):
        positions[int(found[1])] = found.start()  # the last, as a text of tools may hold what looks like a mark
    if lost := [place for number, place in enumerate(owners) if number not in positions]:
        return lost
    firsts = {place: positions[number] for number, place in reversed(list(enumerate(owners)))}
    return [
        place for place, turn in enumerate(turns) if turn.calls and firsts[place] > firsts.get(place + 1, len(text))
    ]


def _spelled(turns: list[Turn], style: FieldStyle, image_token: str | None) -> Iterator[dict[str, Any]]:
    ids: dict[Any, str] = {}  # by the one that was given
    numbers = itertools.count()
    for turn in turns:
        message = {"role": turn.role, "content": _content(turn, style, image_token), **turn.fields}
        calls = [_spelled_call(call, style) for call in turn.calls]
        if style.ids != "given":
            for call in calls:
                new = f"functions.{call['function']['name']}:{next(numbers)}"
                ids[call.get("id")] = call["id"] = new if style.ids == "with_name" else _nine_characters(new)
            if turn.role == "tool":
                given = message.get("tool_call_id")
                message["tool_call_id"] = ids.get(given) or _nine_characters(str(given))
        yield message | {"tool_calls": calls} if calls else message


def _spelled_call(call: ToolCall, style: FieldStyle) -> dict[str, Any]:
    arguments = call.arguments_text if style.arguments_as_text else call.arguments
    return {**call.given, "function": {"name": call.name, "arguments": arguments}}


def _nine_characters(text: str) -> str:
    return hashlib.sha256(unbroken(text).encode(errors="replace")).hexdigest()[:9]


def _content(turn: Turn, style: FieldStyle, image_token: str | None) -> str | list[dict[str, str]] | None:
    if style.null_content and turn.calls and not turn.has_content:
        return None
    if image_token is None:
        return [{"type": "text", "text": _text(turn)}] if style.content_as_parts else _text(turn)
    if turn.role == "tool" and not style.content_as_parts and all(isinstance(part, str) for part in turn.parts):
        return _untyped(_text(turn), image_token)  # even templates for images may take a result only as text
    return [
        {"type": "text", "text": _untyped(part, image_token)} if isinstance(part, str) else {"type": "image"}
        for part in turn.parts
    ]


def _untyped(text: str, image_token: str) -> str:
    """Even without split_special_tokens, a typed image token is no picture's place. A word joiner shows as nothing."""
    return text.replace(image_token, image_token[0] + "\u2060" + image_token[1:])


def _text(turn: Turn) -> str:
    return "\n".join(part for part in turn.parts if isinstance(part, str))


def _images(turns: list[Turn]) -> list[Any]:
    return [part.source for turn in turns for part in turn.parts if isinstance(part, ImagePart)]
