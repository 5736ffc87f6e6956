"""Preparation of a cohort: each subject's scans are cached, and a last step writes the shards and the manifest."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np

from data_tools.anatomy.regional_volumes import COHORT_LABELS
from data_tools.cohort.cohort import DIAGNOSES, SPLITS, Cohort, Exclusion, Visit, assign_splits
from data_tools.cohort.exclusion import apply_saved_exclusions
from data_tools.cohort.writer import claim_cohort_output, save_cohort
from data_tools.dataset.cache import CacheEntry, PreparationBackend, ScanCache, read_arrays
from data_tools.dataset.manifest import PreparedData, Record
from data_tools.dataset.outcome import Outcome
from data_tools.dataset.settings import PrepareSettings
from data_tools.errors import DaniError, require
from data_tools.io.files import PathLike, lock_directory, remove_outputs, write_atomically
from data_tools.io.image_reader import read_scan
from data_tools.io.ledger import Ledger, list_files
from data_tools.io.migrations import migrate_prepared_directory
from data_tools.io.schema import MANIFEST_NAME
from data_tools.preprocessing.reference_space import ReferenceSpace
from data_tools.runtime.job_array import Shard
from data_tools.runtime.parallel import map_in_parallel
from data_tools.runtime.startup import load_tensorflow

_GRID_SAMPLE_COUNT = 9
_MAX_REPORTED_FAILURES = 20


def prepare_cohort(
    cohort: Cohort,
    out: PathLike,
    settings: PrepareSettings,
    backend: PreparationBackend,
    write_report: Callable[[PreparedData, Sequence[Exclusion]], None],
) -> Outcome:
    """Prepare this job's subjects. The job that finds all subjects cached writes the shards and the report."""
    cohort = assign_splits(apply_saved_exclusions(cohort, out))
    directory = claim_cohort_output(cohort, out, "prepare")
    subjects = list(map(_drop_partial_labels, cohort.group_by_subject().values()))
    shard = Shard.from_string(settings.shard)
    space = _select_aligned_space(cohort.visits) if settings.aligned else ReferenceSpace()
    cache = ScanCache(directory, space, settings.label_scheme, backend)
    with lock_directory(directory, shard.name):
        migrate_prepared_directory(directory)
        for _ in map_in_parallel(cache.update_subject, shard.select_items(subjects), title="prepare"):
            pass
        with lock_directory(directory, "shards", wait=True):
            entries_by_subject = list(map(cache.read_entries, subjects))
            if None in entries_by_subject:
                return Outcome(directory, waiting=entries_by_subject.count(None))
            entries = list(chain.from_iterable(filter(None, entries_by_subject)))
            splits, failures = _build_records(list(chain.from_iterable(subjects)), entries)
            data = PreparedData(directory, space, splits)
            for split in splits:
                _update_shards(data, split)
            data.write_manifest()
            save_cohort(replace(cohort, exclusions=(*cohort.exclusions, *failures)), directory)
            cache.remove_unused_files(subjects, entries)
            write_report(data, (*failures, *cohort.exclusions))
    return Outcome(directory, tuple(failures))


def _drop_partial_labels(visits: list[Visit]) -> list[Visit]:
    """Keep a subject's cohort labels only if every visit has them: a change of segmenter would mimic atrophy."""
    return visits if all(visit.labels for visit in visits) else [replace(visit, labels=None) for visit in visits]


def _select_aligned_space(visits: Sequence[Visit]) -> ReferenceSpace:
    """Return the space of the most common grid among the first scans, so that one outlier fails alone."""
    spaces = []
    for visit in visits[:_GRID_SAMPLE_COUNT]:
        with suppress(DaniError):
            spaces.append(ReferenceSpace(read_scan(visit.path).grid, aligned=True))
    spaces = spaces or [ReferenceSpace(read_scan(visits[0].path).grid, aligned=True)]
    return max(spaces, key=lambda space: sum(space.is_compatible_grid(other.grid) for other in spaces))


def _build_records(
    visits: Sequence[Visit], entries: Sequence[CacheEntry]
) -> tuple[dict[str, list[Record]], list[Exclusion]]:
    """Return the records of each split, and the failed scans. Raises `DaniError` if every scan failed."""
    splits: dict[str, list[Record]] = {split: [] for split in SPLITS}
    failures = []
    for visit, entry in zip(visits, entries, strict=True):
        if "error" in entry:
            failures.append(Exclusion(visit.subject, str(visit.path), entry["error"]))
        else:
            records = splits[str(visit.split)]
            records.append(Record.from_json(visit.to_json() | entry | {"path": str(visit.path), "row": len(records)}))
    reasons = "\n".join(failure.reason for failure in failures[:_MAX_REPORTED_FAILURES])
    require(len(failures) < len(entries), f"No scan could be prepared.\n{reasons}")
    return splits, failures


def _has_valid_shards(data: PreparedData, split: str) -> bool:
    """Return whether the shards of a non-empty split match its records and pass their checksums."""
    try:
        data.open_shards(split).verify_checksums()
    except DaniError:
        return False
    return True


def _update_shards(data: PreparedData, split: str) -> None:
    """Rewrite the shards of `split` if they are stale or damaged, after removing the manifest that describes them."""
    ledger = Ledger(data.directory)
    records = data.splits[split]
    marker_path = data.marker_paths[split]
    old_files = list(filter(ledger.is_recorded, list_files(marker_path.parent)))
    if _has_valid_shards(data, split) if records else not old_files:
        return
    remove_outputs(data.directory, [data.directory / MANIFEST_NAME])
    if not records:
        remove_outputs(data.directory, old_files)
        ledger.remove_empty_parents(marker_path)
        return
    load_tensorflow()
    from data_tools.dataset.tfrecords import write_shards

    def read_example(record: Record) -> tuple[np.ndarray, np.ndarray, float, int]:
        arrays = read_arrays(data.directory, record.cache_key)
        return arrays["image"], arrays[COHORT_LABELS], record.age, DIAGNOSES.index(record.diagnosis)

    with write_atomically(marker_path.parent) as temporary_path:
        write_shards(temporary_path, data.space.grid.shape[0], map_in_parallel(read_example, records))
        (temporary_path / marker_path.name).touch()
