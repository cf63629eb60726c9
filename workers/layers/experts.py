"""Mixtures of experts.

Under tensor parallelism each worker holds a slice of every expert or, with `enable_expert_parallel`, some whole ones.
Every worker has all tokens and makes the same choices, so in both cases the workers only add up their results, and no
token travels. Either kind of share may lie in host memory, where `ops/host.py` runs it.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from tercet.ops import Activation, GroupedWeight, Ops, Router, Routes, Values, Weight
from tercet.ops.host import Host
from tercet.workers.layers.builder import Builder, ExpertLayer
from tercet.workers.layers.linear import Linear
from tercet.workers.layers.matrix import Matrix
from tercet.workers.layers.modules import Branch, Context, FeedForward, Norm

MAX_EXPERTS = 4096
LAYER_NUMBER = re.compile(r"(?:^|\.)(\d+)\.")  # in the name of a tensor


@dataclass(kw_only=True)
class Experts(Branch):
    scores: Linear
    router: Router
    into: GroupedWeight
    down: GroupedWeight
    activation: Activation
    first_held: int | None = None  # the weights are only of the experts from this one on
    host: Host | None = None  # if the weights lie there
    parked: tuple[GroupedWeight, GroupedWeight] | None = None  # the same two for the card, with stream_experts
    shared: FeedForward | None = None  # an expert that every token takes
    shared_gate: Linear | None = None  # one row, whose sigmoid weighs it

    @property
    def reader(self) -> Weight | None:
        return None if self.host else self.into

    def __call__(self, x: Values, context: Context, *, routed_by: Tensor | None = None) -> Tensor:
        ops, adapters = self.ops, context.adapters
        routes = ops.route(self.scores(x if routed_by is None else routed_by, adapters), self.router)
        if context.routed_experts is not None:
            context.routed_experts.append(routes.experts)
        y = self._mix(x, routes)
        if self.shared and self.shared.out:
            common = self.shared.out(self.shared(x, context), adapters)
            if self.shared_gate:
                common = ops.weighted_sum(common[:, None], self.shared_gate(x, adapters, "sigmoid"))
            y = ops.add(y, common)
        return self.parallel.sum(y)

    def _mix(self, x: Values, routes: Routes) -> Tensor:
        """This worker's part of the result."""
        host = self.host
        if host is None:
            return self._mix_with(self.ops, self.into, self.down, x, routes)
        if self.parked and host.should_stream(routes, self.scores.weight.out_features):
            into, down = map(host.send, self.parked)
            return self._mix_with(self.ops, into, down, x, routes)
        mix = partial(self._mix_with, host.ops, self.into, self.down)
        return host.mix_experts(self.ops.apply_scales(x), routes, mix)

    def _mix_with(self, ops: Ops, into: GroupedWeight, down: GroupedWeight, x: Values, routes: Routes) -> Tensor:
        if self.first_held is None:
            return ops.mix_experts(x, into, down, routes, self.activation)
        return ops.mix_held_experts(x, into, down, routes, self.activation, self.first_held)


class StoredExperts(NamedTuple):
    """Each function gives the matrices of the expert with that index."""

    into: Callable[[int], Sequence[Matrix]]  # the gate, and what it multiplies
    down: Callable[[int], Matrix]


def stored_experts(
    build: Builder,
    name: str,
    shape: tuple[int, int, int],
    *,
    parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    stacks: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj"),
    transposed: bool = False,
) -> StoredExperts:
    """A checkpoint holds layers of each expert's own, the `parts`, or all experts in two `stacks`.

    `shape` is the count of experts, their inner size and the hidden size. Only stacks may be `transposed`.
    """
    count, inner, hidden = shape
    if f"{name}.{stacks[0]}" not in build.tensors.names:
        return StoredExperts(
            lambda index: [build.matrix(f"{name}.experts.{index}.{part}", inner, hidden) for part in parts[:2]],
            lambda index: build.matrix(f"{name}.experts.{index}.{parts[2]}", hidden, inner),
        )
    into = build.tensors.stacked(f"{name}.{stacks[0]}", count, 2 * inner, hidden, transposed)
    down = build.tensors.stacked(f"{name}.{stacks[1]}", count, hidden, inner, transposed)
    return StoredExperts(lambda index: Matrix(into(index)).chunks(2), lambda index: Matrix(down(index)))


