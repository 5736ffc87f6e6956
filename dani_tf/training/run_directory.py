"""`run.json`: the settings and the data fingerprint that a run started with, which a resume must match."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from data_tools.errors import require
from data_tools.io.files import PathLike, lock_directory, write_json
from data_tools.io.migrations import migrate_run_record
from data_tools.io.schema import FORMAT_VERSION, read_versioned_json, write_versioned_json

BUDGET_KEYS = ("steps", "max_minutes")
_PROGRESS_ENTRIES = ("checkpoints", "saved_model", "plan.json", "runs")


def pin_settings(
    run_directory: Path,
    settings: Mapping[str, Any],
    data_fingerprint: str,
    *,
    defaults: Mapping[str, Any],
    allow_longer_budget: bool = True,
) -> None:
    """Record the settings and the data of a new run, or raise `DaniError` if a resume changes them.

    Args:
        run_directory: The directory of `run.json`, whose `format_version` stays that of the run's start.
        settings: The settings, as JSON values.
        data_fingerprint: A digest of the training data.
        defaults: The value of each setting that the stored record lacks.
        allow_longer_budget: Whether a resume may increase `steps` or `max_minutes`.
    """
    path = run_directory / "run.json"
    with lock_directory(run_directory, "settings", wait=True):
        # A run without progress is overwritten, so that a mistyped flag can be corrected.
        if not _has_progress(run_directory):
            write_versioned_json(path, {"settings": settings, "data": data_fingerprint})
        missing_message = f"{path} is missing, so the run cannot be resumed. Train into a new directory."
        record = migrate_run_record(read_versioned_json(path, missing_message=missing_message), defaults)
        pinned = record["settings"]
        may_change_budget = allow_longer_budget and _is_budget_no_shorter(settings, pinned)
        mutable_keys = {"require_learning", *(BUDGET_KEYS if may_change_budget else ())}
        changed_keys = [key for key, value in settings.items() if pinned.get(key) != value]
        conflicts = [
            f"--{key} was {pinned.get(key)} and is now {settings[key]}"
            for key in changed_keys
            if key not in mutable_keys
        ]
        if record["data"] != data_fingerprint:
            conflicts.append("the data has changed (its training or validation scans, ages or diagnoses)")
        require(
            not conflicts,
            f"{run_directory} cannot be resumed: {'; '.join(conflicts)}. "
            "Restore that to resume, or train into a new directory.",
        )
        if changed_keys:
            write_json(path, {"format_version": record["format_version"], "settings": settings, "data": record["data"]})


def read_run_record(run_directory: PathLike) -> dict[str, Any]:
    """`run.json` after `migrate_run_record`. A run without progress is of the current format, with no `settings`."""
    path = Path(run_directory).expanduser() / "run.json"
    if _has_progress(path.parent) and path.exists():
        return migrate_run_record(read_versioned_json(path, missing_message=""))
    empty_record = migrate_run_record({"format_version": FORMAT_VERSION, "settings": {}, "data": ""})
    return empty_record | {"has_export_criterion": True}


def _has_progress(run_directory: Path) -> bool:
    return any((run_directory / name).exists() for name in _PROGRESS_ENTRIES)


def _is_budget_no_shorter(settings: Mapping[str, Any], pinned: Mapping[str, Any]) -> bool:
    """A budget in the other unit than the pinned one is always accepted."""
    return any(settings[key] is not None and settings[key] >= (pinned[key] or 0) for key in BUDGET_KEYS)
