"""The readers of OASIS-1, OASIS-2 and OASIS-3, which time each session in days since the subject's entry."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from data_tools.cohort.cohort import DIAGNOSES
from data_tools.cohort.downloads import (
    T1W_FILE_PATTERN,
    Assessment,
    FileTree,
    StudyRow,
    StudyTables,
    find_diagnosis,
    find_nearest_value,
    get_number,
    get_text,
    select_run,
)
from data_tools.cohort.headers import read_scan_header
from data_tools.cohort.listing import ScanListing, group_by_key
from data_tools.cohort.options import TableOptions
from data_tools.cohort.values import (
    DAYS_PER_YEAR,
    format_age,
    is_missing,
    normalise_name,
    try_parse_days,
    try_parse_field_strength,
)
from data_tools.errors import DaniError, require

# Scan files by (subject, session).
SessionRuns = dict[tuple[str, str], list[Path]]

OASIS1_COLUMNS = ("id", "age", "cdr")
OASIS1_SESSION_PATTERN = r"(?P<session>(?P<subject>OAS1_\d+)_MR\d+)"
# Form D1 (the clinician's diagnosis), form B4 (the CDR), or the ADRC clinical data of earlier releases.
OASIS3_CLINICAL_COLUMNS = (
    "oasisid|subject",
    "oasissessionlabel|adrcadrcclinicaldataid|daystovisit",
    "cdrtot|cdr|normcog",
)
# A session's label, such as OAS30001_MR_d0129, in any of the study's tables.
OASIS3_LABEL_COLUMN = "label|mrid|oasissessionlabel|adrcadrcclinicaldataid"
OASIS3_LABEL_PATTERN = r"(?P<subject>OAS3\d+)_[A-Za-z0-9]+_(?P<session>d\d+)"
OASIS3_FILE_PATTERN = r"sub-(?P<subject>OAS3\d+)_sess?-(?P<session>d\d+)_[^/]*$"

_IMAGE_SUFFIX_PATTERN = r"\.(hdr|nii|nii\.gz)"
# OASIS-1 and OASIS-2 have no MCI group: they diagnose CDR 0.5 as very mild AD (Marcus et al. 2007, 2010).
_DIAGNOSES_BY_CDR: dict[float | None, str] = {0: "CN", 0.5: "AD", 1: "AD", 2: "AD", 3: "AD"}
# OASIS-1 enrolled younger subjects as healthy, and rated few of them.
_OASIS1_MIN_RATED_AGE = 60
# OASIS-2's third group, Converted, developed dementia during the study, and only the CDR says at which visit.
_OASIS2_DIAGNOSES_BY_GROUP = {"nondemented": "CN", "demented": "AD"}
_D1_MCI_FLAGS = ("mciamem", "mciaplus", "mcinon1", "mcinon2")
# Probable and possible AD in version 2 of the Uniform Data Set, and their successor in version 3.
_D1_AD_FLAGS = ("probad", "possad", "alzdis")
# Prefixes of the normalised `dx1`.
_B4_OTHER_DEMENTIA_PATTERN = re.compile(r"dlbd|vasculardem|frontotemporal|dementiapd|nonaddem|addemcannotbeprimary")
_B4_AD_PATTERN = re.compile(r"addem|dat")
_OASIS3_SEX_CODES = {"1": "M", "2": "F"}


def _group_by_session(files: Iterable[Path], pattern: str) -> SessionRuns:
    """Group the `files` whose path contains `pattern` by its named groups `subject` and `session`."""
    matches = ((re.search(pattern, path.as_posix()), path) for path in files)
    return group_by_key(((match["subject"], match["session"]), path) for match, path in matches if match)


def find_oasis1_runs(tree: FileTree) -> SessionRuns:
    """Find each session's raw scans or, failing those, their average. The `t88` images are scaled to an atlas."""
    pattern = rf"{OASIS1_SESSION_PATTERN}[^/]*$"
    averages = _group_by_session(tree.find_files(rf"OAS1_.*_mpr_n\d_anon_sbj_111{_IMAGE_SUFFIX_PATTERN}"), pattern)
    return averages | _group_by_session(tree.find_files(rf"OAS1_.*_mpr-\d+_anon{_IMAGE_SUFFIX_PATTERN}"), pattern)


def find_oasis2_runs(tree: FileTree) -> SessionRuns:
    files = tree.find_files(rf"mpr-\d+.*{_IMAGE_SUFFIX_PATTERN}")
    return _group_by_session(files, r"/(?P<session>(?P<subject>OAS2_\d+)_MR\d+)(/RAW)?/[^/]+$")


def find_oasis3_runs(tree: FileTree) -> SessionRuns:
    return _group_by_session(tree.find_files(T1W_FILE_PATTERN), OASIS3_FILE_PATTERN)


