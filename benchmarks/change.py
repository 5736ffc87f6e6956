"""`dani change` on real heads with a known change: python benchmarks/change.py DATA OUT [--ants=PYTHON_WITH_ANTSPYX]

The heads are IXI's oldest test subjects, at 2 mm. Each gives four pairs: three from `known_change`, whose truth is on
the heads' DLMUSE labels, and one from `dani atrophy --rescan`. The baselines are segmenting twice and, for the first
few pairs, ANTs SyN with its Jacobian. Times are processor seconds, so use one thread. ANTs's time excludes
segmentation.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from known_change import KINDS, KnownChange
from timing.timer import time_call

from dani_tf import atrophy_scan, change_scans, measure_scan
from dani_tf.analysis.change import Change, measure_change, read_timepoint
from dani_tf.morphometry.expected_change import FollowUp
from dani_tf.morphometry.timepoint import Timepoint
from data_tools.anatomy.label_reader import read_labels
from data_tools.anatomy.label_schema import REGIONS
from data_tools.io.image_reader import ScanLike, read_scan

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
from ixi import read_ixi_cohort

YEARS = (2, 0.5, 3, 1, 2.5, 0.2, 1.5)
SCORED_REGIONS = ("total_brain", "ventricles", "left_hippocampus", "right_hippocampus")
YEARLY_PERCENT = dict(zip(SCORED_REGIONS, (-1.4, 8, -4.5, -3.5), strict=True))
# SyN's iterations at a quarter, a half and the whole of the resolution. The first are the defaults of antspyx.
SYN_ITERATIONS = {"ANTs SyN, quick": (40, 20, 0), "ANTs SyN, full": (100, 70, 20)}
ANTS_SCRIPT = """
import sys, time, ants
before, after, out, *iterations = sys.argv[1:]
start = time.process_time()
fixed, moving = ants.image_read(before), ants.image_read(after)
found = ants.registration(fixed, moving, "SyN", reg_iterations=tuple(map(int, iterations)), outprefix=out + "_")
ants.image_write(ants.create_jacobian_determinant_image(fixed, found["fwdtransforms"][0]), out)
print(time.process_time() - start)
"""


@dataclass(frozen=True)
class TimedTimepoint:
    """A segmented scan, and the processor seconds that the segmentation took."""

    timepoint: Timepoint
    seconds: float


@dataclass(frozen=True)
class Pair:
    """Two visits, and each region's true change in percent."""

    kind: str
    before: TimedTimepoint
    after: TimedTimepoint
    truth: dict[str, float]


def segment_timepoint(image: ScanLike) -> TimedTimepoint:
    start = time.process_time()
    timepoint = read_timepoint(image, aligned=False)
    return TimedTimepoint(timepoint, time.process_time() - start)


def compare_timepoints(before: TimedTimepoint, after: TimedTimepoint) -> Change:
    return measure_change(before.timepoint, after.timepoint, FollowUp())


def generate_pairs(data_directory: Path, split: str, count: int) -> Iterator[Pair]:
    visits = (visit for visit in read_ixi_cohort(data_directory).visits if visit.split == split)
    subjects = sorted(visits, key=lambda visit: -visit.age)
    for index, subject in enumerate(subjects[:count]):
        scan, rng = read_scan(subject.path), np.random.default_rng([index, 2])
        labels = read_labels(subject.labels, scan, "muse")
        years = np.roll(YEARS, -4 * index).tolist()
        changes = [KnownChange.sample(scan, labels, kind, rng) for kind in KINDS]
        before = segment_timepoint(changes[0].render_visit(0, rng))
        for known_change, later in zip(changes, years, strict=False):
            yield Pair(
                known_change.kind,
                before,
                segment_timepoint(known_change.render_visit(later, rng)),
                known_change.compute_percent_changes(later),
            )
        requested_change = {region: percent * years[len(KINDS)] for region, percent in YEARLY_PERCENT.items()}
        atrophy = atrophy_scan(subject.path, requested_change, rescan=True, seed=index)
        yield Pair("atrophy", segment_timepoint(subject.path), segment_timepoint(atrophy.image), atrophy.percent)


def run_dani(pair: Pair) -> list[dict[str, object]]:
    """Return a row for each region, and one more for each that segmenting twice is scored on."""
    start = time.process_time()
    change = compare_timepoints(pair.before, pair.after)
    percents = change.percent
    segmentation_seconds = pair.before.seconds + pair.after.seconds
    seconds = segmentation_seconds + time.process_time() - start
    rows: list[dict[str, object]] = [
        {"method": "dani change", "region": name, "percent": percents[name], "low": low, "high": high}
        | {"seconds": seconds}
        for name, (low, high) in change.intervals.items()
        if name in pair.truth
    ]
    first, second = (timepoint.segmentation.regional_volumes.to_dict() for timepoint in change.timepoints)
    baseline_cells = {"method": "segmenting twice", "seconds": segmentation_seconds}
    return rows + [
        baseline_cells | {"region": name, "percent": 100 * (second[name] / first[name] - 1)} for name in SCORED_REGIONS
    ]


def run_ants(pair: Pair, method: str, python: str, output_directory: Path) -> list[dict[str, object]]:
    """Run SyN with its default metric and smoothing. Its affine stage is attributed to the scanner."""
    paths = [output_directory / name for name in ("before.nii", "after.nii", "jacobian.nii")]
    for visit, path in zip((pair.before, pair.after), paths, strict=False):
        nib.save(visit.timepoint.scan.to_nifti(visit.timepoint.scan.voxels, description=""), path)
    command = [python, "-c", ANTS_SCRIPT, *map(str, (*paths, *SYN_ITERATIONS[method]))]
    seconds = float(subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()[-1])
    jacobian = nib.load(paths[2]).get_fdata()
    labels = pair.before.timepoint.scan.to_file_order(pair.before.timepoint.segmentation.labels)
    percents = {name: 100 * (jacobian[np.isin(labels, REGIONS[name])].mean() - 1) for name in SCORED_REGIONS}
    return [
        {"method": method, "region": name, "percent": percents[name], "seconds": seconds} for name in SCORED_REGIONS
    ]


