"""Schedules and logging. They are functions of the trainer's `completed_fraction`, so they span any budget."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

# Returns TensorBoard summaries by tag: scalars, or 2D images in [0, 1].
Validation = Callable[[], dict[str, Any]]
# The warm-up multiplies the learning rate by min(_INITIAL_RATE_FRACTION + completed fraction / _WARMUP_FRACTION, 1).
_INITIAL_RATE_FRACTION = 0.1
_WARMUP_FRACTION = 0.03


class LossWeightScheduler(keras.callbacks.Callback):
    """Sets the trainer's loss weights to `schedule(loss_names, completed_fraction)` before each batch."""

    def __init__(self, schedule: Callable[[Iterable[str], float], dict[str, float]]) -> None:
        super().__init__()
        self.schedule = schedule

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.model.set_loss_weights(self.schedule(self.model.loss_names, self.model.completed_fraction))


class CosineDecay(keras.callbacks.Callback):
    """Linear warm-up of one network's learning rate to `peak_rate` over 3% of the run, and cosine decay to 0."""

    def __init__(self, network_name: str, peak_rate: float) -> None:
        super().__init__()
        self.network_name = network_name
        self.peak_rate = peak_rate

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        fraction = self.model.completed_fraction
        warmup = min(_INITIAL_RATE_FRACTION + fraction / _WARMUP_FRACTION, 1)
        learning_rate = self.peak_rate * warmup * (1 + math.cos(math.pi * fraction)) / 2
        self.model.optimizers[self.network_name].learning_rate.assign(learning_rate)


class TensorBoardLogger(keras.callbacks.Callback):
    """Writes the mean of each log over every 1% of the run, and `validate()` at `validation_count` even intervals."""

    def __init__(self, directory: Path, validate: Validation, validation_count: int) -> None:
        super().__init__()
        self.directory = directory
        self.validate = validate
        self.validation_count = validation_count
        self.pending_logs: dict[str, list[float]] = defaultdict(list)

    def on_train_begin(self, logs: Any = None) -> None:
        self.writer = tf.summary.create_file_writer(str(self.directory))
        self.fraction = self.model.completed_fraction

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        for tag, value in logs.items():
            self.pending_logs[tag].append(value)
        previous_fraction = self.fraction
        self.fraction = self.model.completed_fraction
        summaries: dict[str, Any] = {}
        if int(100 * self.fraction) > int(100 * previous_fraction):
            summaries = {tag: np.mean(values) for tag, values in self.pending_logs.items()}
            self.pending_logs.clear()
        if int(self.validation_count * self.fraction) > int(self.validation_count * previous_fraction):
            summaries |= self.validate()
        with self.writer.as_default(step=batch + 1):
            for tag, value in summaries.items():
                if np.ndim(value):
                    tf.summary.image(tag, np.clip(value, 0, 1)[None, :, :, None])
                else:
                    tf.summary.scalar(tag, value)

    def on_train_end(self, logs: Any = None) -> None:
        self.writer.close()
