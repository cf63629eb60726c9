"""The model families, by the `model_type` of a config."""

from collections.abc import Callable
from importlib.metadata import entry_points
from pkgutil import resolve_name

from tercet.workers.layers import Builder
from tercet.workers.models.base import Model

ENTRY_POINT_GROUP = "tercet.models"
NATIVE = {
    "bart": "seq2seq.bart:Bart",
    "gpt2": "text.gpt2:GPT2",
    "idefics3": "vision.idefics3:Idefics3",
    "llama": "text.llama:Llama",
    "mbart": "seq2seq.bart:Bart",
    "mistral": "text.llama:Llama",
    "mt5": "seq2seq.t5:T5",
    "nemotron_parse": "vision.nemotron_parse:NemotronParse",
    "qwen2": "text.llama:Llama",
    "qwen3": "text.llama:Llama",
    "smolvlm": "vision.idefics3:Idefics3",
    "t5": "seq2seq.t5:T5",
    "vision-encoder-decoder": "vision.vision_encoder_decoder:VisionEncoderDecoder",
}


def find_family(model_type: str) -> tuple[Callable[[Builder], Model], str]:
    """The family's constructor, and whose code it is. An installed package's comes first."""
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=model_type):
        return entry.load(), f"the code of {entry.value}"
    if model_type in NATIVE:
        return resolve_name(f"{__name__}.{NATIVE[model_type]}"), "Tercet's native code"
    return resolve_name(
        f"{__name__}.transformers_backend:TransformersModel"
    ), "transformers' code, with paged attention"
