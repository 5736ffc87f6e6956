"""The difference between two images of one head, the regressors that can explain it, and its noise model."""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np

from data_tools.imaging.filters import smooth_image
from data_tools.imaging.image import unmask_values
from data_tools.imaging.regression import compute_cauchy_weights, estimate_robust_sd

STENCIL_RADIUS = 2
# The first derivative is of fourth order, because a three-point stencil underestimates the gradient at a sharp edge.
_FIRST_DERIVATIVE = np.array([1, -8, 0, 8, -1], np.float32) / 12
_THIRD_DERIVATIVE = np.array([-1, 2, 0, -2, 1], np.float32) / 2
# The error of cubic spline interpolation is proportional to the fourth derivative.
_FOURTH_DERIVATIVE = np.array([1, -4, 6, -4, 1], np.float32)
# The residual at which a voxel's weight is halved, in standard deviations of the noise.
_CAUCHY_SCALE = 3.0
# As a fraction of the white-matter intensity.
_MIN_NOISE_SD = 0.003


@dataclass(frozen=True, eq=False)
class DifferenceTerms:
    """The linearisation of two images at the n voxels of a mask.

    Attributes:
        difference: (n,), the second image minus the first.
        mean: (n,), their mean.
        gradient: (3, n), of the mean. A small displacement u causes a difference of -u . gradient.
        contrast_terms: (2, n), the derivatives of the difference by an intensity offset and by log gamma.
        blur_terms: (term, n), its derivatives by the parameters of an anisotropic point spread function.
    """

    difference: np.ndarray
    mean: np.ndarray
    gradient: np.ndarray
    contrast_terms: np.ndarray
    blur_terms: np.ndarray

    @classmethod
    def from_images(cls, images: np.ndarray, mask: np.ndarray, voxel_offsets: np.ndarray | None = None) -> Self:
        """Linearise `images` (timepoint, slice, row, column), which are valid within `STENCIL_RADIUS` of `mask`.

        A simulated scan is resampled from the other's grid, with an interpolation error that depends on the sub-voxel
        phase. `voxel_offsets` (3, n), from `MidpointSpace.compute_voxel_offsets`, add blur terms for that error.
        """
        padded = np.pad((images[0] + images[1]) / 2, STENCIL_RADIUS, mode="edge")
        indices = np.flatnonzero(np.pad(mask, STENCIL_RADIUS))
        strides = np.array(padded.strides) // padded.itemsize
        values = padded.ravel()
        mean = values[indices]
        steps = range(-STENCIL_RADIUS, STENCIL_RADIUS + 1)
        stencils = np.array([[values[indices + step * stride] for step in steps] for stride in strides])
        second = stencils[:, 1] + stencils[:, 3] - 2 * mean
        # An oblique blur, as of thick slices through a tilted head, needs the mixed derivatives.
        mixed = [
            values[indices + a + b] + values[indices - a - b] - values[indices + a - b] - values[indices - a + b]
            for a, b in itertools.combinations(strides, 2)
        ]
        fourth = _FOURTH_DERIVATIVE @ stencils
        blur_terms = [second, mixed, fourth]
        if voxel_offsets is not None:
            phase = voxel_offsets % 1
            variance = phase * (1 - phase)
            skewness = variance * (1 - 2 * phase)
            blur_terms += [variance * second, skewness * (_THIRD_DERIVATIVE @ stencils), variance**2 * fourth]
        intensity = np.clip(mean, 0.02, 1.3)
        contrast_terms = np.array([np.ones_like(mean), intensity * np.log(intensity)])
        difference = (images[1] - images[0])[mask]
        return cls(difference, mean, _FIRST_DERIVATIVE @ stencils, contrast_terms, np.vstack(blur_terms))


def compute_robust_weights(residual: np.ndarray) -> np.ndarray:
    """Return each voxel's inverse variance under a Cauchy loss, which discounts a vessel or lesion in only one scan."""
    noise_sd = max(estimate_robust_sd(residual), _MIN_NOISE_SD)
    return compute_cauchy_weights(residual, _CAUCHY_SCALE * noise_sd) / noise_sd**2


def estimate_variance_inflation(residual: np.ndarray, mask: np.ndarray) -> float:
    """Return the variance of the smoothed, standardised `residual` (n,) over that of white noise, and at least 1.

    Ghosting, stripes and ringing are spatially correlated, so averaging reduces them less than it does white noise.
    """
    white_noise = np.random.default_rng(0).standard_normal(residual.size, np.float32)
    standardised = residual * np.sqrt(compute_robust_weights(residual))
    observed, expected = (
        np.mean(np.square(smooth_image(unmask_values(values, mask), 1.0)[mask]))
        for values in (standardised, white_noise)
    )
    return max(float(observed / expected), 1.0)
