"""`--config FILE`: flags in YAML, as vLLM reads them."""

import json
from pathlib import Path
from typing import Any


def read_config(path: str) -> dict[str, list[str]]:
    """Each flag's words, by its name with underscores. Raises `ValueError`."""
    import yaml

    data = Path(path).read_bytes()
    try:
        # The second reading keeps each value as it is written, so that a key such as 007 is not taken for a number.
        typed, written = yaml.safe_load(data), yaml.load(data, yaml.BaseLoader)
        if not isinstance(typed, dict | None):
            raise ValueError(f"{path} must have a line like `max-model-len: 4096` for each flag.")
        values = {str(key): (value, written.get(str(key), value)) for key, value in (typed or {}).items()}
        return {key.lstrip("-").replace("-", "_"): _words(*pair) for key, pair in values.items() if pair[0] is not None}
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)  # the error's own text would quote the line, which may hold a key
        place = f", at line {mark.line + 1}" if mark else ""
        raise ValueError(f"{path} is not YAML: {getattr(error, 'problem', 'it cannot be read')}{place}.") from None


def _words(typed: Any, written: Any) -> list[str]:
    if isinstance(typed, list) and not any(isinstance(item, list) for item in typed):
        return [_word(*pair) for pair in zip(typed, written, strict=True)]
    return [_word(typed, written)]


def _word(typed: Any, written: Any) -> str:
    return json.dumps(typed, default=str) if isinstance(typed, dict | list) else str(written)
