"""The filters with which a denoiser is compared. Each is tuned on the scans on which it is scored."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from skimage.restoration import denoise_bilateral, denoise_nl_means

from data_tools.runtime.parallel import map_in_parallel

# Maps a noisy (slice, row, column) and the true sigma of its noise to the filtered image.
DenoisingFilter = Callable[[np.ndarray, float], np.ndarray]
# Maps a filter to its error on a test image.
FilterObjective = Callable[[DenoisingFilter], float]


def apply_bilateral_filter(noisy: np.ndarray, sigma: float, *, threshold: float, kernel: int) -> np.ndarray:
    """Apply a bilateral filter (Tomasi and Manduchi 1998) to each slice, as a substitute for FSL's SUSAN."""
    minimum = noisy.min()
    # The kernel is flat: scikit-image 0.26 puts a Gaussian one off centre, which would cost this filter up to 4 dB.
    filter_slice = partial(denoise_bilateral, win_size=kernel, sigma_color=threshold, sigma_spatial=1e4, mode="edge")
    return minimum + np.stack([filter_slice(plane - minimum).reshape(plane.shape) for plane in noisy])


def apply_non_local_means(
    noisy: np.ndarray, sigma: float, *, patch: int, strength: float, distance: int = 3
) -> np.ndarray:
    """Apply non-local means (Buades et al. 2005), in 3D unless there is one slice, with search radius `distance`."""
    return denoise_nl_means(np.squeeze(noisy), patch, distance, strength * sigma, sigma=sigma).reshape(noisy.shape)


def tune_bilateral_filter(objective: FilterObjective, sigma: float) -> partial:
    """Return the bilateral filter that minimises `objective`, for noise of this `sigma`."""
    thresholds = [multiple * sigma for multiple in (1, 1.5, 2, 3, 5, 8)]
    return _search_grid(apply_bilateral_filter, {"threshold": thresholds, "kernel": (3, 5, 7, 9)}, objective)[1]


def tune_non_local_means(objective: FilterObjective) -> partial:
    """Return the non-local means filter that minimises `objective`."""
    parameter_grid = {"strength": (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.85, 1.1, 1.5, 2.2), "distance": (1, 2, 3, 5)}
    # The optimal strength depends so much on the patch size that each size needs its own local search.
    optima = [_search_grid(apply_non_local_means, parameter_grid | {"patch": (patch,)}, objective) for patch in (3, 5)]
    return min(optima, key=lambda optimum: optimum[0])[1]


def _search_grid(
    apply_filter: Callable[..., np.ndarray], parameter_grid: Mapping[str, Sequence[float]], objective: FilterObjective
) -> tuple[float, partial]:
    """Minimise `objective` by greedy local search from the grid's centre. Return the minimum and its filter."""

    def bind_parameters(grid_index: tuple[int, ...]) -> partial:
        return partial(
            apply_filter,
            **{name: parameter_grid[name][index] for name, index in zip(parameter_grid, grid_index, strict=True)},
        )

    grid_shape = [len(values) for values in parameter_grid.values()]
    grid_index = tuple((size - 1) // 2 for size in grid_shape)
    errors: dict[tuple[int, ...], float] = {}
    while True:
        ranges = (
            range(max(index - 1, 0), min(index + 2, size)) for index, size in zip(grid_index, grid_shape, strict=True)
        )
        unevaluated = [neighbour for neighbour in itertools.product(*ranges) if neighbour not in errors]
        if not unevaluated:
            return errors[grid_index], bind_parameters(grid_index)
        errors.update(
            zip(
                unevaluated,
                map_in_parallel(objective, [bind_parameters(neighbour) for neighbour in unevaluated]),
                strict=True,
            )
        )
        grid_index = min(errors, key=errors.__getitem__)
