"""A parser that takes flags in the forms that the `tercet` command and vLLM take."""

import argparse
import sys
from collections.abc import Iterable
from typing import Any

from tercet.frontend.cli.config_file import read_config
from tercet.frontend.cli.flags import as_flag, foreign_value, with_dotted_joined

__all__ = ["FlexibleArgumentParser"]


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Also reads underscores for dashes, `--name.key value` for an object in JSON, and `--config FILE`."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> tuple[Any, list[str]]:
        words = list(sys.argv[1:] if args is None else args)
        end = words.index("--") if "--" in words else len(words)
        flags = [self._with_dashes(word) for word in with_dotted_joined(words[:end])]
        if "--config" not in self._option_string_actions:
            flags = self._with_config(flags)
        return super().parse_known_args(flags + words[end:], namespace)

    def _with_dashes(self, word: str) -> str:
        name, equals, value = word.partition("=")
        if not name.startswith("--") or " " in name or name in self._option_string_actions:
            return word
        return name.replace("_", "-") + equals + value

    def _with_config(self, words: list[str]) -> list[str]:
        """The file's flags come first, so that the command line overrides them."""
        finder = argparse.ArgumentParser(self.prog, add_help=False, allow_abbrev=False)
        finder.add_argument("--config")
        found, others = finder.parse_known_args(words)
        if found.config is None:
            return words
        try:
            given = read_config(found.config)
        except (OSError, ValueError) as error:
            self.error(str(error))
        return [word for name, values in given.items() for word in self._as_words(name, values)] + others

    def _as_words(self, name: str, values: list[str]) -> list[str]:
        flag = self._with_dashes(f"--{name}")
        action = self._option_string_actions.get(flag)
        state = foreign_value(values)
        if action is not None and action.nargs == 0 and isinstance(state, bool):
            if state:
                return [flag]
            if isinstance(action, argparse.BooleanOptionalAction) and not name.startswith("no_"):
                return [as_flag(f"no_{name}")]
            return []
        if len(values) == 1:
            return [f"{flag}={values[0]}"]
        if not values:
            return []
        return [flag, *values]
