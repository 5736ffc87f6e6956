"""The trainer of both ageing models: a conditional adversarial autoencoder with scheduled loss weights."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dani_tf.models.ageing.settings import PUBLISHED_EPOCHS, AgeingSettings
from dani_tf.models.layers.adversarial_losses import compute_discriminator_loss, generator_loss
from dani_tf.training.callbacks import Validation
from dani_tf.training.input_pipeline import Batch, InputPipeline
from dani_tf.training.trainer import Gradients, Logs, Trainer, average_micro_batches

Loss = Callable[[Batch], tf.Tensor]
# The paper's l and v.
_PROFILE_DECAY = 0.99
_PROFILE_FACTOR = 10.0


def compute_loss_weights(settings: AgeingSettings, names: Iterable[str], completed_fraction: float) -> dict[str, float]:
    """The profile weight functions (PWF) of Ravi et al.: w(e) = l^e (b - limit) + limit, from the setting b.

    The limit is b / v for the deformation loss and b v for the others. Any run is mapped onto the paper's 400 epochs.
    Without `settings.pwf`, w = b.
    """
    decay = _PROFILE_DECAY ** (completed_fraction * PUBLISHED_EPOCHS if settings.pwf else 0)
    weights = {}
    for name in names:
        initial_weight = getattr(settings, f"weight_{name}")
        limit = initial_weight / _PROFILE_FACTOR if name == "def" else initial_weight * _PROFILE_FACTOR
        weights[name] = decay * (initial_weight - limit) + limit
    return weights


class AgeingTrainer(Trainer):
    """Trains `generator` (E and G) on the weighted sum of `losses` and of the adversarial losses (Eq. 6).

    The generator maps a batch to further named tensors. Each loss maps all of those to a scalar, and each discriminator
    maps them to its logits for real and for generated examples. `penalty` is added without a weight. A network without
    an optimiser is frozen, as the discriminators are in personalisation.
    """

    def __init__(
        self,
        generator: keras.Layer,
        losses: Mapping[str, Loss],
        discriminators: Mapping[str, keras.Layer],
        optimizers: Mapping[str, keras.Optimizer],
        *,
        micro_batch_size: int,
        penalty: Loss | None = None,
    ) -> None:
        super().__init__({"generator": generator, **discriminators}, optimizers)
        self.loss_functions = dict(losses)
        self.discriminator_names = tuple(discriminators)
        self.micro_batch_size = micro_batch_size
        self.penalty = penalty
        self.loss_names = (*losses, *discriminators)
        # A variable, because tracing would turn a Python number into a constant.
        self.loss_weight_values = keras.Variable([1.0] * len(self.loss_names), dtype="float32", trainable=False)

    def set_loss_weights(self, weights: Mapping[str, float]) -> None:
        self.loss_weight_values.assign([weights[name] for name in self.loss_names])

    def evaluate_losses(self, batch: Batch) -> tuple[Logs, Batch]:
        """The unweighted non-adversarial losses, and `batch` with the generator's outputs."""
        tensors = batch | self.networks["generator"](batch)
        return {name: function(tensors) for name, function in self.loss_functions.items()}, tensors

    @tf.function(autograph=False)
    def validate_batch(self, batch: Batch, render_preview: Callable[[Batch], tf.Tensor]) -> tuple[Logs, tf.Tensor]:
        """The losses and the preview of `batch`. It is traced once for each `render_preview`."""
        losses, tensors = self.evaluate_losses(batch)
        return losses, render_preview(tensors)

    def train_step(self, batch: Batch) -> Logs:
        gradients, logs = average_micro_batches(self._differentiate_losses, batch, max_size=self.micro_batch_size)
        self.apply_gradients(gradients)
        return logs

    def _differentiate_losses(self, batch: Batch) -> tuple[Gradients, Logs]:
        weights = dict(zip(self.loss_names, tf.unstack(self.loss_weight_values.value), strict=True))
        with tf.GradientTape(persistent=True) as tape:
            losses, tensors = self.evaluate_losses(batch)
            discriminator_losses = {}
            for name in self.discriminator_names:
                real_logits, generated_logits = self.networks[name](tensors)
                losses[name] = generator_loss(generated_logits)
                discriminator_losses[name] = compute_discriminator_loss(real_logits, generated_logits)
            total = tf.add_n([weights[name] * loss for name, loss in losses.items()])
            if self.penalty:
                total += self.penalty(tensors)
        groups = {"loss": losses | {"total": total}, "discriminator": discriminator_losses, "weight": weights}
        logs = {f"{group}/{name}": value for group, values in groups.items() for name, value in values.items()}
        objectives = {"generator": total, **discriminator_losses}
        return self.compute_gradients(tape, {name: objectives[name] for name in self.optimizers}), logs


def build_validation(
    trainer: AgeingTrainer,
    *,
    training: InputPipeline,
    validation: InputPipeline | None,
    max_example_count: int,
    render_preview: Callable[[Batch], tf.Tensor],
) -> Validation:
    """A function that returns the losses on `validation`, and a preview of its first example ageing.

    `render_preview` maps the generator's tensors to images (age, row, column) in [0, 1]. Without `validation` there
    are no losses, and the preview is of the first example of `training`.
    """
    pipeline, count = (validation, min(validation.item_count, max_example_count)) if validation else (training, 1)

    def validate() -> dict[str, Any]:
        results = (trainer.validate_batch(batch, render_preview) for batch in pipeline.iterate_examples(count))
        losses, previews = zip(*results, strict=True)
        means = {f"validation/{name}": np.mean([row[name] for row in losses]) for name in losses[0] if validation}
        return means | {"ageing": np.hstack(list(previews[0].numpy()))[::-1]}

    return validate
