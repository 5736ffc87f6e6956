"""`measure` beside SAMSEG, a public segmenter for CPUs: python benchmarks/segmenters.py RUN_SAMSEG T1 [LABELS]

RUN_SAMSEG is that program's path, from `pip install samseg` in an environment of its own. LABELS are MUSE labels to
score both against. They favour dani, which learnt that protocol, where SAMSEG follows FreeSurfer's.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing.timer import ElapsedTime, time_call

from data_tools.anatomy.label_reader import read_labels
from data_tools.anatomy.label_schema import PAPER_REGIONS, REGIONS
from data_tools.io.image_reader import read_scan
from data_tools.io.image_writer import write_image
from data_tools.runtime.parallel import get_thread_count

# SAMSEG also labels the skull, the soft tissue and the eyes.
NON_BRAIN_LABELS = (165, 258, 259)


def time_command(*command: object) -> ElapsedTime:
    return time_call(lambda: subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL))[1]


def main(program: str, scan_path: str, reference_path: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        dani_directory, samseg_directory = Path(temporary_directory, "dani"), Path(temporary_directory, "samseg")
        dani_command = sys.executable, "-m", "dani_tf", "measure", f"--input={scan_path}", f"--out={dani_directory}"
        samseg_command = program, "--input", scan_path, "--output", samseg_directory, "--threads", get_thread_count()
        print(f"dani: {time_command(*dani_command)}")
        print(f"SAMSEG: {time_command(*samseg_command)}")
        if reference_path is None:
            return
        scan = read_scan(scan_path)
        samseg_image = read_scan(samseg_directory / "seg.mgz")
        brain_labels = samseg_image.voxels * ~np.isin(samseg_image.voxels, NON_BRAIN_LABELS)
        write_image(samseg_image.to_nifti(brain_labels, description=""), samseg_directory / "brain.nii")
        reference_labels = read_labels(Path(reference_path), scan, "muse")
        predictions = [
            read_labels(dani_directory / "labels.nii.gz", scan, "muse"),
            read_labels(samseg_directory / "brain.nii", scan, "freesurfer"),
        ]
    print("| Dice | dani | SAMSEG |\n|---|---|---|")
    for region in PAPER_REGIONS:
        reference_mask = np.isin(reference_labels, REGIONS[region])
        masks = (np.isin(labels, REGIONS[region]) for labels in predictions)
        print(
            f"| {region} |",
            *(f"{2 * np.sum(mask & reference_mask) / (mask.sum() + reference_mask.sum()):.3f} |" for mask in masks),
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
