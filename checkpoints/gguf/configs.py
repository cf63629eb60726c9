"""Each architecture's keys, as a config of transformers'. llama.cpp's converter is the authority on what they mean."""

import json
import re
from typing import Any

from gguf import PoolingType

from tercet.checkpoints.gguf.file import GGUFFile
from tercet.checkpoints.gguf.names import Config
from tercet.core.config import Count

# Keys under `rope.scaling`, as `rope_parameters` names them.
ROPE_SCALING = {
    "type": ("rope_type", str),
    "factor": ("factor", float),
    "original_context_length": ("original_max_position_embeddings", Count),
    "yarn_attn_factor": ("attention_factor", float),
    "yarn_beta_fast": ("beta_fast", float),
    "yarn_beta_slow": ("beta_slow", float),
    "yarn_truncate": ("truncate", bool),
}
POOLING_MODES: dict[int, str] = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}
PAIR_PARTS = {"{query}": "{{ messages[-2].content }}", "{document}": "{{ messages[-1].content }}"}
SIGMOID_ROUTER = 2  # of the key expert_gating_func
GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}


class Keys:
    """An architecture's own keys. It remembers what was asked for, so that what was not can be refused."""

    def __init__(self, file: GGUFFile, architecture: str) -> None:
        self.file, self.architecture = file, architecture
        self.asked: set[str] = {"rope.scaling.finetuned"}  # which only informs, but for Granite
        self.stored_layers: int = self("block_count")
        # Layers that predict further tokens come last, and are not used.
        self.layers: int = self.stored_layers - self("nextn_predict_layers", int, 0)
        if (last := f"blk.{self.layers - 1}.attn_norm.weight") not in file.tensors or self.layers > len(file.tensors):
            raise ValueError(f"{file.path} lacks the tensor {last}.")

    def __call__(self, key: str, kind: Any = Count, default: Any = ...) -> Any:
        self.asked.add(key)
        return as_written(self.file.get(f"{self.architecture}.{key}", kind, default))

    def by_layer(self, key: str, kind: Any = int) -> list[Any]:
        """A key may have one value for all layers."""
        value = self(key, kind | list[kind])
        if isinstance(value, list) and len(value) < self.layers:
            raise ValueError(f"The key {self.architecture}.{key} of {self.file.path} lacks a value for some layers.")
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def has(self, tensor: str) -> bool:
        """Whether any layer has it."""
        return any(f"blk.{layer}.{tensor}" in self.file.tensors for layer in range(self.layers))

    def floats(self, tensor: str) -> list[float] | None:
        self.asked.add(tensor)
        return self.file.tensors[tensor].floats().ravel().tolist() if tensor in self.file.tensors else None

    def unsupported(self, feature: str) -> ValueError:
        return ValueError(f"{self.file.path} {feature}, which is not supported.")


def as_written(value: Any) -> Any:
    """The file keeps 0.6 in float32, which reads back as 0.6000000238."""
    return float(f"{value:.7g}") if isinstance(value, float) else value


