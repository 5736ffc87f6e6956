"""Reading acquisition parameters from a scan's DICOM header or JSON sidecar. No voxel is read."""

import json
import os
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

from data_tools.cohort.values import try_parse_field_strength
from data_tools.errors import DaniError
from data_tools.io.dicom import is_dicom_file

_FIELD_STRENGTH_TAG = 0x0018_0087
# A series directory may hold a few other files, such as a catalogue or a thumbnail.
_MAX_DICOM_ATTEMPTS = 5


@dataclass(frozen=True)
class ScanHeader:
    """A scan's field strength in tesla, and the values of its DICOM Image Type, such as ND or DIS3D."""

    field_strength: float | None = None
    image_type: frozenset[str] = frozenset()

    @classmethod
    def from_attributes(cls, attributes: Any) -> Self:
        """Parse a sidecar's dictionary or a pydicom data set, which use the same attribute names."""
        field_strength = try_parse_field_strength(str(attributes.get("MagneticFieldStrength", "")))
        return cls(field_strength, frozenset(re.findall(r"\w+", str(attributes.get("ImageType", "")))))


def read_sidecars(paths: Iterable[Path]) -> dict[str, Any]:
    """Merge the JSON files among `paths` that exist. Later files take precedence."""
    attributes: dict[str, Any] = {}
    for path in filter(Path.is_file, paths):
        try:
            attributes |= dict(json.loads(path.read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise DaniError(f"{path} is not a readable JSON object ({error}). Correct or remove it.") from None
    return attributes


def _list_sidecar_paths(scan: Path) -> list[Path]:
    """List the possible sidecars of `scan`: in XNAT's `BIDS/` directory beside `NIFTI/`, and beside the scan."""
    sibling_path = scan.with_name(re.sub(r"(?i)\.(nii|mgz|mgh|hdr|img)(\.gz)?$", "", scan.name) + ".json")
    xnat_path = re.sub(r"/NIFTI/((files/)?[^/]+)$", r"/BIDS/\1", sibling_path.as_posix())
    return [sibling_path] if xnat_path == sibling_path.as_posix() else [Path(xnat_path), sibling_path]


def _read_dicom_header(source: Path) -> ScanHeader:
    """Read the header of the file `source`, or of the first DICOM file in that directory."""
    from pydicom.filereader import read_partial  # Slow to import.

    children = (Path(parent, name) for parent, _, names in os.walk(source) for name in names if name[0] != ".")
    for path in islice(children if source.is_dir() else [source], _MAX_DICOM_ATTEMPTS):
        # pydicom raises many exception types for a corrupt or non-DICOM file, and warns about invalid values.
        with suppress(Exception), warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            return ScanHeader.from_attributes(read_partial(file, stop_when=lambda tag, *_: tag > _FIELD_STRENGTH_TAG))
    return ScanHeader()


def read_scan_header(scan: Path) -> ScanHeader:
    """Read the header of a DICOM directory or file, or else a file's sidecar. It is empty if neither is readable."""
    with suppress(DaniError, OSError):
        if scan.is_dir() or is_dicom_file(scan):
            return _read_dicom_header(scan)
        return ScanHeader.from_attributes(read_sidecars(_list_sidecar_paths(scan)))
    return ScanHeader()
