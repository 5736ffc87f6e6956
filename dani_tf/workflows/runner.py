"""The `Workflow` interface of the commands that process scans, and its runner.

The runner processes cases in parallel and across a job array. It records a case's failure and continues, and skips a
case whose task manifest has the same cache key.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

from dani_tf.workflows.output_archive import (
    SINGLE_CASE_NAME,
    Rows,
    TaskManifest,
    archive_obsolete_tasks,
    archive_outputs,
    archive_task_outputs,
    delete_superseded_files,
    read_task_manifest,
    remove_empty_archive_directories,
    write_task_manifest,
)
from data_tools.cohort.cohort import Cohort, Exclusion, Visit
from data_tools.cohort.exclusion import apply_saved_exclusions
from data_tools.cohort.writer import claim_cohort_output, write_exclusions
from data_tools.dataset.outcome import Outcome
from data_tools.errors import DaniError
from data_tools.io.csv_writer import write_csv
from data_tools.io.files import PathLike, claim_output_directory, compute_digest, lock_directory
from data_tools.io.image_reader import read_file_stats
from data_tools.io.ledger import ARCHIVE_DIRECTORY
from data_tools.runtime.job_array import Shard
from data_tools.runtime.parallel import map_in_parallel

REPORT_NAME = "report.html"
MAX_REPORTED_FAILURES = 20
_EXCLUSION_TABLE = "left_out.csv"
# A case's rows of the workflow's table, and its files relative to the output directory.
CaseOutputs = tuple[Rows, list[Path]]


@dataclass(frozen=True)
class Case[Inputs]:
    """The unit of work of a `Workflow`: one scan, pair of scans or subject.

    Attributes:
        subject: The subject that `left_out.csv` lists if the case fails.
        source: The scan that `left_out.csv` lists if the case fails.
        cache_key: A digest of everything that the result depends on.
        inputs: The workflow's further data on the case.
        name: Unique within the cohort, and safe as a file name. A case without a cohort keeps the default.
    """

    subject: str
    source: Path
    cache_key: str
    inputs: Inputs
    name: str = SINGLE_CASE_NAME

    @property
    def in_cohort(self) -> bool:
        return self.name != SINGLE_CASE_NAME

    @property
    def subdirectory(self) -> Path:
        """The case's directory, relative to the output directory."""
        return Path(self.name) if self.in_cohort else Path()


class Workflow[Settings, Inputs, Result](ABC):
    """A command that processes each case independently, and concatenates the cases' rows into one table.

    Attributes:
        command: The command's name, with which the output directory is claimed.
        table_name: The CSV file that receives all rows. It is written last.
        summary_files: Other files that describe a whole run. They are archived together with the table.
    """

    command: ClassVar[str]
    table_name: ClassVar[str]
    summary_files: tuple[str, ...] = ()

    def __init__(self, out: PathLike, settings: Settings) -> None:
        self.output_directory = Path(out).expanduser().resolve()
        self.settings = settings

    @property
    def result_path(self) -> Path:
        """The `Outcome.path` of a finished run."""
        return self.output_directory / self.table_name

    @abstractmethod
    def process_case(self, case: Case[Inputs]) -> Result:
        """Compute the case's result, and write nothing. A `DaniError` fails this case alone."""

    @abstractmethod
    def write_outputs(self, case: Case[Inputs], result: Result) -> CaseOutputs:
        """Write the case's files, and return its rows and the files' relative paths."""

    def write_summary(self, cohort: Cohort | None, rows: Rows, exclusions: Sequence[Exclusion]) -> None:  # noqa: B027
        """Write any other files that describe the whole run. `cohort` is None for a single case."""


class CohortWorkflow[Settings, Inputs, Result](Workflow[Settings, Inputs, Result]):
    """A `Workflow` that also accepts a cohort."""

    @abstractmethod
    def list_cases(self, cohort: Cohort) -> list[Case[Inputs]]:
        """Return the cases of all shards. This precedes any write, so a `DaniError` leaves the directory unchanged."""

    def list_exclusions(self, cohort: Cohort) -> Sequence[Exclusion]:
        """Return the scans that belong to no case."""
        return cohort.exclusions

    def write_case_table(self, case: Case[Inputs], outputs: CaseOutputs, columns: dict[str, Any]) -> CaseOutputs:
        """In a cohort, write the case's own copy of the table, and add `columns` to its rows of the cohort's table."""
        if not case.in_cohort:
            return outputs
        rows, files = outputs
        table_path = case.subdirectory / self.table_name
        write_csv(self.output_directory / table_path, rows)
        return [row | columns for row in rows], [*files, table_path]


