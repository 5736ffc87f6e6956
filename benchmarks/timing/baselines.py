"""The seconds that plain SciPy and scikit-image take for a comparable job."""

import numpy as np
from scipy import ndimage

from dani_tf.evaluation import denoising_baselines as baselines
from data_tools.imaging.noise import estimate_noise_sigma
from data_tools.io.image_reader import read_scan
from timing.timer import measure_seconds

_MAX_CROP_SIZE = 128


def time_warp(values: np.ndarray, order: int) -> float:
    points = np.indices(values.shape, np.float32) + np.float32(0.3)
    return measure_seconds(lambda: ndimage.map_coordinates(values, points, order=order))


def estimate_non_local_means_seconds(scan_path: str) -> float:
    """Time non-local means on the central 128³ voxels of a scan, and scale the result to its voxel count."""
    voxels = read_scan(scan_path).voxels
    starts = [max(size - _MAX_CROP_SIZE, 0) // 2 for size in voxels.shape]
    crop = voxels[tuple(slice(start, start + _MAX_CROP_SIZE) for start in starts)]
    return time_non_local_means(crop) * voxels.size / crop.size


def time_non_local_means(voxels: np.ndarray) -> float:
    sigma = estimate_noise_sigma(voxels)
    return measure_seconds(lambda: baselines.apply_non_local_means(voxels, sigma, patch=5, strength=0.4))
