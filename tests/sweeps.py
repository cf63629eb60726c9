"""Sweeps of which `make test` runs a sample. The rest is marked `slow`, for `make test-slow` and CI."""

import pytest


def slow(*values, id=None):
    """One case of `parametrize`."""
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


def sweep(values, usual):
    """A case for each value, which is slow unless it is among the `usual` ones."""
    assert set(usual) <= set(values)
    return [value if value in usual else slow(value) for value in values]


def seeds(count, usual):
    """A case for each of `count` seeds, of which all but the first `usual` are slow."""
    return sweep(range(count), range(usual))


def seed_ranges(count, usual):
    """The same seeds as two cases, for a test that also asserts what its seeds have met between them."""
    return [pytest.param(range(usual), id="first"), slow(range(usual, count), id="rest")]
