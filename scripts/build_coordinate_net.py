"""Rebuild the bundled coordinate network: python scripts/build_coordinate_net.py DATA WORK

Each training head is registered by `refine_affine` alone, from the centroid of its labels, so no earlier network is
needed. A run that is stopped resumes from WORK.
"""

import argparse
from pathlib import Path

import numpy as np
from ixi import read_ixi_cohort
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from dani_tf.assets import COORDINATE_NET
from dani_tf.models.coordinate_net.examples import TrainingHead
from dani_tf.models.coordinate_net.train import train_coordinate_net
from dani_tf.training.settings import RunSettings
from data_tools.anatomy.template import BRAIN_CENTRE_MM, TYPICAL_SCALE
from data_tools.cohort.cohort import Visit
from data_tools.imaging.image import Image
from data_tools.imaging.transforms import AffineTransform
from data_tools.io.image_reader import read_scan
from data_tools.preprocessing.affine_refinement import refine_affine


def load_head(visit: Visit) -> TrainingHead:
    scan = read_scan(visit.path)
    labels = read_scan(visit.labels).voxels.astype(np.uint8)
    centroid_mm = apply_affine(scan.grid.affine, ndimage.center_of_mass(labels > 0))
    matrix = from_matvec(TYPICAL_SCALE * np.eye(3), BRAIN_CENTRE_MM - TYPICAL_SCALE * centroid_mm)
    head = scan.signal / np.percentile(scan.signal[labels > 0], 99)
    to_template = refine_affine(Image(head * (labels > 0), scan.grid), AffineTransform(matrix, "scan", "template"))
    to_template = refine_affine(Image(head, scan.grid), to_template)
    return TrainingHead.from_labels(head, labels, scan.grid.apply_transform(to_template))


def main(data: Path, work: Path, steps: int) -> None:
    heads = [load_head(visit) for visit in read_ixi_cohort(data).visits if visit.split == "train"]
    weights = train_coordinate_net(heads, work, RunSettings(steps=steps))
    np.savez(COORDINATE_NET, allow_pickle=False, **{name: value.astype(np.float16) for name, value in weights.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--steps", type=int, default=6000)
    main(**vars(parser.parse_args()))
