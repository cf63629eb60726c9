"""Branches that remember a sequence in a state of fixed size: a short convolution, a gated delta net, and Mamba 2."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tercet.ops import Activation, Recurrence, Values
from tercet.workers.layers.builder import Builder
from tercet.workers.layers.matrix import Matrix
from tercet.workers.layers.modules import Context, Norm, Recurrent

MAX_TAPS = 16
NO_STEP_LIMITS = (None, [0, math.inf], [0, {"__float__": "Infinity"}])  # the last is how transformers saves it


@dataclass(kw_only=True)
class Convolving(Recurrent):
    """Its first state is the convolution's latest inputs."""

    kernel: Tensor  # [taps, channels]
    kernel_bias: Tensor | None

    def convolve(self, x: Tensor, context: Context, activation: Activation | None = None) -> Tensor:
        assert context.state_layout is not None
        state = context.states[self.first_state]
        return self.ops.convolve(x, self.kernel, self.kernel_bias, state, context.state_layout, activation)


@dataclass(kw_only=True)
class ShortConvolution(Convolving):
    def __call__(self, x: Values, context: Context) -> Tensor:
        gate_in, gate_out, inner = self.into(x, context.adapters).chunk(3, dim=1)
        return self.ops.multiply(gate_out, self.convolve(self.ops.multiply(gate_in, inner), context))


@dataclass(kw_only=True)
class Scanning(Convolving):
    """`into` gives queries, keys and values, which are convolved, then the result's gate, the steps and any betas.

    Its second state is the memory of each head. In an engine with drafts, the third is their journal.
    """

    activation: Activation
    recurrence: Recurrence

    def scan(self, x: Values, context: Context) -> tuple[Tensor, Tensor]:
        """[tokens, heads, value_size], and its gate."""
        assert context.state_layout is not None
        channels = self.kernel.shape[1]
        heads, key_size, value_size = self.state_shapes[1]
        values = heads * value_size
        projected = self.into(x, context.adapters)
        mixed, gate, steps, betas = projected.tensor_split([channels, channels + values, channels + values + heads], 1)
        keys = (channels - values) // 2
        q, k, v = self.convolve(mixed, context, self.activation).split_with_sizes([keys, keys, values], dim=1)
        q, k, v = q.unflatten(1, (-1, key_size)), k.unflatten(1, (-1, key_size)), v.unflatten(1, (-1, value_size))
        state, *journal = context.states[self.first_state + 1 : self.first_state + len(self.state_shapes)]
        any_betas = betas if betas.shape[1] else None
        return self.ops.scan(q, k, v, steps, any_betas, self.recurrence, state, context.state_layout, *journal), gate


@dataclass(kw_only=True)
class DeltaNet(Scanning):
    head_norm: Norm
    gate_activation: Activation = "silu"

    def __call__(self, x: Values, context: Context) -> Tensor:
        y, gate = self.scan(x, context)
        return self.ops.activate(gate, self.gate_activation, self.head_norm(y).flatten(1))


@dataclass(kw_only=True)
class Mamba2(Scanning):
    group_norms: list[Norm]
    gathered_size: int | None  # where a group's heads lie on several workers, each normalises the values of all

    def __call__(self, x: Values, context: Context) -> Tensor:
        y, gate = self.scan(x, context)
        y = self.ops.activate(gate, "silu", y.flatten(1))
        if self.gathered_size is not None:
            y = self.parallel.gather(y, self.gathered_size)
        groups = zip(self.group_norms, y.chunk(len(self.group_norms), dim=1), strict=True)
        parts = [norm(group)[:, None] for norm, group in groups]
        y = (parts[0] if len(parts) == 1 else self.ops.concatenate(parts))[:, 0]
        if self.gathered_size is None:
            return y
        return y[:, self.parallel.share(self.gathered_size)].contiguous()


class ScanShape(NamedTuple):
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        return self.heads * self.value_size


def stored_kernel(build: Builder, name: str, channels: int, taps: int, *, bias: bool = False) -> Matrix:
    """A depthwise convolution, with a row for each channel."""
    if not 2 <= taps <= MAX_TAPS:
        raise ValueError(f"The config has a convolution over {taps} tokens. From 2 to {MAX_TAPS} are supported.")
    weight = build.tensors.read(f"{name}.weight", channels, 1, taps)[:, 0]
    return Matrix(weight, build.tensors.read(f"{name}.bias", channels) if bias else None)


