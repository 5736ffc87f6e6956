"""Label images with partial volumes, and the output of a segmenter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from data_tools.anatomy.label_schema import LABEL_COUNT
from data_tools.anatomy.regional_volumes import CROSS_SECTIONAL, RegionalVolumes
from data_tools.imaging.grid import Box, Grid


@dataclass(frozen=True, eq=False)
class Segmentation:
    """The two most probable labels of each voxel. Its volumes are continuous in the position of a boundary.

    Attributes:
        labels: (slice, row, column), the most probable label, as uint8.
        second_labels: The second most probable label.
        second_fraction: The fraction of the voxel that has the second label, from 0 to 0.5, as float32.
        grid: The grid of the three arrays.
        source: `CROSS_SECTIONAL` for dani's own labels, or `COHORT_LABELS`.
    """

    labels: np.ndarray
    second_labels: np.ndarray
    second_fraction: np.ndarray
    grid: Grid
    source: str = CROSS_SECTIONAL

    @classmethod
    def from_labels(cls, labels: np.ndarray, grid: Grid, source: str = CROSS_SECTIONAL) -> Self:
        """Create a segmentation without partial volumes."""
        return cls(labels, labels, np.zeros(labels.shape, np.float32), grid, source)

    @cached_property
    def regional_volumes(self) -> RegionalVolumes:
        """The volumes, with partial voxels counted by their fractions."""
        voxel_counts = np.zeros(LABEL_COUNT)
        for labels, second_labels, fraction in zip(self.labels, self.second_labels, self.second_fraction, strict=True):
            foreground = (labels | second_labels) > 0
            voxel_counts += np.bincount(labels[foreground], 1 - fraction[foreground], LABEL_COUNT)
            voxel_counts += np.bincount(second_labels[foreground], fraction[foreground], LABEL_COUNT)
        voxel_counts[0] = 0
        return RegionalVolumes(voxel_counts * self.grid.voxel_ml, self.source)

    def compute_fraction(self, labels: Sequence[int]) -> np.ndarray:
        """Return the fraction (slice, row, column) of each voxel that has one of `labels`."""
        indicator = np.isin(np.arange(LABEL_COUNT), labels).astype(np.float32)
        fraction = self.second_fraction
        return indicator.take(self.labels) * (1 - fraction) + indicator.take(self.second_labels) * fraction

    def crop_to_box(self, box: Box) -> Segmentation:
        """Return a view of the voxels in `box`."""
        arrays = self.labels[box], self.second_labels[box], self.second_fraction[box]
        return Segmentation(*arrays, self.grid.crop_to_box(box), self.source)

    def remap_labels(self, lookup: np.ndarray) -> Self:
        """Return the segmentation with each label n replaced by `lookup[n]`."""
        return replace(self, labels=lookup.take(self.labels), second_labels=lookup.take(self.second_labels))


@dataclass(frozen=True, eq=False)
class SegmenterOutput:
    """A scan's segmentation, and the 2 mm arrays that quality control uses. The network is in `dani_tf`.

    Attributes:
        segmentation: On the scan's grid.
        grid: The 2 mm grid of `image`, `labels` and `missing_mask`, in template space.
        image: The bias-corrected scan, with white matter at 1.
        labels: The most probable label of each voxel.
        missing_mask: The voxels that are predicted to be intracranial, but for which the scan has no data.
        missing_ml: (256,), the predicted volume of each label that has no data.
        grey_white_ratio: The intensity of the cortex over that of white matter.
    """

    segmentation: Segmentation
    grid: Grid
    image: np.ndarray
    labels: np.ndarray
    missing_mask: np.ndarray
    missing_ml: np.ndarray
    grey_white_ratio: float
