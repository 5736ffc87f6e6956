"""Simulation of a repeat scan of the same head, with a new pose, bias field and noise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage
from threadpoolctl import threadpool_limits

from data_tools.anatomy.label_schema import compute_label_mask
from data_tools.imaging.acquisition import build_cosine_basis, draw_rigid_matrix, generate_bias_field
from data_tools.imaging.filters import apply_separable_filter, smooth_image
from data_tools.imaging.grid import Grid, transform_points
from data_tools.imaging.image import Image, Scan
from data_tools.imaging.regression import estimate_robust_sd
from data_tools.imaging.resampling import resample_image
from data_tools.imaging.transforms import AffineTransform
from data_tools.io.files import compute_digest

# About and along each axis. They are assumed values for a careful repositioning, and were not fitted.
ROTATION_SD_DEGREES = 2.0
TRANSLATION_SD_MM = 2.0
# The standard deviation of the log of the new bias field, over white matter.
LOG_BIAS_SD = 0.03
_BIAS_ORDER = 3
# Noise is measured in the residual of a Gaussian filter with this sigma and radius.
_HIGH_PASS_SIGMA_VOXELS = 0.8
_HIGH_PASS_RADIUS_VOXELS = 2
# The candidates for the correlation length of the noise, as Gaussian sigmas in voxels.
_CORRELATION_LENGTHS = (0.0, 0.35, 0.4, 0.45, 0.5, 0.6)
_MAX_NOISE_SAMPLE_SIZE = 48

# Resamples (voxels, their grid, a target grid) by a cubic spline, replicating the edge.
SplineResampler = Callable[[np.ndarray, Grid, Grid], np.ndarray]


@dataclass(frozen=True, eq=False)
class Rescan:
    """The random parameters of one repeat scan.

    Attributes:
        pose: The rigid transform from the rescan to the input scan.
        white_matter_indices: The flat indices of the input's voxels at which its noise is measured.
        seed: The seed of the bias field and the noise.
        spline: The resampler that applies `pose`.
    """

    pose: AffineTransform
    white_matter_indices: np.ndarray
    seed: int
    spline: SplineResampler

    @classmethod
    def draw_for_scan(cls, scan: Scan, labels: np.ndarray, *keys: object, spline: SplineResampler) -> Self:
        """Draw a rescan that is determined by `scan` and `keys`. A single slice moves only within its plane."""
        seed = int(compute_digest(float(scan.voxels.sum(dtype=float)), *keys), 16)
        normal = np.cross(*scan.grid.affine[:3, 1:3].T)
        matrix = draw_rigid_matrix(
            ROTATION_SD_DEGREES,
            TRANSLATION_SD_MM,
            np.random.default_rng(seed),
            centre_mm=scan.grid.to_millimetres(np.mean(np.nonzero(labels), axis=1, keepdims=True))[:, 0],
            plane_normal=normal / np.linalg.norm(normal) if scan.grid.shape[0] == 1 else None,
        )
        white_matter = np.squeeze(compute_label_mask(labels, "cerebral_white_matter"))
        eroded = ndimage.binary_erosion(white_matter, iterations=2, mask=white_matter)
        indices = np.flatnonzero(eroded if eroded.any() else labels)
        return cls(AffineTransform(matrix, "rescan", "scan"), indices, seed + 1, spline)

    def simulate_acquisition(self, scan: Scan, change: np.ndarray) -> np.ndarray:
        """Return the voxels of the rescan of `scan` plus the intensity `change`, in the units of `scan`.

        The input's noise is removed by a Wiener filter, and new Rician noise restores its variance.
        """
        # Rounding in a matrix product depends on the thread count, and a seed must always give the same voxels.
        with threadpool_limits(1, "blas"):
            return self._simulate_acquisition(scan, change)

    def _simulate_acquisition(self, scan: Scan, change: np.ndarray) -> np.ndarray:
        rng = np.random.default_rng(self.seed)
        indices = self.white_matter_indices
        shape = scan.grid.shape
        posed_grid = scan.grid.apply_transform(self.pose)
        noise_variance = _estimate_high_pass_variance(scan.signal, indices)
        denoised = _apply_wiener_filter(scan.signal + change, noise_variance)

        # Voxels that were masked, by skull stripping or defacing, stay at 0.
        is_masked = ndimage.grey_opening(scan.signal == 0, (1, 3, 3))
        denoised[is_masked] = 0
        posed = np.maximum(self.spline(denoised, scan.grid, posed_grid), 0, out=denoised)
        posed *= generate_bias_field(
            shape, LOG_BIAS_SD, _BIAS_ORDER, rng, basis=build_cosine_basis, reference_indices=indices
        )

        coordinates = transform_points(
            scan.grid.get_transform_to(posed_grid), np.array(np.unravel_index(indices, shape))
        )
        posed_indices = np.ravel_multi_index(tuple(np.rint(coordinates).astype(int)), shape, mode="clip")
        missing_variance = np.maximum(noise_variance - _estimate_high_pass_variance(posed, posed_indices), 0)
        sample_shape = tuple(min(size, _MAX_NOISE_SAMPLE_SIZE) for size in shape)
        correlation_length = _estimate_correlation_length(scan.signal, indices, sample_shape, rng)
        high_pass_gain = np.mean(np.square(_apply_high_pass(_draw_unit_noise(sample_shape, correlation_length, rng))))
        sigma = float(np.sqrt(missing_variance / high_pass_gain))
        # The input's noise has already added a Rician bias to dark voxels, so the new noise's is subtracted.
        real_channel = np.sqrt(np.maximum(np.square(posed) - sigma**2, 0), out=posed)
        real_channel += sigma * _draw_unit_noise(shape, correlation_length, rng)
        magnitude = np.hypot(real_channel, sigma * _draw_unit_noise(shape, correlation_length, rng), out=real_channel)
        if is_masked.any():
            magnitude[resample_image(Image(is_masked, scan.grid), posed_grid, order=0, mode="nearest").voxels] = 0
        magnitude += np.median(scan.voxels.take(indices) - scan.signal.take(indices))
        return magnitude


def _estimate_correlation_length(
    signal: np.ndarray, indices: np.ndarray, sample_shape: tuple[int, ...], rng: np.random.Generator
) -> float:
    """Return the sigma that gives white noise the spectral slope of the noise at the flat `indices` of `signal`."""

    def compute_spectral_ratio(values: np.ndarray, selection: np.ndarray | slice) -> float:
        filtered = ndimage.laplace(values), _apply_high_pass(values)
        laplacian, high_pass = (np.median(np.abs(response.flat[selection])) for response in filtered)
        return float(laplacian / (high_pass + 1e-30))

    measured = compute_spectral_ratio(*_crop_to_indices(signal, indices))
    samples = {length: _draw_unit_noise(sample_shape, length, rng) for length in _CORRELATION_LENGTHS}
    return min(samples, key=lambda length: abs(compute_spectral_ratio(samples[length], slice(None)) - measured))


def _crop_to_indices(values: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Crop `values` to the high-pass filter's support around the flat `indices`. Return it and their new indices."""
    coordinates = np.array(np.unravel_index(indices, values.shape))
    start = np.maximum(coordinates.min(axis=1) - _HIGH_PASS_RADIUS_VOXELS, 0)
    cropped = values[*map(slice, start, coordinates.max(axis=1) + _HIGH_PASS_RADIUS_VOXELS + 1, strict=True)]
    return cropped, np.ravel_multi_index(tuple(coordinates - start[:, None]), cropped.shape)


