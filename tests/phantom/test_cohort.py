"""Phantom cohorts: their ground truth, their reproducibility, and the effects of `--dirty`."""

import nibabel as nib
import numpy as np
import pandas as pd

from data_tools.anatomy.label_schema import compute_label_mask


def test_true_atrophy_depends_on_the_diagnosis_and_the_rate_factor(slices):
    rows = pd.read_csv(slices / "cohort.csv").merge(pd.read_csv(slices / "truth.csv"))
    label_images = (np.asarray(nib.load(slices / path).dataobj) for path in rows["labels"])
    rows["log_area"] = [np.log(compute_label_mask(labels, "ventricle").sum()) for labels in label_images]
    subjects = rows.groupby(["diagnosis", "subject"])
    changes = subjects[["log_area", "age"]].last() - subjects[["log_area", "age"]].first()
    rates = changes["log_area"] / changes["age"]
    mean_rates = rates.groupby("diagnosis").mean()
    assert 0.01 < mean_rates["CN"] < mean_rates["MCI"] < mean_rates["AD"]
    relative_rates = rates / rates.groupby("diagnosis").transform("mean")
    assert np.corrcoef(relative_rates, subjects["pace"].first())[0, 1] > 0.6


def test_a_dirty_cohort_is_irregular_and_its_subjects_do_not_depend_on_its_size(dani, tmp_path):
    for name, subject_count in (("small", 2), ("large", 40)):
        dani("phantom", "--dirty", out=tmp_path / name, subjects=subject_count, form="slice", visits=4)
    path = "t1/phantom0n001_1.nii.gz"
    assert (tmp_path / "small" / path).read_bytes() == (tmp_path / "large" / path).read_bytes()
    subjects = pd.read_csv(tmp_path / "large" / "cohort.csv").groupby("subject")
    assert subjects.size().min() == 1
    assert subjects["diagnosis"].nunique().max() > 1
    assert subjects["field_strength"].nunique().max() > 1
    intervals_years = subjects["age"].diff()
    assert intervals_years.min() < 1
    assert intervals_years.max() > 4
