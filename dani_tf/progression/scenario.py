"""Forecast scenarios: the main forecast, or a what-if with another diagnosis or rate factor."""

import math
import re
from dataclasses import dataclass
from typing import Self

from data_tools.cohort.values import is_missing, parse_age, parse_diagnosis
from data_tools.errors import DaniError, require

# The start age, the end age, and the diagnosis between them.
type DiagnosisInterval = tuple[float, float, str]

MAX_RATE_FACTOR = 10


def parse_diagnosis_name(text: str, *, allow_custom: bool) -> str:
    """Parse CN, SMC, MCI or AD or, with `allow_custom`, an identifier such as FTD that a user's rates may define."""
    try:
        return parse_diagnosis(text)
    except DaniError:
        if allow_custom and not is_missing(text) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,23}", text.strip()):
            return text.strip().upper()
        raise


@dataclass(frozen=True)
class Scenario:
    """`diagnosis` applies from `conversion_age` on, and `rate_factor` multiplies the subject's own."""

    diagnosis: str | None = None
    conversion_age: float | None = None
    rate_factor: float = 1.0

    @classmethod
    def from_text(cls, text: str, *, allow_custom: bool = False) -> Self:
        """Parse `AD`, `AD@75` or `pace=1.5`. `allow_custom` is as in `parse_diagnosis_name`."""
        if match := re.fullmatch(r"\s*pace\s*=\s*(\d+\.?\d*|\.\d+)\s*", text):
            factor = float(match[1])
            require(
                factor <= MAX_RATE_FACTOR, f"A what-if's pace must be 0 to {MAX_RATE_FACTOR}. Received: {match[1]}."
            )
            return cls(rate_factor=factor)
        diagnosis, separator, age = text.partition("@")
        try:
            return cls(
                parse_diagnosis_name(diagnosis, allow_custom=allow_custom), parse_age(age) if separator else None
            )
        except DaniError as error:
            raise DaniError(f"--what_if takes items such as AD, AD@75 or pace=1.5. In {text!r}: {error}") from None

    @property
    def name(self) -> str:
        """The text that `from_text` parses. It is empty for the main forecast."""
        if self.diagnosis is None:
            return "" if self.rate_factor == 1 else f"pace={self.rate_factor:g}"
        return self.diagnosis + (f"@{self.conversion_age:g}" if self.conversion_age else "")

    def get_diagnosis(self, age: float, baseline_diagnosis: str) -> str:
        return self.diagnosis if self.diagnosis and age > (self.conversion_age or -math.inf) else baseline_diagnosis

    def split_interval(self, age: float, target_age: float, baseline_diagnosis: str) -> list[DiagnosisInterval]:
        """Split the interval from `age` to `target_age` at `conversion_age`. Either of the two parts may be empty."""
        split_age = min(max(self.conversion_age or age, min(age, target_age)), max(age, target_age))
        return [
            (start, end, self.get_diagnosis((start + end) / 2, baseline_diagnosis))
            for start, end in ((age, split_age), (split_age, target_age))
        ]


MAIN_SCENARIO = Scenario()
