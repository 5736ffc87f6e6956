"""Centiles among healthy subjects."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dani_tf import DaniError, measure_scan
from dani_tf.progression.normative_model import CENTILE_LEVELS, NormativeModel, load_normative_curves

MODELS = st.builds(NormativeModel, st.sampled_from([None, "F", "M"]), st.none() | st.floats(1100, 1900))


def test_centile_curves_do_not_cross():
    for sex, intracranial_ml, region in product((None, "F", "M"), (None, 1400), load_normative_curves()):
        volumes = NormativeModel(sex, intracranial_ml).compute_centile_volumes(region, np.arange(20, 96))
        assert np.all(np.diff(volumes, axis=0) > 0), region


@given(MODELS, st.floats(20, 95), st.sampled_from(["total_brain", "ventricles", "left_hippocampus"]))
def test_a_volume_on_a_curve_has_that_centile(model, age, region):
    centiles = [model.compute_centile(region, ml, age) for ml in model.compute_centile_volumes(region, age)]
    assert centiles == pytest.approx(CENTILE_LEVELS)


def test_the_centile_of_a_volume_depends_on_age_sex_and_intracranial_volume():
    def compute_centile(age=70, **fields):
        return NormativeModel(**fields).compute_centile("left_hippocampus", 3.5, age)

    assert compute_centile(85) > compute_centile(70)
    assert compute_centile(sex="F") > compute_centile() > compute_centile(sex="M")
    assert compute_centile(intracranial_ml=1250) > compute_centile(intracranial_ml=1600) + 30


@pytest.mark.parametrize("arguments", [("outer_csf", 90, 70), ("ventricles", 20, 12), ("ventricles", np.nan, 70)])
def test_there_is_no_centile_without_norms_or_a_volume(arguments):
    assert NormativeModel().compute_centile(*arguments) is None


@pytest.mark.parametrize(("values", "message"), [({"age": 70, "sex": "1"}, "F or M"), ({"sex": "F"}, "need an age")])
def test_demographics_are_validated_before_the_scan_is_read(values, message):
    with pytest.raises(DaniError, match=message):
        measure_scan("missing.nii", **values)
