"""Whole heads, and an ageing run with a table of rates, as the release of format 2 stored them."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import dani_tf

ARCHIVE = Path(__file__).parents[1] / "fixtures" / "heads_format_2.tar.xz"
MAIN_REGIONS = ("total_brain", "ventricles", "left_hippocampus", "right_hippocampus", "left_entorhinal_cortex")


@pytest.fixture(scope="module")
def stored(once):
    return once("stored_heads", lambda directory: shutil.unpack_archive(ARCHIVE, directory))


@pytest.fixture(scope="module")
def expected(stored):
    return dict(np.load(stored / "expected.npz"))


def check_forecast(run, stored, expected):
    scan = stored / "scan.nii.gz"
    simulation = dani_tf.simulate_scan(scan, age=70, diagnosis="AD", model=run, years=[4], extrapolate=True)
    (forecast,), ((_, measured_ml),) = simulation.forecasts, simulation.measured
    expected_ratios = dict(zip(expected["regions"], expected["volume_ratios"], strict=True))
    assert list(forecast.volumes) == list(expected_ratios)
    for region in MAIN_REGIONS:
        log_change = np.log(forecast.volumes[region] / measured_ml[region])
        assert log_change == pytest.approx(np.log(expected_ratios[region]), rel=0.02), region
    change = (forecast.image.get_fdata() - nib.load(scan).get_fdata())[::3, ::3, ::3]
    assert np.corrcoef(change.ravel(), expected["change"].ravel())[0, 1] > 0.95


def test_the_prepared_heads_are_unchanged(stored, expected):
    data = dani_tf.PreparedData.open(stored / "data")
    assert len(data.splits["train"]) == 3
    np.testing.assert_array_equal(data.read_slices(data.splits["train"][0])[0][::4], expected["stored"])


def test_the_model_gives_the_same_forecast(stored, expected):
    check_forecast(stored / "ageing", stored, expected)


@pytest.mark.slow
def test_the_run_resumes(stored, tmp_path):
    run = shutil.copytree(stored / "ageing", tmp_path / "run")
    settings = json.loads((run / "run.json").read_text())["settings"]
    settings = {name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()}
    dani_tf.train(stored / "data", run, dani_tf.TrainSettings(**settings | {"steps": 6}))
    before, after = (
        json.loads((directory / "saved_model" / "assets.extra" / "dani.json").read_text())
        for directory in (stored / "ageing", run)
    )
    assert (before["steps"], after["steps"]) == (4, 6)
    assert after["rates"]["rows"].keys() == before["rates"]["rows"].keys()
