"""`simulate`, from the command line to its files."""

import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from scipy import ndimage

from dani_tf import Model, measure_scan, simulate_scan
from dani_tf.cli.main import run_command
from dani_tf.models.ageing.metadata import AGE_MARGIN_YEARS
from dani_tf.models.segmenter.inference import HEAD_MODELS
from data_tools.anatomy.label_schema import REGIONS
from data_tools.imaging.image import Scan
from data_tools.io.image_reader import read_scan

TARGET_AGES = [50, 60, 60.1, 70]


@pytest.fixture(scope="module")
def simulated_head(once, head):
    """The bundled model on an oblique head with unusual axes and units."""

    def run_simulation(directory):
        directory.mkdir()
        image = nib.load(head).as_reoriented([[2, -1], [0, -1], [1, 1]])
        rotation = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.1, 0.05, 0.1))
        nib.save(nib.Nifti1Image(image.get_fdata(dtype="f4") * 1e-5, rotation @ image.affine), directory / "t1.nii.gz")
        flags = [
            f"--input={directory}/t1.nii.gz",
            f"--out={directory}/out",
            "--target_ages=" + ",".join(map(str, TARGET_AGES)),
        ]
        flags += ["--ground_truth", f"--also={directory}/t1.nii.gz"]
        assert run_command(["simulate", *flags, "--age=60", "--diagnosis=control"]) == 0

    directory = once("aged", run_simulation)
    rows = pd.read_csv(directory / "out" / "forecast.csv").set_index("target_age", drop=False)
    return (
        nib.load(directory / "t1.nii.gz"),
        rows,
        lambda age, kind="": directory / "out" / rows["path"][age].replace(".nii", f"{kind}.nii"),
    )


def test_forecast_equals_input_at_baseline_age_and_outside_the_brain(simulated_head):
    source, rows, get_path = simulated_head
    assert list(rows.columns[:5]) == ["subject", "age", "target_age", "diagnosis", "path"]
    np.testing.assert_array_equal(nib.load(get_path(60)).get_fdata(), source.get_fdata())
    forecast_image, outside = nib.load(get_path(70)), nib.load(get_path(60, "_labels")).get_fdata() == 0
    np.testing.assert_allclose(forecast_image.affine, source.affine, atol=1e-4)
    np.testing.assert_array_equal(forecast_image.get_fdata()[outside], source.get_fdata()[outside])
    assert b"SIMULATED" in forecast_image.header["descrip"].item()


def test_volumes_are_smooth_in_age_and_match_the_images(simulated_head):
    _, rows, get_path = simulated_head
    ventricles = rows["ventricles_ml"]
    assert ventricles.is_monotonic_increasing
    assert rows["grey_matter_ml"].is_monotonic_decreasing
    assert 1.15 < ventricles[70] / ventricles[60] < 1.55
    assert ventricles[60.1] - ventricles[60] == pytest.approx((ventricles[70] - ventricles[50]) / 200, rel=0.25)
    measured = measure_scan(get_path(70)).volumes
    assert measured["ventricles"] == pytest.approx(ventricles[70], rel=0.05)
    assert measured["grey_matter"] == pytest.approx(rows["grey_matter_ml"][70], rel=0.03)
    assert "published spread" in rows["note"][70]
    assert rows["ventricles_ml_low"][70] < ventricles[70]


