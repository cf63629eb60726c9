"""Flags derived from option structs. argparse reads the command line and writes the help; msgspec checks the values."""

import argparse
import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import msgspec
from msgspec import Struct, inspect
from msgspec.structs import FieldInfo

from tercet.core.protocol.params import PYTHON_ONLY
from tercet.frontend import compat
from tercet.frontend.cli.config_file import read_config

SHORT = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "quantization": "-q",
    "input_file": "-i",
    "output_file": "-o",
    "verbose": "-v",
}
KINDS = {"INT": "a whole number", "FLOAT": "a number", "JSON": "JSON", "TEXT": "text"}
STATES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}  # in a config file
VLLM_SHORT = {"-cc": "--compilation-config", "-asc": "--api-server-count", "-sc": "--speculative-config"}
VLLM_LISTS = (
    *("ignore_patterns", "cuda_graph_sizes", "cudagraph_capture_sizes", "served_model_name", "lora_target_modules"),
    *("numa_bind_nodes", "numa_bind_cpus", "kv_cache_dtype_skip_layers", "cpu_offload_params", "offload_params"),
)
MAX_METAVAR_LENGTH = 40  # a longer list of choices goes into the help's text, where it can wrap
QUOTES = "'\""
# An option in a sentence, perhaps with its value. Quoted texts are matched whole, as they are the user's own.
KEYWORD = re.compile(
    r"""(?<!\w)('[^']*'|"[^"]*")|(?<![^\s(])(?P<name>[a-z0-9_]+)(=(?P<value>'[^']*'|"[^"]*"|\w+))?(?=[.,:;)]*(\s|$))"""
)
AS_VALUE = "\0"  # no real word holds it, so in front of one it keeps argparse from seeing a flag there

Given = bool | str | list[str]  # a switch's state, or a flag's words
Values = dict[str, Any]  # of the flags that were given. One whose name two structs have, such as seed, sets both


class UsageError(Exception):
    """The command line is wrong."""


class Flag:
    """One field of a struct, as it is typed."""

    def __init__(self, field: FieldInfo, optional: bool = False) -> None:
        self.field = field
        self.required = field.required and not optional
        self.spelling = as_flag(field.name)
        info = inspect.type_info(field.type)
        self.help = (info.extra_json_schema or {})["description"] if isinstance(info, inspect.Metadata) else ""
        self.default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        self.kinds = kinds = _alternatives(info)
        items = [_alternatives(kind.item_type) for kind in kinds if isinstance(kind, inspect.ListType)]
        self.many = bool(items) and not isinstance(items[0][0], inspect.ListType)
        self.switch = kinds == [inspect.BoolType()]
        self.metavar, self._read = _reader(items[0] if self.many else kinds)

    def add_to(self, group: argparse._ArgumentGroup, **overrides: Any) -> None:
        """`overrides` go to argparse's `add_argument`."""
        name = self.field.name
        note = ""
        if self.required:
            note = " (required)"
        elif self.default_text:
            note = f" (default: {self.default_text})"
        options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if not self.switch:
            options = {"metavar": self.metavar}
        if len(self.metavar) > MAX_METAVAR_LENGTH:
            options["metavar"], note = "NAME", f" One of: {self.metavar[1:-1].replace(',', ', ')}.{note}"
        if self.many:
            options |= {"action": "extend", "nargs": "+"}
        spellings = [SHORT[name], self.spelling] if name in SHORT else [self.spelling]
        group.add_argument(*spellings, help=(self.help + note).replace("%", "%%"), **options | overrides)

    def value(self, given: Given) -> Any:
        """None if it asks for the default."""
        if isinstance(given, bool):
            return given
        words = [word.removeprefix(AS_VALUE) for word in ([given] if isinstance(given, str) else given)]
        if not self.many and len(words) != 1:
            raise UsageError(f"{self.spelling} takes one value, not a list.")
        value = list(map(self._read_word, words)) if self.many else self._read_word(words[0])
        try:
            if self.field.name == "allowed_origins" and words[:1] and words[0].startswith("["):  # as vLLM takes it
                value = msgspec.json.decode(words[0])
            return None if value is None else msgspec.convert(value, self.field.type, str_keys=True)
        except (msgspec.DecodeError, RecursionError) as error:
            raise UsageError(f"Bad {self.spelling}: {error}.".replace("$", self.field.name)) from None

    def _read_word(self, word: str) -> Any:
        name = self.field.name
        try:
            if self.switch:
                return STATES[word.lower()]
            if name == "limit_mm_per_prompt" and re.fullmatch(r"(\w+=\d+,?)+", word):  # vLLM's older form
                word = "{" + re.sub(r"(\w+)=", r'"\1":', word) + "}"
            spelled = compat.respelled(name, word)
            return None if spelled is None else compat.respelled(name, self._read(str(spelled)))
        except UnicodeError:
            raise UsageError(f"The {name} is not UTF-8 text.") from None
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


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:].replace(AS_VALUE, '')}. See `{self.prog} --help`.")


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
        case [inspect.DictType() | inspect.ListType() | inspect.StructType()]:
            return "JSON", msgspec.json.decode
    values = [value for kind in kinds for value in getattr(kind, "values", (True, False))]
    choices = {str(value).lower(): value for value in values}
    return "{" + ",".join(choices) + "}", lambda word: choices[word.lower()]


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def with_flags(message: str, flags: Iterable[Flag]) -> str:
    """A message from the engine, which names options as Python's keywords, for someone at a command line."""
    names = {flag.field.name for flag in flags}

    def respelled(found: re.Match[str]) -> str:
        name, value = found["name"], found["value"]
        if name not in names or (value is None and "_" not in name):  # a plain word, such as "model"
            return found[0]
        if value in (None, "True"):
            return as_flag(name)
        if value == "False":
            return as_flag(f"no_{name}")
        return f"{as_flag(name)} {value.strip(QUOTES)}"

    return KEYWORD.sub(respelled, message)


