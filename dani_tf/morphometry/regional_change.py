"""Tensor-based morphometry: each region's volume change, with its standard error."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from dani_tf.morphometry.boundary_shift import compute_ventricle_log_change
from dani_tf.morphometry.deformable_registration import DeformableRegistrationResult
from dani_tf.morphometry.registration import PairwiseRegistration, sharpen_label_fractions
from dani_tf.progression.prediction_intervals import Z_90
from data_tools.anatomy.csf import OUTER_CSF
from data_tools.anatomy.label_schema import LABEL_COUNT, build_label_lookup, build_region_matrix, get_labels
from data_tools.imaging.image import unmask_values
from data_tools.imaging.morphology import dilate_mask

# A region with fewer voxels in the overlap is not measured.
_MIN_VOXEL_COUNT = 4
_INTRACRANIAL_MATRIX = build_region_matrix(["intracranial"])
_IS_VENTRICLE = build_label_lookup("ventricle")

# In a partial-volume voxel, the expansion of CSF would cancel part of the tissue's loss. These multiples of a label's
# divergence and edge divergence are attributed to the CSF alone. Sulci, being thinner than a voxel, need the largest.
# They were tuned on the validation pairs of benchmarks/change.py, as a compromise between its kinds of change.
_PARTIAL_VOLUME_GAINS = {"csf": (0.7, 1.05), "ventricle": (0.15, 0.6)}

# The four components of the standard error, tuned on the validation pairs of benchmarks/change.py.
# 1. Noise: a multiple of the standard error of a uniform shift of the region's boundary.
_NOISE_GAIN = 0.95
# 2. Unmodelled differences of contrast and blur: a shift of every boundary by this distance.
_BOUNDARY_SHIFT_VOXELS = 0.003
# 3. Segmentation error: a neighbour's change is included over this distance.
_LABEL_ERROR_VOXELS = 0.11
# 4. Scale drift, as a log volume ratio: the minimum, and the assumed value if the scans show no skull.
_MIN_SCALE_SD = 0.0004
_UNCORRECTED_SCALE_SD = 0.002
# A single slice has a further error from through-plane displacement: this fraction of the change, and this minimum.
_THROUGH_PLANE_FRACTION = 0.1
_MIN_SLICE_SD = 0.004


@dataclass(frozen=True)
class RegionalChange:
    """One region's change between two timepoints.

    Attributes:
        log_change: log(later volume / earlier volume).
        sd: Its standard error.
        ml: The volume that was compared, as the mean of both timepoints.
    """

    log_change: float
    sd: float
    ml: float

    @property
    def percent(self) -> float:
        return float(100 * np.expm1(self.log_change))

    @property
    def log_interval(self) -> tuple[float, float]:
        """The 90% confidence limits of `log_change`."""
        return self.log_change - Z_90 * self.sd, self.log_change + Z_90 * self.sd

    @property
    def interval(self) -> tuple[float, float]:
        """The 90% confidence limits of `percent`."""
        low, high = 100 * np.expm1(self.log_interval)
        return float(low), float(high)


def compute_regional_changes(
    registration: PairwiseRegistration, regions: Sequence[str], *, use_cohort_labels: bool = False
) -> dict[str, RegionalChange]:
    """Integrate the Jacobian determinant over the part of each of `regions` for which both scans have data."""
    space, deformable = registration.linear.space, registration.deformable
    # The surface of a skull-stripped brain is not registered, but it moves with the tissue under it.
    mask = registration.linear.brain_mask & dilate_mask(registration.overlap_mask, 2)
    fractions = space.sample_label_fractions(mask, deformable.displacement, use_cohort_labels=use_cohort_labels)
    divergence = deformable.divergence
    sharpened = sharpen_label_fractions(fractions)
    # The mean and the difference of each label's two volumes, in voxels.
    label_sizes = np.cosh(divergence / 2).ravel() @ sharpened
    label_changes = 2 * np.sinh(divergence / 2).ravel() @ sharpened
    label_changes += _compute_partial_volume_correction(deformable, sharpened)
    if space.is_single_slice and label_sizes[_IS_VENTRICLE].any():
        label_changes += _compute_through_plane_correction(registration, fractions, label_sizes, label_changes)
    conserves_intracranial_volume = not space.timepoints[0].aligned
    if conserves_intracranial_volume:
        # The outer CSF has no visible outer edge, so its change is the balance of all the others.
        label_changes[OUTER_CSF] -= label_changes.sum()

    membership = build_region_matrix(regions)
    sizes = np.maximum(label_sizes.astype(float) @ membership, 1)
    changes = label_changes.astype(float) @ membership
    # This is log((size + change / 2) / (size - change / 2)). The clip keeps it finite for a region of a few voxels.
    log_changes = 2 * np.arctanh(np.clip(changes / sizes / 2, -0.9, 0.9))
    # A region that includes the balance has at least the absolute error of its intracranial complement.
    has_balance = (membership[OUTER_CSF] > 0) & conserves_intracranial_volume
    complements = _INTRACRANIAL_MATRIX - membership[:, has_balance]
    complement_sizes = np.maximum(label_sizes.astype(float) @ complements, 1)
    all_fractions = fractions @ sparse.csr_array(np.hstack([membership, complements]))
    all_sds = _compute_standard_errors(registration, all_fractions, divergence, np.append(sizes, complement_sizes))
    sds, complement_sds = np.split(all_sds, [len(regions)])
    sds[has_balance] = np.maximum(sds[has_balance], complement_sds * complement_sizes / sizes[has_balance])
    voxel_ml = space.grid.voxel_ml
    if space.is_single_slice:
        sds = np.hypot(sds, np.hypot(_MIN_SLICE_SD, _THROUGH_PLANE_FRACTION * log_changes))
        # The slice has the thickness in its header.
        voxel_ml *= space.timepoints[0].scan.grid.voxel_mm[0] / space.grid.voxel_mm[0]
    return {
        region: RegionalChange(float(log_change), float(sd), float(size * voxel_ml))
        for region, log_change, sd, size in zip(regions, log_changes, sds, sizes, strict=True)
        if size >= _MIN_VOXEL_COUNT
    }


def _compute_partial_volume_correction(
    deformable: DeformableRegistrationResult, fractions: sparse.csr_array
) -> np.ndarray:
    """Return the voxels (256,) that each label gains if a mixed voxel's labels change separately. They sum to 0."""
    excess = np.zeros(LABEL_COUNT, np.float32)
    for kind, (gain, edge_gain) in _PARTIAL_VOLUME_GAINS.items():
        labels = list(get_labels(kind))
        excess[labels] = gain * deformable.label_divergences[labels] + edge_gain * deformable.edge_divergences[labels]
    return excess * (fractions.sum(axis=1) @ fractions) - (fractions @ excess) @ fractions


