import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from scipy import ndimage

from dani_tf import atrophy_scan, measure_scan, simulate_scan
from dani_tf.cli.main import run_command
from dani_tf.simulation.atrophy_request import compute_requested_changes, parse_changes
from data_tools.anatomy.label_schema import REGIONS
from data_tools.errors import DaniError

CHANGES = {"left_hippocampus": -30, "ventricles": 100, "total_brain": -1}


@pytest.fixture(scope="module")
def directory(once, head):
    """An oblique head with permuted axes, two coregistered images, and the outputs with and without a rescan."""

    def build_outputs(directory):
        directory.mkdir()
        image = nib.load(head).as_reoriented([[2, -1], [0, -1], [1, 1]])
        affine = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.1, 0.05, 0.1)) @ image.affine
        voxels = image.get_fdata(dtype="f4")
        nib.save(nib.Nifti1Image(voxels, affine), directory / "t1.nii.gz")
        nib.save(nib.Nifti1Image(1000 - voxels, affine).slicer[::-1, 4:, ::2], directory / "FLAIR.nii.gz")
        measurement = measure_scan(directory / "t1.nii.gz")
        (directory / "ventricles.txt").write_text(str(measurement.volumes["ventricles"]))
        labels = np.asarray(measurement.labels.dataobj, np.int16)
        nib.save(nib.Nifti1Image(labels * 10, affine), directory / "labels.nii.gz")
        flags = [
            f"--input={directory}/t1.nii.gz",
            "--change=" + ",".join(f"{region}={percent}" for region, percent in CHANGES.items()),
            f"--also={directory}/FLAIR.nii.gz,{directory}/labels.nii.gz",
        ]
        assert run_command(["atrophy", *flags, f"--out={directory}/plain"]) == 0
        assert run_command(["atrophy", *flags, f"--out={directory}/rescan", "--rescan"]) == 0

    return once("atrophied", build_outputs)


def read_voxels(path):
    return nib.load(path).get_fdata()


def warp_with_itk(image, output_directory, interpolator=sitk.sitkLinear):
    """`image` warped by the displacement field in `output_directory`, by SimpleITK."""
    transform = sitk.DisplacementFieldTransform(
        sitk.ReadImage(output_directory / "displacement.nii.gz", sitk.sitkVectorFloat64)
    )
    return sitk.GetArrayFromImage(sitk.Resample(sitk.Cast(image, sitk.sitkFloat64), transform, interpolator)).T


@pytest.mark.parametrize("variant", ["plain", "rescan"])
def test_itk_measures_each_requested_change_from_the_ground_truth(directory, variant):
    truth = pd.read_csv(directory / variant / "truth.csv", index_col="region")
    assert list(truth) == ["before_ml", "after_ml", "percent"]
    labels = sitk.ReadImage(directory / "labels.nii.gz")
    ids, fractions, voxel_ratios, jacobian = (
        read_voxels(directory / variant / f"{name}.nii.gz")
        for name in ("label_ids", "label_shares", "input_growth", "jacobian")
    )
    for region, percent in (CHANGES | {"brainstem": 0}).items():
        mask = sum(labels == 10 * label for label in REGIONS[region])
        before = sitk.GetArrayFromImage(mask).T > 0
        after = warp_with_itk(mask, directory / variant)
        volumes = (
            after.sum(),
            after.sum() * before.sum() / np.sum(after / jacobian),
            fractions[np.isin(ids, REGIONS[region])].sum(),
            voxel_ratios[before].sum(),
        )
        np.testing.assert_allclose(100 * (np.array(volumes) / before.sum() - 1), percent, atol=0.1)
        assert truth["percent"][region] == pytest.approx(percent, abs=0.1)
    np.testing.assert_allclose(100 * (truth["after_ml"] / truth["before_ml"] - 1), truth["percent"], atol=0.01)
    assert truth["before_ml"]["ventricles"] == pytest.approx(float((directory / "ventricles.txt").read_text()))


