"""Joining ADNI's selected series to the clinical data of ADNIMERGE, DXSUM, PTDEMOG and APOERES."""

import re
from calendar import month_abbr
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from data_tools.cohort.adni.images import METADATA_FILE_PATTERN, GradientCorrection, read_image_metadata
from data_tools.cohort.adni.series import Series, SeriesCollector, select_series
from data_tools.cohort.dates import BirthDate, convert_to_years, parse_dates
from data_tools.cohort.downloads import (
    Assessment,
    FileTree,
    StudyRow,
    StudyTable,
    StudyTables,
    find_diagnosis,
    find_nearest_value,
    get_number,
    get_text,
)
from data_tools.cohort.listing import ScanListing
from data_tools.cohort.options import TableOptions
from data_tools.cohort.values import (
    DAYS_PER_YEAR,
    format_age,
    format_count,
    is_missing,
    normalise_name,
    try_parse_field_strength,
    try_parse_integer,
    try_parse_number,
)
from data_tools.errors import DaniError, require

_DIAGNOSIS_CODES: dict[float | None, str] = {1: "CN", 2: "MCI", 3: "AD"}
# DXCHANGE codes stable (1-3), converted (4-6) and reverted (7-9). Each maps to the resulting diagnosis.
_DXCHANGE_CODES = _DIAGNOSIS_CODES | {4: "MCI", 5: "AD", 6: "AD", 7: "CN", 8: "MCI", 9: "CN"}
_DXSUM_CODES = {"diagnosis": _DIAGNOSIS_CODES, "dxcurren": _DIAGNOSIS_CODES, "dxchange": _DXCHANGE_CODES}
VISIT_COLUMNS = ("rid|ptid", "examdate", "|".join(["dx", *_DXSUM_CODES]))
_SEX_CODES = {"1": "M", "male": "M", "m": "M", "2": "F", "female": "F", "f": "F"}
_MONTH_NUMBERS = {name.lower(): number for number, name in enumerate(month_abbr) if name}


@dataclass
class _Subject:
    """A subject's clinical data. Days are date ordinals.

    Attributes:
        baseline: The day of the baseline visit, and ADNIMERGE's age on it.
        field_strengths: The field strength of the scan that ADNI analysed at each visit.
    """

    baseline: tuple[float, float] | None = None
    birth_date: BirthDate | None = None
    enrolment_diagnosis: str = ""
    covariates: dict[str, str] = field(default_factory=dict)
    diagnoses: list[Assessment] = field(default_factory=list)
    field_strengths: list[Assessment] = field(default_factory=list)


def _parse_roster_id(text: str) -> int | None:
    """Parse an RID, or the RID at the end of a PTID. Some tables have only the RID."""
    return try_parse_integer(text.rpartition("_")[2])


def _parse_visit_diagnosis(row: StudyRow) -> str:
    if not is_missing(row.get("dx", "")) and try_parse_number(row["dx"]) is None:
        return row["dx"].rpartition(" to ")[2]  # Early releases write "MCI to Dementia".
    for column, codes in _DXSUM_CODES.items():
        text = row.get(column, "")
        if normalise_name(text) in ("cn", "nl", "smc", "mci", "ad", "dementia"):
            return text
        if diagnosis := codes.get(try_parse_number(text)):
            return diagnosis
    return ""


def _extract_integers(text: str) -> list[int]:
    """Extract the integers in a cell such as `3/4`, even if a spreadsheet converted it to the date `4-Mar`."""
    tokens = re.findall(r"\d+|[a-z]+", re.sub(r" \d\d:.*", "", text.lower()))
    return [_MONTH_NUMBERS.get(token) or int(token) for token in tokens if token.isdigit() or token in _MONTH_NUMBERS]


def _parse_apoe4_count(row: StudyRow) -> str:
    """Parse the number of APOE ε4 alleles, or "" if it is unknown."""
    if (count := get_number(row, "apoe4")) in (0, 1, 2):
        return f"{count:g}"
    genotype = row.get("genotype") or f"{get_number(row, 'apgen1') or 0:g}/{get_number(row, 'apgen2') or 0:g}"
    alleles = [number for number in _extract_integers(re.sub(r"^(\d)(\d)$", r"\1/\2", genotype)) if number in (2, 3, 4)]
    return str(alleles.count(4)) if len(alleles) == 2 else ""


