"""Accuracy on phantom slices: python benchmarks/slices.py WORK dirty|losses|personal

dirty: three minutes on 90 subjects with the faults of real follow-ups, and no labels.
losses: 200 steps with and without the voxel loss, image discriminator and follow-ups, on 60 validation subjects.
personal: history, intervals and covariates, with 200 subjects to calibrate and 200 to test.
"""

import itertools
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import dani_tf
from dani_tf import EvaluateSettings, PhantomSettings, TrainSettings
from data_tools.cohort.cohort import SPLITS, Cohort


def prepare_phantom(
    work_directory: Path,
    counts: tuple[int, int, int],
    settings: PhantomSettings,
    *,
    labels: bool,
    follow_ups: bool = True,
) -> Path:
    """Prepare a phantom with `counts` subjects in the splits. Without `follow_ups`, training uses first visits."""
    table = work_directory / "phantom" / "cohort.csv"
    if not table.exists():
        dani_tf.phantom(table.parent, replace(settings, subjects=sum(counts), form="slice"))
    subjects = dani_tf.read_cohort(table).group_by_subject().values()
    visits = (
        replace(visit, split=str(split), labels=visit.labels if labels else None)
        for visits, split in zip(subjects, np.repeat(SPLITS, counts), strict=True)
        for visit in (visits if follow_ups or split != "train" else visits[:1])
    )
    return dani_tf.prepare(Cohort(tuple(visits)), work_directory / "data", dani_tf.PrepareSettings(aligned=True)).path


def train_and_evaluate(data: Path, name: str, settings: TrainSettings, split: str = "test") -> dict:
    run = dani_tf.train(data, data.with_name(f"run-{name}"), settings)
    report = dani_tf.evaluate(data, data.with_name(f"scores-{name}"), model=run, settings=EvaluateSettings(split=split))
    metrics = json.loads(report.with_name("metrics.json").read_bytes())
    methods = metrics["overall"]["methods"]
    error, mse = (
        {method: measures[key]["mean"] for method, measures in methods.items() if key in measures}
        for key in ("ventricles_ml_error", "mse")
    )
    print(
        f"{name}: ventricle error {error['model'] / error['constant_rate']:.3f} of the constant rate's and "
        f"{error['model'] / error['copy']:.3f} of the copy's; MSE {mse['model'] / mse['copy']:.3f} of the copy's "
        f"(blurred: {mse['blurred_copy'] / mse['copy']:.3f}); sharpness {methods['model']['sharpness']['mean']:.3f}",
        flush=True,
    )
    return metrics


def print_history_gain(metrics: dict) -> None:
    single_scan_error, history_error = (metrics["history"][name]["mean"] for name in ("single_scan", "with_history"))
    print(
        f"ventricle error {history_error:.2f}% with one earlier visit and {single_scan_error:.2f}% without: "
        f"{history_error / single_scan_error:.2f}"
    )


def main(work_directory: Path, part: str) -> None:
    if part == "personal":
        data = prepare_phantom(work_directory / "clean", (150, 200, 200), PhantomSettings(seed=12), labels=True)
        metrics = train_and_evaluate(data, "plain", TrainSettings(steps=200))
        print_history_gain(metrics)
        intervals = metrics["intervals"]
        for group, regions in {
            "all": intervals["overall"],
            **intervals["by_diagnosis"],
            **intervals["by_interval"],
        }.items():
            print(
                group,
                {
                    region: f"{interval['coverage']['mean']:.0%}, {interval['width_percent']['mean']:.1f}% wide"
                    for region, interval in regions.items()
                },
            )
        for covariate in ("apoe4", "score"):
            train_and_evaluate(data, covariate, TrainSettings(steps=200, covariates=(covariate,)))
        return
    dirty_settings = PhantomSettings(seed=11, dirty=True, visits=4)
    if part == "dirty":
        data = prepare_phantom(work_directory / "dirty", (90, 120, 150), dirty_settings, labels=False)
        print_history_gain(train_and_evaluate(data, "three-minutes", TrainSettings(max_minutes=3)))
        return
    for follow_ups in (True, False):
        data = prepare_phantom(
            work_directory / "losses", (90, 60, 0), dirty_settings, labels=False, follow_ups=follow_ups
        )
        for vox, b in itertools.product((5.0, 0.0), (0.001, 0.0)):
            settings = TrainSettings(steps=200, weight_vox=vox, weight_b=b, require_learning=False)
            train_and_evaluate(data, f"follow-ups={follow_ups}-vox={vox}-b={b}", settings, "validation")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
