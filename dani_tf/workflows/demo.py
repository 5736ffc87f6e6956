"""`demo`: the whole pipeline, on phantom heads."""

import sys
from pathlib import Path

import dani_tf
from dani_tf.models.ageing.settings import TrainSettings
from dani_tf.simulation.settings import SimulateSettings
from data_tools.io.files import PathLike, claim_output_directory
from data_tools.phantom.settings import PhantomSettings

# Sufficient to fine-tune the bundled network. A step count, unlike a time limit, gives the same model on any machine.
_TRAINING_STEPS = 100


def demo(out: PathLike, *, subjects: int = 9, steps: int = _TRAINING_STEPS) -> Path:
    """Make a phantom cohort, prepare it, train, evaluate, and age a test subject with and without dementia.

    Args:
        out: The output directory. Each step gets a directory in it.
        subjects: The number of synthetic subjects.
        steps: The number of training steps.

    Returns:
        The path of that subject's `report.html`.

    Example:
        >>> demo("demo")
    """
    output_directory = claim_output_directory(out, "demo")
    table_path = output_directory / "phantom" / "cohort.csv"
    if not table_path.exists():
        dani_tf.phantom(table_path.parent, PhantomSettings(subjects=subjects, visits=2))
    cohort = dani_tf.read_cohort(table_path)
    data_directory = dani_tf.prepare(cohort, output_directory / "data").path
    run_directory = dani_tf.train(data_directory, output_directory / "run", TrainSettings(steps=steps))
    report_path = dani_tf.evaluate(data_directory, output_directory / "evaluation", model=run_directory)
    print(f"Scores on unseen people: {report_path}", file=sys.stderr)
    test_visit = next(visit for visit in cohort.visits if visit.split == "test")
    other_diagnoses = tuple(diagnosis for diagnosis in ("CN", "AD") if diagnosis != test_visit.diagnosis)
    # The cohort spans few ages, so the forecast extrapolates. The report shades those ages.
    settings = SimulateSettings(years=(3, 6, 9), what_if=other_diagnoses, extrapolate=True)
    outcome = dani_tf.simulate(
        test_visit.path,
        output_directory / "simulation",
        age=test_visit.age,
        diagnosis=test_visit.diagnosis,
        model=run_directory,
        settings=settings,
    )
    return outcome.path
