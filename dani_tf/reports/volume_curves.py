"""The chart of one subject's regional volumes against age."""

from collections.abc import Iterator, Sequence

import numpy as np

from dani_tf.progression.normative_model import CENTILE_LEVELS, NORMATIVE_AGE_RANGE
from dani_tf.progression.prediction_intervals import Z_90
from dani_tf.reports.charts import COLOURS
from dani_tf.reports.line_chart import Series, build_band, render_line_chart
from dani_tf.reports.page import format_region
from dani_tf.simulation.result import Simulation

_POINT_COUNT = 40
# The age axis extends by this fraction of the plotted range on each side, and by at least a year.
_MARGIN_FRACTION = 0.1
_OUTER_BAND_COLOUR = "#e9edf2"
_INNER_BAND_COLOUR = "#d8dfe8"
_MEDIAN_COLOUR = "#9aa6b5"
_SPARSE_AGE_COLOUR = "#f2c14e"
_EXTRAPOLATION_COLOUR = "#c0392b"


def render_volume_curves(simulation: Simulation, regions: Sequence[str]) -> bytes:
    """Render each region's forecasts and intervals as SVG, over the normative range for the subject's head size."""
    plotted_ages = [
        *(age for age, _ in simulation.measured),
        *(forecast.target_age for forecast in simulation.forecasts),
    ]
    margin = max(1.0, _MARGIN_FRACTION * (max(plotted_ages) - min(plotted_ages)))
    age_limits = min(plotted_ages) - margin, max(plotted_ages) + margin

    def build_panel(region: str) -> list[Series]:
        build_range = _build_centiles if simulation.normative_model else _build_cohort_range
        ages, volumes = zip(*((age, ml[region]) for age, ml in simulation.measured), strict=True)
        return [
            *build_range(simulation, region, age_limits),
            *_build_extrapolation_spans(simulation, age_limits),
            *_build_forecasts(simulation, region),
            Series("markers", ages, volumes, "black", "Measured"),
        ]

    return render_line_chart(
        {f"{format_region(region)} (mL)": build_panel(region) for region in regions}, age_limits, "Age"
    )


def _build_centiles(simulation: Simulation, region: str, age_limits: tuple[float, float]) -> Iterator[Series]:
    ages = np.clip(np.linspace(*age_limits, _POINT_COUNT), *NORMATIVE_AGE_RANGE)
    volumes = simulation.normative_model.compute_centile_volumes(region, ages) if simulation.normative_model else None
    if volumes is not None:
        by_centile = dict(zip(CENTILE_LEVELS, np.maximum(volumes, 0), strict=True))
        yield build_band(ages, by_centile[5], by_centile[95], _OUTER_BAND_COLOUR, "Healthy, centiles 5-95")
        yield build_band(ages, by_centile[25], by_centile[75], _INNER_BAND_COLOUR, "Healthy, centiles 25-75")
        yield Series("line", ages, by_centile[50], _MEDIAN_COLOUR)


def _build_cohort_range(simulation: Simulation, region: str, age_limits: tuple[float, float]) -> Iterator[Series]:
    """Yield the training cohort's 90% range, for aligned scans, which have no normative model.

    That range is of dani's labels. Cohort labels may differ greatly from those, so they get no range.
    """
    metadata = simulation.model.metadata
    if not (
        metadata.space.aligned and region in metadata.space.regions and simulation.labels is simulation.prepared.labels
    ):
        return
    ages = np.clip(np.linspace(*age_limits, _POINT_COUNT), *metadata.age_range)
    column = metadata.space.regions.index(region)
    log_median = metadata.normative_curves.compute_log_size(ages, simulation.diagnosis)[:, column]
    intracranial_ml = simulation.volumes["intracranial"]
    low, high = (
        intracranial_ml * np.exp(log_median + z * metadata.normative_curves.spread[column]) for z in (-Z_90, Z_90)
    )
    yield build_band(ages, low, high, _OUTER_BAND_COLOUR, "90% of the training cohort")


def _build_extrapolation_spans(simulation: Simulation, age_limits: tuple[float, float]) -> Iterator[Series]:
    """Yield spans for the ages and horizons at which the model's rates are extrapolated."""
    metadata = simulation.model.metadata
    covered = metadata.get_age_range(simulation.diagnosis) if metadata.prior_name else metadata.covered_ages
    label = "No rates at this age" if metadata.prior_name else "Few training people of this age"
    for low, high in _subtract_interval(age_limits, covered):
        yield Series("span", (low, high, high, low), (0, 0, 1, 1), _SPARSE_AGE_COLOUR, label, opacity=0.2)
    follow_up_limits = simulation.age - metadata.covered_years, simulation.age + metadata.covered_years
    ages = [simulation.age, *(forecast.target_age for forecast in simulation.forecasts)]
    for low, high in _subtract_interval((min(ages), max(ages)), follow_up_limits) if metadata.has_follow_ups else ():
        label = f"Beyond the {metadata.covered_years:g} years of follow-up"
        yield Series("span", (low, high, high, low), (0.96, 0.96, 1, 1), _EXTRAPOLATION_COLOUR, label, opacity=0.3)


def _subtract_interval(age_limits: tuple[float, float], inner: tuple[float, float]) -> list[tuple[float, float]]:
    """Return the non-empty parts of `age_limits` below and above `inner`."""
    return [(low, high) for low, high in ((age_limits[0], inner[0]), (inner[1], age_limits[1])) if low < high]


def _build_forecasts(simulation: Simulation, region: str) -> Iterator[Series]:
    baseline_ml = simulation.volumes[region]
    names = dict.fromkeys(forecast.scenario.name for forecast in simulation.forecasts)
    for colour, name in zip(COLOURS, names, strict=False):
        forecasts = [forecast for forecast in simulation.forecasts if forecast.scenario.name == name]
        band = {
            forecast.target_age: forecast.intervals[region] for forecast in forecasts if region in forecast.intervals
        }
        # The what-ifs' bands would hide the forecast's. The table has their limits.
        if band and not name:
            rows = sorted(
                (age, *limits) for age, limits in ({simulation.age: (baseline_ml, baseline_ml)} | band).items()
            )
            ages, low, high = np.transpose(rows)
            yield build_band(ages, low, high, colour, "90% interval of the forecast", opacity=0.2)
        points = {simulation.age: baseline_ml} | {
            forecast.target_age: forecast.volumes[region] for forecast in forecasts
        }
        ages, volumes = np.transpose(sorted(points.items()))
        yield Series("marked_line", ages, volumes, colour, f"What if {name}" if name else "Forecast")
