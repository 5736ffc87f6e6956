"""The probabilistic atlas: the prior probability of each structure at each voxel of template space, in percent.

A structure's probability includes its substructures', so those of the parent structures alone sum to 100.
"""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np
from scipy import ndimage

from data_tools.anatomy.label_schema import (
    PARENT_BY_STRUCTURE,
    PARENT_STRUCTURE_COUNT,
    STRUCTURE_BY_LABEL,
    STRUCTURE_LABELS,
    STRUCTURES,
)
from data_tools.imaging.grid import Grid
from data_tools.imaging.image import Image
from data_tools.imaging.resampling import resample_image

ATLAS_GRID = Grid.create_axial((90, 108, 90), voxel_mm=2.0, centre_mm=(0.0, -17.0, 7.0))
# Written by scripts/build_segmenter.py.
ATLAS_FILE = Path(__file__).parent / "assets" / "atlas.npz"
# The atlas and the segmenter have every structure but the last, which is the sulcal CSF.
ATLAS_STRUCTURE_COUNT = len(STRUCTURES) - 1


def build_atlas(label_images: Iterable[tuple[np.ndarray, Grid]]) -> np.ndarray:
    """Average MUSE labels in template space and their mirror images to percentages (slice, row, column, structure)."""
    counts = np.zeros((*ATLAS_GRID.shape, ATLAS_STRUCTURE_COUNT), np.float32)
    one_hot = np.eye(len(STRUCTURES), ATLAS_STRUCTURE_COUNT, dtype=np.float32)
    with_parents = np.maximum(one_hot, one_hot[PARENT_BY_STRUCTURE])
    for labels, grid in label_images:
        counts += with_parents[STRUCTURE_BY_LABEL[resample_image(Image(labels, grid), ATLAS_GRID, order=0).voxels]]
    counts = ndimage.gaussian_filter(counts + counts[:, :, ::-1], (0.5, 0.5, 0.5, 0))
    return np.round(100 * counts / counts[..., :PARENT_STRUCTURE_COUNT].sum(axis=-1, keepdims=True)).astype(np.uint8)


@cache
def read_atlas() -> np.ndarray:
    """Return the bundled atlas (slice, row, column, structure) on `ATLAS_GRID`."""
    with np.load(ATLAS_FILE) as file:
        return file["percent"]


def sample_atlas(points_mm: np.ndarray) -> np.ndarray:
    """Return the percentages (n, structure) of the voxels nearest to `points_mm` (3, n) in template space."""
    coordinates = np.rint(ATLAS_GRID.to_voxels(points_mm)).astype(np.intp)
    indices = np.ravel_multi_index(tuple(coordinates), ATLAS_GRID.shape, mode="clip")
    return read_atlas().reshape(-1, ATLAS_STRUCTURE_COUNT).take(indices, axis=0)


def sample_atlas_labels(grid: Grid) -> np.ndarray:
    """Return the label of the most probable parent structure at each voxel of a `grid` in template space."""
    points_mm = grid.compute_points_mm()
    structures = sample_atlas(points_mm)[:, :PARENT_STRUCTURE_COUNT].argmax(axis=1)
    return STRUCTURE_LABELS[structures, (points_mm[0] > 0).astype(int)].reshape(grid.shape)
