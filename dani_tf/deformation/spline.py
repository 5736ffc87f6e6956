"""Cubic B-spline interpolation of a whole scan, with its edge replicated. Large requests are evaluated by XLA."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from scipy import ndimage
from threadpoolctl import threadpool_limits

from data_tools.imaging.filters import compute_spline_coefficients
from data_tools.imaging.grid import Grid, transform_points
from data_tools.runtime.startup import load_tensorflow

# The edge padding of SciPy's mode "nearest", in voxels. Beyond it, the spline is constant.
_PADDING = 12
# The compiled loop is six times faster than SciPy's. For fewer points, that does not repay its compilation.
_MIN_XLA_POINT_COUNT = 3_000_000
_CHUNK_SIZE = 500_000


def interpolate_spline(values: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """(n,): `values` (slice, row, column) at `coordinates` (3, n), in voxels."""
    return _interpolate_chunks(values, coordinates.shape[1], lambda start, stop: coordinates[:, start:stop])


def resample_spline(values: np.ndarray, source: Grid, target: Grid) -> np.ndarray:
    """`values`, which are on `source`, at the voxels of `target`."""
    affine = target.get_transform_to(source)
    slice_size = math.prod(target.shape[1:])

    def get_coordinates(start: int, stop: int) -> np.ndarray:
        first_slice, offset = divmod(start, slice_size)
        indices = np.indices(((stop - 1) // slice_size - first_slice + 1, *target.shape[1:]), np.float32).reshape(3, -1)
        indices[0] += first_slice
        return transform_points(affine, indices[:, offset : offset + stop - start])

    return _interpolate_chunks(values, math.prod(target.shape), get_coordinates).reshape(target.shape)


def _interpolate_chunks(
    values: np.ndarray, count: int, get_coordinates: Callable[[int, int], np.ndarray]
) -> np.ndarray:
    """`values` at `count` points. `get_coordinates(start, stop)` gives a chunk of them, which bounds the memory."""
    # Rounding depends on the number of threads, and the Python API must give the same voxels as the command.
    with threadpool_limits(1, "blas"):
        coefficients = compute_spline_coefficients(values, padding=_PADDING)
    if count >= _MIN_XLA_POINT_COUNT:
        evaluate_spline = _build_xla_evaluator(coefficients)
    else:
        evaluate_spline = partial(ndimage.map_coordinates, coefficients, prefilter=False, mode="mirror")
    # The kernel needs one voxel below a point and two above.
    upper_bounds = np.array(coefficients.shape, np.float32)[:, None] - 3
    result = np.empty(count, np.float32)
    for start in range(0, count, _CHUNK_SIZE):
        stop = min(start + _CHUNK_SIZE, count)
        result[start:stop] = evaluate_spline(np.clip(get_coordinates(start, stop) + _PADDING, 1, upper_bounds))
    return result


def _build_xla_evaluator(coefficients: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    load_tensorflow()
    import tensorflow as tf

    from dani_tf.ops.mask_index import FlatPoints

    flat_coefficients = tf.constant(coefficients.reshape(1, -1))
    _, row_count, column_count = coefficients.shape
    origin = FlatPoints(tf.constant(0), tf.constant([row_count * column_count, column_count, 1]))

    def evaluate_spline(coordinates: np.ndarray) -> np.ndarray:
        count = coordinates.shape[1]
        # A shorter last chunk would be compiled again.
        padded = tf.constant(np.pad(coordinates, [(0, 0), (0, _CHUNK_SIZE - count)], "edge"), tf.float32)
        return np.asarray(_compile_cubic_kernel()(flat_coefficients, origin, padded))[0, :count]

    return evaluate_spline


@cache
def _compile_cubic_kernel() -> Callable[..., Any]:
    from dani_tf.ops.interpolation import warp_cubic
    from dani_tf.ops.xla import compile_with_xla

    return compile_with_xla(warp_cubic)
