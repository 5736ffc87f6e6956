"""90% prediction intervals of forecast volumes: calibrated on follow-ups, or from the published between-subject SD.

The calibration is split conformal prediction on validation subjects (Lei et al. 2018). The error of log volume is
normalised by sqrt(1 + (slope * c)^2), where c is the expected change of log ventricle volume: a constant measurement
error, and a term that grows with the horizon and the diagnosis.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dani_tf.progression.model import PredictionLimits, Subject
from dani_tf.progression.rate_table import RateTable
from dani_tf.progression.scenario import Scenario
from data_tools.anatomy.regional_volumes import COHORT_LABELS, CROSS_SECTIONAL

COVERAGE = 0.9
Z_90 = 1.645
MIN_CALIBRATION_SUBJECTS = 20
PUBLISHED_INTERVALS_NOTE = (
    "The 90% intervals come from the published spread between people. They were not calibrated on follow-ups."
)
_SLOPE_GRID = np.geomspace(2, 200, 25)
# The SD of the measured change of log brain volume. Cover et al. 2011 give the SD of rates over one year, and Sluimer
# et al. 2008 over nearly two. With the second as the between-subject SD, this is the excess of the first.
_BRAIN_MEASUREMENT_SD = 0.008
_BRAIN_ML = 1150.0
# An assumed power law of that SD against volume. It gives 2.5% for one hippocampus.
_VOLUME_EXPONENT = 0.2


@dataclass(frozen=True)
class CalibrationResidual:
    """The errors of one forecast against its follow-up.

    Attributes:
        subject: The subject's id.
        diagnosis: The baseline diagnosis.
        years: The interval from the baseline to the follow-up.
        expected_change: The population's mean change of log ventricle volume in that interval.
        source: The source of the volumes: `CROSS_SECTIONAL` or `COHORT_LABELS`.
        has_history: Whether the forecast used earlier visits.
        errors: By region, log(observed volume / forecast volume).
        limits: The prediction limits that the model gave.
    """

    subject: str
    diagnosis: str
    years: float
    expected_change: float
    source: str
    has_history: bool
    errors: Mapping[str, float]
    limits: PredictionLimits


@dataclass(frozen=True)
class ConformalTable:
    """Limits calibrated on `subject_count` subjects, for horizons of 0 to `max_years`.

    `regions` has each region's slope, and the lower and upper quantile of its normalised error.
    """

    subject_count: int
    max_years: float
    regions: Mapping[str, Sequence[float]]

    def to_json(self) -> dict[str, Any]:
        return {"people": self.subject_count, "years": self.max_years, "regions": self.regions}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        return cls(content["people"], content["years"], content["regions"])


def format_table_key(source: str, has_history: bool) -> str:
    """Return the key under which a model stores the `ConformalTable` of such forecasts."""
    return f"{source}/{'history' if has_history else 'single'}"


def fit_conformal_table(residuals: Sequence[CalibrationResidual]) -> ConformalTable | None:
    """Fit the limits of each region, with equal weight for each subject. Return None for too few subjects."""
    if (subject_count := _count_subjects(residuals)) < MIN_CALIBRATION_SUBJECTS:
        return None
    regions = {}
    for region in sorted({region for residual in residuals for region in residual.errors}):
        region_residuals = [residual for residual in residuals if region in residual.errors]
        if _count_subjects(region_residuals) >= MIN_CALIBRATION_SUBJECTS:
            regions[region] = _fit_region(region_residuals, region)
    horizons = [residual.years for residual in residuals]
    max_years = np.quantile(horizons, 0.95, weights=_compute_weights(residuals), method="inverted_cdf")
    return ConformalTable(subject_count, float(np.ceil(max_years * 2) / 2), regions)


def _count_subjects(residuals: Sequence[CalibrationResidual]) -> int:
    return len({residual.subject for residual in residuals})


def _compute_weights(residuals: Sequence[CalibrationResidual]) -> np.ndarray:
    """Return weights that sum to 1 over each subject's residuals."""
    subjects = [residual.subject for residual in residuals]
    _, subject_indices, counts = np.unique(subjects, return_inverse=True, return_counts=True)
    return 1 / counts[subject_indices]


