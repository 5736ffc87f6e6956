"""The page of `evaluate`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.reports import verdicts
from dani_tf.reports.charts import COLOURS, render_panels
from dani_tf.reports.orthogonal_slices import OrthogonalSlices
from dani_tf.reports.page import encode_image_url, format_region, write_page
from dani_tf.reports.raster import add_title, concatenate_images, convert_to_rgb, render_change_map
from data_tools.anatomy.label_schema import PAPER_REGIONS
from data_tools.preprocessing.normalisation import PreparedScan


def write_evaluation_report(
    path: Path,
    metrics: Mapping[str, Any],
    rows: Sequence[Mapping[str, Any]],
    metadata: ModelMetadata | None,
    baseline: PreparedScan,
    images: Sequence[np.ndarray],
) -> None:
    """Write the page. `images` are the first subject's input, forecast and, if there is one, real follow-up."""
    sampler = OrthogonalSlices.from_prepared_scan(baseline)
    before, *others = (concatenate_images(sampler.sample_views(image), 0) for image in images)
    names = list(zip(("Forecast", "Real"), others, strict=False))
    columns = [add_title(convert_to_rgb(view), name) for name, view in (("Input", before), *names)]
    # Pixels outside either scan's brain mask show no change.
    columns += [
        add_title(render_change_map(np.where(view > 0, before, 0), view), f"{name} change") for name, view in names
    ]
    write_page(
        path,
        "evaluation.html",
        metrics=metrics,
        metadata=metadata,
        verdicts=verdicts,
        figure=encode_image_url(concatenate_images(columns)),
        chart=_render_error_chart(rows),
    )


def _render_error_chart(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """Plot each pair's volume errors against its interval or, with no follow-ups, each subject's rates against age."""
    if "method" not in rows[0]:
        columns = {region: region for region in PAPER_REGIONS}
        return _render_scatter({"model": rows}, columns, unit="% a year", x_column="age", x_label="Age")
    rate = "diagnosis_rate" if any(row["method"] == "diagnosis_rate" for row in rows) else "constant_rate"
    by_method = {method: [row for row in rows if row["method"] == method] for method in ("model", "copy", rate)}
    columns = {region: f"{region}_error" for region in PAPER_REGIONS if f"{region}_error" != verdicts.REDUNDANT_METRIC}
    return _render_scatter(by_method, columns, unit="error, % of brain", x_column="years", x_label="Years on")


def _render_scatter(
    by_method: Mapping[str, Sequence[Mapping[str, Any]]],
    columns: Mapping[str, str],
    *,
    unit: str,
    x_column: str,
    x_label: str,
) -> bytes:
    """Render a panel for each region of `columns` that the model's rows have, with a colour for each method."""
    regions = [region for region, column in columns.items() if column in by_method["model"][0]]

    def draw_panel(axes: Any, index: int) -> None:
        column = columns[regions[index]]
        for colour, (method, rows) in zip(COLOURS, by_method.items(), strict=False):
            points = [(row[x_column], row[column]) for row in rows if column in row]
            axes.plot(*zip(*points, strict=True), ".", color=colour, alpha=0.7, label=verdicts.METHODS[method].title)

    return render_panels([f"{format_region(region)} ({unit})" for region in regions], draw_panel, x_label=x_label)
