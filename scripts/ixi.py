"""The IXI subjects on which the bundled assets are trained, and those held out.

`python scripts/ixi.py DATA PREPARED` prepares them.
"""

import sys
from dataclasses import replace
from pathlib import Path

from dani_tf import prepare
from data_tools.cohort.cohort import Cohort
from data_tools.cohort.reader import read_cohort
from data_tools.io.files import compute_digest


def read_ixi_cohort(data: Path) -> Cohort:
    """One split for every asset. Subjects who also have a 1 mm scan are always test subjects."""
    subjects_with_1mm_scan = {path.name.split("-T1")[0] for path in (data / "ixi-1mm-stripped").iterdir()}

    def assign_split(subject: str) -> str:
        bucket = int(compute_digest(subject), 16) % 100
        return "test" if subject in subjects_with_1mm_scan or bucket < 12 else "validation" if bucket < 20 else "train"

    visits = read_cohort(data / "ixi" / "cohort.csv").visits
    return Cohort(tuple(replace(visit, split=assign_split(visit.subject)) for visit in visits))


if __name__ == "__main__":
    print(prepare(read_ixi_cohort(Path(sys.argv[1])), sys.argv[2]).path)
