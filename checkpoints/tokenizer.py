"""Loading a checkpoint's tokenizer, with its chat template."""

import logging
from pathlib import Path
from typing import Any

from tercet.checkpoints.gguf.locate import find_gguf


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
        raise ValueError(f"The tokenizer of {name} cannot be loaded: {first_line(error)}") from None


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _from_files(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    logging.getLogger("transformers.configuration_utils").addFilter(_is_news)
    return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)


def _is_news(record: logging.LogRecord) -> bool:
    """transformers warns of a model type that it lacks, such as Nemotron Parse's, though a tokenizer needs none."""
    return "to instantiate a model of type ``" not in record.getMessage()
