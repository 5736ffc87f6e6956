"""Intensity normalisation: bias-field estimation from a segmentation, and quantisation for storage."""

import numpy as np

from data_tools.anatomy.label_schema import LABEL_COUNT, get_labels
from data_tools.imaging.bias_field import PolynomialBiasField

# Normalised intensities have white matter at 1, and are stored as uint8 after multiplication by this.
QUANTISATION_SCALE = 128
# The tissues to which the bias field is fitted, and each one's weight. The first is the reference.
_TISSUE_WEIGHTS = {"cerebral_white_matter": 1.0, "cortex": 0.25, "cerebellar_cortex": 0.25}
_MAX_SAMPLE_COUNT = 40_000


def estimate_bias_field(
    intensities: np.ndarray, labels: np.ndarray, coordinates: np.ndarray, *, degree: int
) -> PolynomialBiasField:
    """Estimate the intensity of cerebral white matter from `intensities` and `labels` (n,) at `coordinates` (3, n).

    `coordinates` are in [-1, 1]. The cerebral and the cerebellar cortex contribute too, each with a free ratio to white
    matter. CSF does not, so the estimate is independent of atrophy.
    """
    tissue_by_label = np.full(LABEL_COUNT, -1)
    for index, tissue in enumerate(_TISSUE_WEIGHTS):
        tissue_by_label[list(get_labels(tissue))] = index
    samples = np.flatnonzero((tissue_by_label[labels] >= 0) & (intensities > 0))
    samples = samples[:: 1 + samples.size // _MAX_SAMPLE_COUNT]
    tissues = tissue_by_label[labels[samples]]
    indicators = tissues == np.arange(1, len(_TISSUE_WEIGHTS))[:, None]
    weights = np.take(list(_TISSUE_WEIGHTS.values()), tissues)
    return PolynomialBiasField.fit_to_samples(
        intensities[samples], coordinates[:, samples], indicators, weights, degree
    )


def quantise_intensities(intensities: np.ndarray) -> np.ndarray:
    """Convert the normalised `intensities` of brain voxels to uint8. 0 is reserved for the background."""
    return np.clip(np.rint(intensities * QUANTISATION_SCALE), 1, 255).astype(np.uint8)
