"""Where the errors of the paper's presets come from: python benchmarks/slice_model_errors.py DATA RUN [STEPS ...]

DATA is the prepared slabs of `atrophied_slabs.py`, and RUN a training on them. The validation subjects are scored after
each number of STEPS of personalisation. `regional_sums` is the fraction of the real change that the forecasts have
in the regional loss's target: each region's summed intensity. The last rows use no model. They show the ground truth,
and the error that spatial consistency (SP) adds even if each model generates its own slice perfectly.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from dani_tf import Model, PreparedData, TrainSettings
from dani_tf.evaluation.follow_ups import EvaluationCase, ForecastScorer, list_evaluation_cases
from dani_tf.evaluation.metrics import compute_volume_errors, decompose_volume_error
from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.models.ageing.model import AgeingModel
from dani_tf.models.dani_net.age_bins import AgeBins
from dani_tf.models.dani_net.examples import SliceExamples
from dani_tf.models.dani_net.predictor import DaniNetPredictor, compute_spatial_consistency_weights
from dani_tf.models.dani_net.regions import RegionTable, sum_region_intensities
from dani_tf.models.dani_net.slice_model import build_trainer, load_slice_model
from dani_tf.models.dani_net.slice_stack import SliceStack
from dani_tf.progression.model import Subject
from dani_tf.workflows.ablate import compute_subject_errors

MIDDLE_SLICE = 1
ERROR_COLUMNS = ["ventricles_error", "grey_matter_error", "white_matter_error"]


def compute_log_change(table: RegionTable, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    return np.log(sum_region_intensities(later, table.regions) / sum_region_intensities(earlier, table.regions))


def score_model(
    model: AgeingModel, name: str, scorer: ForecastScorer, cases: list[EvaluationCase]
) -> list[dict[str, object]]:
    stack = SliceStack.from_metadata(model.metadata)
    bins = AgeBins(**model.metadata.age_bins)
    trainer = build_trainer(TrainSettings(**model.metadata.settings), trained_networks=())
    table = load_slice_model(stack.get_model_directory(model.directory, MIDDLE_SLICE), trainer)
    rows = []
    predicted_changes = []
    real_changes = []
    for case in cases:
        visits = case.baseline, case.follow_ups[-1]
        scan = scorer.data.scan(case.baseline)
        predictor = model.create_predictor(
            scan, Subject(scan.regional_volumes, case.baseline.age, case.baseline.diagnosis)
        )
        assert isinstance(predictor, DaniNetPredictor), "RUN must be of one of the paper's presets."
        rows += compute_subject_errors(predictor, {name: False}, scorer, case)[0]
        series = predictor.series[False][MIDDLE_SLICE]
        predicted_changes.append(
            compute_log_change(
                table, *(np.tensordot(bins.compute_blend_weights(visit.age), series, 1) for visit in visits)
            )
        )
        slices = (
            stack.convert_to_network_input(scorer.data.scan(visit).image, visit.mean, visit.sd)[MIDDLE_SLICE]
            for visit in visits
        )
        real_changes.append(compute_log_change(table, *slices))
    truth = np.mean(real_changes, axis=0)
    slope = np.sum(table.weights * truth * np.mean(predicted_changes, axis=0)) / np.sum(table.weights * truth**2)
    return [row | {"regional_sums": slope} for row in rows]


def score_references(scorer: ForecastScorer, case: EvaluationCase) -> Iterator[dict[str, object]]:
    scans = [scorer.data.scan(record) for record in (case.baseline, case.follow_ups[-1])]
    real = [scorer.measure_volumes(scan.image, scan) for scan in scans]
    weights = compute_spatial_consistency_weights(np.ones(len(scans[0].image), bool))
    blended = [
        scorer.measure_volumes(np.tensordot(weights, scan.image, 1) * (scan.quantised_image > 0), scan)
        for scan in scans
    ]
    for name, volumes in {"the copy": [real[0]] * 2, "the real scans": real, "the real scans, SP": blended}.items():
        yield (
            {"configuration": name} | compute_volume_errors(volumes[1], real[1]) | decompose_volume_error(volumes, real)
        )


def compute_mean_slice_error(data: PreparedData, metadata: ModelMetadata) -> float:
    """Compute the deformation loss of a model that ignores its input, as a reference for the learning curves."""
    images = SliceExamples(
        data, SliceStack.from_metadata(metadata), MIDDLE_SLICE, AgeBins(**metadata.age_bins), refined=True
    ).images
    return float(np.mean(np.square(images["validation"] - images["train"].mean(axis=0))))


def main(data: Path, run: Path, personalisation_steps: list[int]) -> None:
    scorer = ForecastScorer(PreparedData.open(data))
    cases = list_evaluation_cases(scorer.data, "validation", min_years=2)
    model = Model.load(run)
    rows = []
    for steps in personalisation_steps:
        metadata = replace(model.metadata, settings=model.metadata.settings | {"personalisation_steps": steps})
        rows += score_model(replace(model, metadata=metadata), f"{steps} steps", scorer, cases)
    rows += [row for case in cases for row in score_references(scorer, case)]
    table = pd.DataFrame(rows).groupby("configuration", sort=False).mean(numeric_only=True)
    table["mean_error"] = table[ERROR_COLUMNS].mean(axis=1)
    print(table[["mean_error", "redrawing", "ventricle_growth", "regional_sums"]].round(2).to_string())
    print(f"The mean slice has a squared error of {compute_mean_slice_error(scorer.data, model.metadata):.4f}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), [int(steps) for steps in sys.argv[3:]] or [0, 50, 200])
