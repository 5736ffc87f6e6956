"""The logistic regional regressors: each region's size as a function of age and diagnosis.

log size = level[diagnosis] + amplitude[diagnosis] * sigmoid((age - midpoint) / width), which is bounded and monotone.
The midpoint and the width are found by a grid search, and the other coefficients by ridge regression under the
pseudo-Huber loss, with IRLS.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import expit

from dani_tf.progression.rate_table import REFERENCE_AGE
from dani_tf.progression.records import RecordsBySubject, find_imputed_diagnoses, has_follow_ups, sample_subjects
from data_tools.cohort.cohort import DIAGNOSES
from data_tools.dataset.manifest import Record, list_follow_up_pairs
from data_tools.imaging.regression import fit_irls

# Maps a record to the sizes (region,) of its regions.
type SizeFunction = Callable[[Record], np.ndarray]

_MAX_SUBJECTS = 1000
# The grid of (midpoint, width), in years. The data seldom identify them, so they have a Gaussian prior.
_SHAPE_GRID = np.array(list(itertools.product((50.0, 65.0, 80.0, 95.0), (12.0, 20.0, 35.0))))
_PRIOR_MIDPOINT = 75.0
_PRIOR_MIDPOINT_SD = 30.0
_PRIOR_WIDTH = 20.0
_PRIOR_LOG_WIDTH_SD = 0.5
# Over this interval, the between-subject variance of a change equals its measurement variance.
_EQUAL_VARIANCE_YEARS = 3.0
# The shrinkage of each diagnosis's amplitude towards the common one, as an equivalent number of subjects.
_LONGITUDINAL_SHRINKAGE = 0.3
_CROSS_SECTIONAL_SHRINKAGE = 10.0
# This ridge bounds the cross-sectional amplitude where a few subjects have nearly the same age.
_CROSS_SECTIONAL_RIDGE = 0.01
_MIN_RIDGE = 1e-9
_IRLS_ITERATIONS = 4
# The scale of the pseudo-Huber loss, as a fraction of the targets' standard deviation.
_LOSS_SCALE_FRACTION = 2 / 3


@dataclass(frozen=True, eq=False)
class LogisticCurves:
    """`midpoint` and `width` are (region,) in years. `amplitude` and `level` are (diagnosis, region).

    `spread` (region,) is the residual standard deviation of log size.
    """

    midpoint: np.ndarray
    width: np.ndarray
    amplitude: np.ndarray
    level: np.ndarray
    spread: np.ndarray

    def compute_log_size(self, age: float | np.ndarray, diagnosis: str) -> np.ndarray:
        """Evaluate the curves, as an array (*age.shape, region)."""
        row = DIAGNOSES.index(diagnosis)
        return self.level[row] + self.amplitude[row] * expit((np.asarray(age)[..., None] - self.midpoint) / self.width)

    def compute_log_ratio(self, age: float | np.ndarray, target_age: float | np.ndarray, diagnosis: str) -> np.ndarray:
        return self.compute_log_size(target_age, diagnosis) - self.compute_log_size(age, diagnosis)

    def to_json(self) -> dict[str, Any]:
        arrays = self.midpoint, self.width, self.amplitude, self.level, self.spread
        return {key: values.round(6).tolist() for key, values in zip(_JSON_KEYS, arrays, strict=True)}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        return cls(*(np.array(content[key]) for key in _JSON_KEYS))


_JSON_KEYS = ("midpoint", "width", "amplitude", "level", "spread")


def fit_logistic_curves(
    subjects: RecordsBySubject,
    get_sizes: SizeFunction,
    get_scale: Callable[[Record], float],
    published_rates: np.ndarray | None = None,
) -> LogisticCurves:
    """Fit the curves to pairs of visits if the cohort has enough of them, and otherwise cross-sectionally.

    Args:
        subjects: The cohort.
        get_sizes: Returns a record's sizes.
        get_scale: Returns the divisor of the sizes in a cross-sectional fit, such as the intracranial volume.
        published_rates: (diagnosis, region), yearly changes of log size at `REFERENCE_AGE`. They set the difference of
            each diagnosis of `find_imputed_diagnoses` from its reference.
    """
    if has_follow_ups(subjects):
        curves = _fit_longitudinal_curves(subjects, get_sizes)
    else:
        curves = fit_cross_sectional_curves(subjects, lambda record: get_sizes(record) / get_scale(record))
    if published_rates is None:
        return curves
    amplitude = curves.amplitude.copy()
    sigmoid = expit((REFERENCE_AGE - curves.midpoint) / curves.width)
    derivative = sigmoid * (1 - sigmoid) / curves.width
    for diagnoses in find_imputed_diagnoses(subjects).items():
        imputed, reference = map(DIAGNOSES.index, diagnoses)
        amplitude[imputed] = amplitude[reference] + (published_rates[imputed] - published_rates[reference]) / derivative
    return replace(curves, amplitude=amplitude)


def _fit_longitudinal_curves(subjects: RecordsBySubject, get_sizes: SizeFunction) -> LogisticCurves:
    rows, weights, changes = [], [], []
    for visits in sample_subjects(_MAX_SUBJECTS, [visits for visits in subjects if list_follow_up_pairs(visits)]):
        pairs = list_follow_up_pairs(visits)
        log_sizes = {record: _compute_log_sizes(get_sizes(record)) for record in visits}
        for earlier, later in pairs:
            rows.append((earlier.age, later.age, DIAGNOSES.index(earlier.diagnosis)))
            changes.append(log_sizes[later] - log_sizes[earlier])
            weights.append(1 / (1 + ((later.age - earlier.age) / _EQUAL_VARIANCE_YEARS) ** 2) / len(pairs) ** 0.5)
    start_ages, end_ages, diagnosis_indices = np.array(rows).T
    regressors = _evaluate_shapes(end_ages) - _evaluate_shapes(start_ages)
    return _fit_curves(regressors, diagnosis_indices, changes, np.array(weights), has_intercept=False)


def fit_cross_sectional_curves(subjects: RecordsBySubject, get_sizes: SizeFunction) -> LogisticCurves:
    """Fit the curves to each subject's first visit."""
    records = [visits[0] for visits in sample_subjects(_MAX_SUBJECTS, subjects)]
    ages, diagnosis_indices = np.array([(record.age, DIAGNOSES.index(record.diagnosis)) for record in records]).T
    log_sizes = [_compute_log_sizes(get_sizes(record)) for record in records]
    return _fit_curves(_evaluate_shapes(ages), diagnosis_indices, log_sizes, np.ones(len(ages)), has_intercept=True)


