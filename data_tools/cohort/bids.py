"""The reader of a BIDS directory: one T1w run for each session, with the age at that session."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from data_tools.cohort.ages import derive_ages
from data_tools.cohort.columns import find_time_columns, has_age_source, list_header_names, validate_column_map
from data_tools.cohort.dates import list_date_interpretations, parse_dates
from data_tools.cohort.downloads import T1W_FILE_PATTERN, FileTree, build_natural_sort_key, parse_entities, select_run
from data_tools.cohort.headers import ScanHeader, read_sidecars
from data_tools.cohort.listing import ScanListing, group_by_key
from data_tools.cohort.options import TableOptions
from data_tools.cohort.spreadsheet import read_rows, read_sheet
from data_tools.cohort.table_reader import extract_cohort_cells, match_unambiguous_columns
from data_tools.cohort.values import (
    DAYS_PER_YEAR,
    format_age,
    is_missing,
    normalise_code,
    normalise_name,
    parse_diagnosis,
    try_parse_number,
    try_parse_years,
)
from data_tools.errors import DaniError, require

_Cells = dict[str, str]

_UNITS_PER_YEAR = {"year": 1, "yr": 1, "y": 1, "month": 12, "week": DAYS_PER_YEAR / 7, "day": DAYS_PER_YEAR}
_FOLLOW_UP_PATTERN = re.compile(
    r"ses-(follow.*|fu\d*|(m|month|y|year|d)0*[1-9]\d*|0*[1-9]\d*(m|mo|months?|y|yr|years?))", re.IGNORECASE
)
_SUBJECT_TIME_COLUMNS: tuple[str, ...] = ("birth_date", "baseline_age")
_INTERVAL_COLUMNS = ("days_since_baseline", "years_since_baseline", "months_since_baseline")
# Data sets shift dates by decades for anonymity, and not always those of every modality.
_MAX_BASELINE_GAP_YEARS = 25
_NO_AGE_REASON = "This later session has no age. Give its age or acq_time in sessions.tsv."


def _get_column_property(sidecar: dict[str, Any], column: str, key: str) -> Any:
    entry = next((entry for name, entry in sidecar.items() if name.strip().lower() == column), None)
    return entry.get(key) if isinstance(entry, dict) else None


def _convert_ages_to_years(rows: list[_Cells], units: object, table_path: Path) -> None:
    unit = normalise_name(str(units or "year")).removesuffix("old").removesuffix("s")
    require(
        unit in _UNITS_PER_YEAR,
        f"The sidecar of {table_path} gives ages in {units!r}. Set its Units to year, month, week or day.",
    )
    for row in rows:
        if _UNITS_PER_YEAR[unit] != 1 and not is_missing(row["age"]):
            age = try_parse_number(row["age"])
            row["age"] = f"{row['age']} {unit}s" if age is None else format_age(age / _UNITS_PER_YEAR[unit])


def _decode_diagnoses(rows: list[_Cells], levels: object, user_codes: dict[str, str]) -> None:
    """Replace each diagnosis by its meaning in a sidecar's `Levels`, unless it is among `user_codes`."""
    sidecar_codes = {}
    for code, meaning in levels.items() if isinstance(levels, dict) else ():
        with suppress(DaniError):
            text = meaning.get("Description") if isinstance(meaning, dict) else meaning
            sidecar_codes[normalise_code(code)] = parse_diagnosis(str(text))
    for row in rows:
        if (code := normalise_code(row["diagnosis"])) not in user_codes:
            row["diagnosis"] = sidecar_codes.get(code, row["diagnosis"])


