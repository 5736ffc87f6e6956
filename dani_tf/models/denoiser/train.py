"""`denoise train`: from scans to an exported denoiser."""

import math
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import numpy as np
import tensorflow as tf

from dani_tf.models.denoiser.basic_networks import SHAPE_MULTIPLE
from dani_tf.models.denoiser.examples import generate_patch_example, generate_slice_example
from dani_tf.models.denoiser.noise_estimation import estimate_noise
from dani_tf.models.denoiser.patches import LEVEL_STRIDE, TrainingScan
from dani_tf.models.denoiser.settings import DenoiserSettings
from dani_tf.models.denoiser.signatures import build_signatures
from dani_tf.models.denoiser.sources import get_middle_slice, open_clean_scans
from dani_tf.models.denoiser.trainer import ERROR_FLOOR, DenoiserEnsemble, DenoiserTrainer
from dani_tf.training.callbacks import CosineDecay
from dani_tf.training.export_criterion import ExportCriterion
from dani_tf.training.input_pipeline import Example, NumpyPipeline
from dani_tf.training.run import Run, open_run
from dani_tf.training.run_directory import read_run_record
from dani_tf.training.subject_hashes import record_training_subjects
from dani_tf.training.task import ExportSpec, TrainingTask, run_task
from data_tools.cohort.cohort import Cohort
from data_tools.cohort.exclusion import save_exclusion_rules
from data_tools.errors import require
from data_tools.imaging.grid import compute_bounding_box
from data_tools.imaging.image import Scan
from data_tools.imaging.noise import estimate_tissue_intensity
from data_tools.io.files import PathLike
from data_tools.runtime.parallel import map_in_parallel

_VALIDATION_SCAN_COUNT = 24
_VALIDATION_BATCH_COUNT = 12
_CRITERION_EXAMPLE_COUNT = 24
# The 3D network is initialised as a Wiener filter, so a short run removes only a small fraction of its error.
_MAX_ERROR_RATIO = 0.9
_estimate_noise = tf.function(estimate_noise, input_signature=[tf.TensorSpec((None, None, None))], autograph=False)


def train_denoiser(source: Cohort | PathLike, out: PathLike, settings: DenoiserSettings | None = None) -> Path:
    """Train a denoiser, or resume, and export it. Noise is added to the scans, which may have their own.

    Args:
        source: A cohort, or the output directory of `prepare`. The denoiser is trained on its `train` split.
        out: The run's directory: new, empty, or that of the same run.
        settings: By default, the `fast` preset for 3,000 steps.

    Returns:
        The run's directory, which `denoise` takes as its `model`.

    Example:
        >>> run = train_denoiser(read_cohort("cohort.csv"), "denoiser", DenoiserSettings(max_minutes=40))
    """
    settings = (settings or DenoiserSettings()).resolve_budget(out)
    scans = open_clean_scans(source, out)
    training = scans.get_split("train")
    validation = scans.splits["validation"][:_VALIDATION_SCAN_COUNT]
    with open_run(out, settings, scans.fingerprint(), inputs=scans.files) as run, tempfile.TemporaryFile() as file:
        if run.is_chief:
            save_exclusion_rules(run.directory, scans.exclusions)
            record_training_subjects(run.directory, (scan.subject for scan in training))
        load_scan = partial(load_training_scan, is_2d=bool(settings.snrs))
        readers = [scan.read_scan for scan in (*training, *validation)]
        mapped_scans = _memory_map_scans(map_in_parallel(load_scan, readers, title="read"), file)
        train_on_scans(run, settings, mapped_scans[: len(training)], mapped_scans[len(training) :])
    return run.directory


def _memory_map_scans(scans: Iterable[TrainingScan], file: IO[bytes]) -> list[TrainingScan]:
    """Write the voxels of `scans` to `file` and map them, so that memory use does not grow with the cohort."""
    shapes = []
    empty_scans = []
    for scan in scans:
        scan.voxels.tofile(file)
        shapes.append(scan.voxels.shape)
        empty_scans.append(replace(scan, voxels=np.empty(0)))
    file.flush()
    arrays = np.split(np.memmap(file, np.float16, "r"), list(accumulate(map(math.prod, shapes[:-1]))))
    return [
        replace(scan, voxels=array.reshape(shape))
        for scan, array, shape in zip(empty_scans, arrays, shapes, strict=True)
    ]


