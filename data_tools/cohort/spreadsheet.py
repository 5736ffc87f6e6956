"""Reading CSV, TSV and xlsx files as rows of text, numbered as a spreadsheet shows them."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import charset_normalizer
import pandas as pd

from data_tools.cohort.columns import find_column
from data_tools.cohort.values import normalise_name
from data_tools.errors import DaniError, require
from data_tools.io.csv_writer import unescape_cell
from data_tools.io.files import PathLike

MAX_ROWS = 500_000
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_MAX_CELLS = 50_000_000
_MAX_MEGABYTES = 200
_HEADER_SEARCH_ROWS = 50
_SEPARATORS = (",", ";", "\t", "|")
# What Excel writes as "CSV UTF-8", as "Unicode Text", and as plain "CSV" on Western Windows.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_FORMAT_HINT = 'Save it as "CSV UTF-8" or as .xlsx.'
_EMPTY_MESSAGE = "is empty. Give a header row, then one row for each scan."
# Quoted, escaped or padding characters of an Excel number format. A % among them does not scale the value.
_FORMAT_LITERAL_PATTERN = re.compile(r'"[^"]*"|[\\_*].')

_Cells = list[list[str]]


@dataclass(frozen=True)
class Sheet:
    """The content of a table file.

    Attributes:
        names: The column names, in lower case.
        rows: The cells by row number, from 1, and column name.
        row_errors: An error message for each row that has more cells than the header, by row number.
        separator: The field separator. Empty for a workbook.
    """

    path: Path
    names: list[str]
    rows: dict[int, dict[str, str]]
    row_errors: dict[int, str]
    separator: str
    header_row_number: int

    def find_rows_with_extra_fields(self) -> set[int]:
        """Find the numbers of a text file's rows that have more fields than the header, counting empty fields."""
        text = io.StringIO(_read_utf8(self.path).decode(), newline="")
        field_counts = list(map(len, csv.reader(text, delimiter=self.separator, skipinitialspace=True)))
        return {number for number in self.rows if field_counts[number - 1] > field_counts[self.header_row_number - 1]}

    def validate_rows(self) -> None:
        """Raise `DaniError` if any row's cells may have shifted into the wrong columns."""
        lines = [f"{self.path}, row {number}: {message}" for number, message in self.row_errors.items()]
        require(not lines, "\n".join(lines))


def _validate_size(path: Path, *, byte_count: int = 0, row_count: int = 0, column_count: int = 0) -> None:
    require(
        byte_count <= _MAX_MEGABYTES * 1e6 and row_count <= MAX_ROWS and row_count * column_count <= _MAX_CELLS,
        f"{path} is too large: a table may hold {MAX_ROWS:,} rows, {_MAX_CELLS:,} cells and "
        f"{_MAX_MEGABYTES} MB. Split it, or drop what is not needed.",
    )


def _find_header(cells: _Cells, header_keys: set[str]) -> tuple[tuple[int, int], int]:
    """Return the score and index of the first row with the most `header_keys` or, failing any, the most cells."""
    scores = []
    for row in cells[:_HEADER_SEARCH_ROWS]:
        match_count = len(header_keys.intersection(map(normalise_name, row)))
        scores.append((match_count, 0 if match_count else sum(map(bool, row))))
    best_score = max(scores, default=(0, 0))
    return best_score, scores.index(best_score) if scores else 0


def _parse_lines(path: Path, lines: list[bytes], separator: str) -> _Cells:
    # pandas would take the column count from the first row, which may be a title.
    column_count = 1 + max(line.count(separator.encode()) for line in lines)
    _validate_size(path, row_count=len(lines), column_count=column_count)
    frame = pd.read_csv(
        io.BytesIO(b"\n".join([*lines, b""])),
        sep=separator,
        names=range(column_count + 1),
        dtype=object,
        encoding="utf-8-sig",
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        low_memory=False,
    )
    return frame.to_numpy().tolist()