def compute_visits_key(config: object, visits: Iterable[Visit]) -> str:
    """Return the cache key of a case that reads the scans and label images of `visits`, under `config`."""
    return compute_digest(config, [(visit.to_json(), read_file_stats(visit.path, visit.labels)) for visit in visits])


def run_single_case(workflow: Workflow, case: Case, other_inputs: Iterable[Path] = ()) -> Outcome:
    """Run one case. Neither its `source` nor `other_inputs` may be inside the output directory."""
    claim_output_directory(workflow.output_directory, workflow.command, inputs=[case.source, *other_inputs])
    return _run_cases(workflow, [case], Shard(), None, ())


def run_cohort(workflow: CohortWorkflow, cohort: Cohort, shard: str = "0/1") -> Outcome:
    """Run `shard` (INDEX/COUNT) of the cohort's cases, without the scans that the output directory excludes."""
    parsed_shard = Shard.from_string(shard)
    cohort = apply_saved_exclusions(cohort, workflow.output_directory)
    cases = workflow.list_cases(cohort)
    claim_cohort_output(cohort, workflow.output_directory, workflow.command)
    return _run_cases(workflow, cases, parsed_shard, cohort, workflow.list_exclusions(cohort))


def _compute_versioned_key(case: Case) -> str:
    return compute_digest(case.cache_key, version("dani"))


def _read_current_manifest(output_directory: Path, case: Case) -> TaskManifest | None:
    """Return the case's manifest if its cache key matches and all of its files exist."""
    manifest = read_task_manifest(output_directory, case.name)
    has_same_key = manifest.cache_key == _compute_versioned_key(case)
    return manifest if has_same_key and all((output_directory / file).exists() for file in manifest.files) else None


def _run_case(workflow: Workflow, case: Case) -> None:
    """Process `case` unless it is cached. Its previous outputs are archived first, so no failure leaves them stale."""
    output_directory = workflow.output_directory
    with lock_directory(output_directory, case.name, wait=True):
        if (cached := _read_current_manifest(output_directory, case)) and not cached.error:
            return
        archived = archive_task_outputs(output_directory, case.name)
        cache_key = _compute_versioned_key(case)
        try:
            manifest = TaskManifest(cache_key, *workflow.write_outputs(case, workflow.process_case(case)))
        except DaniError as error:
            manifest = TaskManifest(cache_key, error=str(error))
        write_task_manifest(output_directory, case.name, manifest)
        if not manifest.error:
            delete_superseded_files(output_directory, archived)


def _run_cases(
    workflow: Workflow, cases: Sequence[Case], shard: Shard, cohort: Cohort | None, exclusions: Sequence[Exclusion]
) -> Outcome:
    """Run the shard's cases. The job that then finds every case finished writes the summary and the table.

    Raises:
        DaniError: If every case has failed.
    """
    output_directory = workflow.output_directory
    summary_files = (workflow.table_name, REPORT_NAME, _EXCLUSION_TABLE, *workflow.summary_files)
    shard_cases = shard.select_items(cases)
    with lock_directory(output_directory, shard.name):
        archived = {}
        with lock_directory(output_directory, "table", wait=True):
            subjects = {case.subject for case in cases} | {exclusion.subject for exclusion in exclusions}
            archive_obsolete_tasks(output_directory, {case.name for case in cases}, subjects)
            if not all(_read_current_manifest(output_directory, case) for case in shard_cases):
                archived = archive_outputs(output_directory, summary_files)
        title = output_directory.name if len(cases) > 1 else ""
        list(map_in_parallel(partial(_run_case, workflow), shard_cases, title=title))
        with lock_directory(output_directory, "table", wait=True):
            manifests = [manifest for case in cases if (manifest := _read_current_manifest(output_directory, case))]
            if len(manifests) < len(cases):
                return Outcome(output_directory, waiting=len(cases) - len(manifests))
            failures = [
                Exclusion(case.subject, str(case.source), manifest.error)
                for case, manifest in zip(cases, manifests, strict=True)
                if manifest.error
            ]
            if len(failures) == len(cases):
                messages = [failure.reason for failure in failures[:MAX_REPORTED_FAILURES]]
                if archived | archive_outputs(output_directory, summary_files):
                    messages.append(f"The last run's results are now in {output_directory / ARCHIVE_DIRECTORY}.")
                raise DaniError("\n".join(messages))
            rows = [row for manifest in manifests for row in manifest.rows]
            workflow.write_summary(cohort, rows, [*failures, *exclusions])
            if len(cases) > 1 or exclusions or (output_directory / _EXCLUSION_TABLE).exists():
                write_exclusions(output_directory, [*failures, *exclusions])
            write_csv(output_directory / workflow.table_name, rows)
            if not failures:
                delete_superseded_files(output_directory, archived)
            remove_empty_archive_directories(output_directory)
    return Outcome(workflow.result_path, tuple(failures))
