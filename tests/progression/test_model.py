"""The implementations of `ProgressionModel`, with no image."""

import subprocess
import sys

import numpy as np
import pytest
from progression.helpers import HEAD_ML

from dani_tf import Model
from dani_tf.progression.model import Subject, VentricleMeasurement
from dani_tf.progression.rate_factor_progression import LogisticProgression
from dani_tf.progression.scenario import MAIN_SCENARIO, Scenario
from dani_tf.progression.volume_balance import compute_region_changes
from data_tools.anatomy.regional_volumes import RegionalVolumes

VOLUMES = RegionalVolumes(HEAD_ML)


@pytest.fixture(scope="module", params=["rate table", "logistic"])
def progression(request):
    table_progression = Model.load().metadata.progression
    if request.param == "rate table":
        return table_progression
    return LogisticProgression(table_progression.rate_factor_model, table_progression.calibration, (20, 90))


def test_the_change_is_proportional_to_the_rate_factors(progression):
    mean_change = progression.predict_ventricle_change(70, 72, "CN")
    history = [VentricleMeasurement(66, "CN", 2 * progression.predict_ventricle_change(70, 66, "CN"))]
    subject = Subject(VOLUMES, 70, "CN", history=history)
    rate_factor = progression.estimate_rate_factor(subject)
    assert progression.estimate_rate_factor(Subject(VOLUMES, 70, "CN")) == 1
    assert 1.5 < rate_factor < 2
    changes = compute_region_changes(HEAD_ML, progression.predict_log_changes(subject, 72, Scenario(rate_factor=0.5)))
    assert changes["ventricles"] == pytest.approx(0.5 * rate_factor * mean_change)
    assert changes["intracranial"] == pytest.approx(0, abs=1e-9)


def test_an_implausible_visit_is_removed_from_the_history(progression):
    plausible, implausible = VentricleMeasurement(66, "CN", -0.1), VentricleMeasurement(68, "CN", 0.3)
    subject, warnings = progression.filter_history(Subject(VOLUMES, 70, "CN", history=[plausible, implausible]))
    assert subject.history == [plausible]
    assert [warning.startswith("The scan at age 68 was left out") for warning in warnings] == [True]


def test_only_a_rate_table_has_limits_without_calibration(progression):
    forecast_ml = {"ventricles": 1.2 * VOLUMES.sum_region("ventricles")}
    limits = progression.predict_limits(Subject(VOLUMES, 70, "CN"), 75, MAIN_SCENARIO, forecast_ml)
    if isinstance(progression, LogisticProgression):
        assert not limits.log_limits
        assert "without follow-ups" in limits.note
    else:
        assert np.sign(limits.log_limits["ventricles"]).tolist() == [-1, 1]
        assert "published spread" in limits.note


def test_a_loaded_progression_model_needs_no_tensorflow():
    code = "import sys, dani_tf; dani_tf.Model.load().metadata.progression; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
