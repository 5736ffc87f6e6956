"""The bundled models on real subjects outside their training set. These tests run only if DANI_TEST_DATA is set."""

import nibabel as nib
import numpy as np
import pytest
from known_misses import check_known_miss

from dani_tf import Model, PreparedData, measure_scan, simulate_scan
from dani_tf.evaluation.metrics import compute_edge_strength
from data_tools.anatomy.label_reader import read_labels
from data_tools.anatomy.label_schema import PAPER_REGIONS, REGIONS
from data_tools.anatomy.regional_volumes import LONGITUDINAL
from data_tools.io.image_reader import read_scan
from data_tools.preprocessing.quality_control import is_stripped

FILE_NAME = "IXI296-HH-1970.nii.gz"


@pytest.fixture(scope="module")
def measurement_2mm(real_data):
    return measure_scan(real_data / "ixi" / "t1" / FILE_NAME)


@pytest.fixture(scope="module")
def measurement_1mm(real_data):
    return measure_scan(next(real_data.glob("ixi-1mm-stripped/IXI296*")))


def test_the_segmentation_agrees_with_dlmuse(real_data, measurement_2mm):
    labels = read_scan(measurement_2mm.labels).voxels
    reference_labels = read_labels(real_data / "ixi" / "labels" / FILE_NAME, measurement_2mm.scan, "muse")
    for region in PAPER_REGIONS:
        mask, reference_mask = np.isin(labels, REGIONS[region]), np.isin(reference_labels, REGIONS[region])
        assert 2 * np.sum(mask & reference_mask) / (mask.sum() + reference_mask.sum()) > 0.85, region


@pytest.mark.parametrize("region", PAPER_REGIONS)
def test_volumes_agree_at_1mm_and_2mm(measurement_1mm, measurement_2mm, region):
    # The right hippocampus is 5.8% smaller at 1 mm. Shifting the segmenter's grid by one voxel changes that by 1 point.
    bound = 0.062 if region == "right_hippocampus" else 0.05
    error = measurement_1mm.volumes[region] / measurement_2mm.volumes[region] - 1
    check_known_miss(error, target=0.05, regression_bound=bound)


def test_a_raw_head_from_another_scanner_gets_a_plausible_forecast(real_data):
    path = real_data / "heads" / "IXI533-Guys-1066-T1.nii.gz"
    simulation = simulate_scan(path, age=60, diagnosis="CN", target_ages=[70])
    (forecast,) = simulation.forecasts
    baseline_ml = simulation.measured[0][1]
    assert 1.15 < forecast.volumes["ventricles"] / baseline_ml["ventricles"] < 1.55
    assert 0.92 < forecast.volumes["grey_matter"] / baseline_ml["grey_matter"] < 0.985
    voxels = forecast.scan.voxels
    edge_strength = compute_edge_strength(forecast.add_intensity_change(voxels), forecast.mask)
    assert edge_strength > 0.95 * compute_edge_strength(voxels, forecast.mask)
    assert simulation.ground_truth(forecast)["jacobian"].get_fdata().min() > 0
    assert forecast.image.shape == nib.load(path).shape


def test_history_sets_the_rate_factor_of_the_bundled_model(real_data):
    path = real_data / "ixi" / "t1" / FILE_NAME
    model = Model.load()
    accelerated = simulate_scan(path, age=70, diagnosis="MCI", model=model, years=3, what_if="pace=2").forecasts[1]
    simulation = simulate_scan(accelerated.image, age=73, diagnosis="MCI", model=model, years=0, history=[(path, 70)])
    assert 1.25 < simulation.pace < 2


def test_two_prepared_visits_are_registered_and_have_similar_volumes(dani, real_data, tmp_path):
    rows = [f"p,{real_data}/two-visits/study{n}_T1W.nii.gz,{age},CN,train" for n, age in ((1, 20), (2, 20.56))]
    (tmp_path / "c.csv").write_text("\n".join(["subject,path,age,diagnosis,split", *rows]))
    dani("prepare", cohort=tmp_path / "c.csv", out=tmp_path / "data")
    data = PreparedData.open(tmp_path / "data")
    first, second = (data.scan(record).image for record in data.splits["train"])
    overlap = (first > 0) & (second > 0)
    assert np.corrcoef(first[overlap], second[overlap])[0, 1] > 0.85
    before, after = (record.get_regional_volumes(LONGITUDINAL) for record in data.splits["train"])
    for region, bound in (("total_brain", 0.02), ("right_hippocampus", 0.025)):
        assert after.sum_region(region) == pytest.approx(before.sum_region(region), rel=bound)


def test_a_slice_with_scalp_or_face_is_not_classified_as_stripped(real_data):
    voxels, labels = (read_scan(real_data / "ixi" / kind / FILE_NAME).voxels for kind in ("t1", "labels"))
    for index in (np.argmax(np.count_nonzero(labels, axis=(1, 2))), (..., 45)):
        raw, stripped = (nib.Nifti1Image(x[index], np.diag([2, 2, 2, 1])) for x in (voxels, voxels * (labels > 0)))
        assert is_stripped(read_scan(stripped))
        assert not is_stripped(read_scan(raw))
