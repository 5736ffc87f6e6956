"""`evaluate`, from prepared data to its metrics and report."""

import json
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from dani_tf import Model, PreparedData, evaluate
from dani_tf.evaluation.baselines import Baselines
from dani_tf.evaluation.follow_ups import ForecastScorer, list_evaluation_cases
from dani_tf.reports import verdicts
from data_tools.errors import ConvergenceError


@pytest.fixture(scope="module")
def scores(once, slice_data, slice_run):
    return json.loads(
        (once("scores", lambda out: evaluate(slice_data, out, model=slice_run)) / "metrics.json").read_text()
    )


def get_method_means(scores, name):
    return {
        method: method_scores[name]["mean"]
        for method, method_scores in scores["overall"]["methods"].items()
        if name in method_scores
    }


def test_model_outperforms_the_baselines(scores):
    errors, mse, sharpness = (get_method_means(scores, name) for name in ("ventricles_error", "mse", "sharpness"))
    assert errors["model"] < errors["constant_rate"] < errors["copy"]
    assert mse["model"] < 0.95 * mse["copy"]
    assert sharpness["blurred_copy"] < 0.9
    assert sharpness["model"] > 0.95
    assert sharpness["copy"] == 1
    assert (scores["overall"]["people"], scores["overall"]["pairs"]) == (12, 24)
    assert set(scores["by_diagnosis"]) == set(scores["intervals"]["by_diagnosis"]) == {"CN", "MCI", "AD"}
    assert sum(stratum["pairs"] for stratum in scores["by_interval"].values()) == 24
    assert scores["history"]["with_history"]["mean"] < scores["history"]["single_scan"]["mean"]


def test_differences_are_paired_and_stated_in_the_report(scores, once, slice_data):
    errors, stratum = get_method_means(scores, "ventricles_error"), scores["overall"]
    assert errors["diagnosis_rate"] != errors["constant_rate"]
    assert "bundled" not in errors
    baselines = Baselines.from_data(PreparedData.open(slice_data), None)
    cn_ratio, mci_ratio, ad_ratio = (
        baselines.compute_volume_ratios(name, 1)["diagnosis_rate"]["ventricles"] for name in ("CN", "MCI", "AD")
    )
    assert 1 < cn_ratio < mci_ratio < ad_ratio
    copy_difference = stratum["differences"]["copy"]["ventricles_error"]
    assert copy_difference["mean"] == pytest.approx(errors["model"] - errors["copy"])
    assert copy_difference["high"] < 0
    page = (once("scores", None) / "report.html").read_text()
    assert f"beats a copy of the first scan (error {1 - errors['model'] / errors['copy']:.0%} lower)" in page
    assert page.count("Grey or white matter, % of brain")
    assert "White matter, % of brain" not in page


@pytest.mark.parametrize(
    ("subject_count", "low", "high", "expected_text"),
    [
        (20, -2, -0.5, "beats a copy of the first scan (error 25% lower). These 20 people are enough"),
        (20, -3, 1, "cannot be told apart from a copy of the first scan (error 25% lower). These 20 people leave"),
        (20, 0.5, 2, "loses to a copy of the first scan (error 25% higher)"),
        (3, -2, -0.5, "3 people are too few"),
        (1, None, None, "One person is too few"),
    ],
)
def test_conclusion_follows_the_confidence_interval(subject_count, low, high, expected_text):
    difference = {"mean": 1 if low and low > 0 else -1, "low": low, "high": high, "people_needed": 90}
    stratum = {
        "people": subject_count,
        "methods": {"copy": {"ventricles_error": {"mean": 4}}},
        "differences": {"copy": {"ventricles_error": difference}},
    }
    assert expected_text in verdicts.format_conclusion(stratum)


def test_external_predictions_that_copy_score_as_the_copy_baseline(dani, slice_data, scores, tmp_path):
    dani("evaluate", "--list_pairs", data=slice_data, out=tmp_path / "pairs")
    pairs = pd.read_csv(tmp_path / "pairs" / "pairs.csv")
    for index, path in enumerate(pairs["path"]):
        image = nib.load(path)
        nib.save(nib.Nifti1Image(image.get_fdata() / 777, image.affine), tmp_path / f"{index}.nii")
    pairs["path"] = [f"{index}.nii" for index in pairs.index]
    pairs.to_csv(tmp_path / "forecast.csv", index=False)
    dani("evaluate", data=slice_data, predictions=tmp_path / "forecast.csv", out=tmp_path / "out")
    copy_scores = json.loads((tmp_path / "out" / "metrics.json").read_text())
    for name in ("mse", "ventricles_error"):
        assert get_method_means(copy_scores, name)["model"] == pytest.approx(
            get_method_means(scores, name)["copy"], rel=0.03
        )

    for incomplete_pairs in (pairs[1:], pairs.assign(age=pairs["target_age"] - 1)):
        incomplete_pairs.to_csv(tmp_path / "forecast.csv", index=False)
        assert "no image for" in dani(
            "evaluate", data=slice_data, predictions=tmp_path / "forecast.csv", out=tmp_path / "out", status=1
        )


