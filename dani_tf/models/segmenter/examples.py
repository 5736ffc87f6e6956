"""Training examples for the segmenter. Each is an augmented pair of patches."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dani_tf.models.segmenter.augmentation.acquisition import augment_acquisition
from dani_tf.models.segmenter.augmentation.anatomy import (
    PatchSampler,
    add_cavity,
    add_white_matter_lesions,
    apply_atrophy,
)
from dani_tf.models.segmenter.augmentation.heads import LabelledHead
from dani_tf.models.segmenter.augmentation.patch import PATCH_SHAPE, PATCH_SIZE, Patch, draw_bias_field
from dani_tf.models.segmenter.inputs import TissueContrast, sample_atlas_prior, scale_network_input
from dani_tf.training.input_pipeline import Example
from data_tools.anatomy.label_schema import (
    CANONICAL_BY_LABEL,
    LABEL_COUNT,
    MIDLINE_LABELS,
    SIDE_BY_LABEL,
    STRUCTURE_BY_LABEL,
)
from data_tools.imaging.grid import Grid

# Of an atrophy pair, a rescan pair and an intensity-remapping pair.
_PAIR_PROBABILITIES = (0.4, 0.4, 0.2)
# That the atrophy comes from the deformation solver, and not from `apply_atrophy`.
_SOLVER_PROBABILITY = 0.8
# That a patch gets no acquisition augmentation.
_UNAUGMENTED_PROBABILITY = 0.3
_MAX_REGISTRATION_SCALE_ERROR = 0.025
_SECOND_PASS_PROBABILITY = 0.85
# -1 on the left, 1 on the right, and 0 for a midline label.
_SIGN_BY_LABEL = np.where(np.isin(np.arange(LABEL_COUNT), MIDLINE_LABELS), 0, 2 * SIDE_BY_LABEL.astype(np.float32) - 1)


def generate_example(heads: Sequence[LabelledHead], index: int, rng: np.random.Generator) -> Example:
    """Generate two patches from one position in `heads[index]`, which differ by atrophy or by their acquisition.

    The entry `whole_head` is 1 if both show the skull.
    """
    sampler = PatchSampler.draw_pose(heads[index], rng)
    draw_pair = (_draw_atrophy_pair, _draw_rescan_pair, _draw_remapped_pair)[rng.choice(3, p=_PAIR_PROBABILITIES)]
    patches, whole_head = draw_pair(sampler, rng)
    mirror = rng.random() < 0.5
    # Registration follows the brain's surface, so it scales up a head after atrophy.
    scale = 1 + rng.uniform(0, _MAX_REGISTRATION_SCALE_ERROR) * (draw_pair is _draw_atrophy_pair)
    grids = sampler.grid, sampler.grid.apply_transform(np.diag([scale, scale, scale, 1]))
    pair = [_build_tensors(patch, grid, rng, mirror=mirror) for patch, grid in zip(patches, grids, strict=True)]
    stacked = {name: np.stack([tensors[name] for tensors in pair]) for name in pair[0]}
    return stacked | {"whole_head": np.float32(whole_head)}


def _draw_atrophy_pair(sampler: PatchSampler, rng: np.random.Generator) -> tuple[list[Patch], bool]:
    """Draw patches before and after atrophy. In most pairs, both have the same acquisition."""
    before = sampler.sample_patch()
    if rng.random() < _SOLVER_PROBABILITY:
        variants = sampler.head.atrophy_variants
        after = sampler.sample_patch(*variants[rng.integers(len(variants))])
    else:
        after = apply_atrophy(sampler, before, rng)
    whole_head = rng.random() < 0.85
    seed = rng.integers(2**32)
    generators = [np.random.default_rng(seed), np.random.default_rng(seed + (rng.random() < 0.2))]
    patches = [before, after]
    if rng.random() >= _UNAUGMENTED_PROBABILITY:
        patches = [augment_acquisition(p, g, whole_head=whole_head) for p, g in zip(patches, generators, strict=True)]
    return list(map(_simulate_preprocessing, patches, generators, strict=True)), whole_head


def _draw_rescan_pair(sampler: PatchSampler, rng: np.random.Generator) -> tuple[list[Patch], bool]:
    """Draw two acquisitions of one anatomy, which may have atrophy and lesions."""
    patch = sampler.sample_patch()
    if rng.random() < (0.15 if sampler.is_translation else 0.45):
        patch = apply_atrophy(sampler, patch, rng)
    if rng.random() < 0.15:
        patch = add_white_matter_lesions(patch, rng)
    if rng.random() < 0.15:
        patch = add_cavity(patch, rng)
    first = patch if rng.random() < _UNAUGMENTED_PROBABILITY else augment_acquisition(patch, rng, whole_head=False)
    second = augment_acquisition(patch, rng, whole_head=False)
    return [_simulate_preprocessing(first, rng), _simulate_preprocessing(second, rng)], False


def _draw_remapped_pair(sampler: PatchSampler, rng: np.random.Generator) -> tuple[list[Patch], bool]:
    """Draw one acquisition, before and after a non-linear remapping of its intensities."""
    images = sampler.head.remapped_images
    remapped = sampler.sample_patch(images[rng.integers(len(images))])
    return [_simulate_preprocessing(sampler.sample_patch(), rng), remapped], True


def _simulate_preprocessing(patch: Patch, rng: np.random.Generator) -> Patch:
    """Simulate the input of inference's second pass (standardised, with small errors) or its first (only scaled)."""
    if rng.random() < _SECOND_PASS_PROBABILITY:
        image = patch.image * draw_bias_field(rng.uniform(0, 0.03), 3, rng)
        contrast = TissueContrast.from_labels(image, CANONICAL_BY_LABEL.take(patch.labels))
        return replace(patch, image=contrast.standardise_image(image) * rng.lognormal(0, 0.015))
    return replace(patch, image=patch.image * draw_bias_field(rng.uniform(0, 0.2), 2, rng) * rng.lognormal(0, 0.08))


def _build_tensors(patch: Patch, grid: Grid, rng: np.random.Generator, *, mirror: bool) -> Example:
    """Return the network's inputs and targets for a `patch` on `grid`, in template space."""
    image, labels = patch.image, patch.labels
    # The registration error is heavy-tailed, because it is largest for atypical heads.
    registration_error = np.eye(4)
    registration_error[:3] += rng.normal(0, [0.012, 0.012, 0.012, 1.0], (3, 4)) * rng.choice([0.5, 1, 1, 1, 2.5])
    side = _SIGN_BY_LABEL.take(labels)
    if mirror:
        flip = np.diag([1.0, 1, -1, 1])
        flip[2, 3] = PATCH_SIZE - 1
        grid = Grid(PATCH_SHAPE, np.diag([-1.0, 1, 1, 1]) @ grid.affine @ flip)
        image, labels, side = image[:, :, ::-1], labels[:, :, ::-1], -side[:, :, ::-1]
    return {
        "image": np.asarray(scale_network_input(image), np.float32),
        "prior": sample_atlas_prior(grid.apply_transform(registration_error)),
        "structure": STRUCTURE_BY_LABEL.take(labels).astype(np.int32),
        "side": side,
    }
