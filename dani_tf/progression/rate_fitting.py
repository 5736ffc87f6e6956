"""Fitting a rate table to a cohort, by Bayesian regression about a prior table or by the logistic regressors alone.

With a prior, a region's rate is `prior + scale * (common + deviation[diagnosis])`, where `common` and `deviation` are
linear in age. `scale` is the magnitude of the prior rate, so a cohort that is faster in health is faster in dementia
too. One more term scales the prior's dependence on age.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.special import softmax

from dani_tf.progression.logistic_regressors import fit_logistic_curves
from dani_tf.progression.prediction_intervals import estimate_measurement_sd
from dani_tf.progression.rate_file import MAX_PERCENT, get_published_log_rates, load_published_rates
from dani_tf.progression.rate_table import HEALTHY_DIAGNOSIS, REFERENCE_AGE, Rate, RateTable
from dani_tf.progression.records import (
    RecordsBySubject,
    compute_intracranial_fractions,
    get_intracranial_ml,
    get_region_volumes,
    has_follow_ups,
)
from data_tools.anatomy.label_schema import REGION_LABELS
from data_tools.anatomy.regional_volumes import LONGITUDINAL
from data_tools.cohort.cohort import DIAGNOSES
from data_tools.dataset.manifest import Record, list_longest_follow_up_pairs
from data_tools.imaging.regression import fit_irls

UNIMPAIRED_DIAGNOSES = ("CN", "SMC")
_KNOT_AGES = (20.0, 35.0, 50.0, 60.0, 75.0, 95.0)
# The prior SDs, in units of `scale`: of the common intercept at `REFERENCE_AGE` and its slope, then of each diagnosis's
# deviations, and last of the fraction of the prior's dependence on age that is removed. Published studies of one region
# differ by about half of its rate.
_PRIOR_SDS = np.array([0.4, 0.08, *[0.3, 0.05] * len(DIAGNOSES), 0.8])
# The unit of the slopes. Every term is constant beyond this distance from `REFERENCE_AGE`.
_SLOPE_YEARS = 20.0
# The `scale` of a region whose prior rate is 0, in log volume a year.
_MIN_SCALE = 0.002
# The hyperparameter grid: factors on the prior SD of the common intercept, on the other prior SDs, on the
# between-subject SD and on the measurement SD. Each has a standard log-normal hyperprior.
_HYPERPARAMETER_GRID = np.array(
    list(itertools.product((1, 2, 4), (0.25, 0.5, 1, 2), (0.125, 0.35, 1, 2), (0.125, 0.25, 0.5, 1, 2, 4)))
)
# The between-subject SD of the rate, in units of `scale`.
_SUBJECT_SD = 0.5
# Errors follow Student's t, which bounds the influence of a failed scan.
_DEGREES_OF_FREEDOM = 4
_IRLS_ITERATIONS = 3
# Cohort effects can bias a cross-sectional slope by a whole `scale`, whatever the sample size.
_TREND_BIAS_SD = 1.0
_MIN_TREND_SUBJECTS = 10


def compute_median_volumes(subjects: RecordsBySubject) -> np.ndarray:
    """Compute the median millilitres by label (256,) of the first visits, preferring those with no invalid region."""
    volumes = [visits[0].get_regional_volumes() for visits in subjects]
    valid_volumes = [baseline for baseline in volumes if not baseline.invalid_regions]
    return np.median([baseline.ml_by_label for baseline in valid_volumes or volumes], axis=0)


def fit_rates_with_prior(subjects: RecordsBySubject, prior: RateTable, median_ml: np.ndarray) -> RateTable:
    """Update `prior` by the follow-ups of `subjects` and, weakly, by the cross-sectional trend of the unimpaired."""
    diagnoses = [name for name in DIAGNOSES if name in prior.diagnoses]
    pairs = [pair for pair in list_longest_follow_up_pairs(subjects) if pair[0].diagnosis in diagnoses]
    unimpaired = [visits[0] for visits in subjects if visits[0].diagnosis in {*UNIMPAIRED_DIAGNOSES} & {*diagnoses}]
    prior_rates = {
        name: [prior.compute_yearly_changes(median_ml, age, name) for age in _KNOT_AGES] for name in diagnoses
    }
    rows: dict[str, dict[str, Rate]] = {name: {} for name in diagnoses}
    for region in _list_regions(median_ml):
        model = _RegionModel(region, {name: [rates[region] for rates in prior_rates[name]] for name in diagnoses})
        coefficients = _compute_posterior_mean(model.observe_follow_ups(pairs), model.observe_trend(unimpaired))
        for name in diagnoses:
            low, high = prior.get_age_range(name)
            ages = np.unique([low, *(age for age in _KNOT_AGES if low < age < high), high])
            rates = model.interpolate_prior(ages, name) + model.build_design(ages, name) @ coefficients
            sd = (prior.get_relative_sd(region, name) or 0) * abs(np.interp(REFERENCE_AGE, ages, rates))
            row = prior.get_rate(region, name)
            source = f"Moved by the training cohort from the starting rate. {row.source if row else ''}".strip()
            rows[name][region] = _build_rate(ages, rates, round(100 * sd, 2) or None, source)
    return RateTable(rows, is_fitted=bool(pairs))


def fit_rates_without_prior(subjects: RecordsBySubject, diagnoses: Sequence[str], median_ml: np.ndarray) -> RateTable:
    """Fit the logistic regional regressors to `subjects`, and tabulate their rates over the subjects' ages."""
    regions = _list_regions(median_ml)
    curves = fit_logistic_curves(
        subjects,
        lambda record: get_region_volumes(record, regions, LONGITUDINAL),
        get_intracranial_ml,
        get_published_log_rates(regions),
    )
    visit_ages = [record.age for visits in subjects for record in visits]
    ages = np.unique(np.linspace(np.floor(min(visit_ages)), np.ceil(max(visit_ages)), len(_KNOT_AGES)).round())
    is_longitudinal = has_follow_ups(subjects)
    source = "Fitted to the cohort's follow-ups." if is_longitudinal else "Fitted across the cohort's people."
    rows = {}
    for name in diagnoses:
        rates = curves.compute_log_ratio(ages - 0.5, ages + 0.5, name)
        rows[name] = {region: _build_rate(ages, rates[:, index], None, source) for index, region in enumerate(regions)}
    return RateTable(rows, is_fitted=is_longitudinal)


