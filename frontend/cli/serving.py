"""From the flags of `tercet serve` to the models that it offers.

A flag on the command line, or at the top of the config file, holds for every model. An item of the file's `models`
may give its own model another value.
"""

import logging
from pathlib import Path

from tercet.checkpoints.ollama import is_store
from tercet.core.config import EngineConfig
from tercet.frontend.api.config import ApiConfig
from tercet.frontend.cli.config_file import words_of_item
from tercet.frontend.cli.flags import UsageError, Values, as_flag, flags_of, read_values, values_for, without_negations
from tercet.frontend.cli.ollama_store import with_stored, with_whole_store
from tercet.frontend.cli.options import OfferFlags, ServeFlags
from tercet.frontend.http.models.offers import DEFAULT_KEEP_ALIVE, FOREVER, ModelOffer, keep_alive_seconds, models_in
from tercet.frontend.http.server_config import ServerConfig

log = logging.getLogger(__name__)

SERVER_WIDE = ("download_dir", "max_body_bytes", "max_stored_response_bytes")
# Each of these names something of one model's.
PARTICULAR = (
    *("served_model_name", "tokenizer", "revision", "mmproj", "lora_modules"),
    *("zmq", "worker_endpoint", "connect"),
)
KV_SIZES = ("num_kv_blocks", "kv_cache_share")
WITH_CONNECT = ("model", "tokenizer", "trust_remote_code", "zmq_keys")


def wants_a_table(values: Values) -> bool:
    """Otherwise the server has one model, which it loads at once and keeps."""
    return any(name in values for name in ("models", "models_dir", "models_max", "keep_alive"))


def offers_of(values: Values) -> list[ModelOffer]:
    items = [{"model": values["model"]}] if "model" in values else []
    items += map(_read_item, values.get("models", ()))
    folder = values.get("models_dir")
    store = None
    if folder is not None and is_store(Path(folder).expanduser()):
        store = Path(folder).expanduser()
        items = with_whole_store(items, store)
    elif folder is not None:
        items = _with_folder(items, folder)
    if not items:
        raise UsageError("Name a model, or a folder that holds some with --models-dir.")
    if len(items) > 1 and (particular := [name for name in PARTICULAR if name in values]):
        raise UsageError(f"{particular[0]} belongs to one model. Put it in that model's item of models, in --config.")
    return [_offer(values, item, store) for item in items]


def _read_item(word: str) -> Values:
    """A model's name, or its flags, which the config file has turned into JSON."""
    if not word.startswith("{"):
        return {"model": word}
    flags = [*flags_of(EngineConfig), *flags_of(ApiConfig), *flags_of(OfferFlags)]
    by_name = {flag.field.name: flag for flag in flags if flag.field.name not in SERVER_WIDE}
    try:
        given = words_of_item(word)
    except ValueError as error:
        raise UsageError(str(error)) from None
    if not given.get("model"):
        raise UsageError("Each item of models needs a line like `model: NAME`.")
    place = f"In the options of {given['model'][0][:200]!r}"
    server_flags = {*ServerConfig.__struct_fields__, *ServeFlags.__struct_fields__, *SERVER_WIDE}
    if misplaced := sorted(given.keys() & server_flags - by_name.keys()):
        raise UsageError(f"{place}: {as_flag(misplaced[0])} holds for the whole server. Move it to the top.")
    notes: list[str] = []
    try:
        item = read_values("tercet serve", without_negations(dict(given), by_name), by_name, notes=notes)
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
    for note in notes:
        log.warning("%s: %s", place, note)
    return item


def _with_folder(items: list[Values], folder: str) -> list[Values]:
    """An item whose model is the name or the path of one in the folder gives that one its options."""
    found = models_in(folder)
    if not found:
        raise UsageError(f"{folder} holds no .gguf file, and no folder with a config.json or a .gguf file.")
    items = list(items)
    for name, path in found:
        places = [place for place, item in enumerate(items) if item["model"] in (name, path)]
        for place in places:
            items[place] = {"served_model_name": [name]} | items[place] | {"model": path}
        if not places:
            items.append({"model": path, "served_model_name": [name]})
    return items


def _offer(shared: Values, own: Values, store: Path | None) -> ModelOffer:
    values = with_stored(shared | own, store)
    flags = OfferFlags(**values_for(OfferFlags, values))
    try:
        if flags.connect and (given := values_for(EngineConfig, own).keys() - WITH_CONNECT):
            raise ValueError(f"With connect no engine starts here, so {min(given)} would have no effect.")
        keep_alive = FOREVER if flags.load_on_startup else DEFAULT_KEEP_ALIVE
        if flags.keep_alive is not None:
            keep_alive = keep_alive_seconds(flags.keep_alive)
        return ModelOffer(
            EngineConfig.from_options(**values_for(EngineConfig, values)),
            ApiConfig(**values_for(ApiConfig, values)),
            keep_alive=keep_alive,
            load_on_startup=flags.load_on_startup,
            connect=flags.connect,
            has_own_memory_limit="gpu_memory_utilization" in own or bool(values.keys() & KV_SIZES),
        )
    except ValueError as error:
        raise UsageError(f"In the options of {own['model'][:200]!r}: {error}") from None
