"""Time stepping of an irrotational flow that changes each label's volume by a requested amount.

A step assigns each label a divergence d, solves Poisson's equation laplacian(p) = d with Neumann boundaries by the
discrete cosine transform, and composes one explicit Euler step of the velocity grad(p) with the displacement so far.
The divergence is advected with the tissue, so a flow of ten years equals two consecutive flows of five.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import fft

from dani_tf.deformation.label_fractions import CSF_INDICATOR, LabelFractions
from dani_tf.ops.filters import apply_separable_matrices, smooth_image
from dani_tf.ops.interpolation import warp_trilinear
from dani_tf.ops.mask_index import FlatPoints, compute_neighbour_indices
from dani_tf.ops.vector_fields import integrate_velocity
from dani_tf.ops.xla import compile_with_xla
from data_tools.anatomy.label_schema import LABEL_COUNT

# Finite differences and interpolation leak about this fraction of a voxel's divergence into each of its six neighbours.
_LEAKAGE_FRACTION = 0.15
# Tikhonov regularisation of the labels' divergences, in solver voxels. A label of this size cannot be controlled.
_RIDGE_VOXELS = 0.5
# The limit of the absolute divergence in one step. At 1, the step could fold.
_MAX_DIVERGENCE = 0.7
_SQUARING_COUNT = 3


class _Discretisation(NamedTuple):
    """The constant tensors of an Euler step.

    Attributes:
        points: Those of the `MaskIndex`.
        point_lookup: That of the `MaskIndex`.
        neighbour_indices: (previous or next, axis, point), flat indices.
        gradient_weights: (3, point), from central differences of the potential to a velocity in voxels.
        mean_weights: (batch, point), which average over each scan's movable points.
        lower_bounds: (3, point), of a step's displacement.
        upper_bounds: (3, point), of a step's displacement.
    """

    points: FlatPoints
    point_lookup: tf.Tensor
    neighbour_indices: tf.Tensor
    gradient_weights: tf.Tensor
    mean_weights: tf.Tensor
    lower_bounds: tf.Tensor
    upper_bounds: tf.Tensor


class PoissonFlowIntegrator:
    """Advances a displacement (3, point) on the solver grid. Displacements and volumes are in solver voxels.

    Args:
        labels: The label fractions of the solver grid.
        movable: (point,), 1 where a point may move and 0 where it is fixed.
        voxel_mm: The spacing of the solver grid.
    """

    def __init__(self, labels: LabelFractions, movable: tf.Tensor, voxel_mm: np.ndarray) -> None:
        self.labels = labels
        self.index = index = labels.index
        self.movable = movable
        self.voxel_mm = voxel_mm
        self.label_volumes = labels.sum_by_label(1.0)
        self._mask = index.scatter_to_volumes(index.validity)
        self._exterior_count = index.volume_size - tf.reduce_sum(self._mask, axis=(1, 2, 3), keepdims=True)
        self._movable_by_scan = movable * tf.one_hot(index.batch_index, index.batch_size, axis=0)

        # CSF at the boundary of the mask may not have its source in the skull.
        is_csf = labels.map_to_points(CSF_INDICATOR) > 0.5
        previous_points, next_points = tf.unstack(index.neighbours)
        self._discretisation = _Discretisation(
            index.points,
            index.point_lookup,
            compute_neighbour_indices(index.points),
            gradient_weights=movable * (0.5 / voxel_mm**2).astype(np.float32)[:, None],
            mean_weights=tf.linalg.normalize(self._movable_by_scan + 1e-20, ord=1, axis=1)[0],
            lower_bounds=tf.where(is_csf & (previous_points == index.count), 0.0, -np.inf),
            upper_bounds=tf.where(is_csf & (next_points == index.count), 0.0, np.inf),
        )

        adjacent = tf.add_n([labels.compute_cooccurrence(partners) for partners in tf.unstack(next_points)])
        coincident = labels.compute_cooccurrence(tf.range(index.padded_count))
        adjacent += tf.transpose(adjacent, [0, 2, 1])
        coupling = (1 - 6 * _LEAKAGE_FRACTION) * coincident + _LEAKAGE_FRACTION * adjacent
        self._coupling = coupling * (1 - tf.eye(LABEL_COUNT))

        # The DCT diagonalises the seven-point Laplacian with Neumann boundaries.
        self._dct_matrices = [fft.dct(np.eye(size, dtype=np.float32), norm="ortho", axis=0) for size in index.shape]
        slices, rows, columns = (
            tf.constant((2 * np.cos(np.pi * np.arange(size) / size) - 2) / spacing**2, tf.float32)
            for size, spacing in zip(index.shape, voxel_mm, strict=True)
        )
        self._inverse_eigenvalues = tf.math.reciprocal_no_nan(slices[:, None, None] + rows[:, None] + columns)

    def smooth_values(self, values: tf.Tensor, sigma_mm: float) -> tf.Tensor:
        """Gaussian smoothing of `values` (point,), which are taken as 0 outside the mask."""
        return self.index.gather_points(smooth_image(self.index.scatter_to_volumes(values), sigma_mm / self.voxel_mm))

    def average_by_label(self, values: tf.Tensor) -> tf.Tensor:
        """(batch, 256): the mean of `values` (point,) in each label, or 0 if it is absent."""
        return tf.math.divide_no_nan(self.labels.sum_by_label(values), self.label_volumes)

    def subtract_label_means(self, values: tf.Tensor, indicator: np.ndarray) -> tf.Tensor:
        """`values` (point,) minus their mean within each label whose `indicator` (256,) is 1, and 0 elsewhere."""
        means = self.average_by_label(values)
        return values * self.labels.map_to_points(indicator) - self.labels.map_to_points(means * indicator)

    def advance_displacement(
        self,
        displacement: tf.Tensor,
        volume_changes: tf.Tensor,
        volume_ratios: tf.Tensor,
        local_divergence: tf.Tensor | float,
        drift_removal: tf.Tensor,
    ) -> tf.Tensor:
        """The displacement after one more step.

        Args:
            displacement: The flow so far.
            volume_changes: By label, the volume to add in this step.
            volume_ratios: By label, the current volume over the baseline volume.
            local_divergence: (point,), added to the labels' uniform divergences.
            drift_removal: (batch,), the fraction of the mean velocity to subtract. At 1, the brain does not translate.
        """
        index, discretisation = self.index, self._discretisation
        divergence = self.labels.map_to_points(self._solve_divergences(volume_changes, volume_ratios))
        advected = _advect_divergence(divergence + local_divergence, displacement, discretisation)
        potential = index.flatten_volumes(self._solve_poisson_equation(index.scatter_to_volumes(advected)))[0]
        return _apply_euler_step(
            displacement, potential, self._movable_by_scan * drift_removal[:, None], discretisation
        )

    def integrate_stationary_velocity(self, velocity: tf.Tensor) -> tf.Tensor:
        """The displacement of a stationary `velocity` (3, point) after unit time, under the boundary conditions."""
        discretisation = self._discretisation
        velocity = -tf.clip_by_value(-velocity * self.movable, discretisation.lower_bounds, discretisation.upper_bounds)
        return integrate_velocity(velocity, _SQUARING_COUNT, lambda field: _square_displacement(field, discretisation))

    def _solve_divergences(self, volume_changes: tf.Tensor, volume_ratios: tf.Tensor) -> tf.Tensor:
        """By label, the divergence that gives `volume_changes`. Leakage couples adjacent labels in a linear system."""
        coupling = self._coupling * tf.minimum(volume_ratios[:, None], volume_ratios[:, :, None])
        diagonal = self.label_volumes * volume_ratios - tf.reduce_sum(coupling, axis=2) + _RIDGE_VOXELS
        return tf.linalg.solve(coupling + tf.linalg.diag(diagonal), volume_changes[..., None])[..., 0]

    def _solve_poisson_equation(self, divergence: tf.Tensor) -> tf.Tensor:
        """The potential whose Laplacian is `divergence` (batch, slice, row, column) in the mask.

        Neumann boundaries need a zero sum, so the exterior of the mask uniformly takes the opposite of the interior's.
        """
        # The solution ignores a constant, so adding one inside equals subtracting it outside.
        divergence += self._mask * (tf.reduce_sum(divergence, axis=(1, 2, 3), keepdims=True) / self._exterior_count)
        coefficients = apply_separable_matrices(divergence, self._dct_matrices) * self._inverse_eigenvalues
        return apply_separable_matrices(coefficients, [matrix.T for matrix in self._dct_matrices])


def _warp_points(values: tf.Tensor, displacement: tf.Tensor, discretisation: _Discretisation) -> tf.Tensor:
    """Trilinear warping of `values` (channel, point). Outside the mask they have the padding's value."""
    return warp_trilinear(tf.gather(values, discretisation.point_lookup, axis=1), discretisation.points, displacement)


