"""The partition of a cohort among the jobs of a scheduler's job array."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from data_tools.errors import DaniError


@dataclass(frozen=True)
class Shard:
    """The job with the zero-based `index` in an array of `count` jobs."""

    index: int = 0
    count: int = 1

    @classmethod
    def from_string(cls, text: str) -> Self:
        """Parse `INDEX/COUNT`."""
        match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
        if not match or int(match[1]) >= int(match[2]):
            raise DaniError(f"--shard must be INDEX/COUNT, counted from 0, such as 0/8. Received: {text!r}.")
        return cls(int(match[1]), int(match[2]))

    @property
    def name(self) -> str:
        return f"shard-{self.index}-of-{self.count}"

    def select_items[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this job's items: every `count`th one, starting at `index`."""
        return items[self.index :: self.count]
