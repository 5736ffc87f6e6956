"""Separable filters and padding for volumes (..., slice, row, column).

A linear filter is a matrix product along each axis, which a CPU computes much faster than a one-channel convolution.
"""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from scipy import ndimage

# The distance transform is exact up to this distance, and saturates there.
_MAX_DISTANCE_VOXELS = 10


def apply_axis_matrix(values: tf.Tensor, matrix: tf.Tensor | np.ndarray, axis: int) -> tf.Tensor:
    """Multiply the spatial `axis` (0, 1 or 2) of float32 `values` by `matrix` (output size, input size)."""
    matrix = tf.convert_to_tensor(matrix, tf.float32)
    shape = [_get_size(values, index) for index in range(-3, 0)]
    if axis == 2:
        product = tf.matmul(tf.reshape(values, [-1, shape[2]]), matrix, transpose_b=True)
    else:
        product = tf.matmul(matrix, tf.reshape(values, [-1, shape[axis], math.prod(shape[axis + 1 :])]))
    shape[axis] = _get_size(matrix, 0)
    return tf.reshape(product, [*(-1 if size is None else size for size in values.shape[:-3]), *shape])


def _get_size(values: tf.Tensor, axis: int) -> int | tf.Tensor:
    """The static size of `axis` if it is known, or else the dynamic size."""
    return tf.shape(values)[axis] if values.shape[axis] is None else values.shape[axis]


def apply_separable_matrices(values: tf.Tensor, matrices: Sequence[tf.Tensor | np.ndarray]) -> tf.Tensor:
    """Multiply each of the last three axes of `values` by its matrix (output size, input size)."""
    for axis, matrix in enumerate(matrices):
        values = apply_axis_matrix(values, matrix, axis)
    return values


def list_nonsingleton_axes(values: tf.Tensor) -> list[int]:
    """The spatial axes (0, 1 or 2) of `values` that have more than one voxel."""
    return [axis for axis, size in enumerate(values.shape[-3:]) if size > 1]


def build_smoothing_matrix(size: int, sigma_voxels: float) -> np.ndarray:
    """(size, size): convolution with a sampled Gaussian, with the edge replicated."""
    return ndimage.gaussian_filter1d(np.eye(size), sigma_voxels, axis=0, mode="nearest")


def smooth_image(values: tf.Tensor, sigma_voxels: float | np.ndarray) -> tf.Tensor:
    """Gaussian smoothing, with the edge replicated. `sigma_voxels` is for all three axes, or for each."""
    sigmas = np.broadcast_to(sigma_voxels, 3)
    for axis in list_nonsingleton_axes(values):
        values = apply_axis_matrix(values, build_smoothing_matrix(values.shape[axis - 3], sigmas[axis]), axis)
    return values


def compute_derivative(values: tf.Tensor, axis: int) -> tf.Tensor:
    """The derivative per voxel along a spatial `axis`, by five-point central differences with the edge replicated."""
    return apply_axis_matrix(values, _build_derivative_matrix(values.shape[axis - 3]), axis)


def _build_derivative_matrix(size: int) -> np.ndarray:
    # A three-point stencil would underestimate the gradient across a gyrus by a third.
    return ndimage.correlate1d(np.eye(size), np.array([1, -8, 0, 8, -1]) / 12, 0, mode="nearest")


def average_blocks(values: tf.Tensor, stride: Sequence[int], *, derivative_axis: int | None = None) -> tf.Tensor:
    """The mean in each block of `stride` voxels: of `values`, or of its derivative per block along an axis."""
    for axis, (size, block_size) in enumerate(zip(values.shape[-3:], stride, strict=True)):
        if block_size > 1 or axis == derivative_axis:
            matrix = block_size * _build_derivative_matrix(size) if axis == derivative_axis else np.eye(size)
            values = apply_axis_matrix(values, matrix.reshape(-1, block_size, size).mean(axis=1), axis)
    return values


def apply_maximum_filter(volumes: tf.Tensor) -> tf.Tensor:
    """The maximum of each 3x3x3 neighbourhood of `volumes` (batch, slice, row, column), with periodic boundaries."""
    for axis in (1, 2, 3):
        volumes = tf.maximum(volumes, tf.maximum(tf.roll(volumes, 1, axis), tf.roll(volumes, -1, axis)))
    return volumes


def compute_distance_transform(mask: tf.Tensor, voxel_mm: np.ndarray) -> tf.Tensor:
    """The Euclidean distance in mm from each voxel of `mask` (batch, slice, row, column) to the nearest one outside.

    The squared distance is a greyscale erosion by a parabola along each axis in turn. It saturates at 10 voxels.
    """
    squared_distance = tf.cast(mask, tf.float32) * float(_MAX_DISTANCE_VOXELS * voxel_mm.max()) ** 2
    for axis in list_nonsingleton_axes(mask):
        steps_mm = np.float32(np.arange(-_MAX_DISTANCE_VOXELS, _MAX_DISTANCE_VOXELS + 1) * voxel_mm[axis])
        lines = tf.reshape(squared_distance, [-1, mask.shape[axis + 1], math.prod(mask.shape[axis + 2 :]), 1])
        eroded = tf.nn.erosion2d(lines, -np.square(steps_mm)[:, None, None], [1] * 4, "SAME", "NHWC", [1] * 4)
        squared_distance = tf.reshape(eroded, [-1, *mask.shape[1:]])
    return tf.sqrt(squared_distance)


def pad_symmetric(volume: tf.Tensor, before: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """Extend `volume` (slice, row, column) to `shape` by reflection, with `before` new voxels ahead of each axis.

    Unlike in `tf.pad`, the padding may be larger than the volume.
    """
    for axis, size in enumerate(tf.unstack(tf.shape(volume), 3)):
        indices = (tf.range(shape[axis]) - before[axis]) % (2 * size)
        volume = tf.gather(volume, tf.minimum(indices, 2 * size - 1 - indices), axis=axis)
    return volume


def pad_edges(volumes: tf.Tensor, padding: Sequence[tuple[int, int]]) -> tf.Tensor:
    """Replicate the edges of `volumes` (batch, slice, row, column) by (before, after) voxels along each axis."""
    for axis, (before, after) in enumerate(padding, start=1):
        size = volumes.shape[axis]
        volumes = tf.gather(volumes, np.clip(np.arange(-before, size + after), 0, size - 1), axis=axis)
    return volumes