def test_training_subjects_are_rejected_under_another_id(dani, table_of, slice_run, tmp_path):
    rows, table = table_of([0, 70])
    rows.assign(split="test", subject="new" + rows["subject"]).to_csv(table, index=False)
    dani("prepare", "--aligned", cohort=table, out=tmp_path / "data")
    shutil.copytree(slice_run / "saved_model", tmp_path / "shared")
    output = dani("evaluate", data=tmp_path / "data", model=tmp_path / "shared", out=tmp_path / "out", status=1)
    assert "trained on 1 of the people" in output
    assert "n000" in output


def test_cohort_without_follow_ups_is_compared_with_its_trend(dani, table_of, slice_run, tmp_path):
    rows, table = table_of(range(50, 75))
    rows[rows["session"] == 1].to_csv(table, index=False)
    dani("prepare", "--aligned", cohort=table, out=tmp_path / "data")
    dani("evaluate", data=tmp_path / "data", model=slice_run, out=tmp_path / "out")
    result = json.loads((tmp_path / "out" / "metrics.json").read_text())
    rates = result["by_age"]["50 and over"]["percent_per_year"]["ventricles"]
    assert rates["model"]["mean"] > 1
    # The phantom's ventricles at the first visit have grown by about 2% for each year of age.
    assert rates["cohort_trend"]["low"] < 2 < rates["cohort_trend"]["high"] < rates["cohort_trend"]["low"] + 6
    assert "weaker evidence" in (tmp_path / "out" / "report.html").read_text()


def test_field_strength_change_is_scored_separately(dani, table_of, slice_run, tmp_path):
    rows, table = table_of([70, 71])
    rows.assign(field_strength=[1.5, 1.5, 3, 3, 3, 3]).to_csv(table, index=False)
    dani("prepare", "--aligned", cohort=table, out=tmp_path / "data")
    dani("evaluate", data=tmp_path / "data", model=slice_run, out=tmp_path / "out")
    result = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert (result["overall"]["pairs"], result["across_scanners"]["pairs"]) == (3, 1)


@pytest.mark.slow
def test_whole_heads_have_the_six_published_errors(dani, heads, tmp_path):
    # The cohort's own test subject is healthy, and changes by less than the error of measuring.
    subjects = pd.read_csv(heads / "cohort.csv").query("diagnosis == 'AD'")
    subjects = subjects.assign(path=[heads / path for path in subjects["path"]], split="test").drop(columns="labels")
    subjects.to_csv(tmp_path / "c.csv", index=False)
    dani("prepare", cohort=tmp_path / "c.csv", out=tmp_path / "data")
    dani("evaluate", data=tmp_path / "data", min_years=1, out=tmp_path / "out")
    rows = pd.read_csv(tmp_path / "out" / "subjects.csv").set_index("method")
    assert len([name for name in rows if name.endswith("_error")]) == 7
    # Published rates are faster than the phantom's, so the forecast overshoots, but by less than the copy falls short.
    assert rows["ventricles_ml_error"]["model"] < rows["ventricles_ml_error"]["copy"]


def test_the_bundled_model_is_a_baseline_for_any_other(head_data):
    data, bundled = PreparedData.open(head_data), Model.load()
    assert Baselines.from_data(data, bundled).bundled is None
    assert Baselines.from_data(data, None).bundled.fingerprint == bundled.fingerprint


def test_short_follow_ups_and_unknown_diagnosis_are_reported(dani, table_of, slice_run, tmp_path):
    rows, table = table_of([70, 71])
    rows.assign(diagnosis=np.repeat(["SMC", "CN"], 3), age=[70, 70.5, 71] * 2).to_csv(table, index=False)
    dani("prepare", "--aligned", cohort=table, out=tmp_path / "data")
    common_flags = {"data": tmp_path / "data", "model": slice_run, "out": tmp_path / "out"}
    assert "--min_years" in dani("evaluate", status=1, **common_flags)
    dani("evaluate", min_years=1, **common_flags)
    result = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert result["overall"]["people"] == 1
    assert "SMC" in result["left_out"][0]["reason"]
    assert result["overall"]["methods"]["model"]["mse"]["low"] is None
    assert "95% intervals of the mean" not in (tmp_path / "out" / "report.html").read_text()


def test_subject_whose_solver_fails_is_excluded(slice_data, slice_run, tmp_path, monkeypatch):
    cases = list_evaluation_cases(PreparedData.open(slice_data), "test", 2)[:2]
    monkeypatch.setattr("dani_tf.workflows.evaluate.list_evaluation_cases", lambda *_: cases)
    failing_subject = cases[0].baseline.subject
    score_case = ForecastScorer.score_case

    def fail_for_one_subject(self, case, *arguments):
        if case.baseline.subject == failing_subject:
            raise ConvergenceError("The image cannot be made.")
        return score_case(self, case, *arguments)

    monkeypatch.setattr(ForecastScorer, "score_case", fail_for_one_subject)
    output_directory = evaluate(slice_data, tmp_path / "scores", model=slice_run).parent
    exclusions = json.loads((output_directory / "metrics.json").read_text())["left_out"]
    assert exclusions == [{"subject": failing_subject, "reason": "The image cannot be made."}]
    assert failing_subject not in set(pd.read_csv(output_directory / "subjects.csv")["subject"])
