"""Ollama's routes over the table of models: names with tags, `keep_alive`, and the lists.

Clients ask /api/show about every model that is listed, so it loads none.
"""

import functools
import hashlib
import time
from collections.abc import Callable
from importlib.metadata import version as installed_version
from typing import Any

from msgspec import Struct

from tercet.checkpoints.ollama import with_tag, without_default_tag
from tercet.core.protocol.errors import EngineError
from tercet.frontend.api.fields import present, read
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.ollama import generation
from tercet.frontend.api.ollama.common import OllamaBody, timestamp
from tercet.frontend.api.ollama.replies import OllamaReply
from tercet.frontend.api.responder import Refusal
from tercet.frontend.api.served import ServedModel
from tercet.frontend.engine.handle import tokenizer_of
from tercet.frontend.http.model_handlers import asked_keep_alive
from tercet.frontend.http.models.entry import ModelEntry
from tercet.frontend.http.route import HttpCall
from tercet.frontend.inputs.chat.template import ChatTemplate
from tercet.frontend.inputs.infill import infill_syntax
from tercet.frontend.inputs.tokenizer import TextEncoder
from tercet.frontend.tasks.pooling import dialects

API_VERSION = "0.12.11"  # the first Ollama with all that these routes take. Clients compare it with what they need
NEVER = 2**33  # as an expiry: in the year 2242, since Ollama also gives a far date


class NameBody(Struct):
    model: str = ""
    name: str = ""  # the older field for it


def chat(call: HttpCall) -> Any:
    if not present(call.fields).get("messages"):
        return _only_load(call) | {"message": {"role": "assistant", "content": ""}}
    return _generation(call, generation.chat)


def generate(call: HttpCall) -> Any:
    if not any(map(present(call.fields).get, ("prompt", "suffix", "images"))):
        return _only_load(call) | {"response": ""}
    return _generation(call, generation.generate)


def embed(call: HttpCall) -> Any:
    return dialects.ollama_embed(_hold(call), call.fields, _load_seconds(call))


def embedding(call: HttpCall) -> Any:
    return dialects.ollama_embedding(_hold(call), call.fields)


def version(call: HttpCall) -> Json:
    return {"version": API_VERSION, "tercet": installed_version("tercet")}


def tags(call: HttpCall) -> Json:
    listed = []
    for entry in call.site.models:
        about = {"modified_at": _modified_at(entry), "size": entry.traits.file_bytes}
        listed += [_listing(entry, name) | about for name in (entry.name, *entry.adapter_names)]
    return {"models": listed}


def loaded(call: HttpCall) -> Json:
    listed = []
    for entry in call.site.models:
        if (model := entry.model) is not None:
            info = model.engine.info
            about = {
                "size": entry.memory_bytes,
                "size_vram": 0 if info.device == "cpu" else entry.memory_bytes,
                "expires_at": timestamp(entry.expires_at or NEVER),
                "context_length": info.max_model_len,
            }
            listed.append(_listing(entry, entry.name) | about)
    return {"models": listed}


def show(call: HttpCall) -> Json:
    entry = _named_entry(call)
    traits = entry.traits
    template, capabilities = _text_traits(entry)
    if traits.takes_images:
        capabilities = (*capabilities, "vision")
    model_info: Json = {"general.architecture": traits.model_type, "general.basename": entry.name}
    if traits.context_length:
        model_info[f"{traits.model_type}.context_length"] = traits.context_length
    return {
        "modified_at": _modified_at(entry),
        "template": template,
        "system": entry.offer.api.default_system_prompt or "",
        "details": _details(entry),
        "model_info": model_info,
        "capabilities": capabilities,
    }


def pull(call: HttpCall) -> Json:
    """Clients pull a model to be sure that it is there. Nothing is fetched, and any other name gets a 404."""
    _named_entry(call)
    return {"status": "success"}


