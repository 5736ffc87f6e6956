"""The figures of `simulate`, for a paper or a talk.

`views` has the orthogonal slices at each age, with the input's at `baseline_age`. `change_limit` is the intensity
change at which a change map saturates.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dani_tf.reports.raster import (
    add_title,
    concatenate_images,
    convert_to_rgb,
    draw_texts,
    encode_gif,
    render_change_map,
    render_colour_bar,
    resize_to_height,
)

_MAX_FIGURE_AGES = 5


def subsample_evenly(items: Sequence[Any], max_count: int) -> list[Any]:
    """Return at most `max_count` evenly spaced items, including the first and the last."""
    return [items[index] for index in np.unique(np.linspace(0, len(items) - 1, max_count).round().astype(int))]


def get_horizon_key(age: float, baseline_age: float) -> tuple[float, float]:
    """Return a sort key by distance from `baseline_age`. Of two equally distant ages, the later sorts last."""
    return round(abs(age - baseline_age), 6), age


def render_age_figure(views: Mapping[float, list[np.ndarray]], baseline_age: float, change_limit: float) -> np.ndarray:
    """Render several ages and the change map of the furthest, about 20 cm wide at 300 dpi."""
    furthest = max(views, key=lambda age: get_horizon_key(age, baseline_age))
    images = {
        _format_title(age, baseline_age): convert_to_rgb(concatenate_images(views[age], 0))
        for age in subsample_evenly(list(views), _MAX_FIGURE_AGES)
    }
    images[f"Change to {furthest:.4g}"] = render_change_map(
        concatenate_images(views[baseline_age], 0), concatenate_images(views[furthest], 0), change_limit
    )
    return _compose_figure(images, change_limit, is_volume=len(views[baseline_age]) > 1)


def render_scenario_figure(
    views: Mapping[str, Mapping[float, list[np.ndarray]]], baseline_age: float, diagnosis: str, change_limit: float
) -> np.ndarray:
    """Render the input, each scenario at the furthest age, and each scenario's change map."""
    furthest = max(views[""], key=lambda age: get_horizon_key(age, baseline_age))
    baseline = concatenate_images(views[""][baseline_age], 0)
    final_views = {name: concatenate_images(by_age[furthest], 0) for name, by_age in views.items()}
    captions = {name: f"if {name.replace('@', ' from ')}" if name else diagnosis for name in views}
    images = {f"{_format_title(baseline_age, baseline_age)}\n{diagnosis}": convert_to_rgb(baseline)}
    images |= {
        f"{_format_title(furthest, baseline_age)}\n{captions[name]}": convert_to_rgb(view)
        for name, view in final_views.items()
    }
    images |= {
        f"Change\n{captions[name]}": render_change_map(baseline, view, change_limit)
        for name, view in final_views.items()
    }
    return _compose_figure(images, change_limit, is_volume=len(views[""][baseline_age]) > 1)


def render_animation(views: Mapping[float, list[np.ndarray]], baseline_age: float) -> bytes:
    return encode_gif(
        [
            add_title(convert_to_rgb(concatenate_images(view)), _format_title(age, baseline_age))
            for age, view in views.items()
        ]
    )


def _format_title(age: float, baseline_age: float) -> str:
    return f"Age {age:.4g} ({'input' if age == baseline_age else 'simulated'})"


def _compose_figure(images: Mapping[str, np.ndarray], change_limit: float, *, is_volume: bool) -> np.ndarray:
    """Concatenate titled columns, with a colour bar under the last."""
    columns = [resize_to_height(image, 2 * len(image)) for image in images.values()]
    width = columns[0].shape[1]
    # A single slice may be in any plane, so it gets no side labels.
    if is_volume:
        columns[0] = draw_texts(columns[0], {"L": (24, 24), "R": (width - 24, 24)}, 28)
    colour_bar = render_colour_bar(width, 22, change_limit)
    footers = [*[np.zeros_like(colour_bar)] * (len(columns) - 1), colour_bar]
    return concatenate_images(
        [
            np.vstack([add_title(column, name, scale=2), footer])
            for name, column, footer in zip(images, columns, footers, strict=True)
        ]
    )
