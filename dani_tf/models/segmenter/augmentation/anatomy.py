"""Augmentations of a patch's anatomy: pose and scale, atrophy within a fixed skull, and lesions."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from dani_tf.models.segmenter.augmentation.heads import DISPLACEMENT_GRID_FACTOR, LabelledHead
from dani_tf.models.segmenter.augmentation.patch import (
    PATCH_SHAPE,
    PATCH_SIZE,
    Patch,
    blend_images,
    compute_muse_mask,
    draw_bias_field,
    draw_smooth_noise,
    smooth_patch,
)
from data_tools.anatomy.clustering import CSF
from data_tools.imaging.acquisition import add_noise
from data_tools.imaging.grid import Grid, transform_points
from data_tools.imaging.resampling import interpolate_voxels, upsample_lattice

# In the training heads, whose white matter is at 1.
_CSF_INTENSITY = 0.33
_PATCH_COORDINATES = np.indices(PATCH_SHAPE, np.float32)
# The displacement is the gradient of a sum of smoothed masks: (structure, sigma in voxels, range of the amplitude).
_POTENTIAL_TERMS = (
    ("lateral_ventricle", 1.5, (-4.0, 4.0)),
    ("temporal_horn", 1.5, (-4.0, 18.0)),
    ("third_ventricle", 1.5, (-2.0, 4.0)),
    ("hippocampus", 1.7, (-5.0, 1.5)),
    ("cerebral_white_matter", 1.1, (-1.5, 1.5)),
    ("thalamus", 2.0, (-4.0, 2.0)),
    ("amygdala", 1.7, (-4.0, 1.5)),
    ("putamen", 1.7, (-3.0, 2.0)),
)
_MAX_SURFACE_AMPLITUDE = 3.0


@dataclass(frozen=True)
class PatchSampler:
    """A patch's pose in a `head`: `to_head` is the 4x4 affine from its voxels to the head's."""

    head: LabelledHead
    to_head: np.ndarray
    is_translation: bool

    @classmethod
    def draw_pose(cls, head: LabelledHead, rng: np.random.Generator) -> Self:
        """Draw either a translation by whole voxels, which needs no interpolation, or a general affine."""
        centre_mm = rng.uniform([-45, -75, -45], [45, 45, 55])
        centre = np.linalg.solve(head.grid.affine, [*centre_mm, 1])[:3]
        is_translation = rng.random() < 0.45
        linear = np.eye(3)
        if not is_translation:
            rotation = Rotation.from_rotvec(rng.normal(0, [7, 7, 12]) * rng.choice([1, 1, 2]), degrees=True)
            linear = rotation.as_matrix() * rng.lognormal(0, 0.04, 3) * rng.lognormal(-0.03, 0.06)
        return cls(head, from_matvec(linear, np.round(centre - linear @ PATCH_SHAPE / 2)), is_translation)

    @property
    def grid(self) -> Grid:
        return Grid(PATCH_SHAPE, self.head.grid.affine @ self.to_head)

    def convert_to_head_coordinates(self, coordinates: np.ndarray) -> np.ndarray:
        """Convert the patch's voxel `coordinates` (3, ...) to the head's."""
        return transform_points(self.to_head, coordinates.reshape(3, -1)).reshape(coordinates.shape)

    def sample_patch(self, image: np.ndarray | None = None, labels: np.ndarray | None = None) -> Patch:
        """Sample a variant of the head. `image` and `labels` default to the head's own."""
        coordinates = self.convert_to_head_coordinates(_PATCH_COORDINATES)
        order = 0 if self.is_translation else 1
        return Patch(
            interpolate_voxels(self.head.image if image is None else image, coordinates, order=order),
            interpolate_voxels(self.head.labels if labels is None else labels, coordinates, order=0),
        )