def test_simpleitk_reproduces_the_forecast_from_the_field(simulated_head):
    source, rows, get_path = simulated_head
    moving, forecast_image = sitk.ReadImage(source.get_filename()), sitk.GetArrayFromImage(sitk.ReadImage(get_path(70)))
    transform = sitk.DisplacementFieldTransform(sitk.ReadImage(get_path(70, "_displacement"), sitk.sitkVectorFloat64))
    itk_warped = sitk.GetArrayFromImage(sitk.Resample(moving, moving, transform, sitk.sitkBSpline))
    baseline = sitk.GetArrayFromImage(moving)
    dani_warped = sitk.GetArrayFromImage(sitk.ReadImage(get_path(70, "_also-t1")))
    assert np.corrcoef((itk_warped - baseline).ravel(), (dani_warped - baseline).ravel())[0, 1] > 0.9999
    # The forecast also has sharper edges, CSF in the gap under the skull, and darker thin sulci in the cortex. So the
    # field gives its change less well voxel by voxel than over a few voxels, below the cortex.
    before = sitk.GetArrayFromImage(sitk.ReadImage(get_path(60, "_labels")))
    interior = ndimage.binary_erosion(before, iterations=3) & ~np.isin(before, REGIONS["peripheral_grey_matter"])
    assert np.corrcoef((itk_warped - baseline).ravel(), (forecast_image - baseline).ravel())[0, 1] > 0.85
    assert (
        np.corrcoef([ndimage.gaussian_filter(image - baseline, 1)[interior] for image in (itk_warped, forecast_image)])[
            0, 1
        ]
        > 0.95
    )

    jacobian, labels = (nib.load(get_path(70, kind)).get_fdata() for kind in ("_jacobian", "_labels"))
    assert jacobian.min() > 0
    warped_labels = sitk.Resample(sitk.ReadImage(get_path(60, "_labels")), transform, sitk.sitkNearestNeighbor)
    assert np.mean(sitk.GetArrayFromImage(warped_labels).T[labels > 1] == labels[labels > 1]) > 0.999
    baseline = sitk.ReadImage(get_path(60, "_labels"))
    ids, fractions = (nib.load(get_path(70, kind)).get_fdata() for kind in ("_label_ids", "_label_shares"))
    for region in ("ventricles", "peripheral_grey_matter", "white_matter"):
        region_mask = sitk.Cast(sum(baseline == label for label in REGIONS[region]), sitk.sitkFloat64)
        warped_mask = sitk.GetArrayFromImage(sitk.Resample(region_mask, transform, sitk.sitkLinear)).T
        before = sitk.GetArrayFromImage(region_mask).sum()
        volume_ratio = rows[f"{region}_ml"][70] / rows[f"{region}_ml"][60]
        assert warped_mask.sum() / before == pytest.approx(volume_ratio, rel=0.002)
        assert np.sum(warped_mask / jacobian) == pytest.approx(before, rel=0.001)
        assert fractions[np.isin(ids, REGIONS[region])].sum() == pytest.approx(warped_mask.sum(), rel=1e-4)


@pytest.mark.slow
def test_saved_model_batch_matches_simulate(head):
    model = Model.load()
    prepared = model.metadata.space.prepare_scan(read_scan(head), HEAD_MODELS)
    image, grid = prepared.image, model.metadata.space.grid
    file = Scan("a prepared scan", image, grid, grid, grid.shape).to_nifti(image, description="")
    simulation = simulate_scan(file, age=70, diagnosis="MCI", model=model, years=[4], what_if=["pace=1.5"])
    typical_change, faster_change = (forecast.add_intensity_change(image) - image for forecast in simulation.forecasts)

    def compute_agreement(aged, change):
        return np.corrcoef((aged - image).ravel(), change.ravel())[0, 1], np.sum(aged - image) / change.sum()

    inputs = {"image": [image] * 2, "age": [70, 70], "diagnosis": [2, 2], "labels": [simulation.labels] * 2}
    aged = model.saved_model("labelled", target_age=[74, 70], pace=[1.5, 1], **inputs)["aged"]
    np.testing.assert_array_equal(aged[1], image)
    assert compute_agreement(aged[0], faster_change) == pytest.approx((1, 1), abs=0.03)
    aged = model.saved_model(image=[image], age=[70], diagnosis=[2], target_age=[74])["aged"]
    assert compute_agreement(aged[0], typical_change) == pytest.approx((1, 1), abs=0.1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"input": "nowhere.nii"}, "nowhere.nii does not exist"),
        ({"diagnosis": "flu"}, "flu"),
        ({"diagnosis": "AD", "age": 30}, "50-95 for AD"),
        ({"what_if": "FTD@70"}, "'FTD' is unknown"),
        ({"rates": "nowhere.csv"}, "nowhere.csv"),
        ({"age": -3}, "-3"),
        ({"age": "nan"}, "nan"),
        ({"target_ages": 300}, "300"),
        ({"target_ages": 101}, "--extrapolate"),
        ({"target_ages": "soon"}, "numbers"),
        ({"covariates": "apoe4=1"}, "no effect for the covariate"),
        ({"model": "nowhere"}, "no exported model"),
    ],
)
def test_invalid_flags_are_reported_before_any_write(dani, head, tmp_path, flags, message):
    common_flags = {"input": head, "age": 60, "diagnosis": "CN", "out": tmp_path / "out"}
    assert message in dani("simulate", status=1, **common_flags | flags)
    assert not (tmp_path / "out").exists()


