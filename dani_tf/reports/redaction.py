"""Removing directory names from the text of a page. A directory may be named after a participant."""

import re
from pathlib import PurePath

from markupsafe import Markup

# An absolute path starts a word, a quotation or a parenthesis, with a POSIX root, a drive letter or a UNC prefix.
_START = r"(?<![^\s(\[=])"
_ROOT = r"(?:/|[A-Za-z]:[\\/]+|\\\\+)(?=\S)"
_FILE_NAME_END = r"""\.(?i:nii|gz|mgh|mgz|hdr|img|dcm|csv|tsv|xlsx|json)['":,.)]*\s"""
# A directory name may contain spaces, so a match extends to the last separator before a file extension or another path.
_DIRECTORIES = re.compile(rf"""{_START}(['"]?){_ROOT}(?:(?:(?!{_FILE_NAME_END}|[\s(]['"]?{_ROOT}).)*[\\/])?""")


def redact_paths(value: object) -> object:
    """Cut an absolute path, or each absolute path in a text, to its last component. Other values are unchanged."""
    if isinstance(value, PurePath) and value.is_absolute():
        return value.name
    if isinstance(value, str) and not isinstance(value, Markup) and not value.startswith("data:"):
        return _DIRECTORIES.sub(r"\1", value)
    return value
