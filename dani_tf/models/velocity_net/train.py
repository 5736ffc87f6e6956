"""The training task of the `fast` preset."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.models.ageing.settings import VelocityNetSettings
from dani_tf.models.ageing.trainer import AgeingTrainer, Loss, build_validation, compute_loss_weights
from dani_tf.models.layers.discriminators import ImageDiscriminator
from dani_tf.models.velocity_net.examples import VelocityNetExamples
from dani_tf.models.velocity_net.losses import (
    compute_follow_up_loss,
    compute_hinge_voxel_loss,
    compute_smoothness_loss,
    compute_volume_loss,
)
from dani_tf.models.velocity_net.network import VelocityFieldNetwork
from dani_tf.models.velocity_net.signatures import build_signatures
from dani_tf.training.budget import TrainingProgress
from dani_tf.training.callbacks import CosineDecay, LossWeightScheduler
from dani_tf.training.export_criterion import ExportCriterion
from dani_tf.training.input_pipeline import Batch, InputPipeline
from dani_tf.training.run import Run
from dani_tf.training.task import ExportSpec, TrainingTask, run_task
from data_tools.cohort.cohort import DIAGNOSES
from data_tools.dataset.manifest import PreparedData

# The loss `name` has the setting `weight_<name>` and the TensorBoard tag `loss/<name>`.
LOSSES: dict[str, Loss] = {
    "def": lambda t: compute_smoothness_loss(t["velocity"], t["years"]),
    "vox": lambda t: compute_hinge_voxel_loss(t["image"], t["aged"], t["years"]),
    "reg": lambda t: compute_volume_loss(t["velocity"], t["regions"], t["change"], t["tolerance"], t["region_weights"]),
}
FOLLOW_UP_LOSSES: dict[str, Loss] = {
    "pair": lambda t: compute_follow_up_loss(
        t["pair_difference"], t["pair_gradient"], t["pair_mask"], t["pair_velocity"]
    ),
    "pair_reg": lambda t: compute_volume_loss(
        t["pair_velocity"], t["regions"], t["pair_change"], t["pair_tolerance"], t["pair_weights"]
    ),
}

# Export needs half the regional loss of a zero field. The floor applies where little change is expected, as in a young
# cohort: an error of about half the loss's tolerance then passes.
_MAX_ERROR_RATIO = 0.5
_MIN_BASELINE_ERROR = 0.25
# As published.
_DISCRIMINATOR_LEARNING_RATE = 2e-4
# The preview is the slice through the ventricles at this fraction of the height, with this intensity as white.
_PREVIEW_HEIGHT_FRACTION = 0.55
_PREVIEW_MAX_INTENSITY = 1.2


def build_generator(metadata: ModelMetadata, settings: VelocityNetSettings) -> VelocityFieldNetwork:
    curve = metadata.rate_factor_model.ventricle_curve
    ventricle_curve = curve.midpoint.item(), curve.width.item(), tuple(curve.amplitude[:, 0].tolist())
    grid = metadata.space.grid
    return VelocityFieldNetwork(grid, metadata.age_range, ventricle_curve, width=settings.width, sp=settings.sp)


def build_trainer(metadata: ModelMetadata, settings: VelocityNetSettings, *, is_longitudinal: bool) -> AgeingTrainer:
    """The generator, D_b if `settings.weight_b` is not 0, and the follow-up losses if `is_longitudinal`."""
    generator = build_generator(metadata, settings)
    discriminators = {}
    optimizers = {"generator": keras.optimizers.Adam(settings.learning_rate, beta_2=0.99)}
    if settings.weight_b:
        shape = generator.field_shape[1:]
        discriminators["b"] = ImageDiscriminator(shape, 1 + len(DIAGNOSES), width=8, hidden_units=64, batch_norm=False)
        optimizers["b"] = keras.optimizers.Adam(_DISCRIMINATOR_LEARNING_RATE, beta_1=0.5)
    losses = LOSSES | FOLLOW_UP_LOSSES if is_longitudinal else LOSSES
    return AgeingTrainer(generator, losses, discriminators, optimizers, micro_batch_size=settings.micro_batch)


def train_velocity_net(
    run: Run, settings: VelocityNetSettings, data: PreparedData, metadata: ModelMetadata, initial_model: Path | None
) -> None:
    """Train or resume, from the weights of the SavedModel `initial_model` if given, and export without calibration."""
    examples = VelocityNetExamples(data, metadata)
    is_2d = data.space.grid.shape[0] == 1
    default_batch_size, validation_example_count, criterion_example_count = (8, 48, 24) if is_2d else (1, 6, 8)
    pipeline = examples.build_pipeline("train", settings.batch_size or default_batch_size, settings.seed)
    validation = examples.build_pipeline("validation", 1, 0) if data.splits["validation"] else None

    def build_metadata(progress: TrainingProgress) -> dict[str, Any]:
        minutes = round(progress.seconds / 60, 1)
        return replace(metadata, steps=progress.step, minutes=minutes, is_calibrated=False).to_json()

    task = TrainingTask(
        build_trainer=partial(build_trainer, metadata, settings, is_longitudinal=examples.is_longitudinal),
        pipeline=pipeline,
        callbacks=[
            LossWeightScheduler(partial(compute_loss_weights, settings)),
            CosineDecay("generator", settings.learning_rate),
        ],
        build_validation=partial(
            build_validation,
            training=pipeline,
            validation=validation,
            max_example_count=validation_example_count,
            render_preview=_render_preview,
        ),
        initial_model=initial_model,
        export=ExportSpec(
            build_network=partial(build_generator, metadata, settings),
            evaluate_criterion=partial(_evaluate_criterion, pipeline, criterion_example_count),
            build_signatures=partial(build_signatures, metadata),
            build_metadata=build_metadata,
        ),
    )
    with data.open_shards("train").translate_read_errors():
        run_task(run, task)


def _evaluate_criterion(pipeline: InputPipeline, count: int, generator: VelocityFieldNetwork) -> ExportCriterion:
    """The regional loss on `count` training examples, relative to that of a zero velocity field."""
    error = baseline_error = 0.0
    for batch in pipeline.iterate_examples(count):
        tensors = batch | generator(batch)
        error += float(LOSSES["reg"](tensors)) / count
        baseline_error += float(LOSSES["reg"](tensors | {"velocity": tf.zeros_like(tensors["velocity"])})) / count
    baseline_error = max(baseline_error, _MIN_BASELINE_ERROR)
    return ExportCriterion("error in regional volumes", error, "a zero displacement", baseline_error, _MAX_ERROR_RATIO)


def _render_preview(tensors: Batch) -> tf.Tensor:
    """One slice of the first example, linearly extrapolated by -10, 0, 10 and 20 years."""
    slice_index = int(tensors["image"].shape[1] * _PREVIEW_HEIGHT_FRACTION)
    image = tensors["image"][0, slice_index]
    yearly_change = (tensors["aged"][0, slice_index] - image) / tensors["years"][0]
    return tf.stack([image + yearly_change * years for years in (-10, 0, 10, 20)]) / _PREVIEW_MAX_INTENSITY
