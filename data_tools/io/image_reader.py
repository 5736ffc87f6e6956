"""Reading and validating scans. Every command reads its images through `read_scan`."""

import math
import os
import re
import zlib
from pathlib import Path

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.affines import voxel_sizes
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import ImageFileError
from nibabel.freesurfer.mghformat import MGHError
from nibabel.openers import ImageOpener
from nibabel.orientations import apply_orientation
from nibabel.spatialimages import HeaderDataError, SpatialImage
from nibabel.volumeutils import apply_read_scaling

from data_tools.errors import DaniError, require
from data_tools.imaging.grid import Grid
from data_tools.imaging.image import Scan
from data_tools.io.dicom import convert_dicom, is_dicom_file
from data_tools.io.files import PathLike

MAX_AXIS_LENGTH = 1024
MAX_VOXEL_COUNT = 512_000_000
# FreeSurfer stores metadata after the voxels. At most this much is read to reach the end of the file.
_MAX_TRAILING_BYTES = 64_000_000
ScanLike = PathLike | SpatialImage
IMAGE_READ_ERRORS = (
    ImageFileError,
    HeaderDataError,
    OSError,
    EOFError,
    ValueError,
    TypeError,
    KeyError,
    MGHError,
    zlib.error,
)
# Formats that nibabel does not read, by extension: the format's name, and a command that converts it to NIfTI.
_SIMPLEITK_COMMAND = "python -c \"import SimpleITK as s; s.WriteImage(s.ReadImage('IN'), 'OUT.nii.gz')\""
_UNSUPPORTED_FORMATS = {
    (".nrrd", ".nhdr"): ("NRRD", _SIMPLEITK_COMMAND),
    (".mha", ".mhd"): ("MetaImage", _SIMPLEITK_COMMAND),
    (".mif", ".mih", ".mif.gz"): ("MRtrix", "mrconvert IN OUT.nii.gz"),
}


def read_scan(source: ScanLike) -> Scan:
    """Read a NIfTI, MGZ or Analyze file, a DICOM directory or multiframe file, or a nibabel image.

    Raises `DaniError`, naming the file and the cause, for anything but one real-valued volume or slice.
    """
    require(
        isinstance(source, SpatialImage | str | os.PathLike),
        f"A scan is a path or a nibabel image, not a {type(source).__name__}. "
        "An array needs its affine: nibabel.Nifti1Image(array, affine).",
    )
    name = (
        source.get_filename() or "the image" if isinstance(source, SpatialImage) else str(resolve_existing_path(source))
    )
    try:
        if isinstance(source, SpatialImage):
            return _convert_to_scan(source, name)
        if Path(name).is_dir() or is_dicom_file(Path(name)):
            with convert_dicom(Path(name)) as file:
                scan = _convert_to_scan(nib.load(file, mmap=False), name)
            require(
                Path(name).is_dir() or min(scan.grid.shape) > 1,
                f"{name} is a single DICOM slice. Give the directory of its series.",
            )
            return scan
        for extensions, (kind, converter) in _UNSUPPORTED_FORMATS.items():
            require(
                not name.lower().endswith(extensions),
                f"{name} is a single {kind} file, which dani does not read. Convert it to NIfTI with: {converter}",
            )
        return _convert_to_scan(nib.load(name), name)
    except MemoryError:
        raise DaniError(f"{name} is too large for this machine's memory. Downsample it, or crop it.") from None
    except IMAGE_READ_ERRORS as error:
        cause = " ".join(str(error).split())
        raise DaniError(
            f"{name} cannot be read: it is truncated, damaged or not an image ({cause}). "
            "Give a whole NIfTI, MGZ or Analyze file, or a directory of DICOM files."
        ) from error


def resolve_existing_path(source: PathLike) -> Path:
    path = Path(source).expanduser().absolute()
    require(path.exists(), f"{path} does not exist. Check the path.")
    return path


def get_scan_name(path: Path) -> str:
    """Return the file name without the extensions of its image format."""
    return re.sub(r"\.(nii|mgz|mgh|hdr|img|dcm|ima)(\.gz)?$", "", path.name, flags=re.IGNORECASE)


def list_source_files(*paths: Path | None) -> list[Path]:
    """Return every file that is read for the scans at `paths`, such as both files of an Analyze pair."""
    return [file for path in paths if path for file in _list_image_files(path)]


