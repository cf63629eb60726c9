"""How each family of models writes its tool calls and its reasoning.

These tables are all that is known of a family. They are used to recognise it in a chat template, to write its calls
into a prompt, to read them out of a reply, and to build the grammars that force them.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import astuple

from tercet.frontend.inputs.chat import harmony_marks as harmony


class Slot(Enum):
    """The place of something that varies, in a pattern."""

    OBJECT = auto()  # a whole call in JSON: {"name": ..., "arguments": ...}
    NAME = auto()  # the function's
    ARGUMENTS = auto()
    ID = auto()  # nine letters and digits
    INDEX = auto()  # a number that counts the calls
    KEY = auto()  # one argument's name
    VALUE = auto()  # a string as it is, and anything else in JSON
    TYPE = auto()  # the value's type, as JSON Schema names it
    IS_STRING = auto()  # true or false


class Maybe(Struct, frozen=True):
    """One of these texts, or none. It is read, but never written."""

    texts: tuple[str, ...]


# A text that is only white space marks a place where a model may put some. At "", none is written.
Pattern = tuple[str | Slot | Maybe, ...]


class Spelling(Struct, frozen=True):
    """A reply's calls are `opening`, then `call` for each with `separator` between them, and then `closing`."""

    call: Pattern
    opening: Pattern = ()
    separator: Pattern | None = ("",)  # None if a reply holds only one call
    closing: Pattern = ()
    is_slip: bool = False  # the first tag is left out, so only an offered function's name makes it a call

    @property
    def trigger(self) -> str:
        """The text that announces calls. It is empty for bare ones, which only a reply's first words can be."""
        first = (*self.opening, *self.call)[0]
        return first if isinstance(first, str) and first != "[" else ""


class CallSyntax(Struct, frozen=True):
    spellings: tuple[Spelling, ...]  # all are read, and the first is written
    arguments: Literal["json", "python", "gemma"] | Pattern = "json"  # a pattern is that of each argument
    signs: tuple[str, ...] = ()  # a template that holds all of these is of this family
    num_forced: int = 1  # how many of the first spellings a forced call may use
    arguments_key: str = "arguments"  # in an OBJECT
    end_token: str = ""  # ends a turn of calls, though not every checkpoint lists it as an end of sequence
    has_headers: bool = False  # Harmony's, which are parsed, so the spellings serve only to write and force calls


class ReasoningSyntax(Struct, frozen=True):
    start: str
    end: str
    answer_start: str = ""  # what must stand before the answer
    framing: tuple[str, ...] = ()  # other marks that divide a reply, and are no part of its text
    signs: tuple[str, ...] = ()  # a template that holds any of these is of this family
    has_headers: bool = False  # Harmony's


OBJECT, NAME, ARGUMENTS, ID, INDEX, KEY, VALUE, TYPE, IS_STRING = Slot
GEMMA_QUOTE = '<|"|>'
COMMA: Pattern = (",", " ")
PYTHON_CALL: Pattern = (NAME, ARGUMENTS)
QWEN_PARAMETER: Pattern = ("<parameter=", KEY, ">", "\n", VALUE, "\n", "</parameter>", "\n")
HARMONY_BODY: Pattern = (Maybe((" json", f" {harmony.JSON}", harmony.JSON)), "", harmony.MESSAGE, ARGUMENTS)


def _listed(call: Pattern, before: str = "", after: str = "") -> Spelling:
    """Calls in square brackets."""
    return Spelling(call, (before, "", "[") if before else ("[",), COMMA, ("]", "", after) if after else ("]",))


def _qwen_xml(tag: str) -> CallSyntax:
    function = ("<function=", NAME, ">", "\n", ARGUMENTS, "</function>")
    whole = Spelling((f"<{tag}>", "\n", *function, "\n", f"</{tag}>"), separator=("\n",))
    slip = Spelling((*function, Maybe((f"\n</{tag}>",))), separator=("\n",), is_slip=True)
    return CallSyntax((whole, slip), QWEN_PARAMETER, signs=(f"<{tag}>", "<function="))


def _or_unopened(spelling: Spelling, *others: Spelling) -> tuple[Spelling, ...]:
    """These spellings, and the first one without its opening."""
    closing = tuple(Maybe((part,)) if isinstance(part, str) else part for part in spelling.closing)
    return spelling, *others, Spelling(spelling.call, (), spelling.separator, closing, is_slip=True)


