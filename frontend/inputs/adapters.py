"""From the way a caller names an adapter to what the core needs of it."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

from tercet.checkpoints.adapters import adapter_digest, adapter_files
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import Adapter

MAX_REMEMBERED = 4096


@dataclass(frozen=True)
class LoRARequest:
    """An adapter in a folder or on the hub. Without a path, it is the one of that name in `lora_modules`."""

    lora_name: str
    lora_int_id: int = 1  # vLLM tells adapters apart by it; here they are told apart by their contents
    lora_path: str | os.PathLike[str] = ""


AdapterChoice = LoRARequest | Adapter | str | None  # a string is a name in `lora_modules`


def read_adapter(choice: AdapterChoice) -> Adapter | None:
    """Files are read again only if they have changed."""
    if choice is None or isinstance(choice, Adapter):
        return choice
    if isinstance(choice, str):
        return Adapter(choice)
    if not isinstance(choice, LoRARequest):
        raise InvalidRequestError(f"lora_request must be a LoRARequest or a name, not {type(choice).__name__}.")
    if not choice.lora_path:
        return Adapter(choice.lora_name)
    try:
        path = os.fspath(choice.lora_path)
        path = str(folder.absolute()) if (folder := Path(path).expanduser()).is_dir() else path
        files = adapter_files(path)
        versions = tuple((stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in map(Path.stat, files))
        return Adapter(choice.lora_name, path, _digest(*files, versions))
    except (OSError, ValueError, TypeError) as error:
        raise InvalidRequestError(f"The adapter {choice.lora_name!r:.300} cannot be used. {error!s:.500}") from None


@functools.lru_cache(MAX_REMEMBERED)
def _digest(config: Path, weights: Path, versions: object) -> str:
    return adapter_digest(config.read_bytes(), weights.read_bytes())