def _compute_through_plane_correction(
    registration: PairwiseRegistration, fractions: sparse.csr_array, label_sizes: np.ndarray, label_changes: np.ndarray
) -> np.ndarray:
    """Return the pixels (256,) that a slice's ventricles gain beyond `label_changes`, and that their walls lose."""
    ventricle_fraction = fractions @ _IS_VENTRICLE.astype(np.float32)
    log_change = compute_ventricle_log_change(registration, ventricle_fraction.reshape(registration.overlap_mask.shape))
    ventricle_sizes = label_sizes * _IS_VENTRICLE
    deficit = 2 * np.tanh(log_change / 2) * ventricle_sizes.sum() - label_changes[_IS_VENTRICLE].sum()
    wall_lengths = (ventricle_fraction * (1 - ventricle_fraction)) @ fractions * ~_IS_VENTRICLE
    return deficit * (ventricle_sizes / ventricle_sizes.sum() - wall_lengths / max(wall_lengths.sum(), 1e-6))


def _compute_standard_errors(
    registration: PairwiseRegistration, fractions: sparse.csr_array, divergence: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """Return the standard error of each region's log change, given its `fractions` (voxel, region) and voxel count."""
    boundaries = fractions.copy()
    # This sums to about 1 across a plane boundary.
    boundaries.data = 4 * boundaries.data * np.maximum(1 - boundaries.data, 0)
    areas = boundaries.sum(axis=0)
    precisions = unmask_values(registration.deformable.precision, registration.overlap_mask).ravel() @ boundaries
    divergence_jumps = np.linalg.norm(np.gradient(np.squeeze(divergence)), axis=0).ravel() @ boundaries
    errors_voxels = [
        _NOISE_GAIN * areas / np.sqrt(precisions + 1),
        _BOUNDARY_SHIFT_VOXELS * areas,
        _LABEL_ERROR_VOXELS * divergence_jumps,
    ]
    discrepancy = registration.linear.scale_discrepancy
    scale_sd = _UNCORRECTED_SCALE_SD if discrepancy is None else np.hypot(_MIN_SCALE_SD, discrepancy / 2)
    return np.hypot(np.linalg.norm(errors_voxels, axis=0) / sizes, scale_sd)