def _invocations(section: str, prefix: str, *attributes: str | Slot, signs: tuple[str, ...]) -> CallSyntax:
    call = (f'<{prefix}invoke name="', NAME, '">', "\n", ARGUMENTS, f"</{prefix}invoke>", "\n")
    parameter = (f'<{prefix}parameter name="', KEY, *attributes, '">', VALUE, f"</{prefix}parameter>", "\n")
    spelling = Spelling(call, (f"<{section}>", "\n"), (), (f"</{section}>",))
    return CallSyntax(_or_unopened(spelling), parameter, signs)


def _dsml(section: str, prefix: str = "｜DSML｜") -> CallSyntax:
    return _invocations(prefix + section, prefix, '" string="', IS_STRING, signs=("｜DSML｜", f"{section}>"))


def _deepseek(*call: str | Slot) -> Spelling:
    call = ("<｜tool▁call▁begin｜>", *call, "<｜tool▁call▁end｜>")
    return Spelling(call, ("<｜tool▁calls▁begin｜>",), ("",), ("<｜tool▁calls▁end｜>",))


def _kimi_k3(opening: str) -> Spelling:
    call = ('<|open|>call tool="', NAME, '" index="', INDEX, '"<|sep|>', ARGUMENTS, "<|close|>call<|sep|>")
    return Spelling(call, (opening,), closing=("<|close|>tools<|sep|>", Maybe(("<|close|>message<|sep|>",))))


DEEPSEEK_V3 = _deepseek("function", "<｜tool▁sep｜>", NAME, "\n", "```json", "\n", ARGUMENTS, "\n", "```")
DEEPSEEK_V31 = _deepseek(NAME, "<｜tool▁sep｜>", ARGUMENTS)

