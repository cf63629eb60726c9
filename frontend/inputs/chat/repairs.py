"""The ways in which a conversation can be changed, without losing any of it, until a template takes it.

A repair looks only at a conversation's shape, never at its words, and changes only the turns that it must. So a trial
on marks stands for the real thing, and the prompt of a conversation that grows keeps its beginning.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.inputs.chat.conversation import REASONING_KEYS, ImagePart, ToolCall, Turn
from tercet.frontend.inputs.chat.syntax import CallSyntax, ReasoningSyntax, write_calls

T = TypeVar("T")
K = TypeVar("K")

INSTRUCTIONS = (
    "You may call these functions:\n{tools}\n\n"
    "To call a function, write:\n{example}\n"
    "You will then be given its result. When you need no function, or have the results that you need, "
    "answer in plain words."
)
RESULT = "The function {name}returned:"
FILLERS = {"user": "Continue.", "assistant": "OK."}  # some templates refuse an empty turn
EMPTY_SCHEMA = {"type": "object", "properties": {}}


class ChatHistory(Struct):
    turns: list[Turn]
    tools: Sequence[Any]
    syntax: CallSyntax  # in which calls are written as text
    reasoning: ReasoningSyntax | None = None  # in which a call's reasoning goes with it, if the template reads none


Repair = Callable[[ChatHistory], ChatHistory]


def _of_turns(change: Callable[[list[Turn]], Iterable[Turn]]) -> Repair:
    return lambda conversation: replace(conversation, turns=list(change(conversation.turns)))


@_of_turns
def complete_turns(turns: list[Turn]) -> Iterator[Turn]:
    """Give calls an id, a type and an object of arguments, and results their call's id and name."""
    unanswered: dict[Any, str] = {}  # functions' names, by the call's id
    numbers = itertools.count()
    for turn in turns:
        if turn.calls:
            turn = replace(turn, calls=[_completed(call, next(numbers)) for call in turn.calls])
            unanswered = {call.given["id"]: call.name for call in turn.calls}
        elif turn.role == "tool":
            call_id = turn.fields.get("tool_call_id") or next(iter(unanswered), None)
            if call_id in unanswered:
                turn = replace(turn, fields={"name": unanswered.pop(call_id)} | turn.fields | {"tool_call_id": call_id})
        yield turn


def _completed(call: ToolCall, number: int) -> ToolCall:
    given = {**call.given, "type": "function", "id": call.given.get("id") or f"call_{number}"}
    arguments = call.arguments if isinstance(call.arguments, Mapping) else {"arguments": call.arguments_text}
    return replace(call, arguments=arguments, given=given)


def complete_tools(conversation: ChatHistory) -> ChatHistory:
    def completed(tool: Any) -> Any:
        if not isinstance(tool, Mapping) or not isinstance(function := tool.get("function"), Mapping):
            return tool
        function = {**function, "description": function.get("description") or ""}
        if isinstance(parameters := function.get("parameters") or {}, Mapping):
            function["parameters"] = EMPTY_SCHEMA | dict(parameters)
        return {"type": "function", **tool, "function": function}

    return replace(conversation, tools=list(map(completed, conversation.tools)))


@_of_turns
def empty_reasoning(turns: list[Turn]) -> Iterator[Turn]:
    empty = dict.fromkeys(REASONING_KEYS, "")
    return (replace(turn, fields=empty | turn.fields) if turn.role == "assistant" else turn for turn in turns)


@_of_turns
def join_texts(turns: list[Turn]) -> Iterator[Turn]:
    return (replace(turn, parts=_joined(turn.parts, "\n")) for turn in turns)


@_of_turns
def developer_as_system(turns: list[Turn]) -> Iterator[Turn]:
    return (replace(turn, role="system") if turn.role == "developer" else turn for turn in turns)


@_of_turns
def one_system_turn(turns: list[Turn]) -> list[Turn]:
    first = list(itertools.takewhile(lambda turn: turn.role in ("system", "developer"), turns))
    return [_merged(first), *turns[len(first) :]] if first else turns


@_of_turns
def later_roles_as_user(turns: list[Turn]) -> Iterator[Turn]:
    """A later system turn stays in its place, since moving it to the top would change the whole prompt."""
    for place, turn in enumerate(turns):
        if turn.role in ("user", "assistant", "tool") or (turn.role == "system" and not place):
            yield turn
        else:
            yield _as_user(turn, "" if turn.role in ("system", "developer") else f"{turn.role}:")


@_of_turns
def stray_results_as_text(turns: list[Turn]) -> Iterator[Turn]:
    """A result whose call is not just before it, as when an agent has cut its history short."""
    expected = 0
    for turn in turns:
        expected = expected - 1 if turn.role == "tool" else len(turn.calls)
        yield _result_as_text(turn) if expected < 0 else turn


@_of_turns
def images_apart_from_results(turns: list[Turn]) -> Iterator[Turn]:
    for are_results, group in _runs(turns, lambda turn: turn.role == "tool"):
        images: list[str | ImagePart] = []
        for turn in group:
            if are_results and (own := [part for part in turn.parts if isinstance(part, ImagePart)]):
                images += own
                turn = replace(turn, parts=[part for part in turn.parts if isinstance(part, str)] or ["See the image."])
            yield turn
        if images:
            yield Turn("user", images)


@_of_turns
def one_call_a_turn(turns: list[Turn]) -> Iterator[Turn]:
    """Each call is followed by its result."""
    waiting: list[Turn] = []
    for turn in turns:
        if turn.role != "tool":
            yield from waiting
            waiting = [Turn(turn.role, [""], [call]) for call in turn.calls[1:]]
            yield replace(turn, calls=turn.calls[:1])
            answered = False
        else:
            if waiting and answered:
                yield waiting.pop(0)
            answered = True
            yield turn
    yield from waiting


