"""What the BIDS, ADNI and OASIS readers share: the file tree, the study's tables, and the choice of runs and visits.

A column *selector* is a normalised column name, or several alternatives joined by `|` in order of precedence.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from data_tools.cohort.listing import ScanListing
from data_tools.cohort.spreadsheet import WORKBOOK_SUFFIXES, Sheet, read_sheet
from data_tools.cohort.values import format_count, is_missing, normalise_name, try_parse_number
from data_tools.errors import DaniError, require

# A study table's cells by normalised column name, because releases differ in punctuation (`DX_bl`, `DX.bl`).
StudyRow = dict[str, str]
# A clinical visit's day, counted from any fixed origin, and a value that was recorded then.
Assessment = tuple[float, str]

T1W_FILE_PATTERN = r"sub-.*_T1w\.nii(\.gz)?"
_MAX_DIRECTORIES = 500_000
_SKIPPED_DIRECTORIES = ("derivatives", "sourcedata", "__MACOSX")
_HEADER_NAMES = ("subject", "subject id", "rid", "ptid", "oasisid", "id", "image data id", "image id", "mri id",
                 "loni image")  # fmt: skip


def has_dicom_suffix(name: str) -> bool:
    return name.endswith((".dcm", ".DCM"))


def _filter_file_names(names: list[str]) -> list[str]:
    """Drop hidden files, and all DICOM files but the first: a download may hold millions."""
    visible_names = sorted(name for name in names if not name.startswith((".", "~$")))
    other_names = [name for name in visible_names if not has_dicom_suffix(name)]
    has_dicom = len(other_names) < len(visible_names)
    return other_names + ([next(filter(has_dicom_suffix, visible_names))] if has_dicom else [])


class FileTree:
    """One traversal of a download. `file_names` maps each directory under `root` to the names of its files."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.file_names: dict[Path, list[str]] = {}
        visited = set()
        # Symlinks are followed because clusters keep scans on other disks. `visited` breaks cycles.
        for name, children, files in os.walk(root, followlinks=True):
            directory = Path(name)
            status = directory.stat()
            identity = (status.st_dev, status.st_ino or directory.resolve())
            is_dani_output = directory != root and any(file.startswith(".dani-") for file in files)
            if identity in visited or is_dani_output:
                children.clear()
                continue
            visited.add(identity)
            require(
                len(visited) <= _MAX_DIRECTORIES,
                f"{root} holds more than {_MAX_DIRECTORIES:,} directories. Give the download's own directory.",
            )
            children[:] = sorted(child for child in children if child[0] != "." and child not in _SKIPPED_DIRECTORIES)
            self.file_names[directory] = _filter_file_names(files)

    def find_files(self, pattern: str) -> Iterator[Path]:
        """Find the files whose whole name matches the regular expression `pattern`, ignoring case."""
        is_match = re.compile(pattern, re.IGNORECASE).fullmatch
        return (directory / name for directory, names in self.file_names.items() for name in names if is_match(name))


def get_text(row: StudyRow, selector: str) -> str:
    """Return the first cell of `selector` that is not missing, or ""."""
    return next((row[name] for name in selector.split("|") if name in row and not is_missing(row[name])), "")


def get_number(row: StudyRow, selector: str) -> float | None:
    """Return the first cell of `selector` that is a number, or None."""
    numbers = (try_parse_number(row[name]) for name in selector.split("|") if name in row)
    return next((number for number in numbers if number is not None), None)


def has_columns(names: Collection[str], *selectors: str) -> bool:
    """Return whether the normalised `names` include an alternative of every selector."""
    return all(any(name in names for name in selector.split("|")) for selector in selectors)


@dataclass(frozen=True)
class StudyTable:
    """One of a study's tables. `rows` omits those in `sheet.row_errors`."""

    sheet: Sheet
    rows: list[StudyRow]

    @classmethod
    def from_sheet(cls, sheet: Sheet) -> Self:
        keys = {name: normalise_name(name) for name in sheet.names}
        valid_rows = (row for number, row in sheet.rows.items() if number not in sheet.row_errors)
        return cls(sheet, [{keys[name]: cell for name, cell in row.items()} for row in valid_rows])


