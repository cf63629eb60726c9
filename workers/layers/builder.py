"""Makes modules out of a checkpoint's tensors: checks their shapes, cuts this worker's share, and packs it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tercet.core.config import EngineConfig
from tercet.ops import UNSCALED, Activation, GroupedWeight, JoinedWeight, KVScales, Ops, Weight
from tercet.ops.host import park
from tercet.ops.quantization import quantize_fp8
from tercet.workers import progress
from tercet.workers.layers.attention import CrossAttention, SelfAttention
from tercet.workers.layers.linear import AdaptedLinear, Linear, Origin, Part
from tercet.workers.layers.matrix import Matrix, equal_floats, joined, joined_bias, narrowed, same_format
from tercet.workers.layers.modules import Branch, Embedding, FeedForward, Norm, Positions
from tercet.workers.layers.stack import Stack
from tercet.workers.loader.checkpoint import Checkpoint
from tercet.workers.loader.kv_scales import read_kv_scales
from tercet.workers.loader.tensors import AnyMatrix, BlankTensors, Tensors
from tercet.workers.parallel import Parallel

Packed = TypeVar("Packed", bound=Weight)

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
SAMPLE_ROWS, SAMPLE_COLUMNS = 128, 1024
MIN_FP8_ROWS = 16  # a layer with fewer is a gate, on which much depends and little can be saved


class ExpertLayer(NamedTuple):
    """A worker's part of one layer's experts."""

    number: int  # of the layer, in the whole model
    nbytes: int
    elements: int  # as in `Builder`
    on_host: bool
    num_experts: int  # of experts, in all workers
    per_token: int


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
        self.max_drafts = config.speculation.num_speculative_tokens if config.speculation else 0  # in a row of a step
        self.dry_run = dry_run or isinstance(tensors, BlankTensors)
        self.narrows_floats = False  # a family sets it if its float32 checkpoints were widened from float16
        self.bytes = 0
        self.elements = 0  # of the matrices that a dry run passed over
        self.head_counts: set[tuple[int, int]] = set()  # of queries and of keys, which tensor parallelism divides
        self.adapted: list[AdaptedLinear] = []
        self.expert_layers: list[ExpertLayer] = []
        self.packed: list[Weight] = []  # in their order
        self._tables: dict[str, Embedding] = {}
        self._element_bytes: dict[object, float] = {}  # by format

    @staticmethod
    def blank(checkpoint: Checkpoint, ops: Ops, config: EngineConfig, parallel: Parallel) -> "Builder":
        """For a model that has its shapes and its spec, and no weights."""
        return Builder(checkpoint, BlankTensors(checkpoint.dtype), ops, config, parallel)

    def max_model_len(self, limit: int) -> int:
        asked = self.config.max_model_len or limit
        if asked > limit:
            raise ValueError(f"max_model_len is {asked:,}, but this model takes at most {limit:,} tokens.")
        return asked

    def prefix(self, optional: str) -> str:
        """`optional`, unless the checkpoint holds a bare model, whose names lack it."""
        return optional if any(name.startswith(optional) for name in self.tensors.names) else ""

    def matrix(self, name: str, rows: int, columns: int, *, bias: bool = False, transposed: bool = False) -> Matrix:
        weight = self.tensors.matrix(name, rows, columns, transposed)
        origin = Origin(name, (rows, columns), transposed, torch.arange(rows)) if self.config.takes_adapters else None
        return Matrix(weight, self.tensors.read(f"{name}.bias", rows) if bias else None, origin=origin, name=name)

    def keep(self, tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """A contiguous copy on the device."""
        self.bytes += tensor.numel() * dtype.itemsize
        return tensor.to(self.ops.device, dtype, copy=True, memory_format=torch.contiguous_format)

    def pack(self, *parts: Matrix, gated: bool = False, roundable: bool = False, ops: Ops | None = None) -> Weight:
        """One linear layer whose result is those of `parts`, side by side.

        quantization="fp8" rounds only `roundable` layers: not tables, routers or a vision tower, as FP8's makers do.
        `ops` is the back end that will run it, if that is not the model's.
        """
        ops = ops or self.ops
        rows = sum(len(part.weight) for part in parts)
        to_fp8 = roundable and self.checkpoint.rounds_to_fp8 and rows >= MIN_FP8_ROWS
        if self.dry_run:
            for part in parts:
                self._measure(ops, part.weight, 1, to_fp8)
            return Weight(torch.empty(0), None, 0, 0, gated)
        if (merged := joined(parts, ops.device)) is None:
            return JoinedWeight.of([self.pack(part, roundable=roundable, ops=ops) for part in parts], gated=gated)
        if isinstance(merged, Tensor):
            if to_fp8:
                merged = quantize_fp8(merged)
            elif self.narrows_floats and merged.dtype == torch.float32:
                merged = narrowed(merged, torch.float16)
        packed = self.place(ops, partial(ops.pack, merged, joined_bias(parts), gated=gated))
        self.bytes += packed.nbytes
        progress.tick()
        return packed

    def place(self, ops: Ops, pack: Callable[[], Packed]) -> Packed:
        """Every matrix is packed through this, so that an update can put it in the place of an earlier one."""
        packed = pack()
        self.packed.append(packed)
        return packed

    def linear(self, *parts: Matrix, gated: bool = False, roundable: bool = True) -> Linear:
        """As `pack`, for a layer that adapters may change."""
        if not self.config.takes_adapters:
            return Linear(self.ops, self.pack(*parts, gated=gated, roundable=roundable))
        biases = (None if part.bias is None or self.dry_run else part.bias.float().cpu().clone() for part in parts)
        kept = [Part(part.origin, len(part.weight), bias, part.scale) for part, bias in zip(parts, biases, strict=True)]
        weight = self.pack(*parts, roundable=roundable)
        self.adapted.append(AdaptedLinear(self.ops, weight, kept, gated, 1 + self.config.max_loras))
        return self.adapted[-1]

    def pack_groups(
        self,
        count: int,
        parts: Callable[[int], Sequence[Matrix]],
        roundable: bool = False,
        ops: Ops | None = None,
        parked: bool = False,
    ) -> GroupedWeight:
        """`count` linear layers of one shape. Each has one part, or a gate and what it multiplies.

        `ops` is the back end that will run them, if that is not the model's. `parked` ones go to host memory.
        """
        ops = ops or self.ops
        first, to_fp8 = parts(0), roundable and self.checkpoint.rounds_to_fp8
        if self.dry_run:
            for part in first:
                self._measure(ops, part.weight, count, to_fp8)
            return GroupedWeight(torch.empty(0), None, 0, 0, False, count)

        def group(index: int) -> tuple[AnyMatrix, Tensor | None]:
            own = parts(index) if index else first
            merged = joined(own, ops.device)
            if merged is None or not same_format(own[0].weight, first[0].weight):
                raise ValueError(
                    "The experts of one layer differ in their format or their order of inputs, which is not "
                    "supported. Load another quantisation of the model."
                )
            progress.tick()
            if to_fp8 and isinstance(merged, Tensor):
                merged = quantize_fp8(merged)
            return merged, joined_bias(own)

        def pack() -> GroupedWeight:
            packed = ops.pack_groups(count, group, gated=len(first) == 2)
            return park(packed) if parked else packed

        packed = self.place(ops, pack)
        self.bytes += packed.nbytes
        return packed

    def pack_columns(self, matrix: Matrix, share: slice) -> Linear:
        return self.linear(self.columns(matrix, share))

    def columns(self, matrix: Matrix, share: slice) -> Matrix:
        """This worker's part of a layer whose partial sums are added up. They must hold the bias once."""
        return matrix.columns(share)._replace(bias=matrix.bias if self.parallel.tensor_rank == 0 else None)

    def share_heads(self, heads: int, key_heads: int) -> None:
        """Declare heads that tensor parallelism divides, of which neighbours have their keys in common."""
        if heads % key_heads:
            raise ValueError(f"The config's {heads} attention heads cannot share {key_heads} heads of keys evenly.")
        self.head_counts.add((heads, key_heads))

    def layer_norm(self, name: str, width: int, eps: float = 1e-5) -> Norm:
        parts = ("gamma", "beta") if f"{name}.gamma" in self.tensors.names else ("weight", "bias")  # TensorFlow's
        weight, bias = (self.keep(self.tensors.read(f"{name}.{part}", width)) for part in parts)
        return Norm(self.ops, weight, bias, eps)

    def rms_norm(self, name: str, width: int, eps: float, scale: float = 1.0, *, offset: float = 0.0) -> Norm:
        """Its weights are (the stored ones + `offset`) * `scale`."""
        return Norm(self.ops, (self.keep(self.tensors.read(f"{name}.weight", width)) + offset) * scale, None, eps)

    def positions(self, table: Tensor) -> Positions:
        return Positions(self.ops, self.keep(table, self.ops.dtype))

    def table(
        self, name: str, rows: int, width: int, tied: Sequence[str] = (), bias: Tensor | None = None
    ) -> Embedding:
        """Tables that are `tied` stand in for each other where one is absent, and are packed once where equal."""
        stored = [other for other in (name, *tied) if f"{other}.weight" in self.tensors.names]
        name = self.tensors.tied_table(name, (stored or tied or [name])[0])
        share = self.parallel.share(rows)
        matrix = Matrix(self.matrix(name, rows, width).weight, bias).rows(share)
        for other in self._tables.keys() & {name, *tied}:
            if other == name or equal_floats(matrix, self.matrix(other, rows, width).rows(share)):
                return self._tables[other]
        self._tables[name] = Embedding(self.ops, self.parallel, self.pack(matrix), rows)
        return self._tables[name]

    def feed_forward(self, norm: Norm | None, into: Sequence[Matrix], out: Matrix, activation: str) -> FeedForward:
        """`into` is one matrix, or a gate and what it multiplies."""
        share = self.parallel.share(out.weight.shape[1])
        return FeedForward(
            ops=self.ops,
            parallel=self.parallel,
            norm=norm,
            activation=activation_named(activation),
            into=self.linear(*(matrix.rows(share) for matrix in into), gated=len(into) == 2),
            out=self.pack_columns(out, share),
        )

    def self_attention(
        self,
        norm: Norm | None,
        qkv: Sequence[Matrix],
        out: Matrix,
        head_size: int,
        *,
        scale: float | None = None,
        **more: Any,
    ) -> SelfAttention:
        """`qkv` may end with a fourth matrix, the gate of the result. `more` are fields of `SelfAttention`, of which
        `bias` and `sinks` are for this worker's heads."""
        parts, packed_out = self._own_heads(qkv, out, head_size)
        return SelfAttention(
            ops=self.ops,
            parallel=self.parallel,
            norm=norm,
            into=self.linear(*parts),
            out=packed_out,
            kv_heads=len(parts[1].weight) // head_size,
            head_size=head_size,
            scale=scale or head_size**-0.5,
            gated=len(parts) == 4,
            kv_scales=self._scales_beside(qkv[1]) if more.get("causal", True) else UNSCALED,  # an encoder keeps no KV
            **more,
        )

    def cross_attention(
        self, norm: Norm, qkv: Sequence[Matrix], out: Matrix, head_size: int, *, scale: float | None = None
    ) -> Branch:
        (q, k, v), packed_out = self._own_heads(qkv, out, head_size)
        return CrossAttention(
            ops=self.ops,
            parallel=self.parallel,
            norm=norm,
            into=self.linear(q),
            keys_and_values=self.linear(k, v),
            out=packed_out,
            kv_heads=len(k.weight) // head_size,
            head_size=head_size,
            scale=scale or head_size**-0.5,
            kv_scales=self._scales_beside(qkv[1]),
        )

    def kv_scales(self, attention: str) -> KVScales:
        """The checkpoint's for the layer of that name, if the cache has the type that they are calibrated for."""
        if self.dry_run or self.ops.kv_dtype != torch.float8_e4m3fn:
            return UNSCALED
        return read_kv_scales(self.tensors, attention)

    def _scales_beside(self, keys: Matrix) -> KVScales:
        return self.kv_scales(keys.name.rpartition(".")[0])

    def stack(self, layers: list[list[Branch]], final_norm: Norm | None, *, post_norm: bool = False) -> Stack:
        return Stack(self.ops, layers, final_norm, post_norm)

    def _measure(self, ops: Ops, weight: AnyMatrix, count: int, to_fp8: bool) -> None:
        """Only the back end knows how wide it packs, so it is given a sample of each format."""
        rows, columns = weight.shape
        if isinstance(weight, Tensor):
            kind: object = ops, weight.dtype, to_fp8
            blank = torch.zeros((), dtype=weight.dtype).expand(SAMPLE_ROWS, SAMPLE_COLUMNS)
            sample: AnyMatrix = quantize_fp8(blank) if to_fp8 else blank
        else:
            sample, row = weight.rows(slice(SAMPLE_ROWS)), weight.sample
            kind = ops, sample.shape, row.codes.shape, row.format
        if kind not in self._element_bytes:
            self._element_bytes[kind] = ops.pack(sample).nbytes / (len(sample) * sample.shape[1])
        self.elements += count * rows * columns
        self.bytes += round(count * rows * columns * self._element_bytes[kind])

    def _own_heads(self, qkv: Sequence[Matrix], out: Matrix, head_size: int) -> tuple[list[Matrix], Linear]:
        heads = [len(matrix.weight) // head_size for matrix in qkv]
        self.share_heads(heads[0], heads[1])
        shares = [self.parallel.share(count, head_size) for count in heads]
        return list(map(Matrix.rows, qkv, shares)), self.pack_columns(out, shares[0])


def activation_named(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise ValueError(f"The activation {name!r} is not supported. These are: {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]