class _BidsTables:
    """The merged content of `participants.tsv` and the `sessions.tsv` files.

    Attributes:
        cells: Rows by (subject, session). The session is "" for a subject-level row.
        conflicting_keys: The keys of `cells` for which one table has rows that differ.
        columns: The cohort's names for the columns of all the tables.
    """

    def __init__(self, root: Path, options: TableOptions) -> None:
        self.cells: dict[tuple[str, str], _Cells] = defaultdict(dict)
        self.conflicting_keys: set[tuple[str, str]] = set()
        self.columns: set[str] = set()
        names: dict[str, None] = {}
        for path in (root / "participants.tsv", root / "sessions.tsv", *root.glob("sub-*/sub-*_sessions.tsv")):
            if path.is_file():
                names |= dict.fromkeys(self._add_table(path, root, options))
        require(names, f"{root} has no participants.tsv. Add one, with participant_id and age.")
        validate_column_map(list(names), options.parse_column_map(), root)

        def format_error(column: str) -> str:
            return (
                f"The tables of {root} have no {column} column. Their columns are: {', '.join(names)}. "
                f"Add one, or map it with --columns={column}=NAME."
            )

        require(has_age_source(self.columns), format_error("age"))
        require(
            "diagnosis" in self.columns or options.default_diagnosis,
            format_error("diagnosis") + " If all subjects have the same one, use --default_diagnosis=CN.",
        )

    def _add_table(self, path: Path, root: Path, options: TableOptions) -> list[str]:
        """Merge the table at `path` into `cells`, and return its column names."""
        sheet = read_sheet(path, list_header_names(options.parse_column_map()))
        sheet.validate_rows()
        columns = match_unambiguous_columns(sheet, options)
        directory_subject = "" if path.parent == root else path.parent.name
        require(directory_subject or "subject" in columns, f"{path} has no participant_id column. Add one.")
        is_session_table = path.name.endswith("sessions.tsv")
        require(not is_session_table or "session" in columns, f"{path} has no session_id column. Add one.")
        rows = list(extract_cohort_cells(sheet, columns).values())
        inherited_sidecars = [root / "sessions.json"] if is_session_table else []
        sidecar = read_sidecars([*inherited_sidecars, path.with_suffix(".json")])
        if "age" in columns:
            _convert_ages_to_years(rows, _get_column_property(sidecar, columns["age"], "Units"), path)
        if "diagnosis" in columns:
            levels = _get_column_property(sidecar, columns["diagnosis"], "Levels")
            _decode_diagnoses(rows, levels, options.parse_diagnosis_codes())
        first_rows: dict[tuple[str, str], _Cells] = {}
        for row in rows:
            subject, session = row.pop("subject", ""), row.pop("session", "")
            session = "" if is_missing(session) else "ses-" + session.removeprefix("ses-")
            key = "sub-" + (directory_subject or subject).removeprefix("sub-"), session
            if first_rows.setdefault(key, row) != row:
                self.conflicting_keys.add(key)
            self.cells[key] |= row
        self.columns.update(columns)
        return sheet.names

    def find_exclusion_reason(self, subject: str, session: str) -> str:
        """Return why the tables do not describe a session, or "" if they do."""
        keys = {(subject, ""), (subject, session)}
        if not self.conflicting_keys.isdisjoint(keys):
            return "Its table has several rows for it that differ. Keep one, or add session_id."
        return "It has no row in participants.tsv or sessions.tsv." if self.cells.keys().isdisjoint(keys) else ""


@dataclass(frozen=True)
class _Session:
    """A session with its own row's `cells`, and the `time_cells` of a `ScanRow`."""

    name: str
    cells: _Cells
    time_cells: _Cells

    @property
    def scan_date(self) -> str:
        return self.time_cells.get("scan_date", "")

    @property
    def has_interval(self) -> bool:
        return any(not is_missing(self.time_cells.get(column, "")) for column in _INTERVAL_COLUMNS)

    @property
    def has_time(self) -> bool:
        return self.has_interval or not is_missing(self.scan_date)


def is_bids(tree: FileTree) -> bool:
    return not {"participants.tsv", "dataset_description.json"}.isdisjoint(tree.file_names.get(tree.root, ()))


def _find_runs(tree: FileTree) -> dict[str, dict[str, list[Path]]]:
    """Find the T1w files, by subject and session."""
    runs: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in tree.find_files(T1W_FILE_PATTERN):
        if match := re.fullmatch(r"(sub-[^/]+)/(?:(ses-[^/]+)/)?anat", path.parent.relative_to(tree.root).as_posix()):
            runs[match[1]][match[2] or ""].append(path)
    return runs


def _read_field_strength(tree: FileTree, scan: Path) -> float | None:
    """Read the field strength from the sidecars that apply to `scan` by the BIDS inheritance principle."""
    entities = parse_entities(scan).items()
    sidecars = [
        directory / name
        for directory in reversed(scan.parents)
        for name in sorted((name for name in tree.file_names.get(directory, ()) if name.endswith("T1w.json")), key=len)
        if parse_entities(Path(name)).items() <= entities
    ]
    return ScanHeader.from_attributes(read_sidecars(sidecars)).field_strength


def _read_session_date(directory: Path) -> date | None:
    """Read the earliest `acq_time` in a session's `scans.tsv`."""
    rows = (row for path in directory.glob("sub-*_scans.tsv") for row in read_rows(path, ["filename"]))
    return min(parse_dates({row.get("acq_time", "") for row in rows}, directory).values(), default=None)


