"""Rebuild the bundled denoiser: python scripts/build_denoiser.py DATA WORK

No scan from Guy's Hospital or from `two-visits` is read: those scanners are the test. Nor is the United Imaging head,
which served to check the design.
"""

import argparse
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from ixi import read_ixi_cohort
from scipy import fft

from dani_tf.assets import DENOISER
from dani_tf.models.denoiser.patches import TrainingScan
from dani_tf.models.denoiser.settings import DenoiserSettings
from dani_tf.models.denoiser.train import load_training_scan, train_on_scans
from dani_tf.training.run import open_run
from data_tools.imaging.image import Scan
from data_tools.io.files import write_atomically
from data_tools.io.image_reader import read_scan

VALIDATION_SUBJECT = "IXI568"
STEPS = 17_000
# High-resolution scans are few, so each is sampled this many times as often as a 2 mm head.
SAMPLING_WEIGHTS = {"stripped": 30, "colin27": 36, "downsampled": 36, "finest": 6}


def downsample_scan(scan: Scan, factor: float) -> Scan:
    """Truncate the scan's DCT by `factor`, which gives larger voxels and less noise. Its grid is not updated."""
    shape = [round(size / factor) for size in scan.signal.shape]
    coarse = fft.idctn(fft.dctn(scan.signal, norm="ortho"), s=shape, norm="ortho")
    nearest = np.ix_(
        *(np.int64((np.arange(n) + 0.5) * size / n) for n, size in zip(shape, scan.signal.shape, strict=True))
    )
    return replace(scan, voxels=np.maximum(coarse, 0) * (scan.signal[nearest] > 0))


def load_training_scans(data: Path) -> tuple[list[TrainingScan], list[TrainingScan]]:
    """The training scans and the validation scans."""

    def load_scan(path: Path) -> TrainingScan:
        return load_training_scan(partial(read_scan, path))

    stripped = sorted((data / "ixi-1mm-stripped").glob("*-HH-*"))
    finest = read_scan(data / "heads" / "studyforrest-0.7mm.nii.gz")
    fine = {
        "stripped": [load_scan(path) for path in stripped if VALIDATION_SUBJECT not in path.name],
        "colin27": [load_scan(data / "heads" / "colin27.nii.gz")],
        "downsampled": [load_training_scan(lambda: downsample_scan(finest, 1.6))],
        "finest": [load_training_scan(lambda: finest)],
    }
    coarse = [load_scan(visit.path) for visit in read_ixi_cohort(data).visits if visit.split == "train"]
    # At 2 mm, half of what is read as noise is anatomy: the same scanner's 1 mm scans have less.
    coarse = [replace(scan, spectrum=scan.spectrum / 4) for scan in coarse]
    train = coarse + [scan for kind, kind_scans in fine.items() for scan in kind_scans * SAMPLING_WEIGHTS[kind]]
    return train, [load_scan(path) for path in stripped if VALIDATION_SUBJECT in path.name]


def main(data: Path, work: Path, *, bfloat16: bool | None) -> None:
    settings = DenoiserSettings(steps=STEPS, batch_size=4, learning_rate=0.0012, bfloat16=bfloat16)
    with open_run(work, settings, "IXI, Colin27 and studyforrest") as run:
        train_on_scans(run, settings, *load_training_scans(data))
    with write_atomically(DENOISER) as scratch:
        shutil.copytree(run.directory / "saved_model", scratch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--bfloat16", action="store_const", const=True, help="for a processor that computes in it")
    main(**vars(parser.parse_args()))
