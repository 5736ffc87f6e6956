"""Step and time budgets, their defaults, and the budget of a resumed run."""

import json
import shutil
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from training.helpers import FIXTURES, TRAINERS, read_variables, train_without_export, write_run_record

from dani_tf import DenoiserSettings, SynthesisSettings, TrainSettings
from dani_tf.training.budget import Budget, TrainingProgress
from dani_tf.training.checkpoint import load_checkpoint
from dani_tf.training.input_pipeline import NumpyPipeline
from dani_tf.training.loop import TrainingLoop
from dani_tf.training.trainer import Trainer


@given(st.integers(1, 5000), st.floats(0, 500), st.floats(0, 500))
def test_schedule_is_independent_of_the_steps_per_call(steps, first_speed, second_speed):
    budget = Budget(steps)

    def compute_schedule(steps_per_second):
        fractions = []
        while (step := len(fractions)) < steps:
            fraction = budget.compute_completed_fraction(TrainingProgress(step))
            fractions += [fraction] * budget.choose_step_count(step, steps_per_second)
        return fractions

    assert compute_schedule(first_speed) == compute_schedule(second_speed)
    assert len(compute_schedule(first_speed)) == steps
    assert budget.compute_completed_fraction(TrainingProgress(steps)) == 1


def test_one_call_runs_one_second_of_steps():
    assert Budget(40_000).choose_step_count(0, 50) == 50


def test_time_budget_excludes_tracing_and_validation(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def advance_clock(seconds):
        clock[0] += seconds
        return np.float32(0)

    class SlowTrainer(Trainer):
        def train_step(self, batch):
            advance_clock(600)
            return {"loss": tf.reshape(tf.numpy_function(lambda: advance_clock(1), [], tf.float32), [])}

    validation = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: advance_clock(5))
    pipeline = NumpyPipeline(2, 1, 0, lambda item, _: {"item": np.int32(item)})
    loop = TrainingLoop(SlowTrainer({}, {}), tf.distribute.get_strategy())
    progress = loop.fit(pipeline, Budget(minutes=1), tmp_path / "state.npz", [validation])
    assert 60 <= progress.step <= 62
    assert progress.seconds == 60


@pytest.mark.parametrize(
    ("settings_class", "preset", "expected_steps"),
    [
        (TrainSettings, "fast", 2000),
        (TrainSettings, "paper_small", 2000),
        (TrainSettings, "paper", None),
        (TrainSettings, "dani_net_2d", None),
        (DenoiserSettings, "fast", 3000),
        (DenoiserSettings, "paper", 3000),
        (SynthesisSettings, "fast", 18_000),
        (SynthesisSettings, "paper", None),
    ],
)
def test_no_preset_has_a_time_budget(tmp_path, settings_class, preset, expected_steps):
    settings = settings_class.from_preset(preset).resolve_budget(tmp_path)
    assert (settings.steps, settings.max_minutes) == (expected_steps, None)


def test_max_minutes_replaces_the_default_steps(tmp_path):
    settings = TrainSettings.from_preset("paper_small", max_minutes=3).resolve_budget(tmp_path)
    assert (settings.steps, settings.max_minutes) == (None, 3)


@pytest.mark.parametrize(("steps", "max_minutes"), [(None, 20), (None, None), (150, None)])
def test_stored_run_keeps_its_budget(tmp_path, steps, max_minutes):
    write_run_record(tmp_path, 2, {"steps": steps, "max_minutes": max_minutes})
    settings = TrainSettings.from_preset("paper_small").resolve_budget(tmp_path)
    assert (settings.steps, settings.max_minutes) == (steps, max_minutes)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "minutes"), [("ageing", 10), ("denoiser", 20), ("synthesis", 30)])
def test_stored_run_without_a_budget_resumes_to_its_default_minutes(tmp_path, kind, minutes):
    run = shutil.copytree(FIXTURES / "format_2", tmp_path / "stored") / kind
    record = json.loads((run / "run.json").read_text())
    stored_steps = record["settings"]["steps"]
    record["settings"]["steps"] = None
    (run / "run.json").write_text(json.dumps(record))
    checkpoint_path = run / "checkpoints" / "state.npz"
    np.savez(checkpoint_path, **read_variables(run), position=[stored_steps, 60 * minutes - 1e-3])
    train, settings_class = TRAINERS[kind]
    train_without_export(train, run.with_name("data"), run, settings_class.from_json(record["settings"]))
    assert stored_steps < load_checkpoint(checkpoint_path).step < stored_steps + 10
