"""Regional changes in a single slice: the standard error, and the through-plane correction."""

import nibabel as nib
import numpy as np
from morphometry.helpers import load_phantom_slice, measure_ventricles, read_slice_timepoint, simulate_expansion
from scipy import ndimage

from dani_tf.analysis.change import read_timepoint
from dani_tf.morphometry.timepoint import Timepoint
from data_tools.anatomy.clustering import VENTRICLE


def test_noise_increases_the_standard_error(slices):
    rescan = simulate_expansion(load_phantom_slice(slices), 0)
    voxels = rescan.get_fdata()
    noise = np.random.default_rng(0).normal(0, 20, voxels.shape)
    noisy_rescan = nib.Nifti1Image(np.abs(voxels + noise) * (voxels > 0), rescan.affine)
    baseline = read_slice_timepoint(slices)
    clean, noisy = (measure_ventricles(baseline, read_timepoint(x, aligned=True)) for x in (rescan, noisy_rescan))
    assert noisy.sd > 1.3 * clean.sd
    assert abs(clean.percent) < 1


def test_through_plane_expansion_is_measured_without_a_displacement(slices):
    after = read_slice_timepoint(slices)
    ventricles = after.segmentation.labels == VENTRICLE
    row, column = np.rint(ndimage.center_of_mass(ndimage.binary_erosion(ventricles[0]))).astype(int)
    partial_volume = np.zeros_like(ventricles)
    partial_volume[:, row + 6 : row + 12, column:] = True
    partial_volume &= ventricles
    # At the first timepoint, these pixels include part of the ventricle's superior wall.
    voxels = after.scan.voxels + partial_volume * np.float32(0.2 * after.white_matter_intensity)
    before = Timepoint.from_aligned_scan(after.scan.replace_voxels(voxels), after.segmentation)
    assert 0.4 < measure_ventricles(before, after).log_change / (partial_volume.sum() / ventricles.sum()) < 1
