"""The base anatomy of every phantom: the ICBM152 brain in a synthetic skull, and the velocity fields of its atrophy."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import ndimage

from data_tools.anatomy.atlas import ATLAS_GRID, ATLAS_STRUCTURE_COUNT, read_atlas
from data_tools.anatomy.label_schema import (
    PARENT_BY_STRUCTURE,
    PARENT_STRUCTURE_COUNT,
    STRUCTURE_LABELS,
    STRUCTURES,
    compute_label_mask,
)
from data_tools.anatomy.template import ICBM_GRID, read_template
from data_tools.imaging.grid import Grid, build_isotropic_grid
from data_tools.imaging.image import Image
from data_tools.imaging.resampling import resample_image
from data_tools.imaging.transforms import VelocityField, solve_poisson_equation

ATROPHY_PROCESSES = ("ventricles", "cortex", "hippocampus")
_CSF_INTENSITY = 0.25
# The intensity by distance in mm from the brain: CSF, bone, scalp and air.
_EXTRACEREBRAL_PROFILE = ([2.5, 3.5, 7, 9, 12, 15], [_CSF_INTENSITY, 0.1, 0.12, 1.1, 0.8, 0])
# The index of each tissue among the template's probability maps: CSF, grey matter and white matter.
_CLASS_BY_TISSUE = {"csf": 0, "ventricle": 0, "cortex": 1, "grey": 1, "white": 2, "other": 2}
# The probability maps show these as mixtures of grey and white matter, so either class may belong to them.
_MIXED_STRUCTURES = ("thalamus", "pallidum", "putamen", "brainstem")


@dataclass(frozen=True)
class BaseAnatomy:
    """A labelled head, and one stationary velocity field for each of `ATROPHY_PROCESSES`.

    Attributes:
        image: On `grid`, with white matter near 1.
        labels: On `grid`.
        velocities: (process, 3, slice, row, column), in voxels of `velocity_grid`. Integrating one for a time t changes
            the log volume of the ventricles by about t, or that of a tissue by about -t.
    """

    image: np.ndarray
    labels: np.ndarray
    grid: Grid
    velocities: np.ndarray
    velocity_grid: Grid

    def combine_velocities(self, integration_times: np.ndarray) -> VelocityField:
        """Return the sum of the velocity fields, weighted by their `integration_times` (process,)."""
        return VelocityField(np.tensordot(np.float32(integration_times), self.velocities, 1), self.velocity_grid)


@cache
def build_base_anatomy() -> BaseAnatomy:
    grid = Grid.create_axial((196, 228, 196), voxel_mm=1.0, centre_mm=(0.5, -17.5, 8.5))
    coarse_grid = build_isotropic_grid(grid, 2.0)
    t1, grey, white = (_resample_voxels(read_template(kind) / 255, ICBM_GRID, grid) for kind in ("t1", "gm", "wm"))
    brain = t1 > 0
    coarse_distance_mm = ndimage.distance_transform_edt(_resample_voxels(brain, grid, coarse_grid) < 0.5, sampling=2)
    distance_mm = _resample_voxels(ndimage.gaussian_filter(np.float32(coarse_distance_mm), 1.2), coarse_grid, grid)
    distance_mm[[0, -1]] = distance_mm[:, [0, -1]] = distance_mm[:, :, [0, -1]] = 99
    labels = _assign_labels(np.stack([1 - grey - white, grey, white]) * brain, brain | (distance_mm < 2.5), grid)

    # The template is an average, so a gamma and an unsharp mask restore an individual's contrast and sharpness.
    tissue = (t1 / np.median(t1[white > 0.9])) ** 1.4
    tissue = np.maximum(tissue + 1.2 * (tissue - ndimage.gaussian_filter(tissue, 1.5)) * (grey + white), _CSF_INTENSITY)
    image = np.where(labels > 0, np.minimum(tissue, 1.1), np.interp(distance_mm, *_EXTRACEREBRAL_PROFILE))
    image = ndimage.gaussian_filter(image.astype(np.float32), 0.5)

    def compute_fraction(*kinds: str) -> np.ndarray:
        return _resample_voxels(compute_label_mask(labels, *kinds), grid, coarse_grid)

    def solve_velocity(source_kinds: tuple[str, ...], sink: np.ndarray, sigma_voxels: float) -> np.ndarray:
        """Return the curl-free velocity whose divergence is 1 in the source, balanced by the `sink` fraction nearby."""
        source = compute_fraction(*source_kinds)
        sink_density = ndimage.gaussian_filter(sink, sigma_voxels, truncate=2.5) + 1e-3
        divergence = source - sink * ndimage.gaussian_filter(source / sink_density, sigma_voxels, truncate=2.5)
        return solve_poisson_equation(Image(divergence, coarse_grid), smoothing_variance=0.25).vectors

    velocities = [
        solve_velocity(("lateral_ventricle", "third_ventricle"), compute_fraction("white", "grey"), 12),
        -solve_velocity(("cortex",), compute_fraction("csf") + 0.02 * compute_fraction("white"), 2.5),
        -solve_velocity(("hippocampus", "amygdala"), compute_fraction("csf", "ventricle") + 0.02, 2.5),
    ]
    skull_taper = np.clip((4 - coarse_distance_mm) / 3, 0, 1)
    return BaseAnatomy(image, labels, grid, np.asarray(np.stack(velocities) * skull_taper, np.float32), coarse_grid)


def _resample_voxels(values: np.ndarray | np.floating, source: Grid, target: Grid) -> np.ndarray:
    return resample_image(Image(np.asarray(values, np.float32), source), target, antialias=True).voxels


def _assign_labels(probabilities: np.ndarray, mask: np.ndarray, grid: Grid) -> np.ndarray:
    """Label each voxel of `mask` with the atlas's most probable structure of its class in `probabilities` (3, ...)."""
    classes = probabilities.argmax(axis=0)[mask]

    def sample_prior(index: int) -> np.ndarray:
        smoothed = ndimage.gaussian_filter(np.float32(read_atlas()[..., index]), 0.8)
        return _resample_voxels(smoothed, ATLAS_GRID, grid)[mask]

    best_prior = np.zeros(classes.shape, np.float32)
    structure_indices = np.ones(classes.shape, int)
    for index, structure in enumerate(STRUCTURES[1:PARENT_STRUCTURE_COUNT], 1):
        is_mixed = structure.name in _MIXED_STRUCTURES
        prior = sample_prior(index) * ((classes == _CLASS_BY_TISSUE[structure.tissue]) | ((classes > 0) & is_mixed))
        structure_indices[prior > best_prior] = index
        best_prior = np.maximum(best_prior, prior)
    # A parent's prior includes its substructures', so a substructure takes the voxels where it is over half of that.
    for index in range(PARENT_STRUCTURE_COUNT, ATLAS_STRUCTURE_COUNT):
        is_parent = structure_indices == PARENT_BY_STRUCTURE[index]
        structure_indices[is_parent & (sample_prior(index) > best_prior / 2)] = index
    labels = np.zeros(grid.shape, np.uint8)
    labels[mask] = STRUCTURE_LABELS[structure_indices, (np.nonzero(mask)[2] >= grid.shape[2] / 2).astype(int)]
    return labels
