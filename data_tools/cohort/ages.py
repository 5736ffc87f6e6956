"""Deriving each scan's age from the ages, dates and intervals in its subject's rows.

Atrophy is change per year, so the interval between scans must be exact even if ages are rounded, capped or repeated.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import pairwise

from data_tools.cohort.dates import (
    BirthDate,
    DatesByCell,
    convert_to_years,
    find_ambiguous_date,
    list_date_interpretations,
)
from data_tools.cohort.listing import ScanListing, ScanRow, group_by_key
from data_tools.cohort.values import (
    AGE_DECIMALS,
    DAYS_PER_YEAR,
    format_age,
    format_count,
    is_missing,
    try_parse_days,
    try_parse_number,
    try_parse_years,
)

# For anonymity, BIDS writes every higher age as 89, and many US studies as 90.
AGE_CAPS = (89, 90)
# The rounding error of an age in whole years, and of one with one decimal, plus an allowance for leap days.
_INTEGER_AGE_TOLERANCE = 1.01
_DECIMAL_AGE_TOLERANCE = 0.11
_DATE_COLUMNS = ("scan_date", "birth_date", "baseline_date")
_BASELINE_CODE_PATTERN = re.compile(r"(ses-)?(bl|baseline|sc)", re.IGNORECASE)
_MONTH_CODE_PATTERN = re.compile(r"(?:ses-)?m(\d{2,3})", re.IGNORECASE)
_CONFLICT_HINT = (
    "Correct the one that is wrong. If a column is no scan date or interval, set it aside: --columns=scan_date="
)

_Years = list[float | None]


@dataclass(frozen=True)
class _Timing:
    """The parsed time cells of one row, in years. A value is None if the row does not give it.

    Attributes:
        age: The stated age.
        scan_time: The scan date, as an ordinal.
        baseline_interval: The time from the subject's baseline to the scan.
        nominal_interval: That time according to the visit code, such as 2 for `m24`.
    """

    age: float | None
    scan_time: float | None
    baseline_interval: float | None
    nominal_interval: float | None
    baseline_age: float | None
    birth_date: BirthDate | None

    @property
    def is_capped(self) -> bool:
        """Whether the true age may be higher than `age`."""
        return self.age in AGE_CAPS


def _parse_birth_date(text: str, dates: DatesByCell, scan_date: date | None) -> BirthDate | None:
    if birth_date := dates.get(text):
        # A two-digit year such as 38 is parsed as 2038.
        has_wrong_century = scan_date and birth_date > scan_date and str(birth_date.year) not in text
        return BirthDate(convert_to_years(birth_date) - (100 if has_wrong_century else 0))
    match = re.fullmatch(r"(?:(\d\d?)[/.-])?((?:18|19|20)\d\d)(?:\.0|[/-](\d\d?))?", text)
    return BirthDate.from_partial_date(int(match[2]), int(match[1] or match[3] or 0)) if match else None


def _parse_baseline_interval(time_cells: dict[str, str], dates: DatesByCell, scan_date: date | None) -> float | None:
    if scan_date and (baseline_date := dates.get(time_cells.get("baseline_date", ""))):
        return convert_to_years(scan_date) - convert_to_years(baseline_date)
    if (days := try_parse_days(time_cells.get("days_since_baseline", ""))) is not None:
        return days / DAYS_PER_YEAR
    if (years := try_parse_years(time_cells.get("years_since_baseline", ""))) is not None:
        return years
    months = try_parse_number(time_cells.get("months_since_baseline", ""))
    return None if months is None else months / 12


def _parse_visit_code(session: str) -> float | None:
    if match := _MONTH_CODE_PATTERN.fullmatch(session):
        return int(match[1]) / 12
    return 0.0 if _BASELINE_CODE_PATTERN.fullmatch(session) else None


def _parse_timing(row: ScanRow, dates: DatesByCell) -> _Timing:
    age_text = row.cells.get("age", "")
    is_marked_cap = age_text.endswith("+") and try_parse_number(age_text[:-1]) in AGE_CAPS
    scan_date = dates.get(row.time_cells.get("scan_date", ""))
    return _Timing(
        age=try_parse_years(age_text[:-1] if is_marked_cap else age_text),
        scan_time=convert_to_years(scan_date) if scan_date else None,
        baseline_interval=_parse_baseline_interval(row.time_cells, dates, scan_date),
        nominal_interval=_parse_visit_code(row.cells.get("session", "")),
        baseline_age=try_parse_years(row.time_cells.get("baseline_age", "")),
        birth_date=_parse_birth_date(row.time_cells.get("birth_date", ""), dates, scan_date),
    )


def _list_stated_ages(timings: Sequence[_Timing]) -> list[float]:
    return [timing.age for timing in timings if timing.age is not None]


def _has_constant_age(timings: Sequence[_Timing]) -> bool:
    """Return whether several of a subject's rows state an age, and all state the same one."""
    ages = _list_stated_ages(timings)
    return len(ages) > 1 and len(set(ages)) == 1


