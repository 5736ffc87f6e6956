"""`evaluate`: a model or another tool, on held-out subjects."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from dani_tf.evaluation.baselines import Baselines
from dani_tf.evaluation.follow_ups import ForecastScorer, SubjectScores, create_model_forecaster, list_evaluation_cases
from dani_tf.evaluation.personalisation import score_personalisation
from dani_tf.evaluation.predictions import create_file_forecaster, find_predictions
from dani_tf.evaluation.settings import EvaluateSettings
from dani_tf.evaluation.summary import summarise_strata
from dani_tf.evaluation.trend import compare_with_trend, score_simulated_rates
from dani_tf.models.ageing.metadata import compute_scan_hash
from dani_tf.models.ageing.model import AgeingModel
from dani_tf.models.loader import load_model
from dani_tf.reports.evaluation import write_evaluation_report
from dani_tf.training.subject_hashes import require_unseen_subjects
from data_tools.dataset.manifest import MIN_FOLLOW_UP_YEARS, PreparedData
from data_tools.errors import ConvergenceError, DaniError, require
from data_tools.io.csv_writer import write_csv
from data_tools.io.files import PathLike, claim_output_directory, lock_directory, remove_outputs, write_json
from data_tools.runtime.parallel import map_in_parallel

_TREND_NOTE = (
    "With no follow-ups, simulated rates are compared with the cohort's trend across ages. "
    "That is weaker evidence: people of different ages differ in more than their age."
)


def list_pairs(data: PathLike, out: PathLike, settings: EvaluateSettings | None = None) -> Path:
    """List the forecasts that another tool must make, for `evaluate` to score it.

    Args:
        data: The output directory of `prepare`.
        out: The output directory.
        settings: Which subjects, and the shortest follow-up in years.

    Returns:
        The path of `pairs.csv`, which has each forecast's scan, age, diagnosis and target age.

    Example:
        >>> list_pairs("data", "pairs")
    """
    settings = settings or EvaluateSettings()
    prepared = PreparedData.open(data)
    cases = list_evaluation_cases(prepared, settings.split, settings.min_years)
    require(
        cases,
        f"No {settings.split} subject in {prepared.directory} has a follow-up after {settings.min_years:g} years.",
    )
    path = claim_output_directory(out, "evaluate", inputs=[prepared.directory]) / "pairs.csv"
    rows = (
        {
            "subject": baseline.subject,
            "path": baseline.path,
            "age": baseline.age,
            "diagnosis": baseline.diagnosis,
            "target_age": follow_up.age,
        }
        for baseline, follow_ups in cases
        for follow_up in follow_ups
    )
    write_csv(path, rows)
    return path


def evaluate(
    data: PathLike,
    out: PathLike,
    *,
    model: PathLike | None = None,
    predictions: PathLike | None = None,
    settings: EvaluateSettings | None = None,
) -> Path:
    """Score forecasts against the real follow-ups of subjects on which the model was not trained.

    Args:
        data: The output directory of `prepare`.
        out: The output directory.
        model: The output directory of `train`. By default, the bundled model.
        predictions: Instead of a model, another tool's table of `subject`, `target_age` and `path`.
        settings: Which subjects, and the shortest follow-up in years.

    Returns:
        The path of `report.html`. `metrics.json` and `subjects.csv` are in the same directory.

    Example:
        >>> evaluate("data", "scores", model="run")
    """
    settings = settings or EvaluateSettings()
    prepared = PreparedData.open(data)
    subjects = prepared.group_by_subject(settings.split)
    cases = list_evaluation_cases(prepared, settings.split, settings.min_years)
    require(
        subjects,
        f"{prepared.directory} has no {settings.split} subjects. Mark some in a `split` column, and prepare again.",
    )
    require(not (model and predictions), "Give --model or --predictions, not both.")
    ageing_model = None
    inputs = [prepared.directory]
    exclusions = []
    if predictions:
        require(
            cases,
            f"--predictions needs {settings.split} subjects with a follow-up after {settings.min_years:g} years.",
        )
        table_path = Path(predictions).expanduser()
        files = find_predictions(table_path, cases)
        forecaster = create_file_forecaster(files)
        inputs += [table_path, *files.values()]
    else:
        ageing_model = load_model(model)
        _validate_model(ageing_model, prepared, settings.split)
        forecaster = create_model_forecaster(ageing_model)
        diagnoses = ageing_model.metadata.diagnoses
        unsupported_baselines = [visits[0] for visits in subjects if visits[0].diagnosis not in diagnoses]
        exclusions = [
            {"subject": record.subject, "reason": f"The model was not trained on {record.diagnosis}."}
            for record in unsupported_baselines
        ]
        subjects = [visits for visits in subjects if visits[0].diagnosis in diagnoses]
        cases = [case for case in cases if case.baseline.diagnosis in diagnoses]
    max_follow_up_years = max(visits[-1].age - visits[0].age for visits in subjects)
    require(
        cases or max_follow_up_years < MIN_FOLLOW_UP_YEARS,
        f"The longest follow-up of a {settings.split} subject is {max_follow_up_years:.2f} years, and --min_years is "
        f"{settings.min_years:g}. Lower it to score them.",
    )

    output_directory = claim_output_directory(out, "evaluate", inputs=inputs)
    scorer = ForecastScorer(prepared)
    metrics: dict[str, Any] = {
        "split": settings.split,
        "evidence": "follow_ups" if cases else "trend",
        "left_out": exclusions,
        "notes": ageing_model.metadata.warnings if ageing_model else [],
    }
    with lock_directory(output_directory):
        if cases:
            baselines = Baselines.from_data(prepared, ageing_model)
            cases_by_subject = {case.baseline.subject: case for case in cases}
            rows, example_images = _score_subjects(
                lambda case: scorer.score_case(case, forecaster, baselines), cases_by_subject, exclusions
            )
            metrics |= summarise_strata(pd.DataFrame(rows))
            if ageing_model:
                metrics |= score_personalisation(ageing_model, prepared, settings.split)
        else:
            baselines_by_subject = {visits[0].subject: visits[0] for visits in subjects}
            rows, example_images = _score_subjects(
                lambda baseline: score_simulated_rates(scorer, baseline, forecaster), baselines_by_subject, exclusions
            )
            metrics |= {"note": _TREND_NOTE, **compare_with_trend(prepared, pd.DataFrame(rows))}
        remove_outputs(output_directory, [output_directory / "metrics.json"])
        write_csv(output_directory / "subjects.csv", rows)
        baseline = next(visits[0] for visits in subjects if visits[0].subject == rows[0]["subject"])
        write_evaluation_report(
            output_directory / "report.html",
            metrics,
            rows,
            ageing_model.metadata if ageing_model else None,
            prepared.scan(baseline),
            example_images,
        )
        write_json(output_directory / "metrics.json", metrics)
    return output_directory / "report.html"


def _score_subjects(
    score_case: Callable[[Any], SubjectScores], cases: dict[str, Any], exclusions: list[dict[str, str]]
) -> SubjectScores:
    """Return all rows and the first subject's images. A subject whose solver fails is appended to `exclusions`."""

    def try_score_case(case: Any) -> SubjectScores | ConvergenceError:
        try:
            return score_case(case)
        except ConvergenceError as error:
            return error

    rows: list[dict[str, Any]] = []
    images = None
    for subject, result in zip(
        cases, map_in_parallel(try_score_case, list(cases.values()), title="evaluate"), strict=True
    ):
        if isinstance(result, ConvergenceError):
            exclusions.append({"subject": subject, "reason": str(result)})
        else:
            rows += result.rows
            images = images or result.images
    if images is None:
        raise DaniError(f"No subject could be scored. {exclusions[-1]['subject']}: {exclusions[-1]['reason']}")
    return SubjectScores(rows, images)


def _validate_model(model: AgeingModel, data: PreparedData, split: str) -> None:
    """Require the model's grid, no training subject in `split`, and a diagnosis that the model supports."""
    space = model.metadata.space
    require(
        space.aligned == data.space.aligned and space.is_compatible_grid(data.space.grid),
        f"The model works on another grid than {data.directory}. "
        "Prepare the data as the model's was, with or without --aligned.",
    )
    records = data.splits[split]
    training_hashes = set(model.metadata.training_scan_hashes)
    require_unseen_subjects(
        model.directory,
        (record.subject for record in records),
        (record.subject for record in records if compute_scan_hash(record) in training_hashes),
    )
    if not any(visits[0].diagnosis in model.metadata.diagnoses for visits in data.group_by_subject(split)):
        model.metadata.check_diagnosis(data.splits[split][0].diagnosis)
