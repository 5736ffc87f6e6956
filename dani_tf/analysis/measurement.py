"""One scan's segmentation and regional volumes, in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import nibabel as nib

from dani_tf.models.segmenter.inference import HEAD_MODELS, load_segmenter
from dani_tf.progression.normative_model import (
    NORMATIVE_AGE_RANGE,
    NormativeModel,
    build_normative_model,
    parse_demographics,
)
from data_tools.anatomy.segmentation import Segmentation
from data_tools.anatomy.template import TEMPLATE_GRID
from data_tools.imaging.image import Scan
from data_tools.imaging.transforms import AffineTransform
from data_tools.io.image_reader import ScanLike, read_scan
from data_tools.preprocessing.normalisation import NormalisationTransform
from data_tools.preprocessing.quality_flags import QcFlag, get_invalid_regions, is_template_scaled
from data_tools.preprocessing.reference_space import HEAD_BIAS_DEGREE, register_and_segment


@dataclass(frozen=True, eq=False, repr=False)
class Measurement:
    """A segmented head.

    Attributes:
        scan: The image as it was read.
        segmentation: Its labels, with partial volumes.
        to_template: Its registration to the template.
        qc_flags: The defects that quality control detected.
        age: The subject's age in years, if known. With `sex`, F or M, it selects the reference group of `centiles`.
    """

    scan: Scan
    segmentation: Segmentation
    to_template: AffineTransform
    qc_flags: Sequence[QcFlag]
    age: float | None = None
    sex: str | None = None

    def __repr__(self) -> str:
        volumes = ", ".join(f"{region} {self.volumes[region]:.1f} mL" for region in ("total_brain", "ventricles"))
        return "\n  ".join([f"Measurement of {self.scan.name}: {volumes}", *self.notes])

    @cached_property
    def labels(self) -> nib.Nifti1Image:
        """The most probable label of each voxel, on the input's grid."""
        return self.scan.to_nifti(self.segmentation.labels, description="dani: model-labelled MUSE regions")

    @cached_property
    def volumes(self) -> dict[str, float]:
        """Each region's volume in millilitres. An invalid one is NaN, and `note` gives the reason."""
        return self.segmentation.regional_volumes.invalidate_regions(get_invalid_regions(self.qc_flags)).to_dict()

    @cached_property
    def normative_model(self) -> NormativeModel | None:
        """The healthy reference distribution of `centiles`. It is None without an age, or in template space."""
        return None if self.age is None else build_normative_model(self.scan, self.qc_flags, self.volumes, self.sex)

    @cached_property
    def centiles(self) -> dict[str, float]:
        """For each region of the normative model, the percentage of healthy subjects in whom it is smaller."""
        model = self.normative_model
        return {} if model is None or self.age is None else model.compute_centiles(self.volumes, self.age)

    @property
    def notes(self) -> list[str]:
        """The header's warnings and the text of every quality-control flag."""
        return [*self.scan.notes, *(flag.text for flag in self.qc_flags)]

    @property
    def is_in_template_space(self) -> bool:
        """Whether the head was scaled to a template, so that its volumes are not the subject's native volumes."""
        return is_template_scaled(self.qc_flags)

    @cached_property
    def normalisation(self) -> NormalisationTransform:
        """The resampling to the template's grid, and the bias correction."""
        grid = TEMPLATE_GRID.apply_transform(self.to_template.inverse)
        return NormalisationTransform.fit_to_scan(self.scan, self.segmentation.labels, grid, degree=HEAD_BIAS_DEGREE)

    def note(self, region: str) -> str:
        """Return the notes that apply to the volume of `region`, joined by spaces."""
        notes = [*self.scan.notes]
        notes += [flag.text for flag in self.qc_flags if region in flag.invalid_regions or not flag.invalid_regions]
        min_age, max_age = NORMATIVE_AGE_RANGE
        if self.age is not None and not min_age <= self.age <= max_age:
            notes.append(f"Centiles are for ages {min_age} to {max_age}.")
        return " ".join(notes)


def measure_scan(image: ScanLike, *, age: float | None = None, sex: str | None = None) -> Measurement:
    """Segment one head and measure its regions, in memory.

    Args:
        image: A raw or stripped T1 scan, as a path or a nibabel image.
        age: The subject's age in years. With it, the measurement has centiles.
        sex: F or M, for centiles among subjects of that sex.

    Returns:
        The measurement, with `labels` as a nibabel image, `volumes` in millilitres, `centiles` and `notes`.

    Raises:
        DaniError: If the file cannot be read, or is not a T1-weighted head.

    Example:
        >>> measure_scan("T1.nii.gz").volumes["left_hippocampus"]
    """
    age, sex = parse_demographics(age, sex)
    load_segmenter()
    scan = read_scan(image)
    head = register_and_segment(scan, HEAD_MODELS)
    return Measurement(scan, head.segmentation, head.registration.to_template, head.qc_flags, age, sex)
