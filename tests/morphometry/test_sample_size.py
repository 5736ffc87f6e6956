"""Group rates and the sample sizes of trials."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dani_tf.morphometry.sample_size import (
    GroupRates,
    build_rate_rows,
    build_trial_rows,
    compute_group_rates,
    compute_sample_size,
)


def build_change_row(subject, years, log_change):
    percent = 100 * np.expm1(log_change)
    group = {"diagnosis": "AD", "region": "ventricles"}
    return group | {"subject": subject, "years": years, "percent": percent, "percent_per_year": percent / years}


def compute_exact_power(effect_size, sample_size):
    degrees_of_freedom = 2 * sample_size - 2
    critical_value = stats.t.ppf(0.975, degrees_of_freedom)
    return stats.nct.sf(critical_value, degrees_of_freedom, effect_size * np.sqrt(sample_size / 2))


def test_each_subject_contributes_one_slope():
    rows = [build_change_row(*values) for values in (("a", 1, 0.1), ("a", 2, 0.2), ("a", 3, 0.3), ("b", 2, 0.0))]
    (rates,) = build_rate_rows(compute_group_rates(rows))
    assert rates["people"] == 2
    assert rates["percent_per_year"] == pytest.approx(100 * np.expm1(0.05), abs=1e-3)


@given(st.floats(0.1, 1.5), st.sampled_from([0.8, 0.9]))
def test_the_sample_size_attains_the_requested_power(effect_size, power):
    sample_size = compute_sample_size(effect_size, power)
    assert compute_exact_power(effect_size, sample_size - 2) < power
    assert compute_exact_power(effect_size, sample_size) > power - 0.005


def test_the_sample_size_interval_has_nominal_coverage():
    rng = np.random.default_rng(0)
    true_size = compute_sample_size(0.25 * 1.5, 0.8)
    groups = [GroupRates("AD", "total_brain", rng.normal(-1.5, 1, 20), np.ones(20)) for _ in range(150)]
    rows = build_trial_rows(groups, slowing=25, power=80)
    assert 0.83 < np.mean([row["per_arm_low"] <= true_size <= row["per_arm_high"] for row in rows]) < 0.96


def test_slowing_only_the_excess_rate_needs_a_larger_sample():
    deviations = np.linspace(-1, 1, 30)
    means = {"CN": -0.5, "AD": -1.0}
    groups = [GroupRates(diagnosis, "total_brain", mean + deviations, np.ones(30)) for diagnosis, mean in means.items()]
    _, total, excess = build_trial_rows(groups, slowing=25, power=80)
    assert excess["per_arm"] == pytest.approx(4 * total["per_arm"], rel=0.05)
