# mypy: allow-untyped-decorators
"""Long prompts on cuDNN's attention. It knows no pages, so their keys are gathered first.

torch keeps a plan for each shape and stride, and for each thread. The tensors here are laid out by their shapes alone,
and the worker's one thread has met every shape before it is ready.
"""

import logging

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import Heads, Layout, PromptChunk
from tercet.ops.triton import float8
from tercet.ops.triton.attention import chunks
from tercet.ops.triton.attention.form import Form, form_of
from tercet.ops.triton.attention.key_loop import load_keys, load_values, locate
from tercet.ops.triton.attention.paged import PagedAttention
from tercet.ops.triton.attention.parts import LOG2_E, TRAILER, load_part, mean, merge, store_part
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.tiles import Card, cdiv

log = logging.getLogger(__name__)

GENERATIONS = (9, 10)  # of cards: Hopper and the large Blackwells, whose newest instructions cuDNN uses
ELEMENTS = 4096  # that a program of these kernels takes
TOLERANCE = 2**-5  # of a result between -1 and 1: several roundings of bfloat16


class Cudnn:
    """It serves the heads for which it was prepared, and gave the same results as Tercet's kernel."""

    def __init__(self, device: torch.device, dtype: torch.dtype, kv_dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._kv_dtype = kv_dtype
        self._ready: dict[Heads, set[chunks.ChunkShape]] = {}

    def prepare(self, heads: Heads, block_size: int, max_queries: int, max_length: int, card: Card) -> None:
        """Only the first call for these heads does anything."""
        if heads in self._ready:
            return
        self._ready[heads] = set()
        if card.capability // 10 not in GENERATIONS or heads.size > max(chunks.SPEEDUPS):
            return
        trials = list(chunks.trial_chunks(heads, max_queries, max_length))
        if not trials or not self._is_offered(heads):
            return
        try:
            if all(self._agrees(chunk, heads, block_size, card) for chunk in trials):
                self._ready[heads] = {call.shape for chunk in trials for call in chunks.calls_for(chunk)}
                return
            cause = "its result differs"
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
        finally:
            torch.cuda.empty_cache()  # or the trials' memory would count as that of a step
        log.warning("cuDNN's attention is not used for long prompts, and a slower one is: %s", cause)

    def cut(self, prompt: PromptChunk, heads: Heads) -> list[PromptChunk]:
        if ready := self._ready.get(heads):
            return list(chunks.cut_prompt(prompt, heads, ready))
        return []

    def serves(self, heads: Heads, planned: list[PromptChunk], window: int | None) -> bool:
        """Whether a layer can follow its group's plan, which was made for one of the group's layers."""
        if window and any(chunk.position + chunk.count > window for chunk in planned):
            return False
        ready = self._ready.get(heads, ())
        return all(call.shape in ready for chunk in planned for call in chunks.calls_for(chunk))

    def _is_offered(self, heads: Heads) -> bool:
        """torch knows which types, head sizes and cards its build of cuDNN serves."""
        q = self._random(1, heads.queries, chunks.SQUARE_UNIT, heads.size)
        k = self._random(1, heads.kv, chunks.SQUARE_UNIT, heads.size)
        no_mask, no_dropout, causal, grouped = None, 0.0, True, True
        call = torch.backends.cuda.SDPAParams(q, k, k, no_mask, no_dropout, causal, grouped)
        return torch.backends.cuda.can_use_cudnn_attention(call)

    def _agrees(self, chunk: PromptChunk, heads: Heads, block_size: int, card: Card) -> bool:
        length = chunk.position + chunk.count
        blocks = cdiv(length, block_size)
        q = self._random(chunk.count, heads.queries, heads.size)
        cache = self._random(blocks, 2, heads.kv, block_size, heads.size).to(self._kv_dtype)
        indices = [0, chunk.count], [length], [[*reversed(range(blocks))]]
        starts, lengths, tables = (torch.tensor(each, dtype=torch.int32).to(self._device) for each in indices)
        scale = 9 / heads.size**0.5  # so that a few keys decide each result, and a wrong one shows
        expected = PagedAttention(q, cache, Layout(starts, lengths, tables, chunk.count), scale, card).run()
        actual = torch.empty_like(expected)
        attend_chunk(q, cache, tables[0], chunk, scale, None, actual)
        return bool(actual.sub_(expected).abs_().max() <= TOLERANCE)

    def _random(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self._device).uniform_(-1, 1)


def attend_chunk(
    q: Tensor,
    cache: Tensor,
    table: Tensor,
    chunk: PromptChunk,
    scale: float,
    sinks: Tensor | None,
    out: Tensor,
    value_scale: float = 1.0,
) -> None:
    """Write a chunk's rows of `out`. `q` and `out` are the whole step's, and `table` is the sequence's."""
    form = form_of(q.shape[1], cache.shape[1:], cache.dtype, None)
    tokens = slice(chunk.first_token, chunk.first_token + chunk.count)
    calls = chunks.calls_for(chunk)
    square = calls[-1]
    front = chunk.position - square.first_key
    first_rows = [0 if call.shape.causal else front for call in calls]  # in the padded queries
    length = max(first + call.shape.queries for first, call in zip(first_rows, calls, strict=True))
    padded = F.pad(q[tokens], (0, 0, 0, 0, front, length - front - chunk.count)).contiguous()

    rows = chunk.count * form.heads
    each = max(1, ELEMENTS // form.width)
    parts = q.new_empty((rows if len(calls) > 1 else 0, form.width + TRAILER.value), dtype=torch.float32)
    results = out[tokens]
    for first, call in zip(first_rows, calls, strict=True):
        k, v = _gathered(cache, table, call, chunk.position + chunk.count, form, q.dtype)
        result, log_sums = dense_attention(padded[first : first + call.shape.queries], k, v, scale, call.shape.causal)
        _absorb[(cdiv(rows, each),)](
            result, log_sums, log_sums.stride(0), front - first, parts, results, log_sums if sinks is None else sinks,
            int(sinks is not None), value_scale, rows, int(call is calls[0]), int(call is square),
            FORM=form, ROWS=each, **options(),
        )  # fmt: skip


def dense_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> tuple[Tensor, Tensor]:
    """[tokens, heads, size] each -> the result in that shape, and [heads, queries] natural logs of the softmax's sums.

    torch's public function does not return those.
    """
    q, k, v = (each[None].transpose(1, 2) for each in (q, k, v))
    result, log_sums, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        q, k, v, attn_bias=None, compute_log_sumexp=True, is_causal=causal, scale=scale
    )
    return result[0].transpose(0, 1).contiguous(), log_sums.reshape(q.shape[1:3]).contiguous()


def _gathered(
    cache: Tensor, table: Tensor, call: chunks.Call, length: int, form: Form, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The call's keys and values, [keys, kv_heads, size] each. Those past the sequence's `length` are zeros."""
    count = call.shape.keys
    k, v = cache.new_empty((2, count, form.kv_heads, form.head_size), dtype=dtype).unbind()
    each = max(1, ELEMENTS // form.width)
    grid = cdiv(count, each), form.kv_heads
    _gather[grid](
        float8.for_kernel(cache), table, k, v, call.first_key, count, length, FORM=form, KEYS=each, **options()
    )
    return k, v


@triton.jit(do_not_specialize=["table", "first_key", "count", "length"])
def _gather(
    cache: tl.tensor, table: tl.tensor, k: tl.tensor, v: tl.tensor,
    first_key: tl.tensor, count: tl.tensor, length: tl.tensor, FORM: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    kv_head = tl.program_id(1)
    numbers = tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    real = first_key + numbers < length
    stored = locate(cache + kv_head * (FORM.block_size * FORM.head_size), table, first_key + numbers, real, FORM)
    dims = tl.arange(0, FORM.width)[None, :]
    places = ((numbers.to(tl.int64) * FORM.kv_heads + kv_head) * FORM.head_size)[:, None] + dims
    inside = (numbers < count)[:, None] & (dims < FORM.head_size)
    tl.store(k + places, load_keys(stored, real, k.dtype.element_ty, FORM), inside)
    tl.store(v + places, load_values(stored, real, v.dtype.element_ty, FORM), inside)


@triton.jit(
    do_not_specialize=["log_sums", "log_stride", "skipped", "sinks", "has_sinks", "count", "is_first", "is_last"]
)
def _absorb(
    result: tl.tensor, log_sums: tl.tensor, log_stride: tl.tensor, skipped: tl.tensor,
    parts: tl.tensor, out: tl.tensor, sinks: tl.tensor, has_sinks: tl.tensor, value_scale: tl.tensor,
    count: tl.tensor, is_first: tl.tensor, is_last: tl.tensor, FORM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Merge a call's result into a chunk's `parts`, or after the last call into `out`.

    A row is a (query, head) pair. The result begins with so many `skipped` queries of padding.
    """
    wait_for_inputs()
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real = rows < count
    heads = rows % FORM.heads
    dims = tl.arange(0, FORM.width)[None, :]
    inside = real[:, None] & (dims < FORM.head_size)
    places = (rows.to(tl.int64) * FORM.head_size)[:, None] + dims

    # A result is a part whose mass is 1.
    part = tl.load(result + skipped.to(tl.int64) * (FORM.heads * FORM.head_size) + places, inside, 0.0).to(tl.float32)
    part_top = tl.load(log_sums + heads * log_stride + skipped + rows // FORM.heads, real, 0.0) * LOG2_E
    top, mass, total = load_part(parts, rows, rows < tl.where(is_first != 0, 0, count), FORM.width)
    top, mass, total = merge(top, mass, total, part_top, 1.0, part)
    if is_last != 0:
        sink_scores = tl.load(sinks + heads, rows < tl.where(has_sinks != 0, count, 0), -float("inf"))
        tl.store(out + places, mean(top, mass, total, sink_scores, value_scale), inside)
    else:
        store_part(parts, rows, real, top, mass, total, FORM.width)
