"""The kinds of `mmproj` file that load, by their projector's type."""

from collections.abc import Callable
from typing import NamedTuple

from tercet.checkpoints.gguf.keys import Config
from tercet.checkpoints.gguf.mmproj import gemma4, pixtral, qwen, siglip
from tercet.checkpoints.gguf.mmproj.clip import Clip
from tercet.checkpoints.gguf.names import Views


class ModelTypes(NamedTuple):
    whole: str
    text: str | None = None  # what the text model is called within it, if not as it is alone


class Tower(NamedTuple):
    model_types: dict[str, ModelTypes]  # by the architectures of the text models that it suits
    config: Callable[[Clip, Config], Config]  # from the text model's; it may add to that under `text_config`
    views: Callable[[Clip], Views]  # all are needed
    processor: Callable[[Clip], Config]  # as in a preprocessor_config.json
    # The image token only holds a place. Where the converter drops it, a token that no text uses stands in.
    image_tokens: tuple[str, ...]
    output: tuple[str, int]  # the last tensor, and its side that has the text model's width
    text_prefix: str = "model.language_model."


QWEN_TOKENS = ("<|image_pad|>",)
TOWERS = {
    "gemma3": Tower(
        {"gemma3": ModelTypes("gemma3")},
        siglip.gemma3_config,
        siglip.gemma3_views,
        siglip.gemma3_processor,
        ("<image_soft_token>", "<unused99>"),
        ("mm.input_projection.weight", 1),
    ),
    "gemma4uv": Tower(
        {"gemma4": ModelTypes("gemma4_unified", "gemma4_unified_text")},
        gemma4.unified_config,
        gemma4.unified_views,
        gemma4.processor,
        ("<|image|>",),
        ("mm.input_projection.weight", 0),
    ),
    "gemma4v": Tower(
        {"gemma4": ModelTypes("gemma4")},
        gemma4.config,
        gemma4.views,
        gemma4.processor,
        ("<|image|>",),
        ("mm.input_projection.weight", 0),
    ),
    "idefics3": Tower(
        {"llama": ModelTypes("idefics3")},
        siglip.idefics3_config,
        siglip.idefics3_views,
        siglip.idefics3_processor,
        ("<image>",),
        ("mm.model.fc.weight", 0),
        "model.text_model.",
    ),
    "mlp": Tower(
        dict.fromkeys(("llama", "qwen2"), ModelTypes("llava")),
        siglip.llava_config,
        siglip.llava_views,
        siglip.llava_processor,
        ("<image>", "<unk>"),
        ("mm.2.weight", 0),
    ),
    "pixtral": Tower(
        dict.fromkeys(("llama", "mistral3", "mistral4"), ModelTypes("mistral3")),
        pixtral.config,
        pixtral.views,
        pixtral.processor,
        ("[IMG]",),
        ("mm.2.weight", 0),
    ),
    "qwen2.5vl_merger": Tower(
        {"qwen2vl": ModelTypes("qwen2_5_vl", "qwen2_5_vl_text")},
        qwen.qwen2_5_config,
        qwen.qwen2_5_views,
        qwen.qwen2_5_processor,
        QWEN_TOKENS,
        ("mm.2.weight", 0),
    ),
    "qwen3vl_merger": Tower(
        {
            "qwen3vl": ModelTypes("qwen3_vl", "qwen3_vl_text"),
            "qwen3vlmoe": ModelTypes("qwen3_vl_moe", "qwen3_vl_moe_text"),
            "qwen35": ModelTypes("qwen3_5"),
            "qwen35moe": ModelTypes("qwen3_5_moe"),
            "qwen4exp": ModelTypes("qwen4_exp"),
        },
        qwen.qwen3_config,
        qwen.qwen3_views,
        qwen.qwen3_processor,
        QWEN_TOKENS,
        ("mm.2.weight", 0),
    ),
}
