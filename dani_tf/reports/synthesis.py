"""The figures and pages of `synthesize`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dani_tf.reports.charts import COLOURS, render_panels
from dani_tf.reports.page import encode_image_url, write_page
from dani_tf.reports.raster import (
    add_title,
    concatenate_images,
    convert_to_rgb,
    encode_gif,
    encode_png,
    resize_to_height,
)
from data_tools.io.files import write_bytes

# The number of samples in the montage, and of those shown beside their nearest training slices.
_MONTAGE_SAMPLE_COUNT = 24
_NOVELTY_SAMPLE_COUNT = 4
_MONTAGE_COLUMN_COUNT = 6
_WALK_FRAME_MS = 120


def _render_slice(plane: np.ndarray, height: int | None = None) -> np.ndarray:
    """Render an axial slice as RGB, with anterior at the top."""
    image = convert_to_rgb(plane[::-1])
    return resize_to_height(image, height) if height else image


def _render_montage(slices: np.ndarray, column_count: int) -> np.ndarray:
    """Tile `slices` (slice, row, column) into one image with `column_count` columns."""
    rows = np.split(slices, range(column_count, len(slices), column_count))
    return concatenate_images(
        [concatenate_images([_render_slice(plane, 1200 // column_count) for plane in row]) for row in rows], 0
    )


def render_novelty_figure(
    slices: np.ndarray, training: np.ndarray, matrix: np.ndarray, nearest: np.ndarray
) -> np.ndarray:
    """Render the samples that correlate most with a training slice, each beside its nearest training slices."""
    rows = []
    for sample_index in np.argsort(-matrix.max(axis=1))[:_NOVELTY_SAMPLE_COUNT]:
        real = [
            add_title(
                _render_slice(training[training_index], 240), f"Real, r = {matrix[sample_index, training_index]:.2f}"
            )
            for training_index in nearest[sample_index]
        ]
        rows.append(
            concatenate_images([add_title(_render_slice(slices[sample_index], 240), f"Sample {sample_index}"), *real])
        )
    return concatenate_images(rows, 0)


def write_slice_png(path: Path, plane: np.ndarray) -> None:
    write_bytes(path, encode_png(_render_slice(plane)))


def write_samples_report(
    output_directory: Path,
    slices: np.ndarray,
    walk: np.ndarray,
    novelty: Mapping[str, Any] | None,
    *,
    walk_columns: int,
) -> None:
    def draw_panel(axes: Any, _: int) -> None:
        axes.figure.colorbar(axes.imshow((novelty or {})["matrix"], aspect="auto", interpolation="nearest"))
        axes.set_ylabel("Sample", fontsize=9)

    write_bytes(
        output_directory / "walk.gif",
        encode_gif(
            [_render_slice(plane, 320) for plane in walk], frame_ms=_WALK_FRAME_MS, last_frame_ms=_WALK_FRAME_MS
        ),
    )
    images = {
        "samples": _render_montage(slices[:_MONTAGE_SAMPLE_COUNT], _MONTAGE_COLUMN_COUNT),
        "walk": _render_montage(walk, walk_columns),
    }
    if novelty:
        images["novelty"] = novelty["figure"]
    for name, image in images.items():
        write_bytes(output_directory / f"{name}.png", encode_png(image))
    write_page(
        output_directory / "report.html",
        "samples.html",
        images={name: encode_image_url(image) for name, image in images.items()},
        novelty=novelty,
        matrix=render_panels(["Correlation"], draw_panel, x_label="Training slice") if novelty else b"",
    )


def write_rating_page(path: Path, names: Sequence[str], slices: np.ndarray) -> None:
    """Write the raters' page. Real and synthetic slices are rendered identically, and nothing identifies them."""
    write_page(
        path, "deck.html", names=list(names), images=[encode_image_url(_render_slice(plane, 384)) for plane in slices]
    )


def write_ratings_report(path: Path, metrics: Mapping[str, Any]) -> None:
    raters = list(metrics["raters"].values())

    def draw_panel(axes: Any, index: int) -> None:
        for offset, colour, (kind, ratings) in zip((-0.2, 0.2), COLOURS, raters[index].items(), strict=False):
            axes.bar(np.arange(1, 6) + offset, ratings["counts"], 0.4, color=colour, label=kind.capitalize())
        axes.set_xticks(range(1, 6))
        axes.set_ylabel("Slices", fontsize=9)

    chart = render_panels([f"Rater {number + 1}" for number in range(len(raters))], draw_panel, x_label="Quality")
    write_page(path, "ratings.html", metrics=metrics, chart=chart)
