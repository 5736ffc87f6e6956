"""Symmetric rigid and affine registration of two timepoints."""

import itertools
from dataclasses import dataclass

import numpy as np

from dani_tf.morphometry.midpoint_space import MidpointSpace
from dani_tf.morphometry.residuals import STENCIL_RADIUS, DifferenceTerms, compute_robust_weights
from dani_tf.morphometry.timepoint import Timepoint
from data_tools.imaging.morphology import dilate_mask
from data_tools.imaging.regression import fit_irls

_MIN_VOXEL_MM = 2.0
# The iteration stops when no voxel moves further than this.
_TOLERANCE_VOXELS = 0.03
# Distances from the intracranial mask. The skull lies between the first two, and the scalp between the last two.
_SHELL_DISTANCES_MM = (4.0, 10.0, 16.0)
# The shell excludes all that is inferior to this, because the eyes, the jaw and the neck are not rigid.
_MIN_SHELL_HEIGHT_MM = -20.0
# The fraction of the shell for which both scans must have data.
_MIN_SHELL_OVERLAP = 0.35
# The assumed standard deviation of a scanner's scale drift between visits, as a log volume ratio.
_DRIFT_PRIOR_SD = 0.007

# The generators (parameter, 4, 4) of each transformation group. `_ENTRIES[i, j]` is the matrix with a 1 at (i, j).
_ENTRIES = np.eye(16, dtype=np.float32).reshape(4, 4, 4, 4)
_ROTATIONS = [_ENTRIES[i, j] - _ENTRIES[j, i] for i, j in itertools.combinations(range(3), 2)]
_RIGID_GENERATORS = np.concatenate([_ENTRIES[:3, 3], _ROTATIONS])
_AFFINE_GENERATORS = np.concatenate([_ENTRIES[:3, 3], *_ENTRIES[:3, :3]])


@dataclass(frozen=True, eq=False)
class LinearRegistrationResult:
    """Two linearly registered timepoints.

    Attributes:
        space: Their midpoint space, with the fitted poses.
        brain_mask: Its intracranial voxels.
        scale_discrepancy: The absolute difference between the skull's and the scalp's estimates of `log_scale_drift`.
            It is None if the scans show no skull, in which case the registration is rigid.
    """

    space: MidpointSpace
    brain_mask: np.ndarray
    scale_discrepancy: float | None

    @property
    def log_scale_drift(self) -> float:
        """The log volume ratio that is attributed to the scanner."""
        return _compute_log_volume_ratio(self.space)


def register_rigid(timepoints: tuple[Timepoint, Timepoint]) -> MidpointSpace:
    """Register the brains rigidly at half resolution, and return their midpoint space at full resolution.

    Its voxels are of 2 mm, or larger if the scans' are. Single slices keep their pixel size.
    """
    grids = [timepoint.scan.grid for timepoint in timepoints]
    if grids[0].shape[0] == 1:
        voxel_mm = float(max(grid.voxel_mm[1:].min() for grid in grids))
    else:
        voxel_mm = float(max(_MIN_VOXEL_MM, *(round(grid.voxel_mm.min(), 1) for grid in grids)))
    coarse = MidpointSpace.from_poses(timepoints, tuple(timepoint.pose for timepoint in timepoints), 2 * voxel_mm)
    mask = coarse.restrict_to_overlap(coarse.compute_brain_mask())
    return MidpointSpace.from_poses(timepoints, _fit_poses(coarse, mask, _RIGID_GENERATORS, 12).poses, voxel_mm)


def register_skull_affine(space: MidpointSpace) -> LinearRegistrationResult:
    """Refine the poses of `space` by an affine fit to the skull and scalp, whose apparent scaling is scanner drift.

    If the scans show no skull, the refinement is a rigid fit to the brain.
    """
    brain_mask = space.compute_brain_mask()
    inner, middle, outer = (dilate_mask(brain_mask, round(mm / space.grid.voxel_mm[0])) for mm in _SHELL_DISTANCES_MM)
    shell = outer & ~inner
    shell[space.grid.affine[2, 0] * np.arange(len(shell)) + space.grid.affine[2, 3] < _MIN_SHELL_HEIGHT_MM] = False
    overlap = space.restrict_to_overlap(shell)
    if space.timepoints[0].aligned or overlap.sum() <= _MIN_SHELL_OVERLAP * shell.sum():
        space = _fit_poses(space, space.restrict_to_overlap(brain_mask), _RIGID_GENERATORS, 3)
        return LinearRegistrationResult(space, brain_mask, None)
    space = _fit_poses(space, overlap, _AFFINE_GENERATORS, 5)
    skull_drift, scalp_drift = (
        _compute_log_volume_ratio(_fit_poses(space, overlap & layer, _AFFINE_GENERATORS, 1))
        for layer in (middle, ~middle)
    )
    drift = _compute_log_volume_ratio(space)
    discrepancy = abs(skull_drift - scalp_drift)
    # The drift is shrunk towards 0 if the two layers disagree, as they do when contrast agent enhances the dura.
    shrinkage = discrepancy**2 / (discrepancy**2 + _DRIFT_PRIOR_SD**2 + drift**2)
    scaling = np.diag([1.0, 1, 1, 0])
    scaling[:3, 3] = -np.mean(np.nonzero(brain_mask), axis=1)
    return LinearRegistrationResult(space.update_poses(-shrinkage * drift / 3 * scaling), brain_mask, discrepancy)


def _compute_log_volume_ratio(space: MidpointSpace) -> float:
    first, second = (np.linalg.det(pose) for pose in space.poses)
    return float(np.log(second / first))


def _fit_poses(space: MidpointSpace, mask: np.ndarray, generators: np.ndarray, max_iterations: int) -> MidpointSpace:
    """Minimise the Cauchy loss of the image difference in `mask` over the group of `generators`, by Gauss-Newton.

    Each step is an IRLS fit with nuisance regressors for contrast, blur and a quadratic bias field. A single slice
    moves only in its plane.
    """
    if not mask.any():
        return space
    if space.is_single_slice:
        generators = generators[~generators[:, 0].any(axis=1)]
    indices = np.array(np.nonzero(mask), np.float32)
    centring = np.eye(4, dtype=np.float32)
    centring[:3, 3] = -indices.mean(axis=1, dtype=float)
    coordinates = np.vstack([indices + centring[:3, 3:], np.ones_like(indices[:1])])
    monomials = np.array([a * b for a, b in itertools.combinations_with_replacement(coordinates, 2)])
    support = dilate_mask(mask, STENCIL_RADIUS)
    for _ in range(max_iterations):
        terms = DifferenceTerms.from_images(space.sample_images(support), mask)
        jacobian = -generators[:, :3].reshape(-1, 12) @ (terms.gradient[:, None] * coordinates).reshape(12, -1)
        fit = fit_irls(
            np.vstack([jacobian, terms.contrast_terms, terms.blur_terms, monomials * terms.mean]),
            terms.difference,
            compute_robust_weights,
            initial_weights=np.ones_like(terms.mean),
            iteration_count=3,
            relative_ridge=1e-6,
        )
        step = np.tensordot(fit.coefficients[: len(generators)], generators, 1)
        space = space.update_poses(step @ centring)
        if np.abs(step @ coordinates).max() < _TOLERANCE_VOXELS:
            break
    return space
