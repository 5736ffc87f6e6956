"""The progression models that multiply a population's rates by one rate factor for each subject."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from dani_tf.progression.model import PredictionLimits, ProgressionModel, Subject, VentricleMeasurement
from dani_tf.progression.prediction_intervals import (
    PUBLISHED_INTERVALS_NOTE,
    IntervalCalibration,
    compute_published_limits,
)
from dani_tf.progression.rate_table import RateTable
from dani_tf.progression.scenario import Scenario
from dani_tf.progression.subject_effects import RateFactorModel
from dani_tf.progression.volume_balance import compute_label_changes

# A plausible change of log ventricle volume lies between these multiples of the expected change,
_MIN_PLAUSIBLE_FACTOR, _MAX_PLAUSIBLE_FACTOR = 0.2, 8.0
# extended by these margins for measurement error and day-to-day fluctuation.
_LOWER_MARGIN, _UPPER_MARGIN = 0.05, 0.15
# A longer interval is far more often a mistyped age than a follow-up on the same scanner.
_MAX_HISTORY_YEARS = 20


@dataclass(frozen=True, eq=False)
class RateFactorProgression(ProgressionModel):
    """The subject effects and the prediction intervals. A subclass supplies the population's rates."""

    rate_factor_model: RateFactorModel
    calibration: IntervalCalibration

    @abstractmethod
    def predict_ventricle_change(self, age: float, target_age: float, diagnosis: str) -> float:
        """Predict the population's mean change of log ventricle volume from `age` to `target_age`."""

    def filter_history(self, subject: Subject) -> tuple[Subject, list[str]]:
        """Registration measures the ventricles' change precisely, so an implausible one indicates an input error."""
        warnings = [self._explain_implausible_visit(visit, subject) for visit in subject.history]
        history = [visit for visit, warning in zip(subject.history, warnings, strict=True) if not warning]
        if history and not self.rate_factor_model.history_noise:
            warnings.append(
                "The training cohort could not show how far to trust earlier scans, so they were given a cautious "
                "weight."
            )
        return replace(subject, history=history), list(filter(None, warnings))

    def _explain_implausible_visit(self, visit: VentricleMeasurement, subject: Subject) -> str:
        """Return the warning that excludes `visit` from the history, or an empty string if it is plausible."""
        if subject.age - visit.age > _MAX_HISTORY_YEARS:
            return (
                f"The scan at age {visit.age:g} was left out of the history, as it is over {_MAX_HISTORY_YEARS} years "
                "before the latest. Check the ages."
            )
        expected = [
            max(self.predict_ventricle_change(visit.age, subject.age, diagnosis), 0)
            for diagnosis in (visit.diagnosis, subject.diagnosis)
        ]
        observed = -visit.log_volume
        lower_limit = _MIN_PLAUSIBLE_FACTOR * min(expected) - _LOWER_MARGIN
        if lower_limit <= observed <= _MAX_PLAUSIBLE_FACTOR * max(expected) + _UPPER_MARGIN:
            return ""
        return (
            f"The scan at age {visit.age:g} was left out of the history. Since then the ventricles have changed by "
            f"{np.expm1(observed):+.1%}, where {np.expm1(np.mean(expected)):+.1%} is typical. Check the ages, and "
            "the order of the scans."
        )

    def estimate_rate_factor(self, subject: Subject) -> float:
        return self.rate_factor_model.estimate_rate_factor(subject, self.predict_ventricle_change)

    def predict_limits(
        self, subject: Subject, target_age: float, scenario: Scenario, forecast_ml: Mapping[str, float]
    ) -> PredictionLimits:
        expected_change = self.predict_ventricle_change(subject.age, target_age, subject.diagnosis)
        return self.calibration.compute_limits(subject, target_age, scenario, expected_change)


@dataclass(frozen=True, eq=False)
class LogisticProgression(RateFactorProgression):
    """The progression of a model without a rate table: the logistic regressor of the ventricles, over `age_range`.

    It predicts the ventricles and the CSF that balances them. Such a model's forecast volumes come from its network.
    """

    age_range: tuple[float, float]

    def get_age_range(self, diagnosis: str) -> tuple[float, float]:
        return self.age_range

    def predict_ventricle_change(self, age: float, target_age: float, diagnosis: str) -> float:
        return self.rate_factor_model.compute_curve_change(age, target_age, diagnosis)

    def predict_log_changes(self, subject: Subject, target_age: float, scenario: Scenario) -> np.ndarray:
        intervals = scenario.split_interval(subject.age, target_age, subject.diagnosis)
        mean_change = sum(self.predict_ventricle_change(*interval) for interval in intervals)
        log_change = self.estimate_rate_factor(subject) * scenario.rate_factor * mean_change
        return compute_label_changes(subject.volumes.ml_by_label, {"ventricles": log_change}, strict=False)


@dataclass(frozen=True, eq=False)
class RateTableProgression(RateFactorProgression):
    """The progression of every region by `rate_table`. Without calibrated limits, it uses the table's `sd`."""

    rate_table: RateTable

    def get_age_range(self, diagnosis: str) -> tuple[float, float]:
        return self.rate_table.get_age_range(diagnosis)

    def predict_ventricle_change(self, age: float, target_age: float, diagnosis: str) -> float:
        return self.rate_table.compute_ventricle_change(age, target_age, diagnosis)

    def predict_log_changes(self, subject: Subject, target_age: float, scenario: Scenario) -> np.ndarray:
        intervals = scenario.split_interval(subject.age, target_age, subject.diagnosis)
        rate_factor = self.estimate_rate_factor(subject) * scenario.rate_factor
        return self.rate_table.compute_log_changes(subject.volumes.ml_by_label, intervals, rate_factor)

    def predict_limits(
        self, subject: Subject, target_age: float, scenario: Scenario, forecast_ml: Mapping[str, float]
    ) -> PredictionLimits:
        calibrated_limits = super().predict_limits(subject, target_age, scenario, forecast_ml)
        if not calibrated_limits.note:
            return calibrated_limits
        diagnosis = scenario.get_diagnosis(target_age, subject.diagnosis)
        baseline_ml = subject.volumes.to_dict(forecast_ml)
        log_limits = compute_published_limits(self.rate_table, diagnosis, baseline_ml, forecast_ml)
        return PredictionLimits(log_limits, PUBLISHED_INTERVALS_NOTE) if log_limits else calibrated_limits
