"""Time the main jobs beside an earlier release, in turn: python benchmarks/release.py DATA RELEASE_PYTHON [PART ...]

RELEASE_PYTHON is the interpreter of an environment in which that release is installed. The part `synthseg` also needs
--synthseg, a module with `load_network` and `segment_image` for the weights in DATA/synthseg. Use a quiet machine.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
from timing.inputs import Inputs
from timing.one_scan import CHANGE, run_plain_script
from timing.timer import PROCESSOR_TIME_VARIABLE, TABLE_HEADER, ProcessResult, print_comparison, run_python

COHORT_SIZES = (2, 8)
BASELINE = "the release"
# Each prints the processor seconds of its last call.
TIME_MEASURE_SCAN = """
import sys, time, dani_tf
for path in sys.argv[1:]:
    start = time.process_time()
    dani_tf.measure_scan(path).volumes
print(time.process_time() - start)
"""
TIME_SYNTHSEG = """
import runpy, sys, time, nibabel
module = runpy.run_path(sys.argv[1])
network = module["load_network"](sys.argv[2])
start = time.process_time()
module["segment_image"](network, nibabel.load(sys.argv[3]))
print(time.process_time() - start)
"""


class Comparison:
    """Each public method is a part, and prints its rows."""

    def __init__(self, inputs: Inputs, release_python: str, synthseg: Path | None) -> None:
        self.inputs = inputs
        self.release_python = release_python
        self.synthseg = synthseg

    def _run_command(self, interpreter: str, command: str, *flags: str, status: int = 0) -> ProcessResult:
        arguments = "-m", "dani_tf", command, *flags, f"--out={self.inputs.create_directory()}"
        return run_python(*arguments, status=status, interpreter=interpreter)

    def _compare(self, name: str, run: Callable[[str], ProcessResult]) -> ProcessResult:
        release_result, current = run(self.release_python), run(sys.executable)
        print_comparison(name, current, f"{BASELINE}, in {release_result.gigabytes:.2f} GB", release_result)
        return current

    def _compare_command(self, name: str, command: str, *flags: str) -> ProcessResult:
        return self._compare(name, lambda interpreter: self._run_command(interpreter, command, *flags))

    def time_further_head(self) -> None:
        tables = [self.inputs.write_head_table(size) for size in COHORT_SIZES]
        for command, *flags in (["measure"], ["simulate", "--years=5"], ["prepare"]):

            def run(interpreter: str, command: str = command, flags: list[str] = flags) -> ProcessResult:
                small_result, large_result = (
                    self._run_command(interpreter, command, *flags, f"--cohort={table}") for table in tables
                )
                return replace(
                    large_result,
                    seconds=(large_result.seconds - small_result.seconds) / (COHORT_SIZES[1] - COHORT_SIZES[0]),
                )

            self._compare(f"`{command}`, a further 2 mm head", run)

    def time_ten_ages(self) -> None:
        head = self.inputs.standard_head
        flags = f"--input={head}", "--age=60", "--diagnosis=CN", f"--years={','.join(map(str, range(2, 22, 2)))}"
        name = "`simulate`, 256³ head, ten ages"
        current = self._compare_command(name, "simulate", *flags)
        plain_result = run_plain_script(self.inputs, head, 10)
        print_comparison(name, current, "the plain script, ten warps", plain_result)

    def time_large_head(self) -> None:
        head = f"--input={self.inputs.large_head}"
        ages = "--age=50", "--diagnosis=CN", "--years=2,5,10"
        self._compare_command("`simulate`, large head, three ages", "simulate", head, *ages)
        self._compare_command("`atrophy --rescan`, large head", "atrophy", head, f"--change={CHANGE}", "--rescan")

    def time_refusal(self) -> None:
        measure_result = self._compare_command(
            "`measure`, 256³ head", "measure", f"--input={self.inputs.standard_head}"
        )
        sphere = sum(np.square(axis - 128) for axis in np.indices((256,) * 3, sparse=True)) < 80**2
        path = self.inputs.create_directory() / "ball.nii.gz"
        nib.save(nib.Nifti1Image(sphere.astype(np.uint8), np.eye(4)), path)
        refusal_result = self._run_command(sys.executable, "measure", f"--input={path}", status=1)
        print_comparison("`measure` refuses a 256³ ball", refusal_result, "`measure` on a head", measure_result)

    def time_synthseg(self) -> None:
        names = "IXI329-HH-1908-T1_brain.nii.gz", "IXI429-Guys-0997-T1_brain.nii.gz"
        first, brain = self.inputs.get_scans(*(f"ixi-1mm-stripped/{name}" for name in names), voxel_mm=1)
        (weights,) = (self.inputs.data_directory / "synthseg").glob("*.h5")
        os.environ[PROCESSOR_TIME_VARIABLE] = "1"
        synthseg_result = run_python("-c", TIME_SYNTHSEG, self.synthseg, weights, brain)
        measure_result = self._run_command(sys.executable, "measure", f"--input={brain}")
        print_comparison(
            "`measure`, 1 mm brain, processor time", measure_result, "a script that runs SynthSeg", synthseg_result
        )
        warm_seconds = float(run_python("-c", TIME_MEASURE_SCAN, first, brain).stdout)
        print_comparison(
            "A warm `measure_scan`, processor time",
            warm_seconds,
            "SynthSeg's network alone",
            float(synthseg_result.stdout),
        )
        os.environ[PROCESSOR_TIME_VARIABLE] = ""


def main() -> None:
    parts = [name.removeprefix("time_") for name in vars(Comparison) if name.startswith("time_")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("release_python")
    parser.add_argument("parts", nargs="*", choices=parts)
    parser.add_argument("--synthseg", type=Path)
    options = parser.parse_args()
    os.environ.update(ONEDNN_MAX_CPU_ISA="AVX2", TF_ENABLE_ONEDNN_OPTS="1")
    print(TABLE_HEADER, flush=True)
    with tempfile.TemporaryDirectory() as work_directory:
        inputs = Inputs(Path(work_directory), options.data.resolve(), None)
        comparison = Comparison(inputs, options.release_python, options.synthseg and options.synthseg.resolve())
        for part in options.parts or parts:
            if part != "synthseg" or options.synthseg:
                getattr(comparison, f"time_{part}")()


if __name__ == "__main__":
    main()
