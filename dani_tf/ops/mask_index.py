"""Sparse storage for the voxels of a mask, and conversion to and from dense volumes."""

import functools
import math
from typing import NamedTuple

import tensorflow as tf

from dani_tf.ops.xla import compile_with_xla

# The number of points is rounded up to a multiple of about the flat length over this number.
_POINT_BUCKET_COUNT = 32
# Flat volumes are padded to a power of two, or to a multiple of this length if that is shorter.
_MAX_PADDING = 1 << 21


class FlatPoints(NamedTuple):
    """Voxels as `indices` (point,) into a flattened batch of volumes, whose spatial axes have `strides` (3,)."""

    indices: tf.Tensor
    strides: tf.Tensor


class MaskIndex:
    """The voxels of a mask (batch, slice, row, column) as a list of points. The mask needs an empty two-voxel border.

    Values have one of three layouts: volumes (batch, slice, row, column), flat volumes (channel, flat index), or
    (..., point). XLA compiles once for each shape, so the last two are padded to a few standard lengths, which scans
    of one resolution share. There is at least one padding point. All have flat index 0, which is outside the mask.

    Attributes:
        count: The number of points, without the padding.
        points: Their flat indices.
        batch_index: (point,), the volume that each belongs to.
        validity: (point,), 1 for a voxel of the mask and 0 for padding.
        neighbours: (previous or next, axis, point), the adjacent points. It is `count` outside the mask.
    """

    def __init__(self, mask: tf.Tensor) -> None:
        self.shape = tuple(mask.shape[1:])
        self.volume_size = math.prod(self.shape)
        self.batch_size = tf.shape(mask)[0]
        flat_mask = tf.reshape(mask, [-1])
        indices = tf.cast(tf.where(flat_mask)[:, 0], tf.int32)
        self.count = tf.size(indices)
        self.flat_size = tf.size(flat_mask)
        padding = 1
        if tf.executing_eagerly():
            power_of_two = 1 << int(self.flat_size).bit_length()
            self.flat_size = min(power_of_two, (int(self.flat_size) // _MAX_PADDING + 1) * _MAX_PADDING)
            padding += -(int(self.count) + 1) % max(power_of_two // _POINT_BUCKET_COUNT, 1)
        self.padded_count = self.count + padding
        strides = tf.constant([self.shape[1] * self.shape[2], self.shape[2], 1])
        self.points = FlatPoints(tf.pad(indices, [[0, padding]]), strides)
        self.batch_index = self.points.indices // self.volume_size
        self.validity = tf.pad(tf.ones_like(indices, tf.float32), [[0, padding]])
        self.neighbours = _gather_neighbours(self._build_point_lookup(), self.points)

    @functools.cached_property
    def point_lookup(self) -> tf.Tensor:
        """(flat index,): the point at each voxel, or `count` outside the mask. It is large, so it is cached on use."""
        return self._build_point_lookup()

    def _build_point_lookup(self) -> tf.Tensor:
        indices = self.points.indices[: self.count]
        return self.count + tf.math.unsorted_segment_sum(tf.range(-self.count, 0), indices, self.flat_size)

    def compute_coordinates(self) -> tf.Tensor:
        """(3, point): the slice, row and column of each point, as integers."""
        return _unravel_indices(self.points.indices, tf.constant(self.shape))

    def broadcast_to_points(self, values: tf.Tensor) -> tf.Tensor:
        """Convert `values` (batch,) to (point,)."""
        return tf.gather(values, self.batch_index)

    def gather_points(self, volumes: tf.Tensor) -> tf.Tensor:
        """Convert `volumes` (batch, slice, row, column) to (point,)."""
        return tf.gather(tf.reshape(volumes, [-1]), self.points.indices)

    def flatten_volumes(self, volumes: tf.Tensor) -> tf.Tensor:
        """Convert `volumes` (batch, slice, row, column) to (1, flat index)."""
        flat_volumes = tf.reshape(volumes, [1, -1])
        return tf.pad(flat_volumes, [[0, 0], [0, self.flat_size - tf.size(flat_volumes)]])

    def scatter_to_flat(self, values: tf.Tensor) -> tf.Tensor:
        """Convert `values` (point,), which must be 0 at the padding, to (1, flat index) with 0 outside the mask."""
        return tf.math.unsorted_segment_sum(values, self.points.indices, self.flat_size)[None]

    def scatter_to_volumes(self, values: tf.Tensor) -> tf.Tensor:
        """Convert `values` (point,) to (batch, slice, row, column) with 0 outside the mask. Padding is ignored."""
        indices = self.points.indices[: self.count]
        flat_volumes = tf.math.unsorted_segment_sum(values[: self.count], indices, self.batch_size * self.volume_size)
        return tf.reshape(flat_volumes, [-1, *self.shape])


def compute_neighbour_indices(points: FlatPoints) -> tf.Tensor:
    """(previous or next, axis, point): the flat indices of the six voxels adjacent to each point."""
    return tf.maximum(points.indices + tf.stack([-points.strides, points.strides])[..., None], 0)


@compile_with_xla
def _gather_neighbours(point_lookup: tf.Tensor, points: FlatPoints) -> tf.Tensor:
    return tf.gather(point_lookup, compute_neighbour_indices(points))


@compile_with_xla
def _unravel_indices(indices: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    rows = indices // shape[2]
    return tf.stack([rows // shape[1] % shape[0], rows % shape[1], indices % shape[2]])
