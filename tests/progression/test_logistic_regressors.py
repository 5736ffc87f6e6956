"""The logistic regional regressors, on synthetic sizes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from progression.helpers import FakeRecord

from dani_tf.progression.logistic_regressors import LogisticCurves, fit_logistic_curves

RATES = {"CN": np.array([0.03, -0.005]), "AD": np.array([0.07, -0.02])}


def generate_cohort(visit_count, subject_count):
    rng = np.random.default_rng(0)
    subjects = []
    for index in range(subject_count):
        diagnosis, baseline_age, intercept = list(RATES)[index % 2], rng.uniform(55, 85), rng.normal(0, [0.2, 0.03])
        visits = []
        for age in baseline_age + 2 * np.arange(visit_count):
            sizes = np.exp(intercept + RATES[diagnosis] * (age - 70) + rng.normal(0, 0.003, 2))
            visits.append(FakeRecord(str(index), age, diagnosis, sizes))
        subjects.append(visits)
    return subjects


def fit_curves(subjects):
    return fit_logistic_curves(subjects, lambda record: record.ml, lambda _: 1.0)


@pytest.fixture(scope="module")
def curves():
    return fit_curves(generate_cohort(3, 20))


@pytest.mark.parametrize(("visit_count", "subject_count", "tolerance"), [(3, 60, 0.1), (1, 400, 0.2)])
def test_rates_are_recovered_longitudinally_and_cross_sectionally(visit_count, subject_count, tolerance):
    curves = fit_curves(generate_cohort(visit_count, subject_count))
    for diagnosis, rates in RATES.items():
        np.testing.assert_allclose(curves.compute_log_ratio(65, 75, diagnosis) / 10, rates, rtol=tolerance)


def test_the_fit_is_robust_to_an_outlier():
    subjects = generate_cohort(2, 30)
    subjects[0][1].ml *= 2
    np.testing.assert_allclose(fit_curves(subjects).compute_log_ratio(65, 75, "CN")[0] / 10, 0.03, rtol=0.25)


@given(st.floats(1, 120), st.floats(0, 50))
def test_curves_are_monotone_and_bounded(curves, age, years):
    assert not curves.compute_log_ratio(age, age, "AD").any()
    gain, loss = curves.compute_log_ratio(age, age + years, "AD")
    assert gain >= 0 >= loss
    assert curves.compute_log_ratio(900, 1000, "AD") == pytest.approx(0, abs=1e-6)


def test_curves_round_trip_under_their_stored_keys(curves):
    content = curves.to_json()
    assert list(content) == ["midpoint", "width", "amplitude", "level", "spread"]
    np.testing.assert_allclose(
        LogisticCurves.from_json(content).compute_log_size(70, "AD"), curves.compute_log_size(70, "AD"), atol=1e-5
    )
