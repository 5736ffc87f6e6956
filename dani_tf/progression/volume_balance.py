"""Distributes the volume changes of regions over their labels, at a constant intracranial volume."""

from collections.abc import Mapping

import numpy as np

from data_tools.anatomy.label_schema import REGION_LABELS, REGIONS
from data_tools.anatomy.regional_volumes import RegionalVolumes
from data_tools.errors import require

# Requested changes that agree to within this fraction of a region's volume are consistent.
_RELATIVE_TOLERANCE = 1e-6
# Labels that would need a negative volume to meet a request keep this fraction of their volume.
_MIN_REMAINING_FRACTION = 1e-3


def compute_label_changes(
    ml_by_label: np.ndarray,
    log_changes: Mapping[str, float],
    initial_changes: np.ndarray | None = None,
    *,
    strict: bool = True,
) -> np.ndarray:
    """Compute the log change of each label (256,) that gives each region in `log_changes` its requested change.

    A region takes precedence over a union that contains it: the union's other labels change by one common factor, which
    gives the union its own change. The cortical CSF that is not in `log_changes` conserves the intracranial volume.

    Args:
        ml_by_label: The baseline millilitres (256,).
        log_changes: log(later volume / baseline volume), for any keys of `REGION_LABELS`.
        initial_changes: The log changes (256,) to which those are applied. By default, 0.
        strict: Whether an infeasible change raises an error. Otherwise it is approximated.

    Raises:
        DaniError: If `strict`, and the changes are inconsistent or need more volume than the CSF has.
    """
    changes = np.zeros(len(ml_by_label)) if initial_changes is None else initial_changes.copy()
    is_fixed = ml_by_label <= 0
    # Regions are nested, so this order puts a union after all of its parts.
    for region in sorted(log_changes, key=lambda name: len(REGION_LABELS[name])):
        labels = np.array(REGION_LABELS[region])
        is_feasible = _constrain_region(ml_by_label, changes, labels, labels[~is_fixed[labels]], log_changes[region])
        require(
            is_feasible or not strict, f"The change of {region} contradicts the changes that are given for its parts."
        )
        is_fixed[labels] = True
    csf_labels = np.array(REGIONS["cortical_csf"])
    # A tightly stripped scan has no cortical CSF, so its intracranial volume is not conserved.
    if ml_by_label[csf_labels].any():
        free_labels = csf_labels[~is_fixed[csf_labels]]
        require(
            _constrain_region(ml_by_label, changes, np.array(REGIONS["intracranial"]), free_labels, 0.0) or not strict,
            "The skull does not grow or shrink, and the CSF round the brain cannot make up for these changes.",
        )
    return changes


def compute_region_changes(ml_by_label: np.ndarray, changes: np.ndarray) -> dict[str, float]:
    """Compute the log change of each non-empty region, from the log `changes` (256,) of the labels."""
    volumes = RegionalVolumes(ml_by_label)
    return volumes.compute_log_changes(volumes.scale_labels(np.exp(changes)))


def _constrain_region(
    ml_by_label: np.ndarray, changes: np.ndarray, labels: np.ndarray, free_labels: np.ndarray, log_change: float
) -> bool:
    """Add a constant to `changes[free_labels]`, in place, so that the sum of `labels` changes by `log_change`.

    Returns whether that is feasible.
    """
    later_ml = ml_by_label * np.exp(changes)
    requested_ml = ml_by_label[labels].sum() * np.exp(log_change)
    deficit_ml = requested_ml - later_ml[labels].sum()
    if not free_labels.size:
        return bool(abs(deficit_ml) <= _RELATIVE_TOLERANCE * requested_ml)
    free_ml = later_ml[free_labels].sum()
    is_feasible = bool(free_ml + deficit_ml > 0)
    changes[free_labels] += np.log1p(deficit_ml / free_ml) if is_feasible else np.log(_MIN_REMAINING_FRACTION)
    return is_feasible
