"""The cropped and chunked resampling of a transform equals SciPy's on the whole grid."""

from types import SimpleNamespace

import numpy as np
import pytest
from nibabel.affines import from_matvec
from nibabel.eulerangles import euler2mat
from scipy import ndimage

from dani_tf.deformation import spline
from dani_tf.deformation.composite_transform import CompositeTransform
from dani_tf.deformation.ground_truth import build_ground_truth
from data_tools.imaging.grid import Grid, transform_points
from data_tools.imaging.image import Image, Scan
from data_tools.imaging.resampling import resample_image

POSE = from_matvec(euler2mat(0.1, -0.05, 0.08), [3, -2, 16])
RESCAN = SimpleNamespace(pose=POSE)
GRID = Grid.create_axial((30, 30, 30), voxel_mm=4, centre_mm=(0, 0, 0))
SCAN = Scan.from_image("an empty scan", Image(np.zeros(GRID.shape, np.float32), GRID))


def generate_noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize(("shape", "xla_threshold"), [((20, 25, 30), 0), ((20, 25, 30), 10**9), ((1, 25, 30), 10**9)])
def test_spline_resampling_equals_scipys(monkeypatch, shape, xla_threshold):
    monkeypatch.setattr(spline, "_MIN_XLA_POINT_COUNT", xla_threshold)
    monkeypatch.setattr(spline, "_CHUNK_SIZE", 4000)
    image = Image(generate_noise(*shape), Grid(shape, np.eye(4)))
    target = Grid((shape[0], 27, 22), POSE)
    expected = resample_image(image, target, order=3, mode="nearest").voxels
    np.testing.assert_allclose(spline.resample_spline(image.voxels, image.grid, target), expected, atol=1e-4)


@pytest.mark.parametrize("first_slice", [8, 0], ids=["interior", "truncated"])
def test_a_displacement_is_resampled_over_its_whole_support(first_slice):
    target = Grid.create_axial((40, 30, 35), voxel_mm=5, centre_mm=(1, 2, 3))
    mask = np.zeros(GRID.shape, bool)
    mask[first_slice:20, 10:22, 9:18] = True
    transform = CompositeTransform(SCAN, mask, generate_noise(3, mask.sum()), RESCAN)
    indices = np.indices(target.shape).reshape(3, -1)
    sources = transform_points(target.apply_transform(POSE).get_transform_to(GRID), indices)
    vectors = transform.build_displacement_field().vectors
    sources += [ndimage.map_coordinates(component, sources, order=1, mode="nearest") for component in vectors]
    expected = transform_points(GRID.get_transform_to(target), sources) - indices
    np.testing.assert_allclose(transform.resample_displacement(target).vectors.reshape(3, -1), expected, atol=1e-4)


def test_the_pose_of_a_rescan_preserves_the_jacobians_variation():
    mask = np.pad(np.ones((20, 20, 20), bool), 5)
    # Trilinear interpolation would attenuate this wavelength of six voxels by a tenth.
    displacement = 0.05 * np.sin(np.array(np.nonzero(mask), np.float32))
    transforms = (CompositeTransform(SCAN, mask, displacement, rescan) for rescan in (None, RESCAN))
    unposed, posed = (build_ground_truth(transform, np.uint8(mask))["jacobian"].get_fdata() for transform in transforms)
    expected = resample_image(Image(unposed, GRID), GRID.apply_transform(POSE), order=5, mode="nearest").voxels
    assert np.std(posed - expected) < 0.1 * np.std(expected)
    assert np.std(posed) == pytest.approx(np.std(expected), rel=0.03)
