"""`ablate`: the paper's Table 1 and Fig. 6 on the user's data, with `fast` and the copy as further rows."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from dani_tf.evaluation.follow_ups import EvaluationCase, ForecastScorer, list_evaluation_cases
from dani_tf.evaluation.learning_curves import read_validation_curves
from dani_tf.evaluation.metrics import (
    compute_slice_discontinuity,
    compute_total_error,
    compute_volume_errors,
    decompose_volume_error,
)
from dani_tf.evaluation.settings import AblateSettings
from dani_tf.models.ageing.forecast import SubjectPredictor
from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.models.ageing.model import AgeingModel
from dani_tf.models.ageing.settings import TrainSettings
from dani_tf.models.dani_net.slice_stack import SliceStack
from dani_tf.models.loader import load_model
from dani_tf.progression.model import Subject
from dani_tf.reports.ablation import extract_ablation_views, write_ablation_report
from dani_tf.training.run_directory import pin_settings
from dani_tf.training.settings import get_default_values
from dani_tf.workflows.ageing_training import train
from data_tools.anatomy.label_schema import PAPER_REGIONS
from data_tools.dataset.manifest import PreparedData
from data_tools.errors import require
from data_tools.io.csv_writer import write_csv
from data_tools.io.files import PathLike, claim_output_directory, lock_directory, write_atomically, write_json
from data_tools.io.migrations import migrate_ablation_scores

_DIAGNOSTIC_COLUMNS = ("discontinuity", "redrawing", "ageing", "ventricle_growth")


@dataclass(frozen=True)
class AblationRun:
    """One training run. Configurations that differ only in spatial consistency (SP) share it, as SP is post hoc.

    Attributes:
        name: The prefix of its directory's name.
        overrides: The settings in which it differs from the other runs.
        configurations: Its rows of the table by name, and whether each has SP.
    """

    name: str
    overrides: dict[str, Any]
    configurations: dict[str, bool]


DANI_NET = AblationRun("dani_net", {"refined": False, "pwf": False}, {"DANI-Net": False})
REFINED = AblationRun("refined", {"refined": True, "pwf": False}, {"L*": False, "L*-SP": True})
REFINED_PWF = AblationRun("refined_pwf", {"refined": True, "pwf": True}, {"L*-PWF": False, "L*-SP-PWF": True})
FAST = AblationRun("fast", {}, {"fast": False, "copy": False})
PUBLISHED_CONFIGURATIONS = [*DANI_NET.configurations, *REFINED.configurations, *REFINED_PWF.configurations]


def ablate(
    data: PathLike, out: PathLike, training: TrainSettings | None = None, settings: AblateSettings | None = None
) -> Path:
    """Train and score each configuration of the paper's Table 1, or resume.

    Args:
        data: The output directory of `prepare`.
        out: The output directory.
        training: The size and length of each training, by default `paper_small`. `fast` gets as many minutes or,
            if the length is in steps, as many steps as one slice model.
        settings: Which subjects are scored, and how many seeds are tried.

    Returns:
        The path of `report.html`. `table.csv`, `curves.csv` and `figure.png` are in the same directory.

    Example:
        >>> ablate("data", "ablation", TrainSettings.from_preset("paper_small", slice_count=8, max_minutes=4))
    """
    training = (training or TrainSettings.from_preset("paper_small")).resolve_run_defaults(out).resolve_budget(out)
    settings = settings or AblateSettings()
    require(
        training.generator == "redrawing", "`ablate` compares the published configurations. Give one of their presets."
    )
    require(training.slices is None, "`ablate` trains every slice. Choose how many with --slice_count.")
    prepared = PreparedData.open(data)
    cases = list_evaluation_cases(prepared, settings.split, settings.min_years)
    require(
        len(cases) > 1,
        f"`ablate` needs two {settings.split} subjects with a follow-up after {settings.min_years:g} years.",
    )
    require(prepared.splits["train"], f"{prepared.directory} has no training subjects.")
    metadata = ModelMetadata.from_cohort(prepared, training)
    for baseline, _ in cases:
        metadata.check_diagnosis(baseline.diagnosis)
    slice_indices = SliceStack.from_metadata(metadata).indices
    scorer = ForecastScorer(prepared, (slice_indices[0], slice_indices[-1] + 1))
    output_directory = claim_output_directory(out, "ablate", inputs=[prepared.directory])

    rows = []
    curves = []
    views: dict[str, np.ndarray] = {}
    with lock_directory(output_directory):
        pinned_settings = training.to_json() | asdict(settings) | {"seeds": None}
        defaults = get_default_values(training) | get_default_values(settings)
        fingerprint = prepared.compute_fingerprint(*prepared.splits)
        pin_settings(output_directory, pinned_settings, fingerprint, defaults=defaults, allow_longer_budget=False)
        for seed in range(training.seed, training.seed + settings.seeds):
            for ablation_run in (DANI_NET, REFINED, REFINED_PWF, FAST):
                run_directory = output_directory / "runs" / f"{ablation_run.name}-{seed}"
                scores_path = run_directory.with_suffix(".npz")
                if not scores_path.exists():
                    model = _train_model(prepared, run_directory, ablation_run, replace(training, seed=seed))
                    _write_run_scores(model, ablation_run.configurations, scorer, cases, scores_path)
                with np.load(scores_path) as archive:
                    saved = migrate_ablation_scores(dict(archive))
                rows += [row | {"seed": seed} for row in json.loads(str(saved["rows"]))]
                curve_columns = {"training": next(iter(ablation_run.configurations)), "seed": seed}
                curves += [curve_columns | point for point in json.loads(str(saved["curves"]))]
                views = {name: saved[name] for name in (*ablation_run.configurations, "real")} | views
        table = summarise_ablation(pd.DataFrame(rows))
        write_csv(output_directory / "subjects.csv", rows)
        write_csv(output_directory / "table.csv", table)
        write_csv(output_directory / "curves.csv", curves, ("training", "seed", "loss", "step", "value"))
        write_json(output_directory / "table.json", table)
        views = {name: views[name] for name in (*PUBLISHED_CONFIGURATIONS, "fast", "copy", "real")}
        write_ablation_report(output_directory, table, curves, views, len(cases), settings.seeds)
    return output_directory / "report.html"


def _train_model(data: PreparedData, run_directory: Path, run: AblationRun, settings: TrainSettings) -> AgeingModel:
    """Train or resume `run`. `fast` gets the budget of `settings`, or else the step count of the last published run."""
    if run is not FAST:
        settings = replace(settings, **run.overrides)
    elif settings.max_minutes:
        settings = TrainSettings(seed=settings.seed, max_minutes=max(settings.max_minutes, 0.05))
    else:
        published_directory = run_directory.with_name(f"{REFINED_PWF.name}-{settings.seed}")
        step_count = settings.steps or load_model(published_directory).metadata.steps
        settings = TrainSettings(seed=settings.seed, steps=step_count)
    # A configuration that fails the export criterion is still a result of the ablation.
    return load_model(train(data.directory, run_directory, replace(settings, require_learning=False)))


def compute_subject_errors(
    predictor: SubjectPredictor, configurations: dict[str, bool], scorer: ForecastScorer, case: EvaluationCase
) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
    """Return one subject's errors and images at the last follow-up. `configurations` says which rows have SP."""
    baseline = case.baseline
    follow_up = case.follow_ups[-1]
    scan = scorer.data.scan(baseline)
    real_scan = scorer.data.scan(follow_up)
    real_volumes = scorer.measure_volumes(real_scan.image, real_scan)
    baseline_volumes = scorer.measure_volumes(scan.image, scan)
    rows = []
    images = {"real": real_scan.image}
    for name, has_sp in configurations.items():
        predictor = predictor.select_spatial_consistency(has_sp)
        reconstruction, images[name] = (
            scan.image if name == "copy" else predictor.predict_forecast(age).add_intensity_change(scan.image)
            for age in (baseline.age, follow_up.age)
        )
        volumes = scorer.measure_volumes(images[name], scan)
        row = {"configuration": name, "subject": baseline.subject} | compute_volume_errors(volumes, real_volumes)
        row |= decompose_volume_error(
            (scorer.measure_volumes(reconstruction, scan), volumes), (baseline_volumes, real_volumes)
        )
        if len(scorer.crop_slices(scan.image)) > 1:
            row["discontinuity"] = compute_slice_discontinuity(
                scorer.crop_slices(images[name]), scorer.crop_slices(scan.quantised_image > 0)
            )
        rows.append(row)
    return rows, images


