"""Attention that reads common prefixes once, against the reference, which knows no plan."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace

from tercet.ops import Layout, prefixes
from tercet.ops.interface import Heads, SharedPrefixes
from tests.ops.test_triton import (
    DEVICE,
    HALF,
    REFERENCE,
    assert_close,
    even_dot,  # noqa: F401
    ints,
    kernels,
    randn,
    strided,
)
from tests.sweeps import slow

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter is numpy, which remarks on each inf


@pytest.fixture(autouse=True)
def _small_savings_count(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(prefixes, "MIN_STEP_SAVING", 1)
    monkeypatch.setattr(prefixes, "MIN_BRANCH_SAVING", 1)


def forest(sequences, stems, heads=2, kv_heads=1, size=16, block_size=16, parts=2, window=None, dtype=HALF):
    """A sequence is (its stems' names, its own keys, its queries), and `stems` has their lengths in keys.

    Slots past a length hold NaN. Behind a window, tables point at block 0.
    """
    ids = itertools.count(1)
    stem_blocks = {name: list(itertools.islice(ids, keys // block_size)) for name, keys in stems.items()}
    tables, lengths = [], []
    for names, own_keys, _ in sequences:
        own_blocks = list(itertools.islice(ids, math.ceil(own_keys / block_size)))
        tables.append([block for name in names for block in stem_blocks[name]] + own_blocks)
        lengths.append(sum(stems[name] for name in names) + own_keys)
    cache = torch.randn(next(ids), parts, kv_heads, block_size, size).to(dtype)
    counts = [queries for *_, queries in sequences]
    for table, length, count in zip(tables, lengths, counts, strict=True):
        if length % block_size:
            cache[table[-1], :, :, length % block_size :] = math.nan
        behind = max(0, length - count + 1 - window) // block_size if window else 0
        table[:behind] = [0] * behind
    width = max(map(len, tables))
    tables = [table + [0] * (width - len(table)) for table in tables]
    layout = Layout(ints([0, *itertools.accumulate(counts)]), ints(lengths), ints(tables), max(counts))
    return strided(sum(counts), heads, size, dtype=dtype), cache.to(DEVICE), layout


def planned(ops, q, cache, layout, causal=True, window=None):
    """With as much room as a graph has, all of which is launched."""
    finder = ops.prefix_finder(Heads(q.shape[1], cache.shape[2], q.shape[2]), cache.shape[3])
    arrays = (each.cpu().numpy() for each in (layout.block_tables, layout.query_starts, layout.kv_lengths))
    plan = finder.find(prefixes.Rows(*arrays, causal, window or 0))
    room = finder.room(len(layout.kv_lengths), len(q))
    tasks = F.pad(ints(plan.tasks), (0, 0, 0, room.tasks - len(plan.tasks)))
    assert len(plan.tasks) <= room.tasks
    return replace(layout, shared=SharedPrefixes(tasks, ints(plan.members), ints(plan.heirs), room.parts))


def attend_by_the_plan(ops, q, cache, layout, **options):
    """A sequence that reads no task's keys for itself can do without those entries of its table."""
    layout = planned(ops, q, cache, layout, options["causal"], options.get("window"))
    tables = layout.block_tables.clone()
    readers = layout.shared.tasks[layout.shared.tasks[:, 2] > 0, 0].tolist()
    for row, own_start in enumerate(layout.shared.heirs[:, 0].tolist()):
        if row not in readers:
            tables[row, : own_start // cache.shape[3]] = 0
    assert not torch.equal(tables, layout.block_tables)
    return ops.attention(q, cache, replace(layout, block_tables=tables), 0.25, **options), layout.shared


def check(sequences, stems, causal=True, window=None, options=None, **shape):
    q, cache, layout = forest(sequences, stems, window=window, **shape)
    options = {"causal": causal, "window": window} | (options or {})
    actual, shared = attend_by_the_plan(kernels(q.dtype), q, cache, layout, **options)
    assert_close(actual, REFERENCE.attention(q, cache, layout, 0.25, **options), q.dtype)
    return shared


def test_several_groups_share_at_several_depths_among_prompts_drafts_and_padding():
    sequences = [("ab", 5, 1), ("c", 9, 3), ("", 40, 1), ("a", 300, 1), ("ab", 20, 12), ("c", 1, 1), ("a", 70, 70)]
    sequences += [("ab", 33, 2), ("c", 17, 1), ("", 0, 2)]
    shared = check(sequences, {"a": 144, "b": 128, "c": 528})
    assert shared.heirs[:, 0].tolist() == [256, 512, 0, 128, 256, 512, 0, 256, 512, 0]
    assert shared.heirs[1, 2] > 1  # the long prefix was cut into pieces


def test_a_group_with_more_queries_than_a_task_takes():
    shared = check([("a", 4 + row, 1 + row % 4) for row in range(7)], {"a": 192}, heads=10, block_size=48)
    assert (shared.tasks[:, 2] > 0).sum() == 2


def test_windows_that_begin_in_different_places():
    sequences = [("a", own, 1 + own % 2) for own in (2, 3, 19, 36)] + [("b", own, 1) for own in (3, 4, 5)]
    shared = check(sequences, {"a": 448, "b": 320}, window=250)
    assert shared.heirs[:, 0].tolist() == [448] * 4 + [320] * 3
    check(sequences[:4], {"a": 448}, window=233, options={"chunked": True})  # only the first two see the stem


def test_cross_attention():
    shared = check([("a", 0, count) for count in (1, 1, 10)], {"a": 208}, causal=False, heads=1)
    assert shared.heirs[:, 0].tolist() == [192] * 3


def test_a_bias_a_cap_and_sinks():
    options = {"bias": randn(2, 41), "cap": 1.5, "sinks": 3 * randn(2)}
    check([("a", own, 1) for own in (1, 7, 30)], {"a": 128}, options=options, dtype=torch.float32)


def test_latent_attention():
    check([("a", own, 1) for own in (1, 7, 30)], {"a": 128}, options={"value_size": 24}, heads=3, size=40, parts=1)


@pytest.mark.parametrize("max_parts, window", [slow(prefixes.MAX_PARTS, 1300), (18, None)])
@pytest.mark.usefixtures("even_dot")
def test_sharing_changes_no_bit_of_a_deterministic_result(max_parts, window, monkeypatch):
    """With little room, the first task takes several spans. The last sequence's own keys are split."""
    monkeypatch.setattr(prefixes, "MAX_PARTS", max_parts)
    ops = kernels(HALF, deterministic=True)
    sequences = [("ab", 3, 1), ("ab", 12, 9), ("ab", 9, 2), ("a", 600, 1)]
    q, cache, layout = forest(sequences, {"a": 1024, "b": 512}, window=window)
    actual, shared = attend_by_the_plan(ops, q, cache, layout, causal=True, window=window)
    assert shared.heirs[:, 2].tolist() == ([3, 3, 3, 2] if window else [1] * 4)
    assert torch.equal(actual, ops.attention(q, cache, layout, 0.25, causal=True, window=window))
