"""A few of the seeds of `make combinations`. Choose them anew if `Combination.draw` changes."""

import itertools
import random

import pytest

from tests.combinations import FEATURES, Combination, check
from tests.sweeps import sweep

SEEDS = [1, 2, 5, 7, 22, 26, 28, 256]


@pytest.mark.parametrize("seed", sweep(SEEDS, usual=SEEDS[:3]))
def test_a_combination_is_right_or_clearly_refused(seed, tmp_path):
    combination = Combination.draw(random.Random(seed))
    print(combination)
    happened = check(seed, tmp_path)
    if "preemption" in combination.features and not combination.refusal:
        assert "preemptions" in happened or combination.victim == "core"  # whose count dies with it


def test_the_seeds_run_every_pair_of_features():
    drawn = [Combination.draw(random.Random(seed)) for seed in SEEDS]
    running = [combination.features for combination in drawn if not combination.refusal]
    pairs = itertools.combinations(FEATURES, 2)
    assert [pair for pair in pairs if not any(map(set(pair).issubset, running))] == []
