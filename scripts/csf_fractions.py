"""The CSF fraction in a scan's sulci and temporal horns, estimated from intensities rather than from labels."""

import numpy as np
from scipy import ndimage

from data_tools.anatomy.label_schema import get_labels
from data_tools.imaging.grid import compute_bounding_box
from data_tools.preprocessing.intensity import estimate_bias_field

HULL_BALL_MM = 8
INSIDE_HULL_MM = 5
FROM_VENTRICLES_MM = 8
# The hippocampi and the temporal horns, as MUSE numbers.
HORN_LABELS = (47, 48, 49, 50)


def _compute_distance_mm(mask: np.ndarray, voxel_mm: np.ndarray) -> np.ndarray:
    return ndimage.distance_transform_edt(~mask, sampling=voxel_mm)


def compute_csf_fractions(signal: np.ndarray, labels: np.ndarray, voxel_mm: np.ndarray) -> dict[str, float]:
    """The mean CSF fraction of each zone, by linear unmixing between the intensities of cortex and ventricles.

    `sulci` is the interior of the cerebrum's hull, away from the ventricles. `horns` is the hippocampi and temporal
    horns, dilated by one voxel.
    """
    box = compute_bounding_box(labels > 0)
    margin = [(n, n) for n in np.ceil((HULL_BALL_MM + 2) / voxel_mm).astype(int)]
    signal, labels = np.pad(signal[box], margin), np.pad(labels[box], margin)
    ventricles = np.isin(labels, get_labels("ventricle"))
    cortex = np.isin(labels, get_labels("cortex"))
    cerebellum_labels = get_labels("cerebellar_cortex", "cerebellar_white_matter")
    cerebrum = np.isin(labels, get_labels("cortex", "grey", "white")) & ~np.isin(labels, cerebellum_labels)
    depth_mm = _compute_distance_mm(_compute_distance_mm(cerebrum, voxel_mm) > HULL_BALL_MM, voxel_mm) - HULL_BALL_MM
    sulci = (depth_mm >= INSIDE_HULL_MM) & (_compute_distance_mm(ventricles, voxel_mm) >= FROM_VENTRICLES_MM)
    horns = ndimage.binary_dilation(np.isin(labels, HORN_LABELS))

    def compute_mean_fraction(image: np.ndarray, zone: np.ndarray) -> float:
        grey, csf = np.median(image[cortex]), np.median(image[ndimage.binary_erosion(ventricles)])
        return float(np.clip((grey - image[zone]) / (grey - csf), 0, 1).mean())

    # The sulci span the whole brain, so a bias field would be mistaken for CSF.
    coordinates = 2 * np.array(np.nonzero(labels), np.float32) / np.array(labels.shape, np.float32)[:, None] - 1
    corrected = signal.copy()
    corrected[labels > 0] /= estimate_bias_field(
        signal[labels > 0], labels[labels > 0], coordinates, degree=3
    ).evaluate_at(coordinates)
    return {"sulci": compute_mean_fraction(corrected, sulci), "horns": compute_mean_fraction(signal, horns)}
