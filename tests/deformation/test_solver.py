import numpy as np
import pytest
from deformation.phantom import (
    CENTRE_MM,
    CORTEX,
    HIPPOCAMPUS,
    SULCAL,
    VENTRICLE,
    WHITE,
    build_log_changes,
    build_spherical_phantom,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from dani_tf.deformation.deformable_scan import DeformableScan
from dani_tf.deformation.partial_volume import build_ageing_csf_matrix
from dani_tf.deformation.prior import build_network_prior
from dani_tf.deformation.solver import FORECAST_TOLERANCE, GROUND_TRUTH_TOLERANCE
from data_tools.imaging.image import unmask_values
from data_tools.imaging.transforms import DisplacementField, compute_jacobian_determinant

SCAN, LABELS, THIN_SULCUS = build_spherical_phantom((1.0, 1.0, 1.2))
MASK = LABELS > 0


@pytest.fixture(scope="module")
def deformable():
    return DeformableScan(SCAN, LABELS, build_ageing_csf_matrix(np.full(3, 2.0)))


def build_field(deformation):
    return DisplacementField.from_masked(deformation.compute_displacement(), MASK, SCAN.grid)


@settings(max_examples=6)
@given(st.floats(-30, 100), st.floats(-30, 100), st.floats(-30, 10), st.floats(-30, 5))
def test_both_volume_measures_give_the_requested_changes_without_folding(
    deformable, ventricle, hippocampus, cortex, white
):
    percents = {VENTRICLE: ventricle, HIPPOCAMPUS: hippocampus, CORTEX: cortex, WHITE: white, SULCAL: 0}
    log_changes = build_log_changes(percents)
    deformation = deformable.solve_deformation(log_changes, GROUND_TRUTH_TOLERANCE)
    field = build_field(deformation.reconcile_volumes(np.exp(log_changes)))
    determinants = compute_jacobian_determinant(field, MASK)
    for label, percent in percents.items():
        label_mask = np.equal(LABELS, label)
        warped = field.warp_voxels(np.float32(label_mask))
        baseline_volumes = np.array([label_mask.sum(), np.sum(warped * determinants, dtype=float)])
        np.testing.assert_allclose(100 * (warped.sum(dtype=float) / baseline_volumes - 1), percent, atol=0.1)
    assert determinants.min() > 0


def test_a_zero_request_gives_the_identity(deformable):
    deformation = deformable.solve_deformation(np.zeros(256), FORECAST_TOLERANCE)
    assert not deformation.compute_intensity_change().any()
    assert not deformation.compute_displacement().any()


def test_noise_texture_is_preserved_where_a_spline_attenuates_it(deformable):
    deformation = deformable.solve_deformation(build_log_changes({VENTRICLE: 40, WHITE: -5}), FORECAST_TOLERANCE)
    deformed = SCAN.signal + unmask_values(deformation.compute_intensity_change(), MASK)
    interpolated = build_field(deformation).warp_voxels(SCAN.signal, order=3)
    interior = ndimage.binary_erosion(LABELS == VENTRICLE, iterations=2)
    input_sd, deformed_sd, interpolated_sd = (
        ndimage.laplace(image)[interior].std() for image in (SCAN.signal, deformed, interpolated)
    )
    assert deformed_sd == pytest.approx(input_sd, rel=0.1)
    assert interpolated_sd < 0.8 * input_sd


def test_a_subvoxel_sulcus_darkens_only_with_the_ageing_csf_matrix(deformable):
    def compute_mean_change(scan):
        deformation = scan.solve_deformation(build_log_changes({SULCAL: 30, CORTEX: -6}), FORECAST_TOLERANCE)
        return deformation.compute_intensity_change()[THIN_SULCUS[MASK]].mean()

    assert compute_mean_change(deformable) < compute_mean_change(DeformableScan(SCAN, LABELS)) - 0.02


@pytest.mark.parametrize(
    ("is_longitudinal", "percent", "min_radians", "max_radians"),
    [(True, 20, 0.05, 0.2), (False, 20, -0.01, 0.01), (True, 0, 0, 0)],
)
def test_only_a_longitudinal_prior_adds_curl(deformable, is_longitudinal, percent, min_radians, max_radians):
    """The prior expands the ventricle, and rotates it by about 0.1 radian for 20%. An irrotational flow cannot."""
    grid = deformable.solver_grid
    positions_mm = grid.compute_points_mm() - np.array([[CENTRE_MM], [CENTRE_MM], [CENTRE_MM - 5]])
    rotation = np.stack([-positions_mm[1], positions_mm[0], 0 * positions_mm[2]])
    velocity_mm = (0.01 * positions_mm + 0.02 * rotation) * np.exp(-np.sum(positions_mm**2, axis=0) / 200)
    velocities = np.float32(velocity_mm / grid.voxel_mm[:, None]).reshape(1, 1, 3, *grid.shape)
    prior = build_network_prior(
        deformable.solver.integrator,
        velocities,
        np.ones((1, 2), np.float32),
        np.eye(4),
        is_longitudinal=is_longitudinal,
    )
    log_changes = build_log_changes({VENTRICLE: percent, WHITE: -percent / 10})
    deformation = deformable.solve_deformation(log_changes, FORECAST_TOLERANCE, prior)
    assert deformation.volume_ratios[VENTRICLE] == pytest.approx(1 + percent / 100, abs=0.02)
    z, y, _ = np.array(np.nonzero(LABELS == VENTRICLE)) - CENTRE_MM
    along_z, along_y, _ = deformation.compute_displacement()[:, LABELS[MASK] == VENTRICLE]
    assert min_radians <= np.sum(y * along_z - z * along_y) / np.sum(y**2 + z**2) <= max_radians