def _list_regions(median_ml: np.ndarray) -> list[str]:
    """List the published table's regions that the cohort has. Data of format 1 has no substructures."""
    regions = load_published_rates().rows[HEALTHY_DIAGNOSIS]
    return [region for region in regions if median_ml[list(REGION_LABELS[region])].any()]


def _build_rate(ages: np.ndarray, log_rates: np.ndarray, sd: float | None, source: str) -> Rate:
    percents = np.clip(100 * np.expm1(log_rates), -MAX_PERCENT, MAX_PERCENT).round(3) + 0.0
    return Rate(ages.tolist(), percents.tolist(), sd, source)


@dataclass(frozen=True)
class _Observation:
    """`residual`, the observed value minus the prior's, is `terms @ coefficients` plus two independent errors."""

    terms: np.ndarray
    residual: float
    subject_sd: float
    measurement_sd: float


@dataclass(frozen=True)
class _RegionModel:
    """One region's linear model. `prior_rates[diagnosis]` is the yearly change of log volume at `_KNOT_AGES`."""

    region: str
    prior_rates: dict[str, list[float]]

    def interpolate_prior(self, ages: np.ndarray, diagnosis: str) -> np.ndarray:
        return np.interp(ages, _KNOT_AGES, self.prior_rates[diagnosis])

    def build_design(self, ages: np.ndarray, diagnosis: str) -> np.ndarray:
        """Build the design matrix (age, term) of the rate."""
        scale = np.hypot(self.interpolate_prior(ages, diagnosis), _MIN_SCALE)
        clipped_ages = np.clip(ages, REFERENCE_AGE - _SLOPE_YEARS, REFERENCE_AGE + _SLOPE_YEARS)
        linear_basis = np.column_stack([np.ones_like(ages), (clipped_ages - REFERENCE_AGE) / _SLOPE_YEARS])
        prior = self.interpolate_prior(clipped_ages, diagnosis)
        age_term = (self.interpolate_prior(np.array([REFERENCE_AGE]), diagnosis) - prior) / np.hypot(prior, _MIN_SCALE)
        linear_terms = np.kron([1, *(name == diagnosis for name in DIAGNOSES)], linear_basis)
        return scale[:, None] * np.column_stack([linear_terms, age_term])

    def integrate_terms(self, age: float, end_age: float, diagnosis: str) -> tuple[float, np.ndarray]:
        """Integrate the prior rate and each term from `age` to `end_age`, by the midpoint rule on eight intervals."""
        ages = np.linspace(age, end_age, 17)[1::2]
        years = end_age - age
        mean_rate = float(self.interpolate_prior(ages, diagnosis).mean())
        return years * mean_rate, years * self.build_design(ages, diagnosis).mean(axis=0)

    def observe_follow_ups(self, pairs: Sequence[tuple[Record, Record]]) -> list[_Observation]:
        observations = []
        for baseline, later in pairs:
            baseline_ml, later_ml = (
                record.get_regional_volumes(LONGITUDINAL).get_valid_ml(self.region) for record in (baseline, later)
            )
            if baseline_ml > 0 and later_ml > 0:
                expected, terms = self.integrate_terms(baseline.age, later.age, baseline.diagnosis)
                residual = float(np.log(later_ml / baseline_ml)) - expected
                measurement_sd = estimate_measurement_sd(baseline_ml)
                observations.append(_Observation(terms, residual, _SUBJECT_SD * terms[0], measurement_sd))
        return observations

    def observe_trend(self, records: Sequence[Record]) -> list[_Observation]:
        """Return the cross-sectional slope of the region's intracranial fraction as one observation, if it is known."""
        fractions = [compute_intracranial_fractions(record, [self.region]).item() for record in records]
        records = [record for record, fraction in zip(records, fractions, strict=True) if fraction > 0]
        if len(records) < _MIN_TREND_SUBJECTS or len({record.age for record in records}) < 3:
            return []
        diagnosis = records[0].diagnosis if len({record.diagnosis for record in records}) == 1 else HEALTHY_DIAGNOSIS
        integrals = (self.integrate_terms(REFERENCE_AGE, record.age, diagnosis) for record in records)
        expected, terms = map(np.array, zip(*integrals, strict=True))
        trend = stats.linregress(terms[:, 0], np.log([fraction for fraction in fractions if fraction > 0]) - expected)
        return [_Observation(np.polyfit(terms[:, 0], terms, 1)[0], trend.slope, _TREND_BIAS_SD, trend.stderr)]


