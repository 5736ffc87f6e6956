"""3D.S-DANI-Net and DANI-Net, at a small size."""

import json
import shutil
from collections import namedtuple
from dataclasses import replace
from functools import partial

import nibabel as nib
import numpy as np
import pytest
import tensorflow as tf
from training.helpers import write_run_record

from dani_tf import DaniError, Model, PreparedData, TrainSettings, simulate_scan
from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.models.ageing.trainer import compute_loss_weights
from dani_tf.models.dani_net.age_bins import AgeBins
from dani_tf.models.dani_net.plan import TrainingPlan
from dani_tf.models.dani_net.predictor import compute_spatial_consistency_weights
from dani_tf.models.dani_net.slice_model import build_trainer
from dani_tf.models.dani_net.slice_stack import SliceStack
from data_tools.io.files import compute_file_digest

SETTINGS = {
    "preset": "paper_small",
    "width": 2,
    "image_size": 32,
    "slice_count": 2,
    "steps": 3,
    "personalisation_steps": 3,
}
SETTINGS["require_learning"] = False


def test_the_paper_preset_has_the_published_networks():
    networks = build_trainer(TrainSettings.from_preset("paper"), trained_networks=()).networks

    def list_widths(model):
        return [getattr(layer, "filters", None) or layer.units for layer in model.layers if hasattr(layer, "kernel")]

    assert list_widths(networks["generator"].encoder) == [64, 128, 256, 512, 1024, 200]
    assert list_widths(networks["generator"].decoder) == [4 * 4 * 1024, 512, 256, 128, 64, 32, 16, 1]
    assert networks["generator"].decoder.input_shape == (None, 200 + 10 * 20 + 4 * 100)
    assert list_widths(networks["z"].network) == [64, 32, 16, 1]
    assert list_widths(networks["b"].network) == [16, 32, 64, 128, 1024, 1]
    assert networks["generator"].encoder.layers[3].kernel.numpy().std() == pytest.approx(0.02, rel=0.02)
    assert 55e6 < sum(network.count_params() for network in networks.values()) < 65e6


def test_slice_stack_covers_the_cerebrum_and_the_hippocampi(head_data):
    data = PreparedData.open(head_data)
    stack = SliceStack.from_metadata(ModelMetadata.from_cohort(data, TrainSettings.from_preset("paper")))
    image, labels = data.read_slices(data.splits["train"][0])
    assert len(stack.indices) == 95
    assert stack.build_grid(stack.prepared_grid).shape == (95, 128, 128)
    assert set(np.nonzero(np.isin(labels, (47, 48, 190, 191, 154, 155)))[0]) <= set(stack.indices)
    pixels = image[60:61] / 128
    round_trip = stack.from_network_output(stack.convert_to_network_input(pixels, 0.8, 0.25), 0.8, 0.25)
    np.testing.assert_allclose(round_trip[pixels > 0.06], pixels[pixels > 0.06], atol=1e-5)


def test_age_bins():
    bins = AgeBins.from_ages(np.arange(60.0, 80, 0.1))
    assert [bins.find_index(age) for age in (10, 61, 69, 100)] == [0, 0, 4, 9]
    age = 0.75 * bins.centres[3] + 0.25 * bins.centres[4]
    np.testing.assert_allclose(bins.compute_blend_weights(age)[2:6], [0, 0.75, 0.25, 0], atol=1e-6)
    # The bins span two years, so sigma^2 is 0.4, and the neighbour is two years away.
    membership = bins.compute_membership(bins.centres[3])
    assert membership[4] / membership[3] == pytest.approx(np.exp(-4 / 0.8), rel=0.1)
    assert bins.compute_membership(120).sum() == pytest.approx(1)
    assert np.all(np.diff(AgeBins.from_ages([70.0] * 5).centres) > 0)


def test_sp_averages_five_neighbours_and_renormalises_at_the_ends():
    weights, gaussian = compute_spatial_consistency_weights(np.ones(7, bool)), np.exp(-np.array([4, 1, 0, 1, 4]) / 4.5)
    np.testing.assert_allclose(weights[3], [0, *gaussian / gaussian.sum(), 0], rtol=1e-5)
    np.testing.assert_allclose(weights[0, :4], [*gaussian[2:] / gaussian[2:].sum(), 0], rtol=1e-5)


def test_profile_weight_functions_are_the_published_ones():
    settings = TrainSettings.from_preset("paper")
    expected = {"def": 100, "reg": 1.25, "vox": 1.25, "b": 0.002, "z": 0.05}
    assert compute_loss_weights(settings, expected, 0) == pytest.approx(expected)
    assert compute_loss_weights(replace(settings, pwf=False), expected, 0.7) == pytest.approx(expected)
    at_epoch_100 = compute_loss_weights(settings, expected, 0.25)
    assert at_epoch_100["def"] == pytest.approx(0.366032 * 90 + 10, rel=1e-5)
    assert at_epoch_100["reg"] == pytest.approx(12.5 - 0.366032 * 11.25, rel=1e-5)


