"""The page of `cohort`."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from dani_tf.reports.charts import COLOURS, render_panels
from dani_tf.reports.page import write_page
from data_tools.cohort.cohort import DIAGNOSES, SPLITS, Cohort, Exclusion, Visit
from data_tools.cohort.summary import format_cohort_size, list_cohort_warnings
from data_tools.dataset.manifest import MIN_FOLLOW_UP_YEARS, is_same_field_strength

# The page stays small for any cohort. The two CSV files hold every row.
_MAX_LISTED_SCANS = 200
_MAX_EXAMPLES = 20
_MAX_BIN_COUNT = 30
_BIN_WIDTHS_YEARS = (0.25, 0.5, 1, 2, 5)


def _compute_intervals(visits: Sequence[Visit]) -> list[float]:
    """Return the years between a subject's consecutive visits."""
    return [later.age - earlier.age for earlier, later in pairwise(visits)]


def _compute_longest_follow_up(visits: Sequence[Visit]) -> float:
    """Return the longest interval in years among the pairs that training can use, or 0 if there is none."""
    # With no known field strength, every visit matches whichever is tried.
    strengths = {visit.field_strength for visit in visits if visit.field_strength} or {3.0}
    ages = (
        [visit.age for visit in visits if is_same_field_strength(visit.field_strength, tesla)] for tesla in strengths
    )
    longest = max(paired[-1] - paired[0] for paired in ages)
    return longest if longest >= MIN_FOLLOW_UP_YEARS else 0.0


def _summarise_group(name: str, subjects: Sequence[Sequence[Visit]]) -> dict[str, Any]:
    follow_up_years = [years for years in map(_compute_longest_follow_up, subjects) if years]
    return {
        "name": name,
        "subject_count": len(subjects),
        "scan_count": sum(map(len, subjects)),
        "ages": np.percentile([visits[0].age for visits in subjects], [0, 50, 100]),
        "longitudinal_count": len(follow_up_years),
        "years": np.percentile(follow_up_years, [50, 100]) if follow_up_years else None,
        "conversion_count": sum(len({visit.diagnosis for visit in visits}) > 1 for visits in subjects),
    }


def _render_histogram(title: str, x_label: str, values: Mapping[str, Sequence[float]]) -> bytes | None:
    """Render a histogram stacked by diagnosis, with bins centred on round numbers. Return None without values."""
    non_empty = {name: group_values for name, group_values in values.items() if group_values}
    if not non_empty:
        return None
    low = min(map(min, non_empty.values()))
    high = max(map(max, non_empty.values()))
    width = next(
        (width for width in _BIN_WIDTHS_YEARS if (high - low) / width <= _MAX_BIN_COUNT), _BIN_WIDTHS_YEARS[-1]
    )
    edges = (np.arange(round(low / width) - 2, round(high / width) + 4) - 0.5) * width

    def draw_panel(axes: Any, _: int) -> None:
        colours = [COLOURS[DIAGNOSES.index(name)] for name in non_empty]
        axes.hist(list(non_empty.values()), edges, stacked=True, color=colours, label=list(non_empty), rwidth=0.9)
        axes.locator_params(axis="y", integer=True)
        axes.locator_params(axis="x", nbins=7, steps=[1, 2, 5, 10])
        axes.set_xlim(left=max(edges[0], -width / 2))

    return render_panels([title], draw_panel, x_label=x_label)


def _group_by_reason(exclusions: Sequence[Exclusion]) -> list[tuple[str, list[Exclusion]]]:
    """Group `exclusions` by reason, most common first, ignoring the scan names and day counts in a reason."""
    groups = defaultdict(list)
    for entry in exclusions:
        reason = re.sub(r"^.* was chosen", "Another scan was chosen", entry.reason)
        reason = re.sub(r"^['\"].*['\"] is ", "The series is ", reason)
        groups[re.sub(r"\d+ days away, ", "", reason)].append(entry)
    return sorted(groups.items(), key=lambda group: -len(group[1]))


def write_cohort_page(path: Path, cohort: Cohort) -> None:
    """Write the page of a `cohort` whose splits are assigned."""
    subjects = list(cohort.group_by_subject().values())
    by_diagnosis = {name: [visits for visits in subjects if visits[0].diagnosis == name] for name in DIAGNOSES}
    by_split = {name: [visits for visits in subjects if visits[0].split == name] for name in SPLITS}
    ages = {name: [visits[0].age for visits in group] for name, group in by_diagnosis.items()}
    intervals = {
        name: [years for visits in group for years in _compute_intervals(visits)]
        for name, group in by_diagnosis.items()
    }
    strengths: dict[float | None, Counter[str]] = defaultdict(Counter)
    for visit in cohort.visits:
        strengths[visit.field_strength][visit.diagnosis] += 1
    charts = {
        "People by age at their first scan": _render_histogram("People", "Age at the first scan (years)", ages),
        "Intervals between visits": _render_histogram("Intervals", "Time to the next scan (years)", intervals),
    }
    write_page(
        path,
        "cohort.html",
        cohort=cohort,
        headline=format_cohort_size(cohort),
        warnings=list_cohort_warnings(cohort),
        diagnosis_rows=[
            _summarise_group(name, group) for name, group in (by_diagnosis | {"All": subjects}).items() if group
        ],
        split_rows=[_summarise_group(name, group) for name, group in by_split.items() if group],
        empty_splits=[name for name, group in by_split.items() if not group],
        min_follow_up_years=MIN_FOLLOW_UP_YEARS,
        charts={description: chart for description, chart in charts.items() if chart},
        diagnoses=DIAGNOSES,
        strengths=sorted(strengths.items(), key=lambda item: item[0] or np.inf),
        reasons=_group_by_reason(cohort.exclusions),
        max_examples=_MAX_EXAMPLES,
        scans=[visit for visits in subjects for visit in visits][:_MAX_LISTED_SCANS],
    )
