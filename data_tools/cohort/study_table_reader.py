"""The reader of one of ADNI's or OASIS's own tables to which the user has added a `path` column."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from data_tools.cohort import oasis
from data_tools.cohort.adni.images import SUBJECT_PATTERN
from data_tools.cohort.adni.reader import VISIT_COLUMNS, read_adni_table
from data_tools.cohort.adni.series import COLLECTION_COLUMNS
from data_tools.cohort.columns import COLUMN_ALIASES, find_time_columns, match_columns
from data_tools.cohort.downloads import StudyRow, StudyTable, StudyTables, get_number, get_text, has_columns
from data_tools.cohort.listing import ScanListing, ScanRow, group_by_key, resolve_cell_path
from data_tools.cohort.options import TableOptions
from data_tools.cohort.spreadsheet import Sheet
from data_tools.cohort.table_reader import extract_cohort_cells, is_annotation_row
from data_tools.cohort.values import is_missing, normalise_name
from data_tools.errors import DaniError, require

# The standard columns that the user may add. The study's reader gives the others.
_USER_COLUMNS = ("split", "labels", "target_age", "field_strength")
# Study columns that the cohort's replace. As covariates, they would make the saved table be detected as the study's.
_REPLACED_COLUMNS = ("rid", "dxbl", "dxcurren", "dxchange", "ptgender", "pteducat", "imagedataid", "mriid", "mf",
                     "educ", "delay", "oasisid", "cdrtot", "originalageatvisit",
                     *oasis.OASIS3_LABEL_COLUMN.split("|"))  # fmt: skip
# The studies' own columns. Naming them in --columns does not disable the study's reader.
_STUDY_ALIASES = {"subject": ("ptid", "subject", "subjectid", "oasisid"), "age": ("age",), "diagnosis": ("dx",)}


def _has_baseline_ages(rows: list[StudyRow]) -> bool:
    """Return whether AGE is as in ADNIMERGE: one value for each subject, with a column that dates the baseline."""
    ages = {(get_text(row, "ptid|rid"), get_number(row, "age")) for row in rows if get_text(row, "age")}
    has_baseline = has_columns(rows[0], "age", "examdatebl|yearsbl|monthbl|dxbl")
    return has_baseline and len(ages) == len({subject for subject, _ in ages})


def _detect_study(rows: list[StudyRow]) -> str | None:
    """Name the study of a table. Returns None for a plain table, or if the user has added ages or diagnoses."""
    names = rows[0].keys()
    has_user_diagnosis = any(re.match(r"[A-Za-z]", get_text(row, "diagnosis")) for row in rows)
    if has_columns(names, "ageatscan|scanage|ageatmri|ageyears") or (has_user_diagnosis and "age" in names):
        return None
    if has_columns(names, *VISIT_COLUMNS):
        is_dxsum = "age" not in names and has_columns(names, "phase|viscode2|dxcurren|dxchange")
        return "ADNI" if is_dxsum or _has_baseline_ages(rows) else None
    if has_user_diagnosis or "dx" in names:
        return None
    if has_columns(names, *COLLECTION_COLUMNS) and any(SUBJECT_PATTERN.fullmatch(row["subject"]) for row in rows):
        return "ADNI"
    if has_columns(names, "subjectid", "mrdelay", "age", "cdr"):
        return "OASIS-2"
    has_oasis1_columns = has_columns(names, *oasis.OASIS1_COLUMNS)
    if has_oasis1_columns and any(re.fullmatch(oasis.OASIS1_SESSION_PATTERN, row["id"]) for row in rows):
        return "OASIS-1"
    labels = (get_text(row, oasis.OASIS3_LABEL_COLUMN) for row in rows)
    return "OASIS-3" if any(re.fullmatch(oasis.OASIS3_LABEL_PATTERN, label) for label in labels) else None


def _get_oasis_session(study: str, scan: Path, row: StudyRow) -> tuple[str, str]:
    """Return the (subject, session) of a row."""
    if study == "OASIS-1":
        return row["id"].rpartition("_")[0], row["id"]
    if study == "OASIS-2":
        return row["subjectid"], row["mriid"]
    # The scan's file name takes precedence, because a clinical row's label has the day of the assessment.
    text = f"{scan.as_posix()} {get_text(row, oasis.OASIS3_LABEL_COLUMN)}"
    if match := re.search(oasis.OASIS3_FILE_PATTERN, scan.name) or re.search(oasis.OASIS3_LABEL_PATTERN, text):
        return match["subject"], match["session"]
    raise DaniError(f"The row of {scan} has no session label, such as OAS30001_MR_d0129. Add it.")


def _run_study_reader(
    study: str, table: StudyTable, rows_by_scan: Mapping[Path, StudyRow], options: TableOptions
) -> ScanListing:
    directory = table.sheet.path.parent
    tables = StudyTables(directory, sorted(directory.iterdir()), table)
    if study == "ADNI":
        return read_adni_table(table, rows_by_scan, tables, options)
    for row in table.rows if study == "OASIS-2" else ():
        row["mriid"] = get_text(row, "mriid") or f"day {row['mrdelay']}"
    runs = group_by_key((_get_oasis_session(study, scan, row), scan) for scan, row in rows_by_scan.items())
    return oasis.READERS[study](runs, tables, options)


def _list_user_columns(columns: dict[str, str]) -> list[str]:
    """List the cohort `columns` that are copied from the table, and not given by the study's reader."""
    study_columns = {*COLUMN_ALIASES, *find_time_columns(columns).values()} - set(_USER_COLUMNS)
    if columns.get("field_strength") == "fldstreng":  # ADNIMERGE's column is of the scan that ADNI analysed.
        study_columns.add("field_strength")
    return [name for name in columns if name not in study_columns and normalise_name(name) not in _REPLACED_COLUMNS]