def _list_sessions(directory: Path, names: Iterable[str], tables: _BidsTables, time_columns: _Cells) -> list[_Session]:
    """List a subject's sessions in order, including those with no T1w scan, at which the subject's age may hold."""
    sessions = []
    names = {*names, *(child.name for child in directory.glob("ses-*"))}
    subject_cells = tables.cells.get((directory.name, ""), {})
    for name in sorted(
        names, key=lambda name: (bool(_FOLLOW_UP_PATTERN.fullmatch(name)), build_natural_sort_key(name))
    ):
        cells = tables.cells.get((directory.name, name), {})
        time_cells = {
            key: subject_cells.get(time_columns[key], "") for key in _SUBJECT_TIME_COLUMNS if key in time_columns
        }
        time_cells |= {key: cells[column] for key, column in time_columns.items() if column in cells}
        if name and is_missing(time_cells.get("scan_date", "")) and (day := _read_session_date(directory / name)):
            time_cells["scan_date"] = day.isoformat()
        sessions.append(_Session(name, cells, time_cells))
    return sessions


def _find_baseline_date(sessions: list[_Session], t1_sessions: list[_Session]) -> str:
    """Find the date at which the subject's age holds: the earliest one if the first session is dated, else ""."""
    dates = list_date_interpretations([session.scan_date for session in sessions])[0]
    t1_dates = [dates[session.scan_date] for session in t1_sessions if session.scan_date in dates]
    if not t1_dates or sessions[0].scan_date not in dates:
        return ""
    max_gap_days = _MAX_BASELINE_GAP_YEARS * DAYS_PER_YEAR
    return min(
        (text for text, day in dates.items() if (min(t1_dates) - day).days < max_gap_days), key=dates.__getitem__
    )


def _inherit_age(age: str, session: _Session, sessions: list[_Session], t1_sessions: list[_Session]) -> _Cells:
    """Return the cells that apply the subject-level `age` to `session`: `age`, or time cells, or none if it cannot."""
    first = t1_sessions[0]
    if session.has_time and (baseline_date := _find_baseline_date(sessions, t1_sessions)):
        return {"baseline_age": age, "baseline_date": baseline_date}
    if session.has_interval:
        return {"baseline_age": age}
    if first is not sessions[0] and _FOLLOW_UP_PATTERN.fullmatch(first.name):
        return {}
    if session.has_time and first.has_time and len(t1_sessions) > 1:
        return {"baseline_age": age}
    has_any_time = any(other.has_time for other in t1_sessions)
    is_follow_up = "age" in session.cells or _FOLLOW_UP_PATTERN.fullmatch(session.name) or has_any_time
    # Sessions that nothing distinguishes are treated as scans of one visit.
    return {"age": age} if session is first or not is_follow_up else {}


def read_bids(tree: FileTree, options: TableOptions) -> ScanListing:
    """List one T1w scan for each session of a BIDS directory."""
    tables = _BidsTables(tree.root, options)
    runs = _find_runs(tree)
    require(runs, f"{tree.root} has no sub-*/[ses-*/]anat/*_T1w.nii[.gz]. Download the anatomical scans.")
    listing = ScanListing(tree.root, notes=["Read as BIDS."])
    time_columns = find_time_columns(sorted(tables.columns))
    # --default_diagnosis must not fill a blank in a column that exists.
    default_cells = dict.fromkeys(tables.columns & {"diagnosis"}, "")
    session_names = group_by_key(tables.cells)
    for subject, runs_by_session in runs.items():
        names = [*runs_by_session, *filter(None, session_names.get(subject, ()))]
        sessions = _list_sessions(tree.root / subject, names, tables, time_columns)
        t1_sessions = [session for session in sessions if session.name in runs_by_session]
        subject_cells = tables.cells.get((subject, ""), {})
        for session in t1_sessions:
            scan = select_run(listing, subject, runs_by_session[session.name])
            reason = tables.find_exclusion_reason(subject, session.name)
            cells = default_cells | subject_cells | session.cells | {"subject": subject, "session": session.name}
            time_cells = dict(session.time_cells)
            if (try_parse_years(subject_cells.get("age", "")) or 0) > 0 and is_missing(session.cells.get("age", "")):
                age_cells = _inherit_age(subject_cells["age"], session, sessions, t1_sessions)
                reason = reason or ("" if age_cells else _NO_AGE_REASON)
                cells["age"] = age_cells.pop("age", "")
                time_cells |= age_cells
            if is_missing(cells.get("field_strength", "")):
                cells["field_strength"] = str(_read_field_strength(tree, scan) or "")
            if reason:
                listing.add_exclusion(subject, scan, reason)
            else:
                listing.add_scan(scan, cells, time_cells)
    for subject in session_names:
        if subject not in runs:
            listing.add_exclusion(subject, tree.root / subject, "There is no T1w scan of this person.")
    return derive_ages(listing)
