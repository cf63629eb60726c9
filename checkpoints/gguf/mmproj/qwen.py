"""The towers of Qwen2.5-VL, and of Qwen3-VL and Qwen3.5."""

import numpy as np

from tercet.checkpoints.gguf.keys import Config
from tercet.checkpoints.gguf.mmproj.clip import Clip, each_layer
from tercet.checkpoints.gguf.names import Views, weights
from tercet.checkpoints.gguf.views import View
from tercet.core.config import Count

TOWER = "model.visual"
# The bounds on a picture's tokens with which the models are published. Few files have any.
QWEN2_5_TOKENS, QWEN3_TOKENS = (4, 16_384), (64, 16_384)
QWEN2_5_WINDOW = 112  # pixels


def _merged(clip: Clip) -> int:
    return int(clip("spatial_merge_size", Count, 2))


def _config(clip: Clip, text: Config, **more: object) -> Config:
    sizes = clip.sizes
    vision = {"depth": sizes.pop("num_hidden_layers"), "num_heads": sizes.pop("num_attention_heads")}
    vision |= sizes | {"out_hidden_size": text["hidden_size"], "spatial_merge_size": _merged(clip)}
    config: Config = {"vision_config": vision | more}
    if sections := clip.of_model("rope.dimension_sections", list[int], None):
        config["text_config"] = {"rope_parameters": {"mrope_section": sections[:3]}}
    return config


def _patches() -> Views:
    """The file has a kernel for each of the two frames."""
    frames = ("v.patch_embd.weight", "v.patch_embd.weight.1")
    yield f"{TOWER}.patch_embed.proj.weight", View(frames, join=lambda *kernels: np.stack(kernels, axis=2))


def _processor(clip: Clip, fewest: int, most: int) -> Config:
    cell = (clip("patch_size") * _merged(clip)) ** 2
    areas = clip("image_min_pixels", Count, fewest * cell), clip("image_max_pixels", Count, most * cell)
    return clip.colours | {
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {"shortest_edge": areas[0], "longest_edge": areas[1]},
        "patch_size": clip("patch_size"),
        "merge_size": _merged(clip),
    }


def qwen2_5_config(clip: Clip, text: Config) -> Config:
    period = clip("n_wa_pattern")
    whole = [*range(period - 1, clip.num_layers, period)]
    return _config(clip, text, fullatt_block_indexes=whole, window_size=clip("window_size", Count, QWEN2_5_WINDOW))


def qwen2_5_views(clip: Clip) -> Views:
    def layer() -> Views:
        up, down = clip.up_and_down
        yield from weights({"norm1": "ln1", "norm2": "ln2"})
        for kind in ("weight", "bias"):
            yield f"attn.qkv.{kind}", View(tuple(f"attn_{part}.{kind}" for part in "qkv"))
        yield from weights({"attn.proj": "attn_out", "mlp.gate_proj": "ffn_gate"}, bias=True)
        yield from weights({"mlp.up_proj": up, "mlp.down_proj": down}, bias=True)

    yield from _patches()
    yield from each_layer(clip, f"{TOWER}.blocks", layer())
    yield from weights({f"{TOWER}.merger.ln_q": "v.post_ln"})
    yield from weights({f"{TOWER}.merger.mlp.{n}": f"mm.{n}" for n in (0, 2)}, bias=True)


def qwen2_5_processor(clip: Clip) -> Config:
    return _processor(clip, *QWEN2_5_TOKENS)


def _deepstack(clip: Clip) -> list[int]:
    """The tower's layers whose states are added to the text model's first ones."""
    return [index for index, _ in clip.layers() if clip.has(f"v.deepstack.{index}.fc1.weight")]


def qwen3_config(clip: Clip, text: Config) -> Config:
    layers, wanted = _deepstack(clip), clip.of_model("n_deepstack_layers", int, 0)
    if len(layers) != wanted:
        raise ValueError(f"{clip.file.path} is another model's: it feeds {len(layers)} layers, and not {wanted}.")
    positions = clip.shape("v.position_embd.weight", 2)[0]
    return _config(clip, text, deepstack_visual_indexes=layers, num_position_embeddings=positions)


def qwen3_views(clip: Clip) -> Views:
    layer = {"norm1": "ln1", "norm2": "ln2", "attn.qkv": "attn_qkv", "attn.proj": "attn_out"}
    layer |= {"mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"}
    yield from _patches()
    yield f"{TOWER}.patch_embed.proj.bias", View(("v.patch_embd.bias",))
    yield from weights({f"{TOWER}.pos_embed": "v.position_embd"})
    yield from each_layer(clip, f"{TOWER}.blocks", weights(layer, bias=True))
    mergers = {"merger": ("v.post_ln", "mm.0", "mm.2")}
    for place, index in enumerate(_deepstack(clip)):
        stored = f"v.deepstack.{index}"
        mergers[f"deepstack_merger_list.{place}"] = (f"{stored}.norm", f"{stored}.fc1", f"{stored}.fc2")
    for merger, (norm, into, out) in mergers.items():
        name = f"{TOWER}.{merger}"
        yield from weights({f"{name}.norm": norm, f"{name}.linear_fc1": into, f"{name}.linear_fc2": out}, bias=True)


def qwen3_processor(clip: Clip) -> Config:
    return _processor(clip, *QWEN3_TOKENS)
