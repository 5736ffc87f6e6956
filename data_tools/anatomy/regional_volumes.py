"""The volumes of one brain's labels and regions, with their source and validity."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from data_tools.anatomy.label_schema import LABEL_COUNT, OUTPUT_LABELS, REGION_LABELS, REGIONS, SINGLE_LABEL_REGIONS

# The sources of volumes. Their values are keys in stored files.
# dani's segmentation of one scan.
CROSS_SECTIONAL = "measured"
# A reference visit's volumes, times the change that registration measures from that visit.
LONGITUDINAL = "followed"
# A label image that the cohort supplies.
COHORT_LABELS = "labels"


@dataclass(frozen=True, eq=False)
class RegionalVolumes:
    """Volumes in millilitres. A region is any key of `REGION_LABELS`.

    Attributes:
        ml_by_label: (256,), with 0 for the background.
        source: `CROSS_SECTIONAL`, `LONGITUDINAL` or `COHORT_LABELS`.
        invalid_regions: The regions whose volumes quality control has rejected, such as truncated ones.
    """

    ml_by_label: np.ndarray
    source: str = CROSS_SECTIONAL
    invalid_regions: frozenset[str] = frozenset()

    @classmethod
    def from_labels(cls, labels: np.ndarray, voxel_ml: float, source: str = CROSS_SECTIONAL) -> Self:
        """Count the voxels of each label in the integer array `labels`."""
        return cls(np.bincount(labels[labels > 0], minlength=LABEL_COUNT) * voxel_ml, source)

    @property
    def valid_ml_by_label(self) -> np.ndarray:
        """A copy of `ml_by_label`, with NaN for the labels of invalid single-label regions."""
        ml_by_label = self.ml_by_label.copy()
        ml_by_label[
            [SINGLE_LABEL_REGIONS[name][0] for name in self.invalid_regions if name in SINGLE_LABEL_REGIONS]
        ] = np.nan
        return ml_by_label

    def is_valid_region(self, region: str) -> bool:
        """Return whether `region` is valid. A bilateral region is valid only if both of its sides are."""
        return self.invalid_regions.isdisjoint((region, f"left_{region}", f"right_{region}"))

    def sum_region(self, region: str) -> float:
        """Return the volume of `region`, whether it is valid or not."""
        return float(self.ml_by_label[list(REGION_LABELS[region])].sum())

    def get_valid_ml(self, region: str) -> float:
        """Return the volume of `region`, or NaN if it is invalid or empty."""
        volume_ml = self.sum_region(region)
        return volume_ml if volume_ml > 0 and self.is_valid_region(region) else math.nan

    def to_dict(self, regions: Iterable[str] = REGIONS) -> dict[str, float]:
        """Return the volume of each of `regions`, with NaN for an invalid one."""
        return {region: self.sum_region(region) if self.is_valid_region(region) else math.nan for region in regions}

    def scale_labels(self, ratios: np.ndarray) -> Self:
        """Return these volumes with each label's multiplied by its entry in `ratios` (256,)."""
        return replace(self, ml_by_label=self.ml_by_label * ratios)

    def invalidate_regions(self, regions: Iterable[str]) -> Self:
        """Return these volumes with `regions` added to `invalid_regions`."""
        return replace(self, invalid_regions=self.invalid_regions.union(regions))

    def compute_log_changes(self, later: RegionalVolumes, regions: Iterable[str] = REGION_LABELS) -> dict[str, float]:
        """Return log(`later` volume / this volume) for each of `regions` that is not empty here, valid or not."""
        return {
            region: float(np.log(later.sum_region(region) / baseline_ml))
            for region in regions
            if (baseline_ml := self.sum_region(region))
        }

    def to_json(self) -> list[float]:
        """Return the volumes of `OUTPUT_LABELS`. The source and the invalid regions are stored by the caller."""
        return self.ml_by_label[OUTPUT_LABELS].round(5).tolist()

    @classmethod
    def from_json(
        cls, content: Sequence[float], source: str = CROSS_SECTIONAL, invalid_regions: Iterable[str] = ()
    ) -> Self:
        ml_by_label = np.zeros(LABEL_COUNT)
        ml_by_label[OUTPUT_LABELS] = content
        return cls(ml_by_label, source, frozenset(invalid_regions))
