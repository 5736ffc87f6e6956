"""Collecting each ADNI subject's T1 series, and selecting one for each visit."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from data_tools.cohort.adni import images
from data_tools.cohort.adni.images import FAILING_GRADE, GradientCorrection, ImageMetadata, QcResult
from data_tools.cohort.dates import parse_dates
from data_tools.cohort.downloads import StudyRow, StudyTable, StudyTables, get_text, has_dicom_suffix
from data_tools.cohort.headers import read_scan_header
from data_tools.cohort.listing import ScanListing
from data_tools.cohort.values import try_parse_field_strength
from data_tools.errors import require

COLLECTION_COLUMNS = ("imagedataid", "subject", "acqdate", "description")
_SCAN_DATE_COLUMN = "acqdate|scandate|mridate|examdate"
# Longer than the weeks between a 1.5 T screening scan and its 3 T counterpart, shorter than the 3-month follow-up.
_MAX_VISIT_DAYS = 60
_COLLECTION_TESLA_PATTERN = re.compile(r"[_ ](1\.5|3)T(?![A-Za-z0-9])")
_PROCESSING_STEP_PATTERN = re.compile(r"gradwarp|b1.correction|n3|scaled", re.I)
_REPEAT_PATTERN = re.compile(r"repe|rpt|mpr-r", re.I)
_PARALLEL_IMAGING_PATTERN = re.compile(r"accel|grappa|sens|asset|[ _]p2(?!\d)", re.I)
_COMPRESSED_SENSING_PATTERN = re.compile(r"^(cs|hs)[ _]", re.I)
_UNCORRECTED_REASON = (
    "It has no gradient correction, unlike this person's other visits, and the distortion would pass for atrophy. "
    "Download its corrected copy."
)


@dataclass(frozen=True)
class Series:
    """One T1 image. `time_of_day` is from its directory's name, and `row` from the table that lists it."""

    subject: str
    path: Path
    image_id: int | None
    description: str
    scan_date: date
    time_of_day: str
    field_strength: float | None
    gradient_correction: GradientCorrection
    qc_result: QcResult | None
    row: StudyRow

    @property
    def session(self) -> str:
        """The image id if there is one, because visit codes repeat and a date would identify the subject."""
        return get_text(self.row, "viscode2|viscode") if self.image_id is None else f"I{self.image_id}"


@dataclass(frozen=True)
class _TableEntry:
    """An image's row, its parsed date, and the name of the table's file."""

    row: StudyRow
    scan_date: date | None
    file_name: str


def _read_collections(tables: StudyTables) -> dict[int | str, _TableEntry]:
    """Merge the rows of all image collections, by image id or, if that is not a number, by its text."""
    entries: dict[int | str, _TableEntry] = {}
    for table in tables.find_tables(*COLLECTION_COLUMNS):
        dates = parse_dates({row["acqdate"] for row in table.rows}, table.sheet.path, prefer_month_first=True)
        for row in table.rows:
            key = images.try_parse_id(row["imagedataid"]) or row["imagedataid"]
            entries.setdefault(key, _TableEntry(row, dates.get(row["acqdate"]), table.sheet.path.name))
    return entries


def _resolve_scan_date(table_date: date | None, path_date: date | None) -> date | None:
    """Return `table_date`, unless `path_date` shows that a spreadsheet swapped its day and month."""
    if table_date and path_date and (table_date.year, table_date.day, table_date.month) == path_date.timetuple()[:3]:
        return path_date
    return table_date or path_date


def _get_scan_path(file: Path) -> Path:
    return file.parent if has_dicom_suffix(file.name) else file


