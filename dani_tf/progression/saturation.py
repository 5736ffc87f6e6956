"""Saturation of volume change at the floors and ceilings that real brains reach.

A label's headroom is the distance in log volume from the scan to its floor or ceiling. The first half of it is covered
at the table's rate, and the second half on the upper branch of a logistic curve. The arithmetic runs in NumPy for
`simulate`, and in `tf.experimental.numpy` for the SavedModel. Arrays by label have the shape (..., 256).
"""

import csv
from functools import cache
from types import ModuleType

import numpy as np

from dani_tf.assets import VOLUME_LIMITS
from dani_tf.ops.saturation import saturate_change
from data_tools.anatomy.csf import OUTER_CSF
from data_tools.anatomy.label_schema import LABEL_COUNT, STRUCTURE_LABELS, STRUCTURE_NAMES, build_label_lookup

# The limits are estimates, and segmenters differ. So a scan that is near or beyond one keeps this fraction of the
# typical head's headroom, and its short forecasts keep the table's rates.
_MIN_HEADROOM_FRACTION = 0.25
# The outer CSF includes the cisterns, which the brain cannot fill. Its floor is this fraction of its volume (assumed).
_OUTER_CSF_FLOOR = 1 / 3
_IS_OUTER_CSF = np.arange(LABEL_COUNT) == OUTER_CSF
_EPSILON = 1e-12


@cache
def load_volume_limits() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Load the typical fraction of intracranial volume by label, and the floor and the ceiling as multiples of it.

    `scripts/build_volume_limits.py` rebuilds the table.
    """
    # A label with no row has limits that no forecast reaches.
    limits = np.tile([[1e-3], [_EPSILON], [1 / _EPSILON]], LABEL_COUNT)
    with VOLUME_LIMITS.open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            values = [float(row["typical_percent"]) / 100, float(row["floor_ratio"]), float(row["ceiling_ratio"])]
            limits[:, STRUCTURE_LABELS[STRUCTURE_NAMES.index(row["structure"])]] = np.array(values)[:, None]
    typical_fractions, floor_ratios, ceiling_ratios = limits
    return typical_fractions, floor_ratios, ceiling_ratios


class SaturatingVolumes:
    """A subject's volumes by label, which integrate a sequence of requested changes and saturate at their limits.

    Args:
        baseline_volumes: The scan's volume of each label, in any unit, as float64.
        xp: The array namespace.
    """

    def __init__(self, baseline_volumes: np.ndarray, xp: ModuleType = np) -> None:
        self._xp = xp
        self._baseline_volumes = baseline_volumes
        typical_fractions, floor_ratios, ceiling_ratios = load_volume_limits()
        fractions = baseline_volumes / (self._sum_labels(baseline_volumes) + _EPSILON)
        log_ratios = xp.log(fractions / typical_fractions + _EPSILON)
        self._loss_headroom, self._gain_headroom = (
            xp.maximum(typical_headroom + offset, _MIN_HEADROOM_FRACTION * typical_headroom)
            for typical_headroom, offset in ((-np.log(floor_ratios), log_ratios), (np.log(ceiling_ratios), -log_ratios))
        )
        self._outer_headroom = (1 - _OUTER_CSF_FLOOR) * baseline_volumes[..., OUTER_CSF, None] + _EPSILON
        # A tightly stripped scan has no cortical CSF, so its intracranial volume is not conserved.
        self._has_cortical_csf = self._sum_labels(baseline_volumes * build_label_lookup("cortical_csf")) > 0
        self._requested_changes = self._saturated_changes = xp.zeros_like(baseline_volumes)
        self._outer_demand = self._outer_supply = xp.zeros_like(self._outer_headroom)
        self.volumes = baseline_volumes

    @property
    def log_changes(self) -> np.ndarray:
        """By label, log(current volume / baseline volume). It is 0 for an absent label."""
        return self._xp.log1p((self.volumes - self._baseline_volumes) / (self._baseline_volumes + _EPSILON))

    def apply_log_changes(self, log_changes: np.ndarray) -> None:
        """Apply one time step's unsaturated `log_changes`. No label but the outer CSF moves against its request."""
        xp = self._xp
        self._requested_changes = self._requested_changes + log_changes
        headroom = xp.where(self._requested_changes < 0, self._loss_headroom, self._gain_headroom)
        saturated = xp.sign(self._requested_changes) * saturate_change(xp.abs(self._requested_changes), headroom, xp)
        gains = xp.where(_IS_OUTER_CSF, 0.0, self.volumes * xp.expm1(saturated - self._saturated_changes))
        self._saturated_changes = saturated

        # The outer CSF supplies the net gain, and saturates likewise. Its deficit is shared by the labels that grow.
        self._outer_demand = self._outer_demand + self._sum_labels(gains)
        supply = saturate_change(self._outer_demand, self._outer_headroom, xp)
        deficit = xp.where(self._has_cortical_csf, self._sum_labels(gains) - (supply - self._outer_supply), 0.0)
        self._outer_supply = supply
        growth = xp.maximum(gains, 0.0)
        gains = gains - growth * xp.clip(deficit / (self._sum_labels(growth) + _EPSILON), 0.0, 1.0)
        self.volumes = self.volumes + xp.where(_IS_OUTER_CSF & (self.volumes > 0), -self._sum_labels(gains), gains)

    def _sum_labels(self, values: np.ndarray) -> np.ndarray:
        return self._xp.sum(values, axis=-1, keepdims=True)
