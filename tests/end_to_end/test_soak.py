import pytest

from tests.soak import soak


@pytest.mark.slow
def test_a_short_soak_changes_no_result_and_leaks_nothing():
    soak(requests=400, kills=2, seconds=180)
