"""The label composition of the points of a mask, and each label's volume change under a displacement.

Arrays by label are (batch, 256). Volumes are in units of one point's voxel.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import tensorflow as tf

from dani_tf.ops.interpolation import splat_trilinear, warp_nearest
from dani_tf.ops.mask_index import FlatPoints, MaskIndex
from dani_tf.ops.xla import compile_with_xla
from data_tools.anatomy.csf import OUTER_CSF
from data_tools.anatomy.label_schema import LABEL_COUNT, build_label_lookup

IS_OUTER_CSF = np.arange(LABEL_COUNT) == OUTER_CSF
# A downsampled voxel keeps this many of its largest label fractions.
_LAYER_COUNT = 3
# The increments of Roberts's R3 low-discrepancy sequence, in 16-bit fixed point.
_R3_INCREMENTS = np.array([[53685], [43977], [36025]], np.int32)


def build_indicator(*kinds: str) -> np.ndarray:
    """(256,) float32: 1 for each label of these structures or tissues, and 0 for the others."""
    return build_label_lookup(*kinds).astype(np.float32)


CSF_INDICATOR = build_indicator("csf")


@dataclass(frozen=True, eq=False)
class LabelFractions:
    """The labels in each point of `index`: one in an image voxel, and a few in a downsampled voxel.

    Attributes:
        index: The points.
        segments: (layer, point), each label plus 256 times the point's batch index.
        fractions: (layer, point), the fraction of the point's volume that has that label.
    """

    index: MaskIndex
    segments: tf.Tensor
    fractions: tf.Tensor

    @classmethod
    def from_labels(cls, labels: tf.Tensor) -> Self:
        """The voxels of `labels` (batch, slice, row, column) that are not 0."""
        index = MaskIndex(labels > 0)
        segments = tf.cast(index.gather_points(labels), tf.int32) + LABEL_COUNT * index.batch_index
        return cls(index, segments[None], index.validity[None])

    @cached_property
    def flat_segments(self) -> tf.Tensor:
        """(1, flat index): the first layer of `segments`, with 0 outside the mask."""
        return self.index.scatter_to_flat(self.segments[0])

    def sum_by_label(self, values: tf.Tensor | float) -> tf.Tensor:
        """The sum of `values` (point,), weighted by each label's fraction. float32 would lose the small terms."""
        terms = tf.cast(self.fractions * values, tf.float64)
        sums = tf.math.unsorted_segment_sum(terms, self.segments, self.index.batch_size * LABEL_COUNT)
        return tf.reshape(tf.cast(sums, tf.float32), [-1, LABEL_COUNT])

    def map_to_points(self, by_label: tf.Tensor | np.ndarray) -> tf.Tensor:
        """(point,): the sum of `by_label`, (batch, 256) or (256,), weighted by each point's label fractions."""
        by_segment = tf.reshape(tf.broadcast_to(by_label, [self.index.batch_size, LABEL_COUNT]), [-1])
        return _blend_segments(by_segment, self.segments, self.fractions)

    def compute_voxel_ratios(self, displacement: tf.Tensor) -> tf.Tensor:
        """(point,): the volume that each point occupies after trilinear warping, over its original volume."""
        return splat_trilinear(self.index.validity, self.index, displacement)

    def measure_mask_changes(self, displacement: tf.Tensor) -> tf.Tensor:
        """By label, the volume change of its mask under trilinear warping."""
        return _assign_gap_to_csf(self.sum_by_label(self.compute_voxel_ratios(displacement) - 1))

    def measure_jacobian_changes(self, displacement: tf.Tensor, determinants: tf.Tensor) -> tf.Tensor:
        """By label, the volume change by the Jacobian: the sum over its warped mask of 1 - `determinants` (point,)."""
        return _assign_gap_to_csf(self.sum_by_label(splat_trilinear(1 - determinants, self.index, displacement)))

    def estimate_jacobian_changes(self, displacement: tf.Tensor, determinants: tf.Tensor) -> tf.Tensor:
        """An unbiased estimate of `measure_jacobian_changes` for image voxels, in a fifth of the time.

        The method is quasi-Monte Carlo integration, with one sample in each voxel.
        """
        segments = _sample_segments(self.flat_segments, self.index.points, displacement)
        sums = tf.math.unsorted_segment_sum(1 - determinants, segments, self.index.batch_size * LABEL_COUNT)
        return _assign_gap_to_csf(tf.reshape(sums, [-1, LABEL_COUNT]) * (1 - tf.one_hot(0, LABEL_COUNT)))

    def downsample_labels(self, coarse: MaskIndex, parents: tf.Tensor, block_size: int) -> LabelFractions:
        """The fractions in `coarse`, whose points are blocks of `block_size` voxels. `parents` maps points to those."""
        # The first few labels are always listed, so that `top_k` has enough columns.
        is_listed = tf.reduce_any(self.sum_by_label(1.0) > 0, axis=0) | (tf.range(LABEL_COUNT) < _LAYER_COUNT)
        listed_labels = tf.cast(tf.where(is_listed)[:, 0], tf.int32)
        columns = tf.gather(tf.cumsum(tf.cast(is_listed, tf.int32), exclusive=True), self.segments % LABEL_COUNT)
        width = tf.size(listed_labels)
        counts = tf.math.unsorted_segment_sum(self.fractions, parents * width + columns, coarse.padded_count * width)
        top_counts, top_columns = tf.math.top_k(tf.reshape(counts, [-1, width]), _LAYER_COUNT)
        # oneDNN prints an error if it is asked to transpose integers.
        labels = tf.gather(listed_labels, tf.stack(tf.unstack(top_columns, axis=1)))
        return LabelFractions(coarse, labels + LABEL_COUNT * coarse.batch_index, tf.transpose(top_counts) / block_size)

    def compute_cooccurrence(self, partners: tf.Tensor) -> tf.Tensor:
        """(batch, 256, 256): the sum over points of one label's fraction times another's at `partners` (point,)."""
        labels = tf.stack([tf.gather(layer, partners) for layer in tf.unstack(self.segments % LABEL_COUNT)])
        fractions = tf.stack([tf.gather(layer, partners) for layer in tf.unstack(self.fractions)])
        pairs = self.segments[:, None] * LABEL_COUNT + labels
        pair_count = self.index.batch_size * LABEL_COUNT**2
        sums = tf.math.unsorted_segment_sum(self.fractions[:, None] * fractions, pairs, pair_count)
        return tf.reshape(sums, [-1, LABEL_COUNT, LABEL_COUNT])


@compile_with_xla
def _blend_segments(by_segment: tf.Tensor, segments: tf.Tensor, fractions: tf.Tensor) -> tf.Tensor:
    return tf.add_n(tf.unstack(fractions * tf.gather(by_segment, segments)))


@compile_with_xla
def _sample_segments(flat_segments: tf.Tensor, points: FlatPoints, displacement: tf.Tensor) -> tf.Tensor:
    """(point,): the segment at each point's source, jittered by up to half a voxel along each axis."""
    jitter = tf.bitwise.bitwise_and(tf.range(tf.size(points.indices)) * _R3_INCREMENTS, 0xFFFF)
    return warp_nearest(flat_segments, points, displacement + (tf.cast(jitter, tf.float32) + 0.5) / 0x10000 - 0.5)[0]


def _assign_gap_to_csf(volume_changes: tf.Tensor) -> tf.Tensor:
    """Make `volume_changes` sum to 0: the gap that the brain leaves at the boundary of the mask is outer CSF."""
    return volume_changes - tf.reduce_sum(volume_changes, axis=1, keepdims=True) * IS_OUTER_CSF.astype(np.float32)
