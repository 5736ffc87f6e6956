"""Upgrades of what earlier releases stored. Each is applied once, where its file is opened, and rewrites no content.

Checkpoints have the same layout in every format, and need no upgrade.
"""

import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from data_tools.errors import DaniError
from data_tools.io.files import build_safe_name, compute_digest, lock_directory
from data_tools.io.ledger import Ledger
from data_tools.io.schema import MANIFEST_NAME, read_versioned_json

JsonObject = dict[str, Any]

# The labels of a record's volumes, in their stored order. Format 2 added the substructures.
FORMAT_1_LABELS = (
    1, 4, 11, 23, 30, 31, 32, 35, 36, 37, 38, 39, 40, 41, 47, 48, 51, 52, 55, 56, 57, 58, 59, 60, 61, 62, 81, 82,
    102, 103, 138, 139, 144, 145, 154, 155, 190, 191, 198, 199,
)  # fmt: skip
FORMAT_2_LABELS = tuple(
    sorted((*FORMAT_1_LABELS, 2, 49, 50, 116, 117, 122, 123, 132, 133, 166, 167, 168, 169, 170, 171))
)
# The time budget, by command, of a stored run that recorded neither `steps` nor `max_minutes`.
UNBUDGETED_RUN_MINUTES = {"train": 10.0, "denoise train": 20.0, "synthesize train": 30.0}
# Releases without excluded.csv recorded `--exclude` only as a row of left_out.csv with this reason.
LEGACY_EXCLUSION_REASON = "It was named in --exclude."
_FORMAT_1_LOSS_WEIGHTS = {"weight_vox": 5.0, "weight_b": 0.001}


def migrate_manifest(manifest: JsonObject) -> JsonObject:
    """Upgrade the `manifest.json` of prepared data. Format 1 has no substructures, so their volumes are 0."""
    space = _migrate_space(manifest["space"])

    def migrate_record(record: JsonObject) -> JsonObject:
        record = migrate_cache_entry(record)
        if not space["parts"]:
            record["volumes"] = {source: _add_substructures(ml) for source, ml in record["volumes"].items()}
        return record

    splits = {split: list(map(migrate_record, records)) for split, records in manifest["splits"].items()}
    return manifest | {"space": space, "splits": splits}


def migrate_cache_entry(entry: JsonObject) -> JsonObject:
    """Upgrade a scan's cache entry, which may lack quality-control flags. No cache key of format 1 is looked up."""
    return {"spoilt": [], "findings": []} | entry


def _migrate_space(space: JsonObject) -> JsonObject:
    return {"parts": False} | space


def _add_substructures(volumes_ml: list[float]) -> list[float]:
    ml_by_label = dict(zip(FORMAT_1_LABELS, volumes_ml, strict=True))
    return [ml_by_label.get(label, 0.0) for label in FORMAT_2_LABELS]


def migrate_model_metadata(metadata: JsonObject) -> JsonObject:
    """Upgrade the `assets.extra/dani.json` of a SavedModel of any `kind`."""
    if metadata["kind"] == "denoiser":
        return {"guided": False} | metadata
    if metadata["kind"] != "ageing":
        return metadata
    metadata = {"is_calibrated": True, "rates": None, "typical_ml": None, "evidence": {}, "started_from": ""} | metadata
    metadata["space"] = _migrate_space(metadata["space"])
    metadata["rates"] = _migrate_rate_table(metadata["rates"])
    metadata["settings"] = {"require_learning": True} | metadata["settings"]
    if not metadata["evidence"]:
        # The gain of release 0.1.0 corrects for that release's measurement of the ventricles, and for no other.
        metadata["pace"] = metadata["pace"] | {"gain": 1.0}
    return metadata


def _migrate_rate_table(table: JsonObject | None) -> JsonObject | None:
    return table and {"is_fitted": False} | table | {"under": _migrate_rate_table(table["under"])}


