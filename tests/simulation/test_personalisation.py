"""History, intervals, covariates and what-ifs, on a model trained on phantom slices."""

from dataclasses import replace
from functools import partial

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from dani_tf import DaniError, Model, PreparedData, TrainSettings, simulate_scan
from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.progression.model import Subject, VentricleMeasurement
from dani_tf.progression.subject_effects import HistoryTrial, RateFactorModel
from data_tools.anatomy.regional_volumes import RegionalVolumes

EMPTY_VOLUMES = RegionalVolumes(np.zeros(256))


@pytest.fixture(scope="module")
def model(slice_run):
    return Model.load(slice_run)


@pytest.fixture
def simulate_slice(slices, model):
    return partial(simulate_scan, slices / "t1" / "phantom5n069_1.nii.gz", age=70, diagnosis="CN", model=model, years=4)


def test_what_ifs_are_ordered_by_severity(simulate_slice):
    forecasts = simulate_slice(what_if=["MCI", "AD", "AD@72", "pace=0"]).forecasts
    volumes = {forecast.scenario.name: forecast.volumes["ventricles"] for forecast in forecasts}
    assert volumes["pace=0"] < volumes[""] < volumes["MCI"] < volumes["AD"]
    assert volumes[""] < volumes["AD@72"] < volumes["AD"]


def test_a_conversion_after_the_target_age_has_no_effect_and_no_intervals(simulate_slice):
    main, what_if = simulate_slice(what_if=["AD@80"]).forecasts
    assert what_if.volumes == main.volumes
    assert not what_if.intervals
    assert "what-if" in what_if.missing_intervals_reason


def test_intervals_widen_and_end_at_the_calibrated_horizon(simulate_slice):
    backward, short, long, extrapolated = simulate_slice(years=[-1, 1, 4, 12]).forecasts
    for region, ml in long.volumes.items():
        assert long.intervals[region][0] <= ml <= long.intervals[region][1]
    assert np.ptp(short.intervals["ventricles"]) < np.ptp(long.intervals["ventricles"])
    assert not backward.intervals
    assert not extrapolated.intervals
    assert "years ahead only" in extrapolated.missing_intervals_reason


def test_history_determines_the_rate_factor_by_default(dani, table_of, slices, slice_run, tmp_path):
    _, table = table_of(range(63, 75))
    dani("simulate", "--extrapolate", model=slice_run, cohort=table, years=2, out=tmp_path / "out")
    rows = pd.read_csv(tmp_path / "out" / "forecast.csv").set_index("subject")
    true_factors = pd.read_csv(slices / "truth.csv").groupby("subject")["pace"].first()[rows.index]
    assert np.corrcoef(rows["pace"], true_factors)[0, 1] > 0.8


def test_a_short_history_has_little_weight(model):
    def estimate_factor(years, ratio, earlier_diagnosis="CN", diagnosis="CN"):
        history = [VentricleMeasurement(70 - years, earlier_diagnosis, -np.log(ratio))]
        return model.metadata.progression.estimate_rate_factor(Subject(EMPTY_VOLUMES, 70, diagnosis, history=history))

    assert estimate_factor(0.25, 31.5 / 30) < 1.5 < estimate_factor(4, 40 / 30)
    assert estimate_factor(0, 31.5 / 30) == 1
    assert estimate_factor(4, 35 / 30, "CN", "AD") > estimate_factor(4, 35 / 30, "AD", "AD")


def test_an_unreadable_earlier_scan_is_reported_and_skipped(simulate_slice, tmp_path):
    simulation = simulate_slice(history=[(tmp_path / "missing.nii", 68)])
    assert simulation.pace == 1
    assert "missing.nii" in simulation.notes[0]


def test_the_weight_of_history_is_fitted_to_the_cohort(model):
    rate_factor_model = model.metadata.rate_factor_model
    predict_change = model.metadata.progression.predict_ventricle_change
    past_change, future_change = (predict_change(70, age, "CN") for age in (68, 72))
    rng = np.random.default_rng(0)

    def fit_noise(measurement_sd):
        trials = []
        for factor in rng.lognormal(0, 0.4, 60):
            history = [VentricleMeasurement(68, "CN", (factor + rng.normal(0, measurement_sd)) * past_change)]
            subject = Subject(EMPTY_VOLUMES, 70, "CN", history=history)
            trials.append([HistoryTrial(subject, future_change, factor * future_change)])
        return rate_factor_model.fit_history_weight(trials, predict_change).history_noise

    assert rate_factor_model.history_noise < 4
    assert fit_noise(0.05) < 1
    assert fit_noise(2) > 30


