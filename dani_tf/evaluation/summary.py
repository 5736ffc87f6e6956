"""Means over subjects, and paired differences between methods, with their 95% intervals."""

import math
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

_PAIR_COLUMNS = ["subject", "target_age"]
_KEY_COLUMNS = (*_PAIR_COLUMNS, "diagnosis", "age", "years", "scanner_change", "method")
_RESAMPLE_COUNT = 2000
# A two-sided test at 5% has 80% power for a difference of this many standard errors (1.96 + 0.84).
_DETECTABLE_STANDARD_ERRORS = 2.8


def bootstrap_mean(values: pd.Series, subjects: pd.Series) -> dict[str, float | None]:
    """Return the mean of the subjects' means, with a percentile bootstrap interval if there are two or more."""
    subject_means = values.groupby(subjects).mean().dropna().to_numpy()
    if len(subject_means) == 1:
        return {"mean": float(subject_means[0]), "low": None, "high": None}
    resampled_means = subject_means[
        np.random.default_rng(0).integers(len(subject_means), size=(_RESAMPLE_COUNT, len(subject_means)))
    ].mean(axis=1)
    low, high = np.percentile(resampled_means, [2.5, 97.5])
    return {"mean": float(subject_means.mean()), "low": float(low), "high": float(high)}


def compute_paired_difference(differences: pd.Series) -> dict[str, float | None]:
    """Return the mean of the subjects' mean differences, with the interval of a paired t-test.

    `people_needed` is the sample size that detects a true difference of this size with 80% power.
    """
    subject_means = differences.dropna().groupby("subject").mean()
    mean = float(subject_means.mean())
    if len(subject_means) == 1:
        return {"mean": mean, "low": None, "high": None, "people_needed": None}
    half_width = float(stats.t.ppf(0.975, len(subject_means) - 1) * subject_means.sem())
    sample_size = max(math.ceil((_DETECTABLE_STANDARD_ERRORS * subject_means.std() / mean) ** 2), 2) if mean else None
    return {"mean": mean, "low": mean - half_width, "high": mean + half_width, "people_needed": sample_size}


def summarise_methods(rows: pd.DataFrame) -> dict[str, Any]:
    """Return each method's mean of each metric that it has, and the model's difference from each baseline."""
    metric_names = [name for name in rows if name not in _KEY_COLUMNS]
    rows_by_method = dict(list(rows.groupby("method", sort=False)))
    pair_means = {method: group.groupby(_PAIR_COLUMNS)[metric_names].mean() for method, group in rows_by_method.items()}
    differences = {method: pair_means["model"] - group for method, group in pair_means.items() if method != "model"}
    return {
        "people": rows["subject"].nunique(),
        "pairs": len(rows_by_method["copy"]),
        "methods": {
            method: {
                name: bootstrap_mean(group[name], group["subject"])
                for name in metric_names
                if group[name].notna().any()
            }
            for method, group in rows_by_method.items()
        },
        "differences": {
            method: {name: compute_paired_difference(group[name]) for name in metric_names if group[name].notna().any()}
            for method, group in differences.items()
        },
    }


def summarise_strata(rows: pd.DataFrame) -> dict[str, Any]:
    """Summarise overall, by diagnosis and by interval. Pairs of two field strengths form a separate stratum."""
    across_scanners = rows[rows["scanner_change"]]
    same_scanner = rows[~rows["scanner_change"]]
    intervals = pd.cut(
        same_scanner["years"], [0, 2, 3, 5, np.inf], labels=["under 2", "2 to 3", "3 to 5", "5 or more"], right=False
    )
    return {
        "overall": summarise_methods(same_scanner) if len(same_scanner) else None,
        "by_diagnosis": {name: summarise_methods(stratum) for name, stratum in same_scanner.groupby("diagnosis")},
        "by_interval": {
            f"{name} years": summarise_methods(stratum)
            for name, stratum in same_scanner.groupby(intervals, observed=True)
        },
        "across_scanners": summarise_methods(across_scanners) if len(across_scanners) else None,
    }
