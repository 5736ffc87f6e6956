"""The command `dani change`, for a pair and for a cohort."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from morphometry.helpers import simulate_expansion

from data_tools.anatomy.label_schema import REGIONS


@pytest.mark.slow
def test_a_known_change_is_recovered_despite_pose_scale_bias_and_contrast(dani, head, tmp_path):
    later = simulate_expansion(nib.load(head), 0.03, shift=(1.3, -0.6, 0.4))
    nib.save(nib.Nifti1Image(later.dataobj, np.diag([1.01, 1, 1.005, 1]) @ later.affine), tmp_path / "later.nii")
    output_directory = tmp_path / "out"
    dani("change", before=head, after=tmp_path / "later.nii", age=72, years=2, diagnosis="MCI", out=output_directory)
    rows = pd.read_csv(output_directory / "change.csv").set_index("region")
    assert list(rows.index) == list(REGIONS)
    thalamus = rows.loc["left_thalamus"]
    true_percent = 100 * (1.03**3 - 1)
    assert thalamus["percent"] == pytest.approx(true_percent, abs=1.2)
    assert thalamus["percent_low"] < true_percent < thalamus["percent_high"]
    assert (1 + thalamus["percent_per_year"] / 100) ** 2 == pytest.approx(1 + thalamus["percent"] / 100, abs=1e-4)
    # The header's scaling of 1.5% is scanner drift, and the cerebellum is outside the expansion.
    assert abs(rows.loc["left_cerebellar_cortex", "percent"]) < 0.7
    hippocampus = rows.loc["left_hippocampus"]
    assert hippocampus["expected_percent_low"] < hippocampus["expected_percent"] < -2

    change_map = nib.load(output_directory / "change.nii.gz")
    assert change_map.shape == later.shape
    assert np.allclose(change_map.affine, later.affine)
    central_box = tuple(slice(size // 2 - 8, size // 2 + 8) for size in change_map.shape)
    assert change_map.get_fdata()[central_box].mean() == pytest.approx(9.3, abs=1.5)
    assert "Expected" in (output_directory / "report.html").read_text()


def test_a_cohort_gets_rates_sample_sizes_and_exclusions(dani, table_of, tmp_path):
    rows, table_path = table_of(range(60, 68))
    rows = rows.assign(diagnosis="MCI", field_strength=3.0).drop(index=[1, 2])
    rows.loc[5, "field_strength"] = 1.5
    rows.to_csv(table_path, index=False)
    output_directory = tmp_path / "out"
    dani("change", "--aligned", cohort=table_path, slowing=50, out=output_directory)
    changes = pd.read_csv(output_directory / "change.csv").query("region == 'ventricles'")
    assert len(changes) == 14
    assert changes["percent_per_year"].isna().tolist() == [False, True, *[False] * 12]
    assert "field strength" in changes["note"].iloc[1]
    assert pd.read_csv(output_directory / "left_out.csv")["reason"].tolist() == ["Only one visit."]

    areas = rows["labels"].map(
        lambda path: np.isin(nib.load(table_path.parent / path).get_fdata(), REGIONS["ventricles"]).sum()
    )
    true_percent = 100 * (areas / areas.groupby(rows["subject"]).transform("first") - 1)[rows["subject"].duplicated()]
    assert np.corrcoef(changes["percent"], true_percent)[0, 1] > 0.9
    assert 0.9 < changes["percent"].sum() / true_percent.sum() < 1.1

    rates = pd.read_csv(output_directory / "yearly_rates.csv").set_index("region").loc["ventricles"]
    assert rates["people"] == 7
    assert 0 < rates["percent_per_year_low"] < rates["percent_per_year"]
    trial = pd.read_csv(output_directory / "trial_sizes.csv").set_index("region").loc["ventricles"]
    assert trial["slowing_percent"] == 50
    assert trial["per_arm_low"] < trial["per_arm"] < trial["per_arm_high"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "either --before and --after"),
        ({"after": "b.nii", "cohort": "c.csv"}, "either --before and --after"),
        ({"after": "HEAD", "years": "-1"}, "time between the visits"),
        ({"after": "HEAD", "age": 72, "years": 74}, "--years is the time between"),
        ({"after": "HEAD", "slowing": 0.25}, "percentage from 1 to 100"),
    ],
)
def test_invalid_flags_are_reported(dani, head, tmp_path, flags, message):
    flags = {name: head if value == "HEAD" else value for name, value in flags.items()}
    assert message in dani("change", before=head, out=tmp_path / "out", status=1, **flags)
