"""Compares forecasts with follow-ups: to fit the weight of history, to calibrate intervals, and to evaluate both."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from dani_tf.models.ageing.forecast import SubjectPredictor
from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.models.ageing.model import AgeingModel
from dani_tf.morphometry.visits import compare_visits
from dani_tf.progression.model import Subject, VentricleMeasurement
from dani_tf.progression.prediction_intervals import (
    MIN_CALIBRATION_SUBJECTS,
    CalibrationResidual,
    fit_conformal_table,
    format_table_key,
)
from dani_tf.progression.records import get_region_volumes, get_ventricle_ml, sample_subjects
from dani_tf.progression.scenario import MAIN_SCENARIO
from dani_tf.progression.subject_effects import HistoryTrial
from data_tools.anatomy.regional_volumes import COHORT_LABELS, CROSS_SECTIONAL, LONGITUDINAL, RegionalVolumes
from data_tools.dataset.manifest import PreparedData, Record, is_same_field_strength, list_follow_up_pairs
from data_tools.errors import DaniError
from data_tools.runtime.parallel import map_in_parallel

# More subjects would cost time, and hardly change a quantile.
MAX_CALIBRATION_SUBJECTS = 400


def calibrate_model(model: AgeingModel, data: PreparedData) -> ModelMetadata:
    """Return the model's metadata with the weight of history and the prediction intervals fitted.

    The first is fitted to training subjects, and the second to validation subjects, where enough have follow-ups.
    """
    metadata = replace(model.metadata, is_calibrated=True)
    if not metadata.has_follow_ups:
        return metadata
    subjects = sample_subjects(MAX_CALIBRATION_SUBJECTS, [v for v in data.group_by_subject("train") if len(v) > 2])
    trials = list(map_in_parallel(partial(_compute_history_trials, model, data), subjects, title="weigh history"))
    rate_factor_model = metadata.rate_factor_model.fit_history_weight(
        trials, metadata.progression.predict_ventricle_change
    )
    model = replace(model, metadata=replace(metadata, rate_factor_model=rate_factor_model))

    subjects = [visits for visits in data.group_by_subject("validation") if list_follow_up_pairs(visits)]
    subjects = sample_subjects(MAX_CALIBRATION_SUBJECTS, subjects)
    if len(subjects) < MIN_CALIBRATION_SUBJECTS:
        return model.metadata
    jobs = [
        (visits, source)
        for visits in subjects
        for source in sorted({CROSS_SECTIONAL, select_volume_source(data, visits)})
    ]
    groups = defaultdict(list)
    for residuals in map_in_parallel(
        lambda job: compute_calibration_residuals(model, data, *job), jobs, title="calibrate"
    ):
        for residual in residuals:
            groups[format_table_key(residual.source, residual.has_history)].append(residual)
    tables = {key: table for key, residuals in groups.items() if (table := fit_conformal_table(residuals))}
    return replace(model.metadata, conformal_tables=tables)


def _compute_history_trials(model: AgeingModel, data: PreparedData, visits: Sequence[Record]) -> list[HistoryTrial]:
    """Forecast the ventricles at a rate factor of 1, from those of the second and third visits that have a history."""
    trials = []
    for baseline in visits[1:3]:
        follow_ups = [record for record in _list_follow_ups(visits, baseline) if get_ventricle_ml(record) > 0]
        if not follow_ups or not get_ventricle_ml(baseline) > 0:
            continue
        if not (history := _measure_history(model, data, visits, baseline)):
            continue
        predictor, subject = _create_predictor(model, data, baseline, select_volume_source(data, visits))
        mean_subject = replace(subject, covariates={})
        baseline_ml = predictor.predict_volumes(mean_subject, baseline.age)["ventricles"]
        for follow_up in follow_ups if baseline_ml else ():
            expected_change = np.log(predictor.predict_volumes(mean_subject, follow_up.age)["ventricles"] / baseline_ml)
            observed_change = np.log(get_ventricle_ml(follow_up) / get_ventricle_ml(baseline))
            trials.append(HistoryTrial(replace(subject, history=history), expected_change, observed_change))
    return trials


def compute_calibration_residuals(
    model: AgeingModel, data: PreparedData, visits: Sequence[Record], source: str
) -> list[CalibrationResidual]:
    """Compare a subject's follow-ups with the volumes of `source` that `simulate` forecasts from the first two visits.

    The forecasts from the second visit are made both with and without its history.
    """
    progression = model.metadata.progression
    residuals = []
    for baseline in visits[:2]:
        follow_ups = _list_follow_ups(visits, baseline)
        if not follow_ups or baseline.diagnosis not in model.metadata.diagnoses:
            continue
        predictor, subject = _create_predictor(model, data, baseline, source)
        history = _measure_history(model, data, visits, baseline)
        baseline_ml = predictor.predict_volumes(subject, baseline.age)
        for variant in (subject, replace(subject, history=history)) if history else (subject,):
            for follow_up in follow_ups:
                forecast_ml = predictor.predict_volumes(variant, follow_up.age)
                residual = CalibrationResidual(
                    subject=baseline.subject,
                    diagnosis=baseline.diagnosis,
                    years=follow_up.age - baseline.age,
                    expected_change=progression.predict_ventricle_change(subject.age, follow_up.age, subject.diagnosis),
                    source=source,
                    has_history=bool(variant.history),
                    errors=_compute_log_errors(baseline_ml, forecast_ml, baseline, follow_up, source),
                    limits=progression.predict_limits(variant, follow_up.age, MAIN_SCENARIO, forecast_ml),
                )
                residuals.append(residual)
    return residuals


def select_volume_source(data: PreparedData, visits: Sequence[Record]) -> str:
    """Return the source of a subject's forecast volumes: `COHORT_LABELS` or `CROSS_SECTIONAL`."""
    return data.space.get_volume_source(has_labels=all(COHORT_LABELS in record.volumes for record in visits))


