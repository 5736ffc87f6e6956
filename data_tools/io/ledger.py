"""The ledger of an output directory: which of its files dani wrote, and whether they have been modified since.

Every overwrite and deletion consults it. A file that it cannot verify is moved to `earlier/` instead. Each file has an
entry of its own, so the jobs of an array need no common lock. A missing or damaged entry fails verification, so a
killed job can cause an unnecessary move, but no loss.
"""

import hashlib
import itertools
import os
import shutil
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from isal import isal_zlib

ARCHIVE_DIRECTORY = "earlier"
LEDGER_DIRECTORY = ".dani.ledger"
# A larger file is verified by its size and mtime. Its checksum is computed only if the mtime differs, as in a copy.
_MAX_BYTES_ALWAYS_CHECKSUMMED = 1 << 20
_CHUNK_BYTES = 1 << 20
_MAX_REPORTED_FILES = 5


def compute_checksum(path: Path) -> int:
    """The CRC-32 of a file. It has to detect edits, not forgeries, and adds little to the time of a write."""
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum = isal_zlib.crc32(chunk, checksum)
    return checksum


def list_files(path: Path) -> list[Path]:
    """All files under `path`, or `path` itself if it is a file. A symbolic link counts as a file."""
    if path.is_dir(follow_symlinks=False):
        return sorted(directory / name for directory, _, names in path.walk() for name in names)
    return [path] if path.exists(follow_symlinks=False) else []


@dataclass(frozen=True)
class Ledger:
    """The ledger of `directory`. Every `path` parameter is a file under that directory."""

    directory: Path

    @classmethod
    def find_for_path(cls, path: Path) -> Self | None:
        """The ledger of the nearest output directory above `path`. Files in hidden subdirectories have none."""
        for parent in path.parents:
            if (parent / LEDGER_DIRECTORY).is_dir():
                return cls(parent)
            if parent.name.startswith("."):
                break
        return None

    def is_recorded(self, path: Path) -> bool:
        """Whether dani wrote `path`. It may have been modified since."""
        return self._get_entry_path(path).exists()

    def is_unmodified(self, path: Path) -> bool:
        """Whether `path` exists, and has the content that dani wrote."""
        try:
            size, mtime_ns, checksum = map(int, self._get_entry_path(path).read_bytes().split())
            status = path.lstat()
        except FileNotFoundError, ValueError:
            return False
        if not stat.S_ISREG(status.st_mode) or status.st_size != size:
            return False
        has_same_mtime = status.st_mtime_ns == mtime_ns
        return (has_same_mtime and size > _MAX_BYTES_ALWAYS_CHECKSUMMED) or compute_checksum(path) == checksum

    def record_file(self, path: Path, source: Path) -> None:
        """Record that `path` has the content of `source`, which is `path` or is about to be renamed to it."""
        status = source.stat()
        self._get_entry_path(path).write_text(f"{status.st_size} {status.st_mtime_ns} {compute_checksum(source)}")

    def record_as_modified(self, path: Path) -> None:
        """Record that dani wrote `path`, and that its original content is unknown."""
        self._get_entry_path(path).write_text("")

    def delete_entry(self, path: Path) -> None:
        self._get_entry_path(path).unlink(missing_ok=True)

    def delete_file(self, path: Path) -> None:
        """Delete `path` and its entry. The caller has verified that it is unmodified."""
        path.unlink()
        self.delete_entry(path)

    def archive_files(self, paths: Iterable[Path]) -> dict[Path, Path]:
        """Move `paths` to `earlier/`, report those that are not verified, and return each file's new path."""
        destinations = {}
        unverified = []
        for path in paths:
            is_unmodified = self.is_unmodified(path)
            destinations[path] = self.move_to_archive(path, is_unmodified=is_unmodified)
            if not is_unmodified:
                unverified.append(destinations[path])
        self.report_preserved(unverified)
        return destinations

    def move_to_archive(self, path: Path, *, is_unmodified: bool = False) -> Path:
        """Move `path` to `earlier/`, and return its new path.

        An unmodified file keeps its entry, and may replace an unmodified predecessor. Any other file gets an unused
        name and no entry, so it is never replaced.
        """
        base = self.directory / ARCHIVE_DIRECTORY / path.relative_to(self.directory)
        stem, dot, extension = base.name.partition(".")
        numbered = (base.with_name(f"{stem}~{index}{dot}{extension}") for index in itertools.count(2))
        destination = next(
            candidate
            for candidate in itertools.chain([base], numbered)
            if not candidate.exists(follow_symlinks=False) or (is_unmodified and self.is_unmodified(candidate))
        )
        destination.parent.mkdir(parents=True, exist_ok=True)
        self.delete_entry(destination)
        shutil.move(path, destination)
        if is_unmodified:
            self._get_entry_path(path).replace(self._get_entry_path(destination))
        self.delete_entry(path)
        return destination

    def report_preserved(self, destinations: list[Path]) -> None:
        """Print the new paths of files that were archived because they could not be verified."""
        if destinations:
            remaining_count = len(destinations) - _MAX_REPORTED_FILES
            names = ", ".join(map(str, destinations[:_MAX_REPORTED_FILES]))
            names += f" and {remaining_count} more" if remaining_count > 0 else ""
            print(f"Edited, or not written by this release of dani, and so preserved as: {names}", file=sys.stderr)

    def remove_empty_parents(self, path: Path) -> None:
        with suppress(OSError):
            for parent in path.relative_to(self.directory).parents[:-1]:
                (self.directory / parent).rmdir()

    def _get_entry_path(self, path: Path) -> Path:
        key = os.fsencode(path.relative_to(self.directory).as_posix())
        return self.directory / LEDGER_DIRECTORY / hashlib.sha256(key).hexdigest()[:32]
