"""Blind estimation of the power spectrum and spatial level of a scan's noise.

The scan is cut into blocks, and each is transformed by the discrete cosine transform (DCT). Anatomy dominates the
lowest frequencies, so those select the homogeneous blocks. The other frequencies of the selected blocks then estimate
the noise without selection bias. The estimator is written in TensorFlow so that a SavedModel can hold it.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from dani_tf.ops.filters import apply_separable_matrices, pad_symmetric
from dani_tf.ops.interpolation import build_tent_matrix
from dani_tf.ops.spectra import (
    BLOCK_SIZE,
    build_dct_matrix,
    build_leakage_matrix,
    compute_squared_frequencies,
    interpolate_spectra,
)

# For each block size, the approximate number of blocks. The stride is chosen to give it.
_BLOCK_COUNTS = {BLOCK_SIZE: 24_000, BLOCK_SIZE // 2: 160_000}
_HOMOGENEOUS_FRACTION = 0.015
_MIN_HOMOGENEOUS_COUNT = 32
# The texture of white matter in an average of many scans: its amplitude at zero frequency, and the frequency at which
# that halves. No script refits them.
_TEXTURE_AMPLITUDE = 0.032
_TEXTURE_FREQUENCY = 0.4
_LEVEL_SIGMA_BLOCKS = 1.5
# The standard deviation of a block's log variance under noise alone.
_LOG_VARIANCE_SD = 0.15
# How far a measured spectrum may exceed the fitted one by chance: in the log at one coefficient, and as a local ratio.
_LOG_EXCESS_SCALE = 0.25
_MAX_LOCAL_RATIO = 1.1
_EPSILON = 1e-12


class NoiseEstimate(NamedTuple):
    """A scan's noise. Its power spectrum at a voxel is `spectrum * level**2`.

    Attributes:
        spectrum: (8, 8, 8) DCT power of the scan divided by `white`. Its mean is the variance in homogeneous tissue.
        level: (slice, row, column) relative standard deviation, near 1 in homogeneous tissue.
        white: The intensity of homogeneous tissue, which in a T1 scan is white matter.
    """

    spectrum: tf.Tensor
    level: tf.Tensor
    white: tf.Tensor


@dataclass(frozen=True)
class _TissueBlocks:
    """The cubic blocks of an image that lie in tissue.

    Attributes:
        size: The edge length of a block, in voxels.
        stride: The distance between blocks, in voxels.
        grid_shape: The number of blocks along each axis, including those outside tissue.
        indices: (block, 1) flat indices into `grid_shape`.
        means: (block,) mean intensities.
        power: (block, coefficient) DCT power.
    """

    size: int
    stride: tf.Tensor
    grid_shape: list[tf.Tensor]
    indices: tf.Tensor
    means: tf.Tensor
    power: tf.Tensor

    @classmethod
    def from_image(cls, image: tf.Tensor, size: int) -> Self:
        stride = tf.maximum(tf.round((tf.cast(tf.size(image), tf.float32) / _BLOCK_COUNTS[size]) ** (1 / 3)), size / 2)
        starts = [tf.range(0, n - size + 1, tf.cast(stride, tf.int32)) for n in tf.unstack(tf.shape(image), 3)]
        for axis in (2, 1, 0):
            image = tf.gather(image, starts[axis][:, None] + tf.range(size), axis=axis)
        blocks = tf.reshape(tf.transpose(image, [0, 2, 4, 1, 3, 5]), [-1, size, size, size])
        means = tf.reduce_mean(blocks, [1, 2, 3])
        # Air and bone have less noise than tissue in a magnitude image, and none once they are masked.
        scores = tf.minimum(means, 0.5) - 10 * tf.reduce_mean(tf.cast(blocks == 0, tf.float32), [1, 2, 3])
        indices = tf.cast(tf.where(scores >= tf.reduce_max(scores) - 0.01), tf.int32)
        power = apply_separable_matrices(tf.gather_nd(blocks, indices), [build_dct_matrix(size)] * 3) ** 2
        means = tf.maximum(tf.gather_nd(means, indices), 0.1)
        return cls(size, stride, list(map(tf.size, starts)), indices, means, tf.reshape(power, [-1, size**3]))

    @property
    def high_frequency_mask(self) -> np.ndarray:
        """(coefficient,): 0 for the ten lowest frequencies, and 1 for the others."""
        return (np.indices((self.size,) * 3).sum(axis=0).ravel() > 2).astype(np.float32)

    def compute_anatomy_power(self) -> tf.Tensor:
        """(block,): the power of the first- and second-order coefficients."""
        return tf.linalg.matvec(self.power[:, 1:], 1 - self.high_frequency_mask[1:])

    def select_homogeneous_blocks(self) -> tf.Tensor:
        """The indices of the blocks with the least anatomy power relative to their intensity."""
        count = tf.cast(_HOMOGENEOUS_FRACTION * tf.cast(tf.size(self.means), tf.float32), tf.int32)
        intensities = tf.minimum(self.means, tf.reduce_mean(self.means))
        return tf.argsort(self.compute_anatomy_power() / intensities**2)[: tf.maximum(count, _MIN_HOMOGENEOUS_COUNT)]

    def estimate_spectrum(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The noise spectrum of the homogeneous blocks, and each coefficient's weight. Both are (1, n, n, n)."""
        power = tf.gather(self.power, self.select_homogeneous_blocks())
        # Each block is scaled to the median total power, which limits the influence of a vessel.
        totals = tf.linalg.matvec(power, self.high_frequency_mask) + _EPSILON
        measured = tf.reduce_mean(power / totals[:, None], 0) * tf.sort(totals)[tf.size(totals) // 2] + _EPSILON
        peak = tf.reduce_max(measured * self.high_frequency_mask)
        relative = measured / peak + 1e-8
        # Near 1 at frequencies that hold only noise, and near 0 where most blocks hold anatomy.
        noise_fraction = tf.minimum(measured / (tf.reduce_mean(self.power, 0) + _EPSILON), 1) ** 4 + 1e-6
        weights = tf.reshape(self.high_frequency_mask * noise_fraction * tf.sqrt(relative), [1, *(self.size,) * 3])
        return peak * _fit_separable_spectrum(tf.reshape(relative, weights.shape), weights), weights

    def scatter_values(self, values: tf.Tensor) -> tf.Tensor:
        """(block,) values as (1, *grid_shape), with 0 outside tissue."""
        return tf.reshape(tf.scatter_nd(self.indices, values, [tf.reduce_prod(self.grid_shape)]), [1, *self.grid_shape])


def estimate_noise(image: tf.Tensor) -> NoiseEstimate:
    """Estimate the noise of `image` (slice, row, column), whose tissue is near 1 and whose background is exactly 0."""
    shape = tf.shape(image)
    image = pad_symmetric(image, tf.zeros_like(shape), tf.maximum(shape, BLOCK_SIZE))
    blocks, small_blocks = (_TissueBlocks.from_image(image, size) for size in (BLOCK_SIZE, BLOCK_SIZE // 2))
    spectrum, weights = blocks.estimate_spectrum()
    level = _estimate_level(blocks, spectrum, weights, shape)
    white = tf.reduce_mean(tf.gather(small_blocks.means, small_blocks.select_homogeneous_blocks()))
    spectrum = _limit_spectrum(spectrum, small_blocks)[0] / white**2
    texture = (_TEXTURE_AMPLITUDE / (1 + compute_squared_frequencies((BLOCK_SIZE,) * 3) / _TEXTURE_FREQUENCY**2)) ** 2
    return NoiseEstimate(tf.maximum(spectrum - texture, 0.1 * spectrum) + _EPSILON, level, white)


def _fit_separable_spectrum(measured: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Fit a product of one spectrum for each axis, by IRLS in the log, and lower it where `measured` is lower.

    The product extrapolates the noise into the low frequencies, where anatomy hides it. The local correction allows for
    circular and spherical k-space filters. One-sided Cauchy weights discount the anatomy that thick slices leave in
    every block.
    """
    size = measured.shape[-1]
    frequency_indices = tf.transpose(tf.unravel_index(tf.range(size**3), (size,) * 3))
    design = tf.reshape(tf.one_hot(frequency_indices, size, dtype=tf.float64), [size**3, 3 * size])
    root_weights, log_power = (
        tf.reshape(tf.cast(x, tf.float64), [-1, 1]) for x in (tf.sqrt(weights), tf.math.log(measured))
    )
    fitted = log_power
    for _ in range(3):
        row_scales = root_weights / (1 + (tf.nn.relu(log_power - fitted) / _LOG_EXCESS_SCALE) ** 2)
        fitted = tf.matmul(design, tf.linalg.lstsq(row_scales * design, row_scales * log_power, 1e-12))
    product = tf.reshape(tf.cast(tf.exp(fitted), tf.float32), measured.shape)
    return product * tf.minimum(_compute_local_mean(measured / product, weights, size / 9), _MAX_LOCAL_RATIO)


def _limit_spectrum(spectrum: tf.Tensor, small_blocks: _TissueBlocks) -> tf.Tensor:
    """Lower `spectrum` to the estimate of `small_blocks`. In a coarse scan, every large block holds anatomy."""
    expected = apply_separable_matrices(spectrum, [build_leakage_matrix(BLOCK_SIZE, small_blocks.size)] * 3)
    ratios = small_blocks.estimate_spectrum()[0] / expected
    # The margin of 10% covers the sampling error of the two estimates.
    return spectrum * interpolate_spectra(tf.minimum(1.1 * ratios, 1), (BLOCK_SIZE,) * 3)


def _estimate_level(blocks: _TissueBlocks, spectrum: tf.Tensor, weights: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """The noise's standard deviation at each voxel of `shape`, relative to that of the homogeneous blocks.

    It is a robust local mean of the blocks' log variances, in which a block's weight falls with its anatomy power.
    """
    variances = tf.linalg.matvec(blocks.power, tf.reshape(weights / tf.reduce_sum(weights) / spectrum, [-1]))
    anatomy = blocks.compute_anatomy_power()
    anatomy_variances = tf.nn.relu(tf.reduce_mean(variances) - 1) * anatomy / (tf.reduce_mean(anatomy) + _EPSILON)
    precisions = blocks.scatter_values(1 / (_LOG_VARIANCE_SD**2 + anatomy_variances**2))
    log_variances = blocks.scatter_values(tf.math.log(tf.maximum(variances / (1 + anatomy_variances), 0.05)))
    smoothed = _compute_local_mean(log_variances, precisions, _LEVEL_SIGMA_BLOCKS)
    for _ in range(2):
        residuals = tf.nn.relu(log_variances - smoothed) / (2 * _LOG_VARIANCE_SD)
        smoothed = _compute_local_mean(log_variances, precisions / (1 + residuals**4), _LEVEL_SIGMA_BLOCKS)
    matrices = [
        build_tent_matrix((tf.range(size, dtype=tf.float32) - (BLOCK_SIZE - 1) / 2) / blocks.stride, count)
        for size, count in zip(tf.unstack(shape, 3), blocks.grid_shape, strict=True)
    ]
    return apply_separable_matrices(tf.exp(smoothed / 2), matrices)[0]


def _compute_local_mean(values: tf.Tensor, weights: tf.Tensor, sigma: float) -> tf.Tensor:
    """Normalised convolution with a Student's t kernel, whose heavy tails fill regions that have no weight."""
    axes = [tf.range(size, dtype=tf.float32) for size in tf.unstack(tf.shape(values), 4)[1:]]
    kernels = [(1 + ((axis[:, None] - axis) / sigma) ** 2 / 6) ** -3 + 1e-6 for axis in axes]
    weights /= tf.reduce_max(weights)
    total, weight = tf.split(apply_separable_matrices(tf.concat([values * weights, weights], 0), kernels), 2)
    return total / weight
