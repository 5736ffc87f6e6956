"""The properties of an ADNI image, from its path, its series description, its XML metadata and the image tables."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from enum import IntEnum
from pathlib import Path

from data_tools.cohort.downloads import FileTree, StudyRow, StudyTables, get_number, get_text, has_dicom_suffix
from data_tools.cohort.values import try_parse_field_strength, try_parse_integer

SUBJECT_PATTERN = re.compile(r"\d{3}_S_\d{4,}")
METADATA_FILE_PATTERN = r"ADNI_.*_I\d+\.xml"
FAILING_GRADE = 4
_IMAGE_ID_COLUMN = "loniimage|imagedataid|imageid|imageuid"
_FIELD_STRENGTH_COLUMN = "magneticfieldstrength|fieldstrength|magstrength|imagingprotocol"
_GRADE_COLUMN = "seriesquality|seriesqc"
_FIELD_STRENGTH_PATTERN = re.compile(r'Field Strength(?:">|=)([1-9](?:\.\d+)?)\b')
_TIMESTAMP_PATTERN = re.compile(r"/((?:19|20)\d\d)-(\d\d)-(\d\d)_(\d\d_\d\d_\d\d)")

# ADNI1 describes its processed images as `MPR; GradWarp; …`. Anywhere else, MPR alone is a multiplanar reformat.
_T1_PATTERN = re.compile(r"mp.?rage|^mpr(-r)?\s*($|[;_]\s*(;|_|grad|b1|n3))|spgr|t1", re.I)
_OTHER_IMAGE_PATTERN = re.compile(r"mask|locali[sz]er|scout|survey|calibration|mapping|hippo|flair|jacobian", re.I)
_REFORMAT_PATTERN = re.compile(
    r"mpr[ _]*(cor|tra|ax)|(rage|spgr).*[ _]mpr(?![a-z-])|^(cor|tra|ax|sag)[a-z]*[ _]+mpr$|re?format|registered", re.I
)
_REFORMAT_IMAGE_TYPES = frozenset(("MPR", "REFORMATTED", "PROJECTION"))
_CORRECTED_PATTERN = re.compile(r"gradwarp|dis3d", re.I)
# Siemens saves an uncorrected copy as `…_ND`, and GE as `ORIG …`.
_UNCORRECTED_PATTERN = re.compile(r"[ _]ND(?![A-Za-z])|^ORIG(?![A-Za-z])", re.I)
_COPY_MARKER_PATTERN = re.compile(rf"{_UNCORRECTED_PATTERN.pattern}|([ _]S\d+)?[ _]DIS[23]D|[\W_]", re.I)


class GradientCorrection(IntEnum):
    """Whether the distortion from gradient non-linearity is corrected, in order of preference."""

    CORRECTED = 0
    UNKNOWN = 1
    UNCORRECTED = 2


def find_exclusion_reason(description: str, image_type: frozenset[str] = frozenset()) -> str:
    """Return why a series is not a T1 scan of the head as acquired, or "" if it is one or has no `description`."""
    if not description:
        return ""
    # A derived image is described as `product <- source`.
    product = description.partition("<-")[0].strip()
    has_reformat_type = not _REFORMAT_IMAGE_TYPES.isdisjoint(image_type) and not _CORRECTED_PATTERN.search(product)
    if _REFORMAT_PATTERN.search(product) or has_reformat_type:
        return f"{description!r} is a reformat, not a T1 scan as it was acquired."
    if not _T1_PATTERN.search(product) or _OTHER_IMAGE_PATTERN.search(description):
        return f"{description!r} is not a T1 scan of the head."
    return ""


def classify_gradient_correction(description: str, image_type: frozenset[str]) -> GradientCorrection:
    if _CORRECTED_PATTERN.search(description) or "DIS3D" in image_type:
        return GradientCorrection.CORRECTED
    is_uncorrected = _UNCORRECTED_PATTERN.search(description) or "ND" in image_type
    return GradientCorrection.UNCORRECTED if is_uncorrected else GradientCorrection.UNKNOWN


def normalise_description(description: str) -> str:
    """Normalise a series description, so that a scan's corrected and uncorrected copies have the same one."""
    return _COPY_MARKER_PATTERN.sub("", description).lower()


def try_parse_id(text: str) -> int | None:
    """Parse the number in an id such as `I45108`, `S13408` or `45108`."""
    return try_parse_integer(text.lstrip("IDS"))


