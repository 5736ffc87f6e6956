"""Small data and shortened trainings, for tests that need no exported or calibrated model."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import dani_tf

FIXTURES = Path(__file__).parents[1] / "fixtures"
# Twelve phantom slices, without a validation split.
SMALL_DATA = FIXTURES / "format_2" / "data"
TRAINERS = {
    "ageing": (dani_tf.train, dani_tf.TrainSettings),
    "denoiser": (dani_tf.train_denoiser, dani_tf.DenoiserSettings),
    "synthesis": (dani_tf.train_synthesizer, dani_tf.SynthesisSettings),
}
skip_calibration = mock.patch("dani_tf.workflows.ageing_training.calibrate_model", lambda model, _: model.metadata)


class ExportReachedError(Exception):
    """Ends a training between its last checkpoint and its export."""


def train_without_export(train, data, run_directory, settings):
    with mock.patch("dani_tf.training.task._export_checkpoint", side_effect=ExportReachedError):  # noqa: SIM117
        with pytest.raises(ExportReachedError):
            train(data, run_directory, settings)
    return run_directory


def read_variables(run_directory, name="state"):
    with np.load(run_directory / "checkpoints" / f"{name}.npz") as arrays:
        return {key: arrays[key] for key in arrays if key != "position"}


def write_run_record(run_directory, format_version, settings):
    """Create a run with progress, whose `run.json` has `settings`."""
    (run_directory / "checkpoints").mkdir()
    record = {"format_version": format_version, "settings": settings, "data": ""}
    (run_directory / "run.json").write_text(json.dumps(record))
