"""A truncated discrete cosine transform (DCT) basis, in which derivatives and smoothness penalties are diagonal."""

import numpy as np

from data_tools.imaging.filters import apply_separable_matrices


class DctBasis:
    """The `counts` orthonormal DCT-II functions of lowest frequency along each axis of a grid of `shape`.

    A vector field's component has sines along its own axis. So it has no flux through the grid's faces, and its
    divergence is a sum of cosines. The coefficients of a scalar field or of one component have the shape `counts`.

    Attributes:
        frequencies: (3, *counts), in radians per voxel.
    """

    def __init__(self, shape: tuple[int, ...], counts: tuple[int, ...]) -> None:
        self.counts = counts
        self._cosines = []
        self._sines = []
        frequencies = [np.pi * np.arange(count) / size for size, count in zip(shape, counts, strict=True)]
        for size, axis_frequencies in zip(shape, frequencies, strict=True):
            phases = np.outer(np.arange(size) + 0.5, axis_frequencies)
            norms = np.linalg.norm(np.cos(phases), axis=0)
            self._cosines.append((np.cos(phases) / norms).astype(np.float32))
            self._sines.append((np.sin(phases) / norms).astype(np.float32))
        self.frequencies = np.array(np.meshgrid(*frequencies, indexing="ij"), np.float32)

    def evaluate_field(self, coefficients: np.ndarray, axis: int | None = None) -> np.ndarray:
        """Return the values on the grid of a scalar field or, with `axis`, of that component of a vector field."""
        return apply_separable_matrices(coefficients, self._get_matrices(axis))

    def project_field(self, values: np.ndarray, axis: int | None = None) -> np.ndarray:
        """Return the coefficients of `values` on the grid. This is the adjoint of `evaluate_field`."""
        return apply_separable_matrices(values, [matrix.T for matrix in self._get_matrices(axis)])

    def compute_gram_matrix(self, weights: np.ndarray) -> np.ndarray:
        """Return the inner products (function, function) of the scalar functions, under `weights` on the grid."""
        products = [(matrix[:, :, None] * matrix[:, None]).reshape(len(matrix), -1).T for matrix in self._cosines]
        sums = apply_separable_matrices(weights, products).reshape(np.repeat(self.counts, 2))
        return sums.transpose(0, 2, 4, 1, 3, 5).reshape(np.prod(self.counts), -1).astype(float)

    def _get_matrices(self, sine_axis: int | None) -> list[np.ndarray]:
        return [self._sines[axis] if axis == sine_axis else self._cosines[axis] for axis in range(3)]
