"""A correction that makes the two usual measures of a warped label's volume agree.

The volume can be measured by the Jacobian determinant, or by warping the label's mask trilinearly. The image follows
the first. The second depends only on the voxel on one side of each boundary, so in the cortex it can differ by a third
of the change. A ground-truth field gets the minimum-norm correction that makes both measures right.
"""

import numpy as np
import tensorflow as tf
from scipy import sparse

from dani_tf.deformation.solver import DeformationSolver
from data_tools.anatomy.label_schema import LABEL_COUNT
from data_tools.imaging.resampling import build_trilinear_matrix

# Both measures are brought within this fraction of each label's volume.
_TOLERANCE = 3e-4
# If the errors sum to more than this fraction of the mask, a correction at the boundaries cannot remove them.
_MAX_CORRECTABLE_ERROR = 0.1
_MAX_ITERATIONS = 16
# The sensitivities are recomputed when an iteration leaves more than this fraction of the error.
_STALL_RATIO = 0.7
# Tikhonov regularisation, in voxels. It limits the correction of a label that has almost no boundary.
_DAMPING = 0.05
_CHUNK_SIZE = 250_000


def reconcile_displacement(
    solver: DeformationSolver, displacement: tf.Tensor, requested_ratios: np.ndarray
) -> tuple[tf.Tensor, tf.Tensor, np.ndarray]:
    """Correct one scan's `displacement` (3, point) on the image grid, by the damped Gauss-Newton method.

    Returns:
        The iterate nearest to `requested_ratios` (256,), its Jacobian determinants (point,), and its volume ratios
        (2, 256): by warped masks and by the Jacobian.
    """
    labels = solver.labels
    volumes = np.asarray(solver.label_volumes[0], float)
    is_constrained = np.tile(solver.is_constrained[0], 2)
    count = int(solver.index.count)
    sensitivities: list[sparse.csr_array] = []
    previous_error = best_error = np.inf
    for _ in range(_MAX_ITERATIONS):
        displacement, determinants = solver.image_corrector(displacement)
        changes = [
            labels.measure_mask_changes(displacement),
            labels.measure_jacobian_changes(displacement, determinants),
        ]
        ratios = 1 + np.concatenate(changes) / np.maximum(volumes, 1)
        residuals = ((requested_ratios - ratios) * volumes).ravel()[is_constrained]
        error = np.abs(residuals).sum() / volumes.sum()
        converged = np.all(np.abs(ratios - requested_ratios).ravel()[is_constrained] < _TOLERANCE)
        if converged or error < best_error:
            best_error = error
            best = displacement, determinants, ratios
        if converged or error > _MAX_CORRECTABLE_ERROR:
            break
        if not sensitivities or error > _STALL_RATIO * previous_error:
            arrays = np.asarray(displacement)[:, :count], np.asarray(determinants)[:count]
            sensitivities = _compute_sensitivities(solver, *arrays)
            gram = np.sum([(matrix.T @ matrix).toarray() for matrix in sensitivities], axis=0)
            gram = gram[np.ix_(is_constrained, is_constrained)]
        previous_error = error
        multipliers = np.zeros(len(is_constrained), np.float32)
        multipliers[is_constrained] = np.linalg.solve(gram + _DAMPING * np.eye(len(gram)), residuals)
        correction = np.zeros(displacement.shape, np.float32)
        correction[:, :count] = [matrix @ multipliers for matrix in sensitivities]
        displacement += correction
    return best


def _compute_sensitivities(
    solver: DeformationSolver, displacement: np.ndarray, determinants: np.ndarray
) -> list[sparse.csr_array]:
    """For each axis, (point, 2 x 256): the derivative of both volume measures by that component of `displacement`."""
    index, count = solver.index, displacement.shape[1]
    labels = np.asarray(index.scatter_to_volumes(solver.labels.segments[0]), np.uint8)[0]
    sources = np.asarray(index.compute_coordinates(), np.float32)[:, :count] + displacement
    chunks = [_interpolate_masks(labels, sources[:, i : i + _CHUNK_SIZE]) for i in range(0, count, _CHUNK_SIZE)]
    masks, *mask_gradients = (sparse.vstack(matrices, "csr") for matrices in zip(*chunks, strict=True))
    # The extra row is for the neighbours outside the mask.
    masks.resize(count + 1, LABEL_COUNT)
    previous_points, next_points = np.asarray(index.neighbours)[..., :count]
    # The Jacobian measure is the sum of mask * (1 - determinant). The derivative of the second factor assumes an
    # isotropic stretch, whose cofactor is determinant^(2/3).
    changes = sparse.diags_array(1 - determinants)
    half_cofactors = sparse.diags_array(np.square(np.cbrt(determinants)) / 2)
    return [
        sparse.hstack([gradient, changes @ gradient + half_cofactors @ (masks[upper] - masks[lower])], "csr")
        for gradient, lower, upper in zip(mask_gradients, previous_points, next_points, strict=True)
    ]


def _interpolate_masks(labels: np.ndarray, coordinates: np.ndarray) -> list[sparse.csr_array]:
    """(n, 256): each label's trilinear mask at `coordinates` (3, n), and then its derivative along each axis."""
    interpolation = build_trilinear_matrix(coordinates, labels.shape)
    corner_labels = labels.take(interpolation.indices)
    weights = interpolation.data.reshape(-1, 2, 2, 2)
    stencils = [weights]
    # The corners are listed with the first axis changing fastest.
    for axis in (3, 2, 1):
        marginal = weights.take([0], axis) + weights.take([1], axis)
        stencils.append(np.concatenate([-marginal, marginal], axis))
    shape = len(weights), LABEL_COUNT
    matrices = [
        sparse.csr_array((stencil.ravel(), corner_labels, interpolation.indptr), shape, copy=True)
        for stencil in stencils
    ]
    for matrix in matrices:
        matrix.sum_duplicates()
        # Inside a label the derivative's terms cancel, except for rounding.
        matrix.data[np.abs(matrix.data) < 1e-6] = 0
        matrix.eliminate_zeros()
    return matrices
