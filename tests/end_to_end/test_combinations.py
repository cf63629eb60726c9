"""A few of the seeds of `make combinations`. Choose them anew if `Combination.draw` changes."""

import itertools
import random

import pytest

from tests.combinations import FEATURES, Combination, check
from tests.sweeps import sweep

# With what must really happen, where that does not depend on when the requests arrive and the kills fall.
SEEDS = {
    0: {"right", "preemptions"},
    8: {"refused"},
    28: {"right"},
    79: {"right"},
    123: {"right"},
    328: {"right", "plans", "cache_hits"},
    358: {"right"},
}


@pytest.mark.parametrize("seed", sweep(SEEDS, usual=[0, 123]))
def test_a_combination_is_right_or_clearly_refused(seed, tmp_path):
    print(Combination.draw(random.Random(seed)))
    assert check(seed, tmp_path) >= SEEDS[seed]


def test_the_seeds_run_every_pair_of_features():
    drawn = [Combination.draw(random.Random(seed)) for seed in SEEDS]
    running = [combination.features for combination in drawn if not combination.refusal]
    pairs = itertools.combinations(FEATURES, 2)
    assert [pair for pair in pairs if not any(map(set(pair).issubset, running))] == []