def _parse_birth_date(row: StudyRow) -> BirthDate | None:
    """Parse PTDOB (`04/1931`), PTDOBYY (`1931` or `1931-01-01`) and PTDOBMM. ADNI withholds the day."""
    parts = _extract_integers(row.get("ptdob", ""))
    year = next((part for part in _extract_integers(row.get("ptdobyy", "")) + parts if 1800 < part < 2100), None)
    # A spreadsheet converts PTDOB to the first day of that month, in its locale's order.
    month = get_number(row, "ptdobmm") or max((part for part in parts if part <= 12), default=0)
    return BirthDate.from_partial_date(year, int(month)) if year else None


def _update_demographics(subject: _Subject, row: StudyRow) -> None:
    """Fill the values that `subject` lacks from `row`. ADNI writes -1 and -4 for a missing number."""
    education = get_number(row, "pteducat")
    covariates = {
        "sex": _SEX_CODES.get(row.get("ptgender", "").lower().removesuffix(".0"), ""),
        "education": f"{education:g}" if education is not None and education >= 0 else "",
        "apoe4": _parse_apoe4_count(row),
    }
    subject.covariates = {name: text for name, text in covariates.items() if text} | subject.covariates
    subject.birth_date = subject.birth_date or _parse_birth_date(row)


def _parse_baseline(row: StudyRow, day: int, days_by_cell: dict[str, int]) -> tuple[float, float] | None:
    """Return the baseline's day and AGE, if the row of the visit on `day` gives both."""
    years = 0 if row.get("viscode") == "bl" else get_number(row, "yearsbl")
    if years is None and (months := get_number(row, "monthbl")) is not None:
        years = months / 12
    baseline_day = days_by_cell.get(row.get("examdatebl", ""), None if years is None else day - years * DAYS_PER_YEAR)
    age = get_number(row, "age")
    return (baseline_day, age) if baseline_day and age else None


def _read_subjects(tables: StudyTables) -> dict[int | None, _Subject]:
    """Read the clinical data by roster id. An id that is in no table gives an empty `_Subject`."""
    subjects: dict[int | None, _Subject] = defaultdict(_Subject)
    for table in tables.find_tables(*VISIT_COLUMNS):
        cells = {row.get(name, "") for row in table.rows for name in ("examdate", "examdatebl")}
        days = {text: day.toordinal() for text, day in parse_dates(cells, table.sheet.path).items()}
        dated_rows = [row for row in table.rows if row["examdate"] in days]
        for row in sorted(dated_rows, key=lambda row: days[row["examdate"]]):
            subject = subjects[_parse_roster_id(get_text(row, "ptid|rid"))]
            day = days[row["examdate"]]
            if diagnosis := _parse_visit_diagnosis(row):
                subject.diagnoses.append((day, diagnosis))
            if tesla := try_parse_field_strength(row.get("fldstreng", "")):
                subject.field_strengths.append((day, str(tesla)))
            if "dxbl" in row or "dx" in row:
                _update_demographics(subject, row)
                subject.enrolment_diagnosis = subject.enrolment_diagnosis or get_text(row, "dxbl")
                subject.baseline = subject.baseline or _parse_baseline(row, day, days)
    for selector in ("ptdob|ptdobyy", "genotype|apgen1"):
        for row in tables.find_rows("rid|ptid", selector, optional=True):
            _update_demographics(subjects[_parse_roster_id(get_text(row, "ptid|rid"))], row)
    # Rows without an id must not be joined to scans without one.
    subjects.pop(None, None)
    return subjects


def _estimate_birth_time(subject: _Subject, all_series: list[Series]) -> float | None:
    """Estimate the birth date, as an ordinal in years, from the most precise source."""
    if subject.baseline:
        day, age = subject.baseline
        return day / DAYS_PER_YEAR - age
    if subject.birth_date and subject.birth_date.max_error_years < 1 / 2:
        return subject.birth_date.ordinal_years
    # An image collection's ages are in whole years, so only the first is used.
    for series in sorted(all_series, key=lambda series: series.scan_date):
        if "acqdate" in series.row and (collection_age := get_number(series.row, "age")):
            return convert_to_years(series.scan_date) - collection_age
    return subject.birth_date.ordinal_years if subject.birth_date else None


