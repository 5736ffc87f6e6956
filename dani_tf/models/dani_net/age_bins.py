"""The ten age bins, and the hard, linear and fuzzy assignment of an age to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import softmax

BIN_COUNT = 10


@dataclass(frozen=True)
class AgeBins:
    """`edges` are quantiles of the training ages, and `centres` the mean age in each bin, in years."""

    edges: list[float]
    centres: list[float]

    @classmethod
    def from_ages(cls, ages: Sequence[float]) -> Self:
        # Rounded, so that no edge is a subject's exact age, and offset, so that tied ages leave no bin without width.
        edges = np.quantile(ages, np.linspace(0, 1, BIN_COUNT + 1)).round(1) + np.linspace(-0.05, 0.05, BIN_COUNT + 1)
        indices = np.digitize(ages, edges[1:-1])
        centres = [
            float(np.mean(np.compress(indices == n, ages) if n in indices else edges[n : n + 2]))
            for n in range(BIN_COUNT)
        ]
        return cls(edges.tolist(), centres)

    @classmethod
    def from_json(cls, content: Mapping[str, list[float]]) -> Self:
        return cls(content["edges"], content["centres"])

    def to_json(self) -> dict[str, list[float]]:
        return {"edges": self.edges, "centres": self.centres}

    def find_index(self, age: float) -> int:
        return int(np.digitize(age, self.edges[1:-1]))

    def compute_blend_weights(self, age: float) -> np.ndarray:
        """(bin,): the weights of linear interpolation between the two centres on either side of `age`."""
        return np.asarray([np.interp(age, self.centres, row) for row in np.eye(BIN_COUNT)], np.float32)

    def compute_membership(self, age: float) -> np.ndarray:
        """(bin,): Gaussians about the centres with sigma = sqrt(0.2 * the bin's width), normalised to a sum of 1."""
        log_membership = -np.square(age - np.array(self.centres)) / (2 * 0.2 * np.diff(self.edges))
        return np.asarray(softmax(log_membership), np.float32)
