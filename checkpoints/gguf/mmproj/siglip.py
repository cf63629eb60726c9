"""The towers that are CLIP's or SigLIP's: those of Idefics3 and SmolVLM, of Gemma 3, and of LLaVA."""

from tercet.checkpoints.gguf.keys import Config
from tercet.checkpoints.gguf.mmproj.clip import Clip, each_layer
from tercet.checkpoints.gguf.names import Views, weights
from tercet.checkpoints.gguf.views import View
from tercet.core.config import Count

TOWER, PROJECTOR = "model.vision_tower", "model.multi_modal_projector"
IDEFICS3_TILES = 4  # along the longer side, where an older file does not say


def _tower_config(clip: Clip, activation: str = "gelu_pytorch_tanh") -> Config:
    return clip.sizes | {
        "image_size": clip("image_size"),
        "layer_norm_eps": clip("attention.layer_norm_epsilon", float),
        "hidden_act": activation,
    }


def _tower(clip: Clip, name: str, *, patch_bias: bool = True, last_norm: str = "v.post_ln") -> Views:
    up, down = clip.up_and_down
    layer = {f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": "ln1", "layer_norm2": "ln2", "mlp.fc1": up, "mlp.fc2": down}
    yield from weights({f"{name}.embeddings.patch_embedding": "v.patch_embd"}, bias=patch_bias)
    yield from weights({f"{name}.embeddings.position_embedding": "v.position_embd"})
    yield from each_layer(clip, f"{name}.encoder.layers", weights(layer, bias=True))
    yield from weights({f"{name}.post_layernorm": last_norm}, bias=True)


def _square(clip: Clip) -> Config:
    return dict.fromkeys(("height", "width"), clip("image_size"))


def idefics3_config(clip: Clip, text: Config) -> Config:
    return {"vision_config": _tower_config(clip), "scale_factor": clip("projector.scale_factor")}


def idefics3_views(clip: Clip) -> Views:
    yield from _tower(clip, "model.vision_model")
    yield from weights({"model.connector.modality_projection.proj": "mm.model.fc"})


def idefics3_processor(clip: Clip) -> Config:
    tile = clip("image_size")
    return clip.colours | {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": clip("preproc_image_size", Count, IDEFICS3_TILES * tile)},
        "max_image_size": {"longest_edge": tile},
    }


def gemma3_config(clip: Clip, text: Config) -> Config:
    side = clip("image_size") // clip("patch_size") // clip("projector.scale_factor", Count, 4)
    return {"vision_config": _tower_config(clip) | {"vision_use_head": False}, "mm_tokens_per_image": side**2}


def gemma3_views(clip: Clip) -> Views:
    yield from _tower(clip, TOWER)
    yield f"{PROJECTOR}.mm_input_projection_weight", View(("mm.input_projection.weight",))
    yield from weights({f"{PROJECTOR}.mm_soft_emb_norm": "mm.soft_emb_norm"}, finish=lambda weight: weight - 1)


def gemma3_processor(clip: Clip) -> Config:
    return clip.colours | {"image_processor_type": "Gemma3ImageProcessor", "size": _square(clip)}


def _is_clip(clip: Clip) -> bool:
    """SigLIP has no class token."""
    return clip.has("v.class_embd")


def llava_config(clip: Clip, text: Config) -> Config:
    """The file has only the layers up to the last whose states are used."""
    if clip("image_grid_pinpoints", list[int], None) or clip.has("model.image_newline"):
        raise clip.unsupported("is LLaVA-NeXT's (1.6)")
    if _is_clip(clip):
        vision = _tower_config(clip, "gelu" if clip.uses("gelu") else "quick_gelu")
        vision["model_type"] = "clip_vision_model"
    else:
        vision = _tower_config(clip) | {"model_type": "siglip_vision_model", "vision_use_head": False}
    return {
        "vision_config": vision,
        "vision_feature_layer": clip("feature_layer", list[int], None) or -1,
        "vision_feature_select_strategy": "default" if _is_clip(clip) else "full",
    }


def llava_views(clip: Clip) -> Views:
    # LLaVA takes the states before the last norm, so the file has none. Any norm will do in its place.
    yield from _tower(clip, TOWER, patch_bias=not _is_clip(clip), last_norm="v.blk.0.ln1")
    if _is_clip(clip):
        yield f"{TOWER}.embeddings.class_embedding", View(("v.class_embd",))
        yield from weights({f"{TOWER}.pre_layrnorm": "v.pre_ln"}, bias=True)
    yield from weights({f"{PROJECTOR}.linear_1": "mm.0", f"{PROJECTOR}.linear_2": "mm.2"}, bias=True)


def llava_processor(clip: Clip) -> Config:
    if not _is_clip(clip):
        return clip.colours | {"image_processor_type": "SiglipImageProcessor", "size": _square(clip)}
    size = {"shortest_edge": clip("image_size")}
    return clip.colours | {"image_processor_type": "CLIPImageProcessor", "size": size, "crop_size": _square(clip)}
