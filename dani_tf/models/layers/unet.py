"""A residual U-Net (Ronneberger et al., 2015) with additive skip connections. `is_2d` keeps it in the slice plane."""

from collections.abc import Sequence

import keras
import tensorflow as tf
from keras import layers

from dani_tf.models.layers.convolution import Convolution3D


def build_convolution(
    width: int, *, is_2d: bool, stride: int = 1, zero_init: bool = False, relu: bool = True
) -> keras.Layer:
    """A 3x3x3 convolution, or 1x3x3 if `is_2d`. The kernel has He initialisation, or is 0 if `zero_init`."""
    return Convolution3D(
        width,
        (1 if is_2d else 3, 3, 3),
        (1 if is_2d else stride, stride, stride),
        relu=relu,
        kernel_initializer="zeros" if zero_init else "he_normal",
    )


class SubpixelUpsampling(keras.Layer):
    """Upsampling by 2 with a transposed convolution of size 2, computed as a matrix product and a pixel shuffle."""

    def __init__(self, width: int, *, is_2d: bool, zero_init: bool = False) -> None:
        super().__init__()
        self.width = width
        self.slice_factor = 1 if is_2d else 2
        initializer = "zeros" if zero_init else "glorot_uniform"
        self.dense = layers.Dense(self.slice_factor * 4 * width, kernel_initializer=initializer)

    def build(self, shape: tuple[int | None, ...]) -> None:
        self.dense.build(shape)

    def compute_output_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        lengths = (n and n * factor for n, factor in zip(shape[1:4], (self.slice_factor, 2, 2), strict=True))
        return (shape[0], *lengths, self.width)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        batch, depth, rows, columns, channels = keras.ops.shape(x)
        y = self.dense(tf.reshape(x, [-1, channels]))
        y = tf.reshape(y, [batch * depth, rows * columns, self.slice_factor, 4 * self.width])
        y = tf.reshape(tf.transpose(y, [0, 2, 1, 3]), [-1, columns, 2, 2 * self.width])
        y = tf.transpose(y, [0, 2, 1, 3])
        return tf.reshape(y, [batch, depth * self.slice_factor, rows * 2, columns * 2, self.width])


def apply_unet(x: keras.KerasTensor, widths: Sequence[int], *, is_2d: bool) -> keras.KerasTensor:
    """Features with the shape of `x`, from one level at half the resolution for each of `widths`."""
    skips = []
    for width in widths:
        skips.append(x)
        x = build_convolution(width, is_2d=is_2d, stride=2)(x)
        output_layer = build_convolution(width, is_2d=is_2d, zero_init=True, relu=False)
        x = layers.ReLU()(x + output_layer(build_convolution(width, is_2d=is_2d)(x)))
    for skip in reversed(skips):
        width = skip.shape[-1]
        x = build_convolution(width, is_2d=is_2d)(SubpixelUpsampling(width, is_2d=is_2d)(x) + skip)
    return x