def short_convolution(
    build: Builder, norm: Norm, into: Sequence[Matrix], kernel: Matrix, out: Matrix
) -> ShortConvolution:
    """`into` is the gate of the convolution's input, the gate of its output, and the input."""
    share = build.parallel.share(len(kernel.weight))
    weight, bias = _keep_kernel(build, [kernel.rows(share)])
    return ShortConvolution(
        ops=build.ops,
        parallel=build.parallel,
        norm=norm,
        into=build.linear(*(part.rows(share) for part in into)),
        out=build.pack_columns(out, share),
        kernel=weight,
        kernel_bias=bias,
        state_shapes=[latest_inputs(build, weight)],
    )


def mamba2(
    build: Builder, norm: Norm, name: str, shape: ScanShape, activation: Activation, *, bias: bool, kernel_bias: bool
) -> Mamba2:
    """Mamba's C, B and x are the queries, keys and values of `Ops.scan`, and its groups are the key heads."""
    hidden, inner, groups = len(norm.weight), shape.values, shape.key_heads
    sizes = (inner, shape.keys, shape.keys)
    stored = build.matrix(f"{name}.in_proj", inner + sum(sizes) + shape.heads, hidden, bias=bias)
    gate, x, b, c, steps = stored.split(inner, *sizes, shape.heads)
    kernel = stored_kernel(build, f"{name}.conv1d", sum(sizes), shape.taps, bias=kernel_bias)
    out = build.matrix(f"{name}.out_proj", hidden, inner, bias=bias)
    fields = scanning_fields(build, name, shape, [c, b, x, gate, steps], kernel.split(*sizes)[::-1], out, skips=True)
    weights = build.rms_norm(f"{name}.norm", inner, norm.eps).weight.chunk(groups)
    has_whole_groups = groups % build.parallel.tensor_size == 0
    if has_whole_groups:
        weights = weights[build.parallel.share(groups)]
    return Mamba2(
        **fields,
        norm=norm,
        activation=activation,
        group_norms=[Norm(build.ops, weight, None, norm.eps) for weight in weights],
        gathered_size=None if has_whole_groups else inner,
    )


def check_step_limit(limit: list[Any] | None) -> None:
    """A Mamba config's `time_step_limit`."""
    if limit not in NO_STEP_LIMITS:
        raise ValueError("The config has a time_step_limit, which is not supported.")


def scanning_fields(
    build: Builder,
    name: str,
    shape: ScanShape,
    into: Sequence[Matrix],
    kernels: Sequence[Matrix],
    out: Matrix,
    *,
    skips: bool = False,
) -> dict[str, Any]:
    """The fields of a `Scanning` but for its norms and activation. `into` and `kernels` are in that class's order."""
    build.share_heads(shape.heads, shape.key_heads)
    share = build.parallel.share
    keys, values = share(shape.key_heads, shape.key_size), share(shape.heads, shape.value_size)
    heads = share(shape.heads)
    shares = [keys, keys, values, values, heads, heads]

    def by_head(part: str) -> Tensor:
        return build.keep(build.tensors.read(f"{name}.{part}", shape.heads)[heads])

    weight, bias = _keep_kernel(build, list(map(Matrix.rows, kernels, shares)))
    own_heads = heads.stop - heads.start
    state_shapes = [latest_inputs(build, weight), (own_heads, shape.key_size, shape.value_size)]
    if build.max_drafts:
        state_shapes.append((own_heads, build.max_drafts, shape.key_size + shape.value_size + 1))
    return {
        "ops": build.ops,
        "parallel": build.parallel,
        "into": build.linear(*map(Matrix.rows, into, shares)),
        "out": build.pack_columns(out, values),
        "kernel": weight,
        "kernel_bias": bias,
        "recurrence": Recurrence(by_head("A_log").exp(), by_head("dt_bias"), by_head("D") if skips else None),
        "state_shapes": state_shapes,
    }


def latest_inputs(build: Builder, kernel: Tensor) -> tuple[int, ...]:
    """The shape of a convolution's state."""
    taps, channels = kernel.shape
    return taps - 1 + build.max_drafts, channels


def _keep_kernel(build: Builder, parts: Sequence[Matrix]) -> tuple[Tensor, Tensor | None]:
    biases = [part.bias for part in parts if part.bias is not None]
    return build.keep(torch.cat([part.floats() for part in parts]).T), build.keep(torch.cat(biases)) if biases else None
