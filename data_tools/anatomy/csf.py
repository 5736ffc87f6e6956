"""Morphological classification of CSF: sulcal or outer, and cavities that are wider than any sulcus."""

import numpy as np
from scipy import ndimage

from data_tools.anatomy.label_schema import compute_label_mask, get_labels
from data_tools.imaging.grid import compute_bounding_box
from data_tools.imaging.morphology import compute_bounded_distance

(SULCAL_CSF,) = get_labels("sulcal_csf")
OUTER_CSF = get_labels("cortical_csf")[0]
EXTRACEREBRAL_STRUCTURES = (
    "csf",
    "fourth_ventricle",
    "brainstem",
    "cerebellar_cortex",
    "cerebellar_white_matter",
    "background",
)
# The cerebral hull is the morphological closing of the cerebrum by a ball of this radius.
HULL_RADIUS_MM = 8.0
# Only the depth within a few voxels of the hull's surface is used.
_MAX_DISTANCE_MM = HULL_RADIUS_MM + 4
# A structuring element of 13 mm diameter, on a 2 mm grid.
CAVITY_BALL = np.linalg.norm(np.indices((7, 7, 7)) - 3, axis=0) <= 3.25


def compute_hull_depth_mm(labels: np.ndarray, voxel_mm: np.ndarray) -> np.ndarray:
    """Return each voxel's signed distance inside the cerebral hull, up to 4 mm. It is positive for sulcal CSF."""
    cerebrum = ~compute_label_mask(labels, *EXTRACEREBRAL_STRUCTURES)
    depth_mm = np.full(labels.shape, -HULL_RADIUS_MM, np.float32)
    if not cerebrum.any():
        return depth_mm
    box = compute_bounding_box(cerebrum, 3)
    # The padding lets the ball fit outside the brain at the border of the image.
    axes = zip(labels.shape, voxel_mm, strict=True)
    margins = [0 if size == 1 else int(HULL_RADIUS_MM / spacing_mm) + 2 for size, spacing_mm in axes]
    padded = np.pad(cerebrum[box], [(margin, margin) for margin in margins])
    ball_centres = compute_bounded_distance(padded, voxel_mm, _MAX_DISTANCE_MM) > HULL_RADIUS_MM
    unpadded = tuple(slice(margin, size - margin) for margin, size in zip(margins, padded.shape, strict=True))
    depth_mm[box] = compute_bounded_distance(ball_centres, voxel_mm, _MAX_DISTANCE_MM)[unpadded] - HULL_RADIUS_MM
    return depth_mm


def label_sulcal_csf(labels: np.ndarray, voxel_mm: np.ndarray) -> np.ndarray:
    """Return `labels` with the cortical CSF inside the cerebral hull relabelled as sulcal."""
    csf_mask = labels == OUTER_CSF
    if not csf_mask.any():
        return labels
    # The hull is smooth, so a spacing of about 2 mm suffices.
    strides = np.maximum(np.rint(2 / voxel_mm), 1).astype(int)
    depth_mm = compute_hull_depth_mm(labels[:: strides[0], :: strides[1], :: strides[2]], voxel_mm * strides)
    upsampling = np.ix_(*(np.arange(size) // stride for size, stride in zip(labels.shape, strides, strict=True)))
    return np.where(csf_mask & (depth_mm > 0)[upsampling], np.uint8(SULCAL_CSF), labels)


def find_cavity_cores(csf_mask: np.ndarray) -> np.ndarray:
    """Erode `csf_mask`, which is on a 2 mm grid, by `CAVITY_BALL`."""
    return ndimage.binary_erosion(csf_mask, CAVITY_BALL)


def dilate_cavity_cores(cores: np.ndarray) -> np.ndarray:
    """Dilate `cores` by `CAVITY_BALL`, which completes the morphological opening."""
    cavities = np.zeros_like(cores)
    if cores.any():
        box = compute_bounding_box(cores, len(CAVITY_BALL) // 2)
        cavities[box] = ndimage.binary_dilation(cores[box], CAVITY_BALL)
    return cavities
