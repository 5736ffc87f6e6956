"""`train`: from prepared data to an exported and calibrated ageing model."""

import sys
from dataclasses import replace
from pathlib import Path

from dani_tf.models.ageing.calibration import calibrate_model
from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.models.ageing.model import AgeingModel
from dani_tf.models.ageing.settings import TrainSettings
from dani_tf.models.loader import load_model
from dani_tf.progression.provenance import describe_rates_with_prior
from dani_tf.progression.rate_file import load_published_rates
from dani_tf.progression.rate_fitting import (
    compute_median_volumes,
    fit_rates_with_prior,
    fit_rates_without_prior,
)
from dani_tf.progression.records import RecordsBySubject, has_follow_ups
from dani_tf.progression.subject_effects import RateFactorModel
from dani_tf.training.run_directory import read_run_record
from dani_tf.training.saved_model import write_metadata
from dani_tf.training.subject_hashes import record_training_subjects
from data_tools.dataset.manifest import PreparedData
from data_tools.errors import require
from data_tools.io.files import PathLike
from data_tools.runtime.startup import load_tensorflow


def train(data: PathLike, out: PathLike, settings: TrainSettings | None = None) -> Path:
    """Train an ageing model, or resume. Then export it, and calibrate it on real follow-ups if there are any.

    Args:
        data: The output directory of `prepare`. The model is trained on its `train` split.
        out: The run's directory: new, empty, or that of the same run.
        settings: By default, the `fast` preset for 2,000 steps.

    Returns:
        The run's directory. The model is its `saved_model`.

    Raises:
        DaniError: If the network does not meet its export criterion. A longer run in the same directory resumes.

    Example:
        >>> run = train("data", "run", TrainSettings(max_minutes=5))
    """
    settings = (settings or TrainSettings()).resolve_run_defaults(out).resolve_budget(out)
    prepared = PreparedData.open(data)
    prepared.require_subject_count("train", 2)
    subjects = prepared.group_by_subject("train")
    has_longitudinal_heads = has_follow_ups(subjects) and not prepared.space.aligned
    settings = settings.resolve_loss_weights(has_longitudinal_heads=has_longitudinal_heads)
    metadata = ModelMetadata.from_cohort(prepared, settings, impute_diagnoses=settings.is_velocity_net)
    initial_model = None
    if settings.is_velocity_net and read_run_record(out)["has_rate_table"]:
        initial_model = _load_initial_model(settings, prepared)
        metadata = _fit_progression(metadata, subjects, settings, initial_model)
    # Calibration parses the covariates after training, so they are validated before it.
    for record in (*prepared.splits["train"], *prepared.splits["validation"]):
        metadata.rate_factor_model.compute_prior_factor(record.covariates)
    for message in (*metadata.provenance.values(), *metadata.warnings):
        print(message, file=sys.stderr)

    load_tensorflow()
    from dani_tf.training.run import open_run

    initial_directory = initial_model.directory if initial_model else None
    inputs = [prepared.directory, *filter(None, [initial_directory])]
    fingerprint = prepared.compute_fingerprint("train", "validation")
    with open_run(out, settings, fingerprint, inputs=inputs, exclusive=settings.is_velocity_net) as run:
        if run.is_chief:
            record_training_subjects(run.directory, (visits[0].subject for visits in subjects), initial_directory)
        if settings.is_velocity_net:
            from dani_tf.models.velocity_net.train import train_velocity_net

            train_velocity_net(run, settings, prepared, metadata, _select_initial_weights(initial_model, settings))
            if run.is_chief:
                model = load_model(run.directory)
                write_metadata(model.directory, calibrate_model(model, prepared).to_json())
        else:
            from dani_tf.models.dani_net.train import train_dani_net

            train_dani_net(run, settings, prepared, metadata)
    return run.directory


def _load_initial_model(settings: TrainSettings, data: PreparedData) -> AgeingModel | None:
    """The model that `--init` names, if any. The bundled one is for whole heads, so aligned data does not use it."""
    if settings.init.lower() == "none" or (settings.init == "bundled" and data.space.aligned):
        return None
    if settings.init == "bundled":
        return load_model()
    model = load_model(settings.init)
    require(model.has_displacement_field, f"--init needs a model of the `fast` preset, and {settings.init} is not one.")
    space = model.metadata.space
    require(
        space.aligned == data.space.aligned and space.is_compatible_grid(data.space.grid),
        f"The model in {settings.init} works on another grid than {data.directory}, so training cannot start from it.",
    )
    width = model.metadata.settings["width"]
    require(width == settings.width, f"The model in {settings.init} has a width of {width}. Give --width={width}.")
    return model


def _select_initial_weights(initial_model: AgeingModel | None, settings: TrainSettings) -> Path | None:
    """The SavedModel that initialises the network, if it has the same width."""
    if initial_model and initial_model.metadata.settings["width"] != settings.width:
        print(f"With --width={settings.width}, only the rates start from the bundled model.", file=sys.stderr)
        return None
    return initial_model.directory if initial_model else None


def _fit_progression(
    metadata: ModelMetadata, subjects: RecordsBySubject, settings: TrainSettings, initial_model: AgeingModel | None
) -> ModelMetadata:
    """Add a rate table to `metadata`, with that of `initial_model` as its prior.

    Aligned data has no atlas regions and so no table: its network alone determines the amount of change.
    """
    prior = initial_model.metadata if initial_model else None
    if prior:
        # The new model depends, through the initial weights or rates, on the initial model's training scans.
        metadata = replace(
            metadata, training_scan_hashes=sorted({*metadata.training_scan_hashes, *prior.training_scan_hashes})
        )
    if metadata.space.aligned:
        return metadata
    median_ml = compute_median_volumes(subjects)
    if prior is None:
        rates = fit_rates_without_prior(subjects, metadata.diagnoses, median_ml)
        rate_factor_model = RateFactorModel.fit(subjects, settings.covariates, rates)
        return replace(metadata, rate_table=rates, median_ml=median_ml, rate_factor_model=rate_factor_model)
    rates = fit_rates_with_prior(subjects, prior.rate_table or load_published_rates(), median_ml)
    rate_factor_model = RateFactorModel.fit(subjects, settings.covariates, rates)
    is_published = settings.init == "bundled" or prior.rate_table is None
    prior_description = "published group rates" if is_published else "the rates of an earlier model"
    return replace(
        metadata,
        rate_table=rates,
        median_ml=median_ml,
        rate_factor_model=replace(rate_factor_model, history_noise=prior.rate_factor_model.history_noise),
        provenance=describe_rates_with_prior(subjects, rates.diagnoses, prior_description),
        prior_name=prior_description,
    )
