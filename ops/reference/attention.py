"""The paged cache, and attention over it."""

import math

import torch
from torch import Tensor

from tercet.ops.interface import (
    Heads,
    Layout,
    PromptChunk,
    Values,
)
from tercet.ops.kv_types import UNSCALED, KVScales, to_stored
from tercet.ops.prefixes import PrefixFinder
from tercet.ops.reference.rowwise import RowOps

QUERY_SLICE = 256  # bounds the scores held at once, so that memory is linear in the length


class AttentionOps(RowOps):
    def allocate_kv(
        self, layers: int, blocks: int, heads: int, block_size: int, head_size: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        """[layers, blocks, 2, heads, block_size, head_size], uninitialised, and by default of `kv_dtype`.

        The order of elements within the last two dimensions is the back end's own. A latent cache, which holds
        keys alone, is a view of this memory with 1 in place of the 2.
        """
        shape = (layers, blocks, 2, heads, block_size, head_size)
        return torch.empty(shape, dtype=dtype or self.kv_dtype, device=self.device)

    def copy_blocks(self, kv: Tensor, copies: Tensor, originals: Tensor) -> None:
        """In every layer of the pool. No original is among the copies before it."""
        kv[:, copies] = kv[:, originals]

    def make_resident(self, kv: Tensor) -> None:
        """These blocks of the pool, [layers, blocks, ...], are about to be written for the first time."""

    def rotate(self, q: Tensor, angles: Tensor) -> None:
        """What `write_kv` does to `q`, for a layer that reads another's keys."""
        q.copy_(_rotate(q, angles))

    def write_kv(
        self,
        cache: Tensor,
        slots: Tensor,
        k: Tensor,
        v: Tensor,
        rope: tuple[Tensor, Tensor] | None = None,
        scales: KVScales = UNSCALED,
    ) -> None:
        """Store `k` and `v`, [tokens, heads, head_size] with any stride between tokens, in one layer's `cache`.

        A slot is block * block_size + offset. Several padding tokens may write to one slot of block 0.
        `rope` is (q, angles): `q` is then rotated in place and `k` is stored rotated. `angles` is
        [tokens, rotated] float32, cosines then sines; element i < rotated / 2 pairs with i + rotated / 2.
        A latent cache takes no values, and `v` is then not read.
        """
        if rope is not None:
            q, angles = rope
            q.copy_(_rotate(q, angles))
            k = _rotate(k, angles)
        blocks, offsets = slots // cache.shape[3], slots % cache.shape[3]
        cache[blocks, 0, :, offsets] = to_stored(k, cache.dtype, scales.keys)
        if cache.shape[1] == 2:
            cache[blocks, 1, :, offsets] = to_stored(v, cache.dtype, scales.values)

    def write_projection(
        self, cache: Tensor, slots: Tensor, qkv: Values, angles: Tensor | None, scales: KVScales = UNSCALED
    ) -> Tensor:
        """As `write_kv`, for queries, keys and values that stand side by side. Returns the queries, by head."""
        kv_heads, head_size = cache.shape[2], cache.shape[4]
        heads: Tensor = self.apply_scales(qkv).unflatten(1, (-1, head_size))
        q, k, v = heads.split_with_sizes([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        self.write_kv(cache, slots, k, v, None if angles is None else (q, angles), scales)
        return q

    def attention(
        self,
        q: Tensor,
        cache: Tensor,
        layout: Layout,
        scale: float,
        *,
        causal: bool,
        window: int | None = None,
        chunked: bool = False,
        bias: Tensor | None = None,
        cap: float | None = None,
        sinks: Tensor | None = None,
        value_size: int | None = None,
        scales: KVScales = UNSCALED,
    ) -> Tensor:
        """[tokens, heads, head_size], with any stride between tokens -> [tokens, heads * value_size].

        Neighbouring query heads share a KV head. A causal `window` keeps the last `window` keys, the query's own
        included. If it is `chunked`, the positions form chunks of that size, and it keeps only the query's own chunk.
        `bias` is [heads, 2 * reach + 1] float32, added to the scaled scores at
        clamp(key position - query position, -reach, reach) + reach. Slots past a length may hold NaN.

        With a `cap`, a scaled score s first becomes cap * tanh(s / cap). `sinks` is [heads] float32: for each head,
        one more score in the softmax, whose value is zero. `value_size` is given just for a latent cache, whose
        values are the last so many elements of its keys. Heads have up to 512 elements, and latent ones up to 576.
        `scales` are those that the cache was written with. Sums are float32, whatever its type.
        """
        _, _, kv_heads, block_size, head_size = cache.shape
        value_size = value_size or head_size
        out = q.new_zeros(*q.shape[:2], value_size)
        starts = layout.query_starts.tolist()
        for row, length in enumerate(layout.kv_lengths.tolist()):
            blocks = cache[layout.block_tables[row, : math.ceil(length / block_size)]]
            end = starts[row + 1]
            stored = blocks.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :length].float()
            k = stored[0] * scales.keys  # [kv_heads, keys, size]
            v = stored[-1, ..., -value_size:] * scales.values
            for first in range(starts[row], end if length else 0, QUERY_SLICE):
                last = min(first + QUERY_SLICE, end)
                grouped = q[first:last].float().view(last - first, kv_heads, -1, head_size)
                scores = torch.einsum("qhgd,hkd->hgqk", grouped, k).flatten(0, 1) * scale
                positions = torch.arange(first, last, device=q.device) + length - end
                distance = torch.arange(length, device=q.device) - positions[:, None]  # [queries, keys]
                if cap:
                    scores = torch.tanh(scores / cap) * cap
                if bias is not None:
                    reach = bias.shape[1] // 2
                    scores += bias[:, distance.clamp(-reach, reach) + reach]
                if causal:
                    ahead = 1 if layout.key_ends is None else (layout.key_ends[first:last] - positions)[:, None]
                    scores.masked_fill_((distance >= ahead) | (distance <= -(window or length)), -math.inf)
                    if chunked and window:
                        scores.masked_fill_(distance < -(positions % window)[:, None], -math.inf)
                if sinks is not None:
                    scores = torch.cat([scores, sinks[:, None, None].expand(-1, last - first, 1)], dim=2)
                shares = scores.softmax(-1)[..., :length].unflatten(0, (kv_heads, -1))
                out[first:last] = torch.einsum("hgqk,hkd->qhgd", shares, v).flatten(1, 2)
        return out.flatten(1)

    def prefix_finder(self, heads: Heads, block_size: int) -> PrefixFinder | None:
        """What plans a layout's `shared` for such a layer, if this back end follows such plans."""
        return None

    def prepare_long_prompts(self, heads: Heads, block_size: int, max_queries: int, max_length: int) -> None:
        """At start-up, for a back end that has another kernel for them. This may wait for the device."""

    def long_prompt_chunks(self, prompt: PromptChunk, heads: Heads) -> list[PromptChunk]:
        """For a layout's `long_prompts`: those of a sequence's last queries that the other kernel should take."""
        return []


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    half = angles.shape[1] // 2
    cos, sin = angles[:, None, :half], angles[:, None, half:]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x.dtype)
