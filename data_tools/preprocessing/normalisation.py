"""Spatial and intensity normalisation of one scan, with the parameters that repeat or invert it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from data_tools.anatomy.regional_volumes import RegionalVolumes
from data_tools.anatomy.segmentation import Segmentation
from data_tools.errors import require
from data_tools.imaging.bias_field import PolynomialBiasField
from data_tools.imaging.grid import Grid, compute_bounding_box, transform_points
from data_tools.imaging.image import Image, Scan
from data_tools.imaging.resampling import compute_antialiasing_sigma, interpolate_voxels, resample_image
from data_tools.preprocessing.intensity import QUANTISATION_SCALE, estimate_bias_field, quantise_intensities
from data_tools.preprocessing.quality_flags import QcFlag, get_invalid_regions

# The sigma of a voxel's point spread function, in voxels, for anti-aliasing before cubic interpolation.
_VOXEL_SIGMA = 0.35
# The bias field of a brain with more voxels than this is estimated from every second voxel along each axis.
_MAX_DENSE_VOXEL_COUNT = 500_000


def _normalise_coordinates(coordinates: np.ndarray, source: Grid, prepared: Grid) -> np.ndarray:
    """Convert voxel `coordinates` (3, n) of `source` to coordinates that span [-1, 1] across `prepared`."""
    shape = np.array(prepared.shape, np.float32)[:, None]
    return (2 * transform_points(source.get_transform_to(prepared), coordinates) + 1) / shape - 1


@dataclass(frozen=True, eq=False)
class NormalisationTransform:
    """The parameters that take one scan to the prepared grid, with white matter at 1.

    Attributes:
        grid: The prepared grid, in the scan's millimetres.
        bias_field: The intensity of white matter across `grid`, by which the scan is divided.
    """

    grid: Grid
    bias_field: PolynomialBiasField

    @classmethod
    def fit_to_scan(cls, scan: Scan, labels: np.ndarray, grid: Grid, *, degree: int) -> Self:
        """Estimate a bias field of `degree` across the prepared `grid`, from `scan` and its `labels`."""
        stride = 2 if np.count_nonzero(labels) > _MAX_DENSE_VOXEL_COUNT else 1
        indices = stride * np.array(np.nonzero(labels[::stride, ::stride, ::stride]))
        coordinates = _normalise_coordinates(indices, scan.grid, grid)
        return cls(grid, estimate_bias_field(scan.signal[*indices], labels[*indices], coordinates, degree=degree))

    def refit_bias_field(self, scan: Scan, reference: PreparedScan) -> Self:
        """Return the transform that matches the intensities of `scan`, in the same millimetres, to `reference`."""
        mask = reference.quantised_image > 0
        indices = np.array(np.nonzero(mask))
        intensities = self._sample_scan(scan, indices)
        require(
            np.mean(intensities > 0) > 0.5, f"{scan.name} does not lie where its input scan does. Check its affine."
        )
        coordinates = _normalise_coordinates(indices, self.grid, self.grid)
        ratios = intensities / reference.image[mask]
        bias_field = estimate_bias_field(ratios, reference.labels[mask], coordinates, degree=self.bias_field.degree)
        return type(self)(self.grid, bias_field)

    def evaluate_bias_field(self, grid: Grid, coordinates: np.ndarray) -> np.ndarray:
        """Return white matter's intensity (n,) at the `coordinates` (3, n) of a `grid` in the scan's millimetres."""
        return self.bias_field.evaluate_at(_normalise_coordinates(coordinates, grid, self.grid))

    def _sample_scan(self, scan: Scan, indices: np.ndarray) -> np.ndarray:
        """Interpolate `scan` at the voxels `indices` (3, n) of the prepared grid, by an anti-aliased cubic spline."""
        if scan.grid.is_equivalent_to(self.grid):
            return scan.signal[*indices]
        coordinates = transform_points(self.grid.get_transform_to(scan.grid), indices)
        sigma = compute_antialiasing_sigma(scan.grid.voxel_mm, _VOXEL_SIGMA * self.grid.voxel_mm.mean(), _VOXEL_SIGMA)
        intensities = interpolate_voxels(scan.signal, coordinates, order=3, mode="mirror", sigma_voxels=sigma)
        return intensities * scan.grid.is_in_view(coordinates, margin=1.5)

    def normalise_scan(self, scan: Scan, mask: np.ndarray) -> np.ndarray:
        """Return `scan` on the prepared grid, bias-corrected and quantised, and 0 outside `mask` on that grid."""
        indices = np.array(np.nonzero(mask))
        image = np.zeros(self.grid.shape, np.uint8)
        image[mask] = quantise_intensities(
            self._sample_scan(scan, indices) / self.evaluate_bias_field(self.grid, indices)
        )
        return image

    def resample_labels(self, labels: np.ndarray, grid: Grid) -> np.ndarray:
        """Resample `labels` from `grid` to the prepared grid, by nearest neighbour."""
        if grid.is_equivalent_to(self.grid):
            return labels
        cropped = Image(labels, grid).crop_to_box(compute_bounding_box(labels > 0))
        return resample_image(cropped, self.grid, order=0).voxels

    def to_json(self) -> dict[str, Any]:
        return {"grid": self.grid.to_json(), "brightness": self.bias_field.to_json()}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        return cls(Grid.from_json(content["grid"]), PolynomialBiasField.from_json(content["brightness"]))


@dataclass(frozen=True, eq=False)
class PreparedScan:
    """A scan after segmentation, normalisation and quality control: the input of a model.

    Attributes:
        scan: As it was read.
        segmentation: On the scan's grid.
        normalisation: The transform from `scan` to `quantised_image`.
        quantised_image: The uint8 image on the prepared grid.
        template_correlation: The registration's correlation, or 1 for a scan of an aligned cohort.
        qc_flags: Its quality-control flags.
    """

    scan: Scan
    segmentation: Segmentation
    normalisation: NormalisationTransform
    quantised_image: np.ndarray
    template_correlation: float
    qc_flags: Sequence[QcFlag] = ()

    @classmethod
    def from_quantised_image(cls, quantised_image: np.ndarray, labels: np.ndarray, grid: Grid) -> Self:
        """Wrap a stored image and its `labels` on `grid` as a scan whose normalisation is the identity."""
        scan = Scan.from_image("a prepared scan", Image(quantised_image / np.float32(QUANTISATION_SCALE), grid))
        identity = NormalisationTransform(grid, PolynomialBiasField(0, (0.0,)))
        return cls(scan, Segmentation.from_labels(labels, grid), identity, quantised_image, 1.0)

    @property
    def labels(self) -> np.ndarray:
        """The most probable label of each of the scan's voxels."""
        return self.segmentation.labels

    @cached_property
    def regional_volumes(self) -> RegionalVolumes:
        """The segmentation's volumes, with the regions that `qc_flags` invalidate."""
        return self.segmentation.regional_volumes.invalidate_regions(get_invalid_regions(self.qc_flags))

    @property
    def notes(self) -> list[str]:
        return [*self.scan.notes, *(flag.text for flag in self.qc_flags)]

    @property
    def image(self) -> np.ndarray:
        """float32 (slice, row, column) on the prepared grid, with white matter at 1 and the background at 0."""
        return self.quantised_image / np.float32(QUANTISATION_SCALE)

    @property
    def brain_statistics(self) -> tuple[float, float]:
        """The mean and standard deviation of `image` in the brain, for DANI-Net's z-scores."""
        intensities = self.quantised_image[self.quantised_image > 0] / QUANTISATION_SCALE
        return float(intensities.mean()), float(intensities.std())