def _write_run_scores(
    model: AgeingModel, configurations: dict[str, bool], scorer: ForecastScorer, cases: list[EvaluationCase], path: Path
) -> None:
    """Write all subjects' errors, the first subject's views and the learning curves to the npz file `path`."""
    rows = []
    views: dict[str, np.ndarray] = {}
    for case in cases:
        scan = scorer.data.scan(case.baseline)
        predictor = model.create_predictor(
            scan, Subject(scan.regional_volumes, case.baseline.age, case.baseline.diagnosis)
        )
        subject_rows, images = compute_subject_errors(predictor, configurations, scorer, case)
        rows += subject_rows
        views = views or extract_ablation_views(scan, scorer.slices, images)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        curves = json.dumps(read_validation_curves(model.directory.parent))
        np.savez_compressed(file, allow_pickle=False, rows=json.dumps(rows), curves=curves, **views)


def summarise_ablation(rows: pd.DataFrame) -> list[dict[str, Any]]:
    """Return Table 1. Seeds are averaged within each subject, so the t-tests against DANI-Net are paired by subject."""
    error_columns = [f"{region}_error" for region in PAPER_REGIONS if f"{region}_error" in rows]
    subject_means = rows.groupby(["configuration", "subject"], sort=False)[error_columns].mean()
    means = subject_means.groupby("configuration", sort=False).mean()
    total_errors = dict(
        zip(
            PUBLISHED_CONFIGURATIONS,
            compute_total_error(means.loc[PUBLISHED_CONFIGURATIONS].to_numpy()).tolist(),
            strict=True,
        )
    )
    table = []
    for name, group in rows.groupby("configuration", sort=False):
        seed_means = group.groupby("seed")[error_columns].mean().mean(axis=1)
        row = {
            "configuration": name,
            "t_err": total_errors.get(str(name)),
            "mean_error": seed_means.mean(),
            "seed_sd": seed_means.std(),
        }
        row |= {column: group[column].mean() if column in group else None for column in _DIAGNOSTIC_COLUMNS}
        for column in error_columns:
            subject_errors = subject_means.loc[name][column]
            reference_errors = subject_means.loc[PUBLISHED_CONFIGURATIONS[0]][column]
            p_value = (
                None
                if subject_errors.equals(reference_errors)
                else stats.ttest_rel(subject_errors, reference_errors).pvalue
            )
            row |= {column: subject_errors.mean(), f"{column}_sd": subject_errors.std(), f"{column}_p": p_value}
        table.append({key: None if pd.isna(value) else value for key, value in row.items()})
    return table