def _compute_log_sizes(sizes: np.ndarray) -> np.ndarray:
    """Return NaN for an absent region, which excludes it from the fit."""
    return np.log(np.where(sizes > 0, sizes, np.nan))


def _evaluate_shapes(ages: np.ndarray) -> np.ndarray:
    """Return the sigmoids (shape, row) of `_SHAPE_GRID` at `ages` (row,)."""
    return expit((ages - _SHAPE_GRID[:, :1]) / _SHAPE_GRID[:, 1:])


def _fit_curves(
    regressors: np.ndarray,
    diagnosis_indices: np.ndarray,
    log_sizes: Sequence[np.ndarray],
    weights: np.ndarray,
    *,
    has_intercept: bool,
) -> LogisticCurves:
    """Regress `log_sizes` (row, region) on each of `regressors` (shape, row), and select each region's best shape."""
    targets = np.transpose(log_sizes)
    valid_weights = np.isfinite(targets) * weights
    targets = np.nan_to_num(targets)
    total_weights = np.maximum(valid_weights.sum(axis=1, keepdims=True), 1e-9)

    def compute_mean(values: np.ndarray) -> np.ndarray:
        return (valid_weights * values).sum(axis=1, keepdims=True) / total_weights

    target_sds = np.sqrt(compute_mean((targets - has_intercept * compute_mean(targets)) ** 2))
    loss_scales = _LOSS_SCALE_FRACTION * target_sds + 1e-9
    # The amplitude and the level each have a common term, and a deviation for each diagnosis.
    indicators = np.vstack([np.ones(len(weights)), np.eye(len(DIAGNOSES))[:, diagnosis_indices.astype(int)]])
    ridge = _CROSS_SECTIONAL_RIDGE if has_intercept else _MIN_RIDGE
    shrinkage = _CROSS_SECTIONAL_SHRINKAGE if has_intercept else _LONGITUDINAL_SHRINKAGE
    estimates = []
    scores = []
    for regressor, (midpoint, width) in zip(regressors, _SHAPE_GRID, strict=True):
        mean = has_intercept * regressor.mean()
        deviation_ridge = shrinkage * np.mean(weights * (regressor - mean) ** 2) + ridge
        result = fit_irls(
            np.vstack([(regressor - mean) * indicators, has_intercept * indicators]),
            targets,
            lambda residuals: valid_weights / np.hypot(1, residuals / loss_scales),
            initial_weights=valid_weights,
            iteration_count=_IRLS_ITERATIONS,
            penalty=np.diag([ridge, *[deviation_ridge] * len(DIAGNOSES), _MIN_RIDGE, *[1.0] * len(DIAGNOSES)]),
        )
        amplitude, level = (part[0] + part[1:] for part in np.split(result.coefficients.T, 2))
        estimates.append((amplitude, level - mean * amplitude, np.sqrt(compute_mean(result.residuals**2))[:, 0]))
        prior_penalty = ((midpoint - _PRIOR_MIDPOINT) / _PRIOR_MIDPOINT_SD) ** 2
        prior_penalty += (np.log(width / _PRIOR_WIDTH) / _PRIOR_LOG_WIDTH_SD) ** 2
        scores.append(np.log((result.weights * result.residuals**2).sum(axis=1) + 1e-12) + prior_penalty / len(weights))
    best_shapes = np.argmin(scores, axis=0)
    midpoints, widths = _SHAPE_GRID[best_shapes].T
    return LogisticCurves(
        midpoints, widths, *(np.choose(best_shapes, values) for values in zip(*estimates, strict=True))
    )
