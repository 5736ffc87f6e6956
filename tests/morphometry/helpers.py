"""Pairs of images with a known volume change."""

import nibabel as nib
import numpy as np
from scipy import ndimage

from dani_tf.analysis.change import measure_change, read_timepoint
from dani_tf.morphometry.expected_change import FollowUp


def simulate_expansion(image, strain, *, shift=(0, 0, 0), seed=0):
    """Scale the centre of `image` by 1 + `strain` within a fixed surface, and change its gamma, bias and noise."""
    voxels = np.asarray(image.dataobj, np.float32)
    shape = np.reshape(voxels.shape, (3, 1, 1, 1))
    centre = (shape - 1) / 2
    offsets = np.indices(voxels.shape) - centre + np.reshape(shift, (3, 1, 1, 1))
    radius_mm = np.linalg.norm(offsets * np.reshape(image.header.get_zooms(), (3, 1, 1, 1)), axis=0)
    scale = 1 + np.interp(radius_mm, [45, 58], [strain, 0])
    warped = np.maximum(ndimage.map_coordinates(voxels, offsets / scale + centre, mode="nearest"), 0)
    white_intensity = np.percentile(voxels[voxels > 0], 90)
    noise = np.random.default_rng(seed).normal(0, 0.015, voxels.shape)
    rescan = np.abs((warped / white_intensity) ** 1.1 * np.exp(0.1 * offsets[1] / shape[1]) + noise)
    foreground = ndimage.map_coordinates(voxels > 0, offsets + centre, order=0, mode="nearest")
    return nib.Nifti1Image(np.float32(300 * rescan * foreground), image.affine)


def load_phantom_slice(slices_directory):
    return nib.load(slices_directory / "t1" / "phantom5n070_1.nii.gz")


def read_slice_timepoint(slices_directory):
    return read_timepoint(load_phantom_slice(slices_directory), aligned=True)


def measure_ventricles(first, second):
    """Return the `RegionalChange` of the ventricles between two timepoints."""
    return measure_change(first, second, FollowUp()).regions["ventricles"]
