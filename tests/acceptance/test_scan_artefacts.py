"""A scan with a common artefact gives the artefact-free volumes, or NaN and a note with the reason.

Most tests run on a phantom and, if DANI_TEST_DATA is set, on a real head that is not in the segmenter's training set.
"""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from known_misses import check_known_miss
from scipy import ndimage

from dani_tf import DaniError, PreparedData, measure_scan, simulate_scan
from dani_tf.models.segmenter.augmentation.heads import DISPLACEMENT_GRID_FACTOR, generate_ventricle_displacements
from dani_tf.models.segmenter.inference import segment_scan
from data_tools.anatomy.label_reader import read_labels
from data_tools.anatomy.label_schema import REGIONS
from data_tools.imaging.grid import Grid
from data_tools.imaging.image import Image
from data_tools.imaging.morphology import dilate_mask
from data_tools.imaging.resampling import interpolate_voxels, resample_image
from data_tools.io.image_reader import read_scan
from data_tools.phantom import artefacts
from data_tools.preprocessing.quality_flags import get_invalid_regions, run_qc_checks
from data_tools.preprocessing.registration import RegistrationResult

TOLERANCES = {
    "total_brain": 0.025,
    "grey_matter": 0.04,
    "white_matter": 0.05,
    "ventricles": 0.06,
    "left_hippocampus": 0.08,
    "right_hippocampus": 0.08,
}
# Regression bounds for the phantom's tissue_only mask, which is tighter than the segmenter's cortex.
# The brain is underestimated by 4.4% and grey matter by 5.1%, and the ventricles are overestimated by 11.4%.
TISSUE_ONLY_BOUNDS = {"total_brain": 0.049, "grey_matter": 0.056, "ventricles": 0.122}
(LEFT_HIPPOCAMPUS,) = REGIONS["left_hippocampus"]


def load_case(image_path, labels_path):
    """Return the artefact-free head and its measurement."""
    scan = read_scan(image_path)
    head = artefacts.ReferenceHead(scan.voxels, read_labels(labels_path, scan, "muse"), scan.grid)
    return head, measure_scan(image_path)


@pytest.fixture(scope="module")
def phantom_case(head, heads):
    return load_case(head, heads / "labels" / head.name)


@pytest.fixture(scope="module")
def real_case(real_data):
    return load_case(*(real_data / "ixi" / kind / "IXI296-HH-1970.nii.gz" for kind in ("t1", "labels")))


@pytest.fixture(params=["phantom", "real"])
def case(request):
    return request.getfixturevalue(f"{request.param}_case")


def assert_volumes_close(actual, expected, regions=TOLERANCES):
    for region in regions:
        assert actual.volumes[region] == pytest.approx(expected.volumes[region], rel=TOLERANCES[region]), region


def assert_left_hippocampus_overlaps(measurement, true_labels):
    assert np.mean(measurement.labels.get_fdata()[true_labels == LEFT_HIPPOCAMPUS] == LEFT_HIPPOCAMPUS) > 0.5


def test_an_artefact_free_head_has_every_region_and_no_note(case):
    _, reference = case
    assert not reference.notes
    assert all(volume_ml > 0 for volume_ml in reference.volumes.values())
    substructures = ("entorhinal", "parahippocampal", "fusiform", "inferior_temporal", "other_temporal")
    total_ml = sum(reference.volumes[f"left_{name}_cortex"] for name in substructures)
    assert reference.volumes["left_temporal_cortex"] == pytest.approx(total_ml)


@pytest.mark.parametrize(("gain", "offset"), [(0.003, 40), (7, -5000)])
def test_volumes_are_invariant_to_a_linear_map_of_the_intensities(phantom_case, gain, offset):
    head, reference = phantom_case
    measurement = measure_scan(head.to_nifti(gain * head.voxels + offset))
    assert measurement.volumes == pytest.approx(reference.volumes, rel=0.01)


@pytest.mark.parametrize("artefact", [name for name in artefacts.VOLUME_PRESERVING_ARTEFACTS if name != "thick_slices"])
def test_an_artefact_preserves_the_volumes(request, case, artefact):
    head, reference = case
    measurement = measure_scan(artefacts.VOLUME_PRESERVING_ARTEFACTS[artefact](head))
    bounds = TISSUE_ONLY_BOUNDS if request.node.callspec.id == "phantom-tissue_only" else {}
    assert_volumes_close(measurement, reference, [region for region in TOLERANCES if region not in bounds])
    errors = {region: measurement.volumes[region] / reference.volumes[region] - 1 for region in bounds}
    for region, bound in bounds.items():
        assert abs(errors[region]) <= bound, region
    if bounds:
        check_known_miss(
            errors["total_brain"], target=TOLERANCES["total_brain"], regression_bound=bounds["total_brain"]
        )


