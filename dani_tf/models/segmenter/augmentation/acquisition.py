"""Augmentations of the scanner, the protocol and the preprocessing. Each step returns a patch's new image."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from dani_tf.models.segmenter.augmentation.patch import (
    PATCH_SHAPE,
    PATCH_SIZE,
    Patch,
    blend_images,
    draw_bias_field,
    draw_smooth_noise,
    smooth_patch,
)
from data_tools.anatomy.label_schema import STRUCTURE_BY_LABEL, STRUCTURES
from data_tools.imaging.acquisition import add_noise
from data_tools.imaging.filters import apply_separable_matrices
from data_tools.imaging.resampling import build_tent_matrix

# The intensities of CSF, of the darker cortex and of white matter in the training heads.
_TISSUE_INTENSITIES = (0.36, 0.72, 1.0)
_IS_GREY = np.array([structure.tissue in ("cortex", "grey") for structure in STRUCTURES])


def augment_acquisition(patch: Patch, rng: np.random.Generator, *, whole_head: bool) -> Patch:
    """Apply a random subset of the steps, in their physical order. `whole_head` excludes stripping and truncation."""
    for apply_step, probability in (
        (_vary_contrast, 0.7),
        (_add_contrast_agent, 0.13),
        (_vary_sharpness, 0.55),
        (_simulate_thick_slices, 0.2),
        (_add_magnitude_noise, 0.7),
        (_add_intensity_offset, 0.16),
        (_add_mp2rage_background, 0.03),
        (_strip_skull, 0 if whole_head else 0.42),
        (_truncate_field_of_view, 0 if whole_head else 0.1),
    ):
        if rng.random() < probability:
            patch = replace(patch, image=np.asarray(apply_step(patch, rng), np.float32))
    return replace(patch, image=np.maximum(patch.image, 0))


def _vary_contrast(patch: Patch, rng: np.random.Generator) -> np.ndarray:
    """Remap the intensities piecewise linearly, with separate maps for the brain and the extracranial tissue."""
    grey = rng.uniform(0.75, 0.93) if rng.random() < 0.3 else rng.uniform(0.5, 0.78)
    csf = grey * rng.uniform(0.1, 0.65)
    # Some preprocessing tools flatten white matter, and some sequences saturate it.
    maximum = 1 + (1 - grey) * (0 if rng.random() < 0.3 else rng.uniform(0.5, 1.2))
    minimum = csf * (rng.random() if rng.random() < 0.3 else 0)
    # A remapping after the bias field makes the contrast vary spatially.
    bias = draw_bias_field(rng.choice([0, 0.09]) * rng.random(), 3, rng)
    brain = np.interp(patch.image * bias, [0, *_TISSUE_INTENSITIES, 1.3], [minimum, csf, grey, 1, maximum])
    gains = np.where(_IS_GREY, rng.lognormal(0, 0.1 * (1 - grey), len(STRUCTURES)), 1)
    brain *= smooth_patch(gains.take(STRUCTURE_BY_LABEL.take(patch.labels)), 0.8)

    extracranial = patch.image
    if rng.random() < 0.7:
        extracranial = np.interp(extracranial, [0, *_TISSUE_INTENSITIES, 3], [0, csf, grey, 1, rng.uniform(2, 5)])
    extracranial = extracranial * rng.lognormal(0, 0.25) * draw_bias_field(rng.uniform(0, 0.2), 5, rng)
    return blend_images(extracranial, brain, smooth_patch(patch.labels > 0, rng.uniform(0.2, 0.9)))


def _add_contrast_agent(patch: Patch, rng: np.random.Generator) -> np.ndarray:
    """Simulate gadolinium, which enhances the vessels, the dura and the choroid plexus, and slightly the cortex."""
    blobs = draw_smooth_noise(int(rng.integers(10, 36)), rng) > rng.uniform(0.7, 1.6)
    vessels = blobs & (patch.compute_mask("csf", "ventricle") if rng.random() < 0.5 else patch.compute_mask("csf"))
    # The zero sets of two random fields intersect in thin curves.
    curves = np.hypot(draw_smooth_noise(9, rng), draw_smooth_noise(9, rng)) < rng.uniform(0, 0.3)
    vessels |= curves & (smooth_patch(patch.compute_mask("csf", "background"), 1) > 0.1)
    if rng.random() < 0.5:
        vessels |= (patch.labels == 0) & (smooth_patch(patch.labels > 0, 1) > 0.15) & (draw_smooth_noise(5, rng) > 0.3)
    enhanced = patch.image * np.where(patch.compute_mask("cortex"), rng.uniform(1, 1.12), 1)
    return enhanced + rng.uniform(0.5, 1.8) * smooth_patch(vessels, rng.uniform(0.3, 0.55))


def _vary_sharpness(patch: Patch, rng: np.random.Generator) -> np.ndarray:
    """Apply an unsharp mask or an anisotropic Gaussian blur."""
    if rng.random() < 0.45:
        return patch.image + rng.uniform(0, 0.9) * (patch.image - smooth_patch(patch.image, 0.7))
    sigmas = np.full(3, rng.uniform(0.25, 0.55))
    sigmas[rng.integers(3)] = rng.uniform(0.3, 0.7)
    return smooth_patch(patch.image, sigmas)


def _simulate_thick_slices(patch: Patch, rng: np.random.Generator) -> np.ndarray:
    """Average slices of 3 to 7 mm along one axis, and interpolate them back to 2 mm as inference does."""
    thickness = rng.uniform(1.5, 3.5)
    indices = np.arange(PATCH_SIZE)
    centres = np.arange(-thickness * rng.random(), PATCH_SIZE + thickness, thickness)
    overlap = np.clip((thickness + 1) / 2 - np.abs(np.clip(centres, 0, PATCH_SIZE - 1)[:, None] - indices), 0, 1)
    interpolation = build_tent_matrix((indices - centres[0]) / thickness, len(centres))
    matrices = [np.eye(PATCH_SIZE)] * 3
    matrices[rng.choice([0, 0, 1, 2])] = interpolation @ (overlap / overlap.sum(axis=1, keepdims=True))
    return apply_separable_matrices(patch.image, matrices)


def _add_magnitude_noise(patch: Patch, rng: np.random.Generator) -> np.ndarray:
    """Approximate Rician noise: the imaginary channel is replaced by its RMS."""
    sigma = 0.08 * rng.random() ** 2
    return np.hypot(add_noise(patch.image, sigma, rng, rician=False), sigma)


def _add_intensity_offset(patch: Patch, rng: np.random.Generator) -> np.ndarray:
    """Add a constant, which background subtraction cannot remove once a scan is skull-stripped."""
    offset = rng.uniform(0, 0.35)
    return (patch.image + offset) / (1 + offset)


def _add_mp2rage_background(patch: Patch, rng: np.random.Generator) -> np.ndarray:
    """Fill air and bone with noise at the intensity of tissue, as in MP2RAGE's uniform image."""
    background = np.clip(1 - smooth_patch(patch.image, 0.6) / 0.15, 0, 1) * (patch.labels == 0)
    noise = np.clip(0.7 + 0.3 * rng.standard_normal(PATCH_SHAPE, np.float32), 0, 1.4)
    return blend_images(patch.image, noise, np.minimum(2 * background, 1))