def read_file_stats(*paths: Path | None) -> list[tuple[str, int, int]]:
    """Return the path, size and mtime of each source file, to detect a change without reading the file."""
    files = (file for file in list_source_files(*paths) if file.exists())
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def _list_image_files(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted(file for file in path.rglob("*") if file.is_file())
    stem, dot, extension = path.name.removesuffix(".gz").rpartition(".")
    if extension.lower() not in ("hdr", "img"):
        return [path]
    extensions = (
        f"{suffix}{compression}" for suffix in ("hdr", "img", "mat", "HDR", "IMG") for compression in ("", ".gz")
    )
    return [file for suffix in extensions if (file := path.with_name(stem + dot + suffix)).exists()]


def _scale_to_millimetres(affine: np.ndarray, image: SpatialImage) -> np.ndarray:
    """Convert `affine` from the header's metres or microns, unless its voxel sizes are plausible in millimetres."""
    code = int(image.header["xyzt_units"]) & 7 if isinstance(image.header, nib.Nifti1Header) else 0
    mm_per_unit = 1.0 if 0.05 < np.median(voxel_sizes(affine)) < 20 else {1: 1e3, 3: 1e-3}.get(code, 1.0)
    return np.diag([mm_per_unit, mm_per_unit, mm_per_unit, 1]) @ affine


def _convert_to_scan(image: object, name: str) -> Scan:
    if not isinstance(image, SpatialImage):
        raise DaniError(f"{name} is not a volume. Give a T1-weighted scan.")
    shape = tuple(int(n) for n in image.shape)
    require(
        max(shape[:3]) <= MAX_AXIS_LENGTH and math.prod(shape) <= MAX_VOXEL_COUNT,
        f"{name} claims a shape of {shape}, past the limit of {MAX_AXIS_LENGTH} voxels a side and "
        f"{MAX_VOXEL_COUNT // 10**6} M in all. Check the header, or downsample the scan.",
    )
    require(math.prod(shape[3:]) == 1, f"{name} is a 4D series of shape {shape}. Give one 3D T1-weighted volume.")
    require(sum(n > 1 for n in shape) >= 2 and min(shape) > 0, f"{name} has shape {shape}: it is no image.")
    kind = image.get_data_dtype().kind
    require(kind != "c", f"{name} holds complex values. Give the magnitude image.")
    require(kind in "iufb", f"{name} holds RGB colours. Give the grey-scale scan.")
    affine = image.header.get_best_affine() if image.affine is None else image.affine
    require(
        np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3,
        f"{name} has an affine that cannot be inverted. Repair its qform or sform.",
    )

    affine = _scale_to_millimetres(affine, image)
    file_grid = Grid((*shape, 1)[:3], np.array(affine, dtype=float))
    order = file_grid.get_axial_orientation()
    stored = _read_voxels(image).reshape(file_grid.shape)
    # The stored type is often a quarter of the size, so a huge empty file is refused before it is converted.
    require(stored.min() != stored.max(), f"{name} is empty: every voxel is {stored.flat[0]:g}.")
    voxels = np.array(apply_orientation(stored, order), np.float32, order="C")
    if stored.dtype.kind == "f":
        voxels[~np.isfinite(voxels)] = 0
    require(voxels.min() < voxels.max(), f"{name} is empty: every voxel is {voxels.flat[0]:g}.")

    header = image.header
    code = int(header["sform_code"] or header["qform_code"]) if isinstance(header, nib.Nifti1Header) else 0
    notes: tuple[str, ...] = ()
    if not code and isinstance(header, nib.AnalyzeHeader) and np.allclose(affine, header.get_base_affine()):
        notes = (
            "The file has no orientation. Its first axis is assumed to run from the person's right to "
            "their left; if it does not, left and right are swapped.",
        )
    is_simulated = isinstance(header, nib.AnalyzeHeader) and b"not a real scan" in header["descrip"].item()
    return Scan(name, voxels, file_grid.apply_orientation(order), file_grid, shape[:3], code or 1, notes, is_simulated)


def _read_voxels(image: SpatialImage) -> np.ndarray:
    """Return the voxel values, in the stored dtype unless the header scales them.

    nibabel stops at the last voxel, so it never verifies gzip's checksum. This reads the file to its end.

    Raises:
        EOFError: If the file holds less than its header claims.
        OSError: If its checksum is wrong.
    """
    proxy = image.dataobj
    if not isinstance(proxy, ArrayProxy) or not isinstance(proxy.file_like, str):
        return np.asarray(proxy, dtype=np.float32)
    path = Path(proxy.file_like)
    expected_bytes = proxy.offset + math.prod(map(int, proxy.shape)) * proxy.dtype.itemsize
    # ISA-L decompresses several times faster than zlib.
    with igzip.open(path) if path.suffix.lower() in (".gz", ".mgz") else ImageOpener(str(path)) as file:
        try:
            # Pages that are never written are not committed, so a header that overstates the size costs no memory.
            content = np.empty(expected_bytes, np.uint8)
            read_bytes = file.readinto(content.data)
            file.read(_MAX_TRAILING_BYTES)
        except isal_zlib.error as error:  # type: ignore[misc]  # Its stub calls the class an instance.
            raise OSError(error) from error
    if read_bytes < expected_bytes:
        raise EOFError(f"its header claims {expected_bytes:,} bytes, and it holds {read_bytes:,}")
    stored = content[proxy.offset :].view(proxy.dtype).reshape(proxy.shape, order=proxy.order)
    return apply_read_scaling(stored, np.float32(proxy.slope), np.float32(proxy.inter))
