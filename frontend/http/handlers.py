"""The handlers that need more of a request, or of the server, than the model and the body."""

from importlib.resources import files
from typing import Any

from starlette.responses import Response

from tercet.core.protocol.errors import TercetError
from tercet.frontend.api import tgi
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.openai import response_events, tokenizing
from tercet.frontend.api.responder import Refusal
from tercet.frontend.http.exchange import error_response
from tercet.frontend.http.route import HEAVY_THREADS, LIGHT_THREADS, HttpCall
from tercet.frontend.tasks.pooling import dialects

PAGE = files("tercet.frontend.http") / "page"
PAGE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "txt": "text/plain"}
PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # so that the files of two releases are never mixed
}


def create_response(call: HttpCall) -> Any:
    return response_events.respond(call.model, call.fields, call.key.responses)


def stored_response(call: HttpCall) -> Any:
    if call.request.query_params.get("stream", "false") != "false":
        raise Refusal(400, "A stored response cannot be streamed. Leave stream out.")
    return call.key.responses.reply(call.request.path_params["name"])


def delete_response(call: HttpCall) -> Json:
    return call.key.responses.delete(call.request.path_params["name"])


def tokenize(call: HttpCall) -> Any:
    """vLLM and TGI both have this route, and TGI's body is the one with `inputs`."""
    is_tgi = isinstance(call.fields, dict) and call.fields.get("inputs") is not None
    if not is_tgi:
        return tokenizing.tokenize(call.model, call.fields)
    try:
        return tgi.tokenize(call.model, call.fields)
    except TercetError as error:
        return error_response(error, tgi.error_reply)


def generate_or_embed(call: HttpCall) -> Any:
    """TGI and TEI both answer at the root, where Hugging Face's clients post."""
    models = call.site.models
    can_generate = any("generate" in entry.traits.tasks for entry in models)
    entry = models.choose(call.model_name, "generate" if can_generate else "embed")
    if "embed" in entry.traits.tasks:
        return dialects.tei_embed(call.hold(entry), call.fields)
    return tgi.generate(call.hold(entry), call.fields)


def tokenizer_info(call: HttpCall) -> Json:
    return tokenizing.tokenizer_info(call.model)


def info(call: HttpCall) -> Json:
    from tercet.frontend.inputs.vision.families import family_of  # and numpy, which delays a start

    is_watching = call.request.query_params.get("autoload") == "false"  # which must not keep the model either
    model = call.entry.model if is_watching else call.model
    if model is None:
        raise Refusal(409, f"The model {call.entry.name!r} is not loaded.")
    described = tgi.describe(model.engine.info, model.names[0], LIGHT_THREADS + HEAVY_THREADS)
    for_page = {
        "chat": bool(model.template),
        "takes_task_prompt": family_of(model.engine.info.model_type).standard_prompt != "",
        "max_body_bytes": call.site.config.max_body_bytes,
        "engine": model.engine.info,
    }
    return described | for_page


def openapi(call: HttpCall) -> Json:
    return call.site.openapi()


def page(call: HttpCall) -> Response:
    name = call.request.path_params.get("name", "index.html")
    if name not in (file.name for file in PAGE.iterdir()):
        raise Refusal(404, "The page has no such file.")
    media_type = PAGE_TYPES[name.split(".")[-1]]
    return Response((PAGE / name).read_bytes(), headers=PAGE_HEADERS, media_type=media_type)
