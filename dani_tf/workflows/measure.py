"""`measure`: labels, regional volumes and a page, for one scan or a cohort."""

import math
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from dani_tf.analysis.measurement import Measurement, measure_scan
from dani_tf.models.segmenter.inference import get_segmenter_fingerprint
from dani_tf.progression.normative_model import get_sex_covariate, parse_demographics
from dani_tf.reports.cohort_index import build_measurement_index, write_cohort_index
from dani_tf.reports.measurement import write_measurement_page
from dani_tf.workflows.output_archive import Rows
from dani_tf.workflows.runner import (
    REPORT_NAME,
    Case,
    CaseOutputs,
    CohortWorkflow,
    run_cohort,
    run_single_case,
)
from data_tools.anatomy.label_schema import SINGLE_LABEL_REGIONS
from data_tools.cohort.cohort import Cohort, Exclusion
from data_tools.dataset.outcome import Outcome
from data_tools.io.csv_writer import write_csv
from data_tools.io.files import PathLike, compute_digest
from data_tools.io.image_reader import get_scan_name, read_file_stats, resolve_existing_path
from data_tools.io.image_writer import write_image

_SCAN_TABLE = "by_scan.csv"
_LABELS_NAME = "labels.nii.gz"
_OMITTED_COHORT_COLUMNS = ("split", "labels", "target_age")


class _ScanInputs(NamedTuple):
    title: str
    age: float | None
    sex: str | None
    session: str = ""


class MeasureWorkflow(CohortWorkflow[None, _ScanInputs, Measurement]):
    """Segments each scan, and tabulates its regional volumes."""

    command = "measure"
    table_name = "volumes.csv"
    summary_files = (_SCAN_TABLE,)

    def list_cases(self, cohort: Cohort) -> list[Case[_ScanInputs]]:
        config_hash = get_segmenter_fingerprint()
        cases = []
        for name, visit in cohort.get_visits_by_name().items():
            cache_key = compute_digest(config_hash, visit.to_json(), read_file_stats(visit.path))
            title = f"{visit.subject} at age {visit.age:.4g}"
            inputs = _ScanInputs(title, visit.age, get_sex_covariate(visit.covariates), visit.session)
            cases.append(Case(visit.subject, visit.path, cache_key, inputs, name))
        return cases

    def process_case(self, case: Case[_ScanInputs]) -> Measurement:
        return measure_scan(case.source, age=case.inputs.age, sex=case.inputs.sex)

    def write_outputs(self, case: Case[_ScanInputs], result: Measurement) -> CaseOutputs:
        rows = [
            {
                "region": region,
                "label": SINGLE_LABEL_REGIONS[region][0] if region in SINGLE_LABEL_REGIONS else None,
                "ml": None if math.isnan(volume_ml) else round(volume_ml, 3),
                "centile": result.centiles.get(region),
                "note": result.note(region),
            }
            for region, volume_ml in result.volumes.items()
        ]
        title, age, _, session = case.inputs
        labels_path = case.subdirectory / _LABELS_NAME
        report_path = case.subdirectory / REPORT_NAME
        write_image(result.labels, self.output_directory / labels_path)
        write_measurement_page(self.output_directory / report_path, title, result, rows, in_cohort=case.in_cohort)
        columns = {"subject": case.subject, "session": session, "age": age, "labels": labels_path.as_posix()}
        return self.write_case_table(case, (rows, [labels_path, report_path]), columns)

    def write_summary(self, cohort: Cohort | None, rows: Rows, exclusions: Sequence[Exclusion]) -> None:
        if cohort:
            write_csv(self.output_directory / _SCAN_TABLE, _pivot_by_scan(cohort, rows))
            write_cohort_index(self.output_directory / REPORT_NAME, build_measurement_index(rows), exclusions)


def _pivot_by_scan(cohort: Cohort, rows: Rows) -> Rows:
    """Pivot the `rows` of `volumes.csv` to one row for each scan, which starts with the cohort's columns."""
    visits = cohort.get_visits_by_name()
    scan_rows = []
    for labels_path, group in groupby(rows, key=lambda row: row["labels"]):
        region_rows = list(group)
        visit_row = visits[Path(labels_path).parent.name].to_row()
        scan_row = {column: value for column, value in visit_row.items() if column not in _OMITTED_COHORT_COLUMNS}
        scan_row |= {f"{row['region']}_ml": row["ml"] for row in region_rows}
        scan_row |= {f"{row['region']}_centile": row["centile"] for row in region_rows if row["centile"] is not None}
        scan_rows.append(scan_row | {"scan_note": max((row["note"] for row in region_rows), key=len)})
    return scan_rows


def measure(scan: PathLike, out: PathLike, *, age: float | None = None, sex: str | None = None) -> Outcome:
    """Segment one scan, and write `volumes.csv`, `labels.nii.gz` and `report.html`.

    Args:
        scan: A raw or stripped T1 scan: NIfTI, MGZ, Analyze or a DICOM directory.
        out: The output directory: new, empty, or written by `measure` before.
        age: The subject's age in years. With it, the table has each region's centile among healthy subjects.
        sex: F or M, for centiles among subjects of that sex.

    Returns:
        The outcome, whose `path` is `volumes.csv`. Its volumes are in millilitres.

    Example:
        >>> outcome = measure("T1.nii.gz", "volumes", age=72, sex="F")
        >>> print(outcome.path.read_text())
    """
    path = resolve_existing_path(scan)
    age, sex = parse_demographics(age, sex)
    cache_key = compute_digest(get_segmenter_fingerprint(), read_file_stats(path), age, sex)
    case = Case(path.name, path, cache_key, _ScanInputs(get_scan_name(path), age, sex))
    return run_single_case(MeasureWorkflow(out, None), case)


def measure_cohort(cohort: Cohort, out: PathLike, *, shard: str = "0/1") -> Outcome:
    """Measure each scan into a directory of its own, and write `volumes.csv`, `by_scan.csv` and a page for them all.

    Args:
        cohort: The scans, from `read_cohort`. Their ages, and any `sex` or `gender` column, give centiles.
        out: The output directory. A second call recomputes only the results whose inputs changed.
        shard: This job's shard of a job array, as INDEX/COUNT from 0.

    Returns:
        The outcome, whose `path` is `volumes.csv` and whose `failures` are the scans that could not be measured.

    Example:
        >>> measure_cohort(read_cohort("cohort.csv"), "volumes").failures
    """
    return run_cohort(MeasureWorkflow(out, None), cohort, shard)
