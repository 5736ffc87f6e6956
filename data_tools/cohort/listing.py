"""The unvalidated rows that every reader produces, and their validation into a `Cohort`."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from data_tools.cohort import values
from data_tools.cohort.cohort import Cohort, Exclusion, Visit
from data_tools.cohort.columns import COLUMN_ALIASES, REQUIRED_COLUMNS
from data_tools.cohort.headers import read_scan_header
from data_tools.cohort.options import TableOptions
from data_tools.errors import DaniError, require

_Parsers = dict[str, Callable[[str], Any]]
_ParsedRows = list[tuple[str, dict[str, Any]]]  # Each row's location and valid fields.
_FORMULA_ERRORS = ("#N/A", "#REF!", "#VALUE!", "#NAME?")
_MAX_REPORTED_REASONS = 20


@dataclass(frozen=True)
class ScanRow:
    """One scan's cohort columns, as unvalidated text.

    Attributes:
        location: "row 7" or the scan's path, for error messages.
        cells: Text by cohort column name.
        error: Why the row is invalid, if the reader already knows.
        time_cells: The dates and intervals from which its age is derived, by the keys of `find_time_columns`.
    """

    location: str
    cells: dict[str, str]
    error: str = ""
    time_cells: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ScanListing:
    """The result of a reader.

    Attributes:
        directory: The base of relative paths.
        is_download: Whether to exclude an invalid row instead of raising, because the user did not write the rows.
        notes: Sentences for the user on how the source was interpreted.
    """

    directory: Path
    is_download: bool = True
    rows: list[ScanRow] = field(default_factory=list)
    exclusions: list[Exclusion] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add_scan(self, scan: Path, cells: dict[str, str], time_cells: dict[str, str] | None = None) -> None:
        self.rows.append(ScanRow(str(scan), {**cells, "path": str(scan)}, time_cells=time_cells or {}))

    def add_exclusion(self, subject: str, source: object, reason: str) -> None:
        self.exclusions.append(Exclusion(subject, str(source), reason))

    def add_or_exclude_scan(
        self, subject: str, session: str, scan: Path, build_cells: Callable[[], dict[str, str]]
    ) -> None:
        """Add `scan` with the cells of `build_cells()`. If that raises `DaniError`, exclude it for that reason."""
        try:
            self.add_scan(scan, {"subject": subject, "session": session} | build_cells())
        except DaniError as error:
            self.add_exclusion(subject, scan, str(error))


def group_by_key[K, V](pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    """Group the values of (key, value) `pairs`, in their order."""
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return dict(groups)


def resolve_cell_path(text: str, directory: Path, resolve: Callable[[Path], Path], name: str = "scan") -> Path:
    """Resolve a cell to the absolute path of an existing file or, if `name` is "scan", directory.

    `resolve` is a cached `Path.resolve`, which is applied to the file's parent.
    """
    require(text, "The path is blank. Give the scan's file, or its directory of DICOM files.")
    try:
        for variant in dict.fromkeys((text, text.replace("\\", "/"))):
            path = directory / (Path(variant).expanduser() if variant.startswith("~/") else variant)
            if path.is_file():
                # The file's own symlink is kept: DataLad stores a target apart from its .hdr or .json.
                return resolve(path.parent) / path.name
            if name == "scan" and path.is_dir():
                return path.resolve()
    except OSError as error:
        raise DaniError(f"The {name} {text} cannot be accessed ({error.strerror}). Check the path.") from None
    hint = "Fetch the file that it links to." if path.is_symlink() else f"Paths are relative to {directory}."
    raise DaniError(f"The {name} {text} does not exist. {hint}")


def _parse_subject(text: str) -> str:
    require(text, "The subject is blank. Give the subject's id on every row.")
    require(text not in _FORMULA_ERRORS, f"The subject is the spreadsheet error {text}. Correct its formula.")
    return text


def _build_parsers(directory: Path, options: TableOptions) -> _Parsers:
    resolve_path = partial(resolve_cell_path, directory=directory, resolve=cache(Path.resolve))
    return {
        "subject": _parse_subject,
        "path": resolve_path,
        "age": values.parse_age,
        "diagnosis": cache(partial(values.parse_diagnosis, codes=options.parse_diagnosis_codes())),
        "session": str,
        "split": values.parse_split,
        "labels": partial(resolve_path, name="labels file"),
        "target_age": partial(values.parse_age, name="target age"),
        "field_strength": values.parse_field_strength,
    }


def _parse_row(row: ScanRow, parsers: _Parsers, default_diagnosis: str | None) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the valid fields of a `Visit`, and an error message for each invalid one."""
    fields: dict[str, Any] = {}
    errors = {}
    for name, parse in parsers.items():
        text = row.cells.get(name, "")
        if name == "diagnosis" and default_diagnosis and name not in row.cells:
            fields[name] = default_diagnosis
        elif name in REQUIRED_COLUMNS or not values.is_missing(text):
            try:
                fields[name] = parse(text)
            except DaniError as error:
                errors[name] = str(error)
    if "path" in fields and "field_strength" not in fields:
        fields["field_strength"] = read_scan_header(fields["path"]).field_strength
    fields["covariates"] = {
        name: text for name, text in row.cells.items() if name not in COLUMN_ALIASES and not values.is_missing(text)
    }
    return fields, errors