def _build_listing(
    study: str,
    runs: SessionRuns,
    tables: StudyTables,
    build_cells: Callable[[str, str, Path], dict[str, str]],
    expected_sessions: Iterable[tuple[str, str]] = (),
) -> ScanListing:
    """List one run of each session, with `build_cells(subject, session, scan)`, which raises to exclude it."""
    listing = ScanListing(tables.directory, notes=[tables.format_note(study)])
    for (subject, session), paths in runs.items():
        scan = select_run(listing, subject, paths)
        listing.add_or_exclude_scan(subject, session, scan, partial(build_cells, subject, session, scan))
    for subject, session in expected_sessions:
        if (subject, session) not in runs:
            listing.add_exclusion(subject, session, "Its scan is not in the download.")
    return listing


def _build_demographic_cells(row: StudyRow, age: float, diagnosis: str | None, education_column: str) -> dict[str, str]:
    """Build the cells for a row of OASIS-1 or OASIS-2, which used one scanner. `diagnosis` overrides the CDR."""
    diagnosis = diagnosis or _DIAGNOSES_BY_CDR.get(get_number(row, "cdrtot|cdr"))
    if diagnosis is None:
        raise DaniError(f"Its CDR, {row.get('cdr', '')!r}, is not 0, 0.5, 1, 2 or 3.")
    covariate_columns = {"sex": "mf", education_column: "educ", "mmse": "mmse", "cdr": "cdr"}
    covariates = {name: row.get(column, "").replace(",", ".") for name, column in covariate_columns.items()}
    return {"age": format_age(age), "diagnosis": diagnosis, "field_strength": "1.5"} | covariates


def _read_session_file(scan: Path, session: str) -> StudyRow:
    """Read the `NAME: value` lines of the text file that OASIS-1's discs have for each session instead of a table."""
    for directory in scan.parents:
        if (path := directory / f"{session}.txt").is_file():
            lines = (line.partition(":") for line in reversed(path.read_text("ascii", "replace").splitlines()))
            row = {normalise_name(name): value.strip() for name, _, value in lines}
            return row | {"mf": row.get("mf", "")[:1]}
    return {}


def read_oasis1(runs: SessionRuns, tables: StudyTables, options: TableOptions) -> ScanListing:
    """List the scans of OASIS-1: one visit for each subject, and a rescan within weeks for twenty of them."""
    rows = {row["id"]: row for row in tables.find_rows(*OASIS1_COLUMNS)}

    def build_cells(subject: str, session: str, scan: Path) -> dict[str, str]:
        rows[session] = rows.get(session) or _read_session_file(scan, session)
        # A rescan's row omits most values of the first visit's.
        first_row = rows.get(f"{subject}_MR1") or rows[session]
        row = first_row | {name: cell for name, cell in rows[session].items() if not is_missing(cell)}
        age = get_number(first_row, "age")
        if age is None:
            raise DaniError(f"Neither the demographics table nor {session}.txt gives its age.")
        diagnosis = "CN" if age < _OASIS1_MIN_RATED_AGE and is_missing(row.get("cdr", "")) else None
        age += (get_number(row, "delay") or 0) / DAYS_PER_YEAR
        # Education is on a scale from 1 to 5, not in years as in other studies.
        return _build_demographic_cells(row, age, diagnosis, "education_level")

    return _build_listing("OASIS-1", runs, tables, build_cells, [(name.rpartition("_")[0], name) for name in rows])


def read_oasis2(runs: SessionRuns, tables: StudyTables, options: TableOptions) -> ScanListing:
    """List the scans of OASIS-2: two to five visits for each subject."""
    rows = {
        (row["subjectid"], row["mriid"]): row for row in tables.find_rows("subjectid", "mriid", "mrdelay", "age", "cdr")
    }
    description = "OASIS-2's demographics table (Subject ID, MRI ID, MR Delay, Age, CDR)"
    require(rows, tables.format_missing_table_error(description))
    # Ages are in whole years, so only the first is used: the delays then give exact intervals.
    delays_and_ages = group_by_key(
        (subject, (delay, age))
        for (subject, _), row in rows.items()
        if (delay := try_parse_days(row["mrdelay"])) is not None and (age := get_number(row, "age")) is not None
    )

    def build_cells(subject: str, session: str, scan: Path) -> dict[str, str]:
        require((subject, session) in rows, f"{session} has no row in the demographics table.")
        row = rows[subject, session]
        delay = try_parse_days(row["mrdelay"])
        if delay is None or subject not in delays_and_ages:
            raise DaniError("Its age is unknown: Age or MR Delay is missing.")
        first_delay, first_age = min(delays_and_ages[subject])
        diagnosis = _OASIS2_DIAGNOSES_BY_GROUP.get(normalise_name(row.get("group", "")))
        return _build_demographic_cells(row, first_age + (delay - first_delay) / DAYS_PER_YEAR, diagnosis, "education")

    return _build_listing("OASIS-2", runs, tables, build_cells, rows)


@dataclass
class _Oasis3Subject:
    """A subject's clinical data. A diagnosis is one of `DIAGNOSES`, or the name of another condition."""

    entry_age: float | None = None
    sex: str = ""
    d1_diagnoses: list[Assessment] = field(default_factory=list)
    b4_diagnoses: list[Assessment] = field(default_factory=list)