def load_training_scan(read_scan: Callable[[], Scan], *, is_2d: bool = False) -> TrainingScan:
    """A cropped, normalised scan with its noise estimate. If `is_2d`, its middle slice, assumed free of noise."""
    scan = read_scan()
    signal = get_middle_slice(scan.signal) if is_2d else scan.signal
    require(signal.any(), f"{scan.name} has nothing in its middle slice. Exclude it from the cohort.")
    signal = signal[compute_bounding_box(signal > 0, 6)]
    signal = np.minimum(signal / np.float32(estimate_tissue_intensity(signal)), 100)
    voxel_mm = float(np.median(scan.grid.voxel_mm))
    if is_2d:
        return TrainingScan(signal.astype(np.float16), voxel_mm, np.empty(0), np.empty(0))
    noise = _estimate_noise(signal)
    level = np.asarray(noise.level)[::LEVEL_STRIDE, ::LEVEL_STRIDE, ::LEVEL_STRIDE].copy()
    voxels = (signal / np.asarray(noise.white)).astype(np.float16)
    return TrainingScan(voxels, voxel_mm, np.asarray(noise.spectrum), level)


def train_on_scans(
    run: Run, settings: DenoiserSettings, training: Sequence[TrainingScan], validation: Sequence[TrainingScan]
) -> None:
    """Train or resume the open `run`, and export it."""
    is_guided = not settings.snrs and read_run_record(run.directory)["has_guided_denoiser"]
    build_network = partial(DenoiserEnsemble, settings, is_guided=is_guided)
    pipeline = _build_pipeline(training, settings)
    task = TrainingTask(
        build_trainer=partial(DenoiserTrainer, settings, is_guided=is_guided),
        pipeline=pipeline,
        callbacks=[CosineDecay("denoisers", settings.learning_rate)],
        build_validation=lambda trainer: partial(_compute_validation_loss, trainer, validation, settings),
        bfloat16=settings.bfloat16,
        export=ExportSpec(
            build_network=build_network,
            evaluate_criterion=partial(_evaluate_criterion, build_network, pipeline),
            build_signatures=partial(build_signatures, settings.snrs),
            build_metadata=lambda progress: {
                "kind": "denoiser",
                "settings": settings.to_json(),
                "steps": progress.step,
                "guided": is_guided,
            },
        ),
    )
    run_task(run, task)


def _build_pipeline(scans: Sequence[TrainingScan], settings: DenoiserSettings) -> NumpyPipeline:
    """Patches for the 3D network, or for the published ones whole slices that are padded to one shape."""
    max_lengths = [max(scan.voxels.shape[axis] for scan in scans) for axis in (1, 2)]
    slice_shape = [1, *(length + -length % SHAPE_MULTIPLE for length in max_lengths)]

    def generate_example(index: int, rng: np.random.Generator) -> Example:
        if not settings.snrs:
            return generate_patch_example(scans[index], rng)
        voxels = np.asarray(scans[index].voxels, np.float32)
        padding = [(0, padded - length) for padded, length in zip(slice_shape, voxels.shape, strict=True)]
        return generate_slice_example(np.pad(voxels, padding), settings.snrs, rng)

    return NumpyPipeline(len(scans), settings.batch_size, settings.seed, generate_example)


def _compute_validation_loss(
    trainer: DenoiserTrainer, scans: Sequence[TrainingScan], settings: DenoiserSettings
) -> dict[str, Any]:
    if not scans:
        return {}
    batches = _build_pipeline(scans, settings).build_dataset().take(_VALIDATION_BATCH_COUNT)
    return {"validation/total": np.mean([trainer.compute_batch_loss(batch) for batch in batches])}


def _evaluate_criterion(
    build_network: Callable[[], DenoiserEnsemble], pipeline: NumpyPipeline, network: DenoiserEnsemble
) -> ExportCriterion:
    """The error on training examples, relative to the lower of the noisy input's and an untrained network's.

    Of several networks, the one with the highest ratio counts.
    """
    untrained = build_network()
    errors = [
        [network(batch)[0], untrained(batch)[0], np.mean(np.square(batch["noisy"][0] - batch["target"]), (1, 2, 3))]
        for batch in pipeline.iterate_examples(_CRITERION_EXAMPLE_COUNT)
    ]
    # A geometric mean, which weights all noise levels equally.
    trained_errors, *other_errors = np.exp(np.mean(np.log(np.add(errors, ERROR_FLOOR)), axis=0))
    baseline_errors = np.minimum(*other_errors)
    index = np.argmax(trained_errors / baseline_errors)
    error, baseline_error = float(trained_errors[index]), float(baseline_errors[index])
    return ExportCriterion("squared error", error, "not training", baseline_error, _MAX_ERROR_RATIO)
