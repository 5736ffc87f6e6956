"""A cubic patch of a labelled head, and the shared imaging operations with the parameters that patches use."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from data_tools.anatomy.label_schema import CANONICAL_BY_LABEL, build_label_lookup
from data_tools.imaging.acquisition import build_tent_basis, generate_bias_field, generate_smooth_noise
from data_tools.imaging.filters import smooth_image

PATCH_SIZE = 48
PATCH_SHAPE = (PATCH_SIZE, PATCH_SIZE, PATCH_SIZE)
_SMOOTH_BASIS = partial(build_tent_basis, width=1.5)

# The sampled kernel is non-negative, so a smoothed mask stays within [0, 1].
smooth_patch = partial(smooth_image, kernel="sampled", mode="nearest")
# These take (order, rng) and (magnitude, order, rng). The random field has an RMS of 1.
draw_smooth_noise = partial(generate_smooth_noise, PATCH_SHAPE, basis=_SMOOTH_BASIS, normalise=True)
draw_bias_field = partial(generate_bias_field, PATCH_SHAPE, basis=_SMOOTH_BASIS, normalise=True)


@dataclass(frozen=True)
class Patch:
    """An `image` with white matter near 1, and its MUSE `labels`. Both have `PATCH_SHAPE`, in voxels of 2 mm."""

    image: np.ndarray
    labels: np.ndarray

    def compute_mask(self, *kinds: str) -> np.ndarray:
        return compute_muse_mask(self.labels, *kinds)

    @property
    def tissue_mask(self) -> np.ndarray:
        return self.compute_mask("cortex", "grey", "white", "other")


def compute_muse_mask(labels: np.ndarray, *kinds: str) -> np.ndarray:
    """Return where MUSE `labels` belong to the structures whose name or tissue is in `kinds`."""
    return build_label_lookup(*kinds)[CANONICAL_BY_LABEL].take(labels)


def blend_images(image: np.ndarray, overlay: np.ndarray | float, alpha: np.ndarray) -> np.ndarray:
    """Return `image` with the fraction `alpha` of each voxel replaced by `overlay`."""
    return image + alpha * (overlay - image)
