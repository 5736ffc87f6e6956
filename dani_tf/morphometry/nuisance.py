"""The differences that a scanner alone causes between two images: bias field, point spread function and contrast."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg, sparse

from dani_tf.morphometry.dct_basis import DctBasis
from dani_tf.morphometry.residuals import DifferenceTerms, compute_robust_weights
from data_tools.anatomy.label_schema import build_label_lookup
from data_tools.imaging.filters import smooth_in_mask
from data_tools.imaging.image import unmask_values
from data_tools.imaging.regression import solve_least_squares

# The number of the bias field's DCT functions along each axis.
_BIAS_ORDER = 6
# Relative to the largest entry of the Gram matrix. It regularises the functions that lie mostly outside the head.
_BIAS_RIDGE = 1e-5

# The thalamus and pallidum are omitted from grey matter, because their intensity is close to that of white matter.
_TISSUES = (("ventricle",), ("cortex", "cerebellar_cortex", "caudate", "putamen", "amygdala"), ("white",))
_TISSUE_MATRIX = np.array([build_label_lookup(*kinds) for kinds in _TISSUES], np.float32).T
# A voxel belongs to a tissue if its fraction of that tissue exceeds this.
MIN_TISSUE_FRACTION = 0.9
# The percentile of a tissue's squared gradient up to which it counts as homogeneous.
_HOMOGENEOUS_PERCENTILE = 30
_GRADIENT_SIGMA_VOXELS = 0.8
# The prior standard deviations of the intensity offset and of log gamma. They matter only if a tissue is absent.
_CONTRAST_PRIOR_SDS = np.array([0.2, 0.3])


class NuisanceRegression:
    """The weighted least-squares projection that removes a DCT bias field and the blur terms from a difference.

    Attributes:
        root_weights: (n,), the square root of each voxel's weight. A *whitened* difference is multiplied by them.
    """

    def __init__(self, terms: DifferenceTerms, mask: np.ndarray, weights: np.ndarray) -> None:
        self.root_weights = np.sqrt(weights)
        self._indices = np.flatnonzero(mask)
        self._buffer = np.zeros(mask.shape, np.float32)
        self._whitened_mean = terms.mean * self.root_weights
        self._bias_basis = DctBasis(mask.shape, tuple(min(_BIAS_ORDER, size) for size in mask.shape))
        gram = self._bias_basis.compute_gram_matrix(self.scatter_values(np.square(self._whitened_mean)))
        self._bias_factor = linalg.cho_factor(gram + _BIAS_RIDGE * gram.max() * np.eye(len(gram)))
        blur_terms = np.array([self._remove_bias(term * self.root_weights) for term in terms.blur_terms])
        self._blur_basis = _orthonormalise_rows(blur_terms)

    def project_whitened(self, whitened: np.ndarray) -> np.ndarray:
        """Return the whitened residual (n,) of a `whitened` difference (n,). The operator is symmetric."""
        return self._remove_bias(whitened) - (self._blur_basis @ whitened) @ self._blur_basis

    def compute_residual(self, difference: np.ndarray) -> np.ndarray:
        """Return the residual (n,) of a `difference` (n,) that is not whitened."""
        return self.project_whitened(difference * self.root_weights) / self.root_weights

    def scatter_values(self, values: np.ndarray) -> np.ndarray:
        """Return `values` (n,) on the grid, with 0 outside the mask, in a buffer that the next call overwrites."""
        self._buffer.ravel()[self._indices] = values
        return self._buffer

    def gather_values(self, volume: np.ndarray) -> np.ndarray:
        """Return the values (n,) of `volume` in the mask."""
        return volume.take(self._indices)

    def _remove_bias(self, whitened: np.ndarray) -> np.ndarray:
        moments = self._bias_basis.project_field(self.scatter_values(self._whitened_mean * whitened))
        coefficients = linalg.cho_solve(self._bias_factor, moments.ravel(), check_finite=False).astype(np.float32)
        bias = self._bias_basis.evaluate_field(coefficients.reshape(moments.shape))
        return whitened - self._whitened_mean * self.gather_values(bias)


def _orthonormalise_rows(terms: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis (rank, n) of the row space of `terms` (term, n)."""
    eigenvalues, eigenvectors = linalg.eigh((terms @ terms.T).astype(float))
    is_significant = eigenvalues > 1e-6 * eigenvalues.max()
    return (eigenvectors[:, is_significant] / np.sqrt(eigenvalues[is_significant])).T.astype(np.float32) @ terms


@dataclass(frozen=True, eq=False)
class HomogeneousTissueMask:
    """The interiors of the ventricles, grey matter and white matter, where the contrast difference is estimated.

    At an edge, a contrast change and a displacement are confounded. Where the gradient is 0, a displacement has no
    effect.

    Attributes:
        mask: The n voxels that are registered.
        weights: (tissue, n), from 0 to 1.
    """

    mask: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_gradient(cls, gradient: np.ndarray, mask: np.ndarray, label_fractions: sparse.csr_array) -> Self:
        """Weight voxels by `label_fractions` (voxel of the grid, 256) and by the image's `gradient` (3, n)."""
        # The squared gradient is smoothed, because it is 0 along the centre of a sulcus.
        energy = smooth_in_mask(unmask_values(np.square(gradient).sum(axis=0), mask), mask, _GRADIENT_SIGMA_VOXELS)[
            mask
        ]
        weights = ((label_fractions @ _TISSUE_MATRIX)[mask.ravel()].T > MIN_TISSUE_FRACTION).astype(np.float32)
        for tissue_weights in weights:
            if tissue_weights.any():
                threshold = max(float(np.percentile(energy[tissue_weights > 0], _HOMOGENEOUS_PERCENTILE)), 1e-6)
                tissue_weights /= np.square(1 + np.square(energy / threshold))
        return cls(mask, weights)

    def fit_contrast(self, residual: np.ndarray, terms: DifferenceTerms, nuisance: NuisanceRegression) -> np.ndarray:
        """Return the offset and log gamma (2,) in `residual` (n,), from which `nuisance` has been removed.

        It is a ridge regression on the three tissue means. One on voxels would mistake noise for higher contrast.
        """
        weights = self.weights * compute_robust_weights(residual)
        weights /= np.sqrt(weights.sum(axis=1, keepdims=True) + 1e-6)
        contrast_terms = np.array([nuisance.compute_residual(term) for term in terms.contrast_terms])
        design = (contrast_terms @ weights.T).astype(float)
        penalty = np.diag(_CONTRAST_PRIOR_SDS**-2)
        coefficients = solve_least_squares(design, weights @ residual, np.ones(len(weights)), penalty=penalty)
        return coefficients.astype(np.float32)

    def fit_initial_contrast(self, terms: DifferenceTerms) -> tuple[np.ndarray, NuisanceRegression]:
        """Return the offset and log gamma (2,) for a displacement of 0, and the regression that was used for them."""
        nuisance = NuisanceRegression(terms, self.mask, compute_robust_weights(terms.difference))
        return self.fit_contrast(nuisance.compute_residual(terms.difference), terms, nuisance), nuisance
