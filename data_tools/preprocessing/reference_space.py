"""The reference space of a dataset or model, and the preprocessing pipeline that takes a scan there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import ndimage
from threadpoolctl import threadpool_limits

from data_tools.anatomy.clustering import cluster_tissues
from data_tools.anatomy.label_schema import PARENT_BY_LABEL, PARENT_REGIONS, REGIONS, TISSUE_REGIONS
from data_tools.anatomy.regional_volumes import COHORT_LABELS, CROSS_SECTIONAL
from data_tools.anatomy.segmentation import Segmentation, SegmenterOutput
from data_tools.anatomy.template import TEMPLATE_GRID
from data_tools.errors import require
from data_tools.imaging.background import remove_ringing
from data_tools.imaging.filters import smooth_in_mask
from data_tools.imaging.grid import Grid
from data_tools.imaging.image import Image, Scan
from data_tools.imaging.resampling import resample_image
from data_tools.imaging.transforms import AffineTransform
from data_tools.preprocessing.intensity import quantise_intensities
from data_tools.preprocessing.normalisation import NormalisationTransform, PreparedScan
from data_tools.preprocessing.quality_control import check_registration, check_segmentation, check_stripped
from data_tools.preprocessing.quality_flags import QcFlag, run_qc_checks
from data_tools.preprocessing.registration import RegistrationResult

# The polynomial degree of a whole head's bias field.
HEAD_BIAS_DEGREE = 4


@dataclass(frozen=True)
class HeadModels:
    """The preprocessing steps that need a network, which `dani_tf` supplies.

    Attributes:
        register_scan: Registers a scan to the template.
        segment_scan: Segments a scan, given its transform to the template.
    """

    register_scan: Callable[[Scan], RegistrationResult]
    segment_scan: Callable[[Scan, AffineTransform], SegmenterOutput]


@dataclass(frozen=True, eq=False)
class ReferenceSpace:
    """The common grid and label set of prepared scans.

    Attributes:
        grid: The template's grid or, if `aligned`, the grid that a cohort's skull-stripped scans already share.
        aligned: Whether scans are used without registration, and segmented by intensity clustering.
        has_substructures: Whether substructures, such as the temporal horns, have labels. In format 1 they have none.
    """

    grid: Grid = TEMPLATE_GRID
    aligned: bool = False
    has_substructures: bool = True

    @property
    def regions(self) -> tuple[str, ...]:
        """The regions that `segment_scan` distinguishes."""
        return self.get_regions(CROSS_SECTIONAL)

    def get_regions(self, source: str) -> tuple[str, ...]:
        """Return the regions that volumes from `source` distinguish."""
        if self.aligned and source != COHORT_LABELS:
            return TISSUE_REGIONS
        return tuple(REGIONS) if self.has_substructures else PARENT_REGIONS

    def get_volume_source(self, *, has_labels: bool) -> str:
        """Return the source of a forecast's volumes, which is the cohort's labels only where there is no atlas."""
        return COHORT_LABELS if self.aligned and has_labels else CROSS_SECTIONAL

    def restrict_labels(self, segmentation: Segmentation) -> Segmentation:
        """Merge the substructures of `segmentation` into their parents, unless this space `has_substructures`."""
        return segmentation if self.has_substructures else segmentation.remap_labels(PARENT_BY_LABEL)

    def is_compatible_grid(self, grid: Grid) -> bool:
        """Return whether `grid` has this space's shape, spacing and axes. Tools disagree on the origin."""
        linear = grid.get_transform_to(self.grid)[:3, :3]
        return grid.shape == self.grid.shape and np.allclose(linear, np.eye(3), atol=0.02)

    def get_template_transform(self, prepared_grid: Grid) -> AffineTransform:
        """Return a scan's transform to the template, given `prepared_grid`, this space's grid in its millimetres."""
        return AffineTransform(self.grid.affine @ np.linalg.inv(prepared_grid.affine), "scan", "template")

    def segment_scan(self, scan: Scan, prepared_grid: Grid, models: HeadModels) -> Segmentation:
        """Segment a `scan` that is already registered: `prepared_grid` is this space's grid in its millimetres."""
        if self.aligned:
            return Segmentation.from_labels(cluster_tissues(scan.signal), scan.grid)
        output = models.segment_scan(scan, self.get_template_transform(prepared_grid))
        return self.restrict_labels(output.segmentation)

    def prepare_scan(self, scan: Scan, models: HeadModels) -> PreparedScan:
        """Register, segment, skull-strip and normalise `scan`. Raises `DaniError` if it fails quality control."""
        if self.aligned:
            return self._prepare_aligned_scan(scan)
        head = register_and_segment(scan, models)
        grid = self.grid.apply_transform(head.registration.to_template.inverse)
        segmentation = self.restrict_labels(head.segmentation)
        return _normalise_scan(scan, segmentation, grid, HEAD_BIAS_DEGREE, head.registration.correlation, head.qc_flags)

    def realign_scan(self, prepared: PreparedScan, grid: Grid) -> PreparedScan:
        """Resample `prepared` to another prepared `grid` in its millimetres, such as a reference visit's."""
        scan = prepared.scan
        if not self.aligned:
            correlation = prepared.template_correlation
            return _normalise_scan(scan, prepared.segmentation, grid, HEAD_BIAS_DEGREE, correlation, prepared.qc_flags)
        # The background takes the nearest brain voxel's intensity, so that interpolation does not darken the surface.
        background = prepared.quantised_image == 0
        nearest = ndimage.distance_transform_edt(background, return_distances=False, return_indices=True)
        voxels = resample_image(Image(prepared.image[*nearest], scan.grid), grid, order=3, mode="mirror").voxels
        normalisation = replace(prepared.normalisation, grid=grid)
        mask = normalisation.resample_labels(prepared.labels, scan.grid) > 0
        return replace(prepared, normalisation=normalisation, quantised_image=quantise_intensities(voxels) * mask)

    def _prepare_aligned_scan(self, scan: Scan) -> PreparedScan:
        require(
            self.is_compatible_grid(scan.grid),
            f"{scan.name} is not on the grid of the aligned cohort: it has {_format_grid(scan.grid)}, "
            f"not {_format_grid(self.grid)}. Align and resample it as the others were.",
        )
        check_stripped(scan)
        # Clustering and bias correction depend on each other, so they alternate, starting from a high-pass image.
        sigma = np.array([0 if size == 1 else max(scan.grid.shape) / 8 for size in scan.grid.shape])
        signal = remove_ringing(scan.signal)
        local_mean = smooth_in_mask(signal, signal > 0, sigma, kernel="sampled", truncate=2)
        high_pass = np.divide(signal, local_mean, out=np.zeros_like(local_mean), where=local_mean > 0)
        segmentation = Segmentation.from_labels(cluster_tissues(high_pass), scan.grid)
        for degree in (1, 2):
            prepared = _normalise_scan(scan, segmentation, scan.grid, degree, 1.0, ())
            segmentation = Segmentation.from_labels(cluster_tissues(prepared.image), scan.grid)
        return replace(prepared, segmentation=segmentation)

    def to_json(self) -> dict[str, Any]:
        return {"grid": self.grid.to_json(), "aligned": self.aligned, "parts": self.has_substructures}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        return cls(Grid.from_json(content["grid"]), content["aligned"], content["parts"])


