"""Brain-masked, 8-bit crops of a scan on its own voxels, for display. They never contain the face."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from data_tools.imaging.grid import Box, Grid, compute_bounding_box
from data_tools.imaging.image import Scan
from data_tools.imaging.morphology import dilate_mask
from data_tools.imaging.resampling import upsample_lattice
from data_tools.imaging.transforms import AffineTransform
from data_tools.preprocessing.normalisation import NormalisationTransform

# The intensity that is displayed as white, where white matter is 1.
MAX_DISPLAY_INTENSITY = 1.2
# A view of the mask extends this far beyond it, to show excluded tissue. That is too little to reach the face.
MASK_MARGIN_MM = 3.0
# The bias field is smooth, so it is evaluated at this many knots along each axis and interpolated.
_BIAS_KNOT_COUNT = 16


@dataclass(frozen=True, eq=False)
class QuantisedImage:
    """A uint8 image on `grid`. A voxel represents the value `(voxel - zero_point) * scale`."""

    voxels: np.ndarray
    grid: Grid
    scale: float = 1.0
    zero_point: int = 0

    @classmethod
    def from_intensities(cls, values: np.ndarray, grid: Grid) -> Self:
        """Quantise intensities that have white matter at 1."""
        scale = MAX_DISPLAY_INTENSITY / 255
        return cls(_quantise_values(values, scale, 0), grid, scale)

    @classmethod
    def from_signed_values(cls, values: np.ndarray, grid: Grid, *, limit: float | None = None) -> Self:
        """Quantise `values` symmetrically about 0, up to `limit`, which defaults to their largest magnitude."""
        scale = (limit or max(float(values.max()), -float(values.min()), 1e-6)) / 127
        return cls(_quantise_values(values, scale, 128), grid, scale, 128)

    def apply_transform(self, transform: np.ndarray | AffineTransform) -> Self:
        """Return the same voxels on a grid in the target space of `transform`."""
        return replace(self, grid=self.grid.apply_transform(transform))


@dataclass(frozen=True, eq=False)
class BrainCrop:
    """The bounding box of a scan's brain.

    Attributes:
        box: Its slices in the scan's array.
        grid: The cropped grid.
        gain: For each voxel, the factor that normalises white matter to 1. It is 0 outside the brain mask.
    """

    box: Box
    grid: Grid
    gain: np.ndarray

    @classmethod
    def from_scan(
        cls, scan: Scan, labels: np.ndarray, normalisation: NormalisationTransform, *, margin_mm: float = 0.0
    ) -> Self:
        margin = np.rint(margin_mm / scan.grid.voxel_mm).astype(int)
        box = compute_bounding_box(labels, margin + 1)
        grid = scan.grid.crop_to_box(box)
        gain = _compute_gain(normalisation, grid)
        gain *= dilate_mask(labels[box] > 0, margin)
        return cls(box, grid, gain)

    def extract_brain(self, signal: np.ndarray) -> QuantisedImage:
        """Crop, mask, normalise and quantise `signal`, which is on the scan's grid and in its units."""
        return QuantisedImage.from_intensities(signal[self.box] * self.gain, self.grid)

    def extract_labels(self, labels: np.ndarray) -> QuantisedImage:
        return QuantisedImage(np.asarray(labels[self.box], np.uint8), self.grid)


def _quantise_values(values: np.ndarray, scale: float, zero_point: int) -> np.ndarray:
    levels = values * np.float32(1 / scale)
    levels += np.float32(zero_point + 0.5)
    return np.clip(levels, 0, 255, out=levels).astype(np.uint8)


def _compute_gain(normalisation: NormalisationTransform, grid: Grid) -> np.ndarray:
    knots = [np.linspace(0, length - 1, min(length, _BIAS_KNOT_COUNT)) for length in grid.shape]
    voxels = np.stack(np.meshgrid(*knots, indexing="ij"))
    bias_field = normalisation.evaluate_bias_field(grid, voxels.reshape(3, -1)).reshape(voxels.shape[1:])
    # The polynomial diverges in the corners of the box, where no tissue constrains it.
    median = np.median(bias_field)
    gain = np.asarray(1 / np.clip(bias_field, median / 4, median * 4), np.float32)
    return upsample_lattice(gain, grid.shape)
