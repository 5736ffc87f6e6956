"""Random shifts, mirroring and gamma of a training batch.

The input pipeline only draws the parameters. The training step applies them, on the training device.
"""

from collections.abc import Sequence

import tensorflow as tf

from dani_tf.training.input_pipeline import Batch
from data_tools.preprocessing.intensity import QUANTISATION_SCALE


def augment_batch(batch: Batch, stride: Sequence[int]) -> Batch:
    """The augmented `image` and any `follow_up`, with white matter at 1, and `labels` subsampled by `stride`.

    Args:
        batch: Those uint8 volumes (batch, slice, row, column), and each example's parameters: the circular `shift`
            (batch, 3) in voxels, `mirrored` (batch, 3), the exponent `gamma` (batch,), and `label_offset` (batch, 3),
            the voxel of each block whose label is kept. A random offset makes the subsampling unbiased.
        stride: The shape of a block.
    """
    image_indices = []
    label_indices = []
    for axis, (length, step) in enumerate(zip(batch["image"].shape[1:], stride, strict=True)):
        shifted = (tf.range(length) - batch["shift"][:, axis, None]) % length
        image_indices.append(tf.where(batch["mirrored"][:, axis, None], length - 1 - shifted, shifted))
        block_indices = batch["label_offset"][:, axis, None] + step * tf.range(length // step)
        label_indices.append(tf.gather(image_indices[-1], block_indices, batch_dims=1))
    intensity_lookup = tf.pow(tf.range(256.0) / QUANTISATION_SCALE, batch["gamma"][:, None])
    images = {
        name: tf.gather(intensity_lookup, _gather_voxels(batch[name], image_indices), batch_dims=1)
        for name in ("image", "follow_up")
        if name in batch
    }
    return images | {"labels": _gather_voxels(batch["labels"], label_indices)}


def _gather_voxels(volumes: tf.Tensor, indices: Sequence[tf.Tensor]) -> tf.Tensor:
    """Each volume's voxels at its own `indices` (batch, n) along each of the three axes, as int32."""
    for axis, axis_indices in enumerate(indices, 1):
        volumes = tf.gather(volumes, axis_indices, axis=axis, batch_dims=1)
    return tf.cast(volumes, tf.int32)
