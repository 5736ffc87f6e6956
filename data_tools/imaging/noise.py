"""Estimation of the noise level, the tissue intensity and the background of a noisy MRI scan."""

import numpy as np
from scipy import ndimage
from skimage.filters import threshold_otsu
from skimage.measure import block_reduce

from data_tools.imaging.background import extract_border
from data_tools.imaging.morphology import fill_holes
from data_tools.imaging.regression import estimate_robust_sd


def compute_head_mask(signal: np.ndarray) -> np.ndarray:
    """Return the mask of the brain and skull in a noise-free `signal`, or of the brain if it is skull-stripped."""
    threshold = threshold_otsu(signal)
    tissue = ndimage.binary_closing(signal > 0.3 * threshold, np.ones((1, 3, 3)), iterations=3)
    return np.stack([fill_holes(plane) for plane in tissue | (signal > threshold)])


def estimate_tissue_intensity(image: np.ndarray) -> float:
    """Return the median of the above-average block means of `image`, which is insensitive to noise."""
    block_means = np.abs(block_reduce(image, tuple(min(4, size) for size in image.shape), np.mean))
    return float(np.median(block_means[block_means >= block_means.mean()])) or float(np.abs(image).max())


def is_clipped(image: np.ndarray) -> bool:
    """Return whether negative noise was clipped in `image`, whose tissue is near 1, leaving zeros within tissue."""
    sample = image[:: 1 + len(image) // 32]
    within_tissue = sample[..., 1:-1][(sample[..., :-2] > 1) & (sample[..., 2:] > 1)]
    return bool(np.count_nonzero(within_tissue < 1e-3) > 0.02 * within_tissue.size)


def estimate_noise_sigma(image: np.ndarray) -> float:
    """Estimate the standard deviation of white noise from the non-zero diagonal Haar coefficients of the slices.

    This is the median estimator of Donoho and Johnstone (1994).
    """
    detail = np.diff(np.diff(image[:: 1 + len(image) // 32], axis=1), axis=2) / 2
    return estimate_robust_sd(detail[detail != 0]) if detail.any() else 0.0


def estimate_background(voxels: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the intensity of zero signal in noisy `voxels`, and the mask of the noise-free constant fill.

    Unlike `subtract_background`, it allows for Gaussian noise, whose negative values are data.
    """
    border = extract_border(voxels)
    values, counts = np.unique(border, return_counts=True)
    fill_value = float(values[counts.argmax()])
    sample = voxels.ravel()[:: 1 + voxels.size // 500_000 * 2]
    is_fill_value = voxels == fill_value
    fill_blocks = ndimage.grey_opening(is_fill_value, (1, 3, 3))
    # The border's mode is a fill if it covers most of the border or, in a tight crop, if it occurs in blocks.
    if counts.max() > border.size / 2 or np.count_nonzero(fill_blocks) > 0.8 * np.count_nonzero(is_fill_value):
        tissue = sample[sample != fill_value]
        # Tissue that is not well above the fill was z-scored, or has an arbitrary fill value.
        is_centred = tissue.size and tissue.mean() - fill_value < 0.3 * tissue.std()
        zero_level = float(np.percentile(tissue, 0.5)) if is_centred else fill_value
        isolated_count = (np.count_nonzero(is_fill_value) - np.count_nonzero(fill_blocks)) * sample.size / voxels.size
        return zero_level, fill_blocks if _are_zeros_noise(isolated_count, tissue - fill_value) else is_fill_value
    # A magnitude image has a lower bound, whatever its offset. Gaussian noise has a long lower tail.
    minimum, first_percentile, tenth_percentile = np.percentile(sample, [0, 1, 10])
    is_magnitude = minimum >= 0 or first_percentile - minimum <= 0.8 * (tenth_percentile - first_percentile)
    return float(voxels.min() if is_magnitude else min(np.median(border), 0)), np.zeros(voxels.shape, bool)


def _are_zeros_noise(zero_count: float, nonzero_values: np.ndarray) -> bool:
    """Return whether `zero_count` isolated zeros among `nonzero_values` come from rounding or clipping, not a mask."""
    magnitudes = np.abs(nonzero_values)
    is_rounding = np.count_nonzero(magnitudes == magnitudes.min(initial=np.inf)) > zero_count / 3
    is_clipping = nonzero_values.min(initial=0) == 0 and zero_count > 0.05 * nonzero_values.size
    return bool(zero_count and (is_rounding or is_clipping))
