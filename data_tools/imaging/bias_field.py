"""A multiplicative intensity bias field, modelled as the exponential of a polynomial."""

import itertools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from data_tools.imaging.regression import compute_cauchy_weights, fit_irls

_IRLS_ITERATION_COUNT = 5
# The residual of the log intensity at which a sample's weight is halved.
_CAUCHY_SCALE = 0.08
# Per sample. It keeps the polynomial flat where there are no samples, and does not apply to the constant term.
_RIDGE = 1e-5
_CHUNK_SIZE = 20_000


def evaluate_monomials(coordinates: np.ndarray, degree: int) -> np.ndarray:
    """Return the monomials (term, n) of `coordinates` (3, n) up to a total `degree`, the constant first."""
    powers = list(itertools.accumulate([np.ones_like(coordinates), *[coordinates] * degree], np.multiply))
    exponents = [triple for triple in itertools.product(range(degree + 1), repeat=3) if sum(triple) <= degree]
    return np.stack([powers[i][0] * powers[j][1] * powers[k][2] for i, j, k in exponents])


@dataclass(frozen=True)
class PolynomialBiasField:
    """The intensity of a reference tissue, whose log is a polynomial of coordinates that are normalised to [-1, 1].

    `coefficients` multiply the terms of `evaluate_monomials`.
    """

    degree: int
    coefficients: tuple[float, ...]

    @classmethod
    def fit_to_samples(
        cls, intensities: np.ndarray, coordinates: np.ndarray, indicators: np.ndarray, weights: np.ndarray, degree: int
    ) -> Self:
        """Fit log(intensity) = polynomial(coordinates) + tissue offset, with a Cauchy loss, by IRLS.

        Args:
            intensities: (n,), positive.
            coordinates: (3, n), in [-1, 1].
            indicators: (tissue, n), whether each sample belongs to each tissue other than the reference.
            weights: (n,), the prior weight of each sample.
            degree: The polynomial's total degree.
        """
        monomials = evaluate_monomials(coordinates.astype(float), degree)
        terms = np.vstack([monomials, indicators])
        result = fit_irls(
            terms,
            np.log(intensities, dtype=float),
            lambda residuals: weights * compute_cauchy_weights(residuals, _CAUCHY_SCALE),
            initial_weights=weights,
            iteration_count=_IRLS_ITERATION_COUNT,
            penalty=np.diag([1e-9] + [_RIDGE * intensities.size] * (len(terms) - 1)),
        )
        return cls(degree, tuple(result.coefficients[: len(monomials)].tolist()))

    def evaluate_at(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the reference tissue's intensity (n,) at normalised `coordinates` (3, n)."""
        chunks = np.array_split(coordinates, 1 + coordinates.shape[1] // _CHUNK_SIZE, axis=1)
        coefficients = np.array(self.coefficients, np.float32)
        log_intensities = np.concatenate([coefficients @ evaluate_monomials(chunk, self.degree) for chunk in chunks])
        return np.exp(np.clip(log_intensities, -60, 60))

    def to_json(self) -> dict[str, Any]:
        return {"degree": self.degree, "coefficients": list(self.coefficients)}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        return cls(content["degree"], tuple(content["coefficients"]))
