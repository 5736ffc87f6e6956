"""The coordinate network as a Keras model, and its training task."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from dani_tf.models.coordinate_net.architecture import COORDINATE_UNIT_MM, INPUT_GRID, LAYERS, apply_layers
from dani_tf.models.coordinate_net.examples import TrainingHead, generate_example
from dani_tf.models.layers.convolution import MatrixConvolution
from dani_tf.training.callbacks import CosineDecay
from dani_tf.training.input_pipeline import Batch, NumpyPipeline
from dani_tf.training.run import open_run
from dani_tf.training.settings import RunSettings
from dani_tf.training.task import TrainingTask, run_task
from dani_tf.training.trainer import Logs, Trainer, build_muon_optimizer
from data_tools.io.files import compute_digest

_NAME = "coordinate_net"
_LEARNING_RATE = 4e-3
_BATCH_SIZE = 8
_MASK_LOSS_WEIGHT = 2.0


class CoordinateNet(keras.Model):
    """`apply_layers` with trainable weights."""

    def __init__(self) -> None:
        super().__init__()
        self.convolutions = {
            name: MatrixConvolution(spec.width, spec.size, stride=spec.stride, relu=spec.relu)
            for name, spec in LAYERS.items()
        }
        self(np.zeros((1, *INPUT_GRID.shape, 1), np.float32))

    def call(self, volumes: tf.Tensor) -> tf.Tensor:
        return apply_layers(volumes, lambda name, features: self.convolutions[name](features), keras.ops)

    def get_named_weights(self) -> dict[str, np.ndarray]:
        """The weights by name, as `inference` reads them."""
        return {
            f"{name}_{part}": getattr(layer, part).numpy()
            for name, layer in self.convolutions.items()
            for part in ("kernel", "bias")
        }


class CoordinateTrainer(Trainer):
    """Minimises the Euclidean error of the intracranial coordinates, plus the cross-entropy of the mask."""

    def __init__(self) -> None:
        super().__init__({_NAME: CoordinateNet()}, {_NAME: build_muon_optimizer(_LEARNING_RATE)})

    def train_step(self, batch: Batch) -> Logs:
        mask = batch["intracranial"]
        with tf.GradientTape() as tape:
            coordinates, logits = tf.split(self.networks[_NAME](batch["image"]), [3, 1], axis=-1)
            distances = tf.sqrt(tf.reduce_sum(tf.square(coordinates - batch["coordinates"]), axis=-1) + 1e-4)
            error = tf.math.divide_no_nan(tf.reduce_sum(mask * distances), tf.reduce_sum(mask))
            cross_entropy = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(mask, logits[..., 0]))
            loss = error + _MASK_LOSS_WEIGHT * cross_entropy
        self.apply_gradients(self.compute_gradients(tape, {_NAME: loss}))
        return {"error_mm": COORDINATE_UNIT_MM * error, "cross_entropy": cross_entropy}


def train_coordinate_net(
    heads: Sequence[TrainingHead], run_directory: Path, settings: RunSettings
) -> dict[str, np.ndarray]:
    """Train, or resume, and return the named weights."""
    task = TrainingTask(
        build_trainer=CoordinateTrainer,
        pipeline=NumpyPipeline(len(heads), _BATCH_SIZE, settings.seed, partial(generate_example, heads)),
        callbacks=[CosineDecay(_NAME, _LEARNING_RATE)],
        bfloat16=False,
    )
    with open_run(run_directory, settings, compute_digest(len(heads))) as run:
        return run_task(run, task).networks[_NAME].get_named_weights()
