"""Reads and writes a rate table as a CSV file, with a row for each diagnosis and region, and a column for each age."""

import difflib
import re
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from dani_tf.assets import PUBLISHED_RATES
from dani_tf.progression.rate_table import HEALTHY_DIAGNOSIS, REFERENCE_AGE, Rate, RateTable
from dani_tf.progression.scenario import parse_diagnosis_name
from data_tools.anatomy.label_schema import REGION_LABELS
from data_tools.cohort.cohort import DIAGNOSES
from data_tools.cohort.values import is_missing, normalise_name, parse_age, try_parse_number
from data_tools.errors import DaniError, require
from data_tools.io.csv_writer import write_csv
from data_tools.io.files import PathLike

# No brain region halves or doubles in a year. A larger value is an input error, such as a volume in place of a rate.
MAX_PERCENT = 50.0
_AGE_COLUMN = re.compile(r"\W*age[\W_]*(\d+(?:[.,]\d+)?)\W*", re.IGNORECASE)
_REGIONS = {normalise_name(region): region for region in REGION_LABELS}
# These follow from the constant intracranial volume.
_DERIVED_REGIONS = ("intracranial", "cortical_csf", "outer_csf")
# The published rows that apply to regions without one.
_ROW_BY_REGION = {"cortical_csf": "sulcal_csf", "lateral_ventricle": "ventricles"}
# The other columns, by `normalise_name`. The content of `comment` is not used.
_COLUMN_ALIASES = {
    "diagnosis": "diagnosis",
    "region": "region",
    **dict.fromkeys(("sd", "std", "stdev", "stddev", "standarddeviation", "sigma"), "sd"),
    **dict.fromkeys(("source", "sources", "citation", "reference", "references"), "source"),
    **dict.fromkeys(("comment", "comments", "note", "notes"), "comment"),
}
_REQUIRED_COLUMNS = ("diagnosis", "region")
_HEMISPHERE_NAMES = ("left", "right", "l", "r", "lh", "rh")


@cache
def load_published_rates() -> RateTable:
    return read_rates(PUBLISHED_RATES)


def get_published_log_rates(regions: Sequence[str]) -> np.ndarray:
    """Return the published yearly changes of log volume (diagnosis, region) at `REFERENCE_AGE`.

    A region without a row has the rate of `total_brain`.
    """
    table = load_published_rates()

    def get_log_rate(region: str, diagnosis: str) -> float:
        rate = table.get_rate(_ROW_BY_REGION.get(region, region), diagnosis)
        return float(rate.interpolate_log_rate(REFERENCE_AGE)) if rate else get_log_rate("total_brain", diagnosis)

    return np.array([[get_log_rate(region, diagnosis) for region in regions] for diagnosis in DIAGNOSES])


def read_rates(path: PathLike) -> RateTable:
    """Read the columns `diagnosis`, `region`, `age_<years>` in percent a year, and optionally `sd` and `source`.

    Raises:
        DaniError: For an invalid column or row, which the message names.
    """
    # Slow to import, and a forecast seldom needs it.
    from data_tools.cohort.spreadsheet import extract_rows, read_sheet

    sheet = read_sheet(path, _REQUIRED_COLUMNS, percent_as_text=True)
    rows = extract_rows(sheet, _REQUIRED_COLUMNS)
    require(rows, f"{path} has no rows.")
    ages = {name: parse_age(match[1]) for name in rows[0] if (match := _AGE_COLUMN.fullmatch(name))}
    for name in rows[0].keys() - ages.keys():
        require(not re.search(r"\d", name), f"{path} has a column {name!r}. Name a column of rates as in age_75.")
    require(ages, f"{path} has no column of rates. Name each for its age, as in age_75.")
    require(len(set(ages.values())) == len(ages), f"{path} has two columns for one age: {', '.join(ages)}.")
    table: dict[str, dict[str, Rate]] = {}
    extra_field_rows = sheet.find_rows_with_extra_fields() if sheet.separator == "," else set()
    for row_number, (sheet_row_number, row) in enumerate(zip(sheet.rows, rows, strict=True), 1):
        try:
            row = _rename_columns(row, ages)
            if sheet.separator == ",":
                _reject_decimal_commas(row, ages, has_extra_fields=sheet_row_number in extra_field_rows)
            rates = table.setdefault(parse_diagnosis_name(row["diagnosis"], allow_custom=True), {})
            region = _parse_region(row["region"])
            require(region not in rates, "An earlier row has the same diagnosis and region.")
            rates[region] = _parse_rate(row, ages)
        except DaniError as error:
            location = f"row {row_number} under the header ({row['diagnosis']}, {row['region']})"
            raise DaniError(f"{path}, {location}: {error}") from None
    return RateTable(table)


