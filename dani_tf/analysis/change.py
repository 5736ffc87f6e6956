"""The regional volume changes between two scans of one subject, in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import nibabel as nib
import numpy as np

from dani_tf.analysis.measurement import measure_scan
from dani_tf.models.segmenter.inference import HEAD_MODELS
from dani_tf.morphometry.expected_change import ExpectedChange, FollowUp, compute_expected_changes
from dani_tf.morphometry.regional_change import RegionalChange, compute_regional_changes
from dani_tf.morphometry.registration import PairwiseRegistration, register_timepoints
from dani_tf.morphometry.timepoint import Timepoint
from data_tools.anatomy.label_reader import read_labels
from data_tools.anatomy.label_schema import REGIONS, TISSUE_REGIONS
from data_tools.anatomy.regional_volumes import COHORT_LABELS
from data_tools.anatomy.segmentation import Segmentation
from data_tools.errors import require
from data_tools.imaging.filters import smooth_image
from data_tools.imaging.grid import transform_points
from data_tools.imaging.image import unmask_values
from data_tools.imaging.resampling import interpolate_voxels
from data_tools.io.image_reader import ScanLike, read_scan
from data_tools.preprocessing.quality_flags import TEMPLATE_SPACE, QcFlag, get_invalid_regions, is_template_scaled
from data_tools.preprocessing.reference_space import ReferenceSpace
from data_tools.runtime.parallel import map_in_parallel

# A truncated region is measured only if both scans have at least this fraction of it.
_MIN_REGION_OVERLAP = 0.25
# A scanner's scale drifts by about 1% in volume. A log volume ratio above this has another cause.
_MAX_LOG_SCALE_DRIFT = 0.05
_MAP_SIGMA_VOXELS = 0.7
# The kind of the quality-control flag for a field of view that truncates the brain.
_TRUNCATION = "cut"
_INTRACRANIAL_NOTE = "This is not measured: the skull is taken not to change."


@dataclass(frozen=True, eq=False, repr=False)
class Change:
    """The change from one visit to another.

    Attributes:
        registration: The two timepoints, and the transforms between them.
        follow_up: The age, the time between the visits and the diagnosis, where known.
    """

    registration: PairwiseRegistration
    follow_up: FollowUp = field(default_factory=FollowUp)

    def __repr__(self) -> str:
        regions = [region for region in ("total_brain", "ventricles") if region in self.regions]
        changes = ", ".join(f"{region} {self.percent[region]:+.2f}%" for region in regions)
        return "\n  ".join([f"Change from {self.timepoints[0].scan.name}: {changes}", *self.notes])

    @property
    def timepoints(self) -> tuple[Timepoint, Timepoint]:
        return self.registration.linear.space.timepoints

    @property
    def region_names(self) -> tuple[str, ...]:
        """The regions that the labels distinguish, whether or not they could be measured."""
        return TISSUE_REGIONS if self.timepoints[0].aligned and not self._has_cohort_labels else tuple(REGIONS)

    @cached_property
    def regions(self) -> dict[str, RegionalChange]:
        """The change of each region that could be measured."""
        invalid_regions = get_invalid_regions(flag for flag in self._qc_flags if flag.kind != _TRUNCATION)
        changes = compute_regional_changes(
            self.registration, self.region_names, use_cohort_labels=self._has_cohort_labels
        )
        for region in self._truncated_regions & changes.keys():
            full_ml = max(timepoint.segmentation.regional_volumes.sum_region(region) for timepoint in self.timepoints)
            if changes[region].ml < _MIN_REGION_OVERLAP * full_ml:
                invalid_regions.add(region)
        return {region: change for region, change in changes.items() if region not in invalid_regions}

    @property
    def percent(self) -> dict[str, float]:
        """Each region's volume change. One that could not be measured is NaN, and `note` gives the reason."""
        return {name: self.regions[name].percent if name in self.regions else np.nan for name in self.region_names}

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """The 90% confidence limits of each `percent` that was measured."""
        return {region: change.interval for region, change in self.regions.items()}

    @cached_property
    def expected(self) -> dict[str, ExpectedChange]:
        """The prediction of the published rates, for whole heads whose age, interval and diagnosis are known."""
        if self.timepoints[0].aligned:
            return {}
        return compute_expected_changes(self.follow_up, self.timepoints[0].segmentation.regional_volumes, self.regions)

    @cached_property
    def log_jacobian(self) -> np.ndarray:
        """The smoothed log Jacobian determinant on the midpoint grid. It is 0 outside the registered brain."""
        mask = self.registration.linear.brain_mask & self.registration.overlap_mask
        return smooth_image(self.registration.deformable.divergence, _MAP_SIGMA_VOXELS) * mask

    @cached_property
    def map(self) -> nib.Nifti1Image:
        """The volume change at each voxel of the first scan, in percent."""
        space = self.registration.linear.space
        scan = self.timepoints[0].scan
        mask = self.timepoints[0].segmentation.labels > 0
        to_midpoint = scan.grid.get_transform_to(space.grid.apply_transform(space.poses[0]))
        coordinates = transform_points(to_midpoint, np.array(np.nonzero(mask)))
        nearest = np.clip(np.rint(coordinates).astype(int), 0, np.array(space.grid.shape)[:, None] - 1)
        coordinates += self.registration.deformable.displacement[:, *nearest] / 2
        percent = 100 * np.expm1(interpolate_voxels(self.log_jacobian, coordinates, mode="nearest"))
        return scan.to_nifti(unmask_values(percent, mask), description="dani: measured change of volume, in percent")

    @cached_property
    def notes(self) -> list[str]:
        """The notes on the pair, followed by those on particular regions."""
        truncation_notes = [self._truncation_note] if self._truncated_regions else []
        return [
            *self._pair_notes,
            *truncation_notes,
            *(text for text, regions in self._iterate_scan_notes() if regions),
        ]

    def note(self, region: str) -> str:
        """Return the notes that apply to the change of `region`, joined by spaces."""
        region_notes = [text for text, regions in self._iterate_scan_notes() if region in regions]
        if region in self._truncated_regions:
            region_notes.append(self._truncation_note)
        if region == "intracranial" and not self.timepoints[0].aligned:
            region_notes.append(_INTRACRANIAL_NOTE)
        if region not in self.regions and not region_notes:
            region_notes.append("The scans hold too little of this region.")
        return " ".join([*self._pair_notes, *region_notes])

    @property
    def _has_cohort_labels(self) -> bool:
        return all(timepoint.cohort_segmentation for timepoint in self.timepoints)

    @property
    def _qc_flags(self) -> list[QcFlag]:
        return [flag for timepoint in self.timepoints for flag in timepoint.qc_flags]

    @cached_property
    def _truncated_regions(self) -> set[str]:
        return get_invalid_regions(flag for flag in self._qc_flags if flag.kind == _TRUNCATION)

    @property
    def _truncation_note(self) -> str:
        before, after = (any(flag.kind == _TRUNCATION for flag in timepoint.qc_flags) for timepoint in self.timepoints)
        scans = "Each scan" if before and after else "The earlier scan" if before else "The later scan"
        return f"{scans} cuts off part of the brain. The change of a region that is cut is that of the part in both."

    def _iterate_scan_notes(self) -> Iterator[tuple[str, Sequence[str]]]:
        """Yield each scan's notes, except on truncation and template space, with the regions that they invalidate."""
        for visit, timepoint in zip(("Before", "After"), self.timepoints, strict=True):
            yield from ((f"{visit}: {note}", ()) for note in timepoint.scan.notes)
            for flag in timepoint.qc_flags:
                if flag.kind not in (_TRUNCATION, TEMPLATE_SPACE):
                    yield f"{visit}: {flag.text}", flag.invalid_regions

    @cached_property
    def _pair_notes(self) -> list[str]:
        linear = self.registration.linear
        notes = [text for text, regions in self._iterate_scan_notes() if not regions]
        if np.array_equal(self.timepoints[0].scan.voxels, self.timepoints[1].scan.voxels):
            notes.append("The two files hold the same image.")
        if linear.scale_discrepancy is None and not self.timepoints[0].aligned:
            notes.append("The scans do not both show the skull, so a drift in the scanner's scale counts as change.")
        if abs(linear.log_scale_drift) > _MAX_LOG_SCALE_DRIFT:
            notes.append(
                f"The skull's volume differs by {np.expm1(linear.log_scale_drift):+.0%}, and that was taken out. It is "
                "too much for a scanner's drift: check the voxel sizes. "
                "In a child, the skull's growth is taken out too."
            )
        return notes


