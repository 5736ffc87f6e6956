"""Conversion of DICOM directories and multiframe files to NIfTI, by dcm2niix."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from data_tools.errors import DaniError, require

_NO_DICOM_STATUS = 2
# What dcm2niix prints when the slices, their spacing or their orientation are in doubt. It may still exit with 0.
# Its other warnings are about names, slice timing and diffusion, on which no volume depends.
_GEOMETRY_WARNING_PATTERN = re.compile(
    r"missing images|images may be missing|missing DICOMs|partial volume|slices skipped"
    r"|interslice distance varies|slice positions repeated|orientation varies|PixelSpacing.*varies"
    r"|unable to determine (slice direction|slice thickness|spatial orientation)|bogus spatial matrix"
    r"|check orientation|FileSize <",
    re.IGNORECASE,
)


def is_dicom_file(path: Path) -> bool:
    """Whether `path` has a DICOM extension or, as many such files have none, the magic number after the preamble."""
    with path.open("rb") as file:
        return path.suffix.lower() in (".dcm", ".ima") or file.read(132)[128:] == b"DICM"


@contextmanager
def convert_dicom(source: Path) -> Iterator[Path]:
    """Yield a temporary NIfTI of the one series in `source`, which is a directory or an enhanced multiframe file.

    Raises `DaniError`, with dcm2niix's own reason, if the series is incomplete.
    """
    try:
        import dcm2niix
    except ImportError:
        raise DaniError(f"To read {source} as DICOM, install the converter: pip install dcm2niix") from None
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = source
        if source.is_file():
            # Given a file, dcm2niix would also convert its siblings.
            directory = Path(temporary_directory, "input")
            directory.mkdir()
            shutil.copyfile(source, directory / "image.dcm")
        # `-g i` ignores the user's own defaults file.
        options = ["-g", "i", "-b", "n", "-z", "n", "-f", "%s_%p", "-o", temporary_directory]
        result = subprocess.run(
            [dcm2niix.bin, *options, str(directory.resolve())],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
        series = sorted(Path(temporary_directory).glob("*.nii"))
        no_images_message = f"{source} holds no DICOM images. Give a scan's file, or the directory of one series."
        require(result.returncode != _NO_DICOM_STATUS, no_images_message)
        if reason := _describe_failure(result):
            raise DaniError(
                f'{source} is not one whole DICOM series. dcm2niix says: "{reason}" '
                "Copy or download the series again, into a directory of its own."
            )
        require(series, no_images_message)
        require(
            len(series) == 1,
            f"{source} holds {len(series)} series ({', '.join(file.stem for file in series)}). "
            "Give the directory of the T1-weighted series alone.",
        )
        yield series[0]


def _describe_failure(result: subprocess.CompletedProcess[str]) -> str:
    """Return dcm2niix's errors and geometry warnings, or an empty string if there are none."""
    lines = list(dict.fromkeys(line.strip() for line in result.stdout.splitlines()))
    reasons = [line for line in lines if _GEOMETRY_WARNING_PATTERN.search(line)]
    if result.returncode and not reasons:
        errors = [line for line in lines if line.startswith("Error")]
        reasons = [*(errors or lines[-3:]), f"Exit status {result.returncode}"]
    return " ".join(reason.removeprefix("Warning: ").rstrip(".") + "." for reason in reasons[:4])
