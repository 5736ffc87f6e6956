"""The text of the evaluation page: the names of methods and metrics, and whether the model beats each baseline."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dani_tf.reports.page import format_region

# With fewer subjects, an interval is unreliable: it assumes normally distributed errors.
MIN_SUBJECT_COUNT = 10
_MAX_DECIMALS = 6


@dataclass(frozen=True)
class Method:
    """A way to forecast: its `title` over a column, its `phrase` within a sentence, and a `description` of it."""

    title: str
    phrase: str
    description: str


METHODS = {
    "model": Method("Model", "the model", "The forecasts that are being scored."),
    "bundled": Method("Bundled model", "the bundled model", "What dani gives with no training, at published rates."),
    "copy": Method("Copy", "a copy of the first scan", "The first scan, unchanged."),
    "blurred_copy": Method(
        "Blurred copy",
        "a blurred copy",
        "The first scan, blurred. It forecasts nothing, so any gain over the copy in MSE comes from smoothing noise.",
    ),
    "constant_rate": Method(
        "One rate",
        "one rate for everyone",
        "Everyone changes at the training people's median rate. It has volumes but no image.",
    ),
    "diagnosis_rate": Method(
        "Rate by diagnosis",
        "a rate for each diagnosis",
        "Everyone changes at the median rate of the training people with their diagnosis.",
    ),
}
_METRIC_TITLES = {
    "grey_matter_error": "Grey or white matter, % of brain",
    "ventricles_ml_error": "Ventricles, mL",
    "mse": "MSE",
    "psnr": "PSNR, dB",
    "ssim": "SSIM",
    "sharpness": "Sharpness",
}
# Grey and white matter sum to the brain, so their errors as fractions of it are equal.
REDUNDANT_METRIC = "white_matter_error"


@dataclass(frozen=True)
class Metric:
    """A row of a table of scores. `better` is `lower`, `higher` or `nearer 1`, and `best` names the best method."""

    name: str
    title: str
    better: str
    best: str


def list_metrics(stratum: Mapping[str, Any]) -> list[Metric]:
    """Return the model's metrics in one stratum of `metrics.json`."""
    metrics = []
    for name in (name for name in stratum["methods"]["model"] if name != REDUNDANT_METRIC):
        means = {method: scores[name]["mean"] for method, scores in stratum["methods"].items() if name in scores}
        if name == "sharpness":
            better = "nearer 1"
            losses = {method: abs(mean - 1) for method, mean in means.items()}
        elif name in ("psnr", "ssim"):
            better = "higher"
            losses = {method: -mean for method, mean in means.items()}
        else:
            better = "lower"
            losses = means
        metrics.append(Metric(name, _format_title(name), better, min(losses, key=losses.__getitem__)))
    return metrics


def _format_title(name: str) -> str:
    if name.startswith("change_error_"):
        return f"{format_region(name.removeprefix('change_error_'))}: change, points"
    return _METRIC_TITLES.get(name) or f"{format_region(name.removesuffix('_error'))}, % of brain"


def count_decimals(number: float) -> int:
    """Return the number of decimals that gives `number` three significant digits."""
    return min(max(2 - math.floor(math.log10(abs(number))), 0), _MAX_DECIMALS) if number else 0


def classify_difference(difference: Mapping[str, Any]) -> str:
    """Return `better`, `worse` or `unclear` for the interval of the model's error minus a baseline's."""
    if difference["low"] is None or difference["low"] <= 0 <= difference["high"]:
        return "unclear"
    return "better" if difference["high"] < 0 else "worse"


def format_margin(stratum: Mapping[str, Any], baseline: str, metric: str) -> str:
    """Format the model's error relative to the baseline's, such as `40% lower`."""
    difference = stratum["differences"][baseline][metric]["mean"]
    fraction = difference / max(stratum["methods"][baseline][metric]["mean"], 1e-12)
    return f"{abs(fraction):.0%} {'lower' if difference < 0 else 'higher'}"


def format_conclusion(stratum: Mapping[str, Any]) -> str:
    """State whether the model beats each baseline in ventricular volume, and whether the sample is large enough."""
    metric = "ventricles_error"
    clauses: dict[str, list[str]] = {"better": [], "worse": [], "unclear": []}
    required_counts = []
    for baseline, differences in stratum["differences"].items():
        if baseline != "blurred_copy":
            verdict = classify_difference(differences[metric])
            clauses[verdict].append(f"{METHODS[baseline].phrase} (error {format_margin(stratum, baseline, metric)})")
            if verdict == "unclear":
                required_counts.append(differences[metric]["people_needed"])
    verbs = {"better": "beats", "worse": "loses to", "unclear": "cannot be told apart from"}
    comparisons = "; it ".join(f"{verbs[kind]} {_join_names(names)}" for kind, names in clauses.items() if names)
    sample_size = _describe_sample_size(stratum["people"], required_counts)
    return f"In forecasting the ventricles' volume, the model {comparisons}. {sample_size}"


def _describe_sample_size(subject_count: int, required_counts: list[int | None]) -> str:
    """State whether `subject_count` suffices. `required_counts` has the sample size of each unclear comparison."""
    if subject_count < MIN_SUBJECT_COUNT:
        opening = "One person is" if subject_count == 1 else f"{subject_count} people are"
        return f"{opening} too few to be sure: score at least {MIN_SUBJECT_COUNT}."
    if not required_counts:
        return f"These {subject_count} people are enough to say so."
    min_count = min(count or math.inf for count in required_counts)
    if min_count == math.inf:
        return f"Where it cannot, these {subject_count} people show no difference at all."
    return (
        f"These {subject_count} people leave that open. "
        f"The clearest of those would take about {min_count:,} people to show."
    )


def _join_names(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
