"""`TrainingTask`, which describes one network's training and export, and `run_task`, which executes it."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from dani_tf.training.budget import Budget, TrainingProgress
from dani_tf.training.callbacks import TensorBoardLogger, Validation
from dani_tf.training.checkpoint import load_checkpoint
from dani_tf.training.distribute import enter_training_scope
from dani_tf.training.export import Signature, export_saved_model, restore_weights
from dani_tf.training.export_criterion import ExportCriterion, require_criterion_met
from dani_tf.training.input_pipeline import InputPipeline
from dani_tf.training.loop import TrainingLoop
from dani_tf.training.run import Run
from dani_tf.training.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class ExportSpec[Network: keras.Layer]:
    """How a checkpoint becomes a SavedModel.

    Attributes:
        build_network: Builds a float32 copy, outside any strategy, of the trainer's first network or networks.
        evaluate_criterion: Tests the trained copy.
        build_signatures: Returns the SavedModel's functions, by name.
        build_metadata: Returns the SavedModel's metadata, given the final progress.
        write_assets: Writes any further files into the SavedModel's directory.
    """

    build_network: Callable[[], Network]
    evaluate_criterion: Callable[[Network], ExportCriterion]
    build_signatures: Callable[[Network], dict[str, Signature]]
    build_metadata: Callable[[TrainingProgress], dict[str, Any]]
    write_assets: Callable[[Path], None] = lambda _: None


@dataclass(frozen=True, kw_only=True)
class TrainingTask[Model: Trainer]:
    """A model, its dataset, and its export.

    Attributes:
        build_trainer: Builds the networks and their optimisers. It is called in the strategy's scope.
        pipeline: The training batches.
        callbacks: The schedules.
        export: None to keep only the checkpoint.
        build_validation: Returns the trainer's validation function, which runs `validation_count` times.
        budget: By default, that of the run's settings.
        bfloat16: As for `enter_training_scope`.
        initial_model: A SavedModel with the initial weights of the trainer's first network.
        initial_step: The steps that the initial weights have had.
        name: In a run of several tasks, the name of this one's checkpoint, log directory and SavedModel.
        title: The label of the progress bar.
    """

    build_trainer: Callable[[], Model]
    pipeline: InputPipeline
    callbacks: Sequence[keras.callbacks.Callback]
    export: ExportSpec | None = None
    build_validation: Callable[[Model], Validation] = lambda _: dict
    validation_count: int = 5
    budget: Budget | None = None
    bfloat16: bool | None = None
    initial_model: Path | None = None
    initial_step: int = 0
    name: str = ""
    title: str = "train"


def run_task[Model: Trainer](run: Run, task: TrainingTask[Model], loop: TrainingLoop | None = None) -> Model:
    """Train or resume `task` with TensorBoard logs, export it if it meets its criterion, and return its trainer.

    Tasks that share one trainer pass its `loop`, so that the step is traced once.
    """
    with enter_training_scope(run.strategy, bfloat16=task.bfloat16):
        trainer = task.build_trainer()
    checkpoint_path = run.get_checkpoint_path(task.name)
    if task.initial_model and not checkpoint_path.exists():
        restore_weights(task.initial_model, next(iter(trainer.networks.values())).weights)
    callbacks = list(task.callbacks)
    if run.is_chief:
        log_directory = run.directory / "logs" / task.name
        callbacks.append(TensorBoardLogger(log_directory, task.build_validation(trainer), task.validation_count))
    loop = loop or TrainingLoop(trainer, run.strategy)
    budget = task.budget or run.budget
    progress = loop.fit(
        task.pipeline, budget, checkpoint_path, callbacks, title=task.title, initial_step=task.initial_step
    )
    if run.is_chief and loop.is_traced and not task.name:
        print(f"Trained for {progress.step} steps, in {progress.seconds / 60:.1f} minutes.", file=sys.stderr)
    if run.is_chief and task.export:
        _export_checkpoint(run, task.name, task.export)
    return trainer


def _export_checkpoint(run: Run, name: str, spec: ExportSpec) -> None:
    network = spec.build_network()
    weights = network.network_weights if isinstance(network, Trainer) else network.weights
    progress = load_checkpoint(run.get_checkpoint_path(name), weights)
    if run.settings.require_learning:
        require_criterion_met(spec.evaluate_criterion(network), progress.step, run.settings)

    def complete_model(directory: Path) -> dict[str, Any]:
        spec.write_assets(directory)
        return spec.build_metadata(progress)

    export_saved_model(run.directory / "saved_model" / name, weights, spec.build_signatures(network), complete_model)
