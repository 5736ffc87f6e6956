"""One subject's page and figures from `simulate`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dani_tf.analysis.brain_crop import BrainCrop, QuantisedImage
from dani_tf.models.ageing.forecast import Forecast
from dani_tf.reports.ageing_figures import (
    get_horizon_key,
    render_age_figure,
    render_animation,
    render_scenario_figure,
    subsample_evenly,
)
from dani_tf.reports.orthogonal_slices import OrthogonalSlices
from dani_tf.reports.page import (
    compute_percent_change,
    encode_image_url,
    format_ml,
    format_signed,
    select_key_regions,
    write_page,
)
from dani_tf.reports.raster import DEFAULT_CHANGE_LIMIT, encode_png
from dani_tf.reports.viewer.scene import Frame, Overlay, Scene, locate_qc_flags
from dani_tf.reports.volume_curves import render_volume_curves
from dani_tf.simulation.result import Simulation
from data_tools.io.files import write_bytes

# With more frames than these, each would get too few of the page's bytes.
MAX_AGES = 24
MAX_FORECASTS = 60
MAX_EARLIER_SCANS = 6
# If more than this fraction of the brain would saturate, the change limit is doubled.
_MAX_SATURATED_FRACTION = 0.05
# The chart has three panels a row.
_CHART_REGIONS = (
    *("total_brain", "ventricles", "white_matter"),
    *("left_hippocampus", "right_hippocampus", "grey_matter"),
    *("left_entorhinal_cortex", "right_entorhinal_cortex", "peripheral_grey_matter"),
)


@dataclass(frozen=True, eq=False)
class _RenderedForecast:
    """A forecast, its intensity change for the viewer, and its orthogonal views for the figures."""

    forecast: Forecast
    delta: QuantisedImage
    views: list[np.ndarray]


def write_subject_report(
    simulation: Simulation, subject: str, output_directory: Path, subdirectory: Path
) -> list[Path]:
    """Write `report.html` and its figures in `output_directory / subdirectory`, and return their relative paths."""
    prepared = simulation.prepared
    # Cohort labels may extend beyond dani's, and those voxels change too.
    crop = BrainCrop.from_scan(prepared.scan, np.maximum(prepared.labels, simulation.labels), prepared.normalisation)
    sample_views = OrthogonalSlices.from_prepared_scan(prepared).create_box_sampler(crop.box)
    baseline_views = sample_views(prepared.scan.signal[crop.box])
    scenarios: dict[str, list[Forecast]] = {}
    for forecast in simulation.forecasts:
        scenarios.setdefault(forecast.scenario.name, []).append(forecast)
    max_age_count = min(MAX_AGES, MAX_FORECASTS // len(scenarios))
    rendered = {
        name: [
            _render_forecast(entry, crop, sample_views, baseline_views)
            for entry in subsample_evenly(items, max_age_count)
            if entry.target_age != simulation.age
        ]
        for name, items in scenarios.items()
    }
    views = {}
    for name, items in rendered.items():
        views_by_age = {simulation.age: baseline_views} | {item.forecast.target_age: item.views for item in items}
        views[name] = dict(sorted(views_by_age.items()))

    regions = [region for region in _CHART_REGIONS if simulation.volumes.get(region, 0) > 0]
    change_limit = _select_change_limit(baseline_views, rendered)
    figure = render_age_figure(views[""], simulation.age, change_limit)
    files = {"ageing.png": encode_png(figure), "ageing.gif": render_animation(views[""], simulation.age)}
    if regions:
        files["volumes.svg"] = render_volume_curves(simulation, regions)
    if len(views) > 1:
        files["what_if.png"] = encode_png(
            render_scenario_figure(views, simulation.age, simulation.diagnosis, change_limit)
        )
    for name, content in files.items():
        write_bytes(output_directory / subdirectory / name, content)

    scene = _build_scene(simulation, crop, rendered, round(100 * change_limit))
    ages = {
        *(forecast.target_age for forecast in simulation.forecasts),
        *(scan.age for scan in simulation.earlier_scans),
    }
    write_page(
        output_directory / subdirectory / "report.html",
        "simulation.html",
        subject=subject,
        is_in_cohort=subdirectory != Path(),
        simulation=simulation,
        metadata=simulation.model.metadata,
        scene=scene.to_json(),
        omitted_ages=sorted(ages - {frame.time for frame in scene.series["Forecast"]}),
        furthest=[
            max(items, key=lambda entry: get_horizon_key(entry.target_age, simulation.age))
            for items in scenarios.values()
        ],
        key_regions=select_key_regions(regions),
        regions=regions,
        age_figure=encode_image_url(figure),
        curves=files.get("volumes.svg"),
        files=list(files),
    )
    return [subdirectory / name for name in (*files, "report.html")]


def _render_forecast(
    forecast: Forecast, crop: BrainCrop, sample_views: Callable, baseline_views: Sequence[np.ndarray]
) -> _RenderedForecast:
    """Render `forecast` within the brain's bounding box, which is much faster than copying the whole head."""
    change = np.zeros(crop.grid.shape, np.float32)
    change[forecast.mask[crop.box]] = forecast.intensity_change
    views = [before + delta for before, delta in zip(baseline_views, sample_views(change), strict=True)]
    change *= crop.gain
    return _RenderedForecast(forecast, QuantisedImage.from_signed_values(change, crop.grid), views)


