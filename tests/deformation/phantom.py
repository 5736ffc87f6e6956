"""A spherical head and its volume change requests, for the tests of the solver."""

import numpy as np

from data_tools.imaging.grid import Grid
from data_tools.imaging.image import Image, Scan

OUTER, SULCAL, VENTRICLE, HIPPOCAMPUS, WHITE, CORTEX = 1, 2, 51, 47, 81, 190
INTENSITIES = {OUTER: 0.25, SULCAL: 0.25, VENTRICLE: 0.25, HIPPOCAMPUS: 0.7, WHITE: 1.0, CORTEX: 0.7}
CENTRE_MM = 31.3


def build_spherical_phantom(voxel_mm):
    """The scan, its labels, and the mask of a sulcus that is too thin to be labelled."""
    shape = tuple(round(64 / spacing) for spacing in voxel_mm)
    z, y, x = (np.indices(shape).T * voxel_mm - CENTRE_MM).T
    radius = np.sqrt(z**2 + y**2 + x**2)
    masks = {
        VENTRICLE: np.sqrt(z**2 + y**2 + (x + 5) ** 2) < 9,
        HIPPOCAMPUS: np.sqrt(z**2 + y**2 + (x - 11) ** 2) < 5,
        WHITE: (radius < 19) & (np.abs(z - 13) > 3),
        SULCAL: (radius > 19) & (radius < 25) & (np.abs(y) < 2),
        CORTEX: radius < 25,
        OUTER: radius < 29,
    }
    labels = np.select(list(masks.values()), list(masks)).astype(np.uint8)
    voxels = np.select(list(masks.values()), [INTENSITIES[label] for label in masks], 0.1)
    thin_sulcus = (labels == CORTEX) & (np.abs(z - 13) < voxel_mm[0] / 2) & (radius < 17) & (np.abs(y) > 3)
    voxels[thin_sulcus] = 0.5
    voxels += np.random.default_rng(0).normal(0, 0.02, shape)
    image = Image(np.abs(voxels).astype(np.float32), Grid(shape, np.diag([*voxel_mm, 1.0])))
    return Scan.from_image("a spherical phantom", image), labels, thin_sulcus


def build_log_changes(percent_by_label):
    log_changes = np.zeros(256)
    log_changes[list(percent_by_label)] = np.log1p(np.array(list(percent_by_label.values())) / 100)
    return log_changes