def _build_cells(
    series: Series, subject: _Subject, birth_time: float | None, has_diagnoses: bool, window_days: int
) -> dict[str, str]:
    """Build the cohort cells of `series`. Raises `DaniError` if it has no diagnosis or no age."""
    day = series.scan_date.toordinal()
    cells = {
        "field_strength": str(
            series.field_strength or find_nearest_value(subject.field_strengths, day, window_days) or ""
        ),
        "sex": series.row.get("sex") or subject.covariates.get("sex", ""),
        "education": subject.covariates.get("education", ""),
        "apoe4": subject.covariates.get("apoe4", ""),
    }
    if has_diagnoses:
        diagnosis = find_diagnosis([subject.diagnoses], day, window_days)
        # ADNI records SMC only as a group at enrolment, never as a visit's diagnosis.
        group = subject.enrolment_diagnosis or series.row.get("group", "")
        is_smc = normalise_name(diagnosis) in ("cn", "nl") and normalise_name(group) == "smc"
        cells["diagnosis"] = "SMC" if is_smc else diagnosis
    if birth_time is None:
        raise DaniError("No table gives this person's age. Add PTDEMOG or ADNIMERGE.")
    return cells | {"age": format_age(convert_to_years(series.scan_date) - birth_time)}


def _complete_listing(collector: SeriesCollector, options: TableOptions) -> ScanListing:
    """Add one series for each visit to the collector's listing, with its age and diagnosis."""
    listing, tables = collector.listing, collector.tables
    subjects = _read_subjects(tables)
    has_diagnoses = bool(tables.find_tables(*VISIT_COLUMNS))
    description = "ADNIMERGE or DXSUM, which diagnose each visit (the collection's Group is from enrolment)"
    require(has_diagnoses or options.default_diagnosis, tables.format_missing_table_error(description))
    mixed_correction_count = 0
    for subject_id, all_series in sorted(collector.series_by_subject.items()):
        subject = subjects[_parse_roster_id(subject_id)]
        birth_time = _estimate_birth_time(subject, all_series)
        selection = select_series(all_series, listing)
        protocols = {
            (series.field_strength, series.gradient_correction == GradientCorrection.CORRECTED) for series in selection
        }
        mixed_correction_count += len(protocols) > len({series.field_strength for series in selection})
        for series in selection:
            build_cells = partial(_build_cells, series, subject, birth_time, has_diagnoses, options.window_days)
            listing.add_or_exclude_scan(subject_id, series.session, series.path, build_cells)
    listing.notes.append(tables.format_note("ADNI"))
    if not (collector.metadata.image_qc_results or collector.metadata.series_qc_results):
        listing.notes.append("No MRI quality table was found. Add ADNI's, so that failed scans are left out.")
    if mixed_correction_count:
        listing.notes.append(
            f"For {format_count(mixed_correction_count, 'person', 'people')}, only some visits say that they are "
            "gradient-corrected. If ADNI has GradWarp or DIS3D copies of the others, download those."
        )
    return listing


def read_adni_download(
    tree: FileTree, files_by_image_id: Mapping[int, Path], tables: StudyTables, options: TableOptions
) -> ScanListing:
    """List one scan for each visit of an ADNI download."""
    collector = SeriesCollector(tables, read_image_metadata(tables, tree.find_files(METADATA_FILE_PATTERN)))
    collector.add_download(files_by_image_id)
    return _complete_listing(collector, options)


def read_adni_table(
    table: StudyTable, rows_by_scan: Mapping[Path, StudyRow], tables: StudyTables, options: TableOptions
) -> ScanListing:
    """List one scan for each visit of ADNIMERGE, DXSUM or an image collection to which the user added paths."""
    metadata_files = (path for path in tables.directory.iterdir() if re.fullmatch(METADATA_FILE_PATTERN, path.name))
    collector = SeriesCollector(tables, read_image_metadata(tables, metadata_files))
    collector.add_table(table, rows_by_scan)
    return _complete_listing(collector, options)
