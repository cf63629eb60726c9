"""Whether the weights fit, and what to try if they do not."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch

from tercet.core.config import EngineConfig
from tercet.ops import Ops
from tercet.ops.quantization import HOST
from tercet.workers.device import free_memory
from tercet.workers.layers import Builder
from tercet.workers.layers.builder import ExpertLayer

FEWEST_BITS = 4  # that a quantised weight takes
WORKING_BYTES = 3 << 30  # what advice leaves of a card, for the steps and a KV cache that is of some use


class WeightSizes(NamedTuple):
    """The bytes of a worker's weights."""

    total: int
    experts: Sequence[ExpertLayer]
    is_lower_bound: bool = False

    @classmethod
    def of(cls, build: Builder) -> Self:
        return cls(build.bytes, build.expert_layers)

    @classmethod
    def at_fewest_bits(cls, build: Builder) -> Self:
        """For a quantised checkpoint whose tensors are not known yet."""
        experts = [layer._replace(nbytes=layer.elements * FEWEST_BITS // 8) for layer in build.expert_layers]
        return cls(build.elements * FEWEST_BITS // 8, experts, is_lower_bound=True)

    def of_experts(self, counts: Callable[[ExpertLayer], bool]) -> int:
        return sum(layer.nbytes for layer in self.experts if counts(layer))

    @property
    def on_host(self) -> int:
        return self.of_experts(lambda layer: layer.on_host)


def check_fit(ops: Ops, config: EngineConfig, sizes: WeightSizes, *, quantized: bool, is_draft: bool = False) -> None:
    """Raises ValueError if the device, or the host, has too little memory."""
    smaller = "a quantisation with fewer bits" if quantized else "a quantised checkpoint, quantization='int8'"
    or_more = " or more" if quantized else ""
    needed, free = sizes.total - sizes.on_host, free_memory(ops.device)
    if needed > free:
        advice = f"Try {smaller}, more devices or a smaller model."
        if is_draft:  # whose experts no option moves
            advice = "They are the draft model's. Try a smaller one, or the method 'suffix' in speculative_config."
        elif ops.device.type != "cpu" and (moving := _advice_on_moving_experts(ops.device, config, sizes)):
            advice = f"{moving} Or try {smaller} or more devices."
        raise ValueError(
            f"The weights need {_gigabytes(needed)}{or_more} but {ops.device} has {_gigabytes(free)} free. {advice}"
        )
    needed, free = sizes.on_host * _workers_on_one_host(config), free_memory(HOST)
    if needed > free:
        raise ValueError(
            f"The experts need {_gigabytes(needed)}{or_more} of host memory, which has "
            f"{_gigabytes(free)} free. Move fewer layers with n_cpu_moe, or try {smaller} or a smaller model."
        )


def _advice_on_moving_experts(device: torch.device, config: EngineConfig, sizes: WeightSizes) -> str | None:
    """The least `n_cpu_moe` with which the model would run. None if there is none."""
    free, total = torch.cuda.mem_get_info(device)
    room = min(free, int(total * config.gpu_memory_utilization)) - WORKING_BYTES
    copies = 2 if config.stream_experts else 1  # of a layer on the host
    on_card, on_host = sizes.total, 0
    for layer in sizes.experts:
        one_copy = layer.nbytes // copies if layer.on_host else layer.nbytes
        on_card -= layer.nbytes
        on_host += one_copy * copies * _workers_on_one_host(config)
        visiting = one_copy if config.stream_experts else 0
        if on_card + visiting > room:
            continue
        if on_host > free_memory(HOST):
            return None
        if sizes.is_lower_bound:
            return (
                "It may fit with its experts in host memory: set cpu_moe, or n_cpu_moe to at least "
                f"{layer.number + 1}. The exact number shows once the weights are downloaded."
            )
        return (
            f"It would fit with {_gigabytes(on_host)} of its experts in host memory: set n_cpu_moe to "
            f"{layer.number + 1}, or higher for a larger KV cache."
        )
    return None


def _workers_on_one_host(config: EngineConfig) -> int:
    """Those that are sure to hold as many experts as this one, in the same memory."""
    if config.num_remote_workers:
        return 1
    if config.data_parallel_backend == "ray":
        return config.tensor_parallel_size
    return config.tensor_parallel_size * config.data_parallel_size


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
