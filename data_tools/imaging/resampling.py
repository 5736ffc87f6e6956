"""Interpolation of images at arbitrary coordinates and on other grids."""

import numpy as np
from scipy import ndimage, sparse

from data_tools.imaging.filters import apply_separable_matrices, compute_spline_coefficients, smooth_image
from data_tools.imaging.grid import Grid
from data_tools.imaging.image import Image

# The half-width of the anti-aliasing tent kernel, in voxels of the target grid.
_ANTIALIASING_WIDTH = 0.75


def resample_image(
    image: Image, target_grid: Grid, *, order: int = 1, mode: str = "grid-constant", antialias: bool = False
) -> Image:
    """Interpolate `image` at the voxel centres of `target_grid`, which is in the same millimetres.

    Args:
        image: The source. It may have leading channel axes only with `antialias`.
        target_grid: The grid of the result.
        order: The order of the B-spline: 0 is nearest neighbour, 1 trilinear and 3 cubic.
        mode: SciPy's boundary mode. By default, the image is 0 outside its grid.
        antialias: Widen the trilinear kernel along each axis on which `target_grid` is coarser. It needs grids with
            parallel axes, and the default `order` and `mode`.
    """
    if antialias:
        if (order, mode) != (1, "grid-constant"):
            raise ValueError(f"antialias needs order=1 and mode='grid-constant'. Received: {order=}, {mode=}.")
        matrices = build_resampling_matrices(image.grid, target_grid, antialias=True)
        return Image(apply_separable_matrices(image.voxels, matrices), target_grid)
    # SciPy rejects a last row that is not exactly (0, 0, 0, 1).
    affine = target_grid.get_transform_to(image.grid)[:3]
    if (order, mode) == (0, "grid-constant"):
        return Image(_resample_nearest(image.voxels, affine, target_grid.shape), target_grid)
    voxels = ndimage.affine_transform(image.voxels, affine, output_shape=target_grid.shape, order=order, mode=mode)
    return Image(voxels, target_grid)


