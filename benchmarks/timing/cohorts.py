"""The commands that work on a cohort. Most are compared with a smaller cohort, to show how they scale."""

from collections.abc import Callable

from timing.inputs import LONGITUDINAL_SUBJECT_COUNT, TRAINING_STEPS, Inputs
from timing.timer import ProcessResult, print_comparison, run_python

_SMALL_HEAD_COHORT = 2
_LARGE_HEAD_COHORT = 6
SMALL_SLICE_COHORT = 20
_LARGE_SLICE_COHORT = 200


def _print_scaling(
    name: str, kind: str, small_count: int, large_count: int, run_cohort_size: Callable[[int], ProcessResult]
) -> None:
    small_result = run_cohort_size(small_count)
    print_comparison(
        f"{name}, {large_count} {kind}",
        run_cohort_size(large_count),
        f"{small_count} {kind}, in {small_result.gigabytes:.2f} GB",
        small_result,
    )


def time_heads(inputs: Inputs) -> None:
    tables = {
        subject_count: inputs.write_head_table(subject_count)
        for subject_count in (_SMALL_HEAD_COHORT, _LARGE_HEAD_COHORT)
    }

    def time_command(name: str, *flags: str) -> None:
        def run_cohort_size(subject_count: int) -> ProcessResult:
            return inputs.run_command(*name.split(), *flags, cohort=tables[subject_count]).run

        _print_scaling(f"`{name}`", "heads", _SMALL_HEAD_COHORT, _LARGE_HEAD_COHORT, run_cohort_size)

    time_command("prepare")
    time_command("measure")
    time_command("simulate", "--extrapolate", "--years=5")
    time_command("denoise apply")
    _print_scaling(
        "`phantom`",
        "heads",
        _SMALL_HEAD_COHORT,
        _LARGE_HEAD_COHORT,
        lambda subject_count: inputs.generate_phantom(subject_count).run,
    )


def time_follow_ups(inputs: Inputs) -> None:
    """Time the commands on whole heads with two visits."""
    description = f"{LONGITUDINAL_SUBJECT_COUNT} pairs of heads"
    change_result = inputs.run_command("change", cohort=inputs.get_longitudinal_table()).run
    data = inputs.prepare_heads()
    before, after = sorted((inputs.get_longitudinal_table().parent / "t1").iterdir())[:2]
    pair = inputs.run_command("change", before=before, after=after).run
    print_comparison(f"`change`, {description}", change_result, f"one pair, in {pair.gigabytes:.2f} GB", pair)
    print_comparison(f"`prepare`, {description}", data.run, "`change` on them", change_result)
    model = inputs.train_briefly("train", data=data)
    print_comparison(
        f"`train`, {TRAINING_STEPS} steps on them and the export", model.run, "`prepare` on them", data.run
    )
    evaluate_result = inputs.run_command("evaluate", data=data.directory, model=model.directory, min_years=1).run
    print_comparison(
        "`evaluate`, one pair of heads, with the bundled model too", evaluate_result, "`change` on one pair", pair
    )
    list_result = inputs.run_command("evaluate", "--list_pairs", data=data.directory, min_years=1).run
    print_comparison("`evaluate --list_pairs`", list_result, "importing pandas", run_python("-c", "import pandas"))


def time_slices(inputs: Inputs) -> None:
    """Time the commands on subjects with two aligned slices each, which are cheap to generate."""

    def run_cohort(subject_count: int) -> ProcessResult:
        return inputs.run_command("cohort", cohort=inputs.get_slice_table(subject_count)).run

    def run_evaluate(subject_count: int) -> ProcessResult:
        data = inputs.prepare_slices(subject_count)
        return inputs.run_command(
            "evaluate", data=data.directory, model=inputs.train_briefly("train", data=data).directory
        ).run

    runs: dict[str, Callable[[int], ProcessResult]] = {
        "`cohort`": run_cohort,
        "`prepare --aligned`": lambda subject_count: inputs.prepare_slices(subject_count).run,
        "`train`": lambda subject_count: inputs.train_briefly("train", data=inputs.prepare_slices(subject_count)).run,
        "`evaluate`": run_evaluate,
    }
    for name, run_cohort_size in runs.items():
        _print_scaling(name, "people's slices", SMALL_SLICE_COHORT, _LARGE_SLICE_COHORT, run_cohort_size)
    data = inputs.prepare_slices(SMALL_SLICE_COHORT)
    ablate_result = inputs.run_command("ablate", data=data.directory, steps=TRAINING_STEPS, personalisation_steps=2).run
    training_seconds = 4 * inputs.train_briefly("train", data=data).run.seconds
    print_comparison(
        f"`ablate`, {SMALL_SLICE_COHORT} people's slices, {TRAINING_STEPS} steps",
        ablate_result,
        "`train` four times",
        training_seconds,
    )


def time_demo(inputs: Inputs) -> None:
    baseline = f"`prepare`, {LONGITUDINAL_SUBJECT_COUNT} pairs of heads"
    print_comparison("`demo`", inputs.run_command("demo").run, baseline, inputs.prepare_heads().run)
