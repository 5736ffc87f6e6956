"""The commands and functions that work on one subject."""

from pathlib import Path

from timing.inputs import Inputs
from timing.timer import BENCHMARK_DIRECTORY, ProcessResult, print_comparison, run_dani, run_in_subprocess, run_python

CHANGE = "hippocampus=-3,total_brain=-1"


def time_startup(_: Inputs) -> None:
    empty_result = run_python("-c", "pass")
    print_comparison("`dani --help`", run_dani("--help").seconds, "an empty Python", empty_result)
    print_comparison("A flag error", run_dani("train", "--stepz=1", status=1).seconds, "an empty Python", empty_result)
    print_comparison("`import dani_tf`", run_python("-c", "import dani_tf").seconds, "an empty Python", empty_result)


def time_small_head(inputs: Inputs) -> None:
    _time_all_features(inputs, inputs.small_head, "2 mm head")


def time_large_head(inputs: Inputs) -> None:
    _time_all_features(inputs, inputs.large_head, "large head")


def time_ten_ages(inputs: Inputs) -> None:
    head = inputs.standard_head
    simulate_result = inputs.run_command(
        "simulate", input=head, age=60, diagnosis="CN", years=",".join(map(str, range(2, 22, 2)))
    ).run
    print_comparison(
        "`simulate`, 256³ head, ten ages",
        simulate_result,
        "the plain script, ten warps",
        run_plain_script(inputs, head, 10),
    )
    run_in_subprocess("warm_scans", "time_ten_ages", head, inputs.small_head)


def time_two_visits(inputs: Inputs) -> None:
    """The real pair has thick slices, and a different grid at each visit."""
    before, after = inputs.get_scans("two-visits/study1_T1W.nii.gz", "two-visits/study2_T1W.nii.gz", voxel_mm=1)
    measure_result = inputs.run_command("measure", input=before).run
    print_comparison(
        "`change`, two visits",
        inputs.run_command("change", before=before, after=after).run,
        "`measure` on one",
        measure_result,
    )


def run_plain_script(inputs: Inputs, head: Path, warp_count: int) -> ProcessResult:
    return run_python(BENCHMARK_DIRECTORY / "plain_script.py", head, inputs.create_directory(), warp_count)


def _time_all_features(inputs: Inputs, head: Path, size: str) -> None:
    measure_result = inputs.run_command("measure", input=head, age=50).run
    print_comparison(
        f"`measure`, {size}", measure_result, "the plain script, no warp", run_plain_script(inputs, head, 0)
    )
    plain_result = run_plain_script(inputs, head, 3)
    simulate_result = inputs.run_command("simulate", input=head, age=50, diagnosis="CN", years="2,5,10").run
    print_comparison(f"`simulate`, {size}, three ages", simulate_result, "the plain script, three warps", plain_result)
    atrophy_result = inputs.run_command("atrophy", "--rescan", input=head, change=CHANGE)
    print_comparison(f"`atrophy --rescan`, {size}", atrophy_result.run, "the plain script, three warps", plain_result)
    later = atrophy_result.directory / "atrophied.nii.gz"
    print_comparison(
        f"`change`, {size}s",
        inputs.run_command("change", before=head, after=later).run,
        "`measure` on one",
        measure_result,
    )
    denoise_result = run_dani("denoise", "apply", input=head, out=inputs.create_directory() / "denoised.nii.gz")
    baseline_seconds = float(
        run_python(
            "-c", "import sys, timing.baselines as b; print(b.estimate_non_local_means_seconds(sys.argv[1]))", head
        ).stdout
    )
    print_comparison(f"`denoise apply`, {size}", denoise_result, "3D non-local means alone", baseline_seconds)
    run_in_subprocess("warm_scans", "time_all_functions", head, later, inputs.small_head, size, baseline_seconds)
