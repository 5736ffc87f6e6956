"""The filters that follow the guided network: non-local means, and restoration of edges."""

import itertools

import tensorflow as tf

from dani_tf.models.denoiser.basic_networks import apply_box_filter
from dani_tf.ops.spectra import BLOCK_SIZE, compute_squared_frequencies

# Compared voxels are this far apart along an axis, so that their errors are nearly independent.
_SEARCH_STRIDE = 3
# One of each pair of opposite directions.
_DIRECTIONS = [step for step in itertools.product((-1, 0, 1), repeat=3) if step < (0, 0, 0)]
# The prior power of anatomy is this constant over the fourth power of frequency. It was set on a validation scan.
_ANATOMY_POWER = 1e-4
# Where the variance of detail is this multiple of the noise's, half of the regression's estimate is restored.
_DETAIL_VARIANCE_RATIO = 4.0
# The radius of two box filters in sequence.
_EDGE_MARGIN = 2


def apply_non_local_means(image: tf.Tensor, spectrum: tf.Tensor, level: tf.Tensor) -> tf.Tensor:
    """Non-local means (Buades et al. 2005) with 3x3x3 patches and 26 neighbours.

    It exploits repetition along folds and walls, which a small network misses. The filter's variance parameter is the
    error that a Wiener filter would leave.

    Args:
        image: (slice, row, column), already denoised, with a background of 0.
        spectrum: That of the input's `NoiseEstimate`.
        level: That of the input's `NoiseEstimate`.
    """
    scaled_noise = spectrum * compute_squared_frequencies((BLOCK_SIZE,) * 3) ** 2
    variance = tf.reduce_mean(spectrum * _ANATOMY_POWER / (_ANATOMY_POWER + scaled_noise)) * level

    # In a padded and flattened volume, a translation in any direction is one shift.
    margin = _SEARCH_STRIDE + 1
    shape = tf.shape(image) + 2 * margin
    strides = tf.stack([shape[1] * shape[2], shape[2], 1])
    values, variance = (tf.reshape(tf.pad(x, [(margin, margin)] * 3, "SYMMETRIC"), [-1]) for x in (image, variance))
    shifts = tf.reduce_sum(_SEARCH_STRIDE * strides * _DIRECTIONS, 1)
    foreground = tf.abs(tf.sign(values))
    exponent_scale = -1 / (27 * variance)

    def add_direction(sums: tuple[tf.Tensor, tf.Tensor], shift: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        difference = tf.roll(values, shift, 0) - values
        distance = tf.square(difference)
        for stride in tf.unstack(strides):
            distance = tf.add_n([distance, tf.roll(distance, stride, 0), tf.roll(distance, -stride, 0)])
        # The lower bound avoids subnormal weights, on which arithmetic is slow.
        weight = tf.exp(tf.maximum(distance * exponent_scale, -30)) * foreground * tf.roll(foreground, shift, 0)
        update = weight * difference
        return sums[0] + update - tf.roll(update, -shift, 0), tf.add_n([sums[1], weight, tf.roll(weight, -shift, 0)])

    initial = tf.zeros_like(values), tf.ones_like(values)
    updates, weights = tf.foldl(add_direction, shifts, initial, parallel_iterations=1)
    return tf.slice(tf.reshape(values + updates / weights, shape), [margin] * 3, tf.shape(image))


def restore_edges(denoised: tf.Tensor, noisy: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
    """Add to `denoised` the part of the residual that a local ridge regression on its high-pass detail explains.

    Noise is independent of anatomy, so that part was anatomy. It is largest in coarse scans, whose edges are sharper
    than most of the training data's. All arguments are (slice, row, column), and `variance` is that of the noise. A
    background of 0 stays 0.
    """
    padding = [(_EDGE_MARGIN, _EDGE_MARGIN)] * 3
    image, residual, variance = (tf.pad(x, padding, "SYMMETRIC")[None] for x in (denoised, noisy - denoised, variance))
    detail = image - apply_box_filter(image)
    covariance = tf.nn.relu(apply_box_filter(residual * detail))
    slope = covariance / (apply_box_filter(detail**2) + _DETAIL_VARIANCE_RATIO * variance)
    return denoised + tf.abs(tf.sign(noisy)) * tf.slice((slope * detail)[0], [_EDGE_MARGIN] * 3, tf.shape(denoised))