def migrate_run_record(record: JsonObject, defaults: Mapping[str, Any] | None = None) -> JsonObject:
    """Upgrade a run's `run.json`. A resumed run keeps the behaviour of the release that started it.

    Args:
        record: The stored `format_version`, `settings` and `data`.
        defaults: The value of each setting that the run is older than.

    Returns:
        The stored keys, and these derived ones, which must not be written back: `has_export_criterion`,
        `has_rate_table`, `has_guided_denoiser`, and `setting_defaults`, the defaults that differed in that release.
    """
    settings = record["settings"]
    is_format_1 = record["format_version"] == 1
    setting_defaults: JsonObject = {}
    if is_format_1 and "generator" in settings:
        setting_defaults |= _FORMAT_1_LOSS_WEIGHTS
        if settings["preset"] == "paper_small":
            setting_defaults["learning_rate"] = settings["learning_rate"]
    return record | {
        "settings": {**(defaults or {}), **settings},
        "has_export_criterion": "require_learning" in settings,
        "has_rate_table": not is_format_1,
        "has_guided_denoiser": not is_format_1,
        "setting_defaults": setting_defaults,
    }


def migrate_training_subjects(content: JsonObject | list[str]) -> JsonObject:
    """Upgrade `training_people.json`. A bare list holds unsalted digests, which are hashed again under a new salt."""
    if not isinstance(content, list):
        return content
    salt = secrets.token_hex(16)
    return {"salt": salt, "hashes": sorted(compute_digest(salt, digest) for digest in content)}


def migrate_ablation_scores(arrays: Mapping[str, Any]) -> JsonObject:
    """Upgrade the arrays of one ablation run's scores, which may lack the JSON text of its learning curves."""
    return {"curves": "[]", **arrays}


def migrate_exclusion_rows(rows: Iterable[Mapping[str, str]]) -> list[dict[str, str]]:
    """Convert the rows of `left_out.csv` that have `LEGACY_EXCLUSION_REASON` to rows of `excluded.csv`."""
    legacy_rows = (row for row in rows if row["reason"] == LEGACY_EXCLUSION_REASON)
    return [{"subject": row["subject"], "path": row["source"]} for row in legacy_rows]


def migrate_prepared_directory(directory: Path) -> None:
    """Add the cache files and shards of an unrecorded manifest to the ledger, so that `prepare` can replace them.

    The manifest was written after them, so a file with a later mtime counts as modified. Tables and pages stay
    unrecorded, and are therefore archived when their content changes.
    """
    ledger = Ledger(directory)
    manifest_path = directory / MANIFEST_NAME
    if ledger.is_recorded(manifest_path) or not manifest_path.exists():
        return
    with lock_directory(directory, "shards", wait=True):
        try:
            manifest = read_versioned_json(manifest_path, missing_message="")
        except DaniError:
            return
        manifest_mtime_ns = manifest_path.stat().st_mtime_ns
        for path in _list_manifest_files(directory, manifest):
            if ledger.is_recorded(path) or not path.is_file():
                continue
            if path.stat().st_mtime_ns <= manifest_mtime_ns:
                ledger.record_file(path, path)
            else:
                ledger.record_as_modified(path)
        # The other jobs of an array skip this function once the manifest is recorded.
        ledger.record_as_modified(manifest_path)


def _list_manifest_files(directory: Path, manifest: JsonObject) -> Iterable[Path]:
    """Yield the shards, markers and cache files of `manifest`, as releases without a ledger named them."""
    for split, records in manifest["splits"].items():
        marker = compute_digest([(record["key"], record["age"], record["diagnosis"]) for record in records])
        yield directory / split / f".{marker}"
        yield from directory.glob(f"{split}/slice_[0-9][0-9][0-9].tfrecord")
        for record in records:
            yield directory / "people" / f"{build_safe_name(record['subject'])}.json"
            yield from (directory / "scans" / f"{record['key']}.{suffix}" for suffix in ("npz", "jpg", "json"))
