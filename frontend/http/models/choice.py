"""Which model a request means. A name is only ever compared with the operator's, and never opened."""

from collections.abc import Sequence

from tercet.frontend.api.responder import Refusal
from tercet.frontend.api.served import ANY_MODEL
from tercet.frontend.http.models.entry import ModelEntry

TAKE_ADAPTERS = "take adapters"  # stands for a task, on the route that adds one
MAX_LISTED = 20


def find(entries: Sequence[ModelEntry], name: str) -> ModelEntry | None:
    """The model that has this name, or an adapter of this name."""
    for entry in entries:
        if name in entry.names:
            return entry
    for entry in entries:
        if name in entry.adapter_names:
            return entry
    return None


def choose(entries: Sequence[ModelEntry], name: object, task: str) -> ModelEntry:
    """The model of that name. Without a name, it is the one that can do the task."""
    if name is not None and not isinstance(name, str):
        raise Refusal(400, "model must be a string.", param="model")
    if name and (entry := find(entries, name)):
        return entry
    if name and name not in ANY_MODEL:
        raise Refusal(404, f"There is no model {name[:256]!r} here. These are: {_listed(entries)}.", param="model")
    if len(entries) == 1:
        return entries[0]
    able = _able_to(task, entries)
    if len(able) == 1:
        return able[0]
    if able:
        advice = "Name one as model, in the body or as ?model=NAME"
        raise Refusal(400, f"Several models here can {task}. {advice}: {_listed(able)}.", param="model")
    raise Refusal(400, f"No model here is known to {task}. Name one as model: {_listed(entries)}.", param="model")


def _able_to(task: str, entries: Sequence[ModelEntry]) -> list[ModelEntry]:
    if task == TAKE_ADAPTERS:
        return [entry for entry in entries if entry.offer.engine.takes_adapters]
    able = [entry for entry in entries if task in entry.traits.tasks]
    if task == "score":  # an embedder scores too, but a reranker is made for it
        return [entry for entry in able if "embed" not in entry.traits.tasks] or able
    if task == "classify":  # and a reranker classifies too
        return [entry for entry in able if "score" not in entry.traits.tasks] or able
    return able


def _listed(entries: Sequence[ModelEntry]) -> str:
    names = ", ".join(repr(entry.name) for entry in entries[:MAX_LISTED])
    if len(entries) > MAX_LISTED:
        return f"{names}, and more that /v1/models lists"
    return names
