"""Prepared data and its manifest, which has a record for each scan."""

# So that `inspect` can read a signature that names a lazily imported type.
from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from data_tools.anatomy.regional_volumes import COHORT_LABELS, CROSS_SECTIONAL, LONGITUDINAL, RegionalVolumes
from data_tools.dataset.cache import read_arrays
from data_tools.errors import require
from data_tools.io.files import PathLike, compute_digest
from data_tools.io.migrations import migrate_manifest
from data_tools.io.schema import MANIFEST_NAME, read_versioned_json, write_versioned_json
from data_tools.preprocessing.intensity import QUANTISATION_SCALE
from data_tools.preprocessing.normalisation import NormalisationTransform, PreparedScan
from data_tools.preprocessing.quality_flags import QcFlag
from data_tools.preprocessing.reference_space import ReferenceSpace
from data_tools.runtime.startup import load_tensorflow

if TYPE_CHECKING:
    from data_tools.dataset.tfrecords import Shards

MIN_FOLLOW_UP_YEARS = 0.2
# The headers of some 3 T scanners give 2.89 T.
_FIELD_STRENGTH_TOLERANCE_TESLA = 0.3
_SOURCE_FALLBACK_ORDER = (COHORT_LABELS, LONGITUDINAL, CROSS_SECTIONAL)


