"""The backward mapping from a simulated image to its input: a rescan's rigid pose, then the brain's displacement."""

import itertools
from dataclasses import dataclass

import numpy as np

from data_tools.imaging.grid import Box, Grid, compute_bounding_box, transform_points
from data_tools.imaging.image import Image, Scan
from data_tools.imaging.resampling import resample_image
from data_tools.imaging.transforms import DisplacementField, compute_jacobian_determinant
from data_tools.phantom.rescan import Rescan
from data_tools.runtime.parallel import map_in_parallel

# Central differences extend the field's support by one voxel, and interpolation by one more.
_MARGIN_VOXELS = 2


@dataclass(frozen=True, eq=False)
class CompositeTransform:
    """The deformation of a brain, and the head's new pose if there is a `rescan`.

    Attributes:
        scan: The input.
        mask: The voxels that may move.
        displacement: (3, voxel of `mask`), from each voxel to its source, in voxels and in the input's pose.
        rescan: The simulated acquisition, if any.
    """

    scan: Scan
    mask: np.ndarray
    displacement: np.ndarray
    rescan: Rescan | None = None

    def build_displacement_field(self) -> DisplacementField:
        """`displacement` on the input's whole grid, without the pose."""
        return DisplacementField.from_masked(self.displacement, self.mask, self.scan.grid)

    def compute_jacobian_determinant(self) -> np.ndarray:
        """(slice, row, column): that of `displacement`, in the input's pose. It is 0 or less where the field folds."""
        return compute_jacobian_determinant(self.build_displacement_field(), self.mask)

    def resample_displacement(self, grid: Grid) -> DisplacementField:
        """The whole transform, with the pose, for an image on any `grid` that is coregistered with the input."""
        field = self.build_displacement_field()
        if not self.rescan and grid.is_equivalent_to(field.grid):
            return field
        vectors = np.zeros((3, *grid.shape), np.float32)
        if self.rescan:
            # The displacement of the pose is affine in the voxel indices.
            affine = (self.apply_pose(grid).get_transform_to(grid) - np.eye(4)).astype(np.float32)
            slices, rows, columns = np.indices(grid.shape, np.float32, sparse=True)
            for component, (per_slice, per_row, per_column, shift) in zip(vectors, affine[:3], strict=True):
                np.add(per_slice * slices + shift, per_row * rows + per_column * columns, out=component)
        box, posed_grid = self.find_mask_box(grid)

        def resample_component(component: np.ndarray) -> np.ndarray:
            return resample_image(Image(component, field.grid), posed_grid, mode="nearest").voxels

        components = list(map_in_parallel(resample_component, list(field.vectors)))
        vectors[:, *box] += np.tensordot(field.grid.get_transform_to(grid)[:3, :3].astype(np.float32), components, 1)
        return DisplacementField(vectors, grid)

    def apply_pose(self, grid: Grid) -> Grid:
        """The voxels of `grid`, which is in the simulated image's millimetres, in those of the input."""
        return grid.apply_transform(self.rescan.pose) if self.rescan else grid

    def find_mask_box(self, grid: Grid) -> tuple[Box, Grid]:
        """The box of `grid` that contains the mask in its new pose, and that box's grid in the input's millimetres.

        A brain fills a small part of a scan, and nothing outside this box needs resampling.
        """
        posed_grid = self.apply_pose(grid)
        source_box = compute_bounding_box(self.mask, _MARGIN_VOXELS)
        if any(span.start == 0 or span.stop == size for span, size in zip(source_box, self.mask.shape, strict=True)):
            # The input's edge is replicated, so a mask that touches it is unbounded.
            return tuple(slice(0, size) for size in grid.shape), posed_grid
        corners = np.array(list(itertools.product(*((span.start, span.stop - 1) for span in source_box)))).T
        coordinates = transform_points(self.scan.grid.get_transform_to(posed_grid), corners)
        first = np.clip(np.floor(coordinates.min(axis=1)), 0, np.array(grid.shape) - 1).astype(int)
        last = np.clip(np.ceil(coordinates.max(axis=1)), first, np.array(grid.shape) - 1).astype(int)
        box = tuple(map(slice, first.tolist(), (last + 1).tolist(), strict=True))
        return box, posed_grid.crop_to_box(box)
