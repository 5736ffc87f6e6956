"""Rendering a page. User text is escaped, absolute paths are cut to file names, and an undefined name is an error."""

import base64
import io
import math
from collections.abc import Container, Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup
from PIL import Image

from dani_tf.reports.redaction import redact_paths
from data_tools.cohort.values import format_count
from data_tools.io.files import write_text

Row = Mapping[str, Any]
# The text of a table cell that has no number.
MISSING_VALUE = "\N{EN DASH}"
# The regions of a page's summary. Aligned scans have no hippocampi, so the last two replace them.
_KEY_REGIONS = ("total_brain", "ventricles", "left_hippocampus", "right_hippocampus", "grey_matter", "white_matter")


def select_key_regions(available: Container[str]) -> list[str]:
    return [region for region in _KEY_REGIONS if region in available][:4]


def encode_image_url(image: np.ndarray) -> str:
    """Encode a uint8 RGB image as a JPEG data URL."""
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=88)
    return encode_jpeg_url(buffer.getvalue())


def encode_jpeg_url(jpeg: bytes) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


def encode_svg_url(chart: bytes) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(chart).decode()


def format_region(region: str) -> str:
    return region.replace("_", " ").capitalize().replace("csf", "CSF").replace("Csf", "CSF")


def format_significant(number: float, digits: int = 4) -> str:
    return f"{number:z.{digits}g}"


def format_fixed(number: float | None, decimals: int = 1) -> str:
    return MISSING_VALUE if number is None or math.isnan(number) else f"{number:z.{decimals}f}"


def format_signed(number: float | None, decimals: int = 1) -> str:
    return MISSING_VALUE if number is None or math.isnan(number) else f"{number:+z.{decimals}f}"


def format_ml(ml: float | None, reference_ml: float | None = None) -> str:
    """Format a volume. `reference_ml` sets the number of decimals, so that all the cells of a column agree."""
    return format_fixed(ml, 1 if (reference_ml or ml or 0) >= 100 else 2)


def compute_percent_change(after: float, before: float) -> float:
    return 100 * (after / before - 1)


def is_unusual(centile: float | None) -> bool:
    """Return whether `centile` is outside the central 90% of healthy subjects."""
    return centile is not None and (centile < 5 or centile > 95)


@cache
def _read_static(name: str) -> Markup:
    """Return a script or style sheet for inlining, as a page must need no other file."""
    return Markup((files("dani_tf.reports") / "static" / name).read_text(encoding="utf-8"))


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("dani_tf.reports"),
    autoescape=True,
    finalize=redact_paths,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters.update(
    region=format_region,
    g=format_significant,
    fixed=format_fixed,
    signed=format_signed,
    ml=format_ml,
    svg=encode_svg_url,
)
_ENVIRONMENT.filters.update(with_count=format_count, percent_from=compute_percent_change)
_ENVIRONMENT.tests.update(unusual=is_unusual)
_ENVIRONMENT.globals.update(read_static=_read_static)


def render_template(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(**values)


def write_page(path: Path, template: str, **values: Any) -> None:
    """Render `template` to `path`. With `is_in_cohort=True`, the page links to the index in the parent directory."""
    write_text(path, render_template(template, **values))