def select_edited_rows(user_rates: RateTable, model_rates: RateTable) -> RateTable:
    """Select the rows of `user_rates` that are not copies of the row of `model_rates` that they would override.

    A copied union row, such as `total_brain`, would force the union's other regions to compensate for an edit.
    A row with the model's values and a different, non-empty `source` is deliberate, and is kept.
    """
    edited: dict[str, Mapping[str, Rate]] = {}
    # A new diagnosis inherits the edited CN rows, so those are selected first.
    for diagnosis in sorted(user_rates.rows, key=lambda name: name != HEALTHY_DIAGNOSIS):
        inherited = RateTable(edited, base_table=model_rates).get_rows(diagnosis)
        rows = user_rates.rows[diagnosis]
        if changed := {region: rate for region, rate in rows.items() if not _is_copy(rate, inherited.get(region))}:
            edited[diagnosis] = changed
        elif diagnosis not in model_rates.diagnoses:
            edited[diagnosis] = rows
    return RateTable(edited)


def _is_copy(rate: Rate, original: Rate | None) -> bool:
    """Return whether `rate` equals `original`, to the nine digits or so that a spreadsheet saves."""
    return (
        original is not None
        and list(rate.ages) == list(original.ages)
        and np.allclose(rate.percent_per_year, original.percent_per_year, atol=1e-6)
        and (rate.sd is None or (original.sd is not None and np.allclose(rate.sd, original.sd, atol=1e-6)))
        and normalise_name(rate.source) in ("", normalise_name(original.source))
    )


def write_rates(path: Path, table: RateTable) -> None:
    """Write `table.rows`, without those of its base table, in the form that `read_rates` reads."""
    ages = sorted({age for rates in table.rows.values() for rate in rates.values() for age in rate.ages})
    rows = (
        {"diagnosis": diagnosis, "region": region, "sd": rate.sd, "source": rate.source}
        | {f"age_{age:g}": percent for age, percent in zip(rate.ages, rate.percent_per_year, strict=True)}
        for diagnosis, rates in table.rows.items()
        for region, rate in rates.items()
    )
    write_csv(path, rows, ("diagnosis", "region", *(f"age_{age:g}" for age in ages), "sd", "source"))


def _rename_columns(row: Mapping[str, str], ages: Mapping[str, float]) -> dict[str, str]:
    """Return `row` with canonical column names, in order. Raises `DaniError` for an ignored number or side."""
    renamed: dict[str, str] = {}
    for name, text in row.items():
        column = name if name in ages else _COLUMN_ALIASES.get(normalise_name(name))
        is_significant = (
            try_parse_number(text.removesuffix("%")) is not None or normalise_name(text) in _HEMISPHERE_NAMES
        )
        require(
            column or not is_significant,
            f"The column {name!r} is unknown, so its value {text!r} would be ignored. "
            "The columns are diagnosis, region, age_N, sd, source and comment.",
        )
        if column:
            previous = renamed.get(column)
            require(not (previous and text) or column == "comment", f"The column {name!r} gives a second {column}.")
            renamed[column] = previous or text
    return renamed


def _reject_decimal_commas(row: Mapping[str, str], ages: Mapping[str, float], *, has_extra_fields: bool) -> None:
    """Raise `DaniError` if two adjacent fields of a comma-separated `row` are probably one number, such as -3,5.

    Two integers are accepted if the row has no extra field and the second is plausible in its own column.
    """
    for (column, whole), (next_column, fraction) in pairwise(row.items()):
        if not re.fullmatch(r"[-+\N{MINUS SIGN}]?\d{1,2},\d{1,3}%?", f"{whole},{fraction}"):
            continue
        first, second = (float(text.replace("\N{MINUS SIGN}", "-").removesuffix("%")) for text in (whole, fraction))
        if next_column in ages:
            is_plausible = not np.signbit(first) or second == 0
        else:
            is_plausible = next_column == "sd" and second <= abs(first)
        require(
            is_plausible and not has_extra_fields and not re.match(r"0\d", fraction),
            f"{whole},{fraction} is ambiguous. For one value of {column}, write {whole}.{fraction}. "
            f"For {column}={whole} and {next_column}={fraction}, write {first:.1f},{second:.1f}.",
        )


def _parse_region(text: str) -> str:
    key = normalise_name(text)
    suggestion = "".join(f" Did you mean {_REGIONS[match]}?" for match in difflib.get_close_matches(key, _REGIONS, 1))
    require(
        key in _REGIONS, f"There is no region {text!r}.{suggestion} Give one of volumes.csv, with or without its side."
    )
    region = _REGIONS[key]
    require(
        region not in _DERIVED_REGIONS,
        f"{region} can have no rate: the skull is rigid, and the outer CSF takes up the balance.",
    )
    return region


def _parse_rate(row: Mapping[str, str], ages: Mapping[str, float]) -> Rate:
    percents = {age: _parse_percent(row[column], column) for column, age in ages.items() if not is_missing(row[column])}
    require(percents, "It has no rate at any age.")
    sd = None if is_missing(row.get("sd", "")) else _parse_percent(row["sd"], "sd")
    require(sd is None or sd >= 0, f"sd must be 0 or more. Received: {sd}.")
    return Rate(sorted(percents), [percents[age] for age in sorted(percents)], sd, row.get("source", ""))


def _parse_percent(text: str, column: str) -> float:
    number = try_parse_number(text.replace("\N{MINUS SIGN}", "-").strip().removesuffix("%"))
    if number is None or abs(number) > MAX_PERCENT:
        raise DaniError(
            f"{column} must be percent a year, from -{MAX_PERCENT:g} to {MAX_PERCENT:g}. Received: {text!r}."
        )
    return number
