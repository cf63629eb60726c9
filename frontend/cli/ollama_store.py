"""A model in Ollama's store as an item of `tercet serve`, with what its Modelfile has set."""

import logging
import os
from pathlib import Path

import msgspec

from tercet.checkpoints import ollama
from tercet.core.config import GenerationOverrides
from tercet.core.wording import describe
from tercet.frontend.api.ollama.common import REPEAT_LAST_N, settings_among
from tercet.frontend.cli.flags import UsageError, Values

log = logging.getLogger(__name__)

OVERRIDES = "override_generation_config"
# Ollama's parameters, as that option names them.
PARAMETERS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")},
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "repeat_last_n",
    "num_predict": "max_new_tokens",
    "stop": "stop_strings",
}


def with_stored(values: Values, store: Path | None = None) -> Values:
    """The same flags, unless their model is a name in the store. A path comes first, and the Hub for `owner/repo`."""
    name = values["model"]
    tagged = ollama.with_tag(name)
    if os.path.exists(os.path.expanduser(name)) or ("/" in name and name != tagged):
        return values
    store = store or ollama.default_store()
    manifest = ollama.manifests_in(store).get(tagged)
    if manifest is None:
        return values
    try:
        stored = _item(store, tagged, manifest)
    except (OSError, ValueError) as error:
        raise UsageError(f"{name} in Ollama's store cannot be served. {error}") from None
    joined = stored | values | {"model": stored["model"]}
    if OVERRIDES in stored and OVERRIDES in values:  # a flag replaces only the settings that it names
        settings = msgspec.to_builtins(stored[OVERRIDES]) | msgspec.to_builtins(values[OVERRIDES])
        joined[OVERRIDES] = msgspec.convert(settings, GenerationOverrides)
    return joined


def with_whole_store(items: list[Values], store: Path) -> list[Values]:
    """With an item for each model that has none yet. One that cannot be served keeps no other from being so."""
    named = {ollama.with_tag(item["model"]) for item in items}
    items = list(items)
    for name, manifest in ollama.manifests_in(store).items():
        if name in named:
            continue
        try:
            _overrides(ollama.read_model(store, manifest).parameters)
        except (OSError, ValueError) as error:
            log.warning("%s is not offered. %s", name, error)
        else:
            items.append({"model": name})
    return items


def _item(store: Path, name: str, manifest: Path) -> Values:
    model = ollama.read_model(store, manifest)
    names = dict.fromkeys([name, ollama.without_default_tag(name)])
    item: Values = {"model": str(model.weights), "served_model_name": list(names)}
    if model.projector is not None:
        item["mmproj"] = str(model.projector)
    if model.system:
        item["default_system_prompt"] = model.system
    if (overrides := _overrides(model.parameters)) != GenerationOverrides():
        item[OVERRIDES] = overrides
    if others := ", ".join(sorted(settings_among(model.parameters).keys() - PARAMETERS.keys())):
        log.info("Of the parameters of %s, these apply only if a request gives them: %s.", name, others)
    return item


def _overrides(parameters: Values) -> GenerationOverrides:
    """Raises `ValueError`."""
    overrides = {PARAMETERS[key]: value for key, value in settings_among(parameters).items() if key in PARAMETERS}
    if overrides.get("max_new_tokens") in (0, -1, -2):  # no limit
        del overrides["max_new_tokens"]
    if "repetition_penalty" in overrides:
        overrides.setdefault("repeat_last_n", REPEAT_LAST_N)
    try:
        return msgspec.convert(overrides, GenerationOverrides)
    except msgspec.ValidationError as error:
        raise ValueError(f"It has a bad parameter: {describe(error)}") from None