def _estimate_high_pass_variance(signal: np.ndarray, indices: np.ndarray) -> np.float32:
    """Estimate the variance of the high-pass `signal` at the flat `indices`, robustly against lesions and vessels."""
    cropped, indices = _crop_to_indices(signal, indices)
    return np.float32(estimate_robust_sd(_apply_high_pass(cropped).take(indices)) ** 2)


def _apply_wiener_filter(signal: np.ndarray, noise_variance: np.float32) -> np.ndarray:
    """Subtract the high-pass `signal`, scaled by `noise_variance` over its variance in 3x3x3 windows (1 at most)."""
    high_pass = _apply_high_pass(signal)
    variance = apply_separable_filter(
        np.square(high_pass), lambda identity, _: ndimage.uniform_filter1d(identity, 3, 0)
    )
    high_pass *= noise_variance / np.maximum(variance, noise_variance + 1e-30, out=variance)
    return signal - high_pass


def _draw_unit_noise(shape: tuple[int, ...], correlation_length: float, rng: np.random.Generator) -> np.ndarray:
    noise = smooth_image(rng.standard_normal(shape, np.float32), correlation_length, kernel="sampled")
    return noise / noise.std()


def _apply_high_pass(values: np.ndarray) -> np.ndarray:
    truncate = _HIGH_PASS_RADIUS_VOXELS / _HIGH_PASS_SIGMA_VOXELS
    return values - smooth_image(values, _HIGH_PASS_SIGMA_VOXELS, kernel="sampled", truncate=truncate)
