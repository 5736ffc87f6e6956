"""Removal of folds from a displacement field. They arise where the brain slides along the boundary of the mask."""

import tensorflow as tf

from dani_tf.ops.mask_index import MaskIndex
from dani_tf.ops.vector_fields import compute_jacobian_determinant
from dani_tf.ops.xla import compile_with_xla

# The lower bound of the Jacobian determinant. A thin ventricle that expands tenfold approaches it.
_MIN_DETERMINANT = 0.01
# In image voxels. A larger displacement at the boundary would fold the fixed voxel next to it.
_MAX_BOUNDARY_DISPLACEMENT = 1.5
_MAX_ITERATIONS = 60
# Each iteration also scales the displacement by this factor, because smoothing alone can converge to a fold.
_SHRINKAGE = 0.9


class FoldingCorrector:
    """Enforces a positive Jacobian determinant by damped Laplacian smoothing of the points that violate it.

    Args:
        index: The points of the displacement.
        movable: (point,), 1 where a point may move and 0 where it is fixed.
        stride: The size of a point's voxel, in image voxels.
    """

    def __init__(self, index: MaskIndex, movable: tf.Tensor, stride: int) -> None:
        self._neighbours = index.neighbours
        self._movable = movable
        is_boundary = tf.reduce_min(tf.gather(movable, index.neighbours), axis=(0, 1)) == 0
        self._limits = tf.where(is_boundary, _MAX_BOUNDARY_DISPLACEMENT / stride, float("inf"))

    def __call__(self, displacement: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The corrected `displacement` (3, point), and its Jacobian determinants (point,)."""
        determinants, exceeds_limit = _evaluate_constraints(displacement, self._neighbours, self._limits)
        violations = tf.cast(tf.where(exceeds_limit | (determinants < _MIN_DETERMINANT))[:, 0], tf.int32)
        displacement, determinants, _ = tf.while_loop(
            lambda _, __, violations: tf.size(violations) > 0,
            self._smooth_violations,
            (displacement, determinants, violations),
            shape_invariants=(displacement.shape, determinants.shape, tf.TensorShape([None])),
            maximum_iterations=_MAX_ITERATIONS,
        )
        return displacement, determinants

    def _smooth_violations(
        self, displacement: tf.Tensor, determinants: tf.Tensor, violations: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        """One iteration: each of the points `violations`, and each neighbour, moves halfway to its neighbours' mean."""
        updated = self._dilate_points(violations)
        neighbour_values = tf.gather(displacement, tf.gather(self._neighbours, updated, axis=2), axis=1)
        sums = tf.gather(displacement, updated, axis=1) + tf.reduce_mean(neighbour_values, axis=(1, 2))
        smoothed = sums * (_SHRINKAGE / 2) * tf.gather(self._movable, updated)
        indices = tf.stack(tf.meshgrid(tf.range(3), updated, indexing="ij"), axis=-1)
        displacement = tf.tensor_scatter_nd_update(displacement, indices, smoothed)

        affected = self._dilate_points(updated)
        new_determinants = compute_jacobian_determinant(displacement, tf.gather(self._neighbours, affected, axis=2))
        exceeds_limit = _exceeds_limit(tf.gather(displacement, affected, axis=1), tf.gather(self._limits, affected))
        determinants = tf.tensor_scatter_nd_update(determinants, affected[:, None], new_determinants)
        violations = tf.boolean_mask(affected, exceeds_limit | (new_determinants < _MIN_DETERMINANT))
        return displacement, determinants, violations

    def _dilate_points(self, points: tf.Tensor) -> tf.Tensor:
        """The union of `points` (n,) and their six neighbours."""
        neighbours = tf.reshape(tf.gather(self._neighbours, points, axis=2), [-1])
        return tf.unique(tf.concat([points, neighbours], axis=0))[0]


def _exceeds_limit(displacement: tf.Tensor, limits: tf.Tensor) -> tf.Tensor:
    first, second, third = tf.unstack(tf.abs(displacement), 3)
    return tf.maximum(first, tf.maximum(second, third)) > limits


@compile_with_xla
def _evaluate_constraints(
    displacement: tf.Tensor, neighbours: tf.Tensor, limits: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    # The caller thresholds the determinants. Here, XLA would compute them twice.
    return compute_jacobian_determinant(displacement, neighbours), _exceeds_limit(displacement, limits)