class SeriesCollector:
    """Collects the usable series in `series_by_subject`, and excludes every other image from `listing`."""

    def __init__(self, tables: StudyTables, metadata: ImageMetadata) -> None:
        self.tables = tables
        self.metadata = metadata
        self.listing = ScanListing(tables.directory)
        self.series_by_subject: dict[str, list[Series]] = defaultdict(list)

    def _add_image(self, subject: str, file: Path, entry: _TableEntry) -> None:
        """Add a scan, or the series of one DICOM `file`. A row with no description is of a scan that the user chose."""
        scan = _get_scan_path(file)
        row = entry.row
        path_date, time_of_day = images.find_timestamp(scan)
        scan_date = _resolve_scan_date(entry.scan_date, path_date)
        description = row.get("description", "")
        is_mri = row.get("modality", "MRI") == "MRI"
        reason = images.find_exclusion_reason(description) if is_mri else "It is not a T1 MRI."
        if not reason:
            header = read_scan_header(scan)
            reason = images.find_exclusion_reason(description, header.image_type)
        if reason or scan_date is None:
            reason = reason or f"Its date, {get_text(row, _SCAN_DATE_COLUMN)!r}, is not a date."
            self.listing.add_exclusion(subject, scan, reason)
            return
        image_id = images.try_parse_id(row.get("imagedataid", "")) or images.find_image_id(file)
        match = _COLLECTION_TESLA_PATTERN.search(entry.file_name)
        collection_tesla = try_parse_field_strength(match[1]) if match else None
        series_qc_result = self.metadata.series_qc_results.get(images.find_series_id(file))
        series = Series(
            subject=subject,
            path=scan,
            image_id=image_id,
            description=description,
            scan_date=scan_date,
            time_of_day=time_of_day,
            field_strength=header.field_strength or self.metadata.field_strengths.get(image_id) or collection_tesla,
            gradient_correction=images.classify_gradient_correction(description or scan.name, header.image_type),
            qc_result=self.metadata.image_qc_results.get(image_id) or series_qc_result,
            row=row,
        )
        self.series_by_subject[subject].append(series)

    def add_download(self, files_by_image_id: Mapping[int, Path]) -> None:
        """Add the images of a download, by the rows of its image collections."""
        description = "the CSV of its ADNI image collection (Image Data ID, Subject, Acq Date)"
        require(self.tables.find_tables(*COLLECTION_COLUMNS), self.tables.format_missing_table_error(description))
        entries = _read_collections(self.tables)
        for image_id, entry in entries.items():
            if isinstance(image_id, int) and (file := files_by_image_id.get(image_id)):
                self._add_image(entry.row["subject"], file, entry)
            else:
                reason = "It is in the collection, but not in the download."
                self.listing.add_exclusion(entry.row["subject"], entry.row["imagedataid"], reason)
        for image_id, file in files_by_image_id.items():
            if image_id not in entries:
                subject = images.SUBJECT_PATTERN.findall(str(file))[-1]
                self.listing.add_exclusion(subject, _get_scan_path(file), "It is in no image collection CSV.")

    def add_table(self, table: StudyTable, rows_by_scan: Mapping[Path, StudyRow]) -> None:
        """Add the scans whose paths the user added to `table`, which is an image collection or a table of visits."""
        entries = _read_collections(self.tables)
        cells = {row.get(name, "") for row in table.rows for name in (*_SCAN_DATE_COLUMN.split("|"), "examdatebl")}
        dates = parse_dates(cells, table.sheet.path, prefer_month_first="acqdate" in table.rows[0])
        for scan, row in rows_by_scan.items():
            image_id = images.try_parse_id(row.get("imagedataid", "")) or images.find_image_id(scan)
            # EXAMDATE is the date of the clinical visit, which may be weeks from the scan.
            scan_date = images.find_timestamp(scan)[0] or dates.get(get_text(row, _SCAN_DATE_COLUMN))
            entry = _TableEntry(row, scan_date, table.sheet.path.name)
            self._add_image(
                get_text(row, "ptid|subject|rid"), scan, entries.get(image_id, entry) if image_id else entry
            )


