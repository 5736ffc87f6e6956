"""Tissue classification by intensity alone, for skull-stripped scans on a grid that has no atlas."""

import numpy as np
from scipy import ndimage

from data_tools.anatomy.label_schema import get_labels
from data_tools.imaging.morphology import fill_holes

CSF, VENTRICLE, GREY, WHITE = (
    get_labels(name)[0] for name in ("csf", "lateral_ventricle", "frontal_cortex", "cerebral_white_matter")
)
# (thickness in voxels, normalised radius): CSF that is this thick within this radius seeds a ventricle.
_VENTRICLE_SEED_CRITERIA = ((2, 0.3), (3, 0.47))
# Within this normalised radius, skull stripping has no effect, and CSF may be ventricle.
_DEEP_RADIUS = 0.65
# As fractions of the intensity range: the upper threshold of CSF, and the initial one of grey matter.
_CSF_THRESHOLD = 0.35
_INITIAL_GREY_THRESHOLD = 0.75
_MAX_SAMPLE_COUNT = 50_000
_K_MEANS_ITERATION_COUNT = 10


def compute_brain_mask(signal: np.ndarray) -> np.ndarray:
    """Return the foreground of a skull-stripped `signal`, including any ventricles of zero intensity."""
    return fill_holes(np.squeeze(signal > 0)).reshape(signal.shape)


def cluster_tissues(signal: np.ndarray) -> np.ndarray:
    """Label CSF by a threshold, and grey and white matter by k-means. Thick central CSF seeds the ventricles."""
    mask = compute_brain_mask(signal)
    radius = compute_normalised_radius(mask)
    deep_intensities = ndimage.gaussian_filter(signal, 0.7)[radius <= max(_DEEP_RADIUS, radius.min())]
    low, high = np.percentile(deep_intensities, [2, 85])
    csf_mask = mask & (signal < low + _CSF_THRESHOLD * (high - low))

    tissue = signal[mask & ~csf_mask]
    tissue = tissue[:: 1 + tissue.size // _MAX_SAMPLE_COUNT]
    grey_threshold = low + _INITIAL_GREY_THRESHOLD * (high - low)
    for _ in range(_K_MEANS_ITERATION_COUNT):
        clusters = tissue[tissue < grey_threshold], tissue[tissue >= grey_threshold]
        if all(cluster.size for cluster in clusters):
            grey_threshold = (clusters[0].mean() + clusters[1].mean()) / 2
    labels = np.select([~mask, csf_mask, signal < grey_threshold], [0, CSF, GREY], WHITE).astype(np.uint8)

    seeds = np.zeros_like(mask)
    for thickness, max_radius in _VENTRICLE_SEED_CRITERIA:
        seeds |= ndimage.binary_opening(csf_mask, np.ones((1, thickness, thickness))) & (radius < max_radius)
    labels[ndimage.binary_propagation(seeds, mask=csf_mask & (radius < _DEEP_RADIUS))] = VENTRICLE
    return labels


def compute_normalised_radius(mask: np.ndarray) -> np.ndarray:
    """Return the Mahalanobis radius in `mask`: 0 at its centroid, 1 on its inertia ellipsoid, and infinite outside."""
    # A thin slab is treated as a stack of ellipses.
    is_slab = mask.shape[0] < mask.shape[1] / 4
    offsets = np.array(np.nonzero(mask), np.float32)[int(is_slab) :]
    offsets -= offsets.mean(axis=1, keepdims=True)
    radius = np.full(mask.shape, np.inf, np.float32)
    # The surface of a solid ellipsoid in n dimensions is at a squared Mahalanobis distance of n + 2.
    radius[mask] = np.sqrt(np.sum(offsets * (np.linalg.pinv(np.cov(offsets)) @ offsets), axis=0) / (len(offsets) + 2))
    return radius
