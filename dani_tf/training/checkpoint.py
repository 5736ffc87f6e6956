"""Checkpoints: one npz file, replaced atomically, with `position` (step, seconds) and each variable by index."""

import os
import zipfile
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np

from dani_tf.training.budget import TrainingProgress
from data_tools.errors import DaniError, require
from data_tools.io.files import write_atomically


def save_checkpoint(path: Path, variables: Sequence[keras.Variable], progress: TrainingProgress) -> None:
    """Write `variables` and `progress`. If a value is not finite, raise `DaniError` and keep the previous file."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        # Written one array at a time, so that a large model is never in memory twice.
        with zipfile.ZipFile(file, "w") as archive:
            for name, value in [("position", [progress.step, progress.seconds]), *enumerate(variables)]:
                array = np.asarray(value)
                require(
                    np.isfinite(array).all(),
                    f"The weights are not finite at step {progress.step}, so they were not saved. "
                    "Train into a new directory with a lower --learning_rate.",
                )
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
        file.flush()
        os.fsync(file.fileno())


def load_checkpoint(path: Path, variables: Sequence[keras.Variable] = ()) -> TrainingProgress:
    """Restore `variables`, which are the saved list or a prefix of it. Without a file, the progress is zero."""
    if not path.exists():
        return TrainingProgress()
    try:
        with np.load(path) as arrays:
            for index, variable in enumerate(variables):
                variable.assign(arrays[str(index)])
            step, seconds = arrays["position"]
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
        raise DaniError(f"{path} is damaged ({error}). Delete it to train that part again.") from error
    return TrainingProgress(int(step), float(seconds))
