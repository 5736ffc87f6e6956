"""Time each feature beside its baseline: python benchmarks/speed.py [--data=DATA] [PART ...]

It prints a Markdown table. Run it on a quiet machine, where all the parts take about 25 minutes on two cores. On a busy
one, --processor_time counts processor seconds, summed over the cores, instead of wall time.

A function that writes files is the very one that its command calls, so the command's row stands for both.
"""

import argparse
import os
import tempfile
from pathlib import Path

from timing import cohorts, networks, one_scan
from timing.inputs import Inputs
from timing.timer import PROCESSOR_TIME_VARIABLE, TABLE_HEADER

PARTS = {
    "start": one_scan.time_startup,
    "small": one_scan.time_small_head,
    "ten_ages": one_scan.time_ten_ages,
    "large": one_scan.time_large_head,
    "visits": one_scan.time_two_visits,
    "cohorts": cohorts.time_heads,
    "follow_ups": cohorts.time_follow_ups,
    "slices": cohorts.time_slices,
    "demo": cohorts.time_demo,
    "synthesize": networks.time_synthesizer,
    "denoiser": networks.time_denoiser,
    "served": networks.time_saved_models,
    "networks": networks.time_training_steps,
}
# Instruction sets: that of most laptops, all of this processor's, and no oneDNN as on Arm machines.
INSTRUCTIONS = {
    "avx2": {"ONEDNN_MAX_CPU_ISA": "AVX2", "TF_ENABLE_ONEDNN_OPTS": "1"},
    "all": {"ONEDNN_MAX_CPU_ISA": "ALL", "TF_ENABLE_ONEDNN_OPTS": "1"},
    "no_onednn": {"TF_ENABLE_ONEDNN_OPTS": "0"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--data", type=Path, help="the directory of real scans; without it, phantoms are used")
    parser.add_argument("--head", type=Path, help="another T1 scan for the part ten_ages")
    parser.add_argument("--instructions", choices=INSTRUCTIONS, default="avx2")
    parser.add_argument("--processor_time", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}. The parts are {', '.join(PARTS)}.")
    os.environ.update(INSTRUCTIONS[options.instructions])
    os.environ[PROCESSOR_TIME_VARIABLE] = "1" if options.processor_time else ""
    print(TABLE_HEADER, flush=True)
    with tempfile.TemporaryDirectory() as work_directory:
        inputs = Inputs(
            Path(work_directory), options.data and options.data.resolve(), options.head and options.head.resolve()
        )
        for part in options.parts or PARTS:
            PARTS[part](inputs)


if __name__ == "__main__":
    main()
