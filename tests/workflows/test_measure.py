"""The command `dani measure`, for a scan and for a cohort."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from dani_tf.progression.normative_model import NormativeModel
from data_tools.anatomy.label_schema import REGIONS


def test_the_labels_agree_with_the_volumes_and_the_ground_truth(dani, head, heads, tmp_path):
    dani("measure", input=head, age=70, sex="female", out=tmp_path)
    image = nib.load(tmp_path / "labels.nii.gz")
    rows = pd.read_csv(tmp_path / "volumes.csv", index_col="region")
    np.testing.assert_allclose(image.affine, nib.load(head).affine)
    assert list(rows.columns) == ["label", "ml", "centile", "note"]
    assert rows["label"].isna()["ventricles"]
    assert rows["label"]["left_hippocampus"] == 48
    normative_model = NormativeModel("F", rows["ml"]["intracranial"])
    expected = normative_model.compute_centile("ventricles", rows["ml"]["ventricles"], 70)
    assert rows["centile"]["ventricles"] == pytest.approx(expected, abs=0.2)
    assert rows["centile"].isna()["outer_csf"]
    labels, true_labels = np.asarray(image.dataobj), nib.load(heads / "labels" / head.name).get_fdata()
    for region in ("intracranial", "ventricles", "white_matter", "left_hippocampus"):
        mask, true_mask = np.isin(labels, REGIONS[region]), np.isin(true_labels, REGIONS[region])
        # The volumes include partial voxels, and the image has only the most probable label.
        assert rows["ml"][region] == pytest.approx(mask.sum() * 0.008, rel=0.05), region
        assert 2 * np.sum(mask & true_mask) / (mask.sum() + true_mask.sum()) > 0.65, region


def test_a_cohort_gets_long_and_wide_tables_without_its_unreadable_scan(dani, head, tmp_path):
    (tmp_path / "broken.nii").write_text("no")
    table_path, output_directory = tmp_path / "c.csv", tmp_path / "out"
    table_path.write_text(f"subject,Scan file,age,group,Gender\na,{head},60,CN,female\nb,broken.nii,60,CN,M\n")
    assert "broken.nii" in dani("measure", cohort=table_path, out=output_directory, status=1)
    rows = pd.read_csv(output_directory / "volumes.csv")
    assert set(rows["subject"]) == {"a"}
    assert rows["centile"].between(0, 100).sum() > 50
    labels_path = output_directory / rows["labels"][0]
    assert labels_path.exists()
    assert "healthy women" in labels_path.with_name("report.html").read_text()
    (scan,) = pd.read_csv(output_directory / "by_scan.csv").itertuples()
    ventricles = rows.set_index("region").loc["ventricles"]
    assert (scan.diagnosis, scan.gender) == ("CN", "female")
    assert (scan.ventricles_ml, scan.ventricles_centile) == (ventricles["ml"], ventricles["centile"])
