"""Parsers of table cells: numbers in local notations, diagnoses, ages, splits and field strengths.

A `try_parse_*` function returns None for text that it cannot parse, and a `parse_*` function raises `DaniError`.
"""

import re
import unicodedata
from collections.abc import Collection, Mapping

from data_tools.cohort.cohort import MAX_AGE_YEARS
from data_tools.errors import DaniError, require

DAYS_PER_YEAR = 365.25
AGE_DECIMALS = 4
_DIAGNOSIS_ALIASES = {
    "CN": ("CN", "NL", "NC", "HC", "Control", "Healthy", "Healthy control", "Normal", "Cognitively normal",
           "Nondemented"),
    "SMC": ("SMC", "Significant memory concern", "Subjective memory concern", "Subjective memory complaint"),
    "MCI": ("MCI", "EMCI", "LMCI", "Mild cognitive impairment"),
    "AD": ("AD", "Dementia", "Demented", "Alzheimer", "Alzheimer's", "Alzheimer disease", "Alzheimer's disease",
           "Alzheimer's dementia"),
}  # fmt: skip
_SPLITS_BY_ALIAS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "val", "valid", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_MISSING_VALUES = frozenset(("", "n/a", "na", "n.a.", "#n/a", "<na>", "nan", "null", "\\n", "-", "--", ".", "?",
                             "\N{EN DASH}", "\N{EM DASH}"))  # fmt: skip
_NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
# A number with optional thousands separators, by its decimal separator.
_GROUPED_NUMBER_PATTERNS = {
    decimal: re.compile(rf"[+-]?(\d+|[1-9]\d{{0,2}}([{group}' \xa0\u202f]\d{{3}})+)([{decimal}]\d+([eE][+-]?\d+)?)?")
    for decimal, group in (".,", ",.")
}
_NOMINAL_TESLA = (1.5, 3.0, 7.0)
_TESLA_RELATIVE_TOLERANCE = 0.05
_MAX_TESLA = 15
_GAUSS_PER_TESLA = 10_000


def normalise_name(text: str) -> str:
    """Remove case, spaces and punctuation from a name, so that `Subject ID` equals `subject_id`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold())


_DIAGNOSES_BY_ALIAS = {normalise_name(alias): name for name, aliases in _DIAGNOSIS_ALIASES.items() for alias in aliases}


def is_missing(text: str) -> bool:
    """Return whether a cell is blank or holds a missing-value marker such as `n/a`."""
    return text.strip().lower() in _MISSING_VALUES


def try_parse_number(text: str) -> float | None:
    """Parse a number with a decimal point or a decimal comma, and no thousands separator."""
    text = text.strip().replace("\N{FULLWIDTH FULL STOP}", ".")
    return float(text.replace(",", ".")) if len(text) < 64 and _NUMBER_PATTERN.fullmatch(text) else None


def try_parse_years(text: str) -> float | None:
    """Parse a number with an optional unit such as `y` or `years`."""
    return try_parse_number(re.sub(r"(?i)(y|yrs?|years?)$", "", text))


def try_parse_integer(text: str) -> int | None:
    """Parse an id or a count, for which `4,295`, `4.295` and `4295.0` all mean 4295."""
    if match := re.fullmatch(r"(\d{1,12}|\d{1,3}(?:[.,'\s]\d{3}){1,3})(?:[.,]0{1,2})?", text):
        return int(re.sub(r"\D", "", match[1]))
    number = try_parse_number(text)
    return int(number) if number and number.is_integer() else None


def try_parse_days(text: str) -> float | None:
    """Parse a number of days, for which `1,450` and `1.450` both mean 1450."""
    match = re.fullmatch(r"(-?[1-9]\d?)[.,' \xa0\u202f](\d{3})([.,]0+)?", text.strip())
    return float(match[1] + match[2]) if match else try_parse_number(text)


def normalise_numbers(cells: Collection[str], *, prefer_decimal_comma: bool) -> dict[str, str]:
    """Map each number among a column's `cells` to its form with a decimal point and no thousands separator.

    `1,450` and `1.450` are ambiguous. They are omitted unless another cell, or `prefer_decimal_comma`, determines the
    decimal separator.
    """
    candidates = {
        cell: {
            decimal: re.sub(rf"[^\deE+\-{decimal}]", "", cell).replace(",", ".")
            for decimal, pattern in _GROUPED_NUMBER_PATTERNS.items()
            if pattern.fullmatch(cell)
        }
        for cell in cells
    }
    known_decimals = {cell: next(iter(forms)) for cell, forms in candidates.items() if len(forms) == 1}
    numbers: dict[str, str] = {}
    for mark in ",.":
        ambiguous_cells = [cell for cell, forms in candidates.items() if len(forms) == 2 and mark in cell]
        decimals = {decimal for cell, decimal in known_decimals.items() if mark in cell}
        if decimals or (prefer_decimal_comma and mark == ","):
            decimal = mark if mark in decimals or not decimals else decimals.pop()
            numbers |= {cell: candidates[cell][decimal] for cell in ambiguous_cells}
    for cell, forms in candidates.items():
        if len(distinct_forms := set(forms.values())) == 1:
            numbers[cell] = distinct_forms.pop()
    return numbers


def normalise_code(text: str) -> str:
    """Normalise a study's diagnosis code, so that `1` equals `1.0` and case is ignored."""
    number = try_parse_number(text)
    return text.strip().casefold() if number is None else repr(number)