def _resolve_scans(rows: Mapping[int, dict[str, str]], listing: ScanListing) -> dict[Path, int]:
    """Map each scan to its row number. A blank path is no error, because a study has many visits without a scan."""
    row_numbers: dict[Path, int] = {}
    resolve = cache(Path.resolve)
    for number, row in rows.items():
        if is_missing(row["path"]):
            listing.add_exclusion(get_text(row, "subject|rid|oasisid"), f"row {number}", "It has no path.")
            continue
        try:
            scan = resolve_cell_path(row["path"], listing.directory, resolve)
            first_number = row_numbers.setdefault(scan, number)
            require(
                first_number == number, f"The scan {scan} is listed twice, also on row {first_number}. Keep one row."
            )
        except DaniError as error:
            listing.rows.append(ScanRow(f"row {number}", row, str(error)))
    return row_numbers


def read_study_table(sheet: Sheet, options: TableOptions) -> ScanListing | None:
    """List the scans of a study's table as for its download, using the study's other tables in the same directory.

    Returns None for any other table, and if `--columns` names another subject, age or diagnosis than the study's.
    """
    column_map = options.parse_column_map()
    columns = match_columns(sheet.names, column_map)
    is_overridden = any(
        normalise_name(column_map[column]) not in names
        for column, names in _STUDY_ALIASES.items()
        if column in column_map
    )
    if "path" not in columns or is_overridden:
        return None
    table = StudyTable.from_sheet(sheet)
    study = _detect_study(table.rows) if table.rows else None
    if study is None:
        return None
    sheet.validate_rows()
    study_rows = dict(zip(sheet.rows, table.rows, strict=True))
    rows = {number: row for number, row in extract_cohort_cells(sheet, columns).items() if not is_annotation_row(row)}
    listing = ScanListing(sheet.path.parent, is_download=False)
    row_numbers = _resolve_scans(rows, listing)
    result = _run_study_reader(
        study, table, {scan: study_rows[number] for scan, number in row_numbers.items()}, options
    )
    user_columns = _list_user_columns(columns)
    for row in result.rows:
        number = row_numbers[Path(row.cells["path"])]
        user_cells = {name: rows[number][name] for name in user_columns if not is_missing(rows[number][name])}
        study_cells = {name: text for name, text in row.cells.items() if text}
        if "field_strength" in user_cells:
            study_cells.pop("field_strength", None)
        listing.rows.append(ScanRow(f"row {number}", user_cells | study_cells))
    # A reader also excludes each session without a scan, which `_resolve_scans` has already done.
    listing.exclusions.extend(exclusion for exclusion in result.exclusions if Path(exclusion.source).is_absolute())
    listing.notes.extend(result.notes)
    return listing
