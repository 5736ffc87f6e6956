"""The rate table: each region's yearly volume change, by diagnosis and age."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dani_tf.progression.saturation import SaturatingVolumes
from dani_tf.progression.scenario import DiagnosisInterval
from dani_tf.progression.volume_balance import compute_label_changes, compute_region_changes
from data_tools.anatomy.csf import OUTER_CSF, SULCAL_CSF
from data_tools.errors import DaniError

HEALTHY_DIAGNOSIS = "CN"
# The age of a row's `sd`, near which most longitudinal studies lie. At other ages the SD is proportional to the rate.
REFERENCE_AGE = 75
# The lower bound on the denominator of a relative SD, in percent a year.
_MIN_PERCENT = 0.1
# The integration step, which is divided by a rate factor above 1.
_STEP_YEARS = 2.0
_CONSISTENCY_CHECK_YEARS = 1.0


@dataclass(frozen=True)
class Rate:
    """One row of a table: a region's yearly change under one diagnosis.

    Attributes:
        ages: The knots, in years, in ascending order.
        percent_per_year: The change at each knot. The log rate is linear between the knots, and constant beyond them.
        sd: The between-subject standard deviation at `REFERENCE_AGE`, in percent a year, or None if it is unknown.
        source: The provenance of the values.
    """

    ages: Sequence[float]
    percent_per_year: Sequence[float]
    sd: float | None = None
    source: str = ""

    def interpolate_log_rate(self, age: float | np.ndarray) -> np.ndarray:
        """Return the yearly change of log volume at `age`."""
        return np.asarray(np.interp(age, self.ages, np.log1p(np.divide(self.percent_per_year, 100))))

    def interpolate_percent(self, age: float) -> float:
        """Return the yearly change at `age`, in percent."""
        return float(100 * np.expm1(self.interpolate_log_rate(age)))

    @property
    def is_guess(self) -> bool:
        return "guess" in self.source.lower()

    def integrate_log_rate(self, age: float, target_age: float) -> float:
        """Return the change of log volume, by the trapezoidal rule, which is exact for a piecewise linear rate."""
        low, high = sorted((age, target_age))
        knots = np.clip([low, *self.ages, high], low, high)
        return float(np.sign(target_age - age) * np.trapezoid(self.interpolate_log_rate(knots), knots))

    def to_json(self) -> dict[str, Any]:
        return {"ages": self.ages, "percent_per_year": self.percent_per_year, "sd": self.sd, "source": self.source}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        return cls(content["ages"], content["percent_per_year"], content["sd"], content["source"])


@dataclass(frozen=True, eq=False)
class RateTable:
    """Rates by diagnosis and region.

    Attributes:
        rows: `rows[diagnosis][region]`, where a region is any key of `REGION_LABELS`.
        base_table: The table that supplies the regions without a row. A diagnosis that it lacks inherits those from
            `HEALTHY_DIAGNOSIS`.
        is_fitted: Whether the rates were fitted to follow-ups. The sulci then gain no more than the brain loses: each
            rate is fitted separately, so wide sulci could otherwise displace the brain towards the skull.
    """

    rows: Mapping[str, Mapping[str, Rate]]
    base_table: RateTable | None = None
    is_fitted: bool = False

    @property
    def diagnoses(self) -> list[str]:
        return list(dict.fromkeys([*(self.base_table.diagnoses if self.base_table else ()), *self.rows]))

    def get_rate(self, region: str, diagnosis: str) -> Rate | None:
        """Return the row of exactly this `region`, which may be inherited, or None."""
        return self.get_rows(diagnosis).get(region)

    def get_rows(self, diagnosis: str) -> dict[str, Rate]:
        """Return the rows of `diagnosis` by region, with those that it inherits."""
        rows = {}
        if fallback := self._find_fallback(diagnosis):
            table, fallback_diagnosis = fallback
            rows = table.get_rows(fallback_diagnosis)
        return rows | dict(self.rows.get(diagnosis, {}))

    def get_age_range(self, diagnosis: str) -> tuple[float, float]:
        """Return the range of the knots of `diagnosis`, including those of `base_table`."""
        ages = [age for rate in self.rows.get(diagnosis, {}).values() for age in rate.ages]
        if base := self.base_table:
            ages += base.get_age_range(diagnosis if diagnosis in base.diagnoses else base.diagnoses[0])
        return min(ages), max(ages)

    def get_relative_sd(self, region: str, diagnosis: str) -> float | None:
        """Return the between-subject SD divided by the rate: that of `region`, or else that of the whole brain."""
        for name in (region, region.removeprefix("left_").removeprefix("right_"), "total_brain"):
            rate = self.rows.get(diagnosis, {}).get(name)
            if rate and rate.sd is not None:
                return rate.sd / max(100 * abs(float(rate.interpolate_log_rate(REFERENCE_AGE))), _MIN_PERCENT)
        if fallback := self._find_fallback(diagnosis):
            table, fallback_diagnosis = fallback
            return table.get_relative_sd(region, fallback_diagnosis)
        return None

    def compute_ventricle_change(self, age: float, target_age: float, diagnosis: str) -> float:
        """Compute the unsaturated change of log volume of the `ventricles` row. It is 0 without that row."""
        rate = self.get_rate("ventricles", diagnosis)
        return rate.integrate_log_rate(age, target_age) if rate else 0.0

    def compute_yearly_changes(self, ml_by_label: np.ndarray, age: float, diagnosis: str) -> dict[str, float]:
        """Compute each region's change of log volume in the year centred on `age`, from `ml_by_label` (256,)."""
        changes = self.compute_unsaturated_changes(ml_by_label, (age - 0.5, age + 0.5, diagnosis))
        return compute_region_changes(ml_by_label, changes)

    def compute_log_changes(
        self, ml_by_label: np.ndarray, intervals: Sequence[DiagnosisInterval], rate_factor: float = 1.0
    ) -> np.ndarray:
        """Compute the change of log volume by label (256,), saturated as in `SaturatingVolumes`.

        Args:
            ml_by_label: The millilitres (256,) at the start of the first interval.
            intervals: The consecutive intervals to the target age, from `Scenario.split_interval`.
            rate_factor: A factor on every rate.
        """
        state = SaturatingVolumes(np.asarray(ml_by_label, float))
        for age, target_age, diagnosis in intervals:
            step_years = np.copysign(_STEP_YEARS / max(rate_factor, 1), target_age - age)
            for start, end in itertools.pairwise([*np.arange(age, target_age, step_years), target_age]):
                changes = self.compute_unsaturated_changes(state.volumes, (start, end, diagnosis), rate_factor)
                state.apply_log_changes(changes)
        return state.log_changes

    def check_consistency(self, ml_by_label: np.ndarray) -> None:
        """Raise `DaniError` if the rows are inconsistent at any knot, for the volumes `ml_by_label` (256,)."""
        for diagnosis, rows in self.rows.items():
            for age in sorted({age for rate in rows.values() for age in rate.ages}):
                interval = age - _CONSISTENCY_CHECK_YEARS, age, diagnosis
                try:
                    self.compute_unsaturated_changes(ml_by_label, interval, strict=True)
                except DaniError as error:
                    raise DaniError(f"The rows for {diagnosis} cannot be met at age {age:g}. {error}") from None

    def compute_unsaturated_changes(
        self, ml_by_label: np.ndarray, interval: DiagnosisInterval, rate_factor: float = 1.0, *, strict: bool = False
    ) -> np.ndarray:
        """Integrate the rows over `interval`, and distribute them over the labels (256,) by `compute_label_changes`."""
        age, target_age, diagnosis = interval
        inherited_changes = None
        if fallback := self._find_fallback(diagnosis):
            table, fallback_diagnosis = fallback
            inherited_changes = table.compute_unsaturated_changes(
                ml_by_label, (age, target_age, fallback_diagnosis), rate_factor, strict=strict
            )
        rows = self.rows.get(diagnosis, {})
        log_changes = {region: rate_factor * rate.integrate_log_rate(age, target_age) for region, rate in rows.items()}
        changes = compute_label_changes(ml_by_label, log_changes, inherited_changes, strict=strict)
        return _cancel_opposing_csf_changes(ml_by_label, changes) if self.is_fitted else changes

    def _find_fallback(self, diagnosis: str) -> tuple[RateTable, str] | None:
        """Return the table and the diagnosis from which `diagnosis` inherits its missing rows."""
        if self.base_table and diagnosis in self.base_table.diagnoses:
            return self.base_table, diagnosis
        inherits_healthy = diagnosis != HEALTHY_DIAGNOSIS and HEALTHY_DIAGNOSIS in self.diagnoses
        return (self, HEALTHY_DIAGNOSIS) if inherits_healthy else None

    def to_json(self) -> dict[str, Any]:
        rows = {name: {region: rate.to_json() for region, rate in rates.items()} for name, rates in self.rows.items()}
        base_table = self.base_table.to_json() if self.base_table else None
        return {"rows": rows, "under": base_table, "is_fitted": self.is_fitted}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        rows = {
            diagnosis: {region: Rate.from_json(rate) for region, rate in rates.items()}
            for diagnosis, rates in content["rows"].items()
        }
        return cls(rows, cls.from_json(content["under"]) if content["under"] else None, content["is_fitted"])


def _cancel_opposing_csf_changes(ml_by_label: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """If the sulcal and the outer CSF change with opposite signs, reduce both by the smaller change in millilitres."""
    labels = [SULCAL_CSF, OUTER_CSF]
    changes_ml = ml_by_label[labels] * np.expm1(changes[labels])
    if changes_ml.prod() >= 0:
        return changes
    net_changes = changes.copy()
    net_changes[labels] = np.log1p((changes_ml - np.sign(changes_ml) * np.abs(changes_ml).min()) / ml_by_label[labels])
    return net_changes
