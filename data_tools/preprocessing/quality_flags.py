"""Quality-control flags: the defects of a scan that is still usable, and the regional volumes that they invalidate."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import ndimage

from data_tools.anatomy.atlas import sample_atlas
from data_tools.anatomy.csf import dilate_cavity_cores, find_cavity_cores
from data_tools.anatomy.label_schema import REGIONS, SINGLE_LABEL_REGIONS, compute_label_mask, get_labels
from data_tools.anatomy.regional_volumes import RegionalVolumes
from data_tools.anatomy.segmentation import SegmenterOutput
from data_tools.imaging.image import Scan
from data_tools.imaging.transforms import AffineTransform
from data_tools.preprocessing.registration import RegistrationResult

TEMPLATE_SPACE = "template_space"
# The title of each kind of flag, in descending order of severity. The keys are stored in manifests.
QC_FLAG_TITLES = {
    "scalp": "Scalp in the mask",
    "hole": "A hole",
    "unlike_first_visit": "Unlike the first visit",
    "cut": "Cut off",
    "thick_slices": "Thick slices",
    "low_contrast": "Low contrast",
    "orientation": "Wrong orientation",
    TEMPLATE_SPACE: "Scaled to a template",
}
# A region is truncated if its missing volume exceeds both of these.
_MAX_MISSING_FRACTION = 0.005
_MAX_MISSING_ML = 0.02
# Slices thicker than the first invalidate small structures. Those thicker than the second leave only the totals valid.
_THICK_SLICE_MM = 4.1
_VERY_THICK_SLICE_MM = 7.1
_SMALL_STRUCTURES = (
    *("hippocampus", "amygdala", "accumbens", "pallidum", "third_ventricle", "fourth_ventricle"),
    *("temporal_horn", "entorhinal_cortex", "parahippocampal_cortex", "sulcal_csf"),
)
# Thick slices cause an error of 1 to 2 mL in the ventricles, which invalidates any smaller than this.
_SMALL_VENTRICLES_ML = 20.0
_MAX_GREY_WHITE_RATIO = 0.9
# A wide body of CSF is a cavity where the atlas's probability of tissue exceeds this.
_CAVITY_TISSUE_PERCENT = 60
_MAX_SCALP_ML = 20.0
# A head is already in template space if its registration is within these of the identity.
_IDENTITY_LOG_VOLUME_RATIO = 0.13
_IDENTITY_TRANSLATION_MM = 6
_IDENTITY_ROTATION_DEGREES = 6
# No head position in a scanner is this far from the orientation in the header.
_MAX_ROTATION_DEGREES = 55
# NIfTI's codes for Talairach and MNI space, and the fields of view of FSL's, ICBM's and SPM's templates.
_TEMPLATE_SPACE_CODES = (3, 4)
_TEMPLATE_EXTENTS_MM = ((182, 218, 182), (193, 229, 193), (189, 233, 197), (170, 206, 170), (157, 189, 157))


@dataclass(frozen=True)
class QcFlag:
    """One defect of a scan.

    Attributes:
        kind: A key of `QC_FLAG_TITLES`.
        text: A sentence for the user.
        invalid_regions: The regions whose volumes it invalidates.
        location_mm: Its location in template space, if it is focal.
        volume_ml: The volume that is truncated, missing or added, if any.
    """

    kind: str
    text: str
    invalid_regions: Sequence[str] = ()
    location_mm: Sequence[float] | None = None
    volume_ml: float = 0.0

    @property
    def title(self) -> str:
        return QC_FLAG_TITLES[self.kind]

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "text": self.text,
            "spoils": self.invalid_regions,
            "place_mm": self.location_mm,
            "ml": self.volume_ml,
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        return cls(content["kind"], content["text"], content["spoils"], content["place_mm"], content["ml"])


def run_qc_checks(scan: Scan, registration: RegistrationResult, output: SegmenterOutput) -> list[QcFlag]:
    """Return the flags of a registered and segmented `scan`."""
    return [
        *_check_truncation(output),
        *_check_slice_thickness(scan, output.segmentation.regional_volumes),
        *_check_contrast(output),
        *_check_cavities(output),
        *_check_scalp(output),
        *_check_template_space(scan, registration.to_template),
        *_check_orientation(registration.to_template),
    ]


def sort_by_severity(flags: Iterable[QcFlag]) -> list[QcFlag]:
    return sorted(flags, key=lambda flag: list(QC_FLAG_TITLES).index(flag.kind))


def is_template_scaled(flags: Iterable[QcFlag]) -> bool:
    return any(flag.kind == TEMPLATE_SPACE for flag in flags)


def get_invalid_regions(flags: Iterable[QcFlag]) -> set[str]:
    return {region for flag in flags for region in flag.invalid_regions}


def _find_nearest_point(points: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the row of `points` (n, 3) that is nearest to `target` (3,)."""
    return points[np.linalg.norm(points - target, axis=1).argmin()]


def _check_truncation(output: SegmenterOutput) -> Iterator[QcFlag]:
    missing_ml = float(output.missing_ml.sum())
    if missing_ml < _MAX_MISSING_ML:
        return
    visible = output.segmentation.regional_volumes
    regions = [
        region
        for region, volume_ml in RegionalVolumes(output.missing_ml).to_dict().items()
        if volume_ml > max(_MAX_MISSING_FRACTION * (volume_ml + visible.sum_region(region)), _MAX_MISSING_ML)
    ]
    # The atlas has no sulcal CSF, so that is truncated whenever the cortex is.
    if "peripheral_grey_matter" in regions and "sulcal_csf" not in regions:
        regions.append("sulcal_csf")
    if regions:
        text = (
            f"The scan cuts off about {max(missing_ml, 1):.0f} mL of the inside of the skull, by its field of "
            "view or by a mask. A region that is cut has no volume."
        )
        yield QcFlag("cut", text, regions, _locate_truncation(output), missing_ml)


