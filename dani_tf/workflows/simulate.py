"""`simulate`: one subject or a cohort, to NIfTIs, `forecast.csv` and pages."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from dani_tf.models.segmenter.inference import get_segmenter_fingerprint
from dani_tf.progression.rate_file import write_rates
from dani_tf.progression.scenario import parse_diagnosis_name
from dani_tf.reports.cohort_index import build_simulation_index, write_cohort_index
from dani_tf.simulation.request import InputScan, SimulationRequest, parse_covariates, resolve_model
from dani_tf.simulation.result import Simulation
from dani_tf.simulation.settings import SimulateSettings
from dani_tf.simulation.subject import preload_networks, run_request
from dani_tf.workflows.output_archive import Rows
from dani_tf.workflows.runner import (
    MAX_REPORTED_FAILURES,
    REPORT_NAME,
    Case,
    CaseOutputs,
    CohortWorkflow,
    compute_visits_key,
    run_cohort,
    run_single_case,
)
from dani_tf.workflows.simulate_outputs import assign_directory_names, write_bids_files, write_subject_outputs
from data_tools.cohort.cohort import Cohort, Exclusion, Visit
from data_tools.cohort.values import parse_age
from data_tools.cohort.writer import is_source_directory, save_cohort
from data_tools.dataset.manifest import is_same_field_strength
from data_tools.dataset.outcome import Outcome
from data_tools.errors import DaniError, require
from data_tools.io.files import PathLike, compute_digest
from data_tools.io.image_reader import get_scan_name, read_file_stats, resolve_existing_path


class _SubjectInputs(NamedTuple):
    """A subject's name in file names, and its validated request or the error of its validation."""

    file_name: str
    request: SimulationRequest | DaniError


class SimulateWorkflow(CohortWorkflow[SimulateSettings, _SubjectInputs, Simulation]):
    """Forecasts each subject's latest scan at the target ages."""

    command = "simulate"
    table_name = "forecast.csv"
    summary_files: tuple[str, ...] = ("cohort.csv",)

    def __init__(self, out: PathLike, settings: SimulateSettings, model: PathLike | None) -> None:
        super().__init__(out, settings)
        self.model = resolve_model(model, settings)
        self.rates_path = resolve_existing_path(settings.rates) if settings.rates else None

    @property
    def result_path(self) -> Path:
        return self.output_directory / REPORT_NAME

    def compute_config_hash(self, *, in_cohort: bool) -> str:
        """Return a digest of the models, the settings and the files that the settings name."""
        file_stats = read_file_stats(self.rates_path, *map(resolve_existing_path, self.settings.also))
        flag_values = asdict(self.settings) | {"shard": None}
        return compute_digest(
            self.model.fingerprint, get_segmenter_fingerprint(), flag_values, not in_cohort, file_stats
        )

    def build_request(self, visits: Sequence[Visit], cohort_diagnoses: set[str]) -> SimulationRequest:
        """Return the validated request for one subject's `visits`, which are in order of age."""
        latest = visits[-1]
        earlier_visits = [visit for visit in visits if visit.age < latest.age]
        history = [
            InputScan(visit.path, visit.age, visit.labels, visit.diagnosis)
            for visit in earlier_visits
            if is_same_field_strength(visit.field_strength, latest.field_strength)
        ]
        # A covariate that was recorded once, such as a genotype, is carried forward.
        covariates = {name: value for visit in visits for name, value in visit.covariates.items()}
        target_ages = self.settings.resolve_target_ages(latest.age, latest.target_age)
        notes = ["Earlier scans at another field strength were not used."] if len(history) < len(earlier_visits) else []
        notes += [exclusion.reason for exclusion in _list_same_age_exclusions(visits)]
        scan = InputScan(latest.path, latest.age, latest.labels)
        request = SimulationRequest(scan, latest.diagnosis, target_ages, history, covariates, notes)
        return request.resolve_for_model(self.model, self.settings, cohort_diagnoses)

    def list_cases(self, cohort: Cohort) -> list[Case[_SubjectInputs]]:
        require(not self.settings.also, "--also goes with --input, as its images are of one visit.")
        visits_by_subject = cohort.group_by_subject()
        diagnoses = {visits[-1].diagnosis for visits in visits_by_subject.values()}
        names = assign_directory_names(list(visits_by_subject), bids=self.settings.bids)
        config_hash = self.compute_config_hash(in_cohort=True)
        cases = []
        errors = []
        for subject, visits in visits_by_subject.items():
            try:
                inputs = _SubjectInputs(names[subject], self.build_request(visits, diagnoses))
            except DaniError as error:
                inputs = _SubjectInputs(names[subject], error)
                errors.append(f"{subject}: {error}")
            cases.append(
                Case(subject, visits[-1].path, compute_visits_key(config_hash, visits), inputs, names[subject])
            )
        require(len(errors) < len(cases), "\n".join(errors[:MAX_REPORTED_FAILURES]))
        return cases

    def list_exclusions(self, cohort: Cohort) -> Sequence[Exclusion]:
        same_age = map(_list_same_age_exclusions, cohort.group_by_subject().values())
        return [*chain.from_iterable(same_age), *cohort.exclusions]

    def process_case(self, case: Case[_SubjectInputs]) -> Simulation:
        if isinstance(case.inputs.request, DaniError):
            raise case.inputs.request
        preload_networks(self.model)
        return run_request(self.model, case.inputs.request, self.settings)

    def write_outputs(self, case: Case[_SubjectInputs], result: Simulation) -> CaseOutputs:
        return write_subject_outputs(self.output_directory, case, case.inputs.file_name, self.settings, result)

    def write_summary(self, cohort: Cohort | None, rows: Rows, exclusions: Sequence[Exclusion]) -> None:
        rates_copy_path = self.output_directory / "rates.csv"
        is_input = self.rates_path is not None and self.rates_path.resolve() == rates_copy_path.resolve()
        if self.model.metadata.rate_table and not is_input:
            # For a custom table, this has the custom rows only. The report shows the model's fallback rows.
            write_rates(rates_copy_path, self.model.metadata.rate_table)
        if self.settings.bids:
            write_bids_files(self.output_directory, rows)
        if cohort:
            save_cohort(cohort, self.output_directory)
            names = assign_directory_names(list(cohort.group_by_subject()), bids=self.settings.bids)
            index = build_simulation_index(self.output_directory, self.model.metadata, rows, names)
            write_cohort_index(self.result_path, index, exclusions)


