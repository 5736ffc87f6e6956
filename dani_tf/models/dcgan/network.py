"""The DCGAN (Radford et al., 2016). Slices are (batch, row, column), with white matter at 1."""

import math

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from scipy.special import logit

from dani_tf.models.layers.convolution import Convolution2D

LATENT_SIZE = 100
# Of the rows and the columns of a slice.
SIZE_MULTIPLE = 16
# A refined generator's output is in (-_OUTPUT_OFFSET, _OUTPUT_SCALE - _OUTPUT_OFFSET).
_OUTPUT_OFFSET = 0.02
_OUTPUT_SCALE = 1.15


def build_generator(mean_slice: np.ndarray, width: int, *, refined: bool) -> keras.Model:
    """A dense layer on uniform noise, then four blocks of upsampling, a 3x3 convolution, batch norm and ReLU.

    If `refined`, it predicts the residual from the cohort's `mean_slice`, omits batch norm, which is unstable for
    small batches, and replaces the last and most expensive block by a pixel shuffle.
    """

    def apply_activation(x: keras.KerasTensor) -> keras.KerasTensor:
        if refined:
            return layers.LeakyReLU(0.2)(x)
        return layers.ReLU()(layers.BatchNormalization(momentum=0.9, synchronized=True)(x))

    latent = keras.Input((LATENT_SIZE,))
    shape = (*(length // SIZE_MULTIPLE for length in mean_slice.shape), 8 * width)
    x = apply_activation(layers.Reshape(shape)(layers.Dense(math.prod(shape), kernel_initializer="he_normal")(latent)))
    for factor in (6, 3, 2) if refined else (8, 4, 2, 1):
        x = apply_activation(Convolution2D(factor * width, 3, kernel_initializer="he_normal")(NearestUpsampling()(x)))
    if not refined:
        return keras.Model(latent, 1 + keras.ops.tanh(Convolution2D(1, 3, dtype="float32")(x))[..., 0])
    return keras.Model(latent, MeanResidualOutput(mean_slice)(Convolution2D(4, 3, dtype="float32")(x)))


class NearestUpsampling(keras.Layer):
    """Nearest-neighbour upsampling by 2, as a pixel shuffle of four copies."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.depth_to_space(tf.concat([x] * 4, -1), 2)


class MeanResidualOutput(keras.Layer):
    """A sigmoid of the input plus the logit of `mean_slice`. Its saturation keeps background and white matter flat."""

    def __init__(self, mean_slice: np.ndarray) -> None:
        super().__init__(dtype="float32")
        logits = logit(np.clip((mean_slice + _OUTPUT_OFFSET) / _OUTPUT_SCALE, 0.02, 0.95))
        self.mean_logits = self.add_weight(logits.shape, keras.initializers.Constant(logits), trainable=False)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return _OUTPUT_SCALE * tf.sigmoid(self.mean_logits + tf.nn.depth_to_space(x, 2)[..., 0]) - _OUTPUT_OFFSET


class MinibatchStdDev(keras.Layer):
    """Appends the mean standard deviation over the batch as a channel, against mode collapse (Karras et al., 2018)."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        sd = tf.reduce_mean(tf.sqrt(tf.math.reduce_variance(x, 0) + 1e-6))
        return tf.concat([x, sd * tf.ones_like(x[..., :1])], -1)


def build_discriminator(shape: tuple[int, ...], width: int, dropout: float, *, refined: bool) -> keras.Model:
    """Four stride-2 3x3 convolutions with LeakyReLU and dropout, and one logit."""
    image = keras.Input(shape)
    x = 2 * image[..., None] - 1
    for level, factor in enumerate((2, 3, 6, 8) if refined else (1, 2, 4, 8)):
        x = MinibatchStdDev()(x) if refined and level == 3 else x
        kernel_size = 4 if refined and level == 0 else 3
        x = Convolution2D(factor * width, kernel_size, 2, kernel_initializer="he_normal")(x)
        x = layers.Dropout(dropout)(layers.LeakyReLU(0.2)(x))
    return keras.Model(image, layers.Dense(1, dtype="float32")(layers.Flatten()(x)))
