"""Edge-preserving interpolation, for images whose tissue boundaries are sharper than their voxels.

When a boundary shifts by part of a voxel, only the voxel that it crosses changes. A spline spreads that change over
the pure voxels on both sides, so a coarse scan blurs and a segmenter measures only two thirds of the shift. Here the
image is modelled as offset + scale * asinh(d), where d approximates the signed distance from the edge. d is smooth
enough for a cubic B-spline, and the offset and the scale are interpolated trilinearly.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dani_tf.ops.filters import apply_maximum_filter, smooth_image
from dani_tf.ops.interpolation import compute_spline_coefficients, warp_cubic, warp_trilinear
from dani_tf.ops.mask_index import FlatPoints, MaskIndex

# The steepness of an edge at these voxel sizes. Finer voxels resolve the edge, and need only the spline. The larger
# steepness was chosen to match heads that were warped at 1 mm and then downsampled to 2 mm.
COARSE_VOXEL_RANGE_MM = (1.25, 2.0)
_STEEPNESS_RANGE = (0.0, 2.35)
# The intensities on the two sides of an edge are the local extrema, smoothed by a Gaussian of this width.
_EXTREMA_SIGMA_VOXELS = 0.7
# This fraction of the intensity is added to an edge's half amplitude, so that weaker contrast is not taken as an edge.
_MIN_RELATIVE_AMPLITUDE = 0.02
# An intensity's deviation from the edge's midpoint is clipped to this many half amplitudes.
_MAX_DEVIATION = 1.3


class EdgeInterpolant(NamedTuple):
    """An image as flat volumes: the spline `coefficients` of d, and (2, flat index) `offset_and_scale`.

    With fine voxels there is no `offset_and_scale`, and the coefficients are those of the image itself.
    """

    coefficients: tf.Tensor
    offset_and_scale: tf.Tensor | None

    def warp_image(self, points: FlatPoints, displacement: tf.Tensor) -> tf.Tensor:
        """(point,): the image at `points` + `displacement` (3, point)."""
        values = warp_cubic(self.coefficients, points, displacement)[0]
        if self.offset_and_scale is None:
            return values
        offset, scale = tf.unstack(warp_trilinear(self.offset_and_scale, points, displacement), 2)
        return offset + scale * tf.asinh(values)


def fit_edge_interpolant(images: tf.Tensor, index: MaskIndex, voxel_mm: np.ndarray) -> EdgeInterpolant:
    """The interpolant of non-negative `images` (batch, slice, row, column), for the points of `index`."""
    steepness = float(np.interp(voxel_mm.mean(), COARSE_VOXEL_RANGE_MM, _STEEPNESS_RANGE))
    if not steepness:
        return EdgeInterpolant(index.flatten_volumes(compute_spline_coefficients(images)), None)
    maximum = smooth_image(apply_maximum_filter(images), _EXTREMA_SIGMA_VOXELS)
    minimum = smooth_image(-apply_maximum_filter(-images), _EXTREMA_SIGMA_VOXELS)
    half_amplitude = (maximum - minimum) / 2 + _MIN_RELATIVE_AMPLITUDE * tf.abs(maximum)
    deviation = tf.math.divide_no_nan(images - (maximum + minimum) / 2, half_amplitude)
    deviation = tf.clip_by_value(deviation, -_MAX_DEVIATION, _MAX_DEVIATION)
    offset, scale = images - half_amplitude * deviation, half_amplitude / steepness
    return EdgeInterpolant(
        index.flatten_volumes(compute_spline_coefficients(tf.sinh(steepness * deviation))),
        tf.concat([index.flatten_volumes(offset), index.flatten_volumes(scale)], axis=0),
    )