def test_label_fractions_and_jacobian_give_every_row_of_the_truth_in_the_new_pose(directory):
    truth = pd.read_csv(directory / "rescan" / "truth.csv", index_col="region")["percent"]
    ids, fractions, jacobian, labels = (
        read_voxels(directory / "rescan" / f"{name}.nii.gz")
        for name in ("label_ids", "label_shares", "jacobian", "input_labels")
    )
    after, before_by_jacobian = (
        np.bincount(ids.astype(int).ravel(), weights.ravel(), 256)
        for weights in (fractions, fractions / jacobian[..., None])
    )
    for before in (np.bincount(labels.astype(int).ravel(), minlength=256), before_by_jacobian):
        ratios = {name: after[[*REGIONS[name]]].sum() / before[[*REGIONS[name]]].sum() for name in truth.index}
        assert dict(100 * (pd.Series(ratios) - 1)) == pytest.approx(dict(truth), abs=0.1)


def test_the_image_follows_a_field_that_is_zero_outside_the_mask_and_does_not_fold(directory):
    before, after = read_voxels(directory / "t1.nii.gz"), read_voxels(directory / "plain" / "atrophied.nii.gz")
    outside = read_voxels(directory / "labels.nii.gz") == 0
    np.testing.assert_array_equal(after[outside], before[outside])
    assert not read_voxels(directory / "plain" / "displacement.nii.gz")[outside].any()
    assert read_voxels(directory / "plain" / "jacobian.nii.gz").min() > 0
    expected = warp_with_itk(sitk.ReadImage(directory / "t1.nii.gz"), directory / "plain", sitk.sitkBSpline)
    assert np.corrcoef((expected - before).ravel(), (after - before).ravel())[0, 1] > 0.97


@pytest.mark.parametrize("variant", ["plain", "rescan"])
def test_coregistered_images_are_warped_on_their_own_grids_and_labels_by_nearest_neighbour(directory, variant):
    flair, source = nib.load(directory / variant / "atrophied_FLAIR.nii.gz"), nib.load(directory / "FLAIR.nii.gz")
    np.testing.assert_allclose(flair.affine, source.affine, atol=1e-4)
    expected = warp_with_itk(sitk.ReadImage(directory / "FLAIR.nii.gz"), directory / variant, sitk.sitkBSpline)
    brain = (read_voxels(directory / "labels.nii.gz") > 0)[::-1, 4:, ::2]
    error, change = ((values - expected)[brain].std() for values in (flair.get_fdata(), source.get_fdata()))
    assert error < 0.02 * change
    labels = read_voxels(directory / variant / "atrophied_labels.nii.gz")
    expected = warp_with_itk(sitk.ReadImage(directory / "labels.nii.gz"), directory / variant, sitk.sitkNearestNeighbor)
    assert np.mean(labels[expected > 0] == expected[expected > 0]) > 0.999


def test_a_rescan_has_the_written_pose_independent_noise_and_a_bias_field(directory):
    def resample_with_itk(path, transform, interpolator):
        return sitk.GetArrayFromImage(sitk.Resample(sitk.ReadImage(path), transform, interpolator)).T

    pose = sitk.ReadTransform(directory / "rescan" / "pose.tfm")
    plain, rescanned = (read_voxels(directory / variant / "atrophied.nii.gz") for variant in ("plain", "rescan"))
    posed = resample_with_itk(directory / "plain" / "atrophied.nii.gz", pose, sitk.sitkBSpline)
    labels = read_voxels(directory / "rescan" / "labels.nii.gz")
    posed_labels = resample_with_itk(directory / "plain" / "labels.nii.gz", pose, sitk.sitkNearestNeighbor)
    assert np.mean(posed_labels == labels) > 0.97
    assert np.corrcoef(rescanned[labels > 0], posed[labels > 0])[0, 1] > 0.95
    assert np.corrcoef(rescanned[labels > 0], plain[labels > 0])[0, 1] < 0.95

    def erode_white_matter(labels):
        return ndimage.binary_erosion(np.isin(labels, REGIONS["white_matter"]), iterations=2)

    interior, input_interior = map(erode_white_matter, (labels, read_voxels(directory / "labels.nii.gz") / 10))
    posed_noise, rescan_noise = (ndimage.laplace(image)[interior] for image in (posed, rescanned))
    assert np.corrcoef(posed_noise, rescan_noise)[0, 1] < 0.6
    input_noise = ndimage.laplace(read_voxels(directory / "t1.nii.gz"))[input_interior]
    assert rescan_noise.std() == pytest.approx(input_noise.std(), rel=0.15)
    bias_field = ndimage.gaussian_filter(rescanned, 4)[interior] / ndimage.gaussian_filter(posed, 4)[interior]
    assert bias_field.std() > 0.02