def _locate_truncation(output: SegmenterOutput) -> list[float]:
    """Return the template millimetres of the visible brain voxel that is nearest to the largest missing component."""
    components = ndimage.label(output.missing_mask)[0]
    largest = np.bincount(components[output.missing_mask], minlength=1).argmax()
    nearest = _find_nearest_point(np.argwhere(output.labels), np.argwhere(components == largest).mean(axis=0))
    return (output.grid.affine[:3] @ [*nearest, 1]).tolist()


def _check_slice_thickness(scan: Scan, volumes: RegionalVolumes) -> Iterator[QcFlag]:
    thickness_mm = scan.grid.voxel_mm.max()
    if thickness_mm > _VERY_THICK_SLICE_MM:
        regions = [region for region in REGIONS if region not in ("intracranial", "total_brain")]
    elif thickness_mm > _THICK_SLICE_MM:
        small_labels = get_labels(*_SMALL_STRUCTURES)
        regions = [region for region, (label,) in SINGLE_LABEL_REGIONS.items() if label in small_labels] + ["outer_csf"]
        if volumes.sum_region("ventricles") < _SMALL_VENTRICLES_ML:
            regions += [region for region, labels in REGIONS.items() if set(labels) <= set(REGIONS["ventricles"])]
    else:
        return
    text = f"The slices are {thickness_mm:.2g} mm thick. A region that is too small for them has no volume."
    yield QcFlag("thick_slices", text, regions)


def _check_contrast(output: SegmenterOutput) -> Iterator[QcFlag]:
    if output.grey_white_ratio > _MAX_GREY_WHITE_RATIO:
        yield QcFlag("low_contrast", "The contrast is very low, so the hippocampi may read up to a tenth low.")


def _check_cavities(output: SegmenterOutput) -> Iterator[QcFlag]:
    cores = find_cavity_cores(compute_label_mask(output.labels, "csf"))
    points_mm = output.grid.compute_points_mm(cores)
    # The first five structures are the background, the CSF and the three ventricles.
    is_in_tissue = 100 - sample_atlas(points_mm)[:, :5].sum(axis=1, dtype=int) > _CAVITY_TISSUE_PERCENT
    if is_in_tissue.any():
        cores[cores] = is_in_tissue
        volume_ml = float(np.count_nonzero(dilate_cavity_cores(cores)) * output.grid.voxel_ml)
        cavity_points_mm = points_mm.T[is_in_tissue]
        location_mm = _find_nearest_point(cavity_points_mm, np.median(cavity_points_mm, axis=0))
        text = (
            f"There is a hole of at least {volume_ml:.0f} mL on the {'right' if location_mm[0] > 0 else 'left'}, such "
            "as an old stroke, a cyst or a resection leaves. It counts as CSF, so the regions round it are smaller."
        )
        yield QcFlag("hole", text, (), location_mm.tolist(), volume_ml)


def _check_scalp(output: SegmenterOutput) -> Iterator[QcFlag]:
    points_mm = output.grid.compute_points_mm(output.labels > 0)
    extracranial_mm = points_mm.T[sample_atlas(points_mm)[:, 0] == 100]
    volume_ml = len(extracranial_mm) * output.grid.voxel_ml
    if volume_ml > _MAX_SCALP_ML:
        text = f"The brain mask takes in {volume_ml:.0f} mL where no brain usually lies. That may be scalp or skull."
        # An overinclusive mask inflates the CSF and the cortex.
        outermost_labels = set(get_labels("csf", "cortex"))
        regions = [region for region, labels in REGIONS.items() if outermost_labels & set(labels)]
        yield QcFlag("scalp", text, regions, extracranial_mm[len(extracranial_mm) // 2].tolist(), volume_ml)


def _check_orientation(to_template: AffineTransform) -> Iterator[QcFlag]:
    if to_template.rotation_degrees > _MAX_ROTATION_DEGREES:
        text = (
            f"The head is turned by {to_template.rotation_degrees:.0f} degrees from the orientation in its header. A "
            "brain looks much the same in a mirror, so left and right are a guess: the header is taken to be turned, "
            "not mirrored."
        )
        yield QcFlag("orientation", text)


def _check_template_space(scan: Scan, to_template: AffineTransform) -> Iterator[QcFlag]:
    """Flag a head that was scaled to a template. Registration enlarges any other head's volume by about a third."""
    is_same_size = abs(np.log(to_template.volume_ratio)) < _IDENTITY_LOG_VOLUME_RATIO
    is_same_orientation = to_template.rotation_degrees < _IDENTITY_ROTATION_DEGREES
    is_same_origin = np.linalg.norm(to_template.matrix[:3, 3]) < _IDENTITY_TRANSLATION_MM
    extent_mm = np.sort(scan.grid.extent_mm)
    is_template_grid = any(np.allclose(extent_mm, sorted(extent), atol=3) for extent in _TEMPLATE_EXTENTS_MM)
    if is_same_size and is_same_orientation and (is_same_origin or is_template_grid):
        reason = "The head has been scaled to a template"
    elif scan.space_code in _TEMPLATE_SPACE_CODES:
        reason = "The header says that the head is in a template's space"
    else:
        return
    yield QcFlag(TEMPLATE_SPACE, f"{reason}, so these are template millilitres and not the person's own.")
