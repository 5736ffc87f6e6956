"""The BIDS layout of `simulate`'s outputs."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest

from dani_tf.progression.scenario import Scenario
from dani_tf.workflows.simulate_outputs import get_image_path

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_2"


@pytest.mark.parametrize(
    ("what_if", "session"),
    [("AD@72.5", "ses-age75ADat72p5"), ("pace=1.5", "ses-age75pace1p5"), ("bv_FTD", "ses-age75BVxFTD")],
)
def test_bids_session_label_is_alphanumeric(what_if, session):
    forecast = SimpleNamespace(target_age=75.0, scenario=Scenario.from_text(what_if, allow_custom=True))
    path = get_image_path("sub-1", forecast, "image", bids=True, in_cohort=True)
    assert path.as_posix() == f"sub-1/{session}/anat/sub-1_{session}_desc-simulated_T1w.nii.gz"


@pytest.mark.parametrize("is_cohort", [False, True])
def test_every_optional_output_passes_the_bids_validator(dani, tmp_path, is_cohort):
    image = nib.load(FIXTURES / "scan.nii.gz")
    scan = tmp_path / "scan.nii.gz"
    nib.save(nib.Nifti1Image(np.atleast_3d(image.get_fdata(dtype="f4")), image.affine), scan)
    cohort = tmp_path / "cohort.csv"
    cohort.write_text("subject,path,age,diagnosis\nP01,scan.nii.gz,70,CN\n")
    source = {"cohort": cohort} if is_cohort else {"input": scan, "age": 70, "diagnosis": "CN", "also": scan}
    switches = ("--bids", "--ground_truth", "--rescan", "--extrapolate")
    dani("simulate", *switches, model=FIXTURES / "ageing", years=2.5, out=tmp_path / "out", **source)
    command = [sys.executable, "-c", "from bids_validator_deno import cli; cli()", "--format=json", tmp_path / "out"]
    issues = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)["issues"]["issues"]
    assert [issue for issue in issues if issue["severity"] == "error"] == []
