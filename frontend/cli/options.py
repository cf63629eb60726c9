"""The options that belong to one command. The engine's, the server's and a request's are declared with those."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tercet.core.config import doc
from tercet.frontend.tasks.speech.options import ResponseFormat

# The titles that divide the engine's and a request's many flags in the help, each by the first field under it.
SECTIONS = {
    "temperature": "randomness",
    "presence_penalty": "repetition",
    "logit_bias": "allowed tokens",
    "use_beam_search": "beam search",
    "stop": "text",
    "max_model_len": "memory and scheduling",
    "enable_lora": "adapters",
    "tensor_parallel_size": "several devices",
    "max_logprobs": "limits and failures",
    "zmq": "ZeroMQ",
}


class CommonFlags(Struct):
    config: Annotated[
        str | None, doc("A YAML file of flags, with lines like `max-model-len: 4096`. The command line overrides it.")
    ] = None
    verbose: Annotated[bool, doc("Log what each of the engine's processes does. Prompts are never logged.")] = False


class SchemaFlags(Struct):
    json_schema: Annotated[str | None, doc("A file that holds a JSON Schema, which every output must match.")] = None


class ChatFlags(Struct, kw_only=True):
    system: Annotated[str | None, doc("Instructions for the model, sent as the system message.")] = None
    image: Annotated[
        list[str], doc("Image files to send with the first message. `generate` also takes a PDF or TIFF, page by page.")
    ] = []


class GenerateFlags(ChatFlags, kw_only=True):
    prompt: Annotated[
        str, doc("The prompt, or - to read it from standard input. A model that reads images may need none.")
    ] = ""
    raw: Annotated[bool, doc("Continue the prompt as plain text, without putting it in the model's chat template.")] = (
        False
    )
    json: Annotated[bool, doc("Print the whole result as JSON at the end, with token ids and logprobs.")] = False


class TranscribeFlags(Struct, kw_only=True):
    audio: Annotated[str, doc("The recording's file, or - to read it from standard input.")]
    response_format: Annotated[
        ResponseFormat, doc("Print the text as it is made, or at the end subtitles or OpenAI's JSON.")
    ] = "text"


class OfferFlags(Struct, kw_only=True):
    """Flags of `serve` that each of its models may have for itself."""

    connect: Annotated[
        list[str],
        doc("Load no model, and use the one that `tercet core` runs at these ZeroMQ endpoints. Several fail over."),
    ] = []
    keep_alive: Annotated[
        str | None,
        doc(
            "Unload a model that has had no request for so long: seconds, a duration such as 10m, or -1 for never. "
            "The default is 5m, but never for a server's only model and with load_on_startup."
        ),
    ] = None
    load_on_startup: Annotated[bool, doc("Load each of several models at once, and not at its first request.")] = False


class ServeFlags(OfferFlags, kw_only=True):
    models: Annotated[
        list[str],
        doc("More models, which may also just follow the first. In a config file, each may have flags of its own."),
    ] = []
    models_dir: Annotated[
        str | None, doc("Offer each checkpoint's folder and each .gguf file in this folder, under its own name.")
    ] = None
    models_max: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        doc("The most models that are loaded at once, or 0 for as many as fit. The default is 4."),
    ] = None
    log_format: Annotated[
        Literal["text", "json"], doc("Write each line of the log as text with its time and level, or as JSON.")
    ] = "text"


class VerifyFlags(Struct, kw_only=True):
    image: Annotated[str | None, doc("An image file, for a model that reads images.")] = None
    audio: Annotated[str | None, doc("A recording, for a model that transcribes speech.")] = None
    prompts: Annotated[
        str | None, doc("A text file with a prompt on each line, to use in place of the built-in prompts.")
    ] = None


class KeysFlags(Struct):
    folder: Annotated[str, doc("The folder to create for the keys. It must not exist yet.")]
