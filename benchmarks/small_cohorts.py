"""What a small cohort gains from the bundled model: python benchmarks/small_cohorts.py COHORT WORK [MINUTES]

COHORT is the table that `atrophied_heads.py` writes for `pulled`. Its rates are not the published ones. Each subject's
first two visits are used. For 10 and 25 training subjects, the default is compared with --init=none and the bundled
model.
"""

import json
import sys
from pathlib import Path

import pandas as pd

from dani_tf import TrainSettings, evaluate, prepare, read_cohort, train
from data_tools.anatomy.label_schema import PAPER_REGIONS
from data_tools.cohort.cohort import Cohort

COHORT_SIZES = (25, 10)


def prepare_subset(table: Path, count: int, output_directory: Path) -> Path:
    subjects = [visits[:2] for visits in read_cohort(table).group_by_subject().values()]
    subset = [visits for visits in subjects if visits[0].split == "train"][:count]
    subset += [visits for visits in subjects if visits[0].split == "test"]
    return prepare(Cohort(tuple(visit for visits in subset for visit in visits)), output_directory).path


def compute_relative_errors(data: Path, model: Path | None, output_directory: Path) -> dict[str, float]:
    """Compute each error as a fraction of that of copying the first scan."""
    methods = json.loads(evaluate(data, output_directory, model=model).with_name("metrics.json").read_bytes())[
        "overall"
    ]["methods"]
    model_errors, copy_errors = (
        {name: value["mean"] for name, value in methods[method].items()} for method in ("model", "copy")
    )
    error_names = [f"{region}_error" for region in PAPER_REGIONS]
    return {
        "ventricles": model_errors["ventricles_error"] / copy_errors["ventricles_error"],
        "six regions": sum(model_errors[name] for name in error_names) / sum(copy_errors[name] for name in error_names),
        "MSE": model_errors["mse"] / copy_errors["mse"],
    }


def main(table: Path, work_directory: Path, minutes: float) -> None:
    rows = {}
    for count in COHORT_SIZES:
        data = prepare_subset(table, count, work_directory / "data")
        for init in ("bundled", "none"):
            run = train(data, work_directory / f"{init}-{count}", TrainSettings(max_minutes=minutes, init=init))
            rows[f"{count} people, --init={init}"] = compute_relative_errors(
                data, run, work_directory / f"scores-{init}-{count}"
            )
    rows["the bundled model"] = compute_relative_errors(data, None, work_directory / "scores-bundled")
    print(pd.DataFrame(rows).T.round(2).to_string())


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]) if sys.argv[3:] else 2.0)
