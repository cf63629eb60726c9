"""The launches of one layer's attention. They depend on shapes alone, never on lengths, so a graph can replay them."""

import torch
from torch import Tensor

from tercet.ops.interface import Heads, Layout, SharedPrefixes
from tercet.ops.prefixes import PrefixFinder
from tercet.ops.triton import float8, tiles
from tercet.ops.triton.attention.form import form_of
from tercet.ops.triton.attention.kernel import DECODING, JOIN_FIELDS, PROMPTS, SHARED, _attention, _join
from tercet.ops.triton.attention.parts import TRAILER
from tercet.ops.triton.launch import options
from tercet.ops.triton.tiles import Card, cdiv

UNLIMITED = 1 << 30
JOIN_HEADS = 4  # of a program


def prefix_finder(heads: Heads, block_size: int, card: Card, dtype: torch.dtype, deterministic: bool) -> PrefixFinder:
    """One that cuts its tasks to the kernel's tiles."""
    group = heads.queries // heads.kv
    tile = tiles.attention_tile(card, dtype, "deterministic" if deterministic else "prefill", heads.size)
    return PrefixFinder(
        block_size=block_size,
        kv_heads=heads.kv,
        task_tokens=max(1, tile.rows // group),
        busy_tasks=max(1, card.processors // heads.kv),
        fixed_span=tiles.DETERMINISTIC_SPAN if deterministic else None,
    )


class PagedAttention:
    """One call of `Ops.attention`."""

    def __init__(
        self,
        q: Tensor,
        cache: Tensor,
        layout: Layout,
        scale: float,
        card: Card,
        *,
        deterministic: bool = False,
        causal: bool = True,
        window: int | None = None,
        chunked: bool = False,
        bias: Tensor | None = None,
        cap: float | None = None,
        sinks: Tensor | None = None,
        value_size: int | None = None,
        value_scale: float = 1.0,
    ) -> None:
        self._q = q
        self._cache = float8.for_kernel(cache)
        self._layout = layout
        self._card = card
        self._deterministic = deterministic
        self._sinks = sinks
        self._form = form_of(q.shape[1], cache.shape[1:], cache.dtype, value_size, chunked and causal)
        self._sequences = layout.kv_lengths.shape[0]
        self._few = min(layout.max_query_length, tiles.MAX_DECODE_QUERIES)
        self._span = tiles.DETERMINISTIC_SPAN if deterministic else tiles.MIN_SPAN
        self._out = q.new_empty((q.shape[0], self._form.heads * self._form.value_size))

        self._key_ends = layout.key_ends if causal else None
        self._ahead = 0 if causal else UNLIMITED
        self._behind = min(window, UNLIMITED) if causal and window else UNLIMITED
        self._bias = None if bias is None else bias.contiguous()
        self._reach = 0 if bias is None else bias.shape[1] // 2
        self._scale = float(scale)
        self._value_scale = value_scale
        self._cap = cap / scale if cap else None

        self._shared = layout.shared
        if self._key_ends is not None:  # such steps are rare, and would need more variants of the kernel
            self._shared = None
        self._shared_parts = None
        if self._shared is not None:
            self._shared_parts = self._new_parts(self._shared.max_parts)
        elif deterministic:
            self._shared_parts = self._new_parts(0)

    def run(self, *, without_long_prompts: bool = False) -> Tensor:
        """If `without_long_prompts`, the results of the layout's long prompts are left for the caller to write."""
        layout = self._layout
        if self._shared is not None:
            self._launch_shared(self._shared)
        if layout.max_query_length > self._few:
            self._launch_prompts(without_long_prompts)
            if len(self._out) == self._sequences * layout.max_query_length:
                return self._out
        self._launch_decoding()
        return self._out

    def _launch_shared(self, shared: SharedPrefixes) -> None:
        self._launch(SHARED.value, "prefill", len(shared.tasks))

    def _launch_prompts(self, without_long_prompts: bool) -> None:
        tokens = len(self._out)
        query_ends = None
        if without_long_prompts and (long_prompts := self._layout.long_prompts):
            tokens -= sum(chunk.count for chunk in long_prompts.chunks)
            query_ends = long_prompts.query_ends
        if tokens:
            whole_tiles = tokens * self._form.group // self._tile("prefill").rows
            prompts = min(self._sequences, len(self._out) // (self._few + 1))
            self._launch(PROMPTS.value, "prefill", whole_tiles + prompts, query_ends=query_ends)

    def _launch_decoding(self) -> None:
        form = self._form
        sequences = self._sequences
        phase = tiles.decoding_phase(form.group)
        tiles_each = cdiv(form.group, self._tile(phase).rows)
        shares = self._card.processors * tiles.PROGRAMS_PER_PROCESSOR // (form.kv_heads * tiles_each)
        shares = min(max(shares, 1), tiles.MAX_SHARES)
        most_spans = cdiv(self._layout.block_tables.shape[1] * form.block_size, self._span)
        pieces = 0
        if most_spans > 1:
            pieces = min(shares + min(shares, sequences), sequences * most_spans)
        max_parts = pieces
        if self._deterministic:
            max_parts = min(tiles.DETERMINISTIC_PARTS, sequences * most_spans)

        parts, joins = split = self._new_split(max_parts, pieces)
        programs = (pieces + sequences) * tiles_each
        self._launch(DECODING.value, phase, programs, split=split, tiles_each=tiles_each, shares=shares)
        if pieces:
            grid = pieces, cdiv(form.heads, JOIN_HEADS)
            _join[grid](
                parts,
                joins,
                self._sinks,
                self._value_scale,
                self._out,
                self._few,
                FORM=form,
                ROWS=JOIN_HEADS,
                **options(),
            )

    def _launch(
        self,
        role: int,
        phase: tiles.Phase,
        programs: int,
        *,
        query_ends: Tensor | None = None,
        split: tuple[Tensor, Tensor] | None = None,
        tiles_each: int = 1,
        shares: int = 0,
    ) -> None:
        """So many `programs` for each KV head."""
        layout = self._layout
        if query_ends is None:
            query_ends = layout.query_starts[1:] if role == PROMPTS.value else layout.query_starts

        tasks = members = heirs = None
        if self._deterministic:  # every role is given all arguments, so that they are one kernel
            tasks = members = heirs = layout.query_starts
            split = split or self._new_split(0, 0)
        num_heirs = 0
        if self._shared is not None and role == SHARED.value:
            tasks, members = self._shared.tasks, self._shared.members
        elif self._shared is not None:
            heirs, num_heirs = self._shared.heirs, self._sequences
        parts, joins = split or (None, None)
        max_parts = 0 if parts is None else parts.shape[0] // self._few
        pieces = 0 if joins is None else joins.shape[0]

        tile = self._tile(phase)
        _attention[(programs * self._form.kv_heads,)](
            self._q, self._q.stride(0), self._cache, self._out,
            layout.query_starts, query_ends, layout.kv_lengths, self._key_ends, self._sequences,
            layout.block_tables, layout.block_tables.stride(0), self._few, self._ahead, self._behind,
            self._bias, self._reach, self._sinks, self._scale, self._cap, self._value_scale,
            self._shared_parts, tasks, members, heirs, num_heirs,
            parts, max_parts, joins, pieces, tiles_each, shares, role,
            FORM=self._form, ROWS=tile.rows, KEYS=tile.columns, SPAN=self._span, FIXED_SPANS=self._deterministic,
            num_warps=tile.warps, num_stages=tile.stages, **options(),
        )  # fmt: skip

    def _tile(self, phase: tiles.Phase) -> tiles.Tile:
        if self._deterministic:
            phase = "deterministic"
        return tiles.attention_tile(self._card, self._q.dtype, phase, self._form.head_size)

    def _new_split(self, max_parts: int, pieces: int) -> tuple[Tensor, Tensor]:
        """Room for the parts of split sequences, and for what `_join` must know of each piece."""
        joins = self._q.new_empty((pieces, JOIN_FIELDS.value), dtype=torch.int32)
        return self._new_parts(max_parts * self._few), joins

    def _new_parts(self, count: int) -> Tensor:
        """Each holds all heads of one query."""
        return self._q.new_empty((count, self._form.heads, self._form.width + TRAILER.value), dtype=torch.float32)