def _list_follow_ups(visits: Sequence[Record], baseline: Record) -> list[Record]:
    return [later for earlier, later in list_follow_up_pairs(visits) if earlier is baseline]


def _compute_log_errors(
    baseline_ml: dict[str, float], forecast_ml: dict[str, float], baseline: Record, follow_up: Record, source: str
) -> dict[str, float]:
    """Compute the observed minus the forecast change of log volume, for each region that is valid throughout."""
    source = LONGITUDINAL if source == CROSS_SECTIONAL else source
    regions = list(baseline_ml)
    observed_ratios = get_region_volumes(follow_up, regions, source) / get_region_volumes(baseline, regions, source)
    return {
        region: float(np.log(ratio) - np.log(forecast_ml[region] / baseline_ml[region]))
        for region, ratio in zip(regions, observed_ratios, strict=True)
        if ratio > 0 and baseline_ml[region] > 0 and forecast_ml[region] > 0
    }


def _create_predictor(
    model: AgeingModel, data: PreparedData, baseline: Record, source: str
) -> tuple[SubjectPredictor, Subject]:
    """Return the predictor of `baseline` and its subject, who has covariates but no history."""
    prepared = data.scan(baseline)
    labels = None
    volumes = prepared.regional_volumes
    if source == COHORT_LABELS:
        labels = data.read_labels(baseline, source)
        volumes = RegionalVolumes.from_labels(labels, prepared.scan.grid.voxel_ml, source)
    subject = Subject(volumes, baseline.age, baseline.diagnosis, baseline.covariates)
    return model.create_predictor(prepared, subject, labels), subject


def _measure_history(
    model: AgeingModel, data: PreparedData, visits: Sequence[Record], baseline: Record
) -> Sequence[VentricleMeasurement]:
    """Measure the visits before `baseline` that `simulate` would use."""
    history = [
        VentricleMeasurement(record.age, record.diagnosis, float(np.log(ratio)))
        for record in visits
        if record.age < baseline.age
        and record.fingerprint != baseline.fingerprint
        and is_same_field_strength(record.field_strength, baseline.field_strength)
        and (ratio := _measure_ventricle_ratio(data, record, baseline)) > 0
    ]
    subject = Subject(baseline.get_regional_volumes(), baseline.age, baseline.diagnosis, history=history)
    return model.metadata.progression.filter_history(subject)[0].history


def _measure_ventricle_ratio(data: PreparedData, record: Record, baseline: Record) -> float:
    """Return the ventricle volume of `record` over that of `baseline`, by registration, or NaN if that fails."""
    volumes, baseline_volumes = (visit.get_regional_volumes(LONGITUDINAL) for visit in (record, baseline))
    ratio = volumes.get_valid_ml("ventricles") / baseline_volumes.get_valid_ml("ventricles")
    if np.isnan(ratio) or (LONGITUDINAL in record.volumes and LONGITUDINAL in baseline.volumes):
        return ratio
    try:
        change = compare_visits(data.space, data.scan(baseline), data.scan(record))
    except DaniError:
        return np.nan
    baseline_volumes = baseline.get_regional_volumes()
    return change.apply_to_volumes(baseline_volumes).sum_region("ventricles") / baseline_volumes.sum_region(
        "ventricles"
    )
