"""A training head, with the augmentations that need the whole volume and are therefore precomputed."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from dani_tf.deformation.deformable_scan import DeformableScan
from dani_tf.deformation.partial_volume import build_ageing_csf_matrix
from dani_tf.deformation.solver import FORECAST_TOLERANCE
from dani_tf.models.segmenter.augmentation.patch import compute_muse_mask
from dani_tf.models.segmenter.inputs import VOXEL_MM, TissueContrast, estimate_white_matter_field
from data_tools.anatomy.csf import OUTER_CSF, label_sulcal_csf
from data_tools.anatomy.label_schema import CANONICAL_BY_LABEL, LABEL_COUNT, STRUCTURES, compute_label_mask, get_labels
from data_tools.imaging.grid import Grid, build_isotropic_grid
from data_tools.imaging.image import Image, Scan
from data_tools.imaging.resampling import interpolate_voxels, resample_image
from data_tools.imaging.transforms import DisplacementField, VelocityField, integrate_velocity, solve_poisson_equation

# The ventricle displacements are on a grid this many times coarser than the head's.
DISPLACEMENT_GRID_FACTOR = 2
_MAX_VENTRICLES_ML = 270
_DIVERGENCE_PER_STEP = 0.3
_ATROPHY_VARIANT_COUNT = 2
# For each remapped image, whether it is the input of inference's second pass.
_REMAPPED_IS_SECOND_PASS = (True, True, True, True, False)
# The largest log volume change of each tissue or structure. A later entry overrides an earlier one.
_MAX_LOG_CHANGES = {
    "cortex": -0.14,
    "grey": -0.16,
    "white": -0.16,
    "other": -0.06,
    "ventricle": 0.7,
    "sulcal_csf": 0.45,
    "temporal_horn": 0.9,
    "hippocampus": -0.3,
    "amygdala": -0.3,
    "entorhinal_cortex": -0.3,
}


@dataclass(frozen=True)
class LabelledHead:
    """A 2 mm head and its MUSE labels.

    Attributes:
        image: Bias-corrected, with white matter at 1.
        labels: On the same grid.
        grid: That grid, in template space.
        remapped_images: Images after a non-linear remapping of the intensities.
        atrophy_variants: (image, labels) after simulated atrophy.
        ventricle_displacements: From `generate_ventricle_displacements`.
    """

    image: np.ndarray
    labels: np.ndarray
    grid: Grid
    remapped_images: list[np.ndarray]
    atrophy_variants: list[tuple[np.ndarray, np.ndarray]]
    ventricle_displacements: list[np.ndarray]

    @classmethod
    def from_labels(cls, signal: np.ndarray, labels: np.ndarray, grid: Grid, rng: np.random.Generator) -> Self:
        canonical_labels = CANONICAL_BY_LABEL[labels]
        image = np.asarray(signal / estimate_white_matter_field(signal, canonical_labels), np.float32)
        remapped = [_remap_intensities(signal, canonical_labels, rng, standardise=x) for x in _REMAPPED_IS_SECOND_PASS]
        variants = [_simulate_atrophy(Image(image, grid), labels, rng) for _ in range(_ATROPHY_VARIANT_COUNT)]
        return cls(image, labels, grid, remapped, variants, generate_ventricle_displacements(labels))


def _remap_intensities(
    signal: np.ndarray, labels: np.ndarray, rng: np.random.Generator, *, standardise: bool
) -> np.ndarray:
    """Remap the uncorrected `signal` piecewise linearly and, with `standardise`, correct its bias field and contrast.

    The centre of the bias field may lose all contrast, and a patch cannot show the effect of that on the corrections.
    """
    csf, grey, white = (
        np.median(signal[compute_label_mask(labels, kind)]) for kind in ("ventricle", "cortex", "white")
    )
    new_grey = rng.triangular(0.74, 0.9, 0.95)
    new_csf = new_grey * rng.uniform(0.28, 0.6)
    minimum = new_csf if rng.random() < 0.75 else 0
    maximum = 1 if rng.random() < 0.8 else 2 - new_grey
    remapped = np.interp(signal, [0, csf, grey, white, 1.4 * white], [minimum, new_csf, new_grey, 1, maximum])
    image = np.where(labels > 0, remapped, signal / white) if rng.random() < 0.75 else remapped
    if rng.random() < 0.3:
        image = np.abs(image + rng.normal(0, rng.uniform(0, 0.025), image.shape))
    image = np.asarray(image, np.float32)
    if not standardise:
        return image
    image /= estimate_white_matter_field(image, labels)
    contrast = TissueContrast.from_labels(image, labels)
    # In inference, the contrast is estimated from the first pass's labels, which have errors.
    grey_ratio = contrast.grey_ratio + (1 - contrast.grey_ratio) * rng.normal(0, 0.08)
    return TissueContrast(contrast.white_intensity, grey_ratio).standardise_image(image)


def _simulate_atrophy(image: Image, labels: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the voxels of `image` and its MUSE `labels` after random atrophy, from the solver that `simulate` uses."""
    voxel_mm = image.grid.voxel_mm
    csf_matrix = build_ageing_csf_matrix(voxel_mm) if rng.random() < 0.6 else None
    solver_labels = label_sulcal_csf(CANONICAL_BY_LABEL[labels], voxel_mm)
    deformable = DeformableScan(Scan.from_image("a training head", image), solver_labels, csf_matrix)
    log_changes = _draw_log_changes(rng)
    while not (deformation := deformable.solve_deformation(log_changes, FORECAST_TOLERANCE)).converged:
        log_changes /= 2
    mask = deformable.mask
    new_voxels, new_labels = image.voxels.copy(), labels.copy()
    new_voxels[mask] += deformation.compute_intensity_change()
    displacement = DisplacementField.from_masked(deformation.compute_displacement(), mask, image.grid)
    # Sampling the labels at voxel centres would ignore shifts under half a voxel. A uniform jitter is unbiased.
    coordinates = np.array(np.nonzero(mask)) + rng.uniform(-0.5, 0.5, (3, np.count_nonzero(mask)))
    warped_labels = interpolate_voxels(labels, displacement.transform_coordinates(coordinates), order=0)
    new_labels[mask] = np.maximum(warped_labels, OUTER_CSF)
    return new_voxels, new_labels