def test_noise_image_fails_quality_control(dani, tmp_path):
    nib.save(
        nib.Nifti1Image(np.random.default_rng(0).random((60, 60, 60)), np.diag([3, 3, 3, 1])), tmp_path / "noise.nii"
    )
    output = dani("simulate", input=tmp_path / "noise.nii", age=60, diagnosis="CN", out=tmp_path / "out", status=1)
    assert "noise.nii failed quality control" in output
    assert not list(tmp_path.glob("out/[!.]*"))


def test_foreign_or_input_directory_is_rejected(dani, head, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    common_flags = {"input": head, "age": 60, "diagnosis": "CN", "status": 1}
    assert "did not write" in dani("simulate", out=tmp_path, **common_flags)
    assert "inside the output folder" in dani("simulate", out=head.parent, **common_flags)
    assert [file.name for file in tmp_path.iterdir()] == ["thesis.txt"]


def test_cohort_with_unsafe_ids_a_failure_a_job_array_and_a_rerun(dani, table_of, slice_run, tmp_path):
    rows, table = table_of(range(63, 68))
    ids = ["../x", "..\\x", "=1+1", "<b>é", "broken"]
    rows["subject"] = np.repeat(ids, 3)
    rows["target_age"] = [None, None, rows["age"][2] + 1] + [None] * 12
    rows.to_csv(table, index=False)
    (table.parent / rows["path"][14]).write_text("no")
    common_flags = {"model": slice_run, "cohort": table, "years": "2,4", "extrapolate": True}
    assert "broken" in dani("simulate", out=tmp_path / "one", status=1, **common_flags)
    forecasts = pd.read_csv(tmp_path / "one" / "forecast.csv")
    assert list(forecasts["subject"].unique()) == ["../x", "..\\x", "'=1+1", "<b>é"]
    assert forecasts["path"].nunique() == 7
    np.testing.assert_allclose(forecasts["target_age"] - forecasts["age"], [1, 2, 4, 2, 4, 2, 4])
    assert forecasts["age"][0] == rows["age"][2]
    assert {path.name for path in tmp_path.iterdir()} == {"in", "one"}
    assert "<b>é" not in (tmp_path / "one" / "report.html").read_text()

    dani("simulate", out=tmp_path / "two", shard="0/2", **common_flags)
    assert not (tmp_path / "two" / "forecast.csv").exists()
    dani("simulate", out=tmp_path / "two", shard="1/2", status=1, **common_flags)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "two" / "forecast.csv"), forecasts)

    files = [tmp_path / "one" / path for path in forecasts["path"]]
    before = [file.stat().st_mtime_ns for file in files]
    files[0].unlink()
    dani("simulate", out=tmp_path / "one", status=1, **common_flags)
    assert [file.stat().st_mtime_ns == previous_mtime for file, previous_mtime in zip(files, before, strict=True)] == [
        False
    ] + [True] * 6