def simulate(
    scan: PathLike,
    out: PathLike,
    *,
    age: float,
    diagnosis: str,
    model: PathLike | None = None,
    settings: SimulateSettings | None = None,
    covariates: Mapping[str, object] | None = None,
) -> Outcome:
    """Show one brain at other ages, and write the images, `forecast.csv` and a report.

    Args:
        scan: A raw or stripped T1 scan.
        out: The output directory.
        age: The age at the scan, in years.
        diagnosis: The diagnosis at the scan: CN, SMC, MCI or AD, or one that `settings.rates` defines.
        model: The output directory of `train`. By default, the bundled model.
        settings: The target ages, what-ifs and further outputs.
        covariates: Values of the model's covariates, such as `{"apoe4": 1}`.

    Returns:
        An outcome, whose path is `report.html`.

    Example:
        >>> simulate("T1.nii.gz", "out", age=60, diagnosis="CN", settings=SimulateSettings(years=(5, 10)))
    """
    settings = settings or SimulateSettings()
    path = resolve_existing_path(scan)
    workflow = SimulateWorkflow(out, settings, model)
    parsed_covariates = parse_covariates(workflow.model, covariates or {})
    diagnosis = parse_diagnosis_name(diagnosis, allow_custom=bool(settings.rates))
    subject = get_scan_name(path)
    visits = [Visit(subject, path, parse_age(age, "--age"), diagnosis, covariates=parsed_covariates)]
    file_name = assign_directory_names([subject], bids=settings.bids)[subject]
    inputs = _SubjectInputs(file_name, workflow.build_request(visits, {diagnosis}))
    cache_key = compute_visits_key(workflow.compute_config_hash(in_cohort=False), visits)
    return run_single_case(workflow, Case(subject, path, cache_key, inputs), map(resolve_existing_path, settings.also))


def simulate_cohort(
    cohort: Cohort, out: PathLike, *, model: PathLike | None = None, settings: SimulateSettings | None = None
) -> Outcome:
    """Simulate each subject of a cohort from their latest scan. Earlier scans determine the rate factor.

    Args:
        cohort: The subjects, from `read_cohort`.
        out: The output directory. Each subject gets a directory in it.
        model: The output directory of `train`. By default, the bundled model.
        settings: The target ages, what-ifs and further outputs.

    Returns:
        An outcome, whose path is `report.html` and whose `failures` are the subjects who could not be simulated.

    Example:
        >>> simulate_cohort(read_cohort("cohort.csv"), "out", settings=SimulateSettings(years=(2, 4)))
    """
    settings = settings or SimulateSettings()
    workflow = SimulateWorkflow(out, settings, model)
    if is_source_directory(cohort, out):
        # The directory's cohort.csv is the input, so it must not be archived.
        workflow.summary_files = ()
    return run_cohort(workflow, cohort, settings.shard)


def _format_scan_name(visit: Visit) -> str:
    """Return the file name and session of `visit`. It omits the directory, because reports may be shared."""
    return visit.path.name + (f" ({visit.session})" if visit.session else "")


def _list_same_age_exclusions(visits: Sequence[Visit]) -> list[Exclusion]:
    """Return an exclusion for each scan at a subject's latest age, except the one that is listed last."""
    *other_visits, latest = visits
    return [
        Exclusion(
            visit.subject,
            str(visit.path),
            f"{_format_scan_name(visit)} and {_format_scan_name(latest)} are both at age {latest.age:g}, "
            "so only the one listed last was used. "
            "If they are different visits, give their dates in a scan_date column.",
        )
        for visit in other_visits
        if visit.age == latest.age
    ]
