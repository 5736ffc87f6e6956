"""A subject's rate factor: the ratio of their rate of change to the mean for their age and diagnosis.

Covariates give a prior estimate. The factor that earlier visits show is shrunk towards it.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from dani_tf.progression.logistic_regressors import LogisticCurves, fit_logistic_curves
from dani_tf.progression.model import Subject, VentricleMeasurement
from dani_tf.progression.rate_file import get_published_log_rates
from dani_tf.progression.rate_table import RateTable
from dani_tf.progression.records import RecordsBySubject, get_intracranial_ml, get_ventricle_ml, has_follow_ups
from data_tools.cohort.values import try_parse_number
from data_tools.dataset.manifest import list_longest_follow_up_pairs
from data_tools.errors import DaniError, require

# Maps (age, target age, diagnosis) to the population's mean change of log ventricle volume.
type VentriclePredictor = Callable[[float, float, str], float]

RATE_FACTOR_RANGE = (0.1, 4.0)
# Measurement error gives observed factors a wider range than true ones.
_OBSERVED_FACTOR_RANGE = (-2.0, 6.0)
# Below this yearly change of log ventricle volume, a multiple of it is ill-conditioned.
_MIN_VENTRICLE_RATE = 0.002
MIN_HISTORY_SUBJECTS = 10
# For a cohort too small to fit `history_noise`: a visit four years earlier gets a weight of 1/2.
DEFAULT_HISTORY_NOISE = 16.0
# The lower bound limits the weight of a visit three months earlier to 1/9.
_NOISE_GRID = np.geomspace(0.5, 4096, 27)
_GAIN_GRID = np.geomspace(0.7, 1.7, 19)
# The largest noise whose error is within this many standard errors of the minimum is selected.
_STANDARD_ERROR_TOLERANCE = 0.5
# In the covariate regression, a pair of visits this many years apart has a weight of 1/2.
_HALF_WEIGHT_YEARS = 2
_MIN_SUBJECTS_PER_LEVEL = 3
_MAX_COVARIATE_Z_SCORE = 4


@dataclass(frozen=True)
class HistoryTrial:
    """A forecast for a `subject` with a history, and its follow-up. The changes are of log ventricle volume."""

    subject: Subject
    expected_change: float
    observed_change: float


@dataclass(frozen=True, eq=False)
class RateFactorModel:
    """Estimates a subject's rate factor from covariates and history.

    Attributes:
        ventricle_curve: The logistic regressor of the training cohort's ventricles.
        history_noise: k in the weight T^2 / (T^2 + k) of T years of history, or None if it could not be fitted.
        history_gain: A factor that corrects the bias of the observed rate factor.
        covariate_terms: A dictionary, as stored, for each numeric covariate or level of a categorical one. Its `effect`
            is the change of the rate factor for each standard deviation.
    """

    ventricle_curve: LogisticCurves
    history_noise: float | None = None
    history_gain: float = 1.0
    covariate_terms: Sequence[dict[str, Any]] = ()

    @property
    def covariates(self) -> list[str]:
        return list(dict.fromkeys(term["column"] for term in self.covariate_terms))

    def compute_curve_change(self, age: float, target_age: float, diagnosis: str) -> float:
        """Compute the change of log ventricle volume along `ventricle_curve`."""
        return self.ventricle_curve.compute_log_ratio(age, target_age, diagnosis).item()

    def compute_prior_factor(self, covariates: Mapping[str, str]) -> float:
        """Compute the rate factor from `covariates` alone. A missing covariate has no effect."""
        effect = sum(term["effect"] * _compute_z_score(term, covariates) for term in self.covariate_terms)
        return float(np.clip(1 + effect, *RATE_FACTOR_RANGE))

    def estimate_rate_factor(self, subject: Subject, predict_change: VentriclePredictor) -> float:
        """Estimate the rate factor from the subject's covariates and history."""
        noise = self.history_noise or DEFAULT_HISTORY_NOISE
        return float(self._shrink_observed_factor(subject, predict_change, self.history_gain, noise))

    def _shrink_observed_factor(
        self, subject: Subject, predict_change: VentriclePredictor, gain: float | np.ndarray, noise: float | np.ndarray
    ) -> np.ndarray:
        prior = self.compute_prior_factor(subject.covariates)
        observed, squared_years = _regress_rate_factor(subject.measurements, predict_change)
        difference = np.minimum(gain * observed, RATE_FACTOR_RANGE[1]) - prior
        return np.clip(prior + difference * squared_years / (squared_years + noise), *RATE_FACTOR_RANGE)

    @classmethod
    def fit(cls, subjects: RecordsBySubject, covariates: Sequence[str], rate_table: RateTable | None = None) -> Self:
        """Fit the curve, and the effects of `covariates` relative to `rate_table` or else to the curve."""
        model = cls(
            fit_logistic_curves(
                subjects,
                lambda record: np.array([get_ventricle_ml(record)]),
                get_intracranial_ml,
                get_published_log_rates(["ventricles"]),
            )
        )
        if not covariates:
            return model
        predict_change = rate_table.compute_ventricle_change if rate_table else model.compute_curve_change
        return replace(model, covariate_terms=_fit_covariate_terms(subjects, covariates, predict_change))

    def fit_history_weight(
        self, trials_by_subject: Sequence[Sequence[HistoryTrial]], predict_change: VentriclePredictor
    ) -> Self:
        """Fit `history_gain` and `history_noise` by a grid search for the least mean absolute forecast error."""

        def compute_errors(trial: HistoryTrial) -> np.ndarray:
            factors = self._shrink_observed_factor(trial.subject, predict_change, _GAIN_GRID[:, None], _NOISE_GRID)
            return np.abs(factors * trial.expected_change - trial.observed_change)

        errors = np.array([np.mean(list(map(compute_errors, trials)), 0) for trials in trials_by_subject if trials])
        if len(errors) < MIN_HISTORY_SUBJECTS:
            return self
        gain_index, noise_index = np.unravel_index(errors.mean(axis=0).argmin(), errors.shape[1:])
        excess = errors[:, gain_index] - errors[:, gain_index, [noise_index]]
        is_tolerated = excess.mean(axis=0) <= _STANDARD_ERROR_TOLERANCE * excess.std(axis=0) / np.sqrt(len(errors))
        noise = float(_NOISE_GRID[is_tolerated].max())
        return replace(self, history_noise=noise, history_gain=float(_GAIN_GRID[gain_index]))

    def to_json(self) -> dict[str, Any]:
        return {
            "curve": self.ventricle_curve.to_json(),
            "noise": self.history_noise,
            "gain": self.history_gain,
            "terms": self.covariate_terms,
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        return cls(LogisticCurves.from_json(content["curve"]), content["noise"], content["gain"], content["terms"])


def _regress_rate_factor(
    visits: Sequence[VentricleMeasurement], predict_change: VentriclePredictor
) -> tuple[float, float]:
    """Regress the log ventricle volumes of `visits`, earliest first, on their expected values by least squares.

    Returns the slope, and the squared interval in years of a single pair of visits with the same precision.
    """
    if len(visits) < 2 or visits[0].age == visits[-1].age:
        return 1.0, 0.0
    ages, log_volumes = np.array([(visit.age, visit.log_volume) for visit in visits]).T
    # A change of diagnosis is assumed to occur half way between two visits.
    steps = [
        sum(predict_change(earlier.age, later.age, visit.diagnosis) for visit in (earlier, later)) / 2
        for earlier, later in pairwise(visits)
    ]
    expected = np.cumsum([0, *steps])
    expected -= expected.mean()
    squared_years = 2 * float(np.sum((ages - ages.mean()) ** 2))
    if 2 * expected @ expected < _MIN_VENTRICLE_RATE**2 * squared_years:
        return 1.0, 0.0
    return float(np.clip(expected @ log_volumes / (expected @ expected), *_OBSERVED_FACTOR_RANGE)), squared_years


def _fit_covariate_terms(
    subjects: RecordsBySubject, covariates: Sequence[str], predict_change: VentriclePredictor
) -> list[dict[str, Any]]:
    """Regress the observed rate factors on `covariates`, with automatic relevance determination (Tipping 2001)."""
    from sklearn.linear_model import ARDRegression  # Slow to import, and not needed to simulate.

    rows = [visits[0].covariates for visits in subjects]
    terms = [term for name in covariates for term in _build_terms(name.strip().lower(), rows)]
    require(
        has_follow_ups(subjects),
        "--covariates needs follow-ups, as their effect on the pace is estimated from each subject's own change.",
    )
    observations = []
    features = []
    for pair in list_longest_follow_up_pairs(subjects):
        if all(get_ventricle_ml(record) > 0 for record in pair):
            visits = [VentricleMeasurement(r.age, r.diagnosis, np.log(get_ventricle_ml(r))) for r in pair]
            observations.append(_regress_rate_factor(visits, predict_change))
            features.append([_compute_z_score(term, pair[0].covariates) for term in terms])
    rate_factors, squared_years = np.array(observations).T
    weights = np.sqrt(squared_years / (squared_years + _HALF_WEIGHT_YEARS**2))
    deviations = rate_factors - np.average(rate_factors, weights=weights**2 + 1e-9)
    regression = ARDRegression(fit_intercept=False).fit(features * weights[:, None], deviations * weights)
    return [term | {"effect": float(effect)} for term, effect in zip(terms, regression.coef_, strict=True)]


def _build_terms(column: str, rows: Sequence[Mapping[str, str]]) -> list[dict[str, Any]]:
    """Build one term for a numeric `column`, or an indicator for each level that at least three subjects have."""
    values = [row[column] for row in rows if column in row]
    names = ", ".join(sorted({name for row in rows for name in row})) or "none"
    require(values, f"No training subject has a value for the covariate {column!r}. The cohort's covariates: {names}.")
    numbers = [number for value in values if (number := try_parse_number(value)) is not None]
    if len(numbers) > len(values) / 2:
        return [{"column": column, "mean": float(np.mean(numbers)), "sd": float(np.std(numbers)) or 1.0}]
    counts = Counter(value.casefold() for value in values)
    fractions = {level: count / len(values) for level, count in counts.items() if count >= _MIN_SUBJECTS_PER_LEVEL}
    require(fractions, f"The covariate {column!r} is neither numeric nor has a level that three subjects share.")
    return [
        {
            "column": column,
            "level": level,
            "levels": list(fractions),
            "mean": fraction,
            "sd": (fraction * (1 - fraction)) ** 0.5 or 1.0,
        }
        for level, fraction in fractions.items()
    ]


def _compute_z_score(term: Mapping[str, Any], covariates: Mapping[str, str]) -> float:
    """Standardise and clip the covariate of `term`. A missing value or an unknown level gives 0."""
    text = covariates.get(term["column"])
    if text is None or ("level" in term and text.casefold() not in term["levels"]):
        return 0.0
    value = float(text.casefold() == term["level"]) if "level" in term else try_parse_number(text)
    if value is None:
        raise DaniError(f"The covariate {term['column']} must be a number or empty. Received: {text!r}.")
    return float(np.clip((value - term["mean"]) / term["sd"], -_MAX_COVARIATE_Z_SCORE, _MAX_COVARIATE_Z_SCORE))
