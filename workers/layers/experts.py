"""Mixtures of experts. Under tensor parallelism each worker holds a slice of every expert."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from tercet.ops import Activation, GroupedWeight, Router, Values, Weight
from tercet.workers.layers.builder import Builder, Matrix
from tercet.workers.layers.linear import Linear
from tercet.workers.layers.modules import Branch, Context, FeedForward, Norm

MAX_EXPERTS = 4096


@dataclass(kw_only=True)
class Experts(Branch):
    scores: Linear
    router: Router
    into: GroupedWeight
    down: GroupedWeight
    activation: Activation
    shared: FeedForward | None = None  # an expert that every token takes
    shared_gate: Linear | None = None  # one row, whose sigmoid weighs it

    @property
    def reader(self) -> Weight:
        return self.into

    def __call__(self, x: Values, context: Context, *, routed_by: Tensor | None = None) -> Tensor:
        ops, adapters = self.ops, context.adapters
        routes = ops.route(self.scores(x if routed_by is None else routed_by, adapters), self.router)
        y = ops.mix_experts(x, self.into, self.down, routes, self.activation)
        if self.shared and self.shared.out:
            common = self.shared.out(self.shared(x, context), adapters)
            if self.shared_gate:
                common = ops.weighted_sum(common[:, None], self.shared_gate(x, adapters, "sigmoid"))
            y = ops.add(y, common)
        return self.parallel.sum(y)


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
) -> StoredExperts:
    """A checkpoint holds layers of each expert's own, the `parts`, or all experts in two `stacks`.

    `shape` is the count of experts, their inner size and the hidden size.
    """
    count, inner, hidden = shape
    if f"{name}.{stacks[0]}" not in build.tensors.names:
        return StoredExperts(
            lambda index: [build.matrix(f"{name}.experts.{index}.{part}", inner, hidden) for part in parts[:2]],
            lambda index: build.matrix(f"{name}.experts.{index}.{parts[2]}", hidden, inner),
        )
    into = build.tensors.stacked(f"{name}.{stacks[0]}", count, 2 * inner, hidden)
    down = build.tensors.stacked(f"{name}.{stacks[1]}", count, hidden, inner)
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
    share = build.parallel.share(stored.down(0).weight.shape[1])
    return Experts(
        ops=build.ops,
        parallel=build.parallel,
        norm=norm,
        out=None,
        scores=build.linear(scores, roundable=False),
        router=router,
        into=build.pack_groups(count, lambda index: [part.rows(share) for part in stored.into(index)], roundable=True),
        down=build.pack_groups(count, lambda index: [build.columns(stored.down(index), share)], roundable=True),
        activation=activation,
    )
