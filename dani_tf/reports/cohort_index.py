"""The index page of a cohort, for `measure`, `change` and `simulate`: summary tables, then a row for each case."""

import csv
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.morphometry.sample_size import MIN_TRIAL_SUBJECT_COUNT
from dani_tf.reports.ageing_figures import get_horizon_key
from dani_tf.reports.page import (
    Row,
    compute_percent_change,
    format_fixed,
    format_ml,
    format_region,
    format_signed,
    is_unusual,
    select_key_regions,
    write_page,
)
from data_tools.cohort.cohort import DIAGNOSES, Exclusion
from data_tools.cohort.values import format_count
from data_tools.io.csv_writer import unescape_cell

# The regions of `measure`'s index, and the decimals of their volumes.
_VOLUME_DECIMALS = {"intracranial": 1, "total_brain": 1, "ventricles": 2, "left_hippocampus": 2, "right_hippocampus": 2}


@dataclass(frozen=True)
class Cell:
    """A table cell or heading. `detail` is a second line in small type, and `link` is a relative URL."""

    text: str
    css_class: str = ""
    detail: str = ""
    link: str = ""
    tooltip: str = ""


# The cells of one case, by group heading and then by column heading. Every case of an index has the same keys.
CaseRow = dict[str, dict[Cell, Cell]]


@dataclass(frozen=True)
class CohortIndex:
    """The content of an index page.

    Attributes:
        command: Selects the introduction and the summary tables in `cohort_index.html`.
        title: The heading of the page.
        cases: A row for each scan, pair of visits or subject.
        context: The template variables of the introduction and the summary tables.
    """

    command: str
    title: str
    cases: Sequence[CaseRow]
    context: Mapping[str, Any] = field(default_factory=dict)


def write_cohort_index(path: Path, index: CohortIndex, exclusions: Sequence[Exclusion]) -> None:
    write_page(path, "cohort_index.html", index=index, exclusions=exclusions, **index.context)


def build_measurement_index(rows: Sequence[Row]) -> CohortIndex:
    """Build the index of the `rows` of `volumes.csv`. Scans with a note come first."""
    normed_regions = {row["region"] for row in rows if row["centile"]}
    scans = _group_by_page(rows, "labels")
    notes = {page: max((row["note"] for row in scan.values()), key=len) for page, scan in scans.items()}

    def build_case(page: str) -> CaseRow:
        scan = scans[page]
        row = scan["intracranial"]
        case = {"": {Cell("Subject"): Cell(row["subject"], link=page), Cell("Age"): Cell(format_fixed(row["age"]))}}
        for region, decimals in _VOLUME_DECIMALS.items():
            cells = case[format_region(region)] = {Cell("mL"): Cell(format_fixed(scan[region]["ml"], decimals))}
            if region in normed_regions:
                cells[Cell("Centile")] = _build_centile_cell(scan[region]["centile"])
        unusual_count = sum(is_unusual(row["centile"]) for row in scan.values())
        case[" "] = {
            Cell("Unusual regions"): Cell(str(unusual_count) if normed_regions else ""),
            Cell("Note", "text"): Cell(notes[page], "note"),
        }
        return case

    cases = [build_case(page) for page in sorted(scans, key=lambda page: not notes[page])]
    context = {"noted_count": sum(map(bool, notes.values())), "has_centiles": bool(normed_regions)}
    return CohortIndex("measure", f"Volumes of {format_count(len(cases), 'scan')}", cases, context)


def build_change_index(rows: Sequence[Row], rate_rows: Sequence[Row], trial_rows: Sequence[Row]) -> CohortIndex:
    """Build the index of `change.csv`, `yearly_rates.csv` and `trial_sizes.csv`. Pairs with a note come first."""
    regions = select_key_regions({row["region"] for row in rows if row["percent"] is not None})
    pairs = _group_by_page(rows, "map")
    notes = {
        page: max((row["note"] for region, row in pair.items() if region in regions), key=len, default="")
        for page, pair in pairs.items()
    }

    def build_case(page: str) -> CaseRow:
        row = next(iter(pairs[page].values()))
        case = {"": _build_subject_cells(row, page) | {Cell("Years"): Cell(format_fixed(row["years"]))}}
        for region in regions:
            row = pairs[page].get(region, {})
            percent = row.get("percent")
            limits = [] if percent is None else [format_signed(row[f"percent_{end}"], 2) for end in ("low", "high")]
            case[format_region(region)] = {
                Cell("Change (%)", detail="90% interval"): Cell(format_signed(percent, 2), detail=" to ".join(limits)),
                Cell("% a year"): Cell(format_signed(row.get("percent_per_year"), 2)),
            }
        return case | {" ": {Cell("Note", "text"): Cell(notes[page], "note")}}

    cases = [build_case(page) for page in sorted(pairs, key=lambda page: not notes[page])]
    context = {
        "rate_rows": [row for row in rate_rows if row["region"] in regions],
        "trial_rows": [row for row in trial_rows if row["region"] in regions],
        "min_trial_subject_count": MIN_TRIAL_SUBJECT_COUNT,
    }
    return CohortIndex("change", f"Change in {format_count(len(cases), 'pair')} of visits", cases, context)


