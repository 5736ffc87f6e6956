"""Training, sampling and scoring the networks, and calling their SavedModels."""

from timing.cohorts import SMALL_SLICE_COHORT
from timing.inputs import TRAINING_STEPS, CommandResult, Inputs, read_table
from timing.timer import print_comparison, run_dani, run_in_subprocess, run_python


def _train_generator(inputs: Inputs) -> CommandResult:
    return inputs.train_briefly("synthesize", "train", data=inputs.prepare_slices(SMALL_SLICE_COHORT))


def _print_training_time(name: str, training: CommandResult) -> None:
    import_result = run_python("-c", "import tensorflow")
    print_comparison(
        f"{name}, {TRAINING_STEPS} steps and the export", training.run, "importing TensorFlow", import_result
    )


def time_synthesizer(inputs: Inputs) -> None:
    model = _train_generator(inputs)
    _print_training_time("`synthesize train`", model)
    small_sample, large_sample = (
        inputs.run_command("synthesize", "sample", model=model.directory, count=count) for count in (100, 1000)
    )
    print_comparison("`synthesize sample`, 1,000 slices", large_sample.run, "100 slices", small_sample.run)
    key = large_sample.directory / "key.csv"
    rows = [(row["slice"], 1 + index % 5) for index, row in enumerate(read_table(key))]
    ratings = inputs.write_table(("slice", "rating"), rows)
    ratings_result = run_dani("synthesize", "ratings", ratings=ratings, key=key, out=inputs.create_directory())
    print_comparison(
        "`synthesize ratings`", ratings_result, "importing Matplotlib", run_python("-c", "import matplotlib.pyplot")
    )


def time_denoiser(inputs: Inputs) -> None:
    _print_training_time("`denoise train`", inputs.train_briefly("denoise", "train", data=inputs.prepare_heads()))
    head = inputs.small_head
    table = inputs.write_table(("subject", "path", "age", "diagnosis"), [("one", head, 50, "CN")])
    evaluate_result = inputs.run_command("denoise", "evaluate", cohort=table, snrs=10).run
    apply_result = run_dani("denoise", "apply", input=head, out=inputs.create_directory() / "denoised.nii.gz")
    print_comparison(
        "`denoise evaluate`, one 2 mm head at one SNR", evaluate_result, "`denoise apply` on it", apply_result
    )


def time_saved_models(inputs: Inputs) -> None:
    run_in_subprocess(
        "warm_networks", "time_saved_models", inputs.prepare_heads().directory, _train_generator(inputs).directory
    )


def time_training_steps(inputs: Inputs) -> None:
    """Run this part with each of --instructions, to compare instruction sets."""
    data = inputs.prepare_heads()
    runs = inputs.train_briefly("denoise", "train", data=data), _train_generator(inputs)
    run_in_subprocess("warm_networks", "time_training_steps", data.directory, *(run.directory for run in runs))
