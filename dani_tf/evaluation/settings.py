"""The settings of `evaluate` and `ablate`."""

import math
from dataclasses import dataclass

from data_tools.errors import require
from data_tools.options import option


@dataclass(frozen=True)
class EvaluateSettings:
    """The settings of `evaluate` and `list_pairs`.

    Example:
        >>> evaluate("data", "scores", model="run", settings=EvaluateSettings(split="validation", min_years=1))
    """

    split: str = option("test", "The people to score: test or, while tuning, validation.")
    min_years: float = option(2.0, "The shortest interval between a first visit and a follow-up that is scored.")

    def __post_init__(self) -> None:
        require(self.split in ("test", "validation"), f"--split must be test or validation. Received: {self.split!r}.")
        require(0 < self.min_years < math.inf, f"--min_years must be above 0. Received: {self.min_years}.")


@dataclass(frozen=True)
class AblateSettings(EvaluateSettings):
    """The settings of `ablate` other than the training settings.

    Example:
        >>> ablate("data", "ablation", settings=AblateSettings(seeds=3))
    """

    seeds: int = option(1, "How many times each configuration is trained, from --seed upward.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.seeds >= 1, f"--seeds must be 1 or more. Received: {self.seeds}.")
