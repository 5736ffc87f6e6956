"""`change_scans` on real pairs. These tests run only if DANI_TEST_DATA is set."""

import pytest
from known_misses import check_known_miss

from dani_tf import DaniError, change_scans


@pytest.fixture(scope="module")
def young_adult_change(real_data):
    return change_scans(*sorted((real_data / "two-visits").iterdir()))


def test_a_young_adult_has_no_significant_change(young_adult_change):
    for region in ("total_brain", "ventricles", "left_hippocampus", "right_hippocampus"):
        low, high = young_adult_change.intervals[region]
        assert low < 0 < high, region
    assert abs(young_adult_change.percent["right_hippocampus"]) < 2.5


def test_a_young_adults_left_hippocampus_is_stable(young_adult_change):
    # It measures -2.9%. Only the second visit appears to have contrast agent.
    check_known_miss(young_adult_change.percent["left_hippocampus"], target=2.5, regression_bound=3.4)


def test_two_different_subjects_are_rejected(real_data):
    with pytest.raises(DaniError, match="do not show the same head"):
        change_scans(*sorted((real_data / "ixi" / "t1").iterdir())[:2])
