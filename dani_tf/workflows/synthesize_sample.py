"""`synthesize sample`: synthetic slices, a latent interpolation, novelty metrics and the rating deck."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dani_tf.evaluation.novelty import NoveltyScorer
from dani_tf.models.dcgan.model import DATA_PATH_FILE, Synthesizer
from dani_tf.models.dcgan.settings import SampleSettings
from dani_tf.reports import synthesis as pages
from dani_tf.workflows.synthesize_ratings import write_rating_study
from data_tools.dataset.manifest import PreparedData, Record, read_middle_slices
from data_tools.errors import require
from data_tools.io.csv_writer import write_csv
from data_tools.io.files import (
    PathLike,
    claim_output_directory,
    lock_directory,
    remove_outputs,
    write_atomically,
    write_json,
)
from data_tools.io.image_writer import write_image
from data_tools.io.schema import MANIFEST_NAME

_NEAREST_COUNT = 3
# The latent interpolation passes through this many samples, with this many slices from each to the next.
_KEYFRAME_COUNT = 5
_INTERPOLATION_STEPS = 8
_NOVELTY_FILES = ("correlation.csv", "nearest.csv", "novelty.png", "metrics.json", "study/deck.html")


def sample_slices(
    model: PathLike, out: PathLike, *, data: PathLike | None = None, settings: SampleSettings | None = None
) -> Path:
    """Draw slices, check that they are new, and make a deck for a blinded rating study.

    Args:
        model: The output directory of `train_synthesizer`.
        out: The output directory.
        data: The prepared data on which the model was trained. By default, the path that the run recorded.
            Without it, only the slices and the interpolation are written.
        settings: How many slices, and their seed.

    Returns:
        The path of `report.html`.

    Example:
        >>> sample_slices("gan", "drawn", settings=SampleSettings(count=20))
    """
    settings = settings or SampleSettings()
    synthesizer = Synthesizer.load(model)
    prepared = _open_training_data(synthesizer, data)
    output_directory = claim_output_directory(
        out, "synthesize sample", inputs=[synthesizer.directory, *([prepared.directory] if prepared else [])]
    )
    with lock_directory(output_directory):
        latents = synthesizer.latents(settings.count, settings.seed)
        slices = synthesizer.draw(latents)
        interpolation = synthesizer.draw_interpolation(latents[:_KEYFRAME_COUNT], _INTERPOLATION_STEPS)
        names = [f"sample_{index:04d}" for index in range(len(slices))]
        remove_outputs(output_directory, (output_directory / name for name in ("report.html", *_NOVELTY_FILES)))
        with write_atomically(output_directory / "samples") as temporary_directory:
            for name, plane in zip(names, slices, strict=True):
                write_image(synthesizer.to_nifti(plane), temporary_directory / f"{name}.nii.gz")
                pages.write_slice_png(temporary_directory / f"{name}.png", plane)
        comparison = _write_comparison(output_directory, prepared, slices, names, settings.seed) if prepared else None
        pages.write_samples_report(
            output_directory, slices, interpolation, comparison, walk_columns=_INTERPOLATION_STEPS
        )
    return output_directory / "report.html"


def _open_training_data(synthesizer: Synthesizer, requested_directory: PathLike | None) -> PreparedData | None:
    recorded_path = synthesizer.directory.with_name(DATA_PATH_FILE)
    data_directory = requested_directory or (recorded_path.read_text("utf-8") if recorded_path.exists() else None)
    if not data_directory or not (requested_directory or Path(data_directory, MANIFEST_NAME).exists()):
        return None
    data = PreparedData.open(data_directory)
    is_training_data = data.compute_fingerprint("train") == synthesizer.metadata["data"]
    require(
        is_training_data or not requested_directory,
        f"{data.directory} does not have the training scans that this model learnt from.",
    )
    return data if is_training_data else None


def _write_comparison(
    output_directory: Path, data: PreparedData, slices: np.ndarray, names: list[str], seed: int
) -> dict[str, Any]:
    training_slices = read_middle_slices(data, "train")[:, 0]
    # Baselines only, because two visits of one subject would inflate the correlation.
    held_out_slices = np.concatenate(
        [read_middle_slices(data, split, baseline_only=True)[:, 0] for split in ("test", "validation")]
    )
    scorer = NoveltyScorer(training_slices)
    records = data.splits["train"]
    correlations = scorer.compute_correlations(slices)
    nearest_indices = np.argsort(-correlations, axis=1)[:, :_NEAREST_COUNT]
    _write_correlation_tables(output_directory, names, records, correlations, nearest_indices)
    metrics = {
        "training_slices": len(training_slices),
        "synthetic": scorer.compute_scores(slices),
        "unseen": scorer.compute_scores(held_out_slices),
    }
    write_json(output_directory / "metrics.json", metrics)
    real_slices = np.concatenate([held_out_slices, read_middle_slices(data, "train", baseline_only=True)[:, 0]])
    deck_size = write_rating_study(output_directory, real_slices, slices, seed)
    figure = pages.render_novelty_figure(slices, training_slices, correlations, nearest_indices)
    return {"metrics": metrics, "matrix": correlations, "figure": figure, "cards": deck_size}


def _write_correlation_tables(
    output_directory: Path,
    names: list[str],
    records: Sequence[Record],
    correlations: np.ndarray,
    nearest_indices: np.ndarray,
) -> None:
    """Write `correlations` (sample, training scan), and each sample's training scans at `nearest_indices`."""
    columns = [f"{record.index}: {record.subject}" for record in records]
    rounded = dict(zip(names, correlations.astype(float).round(4).tolist(), strict=True))
    correlation_rows = ({"sample": name} | dict(zip(columns, row, strict=True)) for name, row in rounded.items())
    write_csv(output_directory / "correlation.csv", correlation_rows)
    nearest_rows = (
        {
            "sample": name,
            "rank": rank,
            "subject": records[index].subject,
            "age": records[index].age,
            "correlation": rounded[name][index],
        }
        for name, indices in zip(names, nearest_indices, strict=True)
        for rank, index in enumerate(indices, 1)
    )
    write_csv(output_directory / "nearest.csv", nearest_rows)
