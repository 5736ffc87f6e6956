"""Kill `prepare`, `train` and `simulate` twenty times, and compare the results with uninterrupted runs.

python benchmarks/kills.py
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

KILL_COUNTS = {"prepare": 7, "train": 6, "simulate": 7}
# Checkpoints come every step or so, so that some kills interrupt a write.
PROGRAM = """
import sys
if sys.argv[1] == "train":
    from dani_tf.training import loop
    loop.CHECKPOINT_SECONDS = 0.01
from dani_tf.cli.main import main
main()
"""


def start_command(*arguments: str) -> subprocess.Popen:
    return subprocess.Popen(
        [sys.executable, "-c", PROGRAM, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )


def get_latest_mtime(directory: Path) -> float:
    """Return the time at which progress was last saved in `directory`."""
    files = [*directory.glob("people/*.json"), *directory.glob(".done/*.json"), *directory.glob("checkpoints/[!.]*")]
    return max((file.stat().st_mtime for file in files), default=0)


def read_results(directory: Path) -> dict[str, bytes]:
    files = [
        *directory.glob("manifest.json"),
        *directory.rglob("*.tfrecord"),
        *directory.glob("forecast.csv"),
        *directory.rglob("*.nii.gz"),
    ]
    contents = {str(file.relative_to(directory)): file.read_bytes() for file in files}
    for file in directory.glob("checkpoints/*.npz"):
        with np.load(file) as arrays:
            contents |= {name: arrays[name].tobytes() for name in arrays if name != "position"}
    return contents


def main(work_directory: Path) -> None:
    start_command("phantom", f"--out={work_directory}/cohort", "--subjects=60", "--form=slice", "--visits=2").wait()
    table = f"--cohort={work_directory}/cohort/cohort.csv"
    flags = {
        "prepare": [table, "--aligned"],
        "train": [
            f"--data={work_directory}/prepare-whole",
            "--steps=300",
            "--width=4",
            "--batch_size=2",
            "--norequire_learning",
        ],
        "simulate": [table, f"--model={work_directory}/train-whole", "--years=2", "--extrapolate"],
    }
    random.seed(0)
    for command, kill_count in KILL_COUNTS.items():
        reference_directory, interrupted_directory, interruption_count = (
            work_directory / f"{command}-whole",
            work_directory / f"{command}-broken",
            0,
        )
        assert start_command(command, *flags[command], f"--out={reference_directory}").wait() == 0
        for _ in range(kill_count):
            previous_mtime, process = (
                get_latest_mtime(interrupted_directory),
                start_command(command, *flags[command], f"--out={interrupted_directory}"),
            )
            while get_latest_mtime(interrupted_directory) == previous_mtime and process.poll() is None:
                time.sleep(0.02)
            time.sleep(random.uniform(0, 0.4))
            interruption_count += process.poll() is None
            process.kill()
            process.wait()
        assert start_command(command, *flags[command], f"--out={interrupted_directory}").wait() == 0
        expected = read_results(reference_directory)
        assert expected, f"{command} wrote no results"
        assert read_results(interrupted_directory) == expected, f"{command} ended differently"
        print(f"{command}: interrupted {interruption_count} times; all {len(expected)} results equal the reference's")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