def values_for(struct: type[Struct], values: Values) -> Values:
    return {name: value for name, value in values.items() if name in struct.__struct_fields__}


def flags_of(struct: type[Struct], without: Collection[str] = (), optional: bool = False) -> list[Flag]:
    left_out = {*without, *PYTHON_ONLY}
    return [Flag(field, optional) for field in msgspec.structs.fields(struct) if field.name not in left_out]


def parse(
    program: str,
    description: str,
    groups: Mapping[str, list[Flag]],
    positional: Sequence[str],
    words: Sequence[str],
    notes: list[str] | None = None,
) -> Values:
    """The values that were given, by field name. Whatever is wrong with the flags comes in one error.

    What is to be said of vLLM's flags, once the log has its form, is added to `notes`.
    """
    parser, flags = _parser(program, description, groups, positional)
    end = words.index("--") if "--" in words else len(words)
    normalised = [part for word in with_dotted_joined(words[:end]) for part in _normalised(word, flags)]
    found, left = parser.parse_known_args(normalised)
    given: dict[str, Given] = vars(found)
    unknown = [match[1] for word in left if (match := re.match(r"(-[^\s=]+)(=|$)", word))]

    # argparse fills optional positionals only from the first run of plain words, and leaves the later ones over.
    plain = [str(given.pop(name)) for name in ("model_flag", *positional) if name in given] + [*left, *words[end + 1 :]]
    extra = plain[len(positional) :]
    if extra and not unknown and "models" not in flags:
        word = extra[0].removeprefix(AS_VALUE)[:100]
        raise UsageError(f"{word!r} is one word too many. Put quotes around a text that has spaces.")
    given |= zip(positional, plain, strict=False)
    if "config" in flags and "config" in given:
        given = _from_file(flags["config"].value(given["config"]), flags) | given
    if extra and not unknown:
        listed = given.get("models")
        given["models"] = extra + listed if isinstance(listed, list) else extra

    values = read_values(program, given, flags, positional, unknown, notes)
    if missing := [name for name, flag in flags.items() if flag.required and name not in given]:
        shown = [name.upper() if name in positional else f"{SHORT[name]}/{flags[name].spelling}" for name in missing]
        parser.error(f"the following arguments are required: {', '.join(shown)}")
    return values


def read_values(
    program: str,
    given: dict[str, Given],
    flags: Mapping[str, Flag],
    positional: Sequence[str] = (),
    unknown: Sequence[str] = (),
    notes: list[str] | None = None,
) -> Values:
    """As `parse`, for words that are already sorted by flag. `unknown` are spellings that fitted no flag."""
    unknown = list(unknown)
    translation = compat.Translation(flags.keys() - {*positional}, as_flag)
    for name, each in given.items():
        try:
            if name in flags and (value := flags[name].value(each)) is not None:
                translation.values[name] = value
            elif name not in flags and not translation.add_foreign(name, foreign_value(each)):
                unknown.append(as_flag(name))
        except UsageError as error:
            translation.problems.append(str(error))
    translation.join_parts()
    negated = [f"no_{name}" for name, flag in flags.items() if flag.switch]
    for spelling in unknown:
        advice = translation.suggestion(spelling.lstrip("-").replace("-", "_"), negated) or f" See `{program} --help`."
        translation.problems.append(f"There is no flag {spelling}.{advice}")
    if translation.problems:
        raise UsageError(" ".join(translation.problems))
    if notes is not None:
        notes += translation.notes()
    return translation.values


