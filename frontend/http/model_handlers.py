"""The handlers that list, load, unload and watch the models. Looking at a model neither loads it nor keeps it."""

import asyncio
from typing import Annotated, Any

from msgspec import Struct
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

from tercet.core.config import doc
from tercet.core.protocol.errors import EngineError
from tercet.core.protocol.messages import Stats
from tercet.frontend.api import adapter_updates
from tercet.frontend.api.fields import read
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.responder import Refusal
from tercet.frontend.http.exchange import json_response
from tercet.frontend.http.logs import STATS_SECONDS
from tercet.frontend.http.models import cards
from tercet.frontend.http.models.entry import ModelEntry
from tercet.frontend.http.models.offers import keep_alive_seconds
from tercet.frontend.http.models.table import ModelTable
from tercet.frontend.http.route import HttpCall


class ModelBody(Struct, kw_only=True):
    model: Annotated[str, doc("A name that /models lists.")]
    keep_alive: Annotated[
        float | str | None, doc("When loading: how long it then stays without a request, such as 600, 10m or -1.")
    ] = None


def list_models(call: HttpCall) -> Json:
    return cards.all_cards(call.site.models)


def describe_model(call: HttpCall) -> Json:
    return cards.one_card(call.site.models, call.request.path_params["name"])


def load_model(call: HttpCall) -> Json:
    body = read(call.fields, ModelBody)
    keep_alive = asked_keep_alive(body.keep_alive)
    call.hold(call.entry, keep_alive).check_name(body.model)
    return {"success": True}


def asked_keep_alive(given: float | str | None) -> float | None:
    """A body's `keep_alive`, in seconds."""
    try:
        return None if given is None else keep_alive_seconds(given)
    except ValueError as error:
        raise Refusal(400, str(error), param="keep_alive") from None


def unload_model(call: HttpCall) -> Json:
    read(call.fields, ModelBody)
    if call.site.models.only is not None:
        raise Refusal(400, "A server of one model keeps it loaded, unless it is started with --keep-alive.")
    call.site.models.unload(call.entry)
    return {"success": True}


def load_adapter(call: HttpCall) -> Any:
    _check_adapters_may_change(call)
    name = read(call.fields, adapter_updates.UnloadBody).lora_name
    owner = call.site.models.find(name)
    if owner is not None and not call.model_name and name in owner.adapter_names:  # to replace it
        return adapter_updates.load(call.hold(owner), call.fields)
    if owner is not None and owner is not call.entry:
        raise Refusal(400, f"The name {name!r} belongs to the model {owner.name!r}. Choose another lora_name.")
    return adapter_updates.load(call.model, call.fields)


def unload_adapter(call: HttpCall) -> str:
    _check_adapters_may_change(call)
    name = read(call.fields, adapter_updates.UnloadBody).lora_name
    owner = call.site.models.find(name)
    if owner is None:
        raise Refusal(404, f"There is no adapter {name!r} here.")
    return adapter_updates.unload(call.hold(owner), call.fields)


def _check_adapters_may_change(call: HttpCall) -> None:
    if not call.site.config.allow_runtime_lora_updating:
        raise Refusal(404, "Adapters can be added and removed only with --allow-runtime-lora-updating.")


async def stats(call: HttpCall) -> Stats | Json:
    models = call.site.models
    if models.only is None and not call.model_name:
        return {"models": await _stats_by_name(models)}
    model = call.entry.model
    if model is None:
        raise Refusal(409, f"The model {call.entry.name!r} is not loaded, so it has no statistics.")
    return await asyncio.wrap_future(model.engine.stats())


async def health(call: HttpCall) -> Response:
    models = call.site.models
    if models.only is None and not call.model_name:
        states = await asyncio.gather(*(_state(entry, STATS_SECONDS) for entry in models))
        names = [entry.name for entry in models]
        return json_response({"status": "ready", "models": dict(zip(names, states, strict=True))})
    state = await _state(call.entry, STATS_SECONDS if models.only is None else None)
    return json_response({"status": state}, 503 if state in ("dead", "failed", "unresponsive") else 200)


async def metrics(call: HttpCall) -> Response:
    models = call.site.models
    answered = await _stats_by_name(models)
    replicas = {}
    for entry in models:
        if (model := entry.model) is not None:
            call.site.metrics.of(model)  # so that its series begin at zero, before its first request
        replicas[entry.name] = entry.history.latest if entry.name in answered else entry.history.at_rest
    text = call.site.metrics.render(replicas, list(models))
    return Response(text, media_type=CONTENT_TYPE_LATEST)


async def _state(entry: ModelEntry, timeout: float | None) -> str:
    model = entry.model
    if model is None:
        return entry.status
    try:
        return (await asyncio.wait_for(asyncio.wrap_future(model.engine.stats()), timeout)).state
    except EngineError:
        return "dead"
    except TimeoutError:
        return "unresponsive"


async def _stats_by_name(models: ModelTable) -> dict[str, Stats]:
    """Of the loaded models. One of several that does not answer is left out, and holds up no other."""
    found: dict[str, Stats] = {}

    async def ask(entry: ModelEntry) -> None:
        model = entry.model
        if model is None:
            return
        timeout = STATS_SECONDS if models.only is None else None
        try:
            stats = await asyncio.wait_for(asyncio.wrap_future(model.engine.stats()), timeout)
        except (EngineError, TimeoutError):
            return
        if entry.model is model:
            entry.history.note(stats.replicas)
            found[entry.name] = stats

    await asyncio.gather(*map(ask, models))
    return found
