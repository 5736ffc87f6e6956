"""Separation of a scan's signal from its background, whatever its intensity scale and offset."""

import numpy as np
from scipy import ndimage

from data_tools.imaging.morphology import dilate_mask, fill_holes

# As fractions of the intensity range: the tolerance of the fill value, and the distance beyond which a voxel is tissue.
_FILL_TOLERANCE = 0.002
_MIN_TISSUE_DISTANCE = 0.15
# A cubic spline rings at about 2% of an edge's height, and the darkest CSF is near 10% of white matter.
_RINGING_THRESHOLD = 0.06


def extract_border(voxels: np.ndarray) -> np.ndarray:
    """Return the values (n,) in the first and last rows and columns of every slice."""
    return np.concatenate([voxels[:, [0, -1]].ravel(), voxels[:, :, [0, -1]].ravel()])


def subtract_background(voxels: np.ndarray) -> np.ndarray:
    """Subtract the intensity of zero signal from `voxels`, so that the background is 0 and tissue is positive.

    That intensity is estimated from the image, so the result is invariant to an offset. The background is either noisy
    air, or a fill: a constant that a tool has written outside the head or the brain.
    """
    sample = voxels[:: 1 + len(voxels) // 64, ::2, ::2]
    border = extract_border(sample)
    fill_value = float(np.median(border))
    foreground = sample[sample != fill_value]
    if foreground.size == 0:
        return np.zeros_like(voxels)
    low, high = np.percentile(foreground, [0.01, 99])
    intensity_range = high - low
    if np.mean(np.abs(border - fill_value) <= _FILL_TOLERANCE * intensity_range) <= 0.5:
        # The background is air. A percentile ignores the few voxels where resampling has undershot.
        return _subtract_floor(voxels, np.percentile(sample, 2))

    tissue = foreground[np.abs(foreground - fill_value) > _MIN_TISSUE_DISTANCE * intensity_range]
    is_fill_darkest = np.count_nonzero(tissue < fill_value) <= 0.02 * tissue.size
    starts_at_zero = 0 <= low < 0.25 * intensity_range
    if is_fill_darkest and not (starts_at_zero and fill_value < -0.25 * intensity_range):
        return _subtract_floor(voxels, fill_value)
    # The fill is a sentinel, such as -1000, or the 0 outside a z-scored brain.
    signal = np.maximum(voxels - np.float32(0 if starts_at_zero else low), 0)
    # Tissue may equal the fill value by chance, but not in whole blocks.
    signal[ndimage.binary_opening(voxels == fill_value, np.ones((1, 2, 2)), border_value=1)] = 0
    return signal


def _subtract_floor(voxels: np.ndarray, floor: float) -> np.ndarray:
    """Return max(`voxels` - `floor`, 0). If that equals `voxels`, the result is a read-only view, to save memory."""
    if floor == 0 and voxels.min() >= 0:
        return np.broadcast_to(voxels, voxels.shape)
    signal = voxels - np.float32(floor)
    return np.maximum(signal, 0, out=signal)


def remove_ringing(signal: np.ndarray) -> np.ndarray:
    """Zero the ringing that spline resampling leaves outside the brain in a skull-stripped `signal`."""
    sample = signal[:: 1 + len(signal) // 64]
    if not sample.any():
        return signal
    foreground = np.squeeze(signal > _RINGING_THRESHOLD * np.percentile(sample[sample > 0], 99))
    # Dark CSF is as faint as the ringing, but is adjacent to the brain or enclosed by it.
    return signal * fill_holes(dilate_mask(foreground, 1)).reshape(signal.shape)
