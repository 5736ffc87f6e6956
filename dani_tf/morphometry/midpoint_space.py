"""The space half way between two timepoints. Both scans are resampled to it, which avoids interpolation asymmetry."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
from scipy import fft, linalg, ndimage, sparse

from dani_tf.morphometry.timepoint import Timepoint
from data_tools.anatomy.label_schema import LABEL_COUNT
from data_tools.imaging.filters import (
    apply_separable_matrices,
    build_gaussian_matrix,
    find_nonzero_columns,
    flush_small_weights,
)
from data_tools.imaging.grid import Box, Grid, transform_points
from data_tools.imaging.image import Image, unmask_values
from data_tools.imaging.resampling import compute_antialiasing_sigma, interpolate_voxels
from data_tools.runtime.parallel import map_in_parallel

# The time of each timepoint from the midpoint, as a fraction of the interval.
TIME_OFFSETS = (-0.5, 0.5)
# The sigma of the Gaussian that approximates a voxel's point spread function, in voxels.
_VOXEL_SIGMA = 0.4
# The knot spacing for a scan that is hardly smoothed, in voxels. A spacing of 1 would shift its highest frequencies.
_OVERSAMPLED_KNOT_SPACING = 2 / 3
_MAX_LOG_GAMMA = 0.5
# The margin round the brain, for the skull.
_MARGIN_MM = 12.0


@dataclass(frozen=True, eq=False)
class MidpointSpace:
    """An isotropic grid between two timepoints, and the resampling of both to it.

    A `displacement` is (3, slice, row, column), in voxels, from the first timepoint to the second. It is symmetric:
    the anatomy at x in this space is at x - displacement / 2 in the first and x + displacement / 2 in the second.

    Attributes:
        timepoints: The first and the second.
        grid: In the millimetres of this space.
        poses: For each timepoint, the 4x4 affine from the millimetres of `grid` to those of its scan.
        splines: For each timepoint, the cubic B-spline coefficients of its anti-aliased scan, with white matter at 1.
        log_gamma: The contrast difference that has been removed from `splines`.
    """

    timepoints: tuple[Timepoint, Timepoint]
    grid: Grid
    poses: tuple[np.ndarray, ...]
    splines: tuple[Image, ...]
    log_gamma: float = 0.0

    @classmethod
    def from_poses(
        cls, timepoints: tuple[Timepoint, Timepoint], poses: tuple[np.ndarray, ...], voxel_mm: float
    ) -> Self:
        """Create a space that contains both brains and their skulls. For single slices, it has one slice."""
        pairs = zip(poses, (timepoint.brain_points_mm for timepoint in timepoints), strict=True)
        points_mm = np.hstack([transform_points(np.linalg.inv(pose), brain_mm) for pose, brain_mm in pairs])
        # The bounds are whole voxels from the origin, so that rounding errors in `poses` cannot shift the grid.
        low = np.floor((points_mm.min(axis=1) - _MARGIN_MM) / voxel_mm + 0.01)
        high = np.ceil((points_mm.max(axis=1) + _MARGIN_MM) / voxel_mm - 0.01)
        if timepoints[0].scan.grid.shape[0] == 1:
            low[2] = high[2] = 0
        shape = tuple(int(size) for size in (high - low + 1)[::-1])
        grid = Grid.create_axial(shape, voxel_mm=voxel_mm, centre_mm=tuple((low + high) / 2 * voxel_mm))
        return cls(timepoints, grid, poses, ()).correct_gamma(0)

    @property
    def is_single_slice(self) -> bool:
        return self.grid.shape[0] == 1

    def correct_gamma(self, log_gamma: float) -> Self:
        """Remove a further contrast difference, in which the second scan is the first to the power exp(`log_gamma`).

        Each scan gets half of the correction before it is smoothed. The two operations do not commute: a gamma
        correction after smoothing would shift the edges.
        """
        total = float(np.clip(self.log_gamma + log_gamma, -_MAX_LOG_GAMMA, _MAX_LOG_GAMMA))
        gammas = np.exp(-total * np.array(TIME_OFFSETS))
        grids = [self.grid.apply_transform(pose) for pose in self.poses]
        splines = map_in_parallel(lambda i: _fit_spline(self.timepoints[i], grids[i], gammas[i]), (0, 1))
        return replace(self, splines=tuple(splines), log_gamma=total)

    def crop_to_box(self, box: Box) -> Self:
        return replace(self, grid=self.grid.crop_to_box(box))

    def update_poses(self, generator: np.ndarray) -> Self:
        """Separate the poses by the affine exp(`generator`), half for each. `generator` is 4x4, in voxels."""
        generator_mm = self.grid.affine @ generator @ np.linalg.inv(self.grid.affine)
        poses = (pose @ linalg.expm(time * generator_mm) for pose, time in zip(self.poses, TIME_OFFSETS, strict=True))
        return replace(self, poses=tuple(poses))

    def sample_images(self, mask: np.ndarray, displacement: np.ndarray | None = None) -> np.ndarray:
        """Return both scans (timepoint, slice, row, column), warped by `displacement`. They are 0 outside `mask`."""
        points_mm = self._compute_scan_points(mask, displacement)
        values = map_in_parallel(lambda i: _evaluate_spline(self.splines[i], points_mm[i]), (0, 1))
        return unmask_values(np.array(list(values)), mask)

    def compute_voxel_offsets(self, mask: np.ndarray, displacement: np.ndarray) -> np.ndarray:
        """Return the second scan's voxel coordinates minus the first's (3, n), for the anatomy in `mask`."""
        first, second = self._compute_scan_coordinates(mask, displacement)
        return second - first

    def compute_brain_mask(self) -> np.ndarray:
        """Return the voxels that are intracranial at either timepoint."""
        pairs = zip(self.timepoints, self._compute_scan_coordinates(np.ones(self.grid.shape, bool)), strict=True)
        labels = [
            interpolate_voxels(timepoint.segmentation.labels, coordinates, order=0, mode="grid-constant")
            for timepoint, coordinates in pairs
        ]
        return np.any(labels, axis=0).reshape(self.grid.shape)

    def restrict_to_overlap(self, mask: np.ndarray) -> np.ndarray:
        """Return the voxels of `mask` for which both scans have data."""
        first_mm, second_mm = self._compute_scan_points(mask)
        overlap = np.zeros_like(mask)
        overlap[mask] = self.timepoints[0].has_data_at(first_mm) & self.timepoints[1].has_data_at(second_mm)
        return overlap

    def sample_label_fractions(
        self, mask: np.ndarray, displacement: np.ndarray | None = None, *, use_cohort_labels: bool = False
    ) -> sparse.csr_array:
        """Return the mean of both timepoints' label fractions (voxel of the grid, 256). They are 0 outside `mask`."""
        first, second = (
            timepoint.sample_label_fractions(points_mm, use_cohort_labels=use_cohort_labels)
            for timepoint, points_mm in zip(self.timepoints, self._compute_scan_points(mask, displacement), strict=True)
        )
        mean = (first + second) / 2
        entry_counts = np.zeros(mask.size + 1, np.int32)
        entry_counts[1:][mask.ravel()] = np.diff(mean.indptr)
        row_starts = np.cumsum(entry_counts, dtype=np.int32)
        return sparse.csr_array((mean.data, mean.indices, row_starts), (mask.size, LABEL_COUNT))

    def _compute_scan_points(self, mask: np.ndarray, displacement: np.ndarray | None = None) -> list[np.ndarray]:
        """Return the positions (3, n) of the voxels of `mask` in each scan's millimetres."""
        coordinates = np.array(np.nonzero(mask), np.float32)
        vectors = 0.0 if displacement is None else displacement[:, mask]
        return [
            transform_points(pose @ self.grid.affine, coordinates + time * vectors)
            for pose, time in zip(self.poses, TIME_OFFSETS, strict=True)
        ]

    def _compute_scan_coordinates(self, mask: np.ndarray, displacement: np.ndarray | None = None) -> list[np.ndarray]:
        """Return the positions (3, n) of the voxels of `mask` in each scan's voxels."""
        pairs = zip(self.timepoints, self._compute_scan_points(mask, displacement), strict=True)
        return [timepoint.scan.grid.to_voxels(points_mm) for timepoint, points_mm in pairs]


