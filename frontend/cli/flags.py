"""Flags derived from option structs. argparse reads the command line and writes the help; msgspec checks the values."""

import argparse
import difflib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn

import msgspec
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
    "--enable-metrics": ((), "only `tercet serve` has metrics, and always"),
}
KINDS = {"INT": "a whole number", "FLOAT": "a number", "JSON": "JSON", "TEXT": "text"}
VLLM_VALUES = {("dtype", "half"): "float16", ("dtype", "float"): "float32"}
MAX_METAVAR_LENGTH = 40  # a longer list of choices goes into the help's text, where it can wrap
AS_VALUE = "\0"  # no real word holds it, so in front of one it keeps argparse from seeing a flag there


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

    def add_to(self, group: argparse._ArgumentGroup) -> None:
        name = self.field.name
        note = " (required)" if self.required else f" (default: {self.default_text})" if self.default_text else ""
        options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if not self.switch:
            options = {"type": self.read, "metavar": self.metavar}
        if len(self.metavar) > MAX_METAVAR_LENGTH:
            options["metavar"], note = "NAME", f" One of: {self.metavar[1:-1].replace(',', ', ')}.{note}"
        if self.many:
            options |= {"action": "extend", "nargs": "+"}
        spellings = [SHORT[name], self.spelling] if name in SHORT else [self.spelling]
        group.add_argument(*spellings, help=(self.help + note).replace("%", "%%"), required=self.required, **options)

    def read(self, word: str) -> Any:
        """The value of one word."""
        word = word.removeprefix(AS_VALUE)
        try:
            return self._read(VLLM_VALUES.get((self.field.name, word), word))
        except UnicodeError:
            raise UsageError(f"The {self.field.name} is not UTF-8 text.") from None
        except (ValueError, KeyError, msgspec.DecodeError, RecursionError):
            wanted = KINDS.get(self.metavar, f"one of {self.metavar}")
            raise UsageError(f"{self.spelling} takes {wanted}, not {word[:100]!r}.") from None

    def checked(self, value: Any) -> Any:
        try:
            if self.field.name == "allowed_origins" and value[0].startswith("["):  # a JSON list, as vLLM takes it
                value = msgspec.json.decode(value[0])
            return msgspec.convert(value, self.field.type, str_keys=True)
        except (msgspec.DecodeError, RecursionError) as error:
            raise UsageError(f"Bad {self.spelling}: {error}.".replace("$", self.field.name)) from None

    @property
    def default_text(self) -> str:
        """Empty where the help says what holds without the flag."""
        if self.default in (None, [], {}, msgspec.NODEFAULT):
            return ""
        if self.switch:
            return "on" if self.default else "off"
        return self.default if isinstance(self.default, str) else msgspec.json.encode(self.default).decode()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:].replace(AS_VALUE, '')}. See `{self.prog} --help`.")


class _VllmFlag(argparse.Action):
    def __call__(self, parser: object, namespace: object, value: Any, option_string: str | None = None) -> None:
        harmless, reason = VLLM_FLAGS[option_string or ""]
        value = value or None
        if value not in harmless:
            raise UsageError(f"{option_string}{f' {value}' if harmless and value else ''} is not supported: {reason}.")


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
    program: str, description: str, groups: Mapping[str, list[Flag]], positional: Sequence[str], words: Sequence[str]
) -> dict[str, Any]:
    """The values that were given, by field name. A name in several groups is one flag, shown in the first."""
    parser = _Parser(program, description=description, argument_default=argparse.SUPPRESS, allow_abbrev=False)
    flags: dict[str, Flag] = {}
    for title, members in groups.items():
        group = parser.add_argument_group(title)
        for flag in members:
            if flags.setdefault(flag.field.name, flag) is not flag:
                continue
            if flag.field.name in positional:
                group.add_argument(flag.field.name, nargs="?", metavar=flag.field.name.upper(), help=flag.help)
            else:
                flag.add_to(group)
    if "model" in flags:
        parser.add_argument("--model", dest="model_flag", help=argparse.SUPPRESS)
    for spelling, (harmless, _) in VLLM_FLAGS.items():
        if spelling[2:].replace("-", "_") not in flags:
            parser.add_argument(
                spelling, action=_VllmFlag, nargs=0 if None in harmless else "?", help=argparse.SUPPRESS
            )
    shown = [name.upper() if flags[name].required else f"[{name.upper()}]" for name in positional]
    parser.usage = f"%(prog)s {' '.join(shown)} [flags]"

    end = words.index("--") if "--" in words else len(words)
    found, left = parser.parse_known_args([part for word in words[:end] for part in _normalised(word, flags)])
    values = vars(found)
    if unknown := [match[1] for word in left if (match := re.match(r"(-[^\s=]+)(=|$)", word))]:
        known = [flag.spelling for name, flag in flags.items() if name not in positional]
        known += ["--no-" + flag.spelling[2:] for flag in flags.values() if flag.switch]
        close = difflib.get_close_matches(unknown[0], known, n=1, cutoff=0.75)
        advice = f"Did you mean {close[0]}?" if close else f"See `{program} --help`."
        raise UsageError(f"There is no flag {unknown[0]}. {advice}")

    # argparse fills optional positionals only from the first run of plain words, and leaves the later ones over.
    plain = [values.pop(name) for name in ("model_flag", *positional) if name in values] + [*left, *words[end + 1 :]]
    if len(plain) > len(positional):
        extra = plain[len(positional)].removeprefix(AS_VALUE)[:100]
        raise UsageError(f"{extra!r} is one word too many. Put quotes around a text that has spaces.")
    values |= {name: flags[name].read(word) for name, word in zip(positional, plain, strict=False)}
    if missing := [name.upper() for name in positional if flags[name].required and name not in values]:
        parser.error(f"the following arguments are required: {missing[0]}")
    return {name: flags[name].checked(value) for name, value in values.items()}


def _normalised(word: str, flags: Mapping[str, Flag]) -> list[str]:
    """A flag with dashes for underscores and with its value apart. Only a letter after the dashes makes a flag."""
    if not re.match(r"-+[a-zA-Z]", word):
        return [AS_VALUE + word if word.startswith("-") else word]
    name, equals, value = word.partition("=")
    if not re.fullmatch(r"--[\w.-]+", name):
        return [word]
    flag, name = flags.get(name[2:].replace("-", "_")), name.replace("_", "-")
    return [name, AS_VALUE + value] if equals and flag and not flag.switch else [name + equals + value]