@pytest.mark.slow
def test_the_python_api_reproduces_the_commands_seeded_rescan(directory):
    result = atrophy_scan(nib.load(directory / "t1.nii.gz"), CHANGES, rescan=True)
    np.testing.assert_array_equal(result.image.get_fdata(), read_voxels(directory / "rescan" / "atrophied.nii.gz"))
    assert result.percent["ventricles"] == pytest.approx(100, abs=0.1)


def test_simulate_draws_a_rescan_for_each_age_and_warps_coregistered_images(dani, slices, slice_run, tmp_path):
    scan = slices / "t1" / "phantom5n069_1.nii.gz"
    arguments = {"age": 70, "diagnosis": "CN", "model": slice_run}
    dani("simulate", "--rescan", "--ground_truth", input=scan, years="0,4", also=scan, out=tmp_path, **arguments)
    poses = [path.read_text() for path in tmp_path.glob("*_pose.tfm")]
    assert len(set(poses)) == 2
    (image,), (coregistered,) = tmp_path.glob("*age-74.nii.gz"), tmp_path.glob("*age-74_also-phantom5n069_1.nii.gz")
    assert np.corrcoef(read_voxels(image).ravel(), read_voxels(coregistered).ravel())[0, 1] > 0.99
    dani("simulate", "--bids", input=scan, years=4, also=scan, out=tmp_path.with_name("bids"), **arguments)
    (image_in_bids,) = tmp_path.with_name("bids").glob("sub-*/ses-age74/anat/*_T1w.nii.gz")
    (coregistered_in_bids,) = image_in_bids.parent.glob("*_desc-also*_1.nii.gz")
    np.testing.assert_allclose(
        read_voxels(coregistered_in_bids), read_voxels(image_in_bids), atol=0.05 * read_voxels(image_in_bids).max()
    )
    same_seed, other_seed = (simulate_scan(scan, years=[4], rescan=True, seed=seed, **arguments) for seed in (0, 1))
    np.testing.assert_array_equal(same_seed.forecasts[0].image.get_fdata(), read_voxels(image))
    assert not np.allclose(same_seed.forecasts[0].rescan.pose, other_seed.forecasts[0].rescan.pose, atol=0.01)


def test_parsing_normalises_names_signs_and_whitespace():
    items = [(" Left Hippocampus", "\N{MINUS SIGN}3%"), ("ventricles", " +2.5 ")]
    assert parse_changes(items) == {"left_hippocampus": -3, "ventricles": 2.5}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("", "at least one change"),
        ("hipocampus=-3", "Did you mean hippocampus?"),
        ("hippocampus", "where its percent should be"),
        ("hippocampus=-2,5", "with a point for decimals"),
        ("hippocampus=nan", "must be from"),
        ("hippocampus=-100", "must be from"),
        ("hippocampus=-3,hippocampus=-4", "twice"),
        ("intracranial=1", "skull does not move"),
    ],
)
def test_an_invalid_change_is_reported_and_nothing_is_written(dani, head, tmp_path, change, message):
    assert message in dani("atrophy", input=head, change=change, out=tmp_path / "out", status=1)
    assert not (tmp_path / "out").exists()


def test_contradictory_changes_are_rejected():
    with pytest.raises(DaniError, match="total_brain contradicts"):
        compute_requested_changes(np.ones(256), {"grey_matter": -5, "white_matter": -5, "total_brain": 0})


def test_a_change_that_exceeds_the_intracranial_volume_is_rejected(dani, head, tmp_path):
    output = dani("atrophy", input=head, change="total_brain=50", out=tmp_path, status=1)
    assert "CSF round the brain cannot make up" in output
    assert not list(tmp_path.glob("[!.]*"))
