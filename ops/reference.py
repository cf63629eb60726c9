"""Every operation in plain torch. This is the specification that the fast back ends are tested against."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from tercet.ops.interface import (
    FP8_BLOCK,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    GroupedWeight,
    Heads,
    JoinedWeight,
    Layout,
    LowRank,
    PromptChunk,
    Recurrence,
    Router,
    Routes,
    Scaled,
    StateLayout,
    Values,
    Weight,
)
from tercet.ops.kv_types import UNSCALED, KVScales, to_stored
from tercet.ops.prefixes import PrefixFinder
from tercet.ops.quantization import QuantizedMatrix, round_to_fp8

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
QUERY_SLICE = 256  # bounds the scores held at once, so that memory is linear in the length


class Ops:
    """The operations that models and the sampler are written in. Fast back ends override them.

    Activations have the type `dtype` and a contiguous last dimension. Indices are int32.
    """

    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype, kv_dtype: torch.dtype | None = None) -> None:
        self.device = device
        self.dtype = dtype
        self.model_dtype = dtype  # the one that was asked for, which a back end's activations may exceed
        self.kv_dtype = kv_dtype or dtype

    def pack(self, weight: Tensor | QuantizedMatrix, bias: Tensor | None = None, *, gated: bool = False) -> Weight:
        """Copy a stored [out, in] matrix, of any float type and strides, to the device in this back end's layout.

        A gated matrix is the gate's rows followed by as many rows that the gate multiplies. The fast back ends keep a
        quantised matrix quantised.
        """
        if isinstance(weight, QuantizedMatrix):
            weight = weight.dequantize()
        rows, columns = weight.shape
        data = weight.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        return Weight(data, bias, columns, rows // 2 if gated else rows, gated)

    def pack_groups(
        self, count: int, group: Callable[[int], tuple[Tensor | QuantizedMatrix, Tensor | None]], *, gated: bool = False
    ) -> GroupedWeight:
        """As `pack`, for `count` matrices of one shape, format and order of columns.

        `group` gives one matrix and its bias at a time, so that they are never all held twice.
        """
        parts = [Ops.pack(self, *group(index), gated=gated) for index in range(count)]
        biases = [part.bias for part in parts if part.bias is not None]
        data, bias = torch.stack([part.data for part in parts]), torch.stack(biases) if biases else None
        return GroupedWeight(data, bias, parts[0].in_features, parts[0].out_features, gated, count)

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

    def graph_sizes(self, max_rows: int) -> Sequence[int]:
        """The ascending row counts worth a `capture`. A decoding step is padded to the next of them."""
        return ()

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return a cheaper way to repeat `forward`, which only a GPU may run here.

        `forward` uses only these operations and views, on inputs whose contents change in place between calls.
        Where anything else would be lost on replay, it raises `ValueError`.
        A result holds until the next call of anything captured.
        """
        return forward

    def embed(self, ids: Tensor, table: Weight, scale: float = 1.0) -> Tensor:
        """[tokens] -> [tokens, in_features]: scaled rows of a packed matrix, so tied embeddings are stored once."""
        return table.data[ids] * scale

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        """The given rows of a contiguous [any, width] tensor of float32 or `dtype`."""
        return x[rows]

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """The sum of two [tokens, width] tensors, with any stride between tokens. `y` may have one column."""
        return x + y

    def multiply(self, x: Tensor, y: Tensor | float) -> Tensor:
        """As `add`, for the product of each pair of elements. `y` may be one number."""
        return x * y

    def activate(self, x: Tensor, activation: Activation, times: Tensor | None = None) -> Tensor:
        """As `add`, for activation(x), or for activation(x) * times."""
        return _activated(x, activation, times)

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        """Several [tokens, heads, any], with any strides between tokens and heads -> contiguous, side by side."""
        return torch.cat(list(parts), dim=-1)

    def linear(self, x: Tensor, weight: Weight, activation: Activation | None = None) -> Tensor:
        """[tokens, in_features] -> [tokens, out_features]. A gated weight gives activation(gate) * up."""
        if not isinstance(weight, JoinedWeight):
            return self._linear(x, weight, activation)
        if weight.gated:
            return self.multiply(self._linear(x, weight.parts[0], activation), self._linear(x, weight.parts[1], None))
        return self._side_by_side(x, weight, activation)

    def _side_by_side(self, x: Tensor, weight: JoinedWeight, activation: Activation | None) -> Tensor:
        return torch.cat([self._linear(x, part, activation) for part in weight.parts], dim=1)

    def _linear(self, x: Tensor, weight: Weight, activation: Activation | None) -> Tensor:
        """For a weight that `pack` made. This is what a back end overrides."""
        return _finished(F.linear(x, weight.data, weight.bias), activation, weight.gated)

    def input_group(self, weight: Weight, tokens: int) -> int | None:
        """If this many tokens are rounded to FP8 for this weight, the inputs that share a scale: all, or FP8_BLOCK.

        Only a matrix with `fp8_inputs` may have them rounded, and only a back end that gains by it does so.
        """
        return None

    def round_inputs(self, x: Values, group: int) -> Scaled:
        """[tokens, width] -> the nearest E4M3 numbers, under scales that bring each group's largest to 448."""
        x = self.apply_scales(x)
        codes, scales = round_to_fp8(x, group)
        return Scaled(codes[:, : x.shape[1]], scales)

    def apply_scales(self, x: Values) -> Tensor:
        """The plain numbers, and of rounded ones the `exact` if they were kept."""
        if isinstance(x, Tensor):
            return x
        if x.exact is not None:
            return x.exact
        scales = x.token_scales
        if scales.shape[1] > 1:
            scales = scales.repeat_interleave(FP8_BLOCK, 1)[:, : x.values.shape[1]]
        y = x.values.float() * scales
        if x.column_scales is not None:
            y = y * x.column_scales
        if x.bias is not None:
            y = y + x.bias
        return y.to(self.dtype)

    def scaled_linear(
        self, x: Values, weight: Weight, activation: Activation | None = None, reader: Weight | None = None
    ) -> Values:
        """As `linear`, but that `x` is first rounded if the weight has an `input_group`.

        A back end may leave the result's scales to the next operation. If a `reader` is named, the result goes to
        that weight alone, and may come rounded for it already.
        """
        return self.linear(self._as_multiplied(x, self.input_group(weight, len(x))), weight, activation)

    def _as_multiplied(self, x: Values, group: int | None) -> Tensor:
        plain = self.apply_scales(x)
        if group is None:
            return plain
        return self.apply_scales(self.round_inputs(plain.flatten(0, -2), group)).view(plain.shape)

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
            out[chosen == group] = _finished(y, activation, weight.gated)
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

    def weighted_sum(self, x: Tensor, weights: Tensor) -> Tensor:
        """Contiguous [tokens, count, width], and [tokens, count] of float32 or `dtype` -> [tokens, width]."""
        return (x.float() * weights[..., None]).sum(1).to(x.dtype)

    def reduce(self, x: Tensor, starts: Tensor, weights: Tensor | None) -> Tensor:
        """Contiguous [tokens, width] -> [sequences, width] float32: each sequence's weighted sum, or else its maximum.

        `starts` is [sequences + 1], from 0 to all the tokens. `weights` is [tokens] float32.
        """
        rows, kind = (x.float(), "max") if weights is None else (x * weights[:, None], "sum")
        return torch.segment_reduce(rows, kind, offsets=starts, unsafe=True)  # its checks would wait for a GPU

    def convolve(
        self,
        x: Tensor,
        kernel: Tensor,
        bias: Tensor | None,
        state: Tensor,
        layout: StateLayout,
        activation: Activation | None = None,
    ) -> Tensor:
        """A causal convolution of each channel: [tokens, channels], with any stride between tokens -> the same.

        `kernel` is [taps, channels] float32, and its last tap multiplies the token's own input. `bias` is float32.
        `state` is [rows, taps - 1 + max_drafts, channels] float32, with any stride between rows: the latest inputs,
        oldest first, and then those of the drafts.
        """
        out = x.new_zeros(x.shape)
        before = len(kernel) - 1
        for first, end, row, accepted, drafts in _sequences(layout):
            inputs = torch.cat([state[row, : before + accepted], x[first:end].float()])
            sums = (inputs[accepted:].unfold(0, len(kernel), 1) * kernel.T).sum(-1)
            out[first:end] = _finished(sums if bias is None else sums + bias, activation, False)
            state[row, : before + drafts] = inputs[-(before + drafts) :]
        return out

    def scan(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        steps: Tensor,
        betas: Tensor | None,
        recurrence: Recurrence,
        state: Tensor,
        layout: StateLayout,
        journal: Tensor | None = None,
    ) -> Tensor:
        """The gated delta rule or, without `betas`, Mamba 2, one token at a time -> [tokens, heads, value_size].

        `q` and `k` are [tokens, key_heads, key_size], `v` is [tokens, heads, value_size], and `steps` and `betas` are
        [tokens, heads], all with any stride between tokens. Neighbouring heads share a key head. `state` is
        [rows, heads, key_size, value_size] float32, with any stride between rows. The order of elements within its
        last two dimensions is the back end's own. Arithmetic is in float32.

        Drafts need a `journal`, [rows, heads, max_drafts, key_size + value_size + 1] float32. They leave the state as
        it is, and each gets an entry there with the key, update and decay that change the state if it is accepted.
        """
        q, k = (x.float().repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
        if betas is not None:
            q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
            q = q * q.shape[2] ** -0.5
        steps = F.softplus(steps.float() + recurrence.step_bias)
        decays = torch.exp(-recurrence.rates * steps)
        out = v.new_zeros(v.shape)
        for first, end, row, accepted, drafts in _sequences(layout):
            memory = state[row]
            first_draft = end - drafts
            for t in range(first - accepted, end):
                if t == first_draft:
                    memory = memory.clone()
                if t < first:
                    assert journal is not None
                    key, update, decay = journal[row, :, t - first + accepted].split([k.shape[2], v.shape[2], 1], 1)
                    memory *= decay[:, None]
                    memory += key[:, :, None] * update[:, None]
                    continue
                memory *= decays[t, :, None, None]
                if betas is None:
                    update = v[t] * steps[t, :, None]
                else:
                    update = (v[t] - (memory * k[t, :, :, None]).sum(1)) * betas[t, :, None].float().sigmoid()
                memory += k[t, :, :, None] * update[:, None]
                recalled = (memory * q[t, :, :, None]).sum(1)
                out[t] = recalled if recurrence.skip is None else recalled + recurrence.skip[:, None] * v[t]
                if t >= first_draft:
                    assert journal is not None
                    journal[row, :, t - first_draft] = torch.cat([k[t], update, decays[t, :, None]], 1)
        return out

    def norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        *,
        centered: bool,
        residual: Tensor | None = None,
    ) -> Tensor:
        """LayerNorm if `centered`, else RMSNorm, over the last dimension; the result is contiguous.

        `x` is [tokens, width], or [tokens, heads, width] with any stride between tokens.
        With a `residual`, `x` is first added to it in place, and the sum is what is normalised.
        """
        y = (x if residual is None else residual.add_(x)).float()
        if centered:
            y = y - y.mean(-1, keepdim=True)
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps) * weight
        return (y if bias is None else y + bias).to(x.dtype).contiguous()

    def scaled_norm(
        self,
        x: Values,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        *,
        centered: bool,
        residual: Tensor | None = None,
        reader: Weight | None = None,
    ) -> Values:
        """As `norm`. The result may come rounded for its `reader`, and if that is a layer's experts, `exact` too."""
        return self.norm(self.apply_scales(x), weight, bias, eps, centered=centered, residual=residual)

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
        bias: Tensor | None = None,
        cap: float | None = None,
        sinks: Tensor | None = None,
        value_size: int | None = None,
        scales: KVScales = UNSCALED,
    ) -> Tensor:
        """[tokens, heads, head_size], with any stride between tokens -> [tokens, heads * value_size].

        Neighbouring query heads share a KV head. A causal `window` keeps the last `window` keys, the query's own
        included. `bias` is [heads, 2 * reach + 1] float32, added to the scaled scores at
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

    def log_normalizer(self, logits: Tensor) -> Tensor:
        """Contiguous [rows, vocab] float32 -> [rows]: logsumexp, or NaN for a row with any value that is not finite."""
        return logits.logsumexp(-1).masked_fill(~logits.isfinite().all(-1), math.nan)

    def penalize(self, logits: Tensor, history: Tensor, spans: Tensor, amounts: Tensor, longest: int) -> None:
        """Apply the repetition penalty, and then the frequency and presence penalties, in place.

        `spans` is [rows, 4] int32: a row of `history`, an end in it, a count of 1 to `longest` tokens before that end,
        and how many of the last are output. Only those count for frequency and presence. `amounts` is [rows, 3]
        float32, in the order above. The logit of a token that stands there is divided by the first, or multiplied if
        it is negative.
        """
        seq_ids, ends, counts, generated = spans.long().split(1, dim=1)
        scale, frequency, presence = amounts.split(1, dim=1)
        back = torch.arange(longest, device=logits.device)
        # Past its count a row repeats its furthest token, and a token named twice is given the same value twice.
        tokens = history[seq_ids, ends - 1 - torch.minimum(back, counts - 1)].long()
        in_output = back < torch.minimum(generated, counts)
        values = logits.gather(1, tokens)
        # Counted where these logits lie, which are about to be rewritten, so nothing as wide as the vocabulary is made.
        times = logits.scatter_(1, tokens, 0.0).scatter_add_(1, tokens, in_output.float()).gather(1, tokens)
        values = torch.where(values < 0, values * scale, values / scale)
        values -= times * frequency + times.clamp(max=1) * presence
        logits.scatter_(1, tokens, values)

    def truncate(self, logits: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        """Set to -inf, in place, what top-k and then top-p drop. `top_k` is [rows] int32, `top_p` [rows] float32.

        A token stays if fewer than `top_k` tokens are strictly likelier (0: no limit), and if those hold less
        than `top_p` of the mass that top-k left (1: no limit). So equal logits share their fate, and the best stay.
        Logits may be -inf; what is left of a row that holds +inf or NaN is unspecified, but for those values.
        """
        vocab = logits.shape[1]
        ordered = logits.sort(-1, descending=True).values
        floor = ordered.gather(1, torch.where(top_k > 0, top_k, vocab).clamp(max=vocab).long()[:, None] - 1)
        shares = ordered.masked_fill(ordered < floor, -math.inf).double().softmax(-1)
        kept = ((shares.cumsum(-1) - shares < top_p[:, None]) | (top_p[:, None] >= 1)).sum(-1, keepdim=True)
        floor = torch.maximum(floor, ordered.gather(1, kept.clamp(min=1) - 1))
        logits.masked_fill_(logits < floor, -math.inf)

    def draw(self, logits: Tensor, keys: Tensor) -> Tensor:
        """[rows] int32: the argmax of each row plus the Gumbel noise of its int64 key; a key of 0 adds none.

        The lowest id wins a tie. A row that holds NaN, or nothing above -inf, gives -1.
        """
        noise = gumbel_noise(keys, logits.shape[1]).masked_fill(keys[:, None] == 0, 0)
        best, ids = (logits + noise).max(-1)
        return ids.masked_fill(~(best > -math.inf), -1).int()

    def top(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The `count` best of each row, best first, and their int64 ids. The order of equals is the back end's own."""
        best, ids = logits.topk(count)
        return best, ids


