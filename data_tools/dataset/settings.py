"""The settings of `prepare`, and the base settings of other commands that process a cohort."""

from dataclasses import dataclass

from data_tools.errors import require
from data_tools.options import option
from data_tools.runtime.job_array import Shard

LABEL_SCHEMES = ("muse", "freesurfer", "synthseg")


@dataclass(frozen=True)
class JobSettings:
    shard: str = option("0/1", "This job's share of the cohort in a job array, as INDEX/COUNT from 0.")

    def __post_init__(self) -> None:
        Shard.from_string(self.shard)


@dataclass(frozen=True)
class CohortJobSettings(JobSettings):
    """The settings of a job that may read a cohort's label images."""

    label_scheme: str = option("muse", f"The numbering of the cohort's own labels: {', '.join(LABEL_SCHEMES)}.")

    def __post_init__(self) -> None:
        require(
            self.label_scheme in LABEL_SCHEMES,
            f"--label_scheme must be one of {', '.join(LABEL_SCHEMES)}. Received: {self.label_scheme!r}.",
        )
        super().__post_init__()


@dataclass(frozen=True)
class PrepareSettings(CohortJobSettings):
    """The settings of `prepare`. `dani prepare --help` describes each field.

    Example:
        >>> prepare(read_cohort("slices.csv"), "data", PrepareSettings(aligned=True))
    """

    aligned: bool = option(False, "The scans are already stripped and share one grid. They may be 2D slices.")