def test_an_implausible_history_is_reported_and_not_used(slices, model):
    visits = pd.read_csv(slices / "cohort.csv").query("diagnosis == 'AD' and split == 'test'")
    first, _, last = visits[visits["subject"] == visits["subject"].iloc[0]].itertuples()

    def simulate_pair(latest, earlier, earlier_age):
        history = [(slices / earlier.path, earlier_age)]
        return simulate_scan(slices / latest.path, age=last.age, diagnosis="AD", model=model, years=1, history=history)

    valid = simulate_pair(last, first, first.age)
    assert valid.pace != 1
    assert not any("left out" in note for note in valid.notes)
    for invalid, cause in (
        (simulate_pair(last, last, first.age), "same image"),
        (simulate_pair(first, last, first.age), "order of the scans"),
        (simulate_pair(last, first, first.age - 30), "Check the ages"),
    ):
        assert invalid.pace == 1
        assert cause in invalid.notes[0]


def test_covariates_change_the_forecast_and_are_validated(simulate_slice, slice_data):
    def predict_ml(**covariates):
        return simulate_slice(covariates=covariates).forecasts[0].volumes["ventricles"]

    assert predict_ml(apoe4=0) < predict_ml(apoe4=None) == predict_ml(apoe4="n/a") < predict_ml(apoe4=1)
    assert predict_ml(sex="F") == predict_ml(sex="f")
    assert predict_ml(sex="other") == predict_ml()
    with pytest.raises(DaniError, match="must be a number"):
        predict_ml(apoe4="yes")
    with pytest.raises(DaniError, match="covariates: apoe4, score, sex"):
        RateFactorModel.fit(PreparedData.open(slice_data).group_by_subject("train"), ["height"])


def test_images_in_memory_are_accepted(slices, model):
    images = (nib.load(slices / "t1" / f"phantom5n070_{visit}.nii.gz") for visit in (1, 3))
    earlier, latest = (nib.Nifti1Image(image.get_fdata(), image.affine) for image in images)
    simulation = simulate_scan(latest, age=74, diagnosis="MCI", model=model, history=[(earlier, 70)], years=[1])
    assert simulation.pace != 1
    assert simulation.forecasts[0].image.shape == latest.shape


def test_a_simulation_has_a_table_and_a_short_repr(slices, slice_run):
    image = nib.load(slices / "t1" / "phantom5n070_1.nii.gz")
    simulate = partial(simulate_scan, age=70, diagnosis="CN", model=slice_run)
    simulation = simulate(image, target_ages=np.array([72, 74]), what_if="AD")
    table = simulation.table()
    assert list(table["age"]) == [70, 72, 74, 72, 74]
    assert table["ventricles_ml"][:3].is_monotonic_increasing
    assert table["ventricles_ml_low"].notna().sum() == 2
    assert len(repr(simulation)) < 400
    assert simulate(image, target_ages=72).forecasts[0].volumes == simulation.forecasts[0].volumes
    with pytest.raises(DaniError, match="Nifti1Image"):
        simulate(image.get_fdata())


def test_a_small_or_reversed_cross_sectional_cohort_gives_a_warning(slice_data):
    data = PreparedData.open(slice_data)
    baselines = [visits[0] for visits in data.group_by_subject("train")]

    def get_warnings(records):
        return " ".join(ModelMetadata.from_cohort(replace(data, splits={"train": records}), TrainSettings()).warnings)

    assert not get_warnings(baselines)
    assert "only 12 people" in get_warnings(baselines[:12])
    assert "do not grow" in get_warnings([replace(record, age=140 - record.age) for record in baselines])


def test_the_effect_of_a_random_covariate_is_shrunk(slice_data):
    rng = np.random.default_rng(0)
    subjects = PreparedData.open(slice_data).group_by_subject("train")

    def add_random_covariate(visits):
        covariate = {"noise": str(rng.normal())}
        return [replace(record, covariates=record.covariates | covariate) for record in visits]

    def fit_effects():
        model = RateFactorModel.fit(list(map(add_random_covariate, subjects)), ["apoe4", "noise"])
        return [abs(term["effect"]) for term in model.covariate_terms]

    true_effect, random_effect = np.mean([fit_effects() for _ in range(8)], axis=0)
    assert random_effect < true_effect / 4
