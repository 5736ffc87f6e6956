"""The settings for reading a cohort. `--help` imports this module, so it loads neither NumPy nor pandas."""

from collections.abc import Callable
from dataclasses import dataclass

from data_tools.cohort.columns import resolve_column_name
from data_tools.cohort.values import normalise_code, parse_diagnosis
from data_tools.errors import DaniError, require
from data_tools.options import option


def _parse_mapping(
    items: tuple[str, ...], flag: str, example: str, parse_key: Callable[[str], str], parse_value: Callable[[str], str]
) -> dict[str, str]:
    """Parse the `KEY=VALUE` `items` of `flag`. A key may be repeated only with the same value."""
    require(not isinstance(items, str), f"{flag} takes a list of items such as {example}, not the string {items!r}.")
    mapping: dict[str, str] = {}
    for item in items:
        key, separator, value = item.partition("=")
        require(separator and key.strip(), f"{flag} takes items such as {example}; got {item!r}.")
        key, value = parse_key(key.strip()), parse_value(value.strip())
        previous = mapping.setdefault(key, value)
        require(previous == value, f"{flag} maps {key} to both {previous!r} and {value!r}. Keep one.")
    return mapping


def _parse_diagnosis_flag(text: str, flag: str = "--diagnosis_codes") -> str:
    try:
        return parse_diagnosis(text)
    except DaniError:
        raise DaniError(f"{flag} must name CN, SMC, MCI or AD; got {text!r}.") from None


@dataclass(frozen=True)
class TableOptions:
    """How to read a cohort. Each field is also a flag of every command that takes `--cohort`.

    Example:
        >>> read_cohort("study.csv", TableOptions(columns=("age=AgeAtScan",), default_diagnosis="CN"))
    """

    columns: tuple[str, ...] = option(
        (),
        "Columns with unusual names, as in age=AgeAtScan,subject=Code. "
        "Nothing after = means that the table has no such column.",
    )
    diagnosis_codes: tuple[str, ...] = option(
        (), "The study's own diagnosis numbers or words, as in 1=CN,2=MCI,Patient=AD."
    )
    default_diagnosis: str | None = option(
        None, "Everyone's diagnosis (CN, SMC, MCI or AD) if the cohort has no diagnosis column."
    )
    window_days: int = option(180, "ADNI and OASIS-3: the most days between a scan and the visit that diagnoses it.")
    exclude: tuple[str, ...] = option(
        (), "Scans to leave out, each by its path, its file name or SUBJECT/SESSION. A subject leaves out all theirs."
    )

    def __post_init__(self) -> None:
        self.parse_column_map()
        self.parse_diagnosis_codes()
        require(not isinstance(self.exclude, str), f"--exclude takes a list of scans, not the string {self.exclude!r}.")
        if self.default_diagnosis is not None:
            _parse_diagnosis_flag(self.default_diagnosis, "--default_diagnosis")
        require(
            isinstance(self.window_days, int) and self.window_days >= 0,
            f"--window_days must be a whole number, 0 or more; got {self.window_days!r}.",
        )

    def parse_column_map(self) -> dict[str, str]:
        """Parse `columns` to a mapping from the cohort's column names to the table's."""
        return _parse_mapping(self.columns, "--columns", "age=AgeAtScan", resolve_column_name, str)

    def parse_diagnosis_codes(self) -> dict[str, str]:
        """Parse `diagnosis_codes` to the `codes` argument of `parse_diagnosis`."""
        return _parse_mapping(self.diagnosis_codes, "--diagnosis_codes", "1=CN", normalise_code, _parse_diagnosis_flag)