def _parse_form_d1(row: StudyRow) -> str | None:
    """Parse the clinician's diagnosis from the 0/1 flags of form D1. Dementia with no recorded aetiology is AD."""
    if get_number(row, "demented") == 1:
        ad_flags = {get_number(row, name) for name in _D1_AD_FLAGS}
        return "dementia that is not AD" if 0 in ad_flags and 1 not in ad_flags else "AD"
    if get_number(row, "normcog") == 1:
        return "CN"
    if any(get_number(row, name) == 1 for name in _D1_MCI_FLAGS):
        return "MCI"
    return "impairment that is not MCI" if get_number(row, "impnomci") == 1 else None


def _parse_form_b4(row: StudyRow) -> str | None:
    """Parse the primary diagnosis `dx1` or, if that is absent or uncertain, the one that the CDR implies."""
    primary_diagnosis = normalise_name(row.get("dx1", ""))
    if primary_diagnosis == "cognitivelynormal":
        return "CN"
    if _B4_OTHER_DEMENTIA_PATTERN.match(primary_diagnosis):
        return row["dx1"]
    if _B4_AD_PATTERN.match(primary_diagnosis):
        return "AD"
    cdr = get_number(row, "cdrtot|cdr")
    return "MCI" if cdr == 0.5 else _DIAGNOSES_BY_CDR.get(cdr)


def _parse_oasis3_subjects(rows: list[StudyRow]) -> dict[str, _Oasis3Subject]:
    subjects: dict[str, _Oasis3Subject] = defaultdict(_Oasis3Subject)
    for row in rows:
        subject = subjects[get_text(row, "oasisid|subject")]
        day = try_parse_days(row.get("daystovisit", ""))
        if day is None and (match := re.search(r"_d(-?\d+)$", get_text(row, OASIS3_LABEL_COLUMN))):
            day = float(match[1])
        entry_age = get_number(row, "ageatentry")
        if not entry_age and day is not None and (age := get_number(row, "ageatvisit")):
            entry_age = age - day / DAYS_PER_YEAR
        subject.entry_age = subject.entry_age or entry_age
        subject.sex = _OASIS3_SEX_CODES.get(row.get("gender", ""), subject.sex)
        if day is not None and (diagnosis := _parse_form_d1(row)):
            subject.d1_diagnoses.append((day, diagnosis))
        if day is not None and (diagnosis := _parse_form_b4(row)):
            subject.b4_diagnoses.append((day, diagnosis))
    return subjects


def _read_oasis3_field_strengths(tables: StudyTables) -> dict[tuple[str, str], float]:
    """Read the field strength by (subject, session), from `OASIS3_MR_json.csv` or the older list of MR sessions."""
    return {
        (match["subject"], match["session"]): tesla
        for row in tables.find_rows("label|mrid", "magneticfieldstrength|scanner", optional=True)
        if (match := re.fullmatch(OASIS3_LABEL_PATTERN, get_text(row, OASIS3_LABEL_COLUMN)))
        and (tesla := try_parse_field_strength(get_text(row, "magneticfieldstrength|scanner")))
    }


def read_oasis3(runs: SessionRuns, tables: StudyTables, options: TableOptions) -> ScanListing:
    """List the scans of OASIS-3, each with the diagnosis of the nearest clinical visit."""
    demographic_rows = tables.find_rows("oasisid", "ageatentry")
    # The forms are searched separately, or a user's table of one form would hide the other.
    clinical_rows = [
        row for column in ("normcog", "cdrtot|cdr") for row in tables.find_rows(*OASIS3_CLINICAL_COLUMNS[:2], column)
    ]
    require(
        clinical_rows or (demographic_rows and options.default_diagnosis),
        tables.format_missing_table_error(
            "OASIS-3's diagnoses or CDR table (OASIS3_UDSd1_diagnoses.csv, OASIS3_UDSb4_cdr.csv, "
            "or the ADRC clinical data)"
        ),
    )
    subjects = _parse_oasis3_subjects(demographic_rows + clinical_rows)
    field_strengths = _read_oasis3_field_strengths(tables)

    def build_cells(subject_id: str, session: str, scan: Path) -> dict[str, str]:
        subject = subjects[subject_id]
        day = int(session[1:])
        cells = {"sex": subject.sex}
        sources = [subject.d1_diagnoses, subject.b4_diagnoses]
        # With no clinical table, a diagnosis in the demographics table still overrides --default_diagnosis.
        if clinical_rows or any(find_nearest_value(source, day, options.window_days) for source in sources):
            diagnosis = find_diagnosis(sources, day, options.window_days)
            require(diagnosis in DIAGNOSES, f"The study's diagnosis ({diagnosis}) is not one of CN, MCI or AD.")
            cells["diagnosis"] = diagnosis
        if not subject.entry_age:
            raise DaniError("No table gives this person's age. Add OASIS3_demographics.csv.")
        tesla = read_scan_header(scan).field_strength or field_strengths.get((subject_id, session))
        return cells | {"age": format_age(subject.entry_age + day / DAYS_PER_YEAR), "field_strength": str(tesla or "")}

    return _build_listing("OASIS-3", runs, tables, build_cells)


READERS = {"OASIS-1": read_oasis1, "OASIS-2": read_oasis2, "OASIS-3": read_oasis3}
