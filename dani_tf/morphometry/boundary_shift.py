"""The change of ventricular area in a single slice, by a boundary shift integral (Freeborough and Fox 1997).

A ventricular wall that meets the slice at a small angle does not move within it: its pixels only darken as the
ventricle expands. So the displacement underestimates the change, which is measured from the intensities instead.
"""

import numpy as np

from dani_tf.morphometry.midpoint_space import TIME_OFFSETS
from dani_tf.morphometry.registration import PairwiseRegistration
from data_tools.imaging.filters import smooth_image
from data_tools.imaging.image import unmask_values
from data_tools.imaging.morphology import dilate_mask

# The integral is over the pixels with at least this ventricular fraction, dilated by this radius.
_MIN_VENTRICLE_FRACTION = 0.2
_DILATION_PIXELS = 2
# The percentile of the ventricles that estimates CSF's intensity. They also contain walls and choroid plexus.
_CSF_PERCENTILE = 25
# With CSF at 0 and white matter at 1, the CSF fraction goes from 1 to 0 over this window, below the caudate's value.
_INTENSITY_WINDOW = (0.1, 0.45)
# Without smoothing of the residual, the noisier or more blurred scan would appear to have less CSF.
_RESIDUAL_SIGMA_PIXELS = 1.0


def compute_ventricle_log_change(registration: PairwiseRegistration, ventricle_fraction: np.ndarray) -> float:
    """Return the log ratio of the ventricles' CSF areas, given their label fraction (1, row, column)."""
    mask, deformable = registration.overlap_mask, registration.deformable
    ventricles = ventricle_fraction > _MIN_VENTRICLE_FRACTION
    if not ventricles[mask].any():
        return 0.0
    domain = dilate_mask(ventricles, _DILATION_PIXELS) & mask
    csf_intensity = np.percentile(deformable.mean_intensity[ventricles[mask]], _CSF_PERCENTILE)
    window = csf_intensity + (1 - csf_intensity) * np.array(_INTENSITY_WINDOW)
    residual = smooth_image(unmask_values(deformable.residual, mask), _RESIDUAL_SIGMA_PIXELS)[domain]
    mean = deformable.mean_intensity[domain[mask]]
    divergence = deformable.divergence[domain]
    before, after = (np.interp(mean + t * residual, window, (1, 0)) @ np.exp(t * divergence) for t in TIME_OFFSETS)
    return float(np.log(max(after, 1) / max(before, 1)))
