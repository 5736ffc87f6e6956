"""Line charts with shaded bands, as SVG from a template.

Each forecast has one. Matplotlib, which draws the other charts, would take a fifth of that command's time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dani_tf.reports.page import render_template

# In points: the plot area of a panel, and the pitch of the panels and of the legend's entries.
_PLOT_SIZE = (205, 135)
_PANEL_PITCH = (260, 195)
_LEGEND_PITCH = (195, 16)
_MAX_COLUMNS = 3
_MAX_TICK_INTERVALS = 5
_Y_MARGIN = 0.05


@dataclass(frozen=True)
class Series:
    """Data in one style. Those with a `label` are in the legend.

    A `line` has no markers, a `marked_line` has, and `markers` are not joined. A `band` is a polygon. A `span` is a
    polygon too, whose `y` is a fraction of the panel's height.
    """

    kind: Literal["line", "marked_line", "markers", "band", "span"]
    x: Sequence[float] | np.ndarray
    y: Sequence[float] | np.ndarray
    colour: str
    label: str = ""
    opacity: float = 1.0


def build_band(x: np.ndarray, low: np.ndarray, high: np.ndarray, colour: str, label: str, opacity: float = 1) -> Series:
    """The area between two curves."""
    return Series("band", np.r_[x, x[::-1]], np.r_[low, high[::-1]], colour, label, opacity)


def compute_ticks(low: float, high: float) -> np.ndarray:
    """The multiples within [`low`, `high`] of a round step: 1, 2, 2.5 or 5 times a power of ten."""
    min_step = (high - low) / _MAX_TICK_INTERVALS
    steps = np.array([1, 2, 2.5, 5, 10]) * 10.0 ** math.floor(math.log10(min_step))
    step = steps[steps >= min_step][0]
    return step * np.arange(math.ceil(low / step), math.floor(high / step) + 1)


def render_line_chart(panels: dict[str, list[Series]], x_range: tuple[float, float], x_label: str) -> bytes:
    """An SVG figure with a panel for each title, and one legend. Points that are not finite are left out."""
    column_count = min(_MAX_COLUMNS, len(panels))
    legend = {series.label: series for panel in panels.values() for series in panel if series.label}
    return render_template(
        "line_chart.svg",
        panels=[{"title": title, **_lay_out_panel(panel, x_range)} for title, panel in panels.items()],
        legend=list(legend.values()),
        column_count=column_count,
        row_count=math.ceil(len(panels) / column_count),
        plot_size=_PLOT_SIZE,
        panel_pitch=_PANEL_PITCH,
        legend_pitch=_LEGEND_PITCH,
        x_label=x_label,
    ).encode()


def _lay_out_panel(panel: list[Series], x_range: tuple[float, float]) -> dict[str, list]:
    """The ticks and the series of one panel, in points from the top left of its plot area."""
    values = np.concatenate([series.y for series in panel if series.kind != "span"])
    low, high = np.nanmin(values), np.nanmax(values)
    margin = _Y_MARGIN * (high - low or abs(high) or 1)
    y_range = low - margin, high + margin
    width, height = _PLOT_SIZE

    def convert_to_points(series: Series) -> list[list[float]]:
        y = np.interp(series.y, (0, 1) if series.kind == "span" else y_range, (height, 0))
        points = np.column_stack([np.interp(series.x, x_range, (0, width)), y])
        return points[np.isfinite(points).all(axis=1)].round(2).tolist()

    return {
        "x_ticks": [(tick, np.interp(tick, x_range, (0, width))) for tick in compute_ticks(*x_range)],
        "y_ticks": [(tick, np.interp(tick, y_range, (height, 0))) for tick in compute_ticks(*y_range)],
        "series": [(series, convert_to_points(series)) for series in panel],
    }
