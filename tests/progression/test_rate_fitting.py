"""Rates that are fitted to a cohort of synthetic volumes."""

import numpy as np
import pytest
from progression.helpers import HEAD_ML, FakeRecord

from dani_tf.progression import logistic_regressors
from dani_tf.progression.provenance import describe_rates_with_prior, describe_rates_without_prior
from dani_tf.progression.rate_file import load_published_rates
from dani_tf.progression.rate_fitting import fit_rates_with_prior, fit_rates_without_prior
from dani_tf.progression.rate_table import Rate, RateTable
from dani_tf.progression.records import compute_typical_rates
from dani_tf.progression.subject_effects import RateFactorModel
from data_tools.anatomy.csf import OUTER_CSF, SULCAL_CSF
from data_tools.anatomy.label_schema import REGION_LABELS

REGIONS = ("total_brain", "ventricles", "hippocampus", "entorhinal_cortex", "frontal_cortex")


def generate_cohort(diagnoses, *, mean_factor=1.0, visit_count=2, seed=0):
    """Generate subjects whose mean rates are `mean_factor` times the published ones."""
    rng = np.random.default_rng(seed)
    subjects = []
    for index, diagnosis in enumerate(diagnoses):
        age, rate_factor = rng.uniform(60, 84), mean_factor * rng.lognormal(-0.06, 0.35)
        baseline_ml = HEAD_ML * rng.lognormal(0, 0.05, 256)
        visits = []
        for years in 2.0 * np.arange(visit_count):
            changes = load_published_rates().compute_log_changes(
                baseline_ml, [(age, age + years, diagnosis)], rate_factor
            )
            measured_ml = baseline_ml * np.exp(changes + rng.normal(0, 0.01, 256))
            visits.append(FakeRecord(f"p{index}", age + years, diagnosis, measured_ml))
        subjects.append(visits)
    return subjects


def compute_rate_ratios(table, diagnosis, age=72):
    """Compute the rates of `REGIONS` divided by the published ones."""
    fitted, published = (t.compute_yearly_changes(HEAD_ML, age, diagnosis) for t in (table, load_published_rates()))
    return np.array([fitted[region] / published[region] for region in REGIONS])


def fit_rates(subjects):
    return fit_rates_with_prior(subjects, load_published_rates(), HEAD_ML)


@pytest.mark.parametrize("subject_count", [10, 25])
def test_the_posterior_is_more_accurate_than_the_prior_or_a_small_cohort_alone(subject_count):
    diagnoses = ["CN", "MCI", "AD"]
    cases = [(diagnosis, age) for diagnosis in diagnoses for age in (65, 80)]
    errors = []
    for seed, factor in enumerate((0.6, 1.6, 0.6, 1.6)):
        subjects = generate_cohort(np.resize(diagnoses, subject_count), mean_factor=factor, seed=seed)
        tables = fit_rates(subjects), fit_rates_without_prior(subjects, diagnoses, HEAD_ML), load_published_rates()
        errors.append([np.mean([abs(compute_rate_ratios(t, *case) - factor) for case in cases]) for t in tables])
    posterior_error, cohort_error, prior_error = np.mean(errors, axis=0)
    assert posterior_error < cohort_error
    assert posterior_error < prior_error / 2


def test_constant_rates_remove_the_dependence_on_age_but_not_for_the_young():
    published = load_published_rates()
    subjects = generate_cohort(["AD"] * 30 + ["CN"] * 30)
    for baseline, later in subjects:
        later.ml = baseline.ml * np.exp(published.compute_log_changes(baseline.ml, [(74, 76, baseline.diagnosis)]))
    fitted = fit_rates(subjects)

    def compute_rate(table, age):
        return table.compute_yearly_changes(HEAD_ML, age, "CN")["hippocampus"]

    assert compute_rate(published, 62) / compute_rate(published, 75) < 0.7
    assert compute_rate(fitted, 62) / compute_rate(fitted, 75) == pytest.approx(1, abs=0.1)
    assert abs(compute_rate(fitted, 25)) < 0.003


