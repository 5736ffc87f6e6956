"""Weighted ridge regression, and robust regression by iteratively reweighted least squares (IRLS).

`terms` is the transposed design matrix (term, n). `targets` and `weights` are (..., n), and their leading axes index
independent regressions. The products keep the precision of the inputs, and the normal equations are solved in float64.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

# The median of |x| for a standard normal x.
_NORMAL_MEDIAN_DEVIATION = 0.6745
# Creating a controller scans the loaded libraries, which takes longer than a small regression.
_THREADPOOLS = ThreadpoolController()


class IrlsResult(NamedTuple):
    """The last iterate of `fit_irls`.

    Attributes:
        coefficients: (..., term).
        residuals: (..., n), the targets minus the fit.
        weights: (..., n), computed from `residuals`.
        normal_matrix: (..., term, term), penalty included, from which `coefficients` were solved.
    """

    coefficients: np.ndarray
    residuals: np.ndarray
    weights: np.ndarray
    normal_matrix: np.ndarray


def solve_least_squares(
    terms: np.ndarray, targets: np.ndarray, weights: np.ndarray, *, penalty: float | np.ndarray = 0.0
) -> np.ndarray:
    """Return the coefficients c (..., term) that minimise sum(weights * (targets - c @ terms)^2) + c' P c.

    `penalty` is the matrix P (..., term, term), or a scalar multiple of the identity.
    """
    return _solve_normal_equations(terms, targets, weights, penalty, 0.0)[0]


def fit_irls(
    terms: np.ndarray,
    targets: np.ndarray,
    compute_weights: Callable[[np.ndarray], np.ndarray],
    *,
    initial_weights: np.ndarray,
    iteration_count: int,
    penalty: float | np.ndarray = 0.0,
    relative_ridge: float = 0.0,
) -> IrlsResult:
    """Fit an M-estimator by alternating `solve_least_squares` and reweighting (Holland and Welsch 1977).

    Args:
        terms: (term, n).
        targets: (..., n).
        compute_weights: Maps the residuals (..., n) to the weights of the next iteration.
        initial_weights: (..., n), the weights of the first iteration.
        iteration_count: The number of least-squares solves, at least 1.
        penalty: As in `solve_least_squares`.
        relative_ridge: A further ridge, as a fraction of each term's weighted sum of squares. With it, a term that is
            all zero gets the coefficient 0.
    """
    weights = initial_weights
    # The products are small, and on a loaded machine BLAS threads busy-wait for far longer than they compute.
    with _THREADPOOLS.limit(limits=1, user_api="blas"):
        for _ in range(iteration_count):
            coefficients, normal_matrix = _solve_normal_equations(terms, targets, weights, penalty, relative_ridge)
            residuals = targets - coefficients @ terms
            weights = compute_weights(residuals)
    return IrlsResult(coefficients, residuals, weights, normal_matrix)


def _solve_normal_equations(
    terms: np.ndarray, targets: np.ndarray, weights: np.ndarray, penalty: float | np.ndarray, relative_ridge: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients and the penalised normal matrix."""
    weighted_terms = terms * weights[..., None, :]
    normal_matrix = (weighted_terms @ terms.T).astype(float)
    identity = np.eye(len(terms))
    if relative_ridge:
        norms = np.sqrt(np.linalg.diagonal(normal_matrix))
        norms += 1e-6 * norms.max(axis=-1, keepdims=True) + 1e-30
        normal_matrix += relative_ridge * np.square(norms)[..., None] * identity
    normal_matrix = normal_matrix + (penalty if np.ndim(penalty) else penalty * identity)
    coefficients = np.linalg.solve(normal_matrix, np.matvec(weighted_terms, targets)[..., None])[..., 0]
    return coefficients.astype(np.result_type(terms, targets, np.float32)), normal_matrix


def compute_cauchy_weights(residuals: np.ndarray, scale: float | np.ndarray) -> np.ndarray:
    """Return the IRLS weights of the Cauchy loss: 1 at a residual of 0, and 1/2 at a residual of `scale`."""
    return 1 / (1 + np.square(residuals / scale))


def estimate_robust_sd(residuals: np.ndarray) -> float:
    """Estimate the standard deviation of zero-mean Gaussian `residuals` from their median absolute value."""
    return float(np.median(np.abs(residuals))) / _NORMAL_MEDIAN_DEVIATION
