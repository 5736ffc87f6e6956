"""Axial, coronal and sagittal views of the masked brain, which never show the face."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from data_tools.anatomy.template import TEMPLATE_GRID
from data_tools.imaging.grid import Box, transform_points
from data_tools.imaging.image import Scan
from data_tools.imaging.resampling import build_trilinear_matrix, interpolate_voxels
from data_tools.preprocessing.normalisation import NormalisationTransform, PreparedScan

# As fractions of the brain's extent: through the ventricles, the hippocampi, and just off the midline.
_SLICE_FRACTIONS = (0.56, 0.5, 0.44)
# The pixels along the brain's longest axis, and the border around the brain in prepared voxels.
_MAX_EXTENT_PIXELS = 220
_BORDER_VOXELS = 3


@dataclass(frozen=True, eq=False)
class OrthogonalSlices:
    """The sampling of a scan's axial, coronal and sagittal views, or of the one view of a single slice.

    Anterior is at the top of the axial view, and the subject's left is on the left.

    Attributes:
        coordinates: For each view, (3, row, column): each pixel's coordinates in the scan, in voxels.
        bias_fields: For each view, white matter's intensity at each pixel, in the scan's units.
        masks: For each view, the brain pixels.
    """

    coordinates: list[np.ndarray]
    bias_fields: list[np.ndarray]
    masks: list[np.ndarray]

    @classmethod
    def from_prepared_scan(cls, prepared: PreparedScan, *, slices: tuple[int, int] | None = None) -> Self:
        """Place the axial view in the middle of `slices` of the prepared grid, if they are given."""
        return cls.from_scan(prepared.scan, prepared.labels, prepared.normalisation, slices=slices)

    @classmethod
    def from_scan(
        cls,
        scan: Scan,
        labels: np.ndarray,
        normalisation: NormalisationTransform,
        *,
        slices: tuple[int, int] | None = None,
        location_mm: Sequence[float] | None = None,
    ) -> Self:
        """Place the views in the brain that `labels` outlines, through `location_mm` in template space if given."""
        grid = normalisation.grid
        brain = labels > 0
        # Subsampling to a few millimetres estimates the brain's extent well enough.
        step = 1 + int(2 / scan.grid.voxel_mm.max()) if min(grid.shape) > 1 else 1
        brain_coordinates = transform_points(
            scan.grid.get_transform_to(grid), step * np.array(np.nonzero(brain[::step, ::step, ::step]))
        )
        bounds = [
            (round(index.min()) - _BORDER_VOXELS, round(index.max()) + _BORDER_VOXELS) if n > 1 else (0, 0)
            for index, n in zip(brain_coordinates, grid.shape, strict=True)
        ]
        pixel_mm = (
            max((high - low) * mm for (low, high), mm in zip(bounds, grid.voxel_mm, strict=True)) / _MAX_EXTENT_PIXELS
        )
        sample_positions = [
            np.arange(low, high + 1e-3, pixel_mm / mm) for (low, high), mm in zip(bounds, grid.voxel_mm, strict=True)
        ]
        slice_positions = [
            np.interp([fraction], [0, 1], limits) for fraction, limits in zip(_SLICE_FRACTIONS, bounds, strict=True)
        ]
        if location_mm is not None:
            slice_positions = list(np.linalg.solve(TEMPLATE_GRID.affine, [*location_mm, 1])[:3, None])
        if slices:
            slice_positions[0] = np.array([sum(slices) // 2])
        coordinates = []
        bias_fields = []
        masks = []
        for axis in range(1 if grid.shape[0] == 1 else 3):
            axis_samples = [np.rint(slice_positions[a]) if a == axis else sample_positions[a] for a in range(3)]
            points = np.stack(np.meshgrid(*axis_samples, indexing="ij")).squeeze(axis + 1)[:, ::-1]
            flat = points.reshape(3, -1)
            coordinates.append(transform_points(grid.get_transform_to(scan.grid), flat).reshape(points.shape))
            bias_fields.append(
                normalisation.evaluate_bias_field(grid, np.asarray(flat, np.float32)).reshape(points.shape[1:])
            )
            masks.append(ndimage.map_coordinates(brain, coordinates[-1], output=float, order=1, mode="nearest") > 0.5)
            # Pixels outside the field of view are masked.
            shape = np.reshape(scan.grid.shape, (3, 1, 1))
            masks[-1] &= np.all((coordinates[-1] > -1) & (coordinates[-1] < shape), axis=0)
        return cls(coordinates, bias_fields, masks)

    def sample_views(self, signal: np.ndarray, *, margin_pixels: int = 0) -> list[np.ndarray]:
        """Sample `signal`, which is on the scan's grid, trilinearly, with white matter at 1."""
        # A margin may extend past the field of view, where edge replication would leave streaks.
        mode = "grid-constant" if margin_pixels else "nearest"
        return [
            interpolate_voxels(signal, coordinates, mode=mode) / bias_field
            * (ndimage.binary_dilation(mask, iterations=margin_pixels) if margin_pixels else mask)
            for coordinates, bias_field, mask in zip(self.coordinates, self.bias_fields, self.masks, strict=True)
        ]  # fmt: skip

    def create_box_sampler(self, box: Box) -> Callable[[np.ndarray], list[np.ndarray]]:
        """Return a faster `sample_views` for many images that are cropped to `box`, by sparse matrix products."""
        corner = np.array([[part.start] for part in box], np.float32)
        shape = tuple(part.stop - part.start for part in box)
        matrices = [
            build_trilinear_matrix(coordinates[:, mask] - corner, shape)
            for coordinates, mask in zip(self.coordinates, self.masks, strict=True)
        ]

        def sample_box(signal: np.ndarray) -> list[np.ndarray]:
            views = [np.zeros(mask.shape, np.float32) for mask in self.masks]
            for view, matrix, bias_field, mask in zip(views, matrices, self.bias_fields, self.masks, strict=True):
                view[mask] = matrix @ signal.ravel() / bias_field[mask]
            return views

        return sample_box
