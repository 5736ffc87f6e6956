"""Power spectra of volumes, in the orthonormal discrete cosine transform (DCT-II).

A spectrum is the power of each coefficient. That of white noise is its variance at every frequency.
"""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from scipy import fft

from dani_tf.ops.filters import apply_separable_matrices
from dani_tf.ops.interpolation import build_tent_matrix

# A noise spectrum is that of cubic blocks of this size.
BLOCK_SIZE = 8


def build_dct_matrix(size: int | tf.Tensor) -> tf.Tensor:
    """(frequency, voxel): the orthonormal DCT of an axis of `size` voxels. Its transpose is its inverse."""
    return tf.transpose(tf.signal.dct(tf.eye(size), norm="ortho"))


def compute_frequencies(size: int | tf.Tensor) -> tf.Tensor:
    """(size,): the DCT frequencies of an axis, as fractions of the Nyquist frequency."""
    return tf.range(size, dtype=tf.float32) / tf.cast(size, tf.float32)


def compute_squared_frequencies(shape: Sequence[int | tf.Tensor]) -> tf.Tensor:
    """The squared radial frequency of each DCT coefficient of a volume of this `shape`."""
    slices, rows, columns = (compute_frequencies(size) ** 2 for size in shape)
    return slices[:, None, None] + rows[:, None] + columns


def compute_autocorrelations(spectra: tf.Tensor) -> tf.Tensor:
    """(batch, 6): the approximate autocorrelation at lags of 1 and 2 voxels along each axis, from block `spectra`."""
    cosines = tf.cos(math.pi * (compute_frequencies(BLOCK_SIZE)[:, None] + 0.5 / BLOCK_SIZE) * [1, 2])
    fractions = spectra / tf.reduce_sum(spectra, [1, 2, 3], keepdims=True)
    return tf.concat([tf.reduce_sum(fractions, axes) @ cosines for axes in ([2, 3], [1, 3], [1, 2])], 1)


def build_leakage_matrix(size: int, block_size: int) -> np.ndarray:
    """(block_size, size): from the spectrum of an axis to the mean spectrum of its windows of `block_size` voxels."""
    axis_dct, block_dct = (fft.dct(np.eye(length), norm="ortho", axis=0) for length in (size, block_size))
    windows = (axis_dct[:, start : start + block_size] for start in range(size - block_size + 1))
    return np.asarray(np.mean([np.square(block_dct @ window.T) for window in windows], axis=0), np.float32)


def interpolate_spectra(spectra: tf.Tensor, shape: Sequence[int | tf.Tensor]) -> tf.Tensor:
    """Block `spectra` (batch, n, n, n) at the frequencies of a volume of this `shape`, by log-linear interpolation."""
    block_size = tf.shape(spectra)[-1]
    scale = tf.cast(block_size, tf.float32)
    matrices = [build_tent_matrix(scale * compute_frequencies(size), block_size) for size in shape]
    return tf.exp(apply_separable_matrices(tf.math.log(spectra), matrices))
