"""The settings of `change`."""

from dataclasses import dataclass

from data_tools.dataset.settings import CohortJobSettings
from data_tools.errors import require
from data_tools.options import option


@dataclass(frozen=True)
class ChangeSettings(CohortJobSettings):
    """The settings of `change_cohort`. `dani change --help` describes each field.

    Example:
        >>> ChangeSettings(slowing=30, power=90)  # Both are percentages.
    """

    aligned: bool = option(False, "The scans are already stripped and share one grid. They may be 2D slices.")
    slowing: float = option(25.0, "For a cohort's trial sizes: the percentage by which a treatment slows the change.")
    power: float = option(80.0, "For a cohort's trial sizes: the chance, in percent, that the trial finds the slowing.")

    def __post_init__(self) -> None:
        require(1 <= self.slowing <= 100, f"--slowing is a percentage from 1 to 100. Received: {self.slowing:g}.")
        require(50 <= self.power < 100, f"--power is a percentage from 50 to under 100. Received: {self.power:g}.")
        super().__post_init__()
