"""The separable filters, against dense products and SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from data_tools.imaging.filters import (
    apply_separable_matrices,
    compute_spline_coefficients,
    smooth_image,
    smooth_in_mask,
)
from data_tools.imaging.resampling import build_tent_matrix


def draw_noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_the_banded_product_equals_the_dense_product():
    values = draw_noise(2, 130, 140, 150)
    # The last axis is sampled far outside the array, so whole blocks of its matrix's rows are zero.
    axes = zip(
        [np.arange(0, 130, 1.3), np.arange(5, 140, 0.9), np.arange(-70, 150, 1.1)], values.shape[1:], strict=True
    )
    matrices = [build_tent_matrix(coordinates, size, width=2) for coordinates, size in axes]
    expected = np.einsum("nijk,ai,bj,ck->nabc", values, *matrices, optimize=True)
    np.testing.assert_allclose(apply_separable_matrices(values, matrices), expected, atol=1e-5)


@pytest.mark.parametrize("mode", ["reflect", "nearest"])
def test_the_sampled_kernel_equals_scipys(mode):
    values = draw_noise(12, 14, 16)
    sigma = np.array([0, 0.6, 2.5])
    expected = ndimage.gaussian_filter(values, sigma, mode=mode, truncate=2.5)
    np.testing.assert_allclose(
        smooth_image(values, sigma, kernel="sampled", mode=mode, truncate=2.5), expected, atol=1e-5
    )


@pytest.mark.parametrize("sigma", [0.3, 2.0])
def test_the_spectral_kernel_attenuates_a_cosine_as_a_continuous_gaussian_does(sigma):
    frequency = 5 * np.pi / 16
    cosine = np.cos(frequency * (np.indices((16, 3, 3))[0] + 0.5))
    np.testing.assert_allclose(smooth_image(cosine, sigma), np.exp(-0.5 * (sigma * frequency) ** 2) * cosine, atol=1e-4)


@given(st.tuples(st.floats(0.3, 3), st.floats(0.3, 3), st.floats(0.3, 3)))
def test_smoothing_preserves_the_sum_and_adds_its_variance(sigmas):
    coordinates = np.indices((33, 33, 33)) - 16
    gaussian = np.exp(-np.square(coordinates).sum(axis=0) / (2 * 1.5**2))
    smoothed = smooth_image(gaussian, np.array(sigmas))
    assert smoothed.sum() == pytest.approx(gaussian.sum(), rel=1e-4)
    variances = (np.square(coordinates) * smoothed).sum(axis=(1, 2, 3)) / smoothed.sum()
    assert variances == pytest.approx(1.5**2 + np.square(sigmas), rel=0.01)


def test_smoothing_in_a_mask_ignores_the_values_outside_it():
    mask = draw_noise(10, 10, 10) > 0
    np.testing.assert_allclose(smooth_in_mask(np.where(mask, 3.0, 100.0), mask, 1.5), 3.0 * mask, atol=1e-4)


def test_spline_coefficients_equal_scipys():
    values = draw_noise(1, 14, 16)
    expected = ndimage.spline_filter(np.pad(values, 3, "edge"), mode="mirror")
    np.testing.assert_allclose(compute_spline_coefficients(values, padding=3), expected, atol=1e-4)