def _named_entry(call: HttpCall) -> ModelEntry:
    body = read(call.fields, NameBody)
    call.fields["model"] = body.model or body.name
    return _entry(call)


def _generation(call: HttpCall, respond: Callable[[ServedModel, Any], OllamaReply]) -> OllamaReply:
    model = _hold(call)
    load_seconds = _load_seconds(call)
    reply = respond(model, call.fields)
    reply.load_seconds = load_seconds
    return reply


def _only_load(call: HttpCall) -> Json:
    """A body without a prompt loads its model, or unloads it if `keep_alive` is 0."""
    reason = "load"
    if _keep_alive(call) == 0 and call.site.models.only is None:
        entry = _entry(call)
        if entry.has_changes:
            raise Refusal(409, f"Unloading {entry.name!r} would undo callers' changes, so only /models/unload does it.")
        call.site.models.expire(entry)
        reason = "unload"
    else:
        _hold(call)
    name = call.model_name or call.entry.name
    return {"model": name, "created_at": timestamp(time.time()), "done": True, "done_reason": reason}


def _hold(call: HttpCall) -> ServedModel:
    keep_alive = _keep_alive(call)
    return call.hold(_entry(call), keep_alive)


def _load_seconds(call: HttpCall) -> float:
    assert call.lease is not None
    return time.monotonic() - call.lease.asked_at


def _keep_alive(call: HttpCall) -> float | None:
    return asked_keep_alive(read(call.fields, OllamaBody).keep_alive)


def _entry(call: HttpCall) -> ModelEntry:
    """A name means the same with and without `:latest`, so the body gets the one that is served."""
    models = call.site.models
    name = call.model_name
    if name and isinstance(name, str):
        spellings = (name, with_tag(name), without_default_tag(name))
        call.fields["model"] = name = next(filter(models.find, spellings), name)
        if models.only is not None:
            models.only.check_name(name)
    return call.entry


def _listing(entry: ModelEntry, name: str) -> Json:
    """The digest tells models and their versions apart. It is none of the weights', which may not be here yet."""
    identity = f"{name}\0{entry.traits.file_bytes}\0{entry.traits.modified}"
    digest = hashlib.sha256(identity.encode(errors="replace")).hexdigest()
    return {"name": name, "model": name, "digest": digest, "details": _details(entry)}


def _details(entry: ModelEntry) -> Json:
    family = entry.traits.model_type
    unknown = dict.fromkeys(("parent_model", "format", "parameter_size", "quantization_level"), "")
    return unknown | {"family": family, "families": [family]}


def _modified_at(entry: ModelEntry) -> str:
    return timestamp(entry.traits.modified or entry.created)


@functools.cache
def _text_traits(entry: ModelEntry) -> tuple[str, tuple[str, ...]]:
    """The chat template, and what Ollama calls the model's capabilities with text."""
    tasks = entry.traits.tasks
    if "embed" in tasks:
        return "", ("embedding",)
    if not tasks:
        raise EngineError(f"Nothing is known of {entry.name!r} until it has been loaded. {entry.error or ''}".strip())
    if "generate" not in tasks:
        return "", ()
    tokenizer = _tokenizer(entry)
    capabilities = ["completion"]
    if tokenizer is None:
        return "", tuple(capabilities)
    text = entry.offer.api.read_template() or ""
    if text or tokenizer.chat_template:
        text = tokenizer.get_chat_template(text or None)
        capabilities.append("tools")
        if entry.offer.api.reasoning_parser or ChatTemplate(TextEncoder(tokenizer), text, None).reasoning:
            capabilities.append("thinking")
    if infill_syntax(tokenizer.get_added_vocab()):
        capabilities.append("insert")
    return text, tuple(capabilities)


def _tokenizer(entry: ModelEntry) -> Any:
    if (model := entry.model) is not None:
        return model.engine.tokenizer
    return tokenizer_of(entry.offer.engine)
