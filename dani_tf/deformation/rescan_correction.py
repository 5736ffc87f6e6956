"""Conservation of each label's volume when the ground truth is resampled into the pose of a rescan.

Resampling smooths the displacement and the Jacobian, which moves part of a thin region's change into its neighbours.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import sparse

from dani_tf.deformation.composite_transform import CompositeTransform
from data_tools.anatomy.csf import OUTER_CSF
from data_tools.anatomy.label_schema import LABEL_COUNT
from data_tools.imaging.grid import Grid, compute_bounding_box
from data_tools.imaging.image import Image
from data_tools.imaging.resampling import build_trilinear_matrix, resample_image
from data_tools.imaging.transforms import DisplacementField, compute_jacobian_determinant
from data_tools.runtime.parallel import map_in_parallel

_RELATIVE_TOLERANCE = 3e-4
_MAX_ITERATIONS = 20
# Tikhonov regularisation, in voxels. The first limits the displacement's correction for a label that has almost no
# boundary. The second keeps the Jacobian's normal equations regular where a label is absent.
_DISPLACEMENT_DAMPING = 0.05
_JACOBIAN_DAMPING = 1e-3
# The bounds of the factor that corrects a voxel's Jacobian determinant, which keep it positive.
_CORRECTION_BOUNDS = (0.5, 2.0)
_CHUNK_SIZE = 100_000


def correct_displacement(transform: CompositeTransform, labels: np.ndarray) -> CompositeTransform:
    """Correct `transform`, so that trilinear warping gives each label the same volume with and without the rescan.

    The correction is along the normals of the label boundaries, and Broyden's method solves for its magnitudes. The
    outer CSF conserves the total. Tissue that the pose moves out of the field of view is not counted.
    """
    if not transform.rescan:
        return transform
    grid = transform.scan.grid
    posed_grid = transform.apply_pose(grid)
    box = compute_bounding_box(transform.mask, 2)
    mask, box_grid = transform.mask[box], grid.crop_to_box(box)
    box_labels = np.where(mask, labels[box], 0).astype(np.uint8)
    coordinates = _transform_voxels(mask, grid, grid)
    posed_coordinates = _transform_voxels(sample_posed_mask(transform)[0], posed_grid, box_grid)
    field = np.zeros((*mask.shape, 3), np.float32)
    field[mask] = transform.displacement.T

    is_visible = _is_in_view(mask, box_grid, posed_grid)
    expected = _sum_warped_labels(box_labels, field, coordinates[:, is_visible])
    constrained = np.setdiff1d(np.flatnonzero(expected >= 1), [0, OUTER_CSF])
    warped_labels = box_labels.copy()
    sources = np.rint(coordinates + transform.displacement).astype(np.int32)
    warped_labels[mask] = box_labels.take(np.ravel_multi_index(tuple(sources), mask.shape, "clip"))
    gradients = [_compute_label_gradient(warped_labels, mask, axis)[:, constrained] for axis in range(3)]
    gram = sum((gradient.T @ gradient).toarray() for gradient in gradients)
    sensitivity = gram + _DISPLACEMENT_DAMPING * np.eye(len(constrained))

    def apply_correction(multipliers: np.ndarray) -> np.ndarray:
        return transform.displacement + np.array([gradient @ multipliers.astype(np.float32) for gradient in gradients])

    def compute_residual(multipliers: np.ndarray) -> np.ndarray:
        field[mask] = apply_correction(multipliers).T
        return (expected - _sum_warped_labels(box_labels, field, posed_coordinates))[constrained]

    multipliers = _solve_broyden(compute_residual, sensitivity, _RELATIVE_TOLERANCE * expected[constrained])
    # Backtracking: a positive Jacobian determinant takes precedence over exact volumes.
    for step_size in (1, 0.5, 0.25):
        displacement = apply_correction(step_size * multipliers)
        field[mask] = displacement.T
        if compute_jacobian_determinant(DisplacementField(np.moveaxis(field, -1, 0), box_grid), mask).min() > 0:
            return replace(transform, displacement=displacement)
    return transform


def _solve_broyden(
    compute_residual: Callable[[np.ndarray], np.ndarray], sensitivity: np.ndarray, tolerance: np.ndarray
) -> np.ndarray:
    """The first iterate whose residual is within `tolerance`, or else the one with the smallest residual.

    `sensitivity` is the initial estimate of the negative derivative of `compute_residual`.
    """
    solution = np.zeros(len(tolerance))
    residual = compute_residual(solution)
    iterates = []
    for _ in range(_MAX_ITERATIONS):
        if np.all(np.abs(residual) <= tolerance):
            return solution
        iterates.append((np.abs(residual).sum(), solution))
        step = np.linalg.solve(sensitivity, residual)
        solution = solution + step
        residual = compute_residual(solution)
        sensitivity = sensitivity - np.outer(residual, step) / (step @ step)
    return min(iterates, key=lambda iterate: iterate[0])[1]


def _sum_warped_labels(labels: np.ndarray, field: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """(256,): each label's trilinear fraction at `coordinates` (3, n) plus `field` (*labels.shape, 3), summed."""

    def sum_chunk(start: int) -> np.ndarray:
        chunk = coordinates[:, start : start + _CHUNK_SIZE]
        displacement = build_trilinear_matrix(chunk, labels.shape) @ field.reshape(-1, 3)
        matrix = build_trilinear_matrix(chunk + displacement.T, labels.shape)
        return np.bincount(labels.take(matrix.indices), matrix.data, LABEL_COUNT)

    return sum(map_in_parallel(sum_chunk, range(0, coordinates.shape[1], _CHUNK_SIZE)), np.zeros(LABEL_COUNT))


