"""From the way a caller names an adapter to what the core needs of it."""

import functools
import os
import shutil
import threading
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from tercet.checkpoints.adapters import adapter_digest, adapter_files, copy_adapter
from tercet.checkpoints.digests import FileVersion, file_version
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import Adapter
from tercet.core.transport.processes import private_folder

MAX_REMEMBERED = 4096
MAX_IDLE_COPIES = 16  # kept though nothing uses them now, so that call after call does not copy the same files


@dataclass(frozen=True)
class LoRARequest:
    """An adapter in a folder or on the hub. Without a path, it is the one of that name in `lora_modules`."""

    lora_name: str
    lora_int_id: int = 1  # vLLM tells adapters apart by it; here they are told apart by their contents
    lora_path: str | os.PathLike[str] = ""


AdapterChoice = LoRARequest | Adapter | str | None  # a string is a name in `lora_modules`
Versions = tuple[FileVersion, ...]


class KeptAdapter(Adapter, frozen=True, weakref=True):
    """While this object lives, the store has a copy of its files."""


class AdapterStore:
    """Copies of the adapters that callers give by path, in a folder where the workers look for each by its digest.

    A request, or a name that a server has loaded, then no longer depends on the caller's files.
    """

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._lock = threading.Lock()
        self._in_use: WeakValueDictionary[tuple[str, str, Versions], KeptAdapter] = WeakValueDictionary()
        self._recent: OrderedDict[KeptAdapter, KeptAdapter] = OrderedDict()
        self._copies: set[str] = set()  # their digests

    def keep(self, name: str, path: str, versions: Versions) -> Adapter:
        with self._lock:
            adapter = self._in_use.get((name, path, versions))
            if adapter is None:
                adapter = self._copy(name, path)
                self._in_use[name, path, versions] = adapter
                self._remove_unused()
            self._recent[adapter] = adapter
            self._recent.move_to_end(adapter)
            if len(self._recent) > MAX_IDLE_COPIES:
                self._recent.popitem(last=False)
        return adapter

    def _copy(self, name: str, path: str) -> KeptAdapter:
        if private_folder(str(self._folder)) != str(self._folder):  # which mends what a cleaner has removed
            raise OSError(f"The engine's folder {self._folder} is no longer its own.")
        digest = copy_adapter(path, self._folder)
        self._copies.add(digest)
        return KeptAdapter(name, path, digest)

    def _remove_unused(self) -> None:
        used = {adapter.digest for adapter in self._in_use.values()}
        for digest in self._copies - used:
            shutil.rmtree(self._folder / digest, ignore_errors=True)
        self._copies = used


def read_adapter(choice: AdapterChoice, store: AdapterStore | None = None) -> Adapter | None:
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
        path = _absolute(os.fspath(choice.lora_path))
        files = adapter_files(path)
        versions = tuple(map(file_version, files))
        if store is not None:
            return store.keep(choice.lora_name, path, versions)
        return Adapter(choice.lora_name, path, _digest(*files, versions))
    except (OSError, ValueError, TypeError) as error:
        raise InvalidRequestError(f"The adapter {choice.lora_name!r:.300} cannot be used. {error!s:.500}") from None


def _absolute(path: str) -> str:
    """A name on the hub stays as it is."""
    folder = Path(path).expanduser()
    return str(folder.absolute()) if folder.is_dir() else path


@functools.lru_cache(MAX_REMEMBERED)
def _digest(config: Path, weights: Path, versions: Versions) -> str:
    return adapter_digest(config.read_bytes(), weights.read_bytes())
