"""The format version of prepared data, runs and models, and the JSON files that carry it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from data_tools.errors import DaniError, require
from data_tools.io.files import write_json

FORMAT_VERSION = 2
MANIFEST_NAME = "manifest.json"


def read_versioned_json(path: Path, *, missing_message: str) -> dict[str, Any]:
    """Read a JSON object that has a `format_version` of at most `FORMAT_VERSION`.

    Raises:
        DaniError: With `missing_message` if `path` is not a file, or if the file is damaged or of a newer format.
    """
    require(path.is_file(), missing_message)
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise DaniError(f"{path} is damaged, or was not written by dani ({error}).") from error
    require(
        version <= FORMAT_VERSION,
        f"{path} has format version {version}, and this dani reads up to {FORMAT_VERSION}. Upgrade dani.",
    )
    return content


def write_versioned_json(path: Path, content: Mapping[str, Any], *, indent: int | None = 1) -> None:
    """Write `content` atomically, with the current `format_version` as its first key."""
    write_json(path, {"format_version": FORMAT_VERSION, **content}, indent=indent)