def _group_into_visits(all_series: list[Series]) -> list[list[Series]]:
    visits: list[list[Series]] = []
    for series in sorted(all_series, key=lambda series: series.scan_date):
        if not visits or (series.scan_date - visits[-1][0].scan_date).days > _MAX_VISIT_DAYS:
            visits.append([])
        visits[-1].append(series)
    return visits


def _fill_missing_metadata(series: Series, visit: list[Series]) -> Series:
    """Take a missing field strength from the series of the same day, and a missing QC result from the nearest copy."""
    same_day = [other for other in visit if other.scan_date == series.scan_date]
    field_strengths = {other.field_strength for other in same_day if other.field_strength}
    copies = [
        other
        for other in same_day
        if other.qc_result
        and other.description != series.description
        and images.normalise_description(other.description) == images.normalise_description(series.description)
    ]

    def compute_distance(other: Series) -> tuple[bool, int]:
        return other.time_of_day != series.time_of_day, abs((other.image_id or 0) - (series.image_id or 0))

    return replace(
        series,
        field_strength=series.field_strength or (field_strengths.pop() if len(field_strengths) == 1 else None),
        qc_result=series.qc_result or (min(copies, key=compute_distance).qc_result if copies else None),
    )


def _has_failed_qc(series: Series) -> bool:
    return series.qc_result is not None and series.qc_result.grade == FAILING_GRADE


def _rank_series(series: Series, visit_counts: Counter[float | None]) -> tuple[object, ...]:
    """Build a sort key, lowest first, in which consistency between a subject's visits precedes image quality.

    `visit_counts` is the subject's number of visits at each field strength.
    """
    qc_result = series.qc_result or QcResult()
    step_count = len(_PROCESSING_STEP_PATTERN.findall(series.description))
    uses_compressed_sensing = bool(_COMPRESSED_SENSING_PATTERN.search(series.description))
    return (
        series.gradient_correction == GradientCorrection.UNCORRECTED,
        -visit_counts[series.field_strength],
        -(series.field_strength or 0),
        series.gradient_correction,
        not step_count,
        2 if uses_compressed_sensing else bool(_PARALLEL_IMAGING_PATTERN.search(series.description)),
        not qc_result.is_selected,
        qc_result.grade or FAILING_GRADE,
        series.scan_date,
        -step_count,
        bool(_REPEAT_PATTERN.search(series.description)),
        series.image_id or 0,
    )


def _has_correction_mismatch(series: Series, selection: list[Series]) -> bool:
    """Return whether `series` is uncorrected, and would be paired with a series of `selection` that is not."""
    return series.gradient_correction == GradientCorrection.UNCORRECTED and any(
        other.gradient_correction != series.gradient_correction
        for other in selection
        if other.field_strength == series.field_strength or None in (other.field_strength, series.field_strength)
    )


def select_series(all_series: list[Series], listing: ScanListing) -> list[Series]:
    """Select one of a subject's series for each visit, earliest first, and exclude the others from `listing`."""
    visits = []
    for group in _group_into_visits(all_series):
        visit = [_fill_missing_metadata(series, group) for series in group]
        for series in filter(_has_failed_qc, visit):
            listing.add_exclusion(series.subject, series.path, "ADNI's quality control found it unusable.")
        if candidates := [series for series in visit if not _has_failed_qc(series)]:
            visits.append(candidates)
    visit_counts: Counter[float | None] = Counter(
        tesla for visit in visits for tesla in {series.field_strength for series in visit} if tesla
    )
    selection = []
    for visit in visits:
        best, *others = sorted(visit, key=lambda series: _rank_series(series, visit_counts))
        name = f"{best.session} ({best.description})" if best.description else best.session or best.path.name
        for series in others:
            listing.add_exclusion(series.subject, series.path, f"{name} was chosen for this visit instead.")
        selection.append(best)
    consistent_series = []
    for series in selection:
        if _has_correction_mismatch(series, selection):
            listing.add_exclusion(series.subject, series.path, _UNCORRECTED_REASON)
        else:
            consistent_series.append(series)
    return consistent_series
