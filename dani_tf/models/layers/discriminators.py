"""The discriminators D_z and D_b of Ravi et al. Each returns its logits for real and for generated examples."""

import keras
import tensorflow as tf
from keras import layers

from dani_tf.models.layers.convolution import Convolution2D
from dani_tf.training.input_pipeline import Batch


def build_published_initializer() -> keras.Initializer:
    return keras.initializers.RandomNormal(stddev=0.02)


def _build_dense(unit_count: int) -> keras.Layer:
    return layers.Dense(unit_count, kernel_initializer=build_published_initializer())


def _split_logits(logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    real_logits, generated_logits = tf.split(tf.cast(logits, tf.float32), 2)
    return real_logits, generated_logits


class BatchNorm(keras.Layer):
    """Batch normalisation without moving averages, which a discriminator never needs.

    It has no state to merge, so it works inside the gradient accumulation loop on any number of replicas.
    """

    def build(self, shape: tuple[int, ...]) -> None:
        self.scale = self.add_weight(shape[-1:], "ones")
        self.shift = self.add_weight(shape[-1:], "zeros")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        mean, variance = tf.nn.moments(x, list(range(x.shape.rank - 1)))
        return (x - mean) * tf.math.rsqrt(variance + 1e-5) * self.scale + self.shift


class LatentDiscriminator(keras.Layer):
    """D_z: classifies `prior`, which is uniform on [-1, 1], against the encoder's `latent`."""

    def __init__(self, latent_size: int) -> None:
        super().__init__(dtype="float32")
        x = latent = keras.Input((latent_size,))
        for width in (64, 32, 16):
            x = layers.ReLU()(BatchNorm()(_build_dense(width)(x)))
        self.network = keras.Model(latent, _build_dense(1)(x))
        self.built = True

    def call(self, tensors: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        return _split_logits(self.network(tf.concat([tensors["prior"], tensors["latent"]], 0)))


class ImageDiscriminator(keras.Layer):
    """D_b: classifies `real` against `generated` slices, conditioned on the age and the diagnosis of each."""

    def __init__(
        self, shape: tuple[int, ...], condition_size: int, *, width: int, hidden_units: int, batch_norm: bool
    ) -> None:
        super().__init__(dtype="float32")
        x = image = keras.Input((*shape, 1))
        condition = keras.Input((1, 1, condition_size))
        for level in range(4):
            x = Convolution2D(width * 2**level, 5, 2, kernel_initializer=build_published_initializer())(x)
            x = layers.LeakyReLU(0.2)(BatchNorm()(x) if batch_norm else x)
            if level == 0:
                x = layers.Concatenate()([x, keras.ops.tile(condition, (1, *x.shape[1:3], 1))])
        x = layers.LeakyReLU(0.2)(_build_dense(hidden_units)(layers.Flatten()(x)))
        self.network = keras.Model([image, condition], _build_dense(1)(x))
        self.built = True

    def call(self, tensors: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        images = tf.concat([tensors["real"], tensors["generated"]], 0)
        conditions = tf.concat([tensors["real_condition"], tensors["generated_condition"]], 0)
        return _split_logits(self.network([images[..., None], conditions[:, None, None]]))
