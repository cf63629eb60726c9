"""Loading a checkpoint's tokenizer, with its chat template."""

import inspect
import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from tercet.checkpoints.adapters import source_of
from tercet.checkpoints.files import cached_names, file_names, find_file, hub_options
from tercet.checkpoints.gguf.locate import find_gguf
from tercet.checkpoints.quick_imports import shorten_transformers_import
from tercet.core.transport.contexts import collector_paused

log = logging.getLogger(__name__)

ADVICE = "Name the model's own tokenizer with tokenizer=NAME."
PROCESSOR_TEMPLATES = ("processor_config.json", "chat_template.json")  # in the order in which a processor prefers them
FEWEST_TOKENS = 8  # without its files, transformers makes up a tokenizer of special tokens and one or two others
TOKENIZER_FILE = re.compile(r"[^/]*(token|vocab|merges|tekken|\.model$|\.spm$|\.py$)|[^/]*chat_template")
CLASS_HINTS = ("model_type", "model_name", "tokenizer_class")  # what AutoTokenizer reads of a model's config


@collector_paused()
def open_tokenizer(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    """transformers' tokenizer for a hub name, a folder or a GGUF file. Any failure is a ValueError."""
    shorten_transformers_import()
    try:
        name, revision = source_of("tokenizer_config.json", name, revision)
        has_own_files = (Path(name).expanduser() / "tokenizer_config.json").is_file()
        if not has_own_files and (shards := find_gguf(name, revision)):
            from tercet.checkpoints.gguf.file import GGUFFile
            from tercet.checkpoints.gguf.vocabulary import gguf_tokenizer

            return gguf_tokenizer(GGUFFile(shards))
        return _from_files(name, revision, trust_remote_code)
    except Exception as error:  # transformers' loaders raise every kind
        cause = first_line(error)
        advice = "" if "tokenizer=NAME" in cause else f" {ADVICE}"
        raise ValueError(f"The tokenizer of {name} cannot be loaded: {cause}{advice}") from None


def check_tokenizer_fits(tokenizer: Any, name: str, vocab_size: int) -> None:
    """A model's vocabulary may be padded, and a tokenizer may have added tokens that the model never learnt."""
    ids = set(tokenizer.get_vocab().values())
    sizes = f"The tokenizer of {name} has {len(ids):,} tokens, and the model has {vocab_size:,}"
    if max(ids - tokenizer.added_tokens_decoder.keys()) >= vocab_size or len(ids) < vocab_size / 2:
        raise ValueError(f"{sizes}, so they do not belong together. {ADVICE}")
    if len(ids) < 0.9 * vocab_size:
        log.warning("%s. If the tokenizer is another model's, the output will be nonsense.", sizes)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:1000] or type(error).__name__


def _from_files(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer, PreTrainedConfig

    logging.getLogger("transformers.configuration_utils").addFilter(_is_news)
    # Where mistral-common is installed, transformers would return its tokenizer, which has another interface.
    options: dict[str, Any] = {"trust_remote_code": trust_remote_code, "mistral_format": False}
    options |= hub_options(name, revision)
    revision = options["revision"]
    present = cached_names(name, revision) if options["local_files_only"] else file_names(name, revision)

    def read(file: str) -> dict[str, Any]:
        path = find_file(name, file, revision) if file in present else None
        return dict(json.loads(path.read_bytes())) if path else {}

    # A family's config class imports much of transformers' models, which takes as long as torch does. AutoTokenizer
    # needs that class only if the tokenizer's own files name none, or bring their own code.
    if (own := read("tokenizer_config.json")).get("tokenizer_class") and "auto_map" not in own:
        hints = {key: value for key, value in read("config.json").items() if key in CLASS_HINTS}
        options["config"] = PreTrainedConfig(name_or_path=name, **hints)
    # transformers would ask the hub, one round trip at a time, for each file that a tokenizer might have.
    if "tokenizer.json" in present and "config" in options and not Path(name).expanduser().is_dir():
        missing = set(present) - set(cached_names(name, revision))  # none, if the hub gave no list
        options["local_files_only"] |= bool(missing) and not any(map(TOKENIZER_FILE.match, missing))
    tokenizer = AutoTokenizer.from_pretrained(os.path.expanduser(name), **options)
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) < FEWEST_TOKENS:
        raise ValueError("it has no vocabulary, as when its files are missing.")
    if Path(getattr(tokenizer, "vocab_file", None) or "").name == "tekken.json":
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        tokenizer = convert_tekken_tokenizer(tokenizer.vocab_file, tokenizer.chat_template)  # names its special tokens
        tokenizer.add_bos_token = True
    # A model that takes images may keep its chat template with its processor, where the tokenizer does not look.
    templates = (read(file).get("chat_template") for file in PROCESSOR_TEMPLATES)
    tokenizer.chat_template = next(filter(None, templates), tokenizer.chat_template)
    _drop_building_tables(tokenizer)
    return tokenizer


def _drop_building_tables(tokenizer: Any) -> None:
    """A family's constructor keeps the tables from which it has built the Rust tokenizer, and they double its memory.

    They stay if the family has other methods, which might read them.
    """
    from transformers import PreTrainedTokenizerFast

    family = type(tokenizer)
    methods = [name for name, member in vars(family).items() if inspect.isfunction(member) or type(member) is property]
    if family.__bases__ == (PreTrainedTokenizerFast,) and methods == ["__init__"]:
        vars(tokenizer).pop("_vocab", None)
        vars(tokenizer).pop("_merges", None)


def _is_news(record: logging.LogRecord) -> bool:
    """transformers warns of a model type that it lacks, such as Nemotron Parse's, though a tokenizer needs none."""
    return "to instantiate a model of type ``" not in record.getMessage()
