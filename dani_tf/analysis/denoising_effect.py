"""No-reference metrics of denoising, for a real scan that has no clean counterpart."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from dani_tf.models.segmenter.inference import HEAD_MODELS
from data_tools.anatomy.label_schema import compute_label_mask
from data_tools.errors import DaniError
from data_tools.imaging.grid import compute_bounding_box
from data_tools.imaging.image import Scan
from data_tools.preprocessing.quality_control import is_stripped
from data_tools.preprocessing.reference_space import register_and_segment

_EROSION_RADIUS_MM = 3.0
# The fraction of brain voxels, with the largest gradient magnitude, that count as edges.
_EDGE_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class TissueMasks:
    """The brain of a scan, and its deep white matter. A mask is empty if it could not be segmented."""

    brain: np.ndarray
    white_matter: np.ndarray

    @classmethod
    def from_scan(cls, scan: Scan) -> Self:
        try:
            return cls.from_labels(register_and_segment(scan, HEAD_MODELS).segmentation.labels, scan.grid.voxel_mm)
        except DaniError:
            return cls((scan.signal > 0) & is_stripped(scan), np.zeros(scan.grid.shape, bool))

    @classmethod
    def from_labels(cls, labels: np.ndarray, voxel_mm: np.ndarray) -> Self:
        window_shape = 2 * np.rint(_EROSION_RADIUS_MM / voxel_mm).astype(int) + 1
        return cls(
            labels > 0, ndimage.minimum_filter(compute_label_mask(labels, "cerebral_white_matter"), window_shape)
        )


@dataclass(frozen=True)
class DenoisingEffect:
    """Dimensionless ratios that compare a scan before and after denoising.

    Attributes:
        relative_rms_change: The RMS of the residual in the brain, over the RMS of the brain.
        edge_gradient_ratio: The mean gradient magnitude at the strongest edges, after over before. The gradient has a
            Gaussian sigma of one voxel, so that noise does not count as edges.
        texture_ratio: The SD of the high-pass image (sigma one voxel) in deep white matter, after over before.
    """

    relative_rms_change: float
    edge_gradient_ratio: float
    texture_ratio: float | None

    @classmethod
    def from_images(cls, before: np.ndarray, after: np.ndarray, masks: TissueMasks) -> Self:
        box = compute_bounding_box(masks.brain, 4)
        before, after, brain, white_matter = (
            values[box] for values in (before, after, masks.brain, masks.white_matter)
        )
        gradients = [ndimage.gaussian_gradient_magnitude(image, 1) for image in (before, after)]
        # The boundary of a stripped brain is an edge of its mask, not of the anatomy.
        interior = ndimage.minimum_filter(brain, 5)
        interior = interior if interior.any() else brain
        edges = interior & (gradients[0] >= np.quantile(gradients[0][interior], 1 - _EDGE_FRACTION))
        return cls(
            relative_rms_change=float(np.linalg.norm((before - after)[brain]) / np.linalg.norm(before[brain])),
            edge_gradient_ratio=float(gradients[1][edges].mean() / gradients[0][edges].mean()),
            texture_ratio=_compute_texture_sd(after, white_matter) / _compute_texture_sd(before, white_matter)
            if white_matter.any()
            else None,
        )


def _compute_texture_sd(image: np.ndarray, mask: np.ndarray) -> float:
    return float(np.std((image - ndimage.gaussian_filter(image, 1))[mask])) + 1e-30