def test_thick_slices_invalidate_only_small_regions(case):
    head, reference = case
    measurement = measure_scan(artefacts.simulate_thick_slices(head))
    assert np.isnan(measurement.volumes["left_hippocampus"])
    assert "6 mm thick" in measurement.note("left_hippocampus")
    assert not measurement.note("grey_matter")
    assert_volumes_close(measurement, reference, ["total_brain", "grey_matter", "white_matter"])
    if reference.volumes["ventricles"] < 17:
        assert np.isnan(measurement.volumes["ventricles"])
    else:
        assert_volumes_close(measurement, reference, ["ventricles"])


def test_a_cavity_is_labelled_as_csf_and_flagged(case):
    head, reference = case
    measurement = measure_scan(artefacts.add_cavity(head))
    interior = ndimage.binary_erosion(artefacts.compute_cavity_mask(head))
    assert measurement.segmentation.compute_fraction(REGIONS["cortical_csf"])[interior].mean() > 0.9
    assert_volumes_close(measurement, reference, ["ventricles"])
    (note,) = measurement.notes
    assert "hole" in note
    assert "left" in note


@pytest.mark.parametrize(
    ("truncate", "truncated_regions", "complete_region"),
    [
        (artefacts.truncate_cerebellum, ["left_cerebellar_cortex"], "left_frontal_cortex"),
        (artefacts.truncate_vertex, ["left_frontal_cortex", "sulcal_csf"], "left_cerebellar_cortex"),
    ],
)
def test_a_truncated_region_and_its_unions_are_invalid(case, truncate, truncated_regions, complete_region):
    head, reference = case
    measurement = measure_scan(truncate(head))
    for region in (*truncated_regions, "grey_matter", "total_brain", "intracranial"):
        assert np.isnan(measurement.volumes[region]), region
        assert "cuts off" in measurement.note(region), region
    for region in (complete_region, "left_lateral_ventricle", "right_hippocampus"):
        assert measurement.volumes[region] == pytest.approx(reference.volumes[region], rel=0.04), region
        assert not measurement.note(region), region


@pytest.mark.slow
def test_a_truncated_region_is_empty_in_every_table(dani, phantom_case, tmp_path):
    scan_path = tmp_path / "truncated.nii"
    nib.save(artefacts.truncate_cerebellum(phantom_case[0]), scan_path)
    dani("measure", input=scan_path, out=tmp_path / "measure")
    rows = pd.read_csv(tmp_path / "measure" / "volumes.csv", index_col="region")
    assert np.isnan(rows["ml"]["total_brain"])
    assert "cuts off" in rows["note"]["total_brain"]
    assert "cuts off" in (tmp_path / "measure" / "report.html").read_text()

    dani("simulate", input=scan_path, age=60, diagnosis="CN", years=5, out=tmp_path / "simulate")
    (row,) = pd.read_csv(tmp_path / "simulate" / "forecast.csv").itertuples()
    assert np.isnan(row.total_brain_ml)
    assert row.left_hippocampus_ml > 1
    assert "cuts off" in row.note
    assert "nan" not in (tmp_path / "simulate" / "report.html").read_text().replace(">", " ").replace("<", " ").split()

    (tmp_path / "cohort.csv").write_text("subject,path,age,diagnosis,split\np,truncated.nii,60,CN,train\n")
    dani("prepare", cohort=tmp_path / "cohort.csv", out=tmp_path / "data")
    ml_by_label = PreparedData.open(tmp_path / "data").splits["train"][0].get_regional_volumes().valid_ml_by_label
    assert np.isnan(ml_by_label[list(REGIONS["left_cerebellar_cortex"])]).all()
    assert ml_by_label[LEFT_HIPPOCAMPUS] > 1


def test_flair_is_rejected(case):
    with pytest.raises(DaniError, match="not T1-weighted"):
        measure_scan(artefacts.simulate_flair(case[0]))


def test_a_rotated_header_is_corrected_and_its_laterality_is_flagged(case):
    head, reference = case
    measurement = measure_scan(artefacts.rotate_header(head))
    assert_volumes_close(measurement, reference)
    assert "left and right are a guess" in measurement.note("left_hippocampus")
    assert_left_hippocampus_overlaps(measurement, head.labels)


