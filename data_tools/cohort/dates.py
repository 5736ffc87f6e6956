"""Parsers of dates in local notations. The order of day and month is inferred from a whole column."""

import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Self

from data_tools.cohort.values import DAYS_PER_YEAR
from data_tools.errors import DaniError

DatesByCell = dict[str, date]

# These formats apply to the result of `_normalise_separators`.
_UNAMBIGUOUS_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")
_MONTH_FIRST_FORMATS = ("%m %d %Y", "%m %d %y")
_DAY_FIRST_FORMATS = ("%d %m %Y", "%d %m %y")
# A spreadsheet cell that has lost its date format holds the number of days since this date.
_SPREADSHEET_EPOCH = date(1899, 12, 30)


def convert_to_years(day: date) -> float:
    """Convert a date to its ordinal in years, so that the difference between two dates is an age."""
    return day.toordinal() / DAYS_PER_YEAR


@dataclass(frozen=True)
class BirthDate:
    """A birth date as its ordinal in years, with its maximum error if the day or the month is withheld."""

    ordinal_years: float
    max_error_years: float = 0.0

    @classmethod
    def from_partial_date(cls, year: int, month: int) -> Self:
        """Take the middle of `month`, or of `year` if `month` is not from 1 to 12."""
        if 1 <= month <= 12:
            return cls(convert_to_years(date(year, month, 15)), 1 / 24)
        return cls(convert_to_years(date(year, 7, 2)), 1 / 2)


def _normalise_separators(text: str) -> str:
    """Separate the year, month and day by spaces, in their original order, and drop the time of day."""
    text = re.sub(r"[ T]\d\d?:.*", "", text)
    if match := re.fullmatch(r"(\d{4})(\d\d)(\d\d)", text):
        return " ".join(match.groups())
    return " ".join(re.findall(r"\d+|[^\W\d_]+", text))


def _try_formats(text: str, formats: tuple[str, ...]) -> date | None:
    for date_format in formats:
        with suppress(ValueError):
            return datetime.strptime(text, date_format).date()
    return None


def _parse_both_orders(cell: str) -> tuple[date | None, date | None]:
    """Parse `cell` with the month first, and with the day first."""
    text = unicodedata.normalize("NFKC", cell)
    parts = _normalise_separators(text)
    if serial := re.fullmatch(r"(\d{5})([.,]\d+)?", text):
        day: date | None = _SPREADSHEET_EPOCH + timedelta(int(serial[1]))
    elif re.fullmatch(r"\d\d?\. ?\d\d?\. ?\d{4}\b.*", text):  # Only day-first locales separate with dots.
        day = _try_formats(parts, _DAY_FIRST_FORMATS)
    else:
        day = _try_formats(parts, _UNAMBIGUOUS_FORMATS)
    return day or _try_formats(parts, _MONTH_FIRST_FORMATS), day or _try_formats(parts, _DAY_FIRST_FORMATS)


def list_date_interpretations(cells: Collection[str]) -> list[DatesByCell]:
    """Parse the dates among `cells`. Returns one mapping, or the month-first and day-first ones if both fit."""
    candidates = {cell: _parse_both_orders(cell) for cell in set(cells) if cell}
    month_first = {cell: day for cell, (day, _) in candidates.items() if day}
    day_first = {cell: day for cell, (_, day) in candidates.items() if day}
    if month_first == day_first or month_first.keys() > day_first.keys():
        return [month_first]
    return [day_first] if day_first.keys() > month_first.keys() else [month_first, day_first]


def find_ambiguous_date(first: DatesByCell, second: DatesByCell) -> str:
    """Find a cell on which two interpretations of a column differ."""
    return min(cell for cell in first.keys() | second.keys() if first.get(cell) != second.get(cell))


def parse_dates(cells: Collection[str], source: object, *, prefer_month_first: bool = False) -> DatesByCell:
    """Parse the dates among the `cells` of `source`. An ambiguous column is an error unless `prefer_month_first`."""
    dates, *alternatives = list_date_interpretations(cells)
    if alternatives and not prefer_month_first:
        raise DaniError(
            f"{source} has dates such as {find_ambiguous_date(dates, alternatives[0])}, which may be day or month "
            "first. Use the file as it was downloaded, or write them as 2011-03-25."
        )
    return dates
