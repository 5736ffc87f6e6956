"""The test that a network must pass to be exported: its error on fixed examples, relative to a baseline's."""

import math
from dataclasses import dataclass

from dani_tf.training.settings import RunSettings
from data_tools.errors import DaniError

# After a failure, the suggested budget is this multiple of the current one, and at least these minima.
_BUDGET_FACTOR = 4
_MIN_SUGGESTED_STEPS = 200
_MIN_SUGGESTED_MINUTES = 2


@dataclass(frozen=True)
class ExportCriterion:
    """It is met if `error` is at most `max_ratio` times `baseline_error`.

    Attributes:
        error_name: A phrase that follows "its", such as "error in regional volumes".
        error: The trained network's error.
        baseline_name: A phrase that follows "that of", such as "the atlas alone".
        baseline_error: The baseline's error on the same examples.
        max_ratio: The largest acceptable ratio of the two.
    """

    error_name: str
    error: float
    baseline_name: str
    baseline_error: float
    max_ratio: float


def require_criterion_met(criterion: ExportCriterion, step_count: int, settings: RunSettings) -> None:
    """Raise `DaniError`, with a longer budget to resume with, unless `criterion` is met."""
    if criterion.error <= criterion.max_ratio * criterion.baseline_error:
        return
    if settings.max_minutes:
        flag = f"--max_minutes={max(math.ceil(_BUDGET_FACTOR * settings.max_minutes), _MIN_SUGGESTED_MINUTES)}"
    else:
        flag = f"--steps={max(_BUDGET_FACTOR * step_count, _MIN_SUGGESTED_STEPS)}"
    ratio = criterion.error / max(criterion.baseline_error, 1e-12)
    raise DaniError(
        f"The network has not learnt after {step_count} step{'s' * (step_count != 1)}, so no model was exported. Its "
        f"{criterion.error_name} is {ratio:.2f} times that of {criterion.baseline_name}, and must be at most "
        f"{criterion.max_ratio:g}. The checkpoint is kept: to resume, run the same command with a longer budget, "
        f"such as {flag}."
    )