def test_a_sagittal_analyze_file_as_in_oasis_1_is_measured(phantom_case, tmp_path):
    head, reference = phantom_case
    # Its axes point anterior, superior and left, which its header does not record.
    voxels, labels = (values.transpose(1, 0, 2)[:, :, ::-1] for values in (head.voxels, head.labels))
    nib.save(nib.AnalyzeImage(voxels, np.diag([-2, 2, 2, 1])), tmp_path / "mpr-1_anon.img")
    measurement = measure_scan(tmp_path / "mpr-1_anon.img")
    assert_volumes_close(measurement, reference)
    assert_left_hippocampus_overlaps(measurement, labels)


def test_ventricles_of_over_150_ml_are_measured(real_case):
    head, _ = real_case
    displacement = generate_ventricle_displacements(head.labels)[-1].astype(np.float32)
    coordinates = np.indices(head.grid.shape, np.float32)
    coordinates += interpolate_voxels(displacement, coordinates / DISPLACEMENT_GRID_FACTOR)
    expected_ml = interpolate_voxels(head.get_mask("ventricle") * 0.008, coordinates).sum()
    measurement = measure_scan(head.to_nifti(interpolate_voxels(head.voxels, coordinates)))
    assert expected_ml > 150
    assert measurement.volumes["ventricles"] == pytest.approx(expected_ml, rel=0.15)


@pytest.mark.parametrize("indicator", ["grid", "header"])
def test_a_head_in_template_space_is_flagged(phantom_case, indicator):
    head, reference = phantom_case
    if indicator == "grid":
        fsl_grid = Grid((91, 109, 91), nib.affines.from_matvec(np.diag([-2, 2, 2]), [90, -126, -72]))
        registered = Image(head.voxels, head.grid).apply_transform(reference.to_template)
        image = head.to_nifti(resample_image(registered, fsl_grid).voxels, fsl_grid)
    else:
        image = head.to_nifti(head.voxels, head.grid.apply_transform(np.diag([1.1, 1.1, 1.1, 1])))
        image.set_sform(image.affine, "mni")
    measurement = measure_scan(image)
    assert measurement.is_in_template_space
    assert "template millilitres" in measurement.note("ventricles")
    assert not reference.is_in_template_space


def test_a_mask_that_includes_scalp_is_flagged(phantom_case):
    _, reference = phantom_case
    output = segment_scan(reference.scan, reference.to_template)
    output.labels[dilate_mask(output.labels > 0, 7) & (output.labels == 0)] = 1
    flags = run_qc_checks(reference.scan, RegistrationResult(reference.to_template, 1.0), output)
    assert [flag.kind for flag in flags] == ["scalp"]
    assert "intracranial" in get_invalid_regions(flags)
    assert "ventricles" not in get_invalid_regions(flags)


def test_the_intracranial_volume_is_invariant_to_atrophy(real_case):
    _, reference = real_case
    simulation = simulate_scan(reference.scan.name, age=60, diagnosis="CN", target_ages=[80])
    aged = measure_scan(simulation.forecasts[0].image)
    assert aged.volumes["total_brain"] < 0.97 * reference.volumes["total_brain"]
    # In this head it is 0.7% lower after 20 years.
    error = aged.volumes["intracranial"] / reference.volumes["intracranial"] - 1
    check_known_miss(error, target=0.005, regression_bound=0.011)


def test_the_volumes_of_a_1_mm_scan_are_repeatable_after_repositioning(real_data):
    reference = measure_scan(real_data / "heads" / "IXI533-Guys-1066-T1.nii.gz")
    head = artefacts.ReferenceHead(reference.scan.voxels, reference.segmentation.labels, reference.scan.grid)
    first, second = (measure_scan(artefacts.simulate_repositioning(head, seed)).volumes for seed in (0, 1))
    # Two standard deviations of a difference, if one scan's is 1% for a hippocampus and 0.5% for the ventricles.
    for region, tolerance in (("left_hippocampus", 0.028), ("right_hippocampus", 0.028), ("ventricles", 0.014)):
        assert first[region] == pytest.approx(second[region], rel=tolerance), region


def test_a_real_truncated_scan_has_only_its_complete_regions(real_data):
    volumes = measure_scan(real_data / "two-visits" / "study1_T1W.nii.gz").volumes
    assert np.isnan(volumes["left_cerebellar_cortex"])
    assert np.isnan(volumes["intracranial"])
    assert 2 < volumes["left_hippocampus"] < 5


def test_a_real_scan_in_template_space_is_flagged(real_data):
    assert measure_scan(real_data / "heads" / "colin27.nii.gz").is_in_template_space
