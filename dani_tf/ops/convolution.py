"""Convolutions and their gradients, built from the TensorFlow operations that are fast on every processor.

Without AVX-512, oneDNN has only a reference routine, about 40 times too slow, for three common cases:

- the kernel's gradient in a 3D convolution;
- that gradient in 2D, where the image is smaller than the kernel;
- a 2D convolution itself, for a batch of up to 32.

With oneDNN off, both gradients of a 3D convolution are slow. So here a convolution always runs forward in 3D, and
the kernel's gradient is always computed in 2D, on padded slices.

Volumes are (batch, slice, row, column, channel). Kernels are (slice, row, column, input, output). Padding is "same".
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import keras
import tensorflow as tf

Strides = Sequence[int]
GradientFunction = Callable[[tf.Tensor], tuple[tf.Tensor, ...]]
_CUSTOM_GRADIENTS_DISABLED = ContextVar("custom_gradients_disabled", default=False)


@contextmanager
def disable_custom_gradients() -> Iterator[None]:
    """Trace without the custom gradients. A SavedModel cannot hold them, and would warn of that on every load."""
    token = _CUSTOM_GRADIENTS_DISABLED.set(True)
    try:
        yield
    finally:
        _CUSTOM_GRADIENTS_DISABLED.reset(token)


def apply_convolution(
    volumes: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, *, strides: Strides, relu: bool
) -> tf.Tensor:
    """Convolve, add `bias` and, if `relu`, apply that activation. One function lets TensorFlow fuse all three."""

    def compute_output(volumes: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tuple[tf.Tensor, GradientFunction]:
        result = tf.nn.bias_add(_apply_conv3d(volumes, kernel, strides), bias)
        if relu:
            result = tf.nn.relu(result)

        def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            if relu:
                upstream = tf.raw_ops.ReluGrad(gradients=upstream, features=result)
            return (
                # A gradient penalty differentiates this again, so it needs fast gradients of its own.
                apply_transposed_convolution(
                    upstream, kernel, strides=strides, spatial_shape=keras.ops.shape(volumes)[1:4]
                ),
                _compute_kernel_gradient(volumes, kernel, upstream, strides),
                tf.raw_ops.BiasAddGrad(out_backprop=upstream),
            )

        return result, compute_gradients

    return _call_with_gradient(compute_output, volumes, kernel, bias)


def apply_transposed_convolution(
    volumes: tf.Tensor, kernel: tf.Tensor, *, strides: Strides, spatial_shape: Sequence[int] | None = None
) -> tf.Tensor:
    """The transpose of a convolution, whose kernel ends in (output, input).

    The result has this `spatial_shape` or, by default, that of `volumes` times the strides.
    """
    batch_size, *input_shape, _ = keras.ops.shape(volumes)
    spatial_shape = spatial_shape or [size * stride for size, stride in zip(input_shape, strides, strict=True)]
    shape = [batch_size, *spatial_shape, kernel.shape[3]]

    def compute_output(volumes: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, GradientFunction]:
        def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            kernel_gradient = _compute_kernel_gradient(upstream, kernel, volumes, strides)
            return _apply_conv3d(upstream, kernel, strides), kernel_gradient

        return _apply_conv3d_transpose(volumes, kernel, strides, shape), compute_gradients

    return _call_with_gradient(compute_output, volumes, kernel)


def _call_with_gradient(
    compute_output: Callable[..., tuple[tf.Tensor, GradientFunction]], *arguments: tf.Tensor
) -> tf.Tensor:
    tensors = [tf.convert_to_tensor(argument) for argument in arguments]
    # On a GPU, TensorFlow's own gradients are faster.
    if _CUSTOM_GRADIENTS_DISABLED.get() or tf.config.list_physical_devices("GPU"):
        return compute_output(*tensors)[0]
    return tf.custom_gradient(compute_output)(*tensors)


def _flatten_slices(volumes: tf.Tensor) -> tf.Tensor:
    """Merge the slice axis into the batch axis."""
    return tf.reshape(volumes, [-1, *keras.ops.shape(volumes)[2:]])


def _apply_conv3d(volumes: tf.Tensor, kernel: tf.Tensor, strides: Strides) -> tf.Tensor:
    return tf.nn.conv3d(volumes, kernel, [1, *strides, 1], "SAME")


def _apply_conv3d_transpose(volumes: tf.Tensor, kernel: tf.Tensor, strides: Strides, shape: Sequence[int]) -> tf.Tensor:
    """The transposed convolution, whose result has `shape`. It is also the gradient of a convolution's input."""
    if max(strides) == 1 and all(size % 2 for size in kernel.shape[:3]):
        flipped = tf.transpose(tf.reverse(kernel, [0, 1, 2]), [0, 1, 2, 4, 3])
        return _apply_conv3d(volumes, flipped, strides)
    if kernel.shape[0] == 1 and strides[0] == 1:
        slices_shape = [shape[0] * shape[1], *shape[2:]]
        return tf.reshape(tf.nn.conv2d_transpose(_flatten_slices(volumes), kernel[0], slices_shape, strides[1:]), shape)
    return tf.nn.conv3d_transpose(volumes, kernel, shape, strides)


def _compute_kernel_gradient(volumes: tf.Tensor, kernel: tf.Tensor, upstream: tf.Tensor, strides: Strides) -> tf.Tensor:
    """The gradient with respect to `kernel`: for each of its planes, that of a 2D convolution of strided slices."""
    input_shape = keras.ops.shape(volumes)[1:4]
    spans = [(size - 1) * stride + 1 for size, stride in zip(keras.ops.shape(upstream)[1:4], strides, strict=True)]
    padding = [tf.maximum(spans[axis] + kernel.shape[axis] - 1 - input_shape[axis], 0) for axis in range(3)]
    # "Same" padding puts an odd voxel at the end of the axis.
    padded = tf.pad(volumes, [(0, 0), *((count // 2, count - count // 2) for count in padding), (0, 0)])
    plane_strides = list(strides[1:])
    if tuple(kernel.shape[1:3]) == (1, 1) and max(plane_strides) > 1:
        # At AVX2, oneDNN gets this gradient wrong for a strided 1x1 kernel, and may write outside its memory.
        padded = padded[:, :, :: plane_strides[0], :: plane_strides[1]]
        plane_strides = [1, 1]
    planes = [
        tf.raw_ops.Conv2DBackpropFilter(
            # Gathering copies whole slices, where slicing would go voxel by voxel.
            input=_flatten_slices(tf.gather(padded, tf.range(plane, plane + spans[0], strides[0]), axis=1)),
            filter_sizes=kernel.shape[1:],
            out_backprop=_flatten_slices(upstream),
            strides=[1, *plane_strides, 1],
            padding="VALID",
        )
        for plane in range(kernel.shape[0])
    ]
    return tf.stack(planes)
