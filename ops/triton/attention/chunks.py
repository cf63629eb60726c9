"""How a long prompt is cut for cuDNN, which takes about 100 ms to prepare for each new pair of lengths.

A chunk of queries takes a few calls. Unmasked ones cover the keys before it in runs of a few lengths. A causal
*square* covers the others, with rows of padding in front for the keys before the chunk, and behind to round it up.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tercet.ops.interface import Heads, PromptChunk
from tercet.ops.triton.tiles import cdiv

QUERY_SIZES = (8192, 4096, 2048, 1024)  # of unmasked calls, to which a chunk is padded
KEY_RUNS = (8192, 2048)  # of unmasked calls, longest first
SQUARE_UNIT = 1024
SPEEDUPS = {128: 1.4, 256: 3.3}  # over Tercet's kernel on an H200, with the gather, by the largest head size
MIN_SAVING = 1 << 32  # in pairs of a query and a key, times the width of the queries. The launches cost about as much.


class ChunkShape(NamedTuple):
    queries: int
    keys: int
    causal: bool


class Call(NamedTuple):
    shape: ChunkShape
    first_key: int


def calls_for(chunk: PromptChunk) -> list[Call]:
    """The last is the square."""
    size = min(size for size in QUERY_SIZES if size >= chunk.count)
    calls = []
    first_key = 0
    for run in KEY_RUNS:
        while first_key + run <= chunk.position:
            calls.append(Call(ChunkShape(size, run, causal=False), first_key))
            first_key += run
    side = cdiv(chunk.position + chunk.count - first_key, SQUARE_UNIT) * SQUARE_UNIT
    return [*calls, Call(ChunkShape(side, side, causal=True), first_key)]


def cut_prompt(prompt: PromptChunk, heads: Heads, ready: set[ChunkShape]) -> Iterator[PromptChunk]:
    """The chunks that are worth their calls, from the prompt's end on. Its first queries, the cheapest, may be left."""
    left = prompt.count
    while 2 * left > min(QUERY_SIZES):
        choices = []
        for count in sorted({min(left, size) for size in QUERY_SIZES}):
            before = left - count
            chunk = PromptChunk(prompt.sequence, prompt.first_token + before, prompt.position + before, count)
            if all(call.shape in ready for call in calls_for(chunk)):
                choices.append((_saving(chunk, heads), chunk))
        saving, best = max(choices, default=(0, None))
        if best is None or saving < MIN_SAVING:
            return
        yield best
        left -= best.count


def trial_chunks(heads: Heads, max_queries: int, max_length: int) -> Iterator[PromptChunk]:
    """A few chunks, whose calls have the shapes that are worth preparing for prompts within these limits."""
    seen: set[ChunkShape] = set()
    most = min(max(QUERY_SIZES), max_queries, max_length)
    for count in [*range(SQUARE_UNIT, most, SQUARE_UNIT), most]:
        last_position = max_length - count
        aligned_position = last_position - last_position % min(KEY_RUNS)  # where a square has no padding in front
        if max(_saving(PromptChunk(0, 0, position, count), heads) for position in (0, aligned_position)) < MIN_SAVING:
            continue
        ragged_positions = range(SQUARE_UNIT - 1, sum(KEY_RUNS) + SQUARE_UNIT, SQUARE_UNIT)
        for position in (*reversed(ragged_positions), 0):
            chunk = PromptChunk(0, 0, min(position, last_position), count)
            shapes = {call.shape for call in calls_for(chunk)}
            if not shapes <= seen:
                seen |= shapes
                yield chunk


def _saving(chunk: PromptChunk, heads: Heads) -> float:
    speedup = next(speedup for limit, speedup in SPEEDUPS.items() if heads.size <= limit)
    needed_pairs = chunk.count * (chunk.position + chunk.count / 2)
    computed_pairs = 0.0
    for (queries, keys, causal), _ in calls_for(chunk):
        computed_pairs += queries * keys / 2 if causal else queries * keys
    return (needed_pairs - computed_pairs / speedup) * heads.queries * heads.size