def parse_diagnosis(text: str, codes: Mapping[str, str] | None = None) -> str:
    """Parse one of `DIAGNOSES`. `codes` maps a study's normalised codes to diagnoses, and takes precedence."""
    if codes and normalise_code(text) in codes:
        return codes[normalise_code(text)]
    name = normalise_name(text)
    # A suffix, as in "MCI?" or "AD-", changes the meaning.
    if name in _DIAGNOSES_BY_ALIAS and text.strip()[-1] not in "?+-":
        return _DIAGNOSES_BY_ALIAS[name]
    require(not is_missing(text), f"The diagnosis is missing ({text!r}). Give CN, SMC, MCI or AD.")
    require(
        try_parse_number(text) is None,
        f"The diagnosis {text!r} is a number, and studies number their groups differently. Give CN, SMC, "
        "MCI or AD, or state a table's coding, as in --diagnosis_codes=1=CN,2=MCI,3=AD.",
    )
    accepted_names = "; ".join(", ".join(aliases) for aliases in _DIAGNOSIS_ALIASES.values())
    hint = "In a table, --diagnosis_codes=WORD=CN maps any other word."
    if name == "converted":
        hint = "It differs between such a subject's scans. In OASIS-2's table, keep the CDR column, which gives each."
    raise DaniError(f"The diagnosis {text!r} is unknown. Use one of: {accepted_names}. {hint}")


def parse_age(value: str | float, name: str = "age") -> float:
    """Parse an age in years, in the range (0, `MAX_AGE_YEARS`]. `name` identifies it in an error message."""
    text = str(value).strip()
    hint = "Give one number of years, such as 72.5."
    require(not is_missing(text), f"The {name} is missing ({text!r}). {hint}")
    age = try_parse_years(text)
    if age is None:
        raise DaniError(f"The {name} {text!r} is not an exact number. {hint}")
    require(0 < age <= MAX_AGE_YEARS, f"The {name} {text!r} must be above 0 and at most {MAX_AGE_YEARS:g}. {hint}")
    return age


def parse_split(text: str) -> str:
    """Parse one of `SPLITS`."""
    split = _SPLITS_BY_ALIAS.get(normalise_name(text))
    if split is None:
        raise DaniError(f"The split {text!r} is unknown. Give train, validation or test, or leave it blank.")
    return split


def try_parse_field_strength(text: str) -> float | None:
    """Parse a field strength, in tesla. A measured value such as 2.89 or 1.494 is rounded to the nominal one."""
    tesla = try_parse_number(re.sub(r"(?i)t(esla)?(\s+mri)?\.?$", "", text.strip()))
    if tesla is None:
        return None
    if tesla > _GAUSS_PER_TESLA / 10:  # Older scanners write gauss.
        tesla /= _GAUSS_PER_TESLA
    matches = (nominal for nominal in _NOMINAL_TESLA if abs(tesla / nominal - 1) < _TESLA_RELATIVE_TOLERANCE)
    return next(matches, tesla) if 0 < tesla <= _MAX_TESLA else None


def parse_field_strength(text: str) -> float:
    """Parse a field strength, in tesla."""
    tesla = try_parse_field_strength(text)
    if tesla is None:
        raise DaniError(f"The field strength {text!r} is not in tesla. Give a number such as 1.5 or 3.")
    return tesla


def format_age(years: float) -> str:
    """Format a computed age as a table cell."""
    return str(round(years, AGE_DECIMALS))


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Format a count with its noun, such as "1 person" or "1,200 scans". `plural` defaults to `singular` plus "s"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
