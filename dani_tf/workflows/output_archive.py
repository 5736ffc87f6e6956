"""Task manifests, and the archive of a previous run's outputs, which must neither be lost nor appear current."""

from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from data_tools.io.files import PathLike, read_json_or_empty, write_json
from data_tools.io.ledger import ARCHIVE_DIRECTORY, Ledger

_MANIFEST_DIRECTORY = ".done"
# The name of a case that is run without a cohort. Its files are at the top level of the output directory.
SINGLE_CASE_NAME = "alone"
Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class TaskManifest:
    """The record of a case's last run: its rows and its files relative to the output directory, or its error."""

    cache_key: str
    rows: Rows = field(default_factory=list)
    files: Sequence[PathLike] = ()
    error: str = ""

    def to_json(self) -> dict[str, Any]:
        return {"stamp": self.cache_key, "rows": self.rows, "files": list(map(str, self.files)), "error": self.error}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """Read `to_json`'s keys. A missing key is read as empty, so an empty dictionary matches no cache key."""
        return cls(
            content.get("stamp", ""), content.get("rows", []), content.get("files", ()), content.get("error", "")
        )


def _get_manifest_path(output_directory: Path, case_name: str) -> Path:
    return output_directory / _MANIFEST_DIRECTORY / f"{case_name}.json"


def read_task_manifest(output_directory: Path, case_name: str) -> TaskManifest:
    """Read a case's manifest. A missing or corrupt one is returned as empty."""
    return TaskManifest.from_json(read_json_or_empty(_get_manifest_path(output_directory, case_name)))


def write_task_manifest(output_directory: Path, case_name: str, manifest: TaskManifest) -> None:
    write_json(_get_manifest_path(output_directory, case_name), manifest.to_json())


def archive_outputs(output_directory: Path, relative_paths: Iterable[PathLike]) -> dict[Path, Path]:
    """Move those of `relative_paths` that exist to `earlier/`, and return a map from old to new absolute paths."""
    ledger = Ledger(output_directory)
    paths = dict.fromkeys(output_directory / path for path in relative_paths)
    archived = ledger.archive_files(path for path in paths if path.exists(follow_symlinks=False))
    for path in archived:
        ledger.remove_empty_parents(path)
    return archived


def archive_task_outputs(output_directory: Path, case_name: str) -> dict[Path, Path]:
    """Archive the files that a case's manifest lists, and delete the manifest."""
    archived = archive_outputs(output_directory, read_task_manifest(output_directory, case_name).files)
    _get_manifest_path(output_directory, case_name).unlink(missing_ok=True)
    return archived


def archive_obsolete_tasks(output_directory: Path, case_names: Container[str], subjects: Container[str]) -> None:
    """Archive each case that is not in `case_names`, if it is a single-scan run or belongs to one of `subjects`."""
    for manifest_path in output_directory.glob(f"{_MANIFEST_DIRECTORY}/*.json"):
        if manifest_path.stem not in case_names:
            rows = read_task_manifest(output_directory, manifest_path.stem).rows
            if manifest_path.stem == SINGLE_CASE_NAME or any(row.get("subject") in subjects for row in rows):
                archive_task_outputs(output_directory, manifest_path.stem)


def delete_superseded_files(output_directory: Path, archived: Mapping[Path, Path]) -> None:
    """Delete the `archived` files that are unmodified and now have a successor."""
    ledger = Ledger(output_directory)
    for path, destination in archived.items():
        if path.exists() and ledger.is_unmodified(destination):
            ledger.delete_file(destination)


def remove_empty_archive_directories(output_directory: Path) -> None:
    """Remove the empty directories of `earlier/`. No case may be running, as it might be moving a file there."""
    for directory, _, _ in (output_directory / ARCHIVE_DIRECTORY).walk(top_down=False):
        with suppress(OSError):
            directory.rmdir()
