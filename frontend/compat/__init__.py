"""vLLM's names for options, which Python and the command line both read through this module.

A name is honoured, or accepted because there is nothing to do for it, or refused with the reason. An option that
Tercet really has never comes to the table.
"""

import difflib
import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from decimal import Decimal
from typing import Any

import msgspec

from tercet.core.config import EngineConfig
from tercet.frontend.compat.rules import RULES as RULES
from tercet.frontend.compat.rules import SERVER_RULES

log = logging.getLogger(__name__)


class OptionError(TypeError, ValueError):
    """Everything that is wrong with the options, be it their names or their values."""


# vLLM's name, and Tercet's with the change to the value.
RENAMED: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "num_gpu_blocks_override": ("num_kv_blocks", lambda count: count),
    "disable_log_requests": ("enable_log_requests", lambda is_off: not is_off),
}
# vLLM's short forms of one key in another option.
PARTS = {
    "spec_method": ("speculative_config", "method"),
    "spec_model": ("speculative_config", "model"),
    "spec_tokens": ("speculative_config", "num_speculative_tokens"),
    "language_model_only": ("limit_mm_per_prompt", "image"),
}
SET_BY_FOREIGN = {"convert", *(option for option, _ in PARTS.values())}
FOREIGN_NAMES = {*RULES, *RENAMED, *PARTS}
FOREIGN_ENGINE_NAMES = FOREIGN_NAMES - SERVER_RULES.keys()
SWITCHES = {"language_model_only", *(name for name, rule in RULES.items() if rule.is_switch)}
CONVERSIONS = {"embed": "embed", "embedding": "embed", "generate": "none"}  # a task or a runner, as a value of convert
# Tercet's option, and vLLM's other spellings of its values. None stands for the default.
SPELLINGS: dict[str, dict[str, Any]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "load_format": dict.fromkeys(["hf", "safetensors", "pt", "gguf"], "auto"),  # the files show which it is
    "max_model_len": {"auto": None, "-1": None},
    "device": {"gpu": "cuda"},
}
SIZE = re.compile(r"(\d{1,12}(?:\.\d{1,12})?)([kmgKMG])")
SIZED = ("max_model_len", "max_num_batched_tokens", "max_queued_bytes", "max_body_bytes", "max_tokens")


def respelled(name: str, value: Any) -> Any:
    """The value of one of Tercet's options, from any way in which vLLM takes it."""
    if name in SIZED and (size := SIZE.fullmatch(str(value))):  # 32K is 32,768, and 32k is 32,000
        return int(Decimal(size[1]) * (1024 if size[2].isupper() else 1000) ** ("kmg".index(size[2].lower()) + 1))
    if name == "limit_mm_per_prompt" and isinstance(value, Mapping):  # no prompt has these, so any limit holds
        return {kind: count for kind, count in value.items() if kind not in ("video", "audio")}
    if name == "dtype":
        value = str(value).removeprefix("torch.")
    return SPELLINGS.get(name, {}).get(str(value), value)


class Translation:
    """Sorts the options that Tercet does not have. `spell` writes a name as the user would."""

    def __init__(self, known: Collection[str], spell: Callable[[str], str]) -> None:
        self.values: dict[str, Any] = {}  # of Tercet's options
        self.problems: list[str] = []
        self._known, self._spell = known, spell
        self._unneeded: list[str] = []
        self._parts: dict[str, Any] = {}

    def add_foreign(self, name: str, value: Any) -> bool:
        """Returns whether the name is one of vLLM's."""
        if name in RENAMED and (ours := RENAMED[name][0]) in self._known:
            self.values[ours] = RENAMED[name][1](value)
        elif name in PARTS and PARTS[name][0] in self._known:
            if name != "language_model_only":
                self._parts[name] = value
            elif value:
                self._parts[name] = 0
        elif name in ("task", "runner") and str(value) in CONVERSIONS and "convert" in self._known:
            self.values.setdefault("convert", CONVERSIONS[value])
        elif (rule := RULES.get(name)) is None:
            return False
        elif rule.accepts(value):
            self._unneeded.append(f"{self._spell(name)} ({rule.reason.partition('. ')[0]})")
        else:
            is_word = isinstance(value, str | int) and name != "hf_token" and value is not True
            shown = f" {value!s:.40}" if is_word else ""
            self.problems.append(f"{self._spell(name)}{shown} is not supported: {rule.reason}.")
        return True

    def join_parts(self) -> None:
        """Call it once all options are there."""
        for name, value in self._parts.items():
            option, key = PARTS[name]
            whole = msgspec.to_builtins(self.values.get(option) or {})
            if not isinstance(whole, dict) or (whole.get(key) not in (None, value)):
                self.problems.append(f"{self._spell(name)} contradicts {self._spell(option)}. Give only one of them.")
            else:
                self.values[option] = whole | {key: value}

    def suggestion(self, name: str, others: Iterable[str] = ()) -> str:
        close = difflib.get_close_matches(name, [*self._known, *others], n=1, cutoff=0.75)
        return f" Did you mean {self._spell(close[0])}?" if close else ""

    def notes(self) -> list[str]:
        """One line, if there is anything to say."""
        if not self._unneeded:
            return []
        return [f"These options of vLLM's change nothing here: {'; '.join(self._unneeded)}."]


def engine_config(options: Mapping[str, Any]) -> EngineConfig:
    """From keyword arguments. As in vLLM, None leaves an option at its default."""
    types = {field.name: field.type for field in msgspec.structs.fields(EngineConfig)}
    translation = Translation(types, repr)
    defaults = EngineConfig(model="")
    for name, value in options.items():
        if name in SET_BY_FOREIGN and value == getattr(defaults, name):
            continue  # `EngineArgs` gives every option, and a default must contradict nothing
        if name in types:
            if value is not None and (value := respelled(name, value)) is not None:
                translation.values[name] = value
        elif (value is not None or name not in FOREIGN_NAMES) and not translation.add_foreign(name, value):
            translation.problems.append(f"There is no engine option {name!r}.{translation.suggestion(name)}")
    translation.join_parts()
    for name, value in translation.values.items():
        try:
            msgspec.convert(value, types[name])
        except msgspec.ValidationError as error:
            translation.problems.append(f"Bad engine option {name}: {str(error).replace('$', name)}.")
    if translation.problems:
        raise OptionError(" ".join(translation.problems))
    for note in translation.notes():
        log.warning("%s", note)
    return EngineConfig.from_options(**translation.values)


# What a program may look for in the package or on an `LLM`, and what to do instead.
ABSENT = {
    "llm_engine": "Use LLM.stream or LLM.as_completed, and LLM.stats, or start an LLMEngine in place of the LLM",
    **dict.fromkeys(("BeamSearchParams", "beam_search"), "Use SamplingParams(use_beam_search=True, n=width)"),
    "GuidedDecodingParams": "Use SamplingParams(structured_outputs=StructuredOutputsParams(...))",
    **dict.fromkeys(("collective_rpc", "apply_model"), "The model runs in other processes, which take no code"),
    **dict.fromkeys(("encode", "reward"), "Use LLM.embed or LLM.classify, which give one vector for a text"),
    "get_metrics": "Use LLM.stats",
}


def missing_name(owner: str, name: str, absent_error: type[Exception] = AttributeError) -> Exception:
    """`from module import name` would drop an `AttributeError`'s message, so a module asks for an `ImportError`."""
    if name in ABSENT:
        return absent_error(f"Tercet does not have vLLM's {name}. {ABSENT[name]}.")
    return AttributeError(f"{owner} has no attribute {name!r}")
