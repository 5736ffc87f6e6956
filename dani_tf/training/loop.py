"""The training loop. It drives Keras callbacks itself, because `fit` fails under a multi-worker strategy."""

import math
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import keras
import tensorflow as tf

from dani_tf.training.budget import Budget, TrainingProgress
from dani_tf.training.checkpoint import load_checkpoint, save_checkpoint
from dani_tf.training.distribute import is_chief, should_use_xla
from dani_tf.training.input_pipeline import Batch, InputPipeline
from dani_tf.training.trainer import Logs, Trainer
from data_tools.errors import DaniError
from data_tools.runtime.parallel import create_progress_bar

CHECKPOINT_SECONDS = 30.0


class TrainingLoop:
    """Trains `trainer`, which was built in the scope of `strategy`. The step is traced once, for all calls of `fit`.

    Each call from Python runs several steps, which callbacks see as one batch.
    """

    def __init__(self, trainer: Trainer, strategy: tf.distribute.Strategy) -> None:
        self.trainer = trainer
        self.strategy = strategy
        self.is_traced = False
        use_xla = should_use_xla(strategy)
        train_step = tf.function(trainer.train_step, jit_compile=True) if use_xla else trainer.train_step

        def run_replica_step(batch: Batch) -> tf.Tensor:
            logs: Logs = train_step(batch)
            self.log_names = list(logs)
            return tf.stack(list(logs.values()))

        def run_steps(batches: Iterator[Batch], step_count: tf.Tensor, status: tf.Tensor) -> tf.Tensor:
            def run_step(index: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                logs = strategy.run(run_replica_step, (next(batches),))
                return index + 1, total + strategy.reduce("MEAN", logs, axis=None)

            # The number of logs is unknown until the step is traced.
            shapes = (tf.TensorShape([]), tf.TensorShape([None]))
            _, total = tf.while_loop(
                lambda index, _: index < step_count, run_step, (0, tf.zeros(1)), shapes, parallel_iterations=1
            )
            # This data dependency orders the all-reduce of `status` after those of the steps.
            mean_status = self._all_reduce(status + 0 * tf.cast(tf.size(total), tf.float32))
            return tf.concat([mean_status, total / tf.cast(step_count, tf.float32)], 0)

        self._run_steps: Callable[..., tf.Tensor] = tf.function(run_steps, autograph=False)

    def fit(
        self,
        pipeline: InputPipeline,
        budget: Budget,
        checkpoint_path: Path,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        *,
        title: str = "train",
        initial_step: int = 0,
    ) -> TrainingProgress:
        """Train from the checkpoint, or else from `initial_step`, to the end of `budget`.

        SIGINT and SIGTERM save a checkpoint, and then raise `KeyboardInterrupt`.
        """
        trainer = self.trainer
        is_writer = is_chief(self.strategy)
        progress = TrainingProgress(initial_step)
        if checkpoint_path.exists():
            progress = load_checkpoint(checkpoint_path, trainer.checkpoint_variables)
        trainer.completed_fraction = budget.compute_completed_fraction(progress)
        if trainer.completed_fraction >= 1:
            return progress
        batches = self._iterate_batches(pipeline, progress.step)
        callback_list = keras.callbacks.CallbackList(list(callbacks), model=trainer)
        callback_list.on_train_begin()
        local_seconds = progress.seconds
        steps_per_second = 0.0
        next_save_time = time.monotonic() + CHECKPOINT_SECONDS
        bar = create_progress_bar(title, 100, initial_count=int(100 * trainer.completed_fraction), is_visible=is_writer)
        with _defer_signals() as signals, bar:
            while trainer.completed_fraction < 1:
                callback_list.on_train_batch_begin(progress.step)
                step_count = budget.choose_step_count(progress.step, steps_per_second)
                # The status is averaged over workers, so that they share one clock and stop at the same step.
                means, seconds = self._time_steps(batches, step_count, [local_seconds, len(signals)])
                progress.seconds, should_stop, *log_values = means
                steps_per_second = progress.step / progress.seconds if progress.seconds else 0.0
                local_seconds += seconds
                logs = dict(zip(self.log_names, log_values, strict=True))
                _require_finite_logs(logs, progress.step)
                progress.step += step_count
                trainer.completed_fraction = budget.compute_completed_fraction(progress)
                callback_list.on_train_batch_end(progress.step - 1, logs)
                bar.update(int(100 * trainer.completed_fraction) - bar.n)
                if is_writer and (should_stop or trainer.completed_fraction >= 1 or time.monotonic() > next_save_time):
                    start_time = time.monotonic()
                    save_checkpoint(checkpoint_path, trainer.checkpoint_variables, progress)
                    # A large model is saved less often, so that saving takes at most 5% of the time.
                    next_save_time = start_time + max(CHECKPOINT_SECONDS, 20 * (time.monotonic() - start_time))
                if should_stop:
                    break
            callback_list.on_train_end()
        # A barrier: no worker continues or exits before the chief has saved.
        self._average_over_workers(0.0)
        if should_stop or signals:
            raise KeyboardInterrupt
        return progress

    def measure_step_seconds(self, pipeline: InputPipeline) -> float:
        """The mean duration of a step, over about two seconds of steps. They update the weights."""
        batches = self._iterate_batches(pipeline, 0)
        durations: list[float] = []
        while len(durations) < 3 or self._average_over_workers(sum(durations[1:])) < 2:
            durations.append(self._time_steps(batches, 1, [0, 0])[1])
        return self._average_over_workers(sum(durations[2:]) / len(durations[2:]))

    def _iterate_batches(self, pipeline: InputPipeline, first_step: int) -> Iterator[Batch]:
        return iter(self.strategy.distribute_datasets_from_function(partial(pipeline.build_dataset, first_step)))

    def _all_reduce(self, value: tf.Tensor) -> tf.Tensor:
        return self.strategy.reduce("MEAN", self.strategy.run(tf.identity, (value,)), axis=None)

    def _average_over_workers(self, value: float) -> float:
        """The mean of `value` over the workers. It blocks until all of them have called it."""
        with _translate_errors():
            return float(self._all_reduce(tf.constant(value)))

    def _time_steps(self, batches: Iterator[Batch], step_count: int, status: list[float]) -> tuple[list[float], float]:
        """Run `step_count` steps in one call. Returns the means of `status` and of the logs, and the seconds.

        The first call traces and optimises the graph, which can take minutes, so it counts as 0 seconds.
        """
        start_time = time.monotonic()
        with _translate_errors():
            means = self._run_steps(batches, tf.constant(step_count), tf.constant(status, tf.float32)).numpy().tolist()
        seconds = time.monotonic() - start_time if self.is_traced else 0.0
        self.is_traced = True
        return means, seconds


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Raise `DaniError` for the loss of a worker, and for a `DaniError` that `tf.numpy_function` has wrapped."""
    try:
        yield
    except tf.errors.UnknownError as error:
        if match := re.search(r"DaniError: (.*)", error.message):
            raise DaniError(match[1]) from error
        raise
    except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError) as error:
        raise DaniError(
            "Contact with another worker was lost. "
            "Start the same command on every worker to resume from the last checkpoint."
        ) from error


def _require_finite_logs(logs: dict[str, float], step: int) -> None:
    if names := [name for name, value in logs.items() if not math.isfinite(value)]:
        raise DaniError(
            f"The loss is not finite at step {step + 1} ({', '.join(names)}), so no model was exported. "
            "Train into a new directory with a lower --learning_rate."
        )


@contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Append SIGINT and SIGTERM to a list, so that they cannot interrupt a step."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