def _compute_label_gradient(labels: np.ndarray, mask: np.ndarray, axis: int) -> sparse.csr_array:
    """(voxel of `mask`, 256): the central difference of each label's indicator function along `axis`."""
    indices = np.arange(labels.shape[axis])
    following, preceding = (labels.take(indices + shift, axis, mode="clip")[mask] for shift in (1, -1))
    rows = np.flatnonzero(following != preceding).astype(np.int32)
    values = np.repeat(np.array([0.5, -0.5], np.float32), len(rows))
    columns = np.concatenate([following[rows], preceding[rows]])
    return sparse.csr_array((values, (np.tile(rows, 2), columns)), (len(following), LABEL_COUNT))


def sample_posed_mask(transform: CompositeTransform) -> tuple[np.ndarray, np.ndarray]:
    """The voxels of the rescan that overlap `transform.mask`, as a mask, and the overlapping fraction of each."""
    grid = transform.scan.grid
    source_box = compute_bounding_box(transform.mask, 1)
    box, posed_grid = transform.find_mask_box(grid)
    source = Image(transform.mask[source_box].astype(np.float32), grid.crop_to_box(source_box))
    coverage = resample_image(source, posed_grid, mode="nearest").voxels
    support = np.zeros_like(transform.mask)
    support[box] = coverage > 0
    support[box][coverage > 0] = _is_in_view(coverage > 0, posed_grid, grid)
    return support, coverage[support[box]]


def trim_outer_csf(ids: np.ndarray, fractions: np.ndarray, coverage: np.ndarray) -> np.ndarray:
    """`fractions` (voxel, layer) at the edge of the mask, without the outer CSF that lies outside the skull.

    `coverage` (voxel,) is each voxel's intracranial fraction. The result has the same sum as `coverage`.
    """
    is_edge_csf = ids == OUTER_CSF
    trimmed = np.where(is_edge_csf, np.maximum(fractions - (1 - coverage[:, None]), 0), fractions)
    # Where tissue exceeds `coverage`, the difference is taken from the other edge voxels' CSF.
    excess = trimmed.sum(dtype=float) - coverage.sum(dtype=float)
    trimmed[is_edge_csf] *= np.clip(1 - excess / max(trimmed[is_edge_csf].sum(dtype=float), 1e-6), 0, 1)
    return trimmed


def correct_jacobian(
    transform: CompositeTransform,
    labels: np.ndarray,
    jacobian: np.ndarray,
    brain: np.ndarray,
    ids: np.ndarray,
    fractions: np.ndarray,
) -> None:
    """Scale `jacobian` in `brain`, so that each label's `fractions` over it sum to the label's volume in the input.

    This is the minimum-norm correction of the smoothing by resampling. `labels` is on the input's grid, and the other
    arrays on the rescan's. `ids` and `fractions` have a last axis of layers.
    """
    grid = transform.scan.grid
    is_visible = _is_in_view(transform.mask, grid, transform.apply_pose(grid))
    deficit = np.bincount(labels[transform.mask][is_visible], minlength=LABEL_COUNT).astype(float)
    gram = _JACOBIAN_DAMPING * np.eye(LABEL_COUNT)
    weights_by_slice = {}
    for index in np.flatnonzero(brain.any(axis=(1, 2))):
        plane = brain[index]
        plane_fractions = fractions[index][plane]
        is_used = plane_fractions > 0
        row_starts = np.concatenate([[0], np.cumsum(is_used.sum(axis=1))]).astype(np.int32)
        entries = plane_fractions[is_used], ids[index][plane][is_used].astype(np.int32), row_starts
        weights = weights_by_slice[index] = sparse.csr_array(entries, (len(is_used), LABEL_COUNT))
        # The volume in the input of each label's part of each voxel.
        source_volumes = sparse.diags_array(1 / jacobian[index, plane].astype(float)) @ weights
        gram += (weights.T @ source_volumes).toarray()
        deficit -= source_volumes.sum(axis=0)
    multipliers = np.linalg.solve(gram, deficit)
    for index, weights in weights_by_slice.items():
        jacobian[index, brain[index]] /= np.clip(1 + weights @ multipliers, *_CORRECTION_BOUNDS)


def _transform_voxels(mask: np.ndarray, source: Grid, target: Grid) -> np.ndarray:
    """(3, voxel): the coordinates in `target` of the voxels of `mask`, which is on `source`."""
    affine = source.get_transform_to(target).astype(np.float32)
    # One slice at a time, as the 64-bit indices of a large scan would take twice the result's memory.
    coordinates = [
        affine[:3, 1:3] @ np.array(np.nonzero(plane), np.float32) + (index * affine[:3, :1] + affine[:3, 3:])
        for index, plane in enumerate(mask)
    ]
    return np.concatenate(coordinates, axis=1)


def _is_in_view(mask: np.ndarray, source: Grid, target: Grid) -> np.ndarray:
    """(voxel,): whether each voxel of `mask`, which is on `source`, has its centre inside `target`."""
    return target.is_in_view(_transform_voxels(mask, source, target))
