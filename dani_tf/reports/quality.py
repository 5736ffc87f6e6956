"""The QC page of `prepare`. It is one file of bounded size, however large the cohort."""

import csv
import io
import json
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dani_tf.analysis.brain_crop import QuantisedImage
from dani_tf.reports.page import encode_jpeg_url, write_page
from dani_tf.reports.quality_ranking import PROBLEM_TITLES, RankedScan, rank_scans
from dani_tf.reports.viewer.scene import Frame, Scene, locate_qc_flags
from data_tools.cohort.cohort import DIAGNOSES, Exclusion
from data_tools.cohort.exclusion import build_shareable_names
from data_tools.dataset.manifest import PreparedData
from data_tools.imaging.grid import compute_bounding_box
from data_tools.preprocessing.quality_control import MIN_TEMPLATE_CORRELATION

# The worst scans are embedded in the viewer, and more of them as thumbnails, each up to a count and a size.
# The next thumbnails are linked from `scans/`, and the remaining scans are only counted.
_MAX_SCENES = 24
_MAX_TOTAL_SCENE_BYTES = 6_000_000
_MAX_THUMBNAILS = 200
_MAX_TOTAL_THUMBNAIL_BYTES = 4_000_000
MAX_LISTED_SCANS = 3000
_MAX_SCENE_BYTES = 1_500_000


def write_quality_page(data: PreparedData, exclusions: Sequence[Exclusion]) -> None:
    """Write `qc.html`."""
    scans = rank_scans(data)
    subjects_by_path = {Path(entry.source): entry.subject for entry in exclusions}
    subjects_by_path |= {Path(scan.record.path): scan.record.subject for scan in scans}
    names = build_shareable_names(subjects_by_path)
    problem_counts = Counter(next(iter(scan.problems)) for scan in scans if scan.problems)
    write_page(
        data.directory / "qc.html",
        "quality.html",
        min_correlation=MIN_TEMPLATE_CORRELATION,
        aligned=data.space.aligned,
        splits=[_summarise_split(data, split) for split, records in data.splits.items() if records],
        diagnoses=DIAGNOSES,
        scan_count=len(scans),
        problem_counts={title: problem_counts[title] for title in PROBLEM_TITLES if problem_counts[title]},
        scans=scans[:MAX_LISTED_SCANS],
        scenes=_encode_within_limit(
            lambda scan: _encode_scene(data, scan), scans[:_MAX_SCENES], _MAX_TOTAL_SCENE_BYTES
        ),
        thumbnails=_encode_within_limit(_encode_thumbnail, scans[:_MAX_THUMBNAILS], _MAX_TOTAL_THUMBNAIL_BYTES),
        get_name=lambda path: names[Path(path)],
        get_exclude_flag=lambda path: _format_exclude_flag(names[Path(path)]),
        exclusions=exclusions,
    )


def _encode_within_limit(encode: Callable[[RankedScan], Any], scans: Iterable[RankedScan], max_bytes: int) -> list[Any]:
    """Encode `scans` in order, until their JSON would exceed `max_bytes`."""
    encoded = []
    for item in map(encode, scans):
        max_bytes -= len(json.dumps(item))
        if max_bytes < 0:
            break
        encoded.append(item)
    return encoded


def _encode_thumbnail(scan: RankedScan) -> str:
    return encode_jpeg_url(scan.thumbnail_path.read_bytes())


def _encode_scene(data: PreparedData, scan: RankedScan) -> dict[str, Any]:
    """Encode the prepared image, which is what a model is trained on."""
    prepared = data.scan(scan.record)
    full_grid = prepared.scan.grid
    box = compute_bounding_box(prepared.labels, 1)
    grid = full_grid.crop_to_box(box)
    title = f"{scan.record.subject}, age {scan.record.age:.4g}, {Path(scan.record.path).name}"
    frame = Frame(title, QuantisedImage.from_intensities(prepared.image[box], grid), is_simulated=None)
    locations = locate_qc_flags(scan.qc_flags, full_grid)
    scene = Scene(
        {"": [frame]}, QuantisedImage(prepared.labels[box], grid), data.space.regions, full_grid, locations=locations
    )
    return scene.to_json(_MAX_SCENE_BYTES)


def _format_exclude_flag(name: str) -> str:
    """Return the shell-quoted `--exclude` flag for `name`. The flag's value is a line of CSV."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow([name])
    return f"--exclude={shlex.quote(line.getvalue())}"


def _summarise_split(data: PreparedData, split: str) -> dict[str, Any]:
    subjects = data.group_by_subject(split)
    return {
        "name": split,
        "subject_count": len(subjects),
        "scan_count": len(data.splits[split]),
        "ages": np.percentile([record.age for record in data.splits[split]], [0, 50, 100]),
        "diagnoses": Counter(visits[0].diagnosis for visits in subjects),
    }
