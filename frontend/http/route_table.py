"""Every route but the probes. A row is served, guarded and described in /openapi.json."""

from functools import partial

from tercet.core.protocol.messages import Stats
from tercet.frontend.api import adapter_updates, anthropic, infill, tgi, token_ids
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.ollama import common as ollama
from tercet.frontend.api.ollama.generation import OllamaChatBody, OllamaGenerateBody
from tercet.frontend.api.openai import chat_completions, completions, errors, responses, tokenizing
from tercet.frontend.api.openai.choices import Completion
from tercet.frontend.http import handlers, model_handlers, ollama_handlers
from tercet.frontend.http import training_handlers as training
from tercet.frontend.http.exchange import ErrorReply
from tercet.frontend.http.models.choice import TAKE_ADAPTERS
from tercet.frontend.http.route import Route, post
from tercet.frontend.tasks.pooling import dialects
from tercet.frontend.tasks.table import ENDPOINTS

anthropic_post = partial(post, error_reply=anthropic.error_reply)
tgi_post = partial(post, error_reply=tgi.error_reply)
ollama_route = partial(Route, error_reply=ollama.error_reply)
public_get = partial(Route, "GET", public=True)
trainers_get = partial(Route, "GET", is_for_trainers=True)
trainers_post = partial(Route, "POST", is_for_trainers=True)

