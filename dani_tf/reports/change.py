"""The page of `change` for one pair of visits."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dani_tf.analysis.brain_crop import BrainCrop
from dani_tf.analysis.change import Change
from dani_tf.reports.page import Row, format_signed, select_key_regions, write_page
from dani_tf.reports.viewer.scene import Frame, Scene, build_volume_overlay
from data_tools.preprocessing.normalisation import NormalisationTransform

# The degree of the polynomial bias field that is removed from each visit for display.
_BIAS_DEGREE = 2
# The colour scale covers this fraction of the brain's voxels, and at least this many percent. A narrower scale would
# make the noise in an unchanged brain look like a result.
_COVERED_FRACTION = 0.99
_MIN_LIMIT_PERCENT = 5


def write_change_page(
    path: Path, title: str, change: Change, rows: Sequence[Row], warnings: Sequence[str], *, in_cohort: bool
) -> None:
    """Write both visits, their map of volume change, and the pair's `rows` of `change.csv`."""
    by_region = {row["region"]: row for row in rows}
    linear = change.registration.linear
    write_page(
        path,
        "change.html",
        title=title,
        is_in_cohort=in_cohort,
        notes=[*warnings, *change.notes],
        scene=_build_scene(change).to_json(),
        rows=rows,
        summary_rows=[by_region[region] for region in select_key_regions(change.regions)],
        follow_up=change.follow_up,
        aligned=change.timepoints[0].aligned,
        scale_drift_percent=None if linear.scale_discrepancy is None else 100 * np.expm1(linear.log_scale_drift),
    )


def _build_scene(change: Change) -> Scene:
    """Place each visit, on its own voxels, in the millimetres of the midpoint space."""
    linear = change.registration.linear
    space = linear.space
    crops = []
    brains = []
    for timepoint, pose in zip(change.timepoints, space.poses, strict=True):
        normalisation = NormalisationTransform.fit_to_scan(
            timepoint.scan, timepoint.segmentation.labels, space.grid.apply_transform(pose), degree=_BIAS_DEGREE
        )
        crops.append(BrainCrop.from_scan(timepoint.scan, timepoint.segmentation.labels, normalisation))
        brains.append(crops[-1].extract_brain(timepoint.scan.signal).apply_transform(np.linalg.inv(pose)))
    first, second = change.timepoints
    segmentation = (
        first.cohort_segmentation if first.cohort_segmentation and second.cohort_segmentation else first.segmentation
    )

    age = change.follow_up.age
    years = change.follow_up.years
    has_ages = age is not None and bool(years)
    ticks = (f"{age:.4g}", f"{age + years:.4g}") if age is not None and years else ("Before", "After")
    captions = {
        region: f"{format_signed(result.percent, 2)}% between the visits" for region, result in change.regions.items()
    }
    frames = []
    for index, visit in enumerate(("Before", "After")):
        title = f"{visit}, age {ticks[index]}" if has_ages else visit
        is_simulated = change.timepoints[index].scan.is_simulated
        frames.append(
            Frame(title, brains[index], is_simulated=is_simulated, time=index, tick=ticks[index], captions=captions)
        )
    percents = 100 * np.expm1(change.log_jacobian)
    covered_percent = max(
        float(np.quantile(np.abs(percents[linear.brain_mask]), _COVERED_FRACTION)), _MIN_LIMIT_PERCENT
    )
    return Scene(
        series={"": frames},
        labels=crops[0].extract_labels(segmentation.labels).apply_transform(np.linalg.inv(space.poses[0])),
        regions=change.region_names,
        anatomical_grid=space.grid,
        overlay=build_volume_overlay(
            "Measured change of volume", percents, space.grid, covered_percent=covered_percent
        ),
        initial_frame=1,
        axis="Age" if has_ages else "",
        labels_note="Labels stay as they are at the first visit.",
    )
