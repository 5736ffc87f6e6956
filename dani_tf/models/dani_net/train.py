"""Training of the paper's presets: one task for each slice model."""

import gc
import json
import math
import sys
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.models.ageing.settings import DaniNetSettings
from dani_tf.models.ageing.trainer import AgeingTrainer, build_validation, compute_loss_weights
from dani_tf.models.dani_net.age_bins import AgeBins
from dani_tf.models.dani_net.examples import SliceExamples
from dani_tf.models.dani_net.plan import TrainingPlan
from dani_tf.models.dani_net.slice_model import (
    REGION_TABLE_PATH,
    build_signatures,
    build_trainer,
    load_slice_model,
    read_exported_steps,
)
from dani_tf.models.dani_net.slice_stack import SliceStack
from dani_tf.training.budget import Budget
from dani_tf.training.callbacks import LossWeightScheduler
from dani_tf.training.checkpoint import load_checkpoint
from dani_tf.training.distribute import enter_training_scope
from dani_tf.training.export_criterion import ExportCriterion
from dani_tf.training.input_pipeline import Batch, InputPipeline
from dani_tf.training.loop import TrainingLoop
from dani_tf.training.run import Run
from dani_tf.training.saved_model import write_metadata
from dani_tf.training.task import ExportSpec, TrainingTask, run_task
from data_tools.dataset.manifest import PreparedData
from data_tools.io.files import lock_directory, remove_outputs, write_json

# Export needs a reconstruction that explains half of a slice's variance. The floor applies to an empty slice.
_MAX_ERROR_RATIO = 0.5
_MIN_VARIANCE = 0.1
_CRITERION_EXAMPLE_COUNT = 8
_VALIDATION_COUNT = 20
_VALIDATION_EXAMPLE_COUNT = 16
_BYTES_PER_WEIGHT = 4


def train_dani_net(run: Run, settings: DaniNetSettings, data: PreparedData, metadata: ModelMetadata) -> None:
    """Train and export each of this job's slice models that has had fewer steps than the plan's."""
    stack = SliceStack.from_metadata(metadata)
    saved_model = run.directory / "saved_model"
    indices = settings.parse_slices(len(stack.indices))
    with ExitStack() as locks:
        for index in indices if run.is_chief else ():
            locks.enter_context(lock_directory(run.directory, f"slice-{index}"))
        plan = _read_plan(run, settings, data, stack)
        exported_steps = {
            index: read_exported_steps(stack.get_model_directory(saved_model, index)) for index in indices
        }
        if pending_indices := [index for index in indices if not plan or exported_steps[index] < plan.steps]:
            job = SliceJob(run, settings, data, metadata)
            # The other jobs of an array wait here while the first writes the plan and trains the common start.
            with lock_directory(run.directory, "start", wait=True) if run.is_chief else nullcontext():
                plan = _read_plan(run, settings, data, stack) or job.measure_plan()
                if run.is_chief:
                    job.write_plan(plan, len(pending_indices))
                if plan.pretraining_steps:
                    job.pretrain_model(plan.pretraining_steps)
            for index in pending_indices:
                gc.collect()
                job.train_model(index, plan.steps)
    if run.is_chief and (missing := stack.format_missing_models(saved_model)):
        print(f"Slice models {missing} are still missing. Train them with --slices.", file=sys.stderr)


def _build_plan(settings: DaniNetSettings, data: PreparedData, stack: SliceStack, step_seconds: float) -> TrainingPlan:
    steps_per_epoch = len(data.splits["train"]) / math.prod(settings.micro_batch_shape)
    return TrainingPlan.from_settings(
        settings, model_count=len(stack.indices), steps_per_epoch=steps_per_epoch, seconds_per_step=step_seconds
    )


def _read_plan(run: Run, settings: DaniNetSettings, data: PreparedData, stack: SliceStack) -> TrainingPlan | None:
    """The plan of an earlier job, if any, with more steps if the budget has increased."""
    path = run.directory / "plan.json"
    if not path.exists():
        return None
    plan = TrainingPlan.from_json(json.loads(path.read_bytes()))
    return replace(plan, steps=max(plan.steps, _build_plan(settings, data, stack, plan.seconds_per_step).steps))


