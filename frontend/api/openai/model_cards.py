"""What /v1/models says of the models and their adapters."""

from tercet.core.protocol.messages import Adapter
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.served import ServedModel, ServedModels


def all_cards(models: ServedModels) -> Json:
    cards = []
    for model in models:
        cards += [_card(model, name, None) for name in dict.fromkeys(model.names)]
        cards += [_card(model, name, adapter) for name, adapter in model.adapters.items()]
    return {"object": "list", "data": cards}


def one_card(models: ServedModels, name: str) -> Json:
    model = models.choose(name)
    return _card(model, name, model.adapter(name))


def _card(model: ServedModel, name: str, adapter: Adapter | None) -> Json:
    card = {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "tercet",
        "root": model.engine.info.model,
        "parent": None,
        "max_model_len": model.engine.info.max_model_len,
        "permission": [],
    }
    if adapter is not None:
        card["root"] = adapter.path
        card["parent"] = model.names[0]
    return card
