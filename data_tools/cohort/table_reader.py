"""The reader of a user's own cohort table, which has one row for each scan."""

from collections.abc import Collection
from contextlib import suppress

from data_tools.cohort.ages import derive_ages
from data_tools.cohort.columns import (
    COLUMN_ALIASES,
    COLUMNS_BY_SYNONYM,
    REQUIRED_COLUMNS,
    find_time_columns,
    has_age_source,
    match_columns,
)
from data_tools.cohort.listing import ScanListing, ScanRow, group_by_key
from data_tools.cohort.options import TableOptions
from data_tools.cohort.spreadsheet import Sheet
from data_tools.cohort.values import is_missing, normalise_name, normalise_numbers, parse_diagnosis, try_parse_years
from data_tools.errors import DaniError, require

_MISSING_COLUMN_HINTS = {
    "path": " For a BIDS, ADNI or OASIS download, give its directory instead of one of its tables.",
    "age": " A birth_date and a scan_date serve too, or a baseline_age and days_since_baseline.",
    "diagnosis": " If all subjects have the same diagnosis, state it, as in --default_diagnosis=CN.",
}
_ADNI_INTERVAL_COLUMNS = ("yearsbl", "monthbl", "examdatebl")


def _try_parse_cell(column: str, text: str, diagnosis_codes: dict[str, str]) -> object:
    """Parse a cell of the age or diagnosis `column`. Returns None if it is invalid."""
    with suppress(DaniError):
        return try_parse_years(text) if column == "age" else parse_diagnosis(text, diagnosis_codes)
    return None


def match_unambiguous_columns(sheet: Sheet, options: TableOptions) -> dict[str, str]:
    """Map the cohort's column names to the sheet's. Raises `DaniError` if two age or diagnosis columns differ."""
    column_map, diagnosis_codes = options.parse_column_map(), options.parse_diagnosis_codes()
    synonyms = group_by_key((COLUMNS_BY_SYNONYM.get(normalise_name(name)), name) for name in sheet.names)
    for column, names in synonyms.items():
        if column is None or column in column_map or len(names) == 1:
            continue
        for number, row in sheet.rows.items():
            require(
                len({_try_parse_cell(column, row[name], diagnosis_codes) for name in names} - {None}) <= 1,
                f"The {column} in {sheet.path} is ambiguous: row {number} has "
                f"{' and '.join(f'{name} {row[name]}' for name in names)}. "
                f"Name the column that holds it at the scan, as in --columns={column}={names[-1]}.",
            )
    return match_columns(sheet.names, column_map)


def extract_cohort_cells(sheet: Sheet, columns: dict[str, str]) -> dict[int, dict[str, str]]:
    """Return the sheet's rows under the cohort's column names, with the covariates' numbers normalised."""
    rows = {number: {column: row[name] for column, name in columns.items()} for number, row in sheet.rows.items()}
    for column in columns.keys() - COLUMN_ALIASES.keys():
        numbers = normalise_numbers({row[column] for row in rows.values()}, prefer_decimal_comma=sheet.separator == ";")
        for row in rows.values():
            row[column] = numbers.get(row[column], row[column])
    return rows


def is_annotation_row(cells: dict[str, str]) -> bool:
    """Return whether a row holds totals or units, and no scan."""
    subject = normalise_name(cells.get("subject", ""))
    is_units = not subject and normalise_name(cells.get("age", "")) in ("", "y", "yr", "yrs", "year", "years")
    is_total = subject in ("total", "sum", "mean", "average")
    return is_missing(cells["path"]) and (is_total or (is_units and not normalise_name(cells.get("diagnosis", ""))))


def _validate_columns(sheet: Sheet, columns: Collection[str], options: TableOptions) -> None:
    substitutes = {"age": has_age_source(columns), "diagnosis": options.default_diagnosis}
    missing = [column for column in REQUIRED_COLUMNS if column not in columns and not substitutes.get(column)]
    require(
        not missing,
        f"{sheet.path} has no column for: {', '.join(missing)}. Its columns are: {', '.join(sheet.names)}. "
        f"Add what is missing, or map it with --columns={','.join(f'{column}=NAME' for column in missing)}."
        + "".join(_MISSING_COLUMN_HINTS.get(column, "") for column in missing),
    )


def read_plain_table(sheet: Sheet, options: TableOptions) -> ScanListing:
    """List the scans of a table that follows no study's conventions."""
    columns = match_unambiguous_columns(sheet, options)
    _validate_columns(sheet, columns, options)
    time_columns = find_time_columns(columns)
    listing = ScanListing(sheet.path.parent, is_download=False)
    for number, cells in extract_cohort_cells(sheet, columns).items():
        if not is_annotation_row(cells):
            time_cells = {column: cells[name] for column, name in time_columns.items()}
            listing.rows.append(ScanRow(f"row {number}", cells, sheet.row_errors.get(number, ""), time_cells))
    require(listing.rows, f"{sheet.path} has a header and no rows. Add one row for each scan.")
    used_columns = {column: column for column in COLUMN_ALIASES if column in columns} | time_columns
    if aliases := [
        f"{column} from {columns[name]!r}" for column, name in used_columns.items() if columns[name] != column
    ]:
        listing.notes.append(f"Columns: {', '.join(aliases)}.")
    # An extract of ADNIMERGE keeps its AGE, which is at baseline. A table that dani wrote has each scan's own age.
    is_extract = columns["subject"] != "subject" and columns.get("age") == "age"
    has_adni_intervals = any(normalise_name(column) in _ADNI_INTERVAL_COLUMNS for column in columns)
    return derive_ages(listing, expect_baseline_age=is_extract and has_adni_intervals)
