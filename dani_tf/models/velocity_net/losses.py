"""The losses of the `fast` preset, each a mean over the batch.

Images are (batch, slice, row, column), with white matter at 1. `velocity` (batch, 3, slice, row, column) is a
stationary velocity field for unit time, in voxels. `years` (batch,) is negative for a younger target age.
"""

import tensorflow as tf

from dani_tf.ops.filters import smooth_image
from dani_tf.ops.vector_fields import approximate_volume_change, compute_membrane_energy

# In the follow-up loss: the residual above which a voxel is an outlier, and the floor of a pair's noise level.
_HUBER_SCALE = 0.1
_MIN_NOISE_SD = 0.02
_BIAS_SIGMA_VOXELS = 8.0
_SPATIAL_AXES = (1, 2, 3)


def _apply_pseudo_huber(error: tf.Tensor) -> tf.Tensor:
    """sqrt(1 + e^2) - 1: quadratic near zero, and linear for outliers."""
    return tf.sqrt(1 + tf.square(error)) - 1


def compute_smoothness_loss(velocity: tf.Tensor, years: tf.Tensor) -> tf.Tensor:
    """The deformation loss: the membrane energy, mean |grad u|^2, of the velocity scaled to ten years.

    It replaces Eq. 7, the reconstruction of the input at its own age, which this generator gives by construction.
    """
    return compute_membrane_energy(velocity * (10 / years)[:, None, None, None, None])


def compute_hinge_voxel_loss(image: tf.Tensor, aged: tf.Tensor, years: tf.Tensor) -> tf.Tensor:
    """The voxel loss: mean max(0, aged - image) per ten years. A decrease of intensity with age is not penalised."""
    return tf.reduce_mean(tf.nn.relu((aged - image) * (10 / years)[:, None, None, None]))


def compute_volume_loss(
    velocity: tf.Tensor, regions: tf.Tensor, change: tf.Tensor, tolerance: tf.Tensor, weights: tf.Tensor
) -> tf.Tensor:
    """The regional loss: sum_r w_r huber((mean Jacobian determinant in region r - 1 - change_r) / tolerance_r).

    `regions` holds each voxel's region index. `change` (the volume ratio minus 1), `tolerance` and `weights` are
    (batch, region).
    """
    batch_size, region_count = change.shape
    segments = tf.reshape(regions + region_count * tf.range(batch_size)[:, None, None, None], [-1])
    voxel_changes = tf.reshape(approximate_volume_change(velocity), [-1])
    sums, voxel_counts = (
        tf.reshape(tf.math.unsorted_segment_sum(values, segments, batch_size * region_count), change.shape)
        for values in (voxel_changes, tf.ones_like(voxel_changes))
    )
    errors = _apply_pseudo_huber((sums / tf.maximum(voxel_counts, 1) - change) / tolerance) * tf.sign(voxel_counts)
    return tf.reduce_mean(tf.reduce_sum(weights * errors, axis=1))


def compute_follow_up_loss(
    difference: tf.Tensor, gradient: tf.Tensor, mask: tf.Tensor, velocity: tf.Tensor
) -> tf.Tensor:
    """The pseudo-Huber loss of the optical-flow residual within `mask`, divided by each pair's noise variance.

    The residual is `difference` + u . `gradient`, for the follow-up minus the baseline and the gradient of their mean.
    No image is interpolated, so blur cannot lower the loss. The low-frequency bias of `difference` is removed first.
    """
    bias = smooth_image(difference * mask, _BIAS_SIGMA_VOXELS) / (smooth_image(mask, _BIAS_SIGMA_VOXELS) + 1e-3)
    identity_residual = difference - bias
    residual = identity_residual + tf.reduce_sum(velocity * gradient, axis=1)
    weights = mask / tf.maximum(tf.reduce_sum(mask, _SPATIAL_AXES, keepdims=True), 1)
    # A geometric mean is insensitive to the few voxels that truly change. An arithmetic one would down-weight the
    # subjects who age fastest, and bias the model's rates low.
    log_squares = tf.math.log(tf.square(identity_residual) + _MIN_NOISE_SD**2)
    noise_variance = tf.exp(tf.reduce_sum(weights * log_squares, _SPATIAL_AXES))
    losses = tf.reduce_sum(weights * _apply_pseudo_huber(residual / _HUBER_SCALE), _SPATIAL_AXES)
    return tf.reduce_mean(losses * _HUBER_SCALE**2 / noise_variance)
