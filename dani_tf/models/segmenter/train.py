"""The segmenter's training step, signatures and task."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from dani_tf.models.segmenter.augmentation.heads import LabelledHead
from dani_tf.models.segmenter.examples import generate_example
from dani_tf.models.segmenter.losses import compute_segmenter_losses
from dani_tf.models.segmenter.network import CHANNEL_COUNT, build_segmenter
from dani_tf.training.callbacks import CosineDecay
from dani_tf.training.export import Signature
from dani_tf.training.export_criterion import ExportCriterion
from dani_tf.training.input_pipeline import Batch, NumpyPipeline
from dani_tf.training.run import open_run
from dani_tf.training.settings import RunSettings
from dani_tf.training.task import ExportSpec, TrainingTask, run_task
from dani_tf.training.trainer import Logs, Trainer, build_muon_optimizer
from data_tools.anatomy.label_schema import PARENT_BY_STRUCTURE, PARENT_STRUCTURE_COUNT
from data_tools.io.files import compute_digest

_LEARNING_RATE = 3e-3
_CRITERION_EXAMPLE_COUNT = 8
_MAX_ERROR_RATIO = 0.7


class SegmenterTrainer(Trainer):
    """Trains on augmented pairs: two patches of one head, which differ in their acquisition or by atrophy."""

    def __init__(self, learning_rate: float) -> None:
        super().__init__({"segmenter": build_segmenter()}, {"segmenter": build_muon_optimizer(learning_rate)})

    def train_step(self, batch: Batch) -> Logs:
        image, prior = (tf.reshape(batch[name], [-1, *batch[name].shape[2:]]) for name in ("image", "prior"))
        with tf.GradientTape() as tape:
            losses = compute_segmenter_losses(self.networks["segmenter"]([image, prior]), batch)
            total = tf.add_n(list(losses.values()))
        self.apply_gradients(self.compute_gradients(tape, {"segmenter": total}))
        return losses


def train_segmenter(
    heads: Sequence[LabelledHead],
    output_directory: Path,
    settings: RunSettings,
    initial_model: Path | None = None,
    *,
    bfloat16: bool | None = None,
) -> None:
    """Train or resume, and export. Fine-tuning the SavedModel `initial_model` uses half the learning rate."""
    learning_rate = _LEARNING_RATE / 2 if initial_model else _LEARNING_RATE
    pipeline = NumpyPipeline(len(heads), 1, settings.seed, partial(generate_example, heads))
    task = TrainingTask(
        build_trainer=partial(SegmenterTrainer, learning_rate),
        pipeline=pipeline,
        callbacks=[CosineDecay("segmenter", learning_rate)],
        bfloat16=bfloat16,
        initial_model=initial_model,
        export=ExportSpec(
            build_network=build_segmenter,
            evaluate_criterion=partial(_evaluate_criterion, pipeline),
            build_signatures=build_signatures,
            build_metadata=lambda progress: {"kind": "segmenter", "people": len(heads), "steps": progress.step},
        ),
    )
    with open_run(output_directory, settings, compute_digest(len(heads))) as run:
        run_task(run, task)


def _evaluate_criterion(pipeline: NumpyPipeline, network: keras.Model) -> ExportCriterion:
    """The fraction of misclassified voxels, relative to that of the atlas prior."""
    error = atlas_error = 0.0
    for example in map(pipeline.get_example, range(_CRITERION_EXAMPLE_COUNT)):
        # The prior has half the resolution, and its first channels are the parent structures.
        expected = PARENT_BY_STRUCTURE[example["structure"][:, 1::2, 1::2, 1::2]]
        logits = network([example["image"], example["prior"]]).numpy()[:, 1::2, 1::2, 1::2, :-1]
        error += np.mean(PARENT_BY_STRUCTURE[logits.argmax(axis=-1)] != expected)
        atlas_error += np.mean(example["prior"][..., :PARENT_STRUCTURE_COUNT].argmax(axis=-1) != expected)
    return ExportCriterion("misclassification rate", error, "the atlas alone", atlas_error, _MAX_ERROR_RATIO)


def build_signatures(network: keras.Model) -> dict[str, Signature]:
    """The functions of the segmenter's SavedModel, by name."""
    inputs = {name: tf.TensorSpec(x.shape) for name, x in zip(("image", "prior"), network.inputs, strict=True)}
    last_convolution, classifier = network.layers[-2:]
    trunk = keras.Model(network.inputs, last_convolution.input)

    def compute_posteriors(image: tf.Tensor, prior: tf.Tensor) -> dict[str, tf.Tensor]:
        """`posteriors` (batch, slice, row, column, structure), and each voxel's logit of the right hemisphere."""
        features = last_convolution(trunk([image, prior]))
        rows = tf.reshape(features, [-1, features.shape[-1]])
        # Two matrix products are faster than splitting the result of one.
        posteriors = tf.nn.softmax(tf.nn.bias_add(rows @ classifier.kernel[:, :-1], classifier.bias[:-1]))
        right_logit = tf.linalg.matvec(rows, classifier.kernel[:, -1]) + classifier.bias[-1]
        shape = tf.shape(features)[:-1]
        return {
            "posteriors": tf.reshape(posteriors, tf.concat([shape, [CHANNEL_COUNT - 1]], 0)),
            "right_logit": tf.reshape(right_logit, shape),
        }

    def compute_subsampled_logits(image: tf.Tensor, prior: tf.Tensor) -> dict[str, tf.Tensor]:
        """The structures' logits at the voxels whose three indices are odd, in two thirds of the time."""
        return {"logits": classifier(last_convolution(trunk([image, prior]), stride=2))[..., :-1]}

    return {"serving_default": (compute_posteriors, inputs), "subsampled": (compute_subsampled_logits, inputs)}
