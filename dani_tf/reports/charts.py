"""Charts by Matplotlib, as SVG."""

import io
import threading
from collections.abc import Callable, Sequence
from typing import Any

COLOURS = ("#1f5fa8", "#d1620a", "#2a8a4a", "#a23b8c", "#7a6a00")
# Matplotlib is not safe to use from two threads at once.
_MATPLOTLIB_LOCK = threading.Lock()


def render_panels(titles: Sequence[str], draw_panel: Callable[[Any, int], None], *, x_label: str) -> bytes:
    """Render up to three panels a row, with one legend. `draw_panel` gets the axes and index of each of `titles`."""
    from matplotlib.figure import Figure  # Slow to import.

    column_count = min(3, len(titles))
    row_count = -(-len(titles) // column_count)
    width = 3.6 * column_count + 0.4
    height = 2.7 * row_count + 0.6
    with _MATPLOTLIB_LOCK:
        figure = Figure((width, height))
        figure.subplots_adjust(0.75 / width, 0.95 / height, 0.99, 1 - 0.3 / height, 0.28, 0.42)
        for index, title in enumerate(titles):
            axes = figure.add_subplot(row_count, column_count, index + 1)
            axes.set_title(title, fontsize=10, y=1)
            axes.set_xlabel(x_label, fontsize=9)
            # Automatic label placement would lay out every tick a second time.
            axes.xaxis.set_label_coords(0.5, -0.15)
            axes.yaxis.set_label_coords(-0.14, 0.5)
            axes.spines[["top", "right"]].set_visible(False)
            axes.locator_params(nbins=4)
            axes.tick_params(labelsize=9)
            draw_panel(axes, index)
        labels = {
            label: handle
            for axes in figure.axes
            for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
        figure.legend(labels.values(), labels, loc="lower center", ncols=4, frameon=False, fontsize=9)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
