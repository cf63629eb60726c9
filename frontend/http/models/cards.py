"""What /v1/models says of the models and their adapters: OpenAI's fields, vLLM's, and llama.cpp's status."""

from tercet.frontend.api.json_text import Json
from tercet.frontend.http.models.entry import ModelEntry
from tercet.frontend.http.models.table import ModelTable


def all_cards(models: ModelTable) -> Json:
    cards = [_card(entry, name) for entry in models for name in (*entry.names, *entry.adapter_names)]
    return {"object": "list", "data": cards}


def one_card(models: ModelTable, name: str) -> Json:
    if models.only is not None:
        models.only.check_name(name)
    return _card(models.choose(name), name)


def _card(entry: ModelEntry, name: str) -> Json:
    model = entry.model
    max_model_len = entry.offer.engine.max_model_len
    adapter_paths = entry.offer.engine.named_adapters
    if model is not None:
        max_model_len = model.engine.info.max_model_len
        adapter_paths = {each: adapter.path for each, adapter in model.adapters.items()}
    return {
        "id": name,
        "object": "model",
        "created": entry.created,
        "owned_by": "tercet",
        "root": adapter_paths.get(name, entry.offer.engine.model),
        "parent": entry.name if name in adapter_paths else None,
        "alias_of": entry.name if name in entry.names[1:] else None,
        "max_model_len": max_model_len,
        "permission": [],
        "tasks": entry.traits.tasks,
        "takes_images": entry.traits.takes_images,
        "status": _status(entry),
    }


def _status(entry: ModelEntry) -> Json:
    status = entry.status
    if status == "failed":
        return {"value": "unloaded", "failed": True, "error": entry.error}
    if status == "loaded":
        return {"value": status, "memory_bytes": entry.memory_bytes, "expires_at": entry.expires_at}
    return {"value": status}
