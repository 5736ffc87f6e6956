"""`change`: tables, a map and a page, for two visits or a cohort."""

from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from dani_tf.analysis.change import Change, change_scans, measure_change, read_timepoint
from dani_tf.models.segmenter.inference import get_segmenter_fingerprint
from dani_tf.morphometry.expected_change import FollowUp
from dani_tf.morphometry.sample_size import (
    build_rate_rows,
    build_trial_rows,
    compute_group_rates,
    compute_yearly_percent,
)
from dani_tf.morphometry.settings import ChangeSettings
from dani_tf.reports.change import write_change_page
from dani_tf.reports.cohort_index import build_change_index, write_cohort_index
from dani_tf.workflows.output_archive import Rows
from dani_tf.workflows.runner import (
    REPORT_NAME,
    Case,
    CaseOutputs,
    CohortWorkflow,
    compute_visits_key,
    run_cohort,
    run_single_case,
)
from data_tools.cohort.cohort import Cohort, Exclusion
from data_tools.dataset.manifest import is_same_field_strength
from data_tools.dataset.outcome import Outcome
from data_tools.errors import require
from data_tools.io.csv_writer import write_csv
from data_tools.io.files import PathLike, compute_digest
from data_tools.io.image_reader import get_scan_name, read_file_stats, resolve_existing_path
from data_tools.io.image_writer import write_image
from data_tools.runtime.parallel import get_thread_count

_MAP_NAME = "change.nii.gz"
_RATE_TABLE = "yearly_rates.csv"
_TRIAL_TABLE = "trial_sizes.csv"
_FIELD_STRENGTH_WARNING = (
    "The field strength differs between the visits. That can pass for atrophy, so there is no yearly rate."
)


class _PairInputs(NamedTuple):
    """A pair's data other than the later scan, which is the case's `source`. A `warning` suppresses yearly rates."""

    title: str
    follow_up: FollowUp
    baseline_path: Path
    baseline_labels: Path | None = None
    later_labels: Path | None = None
    session: str = ""
    warning: str = ""


class ChangeWorkflow(CohortWorkflow[ChangeSettings, _PairInputs, Change]):
    """Measures the regional volume change from a subject's baseline scan to each later scan."""

    command = "change"
    table_name = "change.csv"
    summary_files = (_RATE_TABLE, _TRIAL_TABLE)

    def __init__(self, out: PathLike, settings: ChangeSettings) -> None:
        super().__init__(out, settings)
        self._read_timepoint = partial(read_timepoint, aligned=settings.aligned, label_scheme=settings.label_scheme)
        # A subject's pairs are consecutive, and share the baseline scan.
        self._read_baseline = lru_cache(get_thread_count())(self._read_timepoint)

    def list_cases(self, cohort: Cohort) -> list[Case[_PairInputs]]:
        visits_by_subject = cohort.group_by_subject()
        require(
            any(len(visits) > 1 for visits in visits_by_subject.values()),
            "No subject in the cohort has two visits. A subject's rows must have the same `subject` value.",
        )
        config = (get_segmenter_fingerprint(), self.settings.aligned, self.settings.label_scheme)
        cases = []
        for name, later in cohort.get_visits_by_name().items():
            baseline = visits_by_subject[later.subject][0]
            if later.path != baseline.path:
                is_comparable = is_same_field_strength(baseline.field_strength, later.field_strength)
                inputs = _PairInputs(
                    title=f"of {baseline.subject} from age {baseline.age:.4g} to {later.age:.4g}",
                    follow_up=FollowUp(baseline.age, round(later.age - baseline.age, 6), baseline.diagnosis),
                    baseline_path=baseline.path,
                    baseline_labels=baseline.labels,
                    later_labels=later.labels,
                    session=later.session,
                    warning="" if is_comparable else _FIELD_STRENGTH_WARNING,
                )
                cases.append(
                    Case(later.subject, later.path, compute_visits_key(config, (baseline, later)), inputs, name)
                )
        return cases

    def list_exclusions(self, cohort: Cohort) -> Sequence[Exclusion]:
        single_visits = (visits[0] for visits in cohort.group_by_subject().values() if len(visits) == 1)
        return [
            *cohort.exclusions,
            *(Exclusion(visit.subject, str(visit.path), "Only one visit.") for visit in single_visits),
        ]

    def process_case(self, case: Case[_PairInputs]) -> Change:
        pair = case.inputs
        if not case.in_cohort:
            return change_scans(
                pair.baseline_path, case.source, aligned=self.settings.aligned, **pair.follow_up.to_json()
            )
        baseline = self._read_baseline(pair.baseline_path, labels=pair.baseline_labels)
        return measure_change(baseline, self._read_timepoint(case.source, labels=pair.later_labels), pair.follow_up)

    def write_outputs(self, case: Case[_PairInputs], result: Change) -> CaseOutputs:
        pair = case.inputs
        rows = _build_change_rows(case.subject, result, pair.warning)
        map_path = case.subdirectory / _MAP_NAME
        report_path = case.subdirectory / REPORT_NAME
        write_image(result.map, self.output_directory / map_path)
        warnings = [pair.warning] if pair.warning else []
        write_change_page(
            self.output_directory / report_path, pair.title, result, rows, warnings, in_cohort=case.in_cohort
        )
        columns = {"session": pair.session, "map": map_path.as_posix()}
        return self.write_case_table(case, (rows, [map_path, report_path]), columns)

    def write_summary(self, cohort: Cohort | None, rows: Rows, exclusions: Sequence[Exclusion]) -> None:
        if cohort:
            group_rates = compute_group_rates(rows)
            rate_rows = build_rate_rows(group_rates)
            trial_rows = build_trial_rows(group_rates, slowing=self.settings.slowing, power=self.settings.power)
            write_csv(self.output_directory / _RATE_TABLE, rate_rows, ("diagnosis", "region"))
            write_csv(self.output_directory / _TRIAL_TABLE, trial_rows, ("diagnosis", "region"))
            index = build_change_index(rows, rate_rows, trial_rows)
            write_cohort_index(self.output_directory / REPORT_NAME, index, exclusions)


