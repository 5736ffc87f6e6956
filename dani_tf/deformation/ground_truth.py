"""Ground truth for method developers: the displacement field, its Jacobian, the warped labels and the rescan's pose."""

import nibabel as nib
import numpy as np

from dani_tf.deformation.composite_transform import CompositeTransform
from dani_tf.deformation.rescan_correction import correct_jacobian, sample_posed_mask, trim_outer_csf
from dani_tf.deformation.spline import resample_spline
from data_tools.anatomy.csf import OUTER_CSF
from data_tools.imaging.resampling import build_trilinear_matrix
from data_tools.imaging.transforms import AffineTransform
from data_tools.runtime.parallel import map_in_parallel

# The number of labels that are listed for a voxel. More than this almost never meet in one.
_LAYER_COUNT = 6
_CHUNK_SIZE = 100_000
_RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


def build_ground_truth(transform: CompositeTransform, labels: np.ndarray) -> dict[str, nib.Nifti1Image]:
    """Images on the grid of the simulated scan, by name. With a rescan, all are in its pose.

    `displacement` follows ITK: LPS millimetres from each voxel to its source in the input. `jacobian` is the volume
    of the tissue at each voxel over its volume in the input. `labels` are the input's, by nearest neighbour.
    `label_ids` and `label_shares` list each voxel's trilinear label fractions, which resolve subvoxel changes.
    A `transform` with a rescan must come from `correct_displacement`, or the label volumes are not conserved.
    """
    scan = transform.scan
    brain = transform.mask
    jacobian = transform.compute_jacobian_determinant()
    np.reciprocal(jacobian, out=jacobian)
    if transform.rescan:
        brain, coverage = sample_posed_mask(transform)
        jacobian = _resample_jacobian(transform, jacobian)
    vectors = transform.resample_displacement(scan.grid).vectors
    # The skull is fixed, so tissue that recedes from it leaves CSF.
    filled_labels = np.where(transform.mask, labels, OUTER_CSF)
    ids, fractions = compute_label_fractions(filled_labels, brain, vectors)

    warped_labels = np.where(transform.mask | bool(transform.rescan), 0, labels).astype(np.uint8)
    for index, plane in enumerate(brain):
        rows, columns = np.nonzero(plane)
        sources = np.rint([np.full_like(rows, index), rows, columns] + vectors[:, index, plane]).astype(np.intp)
        warped_labels[index, plane] = filled_labels.take(np.ravel_multi_index(tuple(sources), brain.shape, "clip"))
    if transform.rescan:
        warped_labels[brain] *= coverage >= 0.5
        is_boundary = coverage < 1
        boundary = np.unravel_index(np.flatnonzero(brain)[is_boundary], brain.shape)
        fractions[boundary] = trim_outer_csf(ids[boundary], fractions[boundary], coverage[is_boundary])
        ids[boundary] *= fractions[boundary] > 0
        correct_jacobian(transform, labels, jacobian, brain, ids, fractions)

    to_lps = (_RAS_TO_LPS @ scan.grid.affine).astype(np.float32)[:3, :3]
    # In place, because the field of a large scan takes half a gigabyte.
    for index in range(len(brain)):
        vectors[:, index] = np.tensordot(to_lps, vectors[:, index], 1)
    arrays = {
        "displacement": np.moveaxis(vectors, 0, -1)[:, :, :, None],
        "jacobian": jacobian,
        "labels": warped_labels,
        "label_ids": ids,
        "label_shares": fractions,
    }
    images = {name: scan.to_nifti(values, description=f"SIMULATED by dani: {name}") for name, values in arrays.items()}
    images["displacement"].header.set_intent("vector")
    return images


def _resample_jacobian(transform: CompositeTransform, jacobian: np.ndarray) -> np.ndarray:
    """`jacobian` (slice, row, column) in the pose of the rescan."""
    grid = transform.scan.grid
    box, posed_grid = transform.find_mask_box(grid)
    resampled = np.ones_like(jacobian)
    # Trilinear interpolation would lose twice as much of a small region's change as the spline does.
    resampled[box] = np.clip(1 + resample_spline(jacobian - 1, grid, posed_grid), jacobian.min(), jacobian.max())
    return resampled


def compute_label_fractions(labels: np.ndarray, mask: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The labels that trilinear warping mixes in each voxel of `mask`, largest first, and their fractions.

    `vectors` (3, slice, row, column) is the displacement in voxels. Both results are (slice, row, column, layer).
    An unused layer has label 0 and fraction 0.
    """
    # Each layer is contiguous in memory, as it is in the file.
    ids = np.zeros((_LAYER_COUNT, labels.size), np.uint8)
    fractions = np.zeros((_LAYER_COUNT, labels.size), np.float32)
    mask_indices = np.flatnonzero(mask)

    def fill_chunk(start: int) -> None:
        indices = mask_indices[start : start + _CHUNK_SIZE]
        sources = np.array(np.unravel_index(indices, mask.shape), np.float32) + vectors.reshape(3, -1)[:, indices]
        matrix = build_trilinear_matrix(sources, labels.shape)
        # Both are (corner, voxel).
        corners = np.ascontiguousarray(labels.take(matrix.indices).reshape(len(indices), -1).T)
        weights = np.ascontiguousarray(matrix.data.reshape(len(indices), -1).T)
        # Most voxels lie within one label, and need no search for the largest fraction.
        is_pending = (corners != corners[0]).any(axis=0)
        ids[0, indices] = corners[0]
        fractions[0, indices] = weights.sum(axis=0)
        for layer in range(_LAYER_COUNT):
            indices = indices[is_pending]
            corners = corners.compress(is_pending, axis=1)
            weights = weights.compress(is_pending, axis=1)
            totals = np.array([np.sum(weights * (corners == corner), axis=0) for corner in corners])
            largest = np.take_along_axis(corners, totals.argmax(axis=0)[None], axis=0)[0]
            ids[layer, indices] = largest
            fractions[layer, indices] = totals.max(axis=0)
            weights = weights * (corners != largest)
            is_pending = weights.any(axis=0)

    list(map_in_parallel(fill_chunk, range(0, len(mask_indices), _CHUNK_SIZE)))
    return ids.T.reshape(*labels.shape, _LAYER_COUNT), fractions.T.reshape(*labels.shape, _LAYER_COUNT)


def format_itk_transform(pose: AffineTransform | np.ndarray) -> str:
    """The text of an ITK transform file for `pose`, which maps RAS millimetres from the rescan to the input."""
    matrix = _RAS_TO_LPS @ np.asarray(pose) @ _RAS_TO_LPS
    parameters = " ".join(f"{value:.12g}" for value in (*matrix[:3, :3].ravel(), *matrix[:3, 3]))
    return (
        "#Insight Transform File V1.0\n#Transform 0\nTransform: AffineTransform_double_3_3\n"
        f"Parameters: {parameters}\nFixedParameters: 0 0 0\n"
    )
