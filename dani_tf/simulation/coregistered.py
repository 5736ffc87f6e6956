"""`--also`: other images of the same visit, such as a FLAIR or a label map, warped by the T1's transform."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np

from dani_tf.deformation.composite_transform import CompositeTransform
from dani_tf.deformation.spline import interpolate_spline
from data_tools.errors import require
from data_tools.imaging.grid import transform_points
from data_tools.imaging.image import Scan
from data_tools.imaging.resampling import interpolate_voxels
from data_tools.io.files import PathLike
from data_tools.io.image_reader import ScanLike, get_scan_name, read_scan, resolve_existing_path

# An integer image is a label map if it has at most this many values, or if more than this fraction of its foreground
# voxels equal their neighbour along all three axes.
_MAX_OBVIOUS_LABEL_COUNT = 16
_MIN_CONSTANT_FRACTION = 0.25
# The overlap with the brain is tested on every so many of the brain's voxels.
_OVERLAP_STRIDE = 7
# It keeps an output's name within the 255 characters that file systems allow.
_MAX_NAME_LENGTH = 80


def resolve_coregistered_paths(paths: Sequence[PathLike]) -> dict[str, Path]:
    """The files of `--also`, by the names of their outputs."""
    paths_by_name: dict[str, Path] = {}
    for path in map(resolve_existing_path, paths):
        name = re.sub(r"[^A-Za-z0-9_-]+", "_", get_scan_name(path))[:_MAX_NAME_LENGTH]
        require(
            name.lower() not in map(str.lower, paths_by_name),
            f"Two images of --also are both called {name}, so one output would replace the other. Rename one.",
        )
        paths_by_name[name] = path
    return paths_by_name


@dataclass(frozen=True, eq=False)
class CoregisteredImage:
    """An image whose affine is in the T1's world coordinates. Its grid may differ from the T1's."""

    scan: Scan
    is_label_map: bool

    @classmethod
    def read_image(cls, image: ScanLike, t1: Scan, brain: np.ndarray) -> CoregisteredImage:
        """Read `image`. Raises `DaniError` if it does not overlap `brain`, which is a mask on the grid of `t1`."""
        scan = read_scan(image)
        samples = np.array(np.nonzero(brain))[:, ::_OVERLAP_STRIDE]
        require(
            scan.grid.is_in_view(transform_points(t1.grid.get_transform_to(scan.grid), samples)).any(),
            f"{scan.name} does not overlap the brain in {t1.name}. Register it to that scan first.",
        )
        return cls(scan, _is_label_map(scan.voxels))

    def apply_transform(self, transform: CompositeTransform) -> nib.Nifti1Image:
        """The warped image on its own grid: by nearest neighbour if it is a label map, or else by a cubic B-spline."""
        voxels = self.scan.voxels
        vectors = transform.resample_displacement(self.scan.grid).vectors
        is_displaced = vectors.any(axis=0)
        sources = np.array(np.nonzero(is_displaced), np.float32) + vectors[:, is_displaced]
        if self.is_label_map:
            values = interpolate_voxels(voxels, sources, order=0, mode="nearest")
        else:
            values = interpolate_spline(voxels, sources)
        warped = voxels.copy()
        warped[is_displaced] = np.clip(values, voxels.min(), voxels.max())
        description = "SIMULATED by dani: moved with the T1; not a real scan"
        return self.scan.to_nifti(warped.astype(np.int32) if self.is_label_map else warped, description=description)


def _is_label_map(voxels: np.ndarray) -> bool:
    """Whether `voxels` are labels, which must not be interpolated. Their most frequent value is the background."""
    if not np.array_equal(voxels, np.rint(voxels)):
        return False
    values, counts = np.unique(voxels, return_counts=True)
    if len(values) <= _MAX_OBVIOUS_LABEL_COUNT:
        return True
    is_constant = np.all([voxels == np.roll(voxels, 1, axis) for axis in range(3)], axis=0)
    return bool(is_constant[voxels != values[counts.argmax()]].mean() > _MIN_CONSTANT_FRACTION)
