"""Ranking prepared scans by their quality-control problems."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_tools.dataset.cache import get_cache_path
from data_tools.dataset.manifest import PreparedData, Record
from data_tools.imaging.regression import estimate_robust_sd
from data_tools.preprocessing.quality_flags import QC_FLAG_TITLES, QcFlag, sort_by_severity

_DUPLICATE_TITLE = "The same image twice"
_OUTLIER_TITLE = "Unlike the others"
_NOTE_TITLE = "A note"
# Most severe first.
PROBLEM_TITLES = (_DUPLICATE_TITLE, *QC_FLAG_TITLES.values(), _OUTLIER_TITLE, _NOTE_TITLE)
# A correlation is an outlier if it is this many robust SDs below the cohort's median, and by at least the gap.
_OUTLIER_SD_COUNT = 4.0
_MIN_OUTLIER_GAP = 0.1
_MIN_OUTLIER_SCAN_COUNT = 8
_MEAN_SAMPLE_COUNT = 50


@dataclass(frozen=True, eq=False)
class RankedScan:
    """A prepared scan and its quality-control problems.

    Attributes:
        record: Its record in the manifest.
        thumbnail_path: Its JPEG.
        correlation: With the template or, for aligned scans, with their mean.
        qc_flags: Its flags, most severe first.
        problems: The message for each of `PROBLEM_TITLES` that applies, most severe first.
    """

    record: Record
    thumbnail_path: Path
    correlation: float
    qc_flags: Sequence[QcFlag]
    problems: dict[str, str]

    @property
    def rank(self) -> tuple[float, ...]:
        """The sort key: the most severe problem, its volume, the number of invalid regions, and the correlation."""
        severity = min(map(PROBLEM_TITLES.index, self.problems), default=len(PROBLEM_TITLES))
        return (
            severity,
            -self.qc_flags[0].volume_ml if self.qc_flags else 0,
            -len(self.record.invalid_regions),
            self.correlation,
        )


def rank_scans(data: PreparedData) -> list[RankedScan]:
    """Return all the scans of `data`, most severe first."""
    records = [record for records in data.splits.values() for record in records]
    correlations = np.array(
        _correlate_with_mean(data, records)
        if data.space.aligned
        else [record.template_correlation for record in records]
    )
    median = np.median(correlations)
    sd = estimate_robust_sd(correlations - median)
    threshold = (
        median - max(_OUTLIER_SD_COUNT * sd, _MIN_OUTLIER_GAP) if len(records) >= _MIN_OUTLIER_SCAN_COUNT else -1
    )
    by_fingerprint = defaultdict(list)
    for record in records:
        by_fingerprint[record.fingerprint].append(record)

    scans = []
    for record, correlation in zip(records, correlations, strict=True):
        thumbnail_path = get_cache_path(data.directory, record.cache_key, "jpg")
        qc_flags = sort_by_severity(record.qc_flags)
        messages = defaultdict(list)
        if duplicate := next((other for other in by_fingerprint[record.fingerprint] if other is not record), None):
            messages[_DUPLICATE_TITLE].append(
                f"It has the very voxels of {duplicate.subject} at age {duplicate.age:.4g}."
            )
        for flag in qc_flags:
            messages[flag.title].append(flag.text)
        if correlation < threshold:
            messages[_OUTLIER_TITLE].append(
                f"Its match is {correlation:.2f}, where {median:.2f} is usual. Look for artefacts or disease."
            )
        if other_notes := [note for note in record.notes if all(note != flag.text for flag in qc_flags)]:
            messages[_NOTE_TITLE] = other_notes
        problems = {title: " ".join(sentences) for title, sentences in messages.items()}
        scans.append(RankedScan(record, thumbnail_path, float(correlation), qc_flags, problems))
    return sorted(scans, key=lambda scan: scan.rank)


def _correlate_with_mean(data: PreparedData, records: Sequence[Record]) -> list[float]:
    """Return each scan's correlation with the mean image of a sample of the cohort."""
    mean = sum(data.scan(record).image for record in records[:: 1 + len(records) // _MEAN_SAMPLE_COUNT])
    return [float(np.corrcoef(np.ravel(mean), data.scan(record).quantised_image.ravel())[0, 1]) for record in records]
