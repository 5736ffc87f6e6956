"""Run each network forward and backward once, at its default width, so that a test can read oneDNN's log."""

import numpy as np
import tensorflow as tf

from dani_tf.models.dani_net import network as dani_net
from dani_tf.models.dcgan import network as dcgan
from dani_tf.models.denoiser import basic_networks
from dani_tf.models.denoiser.guided_network import GuidedDenoiser
from dani_tf.models.layers.discriminators import ImageDiscriminator
from dani_tf.models.segmenter.network import build_segmenter
from dani_tf.models.velocity_net.network import VelocityFieldNetwork
from data_tools.anatomy.template import TEMPLATE_GRID
from data_tools.imaging.grid import Grid


def run_network(network, gradient_penalty=False):
    """`network` is a functional model. Any dynamic size is 16, or 8 for the segmenter's prior."""
    default_sizes = (16, 8) if network.name == "segmenter" else (16, 16)
    inputs = [
        tf.ones([1, *(size or default for size in spec.shape[1:])])
        for spec, default in zip(network.inputs, default_sizes, strict=False)
    ]

    @tf.function(autograph=False)
    def compute_gradients():
        with tf.GradientTape() as tape:
            with tf.GradientTape() as inner_tape:
                inner_tape.watch(inputs[0])
                loss = tf.reduce_sum(network(inputs if len(inputs) > 1 else inputs[0]))
            if gradient_penalty:
                loss += tf.reduce_sum(tf.square(inner_tape.gradient(loss, inputs[0])))
        return tape.gradient(loss, network.trainable_variables)

    compute_gradients()


def build_velocity_unet(grid):
    return VelocityFieldNetwork(grid, (50, 90), (70.0, 20.0, (1.0,) * 4), width=16, sp=True).unet


if __name__ == "__main__":
    run_network(build_segmenter())
    run_network(build_velocity_unet(TEMPLATE_GRID))
    run_network(build_velocity_unet(Grid.create_axial((1, 128, 128), voxel_mm=1.6, centre_mm=(0, 0, 0))))
    run_network(ImageDiscriminator((64, 64), 5, width=8, hidden_units=64, batch_norm=False).network)
    run_network(dani_net.build_encoder(64, 8))
    run_network(dani_net.build_decoder(64, 8, 10))
    run_network(GuidedDenoiser(48).unet)
    run_network(basic_networks.build_published_network(32))
    for refined in (True, False):
        run_network(dcgan.build_generator(np.full((64, 64), 0.5), 16, refined=refined))
        run_network(dcgan.build_discriminator((64, 64), 16, 0.1, refined=refined), gradient_penalty=refined)