class SliceJob:
    """One trainer, which is built and traced once, and is loaded with each slice model's weights in turn."""

    def __init__(self, run: Run, settings: DaniNetSettings, data: PreparedData, metadata: ModelMetadata) -> None:
        self.run = run
        self.settings = settings
        self.data = data
        self.metadata = metadata
        self.stack = SliceStack.from_metadata(metadata)
        self.model_count = len(self.stack.indices)
        self.bins = AgeBins.from_ages([record.age for record in data.splits["train"]])
        self.micro_batch_count, self.micro_batch_size = settings.micro_batch_shape
        self.pretraining_checkpoint = run.get_checkpoint_path("start")
        with enter_training_scope(run.strategy):
            self.trainer = build_trainer(settings)
        self.loop = TrainingLoop(self.trainer, run.strategy)

    def load_examples(self, model_index: int) -> SliceExamples:
        return SliceExamples(self.data, self.stack, model_index, self.bins, refined=self.settings.refined)

    def build_pipeline(self, examples: SliceExamples, micro_batch_count: int | None = None) -> InputPipeline:
        """Training batches of `micro_batch_count` micro-batches, by default those of a whole batch."""
        batch_size = (micro_batch_count or self.micro_batch_count) * self.micro_batch_size
        return examples.build_pipeline("train", batch_size, self.settings.seed, micro_batch_size=self.micro_batch_size)

    def measure_plan(self) -> TrainingPlan:
        """Time a few steps with one micro-batch on each replica, and extrapolate to the run."""
        replica_count = self.run.strategy.num_replicas_in_sync
        examples = self.load_examples(self.model_count // 2)
        pipeline = self.build_pipeline(examples, min(self.micro_batch_count, replica_count))
        seconds = self.loop.measure_step_seconds(pipeline) * math.ceil(self.micro_batch_count / replica_count)
        return _build_plan(self.settings, self.data, self.stack, seconds)

    def write_plan(self, plan: TrainingPlan, pending_count: int) -> None:
        """Print the resources of `pending_count` slice models, and write the plan and the whole model's metadata."""
        directory = self.run.directory
        model_bytes = _BYTES_PER_WEIGHT * self.trainer.count_params()
        print(plan.check_resources(directory, model_count=pending_count, model_bytes=model_bytes), file=sys.stderr)
        write_json(directory / "plan.json", plan.to_json())
        minutes = round(self.model_count * plan.steps * plan.seconds_per_step / 60, 1)
        metadata = replace(self.metadata, age_bins=self.bins.to_json(), steps=plan.steps, minutes=minutes)
        write_metadata(directory / "saved_model", metadata.to_json())

    def pretrain_model(self, steps: int) -> None:
        """Train PWF's common start: the central slice, at the initial loss weights."""
        self._reinitialise_weights(self.model_count)
        self.trainer.set_loss_weights(compute_loss_weights(self.settings, self.trainer.loss_names, 0))
        pipeline = self.build_pipeline(self.load_examples(self.model_count // 2))
        self.loop.fit(pipeline, Budget(steps), self.pretraining_checkpoint, title="common start")

    def train_model(self, model_index: int, steps: int) -> None:
        """Train one slice model to `steps`, and export it with what personalisation needs: D_z, D_b and its table."""
        directory = self.stack.get_model_directory(self.run.directory / "saved_model", model_index)
        if directory.exists():
            # The budget has increased since this model was exported.
            load_slice_model(directory, self.trainer)
        elif self.settings.pwf:
            load_checkpoint(self.pretraining_checkpoint, self.trainer.network_weights)
            self.trainer.reset_optimizers()
        else:
            self._reinitialise_weights(model_index)
        examples = self.load_examples(model_index)
        pipeline = self.build_pipeline(examples)
        task = TrainingTask(
            build_trainer=lambda: self.trainer,
            pipeline=pipeline,
            callbacks=[LossWeightScheduler(partial(compute_loss_weights, self.settings))],
            build_validation=partial(
                build_validation,
                training=pipeline,
                validation=examples.build_pipeline("validation", 1, 0) if self.data.splits["validation"] else None,
                max_example_count=_VALIDATION_EXAMPLE_COUNT,
                render_preview=_render_preview,
            ),
            validation_count=_VALIDATION_COUNT,
            budget=Budget(steps),
            initial_step=read_exported_steps(directory),
            name=directory.name,
            title=f"slice {model_index} of {self.model_count}",
            export=ExportSpec(
                build_network=partial(build_trainer, self.settings, trained_networks=()),
                evaluate_criterion=partial(_evaluate_criterion, pipeline),
                build_signatures=partial(build_signatures, self.metadata, self.bins),
                build_metadata=lambda _: {"kind": "slice", "steps": steps},
                write_assets=lambda path: examples.table.write_npz(path / REGION_TABLE_PATH),
            ),
        )
        run_task(self.run, task, self.loop)
        if self.run.is_chief:
            remove_outputs(self.run.directory, [self.run.get_checkpoint_path(task.name)])

    def _reinitialise_weights(self, model_index: int) -> None:
        keras.utils.set_random_seed(int(np.random.default_rng([self.settings.seed, model_index]).integers(2**31)))
        initial_weights = build_trainer(self.settings, trained_networks=()).network_weights
        for variable, value in zip(self.trainer.network_weights, initial_weights, strict=True):
            variable.assign(value)
        self.trainer.reset_optimizers()


def _render_preview(tensors: Batch) -> tf.Tensor:
    """The first example in every third age bin."""
    return (tensors["series"][0, ::3] + 1) / 2


def _evaluate_criterion(pipeline: InputPipeline, trainer: AgeingTrainer) -> ExportCriterion:
    """The mean squared reconstruction error of training slices at their own age, relative to their variance."""
    errors = []
    variances = []
    for batch in pipeline.iterate_examples(_CRITERION_EXAMPLE_COUNT):
        image = batch["image"].numpy()[0]
        reconstruction = np.tensordot(batch["blend_weights"][0], trainer.networks["generator"](batch)["series"][0], 1)
        errors.append(np.mean(np.square(reconstruction - image)))
        variances.append(image.var())
    error, baseline_error = float(np.mean(errors)), max(float(np.mean(variances)), _MIN_VARIANCE)
    return ExportCriterion("reconstruction error", error, "a constant image", baseline_error, _MAX_ERROR_RATIO)
