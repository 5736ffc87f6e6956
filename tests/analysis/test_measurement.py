"""`measure_scan`: the volumes are invariant to a scan's geometry and bias, and other images are rejected."""

import nibabel as nib
import numpy as np
import pytest
from known_misses import check_known_miss
from nibabel.processing import resample_from_to
from scipy import ndimage
from scipy.spatial.transform import Rotation

from dani_tf import DaniError, measure_scan
from data_tools.anatomy.label_schema import PAPER_REGIONS


def reorder_axes(voxels, affine, brain_mask):
    return nib.Nifti1Image(voxels, affine).as_reoriented([[2, -1], [0, -1], [1, 1]])


def resample_obliquely(voxels, affine, brain_mask):
    voxel_mm = np.array([1.2, 1.2, 1.6])
    shape = np.ceil(np.array([200, 240, 220]) / voxel_mm).astype(int)
    linear = Rotation.from_rotvec((14, 0, 8), degrees=True).as_matrix() * voxel_mm
    origin_mm = nib.affines.apply_affine(affine, np.array(voxels.shape) / 2) - linear @ shape / 2
    return resample_from_to(
        nib.Nifti1Image(voxels, affine), (shape, nib.affines.from_matvec(linear, origin_mm)), order=3
    )


def strip_with_nan(voxels, affine, brain_mask):
    return nib.Nifti1Image(np.where(brain_mask, voxels * 1e4, np.float32("nan")), affine)


def deface_and_reset_origin(voxels, affine, brain_mask):
    _, anterior, superior = np.indices(voxels.shape)
    return nib.Nifti1Image(voxels * (brain_mask | (anterior < 75) | (superior > 45)), np.diag([2, 2, 2, 1]))


def add_neck(voxels, affine, brain_mask):
    neck = np.zeros((*voxels.shape[:2], 60), "f4")
    neck[25:-25, 20:-35] = np.percentile(voxels, 85)
    return nib.Nifti1Image(np.concatenate([neck, voxels], axis=2), affine)


def add_bias_field(voxels, affine, brain_mask):
    return nib.Nifti1Image(np.float32(voxels * np.exp(np.linspace(-0.5, 0.5, voxels.shape[1]))[:, None]), affine)


@pytest.fixture(scope="module")
def reference(head):
    return measure_scan(head)


@pytest.mark.parametrize(
    "modify_image",
    [reorder_axes, resample_obliquely, strip_with_nan, deface_and_reset_origin, add_neck, add_bias_field],
)
def test_volumes_and_laterality_are_invariant(head, reference, modify_image):
    original = nib.load(head)
    image = modify_image(original.get_fdata(dtype="f4"), original.affine, reference.labels.get_fdata() > 0)
    measurement = measure_scan(image)
    assert measurement.labels.shape == image.shape
    for region in (name for name in PAPER_REGIONS if name != "ventricles"):
        tolerance = 0.08 if "hippocampus" in region else 0.04
        assert measurement.volumes[region] == pytest.approx(reference.volumes[region], rel=tolerance), region
    left_mm, right_mm = (
        nib.affines.apply_affine(image.affine, ndimage.center_of_mass(measurement.labels.get_fdata() == label))
        for label in (48, 47)
    )
    assert left_mm[0] < right_mm[0] - 30
    # These small ventricles are underestimated by 6.1% on the oblique grid.
    bound = 0.068 if modify_image is resample_obliquely else 0.04
    error = measurement.volumes["ventricles"] / reference.volumes["ventricles"] - 1
    check_known_miss(error, target=0.04, regression_bound=bound)


INVALID_IMAGES = {
    "noise": lambda voxels: np.random.default_rng(0).uniform(0, 100, voxels.shape),
    "T2-like": lambda voxels: ndimage.binary_fill_holes(voxels > 0.3 * voxels.max()) * (voxels.max() - voxels),
    "single slice": lambda voxels: voxels[:, :, 50:51],
}


@pytest.mark.parametrize("kind", INVALID_IMAGES)
def test_an_image_that_is_not_a_t1_head_is_rejected(head, kind):
    image = nib.load(head)
    with pytest.raises(DaniError, match=r"quality control|no whole head"):
        measure_scan(nib.Nifti1Image(np.float32(INVALID_IMAGES[kind](image.get_fdata())), image.affine))