def _read_utf8(path: Path) -> bytes:
    """Read a text file in any of `_ENCODINGS`, and encode it as UTF-8."""
    # With a sample of one byte, the first encoding that fits is chosen. A longer one can mistake UTF-8 for cp1252.
    match = charset_normalizer.from_path(
        path, steps=1, chunk_size=1, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    # pandas would silently truncate a cell at a null byte.
    if match is None or "\0" in str(match):
        raise DaniError(f"{path} is not a table of text. {_FORMAT_HINT}")
    return str(match).encode()


def _read_text(path: Path, header_keys: set[str], header_only: bool) -> tuple[_Cells, str]:
    """Return the cells of a delimited text file, and the separator that gives the best header."""
    content = _read_utf8(path)
    require(content.strip(), f"{path} {_EMPTY_MESSAGE}")
    _validate_size(path, row_count=max(content.count(b"\n"), content.count(b"\r")) - 1)
    lines = content.splitlines()
    # Without quotes, the first lines parse with any separator, wherever they are truncated.
    first_lines = [line.replace(b'"', b"") for line in lines[:_HEADER_SEARCH_ROWS]]
    try:
        previews = {
            separator: _parse_lines(path, first_lines, separator)
            for separator in _SEPARATORS
            if separator == "," or separator.encode() in b"".join(first_lines)
        }
        separator = max(previews, key=lambda candidate: _find_header(previews[candidate], header_keys)[0])
        return previews[separator] if header_only else _parse_lines(path, lines, separator), separator
    except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise DaniError(f'{path} cannot be read ({str(error).strip()}). Look for an unclosed ".') from None


def _restore_percentages(worksheet: Any, cells: _Cells) -> None:
    """Rewrite each percent-formatted number of `cells` as it is displayed: Excel stores -2.5% as -0.025."""
    for texts, row in zip(cells, worksheet.iter_rows(), strict=False):
        for index, cell in enumerate(row):
            if type(cell.value) in (int, float) and "%" in _FORMAT_LITERAL_PATTERN.sub("", cell.number_format):
                texts[index] = f"{100 * cell.value:.12g}%"


def _read_workbook(path: Path, header_keys: set[str], header_only: bool, percent_as_text: bool) -> _Cells:
    """Return the cells of the worksheet that has the best header."""
    row_limit = _HEADER_SEARCH_ROWS if header_only else MAX_ROWS + 2
    try:
        with zipfile.ZipFile(path) as archive:
            _validate_size(path, byte_count=sum(member.file_size for member in archive.infolist()))
        # openpyxl warns about styles that it skips.
        with warnings.catch_warnings(action="ignore"), pd.ExcelFile(path, engine="openpyxl") as workbook:
            frames = workbook.parse(sheet_name=None, header=None, dtype=object, na_filter=False, nrows=row_limit)
            # pandas reads an error cell as NaN, which must not become the id "nan".
            worksheets = {
                name: [["#N/A" if cell != cell else str(cell) for cell in row] for row in frame.to_numpy()]
                for name, frame in frames.items()
            }
            for name in worksheets if percent_as_text else ():
                _restore_percentages(workbook.book[name], worksheets[name])
    except DaniError:
        raise
    except Exception as error:  # A corrupt workbook raises any exception of the zip or XML reader.
        raise DaniError(f"{path} is not a readable xlsx workbook ({error}). {_FORMAT_HINT}") from None
    scores = {name: _find_header(cells, header_keys)[0] for name, cells in worksheets.items()}
    best_names = [name for name, score in scores.items() if score == max(scores.values())]
    require(
        header_only or len(best_names) == 1 or not scores[best_names[0]][0],
        f"{path} has the same kind of table on the sheets {', '.join(best_names)}. Put the rows on one sheet.",
    )
    _validate_size(path, row_count=len(worksheets[best_names[0]]) - 1)
    return worksheets[best_names[0]]


def _clean_cell(cell: str) -> str:
    # Concatenated files contain byte-order marks, and text pasted from the web contains zero-width spaces.
    return unescape_cell(cell.strip().strip("\ufeff\u200b").strip())


def read_sheet(
    path: PathLike, header_names: Iterable[str], *, header_only: bool = False, percent_as_text: bool = False
) -> Sheet:
    """Read a table whose header is the row with the most `header_names`. `header_only` skips the other rows.

    With `percent_as_text`, a percent-formatted cell of a workbook is read as displayed (`2.5%`), not as a fraction.
    """
    path = Path(path).expanduser()
    header_keys = set(map(normalise_name, header_names))
    require(path.suffix.lower() not in (".xls", ".ods"), f"{path} is in an unsupported format. {_FORMAT_HINT}")
    try:
        require(path.is_file(), f"There is no table at {path}. Check the path.")
        _validate_size(path, byte_count=path.stat().st_size)
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            raw_rows, separator = _read_workbook(path, header_keys, header_only, percent_as_text), ""
        else:
            raw_rows, separator = _read_text(path, header_keys, header_only)
    except OSError as error:
        raise DaniError(f"{path} cannot be opened ({error.strerror}). Check its permissions.") from None
    require(raw_rows, f"{path} {_EMPTY_MESSAGE}")
    header_index = _find_header(raw_rows, header_keys)[1]
    columns = [
        (index, name) for index, cell in enumerate(raw_rows[header_index]) if (name := _clean_cell(cell).lower())
    ]
    require(columns, f"{path} has no header in its first {_HEADER_SEARCH_ROWS} rows. Name the columns at the top.")
    rows = {}
    row_errors = {}
    for number, raw_row in enumerate([] if header_only else raw_rows[header_index + 1 :], header_index + 2):
        cells = [cell and _clean_cell(cell) for cell in raw_row]
        if not any(cells) or all(cells[index].lower() == name for index, name in columns):
            continue
        row: dict[str, str] = {}
        for index, name in columns:
            if row.setdefault(name, cells[index]) != cells[index]:
                raise DaniError(f"{path} has two columns named {name!r}, which differ. Rename or remove one.")
        rows[number] = row
        if extra_cell := next(filter(None, cells[columns[-1][0] + 1 :]), None):
            row_errors[number] = (
                f"There are more cells than column names ({extra_cell!r} is left over). "
                "Name the column, or quote a value that contains the separator."
            )
    return Sheet(path, list(dict.fromkeys(name for _, name in columns)), rows, row_errors, separator, header_index + 1)


def read_rows(path: PathLike, required_columns: Sequence[str]) -> list[dict[str, str]]:
    """Read the rows of a table that has the `required_columns`, as text by lower-case column name."""
    return extract_rows(read_sheet(path, required_columns), required_columns)


def extract_rows(sheet: Sheet, required_columns: Sequence[str]) -> list[dict[str, str]]:
    """Return the rows of `sheet`, with the `required_columns` spelt as given. Raises `DaniError` if one is absent."""
    matches = {column: find_column(sheet.names, column) for column in required_columns}
    missing = [column for column, name in matches.items() if name is None]
    require(
        not missing,
        f"{sheet.path} has no column {', '.join(missing)}. It needs {', '.join(required_columns)}, "
        f"and has: {', '.join(sheet.names)}.",
    )
    sheet.validate_rows()
    new_names = {name: column.lower() for column, name in matches.items()}
    return [{new_names.get(name, name): cell for name, cell in row.items()} for row in sheet.rows.values()]
