"""Nearest-neighbour, trilinear and cubic B-spline interpolation, and trilinear splatting.

The `interpolate_` functions take dense volumes and any coordinates, and replicate the edge. The `warp_` functions take
the flat volumes (channel, flat index) and the points of a `MaskIndex`, and a displacement (3, point) in voxels. They
return (channel, point), and rely on the mask's empty border instead of an edge rule.
"""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from scipy import ndimage

from dani_tf.ops.filters import apply_separable_matrices
from dani_tf.ops.mask_index import FlatPoints, MaskIndex
from dani_tf.ops.xla import compile_with_xla

# For each spatial axis, the weight of each successive voxel of an interpolation kernel.
KernelWeights = Sequence[Sequence[tf.Tensor]]


def build_tent_matrix(coordinates: tf.Tensor, size: int | tf.Tensor) -> tf.Tensor:
    """(n, size): linear interpolation of an axis of `size` voxels at `coordinates` (n,), with the edge replicated."""
    knots = tf.range(size, dtype=tf.float32)
    return tf.nn.relu(1 - tf.abs(tf.clip_by_value(coordinates, 0, knots[-1])[:, None] - knots))


def interpolate_trilinear(volumes: tf.Tensor, coordinates: tf.Tensor, batch_index: tf.Tensor) -> tf.Tensor:
    """(n, channel): `volumes` (batch, slice, row, column, channel) at `coordinates` (3, n), in voxels.

    `batch_index` (n,) selects each point's volume. The channels come last, so that one gather copies them all.
    """
    shape = volumes.shape[1:4]
    strides = [math.prod(shape[axis + 1 :]) for axis in range(3)]
    first_index = batch_index * math.prod(shape)
    weights = []
    for position, size, stride in zip(tf.unstack(coordinates, 3), shape, strides, strict=True):
        lower = tf.clip_by_value(tf.cast(position, tf.int32), 0, max(size - 2, 0))
        fraction = tf.clip_by_value(position - tf.cast(lower, tf.float32), 0, min(size - 1, 1))[:, None]
        first_index += lower * stride
        weights.append([1 - fraction, fraction][:size])
    return _apply_kernel(tf.reshape(volumes, [-1, volumes.shape[4]]), 0, first_index, strides, weights)


def interpolate_field(field: tf.Tensor, coordinates: tf.Tensor, batch_index: tf.Tensor) -> tf.Tensor:
    """(component, n): `interpolate_trilinear` for a `field` (batch, component, slice, row, column)."""
    return tf.transpose(interpolate_trilinear(tf.transpose(field, [0, 2, 3, 4, 1]), coordinates, batch_index))


def warp_nearest(flat_volumes: tf.Tensor, points: FlatPoints, displacement: tf.Tensor) -> tf.Tensor:
    """`flat_volumes` at `points` + `displacement`, by nearest-neighbour interpolation."""
    return tf.gather(flat_volumes, _locate_sources(points, displacement + 0.5)[0], axis=1)


def warp_trilinear(flat_volumes: tf.Tensor, points: FlatPoints, displacement: tf.Tensor) -> tf.Tensor:
    """`flat_volumes` at `points` + `displacement`, by trilinear interpolation."""
    lower_index, fractions = _locate_sources(points, displacement)
    return _apply_clipped_kernel(flat_volumes, lower_index, points.strides, [[1 - t, t] for t in fractions])


def warp_cubic(coefficients: tf.Tensor, points: FlatPoints, displacement: tf.Tensor) -> tf.Tensor:
    """The cubic B-spline with flat `coefficients` (see `compute_spline_coefficients`) at `points` + `displacement`."""
    lower_index, fractions = _locate_sources(points, displacement)
    weights = []
    for t in fractions:
        first, last = (1 - t) * (1 - t) * (1 - t) / 6, t * t * t / 6
        second = 2 / 3 - t * t + 3 * last
        weights.append([first, second, 1 - first - second - last, last])
    return _apply_clipped_kernel(coefficients, lower_index - tf.reduce_sum(points.strides), points.strides, weights)


def compute_spline_coefficients(volumes: tf.Tensor) -> tf.Tensor:
    """The coefficients of the cubic B-spline through `volumes` (batch, slice, row, column), with mirror boundaries."""
    prefilters = [ndimage.spline_filter1d(np.eye(size), axis=0, mode="mirror") for size in volumes.shape[1:]]
    return apply_separable_matrices(volumes, prefilters)


