"""Flags derived from option structs. tyro reads the command line and writes the help; msgspec checks the values."""

import dataclasses
import difflib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any

import msgspec
import tyro
from msgspec import Struct, inspect
from msgspec.structs import FieldInfo

SHORT = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "quantization": "-q",
    "input_file": "-i",
    "output_file": "-o",
    "verbose": "-v",
}
# vLLM's flags that have no option here: the values that ask for what Tercet does anyway, and why no other will do.
VLLM_FLAGS: dict[str, tuple[tuple[str | None, ...], str]] = {
    "--enable-chunked-prefill": ((None,), "it takes no value"),
    "--no-enable-chunked-prefill": ((), "prefill is always chunked. --max-num-batched-tokens sets the chunk"),
    "--scheduling-policy": (("fcfs", "priority"), "requests run by priority, and then by arrival"),
    "--logprobs-mode": (("raw_logprobs",), "logprobs are always those of the raw distribution"),
    "--kv-cache-dtype": (("auto",), "KV has the type that --dtype sets"),
    "--enable-lora": ((), "there are no LoRA adapters. Merge the adapter into the weights"),
    "--lora-modules": ((), "there are no LoRA adapters. Merge the adapter into the weights"),
    "--speculative-config": ((), "speculation is by n-gram lookup alone. Set --num-speculative-tokens"),
    "--enable-metrics": ((), "only `tercet serve` has metrics, and always"),
}
KINDS = {"INT": "a whole number", "FLOAT": "a number", "JSON": "JSON", "TEXT": "text"}
VLLM_VALUES = {("dtype", "half"): "float16", ("dtype", "float"): "float32"}


class UsageError(Exception):
    """The command line is wrong."""


class Flag:
    """One field of a struct, as it is typed."""

    def __init__(self, field: FieldInfo, optional: bool = False) -> None:
        self.field = field
        self.required = field.required and not optional
        self.spelling = "--" + field.name.replace("_", "-")
        info = inspect.type_info(field.type)
        self.help = (info.extra_json_schema or {})["description"] if isinstance(info, inspect.Metadata) else ""
        self.default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        self.kinds = kinds = _alternatives(info)
        items = [_alternatives(kind.item_type) for kind in kinds if isinstance(kind, inspect.ListType)]
        self.many = bool(items) and not isinstance(items[0][0], inspect.ListType)
        self.switch = kinds == [inspect.BoolType()]
        self.metavar, self._read = _reader(items[0] if self.many else kinds)

    def value(self, typed: Any) -> Any:
        """The checked value of what tyro found."""
        if self.many:
            words = [word for words in typed for word in words]
            if not words:
                raise UsageError(f"{self.spelling} needs a value.")
            if self.field.name == "allowed_origins" and words[0].startswith("["):  # as vLLM takes it
                typed = self._one(words[0], msgspec.json.decode)
            else:
                typed = [self._one(word, self._read) for word in words]
        elif not self.switch:
            typed = self._one(VLLM_VALUES.get((self.field.name, typed), typed), self._read)
        try:
            return msgspec.convert(typed, self.field.type, str_keys=True)
        except msgspec.ValidationError as error:
            raise UsageError(f"Bad {self.spelling}: {error}.".replace("$", self.field.name)) from None

    def _one(self, word: str, read: Callable[[str], Any]) -> Any:
        try:
            return read(word)
        except UnicodeError:
            raise UsageError(f"The {self.field.name} is not UTF-8 text.") from None
        except (ValueError, KeyError, msgspec.DecodeError, RecursionError):
            wanted = KINDS.get(self.metavar, f"one of {self.metavar}")
            raise UsageError(f"{self.spelling} takes {wanted}, not {word[:100]!r}.") from None

    @property
    def default_text(self) -> str:
        """Empty where the help says what holds without the flag."""
        if self.default in (None, [], {}, msgspec.NODEFAULT):
            return ""
        if self.switch:
            return "on" if self.default else "off"
        return self.default if isinstance(self.default, str) else msgspec.json.encode(self.default).decode()

    def for_tyro(self, positional: bool) -> tuple[str, Any, Any]:
        """A dataclass field that holds the words as they were typed, or None."""
        hint = "(required)" if self.required else self.default_text and f"(default: {self.default_text})"
        kind: Any = tyro.conf.UseAppendAction[list[list[str]]] if self.many else bool if self.switch else str
        argument = tyro.conf.arg(
            help=self.help,
            help_behavior_hint=hint,
            metavar=self.field.name.upper()
            if positional
            else None
            if self.switch
            else self.metavar + " ..." * self.many,
            aliases=[SHORT[self.field.name]] if self.field.name in SHORT else None,
        )
        kind = kind if self.required or self.many else kind | None
        marks = (argument, tyro.conf.Positional) if positional else (argument,)
        default = dataclasses.MISSING if self.required else list if self.many else lambda: None
        return self.field.name, Annotated[kind, *marks], _field(default_factory=default)


