"""The cohort's data types, and the assignment of subjects to splits."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from data_tools.io.files import build_safe_name

DIAGNOSES = ("CN", "SMC", "MCI", "AD")
SPLITS = ("train", "validation", "test")
MAX_AGE_YEARS = 120.0


@dataclass(frozen=True)
class Visit:
    """One scan of one subject.

    Paths are absolute, ages are in years and `field_strength` is in tesla. `covariates` holds the table's other
    columns as text.
    """

    subject: str
    path: Path
    age: float
    diagnosis: str
    session: str = ""
    split: str | None = None
    labels: Path | None = None
    target_age: float | None = None
    field_strength: float | None = None
    covariates: Mapping[str, str] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Serialise the visit for a cache key. The keys are part of the stored format."""
        return self._build_standard_columns() | {"covariates": dict(self.covariates)}

    def to_row(self) -> dict[str, Any]:
        """Serialise the visit as a row of `cohort.csv`: the standard columns, then the covariates.

        Empty standard columns are included, or a covariate such as `visit` would be read back as one of them.
        """
        row = self._build_standard_columns()
        return row | {name: value for name, value in self.covariates.items() if name not in row}

    def _build_standard_columns(self) -> dict[str, Any]:
        return {
            "subject": self.subject,
            "path": str(self.path),
            "age": self.age,
            "diagnosis": self.diagnosis,
            "session": self.session,
            "split": self.split,
            "labels": None if self.labels is None else str(self.labels),
            "target_age": self.target_age,
            "field_strength": self.field_strength,
        }


@dataclass(frozen=True)
class Exclusion:
    """A scan or table row (`source`) that is not used, with the reason."""

    subject: str
    source: str
    reason: str

    def to_row(self) -> dict[str, str]:
        """Serialise the exclusion as a row of `left_out.csv`."""
        return {"subject": self.subject, "source": self.source, "reason": self.reason}


@dataclass(frozen=True)
class ExclusionRule:
    """A user's request to exclude a scan or, if `path` is empty, every scan of `subject`."""

    subject: str
    session: str = ""
    age: str = ""
    path: str = ""

    @classmethod
    def from_row(cls, row: Mapping[str, str]) -> Self:
        """Deserialise a row of `excluded.csv`, in which `session` and `age` are optional."""
        return cls(row["subject"], row.get("session", ""), row.get("age", ""), row["path"])

    def to_row(self) -> dict[str, str]:
        """Serialise the rule as a row of `excluded.csv`."""
        return {"subject": self.subject, "session": self.session, "age": self.age, "path": self.path}


@dataclass(frozen=True)
class Cohort:
    """The validated scans of a study.

    Attributes:
        visits: The scans to process.
        exclusions: The scans and rows that are not used.
        source: The table or download directory that was read.
        notes: Sentences for the user on how `source` was interpreted.
        original_visits: The visits before `exclusion_rules` were applied. Empty if there are no rules.
        exclusion_rules: The rules of `--exclude` and `excluded.csv` that were applied.
    """

    visits: tuple[Visit, ...]
    exclusions: tuple[Exclusion, ...] = ()
    source: Path | None = field(default=None, compare=False)
    notes: tuple[str, ...] = field(default=(), compare=False)
    original_visits: tuple[Visit, ...] = field(default=(), compare=False, repr=False)
    exclusion_rules: tuple[ExclusionRule, ...] = field(default=(), compare=False, repr=False)

    def list_files(self) -> list[Path]:
        """List `source`, and every scan and label image."""
        images = (path for visit in self.visits for path in (visit.path, visit.labels))
        return [path for path in (self.source, *images) if path]

    def get_visits_by_name(self) -> dict[str, Visit]:
        """Map a file-safe name, `<subject>_<number>`, to each visit. Excluding a visit renumbers no other."""
        visits_by_path = {visit.path: visit for visit in self.visits}
        is_subset = self.original_visits and visits_by_path.keys() <= {visit.path for visit in self.original_visits}
        numbering = Cohort(self.original_visits) if is_subset else self
        return {
            f"{build_safe_name(subject)}_{number}": visits_by_path[visit.path] if is_subset else visit
            for subject, visits in numbering.group_by_subject().items()
            for number, visit in enumerate(visits, 1)
            if visit.path in visits_by_path
        }

    def group_by_subject(self) -> dict[str, list[Visit]]:
        """Group the visits by subject, in order of age. Subjects keep the order of the table."""
        groups: dict[str, list[Visit]] = {}
        for visit in self.visits:
            groups.setdefault(visit.subject, []).append(visit)
        return {subject: sorted(visits, key=lambda visit: visit.age) for subject, visits in groups.items()}

    # The documented names of `group_by_subject` and `exclusions`.
    people = group_by_subject

    @property
    def left_out(self) -> tuple[Exclusion, ...]:
        return self.exclusions


def _compute_split(subject: str) -> str:
    """Hash a subject id to a split: 70% train, 15% validation and 15% test."""
    percentile = int.from_bytes(hashlib.sha256(subject.encode()).digest()[:8]) % 100
    return "train" if percentile < 70 else "validation" if percentile < 85 else "test"


def assign_splits(cohort: Cohort) -> Cohort:
    """Give each visit without a split its subject's split, or else one that depends only on the subject's id.

    Adding subjects therefore reassigns none, and a small cohort may have an empty split.
    """
    splits = {visit.subject: visit.split for visit in cohort.visits if visit.split}
    visits = (
        replace(visit, split=visit.split or splits.get(visit.subject) or _compute_split(visit.subject))
        for visit in cohort.visits
    )
    return replace(cohort, visits=tuple(visits))
