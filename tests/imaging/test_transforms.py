"""The direction and units of each transform, against closed forms."""

import numpy as np
import pytest
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from data_tools.imaging.grid import Grid
from data_tools.imaging.image import Image
from data_tools.imaging.transforms import (
    AffineTransform,
    DisplacementField,
    VelocityField,
    compute_jacobian_determinant,
    integrate_velocity,
    solve_poisson_equation,
)

GRID = Grid.create_axial((20, 20, 20), voxel_mm=2, centre_mm=(0, 0, 0))
CENTRE = 9.5
OFFSETS = np.indices(GRID.shape, np.float32) - CENTRE


def test_an_affine_decomposes_into_its_rotation_and_volume_ratio():
    rotation = Rotation.from_rotvec([0, 18, 24], degrees=True).as_matrix()
    transform = AffineTransform(from_matvec(rotation @ np.diag([1.0, 2, 3]), [4, 5, 6]), "scan", "template")
    assert transform.rotation_degrees == pytest.approx(30)
    assert transform.volume_ratio == pytest.approx(6)
    assert transform.inverse.target == "scan"
    assert GRID.apply_transform(transform).apply_transform(transform.inverse).is_equivalent_to(GRID)


def test_a_displacement_points_to_the_source():
    mask = np.pad(np.ones((10, 10, 10), bool), 5)
    field = DisplacementField.from_masked(np.tile([[1.0], [0], [-2]], mask.sum()), mask, GRID)
    np.testing.assert_allclose(field.transform_coordinates(np.array([[10.0, 1]] * 3)), [[11, 1], [10, 1], [8, 1]])


def test_the_jacobian_determinant_of_a_linear_field_is_that_of_its_matrix():
    matrix = np.random.default_rng(0).normal(0, 0.1, (3, 3))
    field = DisplacementField(np.tensordot(matrix, OFFSETS, 1), GRID)
    determinants = compute_jacobian_determinant(field, np.ones(GRID.shape, bool))
    np.testing.assert_allclose(determinants, np.linalg.det(np.eye(3) + matrix), rtol=1e-5)


def test_a_radial_velocity_integrates_to_an_exponential_scaling():
    sources = integrate_velocity(VelocityField(0.2 * OFFSETS, GRID), step_count=16)
    np.testing.assert_allclose(sources - CENTRE, np.exp(-0.2) * OFFSETS, rtol=2e-3)


def test_the_poisson_solution_of_a_cosine_is_its_antiderivative():
    frequency = 2 * np.pi / 10
    velocity = solve_poisson_equation(Image(np.cos(frequency * OFFSETS[1]), GRID), smoothing_variance=0)
    np.testing.assert_allclose(velocity.vectors[1], np.sin(frequency * OFFSETS[1]) / frequency, atol=1e-5)
    np.testing.assert_allclose(velocity.vectors[[0, 2]], 0, atol=1e-5)
