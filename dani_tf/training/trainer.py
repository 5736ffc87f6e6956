"""The base class of every trainable model, and gradient accumulation."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from dani_tf.training.input_pipeline import SAMPLE_WEIGHT, Batch

Logs = dict[str, tf.Tensor]
Gradients = dict[str, list[tf.Tensor]]


class Trainer(keras.Model):
    """A model with named `networks`, and one of `optimizers` for each network that is trained.

    Subclasses implement `train_step`. The training loop updates `completed_fraction`, which callbacks read.
    """

    def __init__(self, networks: dict[str, keras.Layer], optimizers: Mapping[str, keras.Optimizer]) -> None:
        super().__init__()
        self.networks = networks
        self.completed_fraction = 0.0
        self.built = True
        self.compile(optimizer=None, jit_compile=False)
        self.optimizers = dict(optimizers)
        for name, optimizer in optimizers.items():
            optimizer.build(networks[name].trainable_variables)

    @property
    def network_weights(self) -> list[keras.Variable]:
        return [variable for network in self.networks.values() for variable in network.weights]

    @property
    def checkpoint_variables(self) -> list[keras.Variable]:
        """The state in a checkpoint, as a flat list, because object-based checkpoints omit layers in a dict.

        It starts with the first network's weights, so that those can be restored alone.
        """
        return [
            *self.network_weights,
            *(v for optimizer in self.optimizers.values() for v in optimizer.variables),
            # Dropout's seeds, which `weights` omits.
            *(v for network in self.networks.values() for v in network.variables if v.name == "seed_generator_state"),
        ]

    def reset_optimizers(self) -> None:
        """Zero the optimisers' moments and iteration counts."""
        for optimizer in self.optimizers.values():
            for variable in optimizer.variables:
                if variable is not optimizer.learning_rate:
                    variable.assign(tf.zeros(variable.shape, variable.dtype))

    def compute_gradients(self, tape: tf.GradientTape, losses: dict[str, tf.Tensor]) -> Gradients:
        """The gradient of each named network's loss with respect to that network's weights."""
        zero = tf.UnconnectedGradients.ZERO
        return {
            name: tape.gradient(loss, self.networks[name].trainable_variables, unconnected_gradients=zero)
            for name, loss in losses.items()
        }

    def apply_gradients(self, gradients: Gradients) -> None:
        """Update each network. Keras sums the gradients over replicas, so they are divided by the replica count."""
        replica_count = tf.distribute.get_replica_context().num_replicas_in_sync
        for name, values in gradients.items():
            scaled_values = values if replica_count == 1 else [value / replica_count for value in values]
            self.optimizers[name].apply(scaled_values, self.networks[name].trainable_variables)


def build_muon_optimizer(learning_rate: float) -> keras.Optimizer:
    """Muon, with the hyperparameters of the segmenter, the coordinate network and the 3D denoiser."""
    return keras.optimizers.Muon(learning_rate, momentum=0.9, adam_beta_2=0.99, weight_decay=0.05)


def average_micro_batches(function: Callable[[Batch], Any], batch: Batch, *, max_size: int) -> Any:
    """The mean of `function`, a nest of tensors, over equal micro-batches of at most `max_size`, run sequentially."""
    batch_size = next(iter(batch.values())).shape[0]
    size = max(n for n in range(1, max_size + 1) if batch_size % n == 0)
    count = batch_size // size

    def compute_weighted_result(micro_batch: Batch) -> Any:
        result = function(micro_batch)
        if SAMPLE_WEIGHT not in micro_batch:
            return result
        return tf.nest.map_structure(lambda value: value * micro_batch[SAMPLE_WEIGHT][0], result)

    if count == 1:
        return compute_weighted_result(batch)
    stacked = {name: tf.reshape(value, [count, size, *value.shape[1:]]) for name, value in batch.items()}
    traced = tf.function(compute_weighted_result).get_concrete_function({name: v[0] for name, v in stacked.items()})

    def add_micro_batch(index: tf.Tensor, mean: Any) -> tuple[tf.Tensor, Any]:
        result = traced({name: value[index] for name, value in stacked.items()})
        return index + 1, tf.nest.map_structure(lambda total, value: total + value / count, mean, result)

    zeros = tf.nest.map_structure(lambda output: tf.zeros(output.shape), traced.structured_outputs)
    return tf.while_loop(lambda index, _: index < count, add_micro_batch, (0, zeros), parallel_iterations=1)[1]