def change_pair(
    before: PathLike,
    after: PathLike,
    out: PathLike,
    *,
    age: float | None = None,
    years: float | None = None,
    diagnosis: str | None = None,
    aligned: bool = False,
) -> Outcome:
    """Measure what changed between two scans, and write `change.csv`, `change.nii.gz` and `report.html`.

    Args:
        before: The earlier T1 scan, raw or stripped: NIfTI, MGZ, Analyze or a DICOM directory.
        after: The later one.
        out: The output directory: new, empty, or written by `change` before.
        age: The age at `before`, in years.
        years: The time between the scans. It gives yearly rates.
        diagnosis: CN, SMC, MCI or AD. With `age` and `years`, it gives the expected change.
        aligned: The scans are stripped and share one grid. They may be 2D slices.

    Returns:
        The outcome, whose `path` is `change.csv`. Its changes are in percent, with 90% intervals.

    Example:
        >>> outcome = change_pair("2021.nii.gz", "2023.nii.gz", "changed", years=2)
        >>> print(outcome.path.read_text())
    """
    baseline_path, later_path = resolve_existing_path(before), resolve_existing_path(after)
    follow_up = FollowUp.from_arguments(age, years, diagnosis)
    file_stats = map(read_file_stats, (baseline_path, later_path))
    cache_key = compute_digest(get_segmenter_fingerprint(), *file_stats, follow_up.to_json(), aligned)
    subject = get_scan_name(baseline_path)
    inputs = _PairInputs(f"from {subject} to {get_scan_name(later_path)}", follow_up, baseline_path)
    workflow = ChangeWorkflow(out, ChangeSettings(aligned=aligned))
    return run_single_case(workflow, Case(subject, later_path, cache_key, inputs), [baseline_path])


def change_cohort(cohort: Cohort, out: PathLike, settings: ChangeSettings | None = None) -> Outcome:
    """Measure each later visit against the subject's first, then the yearly rates and trial sizes by diagnosis.

    Args:
        cohort: The scans, from `read_cohort`.
        out: The output directory. A second call recomputes only the results whose inputs changed.
        settings: Whether the scans are aligned, the trial to plan for, and this job's shard of a job array.

    Returns:
        The outcome, whose `path` is `change.csv` and whose `failures` are the pairs that could not be compared.
        `yearly_rates.csv` and `trial_sizes.csv` are in the same directory.

    Example:
        >>> change_cohort(read_cohort("cohort.csv"), "changed", ChangeSettings(slowing=30))
    """
    settings = settings or ChangeSettings()
    return run_cohort(ChangeWorkflow(out, settings), cohort, settings.shard)


def _build_change_rows(subject: str, change: Change, warning: str) -> Rows:
    """Return a pair's rows of `change.csv`. With a `warning`, the yearly rates are empty."""
    years = None if warning else change.follow_up.years
    rows = []
    for region in change.region_names:
        row: dict[str, Any] = {"subject": subject, "region": region}
        for name in ("percent", "percent_per_year", "expected_percent"):
            row |= _build_interval_columns(name, None, None, None)
        if measured := change.regions.get(region):
            yearly_percents = (
                compute_yearly_percent(log_change, years)
                for log_change in (measured.log_change, *measured.log_interval)
            )
            row |= _build_interval_columns("percent", measured.percent, *measured.interval)
            row |= _build_interval_columns("percent_per_year", *yearly_percents)
        if expected := change.expected.get(region):
            row |= _build_interval_columns("expected_percent", expected.percent, expected.low, expected.high)
        rows.append(row | change.follow_up.to_json() | {"note": f"{warning} {change.note(region)}".strip()})
    return rows


def _build_interval_columns(
    name: str, value: float | None, low: float | None, high: float | None
) -> dict[str, float | None]:
    """Return the rounded columns of a percentage and its limits. Adding 0.0 converts -0.0 to 0.0."""
    columns = {name: value, f"{name}_low": low, f"{name}_high": high}
    return {column: None if percent is None else round(percent, 3) + 0.0 for column, percent in columns.items()}
