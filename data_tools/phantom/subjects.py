"""Synthetic subjects: their covariates, their rate factor, and the atrophy at each of their visits."""

from dataclasses import dataclass

import numpy as np

from data_tools.phantom.settings import PhantomSettings

# These constants define the phantom's ground truth, and were not fitted to data.
# For each of `ATROPHY_PROCESSES`: the yearly rate of a healthy 70-year-old, and each diagnosis's multiple of it.
_HEALTHY_RATES = np.array([0.032, 0.005, 0.008])
_DIAGNOSIS_FACTORS = {"CN": np.ones(3), "MCI": np.array([1.6, 1.7, 2.5]), "AD": np.array([2.5, 2.8, 4.5])}
_RATE_DOUBLING_YEARS = 30.0
_APOE4_PREVALENCE = 0.4
_APOE4_RATE_FACTOR = 1.6
_LOG_RATE_FACTOR_SD = 0.35
# The atrophy at baseline is this fraction of the healthy ageing from 70, plus this many years of the disease.
_BASELINE_AGEING_FRACTION = 0.7
_BASELINE_DISEASE_YEARS = 3
# With `dirty`, the probability at each follow-up of a conversion, and independently of a change to a 3 T scanner.
_TRANSITION_PROBABILITY = 0.1


@dataclass(frozen=True)
class PhantomVisit:
    """One visit. `integration_times` (process,) are those of the base anatomy's velocity fields."""

    age: float
    diagnosis: str
    field_strength: float
    integration_times: np.ndarray


@dataclass(frozen=True)
class PhantomSubject:
    """One subject, whose atrophy is `rate_factor` times as fast as is typical of their age and diagnosis."""

    rate_factor: float
    covariates: dict[str, object]
    visits: list[PhantomVisit]


def _integrate_relative_rate(age: float) -> float:
    """Return the integral, from 70 to `age`, of the rate relative to that at 70, in years."""
    return _RATE_DOUBLING_YEARS / np.log(2) * (2 ** ((age - 70) / _RATE_DOUBLING_YEARS) - 1)


def draw_subject(index: int, settings: PhantomSettings, rng: np.random.Generator) -> PhantomSubject:
    """Draw a subject whose diagnosis cycles with `index`. Of the covariates, only `apoe4` affects the rate factor."""
    diagnosis = list(_DIAGNOSIS_FACTORS)[index % len(_DIAGNOSIS_FACTORS)]
    apoe4 = int(rng.random() < _APOE4_PREVALENCE)
    rate_factor = rng.lognormal(0, _LOG_RATE_FACTOR_SD) * _APOE4_RATE_FACTOR ** (apoe4 - _APOE4_PREVALENCE)
    covariates = {"sex": "FM"[rng.integers(2)], "apoe4": apoe4, "score": round(rng.normal(), 2)}
    age = round(rng.uniform(58, 82), 2)
    field_strength = 1.5 if settings.dirty else 3.0
    disease_years = _BASELINE_DISEASE_YEARS * (_DIAGNOSIS_FACTORS[diagnosis] - 1)
    baseline_years = _BASELINE_AGEING_FRACTION * _integrate_relative_rate(age) + disease_years
    times = _HEALTHY_RATES * baseline_years + rng.normal([0.3, 0, 0], [0.25, 0.02, 0.04])
    visits = [PhantomVisit(age, diagnosis, field_strength, times)]
    visit_count = rng.integers(1, settings.visits + 1) if settings.dirty else settings.visits
    for _ in range(visit_count - 1):
        interval_years = min(0.25 + rng.gamma(2, 1.0), 7) if settings.dirty else rng.uniform(2.0, 2.5)
        age = round(age + interval_years, 2)
        effective_years = _integrate_relative_rate(age) - _integrate_relative_rate(visits[-1].age)
        times = times + rate_factor * _HEALTHY_RATES * _DIAGNOSIS_FACTORS[diagnosis] * effective_years
        if settings.dirty and rng.random() < _TRANSITION_PROBABILITY:
            diagnosis = "MCI" if diagnosis == "CN" else "AD"
        if settings.dirty and rng.random() < _TRANSITION_PROBABILITY:
            field_strength = 3.0
        visits.append(PhantomVisit(age, diagnosis, field_strength, times))
    return PhantomSubject(rate_factor, covariates, visits)
