"""Parsing and validation of the regional volume changes that `atrophy` is given."""

import difflib
import math
from collections.abc import Iterable, Mapping

import numpy as np

from dani_tf.progression.volume_balance import compute_label_changes
from data_tools.anatomy.label_schema import REGION_LABELS, REGIONS, SINGLE_LABEL_REGIONS
from data_tools.errors import DaniError, require

CHANGE_LIMITS_PERCENT = (-80, 400)
# The tolerance of every region's change, in percentage points. A region that is not named has a requested change of 0.
TOLERANCE_POINTS = 0.1
INFEASIBLE_MESSAGE = "These changes would fold this brain: the CSF nearby cannot make room for them, or take them up."
_CORTICAL_CSF_LABELS = REGIONS["cortical_csf"]


def parse_changes(items: Iterable[tuple[str, object]]) -> dict[str, float]:
    """The percent change by region, from unnormalised (region name, percent) `items`."""
    percents: dict[str, float] = {}
    for name, amount in items:
        region = name.strip().lower().replace(" ", "_").replace("-", "_")
        try:
            percent = float(str(amount).strip().removesuffix("%").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            raise DaniError(
                f"--change takes items such as left_hippocampus=-2.5, with a point for decimals. "
                f"{name.strip()!r} has {amount!r} where its percent should be."
            ) from None
        suggestion = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(region, REGION_LABELS, 1))
        require(region in REGION_LABELS, f"There is no region {name!r}.{suggestion} `dani measure` lists the regions.")
        require(percents.get(region, percent) == percent or math.isnan(percent), f"--change names {region} twice.")
        low, high = CHANGE_LIMITS_PERCENT
        require(low <= percent <= high, f"A change must be from {low} to +{high}%. Received: {region}={amount}.")
        percents[region] = percent
    require(percents, "Give at least one change, such as --change=left_hippocampus=-3,total_brain=-1.")
    require(not percents.get("intracranial"), "The skull does not move, so `intracranial` cannot change.")
    return percents


def compute_requested_changes(ml_by_label: np.ndarray, percents: Mapping[str, float]) -> np.ndarray:
    """(256,): the log volume change of each label that gives `percents`, for the baseline volumes `ml_by_label`."""
    for region in percents:
        require(ml_by_label[list(REGION_LABELS[region])].any(), f"The scan holds no {region}, so that cannot change.")
    # The intracranial volume is fixed, whether or not it is named.
    by_region = {region: math.log1p(percent / 100) for region, percent in percents.items() if region != "intracranial"}
    return compute_label_changes(ml_by_label, by_region)


def check_achieved_changes(
    percents: Mapping[str, float], log_changes: np.ndarray, before_ml: np.ndarray, after_ml: np.ndarray
) -> None:
    """Raise `DaniError` if a region of `percents`, or any label but the cortical CSF, misses its requested change.

    `log_changes`, `before_ml` and `after_ml` are by label.
    """
    other_regions = {
        region: labels for region, labels in SINGLE_LABEL_REGIONS.items() if labels[0] not in _CORTICAL_CSF_LABELS
    }
    for region, labels in ({region: REGION_LABELS[region] for region in percents} | other_regions).items():
        indices = list(labels)
        if total_ml := before_ml[indices].sum():
            requested = 100 * (before_ml[indices] @ np.expm1(log_changes[indices])) / total_ml
            achieved = 100 * (after_ml[indices].sum() / total_ml - 1)
            require(
                abs(achieved - requested) <= TOLERANCE_POINTS,
                f"{INFEASIBLE_MESSAGE} {region} reached {achieved:+.2f}% of {requested:+.2f}%. Ask for less.",
            )