def test_plan_divides_the_time_equally_and_rejects_insufficient_resources(tmp_path, monkeypatch):
    settings = TrainSettings.from_preset("paper", max_minutes=10)
    build_plan = partial(TrainingPlan.from_settings, steps_per_epoch=6)
    plan = build_plan(settings, model_count=9, seconds_per_step=1)
    assert plan.to_json() == {"steps": 60, "start_steps": 60, "seconds_per_step": 1}
    assert build_plan(TrainSettings.from_preset("paper"), model_count=95, seconds_per_step=1).steps == 2400
    with pytest.raises(DaniError, match="Allow at least"):
        build_plan(settings, model_count=95, seconds_per_step=30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(10**9))
    with pytest.raises(DaniError, match=r"1\.0 GB is free"):
        plan.check_resources(tmp_path, model_count=95, model_bytes=240_000_000)


@pytest.mark.parametrize(
    ("version", "changes", "expected"), [(1, {}, 0.001), (2, {}, 0.0005), (1, {"learning_rate": 0.1}, 0.1)]
)
def test_format_1_run_of_paper_small_keeps_its_learning_rate(tmp_path, version, changes, expected):
    write_run_record(tmp_path, version, {"preset": "paper_small", "generator": "redrawing", "learning_rate": 0.001})
    assert TrainSettings.from_preset("paper_small", **changes).resolve_run_defaults(tmp_path).learning_rate == expected


@pytest.mark.slow
def test_job_array_shares_a_run_and_personalisation_is_stateless(dani, head_data, heads, head, tmp_path):
    output = dani("train", data=head_data, out=tmp_path, slices=1, **SETTINGS)
    assert "GB of disk" in output
    assert "models 0 are still missing" in output
    with pytest.raises(DaniError, match="slice models 0 are missing"):
        Model.load(tmp_path)
    assert Model.load(tmp_path, partial=True).missing_slices == "0"
    dani("train", data=head_data, out=tmp_path, slices="0-1", **SETTINGS)

    def compute_model_digest():
        return compute_file_digest(sorted(file for file in (tmp_path / "saved_model").rglob("*") if file.is_file()))

    def simulate_image(scan):
        return (
            simulate_scan(scan, age=70, diagnosis="CN", model=tmp_path, years=[3], extrapolate=True).forecasts[0].image
        )

    expected_digest, first = compute_model_digest(), simulate_image(head)
    simulate_image(heads / "t1" / "phantom0n001_2.nii.gz")
    np.testing.assert_allclose(simulate_image(head).get_fdata(), first.get_fdata(), atol=1e-3)
    assert compute_model_digest() == expected_digest
    np.testing.assert_allclose(first.affine, nib.load(head).affine)
    assert 0.002 < np.mean(first.get_fdata() != nib.load(head).get_fdata()) < 0.03

    saved_model = tf.saved_model.load(str(tmp_path / "saved_model" / "slice_000"))
    age_range = Model.load(tmp_path, partial=True).metadata.age_range
    aged = saved_model.signatures["serving_default"](
        image=tf.zeros((2, 32, 32)), diagnosis=tf.constant([0, 0]), target_age=tf.constant(age_range, tf.float32)
    )
    assert aged["aged"].shape == (2, 32, 32)
    assert np.ptp(aged["aged"], axis=0).max() > 0


@pytest.mark.slow
def test_ablate_fills_the_table_and_resumes(dani, slab_data, tmp_path):
    dani("ablate", data=slab_data, out=tmp_path, **SETTINGS)
    table = {row["configuration"]: row for row in json.loads((tmp_path / "table.json").read_text())}
    assert list(table) == ["DANI-Net", "L*", "L*-SP", "L*-PWF", "L*-SP-PWF", "fast", "copy"]
    assert all(0 <= row["t_err"] <= 1 for row in list(table.values())[:5])
    assert table["fast"]["t_err"] is None
    assert table["L*-SP"]["discontinuity"] != table["L*"]["discontinuity"]
    assert table["copy"]["ventricles_error_p"] is not None
    runs = sorted(path for path in (tmp_path / "runs").iterdir() if path.is_dir())
    assert len(runs) == 4
    assert (tmp_path / "figure.png").exists()
    assert table["copy"]["redrawing"] == table["fast"]["redrawing"] == 0 < table["L*"]["redrawing"]
    for run in runs:
        shutil.rmtree(run)
    dani("ablate", data=slab_data, out=tmp_path, **SETTINGS)
    assert not any(run.exists() for run in runs)
    assert "--steps was 3" in dani("ablate", data=slab_data, out=tmp_path, status=1, **SETTINGS | {"steps": 4})
