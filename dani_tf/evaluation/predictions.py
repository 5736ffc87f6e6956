"""Another tool's forecasts, normalised to the prepared space with the transform of their baseline scan."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from dani_tf.evaluation.follow_ups import EvaluationCase, Forecaster
from data_tools.cohort.spreadsheet import read_rows
from data_tools.cohort.values import parse_age, try_parse_number
from data_tools.dataset.manifest import Record
from data_tools.errors import require
from data_tools.io.image_reader import read_scan
from data_tools.preprocessing.intensity import QUANTISATION_SCALE
from data_tools.preprocessing.normalisation import PreparedScan

AGE_TOLERANCE_YEARS = 0.06


def find_predictions(table_path: Path, cases: Sequence[EvaluationCase]) -> dict[tuple[str, float], Path]:
    """Return the image path of each (subject, target age). Every pair is required, so a tool cannot omit cases."""
    forecasts_by_subject: dict[str, list[tuple[float, float | None, Path]]] = {}
    for row in read_rows(table_path, ("subject", "target_age", "path")):
        if not row.get("scenario"):
            target_age = parse_age(row["target_age"], f"target_age of {row['subject']} in {table_path}")
            forecasts_by_subject.setdefault(row["subject"], []).append(
                (target_age, try_parse_number(row.get("age", "")), table_path.parent / row["path"])
            )
    paths = {}
    missing_pairs = []
    for baseline, follow_ups in cases:
        for follow_up in follow_ups:
            # A forecast must start from the baseline: a later scan would shorten its horizon.
            matches = [
                (abs(target_age - follow_up.age), path)
                for target_age, source_age, path in forecasts_by_subject.get(baseline.subject, ())
                if abs(target_age - follow_up.age) < AGE_TOLERANCE_YEARS
                and abs((source_age or baseline.age) - baseline.age) < AGE_TOLERANCE_YEARS
            ]
            if matches and min(matches)[1].exists():
                paths[baseline.subject, follow_up.age] = min(matches)[1]
            else:
                missing_pairs.append(f"{baseline.subject} from age {baseline.age:g} to {follow_up.age:g}")
    require(
        not missing_pairs,
        f"{table_path} has no image for {len(missing_pairs)} of the test pairs: {'; '.join(missing_pairs[:10])}. "
        "`dani evaluate --list_pairs` lists all that it must hold.",
    )
    return paths


def create_file_forecaster(files: dict[tuple[str, float], Path]) -> Forecaster:
    """Return a forecaster that reads `files`. Each is in its baseline's world coordinates, on any grid and scale."""

    def read_images(
        baseline: Record, baseline_scan: PreparedScan, target_ages: Sequence[float]
    ) -> Iterator[np.ndarray]:
        for age in target_ages:
            scan = read_scan(files[baseline.subject, age])
            normalisation = baseline.normalisation.refit_bias_field(scan, baseline_scan)
            yield normalisation.normalise_scan(scan, baseline_scan.quantised_image > 0) / np.float32(QUANTISATION_SCALE)

    return read_images
