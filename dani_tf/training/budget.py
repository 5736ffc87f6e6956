"""The length of a run, and its progress."""

import math
from dataclasses import dataclass

from data_tools.errors import require

# Schedules, such as the loss weights, are updated at least this many times in a run: once for each published epoch.
STAGE_COUNT = 400
# The approximate duration of one compiled call, and therefore the latency of a signal.
_SECONDS_PER_CALL = 1.0


@dataclass
class TrainingProgress:
    """The number of completed steps, and the seconds spent in them."""

    step: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Budget:
    """A number of `steps` or, if that is None, of `minutes` spent in steps. Progress before a resume counts."""

    steps: int | None = None
    minutes: float | None = None

    def __post_init__(self) -> None:
        length = self.minutes if self.steps is None else self.steps
        require(
            length is not None and 0 < length < math.inf,
            f"A run needs a positive --steps or --max_minutes. Received: {length}.",
        )

    def compute_completed_fraction(self, progress: TrainingProgress) -> float:
        """The fraction of the budget that is used, from 0 to 1.

        With `steps`, it is constant within a stage, so that training does not depend on `choose_step_count`.
        """
        if not self.steps:
            return min(progress.seconds / 60 / (self.minutes or 1), 1.0)
        return 1.0 if progress.step >= self.steps else (progress.step - progress.step % self._stage_steps) / self.steps

    def choose_step_count(self, step: int, steps_per_second: float) -> int:
        """The number of steps for the compiled call that starts at `step`. It does not cross a stage boundary."""
        if self.steps:
            max_count = min(self._stage_steps - step % self._stage_steps, self.steps - step)
        else:
            max_count = int(steps_per_second * 60 * (self.minutes or 1) / STAGE_COUNT)
        return max(min(int(steps_per_second * _SECONDS_PER_CALL), max_count), 1)

    @property
    def _stage_steps(self) -> int:
        return max((self.steps or 0) // STAGE_COUNT, 1)
