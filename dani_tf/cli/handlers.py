"""Handlers of the commands that choose between two functions, validate combinations of flags, or print a summary.

Each builds its settings before it accesses a function of `dani_tf`, because that access imports NumPy.
"""

import sys
from pathlib import Path

import dani_tf
from dani_tf.cli.arguments import Arguments
from dani_tf.evaluation.settings import AblateSettings, EvaluateSettings
from dani_tf.models.ageing.settings import TrainSettings
from dani_tf.models.denoiser.settings import DenoiseOutputs, DenoiserSettings, DenoiserTest
from dani_tf.morphometry.settings import ChangeSettings
from dani_tf.simulation.settings import AtrophySettings, SimulateSettings
from data_tools.cohort.cohort import Cohort
from data_tools.cohort.summary import format_cohort_size, list_cohort_warnings
from data_tools.dataset.outcome import Outcome
from data_tools.dataset.settings import JobSettings, PrepareSettings
from data_tools.errors import require
from data_tools.runtime.startup import disable_memory_pool


def _require_input_or_cohort(arguments: Arguments) -> None:
    require(bool(arguments.input) != bool(arguments.cohort), "Give either --input for one scan or --cohort for many.")


def _read_data_or_cohort(arguments: Arguments) -> Cohort | str:
    require(
        bool(arguments.data) != bool(arguments.cohort),
        "Give either --data for prepared scans or --cohort for raw ones.",
    )
    return arguments.data or arguments.read_cohort()


def _parse_covariate_flags(arguments: Arguments) -> dict[str, str]:
    """Merge --covariates and --sex."""
    require(
        all("=" in item for item in arguments.covariates),
        f"--covariates takes items such as sex=F,apoe4=1. Received: {','.join(arguments.covariates)}.",
    )
    covariates = dict(item.split("=", 1) for item in arguments.covariates)
    if arguments.sex:
        require(
            covariates.setdefault("sex", arguments.sex) == arguments.sex,
            f"--sex and --covariates give different sexes. Received: {arguments.sex} and {covariates['sex']}.",
        )
    return covariates


def run_simulate(arguments: Arguments) -> Outcome:
    _require_input_or_cohort(arguments)
    disable_memory_pool()
    keywords = {"out": arguments.out, "model": arguments.model, "settings": arguments.build_settings(SimulateSettings)}
    if arguments.cohort:
        require(
            not (arguments.age or arguments.diagnosis or arguments.sex or arguments.covariates),
            "--age, --diagnosis, --sex and --covariates go with --input. A cohort has them as columns.",
        )
        return dani_tf.simulate_cohort(arguments.read_cohort(), **keywords)
    require(
        arguments.age and arguments.diagnosis, "--input needs --age and --diagnosis, such as --age=72 --diagnosis=CN."
    )
    keywords |= {"age": arguments.age, "diagnosis": arguments.diagnosis}
    covariates = _parse_covariate_flags(arguments)
    return dani_tf.simulate(arguments.input, covariates=covariates, **keywords)


def run_measure(arguments: Arguments) -> Outcome:
    _require_input_or_cohort(arguments)
    shard = arguments.build_settings(JobSettings).shard
    if arguments.cohort:
        require(not (arguments.age or arguments.sex), "--age and --sex go with --input. A cohort has them as columns.")
        return dani_tf.measure_cohort(arguments.read_cohort(), arguments.out, shard=shard)
    return dani_tf.measure(arguments.input, arguments.out, age=arguments.age, sex=arguments.sex)


def run_change(arguments: Arguments) -> Outcome:
    settings = arguments.build_settings(ChangeSettings)
    follow_up = {"age": arguments.age, "years": arguments.years, "diagnosis": arguments.diagnosis}
    source_message = "Give either --before and --after for one subject, or --cohort for many."
    if arguments.cohort:
        require(not (arguments.before or arguments.after), source_message)
        require(
            not any(follow_up.values()),
            "--age, --years and --diagnosis go with --before and --after. A cohort has them as columns.",
        )
        return dani_tf.change_cohort(arguments.read_cohort(), arguments.out, settings)
    require(arguments.before and arguments.after, source_message)
    require(
        arguments.get_overrides(ChangeSettings).keys().isdisjoint(("slowing", "power")),
        "--slowing and --power go with --cohort.",
    )
    return dani_tf.change_pair(arguments.before, arguments.after, arguments.out, aligned=settings.aligned, **follow_up)


def run_cohort(arguments: Arguments) -> Path:
    cohort = arguments.read_cohort()
    from dani_tf.workflows.cohort import write_cohort_description

    report_path, cohort = write_cohort_description(cohort, arguments.out)
    print(format_cohort_size(cohort), *cohort.notes, *list_cohort_warnings(cohort), sep="\n", file=sys.stderr)
    return report_path


def run_atrophy(arguments: Arguments) -> Outcome:
    disable_memory_pool()
    settings = arguments.build_settings(AtrophySettings)
    return dani_tf.atrophy(arguments.input, arguments.out, settings)


def run_prepare(arguments: Arguments) -> Outcome:
    settings = arguments.build_settings(PrepareSettings)
    outcome = dani_tf.prepare(arguments.read_cohort(), arguments.out, settings)
    if not outcome.waiting:
        data = dani_tf.PreparedData.open(outcome.path)
        subject_counts = ", ".join(f"{len(data.group_by_subject(split))} {split}" for split in data.splits)
        print(f"People: {subject_counts}. Look through qc.html, and left_out.csv, in:", file=sys.stderr)
    return outcome


def run_evaluate(arguments: Arguments) -> Path:
    settings = arguments.build_settings(EvaluateSettings)
    if arguments.list_pairs:
        return dani_tf.list_pairs(arguments.data, arguments.out, settings)
    return dani_tf.evaluate(
        arguments.data, arguments.out, model=arguments.model, predictions=arguments.predictions, settings=settings
    )


def run_ablate(arguments: Arguments) -> Path:
    settings = arguments.build_settings(AblateSettings)
    train_settings = arguments.build_settings(TrainSettings, preset="paper_small")
    return dani_tf.ablate(arguments.data, arguments.out, train_settings, settings)


def run_denoise_apply(arguments: Arguments) -> Outcome | Path:
    _require_input_or_cohort(arguments)
    shard = arguments.build_settings(JobSettings).shard
    keywords = {"out": arguments.out, "model": arguments.model, **arguments.get_overrides(DenoiseOutputs)}
    if arguments.cohort:
        return dani_tf.denoise_cohort(arguments.read_cohort(), shard=shard, **keywords)
    return dani_tf.denoise(arguments.input, **keywords)


def run_denoise_train(arguments: Arguments) -> Path:
    settings = arguments.build_settings(DenoiserSettings)
    source = _read_data_or_cohort(arguments)
    return dani_tf.train_denoiser(source, arguments.out, settings)


def run_denoise_evaluate(arguments: Arguments) -> Path:
    settings = arguments.build_settings(DenoiserTest)
    source = _read_data_or_cohort(arguments)
    return dani_tf.evaluate_denoiser(source, arguments.out, model=arguments.model, settings=settings)