def _draw_log_changes(rng: np.random.Generator) -> np.ndarray:
    """Draw log volume changes (256,) that vary by structure, so that the network cannot infer one from another."""
    log_changes = np.zeros(LABEL_COUNT)
    for kind, maximum in _MAX_LOG_CHANGES.items():
        log_changes[list(get_labels(kind))] = maximum * rng.uniform(0.1, 1)
    for structure in STRUCTURES:
        log_changes[[structure.left, structure.right]] *= rng.uniform(0.6, 1.4)
    return log_changes


def generate_ventricle_displacements(labels: np.ndarray) -> list[np.ndarray]:
    """Integrate a curl-free flow that expands the ventricles of 2 mm MUSE `labels` and compresses the other tissue.

    Returns:
        After each Euler step, the float16 displacement (3, slice, row, column) from each voxel to its source. It is in
        voxels of `labels`, on a grid that is `DISPLACEMENT_GRID_FACTOR` times coarser.
    """
    grid = Grid(labels.shape, np.diag([VOXEL_MM, VOXEL_MM, VOXEL_MM, 1]))
    coarse = build_isotropic_grid(grid, VOXEL_MM * DISPLACEMENT_GRID_FACTOR)
    masks = np.array([compute_muse_mask(labels, "lateral_ventricle", "third_ventricle"), labels > 0], np.float32)
    initial_ventricles, intracranial = resample_image(Image(masks, grid), coarse, antialias=True).voxels
    # The velocity falls to 0 at the skull.
    taper = np.clip(ndimage.distance_transform_edt(intracranial > 0.5) / 2.5, 0, 1)

    sources = identity = np.indices(coarse.shape, np.float32)
    ventricles = initial_ventricles
    displacements: list[np.ndarray] = []
    while ventricles.sum() * coarse.voxel_ml < _MAX_VENTRICLES_ML and len(displacements) < 20:
        complement = np.maximum(intracranial - ventricles, 0)
        divergence = _DIVERGENCE_PER_STEP * (ventricles - complement * ventricles.sum() / complement.sum())
        velocity = VelocityField(solve_poisson_equation(Image(divergence, coarse), 0.5).vectors * taper, coarse)
        sources = interpolate_voxels(sources, integrate_velocity(velocity, 1), mode="nearest")
        ventricles = interpolate_voxels(initial_ventricles, sources)
        displacements.append(np.asarray(DISPLACEMENT_GRID_FACTOR * (sources - identity), np.float16))
    return displacements
