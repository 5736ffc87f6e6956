"""Weighted and robust regression, against known coefficients."""

from functools import partial

import numpy as np

from data_tools.imaging.regression import compute_cauchy_weights, fit_irls, solve_least_squares

TERMS = np.random.default_rng(0).normal(size=(3, 200))
COEFFICIENTS = np.array([1.0, -2, 0.5])
fit_cauchy = partial(fit_irls, compute_weights=partial(compute_cauchy_weights, scale=0.1), iteration_count=10)


def test_batched_ridge_regression_equals_least_squares_on_the_augmented_system():
    rng = np.random.default_rng(1)
    targets, weights = rng.normal(size=(2, 200)), rng.random((2, 200))
    actual = solve_least_squares(TERMS, targets, weights, penalty=4.0)
    for coefficients, target, scale in zip(actual, targets, np.sqrt(weights), strict=True):
        design = np.vstack([(TERMS * scale).T, 2 * np.eye(3)])
        np.testing.assert_allclose(coefficients, np.linalg.lstsq(design, np.pad(target * scale, (0, 3)))[0])


def test_irls_ignores_outliers():
    targets = COEFFICIENTS @ TERMS + 30 * (np.arange(200) < 20)
    result = fit_cauchy(TERMS, targets, initial_weights=np.ones(200))
    np.testing.assert_allclose(result.coefficients, COEFFICIENTS, atol=1e-3)
    assert result.weights[:20].max() < 1e-3


def test_a_relative_ridge_gives_a_zero_term_no_coefficient():
    terms = np.vstack([TERMS, np.zeros(200)])
    result = fit_cauchy(terms, COEFFICIENTS @ TERMS, initial_weights=np.ones(200), relative_ridge=1e-6)
    np.testing.assert_allclose(result.coefficients, [*COEFFICIENTS, 0], atol=1e-4)