# The names are those of vLLM's parsers, where it has one.
CallSyntaxName = Literal[
    "qwen3_coder", "seed_oss", "glm45", "hermes", "mistral", "minimax_m2", "deepseek_v3", "deepseek_v31",
    "deepseek_v32", "deepseek_v4", "deepseek_v41", "kimi_k2", "kimi_k3", "gemma4", "openai", "lfm2", "olmo3",
    "phi4_mini_json", "granite", "nemotron_json", "jamba",
    "pythonic", "llama3_json", "qwen3_xml", "glm47", "llama4_pythonic", "llama4_json",
]  # fmt: skip
CallSyntaxChoice = Literal["auto", CallSyntaxName]
# Of two families with signs in common, the more particular comes first.
CALL_SYNTAXES: dict[CallSyntaxName, CallSyntax] = {
    "qwen3_coder": _qwen_xml("tool_call"),
    "seed_oss": _qwen_xml("seed:tool_call"),
    "glm45": CallSyntax(
        (Spelling(("<tool_call>", NAME, "\n", ARGUMENTS, "</tool_call>"), separator=("\n",)),),
        ("<arg_key>", KEY, "</arg_key>", "\n", "<arg_value>", VALUE, "</arg_value>", "\n"),
        signs=("<arg_key>",),
    ),
    "hermes": CallSyntax(
        (
            Spelling(("<tool_call>", "\n", OBJECT, "\n", "</tool_call>"), separator=("\n",)),
            Spelling((OBJECT,), ("<tool_call>", "\n", "["), COMMA, ("]", "\n", "</tool_call>")),  # SmolLM2's
        ),
        signs=("<tool_call>",),
    ),
    "mistral": CallSyntax(
        (
            Spelling(("[TOOL_CALLS]", NAME, "[ARGS]", ARGUMENTS)),
            Spelling(("[TOOL_CALLS]", NAME, "[CALL_ID]", ID, "[ARGS]", ARGUMENTS)),
            _listed((OBJECT,), "[TOOL_CALLS]"),
        ),
        signs=("[TOOL_CALLS]",),
    ),
    "minimax_m2": _invocations("minimax:tool_call", "", signs=("<minimax:tool_call>",)),
    "deepseek_v3": CallSyntax(_or_unopened(DEEPSEEK_V3, DEEPSEEK_V31), signs=("<｜tool▁calls▁begin｜>", "```json")),
    "deepseek_v31": CallSyntax(_or_unopened(DEEPSEEK_V31), signs=("<｜tool▁calls▁begin｜>",)),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "deepseek_v41": _dsml("calls", "｜DSML｜ "),
    "kimi_k2": CallSyntax(
        _or_unopened(
            Spelling(
                (
                    *("<|tool_call_begin|>", "functions.", NAME, ":", INDEX),
                    *("<|tool_call_argument_begin|>", ARGUMENTS, "<|tool_call_end|>"),
                ),
                opening=("<|tool_calls_section_begin|>",),
                closing=("<|tool_calls_section_end|>",),
            ),
        ),
        signs=("<|tool_calls_section_begin|>",),
    ),
    "kimi_k3": CallSyntax(
        _or_unopened(_kimi_k3("<|open|>tools<|sep|>"), _kimi_k3("<|close|>response<|sep|><|open|>tools<|sep|>")),
        ('<|open|>argument key="', KEY, '" type="', TYPE, '"<|sep|>', VALUE, "<|close|>argument<|sep|>"),
        signs=("<|open|>", "<|sep|>"),
        num_forced=2,
    ),
    "gemma4": CallSyntax(
        (Spelling(("<|tool_call>", "call:", NAME, ARGUMENTS, "<tool_call|>")),),
        "gemma",
        signs=("<|tool_call>",),
        end_token="<|tool_response>",
    ),
    "openai": CallSyntax(  # Harmony. The model names the function after the channel, and its template before.
        (
            Spelling((f"{harmony.COMMENTARY} {harmony.TO_FUNCTION}", NAME, *HARMONY_BODY), separator=None),
            Spelling((harmony.TO_FUNCTION, NAME, harmony.COMMENTARY, *HARMONY_BODY), separator=None),
            Spelling((f"{harmony.ANALYSIS} {harmony.TO_FUNCTION}", NAME, *HARMONY_BODY), separator=None),
            Spelling((harmony.TO_FUNCTION, NAME, harmony.ANALYSIS, *HARMONY_BODY), separator=None),
        ),
        signs=(harmony.COMMENTARY,),
        num_forced=2,
        end_token=harmony.CALL,
        has_headers=True,
    ),
    "lfm2": CallSyntax(
        (_listed(PYTHON_CALL, "<|tool_call_start|>", "<|tool_call_end|>"),), "python", signs=("List of tools: ",)
    ),
    "olmo3": CallSyntax(
        (Spelling(PYTHON_CALL, ("<function_calls>", ""), ("\n",), ("", "</function_calls>")),),
        "python",
        signs=("<function_calls>",),
    ),
    "phi4_mini_json": CallSyntax(
        (_listed((OBJECT,), "functools"), _listed((OBJECT,), "<|tool_call|>", "<|/tool_call|>")), signs=("functools[",)
    ),
    "granite": CallSyntax((_listed((OBJECT,), "<|tool_call|>"),), signs=("<|tool_call|>",)),
    "nemotron_json": CallSyntax((_listed((OBJECT,), "<TOOLCALL>", "</TOOLCALL>"),), signs=("<TOOLCALL>",)),
    "jamba": CallSyntax(
        (
            _listed((OBJECT,), "<tool_calls>", "</tool_calls>"),
            Spelling((OBJECT,), ("<tool_calls>", "\n"), ("\n",), ("\n", "</tool_calls>")),
        ),
        signs=("<tool_calls>",),
    ),
    "pythonic": CallSyntax(
        (_listed(PYTHON_CALL), _listed(PYTHON_CALL, "<|python_start|>", "<|python_end|>")),
        "python",
        signs=("[func_name1(",),
        num_forced=2,
    ),
    "llama3_json": CallSyntax(
        (
            Spelling((OBJECT,), separator=(";", " ")),
            Spelling((OBJECT,), ("<|python_tag|>",), (";", " ")),
            _listed((OBJECT,)),
        ),
        signs=('"parameters"',),
        num_forced=2,
        arguments_key="parameters",
    ),
}
CALL_SYNTAXES |= {
    "qwen3_xml": CALL_SYNTAXES["qwen3_coder"],
    "glm47": CALL_SYNTAXES["glm45"],
    "llama4_pythonic": CALL_SYNTAXES["pythonic"],
    "llama4_json": CALL_SYNTAXES["llama3_json"],
}

