"""The ICBM152 2009a symmetric template (Fonov et al. 2009, 2011), and the grid of prepared scans."""

from functools import cache
from pathlib import Path

import numpy as np

from data_tools.imaging.grid import Grid, build_isotropic_grid
from data_tools.imaging.image import Image
from data_tools.imaging.resampling import resample_image

# 128x128 slices, as in the DANI-Net paper, that contain any brain and its CSF after an affine registration.
TEMPLATE_GRID = Grid.create_axial((104, 128, 128), voxel_mm=1.6, centre_mm=(0.0, -17.0, 7.0))
ICBM_GRID = Grid.create_axial((189, 233, 197), voxel_mm=1.0, centre_mm=(0.0, -18.0, 22.0))
BRAIN_CENTRE_MM = np.array([0.0, -18.0, 10.0])
# The template's size over a typical head's, along each axis.
TYPICAL_SCALE = 1.1
# 3 mm suffices for an affine registration. The brainstem needs a margin below it.
COARSE_GRID = build_isotropic_grid(ICBM_GRID, 3.0).crop_to_box((slice(-3, 63), slice(0, 78), slice(0, 66)))
# Written by scripts/build_template.py.
TEMPLATE_FILE = Path(__file__).parent / "assets" / "icbm152.npz"


def read_template(kind: str = "t1") -> np.ndarray:
    """Read the T1 brain image ("t1") or a tissue probability map ("gm", "wm"), from 0 to 255 on `ICBM_GRID`."""
    with np.load(TEMPLATE_FILE) as file:
        left_half = file[kind]
    return np.concatenate([left_half, left_half[..., -2::-1]], axis=-1, dtype=np.float32)


@cache
def get_coarse_template() -> tuple[np.ndarray, np.ndarray]:
    """Return the T1 image, from 0 to 1, and the brain fraction of each voxel, on `COARSE_GRID`."""
    t1 = read_template() / 255
    t1, brain_fraction = (
        resample_image(Image(np.asarray(values, np.float32), ICBM_GRID), COARSE_GRID, antialias=True).voxels
        for values in (t1, t1 > 0)
    )
    return t1, brain_fraction