@pytest.mark.slow
def test_two_dimensional_files_of_any_size_with_no_header(dani, table_of, tmp_path):
    rows, table = table_of([*range(6), 70], drop=["labels"])
    for path in rows["path"]:
        nib.save(
            nib.Nifti1Image(nib.load(table.parent / path).get_fdata()[11:116, 3:126, 0].T, None), table.parent / path
        )
    dani("prepare", "--aligned", cohort=table, out=tmp_path / "data")
    dani("train", data=tmp_path / "data", out=tmp_path / "run", steps=10, width=4, require_learning=False)
    dani("simulate", "--extrapolate", model=tmp_path / "run", cohort=table, years=3, out=tmp_path / "out")
    dani("evaluate", model=tmp_path / "run", data=tmp_path / "data", out=tmp_path / "scores")
    forecasts = pd.read_csv(tmp_path / "out" / "forecast.csv")
    assert nib.load(tmp_path / "out" / forecasts["path"][0]).shape == (123, 105)
    assert "fewer than 20 validation people" in forecasts["note"][0]


def test_bids_derivatives(dani, table_of, slice_run, tmp_path):
    rows, table = table_of([70, 71])
    rows.assign(subject=np.repeat(["sub-01", "0_1"], 3)).to_csv(table, index=False)
    dani("simulate", "--bids", "--extrapolate", model=slice_run, cohort=table, target_ages=85.5, out=tmp_path / "out")
    participants = pd.read_csv(tmp_path / "out" / "participants.tsv", sep="\t")["participant_id"]
    assert participants.nunique() == 2
    assert participants.str.fullmatch("sub-[A-Za-z0-9]+").all()
    for name in participants:
        assert (
            tmp_path / "out" / name / "ses-age85p5" / "anat" / f"{name}_ses-age85p5_desc-simulated_T1w.nii.gz"
        ).exists()
    assert json.loads((tmp_path / "out" / "dataset_description.json").read_text())["DatasetType"] == "derivative"
    assert pd.read_csv(tmp_path / "out" / "dseg.tsv", sep="\t", index_col=0)["name"][4] == "third_ventricle"
    assert json.loads(next((tmp_path / "out").glob("sub-*/*_T1w.json")).read_text())["SkullStripped"]


def test_default_ages_are_clipped_to_the_model_and_previous_images_are_archived(dani, slices, slice_run, tmp_path):
    max_age = Model.load(slice_run).metadata.get_age_range("CN")[1] + AGE_MARGIN_YEARS
    flags = {"input": slices / "t1" / "phantom5n069_1.nii.gz", "diagnosis": "CN", "model": slice_run, "out": tmp_path}
    dani("simulate", age=70, target_ages=71, **flags)
    dani("simulate", age=max_age - 4, **flags)
    rows = pd.read_csv(tmp_path / "forecast.csv")
    assert list(rows["target_age"]) == [max_age - 2, max_age]
    assert "oldest age" in rows["note"][0]
    assert {path.name for path in tmp_path.glob("*.nii.gz")} == set(rows["path"])
    assert len(list(tmp_path.glob("earlier/*age-71.nii.gz"))) == 1


def test_forecasts_compose_and_invert(slices, slice_run):
    def predict_ventricle_ratio(image, age, years):
        simulation = simulate_scan(image, age=age, diagnosis="AD", model=slice_run, years=[years])
        (forecast,) = simulation.forecasts
        _, baseline_volumes = simulation.measured[-1]
        return forecast.image, forecast.volumes["ventricles"] / baseline_volumes["ventricles"]

    scan = slices / "t1" / "phantom5n069_1.nii.gz"
    (image_at_75, ten_year_ratio), (image_at_70, five_year_ratio) = (
        predict_ventricle_ratio(scan, 65, 10),
        predict_ventricle_ratio(scan, 65, 5),
    )
    assert five_year_ratio * predict_ventricle_ratio(image_at_70, 70, 5)[1] == pytest.approx(
        ten_year_ratio, abs=(ten_year_ratio - 1) / 10
    )
    assert ten_year_ratio * predict_ventricle_ratio(image_at_75, 75, -10)[1] == pytest.approx(
        1, abs=(ten_year_ratio - 1) / 10
    )
