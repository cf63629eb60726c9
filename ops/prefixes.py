"""Which keys the rows of a step have in common, found on the host from their block tables alone.

So cache hits, samples, beams and cross-attention are all one case. The rows' common prefixes form a tree. Each branch
that is worth it is cut into the tasks of `SharedPrefixes`, and the rest of a row's keys are its own to read.

Costs are counted in *reads*: the time that one decoding row takes for one key of one KV head.
"""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tercet.ops.interface import HEIR_FIELDS

Array = NDArray[Any]

KEY_UNIT = 64  # a task begins and ends at a multiple of this, and so of every tile's keys
MIN_TASK_KEYS = 128
MIN_ROWS = 3  # fewer rows take no more time for a key than a task does
TASK_READS = 2  # for each key. On an H200, a task takes 25 ns for one and a decoding row 15 ns.
MIN_BRANCH_SAVING = 512  # for each KV head: about what it takes to start a task and to hand on its parts
MIN_STEP_SAVING = 1 << 16  # over all KV heads: about what two more launches take, on a hundred processors
MAX_PIECES = 16  # of a branch, since a row merges their parts one after another
MAX_PARTS = 4096  # of a step, each with all heads of a query
PARTS_PER_TOKEN = 4  # that there is room for on average
FIXED_PARTS_PER_TOKEN = 64
MAX_REUSES = 32  # of a plan. Beams come to share more as they go on.


class Rows(NamedTuple):
    """A step's sequences, as in `Layout`."""

    tables: Array  # [rows, blocks]; block 0 is no row's
    query_starts: Array  # [rows + 1]
    kv_lengths: Array  # [rows]
    causal: bool
    window: int  # or 0

    @property
    def counts(self) -> Array:
        return np.asarray(self.query_starts[1:] - self.query_starts[:-1])

    @property
    def first_keys(self) -> Array:
        """The first that any of each row's queries sees."""
        if not self.window:
            return np.zeros_like(self.kv_lengths)
        return np.asarray(np.maximum(self.kv_lengths - self.counts + (1 - self.window), 0))


class Room(NamedTuple):
    tasks: int
    parts: int


class PrefixPlan(NamedTuple):
    """The first rows of the tensors of `SharedPrefixes`. The others are zeros."""

    tasks: Array
    members: Array
    heirs: Array


@dataclass
class CommonSpan:
    """The keys in [begin, end), which the sorted rows in [first, last) have in common."""

    first: int
    last: int
    begin: int
    end: int
    tiles: int  # tasks for each piece
    saving: int
    pieces: int = 1


class SortedRows(NamedTuple):
    """The rows that may share, in an order in which those with a common prefix are neighbours."""

    indexes: Array  # in the step
    counts: Array  # of queries
    firsts: list[int]  # their `first_keys`
    common: list[int]  # [rows - 1], where what a row has in common with the next one ends
    token_starts: list[int]  # [rows + 1]
    read_starts: list[int]  # [rows + 1], the running sum of what each row would take for a key alone


