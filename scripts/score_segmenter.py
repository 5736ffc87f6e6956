"""Score the bundled segmenter on subjects that it never saw: python scripts/score_segmenter.py DATA [PART ...]

The parts are `dice`, `artefacts`, `repeats` and `skull`. With --split=validation, it scores the subjects that may guide
a choice.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from ixi import read_ixi_cohort

from dani_tf import measure_scan, simulate_scan
from data_tools.anatomy.label_reader import read_labels
from data_tools.anatomy.label_schema import PAPER_REGIONS, PARENT_STRUCTURE_COUNT, REGIONS, STRUCTURES, get_labels
from data_tools.cohort.cohort import Visit
from data_tools.io.image_reader import read_scan
from data_tools.phantom.artefacts import VOLUME_PRESERVING_ARTEFACTS, ReferenceHead, simulate_repositioning
from data_tools.runtime.parallel import map_in_parallel

MAIN_REGIONS = ("intracranial", "total_brain", *PAPER_REGIONS)
SCORED_REGIONS = (
    {region: REGIONS[region] for region in MAIN_REGIONS}
    | {part.name: get_labels(part.name) for part in STRUCTURES[PARENT_STRUCTURE_COUNT:]}
    | {"outer_csf": REGIONS["outer_csf"]}
)
ARTEFACT_SUBJECT_COUNT = 6
RESCAN_COUNT = 6
AGED_SUBJECT_COUNT = 6
RAW_HEADS = ("IXI533-Guys-1066-T1.nii.gz", "uih-0.5mm.nii.gz")


def compute_percent_differences(volumes: dict[str, float], clean: dict[str, float]) -> dict[str, float]:
    return {region: 100 * (volumes[region] / clean[region] - 1) for region in MAIN_REGIONS}


def score_dice(data: Path, visits: Sequence[Visit]) -> None:
    def score_visit(visit: Visit) -> tuple[dict[str, float], dict[str, float]]:
        measured = measure_scan(visit.path)
        truth = read_labels(visit.labels, measured.scan, "muse")
        overlaps = {}
        for region, labels in SCORED_REGIONS.items():
            predicted, reference = np.isin(measured.segmentation.labels, labels), np.isin(truth, labels)
            overlaps[region] = 2 * np.sum(predicted & reference) / (predicted.sum() + reference.sum())
        for path in data.glob(f"ixi-1mm-stripped/{visit.subject}*"):
            return overlaps, compute_percent_differences(measure_scan(path).volumes, measured.volumes)
        return overlaps, {}

    overlaps, fine = zip(*map_in_parallel(score_visit, visits), strict=True)
    print(f"Dice with the DLMUSE labels, {len(visits)} people")
    print(pd.DataFrame(overlaps).agg(["mean", "min"]).T.round(3).to_string())
    print("Volume from the stripped 1 mm scan, against the raw 2 mm one (%)")
    print(pd.DataFrame({v.subject[:6]: d for v, d in zip(visits, fine, strict=True) if d}).round(1).to_string())


def score_artefacts(data: Path, visits: Sequence[Visit]) -> None:
    def score_visit(visit: Visit) -> list[dict[str, object]]:
        scan = read_scan(visit.path)
        head = ReferenceHead(scan.voxels, read_labels(visit.labels, scan, "muse"), scan.grid)
        clean = measure_scan(visit.path).volumes
        return [
            {"artefact": name} | compute_percent_differences(measure_scan(add_artefact(head)).volumes, clean)
            for name, add_artefact in VOLUME_PRESERVING_ARTEFACTS.items()
        ]

    by_age = sorted(visits, key=lambda visit: visit.age)
    chosen = [by_age[index] for index in np.linspace(0, len(by_age) - 1, ARTEFACT_SUBJECT_COUNT).round().astype(int)]
    rows = pd.DataFrame([row for subject in map_in_parallel(score_visit, chosen) for row in subject])
    print(f"The largest difference from the clean scan (%), in {len(chosen)} subjects of all ages")
    worst = rows.groupby("artefact", sort=False).agg(lambda values: max(values.dropna(), key=abs, default=np.nan))
    print(worst.round(1).to_string())


def score_repeatability(data: Path, visits: Sequence[Visit]) -> None:
    variations = {}
    for name in RAW_HEADS:
        first = measure_scan(data / "heads" / name)
        head = ReferenceHead(first.scan.voxels, first.segmentation.labels, first.scan.grid)
        rescans = map_in_parallel(
            lambda seed, head=head: measure_scan(simulate_repositioning(head, seed)).volumes, range(RESCAN_COUNT)
        )
        volumes = pd.DataFrame(rescans)[list(MAIN_REGIONS)]
        variations[name] = 100 * volumes.std() / volumes.mean()
    print(f"Standard deviation (%) over {RESCAN_COUNT} repositionings with new noise")
    print(pd.DataFrame(variations).round(2).to_string())


def score_intracranial_volume(data: Path, visits: Sequence[Visit]) -> None:
    def score_visit(visit: Visit) -> dict[str, float]:
        simulation = simulate_scan(visit.path, age=visit.age, diagnosis="CN", years=[20])
        return compute_percent_differences(
            measure_scan(simulation.forecasts[0].image).volumes, simulation.measured[0][1]
        )

    oldest = sorted(visits, key=lambda visit: -visit.age)[:AGED_SUBJECT_COUNT]
    rows = pd.DataFrame(map_in_parallel(score_visit, oldest), index=[round(visit.age) for visit in oldest])
    print("Change (%) that is measured after 20 simulated years, by age")
    print(rows[["intracranial", "total_brain"]].round(2).to_string())


if __name__ == "__main__":
    parts = {
        "dice": score_dice,
        "artefacts": score_artefacts,
        "repeats": score_repeatability,
        "skull": score_intracranial_volume,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--split", default="test")
    options = parser.parse_args()
    subjects = [visit for visit in read_ixi_cohort(options.data).visits if visit.split == options.split]
    for part in options.parts:
        parts[part](options.data, subjects)