def _find_id(file: Path, name_pattern: str, directory_pattern: str) -> int | None:
    match = re.search(name_pattern, file.name) or re.fullmatch(directory_pattern, file.parent.name)
    return int(match[1]) if match else None


def find_image_id(file: Path) -> int | None:
    """Find the image id in a file name that ends in `_S13408_I45108`, or in the name of the file's directory."""
    return _find_id(file, r"(?:^|_)I(\d+)(?:[._]|$)", r"I(\d+)")


def find_series_id(file: Path) -> int | None:
    """Find the series id in a path. A processed image has a new image id, but the series id of its source."""
    return _find_id(file, r"_S(\d+)_I\d+", r"S(\d+)")


def find_timestamp(path: Path) -> tuple[date | None, str]:
    """Find the acquisition date and time of day in the last directory name such as `2006-04-18_08_20_30.0`."""
    for year, month, day, time in _TIMESTAMP_PATTERN.findall(path.as_posix())[-1:]:
        with suppress(ValueError):
            return date(int(year), int(month), int(day)), time
    return None, ""


def find_images(tree: FileTree) -> dict[int, Path]:
    """Map each image id to its NIfTI file or, failing that, to one of its DICOM files."""
    files = [
        directory / name for directory, names in tree.file_names.items() for name in names if has_dicom_suffix(name)
    ]
    files += tree.find_files(r".*\.nii(\.gz)?")
    adni_files = (file for file in files if SUBJECT_PATTERN.search(str(file)))
    return {image_id: file for file in adni_files if (image_id := find_image_id(file)) is not None}


@dataclass(frozen=True)
class QcResult:
    """The result of ADNI's MRI quality control. `grade` is from 1 (best) to 4, or None if it is not graded."""

    grade: float | None = None
    is_selected: bool = False


@dataclass(frozen=True)
class ImageMetadata:
    """Field strengths in tesla by image id, and quality control results by image id and by series id."""

    field_strengths: dict[int | None, float] = field(default_factory=dict)
    image_qc_results: dict[int | None, QcResult] = field(default_factory=dict)
    series_qc_results: dict[int | None, QcResult] = field(default_factory=dict)


def _find_field_strength(text: str) -> float | None:
    """Find the field strength in XML metadata, an imaging protocol or a single value."""
    match = _FIELD_STRENGTH_PATTERN.search(text)
    return try_parse_field_strength(match[1] if match else text[:16])


def _parse_qc_result(row: StudyRow) -> QcResult | None:
    # ADNI1's table has only `pass`. In the others, -1 means "not graded".
    grade = FAILING_GRADE if get_number(row, "pass") == 0 else get_number(row, _GRADE_COLUMN)
    is_selected = get_text(row, "seriesselected|serieschosen").lower() in ("1", "1.0", "true", "yes")
    result = QcResult(grade if grade and 1 <= grade <= FAILING_GRADE else None, is_selected)
    return result if result != QcResult() else None


def read_image_metadata(tables: StudyTables, metadata_files: Iterable[Path]) -> ImageMetadata:
    """Read the image and quality control tables among `tables`, and the XML `metadata_files`."""
    metadata = ImageMetadata()
    for row in tables.find_rows(_IMAGE_ID_COLUMN, _FIELD_STRENGTH_COLUMN, optional=True):
        if tesla := _find_field_strength(get_text(row, _FIELD_STRENGTH_COLUMN)):
            metadata.field_strengths[try_parse_id(get_text(row, _IMAGE_ID_COLUMN))] = tesla
    for path in metadata_files:
        # The pattern is ASCII, so the XML's declared encoding does not matter.
        if tesla := _find_field_strength(path.read_text("ascii", "replace")):
            metadata.field_strengths[find_image_id(path)] = tesla
    for selectors in (("loniuid", "pass"), (f"{_IMAGE_ID_COLUMN}|loniseries", _GRADE_COLUMN)):
        for row in tables.find_rows(*selectors, optional=True):
            if result := _parse_qc_result(row):
                metadata.image_qc_results[try_parse_id(get_text(row, _IMAGE_ID_COLUMN))] = result
                metadata.series_qc_results[try_parse_id(get_text(row, "loniseries|loniuid"))] = result
    for values_by_id in (metadata.field_strengths, metadata.image_qc_results, metadata.series_qc_results):
        values_by_id.pop(None, None)
    return metadata
