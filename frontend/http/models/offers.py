"""What the operator offers to callers."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tercet.checkpoints.adapters import CONFIG_FILE as ADAPTER_CONFIG_FILE
from tercet.core.config import EngineConfig
from tercet.frontend.api.config import ApiConfig

FOREVER = math.inf
DEFAULT_KEEP_ALIVE = 300.0  # as in Ollama
UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
NUMBER = r"\d{1,20}(?:\.\d{0,20})?|\.\d{1,20}"
DURATION_PART = re.compile(rf"({NUMBER})({'|'.join(UNIT_SECONDS)})")
MAX_DURATION_LENGTH = 100
LONGEST_KEEP_ALIVE = 1e9  # seconds. A longer one is for ever, so that every expiry has a date
LATER_SHARD = re.compile(r".*-(?!00001)\d{5}-of-\d{5}")
FIRST_SHARD = re.compile(r"-00001-of-\d{5}$")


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
    """The name and the path of each checkpoint's folder and each GGUF file that lies directly in `folder`."""
    found = []
    for path in sorted(Path(folder).expanduser().absolute().iterdir()):
        if path.name.startswith("."):
            continue
        if _is_gguf_model(path):
            found.append((FIRST_SHARD.sub("", path.stem), str(path)))
        elif _holds_a_model(path):
            found.append((path.name, str(path)))
    return found


def _holds_a_model(folder: Path) -> bool:
    try:
        files = list(folder.iterdir())
    except OSError:  # a plain file, or a folder such as lost+found
        return False
    return any(file.name in ("config.json", ADAPTER_CONFIG_FILE) or _is_gguf_model(file) for file in files)


def _is_gguf_model(path: Path) -> bool:
    if path.suffix.lower() != ".gguf" or "mmproj" in path.name.lower():
        return False
    return not LATER_SHARD.fullmatch(path.stem) and path.is_file()
