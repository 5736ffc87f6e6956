"""Time `dani cohort` and `read_cohort` on mock ADNI downloads, beside a lower bound for any reader.

python benchmarks/cohort_reading.py [SERIES ...]

Half of the series are DICOM directories and half are NIfTI files. The baseline lists the tree, loads the tables with
pandas, and reads one header from each DICOM directory with pydicom.
"""

import os
import random
import subprocess
import sys
import tempfile
from datetime import date, timedelta
from functools import partial
from io import BytesIO
from pathlib import Path

import pandas as pd
import pydicom
from timing.timer import time_call

from dani_tf import read_cohort

DESCRIPTIONS = ("Accelerated Sagittal MPRAGE", "Accelerated Sagittal MPRAGE_ND", "MPRAGE", "MPRAGE_MPR_Cor")
VISIT_COUNT = 5
# A real series has about 180 files. Each is listed, and one is opened.
DICOM_FILE_COUNT = 10


def build_dicom_file(tesla: float) -> bytes:
    header = pydicom.Dataset()
    header.SOPClassUID = pydicom.uid.MRImageStorage
    header.SOPInstanceUID = pydicom.uid.generate_uid()
    header.MagneticFieldStrength = tesla
    buffer = BytesIO()
    header.save_as(buffer, implicit_vr=True, enforce_file_format=True)
    return buffer.getvalue()


def write_series(directory: Path, name: str, dicom: bytes | None) -> None:
    directory.mkdir(parents=True)
    first_file = directory / f"{name}.{'dcm' if dicom else 'nii'}"
    first_file.write_bytes(dicom or b"")
    for index in range(1, DICOM_FILE_COUNT if dicom else 0):
        (directory / f"{index}_{first_file.name}").hardlink_to(first_file)


def write_download(root: Path, series_count: int) -> None:
    rng = random.Random(0)
    headers = {tesla: build_dicom_file(tesla) for tesla in (1.5, 3.0)}
    tables: dict[str, list[dict[str, object]]] = {"collection": [], "DXSUM": [], "PTDEMOG": [], "MAYO_QC": []}
    for rid in range(1, 1 + series_count // (VISIT_COUNT * len(DESCRIPTIONS))):
        subject = f"002_S_{rid:04d}"
        day = date(2006, 1, 1) + timedelta(rng.randrange(4000))
        age = round(rng.gauss(73, 7))
        diagnosis = rng.choice((1, 2, 2, 3))
        tables["PTDEMOG"].append({"RID": rid, "PTDOB": f"{rng.randint(1, 12):02d}/{day.year - age}"})
        for _ in range(VISIT_COUNT):
            tables["DXSUM"].append({"RID": rid, "EXAMDATE": day, "DIAGNOSIS": diagnosis})
            tesla = 1.5 if day.year < 2011 else 3.0
            for description in DESCRIPTIONS:
                image_id = f"I{len(tables['collection']) + 1}"
                directory = root / "ADNI" / subject / description.replace(" ", "_") / f"{day}_08_20_30.0" / image_id
                write_series(directory, f"ADNI_{subject}_MR_S1_{image_id}", headers[tesla] if rid % 2 else None)
                row = {"Image Data ID": image_id, "Subject": subject, "Description": description}
                tables["collection"].append(row | {"Acq Date": f"{day:%m/%d/%Y}"})
                grade = rng.choices((1, 2, 3, 4), (10, 6, 2, 1))[0]
                tables["MAYO_QC"].append({"loni_image": image_id, "series_quality": grade, "field_strength": tesla})
            day += timedelta(rng.choice((182, 365, 365, 730)) + rng.randint(-30, 30))
            diagnosis = min(3, diagnosis + (rng.random() < 0.08))
    for name, rows in tables.items():
        pd.DataFrame(rows).to_csv(root / f"{name}.csv", index=False)


def run_baseline(root: Path) -> None:
    for directory, _, names in os.walk(root):
        for name in names:
            if name.endswith(".csv"):
                pd.read_csv(Path(directory, name), dtype=str)
        if names and names[0].endswith(".dcm"):
            pydicom.dcmread(Path(directory, names[0]), stop_before_pixels=True)


def run_command(root: Path) -> None:
    arguments = ["cohort", f"--cohort={root}", f"--out={root.with_name('checked')}"]
    subprocess.run([sys.executable, "-m", "dani_tf", *arguments], check=True, capture_output=True)


def main() -> None:
    print("| series | baseline | `read_cohort` | `dani cohort` |\n|---|---|---|---|")
    for series_count in map(int, sys.argv[1:] or (200, 5_000, 20_000, 40_000)):
        with tempfile.TemporaryDirectory() as temporary_directory:
            root = Path(temporary_directory, "download")
            write_download(root, series_count)
            times = (
                str(time_call(partial(function, root))[1]) for function in (run_baseline, read_cohort, run_command)
            )
            print(f"| {series_count:,} | {' | '.join(times)} |")


if __name__ == "__main__":
    main()
