"""The plans for reading common prefixes once, in the steps of random traffic with aborts, preemption and kills.

Each plan is followed as a kernel would follow it. Every query must get exactly its own slots, once each and in order.
"""

import random
from collections import Counter, defaultdict

import numpy as np
import pytest

from tercet.core.protocol.errors import InvalidRequestError
from tercet.ops import prefixes
from tercet.ops.prefixes import PlanKeeper, PrefixFinder, Rows
from tests.core import scripted
from tests.core.scripted import ScriptedWorker, make_info
from tests.core.simulation import Simulation, request

BLOCK = 4
KINDS = {
    "decoder": {},
    "text-encoder": scripted.TEXT_ENCODER,
    "windows": {"kv_windows": [22, 0]},
    "hybrid": {"num_states": 60},
}


@pytest.fixture
def small_units(monkeypatch):
    for name, value in {"KEY_UNIT": 4, "MIN_TASK_KEYS": 4, "MIN_BRANCH_SAVING": 1, "MIN_STEP_SAVING": 1}.items():
        monkeypatch.setattr(prefixes, name, value)


def check_plan(finder, rows, plan):
    """Returns the most branches that a query lies on."""
    room = finder.room(len(rows.tables), rows.query_starts[-1])
    assert len(plan.tasks) <= room.tasks
    parts, branches = {}, Counter()
    for reader, first, count, begin, end, number in plan.tasks.tolist():
        assert 0 < count <= finder.task_tokens and begin % prefixes.KEY_UNIT == end % prefixes.KEY_UNIT == 0
        if finder.fixed_span:
            assert begin % finder.fixed_span == end % finder.fixed_span == 0
            assert end - begin == finder.fixed_span or number == 0
        for token, position, first_part in plan.members[first : first + count].tolist():
            assert first_part + number not in parts and first_part + number < room.parts
            parts[first_part + number] = token, position, reader, range(begin, end)
            branches[token, first, count] = 1

    for row, (own_start, first_part, num_parts) in enumerate(plan.heirs.tolist()):
        length, tokens = rows.kv_lengths[row], range(*rows.query_starts[row : row + 2])
        for number, token in enumerate(tokens):
            position = length - len(tokens) + number
            seen = range(length)
            if rows.causal:
                seen = range(max(0, position + 1 - rows.window) if rows.window else 0, position + 1)
            read = []
            for part in range(num_parts):
                *query, reader, keys = parts.pop(first_part + number * num_parts + part)
                assert query == [token, position] and keys.stop <= seen.stop
                read += [(key, rows.tables[reader, key // finder.block_size]) for key in keys if key in seen]
            read += [(key, rows.tables[row, key // finder.block_size]) for key in seen if key >= own_start]
            assert read == [(key, rows.tables[row, key // finder.block_size]) for key in seen] and own_start < length
    assert not parts
    return max(Counter(token for token, *_ in branches).values())


class PlanningWorker(ScriptedWorker):
    def __init__(self, info, finder, seen):
        super().__init__(info)
        self.finder, self.seen = finder, seen
        self.keepers, self.last_tasks = defaultdict(lambda: PlanKeeper(finder)), {}

    def restarted(self):
        self.seen["kills"] += 1
        return PlanningWorker(self.info, self.finder, self.seen)

    def run(self, step):
        result = super().run(step)
        for group, rows in enumerate(self._rows(step) if step.seq_ids else ()):
            if plan := self.keepers[group].find(rows):
                self.seen["reused"] += plan.tasks is self.last_tasks.get(group)
                self.last_tasks[group] = plan.tasks
                self.seen["deep"] += check_plan(self.finder, rows, plan) > 1
                self.seen["cross" if not rows.causal else "windows" if rows.window else "full"] += 1
                self.seen["drafts"] += any(plan.heirs[row, 2] for row in result.drafts)
        return result

    def _rows(self, step):
        sequences = [self.sequences[seq_id] for seq_id in step.seq_ids]
        query_starts, lengths = np.cumsum([0, *step.counts]), np.add(step.starts, step.counts)
        groups, columns = len(self.info.windows), np.arange(-(-lengths.max() // BLOCK))
        for group, window in enumerate(self.info.windows):
            # Past a row's length there may be anything, such as what another sequence left there.
            tables = np.array([[each.blocks.get(at * groups + group, 1) for at in columns] for each in sequences])
            if window:
                tables[columns < (np.array(step.starts)[:, None] + 1 - window) // BLOCK] = 0
            yield Rows(tables, query_starts, lengths, True, window)
        if self.info.encoder:
            tables = np.array([(each.join.cross_blocks + [1] * 15)[:15] for each in sequences])
            yield Rows(tables, query_starts, np.array([each.join.cross_length for each in sequences]), False, 0)


def random_request(rng, key, info):
    """The prompts branch twice."""
    stem, twig = rng.randrange(2), rng.randrange(2)
    prompt = [1 + stem] * 17 + [3 + twig] * rng.choice([0, 9, 20]) + rng.choices(range(1, 11), k=rng.randint(1, 3))
    style = rng.choice([{"temperature": 0}, {"n": rng.randint(2, 5)}, {"use_beam_search": True, "best_of": 4}])
    source = [1 + twig] * 21 if info.encoder else []
    return request(key, prompt, source=source, max_tokens=rng.randint(2, 12), seed=key, ignore_eos=True, **style)


@pytest.mark.parametrize("kind", KINDS)
def test_every_query_reads_exactly_its_own_keys(kind, small_units, monkeypatch):
    seen = Counter()
    for seed in range(8):
        rng = random.Random(seed)
        monkeypatch.setattr(prefixes, "MAX_PARTS", rng.choice([20, 4096]))
        finder = PrefixFinder(
            block_size=BLOCK,
            kv_heads=1,
            task_tokens=rng.choice([4, 16]),
            busy_tasks=rng.choice([1, 8]),
            fixed_span=rng.choice([None, 8]),
        )
        info = make_info(num_kv_blocks=rng.choice([60, 300]), max_num_seqs=20, **KINDS[kind])
        drafts = 0 if info.num_states else rng.choice([0, 2])
        simulation = Simulation(info, PlanningWorker(info, finder, seen), num_speculative_tokens=drafts)
        kill_at = rng.randrange(20)
        for key in range(10):
            try:
                simulation.add(random_request(rng, key, info))
            except InvalidRequestError as error:
                assert "KV blocks" in str(error)
            simulation.advance(rng.choice([0, 0, 2]))
            if rng.random() < 0.1:
                simulation.scheduler.abort("client", rng.randint(0, key), None)
            if key == kill_at:
                simulation.crash()
        simulation.run()
        seen["preemptions"] += simulation.scheduler.queues.num_preemptions
    special = {"decoder": "drafts", "text-encoder": "cross", "windows": "windows", "hybrid": "full"}[kind]
    assert all(seen[name] for name in ("full", "deep", "reused", "kills", "preemptions", special)), seen


def decoding_rows(groups, rows_each, shared_keys, own_keys):
    rows, shared, own = groups * rows_each, shared_keys // 16, own_keys // 16
    prefix = 1 + np.arange(groups * shared).reshape(groups, shared).repeat(rows_each, axis=0)
    tables = np.hstack([prefix, 1 + prefix.size + np.arange(rows * own).reshape(rows, own)]).astype(np.int32)
    return Rows(tables, np.arange(rows + 1), np.full(rows, shared_keys + own_keys), causal=True, window=0)


LLAMA_8B_ON_HOPPER = PrefixFinder(block_size=16, kv_heads=8, task_tokens=32, busy_tasks=16)


@pytest.mark.parametrize("groups, rows_each, keys", [(1, 16, 1024), (1, 128, 8192), (1, 32, 32768), (16, 16, 1024)])
def test_a_long_prefix_is_read_once_for_each_tile_in_about_one_round(groups, rows_each, keys):
    plan = LLAMA_8B_ON_HOPPER.find(decoding_rows(groups, rows_each, keys, 64))
    assert (plan.heirs[:, 0] == keys).all() and 8 <= len(plan.tasks) <= 16
    assert (plan.tasks[:, 4] - plan.tasks[:, 3]).sum() == groups * -(-rows_each // 32) * keys


def test_a_plan_is_not_reused_for_a_row_that_has_other_blocks_or_fewer_keys():
    keeper, rows = PlanKeeper(LLAMA_8B_ON_HOPPER), decoding_rows(1, 32, 1024, 64)
    assert keeper.find(rows).tasks is keeper.find(rows).tasks
    rows.tables[5, 40:64] += 9000
    check_plan(keeper.finder, rows, keeper.find(rows))
    rows.kv_lengths[7] = 900
    check_plan(keeper.finder, rows, keeper.find(rows))


@pytest.mark.parametrize("groups, rows_each, keys", [(256, 1, 2048), (1, 256, 64), (128, 2, 2048), (1, 4, 256)])
def test_there_is_no_plan_where_it_would_not_pay(groups, rows_each, keys):
    assert LLAMA_8B_ON_HOPPER.find(decoding_rows(groups, rows_each, keys, 4096)) is None
