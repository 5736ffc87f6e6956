"""Salted hashes of the training subjects' ids, which keep those subjects out of an evaluation.

The file is beside the exported model, not in it, so that the model can be shared.
"""

import json
import secrets
from collections.abc import Iterable
from pathlib import Path

from data_tools.errors import require
from data_tools.io.files import compute_digest, lock_directory, write_json
from data_tools.io.migrations import migrate_training_subjects

_FILE_NAME = "training_people.json"


def record_training_subjects(run_directory: Path, subjects: Iterable[str], initial_model: Path | None = None) -> None:
    """Write the hashes of `subjects`, and those of `initial_model`, the SavedModel that training starts from."""
    with lock_directory(run_directory, "settings", wait=True):
        # Inherited hashes are valid only under their own salt.
        salt, hashes = _read_hashes(initial_model.parent) if initial_model else (None, set())
        salt = salt or _read_hashes(run_directory)[0] or secrets.token_hex(16)
        hashes |= {_hash_subject(salt, subject) for subject in subjects}
        write_json(run_directory / _FILE_NAME, {"salt": salt, "hashes": sorted(hashes)})


def require_unseen_subjects(
    saved_model: Path, subjects: Iterable[str], known_training_subjects: Iterable[str] = ()
) -> None:
    """Raise `DaniError` if the model was trained on any of `subjects`, or there are `known_training_subjects`."""
    salt, hashes = _read_hashes(saved_model.parent)
    matches = (subject for subject in subjects if _hash_subject(salt, subject) in hashes)
    overlap = sorted({*known_training_subjects, *matches})
    require(
        not overlap,
        f"The model was trained on {len(overlap)} of the people to score ({', '.join(overlap[:10])}), which would bias "
        "its scores. Move them out of the split or, if they are other subjects with the same ids, rename them.",
    )


def _hash_subject(salt: str | None, subject: str) -> str:
    """The inner digest is the unsalted hash, which lets `migrate_training_subjects` add a salt without the ids."""
    return compute_digest(salt, compute_digest(subject))


def _read_hashes(run_directory: Path) -> tuple[str | None, set[str]]:
    """The salt and the salted hashes of a run. Without the file, the salt is None and the set is empty."""
    path = run_directory / _FILE_NAME
    if not path.exists():
        return None, set()
    content = migrate_training_subjects(json.loads(path.read_bytes()))
    return content["salt"], set(content["hashes"])