def splat_trilinear(values: tf.Tensor, index: MaskIndex, displacement: tf.Tensor) -> tf.Tensor:
    """(point,): the adjoint of `warp_trilinear`. Each of `values` (point,) is distributed round its point's source."""
    terms, corner_indices = _compute_corner_terms(values, index.points, displacement)
    return tf.gather(tf.math.unsorted_segment_sum(terms, corner_indices, index.flat_size), index.points.indices)


@compile_with_xla
def upsample_trilinear(
    values: tf.Tensor, neighbours: tf.Tensor, factors: tuple[int, ...], output_indices: tf.Tensor
) -> tf.Tensor:
    """(channel, n): `values` at the centres of some subvoxels, by linear interpolation along each axis in turn.

    Args:
        values: (channel, point) at the points of a `MaskIndex`, and 0 at its padding.
        neighbours: Those of the `MaskIndex`.
        factors: The number of subvoxels in a voxel, along each axis.
        output_indices: (n,), the requested subvoxels, as flat indices into an array (*factors, point).
    """
    channel_count = values.shape[0]
    subvoxels = values[:, None]
    for axis, factor in enumerate(factors):
        shifts = ((np.arange(factor) + 0.5) / factor - 0.5).tolist()
        blends = [
            (1 - abs(shift)) * subvoxels + abs(shift) * tf.gather(subvoxels, neighbours[int(shift > 0), axis], axis=2)
            for shift in shifts
        ]
        subvoxels = tf.reshape(tf.stack(blends, axis=2), [channel_count, subvoxels.shape[1] * factor, -1])
    return tf.gather(tf.reshape(subvoxels, [channel_count, -1]), output_indices, axis=1)


def _locate_sources(points: FlatPoints, displacement: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """The flat index of floor(point + displacement), and the fractional part along each axis."""
    lower = tf.floor(displacement)
    steps = tf.unstack(tf.cast(lower, tf.int32) * points.strides[:, None], 3)
    return points.indices + steps[0] + steps[1] + steps[2], tf.unstack(displacement - lower, 3)


def _apply_clipped_kernel(
    flat_volumes: tf.Tensor, first_index: tf.Tensor, strides: tf.Tensor, weights: KernelWeights
) -> tf.Tensor:
    """`_apply_kernel`, with `first_index` clipped so that no index is out of bounds."""
    slice_stride, row_stride = strides[0], strides[1]
    kernel_extent = (len(weights[0]) - 1) * (slice_stride + row_stride + 1)
    first_index = tf.clip_by_value(first_index, 0, tf.shape(flat_volumes)[1] - 1 - kernel_extent)
    return _apply_kernel(flat_volumes, 1, first_index, (slice_stride, row_stride, tf.constant(1)), weights)


def _apply_kernel(
    values: tf.Tensor, voxel_axis: int, index: tf.Tensor, strides: Sequence[int | tf.Tensor], weights: KernelWeights
) -> tf.Tensor:
    """The separably weighted sum of the block of voxels that starts at `index` along `voxel_axis` of `values`."""
    # Raw operations are traced in half the time of Python's operators.
    if not weights:
        return tf.raw_ops.GatherV2(params=values, indices=index, axis=voxel_axis)
    terms = []
    for tap, weight in enumerate(weights[0]):
        index = tf.raw_ops.AddV2(x=index, y=strides[0]) if tap else index
        terms.append(tf.raw_ops.Mul(x=weight, y=_apply_kernel(values, voxel_axis, index, strides[1:], weights[1:])))
    return tf.raw_ops.AddN(inputs=terms)


@compile_with_xla
def _compute_corner_terms(
    values: tf.Tensor, points: FlatPoints, displacement: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """(corner, point): each value times its eight trilinear weights, and the flat indices of those corners."""
    lower_index, fractions = _locate_sources(points, displacement)
    corners = np.indices((2, 2, 2), np.int32).reshape(3, 8, 1)
    terms = values
    for is_upper, fraction in zip(corners > 0, fractions, strict=True):
        terms *= tf.where(is_upper, fraction, 1 - fraction)
    return terms, lower_index + tf.reduce_sum(corners * points.strides[:, None, None], axis=0)
