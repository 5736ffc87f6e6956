"""Estimating a bias field from labelled intensities."""

import numpy as np

from data_tools.preprocessing.intensity import estimate_bias_field


def test_the_bias_field_is_recovered_for_any_csf_fraction():
    rng = np.random.default_rng(0)
    coordinates = np.float32(rng.uniform(-1, 1, (3, 20_000)))
    bias = 300 * np.exp(0.3 * coordinates[0] - 0.2 * coordinates[1] * coordinates[2])
    for csf_fraction in (0.05, 0.5):
        tissue = rng.choice(3, 20_000, p=[csf_fraction, 0.3, 0.7 - csf_fraction])
        intensities = np.array([0.2, 0.6, 1])[tissue] * bias
        fitted = estimate_bias_field(intensities, np.uint8([1, 191, 82])[tissue], coordinates, degree=3)
        np.testing.assert_allclose(fitted.evaluate_at(coordinates), bias, rtol=0.01)
