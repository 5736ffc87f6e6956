"""The cache of prepared scans, which lets a second `prepare` recompute only what is missing or changed."""

import hashlib
import json
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from data_tools.anatomy.label_reader import read_labels
from data_tools.anatomy.regional_volumes import COHORT_LABELS, CROSS_SECTIONAL, LONGITUDINAL, RegionalVolumes
from data_tools.anatomy.segmentation import Segmentation
from data_tools.cohort.cohort import Visit
from data_tools.errors import DaniError
from data_tools.io.files import (
    build_safe_name,
    compute_digest,
    compute_file_digest,
    lock_directory,
    read_json_or_empty,
    remove_outputs,
    write_atomically,
    write_bytes,
    write_json,
)
from data_tools.io.image_reader import list_source_files, read_file_stats, read_scan
from data_tools.io.ledger import Ledger
from data_tools.io.migrations import migrate_cache_entry
from data_tools.preprocessing.normalisation import NormalisationTransform, PreparedScan
from data_tools.preprocessing.quality_flags import QcFlag, get_invalid_regions
from data_tools.preprocessing.reference_space import HeadModels, ReferenceSpace
from data_tools.preprocessing.visit_change import CompareVisits

# The keys of `Record.to_json()` that are computed from the image, or only the `error` message of a failed scan.
CacheEntry = dict[str, Any]


def get_cache_path(directory: Path, cache_key: str, extension: str) -> Path:
    """Return the path of a scan's arrays (`npz`), thumbnail (`jpg`) or cache entry (`json`)."""
    return directory / "scans" / f"{cache_key}.{extension}"


def read_arrays(directory: Path, cache_key: str) -> dict[str, np.ndarray]:
    """Read a scan's uint8 `image` and its labels by source. `COHORT_LABELS` defaults to `CROSS_SECTIONAL`."""
    path = get_cache_path(directory, cache_key, "npz")
    try:
        with np.load(path) as file:
            arrays = dict(file)
    except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise DaniError(f"{path} is missing or damaged. Delete it, and run `dani prepare` again.") from error
    return {COHORT_LABELS: arrays[CROSS_SECTIONAL], **arrays}


@dataclass(frozen=True)
class PreparationBackend:
    """The functions that `dani_tf` injects, because this package has no networks and renders no figures.

    Attributes:
        head_models: Register and segment a head.
        model_fingerprint: A digest of `head_models`, which is part of every cache key.
        compare_visits: Measures the change between two visits.
        render_thumbnail: Returns the quality-control JPEG of a prepared scan.
    """

    head_models: HeadModels
    model_fingerprint: str
    compare_visits: CompareVisits
    render_thumbnail: Callable[[PreparedScan], bytes]


@dataclass(frozen=True)
class _ReferenceVisit:
    """The visit that a subject's other visits are registered to. `get_scan` prepares it on the first call."""

    entry: CacheEntry
    get_scan: Callable[[], PreparedScan]


