"""Gemma 4's tower, and the few layers that Gemma 4 12B has in place of one.

transformers lists a patch's values pixel by pixel, and the file lists them colour by colour.
"""

import numpy as np

from tercet.checkpoints.gguf.keys import Config
from tercet.checkpoints.gguf.mmproj.clip import Clip, each_layer
from tercet.checkpoints.gguf.names import Views, weights
from tercet.checkpoints.gguf.views import Floats, View, transposed
from tercet.core.config import Count

TOWER, EMBEDDER = "model.vision_tower", "model.vision_embedder"
PROJECTION = {"model.embed_vision.embedding_projection": "mm.input_projection"}
NORMS = {
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
}
MATRICES = {
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    "self_attn.o_proj": "attn_out",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
BOUNDS = ("input_min", "input_max", "output_min", "output_max")
BY_PIXEL = transposed(3, -1, 1)


def _pooled(clip: Clip) -> int:
    return int(clip("projector.scale_factor", Count, 3))


def _text_config(text: Config) -> Config:
    """No key has these. A picture's tokens see each other in all sizes but those with an embedding for each layer."""
    both_ways = None if text["hidden_size_per_layer_input"] else "vision"
    return {"use_bidirectional_attention": both_ways, "pad_token_id": 0}


def _is_clipped(clip: Clip) -> bool:
    return clip.has("v.blk.0.attn_q.input_min")


def _flat_patches(kernel: Floats) -> Floats:
    """[width, colours, rows, columns] -> [width, values]."""
    return kernel.transpose(0, 2, 3, 1).reshape(len(kernel), -1)


def config(clip: Clip, text: Config) -> Config:
    vision = clip.sizes | {
        "num_key_value_heads": clip("attention.head_count"),
        "head_dim": clip.shape("v.blk.0.attn_q_norm.weight", 1)[0],
        "rms_norm_eps": clip("attention.layer_norm_epsilon", float),
        "pooling_kernel_size": _pooled(clip),
        "position_embedding_size": clip.shape("v.position_embd.weight", 3)[1],
        "use_clipped_linears": _is_clipped(clip),
        "standardize": clip.has("v.std_bias"),
    }
    return {"vision_config": vision, "text_config": _text_config(text)}


def views(clip: Clip) -> Views:
    def layer() -> Views:
        yield from weights(NORMS)
        for name, stored in MATRICES.items():
            yield from weights({f"{name}.linear": stored})
            for bound in BOUNDS if _is_clipped(clip) else ():
                yield f"{name}.{bound}", View((f"{stored}.{bound}",), finish=np.squeeze)

    yield from weights({f"{TOWER}.patch_embedder.input_proj": "v.patch_embd"}, finish=_flat_patches)
    yield f"{TOWER}.patch_embedder.position_embedding_table", View(("v.position_embd.weight",))
    yield from each_layer(clip, f"{TOWER}.encoder.layers", layer())
    for name in ("std_bias", "std_scale") if clip.has("v.std_bias") else ():
        yield f"{TOWER}.{name}", View((f"v.{name}",))
    yield from weights(PROJECTION)


def unified_config(clip: Clip, text: Config) -> Config:
    _, positions, width = clip.shape("v.position_embd.weight", 3)
    vision = {
        "patch_size": clip("patch_size"),
        "pooling_kernel_size": _pooled(clip),
        "mm_embed_dim": width,
        "output_proj_dims": width,
        "mm_posemb_size": positions,
        "rms_norm_eps": clip("attention.layer_norm_epsilon", float),
    }
    return {"vision_config": vision, "text_config": _text_config(text)}


def unified_views(clip: Clip) -> Views:
    yield from weights({f"{EMBEDDER}.patch_ln1": "v.patch_norm.1"}, bias=True, rows=BY_PIXEL)
    yield from weights({f"{EMBEDDER}.patch_dense": "v.patch_embd"}, columns=BY_PIXEL)
    yield f"{EMBEDDER}.patch_dense.bias", View(("v.patch_embd.bias",))
    yield from weights({f"{EMBEDDER}.patch_ln2": "v.patch_norm.2", f"{EMBEDDER}.pos_norm": "v.patch_norm.3"}, bias=True)
    yield f"{EMBEDDER}.pos_embedding", View(("v.position_embd.weight",), finish=lambda table: table.swapaxes(0, 1))
    yield from weights(PROJECTION)


def processor(clip: Clip) -> Config:
    """It normalises no colours."""
    sizes = {"patch_size": clip("patch_size"), "pooling_kernel_size": _pooled(clip)}
    return sizes | {"image_processor_type": "Gemma4ImageProcessor"}
