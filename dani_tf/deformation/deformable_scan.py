"""The solver and the partial volume model for one scan on its own grid, with NumPy arrays in and out."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import tensorflow as tf

from dani_tf.deformation.partial_volume import PartialVolumeModel
from dani_tf.deformation.prior import DeformationPrior
from dani_tf.deformation.reconciliation import reconcile_displacement
from dani_tf.deformation.solver import DeformationSolver, SolverTolerance, build_solver_grid, compute_padding
from data_tools.imaging.grid import compute_bounding_box
from data_tools.imaging.image import Scan
from data_tools.runtime.resources import release_freed_memory

# The support of the cubic spline beyond the mask.
_MARGIN_VOXELS = 2
# The size of a brain at 0.75 mm.
_LARGE_VOXEL_COUNT = 4_000_000


def is_large_mask(mask: np.ndarray) -> bool:
    """Whether work on this mask must run serially to save memory. Each operation then uses all cores by itself."""
    return bool(np.count_nonzero(mask) > _LARGE_VOXEL_COUNT)


class DeformableScan:
    """Deforms one scan within the bounding box of its labels. Arrays over voxels follow `np.nonzero(mask)`.

    Args:
        scan: A T1-weighted scan.
        labels: Its label map. Voxels with label 0 are fixed.
        csf_matrix: As in `PartialVolumeModel`.
        full_resolution: As in `DeformationSolver`.
    """

    def __init__(
        self, scan: Scan, labels: np.ndarray, csf_matrix: np.ndarray | None = None, *, full_resolution: bool = False
    ) -> None:
        self.mask = labels > 0
        box = compute_bounding_box(self.mask, _MARGIN_VOXELS)
        padding = compute_padding(labels[box].shape, scan.grid.voxel_mm)
        padded_labels = tf.constant(np.pad(labels[box], padding)[None])
        self.solver = solver = DeformationSolver(padded_labels, scan.grid.voxel_mm, full_resolution=full_resolution)
        self.solver_grid = build_solver_grid(scan.grid.crop_to_box(box), solver.stride)
        is_large = is_large_mask(self.mask)

        def build_partial_volume_model() -> PartialVolumeModel:
            if is_large:
                release_freed_memory()
            images = tf.constant(np.pad(scan.signal[box], padding, "edge")[None])
            return PartialVolumeModel(images, padded_labels, solver, csf_matrix)

        self.get_partial_volume_model: Callable[[], PartialVolumeModel] = cache(build_partial_volume_model)
        if not is_large:
            # The first solve compiles for a second on one core, so the model is built on another meanwhile.
            executor = ThreadPoolExecutor(1)
            self.get_partial_volume_model = executor.submit(build_partial_volume_model).result
            executor.shutdown(wait=False)

    def solve_deformation(
        self, log_changes: np.ndarray, tolerance: SolverTolerance, prior: DeformationPrior | None = None
    ) -> Deformation:
        """Solve for each label's log volume change (256,). The caller must check that the result has `converged`."""
        batched_changes = tf.constant(log_changes[None], tf.float32)
        result = self.solver.solve_displacement(batched_changes, tolerance, prior)
        ratios, residual = np.asarray(result.volume_ratios[0], float), float(result.residual[0])
        return Deformation(
            self, batched_changes, result.solver_displacement, ratios, residual, result.image_displacement
        )


@dataclass(frozen=True, eq=False)
class Deformation:
    """The solution of one request on one scan.

    Attributes:
        scan: The input.
        log_changes: (1, 256), the request.
        solver_displacement: As in `SolverResult`.
        volume_ratios: (256,), each label's volume over its baseline volume, by the Jacobian.
        residual: As in `SolverResult`.
        image_displacement: As in `SolverResult`, with any correction by `reconcile_volumes`. Set it to None to save
            memory, and it is upsampled from `solver_displacement` on demand.
        mask_volume_ratios: The ratios by warped masks, after `reconcile_volumes`.
    """

    scan: DeformableScan
    log_changes: tf.Tensor
    solver_displacement: tf.Tensor
    volume_ratios: np.ndarray
    residual: float
    image_displacement: tf.Tensor | None
    mask_volume_ratios: np.ndarray | None = None

    @property
    def converged(self) -> bool:
        return self.residual <= 1

    def reconcile_volumes(self, requested_ratios: np.ndarray) -> Deformation:
        """A copy that gives `requested_ratios` (256,) by both volume measures. They must be near `volume_ratios`."""
        solver = self.scan.solver
        displacement, determinants, (by_masks, by_jacobian) = reconcile_displacement(
            solver, self._get_image_displacement(), requested_ratios
        )
        achieved, requested = (tf.constant(ratios[None], tf.float32) for ratios in (by_jacobian, requested_ratios))
        return replace(
            self,
            volume_ratios=by_jacobian,
            residual=float(solver.compute_residual(achieved, requested, determinants)[0]),
            image_displacement=displacement,
            mask_volume_ratios=by_masks,
        )

    def compute_displacement(self) -> np.ndarray:
        """(3, voxel): from each voxel of the mask to its source, in voxels."""
        return self._remove_padding(self._get_image_displacement())

    def compute_intensity_change(self) -> np.ndarray:
        """(voxel,): the deformed scan minus the input, in the input's units."""
        model = self.scan.get_partial_volume_model()
        return self._remove_padding(model.compute_intensity_change(self._get_image_displacement(), self.log_changes))

    def compute_voxel_ratios(self) -> np.ndarray:
        """(voxel,): the volume that each voxel of the input occupies after the deformation, over its own volume."""
        return self._remove_padding(self.scan.solver.labels.compute_voxel_ratios(self._get_image_displacement()))

    def _get_image_displacement(self) -> tf.Tensor:
        if self.image_displacement is None:
            return self.scan.solver.upsample_displacement(self.solver_displacement)
        return self.image_displacement

    def _remove_padding(self, values: tf.Tensor) -> np.ndarray:
        return np.asarray(values)[..., : int(self.scan.solver.index.count)]