def test_a_large_cohort_dominates_the_prior():
    table = fit_rates(generate_cohort(["AD"] * 150, mean_factor=0.4))
    np.testing.assert_allclose(compute_rate_ratios(table, "AD"), 0.4, atol=0.08)


def test_a_diagnosis_without_follow_ups_does_not_get_healthy_rates():
    subjects = [*generate_cohort(["CN"] * 5), *generate_cohort(["AD"] * 8, visit_count=1)]
    diagnoses = ["CN", "AD"]
    for table in (fit_rates(subjects), fit_rates_without_prior(subjects, diagnoses, HEAD_ML)):
        np.testing.assert_allclose(compute_rate_ratios(table, "AD"), 1, atol=0.35)
    model = RateFactorModel.fit(subjects, [])
    assert model.compute_curve_change(70, 75, "AD") > 1.8 * model.compute_curve_change(70, 75, "CN")
    provenance = describe_rates_with_prior(subjects, diagnoses, "published rates")
    assert "5 training people" in provenance["CN"]
    assert "No training person with AD" in provenance["AD"]
    assert "published difference" in describe_rates_without_prior(subjects, diagnoses, impute_diagnoses=True)["AD"]
    assert list(describe_rates_without_prior(subjects, diagnoses, impute_diagnoses=False)) == ["CN"]


@pytest.mark.parametrize(("subject_count", "tolerance"), [(4, 0.01), (25, 0.3)])
def test_a_small_cross_sectional_cohort_keeps_the_prior(subject_count, tolerance):
    table = fit_rates(generate_cohort(["CN"] * subject_count, visit_count=1))
    np.testing.assert_allclose([compute_rate_ratios(table, name) for name in ("CN", "AD")], 1, atol=tolerance)


def test_truncated_or_failed_scans_are_not_fitted_as_atrophy():
    subjects = generate_cohort(["CN"] * 12)
    expected = compute_rate_ratios(fit_rates(subjects), "CN")
    for _, later in subjects[:7]:
        later.ml[list(REGION_LABELS["frontal_cortex"])] *= 0.7
        later.invalid_regions = ("left_frontal_cortex", "right_frontal_cortex", "total_brain", "intracranial")
    subjects[-1][1].ml[list(REGION_LABELS["hippocampus"])] *= 0.5
    np.testing.assert_allclose(compute_rate_ratios(fit_rates(subjects), "CN"), expected, atol=0.3)
    assert compute_rate_ratios(fit_rates_without_prior(subjects, ["CN"], HEAD_ML), "CN")[-1] < 2
    assert compute_typical_rates(subjects, ["total_brain"])[0] > -0.01


def test_a_subsampled_fit_does_not_depend_on_the_order_of_subjects(monkeypatch):
    monkeypatch.setattr(logistic_regressors, "_MAX_SUBJECTS", 12)
    subjects = generate_cohort(["CN"] * 12 + ["AD"] * 12, mean_factor=1.5)
    forward, backward = (RateFactorModel.fit(order, []) for order in (subjects, subjects[::-1]))
    assert forward.compute_curve_change(70, 75, "AD") == pytest.approx(backward.compute_curve_change(70, 75, "AD"))


@pytest.mark.parametrize("years", [5, -5])
def test_fitted_sulci_gain_no_more_than_the_brain_loses(years):
    baseline_ml = HEAD_ML.copy()
    baseline_ml[SULCAL_CSF] = 100
    rows = {"CN": {"total_brain": Rate([70], [-0.1]), "sulcal_csf": Rate([70], [2])}}
    unconstrained_ml, constrained_ml = (
        baseline_ml * np.expm1(table.compute_log_changes(baseline_ml, [(70, 70 + years, "CN")]))
        for table in (RateTable(rows), RateTable(rows, is_fitted=True))
    )
    assert unconstrained_ml[OUTER_CSF] * years < -10
    assert constrained_ml[OUTER_CSF] == pytest.approx(0, abs=1e-6)
    assert constrained_ml[SULCAL_CSF] == pytest.approx(unconstrained_ml[SULCAL_CSF] + unconstrained_ml[OUTER_CSF])
    assert constrained_ml[SULCAL_CSF] * years > 0
