"""The coverage of prediction intervals, and the effect of a subject's history on the forecast error."""

from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from dani_tf.evaluation.summary import bootstrap_mean
from dani_tf.models.ageing.calibration import compute_calibration_residuals, select_volume_source
from dani_tf.models.ageing.model import AgeingModel
from dani_tf.progression.prediction_intervals import PUBLISHED_INTERVALS_NOTE, CalibrationResidual
from data_tools.anatomy.label_schema import PAPER_REGIONS
from data_tools.dataset.manifest import PreparedData, Record
from data_tools.runtime.parallel import map_in_parallel


def score_personalisation(model: AgeingModel, data: PreparedData, split: str) -> dict[str, Any]:
    """Score the volumes of `forecast.csv`, for forecasts from each subject's first two visits."""

    def compute_residuals(visits: list[Record]) -> list[CalibrationResidual]:
        return compute_calibration_residuals(model, data, visits, select_volume_source(data, visits))

    subjects = data.group_by_subject(split) if model.has_displacement_field else []
    residuals = list(chain.from_iterable(map_in_parallel(compute_residuals, subjects)))
    return {"intervals": _score_intervals(model, residuals), "history": _score_history(residuals)}


def _score_intervals(model: AgeingModel, residuals: list[CalibrationResidual]) -> dict[str, Any]:
    """Return the intervals' coverage and width in percent: overall, by diagnosis and by forecast horizon."""
    rows = []
    for residual in residuals:
        for region in (*PAPER_REGIONS, "total_brain"):
            if region in residual.limits.log_limits and region in residual.errors:
                low, high = residual.limits.log_limits[region]
                coverage = float(low <= residual.errors[region] <= high)
                width_percent = 100 * float(np.exp(high) - np.exp(low))
                rows.append((residual.subject, residual.diagnosis, residual.years, region, coverage, width_percent))
    notes = dict.fromkeys(residual.limits.note for residual in residuals)
    if not rows:
        explanation = " ".join(notes) if residuals else model.metadata.interval_calibration.explain_missing_limits()
        return {"unavailable": explanation.strip() or "No test pair could be checked."}

    def summarise_regions(stratum: pd.DataFrame) -> dict[str, Any]:
        return {
            region: {name: bootstrap_mean(group[name], group["subject"]) for name in ("coverage", "width_percent")}
            for region, group in stratum.groupby("region", sort=False)
        }

    table = pd.DataFrame(rows, columns=["subject", "diagnosis", "years", "region", "coverage", "width_percent"])
    horizons = table["years"].round().astype(int)
    return {
        "overall": summarise_regions(table),
        "published_spread": PUBLISHED_INTERVALS_NOTE in notes,
        "by_diagnosis": {name: summarise_regions(stratum) for name, stratum in table.groupby("diagnosis")},
        "by_interval": {
            f"about {years} years": summarise_regions(stratum) for years, stratum in table.groupby(horizons)
        },
    }


def _score_history(residuals: list[CalibrationResidual]) -> dict[str, Any] | None:
    """Return the ventricles' error in percent, for the same forecasts with and without the earlier visit."""
    rows = [
        {
            "subject": residual.subject,
            "years": residual.years,
            "expected_change": residual.expected_change,
            "has_history": residual.has_history,
            "error": 100 * abs(residual.errors["ventricles"]),
        }
        for residual in residuals
        if "ventricles" in residual.errors
    ]
    if not any(row["has_history"] for row in rows):
        return None
    errors = pd.DataFrame(rows).pivot_table("error", ["subject", "years", "expected_change"], "has_history")
    paired_errors = errors.dropna().reset_index()
    return {
        "people": paired_errors["subject"].nunique(),
        "single_scan": bootstrap_mean(paired_errors[False], paired_errors["subject"]),
        "with_history": bootstrap_mean(paired_errors[True], paired_errors["subject"]),
    }
