"""Age IXI subjects of 55-72 whom the bundled model never saw: python scripts/score_healthy_ageing.py DATA [SPLIT]"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from csf_fractions import compute_csf_fractions
from ixi import read_ixi_cohort
from scipy import ndimage

from dani_tf import Model, measure_scan, simulate_scan
from dani_tf.evaluation.metrics import compute_edge_strength
from dani_tf.models.ageing.model import AgeingModel
from data_tools.anatomy.label_reader import read_labels
from data_tools.anatomy.label_schema import PAPER_REGIONS, get_labels
from data_tools.cohort.cohort import Visit
from data_tools.io.image_reader import read_scan
from data_tools.runtime.parallel import map_in_parallel

REGIONS = (*PAPER_REGIONS, "total_brain", "sulcal_csf", "left_temporal_horn", "left_thalamus", "intracranial")
# Two steps are compared with one in these regions, as a fraction of their ten-year change.
COMPOSITION_REGIONS = ("ventricles", "total_brain")
# A small ventricle has too few voxels away from its walls to show any texture.
MIN_VOXEL_COUNT = 40


def compute_texture(image: np.ndarray, labels: np.ndarray, structure: str) -> float:
    """The standard deviation of the Laplacian, two voxels or more inside a structure."""
    interior = ndimage.binary_erosion(np.isin(labels, get_labels(structure)), iterations=2)
    return float(ndimage.laplace(image)[interior].std()) if interior.sum() >= MIN_VOXEL_COUNT else np.nan


def score_visit(model: AgeingModel, visit: Visit) -> dict[str, float]:
    def simulate_years(image: object, age: float, *years: float) -> tuple:
        simulation = simulate_scan(image, age=age, diagnosis="CN", model=model, years=years)
        return simulation, simulation.measured[0][1], *simulation.forecasts

    simulation, baseline_ml, five, ten = simulate_years(visit.path, visit.age, 5, 10)
    later, measured, back = simulate_years(ten.image, ten.target_age, -10)
    row = {}
    for region in REGIONS:
        row[f"{region}, forecast (%)"] = 100 * (ten.volumes[region] / baseline_ml[region] - 1)
        row[f"{region}, measured on the image (%)"] = 100 * (measured[region] / baseline_ml[region] - 1)

    before, after = ten.scan.signal, ten.add_intensity_change(ten.scan.signal)
    labels, later_labels = simulation.labels, later.labels
    voxel_mm = ten.scan.grid.voxel_mm
    dlmuse = read_labels(visit.labels, ten.scan, "muse")
    for name, zones, later_zones in (("zones fixed", dlmuse, dlmuse), ("zones found again", labels, later_labels)):
        first = compute_csf_fractions(before, zones, voxel_mm)
        for zone, fraction in compute_csf_fractions(after, later_zones, voxel_mm).items():
            row[f"CSF in the {zone}, {name} (log %)"] = 100 * np.log(fraction / first[zone])
    for structure in ("lateral_ventricle", "cerebral_white_matter"):
        row[f"texture in {structure}"] = compute_texture(after, later_labels, structure) / compute_texture(
            before, labels, structure
        )
    row["edge strength"] = compute_edge_strength(after, ten.mask) / compute_edge_strength(before, ten.mask)

    truth = simulation.ground_truth(ten)
    jacobian, warped_labels = (read_scan(truth[name]).voxels for name in ("jacobian", "labels"))
    row["least Jacobian"] = jacobian.min()
    ventricle = np.array(np.nonzero(np.isin(warped_labels, (51, 52))))
    front = ventricle[1] > np.median(ventricle[1])
    log_jacobian = np.log(jacobian[tuple(ventricle)])
    row["growth of the ventricles' front half over the back's"] = (
        log_jacobian[front].mean() / log_jacobian[~front].mean()
    )

    twice = simulate_years(five.image, five.target_age, 5)[2]
    steps = {
        "5 + 5 against 10": (twice, ten.volumes, measured, after),
        "there and back": (back, baseline_ml, baseline_ml, before),
    }
    for name, (forecast, table, on_image, image) in steps.items():
        forecast_ml = measure_scan(forecast.image).volumes
        for region in COMPOSITION_REGIONS:
            change = abs(ten.volumes[region] - baseline_ml[region])
            row[f"{name}, {region} in the table"] = abs(forecast.volumes[region] - table[region]) / change
            row[f"{name}, {region} measured"] = abs(forecast_ml[region] - on_image[region]) / change
        residual = forecast.add_intensity_change(forecast.scan.signal) - image
        row[f"{name}, voxel by voxel"] = np.linalg.norm(residual) / np.linalg.norm(after - before)
    return row


def fit_cross_sectional_trend(visits: list[Visit]) -> pd.Series:
    """The slope of the log CSF fraction against age, in percent for ten years."""

    def read_fractions(visit: Visit) -> dict[str, float]:
        scan = read_scan(visit.path)
        return compute_csf_fractions(scan.signal, read_labels(visit.labels, scan, "muse"), scan.grid.voxel_mm)

    logs = np.log(pd.DataFrame(map_in_parallel(read_fractions, visits)))
    return pd.Series(1000 * np.polyfit([visit.age for visit in visits], logs, 1)[0], logs.columns)


def main(data: Path, split: str = "test") -> None:
    model = Model.load()
    all_visits = read_ixi_cohort(data).visits
    older = [visit for visit in all_visits if visit.age > 45]
    print(
        f"CSF across {len(older)} subjects over 45 (log % in ten years):",
        fit_cross_sectional_trend(older).round(1).to_dict(),
    )
    visits = [visit for visit in all_visits if visit.split == split and 55 <= visit.age <= 72]
    print(f"{len(visits)} subjects, ten years on")
    rows = pd.DataFrame(map_in_parallel(lambda visit: score_visit(model, visit), visits))
    print(rows.agg(["median", "min", "max"]).T.round(3).to_string())


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
