"""The settings of `simulate` and `atrophy`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dani_tf.progression.scenario import MAIN_SCENARIO, Scenario
from data_tools.cohort.values import parse_age
from data_tools.dataset.settings import CohortJobSettings
from data_tools.errors import require
from data_tools.options import convert_to_tuple, option

MAX_AGES = 200
MAX_WHAT_IFS = 4
DEFAULT_YEARS = (2.0, 5.0, 10.0)


@dataclass(frozen=True)
class SimulateSettings(CohortJobSettings):
    """The settings of `simulate`. `dani simulate --help` describes each field. Ages and intervals are in years.

    Example:
        >>> SimulateSettings(years=(5, 10), what_if=("AD@75",))
    """

    target_ages: tuple[float, ...] = option((), "The ages to show, such as 75,80.")
    years: tuple[float, ...] = option(
        (),
        "Instead, years from the scan; negative goes back. With neither, and no target_age column: "
        + ",".join(f"{years:g}" for years in DEFAULT_YEARS)
        + ".",
    )
    extrapolate: bool = option(False, "Allow ages more than five years outside the model's range.")
    what_if: tuple[str, ...] = option((), "Further scenarios: a diagnosis (AD), a conversion (AD@75), a pace (pace=2).")
    history: bool = option(True, "Let a person's earlier scans set their pace.")
    ground_truth: bool = option(False, "Also write each displacement field, its Jacobian and the moved labels.")
    rescan: bool = option(False, "Give each image a new pose, bias field and noise, as at a real visit.")
    seed: int = option(0, "Fixes --rescan.")
    also: tuple[str, ...] = option((), "Other images of --input's visit to move too, such as a FLAIR or a label map.")
    bids: bool = option(False, "Lay the images out as BIDS derivatives.")
    partial: bool = option(False, "Use a run that lacks some slice models. The input is kept in their place.")
    rates: str | None = option(
        None, "A CSV of your own yearly rates, laid over the model's. The rates.csv of any result is a template."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "rates", str(self.rates) if self.rates else None)
        for name, item_type in (("target_ages", float), ("years", float), ("what_if", str), ("also", str)):
            object.__setattr__(self, name, convert_to_tuple(name, getattr(self, name), item_type))
        require(not (self.target_ages and self.years), "Give --target_ages or --years, not both.")
        age_count, what_if_count = len(self.target_ages) + len(self.years), len(self.scenarios) - 1
        require(age_count <= MAX_AGES, f"At most {MAX_AGES} ages can be requested at once. Received: {age_count}.")
        require(
            what_if_count <= MAX_WHAT_IFS,
            f"At most {MAX_WHAT_IFS} what-ifs can be requested at once. Received: {what_if_count}.",
        )
        require(all(map(math.isfinite, self.years)), f"--years must be finite. Received: {self.years}.")
        for age in self.target_ages:
            parse_age(age, "--target_ages")

    @property
    def scenarios(self) -> list[Scenario]:
        what_ifs = (Scenario.from_text(text, allow_custom=bool(self.rates)) for text in self.what_if)
        return list(dict.fromkeys([MAIN_SCENARIO, *what_ifs]))

    def resolve_target_ages(self, age: float, target_age: float | None = None) -> list[float]:
        """Return the target ages, if any, for a baseline `age`. A cohort row's `target_age` overrides `years`."""
        ages: Sequence[float] = self.target_ages or [age + years for years in self.years]
        if target_age is not None and not self.target_ages:
            ages = [target_age]
        return sorted({parse_age(round(target, 6), "the target age") for target in ages})


@dataclass(frozen=True)
class AtrophySettings:
    """The settings of `atrophy`. `dani atrophy --help` describes each field. Changes are in percent.

    Example:
        >>> AtrophySettings(change=("left_hippocampus=-3", "total_brain=-1"), rescan=True)
    """

    change: tuple[str, ...] = option(
        (), "Percent for any regions of volumes.csv, such as left_hippocampus=-3,total_brain=-1."
    )
    rescan: bool = option(False, "Give the result a new pose, bias field and noise, as at a second visit.")
    seed: int = option(0, "Fixes --rescan.")
    also: tuple[str, ...] = option((), "Other images of the same visit to move too, such as a FLAIR or a label map.")

    def __post_init__(self) -> None:
        for name in ("change", "also"):
            object.__setattr__(self, name, convert_to_tuple(name, getattr(self, name), str))
