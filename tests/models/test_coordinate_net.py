"""The coordinate network's training, and its NumPy forward pass."""

import numpy as np
import pytest

from dani_tf.models.coordinate_net.architecture import INPUT_GRID
from dani_tf.models.coordinate_net.examples import TrainingHead, generate_example
from dani_tf.models.coordinate_net.inference import run_network
from dani_tf.models.coordinate_net.train import CoordinateNet, train_coordinate_net
from dani_tf.training.settings import RunSettings
from data_tools.phantom.anatomy import build_base_anatomy


def test_numpy_and_keras_give_the_same_outputs():
    rng = np.random.default_rng(0)
    network = CoordinateNet()
    for layer in network.convolutions.values():
        layer.bias.assign(rng.normal(0, 0.1, layer.bias.shape))
    volumes = rng.random((2, *INPUT_GRID.shape, 1), np.float32)
    np.testing.assert_allclose(run_network(volumes, network.get_named_weights()), network(volumes), atol=1e-3)


@pytest.mark.slow
def test_training_lowers_the_coordinate_error(tmp_path):
    anatomy = build_base_anatomy()
    heads = [TrainingHead.from_labels(anatomy.image, anatomy.labels, anatomy.grid)]
    examples = [generate_example(heads, 0, np.random.default_rng(seed)) for seed in range(8)]
    batch = {name: np.stack([example[name] for example in examples]) for name in examples[0]}

    def compute_error(weights):
        errors = np.linalg.norm(run_network(batch["image"], weights)[..., :3] - batch["coordinates"], axis=-1)
        return np.average(errors, weights=batch["intracranial"])

    trained = train_coordinate_net(heads, tmp_path / "run", RunSettings(steps=15))
    assert compute_error(trained) < 0.8 * compute_error(CoordinateNet().get_named_weights())
