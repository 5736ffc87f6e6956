"""`synthesize train`: the DCGAN's examples, training step, signature and task."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dani_tf.models.dcgan.model import DATA_PATH_FILE
from dani_tf.models.dcgan.network import LATENT_SIZE, SIZE_MULTIPLE, build_discriminator, build_generator
from dani_tf.models.dcgan.settings import PUBLISHED_EPOCHS, SynthesisSettings
from dani_tf.models.layers.adversarial_losses import compute_discriminator_loss, compute_energy_loss, generator_loss
from dani_tf.training.budget import Budget
from dani_tf.training.callbacks import CosineDecay
from dani_tf.training.export import Signature
from dani_tf.training.export_criterion import ExportCriterion
from dani_tf.training.input_pipeline import Batch, Example, NumpyPipeline
from dani_tf.training.run import open_run
from dani_tf.training.task import ExportSpec, TrainingTask, run_task
from dani_tf.training.trainer import Logs, Trainer
from data_tools.dataset.manifest import PreparedData, get_middle_slice_index, read_middle_slices
from data_tools.imaging.grid import Box, compute_bounding_box
from data_tools.io.files import PathLike, write_text

_MAX_SHIFT_PIXELS = 2
_CUTOUT_PROBABILITY = 0.5
_GRADIENT_PENALTY_WEIGHT = 0.05
_ENERGY_WEIGHT = 12.0
# The index of each slice's augmentation in an example.
_REAL = 0
_GENERATED = 1
# Well below CSF. The signature sets lower intensities to 0, as in the background of a real slice.
_BACKGROUND_THRESHOLD = 0.05
_CRITERION_EXAMPLE_COUNT = 64
_MAX_ERROR_RATIO = 0.6
# `MinibatchStdDev` and the energy loss are computed on each replica.
_MIN_REPLICA_BATCH_SIZE = 4


def train_synthesizer(data: PathLike, out: PathLike, settings: SynthesisSettings | None = None) -> Path:
    """Train a DCGAN on the middle axial slice, or resume, and export it.

    Args:
        data: The output directory of `prepare`. The DCGAN is trained on its `train` split.
        out: The run's directory: new, empty, or that of the same run.
        settings: By default, the `fast` preset for 18,000 steps.

    Returns:
        The run's directory, which `sample_slices` takes as its `model`.

    Example:
        >>> run = train_synthesizer("data", "gan", SynthesisSettings(max_minutes=10))
    """
    settings = (settings or SynthesisSettings()).resolve_budget(out)
    prepared = PreparedData.open(data)
    prepared.require_subject_count("train", 2)
    with open_run(out, settings, prepared.compute_fingerprint("train"), inputs=[prepared.directory]) as run:
        if run.is_chief:
            write_text(run.directory / DATA_PATH_FILE, str(prepared.directory))
        run_task(run, _build_task(settings, prepared, run.strategy.num_replicas_in_sync))
    return run.directory


def _build_task(settings: SynthesisSettings, data: PreparedData, replica_count: int) -> TrainingTask:
    refined = settings.refined
    slices = read_middle_slices(data, "train", settings.neighbours)
    shape = slices.shape[2:]
    slices = slices.reshape(-1, *shape)
    # The template's midline is the centre of its grid, so mirroring is valid. An aligned cohort's need not be.
    if refined and not data.space.aligned:
        slices = np.concatenate([slices, slices[..., ::-1]])
    box = compute_bounding_box(slices.max(axis=0) > 0)
    slices = slices[:, *box]
    slices = np.pad(slices, [(0, 0), *((0, -length % SIZE_MULTIPLE) for length in slices.shape[1:])])
    mean_slice = slices.mean(axis=0)
    batch_size = max(settings.batch_size, _MIN_REPLICA_BATCH_SIZE * replica_count) if refined else settings.batch_size
    has_budget = settings.steps or settings.max_minutes or refined
    middle_index = get_middle_slice_index(data)
    grid = data.space.grid.crop_to_box((slice(middle_index, middle_index + 1), *(slice(0, n) for n in shape)))
    return TrainingTask(
        build_trainer=partial(DcganTrainer, mean_slice, settings),
        pipeline=NumpyPipeline(len(slices), batch_size, settings.seed, partial(generate_example, slices, refined)),
        callbacks=[CosineDecay(name, settings.learning_rate) for name in ("generator", "discriminator") if refined],
        build_validation=lambda trainer: partial(_render_preview, trainer.networks["generator"]),
        budget=None if has_budget else Budget(math.ceil(PUBLISHED_EPOCHS * len(slices) / batch_size)),
        export=ExportSpec(
            build_network=partial(build_generator, mean_slice, settings.width, refined=refined),
            evaluate_criterion=partial(_evaluate_criterion, slices),
            build_signatures=partial(build_signatures, box, shape),
            build_metadata=lambda progress: {
                "kind": "synthesis",
                "settings": settings.to_json(),
                "steps": progress.step,
                "latent": LATENT_SIZE,
                "grid": grid.to_json(),
                "data": data.compute_fingerprint("train"),
            },
        ),
    )


def generate_example(slices: np.ndarray, augment: bool, index: int, rng: np.random.Generator) -> Example:
    """`slices[index]` as `real`, a `latent`, and the augmentations of the real and of the generated slice.

    `row_shifts` and `column_shifts` are translation matrices, and `cutout_masks` may zero a third of each axis. Unless
    `augment`, they are the identity.
    """
    shape = np.array(slices.shape[1:])
    example = {"real": slices[index], "latent": _sample_latents(rng, 1)[0]}
    for name, length in zip(("row_shifts", "column_shifts"), shape, strict=True):
        shifts = rng.integers(-_MAX_SHIFT_PIXELS, _MAX_SHIFT_PIXELS + 1, 2) * augment
        example[name] = np.stack([np.eye(length, k=shift, dtype=np.float32) for shift in shifts])
    example["cutout_masks"] = np.ones((2, *shape), np.float32)
    for mask in example["cutout_masks"]:
        if augment and rng.random() < _CUTOUT_PROBABILITY:
            corner = rng.integers(0, shape) - shape // 6
            mask[tuple(map(slice, np.maximum(corner, 0), corner + shape // 3, strict=True))] = 0
    return example


def _sample_latents(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.uniform(-1, 1, (count, LATENT_SIZE)).astype(np.float32)


class DcganTrainer(Trainer):
    """Simultaneous updates of both networks, with differentiable augmentation (Zhao et al., 2020) against overfitting.

    If `settings.refined`, the discriminator has the R1 gradient penalty (Mescheder et al., 2018), and the generator
    has the energy loss.
    """

    def __init__(self, mean_slice: np.ndarray, settings: SynthesisSettings) -> None:
        refined = settings.refined
        discriminator = build_discriminator(mean_slice.shape, settings.width, settings.dropout, refined=refined)
        generator = build_generator(mean_slice, settings.width, refined=refined)
        networks = {"generator": generator, "discriminator": discriminator}
        betas = (0.0, 0.99) if refined else (0.5, 0.999)
        super().__init__(networks, {name: keras.optimizers.Adam(settings.learning_rate, *betas) for name in networks})
        self.refined = refined

    def train_step(self, batch: Batch) -> Logs:
        with tf.GradientTape(persistent=True) as tape:
            generated = self.networks["generator"](batch["latent"], training=True)
            generated_logits = self._compute_logits(generated, batch, _GENERATED)
            with tf.GradientTape() as input_tape:
                input_tape.watch(batch["real"])
                real_logits = self._compute_logits(batch["real"], batch, _REAL)
            losses = {
                "generator": generator_loss(generated_logits),
                "discriminator": compute_discriminator_loss(real_logits, generated_logits),
            }
            if self.refined:
                losses["generator"] += _ENERGY_WEIGHT * compute_energy_loss(batch["real"], generated)
                squared_norms = tf.reduce_sum(tf.square(input_tape.gradient(real_logits, batch["real"])), [1, 2])
                losses["discriminator"] += _GRADIENT_PENALTY_WEIGHT * tf.reduce_mean(squared_norms)
        self.apply_gradients(self.compute_gradients(tape, losses))
        return {f"loss/{name}": value for name, value in losses.items()}

    def _compute_logits(self, slices: tf.Tensor, batch: Batch, augmentation_index: int) -> tf.Tensor:
        shifted = batch["row_shifts"][:, augmentation_index] @ slices @ batch["column_shifts"][:, augmentation_index]
        return self.networks["discriminator"](shifted * batch["cutout_masks"][:, augmentation_index], training=True)


def build_signatures(box: Box, shape: tuple[int, ...], generator: keras.Model) -> dict[str, Signature]:
    """`serving_default` returns slices of `shape`, with the generator's output in `box` and 0 elsewhere."""

    def generate_slices(latent: tf.Tensor) -> dict[str, tf.Tensor]:
        rows, columns = box
        generated = generator(latent)[:, : rows.stop - rows.start, : columns.stop - columns.start]
        padding = [(extent.start, length - extent.stop) for extent, length in zip(box, shape, strict=True)]
        return {"slices": tf.pad(tf.where(generated > _BACKGROUND_THRESHOLD, generated, 0), [(0, 0), *padding])}

    return {"serving_default": (generate_slices, {"latent": tf.TensorSpec((None, LATENT_SIZE))})}


def _render_preview(generator: keras.Model) -> dict[str, Any]:
    generated = np.asarray(generator(_sample_latents(np.random.default_rng(0), 6)), np.float32)
    return {"samples": np.hstack(list(generated))[::-1] / 1.2}


def _evaluate_criterion(slices: np.ndarray, generator: keras.Model) -> ExportCriterion:
    """The energy distance from generated to real `slices`, relative to that from their mean."""
    rng = np.random.default_rng(0)
    real, other_real = tf.constant(slices[rng.integers(len(slices), size=(2, _CRITERION_EXAMPLE_COUNT))], tf.float32)
    generated = generator(_sample_latents(rng, _CRITERION_EXAMPLE_COUNT))
    mean = tf.broadcast_to(np.float32(slices.mean(axis=0)), real.shape)
    offset = compute_energy_loss(real, other_real)
    error, baseline_error = (float(compute_energy_loss(real, images) - offset) for images in (generated, mean))
    return ExportCriterion("energy distance from real slices", error, "their mean", baseline_error, _MAX_ERROR_RATIO)
