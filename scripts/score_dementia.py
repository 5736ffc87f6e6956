"""Age held-out IXI heads under each diagnosis: python scripts/score_dementia.py DATA

Each of the oldest test subjects is taken to be 75. The bundled table is set beside `forecast.csv`, and beside what
`measure` finds in the image five years on.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from ixi import read_ixi_cohort

from dani_tf import Model, measure_scan, simulate_scan
from dani_tf.progression.rate_file import load_published_rates
from data_tools.cohort.cohort import Visit
from data_tools.runtime.parallel import map_in_parallel

AGE, TARGET_AGE = 75, 80
SUBJECT_COUNT = 6
REGIONS = ("total_brain", "ventricles", "hippocampus", "entorhinal_cortex")


def sum_hemispheres(volumes: dict[str, float], region: str) -> float:
    return volumes.get(region) or volumes[f"left_{region}"] + volumes[f"right_{region}"]


def main(data: Path) -> None:
    model = Model.load()

    def score_visit(visit: Visit) -> list[dict[str, object]]:
        simulation = simulate_scan(
            visit.path, age=AGE, diagnosis="CN", model=model, target_ages=TARGET_AGE, what_if=["MCI", "AD"]
        )
        baseline_ml = simulation.measured[0][1]
        rows = []
        for diagnosis, forecast in zip(("CN", "MCI", "AD"), simulation.forecasts, strict=True):
            volumes = {"forecast.csv": forecast.volumes, "measure": measure_scan(forecast.image).volumes}
            for region in REGIONS:
                table = load_published_rates().rows[diagnosis][region].integrate_log_rate(AGE, TARGET_AGE)
                row = {
                    name: 100 * (sum_hemispheres(ml, region) / sum_hemispheres(baseline_ml, region) - 1)
                    for name, ml in volumes.items()
                }
                rows.append({"region": region, "diagnosis": diagnosis, "table": 100 * np.expm1(table)} | row)
        return rows

    held_out = [visit for visit in read_ixi_cohort(data).visits if visit.split == "test"]
    oldest = sorted(held_out, key=lambda visit: -visit.age)[:SUBJECT_COUNT]
    rows = pd.DataFrame(row for visit_rows in map_in_parallel(score_visit, oldest) for row in visit_rows)
    print(f"Percent change from {AGE} to {TARGET_AGE}, in {len(oldest)} people")
    print(rows.groupby(["region", "diagnosis"], sort=False).agg(["median", "min", "max"]).round(1).to_string())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
