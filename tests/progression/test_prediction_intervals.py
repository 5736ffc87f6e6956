"""Conformal prediction limits, and those from the published between-subject SD."""

import numpy as np
import pytest

from dani_tf.progression.model import PredictionLimits
from dani_tf.progression.prediction_intervals import CalibrationResidual, compute_published_limits, fit_conformal_table
from dani_tf.progression.rate_file import load_published_rates


def test_conformal_limits_cover_90_percent_of_new_subjects():
    rng = np.random.default_rng(0)

    def draw_errors(count):
        expected = rng.uniform(0.02, 0.4, count)
        return expected, rng.normal(0, 0.01, count) + expected * (rng.lognormal(0, 0.4, count) - 1)

    residuals = [
        CalibrationResidual(str(index), "CN", 2, expected, "measured", False, {"region": error}, PredictionLimits({}))
        for index, (expected, error) in enumerate(zip(*draw_errors(400), strict=True))
    ]
    assert fit_conformal_table(residuals[:19]) is None
    slope, low, high = fit_conformal_table(residuals).regions["region"]
    expected, errors = draw_errors(20_000)
    scores = errors / np.hypot(1, slope * expected)
    for subset in (expected < 0.2, expected >= 0.2):
        assert 0.86 < np.mean((low <= scores[subset]) & (scores[subset] <= high)) < 0.95


def test_published_limits_have_the_published_sd_and_do_not_reverse_ageing():
    def compute_limits(years):
        forecast_ml = {"total_brain": 1150 * np.exp(-0.0157 * years)}
        return compute_published_limits(load_published_rates(), "AD", {"total_brain": 1150}, forecast_ml)["total_brain"]

    assert compute_limits(1) == pytest.approx(1.645 * np.hypot(0.009, 0.008) * np.array([-1, 1]), rel=0.02)
    assert compute_limits(10)[0] == pytest.approx(-1.645 * 0.09, rel=0.02)
    assert compute_limits(10)[1] < 0.158


def test_published_limits_of_csf_are_linear_in_the_rate_factor():
    limits = compute_published_limits(load_published_rates(), "MCI", {"ventricles": 30}, {"ventricles": 90})
    low, high = 90 * np.exp(limits["ventricles"])
    # MCI's rate of brain loss is 1.1% a year, with an SD of 0.9%.
    assert high == pytest.approx(30 + 60 * (1 + 1.645 * 0.9 / 1.1), rel=0.01)
    assert low == pytest.approx(30, rel=0.01)