@dataclass(frozen=True, eq=False)
class LabelledScan:
    """A head's registration to the template, its segmentation on its own grid, and its quality-control flags."""

    registration: RegistrationResult
    segmentation: Segmentation
    qc_flags: Sequence[QcFlag]


def register_and_segment(scan: Scan, models: HeadModels) -> LabelledScan:
    """Register `scan` to the template and segment it. Raises `DaniError` if either result fails quality control."""
    # The matrix products are small, and idle BLAS threads would occupy the core on which TensorFlow is loading.
    with threadpool_limits(1, "blas"):
        registration = models.register_scan(scan)
        check_registration(scan, registration)
        output = models.segment_scan(scan, registration.to_template)
    check_segmentation(scan, output, registration)
    return LabelledScan(registration, output.segmentation, run_qc_checks(scan, registration, output))


def _normalise_scan(
    scan: Scan, segmentation: Segmentation, grid: Grid, degree: int, correlation: float, qc_flags: Sequence[QcFlag]
) -> PreparedScan:
    normalisation = NormalisationTransform.fit_to_scan(scan, segmentation.labels, grid, degree=degree)
    mask = normalisation.resample_labels(segmentation.labels, scan.grid) > 0
    return PreparedScan(
        scan, segmentation, normalisation, normalisation.normalise_scan(scan, mask), correlation, qc_flags
    )


def _format_grid(grid: Grid) -> str:
    return f"{'x'.join(map(str, grid.shape[::-1]))} voxels of {'x'.join(f'{mm:.3g}' for mm in grid.voxel_mm[::-1])} mm"
