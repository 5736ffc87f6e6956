"""Two synthetic atrophies of a real head. Neither shares code with the phantom or with a model.

Each is a stationary velocity field (3, slice, row, column), in voxels a healthy year, from a later scan to an earlier.
"""

import numpy as np
from scipy import ndimage

from data_tools.anatomy.label_schema import get_labels
from data_tools.imaging.grid import Grid

RATE_FACTORS = {"CN": 1.0, "MCI": 1.8, "AD": 3.0}
RATE_FACTOR_SD = 0.25
# A structure, its Gaussian sigma in voxels, and its amplitude for one healthy year.
_POTENTIAL_TERMS = (("lateral_ventricle", 3.0, 0.55), ("csf", 1.5, 0.08), ("hippocampus", 2.0, -0.1))
# A structure, its Gaussian sigma in mm along the x, y and z axes, and its yearly expansion rate.
_FOCI = (("lateral_ventricle", (14, 32, 16), 0.02), ("hippocampus", (8, 16, 8), -0.006))
_INFERIOR_SHIFT_MM = 0.04
_BOUNDARY_TAPER_MM = 6


def build_gradient_velocity(labels: np.ndarray, grid: Grid) -> np.ndarray:
    """Build the gradient of the smoothed labels. The segmenter was trained, and `fast` tuned, on similar fields."""
    potential = sum(
        amplitude * ndimage.gaussian_filter(np.float32(np.isin(labels, get_labels(structure))), sigma)
        for structure, sigma, amplitude in _POTENTIAL_TERMS
    )
    return np.stack(np.gradient(potential)) * ndimage.gaussian_filter(np.float32(labels > 0), 1)


def build_focal_velocity(labels: np.ndarray, grid: Grid) -> np.ndarray:
    """Build a Gaussian expansion or contraction about each structure's centroid, plus a small inferior shift.

    It follows no tissue boundary, and has a curl. Nothing in dani was trained or tuned on it: keep it for scoring.
    """
    to_mm = grid.affine[:3, :3]
    points_mm = np.tensordot(to_mm, np.indices(labels.shape), 1)
    velocity_mm = np.zeros_like(points_mm)
    velocity_mm[2] = -_INFERIOR_SHIFT_MM
    for structure, sigma_mm, expansion_rate in _FOCI:
        # The first two labels are the left and the right. Subregions, such as the temporal horns, follow.
        for label in get_labels(structure)[:2]:
            offset = points_mm - points_mm[:, labels == label].mean(axis=1)[:, None, None, None]
            squared_distance = np.square(offset / np.reshape(sigma_mm, (3, 1, 1, 1))).sum(axis=0)
            velocity_mm += expansion_rate * offset * np.exp(-squared_distance / 2)
    depth_mm = ndimage.distance_transform_edt(labels > 0, grid.voxel_mm)
    return -np.tensordot(np.linalg.inv(to_mm), velocity_mm, 1) * np.tanh(depth_mm / _BOUNDARY_TAPER_MM)


def integrate_points(points: np.ndarray, velocity: np.ndarray, years: float) -> np.ndarray:
    """Map `points` (3, n), in voxels, `years` healthy years back, by two forward Euler steps."""
    for _ in range(2):
        points = points + years / 2 * np.stack(
            [ndimage.map_coordinates(component, points, order=1) for component in velocity]
        )
    return points


def sample_visit_years(rng: np.random.Generator) -> tuple[float, float, float]:
    return 0.0, round(rng.uniform(2, 3), 2), round(rng.uniform(4, 6), 2)
