"""Makes modules out of a checkpoint's tensors: checks their shapes, cuts this worker's share, and packs it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tercet.core.config import EngineConfig
from tercet.ops import Activation, JoinedWeight, Ops, Weight
from tercet.ops.quantization import QuantizedMatrix, join_rows
from tercet.workers import progress
from tercet.workers.layers.modules import (
    Branch,
    CrossAttention,
    Embedding,
    FeedForward,
    Norm,
    Positions,
    SelfAttention,
    Stack,
)
from tercet.workers.loader.checkpoint import Checkpoint
from tercet.workers.loader.tensors import BlankTensors, Tensors
from tercet.workers.parallel import Parallel

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
SAMPLE_ROWS = 128


class Matrix(NamedTuple):
    """A linear layer as it is stored. These are views of the file, so only what is packed is read."""

    weight: Tensor | QuantizedMatrix  # [out, in]
    bias: Tensor | None = None
    scale: float = 1.0  # multiplies the weight when it is packed

    def rows(self, part: slice) -> "Matrix":
        weight = self.weight[part] if isinstance(self.weight, Tensor) else self.weight.rows(part)
        return Matrix(weight, None if self.bias is None else self.bias[part], self.scale)

    def columns(self, part: slice) -> "Matrix":
        return self._replace(
            weight=self.weight[:, part] if isinstance(self.weight, Tensor) else self.weight.columns(part)
        )

    def floats(self) -> Tensor:
        """The weight, for a use that is no matrix product."""
        return self.weight if isinstance(self.weight, Tensor) else self.weight.dequantize()

    def scaled(self) -> Tensor | QuantizedMatrix:
        if self.scale == 1:
            return self.weight
        return self.weight * self.scale if isinstance(self.weight, Tensor) else self.weight.scaled(self.scale)

    def chunks(self, count: int) -> list["Matrix"]:
        size = len(self.weight) // count
        return [self.rows(slice(index * size, (index + 1) * size)) for index in range(count)]


class Builder:
    """What a family's constructor is given.

    A family is built more than once. A `dry_run` packs nothing: on blank tensors it finds faults in the config and
    the size of the weights before any is downloaded, and on a quantised checkpoint's own it checks and measures them.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        tensors: Tensors,
        ops: Ops,
        config: EngineConfig,
        parallel: Parallel,
        *,
        dry_run: bool = False,
    ) -> None:
        self.checkpoint = checkpoint
        self.tensors = tensors
        self.ops = ops
        self.config = config
        self.parallel = parallel
        self.dry_run = dry_run or isinstance(tensors, BlankTensors)
        self.bytes = 0
        self.elements = 0  # of the matrices that a dry run passed over
        self.head_counts: set[tuple[int, int]] = set()  # of queries and of keys, which tensor parallelism divides
        self._tables: dict[str, Embedding] = {}
        self._element_bytes: dict[object, float] = {}  # by format

    def max_model_len(self, limit: int) -> int:
        asked = self.config.max_model_len or limit
        if asked > limit:
            raise ValueError(f"max_model_len is {asked:,}, but this model takes at most {limit:,} tokens.")
        return asked

    def prefix(self, optional: str) -> str:
        """`optional`, unless the checkpoint holds a bare model, whose names lack it."""
        return optional if any(name.startswith(optional) for name in self.tensors.names) else ""

    def matrix(self, name: str, rows: int, columns: int, *, bias: bool = False, transposed: bool = False) -> Matrix:
        weight = (self.tensors.transposed_matrix if transposed else self.tensors.matrix)(name, rows, columns)
        return Matrix(weight, self.tensors.read(f"{name}.bias", rows) if bias else None)

    def keep(self, tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """A contiguous copy on the device."""
        self.bytes += tensor.numel() * dtype.itemsize
        return tensor.to(self.ops.device, dtype, copy=True, memory_format=torch.contiguous_format)

    def pack(self, *parts: Matrix, gated: bool = False) -> Weight:
        """One linear layer whose result is those of `parts`, side by side."""
        if self.dry_run:
            for part in parts:
                self._measure(part.weight)
            return Weight(torch.empty(0), None, 0, 0, gated)
        if (merged := _joined(parts)) is None:
            return JoinedWeight.of([self.pack(part) for part in parts], gated=gated)
        biases = [part.bias for part in parts if part.bias is not None]
        packed = self.ops.pack(merged, torch.cat(biases) if biases else None, gated=gated)
        self.bytes += packed.nbytes
        progress.tick()
        return packed

    def layer_norm(self, name: str, width: int, eps: float = 1e-5) -> Norm:
        weight, bias = (self.keep(self.tensors.read(f"{name}.{part}", width)) for part in ("weight", "bias"))
        return Norm(self.ops, weight, bias, eps)

    def rms_norm(self, name: str, width: int, eps: float, scale: float = 1.0) -> Norm:
        return Norm(self.ops, self.keep(self.tensors.read(f"{name}.weight", width)) * scale, None, eps)

    def positions(self, table: Tensor) -> Positions:
        return Positions(self.ops, self.keep(table, self.ops.dtype))

    def table(
        self, name: str, rows: int, width: int, tied: Sequence[str] = (), bias: Tensor | None = None
    ) -> Embedding:
        """Tables that are `tied` stand in for each other where one is absent, and are packed once where equal."""
        stored = [other for other in (name, *tied) if f"{other}.weight" in self.tensors.names]
        name = (stored or tied or [name])[0]
        share = self.parallel.share(rows)
        matrix = Matrix(self.matrix(name, rows, width).weight, bias).rows(share)
        for other in self._tables.keys() & {name, *tied}:
            if other == name or _equal(matrix, self.matrix(other, rows, width).rows(share)):
                return self._tables[other]
        self._tables[name] = Embedding(self.ops, self.parallel, self.pack(matrix), rows)
        return self._tables[name]

    def feed_forward(self, norm: Norm, into: Sequence[Matrix], out: Matrix, activation: str) -> Branch:
        """`into` is one matrix, or a gate and what it multiplies."""
        if activation not in ACTIVATIONS:
            raise ValueError(f"The activation {activation!r} is not supported. These are: {', '.join(ACTIVATIONS)}.")
        share = self.parallel.share(out.weight.shape[1])
        return FeedForward(
            ops=self.ops,
            norm=norm,
            into=self.pack(*(matrix.rows(share) for matrix in into), gated=len(into) == 2),
            out=self._pack_columns(out, share),
            activation=ACTIVATIONS[activation],
        )

    def self_attention(
        self,
        norm: Norm,
        qkv: Sequence[Matrix],
        out: Matrix,
        head_size: int,
        *,
        scale: float | None = None,
        causal: bool = True,
        window: int | None = None,
        bias: Tensor | None = None,
        qk_norms: tuple[Norm, Norm] | None = None,
    ) -> Branch:
        """`bias` is the table that `Ops.attention` takes, for this worker's heads."""
        (q, k, v), packed_out = self._share_heads(qkv, out, head_size)
        return SelfAttention(
            ops=self.ops,
            norm=norm,
            into=self.pack(q, k, v),
            out=packed_out,
            kv_heads=len(k.weight) // head_size,
            head_size=head_size,
            scale=scale or head_size**-0.5,
            causal=causal,
            window=window,
            bias=bias,
            qk_norms=qk_norms,
        )

    def cross_attention(
        self, norm: Norm, qkv: Sequence[Matrix], out: Matrix, head_size: int, *, scale: float | None = None
    ) -> Branch:
        (q, k, v), packed_out = self._share_heads(qkv, out, head_size)
        return CrossAttention(
            ops=self.ops,
            norm=norm,
            into=self.pack(q),
            keys_and_values=self.pack(k, v),
            out=packed_out,
            kv_heads=len(k.weight) // head_size,
            head_size=head_size,
            scale=scale or head_size**-0.5,
        )

    def stack(self, layers: list[list[Branch]], final_norm: Norm | None, *, post_norm: bool = False) -> Stack:
        """Gives each causal layer its own layer of the pool. An encoder's layers all use the first of theirs."""
        for index, layer in enumerate(layers):
            for branch in layer:
                if isinstance(branch, CrossAttention) or (isinstance(branch, SelfAttention) and branch.causal):
                    branch.layer = index
        return Stack(self.ops, self.parallel, layers, final_norm, post_norm)

    def _measure(self, weight: Tensor | QuantizedMatrix) -> None:
        """Only the back end knows how wide it packs, so it is given a sample of each format."""
        rows, columns = weight.shape
        if isinstance(weight, Tensor):
            kind: object = weight.dtype
            sample: Tensor | QuantizedMatrix = torch.zeros((), dtype=weight.dtype).expand(SAMPLE_ROWS, SAMPLE_ROWS)
        else:
            sample, row = weight.rows(slice(SAMPLE_ROWS)), weight.read(0, 1)
            kind = sample.shape, row.codes.shape, row.format
        if kind not in self._element_bytes:
            self._element_bytes[kind] = self.ops.pack(sample).nbytes / (len(sample) * sample.shape[1])
        self.elements += rows * columns
        self.bytes += round(rows * columns * self._element_bytes[kind])

    def _share_heads(self, qkv: Sequence[Matrix], out: Matrix, head_size: int) -> tuple[list[Matrix], Weight]:
        heads = [len(matrix.weight) // head_size for matrix in qkv]
        if heads[0] % heads[1]:
            raise ValueError(f"The config's {heads[0]} attention heads cannot share {heads[1]} heads of keys evenly.")
        self.head_counts.add((heads[0], heads[1]))
        shares = [self.parallel.share(count, head_size) for count in heads]
        return list(map(Matrix.rows, qkv, shares)), self._pack_columns(out, shares[0])

    def _pack_columns(self, matrix: Matrix, share: slice) -> Weight:
        bias = matrix.bias if self.parallel.tensor_rank == 0 else None  # the partial sums must hold it once
        return self.pack(matrix.columns(share)._replace(bias=bias))


def _joined(parts: Sequence[Matrix]) -> Tensor | QuantizedMatrix | None:
    """One matrix with the rows of all, or None if they differ in format."""
    weights = [part.scaled() for part in parts]
    if len(weights) == 1:
        return weights[0]
    floats = [weight for weight in weights if isinstance(weight, Tensor)]
    quantized = [weight for weight in weights if isinstance(weight, QuantizedMatrix)]
    if not quantized:
        return torch.cat(floats)
    return join_rows(quantized) if not floats and all(map(quantized[0].can_join, quantized[1:])) else None


def _equal(one: Matrix, other: Matrix) -> bool:
    return isinstance(one.weight, Tensor) and isinstance(other.weight, Tensor) and torch.equal(one.weight, other.weight)
