"""The scans on which a denoiser is trained or scored: prepared data, or a cohort's raw scans."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from data_tools.cohort.cohort import SPLITS, Cohort, ExclusionRule, assign_splits
from data_tools.cohort.exclusion import apply_saved_exclusions
from data_tools.dataset.manifest import PreparedData, Record
from data_tools.errors import require
from data_tools.imaging.image import Scan
from data_tools.io.files import PathLike, compute_digest, compute_file_digest
from data_tools.io.image_reader import list_source_files, read_scan


@dataclass(frozen=True)
class CleanScan:
    """One subject's baseline scan. `read_scan` loads it on demand, so that only the scans in use are in memory."""

    subject: str
    read_scan: Callable[[], Scan]


@dataclass(frozen=True)
class CleanScans:
    """One scan of each subject.

    Attributes:
        splits: The scans of the `train`, `validation` and `test` subjects.
        files: The source files, which no output may replace.
        fingerprint: Computes a digest of the training and validation scans. It may read them all.
        exclusions: The cohort's exclusions, to be saved in the output directory.
    """

    splits: dict[str, list[CleanScan]]
    files: list[Path]
    fingerprint: Callable[[], str]
    exclusions: Sequence[ExclusionRule] = ()

    def get_split(self, split: str) -> list[CleanScan]:
        """Raises `DaniError` if the split is empty."""
        require(
            self.splits[split], f"Nobody is in the {split} split. Mark some people as `{split}` in a `split` column."
        )
        return self.splits[split]


def open_clean_scans(source: Cohort | PathLike, output_directory: PathLike) -> CleanScans:
    """Open a cohort, without the scans that `output_directory` excludes, or a directory of prepared data."""
    if isinstance(source, Cohort):
        return _open_cohort(apply_saved_exclusions(source, output_directory))
    return _open_prepared_data(PreparedData.open(source))


def _open_prepared_data(data: PreparedData) -> CleanScans:
    def open_baseline(visits: Sequence[Record]) -> CleanScan:
        return CleanScan(visits[0].subject, lambda: data.scan(visits[0]).scan)

    splits = {split: [open_baseline(visits) for visits in data.group_by_subject(split)] for split in SPLITS}
    return CleanScans(splits, [data.directory], partial(data.compute_fingerprint, "train", "validation"))


def _open_cohort(cohort: Cohort) -> CleanScans:
    baselines = [visits[0] for visits in assign_splits(cohort).group_by_subject().values()]

    def compute_fingerprint() -> str:
        training_visits = (visit for visit in baselines if visit.split != "test")
        return compute_digest(
            [(visit.split, compute_file_digest(list_source_files(visit.path))) for visit in training_visits]
        )

    splits = {
        split: [CleanScan(visit.subject, partial(read_scan, visit.path)) for visit in baselines if visit.split == split]
        for split in SPLITS
    }
    return CleanScans(splits, cohort.list_files(), compute_fingerprint, cohort.exclusion_rules)


def get_middle_slice(volume: np.ndarray) -> np.ndarray:
    """The middle axial slice, as (1, row, column)."""
    return volume[len(volume) // 2][None]