class StudyTables:
    """The tables among the `files` of `directory`, which are identified by their columns and read on demand.

    `user_table` is a table that the user gave as the cohort. It takes precedence over `files` with the same columns.
    """

    def __init__(self, directory: Path, files: Iterable[Path], user_table: StudyTable | None = None) -> None:
        self.directory = directory
        self._user_table = user_table
        self._paths = [path for path in files if path.suffix.lower() in (".csv", *WORKBOOK_SUFFIXES)]
        self._cache: dict[Path, StudyTable] = {user_table.sheet.path: user_table} if user_table else {}
        self._unreadable_parts: dict[Path, str] = {}

    @cached_property
    def _column_names(self) -> dict[Path, set[str]]:
        names = {}
        for path in self._paths:
            try:
                names[path] = set(map(normalise_name, read_sheet(path, _HEADER_NAMES, header_only=True).names))
            except DaniError:  # A download holds many unrelated tables.
                self._unreadable_parts[path] = path.name
        return names

    def find_tables(self, *selectors: str, optional: bool = False) -> list[StudyTable]:
        """Read the tables that have a column for every selector.

        A malformed row raises `DaniError` unless `optional`: free-text comments break a few rows of auxiliary tables.
        """
        if self._user_table and has_columns(self._user_table.rows[0], *selectors):
            return [self._user_table]
        paths = [path for path, names in self._column_names.items() if has_columns(names, *selectors)]
        for path in paths:
            if path not in self._cache:
                self._cache[path] = StudyTable.from_sheet(read_sheet(path, _HEADER_NAMES))
            sheet = self._cache[path].sheet
            if not optional:
                sheet.validate_rows()
            elif sheet.row_errors:
                self._unreadable_parts[path] = f"{format_count(len(sheet.row_errors), 'row')} of {path.name}"
        return [self._cache[path] for path in paths]

    def find_rows(self, *selectors: str, optional: bool = False) -> list[StudyRow]:
        """Concatenate the rows of `find_tables`."""
        return [row for table in self.find_tables(*selectors, optional=optional) for row in table.rows]

    def format_missing_table_error(self, description: str) -> str:
        if self._user_table:
            return (
                f"{self._user_table.sheet.path} needs {description}. Put it in the same directory, as CSV or xlsx. "
                "Or name the table's own columns, as in --columns=age=NAME,diagnosis=NAME."
            )
        return (
            f"{self.directory} lacks {description}. Put it anywhere inside that directory, as CSV or xlsx, "
            "or give the directory that holds both it and the scans."
        )

    def format_note(self, study: str) -> str:
        """State which tables were used, and which could not be read."""
        note = f"Read as {study}, with: {', '.join(path.name for path in self._cache) or 'no table'}."
        unreadable_parts = ", ".join(self._unreadable_parts.values())
        return f"{note} These could not be read: {unreadable_parts}." if unreadable_parts else note


def parse_entities(path: Path) -> dict[str, str]:
    """Parse the BIDS entities of a file name, such as `run` and `2` in `sub-01_run-2_T1w.nii`."""
    return dict(re.findall(r"(?:^|_)([a-z]+)-([^_.]+)", path.name))


def build_natural_sort_key(text: str) -> str:
    """Build a key that sorts `run-2` before `run-10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), text)


def _rank_run(path: Path) -> tuple[object, ...]:
    entities = parse_entities(path)
    is_contrast_or_phase = "ce" in entities or entities.get("part", "mag") != "mag"
    is_uncorrected = bool(re.search(r"(?<![A-Z])ND$|^nd$", entities.get("rec") or entities.get("acq", "")))
    entity_count = len(entities.keys() - {"run"})
    return not path.exists(), is_contrast_or_phase, is_uncorrected, entity_count, build_natural_sort_key(path.name)


def select_run(listing: ScanListing, subject: str, runs: list[Path]) -> Path:
    """Select the best of a session's `runs` by `_rank_run`, and exclude the others from `listing`."""
    best_run, *other_runs = sorted(runs, key=_rank_run)
    for path in other_runs:
        listing.add_exclusion(subject, path, f"{best_run.name} was chosen for this session instead.")
    return best_run


def find_nearest_value(assessments: Sequence[Assessment], day: float, window_days: int) -> str | None:
    """Find the value recorded nearest to `day`, within `window_days`. In a tie, the earlier one is used."""
    candidates = [assessment for assessment in assessments if abs(assessment[0] - day) <= window_days]
    return min(candidates, key=lambda item: (abs(item[0] - day), item[0]))[1] if candidates else None


def find_diagnosis(sources: Sequence[Sequence[Assessment]], day: float, window_days: int) -> str:
    """Find the diagnosis nearest to `day` in the first of `sources` that has one within `window_days`.

    Raises `DaniError` with the reason for excluding the scan if none has.
    """
    for assessments in sources:
        if diagnosis := find_nearest_value(assessments, day, window_days):
            return diagnosis
    gaps = [abs(visit_day - day) for assessments in sources for visit_day, _ in assessments]
    require(gaps, "The clinical tables hold no dated diagnosis for this person.")
    raise DaniError(f"The nearest diagnosis is {min(gaps):.0f} days away, beyond --window_days={window_days}.")
