"""The settings of `phantom`."""

from dataclasses import dataclass

from data_tools.errors import require
from data_tools.options import option

FORMS = ("head", "brain", "slice")


@dataclass(frozen=True)
class PhantomSettings:
    """The settings of `phantom`. `dani phantom --help` describes each field.

    Example:
        >>> PhantomSettings(subjects=60, form="slice", dirty=True)
    """

    subjects: int = option(30, "The number of people.")
    seed: int = option(0, "Another seed gives other people.")
    visits: int = option(3, "Scans for each person, about two years apart.")
    form: str = option(
        "head", "head: raw heads in any pose. brain, slice: stripped volumes or 128x128 slices, for --aligned."
    )
    voxel_mm: float = option(2.0, "The voxel size of volumes.")
    dirty: bool = option(
        False,
        "Add the faults of real follow-ups: patchy stripping, shifted slices, drifting contrast, changes of "
        "scanner and of diagnosis, uneven intervals and missed visits.",
    )

    def __post_init__(self) -> None:
        require(1 <= self.subjects <= 100_000, f"--subjects must be 1 to 100000. Received: {self.subjects}.")
        require(self.seed >= 0, f"--seed must be 0 or more. Received: {self.seed}.")
        require(1 <= self.visits <= 8, f"--visits must be 1 to 8. Received: {self.visits}.")
        require(self.form in FORMS, f"--form must be one of {', '.join(FORMS)}. Received: {self.form!r}.")
        require(0.7 <= self.voxel_mm <= 8, f"--voxel_mm must be 0.7 to 8. Received: {self.voxel_mm}.")