def _common(keys: Keys, model_type: str, *, partial_rope: bool = False, **known: Any) -> Config:
    """What is `known` is not read."""
    hidden, heads = keys("embedding_length"), keys("attention.head_count")
    head_size = known.get("head_dim") or keys("attention.key_length", Count, hidden // heads)
    rope, rotated = _rope(keys), keys("rope.dimension_count", Count, head_size)
    if partial_rope and 0 < rotated <= head_size:
        rope["partial_rotary_factor"] = rotated / head_size
    elif rotated != head_size:
        raise keys.unsupported("rotates only a part of each head")
    return {
        "model_type": model_type,
        "hidden_size": hidden,
        "intermediate_size": known.get("intermediate_size") or keys("feed_forward_length"),
        "num_hidden_layers": keys.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": known.get("num_key_value_heads") or keys("attention.head_count_kv", Count, heads),
        "head_dim": head_size,
        "max_position_embeddings": keys("context_length"),
        "rms_norm_eps": keys("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": rope,
        "attention_bias": model_type != "qwen2" and keys.has("attn_q.bias"),
    } | known


def _rope(keys: Keys) -> Config:
    given = {name: keys(f"rope.scaling.{key}", kind, None) for key, (name, kind) in ROPE_SCALING.items()}
    scaling = {name: value for name, value in given.items() if value is not None}
    # The converter writes either of two settings to this key. `attention_factor` is a magnitude, and so above 1.
    # `attn_factor` is a correction to that, which both transformers and llama.cpp pass over.
    if scaling.get("attention_factor", 0) <= 1:
        scaling.pop("attention_factor", None)
    older_factor = keys("rope.scale_linear", float, 0.0)
    scaling["factor"] = scaling.get("factor") or older_factor or 1.0
    kind = scaling.setdefault("rope_type", "linear")  # as llama.cpp reads a factor without a type
    if kind == "none" or (kind == "linear" and scaling["factor"] == 1):
        scaling = {"rope_type": "default"}
    return scaling | {"rope_theta": keys("rope.freq_base", float, 10_000.0)}


def pooling(keys: Keys) -> Config:
    """What makes the model embed or rerank, as `checkpoints/pooling.py` reads it. Empty for one that generates."""
    kind = keys("pooling_type", int, PoolingType.NONE)
    if kind <= PoolingType.NONE:
        return {}
    if kind in POOLING_MODES:
        return {"gguf_pooling": {"mode": POOLING_MODES[kind]}}
    if kind != PoolingType.RANK:
        raise keys.unsupported(f"has the pooling_type {kind}")
    if (head := keys.file.tensors.get("cls.output.weight")) is None:
        raise ValueError(f"{keys.file.path} is a reranker, but lacks the tensor cls.output.weight.")
    template = keys.file.get("tokenizer.chat_template.rerank", str, None)
    labels = head.shape[0] if len(head.shape) > 1 else 1
    return {"gguf_pooling": {"num_labels": labels, "pair_template": template and _as_jinja(template)}}


def _as_jinja(template: str) -> str:
    """A reranker's template is plain text, with a place for each of the two texts."""
    pieces = re.split(r"(\{query\}|\{document\})", template)
    check = '{{ raise_exception("A reranker takes a query and a document.") if messages | length < 2 }}'
    return check + "".join(PAIR_PARTS.get(it) or f"{{{{ {json.dumps(it, ensure_ascii=False)} }}}}" for it in pieces)


def _experts(keys: Keys, count: str = "num_local_experts") -> Config:
    return {count: keys("expert_count"), "num_experts_per_tok": keys("expert_used_count")}


def _layer_types(keys: Keys, other: str, key: str, period: int) -> list[str]:
    """`key` says which layers are of the `other` kind, or gives the period of those with full attention."""
    marks = keys.by_layer(key, bool) if isinstance(given := keys(key, Count | list[bool], period), list) else None
    marks = marks or [(layer + 1) % given for layer in range(keys.layers)]
    return [other if mark else "full_attention" for mark in marks]


def _with_divisors(keys: Keys, config: Config) -> Config:
    """The tensor is how Llama 3's scaling is stored."""
    if (divisors := keys.floats("rope_freqs.weight")) is None:
        return config
    if len(divisors) != config["head_dim"] // 2:
        raise ValueError(f"The tensor rope_freqs.weight of {keys.file.path} has not one value for each rotated pair.")
    return config | {"rope_frequency_divisors": divisors}


def llama(keys: Keys) -> Config:
    """Mistral's and Mixtral's files say llama too."""
    window = keys("attention.sliding_window", int, 0) or None
    if keys("expert_count", int, 0):
        config = _common(keys, "mixtral", sliding_window=window, attention_bias=False, **_experts(keys))
    elif window:
        config = _common(keys, "mistral", sliding_window=window, attention_bias=False, mlp_bias=False)
    else:
        config = _common(keys, "llama", mlp_bias=keys.has("ffn_up.bias"))
    return _with_divisors(keys, config)


def qwen(keys: Keys) -> Config:
    return _with_divisors(keys, _common(keys, keys.architecture))


def qwen3_moe(keys: Keys) -> Config:
    experts = _experts(keys, "num_experts") | {"moe_intermediate_size": keys("expert_feed_forward_length")}
    return _common(keys, "qwen3_moe", norm_topk_prob=True, **experts)


def qwen3_5(keys: Keys) -> Config:
    keys("rope.dimension_sections", list[int], None)  # they differ only for images
    is_reordered = keys.architecture != "qwen3next"
    if keys("ssm.v_head_reordered", bool, is_reordered) != is_reordered:
        raise keys.unsupported("has its value heads in another order")
    heads, period = keys("ssm.time_step_rank"), keys("full_attention_interval", Count, 4)
    known = {
        "layer_types": _layer_types(keys, "linear_attention", "attention.recurrent_layers", period),
        "linear_conv_kernel_dim": keys("ssm.conv_kernel"),
        "linear_num_key_heads": keys("ssm.group_count"),
        "linear_key_head_dim": keys("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys("ssm.inner_size") // heads,
    }
    if keys.architecture == "qwen35":
        return _common(keys, "qwen3_5_text", partial_rope=True, **known)
    known["moe_intermediate_size"] = known["intermediate_size"] = keys("expert_feed_forward_length")
    known["shared_expert_intermediate_size"] = keys("expert_shared_feed_forward_length")
    return _common(keys, "qwen3_5_moe_text", partial_rope=True, **known | _experts(keys, "num_experts"))


def phi3(keys: Keys) -> Config:
    window = keys("attention.sliding_window", int, 0) or None
    config = _common(keys, "phi3", partial_rope=True, sliding_window=window)
    original = keys("rope.scaling.original_context_length", Count, config["max_position_embeddings"])
    if long_factors := keys.floats("rope_factors_long.weight"):
        config["rope_parameters"].pop("factor", None)
        config["rope_parameters"] |= {
            "rope_type": "longrope",
            "long_factor": long_factors,
            "short_factor": keys.floats("rope_factors_short.weight"),
            "attention_factor": keys("rope.scaling.attn_factor", float, 1.0),
        }
    return config | {"original_max_position_embeddings": original}


def _windows(keys: Keys, period: int) -> Config:
    window = keys("attention.sliding_window", int, 0) or None
    layer_types = _layer_types(keys, "sliding_attention", "attention.sliding_window_pattern", period if window else 1)
    return {"sliding_window": window, "layer_types": layer_types}


def _gemma(keys: Keys, model_type: str, period: int, **known: Any) -> Config:
    config = _common(keys, model_type, **_windows(keys, period) | known)
    config["final_logit_softcapping"] = keys("final_logit_softcapping", float, 0.0) or None
    if model_type != "gemma2":
        local = {"rope_type": "default", "rope_theta": keys("rope.freq_base_swa", float, 10_000.0)}
        config["rope_parameters"] = {"full_attention": config["rope_parameters"], "sliding_attention": local}
    if keys.architecture in GEMMA_27B_LAYERS:  # no key has this, so llama.cpp too goes by the model's size
        is_27b = keys.layers == GEMMA_27B_LAYERS[keys.architecture]
        width = config["hidden_size"] // config["num_attention_heads"]
        config["query_pre_attn_scalar"] = width if is_27b else config["head_dim"]
    return config


def gemma2(keys: Keys) -> Config:
    return _gemma(keys, "gemma2", 2, attn_logit_softcapping=keys("attn_logit_softcapping", float, 50.0))


def gemma3(keys: Keys) -> Config:
    return _gemma(keys, "gemma3_text", 6)


def gemma4(keys: Keys) -> Config:
    """The last layer has no window, and the first has one."""
    inner, kv_heads = keys.by_layer("feed_forward_length"), keys.by_layer("attention.head_count_kv")
    config = _gemma(keys, "gemma4_text", 6, intermediate_size=inner[0] or 1, num_key_value_heads=kv_heads[0] or 1)
    local_size, shared = keys("attention.key_length_swa"), keys("attention.shared_kv_layers", int, 0)
    if keys("rope.dimension_count_swa", Count, local_size) != local_size:
        raise keys.unsupported("rotates only a part of each head")
    divisors = keys.floats("rope_freqs.weight") or [1.0]  # the pairs that stand still have huge ones
    share = divisors.count(1.0) / len(divisors)
    config["rope_parameters"]["full_attention"] |= {"rope_type": "proportional", "partial_rotary_factor": share}
    if has_experts := bool(keys("expert_count", int, 0)):
        config |= {"num_experts": keys("expert_count"), "top_k_experts": keys("expert_used_count")}
        config["moe_intermediate_size"] = keys("expert_feed_forward_length")
    return config | {
        "head_dim": local_size,
        "global_head_dim": config["head_dim"],
        "num_global_key_value_heads": kv_heads[-1],
        "attention_k_eq_v": any(f"blk.{i}.attn_v.weight" not in keys.file.tensors for i in range(keys.layers - shared)),
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": keys("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": keys.file.tensors["token_embd.weight"].shape[0],
        "enable_moe_block": has_experts,
    }


def gpt_oss(keys: Keys) -> Config:
    config = _common(keys, "gpt_oss", **_windows(keys, 2) | _experts(keys))
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"].setdefault("truncate", False)  # the first files had no key for it
    return config


def _grouped_experts(keys: Keys) -> Config:
    if keys("expert_gating_func", int, SIGMOID_ROUTER) != SIGMOID_ROUTER or not keys.has("exp_probs_b.bias"):
        raise keys.unsupported("chooses its experts as DeepSeek V2 does")
    return _experts(keys, "n_routed_experts") | {
        "first_k_dense_replace": keys("leading_dense_block_count", int, 0),
        "moe_intermediate_size": keys("expert_feed_forward_length"),
        "n_shared_experts": keys("expert_shared_count", int, 0),
        "n_group": keys("expert_group_count", int, 0) or 1,
        "topk_group": keys("expert_group_used_count", int, 0) or 1,
        "norm_topk_prob": keys("expert_weights_norm", bool, False),
        "routed_scaling_factor": keys("expert_weights_scale", float, 1.0),
    }


def glm4_moe(keys: Keys) -> Config:
    use_qk_norm = keys.has("attn_q_norm.weight")
    return _common(keys, "glm4_moe", partial_rope=True, use_qk_norm=use_qk_norm, **_grouped_experts(keys))


def deepseek(keys: Keys) -> Config:
    rotated, heads = keys("rope.dimension_count"), keys("attention.head_count")
    key_size, value_size = (  # newer files have the latent's sizes under the plain keys
        keys(f"attention.{part}_length_mla", int, 0) or keys(f"attention.{part}_length") for part in ("key", "value")
    )
    config = _common(keys, "deepseek_v3", head_dim=rotated, num_key_value_heads=heads, **_grouped_experts(keys))
    if growth := keys("rope.scaling.yarn_log_multiplier", float, 0.0):
        config["rope_parameters"] |= dict.fromkeys(("mscale", "mscale_all_dim"), as_written(10 * growth))
    return config | {
        "q_lora_rank": keys("attention.q_lora_rank", int, 0) or None,
        "kv_lora_rank": keys("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key_size - rotated,
        "v_head_dim": value_size,
    }


def _hybrid(keys: Keys, other: str) -> Config:
    """The layers of the `other` kind have no heads of keys."""
    counts = keys.by_layer("attention.head_count_kv")
    layer_types = ["full_attention" if count else other for count in counts]
    return {"layer_types": layer_types, "num_key_value_heads": max(*counts, 1)}


def granite(keys: Keys) -> Config:
    config = _common(keys, "granitemoehybrid", **_hybrid(keys, "linear_attention"))
    if "linear_attention" in config["layer_types"]:
        config |= {
            "mamba_n_heads": keys("ssm.time_step_rank"),
            "mamba_n_groups": keys("ssm.group_count"),
            "mamba_d_state": keys("ssm.state_size"),
            "mamba_d_conv": keys("ssm.conv_kernel"),
            "mamba_expand": keys("ssm.inner_size") // config["hidden_size"],
            "mamba_conv_bias": keys.has("ssm_conv1d.bias"),
        }
    return config | {
        "num_local_experts": keys("expert_count", int, 0),
        "num_experts_per_tok": keys("expert_used_count", int, 0),
        "shared_intermediate_size": keys("expert_shared_feed_forward_length", int, 0) or config["intermediate_size"],
        "position_embedding_type": "rope" if keys("rope.scaling.finetuned", bool, True) else None,
        "attention_multiplier": keys("attention.scale", float, 0.0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": keys("embedding_scale", float, 0.0) or 1.0,
        "residual_multiplier": keys("residual_scale", float, 0.0) or 1.0,
        "logits_scaling": keys("logit_scale", float, 0.0) or 1.0,
    }


def lfm2(keys: Keys) -> Config:
    if keys("attention.sliding_window", int, 0):
        raise keys.unsupported("is an LFM2 with windows")
    config = _common(keys, "lfm2", conv_L_cache=keys("shortconv.l_cache"), **_hybrid(keys, "conv"))
    return config | {"norm_eps": config["rms_norm_eps"], "block_auto_adjust_ff_dim": False}