@dataclass(frozen=True, eq=False)
class Record:
    """One prepared scan, with the columns of its row in the cohort table.

    Attributes:
        index: Its position in each shard of its split.
        cache_key: The stem of its files in `scans/`.
        fingerprint: A hash of its input voxels.
        template_correlation: Its correlation with the template after registration.
        notes: Sentences for the user, which include the text of each of `qc_flags`.
        mean: The mean normalised intensity of its brain voxels.
        sd: Their standard deviation.
        volumes: `RegionalVolumes.to_json()` for each source that the scan has. `CROSS_SECTIONAL` is always present.
        normalisation_json: `NormalisationTransform.to_json()` of its transform to the reference space.
        invalid_regions: The regions whose volumes quality control has rejected.
    """

    subject: str
    path: str
    age: float
    diagnosis: str
    split: str
    index: int
    field_strength: float | None
    covariates: Mapping[str, str]
    cache_key: str
    fingerprint: str
    template_correlation: float
    notes: Sequence[str]
    mean: float
    sd: float
    volumes: Mapping[str, Sequence[float]]
    normalisation_json: dict[str, Any]
    invalid_regions: Sequence[str] = ()
    qc_flags: Sequence[QcFlag] = ()

    @property
    def normalisation(self) -> NormalisationTransform:
        return NormalisationTransform.from_json(self.normalisation_json)

    def get_regional_volumes(self, source: str = CROSS_SECTIONAL) -> RegionalVolumes:
        """Return the volumes of `source`, or else of the next source in `_SOURCE_FALLBACK_ORDER`."""
        fallbacks = _SOURCE_FALLBACK_ORDER[_SOURCE_FALLBACK_ORDER.index(source) :]
        source = next(name for name in fallbacks if name in self.volumes)
        return RegionalVolumes.from_json(self.volumes[source], source, self.invalid_regions)

    def to_json(self) -> dict[str, Any]:
        return {
            "subject": self.subject,
            "path": self.path,
            "age": self.age,
            "diagnosis": self.diagnosis,
            "split": self.split,
            "row": self.index,
            "field_strength": self.field_strength,
            "covariates": dict(self.covariates),
            "key": self.cache_key,
            "fingerprint": self.fingerprint,
            "quality": self.template_correlation,
            "notes": self.notes,
            "mean": self.mean,
            "sd": self.sd,
            "volumes": self.volumes,
            "preparation": self.normalisation_json,
            "spoilt": self.invalid_regions,
            "findings": [flag.to_json() for flag in self.qc_flags],
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        return cls(
            subject=content["subject"],
            path=content["path"],
            age=content["age"],
            diagnosis=content["diagnosis"],
            split=content["split"],
            index=content["row"],
            field_strength=content["field_strength"],
            covariates=content["covariates"],
            cache_key=content["key"],
            fingerprint=content["fingerprint"],
            template_correlation=content["quality"],
            notes=content["notes"],
            mean=content["mean"],
            sd=content["sd"],
            volumes=content["volumes"],
            normalisation_json=content["preparation"],
            invalid_regions=content["spoilt"],
            qc_flags=[QcFlag.from_json(flag) for flag in content["findings"]],
        )


def is_same_field_strength(first: float | None, second: float | None) -> bool:
    """Return False only if two field strengths, in tesla, are known to differ. Such a change mimics atrophy."""
    return first is None or second is None or abs(first - second) < _FIELD_STRENGTH_TOLERANCE_TESLA


def list_follow_up_pairs(visits: Sequence[Record]) -> list[tuple[Record, Record]]:
    """Return one subject's (earlier, later) pairs at one field strength and at least `MIN_FOLLOW_UP_YEARS` apart."""
    return [
        (earlier, later)
        for earlier in visits
        for later in visits
        if later.age - earlier.age >= MIN_FOLLOW_UP_YEARS
        and is_same_field_strength(earlier.field_strength, later.field_strength)
    ]


def list_longest_follow_up_pairs(subjects: Sequence[Sequence[Record]]) -> list[tuple[Record, Record]]:
    """Return the follow-up pair with the longest interval for each subject who has a pair."""
    pairs_by_subject = filter(None, map(list_follow_up_pairs, subjects))
    return [max(pairs, key=lambda pair: pair[1].age - pair[0].age) for pairs in pairs_by_subject]


@dataclass(frozen=True, eq=False)
class PreparedData:
    """The output of `prepare`, opened for reading.

    Attributes:
        directory: The output directory.
        space: The grid of all its scans, and the regions that their labels distinguish.
        splits: The records of the `train`, `validation` and `test` scans.

    Example:
        >>> data = PreparedData.open("data")
        >>> image = data.scan(data.splits["train"][0]).image  # (slice, row, column), with white matter at 1
    """

    directory: Path
    space: ReferenceSpace
    splits: Mapping[str, Sequence[Record]]

    @classmethod
    def open(cls, data: PathLike) -> Self:
        """Read the manifest in `data`, the output directory of `prepare`. No image is read."""
        directory = Path(data).expanduser().resolve()
        message = f"{directory} holds no finished prepared data. Run `dani prepare --out={directory}`."
        manifest = migrate_manifest(read_versioned_json(directory / MANIFEST_NAME, missing_message=message))
        splits = {split: list(map(Record.from_json, records)) for split, records in manifest["splits"].items()}
        return cls(directory, ReferenceSpace.from_json(manifest["space"]), splits)

    def write_manifest(self) -> None:
        splits = {split: [record.to_json() for record in records] for split, records in self.splits.items()}
        manifest = {"space": self.space.to_json(), "splits": splits}
        write_versioned_json(self.directory / MANIFEST_NAME, manifest, indent=None)

    def group_by_subject(self, split: str) -> list[list[Record]]:
        """Return each subject's records, earliest first. Subjects are sorted by id, whatever the table's order."""
        records_by_subject: dict[str, list[Record]] = {}
        for record in self.splits[split]:
            records_by_subject.setdefault(record.subject, []).append(record)
        return [records_by_subject[subject] for subject in sorted(records_by_subject)]

    def require_subject_count(self, split: str, min_count: int) -> None:
        count = len(self.group_by_subject(split))
        require(
            count >= min_count,
            f"{self.directory} has {count} people in its {split} split, and at least {min_count} are needed. "
            f"Add people, or mark some as `{split}` in a `split` column.",
        )

    @cached_property
    def marker_paths(self) -> dict[str, Path]:
        """For each split, the empty file beside its shards whose name is a digest of their records."""
        digests = {
            split: compute_digest([(record.cache_key, record.age, record.diagnosis) for record in records])
            for split, records in self.splits.items()
        }
        return {split: self.directory / split / f".{digest}" for split, digest in digests.items()}

    def compute_fingerprint(self, *splits: str) -> str:
        """Return a digest of the scans and table columns of `splits`."""
        records = (record for split in splits for record in self.splits[split])
        return compute_digest(
            [(r.cache_key, r.split, r.age, r.diagnosis, r.field_strength, r.covariates) for r in records]
        )

    def open_shards(self, split: str, slices: Iterable[int] | None = None) -> Shards:
        """Return the TFRecord files of a non-empty split, for the slice indices `slices` or else for all."""
        load_tensorflow()
        from data_tools.dataset.tfrecords import Shards

        require(
            self.marker_paths[split].exists(),
            f"The shards in {self.directory} have changed or gone. Let `dani prepare` finish, then start again.",
        )
        slice_count, *slice_shape = self.space.grid.shape
        indices = list(range(slice_count) if slices is None else slices)
        return Shards(self.directory / split, indices, len(self.splits[split]), tuple(slice_shape))

    def read_slices(self, record: Record, slices: Iterable[int] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Read the uint8 image and labels (slice, row, column) of `record` from the shards."""
        shards = self.open_shards(record.split, slices)
        with shards.translate_read_errors():
            image, labels = shards.create_disk_reader()(np.array([record.index]), ("image", "labels"))
        return image.numpy()[0], labels.numpy()[0]

    def read_labels(self, record: Record, source: str) -> np.ndarray:
        """Read the labels of `record` from the cache. `source` is `CROSS_SECTIONAL` or `COHORT_LABELS`."""
        return read_arrays(self.directory, record.cache_key)[source]

    def scan(self, record: Record) -> PreparedScan:
        """Read the prepared image of `record` from the cache, on its grid in the scanner's millimetres."""
        arrays = read_arrays(self.directory, record.cache_key)
        return PreparedScan.from_quantised_image(arrays["image"], arrays[CROSS_SECTIONAL], record.normalisation.grid)


def get_middle_slice_index(data: PreparedData) -> int:
    """Return the index of the middle axial slice, which Bermudez et al. (2018) work on."""
    return data.space.grid.shape[0] // 2


def read_middle_slices(
    data: PreparedData, split: str, neighbours: int = 0, *, baseline_only: bool = False
) -> np.ndarray:
    """Read each scan's middle slice and `neighbours` slices on each side, with white matter at 1.

    The shape is (scan, slice, row, column). With `baseline_only`, it has only the first scan of each subject.
    """
    records = [visits[0] for visits in data.group_by_subject(split)] if baseline_only else data.splits[split]
    middle = get_middle_slice_index(data)
    slice_count, *slice_shape = data.space.grid.shape
    radius = min(neighbours, middle, slice_count - 1 - middle)
    indices = range(middle - radius, middle + radius + 1)
    if not records:
        return np.zeros((0, len(indices), *slice_shape), np.float32)
    images = data.open_shards(split, indices).read_images()
    return images[[record.index for record in records]].astype(np.float32) / QUANTISATION_SCALE