def _compute_posterior_mean(follow_ups: Sequence[_Observation], trend: Sequence[_Observation]) -> np.ndarray:
    """Compute the coefficients (term,) by Bayesian model averaging over `_HYPERPARAMETER_GRID`.

    Each grid point's posterior mode under Student's t errors is found by IRLS, and its marginal likelihood by Laplace's
    approximation.
    """
    observations = [*follow_ups, *trend]
    if not observations:
        return np.zeros(len(_PRIOR_SDS))
    # A trend alone does not identify the hyperparameters.
    factors = _HYPERPARAMETER_GRID if follow_ups else np.ones((1, 4))
    intercept_factors, prior_factors, subject_factors, measurement_factors = factors.T[..., None]
    is_follow_up = np.arange(len(observations)) < len(follow_ups)
    sds = np.hypot(
        np.where(is_follow_up, subject_factors, 1) * [observation.subject_sd for observation in observations],
        np.where(is_follow_up, measurement_factors, 1) * [observation.measurement_sd for observation in observations],
    )
    prior_sds = np.hstack([intercept_factors * _PRIOR_SDS[:1], prior_factors * _PRIOR_SDS[1:]])
    result = fit_irls(
        np.transpose([observation.terms for observation in observations]),
        np.array([observation.residual for observation in observations]),
        lambda residuals: (_DEGREES_OF_FREEDOM + 1) / (_DEGREES_OF_FREEDOM * sds**2 + residuals**2),
        initial_weights=sds**-2,
        iteration_count=_IRLS_ITERATIONS,
        penalty=np.eye(len(_PRIOR_SDS)) / prior_sds[:, None] ** 2,
    )
    log_likelihood = np.sum(stats.t.logpdf(result.residuals / sds, _DEGREES_OF_FREEDOM) - np.log(sds), axis=1)
    log_prior = stats.norm.logpdf(result.coefficients, scale=prior_sds).sum(axis=1)
    log_hyperprior = -np.sum(np.log(factors) ** 2, axis=1) / 2
    log_determinant = np.linalg.slogdet(result.normal_matrix)[1]
    return np.asarray(softmax(log_likelihood + log_prior + log_hyperprior - log_determinant / 2) @ result.coefficients)
