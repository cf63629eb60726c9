"""Hyper-connections: several residual streams, which lie side by side in a token's row.

A branch reads a gated mean of them, and its result is added to each with a weight of its own. The layers that do this
are small, so under tensor parallelism each worker has them whole.
"""

from dataclasses import dataclass

from torch import Tensor

from tercet.ops import Ops, Values
from tercet.workers.layers.builder import Builder
from tercet.workers.layers.linear import AdapterRoutes, Linear
from tercet.workers.layers.modules import Branch, Context, Norm, side_by_side


@dataclass
class StreamNorms:
    ops: Ops
    norms: list[Norm]  # one for each stream

    @classmethod
    def of(cls, build: Builder, joined: Norm, count: int, scale: float = 1.0) -> "StreamNorms":
        return cls(build.ops, [Norm(build.ops, part * scale, None, joined.eps) for part in joined.weight.chunk(count)])

    def __call__(self, streams: Tensor) -> Tensor:
        parts = zip(self.norms, streams.chunk(len(self.norms), dim=1), strict=True)
        return side_by_side(self.ops, [norm(stream) for norm, stream in parts])


@dataclass
class StreamMixer:
    """Its norms also divide by the number of streams, as everything that reads them would have to."""

    ops: Ops
    norms: StreamNorms
    down: Linear
    up: Linear

    def mix(self, normed: Tensor, adapters: AdapterRoutes | None) -> Tensor:
        """[tokens, streams * hidden], from `norms` -> [tokens, hidden]."""
        gates = self.up(self.down(normed, adapters, "silu"), adapters)
        total, *others = self.ops.activate(gates, "sigmoid", normed).chunk(len(self.norms.norms), dim=1)
        for other in others:
            total = self.ops.add(total, other)
        return total


@dataclass(kw_only=True)
class HyperConnection(Branch):
    mixer: StreamMixer
    branch: Branch
    shares: Linear  # twice its sigmoid is how much of the result each stream takes

    def parts(self) -> list[Branch]:
        return [self, *self.branch.parts()]

    def __call__(self, x: Values, context: Context) -> Tensor:
        ops, branch = self.ops, self.branch
        normed = self.mixer.norms(ops.apply_scales(x))
        result = branch.finish(branch(self.mixer.mix(normed, context.adapters), context), context)
        shares = ops.multiply(self.shares(normed, context.adapters, "sigmoid"), 2.0)
        return spread(ops, ops.apply_scales(result), shares)


def spread(ops: Ops, x: Tensor, shares: Tensor) -> Tensor:
    """[tokens, hidden] and contiguous [tokens, streams] -> [tokens, streams * hidden]: `x` times each share."""
    tokens, count = shares.shape
    copies = side_by_side(ops, [x] * count).view(tokens * count, -1)
    return ops.multiply(copies, shares.view(-1, 1)).view(tokens, -1)


def stream_mixer(build: Builder, name: str, norm: Norm, count: int, rank: int) -> StreamMixer:
    """`norm` has the weights of all streams."""
    width = len(norm.weight)
    down = build.linear(build.matrix(f"{name}.input_mix_weight_down", rank, width), roundable=False)
    up = build.linear(build.matrix(f"{name}.input_mix_weight_up", width, rank), roundable=False)
    return StreamMixer(build.ops, StreamNorms.of(build, norm, count, 1 / count), down, up)


def hyper_connection(build: Builder, name: str, mixer: StreamMixer, branch: Branch) -> HyperConnection:
    norms = mixer.norms.norms
    stored = build.matrix(f"{name}.block_inject_weight", len(norms), len(norms) * len(norms[0].weight))
    shares = build.linear(stored, roundable=False)
    return HyperConnection(
        ops=build.ops, parallel=build.parallel, norm=None, out=None, mixer=mixer, branch=branch, shares=shares
    )
