"""Mistral 3's tower, which is Pixtral's."""

from tercet.checkpoints.gguf.keys import Config
from tercet.checkpoints.gguf.mmproj.clip import Clip, each_layer
from tercet.checkpoints.gguf.mmproj.siglip import PROJECTOR, TOWER
from tercet.checkpoints.gguf.names import Views, weights
from tercet.checkpoints.gguf.views import transposed
from tercet.core.config import Count

LAYER = {
    "attention.v_proj": "attn_v",
    "attention.o_proj": "attn_out",
    "attention_norm": "ln1",
    "ffn_norm": "ln2",
    **{f"feed_forward.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


def _head_size(clip: Clip) -> int:
    return int(clip("embedding_length") // clip("attention.head_count"))


def config(clip: Clip, text: Config) -> Config:
    if not clip.has("mm.patch_merger.weight"):
        raise clip.unsupported("is the tower of Pixtral 12B, without Mistral 3's merging of patches")
    vision = clip.sizes | {
        "model_type": "pixtral",
        "image_size": clip("image_size"),
        "head_dim": _head_size(clip),
        "hidden_act": "gelu" if clip.uses("gelu") else "silu",
    }
    return {
        "vision_config": vision,
        "spatial_merge_size": clip("spatial_merge_size"),
        "multimodal_projector_bias": clip.has("mm.1.bias"),
    }


def views(clip: Clip) -> Views:
    halves = transposed(-1, _head_size(clip) // 2, 2, 1)  # the file's heads rotate neighbours, as a Llama's do
    rotated = weights({"attention.q_proj": "attn_q", "attention.k_proj": "attn_k"}, rows=halves)
    yield from weights({f"{TOWER}.patch_conv": "v.patch_embd", f"{TOWER}.ln_pre": "v.pre_ln"})
    yield from each_layer(clip, f"{TOWER}.transformer.layers", rotated)
    yield from each_layer(clip, f"{TOWER}.transformer.layers", weights(LAYER))
    yield from weights({f"{PROJECTOR}.norm": "mm.input_norm"})
    yield from weights({f"{PROJECTOR}.patch_merger.merging_layer": "mm.patch_merger"})
    yield from weights({f"{PROJECTOR}.linear_{n}": f"mm.{n}" for n in (1, 2)}, bias=clip.has("mm.1.bias"))


def processor(clip: Clip) -> Config:
    return clip.colours | {
        "image_processor_type": "PixtralImageProcessor",
        "size": {"longest_edge": clip("preproc_image_size", Count, clip("image_size"))},
        "patch_size": clip("patch_size"),
    }
