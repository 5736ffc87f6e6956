"""Means over subjects, and paired differences."""

import pandas as pd
import pytest

from dani_tf.evaluation.summary import bootstrap_mean, compute_paired_difference


def test_paired_difference_matches_manual_calculation():
    subjects = pd.Index(["a", "a", "b", "c"], name="subject")
    result = compute_paired_difference(pd.Series([0.0, 2, 2, 3], subjects))
    assert result == pytest.approx({"mean": 2, "low": -0.4841, "high": 4.4841, "people_needed": 2}, abs=1e-4)


def test_bootstrap_resamples_subjects_not_pairs():
    result = bootstrap_mean(pd.Series([0.0] * 99 + [1.0]), pd.Series(["a"] * 99 + ["b"]))
    assert result == {"mean": 0.5, "low": 0, "high": 1}