def _compute_range(times: _Years) -> float:
    known_times = [time for time in times if time is not None]
    return max(known_times) - min(known_times) if known_times else 0.0


def _select_times(timings: Sequence[_Timing], *, is_baseline_age: bool = False) -> _Years:
    """Return each of a subject's rows' time on one axis: the dates or the intervals, whichever more rows have."""
    axes = [[timing.scan_time for timing in timings], [timing.baseline_interval for timing in timings]]
    # A column that is constant within a subject, such as the date of enrolment, is not the time of a scan.
    if varying_axes := [axis for axis in axes if _compute_range(axis) > 0]:
        return min(varying_axes, key=lambda axis: axis.count(None))
    # Visits are seldom on schedule, so their codes are used only if the stated ages cannot be correct.
    nominal_times = [timing.nominal_interval for timing in timings]
    needs_codes = _has_constant_age(timings) and (is_baseline_age or _compute_range(nominal_times) >= 1)
    return nominal_times if needs_codes and None not in nominal_times else [None] * len(timings)


def _is_baseline_age_column(subjects: Sequence[Sequence[_Timing]], *, is_expected: bool) -> bool:
    """Return whether the age column holds each subject's age at baseline, copied to all their rows."""
    longitudinal_subjects = [timings for timings in subjects if len(_list_stated_ages(timings)) > 1]
    if not all(map(_has_constant_age, longitudinal_subjects)):
        return False
    return is_expected or any(
        _compute_range(_select_times(timings)) > 1 and not timings[0].is_capped for timings in longitudinal_subjects
    )


def _compute_ages_from_baseline(timings: Sequence[_Timing], times: _Years, baseline_age: float) -> _Years:
    """Add the time since baseline to `baseline_age`. A first scan with no stated interval is the baseline."""
    intervals = [
        timing.nominal_interval if timing.baseline_interval is None else timing.baseline_interval for timing in timings
    ]
    indexed_times = [(time, index) for index, time in enumerate(times) if time is not None]
    if not indexed_times:
        return [baseline_age + (years or 0) if years is not None or len(timings) == 1 else None for years in intervals]
    first_time, first_index = min(indexed_times)
    first_age = baseline_age + (intervals[first_index] or 0)
    return [None if time is None else first_age + time - first_time for time in times]


def _compute_ages_from_first_age(timings: Sequence[_Timing], times: _Years) -> _Years:
    """Add the elapsed time to the earliest stated age, preferring one that is not capped."""
    references = [
        (timing.is_capped, time, timing.age)
        for timing, time in zip(timings, times, strict=True)
        if timing.age is not None and time is not None
    ]
    if not references:
        return [None] * len(timings)
    _, first_time, first_age = min(references)
    return [None if time is None else first_age + time - first_time for time in times]


def _compute_ages(timings: Sequence[_Timing], times: _Years, *, is_baseline_age: bool) -> _Years:
    """Compute a subject's ages from the birth date, or else the baseline age, or else the first stated age."""
    if birth_date := next((timing.birth_date for timing in timings if timing.birth_date), None):
        ages = [None if timing.scan_time is None else timing.scan_time - birth_date.ordinal_years for timing in timings]
        if any(ages):
            return ages
    baseline_age = next(filter(None, (timing.age if is_baseline_age else timing.baseline_age for timing in timings)), 0)
    has_scan_age = not is_baseline_age and any(timing.age and not timing.is_capped for timing in timings)
    if baseline_age and not has_scan_age:
        return _compute_ages_from_baseline(timings, times, baseline_age)
    return _compute_ages_from_first_age(timings, times)


def _find_conflict(timings: Sequence[_Timing], times: _Years, ages: _Years, tolerance: float) -> str:
    """Describe how the stated ages contradict `times` or the computed `ages`. Returns "" if they do not."""
    pairs = [(time, timing.age) for timing, time in zip(timings, times, strict=True) if None not in (time, timing.age)]
    for (_, earlier), (_, later) in pairwise(sorted(pairs)):
        if earlier and later and later < earlier:
            return f"The ages are ambiguous: they fall from {earlier:g} to {later:g} as the dates or intervals rise."
    comparisons = [(age, timing) for timing, age in zip(timings, ages, strict=True) if age is not None]
    comparisons.sort(key=lambda pair: pair[0])
    # An age that is copied to every row is correct only for the first.
    for age, timing in comparisons[:1] if _has_constant_age(timings) else comparisons:
        if timing.age and abs(age - timing.age) > tolerance and not (timing.is_capped and age > timing.age):
            return f"The age is ambiguous: it is given as {timing.age:g}, but the dates or intervals make it {age:.1f}."
    return ""