@dataclass(frozen=True, kw_only=True)
class PrefixFinder:
    block_size: int
    kv_heads: int
    task_tokens: int  # the queries that one task takes
    busy_tasks: int  # that fill the device
    # For results that ignore the batch. A row's parts must then be those of these spans of keys, but for its first.
    fixed_span: int | None = None

    def can_share(self, rows: int, window: int) -> bool:
        """Whether a step of so many rows ever has a plan."""
        if window and window <= self._min_keys:
            return False
        return rows >= MIN_ROWS and self.task_tokens >= MIN_ROWS

    def room(self, rows: int, tokens: int) -> Room:
        """What a plan for a step of up to this size stays within."""
        tasks, parts = self._room_for_branches(rows, tokens)
        return Room(tasks + self.busy_tasks, parts + self.busy_tasks * self.task_tokens)

    def candidates(self, rows: Rows) -> list[int]:
        """The rows that have the same block as others, at the end of the first shortest task that they could join.

        This is all that a step without sharing pays, so it looks at one block of each row.
        """
        count, width = rows.tables.shape
        if not self.can_share(count, rows.window) or count * width * self.block_size * self.kv_heads < MIN_STEP_SAVING:
            return []
        last_key = self._min_keys - 1
        if rows.window:
            keys = rows.first_keys // self._min_keys * self._min_keys + last_key
            blocks = rows.tables[np.arange(count), np.minimum(keys // self.block_size, width - 1)].tolist()
        else:
            blocks = rows.tables[:, min(last_key // self.block_size, width - 1)].tolist()
        if len(set(blocks)) == count:
            return []
        uses = Counter(blocks)
        return [row for row, block in enumerate(blocks) if block and uses[block] > 1]

    def find(self, rows: Rows) -> PrefixPlan | None:
        """None if sharing would not pay."""
        ordered = self._sort(rows)
        if ordered is None:
            return None
        branches = self._branches(ordered, self._room_for_branches(len(rows.tables), int(rows.query_starts[-1])))
        if not branches or sum(branch.saving for branch in branches) * self.kv_heads < MIN_STEP_SAVING:
            return None
        if self.fixed_span is None:
            self._fill_device(branches)
        return self._write(rows, ordered, branches)

    @property
    def _unit(self) -> int:
        return self.fixed_span or KEY_UNIT

    @property
    def _min_keys(self) -> int:
        return self.fixed_span or MIN_TASK_KEYS

    def _room_for_branches(self, rows: int, tokens: int) -> Room:
        each = FIXED_PARTS_PER_TOKEN if self.fixed_span else PARTS_PER_TOKEN
        parts = min(each * tokens, MAX_PARTS)
        return Room(parts // self.task_tokens + rows // MIN_ROWS + self.busy_tasks, parts)

    def _sort(self, rows: Rows) -> SortedRows | None:
        indexes = np.array(self.candidates(rows), np.int64)
        counts = rows.counts
        firsts = rows.first_keys
        # All of a row's queries see the keys before its limit, and it keeps at least one key for itself.
        limits = rows.kv_lengths - (counts if rows.causal else 1)
        is_short = 2 * counts[indexes] <= self.task_tokens
        indexes = indexes[is_short & (limits[indexes] >= self._min_keys)]
        if len(indexes) < MIN_ROWS:
            return None

        width = -(-int(limits[indexes].max()) // self.block_size)
        tables = rows.tables[indexes, :width]
        if rows.window:
            _fill_behind_windows(tables, np.minimum(firsts[indexes] // self.block_size, width - 1))
        order = sorted(range(len(tables)), key=[table.tobytes() for table in tables].__getitem__)
        indexes, tables = indexes[order], tables[order]
        differs = tables[1:] != tables[:-1]
        common_blocks = np.where(differs.any(1), differs.argmax(1), width)
        limits, counts = limits[indexes], counts[indexes]
        common = np.minimum(common_blocks * self.block_size, np.minimum(limits[1:], limits[:-1]))
        reads = np.where(8 * counts > self.task_tokens, np.minimum(counts, TASK_READS), 1)  # more than a decoding tile
        return SortedRows(
            indexes=indexes,
            counts=counts,
            firsts=firsts[indexes].tolist(),
            common=(common // self._unit * self._unit).tolist(),
            token_starts=list(accumulate(counts.tolist(), initial=0)),
            read_starts=list(accumulate(reads.tolist(), initial=0)),
        )

    def _branches(self, rows: SortedRows, room: Room) -> list[CommonSpan]:
        """Each comes before those that grow from it. They take over the keys of one that is left out."""
        branches = []
        pending = [(0, len(rows.indexes), 0)]  # rows, and the first key that no branch of theirs has
        while pending:
            first, last, begin = pending.pop()
            common = rows.common[first : last - 1]
            end = min(common)
            branch = self._branch(rows, first, last, begin, end, room)
            if branch is not None:
                branches.append(branch)
                begin = branch.end
                tokens = rows.token_starts[last] - rows.token_starts[first]
                room = Room(room.tasks - branch.pieces * branch.tiles, room.parts - branch.pieces * tokens)
            cuts = [row for row, keys in enumerate(common, first + 1) if keys == end]
            for child_first, child_last in pairwise([first, *cuts, last]):
                if child_last - child_first >= MIN_ROWS:
                    pending.append((child_first, child_last, begin))
        return branches

    def _branch(self, rows: SortedRows, first: int, last: int, begin: int, end: int, room: Room) -> CommonSpan | None:
        """None if it is not worth its tasks, or they do not fit."""
        is_root = begin == 0
        firsts = rows.firsts[first:last]
        begin = max(begin, min(firsts) // self._unit * self._unit)
        tokens = rows.token_starts[last] - rows.token_starts[first]
        tiles = -(-tokens // self.task_tokens)
        fitting_pieces = min(room.tasks // tiles, room.parts // tokens)
        if end - begin < self._min_keys or not fitting_pieces:
            return None

        pieces = 1
        if self.fixed_span is not None:
            pieces = min((end - begin) // self.fixed_span, fitting_pieces)
            if not is_root:
                end = begin + pieces * self.fixed_span
        keys_seen = end - max(begin, sum(firsts) // len(firsts))  # by a row, on average
        reads = rows.read_starts[last] - rows.read_starts[first]
        saving = reads * keys_seen - TASK_READS * tiles * (end - begin)
        if saving < MIN_BRANCH_SAVING:
            return None
        return CommonSpan(first, last, begin, end, tiles, saving, pieces)

    def _fill_device(self, branches: list[CommonSpan]) -> None:
        """Cut long branches into pieces. Rounding down keeps the tasks to one round of the processors."""
        work = sum(branch.tiles * (branch.end - branch.begin) for branch in branches)
        for branch in branches:
            keys = branch.end - branch.begin
            branch.pieces = max(1, min(keys * self.busy_tasks // work, keys // MIN_TASK_KEYS, MAX_PIECES))

    def _cuts(self, branch: CommonSpan) -> list[int]:
        """Where its pieces begin, and where the last ends."""
        if self.fixed_span is not None:
            later = range(branch.end - (branch.pieces - 1) * self.fixed_span, branch.end + 1, self.fixed_span)
            return [branch.begin, *later]
        units = (branch.end - branch.begin) // KEY_UNIT
        return [branch.begin + units * piece // branch.pieces * KEY_UNIT for piece in range(branch.pieces + 1)]

    def _write(self, rows: Rows, ordered: SortedRows, branches: list[CommonSpan]) -> PrefixPlan:
        own_starts = np.zeros(len(ordered.indexes), np.int32)
        num_parts = np.zeros(len(ordered.indexes), np.int32)  # of each of a row's queries
        tasks = []
        for branch in branches:
            members = slice(branch.first, branch.last)
            firsts = ordered.firsts[members]
            reader = int(ordered.indexes[branch.first + firsts.index(min(firsts))])  # whose table has all the blocks
            end_token = ordered.token_starts[branch.last]
            for part, (begin, end) in enumerate(pairwise(self._cuts(branch)), int(num_parts[branch.first])):
                for token in range(ordered.token_starts[branch.first], end_token, self.task_tokens):
                    tasks.append((reader, token, min(self.task_tokens, end_token - token), begin, end, part))
            own_starts[members] = branch.end
            num_parts[members] += branch.pieces
        tasks.sort(key=lambda task: task[3] - task[4])  # the longest start first

        row_parts = num_parts * ordered.counts
        first_parts = row_parts.cumsum() - row_parts
        heirs = np.zeros((len(rows.tables), HEIR_FIELDS), np.int32)
        heirs[ordered.indexes] = np.stack([own_starts, first_parts, num_parts], axis=1)

        token_rows = ordered.indexes.repeat(ordered.counts)
        numbers = np.arange(len(token_rows)) - np.repeat(ordered.token_starts[:-1], ordered.counts)  # within a row
        tokens = rows.query_starts[token_rows] + numbers
        positions = rows.kv_lengths[token_rows] - (rows.query_starts[token_rows + 1] - tokens)
        token_parts = heirs[token_rows, 1] + numbers * heirs[token_rows, 2]
        return PrefixPlan(np.array(tasks, np.int32), np.stack([tokens, positions, token_parts], axis=1), heirs)


class PlanKeeper:
    """Finds one block table's plans, step after step. While the same rows only decode, one plan serves many steps.

    A plan is reused only if the step's own tables bear it out, so it does not matter what happened in between.
    """

    def __init__(self, finder: PrefixFinder) -> None:
        self.finder = finder
        self._reuses_left = 0
        self._candidates: list[int] = []
        self._rows: Rows | None = None  # that the plan was made for, with only the columns that it shares
        self._plan: PrefixPlan | None = None
        self._is_own: Array = np.zeros((0, 0), np.bool_)  # [rows, those columns]
        self._member_rows: Array = np.zeros(0, np.int64)

    def find(self, rows: Rows) -> PrefixPlan | None:
        candidates = self.finder.candidates(rows)
        if len(candidates) < MIN_ROWS:
            return None
        kept = self._rows
        if kept is None or not self._reuses_left or candidates != self._candidates or not self._holds(kept, rows):
            self._keep(rows, candidates, self.finder.find(rows))
            return self._plan
        self._reuses_left -= 1
        if self._plan is None:
            return None
        members = self._plan.members.copy()
        members[:, 1] += (rows.kv_lengths - kept.kv_lengths)[self._member_rows]  # the positions
        return self._plan._replace(members=members)

    def _holds(self, kept: Rows, rows: Rows) -> bool:
        if not np.array_equal(rows.query_starts, kept.query_starts) or (rows.kv_lengths < kept.kv_lengths).any():
            return False
        same = rows.tables[:, : kept.tables.shape[1]] == kept.tables
        return bool((same | self._is_own).all())

    def _keep(self, rows: Rows, candidates: list[int], plan: PrefixPlan | None) -> None:
        shared_blocks = np.zeros(len(rows.tables), np.int32)
        if plan is not None:
            shared_blocks = -(-plan.heirs[:, 0] // self.finder.block_size)
            self._member_rows = rows.query_starts.searchsorted(plan.members[:, 0], side="right") - 1
        width = shared_blocks.max()
        self._is_own = np.arange(width) >= shared_blocks[:, None]
        copies = rows.tables[:, :width].copy(), rows.query_starts.copy(), rows.kv_lengths.copy()
        self._rows = Rows(*copies, rows.causal, rows.window)
        self._candidates = candidates
        self._plan = plan
        self._reuses_left = MAX_REUSES


def _fill_behind_windows(tables: Array, first_blocks: Array) -> None:
    """A row does not care what lies behind its window, so it takes those blocks from a row that it shares with."""
    rows = np.arange(len(tables))
    has_first_block = tables[:, first_blocks] == tables[rows, first_blocks]  # [donors, rows]
    donors = np.where(has_first_block, first_blocks[:, None], tables.shape[1]).argmin(0)
    takers = np.flatnonzero(first_blocks[donors] < first_blocks)
    for row in takers[first_blocks[takers].argsort()].tolist():  # a donor is filled before it gives
        tables[row, : first_blocks[row]] = tables[donors[row], : first_blocks[row]]
