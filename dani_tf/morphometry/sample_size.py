"""A cohort's yearly rates of change by diagnosis, and the sample sizes of clinical trials that they imply."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize, stats

from dani_tf.progression.rate_table import HEALTHY_DIAGNOSIS
from data_tools.cohort.cohort import DIAGNOSES
from data_tools.dataset.manifest import MIN_FOLLOW_UP_YEARS

MIN_TRIAL_SUBJECT_COUNT = 5
# The two-sided significance level of the trial's test.
_ALPHA = 0.05
# The quantiles of a 90% confidence interval.
_QUANTILES = (0.05, 0.95)


@dataclass(frozen=True)
class GroupRates:
    """The rates of one region in the subjects of one diagnosis.

    Attributes:
        rates: (subject,), the yearly change of log volume.
        years: (subject,), the duration of follow-up.
    """

    diagnosis: str
    region: str
    rates: np.ndarray
    years: np.ndarray

    @property
    def subject_count(self) -> int:
        return len(self.rates)

    @property
    def median_years(self) -> float:
        return round(float(np.median(self.years)), 2)

    @property
    def mean(self) -> float:
        return float(self.rates.mean())

    @property
    def sd(self) -> float:
        return float(self.rates.std(ddof=1)) if self.subject_count > 1 else math.nan

    @property
    def standard_error(self) -> float:
        return self.sd / math.sqrt(self.subject_count)


def compute_group_rates(rows: Iterable[Mapping[str, Any]]) -> list[GroupRates]:
    """Group the `rows` of `change.csv`. A subject's rate is the least-squares slope through all of their visits."""
    rows_by_group: dict[tuple[str, str], dict[str, list[Mapping[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row["percent_per_year"] is not None:
            rows_by_group[row["diagnosis"], row["region"]][row["subject"]].append(row)
    groups = [
        GroupRates(
            diagnosis,
            region,
            rates=np.array([_fit_slope(follow_ups) for follow_ups in subjects.values()]),
            years=np.array([max(row["years"] for row in follow_ups) for follow_ups in subjects.values()], float),
        )
        for (diagnosis, region), subjects in rows_by_group.items()
    ]
    return sorted(groups, key=lambda group: DIAGNOSES.index(group.diagnosis))


def _fit_slope(follow_ups: Sequence[Mapping[str, Any]]) -> float:
    """Return the yearly slope of one subject's log volume in one region. The baseline is included as (0, 0)."""
    years = [0.0, *(row["years"] for row in follow_ups)]
    log_changes = [0.0, *(math.log1p(row["percent"] / 100) for row in follow_ups)]
    return float(np.polyfit(years, log_changes, 1)[0])


def compute_yearly_percent(log_change: float, years: float | None) -> float | None:
    """Return the compound yearly rate in percent, or None if `years` is unknown or under `MIN_FOLLOW_UP_YEARS`."""
    return 100 * math.expm1(log_change / years) if years and years >= MIN_FOLLOW_UP_YEARS else None


def build_rate_rows(groups: Sequence[GroupRates]) -> list[dict[str, Any]]:
    """Return the rows of `yearly_rates.csv`, with the 90% Student-t confidence interval of each mean."""
    rows = []
    for group in groups:
        low, high = group.mean + stats.t.ppf(_QUANTILES, group.subject_count - 1) * group.standard_error
        rows.append(
            {
                "diagnosis": group.diagnosis,
                "region": group.region,
                "people": group.subject_count,
                "median_years": group.median_years,
                "percent_per_year": _convert_to_percent(group.mean),
                "percent_per_year_low": _convert_to_percent(low),
                "percent_per_year_high": _convert_to_percent(high),
                "sd": None if math.isnan(group.sd) else round(100 * group.sd, 3),
            }
        )
    return rows


def build_trial_rows(groups: Sequence[GroupRates], *, slowing: float, power: float) -> list[dict[str, Any]]:
    """Return the rows of `trial_sizes.csv`. `slowing` and `power` are percentages.

    There is a row for a treatment that slows the total rate, and one for the excess over healthy ageing alone. The
    confidence limits come from inverting the noncentral t distribution.
    """
    eligible = [group for group in groups if group.subject_count >= MIN_TRIAL_SUBJECT_COUNT and group.sd > 0]
    controls = {group.region: group for group in eligible if group.diagnosis == HEALTHY_DIAGNOSIS}
    rows = []
    for group in eligible:
        targets = {"all": (group.mean, group.standard_error)}
        if group.diagnosis != HEALTHY_DIAGNOSIS and (control := controls.get(group.region)):
            targets["excess"] = (group.mean - control.mean, math.hypot(group.standard_error, control.standard_error))
        for target, (rate, standard_error) in targets.items():
            t = abs(rate) / standard_error
            lower_limit, upper_limit = (_solve_noncentrality(t, group.subject_count - 1, q) for q in _QUANTILES)
            estimate, low, high = (
                compute_sample_size(slowing / 100 * noncentrality * standard_error / group.sd, power / 100)
                for noncentrality in (t, upper_limit, lower_limit)
            )
            rows.append(
                {
                    "diagnosis": group.diagnosis,
                    "region": group.region,
                    "slowed": target,
                    "slowing_percent": slowing,
                    "power_percent": power,
                    "trial_years": group.median_years,
                    "people_measured": group.subject_count,
                    "per_arm": estimate,
                    "per_arm_low": low,
                    "per_arm_high": high,
                }
            )
    return rows


def compute_sample_size(effect_size: float, power: float) -> int | None:
    """Return the subjects per arm of a two-sample t-test for Cohen's d = `effect_size`, or None unless d > 0."""
    if effect_size <= 0:
        return None
    z_alpha, z_power = stats.norm.ppf([1 - _ALPHA / 2, power])
    # The last term corrects for the estimation of the variance (Guenther, The American Statistician 1981).
    return max(math.ceil(2 * ((z_alpha + z_power) / effect_size) ** 2 + z_alpha**2 / 4), 2)


def _solve_noncentrality(t: float, degrees_of_freedom: int, probability: float) -> float:
    """Return the noncentrality parameter under which a statistic of at least `t` has this `probability`."""
    radius = 6 + 2 * t
    root = optimize.brentq(lambda x: stats.nct.sf(t, degrees_of_freedom, x) - probability, t - radius, t + radius)
    return float(root)


def _convert_to_percent(log_change: float) -> float | None:
    return None if math.isnan(log_change) else round(100 * math.expm1(log_change), 3) + 0.0
