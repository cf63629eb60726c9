"""Whether a model can do what the options ask for. A model without weights is enough to tell."""

import logging
from collections.abc import Callable

from tercet.core.protocol.messages import RoutedExpertsInfo
from tercet.workers.layers import Builder
from tercet.workers.layers.adapter_table import SERVE_ALONE
from tercet.workers.models.base import Model

log = logging.getLogger(__name__)

MAX_HEAD_SIZES = {1: 576, 2: 512}  # of a latent, and of keys and values


def check_options(blank: Model, plan: Builder) -> None:
    """Refuse what this model cannot do."""
    spec, checkpoint, config, parallel = blank.spec, plan.checkpoint, plan.config, plan.parallel
    if spec.encoder and parallel.stages > 1:
        raise ValueError("An encoder-decoder has no pipeline stages. Use tensor_parallel_size.")
    if spec.states and spec.max_drafts < plan.max_drafts:  # a family from a plugin, with recurrent layers of its own
        raise ValueError(
            f"The code for {checkpoint.model_type!r} has states but no `max_drafts`, so it cannot take back a wrong "
            "draft. Unset speculative_config and num_speculative_tokens."
        )
    if config.takes_adapters and (not blank.adaptable or blank.pooler or spec.encoder == "image"):
        raise ValueError(
            "enable_lora is for models that generate from text on Tercet's native code. It is not for those that "
            f"embed, classify, transcribe or only read images, nor for transformers' code. {SERVE_ALONE}"
        )
    for layer in spec.layer_kv:
        if layer.head_size > (most := MAX_HEAD_SIZES[layer.parts]):
            raise ValueError(f"The model has heads of {layer.head_size:,} values, and up to {most} are supported.")


def check_expert_options(family: Callable[[Builder], Model], plan: Builder) -> None:
    config, checkpoint, parallel = plan.config, plan.checkpoint, plan.parallel
    if not (config.has_host_experts or config.enable_expert_parallel):
        return
    whole = plan
    if parallel.stages > 1:  # another stage may have the experts
        whole = Builder.blank(checkpoint, plan.ops, config, parallel.unstaged)
        family(whole)
    layers = whole.expert_layers
    if config.has_host_experts and not layers:
        raise ValueError(
            f"cpu_moe and n_cpu_moe are for models with experts on Tercet's native code, which {config.model} is not. "
            "Unset them."
        )
    if config.has_host_experts and not any(layer.on_host for layer in layers):
        raise ValueError(
            f"n_cpu_moe is {config.n_cpu_moe}, but the model's first {layers[0].number} layers have no experts. "
            "Raise it or unset it."
        )
    if config.enable_expert_parallel and (not layers or parallel.tensor_size == 1):
        log.warning("enable_expert_parallel changes nothing without both experts and a tensor_parallel_size above 1.")


def describe_routed_experts(blank: Model, plan: Builder) -> RoutedExpertsInfo | None:
    config, layers = plan.config, plan.expert_layers
    if not config.enable_return_routed_experts:
        return None
    if not layers or blank.pooler:
        raise ValueError(
            "enable_return_routed_experts is for models that generate with experts on Tercet's native code, which "
            f"{config.model} does not. Unset it."
        )
    windows = [layer.window or 0 for layer in blank.spec.layer_kv]
    if windows and all(windows):
        raise ValueError(
            "enable_return_routed_experts needs all of a sequence's blocks, but all layers of this model free those "
            f"behind a window. Set max_model_len to {max(windows):,} or less."
        )
    return RoutedExpertsInfo(
        num_layers=max(plan.checkpoint.text_config.get("num_hidden_layers") or 0, layers[-1].number + 1),
        layers=[layer.number for layer in layers],
        per_token=layers[0].per_token,
        dtype="uint8" if max(layer.num_experts for layer in layers) <= 256 else "uint16",
    )


def check_heads(counts: set[tuple[int, int]], size: int) -> None:
    def works(size: int) -> bool:
        return all(heads % size == 0 and max(kv_heads, size) % min(kv_heads, size) == 0 for heads, kv_heads in counts)

    if not works(size):
        sizes = ", ".join(str(size) for size in range(1, max(counts)[0] + 1) if works(size))
        raise ValueError(
            f"tensor_parallel_size is {size}, which does not divide this model's heads. These do: {sizes}."
        )