def _strip_skull(patch: Patch, rng: np.random.Generator) -> np.ndarray:
    image = patch.image * _draw_brain_mask(patch, rng)
    if rng.random() < 0.3:
        # Spline resampling blurs the mask's edge and causes ringing. A sub-voxel shift leaves the labels unchanged.
        matrices = [
            ndimage.shift(np.eye(PATCH_SIZE), (shift, 0), mode="nearest") for shift in rng.uniform(-0.4, 0.4, 3)
        ]
        image = apply_separable_matrices(image, matrices)
    return image


def _draw_brain_mask(patch: Patch, rng: np.random.Generator) -> np.ndarray:
    """Draw a skull-stripping tool's mask: intracranial, tissue only as in SPM, or an irregular one between them."""
    quantile = rng.random()
    tissue = patch.tissue_mask
    if quantile < 0.22:
        return patch.labels > 0
    if quantile < 0.37:
        return tissue
    if quantile < 0.5:
        # SPM classifies by intensity, so it excludes the darkest cortex and includes the brightest CSF.
        low, high = (np.median(patch.image[mask]) if mask.any() else 0 for mask in (patch.compute_mask("csf"), tissue))
        return (patch.image > low + rng.uniform(0.15, 0.45) * (high - low)) & (smooth_patch(tissue, 0.8) > 0.3)
    brain = tissue | patch.compute_mask("ventricle")
    proximity = smooth_patch(brain if rng.random() < 0.6 else patch.labels > 0, 1.5)
    mask = brain | (proximity + 0.05 * draw_smooth_noise(5, rng) * (proximity > 0.02) > rng.uniform(0.15, 0.5))
    if rng.random() < 0.25:
        mask |= (smooth_patch(patch.labels > 0, 4) > 0.03) & (draw_smooth_noise(4, rng) > 0.9)
    return smooth_patch(mask, rng.uniform(0.1, 0.5))


def _truncate_field_of_view(patch: Patch, rng: np.random.Generator) -> np.ndarray:
    """Zero the image beyond a plane. The labels are kept, so that the network learns to predict the missing volume."""
    normal = rng.normal(0, rng.choice([0, 0.15]), 3)
    normal[rng.choice([0, 0, 1, 2])] = rng.choice([-1, 1])
    height = np.tensordot(normal, np.indices(PATCH_SHAPE) - PATCH_SIZE / 2, 1)
    return patch.image * np.clip(rng.uniform(4, 18) - height, 0, 1)
