"""The rate table, the published rates, and the conservation of intracranial volume."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from progression.helpers import HEAD_ML, build_label_volumes

from dani_tf import DaniError
from dani_tf.progression.rate_file import load_published_rates
from dani_tf.progression.rate_table import Rate, RateTable
from dani_tf.progression.volume_balance import compute_label_changes, compute_region_changes

BASELINE_ML = build_label_volumes(
    {
        "intracranial": 100,
        "peripheral_grey_matter": 520,
        "cerebral_white_matter": 450,
        "cerebellar_cortex": 105,
        "cortical_csf": 270,
        "ventricles": 30,
        "hippocampus": 7,
    }
)
TABLE = RateTable(
    {
        "CN": {
            "total_brain": Rate([40, 80], [-0.2, -0.7]),
            "hippocampus": Rate([70], [-1.0]),
            "ventricles": Rate([40, 80], [1.0, 4.0]),
        },
        "AD": {"total_brain": Rate([70], [-1.8]), "hippocampus": Rate([60, 90], [-5.0, -3.0])},
    }
)


def compute_percent(changes, region):
    return 100 * np.expm1(compute_region_changes(BASELINE_ML, changes)[region])


def test_a_region_takes_precedence_over_its_union_and_the_csf_compensates():
    changes = compute_label_changes(BASELINE_ML, {"total_brain": np.log(0.99), "left_hippocampus": np.log(1.03)})
    percents = [compute_percent(changes, r) for r in ("total_brain", "left_hippocampus", "brainstem", "intracranial")]
    assert percents == pytest.approx([-1, 3, 0, 0], abs=1e-9)
    assert compute_percent(changes, "right_hippocampus") < -1
    assert compute_percent(changes, "cortical_csf") > 0


@pytest.mark.parametrize(
    ("log_changes", "message"),
    [
        ({"hippocampus": 0.1, "left_hippocampus": 0, "right_hippocampus": 0}, "hippocampus contradicts"),
        ({"total_brain": 0.4}, "cannot make up"),
        ({"cortical_csf": 0.1}, "cannot make up"),
    ],
)
def test_infeasible_changes_are_rejected(log_changes, message):
    with pytest.raises(DaniError, match=message):
        compute_label_changes(BASELINE_ML, log_changes)


def test_a_diagnosis_inherits_its_missing_rows_from_healthy_ageing():
    changes = TABLE.compute_log_changes(BASELINE_ML, [(59.5, 60.5, "AD")])
    percents = [compute_percent(changes, region) for region in ("total_brain", "hippocampus", "ventricles")]
    assert percents == pytest.approx([-1.8, -5, 2.5], abs=0.02)


@given(st.floats(50, 80), st.floats(0, 6), st.floats(0, 6), st.sampled_from(["CN", "AD"]))
def test_unsaturated_changes_are_additive_and_reversible(age, first_years, second_years, diagnosis):
    middle, end = age + first_years, age + first_years + second_years
    compute_changes = TABLE.compute_unsaturated_changes
    total = compute_changes(BASELINE_ML, (age, end, diagnosis))
    first = compute_changes(BASELINE_ML, (age, middle, diagnosis))
    second = compute_changes(BASELINE_ML * np.exp(first), (middle, end, diagnosis))
    np.testing.assert_allclose(first + second, total, atol=1e-9)
    np.testing.assert_allclose(compute_changes(BASELINE_ML * np.exp(total), (end, age, diagnosis)), -total, atol=1e-9)
    assert compute_percent(total, "intracranial") == pytest.approx(0, abs=1e-9)


def test_a_backward_forecast_keeps_a_third_of_the_outer_csf():
    assert compute_percent(TABLE.compute_log_changes(BASELINE_ML, [(90, 50, "AD")]), "outer_csf") >= -66.7


def test_a_table_round_trips_under_its_stored_keys():
    row = {"ages": [70], "percent_per_year": [-1.0], "sd": 0.5, "source": "A study"}
    base = {"rows": {"CN": {"total_brain": row}}, "under": None, "is_fitted": True}
    content = {"rows": {"FTD": {"hippocampus": row}}, "under": base, "is_fitted": False}
    table = RateTable.from_json(content)
    assert table.get_rate("total_brain", "FTD") == Rate([70], [-1.0], 0.5, "A study")
    assert table.to_json() == content


def test_every_published_row_has_a_source_and_is_feasible():
    table = load_published_rates()
    assert [table.get_age_range(name) for name in table.diagnoses] == [(20, 95), (20, 95), (50, 95), (50, 95)]
    for diagnosis, rows in table.rows.items():
        changes = table.compute_yearly_changes(HEAD_ML, 70, diagnosis)
        for region, rate in rows.items():
            assert len(rate.source) > 10, region
            assert changes[region] == pytest.approx(rate.interpolate_log_rate(70)), region
        assert changes["cerebral_white_matter"] < 0


def test_the_published_excess_rate_of_dementia_is_positive_and_falls_with_age():
    signs = {"total_brain": -1, "ventricles": 1, "hippocampus": -1, "entorhinal_cortex": -1}

    def compute_excess(diagnosis, age):
        rates, healthy = (load_published_rates().compute_yearly_changes(HEAD_ML, age, n) for n in (diagnosis, "CN"))
        return np.array([sign * (rates[region] - healthy[region]) for region, sign in signs.items()])

    for age in range(50, 96, 5):
        assert np.all(compute_excess("AD", age) > compute_excess("MCI", age))
        assert np.all(compute_excess("MCI", age) > 0)
    assert np.all(compute_excess("AD", 90) < compute_excess("AD", 75))
    assert np.all(compute_excess("AD", 75) < compute_excess("AD", 60))
