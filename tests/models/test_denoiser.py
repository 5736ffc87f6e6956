"""Denoising: the bundled model on a phantom head, and short trainings of both kinds."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from known_misses import check_known_miss
from scipy import ndimage

from dani_tf import Denoiser, denoise_scan, read_cohort
from dani_tf.analysis.denoising_effect import DenoisingEffect, TissueMasks
from dani_tf.evaluation.denoising_baselines import apply_bilateral_filter, apply_non_local_means, tune_non_local_means
from dani_tf.models.denoiser import model as denoising
from dani_tf.models.denoiser.examples import generate_patch_example
from dani_tf.models.denoiser.patches import TrainingScan
from dani_tf.models.denoiser.postprocessing import restore_edges
from data_tools.anatomy.template import read_template
from data_tools.imaging.acquisition import add_masked_noise, add_noise, compute_noise_sigma
from data_tools.imaging.noise import estimate_noise_sigma, estimate_tissue_intensity
from data_tools.io.image_reader import read_scan


@pytest.fixture(scope="module")
def denoiser():
    return Denoiser.load()


@pytest.fixture(scope="module")
def brain():
    """A corner of the 1 mm template, with white matter, cortex and background. No denoiser was trained on it."""
    return read_template()[85:133, 120:190, 90:170]


def add_test_noise(clean, snr, kind="gaussian"):
    sigma = compute_noise_sigma(clean, clean > 0, snr)
    return add_masked_noise(clean, sigma, clean > 0, kind, np.random.default_rng(0)), sigma


def compute_rmse(image, clean):
    return np.sqrt(np.mean(np.square(image - clean)[clean > 0]))


@pytest.mark.parametrize("snr", [1, 10, 100])
def test_added_noise_has_the_requested_snr_and_is_estimated(brain, snr):
    image, sigma = add_test_noise(brain, snr)
    assert np.mean(brain[brain > 0] ** 2) / compute_rmse(image, brain) ** 2 == pytest.approx(snr, rel=0.02)
    assert estimate_noise_sigma(image) == pytest.approx(sigma, rel=0.1)
    assert estimate_tissue_intensity(image) == pytest.approx(estimate_tissue_intensity(brain), rel=0.1)


@pytest.mark.parametrize("kind", ["gaussian", "correlated", "scanner"])
@pytest.mark.parametrize("quantise", [np.asarray, lambda image: np.rint(image / 6) * 6], ids=["exact", "rounded"])
def test_the_noise_level_and_spectrum_are_estimated(denoiser, brain, kind, quantise):
    white = estimate_tissue_intensity(brain)
    image = quantise(add_test_noise(brain, 100, kind)[0]) / white
    estimate = denoiser.saved_model("estimate", image=image)
    sigmas = estimate["white"] * np.sqrt(estimate["spectrum"].mean()) * estimate["level"]
    noise, tissue = image - brain / white, brain > 0.7 * white
    middle = np.zeros(brain.shape, bool)
    middle[12:36, 18:52, 20:60] = True
    for part in (tissue & middle, tissue & ~middle):
        assert np.sqrt(np.mean(sigmas[part] ** 2)) == pytest.approx(noise[part].std(), rel=0.12)
    for axis in range(3):
        spectrum = estimate["spectrum"].mean(tuple({0, 1, 2} - {axis}))
        correlation = np.average(np.cos(np.pi * (np.arange(8) + 0.5) / 8), weights=spectrum)
        true = np.corrcoef(noise[tissue], np.roll(noise, 1, axis)[tissue])[0, 1]
        assert correlation == pytest.approx(true, abs=0.1)


@pytest.mark.parametrize(
    ("kind", "snr", "strength"),
    [
        ("gaussian", 1, 0.5),
        ("gaussian", 10, 0.4),
        ("gaussian", 100, 0.5),
        ("correlated", 30, 0.6),
        ("scanner", 100, 0.6),
    ],
)
def test_any_noise_is_removed_better_than_by_non_local_means(denoiser, brain, kind, snr, strength):
    clean = brain[8:40]
    image, sigma = add_test_noise(clean, snr, kind)
    baseline = apply_non_local_means(image, sigma, patch=5, strength=strength)
    assert 20 * np.log10(compute_rmse(baseline, clean) / compute_rmse(denoiser(image), clean)) > 1


def test_scanner_noise_is_removed_and_edges_are_preserved(denoiser, brain):
    image, _ = add_test_noise(brain, 400, "scanner")
    result = denoiser(image)
    effect = DenoisingEffect.from_images(
        image, result, TissueMasks(brain > 0, ndimage.binary_erosion(brain > 200, iterations=2))
    )
    assert effect.texture_ratio < 0.5
    assert 0.96 < effect.edge_gradient_ratio < 1.01


def test_the_residual_is_uncorrelated_with_anatomy(denoiser, brain):
    image, _ = add_test_noise(brain, 400, "scanner")
    result = denoiser(image)
    detail = (brain - ndimage.gaussian_filter(brain, 1.5))[brain > 100]
    # The bundled denoiser reaches 0.107.
    check_known_miss(np.corrcoef((image - result)[brain > 100], detail)[0, 1], target=0.1, regression_bound=0.112)


def test_restore_edges_restores_an_edge_and_no_noise():
    clean = np.where(np.indices((16,) * 3)[0] < 8, 0.4, 1).astype(np.float32)
    image = clean + 0.01 * np.random.default_rng(0).standard_normal(clean.shape, np.float32)
    blurred = 0.7 * clean + 0.3 * ndimage.uniform_filter(clean, 3)
    result = restore_edges(blurred, image, np.full_like(clean, 0.01**2)).numpy()
    assert compute_rmse(result, clean) < 0.3 * compute_rmse(blurred, clean)
    np.testing.assert_allclose(result[:5], clean[:5], atol=1e-4)


def test_the_default_signature_needs_only_the_image(denoiser, brain):
    image = add_test_noise(brain, 10, "correlated")[0]
    white = estimate_tissue_intensity(image)
    served = denoiser.saved_model(image=image / white, magnitude=False)["denoised"] * white
    assert compute_rmse(served, brain) == pytest.approx(compute_rmse(denoiser(image), brain), rel=0.02)


def test_a_training_target_shares_no_noise_with_its_input():
    """In a scan of pure noise, two neighbours differ by noise alone. A noisy target would share all of its own."""
    rng = np.random.default_rng(0)
    voxels = 0.6 + 0.04 * rng.standard_normal((100,) * 3, np.float32)

    def compute_covariance(variance):
        scan = TrainingScan(voxels, 1.0, np.full((8, 8, 8), variance, np.float32), np.ones((13,) * 3, np.float32))
        examples = [generate_patch_example(scan, np.random.default_rng(seed)) for seed in range(60)]
        return np.mean([np.mean(np.diff(example["noisy"][0]) * np.diff(example["target"])) for example in examples])

    assert abs(compute_covariance(0.04**2)) < 0.25 * compute_covariance(0)


def test_a_filter_is_tuned_to_its_least_error():
    def compute_distance(method):
        return abs(method.keywords["strength"] - 1.1) + abs(method.keywords["distance"] - 5) - method.keywords["patch"]

    assert tune_non_local_means(compute_distance).keywords == {"strength": 1.1, "distance": 5, "patch": 5}


def test_rician_noise_leaves_no_bias(denoiser, brain):
    image, _ = add_test_noise(brain, 4, "rician")
    before, after = (np.mean((values - brain)[brain > 0]) for values in (image, denoiser(image)))
    assert abs(after) < before / 3


def test_a_clean_image_and_its_background_are_kept(denoiser, brain):
    result = denoiser(brain)
    assert compute_rmse(result, brain) < 0.01 * estimate_tissue_intensity(brain)
    assert (brain == 0).any()
    assert not denoiser(add_test_noise(brain, 10)[0])[brain == 0].any()


@pytest.mark.parametrize(
    ("radius", "snr", "kind", "min_retained_fraction"), [(2.5, 10, "gaussian", 0.5), (1.5, 400, "scanner", 0.8)]
)
@pytest.mark.parametrize("contrast", [-0.5, 0.5])
def test_a_white_matter_lesion_is_preserved(denoiser, brain, radius, snr, kind, min_retained_fraction, contrast):
    lesion = radius >= np.linalg.norm(np.indices(brain.shape).T - (16, 20, 34), axis=-1).T
    assert brain[lesion].min() > 0.9 * estimate_tissue_intensity(brain)
    result = denoiser(add_test_noise(brain * (1 + contrast * lesion), snr, kind)[0])
    assert np.mean(result[lesion] / brain[lesion] - 1) / contrast > min_retained_fraction


@settings(max_examples=10)
@given(st.floats(-3, 3), st.floats(-500, 500))
def test_units_and_offset_do_not_matter(denoiser, brain, power, offset):
    image, scale = add_test_noise(brain, 10)[0][:12, :, 50:], 10**power
    result = denoiser((image + np.float32(offset)) * np.float32(scale)) / scale - offset
    np.testing.assert_allclose(result, denoiser(image), atol=0.5)


@pytest.mark.parametrize("shift", [-1024, 1000])
def test_a_shifted_magnitude_image_is_still_one(denoiser, brain, shift):
    image = add_noise(brain, 30.0, np.random.default_rng(0), rician=True)
    assert compute_rmse(denoiser(image + shift) - shift, denoiser(image)) < 0.5


def test_a_z_scored_brain_on_a_background_of_zero(denoiser, brain):
    image, sigma = add_test_noise(brain, 100)
    mean, inside = brain[brain > 0].mean(), brain > 0
    assert compute_rmse(denoiser((image - mean) * inside) + mean, brain) < 0.7 * sigma


@pytest.mark.parametrize("quantise", [np.rint, lambda image: np.maximum(image, 0)])
def test_noise_that_was_rounded_or_clipped_to_zero_leaves_no_holes(denoiser, brain, quantise):
    image = quantise(add_test_noise(brain / 8, 1)[0])
    holes = (image == 0) & (brain > 150)
    assert holes.sum() > 100
    assert np.mean(denoiser(image)[holes] > 10) > 0.99


def test_the_bilateral_baseline_shifts_nothing():
    impulse = np.zeros((1, 11, 11), np.float32)
    impulse[0, 5, 5] = 1
    response = apply_bilateral_filter(impulse, 1, threshold=100, kernel=5)
    np.testing.assert_allclose(response[0, 3:8, 3:8], 1 / 25, rtol=0.01)


def test_tiles_leave_no_seam(denoiser, monkeypatch):
    image = add_test_noise(read_template()[90:110, 10:221, 80:110], 10)[0]
    whole = denoiser(image)
    monkeypatch.setattr(denoising, "TILE_VOXEL_COUNT", image.size // 2)
    np.testing.assert_allclose(denoiser(image), whole, atol=0.5)


@pytest.mark.parametrize("shape", [(61, 1, 45), (61, 45), (5, 33, 3)])
def test_slices_and_slabs_of_any_shape(denoiser, brain, shape):
    clean = np.ascontiguousarray(
        brain.transpose(1, 0, 2)[: shape[0], : (*shape, 1)[1] if len(shape) > 2 else 1, : shape[-1]]
    )
    clean = clean.reshape(shape)
    result = denoise_scan(nib.Nifti1Image(add_test_noise(clean, 10)[0], np.eye(4)), model=denoiser)
    assert result.shape == shape
    assert compute_rmse(result.get_fdata(), clean) < 0.7 * add_test_noise(clean, 10)[1]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_apply_keeps_the_grid_and_overwrites_only_its_outputs(dani, head, tmp_path):
    out, other = tmp_path / "new" / "clean.nii.gz", tmp_path / "other.nii.gz"
    for _ in range(2):
        assert dani("denoise apply", input=head, out=out).strip() == str(out)
    before, after = nib.load(head), nib.load(out)
    assert after.shape == before.shape
    assert np.allclose(after.affine, before.affine)
    bright = before.get_fdata() > before.get_fdata().mean()
    assert after.get_fdata()[bright].mean() == pytest.approx(before.get_fdata()[bright].mean(), rel=0.01)
    other.write_bytes(head.read_bytes())
    assert "did not write it" in dani("denoise apply", input=head, out=other, status=1)
    assert "is the input" in dani("denoise apply", input=out, out=out, status=1)
    assert "names a NIfTI file" in dani("denoise apply", input=head, out=tmp_path, status=1)
    assert other.read_bytes() == head.read_bytes()


def test_apply_preserves_an_edited_result(dani, tmp_path):
    models = Path(__file__).parents[1] / "fixtures" / "format_2"
    flags = {"input": models / "scan.nii.gz", "model": models / "denoiser", "out": tmp_path / "clean.nii"}
    for _ in range(2):
        dani("denoise apply", **flags)
    assert list(tmp_path.iterdir()) == [flags["out"]]
    edited = flags["out"].read_bytes()[:-4] + b"edit"
    flags["out"].write_bytes(edited)
    dani("denoise apply", **flags)
    assert (tmp_path / "earlier" / "clean.nii").read_bytes() == edited


def test_a_simulated_scan_is_still_marked_as_one(dani, tmp_path):
    source, out = tmp_path / "simulated.nii", tmp_path / "clean.nii"
    image = nib.Nifti1Image(np.random.default_rng(0).uniform(90, 110, (16,) * 3).astype(np.float32), np.eye(4))
    assert not read_scan(denoise_scan(image)).is_simulated
    image.header["descrip"] = b"SIMULATED by dani: age 75; not a real scan"
    image.to_filename(source)
    for _ in range(2):
        dani("denoise apply", input=source, out=out)
    assert read_scan(out).is_simulated


def test_apply_writes_the_residual_and_a_page(dani, head, tmp_path):
    out, residual, page = (tmp_path / name for name in ("a.nii.gz", "a_residual.nii.gz", "a_report.html"))
    page.write_text("Mine.")
    assert "did not write it" in dani("denoise apply", "--report", input=head, out=out, status=1)
    assert page.read_text() == "Mine."
    assert not out.exists()
    page.unlink()
    dani("denoise apply", "--residual", "--report", input=head, out=out)
    before, after, removed = (nib.load(path).get_fdata() for path in (head, out, residual))
    np.testing.assert_allclose(after + removed, before, atol=1e-5 * before.max())
    assert removed.any()
    assert page.read_text().count("<img") == 3
    assert "deep white matter" in page.read_text()

    # With no brain to mask by, a picture might show a face. An earlier residual would mislead.
    cube = np.random.default_rng(0).uniform(90, 110, (24,) * 3).astype(np.float32)
    nib.Nifti1Image(cube, np.eye(4)).to_filename(tmp_path / "cube.nii")
    dani("denoise apply", "--report", input=tmp_path / "cube.nii", out=out)
    assert "<img" not in page.read_text()
    assert not residual.exists()


def test_a_denoised_cohort_is_a_cohort(dani, table_of, tmp_path):
    rows, table = table_of([1, 2])
    (table.parent / rows["path"][0]).write_bytes(b"cut short")
    dani("denoise apply", "--residual", cohort=table, out=tmp_path / "out", status=1)
    before, after = read_cohort(table).visits[1:], read_cohort(tmp_path / "out" / "cohort.csv").visits
    for old, new in zip(before, after, strict=True):
        assert vars(new) == vars(old) | {"path": new.path}
        assert new.path.parent == tmp_path / "out"
        assert read_scan(new.path).grid.is_equivalent_to(read_scan(old.path).grid)
        assert (new.path.parent / "residuals" / new.path.name).exists()


def test_the_papers_three_models_train_and_are_scored(dani, slice_data, slices, tmp_path):
    run, out = tmp_path / "run", tmp_path / "scores"
    tiny = {"width": 4, "steps": 120, "batch_size": 2, "learning_rate": 0.01, "require_learning": False}
    dani("denoise train", data=slice_data, out=run, preset="paper", **tiny)
    dani("denoise evaluate", data=slice_data, model=run, out=out, max_scans=6)
    scores = json.loads((out / "metrics.json").read_text())["snr"]
    assert list(scores) == ["1", "10", "100"]
    assert len(pd.read_csv(out / "subjects.csv")) == 6 * 3 * 4
    assert scores["10"]["noisy"]["psnr"]["mean"] - scores["1"]["noisy"]["psnr"]["mean"] == pytest.approx(10)
    for method in ("model", "bilateral", "non_local_means"):
        assert scores["1"][method]["psnr"]["mean"] > scores["1"]["noisy"]["psnr"]["mean"] + 3
    assert scores["1"]["noisy"]["psnr"]["p"] < 0.01
    assert "SUSAN" in (out / "report.html").read_text()
    published, clean = Denoiser.load(run), read_scan(slices / "t1" / "phantom5n070_1.nii.gz").voxels
    for snr in (1, 10, 100):
        image = add_test_noise(clean, snr)[0]
        np.testing.assert_array_equal(published(image), published(image, snr=snr))
    assert "holds no ageing model" in dani("evaluate", data=slice_data, model=run, out=tmp_path / "x", status=1)


@pytest.mark.slow
def test_a_model_learns_from_raw_heads_and_is_never_scored_on_them(dani, heads, head, tmp_path):
    flags = {"width": 8, "steps": 100, "batch_size": 2, "learning_rate": 0.004}
    dani("denoise train", cohort=heads / "cohort.csv", out=tmp_path / "run", **flags)
    trained, clean = Denoiser.load(tmp_path / "run"), read_scan(head).voxels[20:70]
    image, sigma = add_test_noise(clean, 10, "correlated")
    assert trained.guided
    assert compute_rmse(trained(image), clean) < 0.7 * sigma
    (tmp_path / "c.csv").write_text(f"subject,path,age,diagnosis,split\nphantom0n000,{head},70,CN,test\n")
    flags = {"cohort": tmp_path / "c.csv", "model": tmp_path / "run", "out": tmp_path / "scores"}
    assert "was trained on 1" in dani("denoise evaluate", status=1, **flags)


def test_the_bundled_model_is_scored_on_correlated_noise(dani, slice_data, tmp_path):
    dani("denoise evaluate", data=slice_data, out=tmp_path, noise="correlated", snrs="10,100", max_scans=1)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    scores, bilaterals = metrics["snr"]["10"], metrics["tuned"]["bilateral"]
    assert scores["model"]["psnr"]["mean"] > scores["noisy"]["psnr"]["mean"] + 3
    assert bilaterals["10"]["threshold"] > bilaterals["100"]["threshold"]
    page = (tmp_path / "report.html").read_text()
    assert "Correlated noise" in page
    assert "One person gives no interval" in page
