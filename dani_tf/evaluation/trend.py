"""Evaluation without follow-ups: simulated rates compared with the cohort's cross-sectional trend."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from dani_tf.evaluation.follow_ups import Forecaster, ForecastScorer, SubjectScores
from dani_tf.evaluation.metrics import compute_edge_strength
from dani_tf.evaluation.summary import bootstrap_mean
from dani_tf.progression.records import get_region_volumes
from data_tools.anatomy.label_schema import PAPER_REGIONS
from data_tools.dataset.manifest import PreparedData, Record

_HORIZON_YEARS = 10.0
_AGE_BANDS = {"under 50": (0, 50), "50 and over": (50, np.inf)}


def score_simulated_rates(scorer: ForecastScorer, baseline: Record, forecaster: Forecaster) -> SubjectScores:
    """Measure one subject's yearly log volume change in percent, from the baseline to a ten-year forecast."""
    scan = scorer.data.scan(baseline)
    forecast = next(forecaster(baseline, scan, [baseline.age + _HORIZON_YEARS]))
    baseline_ml = scorer.measure_volumes(scan.image, scan)
    forecast_ml = scorer.measure_volumes(forecast, scan)
    mask = scan.quantised_image > 0
    row = {
        "subject": baseline.subject,
        "diagnosis": baseline.diagnosis,
        "age": baseline.age,
        "target_age": baseline.age + _HORIZON_YEARS,
    }
    rates = {
        region: 100 * float(np.log(forecast_ml[region] / baseline_ml[region])) / _HORIZON_YEARS
        for region in PAPER_REGIONS
        if baseline_ml.get(region) and forecast_ml[region]
    }
    sharpness = compute_edge_strength(forecast, mask) / compute_edge_strength(scan.image, mask)
    return SubjectScores([row | rates | {"sharpness": sharpness}], [scan.image, forecast])


def compare_with_trend(data: PreparedData, rows: pd.DataFrame) -> dict[str, Any]:
    """Return, by age band, the simulated rates and the least-squares slope of log(volume / intracranial) on age."""
    baselines = [visits[0] for split in data.splits for visits in data.group_by_subject(split)]
    bands = {}
    for name, (low, high) in _AGE_BANDS.items():
        band_rows = rows[rows["age"].between(low, high, "left")]
        band_baselines = [record for record in baselines if low <= record.age < high]
        if band_rows.empty:
            continue
        rates_by_region = {}
        for region in (region for region in PAPER_REGIONS if region in band_rows):
            samples = np.array(
                [(record.age, *get_region_volumes(record, (region, "intracranial"))) for record in band_baselines]
            )
            ages, region_ml, intracranial_ml = samples[np.isfinite(samples).all(axis=1)].T
            trend = None
            if len(set(ages)) > 2:
                fit = stats.linregress(ages, 100 * np.log(region_ml / intracranial_ml))
                half_width = stats.t.ppf(0.975, len(ages) - 2) * fit.stderr
                trend = {"mean": fit.slope, "low": fit.slope - half_width, "high": fit.slope + half_width}
            rates_by_region[region] = {
                "model": bootstrap_mean(band_rows[region], band_rows["subject"]),
                "cohort_trend": trend,
            }
        bands[name] = {
            "people": len(band_rows),
            "cohort_people": len(band_baselines),
            "percent_per_year": rates_by_region,
        }
    return {"by_age": bands, "sharpness": bootstrap_mean(rows["sharpness"], rows["subject"])}
