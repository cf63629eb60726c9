"""Dense attention as a branch: over its own tokens, or over those of an encoder."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from tercet.ops import UNSCALED, KVScales, Values
from tercet.workers.layers.linear import AdapterRoutes, Linear
from tercet.workers.layers.modules import Context, Norm, Projecting, scale_tokens


@dataclass(kw_only=True)
class Attention(Projecting):
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    layer: int = 0  # among the caches
    kv_scales: KVScales = UNSCALED
    mixes_tokens = True
    kv_parts: ClassVar[int] = 2  # what it caches of its own tokens: keys and values, a latent, or nothing
    is_sparse: ClassVar[bool] = False

    @property
    def query_heads(self) -> int:
        return self.into.weight.out_features // self.head_size

    def store(self, x: Values, context: Context) -> object:
        """Only write the tokens' KV, if this kind has any of its own."""
        raise NotImplementedError


@dataclass(kw_only=True)
class SelfAttention(Attention):
    causal: bool = True
    chunked: bool = False  # as in `Ops.attention`. Its cache is kept as for the whole window.
    bias: Tensor | None = None  # by relative position
    qk_norms: tuple[Norm, Norm] | None = None
    v_norm: Norm | None = None
    cap: float | None = None
    sinks: Tensor | None = None
    gated: bool = False  # `into` ends with as many rows as the queries have, whose sigmoid multiplies the result
    angles: int | None = 0  # this and the next are places in the context's `by_position`, for a layer that uses them
    query_scales: int | None = None

    @property
    def query_heads(self) -> int:
        return (super().query_heads - 2 * self.kv_heads) // (1 + self.gated)

    def store(self, x: Values, context: Context) -> tuple[Tensor, Tensor | None]:
        """Returns the queries, and the result's gate."""
        ops, projected = self.ops, self.into.scaled(x, context.adapters)
        cache, slots, _ = context.layer_kv[self.layer]
        angles = None
        if context.by_position and self.angles is not None:
            angles = context.by_position[self.angles]
        gate = None
        if self.gated or self.qk_norms or self.v_norm or self.query_scales is not None:
            q, k, v, gate = self._adjusted(ops.apply_scales(projected), context)
            ops.write_kv(cache, slots, k, v, None if angles is None else (q, angles), self.kv_scales)
        else:
            q = ops.write_projection(cache, slots, projected, angles, self.kv_scales)
        return q, gate

    def __call__(self, x: Values, context: Context) -> Tensor:
        ops, (q, gate) = self.ops, self.store(x, context)
        cache, _, layout = context.layer_kv[self.layer]
        y = ops.attention(
            q,
            cache,
            layout,
            self.scale,
            causal=self.causal,
            window=self.window,
            chunked=self.chunked,
            bias=self.bias,
            cap=self.cap,
            sinks=self.sinks,
            scales=self.kv_scales,
        )
        return y if gate is None else ops.activate(gate, "sigmoid", y)

    def _adjusted(self, projected: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Queries, keys and values by head, after their norms and scales, and the result's gate."""
        ops, projected = self.ops, projected.unflatten(1, (-1, self.head_size))
        heads = self.query_heads
        q, k, v, gate = projected.split_with_sizes([heads, self.kv_heads, self.kv_heads, heads * self.gated], dim=1)
        if self.qk_norms:
            q, k = self.qk_norms[0](q), self.qk_norms[1](k)
        if self.v_norm:
            v = self.v_norm(v)
        if self.query_scales is not None:
            q = scale_tokens(ops, ops.concatenate([q]), context.by_position[self.query_scales])
        return q, k, v, gate.flatten(1) if self.gated else None


@dataclass(kw_only=True)
class CrossAttention(Attention):
    keys_and_values: Linear
    kv_parts = 0

    def __call__(self, x: Values, context: Context) -> Tensor:
        assert context.cross is not None
        q = self.into(x, context.adapters).unflatten(1, (-1, self.head_size))
        cache = context.kv[self.layer]
        return self.ops.attention(q, cache, context.cross, self.scale, causal=False, scales=self.kv_scales)

    def write(self, states: Tensor, slots: Tensor, kv: Tensor, adapters: AdapterRoutes | None) -> None:
        k, v = self.keys_and_values(states, adapters).unflatten(1, (2, -1, self.head_size)).unbind(1)
        self.ops.write_kv(kv[self.layer], slots, k, v, scales=self.kv_scales)
