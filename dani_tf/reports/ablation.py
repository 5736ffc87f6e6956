"""The page and figure of `ablate`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dani_tf.reports.charts import COLOURS, render_panels
from dani_tf.reports.orthogonal_slices import OrthogonalSlices
from dani_tf.reports.page import encode_image_url, write_page
from dani_tf.reports.raster import add_title, concatenate_images, convert_to_rgb, encode_png
from data_tools.anatomy.label_schema import PAPER_REGIONS
from data_tools.io.files import write_bytes
from data_tools.preprocessing.normalisation import PreparedScan

_LOSS_TITLES = {"def": "Deformation loss", "vox": "Voxel loss", "reg": "Regional loss"}


def extract_ablation_views(
    baseline: PreparedScan, slices: tuple[int, int] | None, images: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return each image's column of the figure: three views through the modelled `slices` of `baseline`."""
    sampler = OrthogonalSlices.from_prepared_scan(baseline, slices=slices)
    return {name: concatenate_images(sampler.sample_views(image), 0) for name, image in images.items()}


def write_ablation_report(
    output_directory: Path,
    table: Sequence[Mapping[str, Any]],
    curves: Sequence[Mapping[str, Any]],
    views: Mapping[str, np.ndarray],
    subject_count: int,
    seed_count: int,
) -> None:
    figure = concatenate_images([add_title(convert_to_rgb(view), name) for name, view in views.items()])
    write_bytes(output_directory / "figure.png", encode_png(figure))
    regions = [region for region in PAPER_REGIONS if f"{region}_error" in table[0]]
    write_page(
        output_directory / "report.html",
        "ablation.html",
        table=table,
        regions=regions,
        figure=encode_image_url(figure),
        chart=_render_learning_curves(curves) if curves else None,
        subject_count=subject_count,
        seed_count=seed_count,
    )


def _render_learning_curves(curves: Sequence[Mapping[str, Any]]) -> bytes:
    """Render a panel for each validation loss, with a colour for each configuration and a line for each seed."""
    points = pd.DataFrame(curves)

    def draw_panel(axes: Any, index: int) -> None:
        loss_points = points[points["loss"] == list(_LOSS_TITLES)[index]]
        for colour, (training, seeds) in zip(COLOURS, loss_points.groupby("training", sort=False), strict=False):
            for _, line in seeds.groupby("seed"):
                axes.plot(line["step"], line["value"], color=colour, linewidth=1, label=training)

    return render_panels(list(_LOSS_TITLES.values()), draw_panel, x_label="Step")
