"""The novelty and diversity of synthetic slices, as Pearson correlations."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class NoveltyScorer:
    """Correlates slices over the pixels that are brain in most of `training_slices` (slice, row, column).

    With the background included, any two slices would correlate at about 0.95.
    """

    training_slices: np.ndarray

    @cached_property
    def _brain_mask(self) -> np.ndarray:
        return np.mean(self.training_slices > 0, axis=0) >= 0.5

    @cached_property
    def _standardised_training_slices(self) -> np.ndarray:
        return self._standardise_slices(self.training_slices)

    def _standardise_slices(self, slices: np.ndarray) -> np.ndarray:
        values = slices[:, self._brain_mask]
        values = values - values.mean(axis=1, keepdims=True)
        return values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-9)

    def compute_correlations(self, slices: np.ndarray) -> np.ndarray:
        """Return the correlation matrix (slice, training slice)."""
        return self._standardise_slices(slices) @ self._standardised_training_slices.T

    def compute_scores(self, slices: np.ndarray) -> dict[str, float] | None:
        """Summarise each slice's highest correlation with a training slice (`nearest`), and pairwise (`between`)."""
        if len(slices) < 2:
            return None
        standardised = self._standardise_slices(slices)
        nearest = (standardised @ self._standardised_training_slices.T).max(axis=1)
        return {
            "slices": len(slices),
            "nearest": float(nearest.mean()),
            "nearest_sd": float(nearest.std(ddof=1)),
            "nearest_max": float(nearest.max()),
            "between": float((standardised @ standardised.T)[np.triu_indices(len(slices), 1)].mean()),
        }
