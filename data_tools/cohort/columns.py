"""Matching a table's column names to the cohort's standard columns."""

import difflib
from collections.abc import Collection, Mapping, Sequence

from data_tools.cohort.values import normalise_name
from data_tools.errors import DaniError

# Aliases are in order of precedence: `DX` is a visit's diagnosis, while `Group` often dates from enrolment.
COLUMN_ALIASES = {
    "subject": ("subject", "subject_id", "participant_id", "participant", "ptid", "patient_id", "id"),
    "path": ("path", "scan_path", "image_path", "file_path", "t1_path", "filename", "file", "t1", "t1w",
             "image", "scan", "scan_file", "image_file", "t1_file"),
    "age": ("age", "age_years", "age_at_scan", "age_at_visit", "scan_age", "age_at_mri"),
    "diagnosis": ("diagnosis", "dx", "group", "research_group"),
    "session": ("session", "session_id", "visit", "viscode"),
    "split": ("split",),
    "labels": ("labels", "labels_path"),
    "target_age": ("target_age",),
    "field_strength": ("field_strength", "magnetic_field_strength", "fldstreng"),
}  # fmt: skip
REQUIRED_COLUMNS = ("subject", "path", "age", "diagnosis")
# Columns from which ages are derived. They also stay in the cohort, as covariates.
_TIME_ALIASES = {
    "scan_date": ("scan_date", "date_of_scan", "mri_date", "acq_date", "acq_time", "acquisition_date", "study_date",
                  "session_date", "exam_date", "visit_date", "date"),
    "birth_date": ("birth_date", "date_of_birth", "dob", "ptdob", "birth_year", "year_of_birth"),
    "baseline_age": ("baseline_age", "age_at_baseline", "age_baseline", "age_bl", "age_at_entry"),
    "baseline_date": ("baseline_date", "examdate_bl"),
    "days_since_baseline": ("days_since_baseline", "days_from_baseline", "days_bl", "days_since_entry",
                            "days_from_entry", "days_to_visit", "mr_delay"),
    "years_since_baseline": ("years_since_baseline", "years_from_baseline", "years_bl"),
    "months_since_baseline": ("months_since_baseline", "months_from_baseline", "months_bl", "month_bl"),
}  # fmt: skip
# Aliases of equal precedence. A table in which two of them differ is ambiguous.
_SYNONYMS = {"age": COLUMN_ALIASES["age"], "diagnosis": ("diagnosis", "dx")}
# The `difflib` similarity at which a name counts as a misspelt standard column: one wrong letter in six.
_TYPO_SIMILARITY = 0.83


def _invert_aliases(aliases_by_column: Mapping[str, Sequence[str]]) -> dict[str, str]:
    return {normalise_name(alias): column for column, aliases in aliases_by_column.items() for alias in aliases}


_COLUMNS_BY_ALIAS = _invert_aliases(COLUMN_ALIASES)
_TIME_COLUMNS_BY_ALIAS = _invert_aliases(_TIME_ALIASES)
COLUMNS_BY_SYNONYM = _invert_aliases(_SYNONYMS)


def resolve_column_name(name: str) -> str:
    """Resolve the left side of a `--columns` item to a standard or time column. Any other name is a covariate."""
    if column := _COLUMNS_BY_ALIAS.get(normalise_name(name)) or _TIME_COLUMNS_BY_ALIAS.get(normalise_name(name)):
        return column
    # A typo would silently define a covariate, and leave the wrong column in use.
    if matches := difflib.get_close_matches(name.lower(), COLUMN_ALIASES, n=1, cutoff=_TYPO_SIMILARITY):
        raise DaniError(f"--columns names {name!r}, which is not a cohort column. Did you mean {matches[0]}?")
    return name.lower()


def list_header_names(column_map: Mapping[str, str]) -> list[str]:
    """List the names by which a cohort table's header row is recognised."""
    return [*_COLUMNS_BY_ALIAS, *filter(None, column_map.values())]


def find_column(names: Collection[str], *aliases: str) -> str | None:
    """Find the first of `aliases` among the lower-case `names`: as typed if possible, else ignoring punctuation."""
    for alias in aliases:
        if alias.lower() in names:
            return alias.lower()
        if match := next((name for name in names if normalise_name(name) == normalise_name(alias)), None):
            return match
    return None


def find_time_columns(names: Collection[str]) -> dict[str, str]:
    """Map each date, interval or baseline column that is among `names` to its name there."""
    return {column: name for column, aliases in _TIME_ALIASES.items() if (name := find_column(names, *aliases))}


def has_age_source(names: Collection[str]) -> bool:
    """Return whether the cohort columns `names` hold ages, or dates from which ages can be derived."""
    time_columns = find_time_columns(names)
    return "age" in names or "baseline_age" in time_columns or {"birth_date", "scan_date"} <= time_columns.keys()


def match_columns(names: Sequence[str], column_map: Mapping[str, str]) -> dict[str, str]:
    """Map the cohort's name for each of `names` to that name. Entries of `column_map` that are absent are skipped."""
    columns = {column: name for column, alias in column_map.items() if alias and (name := find_column(names, alias))}
    unmatched_names = [name for name in names if name not in columns.values()]
    for column, aliases in COLUMN_ALIASES.items():
        if column not in column_map and (name := find_column(unmatched_names, *aliases)):
            columns[column] = name
            unmatched_names.remove(name)
    for name in unmatched_names:
        # An overridden column stays as a covariate, under a name that matches no alias when it is read again.
        key = normalise_name(name)
        is_overridden = key in COLUMNS_BY_SYNONYM or _TIME_COLUMNS_BY_ALIAS.get(key) in column_map
        column = f"original_{name}" if is_overridden else name
        while column in COLUMN_ALIASES or column in column_map or column in columns:
            column = f"original_{column}"
        columns[column] = name
    return columns


def validate_column_map(names: Sequence[str], column_map: Mapping[str, str], source: object) -> None:
    """Raise `DaniError` if `--columns` names a column that is not among the `names` of `source`."""
    if missing := [alias for alias in column_map.values() if alias and not find_column(names, alias)]:
        raise DaniError(
            f"--columns names {', '.join(missing)}, which {source} does not have. Choose among: {', '.join(names)}."
        )