def _get_file_identity(path: Path) -> tuple[str, int]:
    """Return a key that is equal for all paths of a scan: symlinks, .hdr or .img, and case if the disk ignores it."""
    if path.suffix.lower() == ".img":
        header_path = path.with_suffix(".hdr" if path.suffix.islower() else ".HDR")
        path = header_path if header_path.is_file() else path
    return os.fspath(path.resolve() if path.is_symlink() else path).lower(), path.stat().st_ino


def _group_rows(rows: _ParsedRows, name: str, get_key: Callable[[Any], object]) -> Iterable[_ParsedRows]:
    """Group the rows whose field `name` is valid by `get_key` of that field."""
    return group_by_key((get_key(row[1][name]), row) for row in rows if name in row[1]).values()


def _normalise_subject(subject: str) -> str:
    return "".join(unicodedata.normalize("NFKC", subject).casefold().split())


def _find_conflicts(rows: _ParsedRows) -> Iterator[tuple[str, list[str]]]:
    """Yield a message and the row locations for each duplicate scan, subject in two splits and ambiguous id."""
    for group in _group_rows(rows, "path", _get_file_identity):
        if len(group) > 1:
            count = "twice" if len(group) == 2 else f"{len(group)} times"
            yield (
                f"The scan {group[0][1]['path']} is listed {count}. Keep one row.",
                [location for location, _ in group],
            )
    for group in _group_rows([row for row in rows if "split" in row[1]], "subject", str):
        if len(splits := sorted({fields["split"] for _, fields in group})) > 1:
            message = f"{group[0][1]['subject']!r} is in more than one split ({', '.join(splits)})."
            yield f"{message} Give each subject one.", [location for location, _ in group]
    # One subject under two ids would lose their follow-up, and could be in both the training and the test split.
    for group in _group_rows(rows, "subject", _normalise_subject):
        if len(locations_by_id := group_by_key((fields["subject"], location) for location, fields in group)) > 1:
            message = (
                f"The ids {' and '.join(map(repr, locations_by_id))} are ambiguous: they differ only in case or "
                "spacing. Spell one subject's id one way, and give different subjects clearly different ids."
            )
            yield message, [locations[0] for locations in locations_by_id.values()]


def _format_row_errors(source: Path, locations_by_message: dict[str, list[str]]) -> str:
    row_count = len({location for locations in locations_by_message.values() for location in locations})
    lines = [f"  {', '.join(locations)}: {message}" for message, locations in locations_by_message.items()]
    return "\n".join([f"{source} has {values.format_count(row_count, 'bad row')}:", *lines])


def _format_empty_cohort_error(source: Path, exclusions: list[Exclusion]) -> str:
    sources_by_reason = group_by_key((exclusion.reason, exclusion.source) for exclusion in exclusions)
    most_common = sorted(sources_by_reason.items(), key=lambda item: -len(item[1]))[:_MAX_REPORTED_REASONS]
    lines = [f"  {first}{f' and {len(rest)} more' if rest else ''}: {reason}" for reason, (first, *rest) in most_common]
    return "\n".join([f"{source} has no usable T1 scan. The commonest reasons:", *lines])


def validate_listing(listing: ScanListing, source: Path, options: TableOptions) -> Cohort:
    """Convert the rows of `listing` to visits, or raise one `DaniError` that names every invalid row."""
    parsers = _build_parsers(listing.directory, options)
    default_diagnosis = options.default_diagnosis and values.parse_diagnosis(options.default_diagnosis)
    locations_by_message: dict[str, list[str]] = defaultdict(list)
    parsed_rows: _ParsedRows = []
    exclusions = list(listing.exclusions)
    for row in listing.rows:
        # A row-level error, such as shifted cells, would make the cells' own messages misleading.
        fields, errors = ({}, {"row": row.error}) if row.error else _parse_row(row, parsers, default_diagnosis)
        if listing.is_download and not errors.keys().isdisjoint(("row", *REQUIRED_COLUMNS)):
            exclusions.append(Exclusion(row.cells["subject"], row.location, " ".join(errors.values())))
            continue
        parsed_rows.append((row.location, fields))
        for message in errors.values():
            locations_by_message[message].append(row.location)
    locations_by_message.update(_find_conflicts(parsed_rows))
    if locations_by_message:
        raise DaniError(_format_row_errors(source, locations_by_message))
    if not parsed_rows:
        raise DaniError(_format_empty_cohort_error(source, exclusions))
    splits = {fields["subject"]: fields["split"] for _, fields in parsed_rows if "split" in fields}
    visits = tuple(replace(Visit(**fields), split=splits.get(fields["subject"])) for _, fields in parsed_rows)
    return Cohort(visits, tuple(exclusions), source, tuple(listing.notes))
