"""Atomic writes, output directories, locks, digests and safe file names."""

import filecmp
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from data_tools.errors import DaniError, require
from data_tools.io.ledger import LEDGER_DIRECTORY, Ledger, list_files

PathLike = str | os.PathLike[str]


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` if the block succeeds.

    In an output directory, the write is recorded in the ledger, and a modified or foreign file at `path` is first moved
    to `earlier/`. The temporary name is fixed, so a run removes what a killed one left. Callers hold the directory's
    lock.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.partial")
    _remove_path(temporary_path)
    try:
        yield temporary_path
        ledger = Ledger.find_for_path(path)
        if not ledger:
            _replace_path(temporary_path, path)
        elif temporary_path.is_dir():
            _replace_output_directory(ledger, temporary_path, path)
        else:
            preserve_existing_file(ledger, path, temporary_path)
            ledger.record_file(path, temporary_path)
            _replace_path(temporary_path, path)
    finally:
        _remove_path(temporary_path)


def _replace_path(source: Path, path: Path) -> None:
    backup_path = path.with_name(f".{path.name}.old")
    if path.is_dir():
        _remove_path(backup_path)
        path.rename(backup_path)
    source.replace(path)
    _remove_path(backup_path)


def preserve_existing_file(ledger: Ledger, path: Path, replacement: Path) -> None:
    """Archive whatever is at `path`, unless dani wrote it and it is unmodified, or it is identical to `replacement`."""
    is_file = path.is_file(follow_symlinks=False)
    if not (is_file and (ledger.is_unmodified(path) or filecmp.cmp(path, replacement, shallow=False))):
        ledger.archive_files(list_files(path))


def _replace_output_directory(ledger: Ledger, source: Path, path: Path) -> None:
    """Replace the directory `path` with `source`. Modified files are archived, and foreign files keep their paths.

    Foreign files are in `earlier/` during the swap, where a kill cannot lose them. If no file in `path` is recorded, an
    earlier release wrote it. Its outputs cannot be told from foreign files, so all of them stay in `earlier/`.
    """
    old_files = list_files(path)
    recorded = set(filter(ledger.is_recorded, old_files))
    archived = {file: ledger.move_to_archive(file) for file in old_files if not ledger.is_unmodified(file)}
    for file in recorded:
        ledger.delete_entry(file)
    for file in list_files(source):
        ledger.record_file(path / file.relative_to(source), file)
    _replace_path(source, path)
    for file in archived.keys() - recorded if recorded else ():
        if not file.exists(follow_symlinks=False):
            file.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(archived[file], file)
            ledger.remove_empty_parents(archived.pop(file))
    ledger.report_preserved(list(archived.values()))


def remove_outputs(output_directory: Path, paths: Iterable[Path]) -> None:
    """Remove obsolete files of `output_directory`: delete those that are unmodified, and archive the others."""
    ledger = Ledger(output_directory)
    unverified = []
    for path in paths:
        if ledger.is_unmodified(path):
            ledger.delete_file(path)
        else:
            unverified += list_files(path)
    ledger.archive_files(unverified)


def write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, content: Any, *, indent: int | None = 1) -> None:
    write_text(path, json.dumps(content, indent=indent, allow_nan=False) + "\n")


def read_json_or_empty(path: Path) -> dict[str, Any]:
    """Read a JSON object that records finished work. A missing or damaged file gives {}, so the work is repeated."""
    with suppress(FileNotFoundError, ValueError):
        return json.loads(path.read_bytes())
    return {}


def claim_output_directory(path: PathLike, command: str, *, inputs: Iterable[Path] = ()) -> Path:
    """Make `path` the output directory of `command`. Raises `DaniError` if it has one of `inputs` or foreign files."""
    directory = Path(path).expanduser().resolve()
    marker = directory / f".dani-{command.replace(' ', '-')}"
    require(directory.is_dir() or not directory.exists(), f"{directory} is a file. Give a directory for the output.")
    for source in inputs:
        require(
            not source.resolve().is_relative_to(directory),
            f"The input {source} is inside the output folder {directory}. Choose another output directory.",
        )
    directory.mkdir(parents=True, exist_ok=True)
    # List the directory before testing for the marker: a sibling job writes the marker before anything else.
    is_occupied = any(directory.iterdir())
    require(
        not is_occupied or marker.exists(),
        f"{directory} holds files that `dani {command}` did not write. Choose a new or empty directory.",
    )
    marker.touch()
    (directory / LEDGER_DIRECTORY).mkdir(exist_ok=True)
    return directory


@contextmanager
def lock_directory(directory: Path, part: str = "all", *, wait: bool = False) -> Iterator[None]:
    """Hold the lock named `part` in `directory`. Without `wait`, raise `DaniError` if another process holds it."""
    (directory / ".locks").mkdir(exist_ok=True)
    lock = filelock.FileLock(directory / ".locks" / part)
    try:
        lock.acquire(blocking=wait)
    except filelock.Timeout:
        raise DaniError(
            f"Another job is writing {directory} (part: {part}). Wait for it, or choose another directory."
        ) from None
    try:
        yield
    finally:
        lock.release()


def compute_digest(*parts: object) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of `parts` as JSON."""
    return hashlib.sha256(json.dumps(parts, default=str, sort_keys=True).encode()).hexdigest()[:16]


def compute_file_digest(paths: Iterable[Path]) -> str:
    """Return a digest of the contents of `paths`, which does not depend on their names."""
    hashes = []
    for path in paths:
        with path.open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return compute_digest(hashes)


def build_safe_name(text: str) -> str:
    """Return a file name for any id. A digest keeps ids distinct on a case-insensitive file system."""
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', text).strip('_-')[:48] or 'id'}-{compute_digest(text)[:8]}"
