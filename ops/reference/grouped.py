"""Products in which each token takes some of many matrices: experts, heads and adapters."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tercet.ops.interface import (
    Activation,
    GroupedWeight,
    LowRank,
    Router,
    Routes,
    Values,
)
from tercet.ops.quantization import QuantizedMatrix
from tercet.ops.reference.linear import LinearOps
from tercet.ops.reference.rowwise import finished


class GroupedOps(LinearOps):
    def pack_groups(
        self, count: int, group: Callable[[int], tuple[Tensor | QuantizedMatrix, Tensor | None]], *, gated: bool = False
    ) -> GroupedWeight:
        """As `pack`, for `count` matrices of one shape, format and order of columns.

        `group` gives one matrix and its bias at a time, so that they are never all held twice.
        """
        parts = [LinearOps.pack(self, *group(index), gated=gated) for index in range(count)]
        biases = [part.bias for part in parts if part.bias is not None]
        data, bias = torch.stack([part.data for part in parts]), torch.stack(biases) if biases else None
        return GroupedWeight(data, bias, parts[0].in_features, parts[0].out_features, gated, count)

    def route(self, logits: Tensor, router: Router) -> Routes:
        """Choose experts by contiguous [tokens, experts] logits, in float32. The lowest index wins a tie.

        A token's experts are distinct and in range even if its logits hold NaN.
        """
        scores = logits.float().sigmoid() if router.sigmoid else logits.float().softmax(-1)
        ratings = scores if router.bias is None else scores + router.bias
        if router.kept_groups < router.groups:
            grouped = ratings.unflatten(1, (router.groups, -1))
            ranking = grouped.topk(2).values.sum(-1).argsort(dim=-1, descending=True, stable=True)
            dropped = ranking.argsort(-1) >= router.kept_groups
            ratings = grouped.masked_fill(dropped[..., None], -math.inf).flatten(1)
        experts = ratings.argsort(dim=-1, descending=True, stable=True)[:, : router.count]
        weights = scores.gather(1, experts)
        if router.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return Routes(experts.int(), weights if router.scales is None else weights * router.scales[experts])

    def given_routes(self, experts: Tensor, weights: Tensor, total: int) -> Routes:
        """What `route` would return for a choice among `total` experts that other code made. Both are contiguous."""
        return Routes(experts, weights)

    def grouped_linear(
        self, x: Tensor, weight: GroupedWeight, routes: Routes | None, activation: Activation | None = None
    ) -> Tensor:
        """As `linear`, to contiguous [tokens, count, out_features]: [t, j] uses the matrix `routes.experts[t, j]`.

        Without `routes` it uses matrix j. `x` is [tokens, count, in_features] with any strides between tokens and
        between a token's rows, or [tokens, in_features] if all of a token's experts take the same row.
        """
        chosen = torch.arange(weight.groups, device=x.device).expand(len(x), -1) if routes is None else routes.experts
        rows = x if x.ndim == 3 else x[:, None].expand(-1, chosen.shape[1], -1)
        out = x.new_empty(*chosen.shape, weight.out_features)
        for group in chosen.unique().tolist():
            y = F.linear(rows[chosen == group], weight.data[group], None if weight.bias is None else weight.bias[group])
            out[chosen == group] = finished(y, activation, weight.gated)
        return out

    def mix_experts(
        self, x: Values, into: GroupedWeight, down: GroupedWeight, routes: Routes, activation: Activation
    ) -> Tensor:
        """[tokens, hidden] -> the same: the weighted sum of what each token's experts make of it.

        The inputs of both products are rounded if both weights have an `input_group`.
        """
        into_group, down_group = self.input_group(into, len(x)), self.input_group(down, len(x))
        if into_group is None or down_group is None:
            into_group = down_group = None
        inner = self.grouped_linear(self._as_multiplied(x, into_group), into, routes, activation)
        results = self.grouped_linear(self._as_multiplied(inner, down_group), down, routes)
        return self.weighted_sum(results, routes.weights)

    def mix_held_experts(
        self, x: Values, into: GroupedWeight, down: GroupedWeight, routes: Routes, activation: Activation, first: int
    ) -> Tensor:
        """As `mix_experts`, where the weights are only those of the experts from `first` on. The others add nothing.

        Only a GPU can capture it.
        """
        x = self.apply_scales(x)
        own = routes.experts - first
        tokens, choices = ((own >= 0) & (own < into.groups)).nonzero(as_tuple=True)
        out = x.new_zeros(len(x), down.out_features)
        if not len(tokens):
            return out
        single = Routes(own[tokens, choices, None], routes.weights[tokens, choices, None])
        return out.index_add_(0, tokens, self.mix_experts(x[tokens], into, down, single, activation))

    def allocate_low_rank(self, adapters: int, rank: int, inputs: int, outputs: tuple[int, ...]) -> LowRank:
        """Adapters that change nothing yet. The parts' matrices form two larger ones, the second block-diagonal."""
        parts, zeros = len(outputs), partial(torch.zeros, dtype=self.dtype, device=self.device)
        ranks = torch.zeros(parts, adapters, dtype=torch.int32)
        down = zeros(adapters, parts, rank, inputs)
        up = zeros(adapters, sum(outputs), parts, rank)
        return LowRank(down, up, ranks, rank, outputs)

    def set_low_rank(self, bank: LowRank, adapter: int, part: int, down: Tensor, up: Tensor) -> None:
        """Store [rank, inputs] and [outputs, rank], which are on the device. The rank may be 0."""
        first, rank = sum(bank.outputs[:part]), len(down)
        bank.down[adapter, part].zero_()[:rank].copy_(down)
        bank.up[adapter, first : first + len(up), part].zero_()[:, :rank].copy_(up)
        bank.ranks[part, adapter] = rank

    def add_low_rank(self, y: Tensor, x: Tensor, bank: LowRank, routes: Routes) -> None:
        """Add x @ down.T @ up.T to each part of `y`, in place. `routes` gives each token one adapter."""
        low = self.grouped_linear(x, self._as_groups(bank.down.flatten(1, 2)), routes)
        y.add_(self.grouped_linear(low, self._as_groups(bank.up.flatten(2)), routes)[:, 0])

    def _as_groups(self, matrices: Tensor) -> GroupedWeight:
        groups, outputs, inputs = matrices.shape
        return GroupedWeight(matrices, None, inputs, outputs, False, groups)
