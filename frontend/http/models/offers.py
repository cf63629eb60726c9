"""What the operator offers to callers."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tercet.checkpoints.adapters import CONFIG_FILE as ADAPTER_CONFIG_FILE
from tercet.checkpoints.gguf.locate import SHARD, model_names
from tercet.core.config import EngineConfig
from tercet.frontend.api.config import ApiConfig

FOREVER = math.inf
DEFAULT_KEEP_ALIVE = 300.0  # as in Ollama
UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
NUMBER = r"\d{1,20}(?:\.\d{0,20})?|\.\d{1,20}"
DURATION_PART = re.compile(rf"({NUMBER})({'|'.join(UNIT_SECONDS)})")
MAX_DURATION_LENGTH = 100
LONGEST_KEEP_ALIVE = 1e9  # seconds. A longer one is for ever, so that every expiry has a date


@dataclass(frozen=True)
class ModelOffer:
    engine: EngineConfig
    api: ApiConfig
    keep_alive: float = DEFAULT_KEEP_ALIVE  # the seconds that it stays loaded without a request
    load_on_startup: bool = False
    connect: Sequence[str] = ()  # running cores, in place of an engine of its own
    has_own_memory_limit: bool = False  # the operator has sized its KV cache

    @property
    def names(self) -> list[str]:
        """Replies use the first."""
        return list(dict.fromkeys(self.api.served_model_name or [self.engine.model]))


def keep_alive_seconds(given: object) -> float:
    """Of a number of seconds, or of a duration such as "1h30m". A negative one is for ever. Raises `ValueError`."""
    text = str(given).strip()
    unsigned = text.removeprefix("-")
    seconds = math.nan
    if isinstance(given, int | float) and not isinstance(given, bool):
        seconds = min(abs(given), LONGEST_KEEP_ALIVE)
    elif re.fullmatch(NUMBER, unsigned):
        seconds = float(unsigned)
    elif 0 < len(unsigned) <= MAX_DURATION_LENGTH and not DURATION_PART.sub("", unsigned):
        seconds = sum(float(number) * UNIT_SECONDS[unit] for number, unit in DURATION_PART.findall(unsigned))
    if math.isnan(seconds):
        raise ValueError(f"keep_alive takes seconds, a duration such as 10m, or -1 for ever, not {text[:100]!r}.")
    if seconds >= LONGEST_KEEP_ALIVE or (seconds and text.startswith("-")):
        return FOREVER
    return float(seconds)


def models_in(folder: str) -> list[tuple[str, str]]:
    """The name and the path of each checkpoint's folder and each GGUF file in `folder`."""
    root = Path(folder).expanduser().absolute()
    found: dict[str, Path] = {}
    gguf_files = _gguf_files(root)
    for path in sorted(root.iterdir()):
        if path.name.startswith("."):
            continue
        try:
            is_checkpoint = any((path / name).exists() for name in ("config.json", ADAPTER_CONFIG_FILE))
            inner_files = _gguf_files(path)
        except OSError:  # a plain file, or a folder such as lost+found
            continue
        if len(inner_files) > 1 and not is_checkpoint:  # several quantisations, between which the name must choose
            gguf_files += inner_files
        elif inner_files or is_checkpoint:
            found[path.name] = path
    for path in gguf_files:
        name = SHARD.sub("", path.name)[: -len(".gguf")]
        if name in found:  # as when the file lies beside the folder that it was made from
            name = str(path.relative_to(root))
        found[name] = path
    return [(name, str(path)) for name, path in sorted(found.items())]


def _gguf_files(folder: Path) -> list[Path]:
    names = [file.name for file in folder.iterdir() if file.is_file() and not file.name.startswith(".")]
    return [folder / name for name in model_names(names)]