def build_simulation_index(
    output_directory: Path, metadata: ModelMetadata, rows: Sequence[Row], directory_names: Mapping[str, str]
) -> CohortIndex:
    """Build the index of the `rows` of `forecast.csv`, from each subject's latest scan to their furthest forecast.

    `directory_names` has each subject's subdirectory of `output_directory`, which contains their `measured.csv`.
    """
    by_horizon = sorted(rows, key=lambda row: get_horizon_key(row["target_age"], row["age"]))
    furthest = {row["subject"]: row for row in by_horizon if not row["scenario"]}
    regions = select_key_regions({name.removesuffix("_ml") for row in furthest.values() for name in row if row[name]})
    baselines = {
        subject: _read_latest_row(output_directory / name / "measured.csv")
        for subject, name in directory_names.items()
        if subject in furthest
    }
    has_centiles = any(row.get(f"{region}_centile") for row in baselines.values() for region in regions)
    has_notes = any(row.get("note") for row in baselines.values())
    present = {row["diagnosis"] for row in rows}
    diagnoses = [name for name in dict.fromkeys([*DIAGNOSES, *sorted(present)]) if name in present]
    yearly_percents: dict[str, list[list[float]]] = {name: [] for name in diagnoses}
    cases = []
    for subject, baseline in baselines.items():
        forecast = furthest[subject]
        page = f"{directory_names[subject]}/report.html"
        years = forecast["target_age"] - forecast["age"]
        case = {"": _build_subject_cells(forecast, page)}
        case[""][Cell("To age")] = Cell(format_fixed(forecast["target_age"]))
        case[""][Cell("Pace")] = Cell(format_fixed(forecast["pace"], 2))
        yearly_percents[forecast["diagnosis"]].append(percents := [])
        for region in regions:
            sources = (baseline, forecast, next(iter(baselines.values())))
            start_ml, end_ml, first_row_ml = (float(row.get(f"{region}_ml") or math.nan) for row in sources)
            percents.append(100 * math.expm1(math.log(end_ml / start_ml) / years) if abs(years) > 0.01 else math.nan)
            cells = case[format_region(region)] = {Cell("Start (mL)"): Cell(format_ml(start_ml, first_row_ml))}
            if has_centiles:
                cells[Cell("Centile")] = _build_centile_cell(float(baseline.get(f"{region}_centile") or math.nan))
            cells[Cell("Change (%)")] = Cell(format_signed(compute_percent_change(end_ml, start_ml)))
            cells[Cell("% a year")] = Cell(format_signed(percents[-1], 2))
        if has_notes:
            note = unescape_cell(baseline.get("note", ""))
            case[" "] = {Cell("Note", "text"): Cell("Read", link=page, tooltip=note) if note else Cell("")}
        cases.append(case)
    context = {
        "metadata": metadata,
        "regions": regions,
        "diagnoses": diagnoses,
        "groups": [_summarise_rates(name, percents) for name, percents in yearly_percents.items() if percents],
        "has_centiles": has_centiles,
        "has_what_ifs": any(row["scenario"] for row in rows),
    }
    return CohortIndex(
        "simulate", f"Simulated ageing of {format_count(len(cases), 'person', 'people')}", cases, context
    )


def _group_by_page(rows: Sequence[Row], path_column: str) -> dict[str, dict[str, Row]]:
    """Return `rows` by region, for each page that is beside a file of `path_column`."""
    groups: dict[str, dict[str, Row]] = {}
    for row in rows:
        groups.setdefault(Path(row[path_column]).with_name("report.html").as_posix(), {})[row["region"]] = row
    return groups


def _build_subject_cells(row: Row, page: str) -> dict[Cell, Cell]:
    return {
        Cell("Subject"): Cell(row["subject"], link=page),
        Cell("Diagnosis", "text"): Cell(row["diagnosis"]),
        Cell("Age"): Cell(format_fixed(row["age"])),
    }


def _build_centile_cell(centile: float | None) -> Cell:
    return Cell(format_fixed(centile), "unusual" if is_unusual(centile) else "")


def _read_latest_row(path: Path) -> Row:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))[-1]


def _summarise_rates(diagnosis: str, yearly_percents: Sequence[Sequence[float]]) -> dict[str, Any]:
    """Return each region's minimum, median and maximum of `yearly_percents` (subject, region), ignoring NaN."""
    columns = ([value for value in column if not math.isnan(value)] for column in zip(*yearly_percents, strict=True))
    quantiles = [np.percentile(column or [math.nan], [0, 50, 100]) for column in columns]
    return {"diagnosis": diagnosis, "subject_count": len(yearly_percents), "quantiles": quantiles}
