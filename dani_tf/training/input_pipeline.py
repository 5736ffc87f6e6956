"""Deterministic input pipelines: batch n depends only on the seed and on n.

Workers therefore read disjoint examples, any number of replicas sees the same global batches, and a resumed run
continues with the next example.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from data_tools.runtime.resources import get_core_count

# Arrays or tensors by name, without and with a batch axis.
Example = dict[str, Any]
Batch = dict[str, Any]
# The optional key of each example's weight in the loss. It is constant within a micro-batch.
SAMPLE_WEIGHT = "sample_weight"
_MAX_PARALLEL_BATCHES = 16


@dataclass(frozen=True)
class InputPipeline(ABC):
    """Infinite batches over `item_count` items, each of which is used once an epoch.

    `batch_size` is global, and is rounded up to a multiple of the number of replicas.
    """

    item_count: int
    batch_size: int
    seed: int

    def build_dataset(self, first_step: int = 0, context: tf.distribute.InputContext | None = None) -> tf.data.Dataset:
        """This worker's batches from `first_step` on, with one element for each of its replicas in turn."""
        context = context or tf.distribute.InputContext()
        local_count = context.num_replicas_in_sync // context.num_input_pipelines
        local_replicas = range(context.input_pipeline_id * local_count, (context.input_pipeline_id + 1) * local_count)
        # No parameter is left to autotune, and closing an iterator waits up to a minute for the autotuner.
        options = tf.data.Options()
        options.autotune.enabled = False
        batches = self._build_replica_batches(first_step, local_replicas, context.num_replicas_in_sync)
        return batches.prefetch(2 * local_count).with_options(options)

    @abstractmethod
    def iterate_examples(self, count: int) -> Iterator[Batch]:
        """Yield the same `count` examples at every call, each as a batch of one."""

    @abstractmethod
    def _build_replica_batches(self, first_step: int, local_replicas: range, replica_count: int) -> tf.data.Dataset:
        """For each step from `first_step`, the part of the global batch of each of `local_replicas`."""


@dataclass(frozen=True)
class NumpyPipeline(InputPipeline):
    """Examples are generated in NumPy, by `generate_example(item_index, rng)`."""

    generate_example: Callable[[int, np.random.Generator], Example]

    def get_example(self, index: int) -> Example:
        """The example at `index` of the infinite sequence."""
        epoch, offset = divmod(index, self.item_count)
        item_index = np.random.default_rng([self.seed, 0, epoch]).permutation(self.item_count)[offset]
        return self.generate_example(int(item_index), np.random.default_rng([self.seed, 1, index]))

    def iterate_examples(self, count: int) -> Iterator[Batch]:
        for index in range(count):
            yield {name: tf.constant(np.asarray(value)[None]) for name, value in self.get_example(index).items()}

    def _build_replica_batches(self, first_step: int, local_replicas: range, replica_count: int) -> tf.data.Dataset:
        size = math.ceil(self.batch_size / replica_count)
        prototype = {name: np.asarray(value) for name, value in self.get_example(0).items()}

        def stack_examples(batch_index: int) -> list[np.ndarray]:
            step, local_index = divmod(int(batch_index), len(local_replicas))
            first_index = (step * replica_count + local_replicas[local_index]) * size
            examples = [self.get_example(first_index + offset) for offset in range(size)]
            return [np.stack([example[name] for example in examples]) for name in prototype]

        def build_batch(batch_index: tf.Tensor) -> Batch:
            dtypes = [value.dtype for value in prototype.values()]
            tensors = tf.numpy_function(stack_examples, [batch_index], dtypes, stateful=False)
            return {
                name: tf.ensure_shape(tensor, (size, *prototype[name].shape))
                for name, tensor in zip(prototype, tensors, strict=True)
            }

        return tf.data.Dataset.counter(first_step * len(local_replicas)).map(build_batch, num_parallel_calls=2)


@dataclass(frozen=True)
class GraphPipeline(InputPipeline):
    """Batches are built by TensorFlow operations, so no Python runs between the data and the training step.

    Attributes:
        build_batch: Maps item indices (batch,) and uniform samples on [0, 1) (batch, `sample_count`) to a batch.
        sample_count: The number of random samples that one example needs.
        micro_batch_size: If given, this many examples always share a device, as batch normalisation needs.
            `batch_size` must be a multiple of it, and is then not rounded up.
    """

    build_batch: Callable[[tf.Tensor, tf.Tensor], Batch]
    sample_count: int
    micro_batch_size: int | None = None

    def iterate_examples(self, count: int) -> Iterator[Batch]:
        order = self._shuffle_items(0)
        samples = self._sample_uniform(0, count)
        for index in range(count):
            yield self.build_batch(order[index % self.item_count][None], samples[index][None])

    def _build_replica_batches(self, first_step: int, local_replicas: range, replica_count: int) -> tf.data.Dataset:
        multiple = self.micro_batch_size or 1
        size = multiple * math.ceil(self.batch_size / (multiple * replica_count))
        padded_size = size * replica_count
        global_size = self.batch_size if self.micro_batch_size else padded_size

        def repeat_for_replicas(step: tf.Tensor, items: tf.Tensor) -> tf.data.Dataset:
            replicas = tf.data.Dataset.range(local_replicas.start, local_replicas.stop)
            return replicas.map(lambda replica: (step, items, replica))

        def build_replica_batch(step: tf.Tensor, items: tf.Tensor, replica: tf.Tensor) -> Batch:
            indices = replica * size + tf.range(size, dtype=tf.int64)
            samples = self._sample_uniform(step, global_size)
            batch = self.build_batch(tf.gather(items, indices % global_size), tf.gather(samples, indices % global_size))
            if padded_size == global_size:
                return batch
            # The micro-batches do not divide evenly among the replicas. The padding repeats examples, with weight 0.
            return batch | {SAMPLE_WEIGHT: tf.cast(indices < global_size, tf.float32) * (padded_size / global_size)}

        epoch, offset = divmod(first_step * global_size, self.item_count)
        items = tf.data.Dataset.counter(epoch).map(self._shuffle_items).unbatch().skip(offset)
        steps = items.batch(global_size, drop_remainder=True).enumerate(first_step).flat_map(repeat_for_replicas)
        # With unknown cardinality, multi-worker input allows for a partial last batch, and static shapes are lost.
        steps = steps.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
        return steps.map(build_replica_batch, min(get_core_count(), _MAX_PARALLEL_BATCHES))

    def _shuffle_items(self, epoch: int | tf.Tensor) -> tf.Tensor:
        return tf.argsort(tf.random.stateless_uniform([self.item_count], self._derive_seed(2 * epoch)), stable=True)

    def _sample_uniform(self, step: int | tf.Tensor, example_count: int) -> tf.Tensor:
        return tf.random.stateless_uniform([example_count, self.sample_count], self._derive_seed(2 * step + 1))

    def _derive_seed(self, counter: int | tf.Tensor) -> tf.Tensor:
        return tf.stack([tf.constant(self.seed, tf.int64), tf.cast(counter, tf.int64)])
