"""Floors and ceilings of the progression model, with no image."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dani_tf.progression.prediction_intervals import compute_published_limits
from dani_tf.progression.rate_file import load_published_rates
from dani_tf.progression.rate_table import Rate, RateTable
from dani_tf.progression.saturation import load_volume_limits
from data_tools.anatomy.csf import OUTER_CSF, SULCAL_CSF
from data_tools.anatomy.label_schema import OUTPUT_LABELS, REGIONS, build_label_lookup
from data_tools.anatomy.regional_volumes import RegionalVolumes

TYPICAL_FRACTIONS, FLOOR_RATIOS, CEILING_RATIOS = load_volume_limits()
LIMITED_LABELS = OUTPUT_LABELS[OUTPUT_LABELS != OUTER_CSF]
TYPICAL_ML = np.zeros(256)
TYPICAL_ML[LIMITED_LABELS] = 1400 * TYPICAL_FRACTIONS[LIMITED_LABELS]
TYPICAL_ML[OUTER_CSF] = 1400 - TYPICAL_ML.sum()
IS_TISSUE = build_label_lookup("cortex", "grey", "white", "other")
AGES = st.floats(50, 100)
DIAGNOSES = st.sampled_from(["CN", "SMC", "MCI", "AD"])


def predict_volumes(age, target_age, diagnosis, rate_factor=1.0, baseline_ml=TYPICAL_ML):
    return baseline_ml * np.exp(
        load_published_rates().compute_log_changes(baseline_ml, [(age, target_age, diagnosis)], rate_factor)
    )


@given(AGES, AGES, DIAGNOSES, st.floats(0, 10))
def test_volumes_stay_within_their_limits_and_conserve_their_sum(age, target_age, diagnosis, rate_factor):
    volumes = predict_volumes(age, target_age, diagnosis, rate_factor)
    ratios = volumes[LIMITED_LABELS] / TYPICAL_ML[LIMITED_LABELS]
    assert np.all(ratios > FLOOR_RATIOS[LIMITED_LABELS] - 1e-6)
    assert np.all(ratios < CEILING_RATIOS[LIMITED_LABELS] + 1e-6)
    assert volumes[OUTER_CSF] > TYPICAL_ML[OUTER_CSF] / 3 - 1e-6
    assert volumes.sum() == pytest.approx(TYPICAL_ML.sum())


@given(AGES, AGES, st.floats(0, 1), DIAGNOSES, st.floats(0, 4), st.integers(0, 1000))
def test_each_tissue_is_monotone_in_age(age, target_age, fraction, diagnosis, rate_factor, seed):
    baseline_ml = TYPICAL_ML * np.random.default_rng(seed).lognormal(0, 0.1, 256)
    intermediate_ml, final_ml = (
        predict_volumes(age, end, diagnosis, rate_factor, baseline_ml)
        for end in (age + fraction * (target_age - age), target_age)
    )
    assert np.all(np.sign(target_age - age) * (final_ml - intermediate_ml)[IS_TISSUE] <= 1e-5 * baseline_ml[IS_TISSUE])


@pytest.mark.parametrize(
    ("age", "years", "diagnosis"), [(50, 10, "CN"), (70, 10, "CN"), (85, 10, "CN"), (60, 5, "AD"), (70, -2, "CN")]
)
def test_short_forecasts_keep_the_rates_of_the_table(age, years, diagnosis):
    unsaturated = load_published_rates().compute_unsaturated_changes(TYPICAL_ML, (age, age + years, diagnosis))
    np.testing.assert_allclose(predict_volumes(age, age + years, diagnosis), TYPICAL_ML * np.exp(unsaturated))


def test_a_scan_beyond_its_limits_keeps_the_rates_of_the_table_in_a_short_forecast():
    baseline_ml = TYPICAL_ML.copy()
    baseline_ml[build_label_lookup("hippocampus")] *= 0.3
    baseline_ml[build_label_lookup("lateral_ventricle")] *= 15
    baseline, forecast = (
        RegionalVolumes(ml).to_dict() for ml in (baseline_ml, predict_volumes(75, 77, "AD", 1, baseline_ml))
    )
    for region, row in (("left_hippocampus", "hippocampus"), ("ventricles", "ventricles")):
        expected = load_published_rates().get_rate(row, "AD").integrate_log_rate(75, 77)
        assert np.log(forecast[region] / baseline[region]) == pytest.approx(expected)


def test_loss_saturates_at_the_floor():
    (label,) = REGIONS["left_entorhinal_cortex"]
    assert predict_volumes(50, 95, "AD")[label] / TYPICAL_ML[label] == pytest.approx(FLOOR_RATIOS[label], rel=0.01)


@pytest.mark.parametrize("percent", [-50, 50])
@pytest.mark.parametrize("absent_labels", [[], [OUTER_CSF], [OUTER_CSF, SULCAL_CSF]])
def test_extreme_rates_give_positive_volumes(percent, absent_labels):
    table = RateTable({"X": {"total_brain": Rate([70], [percent]), "hippocampus": Rate([70], [-percent])}})
    baseline_ml = np.where(np.isin(np.arange(256), absent_labels), 0, TYPICAL_ML)
    ratios = np.exp(table.compute_log_changes(baseline_ml, [(20, 100, "X")], rate_factor=2))
    assert np.all((ratios[IS_TISSUE] > 0.2) & (ratios[IS_TISSUE] < 2))


@pytest.mark.parametrize(("age", "target_ages"), [(50, range(55, 100, 5)), (95, range(90, 45, -5))])
def test_intervals_contain_the_forecast_and_do_not_narrow_where_it_saturates(age, target_ages):
    baseline = RegionalVolumes(TYPICAL_ML).to_dict()
    limits = [
        compute_published_limits(
            load_published_rates(), "AD", baseline, RegionalVolumes(predict_volumes(age, target_age, "AD")).to_dict()
        )
        for target_age in target_ages
    ]
    for region in ("left_entorhinal_cortex", "left_hippocampus", "total_brain", "ventricles"):
        low, high = np.transpose([by_region[region] for by_region in limits])
        assert np.all(low < 0)
        assert np.all(high > 0)
        assert np.all(np.diff(high - low) > -1e-4)
