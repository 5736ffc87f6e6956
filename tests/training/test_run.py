"""Reproducibility, precision, logs, checkpoints, and the conditions of a resume."""

from dataclasses import dataclass, replace

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training.helpers import SMALL_DATA, TRAINERS, read_variables, skip_calibration, train_without_export

from dani_tf import DaniError, Model, TrainSettings, train
from dani_tf.training import checkpoint
from dani_tf.training.budget import TrainingProgress
from dani_tf.training.run import open_run
from dani_tf.training.settings import RunSettings
from data_tools.io.files import lock_directory
from data_tools.options import option

SETTINGS = TrainSettings(steps=4, width=4, batch_size=2, weight_b=0, require_learning=False)


def load_events(run_directory):
    return EventAccumulator(str(run_directory / "logs"), {"tensors": 0}).Reload()


def read_scalars(events, tag):
    return np.array([tf.make_ndarray(event.tensor_proto) for event in events.Tensors(tag)])


@pytest.mark.slow
@pytest.mark.parametrize("kind", TRAINERS)
def test_seed_determines_the_weights_with_the_default_budget(tmp_path, monkeypatch, kind):
    train_network, settings_class = TRAINERS[kind]
    monkeypatch.setattr(settings_class, "default_steps", 6)
    changes = {"weight_b": 0.001} if kind == "ageing" else {}

    def train_variables(name, seed):
        settings = settings_class(seed=seed, width=4, batch_size=2, **changes)
        run = train_without_export(train_network, SMALL_DATA, tmp_path / name, settings)
        return np.concatenate(list(read_variables(run).values()), axis=None)

    expected = train_variables("first", 1)
    np.testing.assert_array_equal(train_variables("same_seed", 1), expected)
    if kind == "ageing":
        assert not np.array_equal(train_variables("other_seed", 2), expected)


@pytest.mark.slow
def test_cohort_row_order_changes_neither_weights_nor_metadata(dani, table_of, tmp_path):
    rows, table = table_of(range(6))
    runs = []
    for ordered_rows in (rows, rows.sample(frac=1, random_state=0)):
        ordered_rows.to_csv(table, index=False)
        dani("prepare", "--aligned", cohort=table, out=tmp_path / "data")
        runs.append(train(tmp_path / "data", tmp_path / str(len(runs)), SETTINGS))
    np.testing.assert_equal(*map(read_variables, runs))
    first, second = (Model.load(run).metadata.to_json() | {"minutes": 0} for run in runs)
    assert first == second


@pytest.mark.slow
@skip_calibration
def test_bfloat16_with_xla_matches_float32(slice_data, tmp_path, monkeypatch):
    """That is the configuration of a single recent GPU."""
    settings = replace(SETTINGS, steps=12, weight_b=0.01)
    float32_run = train_without_export(train, slice_data, tmp_path / "float32", settings)
    monkeypatch.setattr("dani_tf.training.loop.should_use_xla", lambda _: True)
    monkeypatch.setattr("dani_tf.training.distribute.has_bfloat16", lambda: True)
    mixed_run = train(slice_data, tmp_path / "mixed", settings)
    actual, expected = (read_scalars(load_events(run), "loss/reg") for run in (mixed_run, float32_run))
    np.testing.assert_allclose(actual, expected, rtol=0.05)
    assert not np.array_equal(actual, expected)
    saved_model = tf.saved_model.load(str(mixed_run / "saved_model"))
    assert saved_model.signatures["serving_default"].structured_outputs["aged"].dtype == tf.float32


def test_tensorboard_has_losses_weights_validation_and_images(slice_run):
    events = load_events(slice_run)
    tags = {f"{group}/{name}" for group in ("loss", "weight") for name in ("def", "vox", "reg", "pair", "pair_reg")}
    assert tags | {"validation/pair", "ageing"} <= set(events.Tags()["tensors"])
    weights, losses = (read_scalars(events, tag) for tag in ("weight/def", "loss/reg"))
    assert weights[-1] < weights[0] / 5
    assert np.mean(losses[-10:]) < losses[0] / 2


def test_non_finite_loss_exports_nothing(dani, tmp_path):
    assert "not finite" in dani("train", data=SMALL_DATA, out=tmp_path, steps=30, width=4, learning_rate=1e12, status=1)
    assert not (tmp_path / "saved_model").exists()


def test_resume_with_other_settings_or_data_is_rejected(dani, slice_run, slice_data, slab_data):
    flags = {"out": slice_run, "steps": 150, "batch_size": 4, "status": 1}
    assert "--steps was 150" in dani("train", data=slice_data, covariates="apoe4,sex", **flags | {"steps": 100})
    assert "--seed was 0 and is now 3" in dani("train", data=slice_data, seed=3, covariates="apoe4,sex", **flags)
    assert "the data has changed" in dani("train", data=slab_data, **flags)


def test_resume_gives_a_new_setting_its_default(tmp_path):
    @dataclass(frozen=True)
    class ExtendedSettings(RunSettings):
        sizes: tuple[int, ...] = option((1, 2), "A new setting.")

    with open_run(tmp_path, RunSettings(steps=5), "data") as run:
        run.get_checkpoint_path().parent.mkdir()
    with open_run(tmp_path, ExtendedSettings(steps=5), "data") as run:
        assert run.settings.require_learning
    with (
        pytest.raises(DaniError, match="--sizes was"),
        open_run(tmp_path, ExtendedSettings(steps=5, sizes=(3,)), "data"),
    ):
        pass


def test_two_jobs_cannot_write_one_run(dani, tmp_path):
    (tmp_path / ".dani-train").touch()
    with lock_directory(tmp_path):
        assert "Another job" in dani("train", data=SMALL_DATA, out=tmp_path, status=1)


def test_full_disk_keeps_the_previous_checkpoint(tmp_path, monkeypatch):
    path = tmp_path / "state.npz"
    variable = keras.Variable([1.0])
    checkpoint.save_checkpoint(path, [variable], TrainingProgress(5, 9.0))

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(checkpoint.os, "fsync", raise_disk_full)
    variable.assign([2.0])
    with pytest.raises(OSError, match="No space"):
        checkpoint.save_checkpoint(path, [variable], TrainingProgress(6, 10.0))
    assert checkpoint.load_checkpoint(path, [variable]) == TrainingProgress(5, 9.0)
    assert variable.numpy() == [1.0]
    assert list(tmp_path.iterdir()) == [path]