def _fit_region(residuals: Sequence[CalibrationResidual], region: str) -> list[float]:
    weights = _compute_weights(residuals)
    scales = np.hypot(1, _SLOPE_GRID[:, None] * [residual.expected_change for residual in residuals])
    scores = np.array([residual.errors[region] for residual in residuals]) / scales
    # The maximum-likelihood slope under Laplace errors.
    slope_index = np.argmin(np.log(np.abs(scores) @ weights + 1e-12) + np.log(scales) @ weights / weights.sum())
    # The quantile has the finite-sample correction of conformal prediction.
    quantile = min((1 + COVERAGE) / 2 * (1 + 1 / weights.sum()), 1)
    low, high = np.quantile(scores[slope_index], [1 - quantile, quantile], weights=weights, method="inverted_cdf")
    return [float(_SLOPE_GRID[slope_index]), min(float(low), 0), max(float(high), 0)]


@dataclass(frozen=True)
class IntervalCalibration:
    """A model's conformal tables, and the conditions under which they apply.

    Attributes:
        tables: By `format_table_key`.
        uses_cohort_labels: Whether volumes of a cohort's labels have separate tables, or use those of dani's labels.
        uncalibrated_reason: Why the model could not be calibrated at all, if so.
    """

    tables: Mapping[str, ConformalTable]
    uses_cohort_labels: bool
    uncalibrated_reason: str

    def compute_limits(
        self, subject: Subject, target_age: float, scenario: Scenario, expected_change: float
    ) -> PredictionLimits:
        """Compute the calibrated limits, for a mean change of log ventricle volume of `expected_change`."""
        if scenario.name:
            return PredictionLimits({}, "A what-if was never observed, so it has no calibrated interval.")
        source = subject.volumes.source if self.uses_cohort_labels else CROSS_SECTIONAL
        # Without a table for forecasts with history, the wider limits of a single scan apply.
        has_history = bool(subject.history) and format_table_key(source, True) in self.tables
        if reason := self.explain_missing_limits(source, has_history, round(target_age - subject.age, 6)):
            return PredictionLimits({}, reason)
        regions = self.tables[format_table_key(source, has_history)].regions.items()
        return PredictionLimits(
            {region: np.hypot(1, slope * expected_change) * np.array(limits) for region, (slope, *limits) in regions}
        )

    def explain_missing_limits(self, source: str = CROSS_SECTIONAL, has_history: bool = False, years: float = 0) -> str:
        """Return why such a forecast has no calibrated limits, or an empty string if it has them."""
        if self.uncalibrated_reason:
            return self.uncalibrated_reason
        table = self.tables.get(format_table_key(source, has_history))
        if table is None:
            qualifier = " and labels of their own" if source == COHORT_LABELS else ""
            return (
                f"The model had fewer than {MIN_CALIBRATION_SUBJECTS} validation people with follow-ups{qualifier} "
                "to calibrate on."
            )
        if not 0 <= years <= table.max_years:
            return f"The model's intervals are calibrated for 0 to {table.max_years:g} years ahead only."
        return ""


def estimate_measurement_sd(volume_ml: float) -> float:
    """Estimate the SD of the change of log volume between two scans of an unchanged region of `volume_ml`."""
    return float(_BRAIN_MEASUREMENT_SD * (_BRAIN_ML / volume_ml) ** _VOLUME_EXPONENT)


def compute_published_limits(
    rate_table: RateTable,
    diagnosis: str,
    baseline_ml: Mapping[str, float],
    forecast_ml: Mapping[str, float],
    measurement_sds: Mapping[str, float] | None = None,
) -> dict[str, np.ndarray]:
    """Compute the limits (2,) of log(observed / forecast) for each region that has an SD in `rate_table`.

    The between-subject and the measurement error are added in quadrature. `measurement_sds` are those of a measured
    pair of scans, by region. They default to `estimate_measurement_sd`.
    """
    limits = {}
    for region, volume_ml in forecast_ml.items():
        relative_sd = rate_table.get_relative_sd(region, diagnosis)
        if relative_sd is None or not (volume_ml > 0 and baseline_ml.get(region, 0) > 0):
            continue
        deviations = _compute_subject_deviations(np.log(volume_ml / baseline_ml[region]), Z_90 * relative_sd)
        measurement_sd = measurement_sds[region] if measurement_sds else estimate_measurement_sd(volume_ml)
        limits[region] = np.hypot(deviations, Z_90 * measurement_sd) * [-1, 1]
    return limits


def _compute_subject_deviations(log_change: float, half_width: float) -> np.ndarray:
    """Compute the distances (2,) below and above `log_change` for rate factors of 1 -+ `half_width`, clipped at 0."""
    rate_factors = np.array([max(1 - half_width, 0), 1 + half_width])
    # CSF gains the volume that tissue loses, so a gain is linear in the rate factor, where a loss is log-linear.
    log_changes = np.log1p(rate_factors * np.expm1(log_change)) if log_change > 0 else rate_factors * log_change
    return np.abs(np.sort(log_changes) - log_change)