@compile_with_xla
def _advect_divergence(divergence: tf.Tensor, displacement: tf.Tensor, discretisation: _Discretisation) -> tf.Tensor:
    """Convert `divergence` (point,) from the tissue's baseline position to its current position."""
    clipped = tf.clip_by_value(divergence, -_MAX_DIVERGENCE, _MAX_DIVERGENCE)
    return _warp_points(clipped[None], displacement, discretisation)[0]


@compile_with_xla
def _square_displacement(displacement: tf.Tensor, discretisation: _Discretisation) -> tf.Tensor:
    return displacement + _warp_points(displacement, displacement, discretisation)


@compile_with_xla
def _apply_euler_step(
    displacement: tf.Tensor, potential: tf.Tensor, drift_weights: tf.Tensor, discretisation: _Discretisation
) -> tf.Tensor:
    """Compose `displacement` with the step -grad(`potential`). `drift_weights` (batch, point) subtract its mean."""
    previous_values, next_values = tf.unstack(tf.gather(potential, discretisation.neighbour_indices), 2)
    velocity = (next_values - previous_values) * discretisation.gradient_weights
    velocity -= tf.matmul(tf.matmul(velocity, discretisation.mean_weights, transpose_b=True), drift_weights)
    step = tf.clip_by_value(-velocity, discretisation.lower_bounds, discretisation.upper_bounds)
    return step + _warp_points(displacement, step, discretisation)
