"""An engine's options as one object, and as flags of a program's own parser. Both derive from `EngineConfig`.

`EngineArgs` is a dataclass, as vLLM's is, because programs pass it to `dataclasses.asdict`. It only holds values, which
are checked when an engine starts.
"""

import argparse
import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from tercet.core.config import EngineConfig
from tercet.frontend import compat
from tercet.frontend.cli.flags import UsageError, add_foreign_flag, as_flag, flags_of, foreign_value

__all__ = ["AsyncEngineArgs", "EngineArgs"]

Parser = TypeVar("Parser", bound=argparse.ArgumentParser)

DEFAULT_MODEL = "Qwen/Qwen3-0.6B"  # vLLM's, which its scripts rely on
_FLAGS = {flag.field.name: flag for flag in flags_of(EngineConfig, optional=True)}
_FLAGS["model"].default = DEFAULT_MODEL
_DEFAULTS = {name: flag.default for name, flag in _FLAGS.items()}
_DEFAULTS |= dict.fromkeys(sorted(compat.FOREIGN_ENGINE_NAMES - _FLAGS.keys()))


def _default(name: str) -> Any:
    return copy.deepcopy(_DEFAULTS[name])


if TYPE_CHECKING:

    class _Fields:
        def __init__(self, model: str = DEFAULT_MODEL, **options: Any) -> None: ...
        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

else:
    _Fields = dataclasses.make_dataclass(
        "_Fields",
        [
            (name, Any, dataclasses.field(default_factory=functools.partial(_default, name), kw_only=name != "model"))
            for name in _DEFAULTS
        ],
    )


class EngineArgs(_Fields):
    """The keywords of `LLM(...)`, as attributes."""

    @staticmethod
    def add_cli_args(parser: Parser) -> Parser:
        """A flag that the program itself adds, before or after, wins over an option of the same name."""
        parser.conflict_handler = "resolve"
        for earlier in parser._action_groups:  # each took its own copy
            earlier.conflict_handler = "resolve"
        group = parser.add_argument_group("engine")
        for name in _DEFAULTS:
            if as_flag(name) in parser._option_string_actions:
                continue
            options = {"default": parser.get_default(name)}
            if options["default"] is None:
                options["default"] = _default(name)
            if flag := _FLAGS.get(name):
                if not flag.switch:
                    options |= {"action": _Read, "read": flag.value}
                flag.add_to(group, **options)
            else:
                if name not in compat.SWITCHES:
                    options |= {"action": _Read, "read": foreign_value}
                add_foreign_flag(group, name, **options)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """The program's own flags are left out."""
        return cls(**{name: value for name, value in vars(args).items() if name in _DEFAULTS})

    def __repr__(self) -> str:
        changed = [name for name, value in vars(self).items() if name == "model" or value != _DEFAULTS.get(name)]
        shown = [f"{name}={getattr(self, name)!r}" for name in changed if name != "hf_token"]
        return f"{type(self).__name__}({', '.join(shown)})"


class AsyncEngineArgs(EngineArgs):
    """The same options serve `AsyncLLM`."""


class _Read(argparse.Action):
    """Stores a flag's value as the `tercet` command would read it."""

    def __init__(self, read: Callable[[Any], Any], **options: Any) -> None:
        super().__init__(**options)
        self._read = read

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[Any] | None,
        option_string: str | None = None,
    ) -> None:
        try:
            setattr(namespace, self.dest, self._read(values))
        except UsageError as error:
            parser.error(str(error))
