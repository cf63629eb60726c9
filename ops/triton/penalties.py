# mypy: allow-untyped-decorators
"""The repetition, frequency and presence penalties. The launches depend on no length, so a graph can replay them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.tiles import VOCAB_BLOCK, cdiv

MARKING_PROGRAMS = 8  # that share one row's tokens
MARKING_BLOCK = 512


def penalize(logits: Tensor, history: Tensor, spans: Tensor, amounts: Tensor) -> None:
    rows, vocab = logits.shape
    # For each token: twice the times that it is in the output, plus 1 if it is among the tokens before that.
    marks = torch.zeros_like(logits, dtype=torch.int32)
    _mark_tokens[rows, MARKING_PROGRAMS](
        history, spans, marks, history.stride(0), vocab, BLOCK=MARKING_BLOCK, **options()
    )
    _penalize[rows, cdiv(vocab, VOCAB_BLOCK)](logits, marks, amounts, vocab, BLOCK=VOCAB_BLOCK, **options())


@triton.jit(do_not_specialize=["spans", "history_stride"])
def _mark_tokens(
    history: tl.tensor, spans: tl.tensor, marks: tl.tensor, history_stride: tl.tensor, vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    seq_id = tl.load(spans + 4 * row).to(tl.int64)
    end = tl.load(spans + 4 * row + 1)
    count = tl.load(spans + 4 * row + 2)
    generated = tl.load(spans + 4 * row + 3)
    for first in range(tl.program_id(1) * BLOCK, count, tl.num_programs(1) * BLOCK):
        back = first + tl.arange(0, BLOCK)
        tokens = tl.load(history + seq_id * history_stride + (end - 1 - back), back < count, 0)
        real = (back < count) & (tokens < vocab)
        places = marks + row * vocab + tokens
        # Sums of integers, and bits that are only ever set, are the same in any order.
        tl.atomic_add(places, 2, real & (back < generated), sem="relaxed")
        tl.atomic_or(places, 1, real & (back >= generated), sem="relaxed")


@triton.jit(do_not_specialize=["amounts"])
def _penalize(logits: tl.tensor, marks: tl.tensor, amounts: tl.tensor, vocab: tl.tensor, BLOCK: tl.constexpr) -> None:
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    scale = tl.load(amounts + 3 * row)
    frequency = tl.load(amounts + 3 * row + 1)
    presence = tl.load(amounts + 3 * row + 2)
    mark = tl.load(marks + row * vocab + ids, ids < vocab, 0)
    counts = (mark >> 1).to(tl.float32)
    x = tl.load(logits + row * vocab + ids, mark > 0, 0.0)
    x = tl.where(x < 0, x * scale, tl.div_rn(x, scale))
    x -= counts * frequency + tl.minimum(counts, 1.0) * presence
    tl.store(logits + row * vocab + ids, x, mark > 0)
