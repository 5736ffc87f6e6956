"""One visit's scan, with its segmentation and head pose."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage, sparse

from data_tools.anatomy.clustering import CSF, VENTRICLE
from data_tools.anatomy.label_schema import LABEL_COUNT, compute_label_mask
from data_tools.anatomy.segmentation import Segmentation
from data_tools.imaging.grid import build_isotropic_grid
from data_tools.imaging.image import Image, Scan
from data_tools.imaging.resampling import build_trilinear_matrix, interpolate_voxels, resample_image
from data_tools.imaging.transforms import AffineTransform
from data_tools.preprocessing.quality_flags import QcFlag

# The origin of a head's canonical space, in template millimetres.
_ORIGIN_MM = (0.0, -18.0, 12.0)
_SIGNAL_MASK_VOXEL_MM = 2.0
# A component of CSF that lies mostly within this distance of the midline is not a lateral ventricle.
_MIDLINE_MM = 4.0
_IN_PLANE_CONNECTIVITY = np.pad(ndimage.generate_binary_structure(2, 1)[None], ((1, 1), (0, 0), (0, 0)))


@dataclass(frozen=True, eq=False)
class Timepoint:
    """The input of a pairwise registration for one visit.

    Attributes:
        scan: The image as it was read.
        segmentation: dani's labels, on the grid of `scan`.
        pose: The rigid 4x4 affine to the scan's millimetres from a canonical space: upright, and centred on the brain.
        aligned: Whether the scan is a skull-stripped volume or slice of an aligned cohort, which has no atlas labels.
        qc_flags: The defects that quality control detected.
        cohort_segmentation: The cohort's own labels. They define the regions if both timepoints have them.
    """

    scan: Scan
    segmentation: Segmentation
    pose: np.ndarray
    aligned: bool = False
    qc_flags: Sequence[QcFlag] = ()
    cohort_segmentation: Segmentation | None = None

    @classmethod
    def from_template_transform(
        cls, scan: Scan, segmentation: Segmentation, to_template: AffineTransform, qc_flags: Sequence[QcFlag] = ()
    ) -> Self:
        """Create a whole head's timepoint. Its pose omits the scale of `to_template`, which atrophy changes."""
        pose = from_matvec(to_template.rotation.T, apply_affine(to_template.inverse.matrix, _ORIGIN_MM))
        return cls(scan, segmentation, pose, qc_flags=qc_flags)

    @classmethod
    def from_aligned_scan(
        cls, scan: Scan, segmentation: Segmentation, cohort_segmentation: Segmentation | None = None
    ) -> Self:
        """Create the timepoint of a scan whose voxels correspond to the other visit's, whatever its header's origin."""
        grid = scan.grid
        pose = grid.affine @ from_matvec(np.eye(3)[::-1] / grid.voxel_mm[:, None], (np.array(grid.shape) - 1) / 2)
        return cls(scan, _relabel_fissures(segmentation), pose, aligned=True, cohort_segmentation=cohort_segmentation)

    @cached_property
    def white_matter_intensity(self) -> float:
        """The median signal of white matter, or of the foreground if no voxel is labelled as white matter."""
        signal = self.scan.signal[::2, ::2, ::2]
        white_matter = compute_label_mask(self.segmentation.labels[::2, ::2, ::2], "white")
        return float(np.median(signal[white_matter if white_matter.any() else signal > 0]))

    @cached_property
    def brain_points_mm(self) -> np.ndarray:
        """Points (3, n) about 3 mm apart that cover the brain, in the scan's millimetres."""
        strides = np.maximum(3 // self.scan.grid.voxel_mm, 1).astype(int)
        indices = np.nonzero(self.segmentation.labels[:: strides[0], :: strides[1], :: strides[2]])
        return self.scan.grid.to_millimetres(np.array(indices) * strides[:, None])

    def has_data_at(self, points_mm: np.ndarray) -> np.ndarray:
        """Return whether each of `points_mm` (3, n) is in the field of view, and not in or next to a masked region."""
        grid = self.scan.grid
        in_view = grid.is_in_view(grid.to_voxels(points_mm) * (np.array(grid.shape) > 1)[:, None], margin=0.01)
        mask = self._signal_mask
        return in_view & interpolate_voxels(mask.voxels, mask.grid.to_voxels(points_mm), order=0, mode="nearest")

    def sample_label_fractions(self, points_mm: np.ndarray, *, use_cohort_labels: bool) -> sparse.csr_array:
        """Return the trilinearly interpolated fraction (n, 256) of each label at `points_mm` (3, n)."""
        segmentation = (use_cohort_labels and self.cohort_segmentation) or self.segmentation
        corners = build_trilinear_matrix(self.scan.grid.to_voxels(points_mm), self.scan.grid.shape)
        fraction = segmentation.second_fraction.take(corners.indices)
        label_volumes = segmentation.labels, segmentation.second_labels
        labels = np.column_stack([volume.take(corners.indices) for volume in label_volumes])
        weights = np.column_stack([corners.data * (1 - fraction), corners.data * fraction]).astype(np.float32)
        shape = (points_mm.shape[1], LABEL_COUNT)
        duplicated = sparse.csr_array((weights.ravel(), labels.ravel(), 2 * corners.indptr), shape)
        # A product sums the duplicate entries faster than `sum_duplicates`, which sorts them.
        return duplicated @ sparse.eye_array(LABEL_COUNT, dtype=np.float32, format="csr")

    @cached_property
    def _signal_mask(self) -> Image:
        """The non-zero voxels on a coarse grid: closed, filled in each slice to include CSF and bone, and eroded."""
        grid = self.scan.grid
        mask = self.scan.signal > 0
        if grid.shape[0] > 1 and grid.voxel_mm.min() < 0.75 * _SIGNAL_MASK_VOXEL_MM:
            grid = build_isotropic_grid(grid, _SIGNAL_MASK_VOXEL_MM)
            mask = resample_image(Image(mask.astype(np.float32), self.scan.grid), grid, antialias=True).voxels > 0.5
        size = np.minimum(grid.shape, 3)
        closed = ndimage.minimum_filter(ndimage.maximum_filter(mask, size), size)
        return Image(ndimage.minimum_filter(ndimage.binary_fill_holes(closed, _IN_PLANE_CONNECTIVITY), size), grid)


def _relabel_fissures(segmentation: Segmentation) -> Segmentation:
    """Relabel as CSF the midline fissures and cisterns, which intensity clustering labels as ventricle."""
    ventricles = segmentation.labels == VENTRICLE
    components = ndimage.label(ventricles)[0][ventricles]
    midline_column = np.nonzero(segmentation.labels)[2].mean()
    distance_mm = np.abs(np.nonzero(ventricles)[2] - midline_column) * segmentation.grid.voxel_mm[2]
    is_fissure = (np.bincount(components, distance_mm < _MIDLINE_MM) > np.bincount(components) / 2)[components]
    if is_fissure.all():
        return segmentation
    labels = segmentation.labels.copy()
    labels[ventricles] = np.where(is_fissure, CSF, VENTRICLE)
    return replace(segmentation, labels=labels)
