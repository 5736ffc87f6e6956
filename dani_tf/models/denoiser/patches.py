"""Cubic patches of training scans at any zoom, and their discrete cosine transform (DCT)."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import fft

from dani_tf.ops.spectra import BLOCK_SIZE
from data_tools.imaging.filters import apply_separable_matrices

PATCH_SIZE = 32
# `TrainingScan.level` has one value for this many voxels along each axis.
LEVEL_STRIDE = 8
_LESION_BOX_SIZE = 13
_MIN_WHITE_MATTER_INTENSITY = 0.75
_MEAN_LESION_CANDIDATES = 7


@dataclass(frozen=True, eq=False)
class TrainingScan:
    """`voxels` has white matter near 1. `spectrum` and `level` are those of its `NoiseEstimate`."""

    voxels: np.ndarray
    voxel_mm: float
    spectrum: np.ndarray
    level: np.ndarray


def extract_patch(scan: TrainingScan, zoom: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Extract a patch around a random tissue voxel, upsampled by `zoom` (3,). Also returns its noise spectrum."""
    # In a whole head, most of the tissue in the lower half is not brain.
    min_slice = len(scan.voxels) * rng.choice((0, 0.45), p=(0.4, 0.6))
    candidates = rng.integers([int(min_slice), 0, 0], scan.voxels.shape, (48, 3))
    centre = candidates[np.argmax(scan.voxels[tuple(candidates.T)] > rng.choice((0.3, 0.7), p=(0.3, 0.7)))]
    order = rng.permutation(3) if len(scan.voxels) > 1 else np.arange(3)
    volume, level, spectrum = (x.transpose(order) for x in (scan.voxels, scan.level, scan.spectrum))
    centre = centre[order]
    shape = np.rint(PATCH_SIZE / zoom).astype(int)
    first = np.clip(centre - shape // 2, 0, np.maximum(volume.shape - shape, 0))
    crop = np.asarray(volume[tuple(map(slice, first, first + shape, strict=True))], np.float32)
    crop = np.flip(crop, tuple(np.flatnonzero(rng.random(3) < 0.5)))
    if crop.shape != tuple(shape):
        crop = np.pad(crop, [(0, padding) for padding in shape - crop.shape], "symmetric")
    mask = crop[np.ix_(*((2 * np.arange(PATCH_SIZE) + 1) * size // (2 * PATCH_SIZE) for size in shape))] > 0
    patch = np.maximum(apply_separable_matrices(crop, [_build_resize_matrix(size) for size in shape]), 1e-4) * mask
    intrinsic_spectrum = apply_separable_matrices(spectrum, [_build_spectrum_matrix(size) for size in shape])
    return patch, intrinsic_spectrum * level[tuple(centre // LEVEL_STRIDE)] ** 2


def add_lesions(patch: np.ndarray, zero_fill_factors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add small hyperintense and hypointense lesions to the white matter of `patch`, in place.

    Trained on healthy scans alone, the network would remove such lesions as noise.
    """
    middle = _LESION_BOX_SIZE // 2
    offsets = np.indices((_LESION_BOX_SIZE,) * 3, np.float32) - middle
    centre = (slice(middle - 1, middle + 2),) * 3
    for _ in range(rng.poisson(_MEAN_LESION_CANDIDATES)):
        corner = rng.integers(0, PATCH_SIZE - _LESION_BOX_SIZE + 1, 3)
        box = patch[tuple(slice(first, first + _LESION_BOX_SIZE) for first in corner)]
        if box[centre].min() > _MIN_WHITE_MATTER_INTENSITY:
            radius = np.exp(rng.uniform(0, 1.1))
            stretch = rng.uniform(0.8, 1.25, 3) / zero_fill_factors
            shifted = offsets + rng.uniform(-0.5, 0.5, (3, 1, 1, 1))
            distance = np.linalg.norm(shifted * stretch[:, None, None, None], axis=0)
            mask = np.clip(0.5 + (radius - distance) / rng.uniform(0.1, 1.3), 0, 1)
            box *= 1 + rng.choice((-1, 1)) * rng.uniform(0.15, 0.6) * mask
    return patch


def draw_gain_ramp(rng: np.random.Generator, log_amplitude: float) -> np.ndarray:
    """A gain over the patch whose log is linear, and at most `log_amplitude` along each axis."""
    return compute_outer_product(
        np.exp(rng.uniform(-log_amplitude, log_amplitude, (3, 1)) * np.linspace(-1, 1, PATCH_SIZE))
    )


def compute_outer_product(vectors: np.ndarray) -> np.ndarray:
    """The outer product of three `vectors` (3, n)."""
    first, second, third = np.asarray(vectors, np.float32)
    return first[:, None, None] * second[:, None] * third


def apply_dct(patch: np.ndarray) -> np.ndarray:
    return apply_separable_matrices(patch, [_build_dct_matrix(PATCH_SIZE)] * 3)


def apply_inverse_dct(coefficients: np.ndarray) -> np.ndarray:
    return apply_separable_matrices(coefficients, [_build_dct_matrix(PATCH_SIZE).T] * 3)


@cache
def _build_dct_matrix(size: int) -> np.ndarray:
    return fft.dct(np.eye(size, dtype=np.float32), norm="ortho", axis=0)


@cache
def _build_resize_matrix(size: int) -> np.ndarray:
    """Sinc resampling of an axis from `size` to `PATCH_SIZE`, by truncating or zero-filling its DCT."""
    frequency_count = min(size, PATCH_SIZE)
    return (
        np.float32(np.sqrt(PATCH_SIZE / size))
        * _build_dct_matrix(PATCH_SIZE)[:frequency_count].T
        @ _build_dct_matrix(size)[:frequency_count]
    )


@cache
def _build_spectrum_matrix(size: int) -> np.ndarray:
    """Maps a block spectrum along an axis of `size` to its patch spectrum after `_build_resize_matrix`."""
    source_frequencies = np.arange(PATCH_SIZE)[:, None] / size
    weights = np.maximum(
        1 - np.abs(np.minimum(BLOCK_SIZE * source_frequencies, BLOCK_SIZE - 1) - np.arange(BLOCK_SIZE)), 0
    )
    return np.asarray(weights * (source_frequencies < 1) * PATCH_SIZE / size, np.float32)