def _fit_spline(timepoint: Timepoint, target: Grid, gamma: float) -> Image:
    """Return the B-spline coefficients of (signal / white matter) ** `gamma`, smoothed to the resolution of `target`.

    `target` is in the scan's millimetres, and the coefficients cover only its bounding box.
    """
    grid = timepoint.scan.grid
    sigmas = compute_antialiasing_sigma(grid.voxel_mm, _VOXEL_SIGMA * target.voxel_mm.mean(), _VOXEL_SIGMA)
    corners = np.indices((2, 2, 2)).reshape(3, -1) * (np.array(target.shape)[:, None] - 1)
    corners = transform_points(target.get_transform_to(grid), corners)
    matrices = []
    knots_to_voxels = np.eye(4)
    for axis, (size, sigma) in enumerate(zip(grid.shape, sigmas.tolist(), strict=True)):
        spacing = max(int(1.5 * sigma), 1) if sigma > _VOXEL_SIGMA else _OVERSAMPLED_KNOT_SPACING
        bounds = corners[axis].min() - 4 * spacing, corners[axis].max() + 4 * spacing
        first, last = np.clip(bounds, 0, size - 1).astype(int).tolist()
        matrices.append(_build_spline_matrix(size, sigma, first, last, spacing))
        knots_to_voxels[axis, [axis, 3]] = spacing, first
    box = tuple(map(find_nonzero_columns, matrices))
    signal = timepoint.scan.signal[box] if gamma == 1 else timepoint.scan.signal[box] ** np.float32(gamma)
    coefficients = apply_separable_matrices(signal, [m[:, span] for m, span in zip(matrices, box, strict=True)])
    coefficients /= np.float32(timepoint.white_matter_intensity**gamma)
    return Image(coefficients, Grid(coefficients.shape, grid.affine @ knots_to_voxels))


@lru_cache(32)
def _build_spline_matrix(size: int, sigma: float, first: int, last: int, spacing: float) -> np.ndarray:
    """Return the matrix (knot, size) that smooths an axis, interpolates it at the knots by DCT, and prefilters it."""
    knots = np.arange(first, last + 0.01, spacing)
    inverse_dct = np.cos(np.outer(knots + 0.5, np.pi * np.arange(size) / size)) / size
    inverse_dct[:, 0] /= 2
    samples = inverse_dct @ fft.dct(build_gaussian_matrix(size, sigma), axis=0)
    return flush_small_weights(ndimage.spline_filter1d(samples, axis=0, mode="mirror"))


def _evaluate_spline(spline: Image, points_mm: np.ndarray) -> np.ndarray:
    """Return the values (n,) at `points_mm` (3, n) of a cubic B-spline with mirror boundaries."""
    coordinates = spline.grid.to_voxels(points_mm)[np.array(spline.grid.shape) > 1]
    return ndimage.map_coordinates(np.squeeze(spline.voxels), coordinates, prefilter=False, mode="mirror")
