"""The metrics of one forecast. Images are on the prepared grid, with white matter at 1."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import ndimage
from skimage.metrics import structural_similarity

from data_tools.anatomy.label_schema import PAPER_REGIONS
from data_tools.imaging.filters import smooth_in_mask

_BLUR_SIGMA_VOXELS = 0.7
# The width of scikit-image's default SSIM window.
_SSIM_WINDOW_VOXELS = 7
CHANGE_REGIONS = ("total_brain", "ventricles", "left_hippocampus", "right_hippocampus")


def _compute_brain_percents(volumes: Mapping[str, float]) -> dict[str, float]:
    return {region: 100 * volume_ml / max(volumes["total_brain"], 1e-9) for region, volume_ml in volumes.items()}


def compute_volume_errors(forecast: Mapping[str, float], real: Mapping[str, float]) -> dict[str, float]:
    """Return the paper's errors: the absolute difference in each region's percentage of the total brain volume."""
    percents = [_compute_brain_percents(volumes) for volumes in (forecast, real)]
    errors = {
        f"{region}_error": abs(percents[0][region] - percents[1][region]) for region in PAPER_REGIONS if region in real
    }
    return errors | {"ventricles_ml_error": abs(forecast["ventricles"] - real["ventricles"])}


def decompose_volume_error(
    forecast: Sequence[Mapping[str, float]], real: Sequence[Mapping[str, float]]
) -> dict[str, float]:
    """Decompose the paper's error. `forecast` and `real` each have the volumes at the baseline and at the follow-up.

    Returns:
        In percent of the brain's volume: `redrawing`, the mean regional error at the baseline age; `ageing`, the mean
        regional error of the change between the two ages; and `ventricle_growth`, the ventricles' forecast change.
    """
    regions = [region for region in PAPER_REGIONS if region in real[0]]
    reconstructed, predicted, baseline, follow_up = (
        np.array([_compute_brain_percents(volumes)[region] for region in regions]) for volumes in (*forecast, *real)
    )
    return {
        "redrawing": float(np.abs(reconstructed - baseline).mean()),
        "ageing": float(np.abs((predicted - reconstructed) - (follow_up - baseline)).mean()),
        "ventricle_growth": float((predicted - reconstructed)[regions.index("ventricles")]),
    }


def compute_change_errors(forecast: Mapping[str, float], real: Mapping[str, float]) -> dict[str, float]:
    """Return the absolute error of each region's percent change, in percentage points."""
    common_regions = (region for region in CHANGE_REGIONS if region in forecast and region in real)
    return {f"change_error_{region}": abs(forecast[region] - real[region]) for region in common_regions}


def compute_edge_strength(image: np.ndarray, mask: np.ndarray) -> float:
    """Return the mean gradient magnitude in `mask` eroded by two voxels."""
    interior = ndimage.binary_erosion(np.squeeze(mask), iterations=2, border_value=1)
    return float(np.sqrt(sum(np.square(component[interior]) for component in np.gradient(np.squeeze(image)))).mean())


def compute_image_similarity(image: np.ndarray, real: np.ndarray, mask: np.ndarray) -> dict[str, float]:
    """Return MSE, PSNR in dB and SSIM (Wang et al. 2004) inside `mask`, for a peak intensity of 1."""
    mse = float(np.mean(np.square(image - real)[mask]))
    shortest_axis = int(np.argmin(mask.shape))
    # A stack too thin for the window is compared slice by slice.
    channel_axis = shortest_axis if min(mask.shape) < _SSIM_WINDOW_VOXELS else None
    _, similarity = structural_similarity(
        image * mask, real * mask, data_range=1.0, full=True, channel_axis=channel_axis
    )
    return {"mse": mse, "psnr": -10 * float(np.log10(max(mse, 1e-10))), "ssim": float(similarity[mask].mean())}


def compute_image_metrics(
    forecast: np.ndarray, real: np.ndarray, baseline: np.ndarray, mask: np.ndarray
) -> dict[str, float]:
    """Return MSE, PSNR and SSIM against `real`, and `sharpness`: the edge strength over that of `baseline`."""
    return compute_image_similarity(forecast, real, mask) | {
        "sharpness": compute_edge_strength(forecast, mask) / compute_edge_strength(baseline, mask)
    }


def compute_blurred_baseline(image: np.ndarray) -> np.ndarray:
    """Smooth the foreground of `image`. This baseline predicts no change, but may lower the MSE."""
    return smooth_in_mask(image, image > 0, _BLUR_SIGMA_VOXELS, kernel="sampled")


def compute_slice_discontinuity(image: np.ndarray, mask: np.ndarray) -> float:
    """Return the mean absolute difference between adjacent slices over that between adjacent rows and columns."""
    mean_differences = [
        np.abs(np.diff(image, axis=axis))[np.delete(mask, 0, axis) & np.delete(mask, -1, axis)].mean()
        for axis in range(3)
    ]
    return float(2 * mean_differences[0] / (mean_differences[1] + mean_differences[2]))


def compute_total_error(errors: np.ndarray) -> np.ndarray:
    """Return the paper's T_err: `errors` (configuration, region), min-max scaled by region, averaged over regions."""
    error_range = np.ptp(errors, axis=0)
    return np.mean((errors - errors.min(axis=0)) / np.where(error_range > 0, error_range, 1), axis=1)
