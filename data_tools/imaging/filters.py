"""Separable linear filters on the last three axes of an array, computed as BLAS matrix products."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from scipy import fft, ndimage

# A matrix with more columns than this is multiplied in blocks of rows, each without its all-zero columns.
_MAX_DENSE_COLUMN_COUNT = 128
_BLOCK_ROW_COUNT = 32
_MIN_WEIGHT = 1e-6

GaussianKernel = Literal["spectral", "sampled"]


def apply_separable_matrices(values: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Multiply each of the last three axes of `values` by its matrix (output size, input size).

    Zero columns are skipped, so a narrow filter costs the same per voxel on an axis of any size.
    """
    spans = [find_nonzero_columns(matrix) for matrix in matrices]
    slice_matrix, row_matrix, column_matrix = (matrix[:, span] for matrix, span in zip(matrices, spans, strict=True))
    values = _multiply_banded(column_matrix, values[..., spans[0], spans[1], spans[2]], axis=-1)
    values = _multiply_banded(row_matrix, values, axis=-2)
    *channel_shape, slice_count, row_count, column_count = values.shape
    values = _multiply_banded(slice_matrix, values.reshape(*channel_shape, slice_count, -1), axis=-2)
    return values.reshape(*channel_shape, -1, row_count, column_count)


def find_nonzero_columns(matrix: np.ndarray) -> slice:
    """Return the span from the first to the last non-zero column of `matrix`, or its first column if it has none."""
    indices = matrix.any(axis=0).nonzero()[0]
    return slice(int(indices[0]), int(indices[-1]) + 1) if indices.size else slice(0, 1)


def _multiply_dense(matrix: np.ndarray, values: np.ndarray, *, axis: int, out: np.ndarray | None = None) -> np.ndarray:
    """Multiply `axis` (-1 or -2) of `values` by `matrix`."""
    if axis == -2:
        return np.matmul(matrix, values, out=out)
    if out is None and values.flags.c_contiguous:
        return (values.reshape(-1, values.shape[-1]) @ matrix.T).reshape(*values.shape[:-1], -1)
    return np.matmul(values, matrix.T, out=out)


def _multiply_banded(matrix: np.ndarray, values: np.ndarray, *, axis: int) -> np.ndarray:
    """Multiply `axis` (-1 or -2) of `values` by `matrix`, block by block if that skips at least half of its entries."""
    blocks = []
    if matrix.shape[1] > _MAX_DENSE_COLUMN_COUNT:
        row_spans = [slice(row, row + _BLOCK_ROW_COUNT) for row in range(0, len(matrix), _BLOCK_ROW_COUNT)]
        blocks = [(rows, find_nonzero_columns(matrix[rows])) for rows in row_spans]
    if not blocks or sum(matrix[block].size for block in blocks) > matrix.size / 2:
        return _multiply_dense(matrix, values, axis=axis)
    shape = list(values.shape)
    shape[axis] = len(matrix)
    result = np.empty(shape, np.result_type(matrix, values))

    def build_index(span: slice) -> Any:
        return np.s_[..., span] if axis == -1 else np.s_[..., span, :]

    for rows, columns in blocks:
        _multiply_dense(matrix[rows, columns], values[build_index(columns)], axis=axis, out=result[build_index(rows)])
    return result