def _parser(
    program: str, description: str, groups: Mapping[str, list[Flag]], positional: Sequence[str]
) -> tuple[_Parser, dict[str, Flag]]:
    """A name in several groups is one flag, shown in the first."""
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
        for name in compat.FOREIGN_NAMES - flags.keys():
            add_foreign_flag(parser, name)
    shown = [name.upper() if flags[name].required else f"[{name.upper()}]" for name in positional]
    if "models" in flags:
        shown = ["[MODEL ...]"]
    parser.usage = f"%(prog)s {' '.join(shown)} [flags]"
    return parser, flags


def add_foreign_flag(parser: argparse._ActionsContainer, name: str, **overrides: Any) -> None:
    """A flag of vLLM's, which the help leaves out."""
    options: dict[str, Any] = {"nargs": "?", "const": True}
    if name in VLLM_LISTS:
        options = {"nargs": "*"}
    if name in compat.SWITCHES:
        options = {"action": argparse.BooleanOptionalAction}
    parser.add_argument(as_flag(name), help=argparse.SUPPRESS, **options | overrides)


def _from_file(path: str, flags: Mapping[str, Flag]) -> dict[str, Given]:
    try:
        given: dict[str, Given] = dict(read_config(path))
    except ValueError as error:
        raise UsageError(str(error)) from None
    if "config" in given:
        raise UsageError(f"{path} names another config file. Put all the flags into one.")
    return without_negations(given, flags)


def without_negations(given: dict[str, Given], flags: Mapping[str, Flag]) -> dict[str, Given]:
    """In a file, `no-name: true` stands for `name: false`."""
    given = dict(given)
    for name in [name for name in given if name.startswith("no_") and name not in flags]:
        given[name.removeprefix("no_")] = not foreign_value(given.pop(name))
    return given


def foreign_value(given: Given) -> Any:
    """What a flag's words would be in Python, where no type says how to read them."""
    if isinstance(given, list):
        return foreign_value(given[0]) if len(given) == 1 else list(map(foreign_value, given))
    if isinstance(given, bool):
        return given
    word = given.removeprefix(AS_VALUE)
    with contextlib.suppress(ValueError, msgspec.DecodeError, RecursionError):
        return STATES[word.lower()] if word.lower() in STATES else msgspec.json.decode(word)
    return word


def with_dotted_joined(words: Sequence[str]) -> list[str]:
    """vLLM's `--name.key value`, as many as there are, becomes `--name {"key": value}`."""
    kept: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    remaining = iter(words)
    for word in remaining:
        word = re.sub(r"^-O(\d)$", r"--optimization-level=\1", word)
        word = re.sub(r"^-[a-z]+(?=[.=]|$)", lambda short: VLLM_SHORT.get(short[0], short[0]), word)
        if not (dotted := re.fullmatch(r"(--[a-z][\w-]*)\.([\w.-]+)(=.*)?", word, re.DOTALL)):
            kept.append(word)
            continue
        *path, key = dotted[2].split(".")
        inner = objects.setdefault(dotted[1].replace("_", "-"), {})
        for step in path:
            if not isinstance(inner.get(step), dict):
                inner[step] = {}
            inner = inner[step]
        inner[key] = foreign_value(dotted[3][1:] if dotted[3] else next(remaining, ""))
    return kept + [f"{name}={msgspec.json.encode(value).decode()}" for name, value in objects.items()]


def _normalised(word: str, flags: Mapping[str, Flag]) -> list[str]:
    """A flag with dashes for underscores and with its value apart. Only a letter after the dashes makes a flag."""
    if not re.match(r"-+[a-zA-Z]", word):
        return [AS_VALUE + word if word.startswith("-") else word]
    name, equals, value = word.partition("=")
    if not re.fullmatch(r"--[\w.-]+", name):
        return [word]
    flag, name = flags.get(name[2:].replace("-", "_")), name.replace("_", "-")
    return [name, AS_VALUE + value] if equals and flag and not flag.switch else [name + equals + value]
