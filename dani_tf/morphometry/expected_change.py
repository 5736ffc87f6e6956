"""The change between two visits that the published rates predict."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dani_tf.morphometry.regional_change import RegionalChange
from dani_tf.progression.prediction_intervals import compute_published_limits
from dani_tf.progression.rate_file import load_published_rates
from data_tools.anatomy.regional_volumes import RegionalVolumes
from data_tools.cohort.cohort import MAX_AGE_YEARS
from data_tools.cohort.values import parse_age, parse_diagnosis
from data_tools.errors import require

# The rates are extrapolated this far beyond their published age range.
_AGE_MARGIN_YEARS = 5


@dataclass(frozen=True)
class FollowUp:
    """The optional clinical data of a pair of visits.

    Attributes:
        age: At the first visit, in years.
        years: From the first visit to the second.
        diagnosis: At the first visit.
    """

    age: float | None = None
    years: float | None = None
    diagnosis: str | None = None

    @classmethod
    def from_arguments(cls, age: float | str | None, years: float | str | None, diagnosis: str | None) -> Self:
        """Parse and validate the user's arguments."""
        follow_up = cls(
            None if age is None else parse_age(age),
            None if years is None else parse_age(years, "time between the visits"),
            None if diagnosis is None else parse_diagnosis(diagnosis),
        )
        require(
            (follow_up.age or 0) + (follow_up.years or 0) <= MAX_AGE_YEARS,
            f"--age and --years add up to over {MAX_AGE_YEARS:g}. --years is the time between the visits, in years. "
            f"Received: --age={age}, --years={years}.",
        )
        return follow_up

    def to_json(self) -> dict[str, Any]:
        """Return the columns of `change.csv`, which are also part of a pair's cache key."""
        return {"age": self.age, "years": self.years, "diagnosis": self.diagnosis}

    @property
    def missing_expectation_reason(self) -> str:
        """A sentence that tells the user why there is no expected change. It is empty if there is one."""
        if self.age is None or not self.years or self.diagnosis is None:
            return "Give --age, --years and --diagnosis to see the expected change beside the measured one."
        min_age, max_age = load_published_rates().get_age_range(self.diagnosis)
        if not min_age - _AGE_MARGIN_YEARS <= self.age <= max_age + _AGE_MARGIN_YEARS:
            return f"There is no expected change: {self.diagnosis} has rates for ages {min_age:g} to {max_age:g}."
        return ""


@dataclass(frozen=True)
class ExpectedChange:
    """A region's typical change, and the 90% prediction interval of its measurement. All are in percent."""

    percent: float
    low: float
    high: float


def compute_expected_changes(
    follow_up: FollowUp, baseline: RegionalVolumes, measured: Mapping[str, RegionalChange]
) -> dict[str, ExpectedChange]:
    """Predict the change of each `measured` region from the `baseline` volumes, or of none if `follow_up` lacks data.

    The interval combines the published between-subject variance with this pair's measurement error.
    """
    age, years, diagnosis = follow_up.age, follow_up.years, follow_up.diagnosis
    if follow_up.missing_expectation_reason or age is None or years is None or diagnosis is None:
        return {}
    rates = load_published_rates()
    label_log_changes = rates.compute_log_changes(baseline.ml_by_label, [(age, age + years, diagnosis)])
    log_changes = baseline.compute_log_changes(baseline.scale_labels(np.exp(label_log_changes)))
    before_ml = {region: change.ml for region, change in measured.items() if region in log_changes}
    after_ml = {region: ml * np.exp(log_changes[region]) for region, ml in before_ml.items()}
    sds = {region: change.sd for region, change in measured.items()}
    return {
        region: ExpectedChange(*(100 * np.expm1(log_changes[region] + np.array([0, *limits]))).tolist())
        for region, limits in compute_published_limits(rates, diagnosis, before_ml, after_ml, sds).items()
    }
