"""Loading a checkpoint's tokenizer, with its chat template."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from tercet.checkpoints.files import file_names, find_file
from tercet.checkpoints.gguf.locate import find_gguf

log = logging.getLogger(__name__)

ADVICE = "Name the model's own tokenizer with --tokenizer."
PROCESSOR_TEMPLATES = ("processor_config.json", "chat_template.json")  # in the order in which a processor prefers them
FEWEST_TOKENS = 8  # without its files, transformers makes up a tokenizer of special tokens and one or two others


def open_tokenizer(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    """transformers' tokenizer for a hub name, a folder or a GGUF file. Any failure is a ValueError."""
    try:
        has_own_files = (Path(name).expanduser() / "tokenizer_config.json").is_file()
        if not has_own_files and (shards := find_gguf(name, revision)):
            from tercet.checkpoints.gguf.file import GGUFFile
            from tercet.checkpoints.gguf.vocabulary import gguf_tokenizer

            return gguf_tokenizer(GGUFFile(shards))
        return _from_files(name, revision, trust_remote_code)
    except Exception as error:  # transformers' loaders raise every kind
        cause = first_line(error)
        advice = "" if "--tokenizer" in cause else f" {ADVICE}"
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
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _from_files(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    logging.getLogger("transformers.configuration_utils").addFilter(_is_news)
    # Where mistral-common is installed, transformers would return its tokenizer, which has another interface.
    options = {"revision": revision, "trust_remote_code": trust_remote_code, "mistral_format": False}
    tokenizer = AutoTokenizer.from_pretrained(os.path.expanduser(name), **options)
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) < FEWEST_TOKENS:
        raise ValueError("it has no vocabulary, as when its files are missing.")
    if Path(getattr(tokenizer, "vocab_file", None) or "").name == "tekken.json":
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        tokenizer = convert_tekken_tokenizer(tokenizer.vocab_file, tokenizer.chat_template)  # names its special tokens
        tokenizer.add_bos_token = True
    tokenizer.chat_template = _processor_template(name, revision) or tokenizer.chat_template
    return tokenizer


def _processor_template(name: str, revision: str | None) -> Any:
    """A model that takes images may keep its chat template with its processor, where the tokenizer does not look."""
    present = file_names(name, revision)
    paths = (find_file(name, file, revision) for file in PROCESSOR_TEMPLATES if file in present)
    return next(filter(None, (json.loads(path.read_bytes()).get("chat_template") for path in paths if path)), None)


def _is_news(record: logging.LogRecord) -> bool:
    """transformers warns of a model type that it lacks, such as Nemotron Parse's, though a tokenizer needs none."""
    return "to instantiate a model of type ``" not in record.getMessage()