def build_table(index: int, pair: Pair, rows: list[dict[str, object]]) -> pd.DataFrame:
    table = pd.DataFrame(rows)
    return table.assign(pair=index, kind=pair.kind, truth=table["region"].map(pair.truth))


def compute_scores(rows: pd.DataFrame) -> pd.Series:
    covered = rows["truth"].between(rows["low"], rows["high"])[rows["low"].notna()]
    values = {
        "error": (rows["percent"] - rows["truth"]).abs().mean(),
        "slope": rows["percent"] @ rows["truth"] / (rows["truth"] @ rows["truth"]),
        "covered": covered.mean(),
        "seconds": rows["seconds"].median(),
    }
    return pd.Series(values)


def print_scores(table: pd.DataFrame, group_column: str) -> None:
    scored = table[table["region"].isin(SCORED_REGIONS)]
    structures = scored["region"].str.split("_").str[-1]
    print(scored.groupby([group_column, structures]).apply(compute_scores).round(2), flush=True)


def print_consistency(pairs: list[Pair]) -> None:
    """Print inverse consistency and transitivity. The first pairs share a baseline, and differ in kind of change."""
    a, b, c = pairs[0].before, pairs[1].after, pairs[0].after
    ab, ba, bc, ac = (compare_timepoints(*visits).regions for visits in ((a, b), (b, a), (b, c), (a, c)))
    asymmetry = max(abs(ab[name].log_change + ba[name].log_change) for name in ab)
    print(f"Swapping the visits leaves at most {100 * asymmetry:.4f} points in any region.")
    residuals = {name: ab[name].log_change + bc[name].log_change - ac[name].log_change for name in ac}
    coverage = np.mean([abs(gap) < 1.645 * ac[name].sd for name, gap in residuals.items()])
    print(f"A to B plus B to C is within the interval of A to C for {coverage:.0%} of regions. The gaps, in points:")
    print(
        *(f"  {name}: {100 * residuals[name]:+.2f} (sd {100 * ac[name].sd:.2f})" for name in SCORED_REGIONS),
        sep="\n",
        flush=True,
    )


def print_real_pair(data_directory: Path) -> None:
    change = change_scans(*sorted((data_directory / "two-visits").iterdir()))
    print("The real pair:")
    for name in SCORED_REGIONS:
        low, high = change.intervals[name]
        print(f"  {name}: {change.percent[name]:+.2f}% ({low:+.2f} to {high:+.2f})", flush=True)


def print_resolution_comparison(data_directory: Path) -> None:
    """Compare a 1 mm pair with its 2 mm version, in which tissue is lost in sulci thinner than a voxel."""
    measurement, measure_time = time_call(lambda: measure_scan(data_directory / "heads" / "IXI533-Guys-1066-T1.nii.gz"))
    rng = np.random.default_rng(2)
    known_change = KnownChange.sample(measurement.scan, measurement.segmentation.labels, "even", rng)
    visits, truth = [known_change.render_visit(years, rng) for years in (0, 2)], known_change.compute_percent_changes(2)
    fine, change_time = time_call(lambda: change_scans(*visits).percent)
    coarse = change_scans(*map(downsample_by_two, visits)).percent
    print(f"At 1 mm: measure {measure_time}, change {change_time}")
    for name in SCORED_REGIONS:
        print(f"  {name}: {fine[name]:+.2f}%, and {coarse[name]:+.2f}% at 2 mm, for {truth[name]:+.2f}%", flush=True)


def downsample_by_two(image: nib.Nifti1Image) -> nib.Nifti1Image:
    """Average blocks of eight voxels. The shape must be even."""
    blocks = np.asarray(image.dataobj).reshape([n for size in image.shape for n in (size // 2, 2)])
    return nib.Nifti1Image(
        blocks.mean(axis=(1, 3, 5)), image.affine @ nib.affines.from_matvec(2 * np.eye(3), [0.5] * 3)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--split", default="test", help="Tune on the validation subjects only.")
    parser.add_argument("--people", type=int, default=6)
    parser.add_argument("--ants", help="A Python that has antspyx.")
    parser.add_argument("--ants_pairs", type=int, default=4)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    # Loading the network is excluded from a pair's time.
    measure_scan(next((options.data / "ixi" / "t1").iterdir()))

    pairs: list[Pair] = []
    table = pd.DataFrame()
    for index, pair in enumerate(generate_pairs(options.data, options.split, options.people)):
        pairs.append(pair)
        table = pd.concat([table, build_table(index, pair, run_dani(pair))], ignore_index=True)
        table.to_csv(options.out / "pairs.csv", index=False)
    dani_rows = table.query("method == 'dani change'")
    print_scores(table, "method")
    print_scores(dani_rows, "kind")
    print(f"The intervals of all regions cover {compute_scores(dani_rows)['covered']:.0%}.")
    print_consistency(pairs)
    print_real_pair(options.data)
    print_resolution_comparison(options.data)
    if options.ants:
        for index, pair in enumerate(pairs[: options.ants_pairs]):
            rows = [row for method in SYN_ITERATIONS for row in run_ants(pair, method, options.ants, options.out)]
            table = pd.concat([table, build_table(index, pair, rows)], ignore_index=True)
            table.to_csv(options.out / "pairs.csv", index=False)
        print_scores(table[table["pair"] < options.ants_pairs], "method")


if __name__ == "__main__":
    main()
