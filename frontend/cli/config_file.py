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
        return _flags(typed or {}, written)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)  # the error's own text would quote the line, which may hold a key
        place = f", at line {mark.line + 1}" if mark else ""
        raise ValueError(f"{path} is not YAML: {getattr(error, 'problem', 'it cannot be read')}{place}.") from None


def words_of_item(item: str) -> dict[str, list[str]]:
    """As `read_config`, for one item of `models`, which is an object in JSON."""
    try:
        typed = json.loads(item)
    except (ValueError, RecursionError):
        raise ValueError(f"{item[:100]!r} is neither a model's name nor an object in JSON.") from None
    return _flags(typed, typed)


def _flags(typed: dict[Any, Any], written: Any) -> dict[str, list[str]]:
    flags = {}
    for key, value in typed.items():
        name = str(key).lstrip("-").replace("-", "_")
        if value is None:
            continue
        as_written = written.get(str(key), value)
        if name == "models":
            flags[name] = _model_items(value, as_written)
        else:
            flags[name] = _words(value, as_written)
    return flags


def _model_items(typed: Any, written: Any) -> list[str]:
    """`models` lists names and groups of flags, or maps the names under which they are served to either."""
    if isinstance(typed, dict):
        items = []
        for name, flags, as_written in zip(written, typed.values(), written.values(), strict=False):
            if not isinstance(flags, dict):
                flags, as_written = {"model": flags}, {"model": as_written}  # None leaves the name as the model
            items.append({"model": [name], "served_model_name": [name]} | _flags(flags, as_written))
        return list(map(json.dumps, items))
    if not isinstance(typed, list):
        return [_word(typed, written)]
    return [
        json.dumps(_flags(item, as_written)) if isinstance(item, dict) else _word(item, as_written)
        for item, as_written in zip(typed, written, strict=True)
    ]


def _words(typed: Any, written: Any) -> list[str]:
    if isinstance(typed, list) and not any(isinstance(item, list) for item in typed):
        return [_word(*pair) for pair in zip(typed, written, strict=True)]
    return [_word(typed, written)]


def _word(typed: Any, written: Any) -> str:
    return json.dumps(typed, default=str) if isinstance(typed, dict | list) else str(written)
