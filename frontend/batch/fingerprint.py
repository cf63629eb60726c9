"""What a result came from: its prompt, its model and its settings.

Outputs on users' disks hold these digests. Whatever changes one for the same inputs needs a new record version.
A part may be added at the end, since a record is compared only by the parts that it has.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec import Struct, to_builtins
from msgspec.structs import replace

from tercet.checkpoints.adapters import CONFIG_FILE, base_model
from tercet.checkpoints.digests import content_digest, sampled_digest
from tercet.checkpoints.files import cached_names, commit_of, hub_cache
from tercet.checkpoints.gguf.locate import local_gguf, tagged_in_cache
from tercet.checkpoints.pooling_recipe import Module
from tercet.core.config import EngineConfig
from tercet.frontend.api.config import ApiConfig
from tercet.frontend.batch.media import file_digest, is_recording
from tercet.frontend.batch.options import CHAT_OPTIONS
from tercet.frontend.batch.rows import route_of
from tercet.frontend.inputs.adapters import LoRARequest, read_adapter
from tercet.frontend.inputs.documents import DocumentPage

CONTEXT_MARK = "len"  # which no digest in hex begins with
PROMPT_FIELDS = ("url", "prompt", "messages", "image")
POOLING_FIELDS = ("input", "query", "queries", "documents", "text_1", "text_2")
# The engine's options that make it another model. The rest decide where and how fast it runs, or what it admits.
MODEL_OPTIONS = (
    "tokenizer",
    "revision",
    "skip_tokenizer_init",
    "hf_overrides",
    "convert",
    "load_format",
    "generation_config",
    "override_generation_config",
    "dtype",
    "kv_cache_dtype",
    "quantization",
    "mm_processor_kwargs",
    "enable_return_routed_experts",
    "logprobs_mode",
    "mmproj",
)
CHECKPOINT_FILES = (
    "config.json",
    "generation_config.json",
    "quantize_config.json",  # this and the next say how older GPTQ and AWQ weights are read
    "quant_config.json",
    "*.safetensors",
    "pytorch_model*.bin",
    CONFIG_FILE,
    "adapter_model.bin",
)
# These count only in a folder that has modules.json, as sentence-transformers saves it.
MODULE_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "[0-9]*_*/*.*")
SAMPLES = 64
# Whatever is read of a folder. A log, a trainer's state or the batch's own files may lie there too, and do not count.
TOKENIZER_FILES = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "normalizer.json", "tekken.json"),
    *("*vocab*.json", "vocab.txt", "merges.txt", "bpe.codes", "*.model", "*.spm", "*.tiktoken"),
    *("chat_template.*", "additional_chat_templates/*", "*processor_config.json"),
)
MODEL_FILES = (
    *CHECKPOINT_FILES,
    *TOKENIZER_FILES,
    *("*.index.json", "hf_quant_config.json"),
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
)
FILES_OF_A_MODULE = ("config.json", "model.safetensors", "pytorch_model.bin")


class Fingerprint(Struct, frozen=True):
    prompt: str
    model: str = ""
    settings: str = ""
    files: str | None = None  # from `files_digest`
    max_model_len: int | None = None  # if that limit had a say in the result

    @classmethod
    def parse(cls, text: str) -> Self:
        text, _, limit = text.partition(f"-{CONTEXT_MARK}")
        parts: list[Any] = text.split("-")[:4]
        return replace(cls(*parts), max_model_len=int(limit) if limit.isdecimal() else None)

    def __str__(self) -> str:
        parts = [self.prompt, self.model, self.settings]
        if self.files is not None:
            parts.append(self.files)
        if self.max_model_len is not None:
            parts.append(f"{CONTEXT_MARK}{self.max_model_len}")
        return "-".join(parts)

    def differences(self, other: "Fingerprint") -> list[str]:
        """The names of the parts that both know, and that are not the same."""
        names = [name for name in ("prompt", "model", "settings") if getattr(self, name) != getattr(other, name)]
        if self.files and other.files and self.files != other.files and "model" not in names:
            names.append("model's files (weights, config, tokenizer or chat template)")
        if self.max_model_len and other.max_model_len and self.max_model_len != other.max_model_len:
            names.append(f"--max-model-len (it was {self.max_model_len})")
        return names


def fingerprint(fields: Mapping[str, Any], model: str) -> str:
    """`fields` are a row's own over the flags'. `model` is from `model_digest`."""
    names = (*PROMPT_FIELDS, "input", "instructions") if route_of(fields.get("url")) == "responses" else PROMPT_FIELDS
    of_prompt = {*names, "file"} if is_recording(fields) else set(names)
    if not fields.keys() & {"prompt", "messages", "image"}:
        of_prompt.update(POOLING_FIELDS)
    prompt = {name: value for name, value in fields.items() if name in of_prompt}
    settings = {name: value for name, value in fields.items() if name not in of_prompt}
    return str(Fingerprint(_digest(prompt), model, _digest(settings)))


def model_digest(config: EngineConfig) -> str:
    generates = config.convert == "none"  # as every folder once did, so it has the digest that it had then
    options = _were_set(MODEL_OPTIONS, config, EngineConfig(model="", convert="none" if generates else "auto"))
    return _digest(options | {"model": _checkpoint(config.model, with_modules=not generates)})


def files_digest(config: EngineConfig) -> str | None:
    """Of every byte that the model and its tokenizer are read from. None while some are yet to be downloaded."""
    code = ("*.py",) if config.trust_remote_code else ()
    with hub_cache(config.download_dir):
        sources = {"model": _contents(config.model, config.revision, MODEL_FILES + code)}
        if config.tokenizer:
            sources["tokenizer"] = _contents(config.tokenizer, None, TOKENIZER_FILES + code)
        if projector := _local_projector(config):
            sources["mmproj"] = content_digest(projector)
        if sources["model"] is not None:
            with contextlib.suppress(OSError, ValueError):  # the engine says what is wrong, once it starts
                base, revision = base_model(config.model, config.revision)
                if base != config.model:
                    sources["base"] = _contents(base, revision, MODEL_FILES + code)
    if None in sources.values():
        return None
    return _digest(sources)


def _local_projector(config: EngineConfig) -> Path | None:
    """The mmproj file, unless it is on the hub."""
    if config.mmproj:
        path = Path(config.mmproj).expanduser()
        return path if path.is_file() else None
    with contextlib.suppress(OSError, ValueError):  # the engine says what is wrong, once it starts
        if shards := local_gguf(config.model):
            from tercet.checkpoints.gguf.mmproj.locate import projector_beside

            return projector_beside(shards[0])
    return None


def hub_commit(name: str, revision: str | None) -> str | None:
    """The commit of a model that has been downloaded. It asks no server."""
    if Path(name).expanduser().exists():
        return None
    repository, _, tag = name.partition(":")
    if tag:
        cached = tagged_in_cache(repository, tag, revision)
        return None if cached is None else cached[1]
    return commit_of(name, revision) if cached_names(name, revision) else None


def _contents(name: str, revision: str | None, patterns: tuple[str, ...]) -> object:
    path = Path(name).expanduser()
    if not path.exists():
        return hub_commit(name, revision)
    shards = []
    with contextlib.suppress(OSError, ValueError):
        shards = local_gguf(name)
    digests: dict[str, object] = {"gguf": [content_digest(shard) for shard in shards]}
    if shards and not (path / "tokenizer_config.json").is_file():
        return digests
    files = {file for pattern in patterns for file in path.glob(pattern)}
    with contextlib.suppress(OSError, msgspec.DecodeError):
        for module in msgspec.json.decode((path / "modules.json").read_bytes(), type=list[Module]):
            files.update(path / module.path / file for file in FILES_OF_A_MODULE)
    return digests | {os.path.relpath(file, path): content_digest(file) for file in files if file.is_file()}


def adapter_digests(config: EngineConfig, model: str) -> dict[str, str]:
    """What stands in place of `model`, which is from `model_digest`, for a row that names an adapter."""
    adapters = (read_adapter(LoRARequest(name, lora_path=path)) for name, path in config.named_adapters.items())
    return {adapter.name: _digest([model, adapter.digest]) for adapter in adapters if adapter is not None}


def chat_settings(config: ApiConfig) -> dict[str, Any]:
    """What else decides a chat's result. A template counts by its text, not by its file's name."""
    return _were_set(CHAT_OPTIONS, replace(config, chat_template=config.read_template()), ApiConfig())


def _were_set(names: tuple[str, ...], config: object, defaults: object) -> dict[str, Any]:
    """An option at its default is left out, so that one that a later release adds changes no digest."""
    return {name: value for name in names if (value := getattr(config, name)) != getattr(defaults, name)}


def _checkpoint(model: str, with_modules: bool = True) -> str | list[str] | dict[str, str]:
    """A hub's name. A file or a folder counts by its contents, since it may be moved, or overwritten."""
    with contextlib.suppress(OSError, ValueError):  # the engine says what is wrong, once it starts
        if shards := local_gguf(model):
            return [sampled_digest(shard, SAMPLES) for shard in shards]
    has_modules = with_modules and Path(model, MODULE_FILES[0]).is_file()
    patterns = CHECKPOINT_FILES + MODULE_FILES if has_modules else CHECKPOINT_FILES
    files = [file for pattern in patterns for file in Path(model).glob(pattern)]
    digests = {file.relative_to(model).as_posix(): sampled_digest(file, SAMPLES) for file in files}
    if CONFIG_FILE in digests:
        with contextlib.suppress(OSError, ValueError):
            if not Path(base := base_model(model, None)[0], CONFIG_FILE).is_file():
                digests["base"] = _digest(_checkpoint(base))
    return digests or model


def _digest(value: Any) -> str:
    text = json.dumps(_canonical(value), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _canonical(value: Any) -> Any:
    """The same for any way of writing the same JSON. A file, held as bytes or as a path, becomes its SHA-256."""
    if isinstance(value, Struct):
        value = to_builtins(value)
    if isinstance(value, dict):
        return {str(key): _canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    if isinstance(value, DocumentPage):
        return [_canonical(value.document), value.number]
    if isinstance(value, Path):
        return file_digest(value)
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    return int(value) if isinstance(value, float) and value.is_integer() else value
