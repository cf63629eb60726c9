# mypy: allow-untyped-decorators
"""What the kernels of recurrent layers share."""

import triton
import triton.language as tl


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """The language has no log1p, and a logarithm near 1 is coarse on a card, so small values take its series."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.02, series, tl.log(1 + small))


@triton.jit
def span_of(query_starts: tl.tensor, state_rows: tl.tensor, sequence: tl.tensor) -> tl.tuple:
    """Its first token, its number of tokens, and its row of the state."""
    first = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first
    return first.to(tl.int64), count, tl.load(state_rows + sequence).to(tl.int64)


@triton.jit
def count_of(counts: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    """An entry of the layout's `accepted` or `drafts`, which an engine without drafts does not have."""
    count = tl.full([], 0, tl.int32)
    if counts is not None:
        count = tl.load(counts + sequence)
    return count


@triton.jit
def is_chunked(count: tl.tensor, drafts: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    """Whether a sequence of so many tokens goes in chunks. Drafts never do, as they need entries in the journal."""
    return tl.where(drafts > 0, 0, count) >= chunk
