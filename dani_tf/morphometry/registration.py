"""The pairwise registration of two timepoints: rigid, affine on the skull, and deformable."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from dani_tf.morphometry.deformable_registration import DeformableRegistrationResult, register_deformable
from dani_tf.morphometry.linear_registration import LinearRegistrationResult, register_rigid, register_skull_affine
from dani_tf.morphometry.nuisance import MIN_TISSUE_FRACTION, HomogeneousTissueMask
from dani_tf.morphometry.residuals import STENCIL_RADIUS, DifferenceTerms
from dani_tf.morphometry.timepoint import Timepoint
from data_tools.anatomy.label_schema import build_label_lookup
from data_tools.errors import require
from data_tools.imaging.filters import smooth_image, smooth_in_mask
from data_tools.imaging.grid import compute_bounding_box
from data_tools.imaging.morphology import dilate_mask

# For two scans of one head. Different subjects reach about half of it.
MIN_DETAIL_CORRELATION = 0.6
# The detail is the image minus a Gaussian smoothing of this sigma.
_DETAIL_SIGMA_VOXELS = 2.0
# The fraction of the union of the brains for which both scans must have data.
_MIN_BRAIN_OVERLAP = 0.3
# The mask extends this far into the skull, to include the brain's edge. Further out, marrow and dura vary by visit.
_MARGIN_VOXELS = 1
_WHITE_MATTER_SIGMA_VOXELS = 8.0
_IS_WHITE_MATTER = build_label_lookup("white").astype(np.float32)
# Smaller label fractions are set to 0, for sparsity.
_MIN_LABEL_FRACTION = 0.01


@dataclass(frozen=True, eq=False)
class PairwiseRegistration:
    """The registration of two timepoints.

    Attributes:
        linear: Their poses, and their midpoint space, which is cropped to the brain.
        overlap_mask: The voxels in and next to the brain for which both scans have data.
        deformable: The displacement that remains after the linear registration.
        detail_correlation: The correlation of the high-pass filtered images, after the linear registration.
    """

    linear: LinearRegistrationResult
    overlap_mask: np.ndarray
    deformable: DeformableRegistrationResult
    detail_correlation: float


def register_timepoints(first: Timepoint, second: Timepoint) -> PairwiseRegistration:
    """Register two timepoints inverse-consistently: swapping them negates the displacement.

    Raises:
        DaniError: If the scans are not of one head, or overlap too little.
    """
    # The matrix products are many and small, so BLAS threads would mostly wait on a busy machine.
    with threadpool_limits(1, "blas"):
        linear = _crop_to_brain(register_skull_affine(register_rigid((first, second))))
        space, brain_mask = linear.space, linear.brain_mask
        names = f"{first.scan.name} and {second.scan.name}"
        mask = space.restrict_to_overlap(dilate_mask(brain_mask, _MARGIN_VOXELS))
        overlap_fraction = np.sum(mask & brain_mask) / max(int(brain_mask.sum()), 1)
        require(
            overlap_fraction > _MIN_BRAIN_OVERLAP,
            f"{names} cannot be compared: they have too little of the brain in common "
            f"({overlap_fraction:.0%}, and over {_MIN_BRAIN_OVERLAP:.0%} is required).",
        )
        images = space.sample_images(dilate_mask(mask, STENCIL_RADIUS))
        correlation = _compute_detail_correlation(images, mask & brain_mask)
        require(
            correlation >= MIN_DETAIL_CORRELATION,
            f"{names} do not show the same head: their detail correlates by {correlation:.2f}, and "
            f"{MIN_DETAIL_CORRELATION} is required. Check that both are of one subject, that neither is mirrored, and "
            "that neither has motion artefacts.",
        )
        label_fractions = sharpen_label_fractions(space.sample_label_fractions(brain_mask))
        white_matter_field = _estimate_white_matter_field(images.mean(axis=0), label_fractions, mask)
        terms = DifferenceTerms.from_images(images / white_matter_field, mask)
        tissues = HomogeneousTissueMask.from_gradient(terms.gradient, mask, label_fractions)
        log_gamma = float(tissues.fit_initial_contrast(terms)[0][1])
        deformable = register_deformable(space.correct_gamma(log_gamma), tissues, label_fractions, white_matter_field)
    return PairwiseRegistration(linear, mask, deformable, correlation)


def sharpen_label_fractions(fractions: sparse.csr_array) -> sparse.csr_array:
    """Square and renormalise `fractions` (voxel, 256), to undo interpolation blur, and remove the background."""
    sharpened = fractions.power(2)
    sharpened.data /= np.repeat(sharpened.sum(axis=1), np.diff(sharpened.indptr))
    sharpened.data[(sharpened.data < _MIN_LABEL_FRACTION) | (sharpened.indices == 0)] = 0
    sharpened.eliminate_zeros()
    return sharpened


def _crop_to_brain(linear: LinearRegistrationResult) -> LinearRegistrationResult:
    box = compute_bounding_box(linear.brain_mask, _MARGIN_VOXELS + STENCIL_RADIUS + 1)
    return replace(linear, space=linear.space.crop_to_box(box), brain_mask=linear.brain_mask[box])


def _estimate_white_matter_field(image: np.ndarray, label_fractions: sparse.csr_array, mask: np.ndarray) -> np.ndarray:
    """Return the local mean intensity of white matter at each voxel. It tends to 1 far from white matter."""
    white_matter = (label_fractions @ _IS_WHITE_MATTER).reshape(mask.shape) * mask > MIN_TISSUE_FRACTION
    sums, weights = (
        smooth_image(values, _WHITE_MATTER_SIGMA_VOXELS) for values in (image * white_matter, white_matter)
    )
    return (sums + 1e-3) / (weights + 1e-3)


def _compute_detail_correlation(images: np.ndarray, mask: np.ndarray) -> float:
    first, second = (images - smooth_in_mask(images, mask, _DETAIL_SIGMA_VOXELS))[:, mask]
    return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-9))
