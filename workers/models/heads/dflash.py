"""DFlash and DFlash 2: a few Qwen3 layers that fill in a block of masks at once."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from tercet.core.config import Count
from tercet.workers.layers import Branch, Builder
from tercet.workers.layers.linear import Linear
from tercet.workers.layers.modules import Context
from tercet.workers.models.base import Batch, LayerKV
from tercet.workers.models.heads.head import BlockHead, checked_taps, require, result_of
from tercet.workers.models.heads.separate import HeadTables, OwnLayers
from tercet.workers.models.text.llama import Llama


class DFlashConfig(Struct):
    mask_token_id: int
    block_size: Count = 16
    draft_vocab_size: Count | None = None
    num_target_layers: Count | None = None
    target_layer_ids: list[int] | None = None  # the layers whose outputs it reads
    aux_hidden_state_layer_ids: list[int] | None = None  # the speculators format counts them from 1
    # Unless one of these three says otherwise, only the layers with a window are causal.
    is_causal: bool | None = None
    causal: bool | None = None
    sliding_window_non_causal: bool = False
    sample_from_anchor: Literal[False] = False
    # DFlash 2's.
    conv_kernel_size: Count | None = None
    conv_group_size: Count = 1
    selector_rank: Count | None = None
    selector_top_k: Count = 16
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: float | None = None

    def sees_whole_block(self, has_window: bool) -> bool:
        for causal in (self.is_causal, self.causal):
            if causal is not None:
                return not causal
        return self.sliding_window_non_causal or not has_window


@dataclass
class BlockConvolution:
    """Mixes each token with those just before it in its block, on both sides of a branch."""

    kernels: Tensor  # [sides, taps, groups, channels of a group]
    changes: Linear  # to those, for each token and group

    def around(self, branch: Branch, x: Tensor, context: Context, offsets: Tensor) -> Tensor:
        changes = self.changes(x, None).view(len(x), *self.kernels.shape[:3], 1)
        inner = self._convolve(x, self.kernels[0] + changes[:, 0], offsets)
        return self._convolve(result_of(branch, inner, context), self.kernels[1] + changes[:, 1], offsets)

    def _convolve(self, x: Tensor, kernels: Tensor, offsets: Tensor) -> Tensor:
        kernels = kernels.flatten(2)  # [tokens, taps, hidden]
        total = kernels[:, 0] * x
        for tap in range(1, kernels.shape[1]):
            total += torch.where((offsets >= tap)[:, None], kernels[:, tap] * x.roll(tap, 0), 0)
        return total.to(x.dtype)


@dataclass
class Selector:
    """Scores a position's best tokens again, by how well each follows the token before."""

    predecessors: Tensor  # [vocabulary, rank], and so is the next
    successors: Tensor
    projection: Linear
    top_k: int

    def __call__(self, logits: Tensor, states: Tensor, previous_ids: Tensor) -> Tensor:
        best, candidates = logits.topk(self.top_k)
        link = self.predecessors.index_select(0, previous_ids).float() * self.projection(states, None)
        successors = self.successors.index_select(0, candidates.flatten()).unflatten(0, candidates.shape)
        scores = best + (successors * link[:, None]).sum(2)
        return torch.full_like(logits, -torch.inf).scatter_(1, candidates, scores)