@_of_turns
def text_apart_from_calls(turns: list[Turn]) -> Iterator[Turn]:
    for turn in turns:
        if turn.calls and turn.has_content:
            yield Turn(turn.role, turn.parts)
            turn = replace(turn, parts=[""])
        yield turn


@_of_turns
def system_as_user(turns: list[Turn]) -> list[Turn]:
    if turns[0].role != "system":
        return turns
    size = 2 if turns[1:] and turns[1].role == "user" else 1
    return [_merged([_as_user(turns[0], ""), *turns[1:size]]), *turns[size:]]


@_of_turns
def results_as_text(turns: list[Turn]) -> Iterator[Turn]:
    for are_results, group in _runs(turns, lambda turn: turn.role == "tool"):
        yield from [_merged(list(map(_result_as_text, group)))] if are_results else group


def calls_as_text(conversation: ChatHistory) -> ChatHistory:
    syntax = conversation.syntax

    def written(turn: Turn) -> Turn:
        # JSON stays as the model wrote it, so that the tokens that it generated are found in the cache.
        calls = [
            (call.name, call.arguments_text if syntax.arguments == "json" else call.arguments) for call in turn.calls
        ]
        parts = [*turn.parts, write_calls(syntax, calls)]
        tags, reasoning = conversation.reasoning, turn.fields.get("reasoning")
        if tags and reasoning:
            parts.insert(0, f"{tags.start}\n{reasoning}\n{tags.end}")
        return replace(turn, parts=_joined(parts, "\n"), calls=[])

    return replace(conversation, turns=[written(turn) if turn.calls else turn for turn in conversation.turns])


def tools_as_text(conversation: ChatHistory) -> ChatHistory:
    turns = conversation.turns
    if not conversation.tools:
        return conversation
    if turns[0].role not in ("system", "developer"):
        turns = [Turn("system", []), *turns]
    example = write_calls(conversation.syntax, [("function_name", {"argument1": "value1", "argument2": "value2"})])
    text = INSTRUCTIONS.format(tools="\n".join(map(_tool_text, conversation.tools)), example=example)
    first = replace(turns[0], parts=_joined([*turns[0].parts, text], "\n\n"))
    return replace(conversation, turns=[first, *turns[1:]], tools=())


@_of_turns
def alternate(turns: list[Turn]) -> Iterator[Turn]:
    """User and assistant take turns, and the user begins. As in Mistral's templates, calls and results do not count."""
    expected = "user"
    for (role, has_calls), group in _runs(turns, lambda turn: (turn.role, bool(turn.calls))):
        if role not in FILLERS:
            yield from group
            continue
        if role != expected:
            yield Turn(expected, [FILLERS[expected]])
        yield from group if has_calls else [_merged(group)]
        expected = "assistant" if role == "user" or has_calls else "user"


# The mildest first, which is the order in which they are tried.
REPAIRS: tuple[Repair, ...] = (
    complete_turns,
    complete_tools,
    empty_reasoning,
    join_texts,
    developer_as_system,
    one_system_turn,
    later_roles_as_user,
    stray_results_as_text,
    images_apart_from_results,
    one_call_a_turn,
    text_apart_from_calls,
    alternate,
    system_as_user,
    results_as_text,
    calls_as_text,
    tools_as_text,
)
_TIDYING: tuple[Repair, ...] = (system_as_user, alternate)  # these are applied last, to what the others have left
_APPLIED = (*(repair for repair in REPAIRS if repair not in _TIDYING), *_TIDYING)


def repaired(conversation: ChatHistory, chosen: Iterable[Repair]) -> ChatHistory:
    for repair in sorted(chosen, key=_APPLIED.index):
        conversation = repair(conversation)
    return conversation


def _runs(items: Iterable[T], key: Callable[[T], K]) -> list[tuple[K, list[T]]]:
    return [(value, list(run)) for value, run in itertools.groupby(items, key)]


def _result_as_text(turn: Turn) -> Turn:
    name = turn.fields.get("name")
    return _as_user(turn, RESULT.format(name=f"{name} " if name else ""))


def _as_user(turn: Turn, heading: str) -> Turn:
    return Turn("user", _joined([heading, *turn.parts], "\n"), turn.calls)


def _merged(turns: list[Turn]) -> Turn:
    if len(turns) == 1:
        return turns[0]
    parts = _joined([part for turn in turns for part in _joined(turn.parts, "\n")], "\n\n")
    return replace(turns[0], parts=parts, calls=[call for turn in turns for call in turn.calls])


def _joined(parts: Sequence[str | ImagePart], between: str) -> list[str | ImagePart]:
    joined: list[str | ImagePart] = []
    for are_texts, group in _runs(filter(None, parts), lambda part: isinstance(part, str)):
        joined += [between.join(map(str, group))] if are_texts else group
    return joined or [""]


def _tool_text(tool: Any) -> str:
    match tool:
        case {"function": {"name": str()} as function} | ({"name": str()} as function):
            shown = {key: value for key, value in function.items() if key != "strict" and value is not None}
            if isinstance(schema := shown.get("parameters"), Mapping):
                # Pydantic sorts the keywords. If "properties" comes first, a small model takes it for an argument.
                first = {key: schema[key] for key in ("type", "properties") if key in schema}
                shown["parameters"] = first | dict(schema)
            return json.dumps(shown, ensure_ascii=False, default=str)
    raise InvalidRequestError('Each tool must be like {"type": "function", "function": {"name": ...}}.')
