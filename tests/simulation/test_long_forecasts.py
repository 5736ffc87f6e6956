"""A forecast of any length has the table's volumes without folding, or is rejected with the furthest feasible age."""

import re

import numpy as np
import pytest
import tensorflow as tf
from deformation.phantom import VENTRICLE, WHITE, build_log_changes, build_spherical_phantom
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import ndimage

from dani_tf import DaniError, Model
from dani_tf.deformation.composite_transform import CompositeTransform
from dani_tf.deformation.deformable_scan import DeformableScan
from dani_tf.deformation.solver import FORECAST_TOLERANCE, DeformationSolver
from dani_tf.models.ageing.graph_checks import check_rate_factor, check_request
from dani_tf.models.segmenter.inference import HEAD_MODELS
from dani_tf.progression.model import Subject
from dani_tf.progression.rate_file import load_published_rates
from dani_tf.progression.scenario import MAIN_SCENARIO, Scenario
from data_tools.anatomy.csf import OUTER_CSF
from data_tools.anatomy.label_schema import SINGLE_LABEL_REGIONS, build_label_lookup
from data_tools.anatomy.regional_volumes import RegionalVolumes
from data_tools.io.image_reader import read_scan

IS_TISSUE = build_label_lookup("cortex", "grey", "white", "other")
DIAGNOSES = st.sampled_from(["CN", "SMC", "MCI", "AD"])


@pytest.fixture(scope="module")
def model():
    return Model.load()


@pytest.fixture(scope="module")
def prepared_head(model, head):
    return prepare_scan(model, head)


@pytest.fixture(scope="module")
def sphere():
    """A spherical phantom's scan, labels and `DeformableScan`."""
    scan, labels, _ = build_spherical_phantom((2.0, 2.0, 2.0))
    return scan, labels, DeformableScan(scan, labels)


def prepare_scan(model, path):
    return model.metadata.space.prepare_scan(read_scan(path), HEAD_MODELS)


def create_predictor(model, prepared, age, diagnosis):
    """Quality control is ignored, so that every label has a forecast volume."""
    return model.create_predictor(prepared, Subject(prepared.segmentation.regional_volumes, age, diagnosis))


def parse_furthest_age(message):
    return float(re.search(r"The furthest age that works is ([\d.]+)\.", message)[1])


def forecast_furthest_age(predictor, target_age, scenario):
    """Return the forecast at `target_age`, or else at the age that the error names."""
    try:
        return predictor.predict_forecast(target_age, scenario)
    except DaniError as error:
        return predictor.predict_forecast(parse_furthest_age(str(error)), scenario)


def get_label_volumes(forecast):
    volumes = np.zeros(256)
    for region, (label,) in SINGLE_LABEL_REGIONS.items():
        volumes[label] = forecast.volumes[region]
    return volumes


def assert_deformation_has_ratios(deformation, scan, labels, expected_ratios):
    mask = deformation.scan.mask
    displacement = deformation.compute_displacement()
    determinants = CompositeTransform(scan, mask, displacement).compute_jacobian_determinant()[mask]
    assert determinants.min() > 0
    sources = np.array(np.nonzero(mask)) + displacement
    for label in set(np.unique(labels)) - {0, OUTER_CSF}:
        warped_mask = ndimage.map_coordinates(np.float32(labels == label), sources, order=1)
        voxel_count = np.count_nonzero(labels == label)
        ratio = 1 + np.sum(warped_mask * (1 - determinants), dtype=float) / voxel_count
        tolerance = 0.1 * abs(expected_ratios[label] - 1) + 0.001 + 0.3 / (voxel_count * scan.grid.voxel_ml)
        assert ratio == pytest.approx(expected_ratios[label], abs=tolerance), label


def assert_image_matches_table(predictor, forecast):
    """Check the deformation of the image itself, before the correction that is applied to a ground truth."""
    prepared, subject, scenario = predictor.prepared, predictor.subject, forecast.scenario
    baseline_ml = subject.volumes.ml_by_label
    intervals = scenario.split_interval(subject.age, forecast.target_age, subject.diagnosis)
    expected_ratios = np.exp(load_published_rates().compute_log_changes(baseline_ml, intervals, scenario.rate_factor))
    np.testing.assert_allclose(get_label_volumes(forecast)[1:], (baseline_ml * expected_ratios)[1:])
    _, deformation = predictor.solve_deformation(forecast.target_age, scenario)
    np.testing.assert_allclose(
        deformation.compute_intensity_change(), forecast.intensity_change, atol=1e-3 * prepared.scan.signal.max()
    )
    assert_deformation_has_ratios(deformation, prepared.scan, prepared.labels, expected_ratios)


def assert_tissues_are_monotone(subject, target_age, label_volumes):
    volumes = np.array([subject.volumes.ml_by_label, *label_volumes])[:, IS_TISSUE]
    assert np.all(np.sign(target_age - subject.age) * np.diff(volumes, axis=0) <= 1e-5 * volumes[0])


@st.composite
def draw_request(draw):
    """Draw (age, target_age, diagnosis, scenario). From age 50 on, every tissue shrinks in the bundled table."""
    age, target_age = draw(st.lists(st.integers(50, 95), min_size=2, max_size=2, unique=True))
    conversion = st.builds(Scenario, DIAGNOSES, st.none() | st.integers(*sorted((age, target_age))))
    scenario = draw(st.just(MAIN_SCENARIO) | conversion | st.builds(Scenario, rate_factor=st.floats(0.2, 3)))
    return age, target_age, draw(DIAGNOSES), scenario


