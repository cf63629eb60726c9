"""A reference back end that follows the plans for shared prefixes, as otherwise only the Triton kernels do."""

import contextlib
from bisect import bisect_right
from functools import partial
from unittest.mock import patch

from msgspec.structs import replace

from tercet import ops
from tercet.ops import prefixes
from tests.forks import CommandRequest

SHORT_PREFIXES_COUNT = {"KEY_UNIT": 16, "MIN_TASK_KEYS": 16, "MIN_BRANCH_SAVING": 1, "MIN_STEP_SAVING": 1}


class PlannedOps(ops.Ops):
    def __init__(self, marker, *arguments):
        super().__init__(*arguments)
        self._marker = marker

    def prefix_finder(self, heads, block_size):
        return prefixes.PrefixFinder(block_size=block_size, kv_heads=heads.kv, task_tokens=16, busy_tasks=4)

    def attention(self, q, cache, layout, scale, **options):
        if layout.shared is not None and layout.shared.tasks.any():
            self._marker.touch()
            layout = replace(layout, block_tables=tables_by_the_plan(layout, block_size=cache.shape[3]))
        return super().attention(q, cache, layout, scale, **options)


def tables_by_the_plan(layout, block_size):
    """Up to its own keys, a sequence has only the blocks that its tasks read."""
    shared, tables = layout.shared, layout.block_tables.clone()
    starts, lengths = layout.query_starts.tolist(), layout.kv_lengths.tolist()
    for table, own_start in zip(tables, shared.heirs[:, 0].tolist(), strict=False):
        table[: own_start // block_size] = 0
    for reader, first, count, begin, end, _ in shared.tasks.tolist():
        blocks = slice(begin // block_size, end // block_size)
        for token, position, _ in shared.members[first : first + count].tolist():
            row = bisect_right(starts, token) - 1
            assert position == lengths[row] - (starts[row + 1] - token)
            tables[row, blocks] = layout.block_tables[reader, blocks]
    return tables


def _replace_the_reference(marker):
    vars(prefixes).update(SHORT_PREFIXES_COUNT)
    ops.Ops = partial(PlannedOps, marker)


@contextlib.contextmanager
def following_plans(marker):
    """For the engines that are forked meanwhile. The file `marker` is made once a step has followed a plan."""
    request = partial(CommandRequest, prepare=partial(_replace_the_reference, marker))
    with patch("tercet.core.transport.forks.ForkRequest", request):
        yield
