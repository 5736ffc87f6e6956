"""The scans, cohorts and models that are timed. Each is made when it is first needed."""

import csv
import itertools
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from timing.timer import ProcessResult, run_dani, run_python

# The minimum for `train` and `evaluate`: three training subjects and one test subject.
LONGITUDINAL_SUBJECT_COUNT = 4
TRAINING_STEPS = 11


class CommandResult(NamedTuple):
    """A command's output directory, and its time and memory."""

    directory: Path
    run: ProcessResult


@dataclass
class Inputs:
    """`data_directory` holds the real scans, and `user_head` replaces the 256³ head."""

    work_directory: Path
    data_directory: Path | None
    user_head: Path | None
    _results: dict[str, CommandResult] = field(default_factory=dict)

    def create_directory(self) -> Path:
        """Create an output directory. A command skips work that is cached there, so each timing needs its own."""
        return Path(tempfile.mkdtemp(dir=self.work_directory))

    def run_command(self, *arguments: str, **flags: object) -> CommandResult:
        """Run a command into a new directory, unless the same one has been run."""
        key = repr((arguments, flags))
        if key not in self._results:
            directory = self.create_directory()
            self._results[key] = CommandResult(directory, run_dani(*arguments, out=directory, **flags))
        return self._results[key]

    def generate_phantom(
        self, subject_count: int, *, visits: int = 1, form: str = "head", voxel_mm: float = 2
    ) -> CommandResult:
        return self.run_command("phantom", subjects=subject_count, visits=visits, form=form, voxel_mm=voxel_mm, seed=77)

    def get_scans(self, *names: str, voxel_mm: float) -> list[Path]:
        """Return the real scans `names` or, without real data, as many phantom visits at `voxel_mm`."""
        if self.data_directory:
            return [self.data_directory / name for name in names]
        return sorted((self.generate_phantom(1, visits=len(names), voxel_mm=voxel_mm).directory / "t1").iterdir())

    @cached_property
    def small_head(self) -> Path:
        return self.get_scans("ixi/t1/IXI013-HH-1212.nii.gz", voxel_mm=2)[0]

    @cached_property
    def standard_head(self) -> Path:
        """A raw 256³ head at 1 mm."""
        source = self.user_head or self.get_scans("heads/IXI533-Guys-1066-T1.nii.gz", voxel_mm=1)[0]
        script = (
            "import sys, nibabel as n, nibabel.processing as p; n.save(p.conform(n.load(sys.argv[1])), sys.argv[2])"
        )
        run_python("-c", script, source, self.work_directory / "head.nii.gz")
        return self.work_directory / "head.nii.gz"

    @cached_property
    def large_head(self) -> Path:
        """A high-resolution head. The real one has 38 million voxels of 0.5 x 0.5 x 1 mm."""
        return self.get_scans("heads/uih-0.5mm.nii.gz", voxel_mm=0.7)[0]

    def write_head_table(self, subject_count: int) -> Path:
        """Write the table of a healthy cohort at 2 mm, with one visit each."""
        root = self.data_directory / "ixi" if self.data_directory else self.generate_phantom(subject_count).directory
        source = root / "cohort.csv"
        rows = itertools.islice(read_table(source), subject_count)
        return self.write_table(
            ("subject", "path", "age", "diagnosis"),
            ((row["subject"], source.parent / row["path"], row["age"], "CN") for row in rows),
        )

    def write_table(self, columns: tuple[str, ...], rows: Iterable[tuple[object, ...]]) -> Path:
        path = self.create_directory() / "table.csv"
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([columns, *rows])
        return path

    def get_longitudinal_table(self) -> Path:
        """Return the table of some phantom heads with two visits each."""
        return self.generate_phantom(LONGITUDINAL_SUBJECT_COUNT, visits=2).directory / "cohort.csv"

    def get_slice_table(self, subject_count: int) -> Path:
        """Return the table of phantom slices with two visits for each subject."""
        return self.generate_phantom(subject_count, visits=2, form="slice").directory / "cohort.csv"

    def prepare_heads(self) -> CommandResult:
        return self.run_command("prepare", cohort=self.get_longitudinal_table())

    def prepare_slices(self, subject_count: int) -> CommandResult:
        return self.run_command("prepare", "--aligned", cohort=self.get_slice_table(subject_count))

    def train_briefly(self, *command: str, data: CommandResult) -> CommandResult:
        """Run a few steps of `train`, `denoise train` or `synthesize train`, and the export."""
        return self.run_command(*command, data=data.directory, steps=TRAINING_STEPS, require_learning=False)


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
