"""The denoising autoencoder of Bermudez et al., and the blind 3D network of format 1.

Each takes images (batch, slice, row, column) with tissue near 1, and flags (batch,) that are 1 for a magnitude image.
"""

from collections.abc import Callable

import keras
import tensorflow as tf
from keras import layers

from dani_tf.models.layers.convolution import MatrixConvolution, TransposedConvolution3D
from dani_tf.models.layers.unet import SubpixelUpsampling, build_convolution

# Each dimension of an input must be a multiple of this.
SHAPE_MULTIPLE = 4
# The typical amplitude of the finest anatomical detail.
_DETAIL_SD = 0.12


def build_published_network(width: int) -> keras.Model:
    """A 2D autoencoder for each slice: convolutions of increasing width, their transposes, and two additive skips."""
    inputs = [keras.Input((None, None, None)), keras.Input(())]
    first = build_convolution(width, is_2d=True)(inputs[0][..., None])
    second = build_convolution(2 * width, is_2d=True, stride=2)(first)
    x = build_convolution(4 * width, is_2d=True)(build_convolution(4 * width, is_2d=True, stride=2)(second))
    for skip in (second, first):
        x = layers.ReLU()(TransposedConvolution3D(skip.shape[-1], (1, 3, 3), (1, 2, 2))(x) + skip)
    return keras.Model(inputs, TransposedConvolution3D(1, (1, 3, 3), dtype="float32")(x)[..., 0])


class BlindDenoiser(keras.Layer):
    """A 3D U-Net that weights two band-pass images at each voxel. Runs of format 1 resume with it.

    It is initialised as a Wiener filter, and departs from that in proportion to the local noise. A clean image thus
    passes unchanged, and the U-Net can work at half resolution. A voxel of exactly 0 is background: it enters no
    average, and stays 0.
    """

    def __init__(self, width: int) -> None:
        super().__init__(dtype="float32")
        features = keras.Input((None, None, None, 6))
        x = _add_residual_block(MatrixConvolution(width, 4, stride=2)(features))
        coarse = _add_residual_block(_add_residual_block(MatrixConvolution(width, 2, stride=2)(x)))
        x = _add_residual_block(_add_residual_block(x + SubpixelUpsampling(width, is_2d=False)(coarse)))
        self.unet = keras.Model(features, SubpixelUpsampling(3, is_2d=False, zero_init=True)(x))
        self.built = True

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        image, is_magnitude = inputs
        foreground = tf.abs(tf.sign(image))
        noise_sd = _estimate_local_noise(image, foreground)
        total, weight = apply_box_filter(image), apply_box_filter(foreground)
        local_mean = foreground * total / (weight + 1e-9)
        total, weight = (apply_box_filter(apply_box_filter(x)) for x in (total, weight))
        wide_mean = foreground * total / (weight + 1e-9)
        total_sd = tf.sqrt(noise_sd**2 + _DETAIL_SD**2)
        fine = (image - local_mean) / total_sd
        coarse = local_mean - wide_mean
        noise_fraction = foreground * noise_sd / total_sd
        # Each feature is scaled to a magnitude of about 1, at any noise level.
        features = [
            fine,
            coarse * tf.math.rsqrt(0.02 * noise_sd**2 + _DETAIL_SD**2 / 4),
            wide_mean - 0.7 * foreground,
            foreground * tf.math.log(noise_sd / _DETAIL_SD + 0.1) / 2,
            noise_fraction * is_magnitude[:, None, None, None],
            foreground,
        ]
        fine_gain, coarse_gain, offset = tf.unstack(tf.cast(self.unet(tf.stack(features, -1)), tf.float32), axis=-1)
        correction = _DETAIL_SD * (fine_gain * fine + offset) + coarse_gain * coarse
        return local_mean + _DETAIL_SD * fine + noise_fraction * correction


def _add_residual_block(x: keras.KerasTensor) -> keras.KerasTensor:
    return x + MatrixConvolution(x.shape[-1], zero_init=True)(MatrixConvolution(x.shape[-1], relu=True)(x))


def apply_box_filter(x: tf.Tensor) -> tf.Tensor:
    """The zero-padded 3x3x3 mean of (batch, slice, row, column). Pooling a single channel is much slower."""
    x = tf.pad(x, [(0, 0), (1, 1), (1, 1), (1, 1)])
    x = x[:, :-2] + x[:, 1:-1] + x[:, 2:]
    x = x[:, :, :-2] + x[:, :, 1:-1] + x[:, :, 2:]
    return (x[..., :-2] + x[..., 1:-1] + x[..., 2:]) / 27


def _reduce_blocks(x: tf.Tensor, operator: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Apply `operator` to adjacent pairs along each axis in turn, which gives one value for each 2x2x2 block."""
    x = operator(x[:, ::2], x[:, 1::2])
    x = operator(x[:, :, ::2], x[:, :, 1::2])
    return operator(x[..., ::2], x[..., 1::2])


def _estimate_local_noise(image: tf.Tensor, foreground: tf.Tensor) -> tf.Tensor:
    """The local RMS of the diagonal Haar wavelet coefficient, in which anatomy has little power."""
    # A block is valid if it is all foreground, or a balanced half, as in a single slice.
    counts = _reduce_blocks(foreground, tf.add)
    is_valid = tf.cast((counts % 4 == 0) & (_reduce_blocks(foreground, tf.subtract) == 0), tf.float32)
    power = _reduce_blocks(image, tf.subtract) ** 2
    power, counts = (apply_box_filter(apply_box_filter(is_valid * values)) for values in (power, counts))
    noise_sd = tf.sqrt(power / (counts + 1e-9))
    for axis in (3, 2, 1):
        noise_sd = tf.repeat(noise_sd, 2, axis)
    return noise_sd