@dataclass(frozen=True)
class ScanCache:
    """The files of each scan in `scans/`, and an index of each subject's entries in `people/`.

    Every `visits` parameter is all the visits of one subject, earliest first.
    """

    directory: Path
    space: ReferenceSpace
    label_scheme: str
    backend: PreparationBackend

    def read_entries(self, visits: Sequence[Visit]) -> list[CacheEntry] | None:
        """Return the entry of each visit, or None if the index is stale or a cached file is missing."""
        index = read_json_or_empty(self._get_index_path(visits))
        if index.get("stamps") != self._compute_input_digests(visits):
            return None
        entries = list(map(migrate_cache_entry, index["entries"]))
        return entries if all("error" in entry or self._is_complete(entry["key"]) for entry in entries) else None

    def update_subject(self, visits: Sequence[Visit]) -> None:
        """Prepare the visits that are not cached, and retry those that failed.

        A scan's cache key includes that of its reference visit, so the result does not depend on earlier runs.
        """
        index_path = self._get_index_path(visits)
        with lock_directory(self.directory, index_path.stem, wait=True):
            if (cached := self.read_entries(visits)) and not any("error" in entry for entry in cached):
                return
            remove_outputs(self.directory, [index_path])
            input_digests = self._compute_input_digests(visits)
            entries = []
            reference = None
            for visit in visits:
                get_scan = cache(partial(self._prepare_scan, visit))
                try:
                    entries.append(self._get_or_create_entry(visit, get_scan, reference))
                    reference = reference or _ReferenceVisit(entries[-1], get_scan)
                except DaniError as error:
                    entries.append({"error": str(error)})
            write_json(index_path, {"stamps": input_digests, "entries": entries})

    def remove_unused_files(self, subjects: Sequence[Sequence[Visit]], entries: Sequence[CacheEntry]) -> None:
        """Remove the recorded cache files that belong to none of `subjects` and `entries`."""
        used_stems = {entry.get("key") for entry in entries} | {self._get_index_path(v).stem for v in subjects}
        paths = [*self.directory.glob("scans/*"), *self.directory.glob("people/*")]
        unused_paths = [path for path in paths if path.stem not in used_stems]
        remove_outputs(self.directory, filter(Ledger(self.directory).is_recorded, unused_paths))

    @cached_property
    def _config_hash(self) -> str:
        space = self.space.to_json()
        if self.space.aligned:
            # The grid is taken from one scan. Its origin changes if that scan is removed, and affects no other scan.
            space["grid"] = [self.space.grid.shape, (self.space.grid.affine[:3, :3].round(2) + 0.0).tolist()]
        else:
            space["segmenter"] = self.backend.model_fingerprint
        return compute_digest(version("dani"), space, self.label_scheme)

    def _get_index_path(self, visits: Sequence[Visit]) -> Path:
        return self.directory / "people" / f"{build_safe_name(visits[0].subject)}.json"

    def _is_complete(self, cache_key: str) -> bool:
        """Return whether a scan's three files exist. A truncated archive lacks its central directory."""
        arrays, thumbnail, entry = (get_cache_path(self.directory, cache_key, end) for end in ("npz", "jpg", "json"))
        return zipfile.is_zipfile(arrays) and thumbnail.exists() and bool(read_json_or_empty(entry))

    def _compute_input_digests(self, visits: Sequence[Visit]) -> list[str]:
        return [compute_digest(self._config_hash, read_file_stats(visit.path, visit.labels)) for visit in visits]

    def _prepare_scan(self, visit: Visit) -> PreparedScan:
        return self.space.prepare_scan(read_scan(visit.path), self.backend.head_models)

    def _get_or_create_entry(
        self, visit: Visit, get_scan: Callable[[], PreparedScan], reference: _ReferenceVisit | None
    ) -> CacheEntry:
        try:
            file_digest = compute_file_digest(list_source_files(visit.path, visit.labels))
        except OSError as error:
            raise DaniError(f"{error.filename} cannot be read: {error.strerror}.") from error
        cache_key = compute_digest(self._config_hash, visit.subject, file_digest, reference and reference.entry["key"])
        if not self._is_complete(cache_key):
            self._write_files(cache_key, visit, get_scan(), reference)
        return json.loads(get_cache_path(self.directory, cache_key, "json").read_bytes())

    def _register_to_reference(
        self, prepared: PreparedScan, reference: _ReferenceVisit
    ) -> tuple[PreparedScan, RegionalVolumes | None]:
        """Return `prepared` aligned with `reference`, and its longitudinal volumes if the registration succeeds."""
        try:
            change = self.backend.compare_visits(self.space, reference.get_scan(), prepared)
        except DaniError as error:
            if not self.space.aligned:
                raise
            # Two slices of one subject may be at different heights. Their given alignment is then kept.
            flag = QcFlag("unlike_first_visit", f"{error} It was kept as it lies, and its labels give its change.")
            return replace(prepared, qc_flags=[*prepared.qc_flags, flag]), None
        grid = NormalisationTransform.from_json(reference.entry["preparation"]).grid.apply_transform(change.transform)
        volumes = reference.entry["volumes"]
        reference_volumes = RegionalVolumes.from_json(volumes.get(LONGITUDINAL, volumes[CROSS_SECTIONAL]))
        return self.space.realign_scan(prepared, grid), change.apply_to_volumes(reference_volumes)

    def _write_files(
        self, cache_key: str, visit: Visit, prepared: PreparedScan, reference: _ReferenceVisit | None
    ) -> None:
        scan = prepared.scan
        segmentations = {CROSS_SECTIONAL: prepared.segmentation}
        if visit.labels:
            labels = read_labels(visit.labels, scan, self.label_scheme)
            segmentations[COHORT_LABELS] = Segmentation.from_labels(labels, scan.grid, COHORT_LABELS)
        volumes = {source: segmentation.regional_volumes for source, segmentation in segmentations.items()}
        longitudinal: RegionalVolumes | None = volumes[CROSS_SECTIONAL]
        if reference:
            prepared, longitudinal = self._register_to_reference(prepared, reference)
        if longitudinal:
            volumes[LONGITUDINAL] = longitudinal
        arrays = {
            source: prepared.normalisation.resample_labels(segmentation.labels, scan.grid)
            for source, segmentation in segmentations.items()
        }
        get_path = partial(get_cache_path, self.directory, cache_key)
        with write_atomically(get_path("npz")) as temporary_path, temporary_path.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, image=prepared.quantised_image, **arrays)
        write_bytes(get_path("jpg"), self.backend.render_thumbnail(prepared))
        mean, sd = prepared.brain_statistics
        entry = {
            "key": cache_key,
            "fingerprint": hashlib.sha256(scan.voxels.data).hexdigest()[:16],
            "quality": prepared.template_correlation,
            "notes": prepared.notes,
            "findings": [flag.to_json() for flag in prepared.qc_flags],
            "spoilt": sorted(get_invalid_regions(prepared.qc_flags)),
            "mean": mean,
            "sd": sd,
            "preparation": prepared.normalisation.to_json(),
            "volumes": {source: source_volumes.to_json() for source, source_volumes in volumes.items()},
        }
        write_json(get_path("json"), entry)