def routed_experts(
    build: Builder, norm: Norm, scores: Matrix, router: Router, stored: StoredExperts, activation: Activation
) -> Experts:
    count, groups = len(scores.weight), router.groups
    if count > MAX_EXPERTS:
        raise ValueError(f"The config has {count:,} experts in a layer, and up to {MAX_EXPERTS:,} are supported.")
    if count % groups or (router.kept_groups < groups and count < 2 * groups):
        raise ValueError(f"The config's {count} experts do not make {groups} equal groups of two or more.")
    if router.count > (available := count // groups * min(router.kept_groups, groups)):
        raise ValueError(f"The config asks for {router.count} experts for each token, out of {available}.")
    quantization = build.checkpoint.config.get("quantization_config") or {}
    if quantization.get("desc_act") and not quantization.get("static_groups"):
        raise ValueError("Experts that were quantised with desc_act are not supported. Load another quantisation.")
    number = _layer_number(scores)
    host = None
    if build.config.cpu_moe or number < build.config.n_cpu_moe:
        host = build.ops.host
        assert host is not None
    held, own = _own_share(build, stored, count)

    def pack(ops: Ops, parked: bool = False) -> tuple[GroupedWeight, GroupedWeight]:
        into = build.pack_groups(len(held), own.into, roundable=True, ops=ops, parked=parked)
        down = build.pack_groups(len(held), lambda index: [own.down(index)], roundable=True, ops=ops, parked=parked)
        return into, down

    bytes_before, elements_before = build.bytes, build.elements
    into, down = pack(build.ops if host is None else host.ops)
    if host is not None and not build.dry_run:
        host.prepare(into.in_features, router.count)  # which may be fewer than the router's
    parked = None
    if host is not None and build.config.stream_experts:
        parked = pack(build.ops, parked=True)
    nbytes, elements = build.bytes - bytes_before, build.elements - elements_before
    build.expert_layers.append(ExpertLayer(number, nbytes, elements, host is not None, count, router.count))
    return Experts(
        ops=build.ops,
        parallel=build.parallel,
        norm=norm,
        out=None,
        scores=build.linear(scores, roundable=False),
        router=router,
        into=into,
        down=down,
        activation=activation,
        first_held=held.start if len(held) < count else None,
        host=host,
        parked=parked,
    )


def _layer_number(scores: Matrix) -> int:
    """As llama.cpp's `n_cpu_moe` counts: layers without experts too. A head's one layer may have no number."""
    numbered = LAYER_NUMBER.search(scores.name)
    return int(numbered[1]) if numbered else 0


def _own_share(build: Builder, stored: StoredExperts, count: int) -> tuple[range, StoredExperts]:
    """The experts that this worker holds, and what it holds of each."""
    parallel = build.parallel
    if not build.config.enable_expert_parallel:
        share = parallel.share(stored.down(0).weight.shape[1])
        return range(count), StoredExperts(
            lambda index: [part.rows(share) for part in stored.into(index)],
            lambda index: build.columns(stored.down(index), share),
        )
    if count < parallel.tensor_size:
        raise ValueError(
            f"enable_expert_parallel needs an expert for each of the {parallel.tensor_size} workers, but a layer has "
            f"{count}. Unset it, or lower tensor_parallel_size."
        )
    held = range(count)[parallel.share(count)]
    return held, StoredExperts(lambda index: stored.into(held[index]), lambda index: stored.down(held[index]))
