"""A run: the output directory in which a network is trained, resumed and exported."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import keras
import tensorflow as tf

from dani_tf.training.budget import Budget
from dani_tf.training.distribute import choose_strategy, describe_devices, is_chief
from dani_tf.training.run_directory import pin_settings, read_run_record
from dani_tf.training.settings import RunSettings, get_default_values
from data_tools.io.files import PathLike, claim_output_directory, lock_directory
from data_tools.io.migrations import UNBUDGETED_RUN_MINUTES


@dataclass(frozen=True)
class Run:
    """An open run, with the strategy of this process and the pinned settings."""

    directory: Path
    strategy: tf.distribute.Strategy
    settings: RunSettings

    @property
    def is_chief(self) -> bool:
        return is_chief(self.strategy)

    @property
    def budget(self) -> Budget:
        """The budget of the settings. Those of a resumed run may have neither `steps` nor `max_minutes`."""
        default_minutes = UNBUDGETED_RUN_MINUTES[self.settings.COMMAND] if self.settings.default_steps else None
        return Budget(self.settings.steps, self.settings.max_minutes or default_minutes)

    def get_checkpoint_path(self, name: str = "") -> Path:
        """The checkpoint of the task `name`, or of the run's only task."""
        return self.directory / "checkpoints" / f"{name or 'state'}.npz"


@contextmanager
def open_run(
    output_directory: PathLike,
    settings: RunSettings,
    data_fingerprint: str,
    *,
    inputs: Iterable[Path] = (),
    exclusive: bool = True,
) -> Iterator[Run]:
    """Claim `output_directory`, pin the settings and the data, and seed Keras.

    `inputs` are paths that the run must not overwrite. Unless `exclusive`, the jobs of an array share the run.
    """
    run = Run(Path(output_directory).expanduser().resolve(), choose_strategy(), settings)
    with ExitStack() as stack:
        if run.is_chief:
            claim_output_directory(run.directory, settings.COMMAND, inputs=inputs)
            if exclusive:
                stack.enter_context(lock_directory(run.directory))
            pin_settings(run.directory, settings.to_json(), data_fingerprint, defaults=get_default_values(settings))
            if not read_run_record(run.directory)["has_export_criterion"]:
                run = replace(run, settings=replace(settings, require_learning=False))
        print(describe_devices(run.strategy), file=sys.stderr)
        keras.utils.set_random_seed(settings.seed)
        yield run
