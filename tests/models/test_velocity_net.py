"""The `fast` preset: its loss weights, its augmentation and its SavedModel."""

import json
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from training.helpers import write_run_record

from dani_tf import Model, PreparedData, TrainSettings, simulate_scan
from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.models.velocity_net.augmentation import augment_batch
from dani_tf.models.velocity_net.examples import VelocityNetExamples
from dani_tf.models.velocity_net.train import build_trainer
from dani_tf.progression.model import Subject
from dani_tf.training.callbacks import LossWeightScheduler
from dani_tf.training.saved_model import METADATA_PATH
from data_tools.preprocessing.normalisation import PreparedScan


def test_default_loss_weights_depend_on_the_cohort_and_the_run_format(tmp_path):
    write_run_record(tmp_path, 1, {"preset": "fast", "generator": "deforming"})

    def resolve_weights(settings, has_longitudinal_heads=True):
        resolved = settings.resolve_loss_weights(has_longitudinal_heads=has_longitudinal_heads)
        return resolved.weight_vox, resolved.weight_b

    assert resolve_weights(TrainSettings()) == (0, 0)
    assert resolve_weights(TrainSettings(), has_longitudinal_heads=False) == (5, 0)
    assert resolve_weights(TrainSettings().resolve_run_defaults(tmp_path)) == (5, 0.001)
    assert resolve_weights(TrainSettings.from_preset("paper")) == (1.25, 0.002)


@pytest.mark.slow
def test_each_loss_weight_changes_the_compiled_update(slice_data):
    data = PreparedData.open(slice_data)
    settings = TrainSettings(width=4, weight_b=0.001)
    metadata = ModelMetadata.from_cohort(data, settings)
    trainer = build_trainer(metadata, settings, is_longitudinal=True)
    trainer.optimizers = {"generator": keras.optimizers.SGD(0.01)}
    trainer.optimizers["generator"].build(trainer.networks["generator"].trainable_variables)
    batch = next(iter(VelocityNetExamples(data, metadata).build_pipeline("train", 2, 0).build_dataset()))
    train_step = tf.function(trainer.train_step, autograph=False)
    assert set(trainer.loss_names) == {"def", "vox", "reg", "pair", "pair_reg", "b"}
    train_step(batch)
    initial_weights = trainer.get_weights()

    def compute_updated_weights(scaled_loss):
        trainer.set_weights(initial_weights)
        scheduler = LossWeightScheduler(lambda names, _: {name: 1e3 if name == scaled_loss else 1.0 for name in names})
        scheduler.set_model(trainer)
        scheduler.on_train_batch_begin(0)
        train_step(batch)
        return np.concatenate(trainer.networks["generator"].get_weights(), axis=None)

    reference = compute_updated_weights(None)
    np.testing.assert_array_equal(compute_updated_weights(None), reference)
    for name in trainer.loss_names:
        assert np.abs(compute_updated_weights(name) - reference).max() > 1e-7, name


def test_augmentation_matches_numpy():
    volumes = np.random.default_rng(0).integers(256, size=(2, 5, 6, 8), dtype=np.uint8)
    batch = {"shift": [[0, 0, 0], [1, -2, 3]], "mirrored": [[False] * 3, [False, False, True]], "gamma": [1.0, 2]}
    batch |= {"label_offset": [[0, 0, 0], [1, 0, 1]], "image": volumes, "labels": volumes}
    actual = augment_batch({name: tf.constant(value) for name, value in batch.items()}, (2, 2, 2))
    transformed = np.roll(np.flip(volumes[1], 2), (1, -2, 3), (0, 1, 2))
    np.testing.assert_allclose(actual["image"], [volumes[0] / 128, (transformed / 128) ** 2], rtol=1e-5)
    np.testing.assert_array_equal(actual["labels"], [volumes[0, :4:2, ::2, ::2], transformed[1:4:2, ::2, 1::2]])


@pytest.mark.slow
def test_saved_model_gives_the_same_forecast_in_a_process_without_dani(slices, slice_run, tmp_path):
    model = Model.load(slice_run)
    scan = slices / "t1" / "phantom5n070_1.nii.gz"
    prepared = simulate_scan(scan, age=70, diagnosis="AD", model=model, years=[4]).prepared
    images = np.stack([prepared.image] * 2)
    inputs = {
        "image": images,
        "age": np.float32([70, 70]),
        "diagnosis": np.int32([3, 3]),
        "target_age": np.float32([74, 70]),
    }
    np.savez(tmp_path / "in.npz", **inputs)
    code = (
        "import sys, numpy as np, tensorflow as tf\n"
        "model = tf.saved_model.load(sys.argv[1])\n"
        "np.save('out.npy', model.signatures['serving_default'](**np.load('in.npz'))['aged'])\n"
        "assert 'dani_tf' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, slice_run / "saved_model"], cwd=tmp_path, check=True)
    aged = np.load(tmp_path / "out.npy")
    np.testing.assert_allclose(aged, model.saved_model(**inputs)["aged"], atol=1e-5)
    np.testing.assert_array_equal(aged[1], images[1])
    quantised = PreparedScan.from_quantised_image(prepared.quantised_image, prepared.labels, prepared.scan.grid)
    expected = model.predict(quantised, Subject(prepared.regional_volumes, 70, "AD"), [74])[0].intensity_change
    np.testing.assert_allclose((aged[0] - images[0])[images[0] > 0], expected, atol=0.01 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("diagnosis", "target_age", "message"),
    [
        (1, 74, r"knows the diagnoses 0 \(CN\), 2"),
        (0, 74 * 12, "in years"),
        (0, np.nan, "years"),
        (3, 5, "For AD, an age must be in years, from"),
    ],
)
def test_saved_model_rejects_an_invalid_request(slice_run, diagnosis, target_age, message):
    model = Model.load(slice_run)
    request = {"age": np.float32([70]), "diagnosis": np.int32([diagnosis]), "target_age": np.float32([target_age])}
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        model.saved_model(image=np.zeros((1, *model.metadata.space.grid.shape), np.float32), **request)


def test_saved_model_has_a_format_version_and_no_subject_id(slice_run):
    directory = slice_run / "saved_model"
    assert not any(b"phantom5" in path.read_bytes() for path in directory.rglob("*") if path.is_file())
    assert json.loads((directory / METADATA_PATH).read_text())["format_version"] == 2