def _select_change_limit(
    baseline_views: Sequence[np.ndarray], rendered: Mapping[str, Sequence[_RenderedForecast]]
) -> float:
    """Return the intensity change at which the maps saturate, as a fraction of white matter's intensity."""
    before = baseline_views[0]
    changes = (np.abs(item.views[0] - before)[before > 0] for items in rendered.values() for item in items)
    is_saturated = any(
        np.count_nonzero(change > DEFAULT_CHANGE_LIMIT) > _MAX_SATURATED_FRACTION * change.size for change in changes
    )
    return DEFAULT_CHANGE_LIMIT * (2 if is_saturated else 1)


def _build_scene(
    simulation: Simulation, crop: BrainCrop, rendered: Mapping[str, Sequence[_RenderedForecast]], limit: int
) -> Scene:
    prepared = simulation.prepared
    brain = crop.extract_brain(prepared.scan.signal)
    baseline_ml = simulation.volumes
    simulated_by_age = {scan.age: scan.is_simulated for scan in simulation.earlier_scans}
    simulated_by_age[simulation.age] = prepared.scan.is_simulated

    def build_frame(
        age: float, volumes: Mapping[str, float], image: QuantisedImage, delta: QuantisedImage | None = None
    ) -> Frame:
        captions = {
            region: f"{format_ml(ml, baseline_ml[region])} mL"
            + ("" if volumes is baseline_ml else f", {format_signed(compute_percent_change(ml, baseline_ml[region]))}%")
            for region, ml in volumes.items()
            if ml > 0 and baseline_ml.get(region, 0) > 0
        }
        is_simulated = bool(delta) or simulated_by_age[age]
        return Frame(
            f"Age {age:.4g}", image, delta, is_simulated=is_simulated, time=age, tick=f"{age:.4g}", captions=captions
        )

    earlier = subsample_evenly(simulation.earlier_scans, MAX_EARLIER_SCANS) if simulation.earlier_scans else []
    input_frames = [
        *(build_frame(scan.age, scan.volumes, scan.brain) for scan in earlier),
        build_frame(simulation.age, baseline_ml, brain),
    ]
    series = {}
    for name, items in rendered.items():
        forecast_frames = [
            build_frame(item.forecast.target_age, item.forecast.volumes, brain, item.delta) for item in items
        ]
        series[f"What if {name}" if name else "Forecast"] = sorted(
            [*input_frames, *forecast_frames], key=lambda frame: frame.time
        )
    frames = series["Forecast"]
    furthest = max(frames, key=lambda frame: (bool(frame.delta), get_horizon_key(frame.time, simulation.age)))
    overlay_title = f"Brightness against age {simulation.age:.4g}, in % of white matter's"
    return Scene(
        series=series,
        labels=crop.extract_labels(simulation.labels),
        regions=list(baseline_ml),
        anatomical_grid=prepared.normalisation.grid,
        overlay=Overlay(overlay_title, limit, low="darker", high="brighter", reference=brain),
        locations=locate_qc_flags(prepared.qc_flags, prepared.normalisation.grid),
        initial_frame=frames.index(furthest),
        labels_note=f"Labels stay as they are at age {simulation.age:.4g}.",
    )
