"""A sample of each fuzzer's inputs."""

import pytest

from tests.fuzz import PARSERS, attempt


@pytest.mark.parametrize("parser", PARSERS)
def test_the_first_inputs_find_nothing_and_end_in_several_ways(parser):
    assert len({attempt(parser, seed) for seed in range(40)}) > 1