_field: Callable[..., Any] = dataclasses.field


def _alternatives(info: inspect.Type) -> list[inspect.Type]:
    if isinstance(info, inspect.Metadata):
        return _alternatives(info.type)
    if isinstance(info, inspect.UnionType):
        return [kind for member in info.types for kind in _alternatives(member)]
    return [] if isinstance(info, inspect.NoneType) else [info]


def _reader(kinds: list[inspect.Type]) -> tuple[str, Callable[[str], Any]]:
    """How a value is shown in the help, and how it is read."""
    match kinds:
        case [inspect.IntType()]:
            return "INT", int
        case [inspect.FloatType()]:
            return "FLOAT", float
        case [inspect.StrType() | inspect.AnyType()]:
            return "TEXT", lambda word: word.encode().decode()  # encoding refuses bytes that were not UTF-8
        case [inspect.DictType() | inspect.ListType()]:
            return "JSON", msgspec.json.decode
    values = [value for kind in kinds for value in getattr(kind, "values", (True, False))]
    choices = {str(value).lower(): value for value in values}
    return "{" + ",".join(choices) + "}", lambda word: choices[word.lower()]


def flags_of(struct: type[Struct], without: Collection[str] = (), optional: bool = False) -> list[Flag]:
    return [Flag(field, optional) for field in msgspec.structs.fields(struct) if field.name not in without]


def parse(
    program: str, description: str, groups: Mapping[str, list[Flag]], positional: Collection[str], words: Sequence[str]
) -> dict[str, Any]:
    """The values that were given, by field name. A name in several groups is one flag, shown in the first."""
    flags: dict[str, Flag] = {}
    sections = []
    for title, group in groups.items():
        own = [flag for flag in group if flags.setdefault(flag.field.name, flag) is flag]
        fields = [flag.for_tyro(flag.field.name in positional) for flag in own]
        sections.append((title, dataclasses.make_dataclass(title, fields, kw_only=True, namespace={"__doc__": " "})))
    found: Any = tyro.cli(
        dataclasses.make_dataclass("Command", sections),
        prog=program,
        description=description,
        args=_known_words(words, flags, positional, program),
        config=(tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone, tyro.conf.HelptextFromCommentsOff),
    )
    typed = {name: value for section in vars(found).values() for name, value in vars(section).items()}
    return {name: flags[name].value(value) for name, value in typed.items() if value not in (None, [])}


def _known_words(words: Sequence[str], flags: dict[str, Flag], positional: Collection[str], program: str) -> list[str]:
    """Take out vLLM's flags, and refuse unknown ones before they can pass for a model or a prompt."""
    known = ["--help", *(flag.spelling for name, flag in flags.items() if name not in positional)]
    known += ["--no-" + flag.spelling[2:] for flag in flags.values() if flag.switch]
    kept, rest = list[str](), list(words)
    while rest and rest[0] != "--":
        word = rest.pop(0)
        name, equals, attached = word.partition("=")
        name = name.replace("_", "-")
        if name in known or not re.fullmatch(r"--[\w.-]+", name):
            kept.append(word)
            continue
        harmless, reason = VLLM_FLAGS.get(name, ((), ""))
        value = attached if equals else rest.pop(0) if rest and None not in harmless else None
        if name == "--model" and "model" in flags and value:
            kept.insert(0, value)
        elif name not in VLLM_FLAGS:
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
            raise UsageError(
                f"There is no flag {name}. " + (f"Did you mean {close[0]}?" if close else f"See `{program} --help`.")
            )
        elif value not in harmless:
            raise UsageError(f"{name}{f' {value}' if harmless and value else ''} is not supported: {reason}.")
    return kept + rest
