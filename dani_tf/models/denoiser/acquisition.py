"""Random k-space filters, which give training noise the spectra that scanners and their software produce."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit

from dani_tf.models.denoiser.patches import PATCH_SIZE, compute_outer_product

_FREQUENCIES = np.arange(PATCH_SIZE, dtype=np.float32) / PATCH_SIZE
# Zero-filling filters the anatomy as well as the noise. `cut off` gives that spectrum to the noise alone.
_KIND_PROBABILITIES = {"white": 0.33, "zero-filled": 0.37, "blurred": 0.22, "cut off": 0.08}
_ZERO_FILL_PROBABILITIES = {1.1: 0.3, 1.3: 0.3, 1.6: 0.12, 2: 0.28}


@dataclass(frozen=True)
class AcquisitionFilter:
    """The filters of one training patch. Each gain has one value for each DCT coefficient.

    Attributes:
        zero_fill_factors: (3,) upsampling of each axis by zero-filling.
        signal_gain: The filter of the anatomy.
        noise_gain: The filter of the noise.
    """

    zero_fill_factors: np.ndarray
    signal_gain: np.ndarray
    noise_gain: np.ndarray

    @classmethod
    def draw_random(cls, rng: np.random.Generator) -> Self:
        kind = rng.choice(list(_KIND_PROBABILITIES), p=list(_KIND_PROBABILITIES.values()))
        unfiltered = np.ones((PATCH_SIZE,) * 3, np.float32)
        if kind == "white":
            return cls(np.ones(3), unfiltered, unfiltered)
        if kind == "blurred":
            return cls(np.ones(3), unfiltered, _draw_gaussian_filter(rng))
        is_filled = rng.random(3) < 0.65
        zero_fill_factors = np.where(
            is_filled, rng.choice(list(_ZERO_FILL_PROBABILITIES), p=list(_ZERO_FILL_PROBABILITIES.values())), 1
        )
        zero_fill_factors = zero_fill_factors * rng.uniform(0.92, 1.1, 3)
        window = _draw_kspace_window(zero_fill_factors, rng)
        # Quantisation leaves weak noise at every frequency.
        noise_gain = window + np.float32(rng.uniform(0, 0.04))
        if kind == "cut off":
            return cls(np.ones(3), unfiltered, noise_gain)
        return cls(np.maximum(zero_fill_factors / 1.1, 1), window, noise_gain)


def _draw_gaussian_filter(rng: np.random.Generator) -> np.ndarray:
    """The gain of a Gaussian blur, as interpolation causes. It may be anisotropic."""
    sigmas = rng.uniform(0.3, 1.15) * (rng.uniform(0.2, 1.3, 3) if rng.random() < 0.5 else np.ones(3))
    offsets = np.arange(-4, 5)
    taps = np.exp(-0.5 * (offsets / sigmas[:, None]) ** 2)
    return compute_outer_product(taps @ np.cos(np.pi * np.outer(offsets, _FREQUENCIES)))


def _draw_kspace_window(zero_fill_factors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A Fermi window with Gaussian apodisation. Three in ten are also cut off by a circle or a sphere."""
    frequencies = np.float32(zero_fill_factors[:, None]) * _FREQUENCIES
    transition_width = np.float32(rng.uniform(0.02, 0.12))
    window = compute_outer_product(
        np.exp(-(rng.uniform(0, 0.9) ** 2) * frequencies**2) * expit((1 - frequencies) / transition_width)
    )
    if rng.random() < 0.3:
        is_radial_axis = rng.permutation([1, 1, int(rng.integers(2))])
        radius = np.sqrt(sum(np.ix_(*(frequencies**2 * is_radial_axis[:, None])))).astype(np.float32)
        window *= expit((np.float32(1.05) - radius) / transition_width)
    return window / window[0, 0, 0]