def flush_small_weights(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix` as float32 with negligible entries set to 0, which avoids slow subnormal arithmetic."""
    return np.where(np.abs(matrix) > _MIN_WEIGHT, matrix, 0).astype(np.float32)


def apply_separable_filter(values: np.ndarray, filter_1d: Callable[[np.ndarray, int], np.ndarray]) -> np.ndarray:
    """Apply a linear filter along each of the last three axes of `values`.

    `filter_1d(identity, axis)` applies the filter of spatial axis `axis` to the columns of an identity matrix.
    """
    matrices = [filter_1d(np.eye(size), axis) for axis, size in enumerate(values.shape[-3:])]
    return apply_separable_matrices(values, [flush_small_weights(matrix) for matrix in matrices])


@lru_cache(64)
def build_gaussian_matrix(
    size: int, sigma_voxels: float, kernel: GaussianKernel = "spectral", mode: str = "reflect", truncate: float = 4.0
) -> np.ndarray:
    """Return the read-only float32 matrix (size, size) by which `smooth_image` smooths one axis."""
    if kernel == "sampled":
        matrix = ndimage.gaussian_filter(np.eye(size), sigma_voxels, mode=mode, truncate=truncate, axes=0)
    elif mode == "reflect":
        transfer_function = np.exp(-0.5 * np.square(sigma_voxels * (np.pi * np.arange(size) / size)))
        dct_matrix = fft.dct(np.eye(size), norm="ortho", axis=0)
        matrix = fft.idct(transfer_function[:, None] * dct_matrix, norm="ortho", axis=0)
    else:
        raise ValueError(f"mode must be 'reflect' for the spectral kernel. Received: {mode!r}.")
    matrix = flush_small_weights(matrix)
    matrix.flags.writeable = False
    return matrix


def smooth_image(
    values: np.ndarray,
    sigma_voxels: float | np.ndarray,
    *,
    kernel: GaussianKernel = "spectral",
    mode: str = "reflect",
    truncate: float = 4.0,
) -> np.ndarray:
    """Convolve the last three axes of `values` with a Gaussian, in float32.

    Args:
        values: (..., slice, row, column).
        sigma_voxels: The standard deviation, for all three axes or for each.
        kernel: "spectral" solves the heat equation in the DCT basis, with Neumann boundaries. Its width is accurate
            below one voxel, where it rings slightly at edges. "sampled" is the non-negative kernel of
            `scipy.ndimage.gaussian_filter`.
        mode: SciPy's boundary mode. The spectral kernel supports only "reflect".
        truncate: The radius of the sampled kernel, in standard deviations.
    """
    axes = zip(values.shape[-3:], np.broadcast_to(sigma_voxels, 3).tolist(), strict=True)
    matrices = [build_gaussian_matrix(size, sigma, kernel, mode, truncate) for size, sigma in axes]
    return apply_separable_matrices(np.asarray(values, np.float32), matrices)


def smooth_in_mask(
    values: np.ndarray, mask: np.ndarray, sigma_voxels: float | np.ndarray, **kernel_options: Any
) -> np.ndarray:
    """Return the Gaussian-weighted mean of `values` over `mask` at each voxel of `mask`, and 0 elsewhere.

    This is normalised convolution (Knutsson and Westin 1993). The arguments are those of `smooth_image`.
    """
    weighted_sums = smooth_image(values * mask, sigma_voxels, **kernel_options)
    weights = smooth_image(mask, sigma_voxels, **kernel_options)
    return np.divide(weighted_sums, weights, out=np.zeros_like(weighted_sums), where=mask)


def compute_spline_coefficients(
    values: np.ndarray, *, sigma_voxels: float | np.ndarray = 0.0, padding: int = 0, truncate: float = 4.0
) -> np.ndarray:
    """Return the float32 cubic B-spline coefficients of `values` (..., slice, row, column), with mirror boundaries.

    `values` is first smoothed by a sampled Gaussian of `sigma_voxels`, cut off at `truncate` standard deviations, and
    extended on every side by `padding` copies of its edge.
    """
    sigmas = np.broadcast_to(sigma_voxels, 3)

    def prefilter_axis(identity: np.ndarray, axis: int) -> np.ndarray:
        smoothed = ndimage.gaussian_filter(identity, sigmas[axis], truncate=truncate, axes=0)
        return ndimage.spline_filter1d(np.pad(smoothed, [(padding, padding), (0, 0)], "edge"), axis=0, mode="mirror")

    return apply_separable_filter(np.asarray(values, np.float32), prefilter_axis)
