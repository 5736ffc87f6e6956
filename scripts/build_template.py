"""Rebuild the bundled template: python scripts/build_template.py SOURCE_DIRECTORY

SOURCE_DIRECTORY holds the brain-only, 8-bit ICBM152 2009a symmetric T1 image and tissue maps, as nilearn 0.14 has them
in `nilearn/datasets/data`. They are exactly symmetric, so only the left half is stored.
"""

import sys
from pathlib import Path

import numpy as np

from data_tools.anatomy.template import ICBM_GRID, TEMPLATE_FILE
from data_tools.io.image_reader import read_scan


def read_left_half(path: Path) -> np.ndarray:
    scan = read_scan(path)
    if not (scan.grid.is_equivalent_to(ICBM_GRID) and np.array_equal(scan.voxels, scan.voxels[..., ::-1])):
        sys.exit(f"{path} is not the symmetric ICBM152 2009a template at 1 mm.")
    return np.rint(255 * scan.voxels[..., : ICBM_GRID.shape[2] // 2 + 1] / scan.voxels.max()).astype(np.uint8)


if __name__ == "__main__":
    paths = {
        kind: Path(sys.argv[1], f"mni_icbm152_{kind}_tal_nlin_sym_09a_converted.nii.gz") for kind in ("t1", "gm", "wm")
    }
    np.savez_compressed(TEMPLATE_FILE, allow_pickle=False, **{kind: read_left_half(p) for kind, p in paths.items()})