def _resample_nearest(values: np.ndarray, affine: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Compute SciPy's zero-padded nearest-neighbour `affine_transform`, in a quarter of its time."""
    padded = np.pad(values, 1)
    rows, columns = np.indices(shape[1:], sparse=True)
    # 1 is for the padding, and 0.5 turns truncation into rounding.
    in_plane = np.array([row[1] * rows + row[2] * columns + row[3] + 1.5 for row in affine])
    last_index = np.reshape(padded.shape, (3, 1, 1)) - 1.0
    result = np.empty(shape, values.dtype)
    for index in range(shape[0]):
        i, j, k = np.clip(in_plane + index * affine[:, :1, None], 0, last_index).astype(np.int32)
        result[index] = padded.take((i * padded.shape[1] + j) * padded.shape[2] + k)
    return result


def interpolate_voxels(
    values: np.ndarray,
    coordinates: np.ndarray,
    *,
    order: int = 1,
    mode: str = "constant",
    sigma_voxels: float | np.ndarray = 0.0,
    truncate: float = 4.0,
) -> np.ndarray:
    """Interpolate each channel of `values` (..., slice, row, column) at voxel `coordinates` (3, *shape).

    `order` and `mode` are those of `scipy.ndimage.map_coordinates`. `sigma_voxels` and `truncate` define a sampled
    Gaussian anti-aliasing filter. Returns (..., *shape).
    """
    is_separable_prefilter = (order, mode) == (3, "mirror")
    if is_separable_prefilter or np.any(sigma_voxels):
        # Only the bounding box of the coordinates is filtered, with a margin for the kernels.
        flattened = coordinates.reshape(3, -1)
        start = np.clip(flattened.min(axis=1).astype(int) - order - 1, 0, np.array(values.shape[-3:]) - 1)
        stop = np.maximum(flattened.max(axis=1).astype(int) + order + 3, 1)
        values = values[..., start[0] : stop[0], start[1] : stop[1], start[2] : stop[2]]
        coordinates = (flattened - start[:, None]).reshape(coordinates.shape)
        if is_separable_prefilter:
            values = compute_spline_coefficients(values, sigma_voxels=sigma_voxels, truncate=truncate)
        else:
            values = smooth_image(values, sigma_voxels, kernel="sampled", truncate=truncate)
    result = np.empty((*values.shape[:-3], *coordinates.shape[1:]), values.dtype)
    for channel in np.ndindex(values.shape[:-3]):
        ndimage.map_coordinates(
            values[channel], coordinates, result[channel], order, mode, prefilter=not is_separable_prefilter
        )
    return result


def compute_antialiasing_sigma(voxel_mm: np.ndarray, target_sigma_mm: float, voxel_sigma: float = 0.4) -> np.ndarray:
    """Return the sigma in voxels of the Gaussian that widens an image's point spread function to `target_sigma_mm`.

    `voxel_sigma` is the width, in voxels, that sampling and interpolation already contribute. Variances add.
    """
    return np.sqrt(np.maximum((target_sigma_mm / voxel_mm) ** 2 - voxel_sigma**2, 0))


def upsample_lattice(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Interpolate control points `values` (..., a, b, c) trilinearly to (..., *shape), with the corners aligned."""
    axes = zip(values.shape[-3:], shape, strict=True)
    matrices = [build_tent_matrix(np.linspace(0, knot_count - 1, size), knot_count) for knot_count, size in axes]
    return apply_separable_matrices(values, matrices)


def build_resampling_matrices(source: Grid, target: Grid, *, antialias: bool = False) -> list[np.ndarray]:
    """Return the linear interpolation matrix (target size, source size) of each axis of two parallel grids."""
    affine = target.get_transform_to(source)
    steps = np.diag(affine)[:3]
    if np.abs(affine[:3, :3] - np.diag(steps)).max() > 1e-3:
        raise ValueError(f"source and target must have parallel axes. Their relative affine is {affine.round(3)}.")
    widths = np.maximum(antialias * _ANTIALIASING_WIDTH * steps, 1)
    return [
        build_tent_matrix(steps[axis] * np.arange(size) + affine[axis, 3], source.shape[axis], width=widths[axis])
        for axis, size in enumerate(target.shape)
    ]


def build_tent_matrix(coordinates: np.ndarray, size: int, *, width: float = 1.0) -> np.ndarray:
    """Return the weights (len(coordinates), size) of a normalised tent kernel on a zero-padded axis of `size` voxels.

    A half-`width` of one voxel gives linear interpolation. A larger one also averages.
    """
    radius = int(np.ceil(width))
    indices = np.arange(-radius, size + radius)
    weights = np.maximum(0, 1 - np.abs(coordinates[:, None] - indices) / max(width, 1.0))
    weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-6)
    return weights[:, radius:-radius].astype(np.float32)


def build_trilinear_matrix(coordinates: np.ndarray, shape: tuple[int, ...]) -> sparse.csr_array:
    """Return the sparse matrix (n, voxel) that interpolates a flattened array of `shape` at `coordinates` (3, n).

    One product interpolates any number of channels. Coordinates outside the array are clamped to its edge.
    """
    point_count = coordinates.shape[1]
    first_index = np.zeros(point_count, np.int32)
    corner_offsets = np.zeros(1, np.int32)
    weights = [np.ones(point_count, np.float32)]
    for coordinate, size in zip(coordinates, shape, strict=True):
        if size > 1:
            coordinate = np.clip(coordinate, 0, size - 1)
            lower_index = np.minimum(np.floor(coordinate), size - 2)
            fraction = coordinate - lower_index
            first_index *= np.int32(size)
            first_index += lower_index.astype(np.int32)
            corner_offsets = np.concatenate([corner_offsets * size, corner_offsets * size + 1])
            upper_weights = [weight * fraction for weight in weights]
            weights = [*(weight - upper for weight, upper in zip(weights, upper_weights, strict=True)), *upper_weights]
    indices = (first_index[:, None] + corner_offsets).ravel()
    row_starts = np.arange(0, indices.size + 1, len(weights), dtype=np.int32)
    entries = np.stack(weights, axis=1).ravel()
    return sparse.csr_array((entries, indices, row_starts), (point_count, int(np.prod(shape))))
