"""The interface of a progression model: a subject and a target age give log volume changes and their uncertainty."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dani_tf.progression.scenario import Scenario
from data_tools.anatomy.regional_volumes import RegionalVolumes


class VentricleMeasurement(NamedTuple):
    """The log volume of the ventricles at one visit, up to a constant that is common to the subject's visits."""

    age: float
    diagnosis: str
    log_volume: float


@dataclass(frozen=True, eq=False)
class Subject:
    """A subject at the baseline of a forecast.

    Attributes:
        volumes: The baseline volumes.
        age: The baseline age, in years.
        diagnosis: The baseline diagnosis.
        covariates: Values by lower-case column name.
        history: The earlier visits, earliest first. Each `log_volume` is relative to the baseline.
    """

    volumes: RegionalVolumes
    age: float
    diagnosis: str
    covariates: Mapping[str, str] = field(default_factory=dict)
    history: Sequence[VentricleMeasurement] = ()

    @property
    def measurements(self) -> list[VentricleMeasurement]:
        """`history`, followed by the baseline."""
        return [*self.history, VentricleMeasurement(self.age, self.diagnosis, 0.0)]


@dataclass(frozen=True)
class PredictionLimits:
    """The 90% prediction limits of a forecast.

    Attributes:
        log_limits: By region, the lower and upper limit (2,) of log(observed volume / forecast volume).
        note: The reason if `log_limits` is empty, or their provenance if they are not calibrated.
    """

    log_limits: Mapping[str, np.ndarray]
    note: str = ""


class ProgressionModel(ABC):
    """Predicts how much a subject's regional volumes change. It needs no image."""

    @abstractmethod
    def get_age_range(self, diagnosis: str) -> tuple[float, float]:
        """Return the lowest and the highest age, in years, at which the model has rates for `diagnosis`."""

    @abstractmethod
    def filter_history(self, subject: Subject) -> tuple[Subject, list[str]]:
        """Return `subject` without the implausible visits of its history, and the warnings about that history."""

    @abstractmethod
    def estimate_rate_factor(self, subject: Subject) -> float:
        """Estimate the ratio of the subject's rate of change to the mean for that age and diagnosis."""

    @abstractmethod
    def predict_log_changes(self, subject: Subject, target_age: float, scenario: Scenario) -> np.ndarray:
        """Predict log(volume at `target_age` / baseline volume) for each label, as an array (256,)."""

    @abstractmethod
    def predict_limits(
        self, subject: Subject, target_age: float, scenario: Scenario, forecast_ml: Mapping[str, float]
    ) -> PredictionLimits:
        """Predict the limits of `forecast_ml`, the subject's regional volumes at `target_age` under `scenario`."""