def read_timepoint(
    image: ScanLike, *, aligned: bool, labels: Path | None = None, label_scheme: str = "muse"
) -> Timepoint:
    """Read and segment one visit. A cohort's `labels` are used only for `aligned` scans, which have no atlas labels."""
    if not aligned:
        head = measure_scan(image)
        return Timepoint.from_template_transform(head.scan, head.segmentation, head.to_template, head.qc_flags)
    scan = read_scan(image)
    cohort_segmentation = None
    if labels:
        cohort_segmentation = Segmentation.from_labels(
            read_labels(labels, scan, label_scheme), scan.grid, COHORT_LABELS
        )
    prepared = ReferenceSpace(scan.grid, aligned=True).prepare_scan(scan, HEAD_MODELS)
    return Timepoint.from_aligned_scan(scan, prepared.segmentation, cohort_segmentation)


def measure_change(first: Timepoint, second: Timepoint, follow_up: FollowUp) -> Change:
    """Register two timepoints, and return their change. Raises `DaniError` if they cannot be compared."""
    names = f"{first.scan.name} and {second.scan.name}"
    require(
        not first.aligned or ReferenceSpace(first.scan.grid).is_compatible_grid(second.scan.grid),
        f"{names} are not on one grid, which --aligned needs. Register and resample them to a common grid.",
    )
    registration = register_timepoints(first, second)
    require(
        not is_template_scaled([*first.qc_flags, *second.qc_flags])
        or registration.linear.scale_discrepancy is not None,
        f"{names} cannot be compared: scaling to a template hides atrophy, and there is no skull from which to recover "
        "the scale. Give the unscaled scans. If both were scaled by the same factor, --aligned compares them.",
    )
    return Change(registration, follow_up)


def change_scans(
    before: ScanLike,
    after: ScanLike,
    *,
    age: float | None = None,
    years: float | None = None,
    diagnosis: str | None = None,
    aligned: bool = False,
) -> Change:
    """Measure the regional volume changes between two scans of one subject, in memory.

    Args:
        before: The earlier T1 scan, raw or stripped, as a path or a nibabel image.
        after: The later one.
        age: The age at `before`, in years.
        years: The time between the scans.
        diagnosis: CN, SMC, MCI or AD. With `age` and `years`, it gives the expected change.
        aligned: The scans are stripped and share one grid. They may be 2D slices.

    Returns:
        The change, with each region's `percent`, its 90% `intervals`, a `map` as a nibabel image, and `notes`.

    Raises:
        DaniError: If a scan is not a T1-weighted head, or the two are not of one subject.

    Example:
        >>> change_scans("2021.nii.gz", "2023.nii.gz").percent["left_hippocampus"]
    """
    follow_up = FollowUp.from_arguments(age, years, diagnosis)
    first, second = map_in_parallel(lambda image: read_timepoint(image, aligned=aligned), [before, after])
    return measure_change(first, second, follow_up)