ROUTES = [
    # Rows are tried in order, so the routes that answer most requests come first.
    post(
        "/v1/completions",
        "Continue prompts",
        completions.respond,
        completions.KINDS,
        reply=Completion,
        takes_request_id=True,
    ),
    post(
        "/v1/chat/completions",
        "Answer a chat",
        chat_completions.respond,
        chat_completions.KINDS,
        reply=Completion,
        takes_request_id=True,
    ),
    Route(
        "POST",
        "/v1/responses",
        "Answer a chat, and store the response",
        handlers.create_response,
        responses.KINDS,
        takes_request_id=True,
    ),
    anthropic_post("/v1/messages", "Anthropic: answer a chat", anthropic.respond, anthropic.KINDS),
    anthropic_post(
        "/v1/messages/count_tokens",
        "Anthropic: count a chat's tokens",
        anthropic.count_tokens,
        (anthropic.CountBody,),
    ),
    # OpenAI's others.
    Route("GET", "/v1/responses/{name}", "A stored response", handlers.stored_response),
    Route("DELETE", "/v1/responses/{name}", "Forget a stored response", handlers.delete_response),
    Route("GET", "/v1/models", "List the models and their adapters", model_handlers.list_models),
    Route("GET", "/v1/models/{name:path}", "Describe a model", model_handlers.describe_model),
    # Those of the tasks besides generation, which batches read too.
    *(
        post(path, each.summary, each.respond, (each.body,), task=each.task, read_form=each.read_form)
        for each in ENDPOINTS.values()
        for path in each.paths
    ),
    # vLLM's.
    Route(
        "POST",
        "/v1/load_lora_adapter",
        "Serve one more adapter",
        model_handlers.load_adapter,
        (adapter_updates.LoadBody,),
        reply=str,
        task=TAKE_ADAPTERS,
        is_heavy=True,
    ),
    Route(
        "POST",
        "/v1/unload_lora_adapter",
        "Stop serving an adapter",
        model_handlers.unload_adapter,
        (adapter_updates.UnloadBody,),
        reply=str,
    ),
    Route(
        "POST",
        "/tokenize",
        "Turn text or a chat into ids",
        handlers.tokenize,
        (tokenizing.TokenizeBody,),
        reply=Json | list[tgi.TextToken],
    ),
    post("/detokenize", "Turn ids into text", tokenizing.detokenize, (tokenizing.DetokenizeBody,)),
    Route("GET", "/tokenizer_info", "The special tokens and the chat template", handlers.tokenizer_info),
    Route(
        "POST",
        "/inference/v1/generate",
        "Continue token ids, and answer in token ids",
        lambda call: token_ids.generate(call.model, call.fields, call.site.config.return_sampling_mask),
        (token_ids.TokenIdsBody,),
        takes_request_id=True,
    ),
    post("/v1/chat/completions/render", "Turn a chat into ids and images", token_ids.render, chat_completions.KINDS),
    # vLLM's for trainers.
    trainers_post("/pause", "Stop computing. The query takes mode and clear_cache", training.pause),
    trainers_post("/resume", "End a pause", training.resume),
    trainers_post("/sleep", "Give memory back. The query takes level and mode", training.sleep),
    trainers_post("/wake_up", "End a sleep. The query takes tags", training.wake_up),
    trainers_get("/is_paused", "Whether the model is paused or asleep", training.is_paused),
    trainers_get("/is_sleeping", "Whether the model is asleep", training.is_sleeping),
    trainers_post("/reset_prefix_cache", "Forget cached prompts and images", training.reset_prefix_cache),
    trainers_post("/reset_encoder_cache", "The same as /reset_prefix_cache", training.reset_prefix_cache),
    trainers_post("/reset_mm_cache", "The same as /reset_prefix_cache", training.reset_prefix_cache),
    trainers_get("/server_info", "The settings that trainers check", training.server_info),
    trainers_get("/weight_info", "The version of the weights", training.weight_info),
    trainers_get("/get_world_size", "How many ranks join a trainer's group", training.world_size),
    trainers_post(
        "/init_weight_transfer_engine", "Join a trainer's NCCL group", training.init_transfer, (training.InitBody,)
    ),
    trainers_post("/shutdown_weight_transfer_engine", "Leave that group", training.shut_down_transfer),
    trainers_post("/start_weight_update", "Begin an update of the weights", training.start_update),
    trainers_post("/update_weights", "Receive tensors for it", training.update_weights, (training.UpdateBody,)),
    trainers_post(
        "/finish_weight_update", "Load it, whole or not at all", training.finish_update, (training.FinishBody,)
    ),
    # llama.cpp's.
    Route("GET", "/models", "List the models, with their status", model_handlers.list_models),
    Route("POST", "/models/load", "Load a model", model_handlers.load_model, (model_handlers.ModelBody,)),
    Route("POST", "/models/unload", "Unload a model", model_handlers.unload_model, (model_handlers.ModelBody,)),
    post("/infill", "llama.cpp: write the code between two texts", infill.respond, infill.KINDS),
    # Ollama's.
    ollama_route("POST", "/api/chat", "Ollama: answer a chat", ollama_handlers.chat, (OllamaChatBody,)),
    ollama_route("POST", "/api/generate", "Ollama: answer a prompt", ollama_handlers.generate, (OllamaGenerateBody,)),
    ollama_route(
        "POST", "/api/embed", "Ollama: embed texts", ollama_handlers.embed, (dialects.OllamaEmbedBody,), task="embed"
    ),
    ollama_route(
        "POST",
        "/api/embeddings",
        "Ollama: embed one text",
        ollama_handlers.embedding,
        (dialects.OllamaEmbeddingBody,),
        task="embed",
    ),
    ollama_route(
        "POST",
        "/api/show",
        "Ollama: describe a model",
        ollama_handlers.show,
        (ollama_handlers.NameBody,),
        is_heavy=True,
    ),
    ollama_route(
        "POST", "/api/pull", "Ollama: check that a model is offered", ollama_handlers.pull, (ollama_handlers.NameBody,)
    ),
    ollama_route("GET", "/api/tags", "Ollama: list the models", ollama_handlers.tags),
    ollama_route("GET", "/api/ps", "Ollama: list the loaded models", ollama_handlers.loaded),
    ollama_route("GET", "/api/version", "Ollama: the version of its API", ollama_handlers.version),
    # TEI's and Cohere's.
    tgi_post(
        "/embed",
        "TEI: embed texts",
        dialects.tei_embed,
        (dialects.TeiEmbedBody,),
        reply=list[list[float]],
        task="embed",
    ),
    *(
        post(
            f"/v{version}/embed",
            "Cohere: embed texts",
            partial(dialects.cohere_embed, version=version),
            (dialects.CohereEmbedBody,),
            task="embed",
        )
        for version in (1, 2)
    ),
    # TGI's.
    Route(
        "POST",
        "/",
        "TGI: generate, whole or streamed. For an embedder, the same as /embed",
        handlers.generate_or_embed,
        (tgi.GenerateBody,),
        reply=list[tgi.Generated],
        error_reply=tgi.error_reply,
    ),
    tgi_post(
        "/generate",
        "TGI: generate",
        partial(tgi.generate, stream=False),
        (tgi.GenerateBody,),
        reply=tgi.Generated,
    ),
    tgi_post(
        "/generate_stream",
        "TGI: stream tokens",
        partial(tgi.generate, stream=True),
        (tgi.GenerateBody,),
        reply=None,
    ),
    tgi_post(
        "/chat_tokenize",
        "TGI: a chat's prompt and its tokens",
        tgi.chat_tokenize,
        chat_completions.KINDS,
        reply=tgi.ChatTokens,
    ),
    Route("GET", "/info", "TGI: the model and the limits", handlers.info, error_reply=tgi.error_reply),
    # The server's own.
    Route("GET", "/stats", "The last step's statistics", model_handlers.stats, reply=Stats),
    public_get("/health", "ready, recovering or dead", model_handlers.health),
    public_get("/metrics", "Prometheus metrics", model_handlers.metrics, reply=None),
    public_get("/openapi.json", "This document", handlers.openapi),
    public_get("/", "A page to try the model on", handlers.page, reply=None),
    public_get("/page/{name}", "The page's styles and scripts", handlers.page, reply=None),
]


def error_reply_at(method: str, path: str) -> ErrorReply:
    """The form of an error for a request that is refused before it reaches its route."""
    for route in ROUTES:
        if (route.method, route.path) == (method, path):
            return route.error_reply
    return errors.error_reply
