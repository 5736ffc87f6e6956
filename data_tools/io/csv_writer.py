"""CSV files that a spreadsheet opens as text, never as formulas."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from data_tools.io.files import write_atomically

_FORMULA_PATTERN = re.compile(r"'*[=+\-@\t\r]")


def escape_cell(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe that `escape_cell` added."""
    return cell[1:] if cell.startswith("'") and _FORMULA_PATTERN.match(cell) else cell


def write_csv(path: Path, rows: Iterable[Mapping[str, object]], columns: Sequence[str] = ()) -> None:
    """Write `rows` atomically: `columns` first, then other keys in order of appearance. None is an empty cell."""
    rows = list(rows)
    header = list(dict.fromkeys([*columns, *(key for row in rows for key in row)]))
    with write_atomically(path) as temporary_path, temporary_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(escape_cell, header))
        writer.writerows([escape_cell(row.get(name)) for name in header] for row in rows)
