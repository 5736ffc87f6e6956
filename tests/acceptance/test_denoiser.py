"""The bundled denoiser on real scans. These run where DANI_TEST_DATA names their directory."""

import numpy as np
import pytest
from known_misses import check_known_miss
from scipy import ndimage

from dani_tf import Denoiser, measure_scan
from dani_tf.analysis.denoising_effect import DenoisingEffect, TissueMasks
from dani_tf.evaluation.denoising_baselines import apply_non_local_means
from data_tools.anatomy.label_schema import PAPER_REGIONS
from data_tools.imaging.acquisition import add_masked_noise, compute_noise_sigma
from data_tools.io.image_reader import read_scan


@pytest.fixture(scope="module")
def denoiser():
    return Denoiser.load()


@pytest.fixture(scope="module")
def held_out_scan(real_data):
    """A stripped scan from a scanner that the denoiser was not trained on."""
    return next(real_data.glob("ixi-1mm-stripped/IXI279*"))


@pytest.fixture(scope="module")
def colin(real_data):
    """Part of an average of 27 scans, which has almost no noise."""
    return read_scan(real_data / "heads" / "colin27.nii.gz").voxels[50:140, 50:170, 40:140]


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.fixture(scope="module")
def before_and_after(denoiser, held_out_scan):
    scan = read_scan(held_out_scan)
    denoised = denoiser(scan.voxels)
    return scan, denoised, measure_scan(held_out_scan), measure_scan(scan.to_nifti(denoised, description=""))


def test_scanner_noise_is_removed_and_edges_are_preserved(before_and_after):
    scan, denoised, before, _ = before_and_after
    effect = DenoisingEffect.from_images(
        scan.voxels, denoised, TissueMasks.from_labels(read_scan(before.labels).voxels, scan.grid.voxel_mm)
    )
    assert effect.texture_ratio < 0.6
    assert effect.edge_gradient_ratio > 0.95


@pytest.mark.parametrize("region", PAPER_REGIONS)
def test_denoising_keeps_the_volumes(before_and_after, region):
    *_, before, after = before_and_after
    # A hippocampus moves by up to 1.1%, depending on the thread count.
    bound = 0.015 if "hippocampus" in region else 0.01
    check_known_miss(after.volumes[region] / before.volumes[region] - 1, target=0.01, regression_bound=bound)


def test_added_noise_is_removed_better_than_by_non_local_means(denoiser, held_out_scan):
    clean = read_scan(held_out_scan).voxels
    middle = np.argmax(np.count_nonzero(clean, axis=(1, 2)))
    clean = clean[middle - 12 : middle + 12, 80:180]
    sigma = compute_noise_sigma(clean, clean > 0, 10)
    noisy = add_masked_noise(clean, sigma, clean > 0, "gaussian", np.random.default_rng(0))
    deep = ndimage.binary_erosion(clean > 0, iterations=5)
    baseline = apply_non_local_means(noisy, sigma, patch=5, strength=0.4, distance=2)
    assert 20 * np.log10(compute_rms((baseline - clean)[deep]) / compute_rms((denoiser(noisy) - clean)[deep])) > 1


def test_a_clean_scan_is_kept(denoiser, colin):
    assert compute_rms(denoiser(colin) - colin) < 0.015 * compute_rms(colin)
