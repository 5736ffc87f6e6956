"""Training examples for the denoisers: part of a scan with added noise, and a target.

A training scan y has intrinsic noise with spectrum N, so it is not a clean target. Noise z with spectrum Z is added:
the input is y + z, and the target is y - (N / Z) z. Their noises are independent, so the clean image minimises the
expected squared error (Pang et al. 2021, "Recorrupted-to-Recorrupted").
"""

from collections.abc import Sequence

import numpy as np

from dani_tf.models.denoiser.acquisition import AcquisitionFilter
from dani_tf.models.denoiser.patches import (
    PATCH_SIZE,
    TrainingScan,
    add_lesions,
    apply_dct,
    apply_inverse_dct,
    draw_gain_ramp,
    extract_patch,
)
from dani_tf.ops.spectra import BLOCK_SIZE, build_leakage_matrix
from dani_tf.training.input_pipeline import Example
from data_tools.imaging.acquisition import add_noise, compute_noise_sigma
from data_tools.imaging.filters import apply_separable_matrices

# The added noise's standard deviation, where white matter is 1.
_SIGMA_RANGE = (0.008, 1.3)
# Noise this strong hides the detail that a coarse scan lacks, so an upsampled one can represent a fine one.
_STRONG_SIGMA = 0.2
_COARSE_MM = 1.5
# The lower bound on Z / N, which bounds the variance of the target.
_MIN_SPECTRUM_RATIO = 0.5
_LEAKAGE_MATRIX = build_leakage_matrix(PATCH_SIZE, BLOCK_SIZE)


def generate_slice_example(clean: np.ndarray, snrs: Sequence[float], rng: np.random.Generator) -> Example:
    """As published: one slice (1, row, column), with Gaussian noise inside its mask at each SNR."""
    mask = clean > 0
    noisy = [
        add_noise(clean, np.float32(compute_noise_sigma(clean, mask, snr)) * mask, rng, rician=False) for snr in snrs
    ]
    return {"target": clean, "noisy": np.stack(noisy), "magnitude": np.float32(0)}


def generate_patch_example(scan: TrainingScan, rng: np.random.Generator) -> Example:
    """A patch in any orientation, size and contrast, with any kind, level and spectrum of noise."""
    zoom, sigma = _draw_zoom_and_sigma(scan.voxel_mm, rng)
    acquisition = AcquisitionFilter.draw_random(rng)
    patch, intrinsic = extract_patch(scan, zoom * acquisition.zero_fill_factors, rng)
    mask = patch > 0
    gamma = np.exp(rng.uniform(-0.35, 0.35))
    gain = np.exp(rng.uniform(-0.3, 0.3))
    patch = add_lesions(patch ** np.float32(gamma) * draw_gain_ramp(rng, 0.08), acquisition.zero_fill_factors, rng)
    patch = apply_inverse_dct(apply_dct(patch) * acquisition.signal_gain) * mask
    intrinsic = intrinsic * acquisition.signal_gain**2 * np.float32(min(gamma, 1) ** 2)
    added = (
        np.float32(sigma**2) * acquisition.noise_gain**2 / np.mean(acquisition.noise_gain**2)
        + _MIN_SPECTRUM_RATIO * intrinsic
        + 1e-12
    )

    is_single_slice = len(scan.voxels) == 1 or rng.random() < 0.03
    if is_single_slice:
        # A single slice is replicated, together with its noise.
        patch, mask = (np.repeat(x[PATCH_SIZE // 2][None], PATCH_SIZE, 0) for x in (patch, mask))
        intrinsic, added = (
            np.pad(x.sum(0, keepdims=True), [(0, PATCH_SIZE - 1), (0, 0), (0, 0)]) + 1e-12 for x in (intrinsic, added)
        )

    noise_coefficients = np.sqrt(added) * rng.standard_normal(patch.shape, np.float32)
    # Parallel imaging makes the level vary in space. Only the added noise can follow that variation.
    added_fraction = np.mean(added - _MIN_SPECTRUM_RATIO * intrinsic) / np.mean(added + intrinsic)
    level = (draw_gain_ramp(rng, 0.3) * np.float32(np.exp(rng.normal(0, 0.25)))) ** (
        added_fraction * (rng.random() < 0.6)
    )
    # The background may have been masked, or never have had noise.
    foreground = mask if rng.random() < 0.5 else np.ones_like(mask)
    target = patch - mask * apply_inverse_dct(noise_coefficients * intrinsic / added) / level

    kind = rng.choice(("gaussian", "rician", "clipped"), p=(0.55, 0.42, 0.03) if sigma > 0.1 else (0.3, 0.67, 0.03))
    noise = level * apply_inverse_dct(noise_coefficients)
    noisy = patch + noise
    if kind == "rician":
        imaginary = level * apply_inverse_dct(np.sqrt(added + intrinsic) * rng.standard_normal(patch.shape, np.float32))
        noisy = np.sqrt(noisy**2 + imaginary**2)
    elif kind == "clipped":
        noisy = np.maximum(noisy, 1e-6)
    # Weak Gaussian noise may leave no negative voxel, and is then classified as Rician at inference.
    magnitude = kind != "gaussian" or (sigma < 0.07 and rng.random() < 0.3)

    # At low SNR, taking the magnitude reduces the variance of the noise and raises the intensity of white matter.
    tissue = patch >= min(0.5, patch.max())
    variance_ratio = min(np.var((noisy - patch)[tissue]) / (np.var(noise[tissue]) + 1e-12), 1) + 1e-6
    gain = np.float32(gain / np.sqrt(1 + 0.7 * sigma**2 * (kind == "rician")))
    arrays = {
        "target": gain * target * foreground,
        "noisy": gain * noisy * foreground,
        "spectrum": _simulate_spectrum_estimate((added + intrinsic) * np.float32(variance_ratio) * gain**2, rng),
        "level": np.float32(level * draw_gain_ramp(rng, 0.06)),
    }
    axis = rng.integers(3) if is_single_slice else 0
    arrays = {name: np.swapaxes(values, 0, axis) for name, values in arrays.items()}
    return arrays | {"noisy": arrays["noisy"][None], "magnitude": np.float32(magnitude)}


def _draw_zoom_and_sigma(voxel_mm: float, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """Draw the upsampling of each axis, and the added noise's standard deviation. A few have thick slices."""
    sigma_range = _SIGMA_RANGE
    zoom = np.exp(rng.uniform(-0.2, 0.15) + rng.uniform(-0.1, 0.1, 3))
    if voxel_mm > _COARSE_MM and rng.random() < 0.6:
        sigma_range = (_STRONG_SIGMA, _SIGMA_RANGE[1])
        zoom *= voxel_mm
    elif rng.random() < 0.06:
        zoom[rng.integers(3)] /= rng.uniform(1.5, 3)
    # The beta distribution favours the middle of the range, where real scans lie.
    return zoom, np.exp(np.interp(rng.beta(1.4, 1.4), (0, 1), np.log(sigma_range)))


def _simulate_spectrum_estimate(spectrum: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The block spectrum for a patch `spectrum`, with random errors like those of `estimate_noise`."""
    low_frequency_weight = np.exp(-np.indices((BLOCK_SIZE,) * 3).sum(axis=0) / 5)
    errors = (
        rng.normal(0, 0.13)
        + rng.normal(0, 0.3) * low_frequency_weight
        + rng.normal(0, 0.04, low_frequency_weight.shape)
    )
    return np.asarray(apply_separable_matrices(spectrum, [_LEAKAGE_MATRIX] * 3) * np.exp(errors) + 1e-10, np.float32)
