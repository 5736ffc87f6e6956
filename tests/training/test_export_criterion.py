"""A network that does not meet its criterion is not exported, and a longer budget resumes its training."""

import json
import shutil

import pytest
from training.helpers import FIXTURES, SMALL_DATA, skip_calibration

from dani_tf.training.saved_model import METADATA_PATH

pytestmark = pytest.mark.slow


@skip_calibration
def test_velocity_net_is_exported_only_after_a_longer_run(dani, slice_data, tmp_path):
    flags = {"data": slice_data, "out": tmp_path, "batch_size": 4, "weight_b": 0}
    output = dani("train", max_minutes=1e-6, status=1, **flags)
    assert "Training on the CPU" in output or "Training on GPU" in output
    assert "has not learnt" in output
    assert "--max_minutes=2" in output
    assert "no exported model" in dani("evaluate", data=slice_data, model=tmp_path, out=tmp_path / "x", status=1)
    dani("train", steps=40, **flags)
    assert json.loads((tmp_path / "saved_model" / METADATA_PATH).read_text())["steps"] == 40


@pytest.mark.parametrize("command", ["denoise train", "synthesize train"])
def test_other_networks_are_not_exported_after_one_step(dani, tmp_path, command):
    assert "--steps=200" in dani(command, data=SMALL_DATA, out=tmp_path, steps=1, width=2, batch_size=2, status=1)
    assert not (tmp_path / "saved_model").exists()


def test_slice_model_is_exported_only_after_a_longer_run(dani, slice_data, tmp_path):
    flags = {"data": slice_data, "out": tmp_path, "preset": "paper_small", "width": 4, "image_size": 32}
    flags["learning_rate"] = 0.003
    metadata_path = tmp_path / "saved_model" / "slice_000" / METADATA_PATH
    assert "has not learnt" in dani("train", steps=2, status=1, **flags)
    assert not metadata_path.exists()
    for steps in (60, 70):
        dani("train", steps=steps, **flags)
        assert json.loads(metadata_path.read_text())["steps"] == steps


def test_criterion_applies_to_a_format_1_run_with_a_longer_budget(dani, tmp_path):
    stored = shutil.copytree(FIXTURES / "format_1", tmp_path / "stored")
    flags = {"data": stored / "data", "out": stored / "denoiser", "width": 4, "batch_size": 2}
    assert "has not learnt after 11 steps" in dani("denoise train", steps=11, status=1, **flags)
    assert (stored / "denoiser" / "saved_model" / "saved_model.pb").exists()
