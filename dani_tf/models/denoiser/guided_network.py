"""The default denoising network, which is conditioned on a `NoiseEstimate`."""

import itertools
from collections.abc import Mapping, Sequence

import keras
import tensorflow as tf
from keras import layers

from dani_tf.models.layers.convolution import MatrixConvolution
from dani_tf.models.layers.unet import SubpixelUpsampling
from dani_tf.ops.filters import apply_separable_matrices
from dani_tf.ops.spectra import (
    build_dct_matrix,
    compute_autocorrelations,
    compute_squared_frequencies,
    interpolate_spectra,
)

# The prior power of anatomy is a constant over the fourth power of frequency: in homogeneous tissue, at an edge, and
# at a sharp edge.
_ANATOMY_POWERS = (4e-5, 6e-4, 1e-2)
# The typical error of a Wiener filter in strong noise.
_RESIDUAL_SD = 0.1
# A soft lower bound on the noise's standard deviation, which keeps the U-Net's inputs bounded.
_MIN_SIGMA = 0.008
_MAX_CHANGE_SIGMAS = 7.0
# One of each pair of opposite neighbours that share a face or an edge with a voxel.
_DIRECTIONS = [step for step in itertools.product((-1, 0, 1), repeat=3) if step < (0, 0, 0) and 0 in step]
# The U-Net's input channels, and the global descriptors of the noise on which it is conditioned.
_FEATURE_COUNT = 6
_CONDITION_COUNT = 8


class GuidedDenoiser(keras.Layer):
    """Three Wiener filters split the image into frequency bands, and a 3D U-Net weights them at each voxel.

    The U-Net also predicts anisotropic diffusion along nine directions, and an additive correction that is filtered to
    the noise's spectrum. Frequencies without noise thus pass unchanged, and the U-Net can work at half resolution.
    """

    def __init__(self, width: int) -> None:
        super().__init__(dtype="float32")
        self.unet = _build_unet(width)
        self.built = True

    def call(self, inputs: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Denoise a batch.

        Args:
            inputs: `image` (batch, slice, row, column) has white matter near 1, a background of exactly 0, and
                dimensions that are multiples of 4. `level` and `spectrum` are batches of those of a `NoiseEstimate`.
                `magnitude` is 1 for Rician noise, and 0 for Gaussian.
        """
        image = inputs["image"]
        level = inputs["level"]
        shape = tf.unstack(tf.shape(image), 4)[1:]
        dct = [build_dct_matrix(size) for size in shape]
        inverse_dct = [tf.transpose(matrix) for matrix in dct]
        spectrum = interpolate_spectra(inputs["spectrum"], shape)
        sigma = tf.sqrt(_compute_spatial_mean(spectrum))

        gains = _compute_band_gains(spectrum * compute_squared_frequencies(shape) ** 2)
        coefficients = apply_separable_matrices(image, dct)
        coarse, middle, fine = bands = [apply_separable_matrices(coefficients * gain, inverse_dct) for gain in gains]
        wiener = image - middle - fine
        foreground = tf.abs(tf.sign(image))
        # Each band is normalised by the standard deviation of its noise.
        band_sds = [
            tf.sqrt(4 * _compute_spatial_mean(gain**2 * spectrum) * (1 + (_MIN_SIGMA / sigma) ** 2) + 1e-12)
            for gain in gains
        ]
        features = [band / sd / level for band, sd in zip(bands, band_sds, strict=True)]
        features += [2 * wiener - 1.4 * foreground, 2 * foreground * tf.math.log(level), foreground]
        conditions = [
            tf.math.log((sigma[:, 0, 0] + _MIN_SIGMA) / _RESIDUAL_SD) / 2,
            tf.tanh(4 * sigma[:, 0, 0]) * inputs["magnitude"][:, None],
            2 * compute_autocorrelations(inputs["spectrum"]),
        ]

        outputs = self.unet([tf.stack(features, -1), tf.concat(conditions, 1)])
        coarse_gain, middle_gain, fine_gain, correction, *diffusion = tf.unstack(
            tf.transpose(tf.cast(outputs, tf.float32), [4, 0, 1, 2, 3])
        )
        correction += 2 * _sum_second_differences(image - fine, diffusion)
        noise_filter = _RESIDUAL_SD * tf.sqrt(spectrum / (spectrum + _RESIDUAL_SD**2))
        correction = apply_separable_matrices(
            apply_separable_matrices(correction * level, dct) * noise_filter, inverse_dct
        )
        change = correction + coarse_gain * coarse + (middle_gain - 0.8) * middle + (fine_gain / 2 - 1) * fine
        limit = _MAX_CHANGE_SIGMAS * sigma * level
        return image + foreground * tf.clip_by_value(change, -limit, limit)


def _compute_spatial_mean(volumes: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(volumes, [1, 2, 3], keepdims=True)


def _compute_band_gains(scaled_noise: tf.Tensor) -> list[tf.Tensor]:
    """The differences between the gains of successive Wiener filters, and last the complement of the widest."""
    wiener_gains = [anatomy / (anatomy + scaled_noise) for anatomy in _ANATOMY_POWERS]
    return [finer - coarser for coarser, finer in itertools.pairwise([*wiener_gains, 1])]


def _sum_second_differences(image: tf.Tensor, weights: Sequence[tf.Tensor]) -> tf.Tensor:
    """The weighted sum of second differences along `_DIRECTIONS`: one explicit step of anisotropic diffusion."""
    padded = tf.pad(image, [(0, 0), (1, 1), (1, 1), (1, 1)], "SYMMETRIC")
    doubled = 2 * image

    def shift_image(direction: Sequence[int], sign: int) -> tf.Tensor:
        return tf.slice(padded, [0, *(1 + sign * step for step in direction)], tf.shape(image))

    pairs = zip(weights, _DIRECTIONS, strict=True)
    return tf.add_n(
        [weight * (shift_image(direction, 1) + shift_image(direction, -1) - doubled) for weight, direction in pairs]
    )


def _build_unet(width: int) -> keras.Model:
    features = keras.Input((None, None, None, _FEATURE_COUNT))
    conditions = keras.Input((_CONDITION_COUNT,))
    embedding = layers.Reshape((1, 1, 1, width))(layers.Dense(width)(conditions))
    # SiLU, written out: TensorFlow's own has a gradient that a SavedModel cannot hold, and warns on every load.
    embedding = embedding * keras.ops.sigmoid(embedding)

    def add_residual_block(x: keras.KerasTensor) -> keras.KerasTensor:
        """The embedding of the noise shifts the bias of the hidden features."""
        inner = layers.ReLU()(MatrixConvolution(width)(x) + layers.Dense(width, use_bias=False)(embedding))
        return x + MatrixConvolution(width, zero_init=True)(inner)

    x = add_residual_block(MatrixConvolution(width, 4, stride=2)(features))
    coarse = add_residual_block(add_residual_block(MatrixConvolution(width, 2, stride=2)(x)))
    x = add_residual_block(x + SubpixelUpsampling(width, is_2d=False)(coarse))
    return keras.Model(
        [features, conditions],
        SubpixelUpsampling(len(_ANATOMY_POWERS) + 1 + len(_DIRECTIONS), is_2d=False, zero_init=True)(x),
    )