class DFlash(BlockHead):
    def __init__(self, build: Builder, target: Llama) -> None:
        super().__init__(build, target)
        settings = _settings(build.checkpoint.config)
        self._config = config = msgspec.convert(settings, DFlashConfig)
        self._layers = layers = OwnLayers(build, settings, target)
        self.block_size, self.mask_id = config.block_size, config.mask_token_id
        if not 0 <= self.mask_id < target.spec.vocab_size:
            raise ValueError(f"Its mask_token_id is {self.mask_id:,}, which is no token of the model.")
        require("hidden_size", layers.hidden_size, target.hidden_size)
        self.taps = checked_taps(self._tapped_depths(), target)
        self._tables = HeadTables(build, layers, self, config.draft_vocab_size)

        self._projection = build.linear(build.matrix("fc", layers.hidden_size, self.tapped_width))
        self._state_norm = layers.norm(build, "hidden_norm")
        names = [f"layers.{index}" for index in range(layers.config.num_hidden_layers)]
        layers.stack = build.stack([layers.layer(build, name, index) for index, name in enumerate(names)], None)
        self._final_norm = layers.norm(build, "norm")
        self.place_caches(layers)

        self._convolutions: list[BlockConvolution] = []  # for each branch
        if taps := config.conv_kernel_size:
            parts = [f"{name}.{branch}_conv" for name in names for branch in ("attention", "mlp")]
            self._convolutions = [self._convolution(build, part, taps) for part in parts]
            self.capturable = build.ops.device.type != "cpu"  # a CPU's recording cannot hold torch's arithmetic
        self._selector = None
        if config.selector_rank:
            self._selector = self._build_selector(build, config.selector_rank)

    def absorb(self, batch: Batch, kv: Tensor, next_ids: Tensor, tapped: Tensor) -> Tensor:
        states = self._state_norm(self._projection(tapped, None))
        context = self._layers.context(batch, kv, states)
        for attention in self._layers.stack.caching:
            attention.store(states, context)
        return states

    def fill(self, batch: Batch, kv: Tensor, token_ids: Tensor, offsets: Tensor, ends: Tensor) -> Tensor:
        stream = self._tables.embed(token_ids, self._config.input_embedding_scale)
        context = self._layers.context(batch, kv, stream)._replace(layer_kv=self._seeing_blocks(batch, ends))
        branches = [branch for layer in self._layers.stack.layers for branch in layer]
        for index, branch in enumerate(branches):
            assert branch.norm is not None
            if self._convolutions:
                update = self._convolutions[index].around(branch, branch.norm(stream), context, offsets)
            else:
                update = result_of(branch, branch.norm(stream), context)
            stream = self.ops.add(stream, update)
        return self._final_norm(stream)

    def logits(self, states: Tensor) -> Tensor:
        config, logits = self._config, self._tables.logits(states)
        if config.output_multiplier != 1:
            logits *= config.output_multiplier
        if cap := config.final_logit_softcapping:
            logits = torch.where(logits.isfinite(), (logits / cap).tanh() * cap, logits)
        return logits

    def rescore(self, logits: Tensor, states: Tensor, previous_ids: Tensor) -> Tensor:
        if self._selector is None:
            return logits
        return self._selector(logits, states, previous_ids)

    def _seeing_blocks(self, batch: Batch, ends: Tensor) -> list[LayerKV]:
        layer_kv = list(batch.layer_kv)
        for attention in self._layers.stack.caching:
            if self._config.sees_whole_block(has_window=attention.window is not None):
                own = layer_kv[attention.layer]
                layout = replace(own.layout, key_ends=ends, shared=None, long_prompts=None)
                layer_kv[attention.layer] = own._replace(layout=layout)
        return layer_kv

    def _tapped_depths(self) -> list[int]:
        config, depth = self._config, self.target.config.num_hidden_layers
        if config.aux_hidden_state_layer_ids:
            return config.aux_hidden_state_layer_ids
        require("num_target_layers", config.num_target_layers or depth, depth)
        if not config.target_layer_ids:
            raise ValueError("Its dflash_config has no target_layer_ids.")
        return [layer + 1 for layer in config.target_layer_ids]

    def _convolution(self, build: Builder, name: str, taps: int) -> BlockConvolution:
        hidden = self._layers.hidden_size
        groups, rest = divmod(hidden, self._config.conv_group_size)
        if rest:
            raise ValueError(f"Its conv_group_size does not divide its hidden_size of {hidden:,}.")
        kernels = build.keep(build.tensors.read(f"{name}.base_kernel", 2, taps, hidden)).unflatten(2, (groups, -1))
        changes = build.matrix(f"{name}.kernel_projection", 2 * taps * groups, hidden)
        return BlockConvolution(kernels, build.linear(changes, roundable=False))

    def _build_selector(self, build: Builder, rank: int) -> Selector:
        size = self.target.spec.vocab_size
        predecessors, successors = (
            build.keep(build.tensors.read(f"candidate_selector.{side}_codebook", size, rank), build.ops.dtype)
            for side in ("predecessor", "successor")
        )
        projection = build.matrix("candidate_selector.hidden_projection", rank, self._layers.hidden_size)
        top_k = min(self._config.selector_top_k, size)
        return Selector(predecessors, successors, build.linear(projection, roundable=False), top_k)


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """Either format's, on one level. The layers are Qwen3's, whatever it calls them."""
    settings = config | (config.get("transformer_layer_config") or {}) | (config.get("dflash_config") or {})
    has_windows = "sliding_attention" in (settings.get("layer_types") or ())
    return dict(settings | {"model_type": "qwen3", "use_sliding_window": has_windows})