def gumbel_noise(keys: Tensor, vocab: int) -> Tensor:
    """[rows, vocab] float32, a function of the key and the token id alone, in 32-bit integer arithmetic."""
    low, high = keys[:, None] & 0xFFFFFFFF, (keys[:, None] >> 32) & 0xFFFFFFFF
    bits = _mix(_mix(torch.arange(vocab, device=keys.device) ^ low) ^ high)
    # The winners come from the tail where `small` is near 0, which is where float32 resolves it best.
    small = ((bits >> 1).float() + 0.5).mul(2.0**-31).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-small))


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & 0xFFFFFFFF
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & 0xFFFFFFFF
    return x ^ (x >> 16)


def _activated(x: Tensor, activation: Activation, times: Tensor | None) -> Tensor:
    if times is None:
        return ACTIVATIONS[activation](x)
    if activation == "clamped_swiglu":
        gate = x.clamp(max=SWIGLU_LIMIT)
        return gate * torch.sigmoid(SWIGLU_ALPHA * gate) * (times.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)
    return ACTIVATIONS[activation](x) * times


def _finished(y: Tensor, activation: Activation | None, gated: bool) -> Tensor:
    if activation is None:
        return y
    gate, up = y.chunk(2, dim=-1) if gated else (y, None)
    return _activated(gate, activation, up)


def _sequences(layout: StateLayout) -> Iterator[tuple[int, int, int, int, int]]:
    """The first token, the end, the row, `accepted` and `drafts` of each sequence that has tokens and is no padding."""
    for index, (first, end) in enumerate(pairwise(layout.query_starts.tolist())):
        row = int(layout.rows[index])
        if not row or first == end:
            continue
        if layout.accepted is None or layout.drafts is None:
            yield first, end, row, 0, 0
        else:
            yield first, end, row, int(layout.accepted[index]), int(layout.drafts[index])


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    half = angles.shape[1] // 2
    cos, sin = angles[:, None, :half], angles[:, None, half:]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x.dtype)
