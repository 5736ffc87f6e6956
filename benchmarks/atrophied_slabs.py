"""Three adjacent slices of real brains, with synthetic follow-ups: python benchmarks/atrophied_slabs.py PREPARED OUT

PREPARED is from `scripts/ixi.py`, and its splits are kept. The slabs are for `prepare --aligned`. They cut the
ventricles, and have the 64 pixels a side of `paper_small`, so that its networks lose nothing by resizing. Their slices
are 1 mm apart, as those of a usual scan are, because spatial consistency blends neighbouring slices.

The published method learns ageing from the differences between subjects. So the real ages of 20 to 82 are mapped to 60
to 85: the trend across subjects is then about as steep as the follow-ups, and an age bin as narrow as the paper's.

With IXI's 112 training subjects alone, the networks overfit. So each is also sliced at other heights and angles,
and mirrored. These copies count as further subjects, with one visit each.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import nibabel as nib
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation
from synthetic_atrophy import (
    RATE_FACTOR_SD,
    RATE_FACTORS,
    build_gradient_velocity,
    integrate_points,
    sample_visit_years,
)

from data_tools.dataset.manifest import PreparedData, Record
from data_tools.imaging.grid import Grid, transform_points
from data_tools.imaging.image import Image
from data_tools.imaging.resampling import resample_image
from data_tools.io.csv_writer import write_csv
from data_tools.io.image_writer import write_image

HEIGHT_MM = 17
CENTRE_MM = (0, -18, 0)
# Each grid's slices are scaled to 1 mm apart. The brain is warped on pixels of half the size, which are then averaged.
SLAB_GRID, FINE_GRID = (
    Grid.create_axial((3, size, size), voxel_mm=mm, centre_mm=CENTRE_MM).apply_transform(np.diag([1, 1, 1 / mm, 1]))
    for size, mm in ((64, 2.8), (129, 1.4))
)
# The atrophy is computed this far above and below the slab.
MARGIN_MM = 26
DISEASE_YEARS = 3
NOISE_SD = 0.015
COPY_COUNT = 12
# The standard deviations of a copy's rotation about each axis, and of its translation along x, y and z.
ROTATION_SD_DEGREES = 2.0
TRANSLATION_SD_MM = (0.7, 0.7, 2.5)


@dataclass(frozen=True)
class BrainCrop:
    """A real brain cropped around the slab, with its labels and its velocity field for one healthy year."""

    spline_coefficients: np.ndarray
    labels: np.ndarray
    velocity: np.ndarray
    grid: Grid

    @classmethod
    def from_record(cls, data: PreparedData, record: Record) -> Self:
        full_grid = data.space.grid
        centre_index = round(np.linalg.solve(full_grid.affine, [0, 0, HEIGHT_MM, 1])[0])
        margin = round(MARGIN_MM / full_grid.voxel_mm[0])
        box = (
            slice(centre_index - margin, centre_index + margin + 1),
            *(slice(0, size) for size in full_grid.shape[1:]),
        )
        scan = data.scan(record)
        grid = full_grid.crop_to_box(box)
        return cls(
            ndimage.spline_filter(scan.image[box]),
            scan.labels[box],
            build_gradient_velocity(scan.labels[box], grid),
            grid,
        )

    def render_slab(self, pose: np.ndarray, healthy_years: float, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Render the slab's image and labels after `healthy_years`. `pose` maps its millimetres to the template's."""
        points = transform_points(
            FINE_GRID.apply_transform(pose).get_transform_to(self.grid), np.indices(FINE_GRID.shape).reshape(3, -1)
        )
        source_points = integrate_points(points, self.velocity, healthy_years)
        warped = ndimage.map_coordinates(self.spline_coefficients, source_points, prefilter=False).reshape(
            FINE_GRID.shape
        )
        labels = ndimage.map_coordinates(self.labels, source_points, order=0).reshape(FINE_GRID.shape)[:, 1::2, 1::2]
        slab = resample_image(Image(warped, FINE_GRID), SLAB_GRID, antialias=True).voxels
        image = np.abs(slab + rng.normal(0, NOISE_SD, SLAB_GRID.shape)) * (labels > 0)
        return {"path": np.float32(image), "labels": labels}


def sample_pose(copy_index: int, rng: np.random.Generator) -> np.ndarray:
    """Sample a small rigid transform. Copy 0 has none, and odd copies are mirrored."""
    pose = np.eye(4)
    pose[2, 3] = HEIGHT_MM
    if copy_index:
        rotation = Rotation.from_rotvec(rng.normal(0, ROTATION_SD_DEGREES, 3), degrees=True).as_matrix()
        pose[:3, :3] = rotation * [(-1) ** copy_index, 1, 1]
        pose[:3, 3] += rng.normal(0, TRANSLATION_SD_MM)
    return pose


def write_visits(data: PreparedData, record: Record, index: int, output_directory: Path) -> Iterator[dict[str, object]]:
    """Write the visits of one subject and of their copies, and yield a row of the cohort's table for each."""
    rng = np.random.default_rng(index)
    brain = BrainCrop.from_record(data, record)
    for copy_index in range(1 + COPY_COUNT * (record.split == "train")):
        subject = f"{record.subject}c{copy_index}"
        diagnosis = list(RATE_FACTORS)[(index + copy_index) % len(RATE_FACTORS)]
        rate_factor = RATE_FACTORS[diagnosis] * rng.lognormal(0, RATE_FACTOR_SD)
        visits = sample_visit_years(rng)
        pose = sample_pose(copy_index, rng)
        for years in [rng.choice(visits)] if copy_index else visits:
            images = brain.render_slab(pose, DISEASE_YEARS * (RATE_FACTORS[diagnosis] - 1) + rate_factor * years, rng)
            paths = {column: f"{subject}_{years}_{column}.nii.gz" for column in images}
            for column, values in images.items():
                write_image(nib.Nifti1Image(values, SLAB_GRID.affine), output_directory / paths[column])
            age = round(np.interp(record.age, (20, 82), (60, 85)) + years, 2)
            yield {"subject": subject, **paths, "age": age, "diagnosis": diagnosis, "split": record.split}


def main(prepared_directory: Path, output_directory: Path) -> None:
    data = PreparedData.open(prepared_directory)
    records = [record for split in data.splits.values() for record in split]
    write_csv(
        output_directory / "cohort.csv",
        [row for index, record in enumerate(records) for row in write_visits(data, record, index, output_directory)],
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
