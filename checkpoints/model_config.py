"""A checkpoint's config, with the values that `hf_overrides` replaces."""

import os
from collections.abc import Mapping
from typing import Any

from tercet.checkpoints.adapters import base_model
from tercet.checkpoints.files import hub_options
from tercet.checkpoints.gguf.locate import find_gguf


def transformers_config(
    model: str,
    revision: str | None,
    overrides: Mapping[str, Any],
    trust_remote_code: bool = False,
    *,
    with_images: bool = False,
    mmproj: str | None = None,
) -> Any:
    """`with_images` and `mmproj` are for a GGUF file, whose config is otherwise that of a text model."""
    from transformers import AutoConfig

    model, revision = base_model(os.path.expanduser(model), revision)
    if not (shards := find_gguf(model, revision)):
        hub = hub_options(model, revision)
        return AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code, **hub, **overrides)
    from tercet.checkpoints.gguf.model import GGUFModel

    stored = GGUFModel(shards)
    if with_images:
        stored.take_pictures(model, revision, mmproj)
    return AutoConfig.for_model(**stored.overridden(overrides))


def merged(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Objects are merged, so that one value of a nested config can be replaced."""
    return dict(config) | {
        key: merged(config[key], value) if isinstance(value, dict) and isinstance(config.get(key), dict) else value
        for key, value in overrides.items()
    }
