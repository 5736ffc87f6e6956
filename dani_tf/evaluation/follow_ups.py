"""Scoring forecasts against each subject's real follow-ups."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dani_tf.evaluation.baselines import Baselines
from dani_tf.evaluation.metrics import (
    compute_blurred_baseline,
    compute_change_errors,
    compute_image_metrics,
    compute_volume_errors,
)
from dani_tf.models.ageing.model import AgeingModel
from dani_tf.models.segmenter.inference import HEAD_MODELS
from dani_tf.morphometry.visits import compare_visits
from dani_tf.progression.model import Subject
from data_tools.anatomy.regional_volumes import LONGITUDINAL
from data_tools.dataset.manifest import PreparedData, Record, is_same_field_strength
from data_tools.errors import DaniError
from data_tools.preprocessing.normalisation import PreparedScan

# Maps a baseline's record, its scan and target ages to a forecast image on the prepared grid for each age.
Forecaster = Callable[[Record, PreparedScan, Sequence[float]], Iterator[np.ndarray]]


class EvaluationCase(NamedTuple):
    """A subject's baseline scan, and the follow-ups against which its forecasts are scored."""

    baseline: Record
    follow_ups: list[Record]


class SubjectScores(NamedTuple):
    """Rows of metrics, and example images: the baseline, a forecast and, if there is one, the real follow-up."""

    rows: list[dict[str, Any]]
    images: list[np.ndarray]


def list_evaluation_cases(data: PreparedData, split: str, min_years: float) -> list[EvaluationCase]:
    """Return a case for each subject of `split` with follow-ups at least `min_years` after the baseline."""
    cases = (
        EvaluationCase(baseline, [record for record in records if record.age - baseline.age >= min_years - 1e-6])
        for baseline, *records in data.group_by_subject(split)
    )
    return [case for case in cases if case.follow_ups]


def create_model_forecaster(model: AgeingModel) -> Forecaster:
    """Return a forecaster that gives `model` only the baseline's scan, age, diagnosis and covariates."""

    def predict_images(baseline: Record, scan: PreparedScan, target_ages: Sequence[float]) -> Iterator[np.ndarray]:
        subject = Subject(scan.regional_volumes, baseline.age, baseline.diagnosis, baseline.covariates)
        return (forecast.add_intensity_change(scan.image) for forecast in model.predict(scan, subject, target_ages))

    return predict_images


@dataclass(frozen=True)
class ForecastScorer:
    """Measures real and forecast images with the same segmenter, in the range `slices` or else in all slices."""

    data: PreparedData
    slices: tuple[int, int] | None = None

    def crop_slices(self, values: np.ndarray) -> np.ndarray:
        return values[slice(*self.slices)] if self.slices else values

    def segment_image(self, image: np.ndarray, reference: PreparedScan) -> PreparedScan:
        """Return `reference` with `image` as its voxels, and with the segmentation of `image`."""
        scan = reference.scan.replace_voxels(image)
        return replace(reference, scan=scan, segmentation=self.data.space.segment_scan(scan, scan.grid, HEAD_MODELS))

    def compute_volumes(self, segmented: PreparedScan) -> dict[str, float]:
        """Return each region's millilitres within the scored slices, regardless of QC flags."""
        segmentation = segmented.segmentation
        if self.slices:
            _, row_count, column_count = segmentation.labels.shape
            segmentation = segmentation.crop_to_box((slice(*self.slices), slice(0, row_count), slice(0, column_count)))
        return segmentation.regional_volumes.to_dict(self.data.space.regions)

    def measure_volumes(self, image: np.ndarray, reference: PreparedScan) -> dict[str, float]:
        """Segment `image`, which has the grid of `reference`, and return each region's millilitres."""
        return self.compute_volumes(self.segment_image(image, reference))

    def measure_percent_changes(self, baseline: Record, scan: PreparedScan, forecast: PreparedScan) -> dict[str, float]:
        """Measure each region's change from `scan` to `forecast` by registration. It is empty if that fails."""
        try:
            change = compare_visits(self.data.space, scan, forecast)
        except DaniError:
            return {}
        volumes = baseline.get_regional_volumes(LONGITUDINAL)
        log_changes = volumes.compute_log_changes(change.apply_to_volumes(volumes), self.data.space.regions)
        return {region: 100 * math.expm1(log_change) for region, log_change in log_changes.items()}

    def score_case(self, case: EvaluationCase, forecaster: Forecaster, baselines: Baselines) -> SubjectScores:
        """Return a row for each follow-up and method, and the images of the last follow-up."""
        baseline = case.baseline
        scan = self.data.scan(baseline)
        regions = self.data.space.regions
        forecasters = {"model": forecaster}
        if baselines.bundled:
            forecasters["bundled"] = create_model_forecaster(baselines.bundled)
        target_ages = [follow_up.age for follow_up in case.follow_ups]
        forecasts = {method: predict(baseline, scan, target_ages) for method, predict in forecasters.items()}
        copies = {"copy": scan.image, "blurred_copy": compute_blurred_baseline(scan.image)}
        segmented_scan = self.segment_image(scan.image, scan)
        volumes = {
            "copy": self.compute_volumes(segmented_scan),
            "blurred_copy": self.measure_volumes(copies["blurred_copy"], scan),
        }
        rows = []
        for follow_up in case.follow_ups:
            real_scan = self.data.scan(follow_up)
            years = follow_up.age - baseline.age
            real_volumes = self.measure_volumes(real_scan.image, real_scan)
            real_percents = _compute_real_percents(baseline, follow_up, regions)
            mask = (scan.quantised_image > 0) & (real_scan.quantised_image > 0)
            images = {method: next(iterator) for method, iterator in forecasts.items()} | copies
            percents = {"copy": dict.fromkeys(regions, 0.0)}
            for method in forecasts:
                segmented = self.segment_image(images[method], scan)
                volumes[method] = self.compute_volumes(segmented)
                if real_percents:
                    percents[method] = self.measure_percent_changes(baseline, segmented_scan, segmented)
            ratios_by_method = baselines.compute_volume_ratios(baseline.diagnosis, years)
            for method, ratios in ratios_by_method.items():
                volumes[method] = {region: volumes["copy"][region] * ratio for region, ratio in ratios.items()}
                percents[method] = {region: 100 * (ratio - 1) for region, ratio in ratios.items()}
            pair_columns = {
                "subject": baseline.subject,
                "diagnosis": baseline.diagnosis,
                "age": baseline.age,
                "target_age": follow_up.age,
                "years": round(years, 4),
                "scanner_change": not is_same_field_strength(baseline.field_strength, follow_up.field_strength),
            }
            for method in (*images, *ratios_by_method):
                row = pair_columns | {"method": method} | compute_volume_errors(volumes[method], real_volumes)
                row |= compute_change_errors(percents.get(method, {}), real_percents)
                if method in images:
                    row |= compute_image_metrics(images[method], real_scan.image, scan.image, mask)
                rows.append(row)
        return SubjectScores(rows, [scan.image, images["model"], real_scan.image])


def _compute_real_percents(baseline: Record, follow_up: Record, regions: Sequence[str]) -> dict[str, float]:
    """Return the change of each valid region that `prepare` measured by registration, if the data has it."""
    if LONGITUDINAL not in follow_up.volumes:
        return {}
    before, after = (record.get_regional_volumes(LONGITUDINAL) for record in (baseline, follow_up))
    ratios = {region: after.get_valid_ml(region) / before.get_valid_ml(region) for region in regions}
    return {region: 100 * (ratio - 1) for region, ratio in ratios.items() if ratio > 0}
