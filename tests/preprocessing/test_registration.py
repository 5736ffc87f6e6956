"""Registration to the template: accuracy in any pose, and rejection of images that are not heads."""

import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from dani_tf.models.segmenter.inference import HEAD_MODELS
from data_tools.anatomy.template import COARSE_GRID, ICBM_GRID, get_coarse_template, read_template
from data_tools.errors import DaniError
from data_tools.imaging.grid import Grid
from data_tools.imaging.image import Image
from data_tools.imaging.resampling import resample_image
from data_tools.io.image_reader import read_scan
from data_tools.preprocessing.registration import Correspondences, fit_affine

SEEDS = st.integers(0, 2**32 - 1)


def compute_rms_error_mm(actual, expected):
    """Return the RMS distance between two 4x4 affines to the template, over the template's brain."""
    points = apply_affine(COARSE_GRID.affine, np.argwhere(get_coarse_template()[1] > 0.5))
    errors = apply_affine(actual @ np.linalg.inv(expected), points) - points
    return np.sqrt(np.square(errors).sum(axis=1).mean())


def draw_rigid_transform(rng):
    return from_matvec(Rotation.random(rng=rng).as_matrix(), rng.normal(0, 100, 3))


def register_voxels(voxels, affine):
    """Return the 4x4 affine to the template."""
    return HEAD_MODELS.register_scan(read_scan(nib.Nifti1Image(np.float32(voxels), affine))).to_template.matrix


@pytest.fixture(scope="module")
def upright_registration(head):
    scan = read_scan(head)
    return scan, HEAD_MODELS.register_scan(scan).to_template.matrix


def test_a_known_affine_is_recovered():
    linear = Rotation.from_rotvec([0.3, -0.2, 0.25]).as_matrix() @ np.diag([1.15, 1.05, 1.2])
    expected = from_matvec(linear, [12, -20, 9])
    grid = Grid.create_axial((100, 110, 100), voxel_mm=2, centre_mm=(-10, 0, 0))
    template = Image(ndimage.gaussian_filter(read_template(), 0.7), ICBM_GRID)
    voxels = resample_image(template, grid.apply_transform(expected)).voxels
    assert compute_rms_error_mm(register_voxels(voxels, grid.affine), expected) < 0.5


@settings(max_examples=10)
@given(SEEDS)
def test_any_rotation_and_origin_of_the_header_gives_the_same_registration(upright_registration, seed):
    scan, expected = upright_registration
    transform = draw_rigid_transform(np.random.default_rng(seed))
    actual = register_voxels(scan.voxels, transform @ scan.grid.affine)
    assert compute_rms_error_mm(actual @ transform, expected) < 0.5


@given(SEEDS)
def test_the_affine_fit_restores_the_sign_of_x_and_ignores_outliers(seed):
    rng = np.random.default_rng(seed)
    expected = np.diag([1.1, 1.0, 1.2, 1]) @ draw_rigid_transform(rng)
    template_mm = rng.uniform([-40, -80, -50], [65, 60, 70], (500, 3))
    predicted_mm = np.column_stack([np.abs(template_mm[:, 0]), template_mm[:, 1:]])
    predicted_mm[:50] = rng.uniform(0, 80, (50, 3))
    source_mm = apply_affine(np.linalg.inv(expected), template_mm)
    affine, _ = fit_affine(Correspondences(source_mm.T, predicted_mm.T, np.ones(500)))
    assert compute_rms_error_mm(affine, expected) < 0.5


def generate_object(kind):
    coordinates_mm = 2.0 * (np.indices((100, 110, 100)) - 50)
    radius = np.linalg.norm(coordinates_mm / np.reshape([66, 82, 62], (3, 1, 1, 1)), axis=0)
    return {
        "ball": np.linalg.norm(coordinates_mm, axis=0) < 80,
        "cylinder": np.hypot(*coordinates_mm[:2]) < 70,
        "ellipsoid in a shell": (radius < 1) + 1.5 * (np.abs(radius - 1.15) < 0.05),
        "smooth noise": ndimage.gaussian_filter(np.random.default_rng(0).normal(size=radius.shape), 4).clip(0),
    }[kind]


@pytest.mark.parametrize("kind", ["ball", "cylinder", "ellipsoid in a shell", "smooth noise"])
def test_an_object_that_is_not_a_head_is_rejected(kind):
    with pytest.raises(DaniError, match="it is no T1 head"):
        register_voxels(generate_object(kind), np.diag([2.0, 2, 2, 1]))


def test_registration_does_not_import_tensorflow(head):
    code = (
        "import sys; from dani_tf.models.segmenter.inference import HEAD_MODELS;"
        "from data_tools.io.image_reader import read_scan;"
        "HEAD_MODELS.register_scan(read_scan(sys.argv[1])); print('tensorflow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, head], text=True).strip() == "False"


# The correlations are those that the registration of format 2 reached, minus 0.01.
@pytest.mark.parametrize(
    ("name", "min_correlation"),
    [
        ("heads/IXI533-Guys-1066-T1.nii.gz", 0.775),
        ("two-visits/study1_T1W.nii.gz", 0.793),
        ("two-visits/study2_T1W.nii.gz", 0.76),
        ("head-positions/left-side.nii.gz", 0.66),
        ("lesions/P50_visit2_T1w.nii.gz", 0.628),
        ("manual-labels/1128_T1w.nii.gz", 0.782),
    ],
)
def test_real_heads_register_in_a_random_pose(real_data, name, min_correlation):
    scan = read_scan(real_data / name)
    upright = HEAD_MODELS.register_scan(scan)
    assert upright.correlation > min_correlation
    transform = draw_rigid_transform(np.random.default_rng(len(name)))
    rotated = register_voxels(scan.voxels, transform @ scan.grid.affine)
    assert compute_rms_error_mm(rotated @ transform, upright.to_template.matrix) < 1
