"""The return value of the commands that process a cohort."""

from dataclasses import dataclass
from pathlib import Path

from data_tools.cohort.cohort import Exclusion


@dataclass(frozen=True)
class Outcome:
    """The result of a command.

    Attributes:
        path: Its main output. While `waiting` is above 0, it is the output directory.
        failures: The scans that could not be processed, each with its `subject`, `source` and `reason`.
        waiting: In a job array, the number of subjects or scans that the other jobs have not finished.
    """

    path: Path
    failures: tuple[Exclusion, ...] = ()
    waiting: int = 0
