"""The bundled model with its own rate table, and with a user's."""

import numpy as np
import pandas as pd
import pytest
from progression.helpers import HEAD_ML, write_rate_file

from dani_tf import DaniError, Model, SimulateSettings, simulate_scan
from dani_tf.assets import PUBLISHED_RATES
from dani_tf.progression.rate_file import load_published_rates
from dani_tf.simulation.request import InputScan, SimulationRequest

HEADER = "diagnosis,region,age_75"
CHANGE_SIGNS = {"total_brain": -1, "ventricles": 1, "hippocampus": -1, "entorhinal_cortex": -1}


@pytest.fixture(scope="module")
def model():
    return Model.load()


def test_the_bundled_model_has_the_published_table(model):
    assert model.metadata.rate_table.to_json() == load_published_rates().to_json()


def test_a_loaded_model_is_an_instance_of_the_public_class(model):
    assert isinstance(model, Model)


def test_inconsistent_rows_are_rejected(model, tmp_path):
    rows = ["AD,hippocampus,-5", "AD,left_hippocampus,-1", "AD,right_hippocampus,-1"]
    with pytest.raises(DaniError, match=r"rows for AD.*hippocampus contradicts"):
        model.with_rates(write_rate_file(tmp_path, HEADER, *rows))


@pytest.mark.parametrize(
    ("diagnosis", "base_diagnosis", "region", "percent"),
    [("AD", "AD", "hippocampus", -2), ("FTD", "CN", "frontal_cortex", -5)],
)
def test_user_rows_change_only_their_regions(model, tmp_path, diagnosis, base_diagnosis, region, percent):
    path = write_rate_file(tmp_path, "diagnosis,region,age_70", "AD,hippocampus,-2", "FTD,frontal_cortex,-5")
    changes = model.with_rates(path).metadata.rate_table.compute_yearly_changes(HEAD_ML, 70, diagnosis)
    published = load_published_rates().compute_yearly_changes(HEAD_ML, 70, base_diagnosis)
    assert changes[region] == pytest.approx(np.log1p(percent / 100))
    for other_region in ("cerebral_white_matter", "ventricles"):
        assert changes[other_region] == pytest.approx(published[other_region])


@pytest.mark.parametrize("diagnosis", ["AD", "CN", "FTD"])
@pytest.mark.parametrize("region", ["total_brain", "frontal_cortex"])
def test_an_edited_row_of_a_full_table_acts_as_that_row_alone(model, tmp_path, diagnosis, region):
    table = pd.read_csv(PUBLISHED_RATES)
    table = pd.concat([table, table[table["diagnosis"] == "CN"].assign(diagnosis="FTD")], ignore_index=True)
    is_edited = (table["diagnosis"] == diagnosis) & (table["region"] == region)
    table.loc[is_edited, table.columns.str.startswith("age_")] *= 0.5
    table.to_csv(tmp_path / "full.csv", index=False)
    table[is_edited].to_csv(tmp_path / "row.csv", index=False)
    rate_tables = (model.with_rates(tmp_path / name).metadata.rate_table for name in ("full.csv", "row.csv"))
    np.testing.assert_allclose(*(rates.compute_log_changes(HEAD_ML, [(70, 75, diagnosis)]) for rates in rate_tables))


def test_an_unedited_table_leaves_the_model_unchanged(model):
    assert model.with_rates(PUBLISHED_RATES).metadata is model.metadata


def test_a_copied_row_with_a_new_source_is_kept(model, tmp_path):
    table = pd.read_csv(PUBLISHED_RATES).query("diagnosis == 'AD' and region == 'total_brain'")
    table.assign(source="Held constant").to_csv(tmp_path / "rates.csv", index=False)
    assert list(model.with_rates(tmp_path / "rates.csv").metadata.rate_table.rows["AD"]) == ["total_brain"]


@pytest.mark.parametrize(
    ("row_diagnosis", "what_if", "cohort_diagnoses", "is_used"),
    [
        ("MCI", (), (), True),
        ("AD", (), (), False),
        ("AD", (), ("AD",), True),
        ("AD", ("AD@72",), (), True),
        ("AD", ("AD@80",), (), False),
        ("ALZHIEMER", ("AD",), (), False),
        ("CN", ("FTD",), (), True),
    ],
)
def test_unused_rows_are_reported(model, tmp_path, row_diagnosis, what_if, cohort_diagnoses, is_used):
    path = write_rate_file(tmp_path, HEADER, f"{row_diagnosis},hippocampus,-2.2", "FTD,frontal_cortex,-4")
    settings = SimulateSettings(rates=path, what_if=what_if)
    request = SimulationRequest(InputScan("T1.nii.gz", 70), "MCI", [75])
    notes = " ".join(request.resolve_for_model(model.with_rates(path), settings, cohort_diagnoses).notes)
    assert (f"for {row_diagnosis} (hippocampus) were not used" not in notes) == is_used


@pytest.mark.slow
def test_forecasts_follow_the_table_under_a_conversion_and_a_custom_diagnosis(dani, head, tmp_path):
    path = write_rate_file(tmp_path, HEADER, "FTD,frontal_cortex,-4")
    flags = {"age": 75, "diagnosis": "MCI", "years": 2, "what_if": "CN,AD@76,AD,ftd", "covariates": "sex=F"}
    dani("simulate", input=head, rates=path, out=tmp_path / "out", **flags)
    rows = pd.read_csv(tmp_path / "out" / "forecast.csv").fillna({"scenario": "MCI"}).set_index("scenario")
    baseline = pd.read_csv(tmp_path / "out" / "measured.csv").iloc[0]
    for region, sign in CHANGE_SIGNS.items():
        columns = [name for name in (f"{region}_ml", f"left_{region}_ml", f"right_{region}_ml") if name in rows]
        changes = np.log(rows[columns].sum(axis=1) / baseline[columns].sum())
        assert (sign * changes[["CN", "MCI", "AD@76", "AD"]]).is_monotonic_increasing
        for diagnosis in ("CN", "MCI", "AD"):
            expected = load_published_rates().get_rate(region, diagnosis).integrate_log_rate(75, 77)
            assert changes[diagnosis] == pytest.approx(expected, rel=0.02)
    frontal_ratio = rows["left_frontal_cortex_ml"]["FTD"] / baseline["left_frontal_cortex_ml"]
    assert frontal_ratio == pytest.approx(0.96**2, abs=0.002)
    assert (rows["total_brain_ml_low"] < rows["total_brain_ml"]).all()
    assert (rows["total_brain_ml"] < rows["total_brain_ml_high"]).all()
    assert "published spread" in rows["note"]["MCI"]
    assert "published group rates" in rows["note"]["MCI"]
    assert "user's own" in rows["note"]["FTD"]


def test_a_what_if_outside_the_age_range_of_its_diagnosis_is_rejected():
    with pytest.raises(DaniError, match="range of 50-95 for AD"):
        simulate_scan("T1.nii.gz", age=40, diagnosis="CN", what_if="AD@42", years=5)


def test_a_model_without_a_table_rejects_rates(slice_run):
    with pytest.raises(DaniError, match="needs a model that has a table"):
        Model.load(slice_run).with_rates(PUBLISHED_RATES)
