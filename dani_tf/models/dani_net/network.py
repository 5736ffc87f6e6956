"""The generator of Ravi et al.: E encodes a slice as 200 numbers, and G decodes them for each age bin."""

import keras
import tensorflow as tf
from keras import layers

from dani_tf.models.layers.convolution import Convolution2D, TransposedConvolution2D
from dani_tf.models.layers.discriminators import build_published_initializer
from dani_tf.training.input_pipeline import Batch
from data_tools.cohort.cohort import DIAGNOSES

LATENT_SIZE = 200
# The decoder's input repeats each one-hot condition this many times.
_AGE_REPEATS = 20
_DIAGNOSIS_REPEATS = 100
_LEVEL_COUNT = 5
_PUBLISHED_WIDTH = 64


def build_encoder(size: int, width: int) -> keras.Model:
    """E without its final tanh, for slices (batch, `size`, `size`, 1)."""
    x = image = keras.Input((size, size, 1))
    for level in range(_LEVEL_COUNT):
        x = Convolution2D(width * 2**level, 5, 2, relu=True, kernel_initializer=_build_initializer(width))(x)
    output_layer = layers.Dense(LATENT_SIZE, kernel_initializer=_build_initializer(width), dtype="float32")
    return keras.Model(image, output_layer(layers.Flatten()(x)), name="E")


def build_decoder(size: int, width: int, bin_count: int) -> keras.Model:
    """G, from the latent and the two conditions to slices (batch, `size`, `size`, 1) in [-1, 1]."""
    inputs = keras.Input((LATENT_SIZE + bin_count * _AGE_REPEATS + len(DIAGNOSES) * _DIAGNOSIS_REPEATS,))
    length = size >> _LEVEL_COUNT
    channels = width * 16
    x = layers.Dense(length * length * channels, "relu", kernel_initializer=_build_initializer(width))(inputs)
    x = layers.Reshape((length, length, channels))(x)
    for level in range(1, _LEVEL_COUNT + 2):
        stride = 2 if level <= _LEVEL_COUNT else 1
        initializer = _build_initializer(width, transposed_stride=stride)
        level_width = max(channels >> level, 8)
        x = TransposedConvolution2D(level_width, 5, stride, activation="relu", kernel_initializer=initializer)(x)
    initializer = build_published_initializer()
    output_layer = TransposedConvolution2D(1, 5, 1, activation="tanh", kernel_initializer=initializer, dtype="float32")
    return keras.Model(inputs, output_layer(x), name="G")


def _build_initializer(width: int, *, transposed_stride: int | None = None) -> keras.Initializer:
    """The published sd of 0.02, or He initialisation for a narrower network, whose activations would vanish with it.

    The kernel of a transposed convolution has its output axis first, and each output depends on a fraction
    1 / `transposed_stride`^2 of it.
    """
    if width >= _PUBLISHED_WIDTH:
        return build_published_initializer()
    if transposed_stride:
        return keras.initializers.VarianceScaling(2 * transposed_stride**2, "fan_out")
    return keras.initializers.HeNormal()


def _encode_signed_one_hot(index: tf.Tensor, depth: int) -> tf.Tensor:
    return 2 * tf.one_hot(index, depth) - 1


class ConditionalAutoencoder(keras.Layer):
    """E and G, for slices of `size` by `size` pixels in [-1, 1]."""

    def __init__(self, *, size: int, width: int, bin_count: int) -> None:
        super().__init__(dtype="float32")
        self.size = size
        self.bin_count = bin_count
        self.encoder = build_encoder(size, width)
        self.decoder = build_decoder(size, width, bin_count)
        self.built = True

    def encode_images(self, images: tf.Tensor) -> tf.Tensor:
        """The latent z (batch, 200) of `images` (batch, row, column)."""
        return tf.tanh(self.encoder(images[..., None]))

    def decode_series(self, latent: tf.Tensor, diagnosis: tf.Tensor) -> tf.Tensor:
        """G(z, a, d) for every age bin a, as (batch, bin, row, column)."""
        count = self.bin_count
        ages = tf.tile(_encode_signed_one_hot(tf.range(count), count), [tf.shape(latent)[0], _AGE_REPEATS])
        diagnoses = tf.tile(_encode_signed_one_hot(diagnosis, len(DIAGNOSES)), [1, _DIAGNOSIS_REPEATS])
        inputs = tf.concat([tf.repeat(latent, count, 0), ages, tf.repeat(diagnoses, count, 0)], 1)
        return tf.reshape(self.decoder(inputs), [-1, count, self.size, self.size])

    def call(self, batch: Batch) -> Batch:
        """The inputs of the losses, D_z and D_b."""
        preactivation = self.encoder(batch["image"][..., None])
        latent = tf.tanh(preactivation)
        series = self.decode_series(latent, batch["diagnosis"])
        age_condition = _encode_signed_one_hot(batch["bin"], self.bin_count)
        condition = tf.concat([age_condition, _encode_signed_one_hot(batch["diagnosis"], len(DIAGNOSES))], 1)
        return {
            "latent": latent,
            "preactivation": preactivation,
            "series": series,
            "real": batch["image"],
            "generated": tf.gather(series, batch["bin"], batch_dims=1),
            "real_condition": condition,
            "generated_condition": condition,
        }
