"""Real heads with synthetic follow-ups: python benchmarks/atrophied_heads.py DATA OUT pulled|focal

Each of three visits is the head with that atrophy, in a new pose, with new bias and noise. 40 subjects train.

pulled: the 52 oldest subjects, of whom 12 are tested. This cohort is for tuning.
focal: 12 others are tested, on whom no bundled model was trained. 7 of them are training subjects of `pulled`, and none
is a test subject there. This atrophy is for scoring alone.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation
from synthetic_atrophy import (
    RATE_FACTOR_SD,
    RATE_FACTORS,
    build_focal_velocity,
    build_gradient_velocity,
    integrate_points,
    sample_visit_years,
)

from data_tools.anatomy.label_reader import read_labels
from data_tools.cohort.cohort import Visit
from data_tools.io.csv_writer import write_csv
from data_tools.io.image_reader import read_scan
from data_tools.io.image_writer import write_image
from data_tools.runtime.parallel import map_in_parallel

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
from ixi import read_ixi_cohort

VELOCITY_BUILDERS = {"pulled": build_gradient_velocity, "focal": build_focal_velocity}


def select_subjects(data_directory: Path, atrophy: str) -> list[Visit]:
    oldest = sorted(read_ixi_cohort(data_directory).visits, key=lambda visit: -visit.age)
    tuning_visits = [
        replace(visit, split="test" if index % 13 in (1, 5, 9) else "train") for index, visit in enumerate(oldest[:52])
    ]
    if atrophy == "pulled":
        return tuning_visits
    tuning_test_subjects = {visit.subject for visit in tuning_visits if visit.split == "test"}
    held_out_visits = [visit for visit in oldest if visit.split == "test" and visit.subject not in tuning_test_subjects]
    return [visit for visit in oldest if visit.split == "train"][:40] + held_out_visits[:12]


def write_visits(visit: Visit, index: int, atrophy: str, output_directory: Path) -> list[dict[str, object]]:
    rng = np.random.default_rng(index)
    diagnosis = list(RATE_FACTORS)[index % 3]
    scan = read_scan(visit.path)
    labels = read_labels(visit.labels, scan, "muse")
    velocity = np.float32(VELOCITY_BUILDERS[atrophy](labels, scan.grid))
    support = ndimage.binary_dilation(velocity.any(axis=0))
    rate_factor = RATE_FACTORS[diagnosis] * rng.lognormal(0, RATE_FACTOR_SD)
    centre = np.array(scan.grid.shape)[:, None] / 2
    voxels = np.indices(scan.grid.shape).reshape(3, -1) - centre
    rows = []
    for years in sample_visit_years(rng):
        points = Rotation.from_rotvec(rng.normal(0, 2, 3), degrees=True).as_matrix() @ voxels
        points += centre + rng.normal(0, 1, (3, 1))
        if years:
            is_in_support = ndimage.map_coordinates(support, points, order=0)
            points[:, is_in_support] = integrate_points(points[:, is_in_support], velocity, rate_factor * years)
        image = ndimage.map_coordinates(scan.voxels, points) * np.exp(rng.normal(0, 0.05, 3) @ (voxels / centre))
        image += rng.normal(0, 0.012 * np.median(scan.voxels[labels > 0]), image.shape)
        path = f"{visit.subject}_{years}.nii.gz"
        write_image(
            scan.to_nifti(np.float32(np.abs(image).reshape(scan.grid.shape)), description=""), output_directory / path
        )
        row = {"subject": visit.subject, "path": path, "age": visit.age + years, "diagnosis": diagnosis}
        rows.append(row | {"split": visit.split})
    return rows


def main(data_directory: Path, output_directory: Path, atrophy: str) -> None:
    subjects = list(enumerate(select_subjects(data_directory, atrophy)))
    rows_by_subject = map_in_parallel(
        lambda subject: write_visits(subject[1], subject[0], atrophy, output_directory), subjects
    )
    write_csv(output_directory / "cohort.csv", [row for rows in rows_by_subject for row in rows])


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