def _replace_age(row: ScanRow, timing: _Timing, age: float | None) -> ScanRow:
    """Put the computed `age` in `row`, or an error if the row has no age at all."""
    is_blank = is_missing(row.cells.get("age", ""))
    if age is None and is_blank and row.time_cells:
        cells = [f"{column} {text!r}" for column, text in row.time_cells.items() if not is_missing(text)]
        detail = f"and none follows from {', '.join(cells)}" if cells else "and so are the dates and intervals"
        return replace(row, error=f"The age is missing, {detail}. Give the age, or dates such as 2011-03-25.")
    # An invalid age such as `18-38` or `-4`, and one that stays at a cap such as `89+`, are left for validation.
    if age is None or round(age, AGE_DECIMALS) == timing.age or not (is_blank or (timing.age or 0) > 0):
        return row
    return replace(row, cells=row.cells | {"age": format_age(age)})


def _derive_subject_ages(rows: Sequence[ScanRow], timings: Sequence[_Timing], is_baseline_age: bool) -> list[ScanRow]:
    times = _select_times(timings, is_baseline_age=is_baseline_age)
    ages = _compute_ages(timings, times, is_baseline_age=is_baseline_age)
    birth_error = max((timing.birth_date.max_error_years for timing in timings if timing.birth_date), default=0.0)
    if not is_baseline_age and (conflict := _find_conflict(timings, times, ages, _INTEGER_AGE_TOLERANCE + birth_error)):
        return [replace(row, error=f"{conflict} {_CONFLICT_HINT}") for row in rows]
    stated_ages = _list_stated_ages(timings)
    is_precise = len(set(stated_ages)) == len(stated_ages) and not all(age.is_integer() for age in stated_ages)
    is_copied = _has_constant_age(timings) and (is_baseline_age or _compute_range(ages) > 1)
    results = []
    for row, timing, age in zip(rows, timings, ages, strict=True):
        if age is None and is_copied:
            message = "The age is the same at every visit, and this one has no date or interval."
            results.append(replace(row, error=message))
        elif (
            is_precise
            and age is not None
            and timing.age
            and abs(age - timing.age) <= _DECIMAL_AGE_TOLERANCE + birth_error
        ):
            results.append(row)
        else:
            results.append(_replace_age(row, timing, age))
    return results


def _derive_table_ages(rows: Sequence[ScanRow], dates: DatesByCell, expect_baseline_age: bool) -> list[ScanRow]:
    groups = group_by_key((row.cells["subject"], index) for index, row in enumerate(rows) if not row.error).values()
    subjects = [[_parse_timing(rows[index], dates) for index in indices] for indices in groups]
    is_baseline_age = _is_baseline_age_column(subjects, is_expected=expect_baseline_age)
    results = dict(enumerate(rows))
    for indices, timings in zip(groups, subjects, strict=True):
        subject_rows = _derive_subject_ages([rows[index] for index in indices], timings, is_baseline_age)
        results.update(zip(indices, subject_rows, strict=True))
    return list(results.values())


def _keep_stated_ages(rows: Sequence[ScanRow], results: Sequence[Sequence[ScanRow]], error: str) -> list[ScanRow]:
    """Keep each stated age that is unique within its subject and fits one of the two `results`. Others get `error`."""
    age_counts = Counter((row.cells["subject"], row.cells.get("age", "")) for row in rows)
    merged_rows = []
    for row, first, second in zip(rows, *results, strict=True):
        age = row.cells.get("age", "")
        is_unique = not is_missing(age) and age_counts[row.cells["subject"], age] == 1
        if first.error and second.error:
            merged_rows.append(row if row.error else replace(row, error=f"{first.error} {error}"))
        else:
            merged_rows.append(row if is_unique else replace(row, error=error))
    return merged_rows


def derive_ages(listing: ScanListing, *, expect_baseline_age: bool = False) -> ScanListing:
    """Give each row the age that its subject's dates or intervals imply, or an error that names the ambiguity.

    Args:
        listing: Rows with their dates and intervals in `time_cells`.
        expect_baseline_age: Whether the table's kind has the age at baseline in its age column, as ADNIMERGE does.
    """
    date_cells = {row.time_cells.get(column, "") for row in listing.rows for column in _DATE_COLUMNS}
    interpretations = list_date_interpretations(date_cells)
    results = [_derive_table_ages(listing.rows, dates, expect_baseline_age) for dates in interpretations]
    rows = results[0]
    notes = list(listing.notes)
    if rows != results[-1] or interpretations[0].keys() != interpretations[-1].keys():
        warning = f"Dates such as {find_ambiguous_date(*interpretations)} may be day or month first."
        rows = _keep_stated_ages(listing.rows, results, f"{warning} Write them as 2011-03-25.")
        notes.append(f"{warning} The ages are therefore as typed.")
    if change_count := sum(before.cells != after.cells for before, after in zip(listing.rows, rows, strict=True)):
        notes.append(f"The ages of {format_count(change_count, 'scan')} follow from the dates or intervals.")
    return replace(listing, rows=rows, notes=notes)