@settings(max_examples=12)
@given(draw_request())
@example((60, 80, "CN", Scenario("AD", 65)))
def test_a_forecast_of_a_sphere_is_valid_or_rejected(model, sphere, arguments):
    age, target_age, diagnosis, scenario = arguments
    scan, labels, deformable = sphere
    subject = Subject(RegionalVolumes.from_labels(labels, scan.grid.voxel_ml), age, diagnosis)
    log_changes = model.metadata.progression.predict_log_changes(subject, target_age, scenario)
    deformation = deformable.solve_deformation(log_changes, FORECAST_TOLERANCE)
    # A request that is not converged is rejected. Up to ten years at the table's rates must converge.
    assert deformation.converged or abs(target_age - age) * scenario.rate_factor > 10
    if deformation.converged:
        assert_deformation_has_ratios(deformation, scan, labels, np.exp(log_changes))


@pytest.mark.slow
@settings(max_examples=5)
@given(draw_request())
@example((60, 80, "CN", Scenario("AD", 65)))
def test_a_forecast_of_a_head_is_valid_or_rejected(model, prepared_head, arguments):
    age, target_age, diagnosis, scenario = arguments
    predictor = create_predictor(model, prepared_head, age, diagnosis)
    furthest = forecast_furthest_age(predictor, target_age, scenario)
    halfway = forecast_furthest_age(predictor, (age + furthest.target_age) / 2, scenario)
    assert min(age, target_age) <= furthest.target_age <= max(age, target_age)
    assert furthest.target_age != age
    assert_tissues_are_monotone(predictor.subject, target_age, map(get_label_volumes, [halfway, furthest]))
    assert_image_matches_table(predictor, furthest)


def test_the_solver_reports_an_infeasible_request(sphere):
    *_, deformable = sphere
    assert deformable.solve_deformation(build_log_changes({VENTRICLE: 30, WHITE: -5}), FORECAST_TOLERANCE).converged
    assert not deformable.solve_deformation(build_log_changes({WHITE: 300}), FORECAST_TOLERANCE).converged


@pytest.mark.slow
def test_a_rejection_names_the_furthest_age_and_writes_no_image(dani, head, tmp_path, monkeypatch):
    """The solver is patched to fail where the ventricles grow by more than they do in two and a half years."""
    compute_residual = DeformationSolver.compute_residual

    def compute_limited_residual(self, ratios, requested_ratios, determinants):
        residual = compute_residual(self, ratios, requested_ratios, determinants)
        return tf.where(requested_ratios[:, VENTRICLE] > 1.095, np.inf, residual)

    monkeypatch.setattr(DeformationSolver, "compute_residual", compute_limited_residual)
    output = dani("simulate", input=head, age=70, diagnosis="CN", target_ages="71,75", out=tmp_path / "out", status=1)
    assert parse_furthest_age(output) == 72
    assert not list(tmp_path.rglob("*.nii.gz"))


@pytest.mark.parametrize(("diagnosis", "age", "target_age"), [(3, 5, 10), (3, 60, 44), (2, 44, 60), (0, 90, 101)])
def test_the_graph_rejects_an_age_outside_the_range_of_its_diagnosis(model, diagnosis, age, target_age):
    ages = tf.constant([30.0, age]), tf.constant([40.0, target_age])
    with pytest.raises(tf.errors.InvalidArgumentError, match="an age must be in years"):
        check_request(model.metadata, tf.constant([0, diagnosis]), *ages)


@pytest.mark.parametrize("rate_factor", [-1.0, 11.0, np.nan])
def test_the_graph_rejects_a_rate_factor_out_of_range(rate_factor):
    with pytest.raises(tf.errors.InvalidArgumentError, match="pace must be from 0 to 10"):
        check_rate_factor(tf.constant([1.0, rate_factor]))


@pytest.mark.slow
def test_the_bundled_saved_model_rejects_ad_at_age_5(model, prepared_head):
    with pytest.raises(tf.errors.InvalidArgumentError, match="For AD, an age must be in years, from 45 to 100"):
        model.saved_model(image=[prepared_head.image], age=[5], diagnosis=[3], target_age=[10])


def create_ixi_predictor(model, real_data, subject_id, age, diagnosis):
    path = next((real_data / "ixi" / "t1").glob(f"{subject_id}-*"))
    return create_predictor(model, prepare_scan(model, path), age, diagnosis)


@pytest.mark.parametrize(("subject_id", "age", "target_ages"), [("IXI048", 50, (60, 70, 95)), ("IXI538", 80, (70, 60))])
def test_decades_of_ad_are_monotone_on_a_real_head(model, real_data, subject_id, age, target_ages):
    predictor = create_ixi_predictor(model, real_data, subject_id, age, "AD")
    forecasts = [forecast_furthest_age(predictor, target_age, MAIN_SCENARIO) for target_age in target_ages]
    assert forecasts[0].target_age == target_ages[0]
    by_horizon = sorted(forecasts, key=lambda forecast: abs(forecast.target_age - age))
    assert_tissues_are_monotone(predictor.subject, target_ages[-1], map(get_label_volumes, by_horizon))
    assert_image_matches_table(predictor, forecasts[-1])
    assert 0.7 < predictor.predict_volumes(predictor.subject, target_ages[-1])["left_entorhinal_cortex"] < 3.2


@pytest.mark.parametrize(
    ("subject_id", "age", "target_age", "diagnosis"), [("IXI212", 60, 80, "AD"), ("IXI202", 20, 95, "CN")]
)
def test_the_longest_common_forecasts_converge_on_a_real_head(model, real_data, subject_id, age, target_age, diagnosis):
    predictor = create_ixi_predictor(model, real_data, subject_id, age, diagnosis)
    assert_image_matches_table(predictor, predictor.predict_forecast(target_age))
