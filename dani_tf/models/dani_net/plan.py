"""`plan.json`: the steps of each slice model, and the check that a run fits its time budget and its disk."""

import math
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from dani_tf.models.ageing.settings import PUBLISHED_EPOCHS, DaniNetSettings
from data_tools.errors import require

_PRETRAINING_EPOCHS = 10
_MIN_STEPS = 5
# Three checkpoints (the pretrained one, the current one and its replacement), each with weights and Adam's two moments.
_CHECKPOINT_WEIGHT_COPIES = 3 * 3


@dataclass(frozen=True)
class TrainingPlan:
    """The first job writes it, so that every slice model has the same `steps`, whichever job trains it.

    `pretraining_steps` are those of the paper's common start.
    """

    steps: int
    pretraining_steps: int
    seconds_per_step: float

    @classmethod
    def from_settings(
        cls, settings: DaniNetSettings, *, model_count: int, steps_per_epoch: float, seconds_per_step: float
    ) -> Self:
        steps = settings.steps or math.ceil(PUBLISHED_EPOCHS * steps_per_epoch)
        pretraining_steps = math.ceil(_PRETRAINING_EPOCHS * steps_per_epoch) if settings.pwf else 0
        if settings.max_minutes:
            total_steps = int(settings.max_minutes * 60 / seconds_per_step)
            pretraining_steps = min(pretraining_steps, total_steps // (model_count + 1))
            steps = (total_steps - pretraining_steps) // model_count
            min_minutes = math.ceil(_MIN_STEPS * (model_count + 1) * seconds_per_step / 60)
            require(
                steps >= _MIN_STEPS,
                f"--max_minutes={settings.max_minutes:g} leaves {steps} steps for each of {model_count} slices, at "
                f"{seconds_per_step:.2g} s a step. Allow at least {min_minutes} "
                "minutes, or use a smaller --preset or --slice_count.",
            )
        return cls(steps, min(pretraining_steps, steps), seconds_per_step)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        return cls(content["steps"], content["start_steps"], content["seconds_per_step"])

    def to_json(self) -> dict[str, Any]:
        return {"steps": self.steps, "start_steps": self.pretraining_steps, "seconds_per_step": self.seconds_per_step}

    def check_resources(self, run_directory: Path, *, model_count: int, model_bytes: int) -> str:
        """Describe the time and disk space of `model_count` more models. Raises `DaniError` if they do not fit."""
        required_bytes = model_bytes * (model_count + _CHECKPOINT_WEIGHT_COPIES)
        free_bytes = shutil.disk_usage(run_directory).free
        require(
            required_bytes < free_bytes,
            f"This job needs {required_bytes / 1e9:.1f} GB in {run_directory}, and {free_bytes / 1e9:.1f} GB is free. "
            "Use another disk, or a smaller --preset.",
        )
        minutes = (model_count * self.steps + self.pretraining_steps) * self.seconds_per_step / 60
        return (
            f"{model_count} slice models to train, {self.steps} steps each at {self.seconds_per_step:.2g} s a step: "
            f"about {_format_duration(minutes)} and {required_bytes / 1e9:.2f} GB of disk."
        )


def _format_duration(minutes: float) -> str:
    hours = minutes / 60
    if hours > 48:
        return f"{hours / 24:.1f} days"
    return f"{hours:.1f} hours" if hours > 2 else f"{minutes:.1f} minutes"