THINK = ReasoningSyntax("<think>", "</think>", signs=("<think>", "</think>"))
ReasoningSyntaxName = Literal[
    "openai_gptoss", "gemma4", "kimi_k3", "mistral", "seed_oss", "qwen3", "deepseek_r1", "deepseek_v3", "glm45",
    "kimi_k2", "minimax_m2", "olmo3",
]  # fmt: skip
REASONING_SYNTAXES: dict[ReasoningSyntaxName, ReasoningSyntax] = {
    "openai_gptoss": ReasoningSyntax(
        harmony.ANALYSIS + harmony.MESSAGE,
        harmony.END + harmony.ASSISTANT,
        answer_start=harmony.FINAL + harmony.MESSAGE,
        framing=(
            f"{harmony.FINAL} {harmony.JSON}{harmony.MESSAGE}",
            harmony.COMMENTARY + harmony.MESSAGE,
            harmony.ASSISTANT,
            *harmony.END_MARKS,
        ),
        signs=(harmony.ANALYSIS, harmony.FINAL),
        has_headers=True,
    ),
    "gemma4": ReasoningSyntax("<|channel>thought", "<channel|>", signs=("<|channel>",)),
    "kimi_k3": ReasoningSyntax(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        answer_start="<|open|>response<|sep|>",
        framing=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
        signs=("<|open|>",),
    ),
    "mistral": ReasoningSyntax("[THINK]", "[/THINK]", signs=("[THINK]",)),
    "seed_oss": ReasoningSyntax("<seed:think>", "</seed:think>", signs=("<seed:think>",)),
    "qwen3": THINK,
    "deepseek_r1": THINK,
    "deepseek_v3": THINK,
    "glm45": THINK,
    "kimi_k2": THINK,
    "minimax_m2": THINK,
    "olmo3": THINK,
}


def marks_of(*parts: object) -> Iterator[str]:
    """Every text in these syntaxes."""
    for part in parts:
        if isinstance(part, str):
            yield GEMMA_QUOTE if part == "gemma" else part
        elif isinstance(part, tuple | Struct):
            yield from marks_of(*(part if isinstance(part, tuple) else astuple(part)))


def write_calls(syntax: CallSyntax, calls: Sequence[tuple[str, Any]]) -> str:
    """Calls, each a name and its arguments, as a model of this family writes them."""
    spelling, written = syntax.spellings[0], []
    for index, (name, arguments) in enumerate(calls):
        text = _write_arguments(syntax, arguments)
        whole = f'{{"name": {_json(name)}, "{syntax.arguments_key}": {text}}}'
        slots = {OBJECT: whole, NAME: name, ARGUMENTS: text, ID: f"{index:09}", INDEX: str(index)}
        written.append(write(spelling.call, slots))
    return write(spelling.opening) + write(spelling.separator or ()).join(written) + write(spelling.closing)


def write(pattern: Pattern, slots: Mapping[Slot, str] | None = None) -> str:
    parts = (part for part in pattern if not isinstance(part, Maybe))
    return "".join(part if isinstance(part, str) else (slots or {})[part] for part in parts)


def type_slots(json_type: str) -> dict[Slot, str]:
    """What a pattern says of a value of this type."""
    return {TYPE: "number" if json_type == "integer" else json_type, IS_STRING: _json(json_type == "string")}


def json_type_of(value: Any) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", dict: "object", type(None): "null"}
    return names.get(type(value), "array")


def gemma_text(value: Any) -> str:
    """Gemma 4's notation: JSON with bare keys in order, and with a token of its own around strings."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{gemma_text(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(gemma_text, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else _json(value)


def python_text(value: Any) -> str:
    return repr(value) if isinstance(value, bool | None) else _json(value)


def _write_arguments(syntax: CallSyntax, arguments: Any) -> str:
    """Arguments that are no object, such as those of a call that was cut off, are written as they are."""
    if not isinstance(arguments, Mapping):
        return arguments if isinstance(arguments, str) else _json(arguments)
    if syntax.arguments == "json":
        return _json(arguments)
    if syntax.arguments == "gemma":
        return gemma_text(arguments)
    if syntax.arguments == "python":
        return "(" + ", ".join(f"{key}={python_text(value)}" for key, value in arguments.items()) + ")"
    return "".join(
        write(
            syntax.arguments, {KEY: key, VALUE: it if isinstance(it, str) else _json(it)} | type_slots(json_type_of(it))
        )
        for key, it in arguments.items()
    )


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
