"""The convolution layers of every network.

They have the weights and the results of Keras's layers with "same" padding, but compute through `ops.convolution`,
which is fast without AVX-512. `width` is the number of output channels and `size` the kernel size. `relu` fuses that
activation. Other `options`, such as `kernel_initializer`, are those of the Keras layer.
"""

from collections.abc import Sequence

import keras
import tensorflow as tf
from keras import layers

from dani_tf.ops.convolution import apply_convolution, apply_transposed_convolution

Shape = int | Sequence[int]


class Convolution3D(layers.Conv3D):
    """A convolution of volumes (batch, slice, row, column, channel)."""

    def __init__(self, width: int, size: Shape, stride: Shape = 1, *, relu: bool = False, **options: object) -> None:
        super().__init__(width, size, stride, padding="same", **options)
        self.relu = relu

    def call(self, volumes: tf.Tensor) -> tf.Tensor:
        return apply_convolution(volumes, self.kernel, self.bias, strides=self.strides, relu=self.relu)


class Convolution2D(layers.Conv2D):
    """A convolution of slices (batch, row, column, channel)."""

    def __init__(self, width: int, size: int, stride: int = 1, *, relu: bool = False, **options: object) -> None:
        super().__init__(width, size, stride, padding="same", **options)
        self.relu = relu

    def call(self, slices: tf.Tensor) -> tf.Tensor:
        strides = (1, *self.strides)
        volumes = apply_convolution(slices[:, None], self.kernel[None], self.bias, strides=strides, relu=self.relu)
        return tf.squeeze(volumes, 1)


class TransposedConvolution3D(layers.Conv3DTranspose):
    """The transpose of `Convolution3D`, which upsamples by `stride`. It takes Keras's `activation`."""

    def __init__(self, width: int, size: Shape, stride: Shape = 1, **options: object) -> None:
        super().__init__(width, size, stride, padding="same", **options)

    def call(self, volumes: tf.Tensor) -> tf.Tensor:
        upsampled = apply_transposed_convolution(volumes, self.kernel, strides=self.strides)
        return self.activation(tf.nn.bias_add(upsampled, self.bias))


class TransposedConvolution2D(layers.Conv2DTranspose):
    """The transpose of `Convolution2D`, which upsamples by `stride`. It takes Keras's `activation`."""

    def __init__(self, width: int, size: int, stride: int = 1, **options: object) -> None:
        super().__init__(width, size, stride, padding="same", **options)

    def call(self, slices: tf.Tensor) -> tf.Tensor:
        upsampled = apply_transposed_convolution(slices[:, None], self.kernel[None], strides=(1, *self.strides))
        return self.activation(tf.nn.bias_add(tf.squeeze(upsampled, 1), self.bias))


class MatrixConvolution(keras.Layer):
    """A `Convolution3D` whose kernel is stored as a matrix, because Keras's Muon optimiser updates only matrices.

    `zero_init` initialises the kernel to 0.
    """

    def __init__(
        self, width: int, size: int = 3, *, stride: int = 1, zero_init: bool = False, relu: bool = False
    ) -> None:
        super().__init__()
        self.width = width
        self.size = size
        self.stride = stride
        self.relu = relu
        self.initializer = "zeros" if zero_init else "lecun_normal"

    def build(self, shape: tuple[int, ...]) -> None:
        self.kernel = self.add_weight((self.size**3 * shape[-1], self.width), self.initializer)
        self.bias = self.add_weight((self.width,), "zeros")

    def compute_output_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (shape[0], *(length and -(-length // self.stride) for length in shape[1:4]), self.width)

    def call(self, volumes: tf.Tensor, stride: int | None = None) -> tf.Tensor:
        kernel = keras.ops.reshape(self.kernel, (self.size,) * 3 + (-1, self.width))
        return apply_convolution(volumes, kernel, self.bias, strides=(stride or self.stride,) * 3, relu=self.relu)
