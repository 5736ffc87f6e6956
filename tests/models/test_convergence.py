"""The two generative models learn the variation of synthetic slices, without mode collapse."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit

from dani_tf import SynthesisSettings, TrainSettings
from dani_tf.models.ageing.trainer import compute_loss_weights
from dani_tf.models.dani_net.age_bins import AgeBins
from dani_tf.models.dani_net.examples import create_batch_builder
from dani_tf.models.dani_net.network import LATENT_SIZE
from dani_tf.models.dani_net.regions import RegionTable
from dani_tf.models.dani_net.slice_model import build_trainer
from dani_tf.models.dcgan.train import DcganTrainer, generate_example
from dani_tf.training.budget import Budget
from dani_tf.training.input_pipeline import GraphPipeline, NumpyPipeline
from dani_tf.training.loop import TrainingLoop

pytestmark = pytest.mark.slow

RADIUS = np.hypot(*np.mgrid[:32, :32] - 15.5)


def generate_discs(count):
    """Bright discs, each with a concentric dark disc of random radius."""
    inner_radii = np.random.default_rng(0).uniform(2, 10, (count, 1, 1))
    return np.float32((0.2 + 0.8 * expit(2 * (RADIUS - inner_radii))) * (RADIUS < 14))


def test_slice_model_reconstructs_held_out_subjects(tmp_path):
    training, held_out = np.split(1.5 * generate_discs(80) - 1, [64])
    ages = np.linspace(60, 80, len(training))
    table = RegionTable(np.int32(RADIUS < 14) - 1, np.ones((4, 10, 10, 1), np.float32), np.ones(1, np.float32))
    build_batch = create_batch_builder(training, ages, ["CN"] * len(training), AgeBins.from_ages(ages), table)
    pipeline = GraphPipeline(len(training), 4, 0, build_batch, LATENT_SIZE)
    settings = TrainSettings.from_preset("paper_small", width=4, image_size=32)
    keras.utils.set_random_seed(0)
    trainer = build_trainer(settings)
    trainer.set_loss_weights(compute_loss_weights(settings, trainer.loss_names, 0))
    TrainingLoop(trainer, tf.distribute.get_strategy()).fit(pipeline, Budget(250), tmp_path / "state")
    generator = trainer.networks["generator"]
    latents = generator.encode_images(held_out)
    reconstructions = generator.decode_series(latents, tf.zeros(len(held_out), tf.int32))[:, 5]
    assert np.std(latents, axis=0).mean() > 0.3
    # The mean slice is the best output of a decoder that ignores its input.
    assert np.mean(np.square(reconstructions - held_out)) < 0.5 * np.mean(np.square(training.mean(axis=0) - held_out))


def test_dcgan_reproduces_the_variance_between_subjects(tmp_path):
    real = generate_discs(64)
    keras.utils.set_random_seed(0)
    trainer = DcganTrainer(real.mean(axis=0), SynthesisSettings(width=4, learning_rate=0.002))
    pipeline = NumpyPipeline(len(real), 8, 0, partial(generate_example, real, True))
    TrainingLoop(trainer, tf.distribute.get_strategy()).fit(pipeline, Budget(400), tmp_path / "state")
    latents = np.random.default_rng(0).uniform(-1, 1, (64, 100)).astype(np.float32)
    generated = trainer.networks["generator"](latents).numpy()
    # Independent noise about the mean slice would not change the area of the dark disc.
    assert generated.mean(axis=(1, 2)).std() == pytest.approx(real.mean(axis=(1, 2)).std(), rel=0.5)
    assert np.corrcoef(generated.std(axis=0).ravel(), real.std(axis=0).ravel())[0, 1] > 0.8