def apply_atrophy(sampler: PatchSampler, before: Patch, rng: np.random.Generator) -> Patch:
    """Widen the sulci of `before`, the unmodified patch of `sampler`, and resize each of several structures."""
    head = sampler.head
    enlargement = _draw_ventricle_displacement(sampler, rng) if rng.random() < 0.35 else np.float32(0)
    labels = interpolate_voxels(
        head.labels, sampler.convert_to_head_coordinates(_PATCH_COORDINATES) + enlargement, order=0
    )
    surface = smooth_patch(compute_muse_mask(labels, "csf", "background"), 1.2)
    potential = rng.random() ** 1.5 * _MAX_SURFACE_AMPLITUDE * surface
    for structure, sigma, amplitudes in _POTENTIAL_TERMS:
        potential += rng.random() * rng.uniform(*amplitudes) * smooth_patch(compute_muse_mask(labels, structure), sigma)
    sources = sampler.convert_to_head_coordinates(_PATCH_COORDINATES + np.stack(np.gradient(potential))) + enlargement
    # At the head's voxel centres, nearest-neighbour sampling would ignore shifts under half a voxel, and the network
    # would learn to ignore small changes. Stochastic rounding is unbiased.
    jitter = rng.random(sources.shape, np.float32) - np.float32(0.5) if sampler.is_translation else 0
    labels = interpolate_voxels(head.labels, sources + jitter, order=0)

    # Only the intracranial voxels move, and CSF fills the vacated volume.
    csf_intensity = np.float32(_CSF_INTENSITY * rng.uniform(0.75, 1.1))
    warped = interpolate_voxels(np.where(head.labels > 0, head.image, csf_intensity), sources)
    intracranial = before.labels > 0
    image = np.where(intracranial, warped, before.image)
    labels = np.where(intracranial, np.maximum(labels, CSF), 0).astype(np.uint8)

    # Warping magnifies the blurred wall of a small ventricle, but a large ventricle has a sharp wall and uniform CSF.
    if np.ndim(enlargement) and rng.random() < 0.75:
        ventricle = smooth_patch(compute_muse_mask(labels, "lateral_ventricle"), 0.7)
        csf = _CSF_INTENSITY + 0.025 * rng.standard_normal(PATCH_SHAPE, np.float32)
        image = blend_images(image, csf, np.clip(3 * ventricle - 1.4, 0, 1))
    return Patch(image, labels)


def _draw_ventricle_displacement(sampler: PatchSampler, rng: np.random.Generator) -> np.ndarray:
    """Sample one of the head's `ventricle_displacements` on the patch, by way of a lattice of half its resolution."""
    displacements = sampler.head.ventricle_displacements
    displacement = displacements[rng.integers(len(displacements))].astype(np.float32)
    knot_count = PATCH_SIZE // 2
    knots = np.indices((knot_count,) * 3, np.float32) * (PATCH_SIZE - 1) / (knot_count - 1)
    lattice = interpolate_voxels(displacement, sampler.convert_to_head_coordinates(knots) / DISPLACEMENT_GRID_FACTOR)
    return upsample_lattice(lattice, PATCH_SHAPE)


def add_cavity(patch: Patch, rng: np.random.Generator) -> Patch:
    """Simulate a chronic infarct or a resection: an irregular ellipsoid with the intensity and label of CSF."""
    tissue_indices = np.argwhere(patch.tissue_mask)
    if not len(tissue_indices):
        return patch
    centre = np.reshape(rng.choice(tissue_indices), (3, 1, 1, 1))
    radii = rng.uniform(4, 19) * rng.lognormal(0, 0.25, (3, 1, 1, 1))
    distance = np.linalg.norm((_PATCH_COORDINATES - centre) / radii, axis=0)
    cavity = distance + rng.uniform(0, 0.2) * draw_smooth_noise(7, rng) < 1
    ventricles = patch.compute_mask("ventricle")
    periventricular = smooth_patch(ventricles, 1.3) > rng.choice([0.03, 0.1, 0.3])
    cavity &= (patch.labels > 0) & ~periventricular & ~ventricles
    csf = _CSF_INTENSITY * rng.uniform(0.85, 1.6) * draw_bias_field(0.1, 2, rng)
    csf = add_noise(csf, rng.uniform(0, 0.03), rng, rician=False)
    image = blend_images(patch.image, csf, smooth_patch(cavity, rng.uniform(0.3, 0.7)))
    return Patch(image, np.where(cavity, np.uint8(CSF), patch.labels))


def add_white_matter_lesions(patch: Patch, rng: np.random.Generator) -> Patch:
    """Simulate the hypointensities of small-vessel disease and multiple sclerosis. They keep white matter's label."""
    white_matter, ventricles = patch.compute_mask("cerebral_white_matter"), patch.compute_mask("lateral_ventricle")
    deep_white_matter = np.clip(5 * smooth_patch(white_matter | ventricles, 1.3) - 4, 0, 1) * white_matter
    propensity = draw_smooth_noise(int(rng.integers(8, 20)), rng) + 8 * smooth_patch(ventricles, 3)
    lesions = np.clip(propensity - rng.uniform(0.8, 2.2), 0, 1) * deep_white_matter
    return Patch(patch.image * (1 - rng.uniform(0.15, 0.45) * lesions), patch.labels)
