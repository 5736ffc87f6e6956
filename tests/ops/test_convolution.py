"""The custom convolutions equal Keras's, and no network needs one of oneDNN's slow reference kernels."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from dani_tf.models.layers.convolution import (
    Convolution2D,
    Convolution3D,
    TransposedConvolution2D,
    TransposedConvolution3D,
)


def assert_layers_equal(custom, reference, shape):
    """The outputs and all three gradients agree, given the same weights."""
    rng = np.random.default_rng(0)
    volumes = tf.constant(rng.normal(size=shape), tf.float32)
    reference.build(shape)
    custom.build(shape)
    weights = [rng.normal(size=weight.shape) for weight in reference.weights]
    results = []
    for layer in (custom, reference):
        layer.set_weights(weights)
        with tf.GradientTape() as tape:
            tape.watch(volumes)
            with tf.GradientTape() as inner_tape:
                inner_tape.watch(volumes)
                output = layer(volumes)
                loss = tf.reduce_sum(tf.square(output - 1))
            # A penalty on the gradient, as the DCGAN has, takes second derivatives.
            loss += 0.01 * tf.reduce_sum(tf.square(inner_tape.gradient(loss, volumes)))
        results.append([output, *tape.gradient(loss, [volumes, *layer.weights])])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def draw_triples(maximum):
    return st.tuples(*[st.integers(1, maximum)] * 3)


@given(shape=draw_triples(7), size=draw_triples(4), stride=draw_triples(3), relu=st.booleans())
def test_a_convolution_and_its_gradients_are_those_of_keras(shape, size, stride, relu):
    reference = keras.layers.Conv3D(3, size, stride, "same", activation="relu" if relu else None)
    assert_layers_equal(Convolution3D(3, size, stride, relu=relu), reference, (2, *shape, 2))


@pytest.mark.parametrize("stride", [(3, 1, 2), (1, 2, 2), (2, 3, 1)])
def test_a_strided_1x1_kernel_equals_keras_on_repeated_calls(stride):
    for _ in range(10):
        reference = keras.layers.Conv3D(3, (3, 1, 1), stride, "same")
        assert_layers_equal(Convolution3D(3, (3, 1, 1), stride), reference, (2, 3, 4, 2, 2))


@given(shape=draw_triples(5), size=draw_triples(4), stride=draw_triples(2))
def test_a_transposed_convolution_and_its_gradients_are_those_of_keras(shape, size, stride):
    reference = keras.layers.Conv3DTranspose(3, size, stride, "same")
    assert_layers_equal(TransposedConvolution3D(3, size, stride), reference, (2, *shape, 2))


@pytest.mark.parametrize("stride", [1, 2])
def test_both_2d_convolutions_are_those_of_keras(stride):
    assert_layers_equal(Convolution2D(3, 5, stride), keras.layers.Conv2D(3, 5, stride, "same"), (2, 4, 7, 2))
    reference = keras.layers.Conv2DTranspose(3, 5, stride, "same", activation="relu")
    assert_layers_equal(TransposedConvolution2D(3, 5, stride, activation="relu"), reference, (2, 4, 7, 2))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="oneDNN is off on other processors")
@pytest.mark.parametrize("instructions", ["AVX2", "ALL"])
def test_no_network_falls_back_to_a_reference_kernel(instructions):
    environment = {"ONEDNN_MAX_CPU_ISA": instructions, "ONEDNN_VERBOSE": "1", "TF_ENABLE_ONEDNN_OPTS": "1"}
    script = Path(__file__).with_name("run_networks.py")
    process = subprocess.run([sys.executable, script], env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    # A line is: onednn_verbose,v1,primitive,exec,cpu,KIND,IMPLEMENTATION,DIRECTION,...
    kernels = [line.split(",cpu,")[1].split(",") for line in process.stdout.splitlines() if ",exec,cpu," in line]
    assert sum(kernel[2] == "backward_weights" for kernel in kernels) > 50
    assert [kernel for kernel in kernels if "ref" in kernel[1]] == []
