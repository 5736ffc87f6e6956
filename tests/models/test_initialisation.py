"""`--init`: the initial weights and rates of a training."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from training.helpers import skip_calibration

from dani_tf import DaniError, Model, TrainSettings, evaluate, train
from data_tools.io.files import compute_digest


def read_first_kernel(model):
    reader = tf.train.load_checkpoint(str(model.directory / "variables" / "variables"))
    return reader.get_tensor("weights/0/.ATTRIBUTES/VARIABLE_VALUE")


@pytest.mark.slow
def test_whole_heads_start_from_the_bundled_network_and_rates(head_data, tmp_path):
    settings = TrainSettings(steps=1, weight_b=0, require_learning=False)
    model, bundled = Model.load(train(head_data, tmp_path, settings)), Model.load()
    np.testing.assert_allclose(read_first_kernel(model), read_first_kernel(bundled), atol=1e-3)
    metadata = model.metadata
    assert metadata.diagnoses == ["CN", "SMC", "MCI", "AD"]
    assert metadata.get_age_range("CN") == (20, 95)
    assert "follow-ups of one training person" in metadata.provenance["AD"]
    assert "No training person" in metadata.provenance["SMC"]
    assert not any("too few" in warning for warning in metadata.warnings)
    assert set(bundled.metadata.training_scan_hashes) < set(metadata.training_scan_hashes)
    fitted, published = (
        m.metadata.rate_table.get_rate("ventricles", "AD").interpolate_percent(75) for m in (model, bundled)
    )
    assert fitted != published
    assert fitted == pytest.approx(published, rel=0.6)


@pytest.mark.slow
@skip_calibration
def test_run_inherits_the_weights_and_training_subjects_of_its_initial_model(slice_data, slice_run, tmp_path):
    initial_run = shutil.copytree(slice_run, tmp_path / "initial")
    (initial_run / "training_people.json").write_text(f'["{compute_digest("phantom5n070")}"]')
    # One step from random weights would not meet the export criterion.
    run = train(slice_data, tmp_path / "run", TrainSettings(steps=1, batch_size=4, weight_b=0, init=initial_run))
    with pytest.raises(DaniError, match="trained on 1 of the people"):
        evaluate(slice_data, tmp_path / "scores", model=run)


def test_incompatible_initial_model_is_rejected(dani, slice_data, slab_data, slice_run, tmp_path):
    flags = {"out": tmp_path / "run", "status": 1}
    assert "Give --width=16" in dani("train", data=slice_data, init=slice_run, width=4, **flags)
    assert "another grid" in dani("train", data=slab_data, init=slice_run, **flags)
    assert "no exported model" in dani("train", data=slice_data, init="nowhere", **flags)
    assert "is for the `fast` preset" in dani("train", data=slice_data, init="none", preset="paper", **flags)
