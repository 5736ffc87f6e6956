"""Writing NIfTI files."""

from pathlib import Path

import nibabel as nib
from isal import igzip

from data_tools.io.files import write_atomically


def write_image(image: nib.Nifti1Image, path: Path) -> None:
    """Write `.nii` or `.nii.gz` atomically. ISA-L compresses several times faster than zlib."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if path.suffix.lower() != ".gz":
            image.to_stream(file)
            return
        with igzip.IGzipFile("", "wb", 1, file, mtime=0) as compressed:
            image.to_stream(compressed)
