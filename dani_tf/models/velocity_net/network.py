"""The generator of the `fast` preset: a U-Net predicts a basis of stationary velocity fields from the image.

The velocity of a forecast, for unit time, is the sum of those yearly fields, each multiplied by an integration time
that depends on the two ages and the diagnosis.
"""

import math

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from dani_tf.models.layers.convolution import Convolution3D
from dani_tf.models.layers.unet import apply_unet, build_convolution
from dani_tf.models.velocity_net.augmentation import augment_batch
from dani_tf.ops.filters import average_blocks, smooth_image
from dani_tf.ops.vector_fields import compute_directional_derivative
from dani_tf.training.input_pipeline import Batch
from data_tools.anatomy.label_schema import OUTPUT_LABELS
from data_tools.cohort.cohort import DIAGNOSES
from data_tools.imaging.grid import Grid

VELOCITY_COUNT = 3
# The speed, in field voxels a year, of a U-Net output of 1.
_VELOCITY_SCALE = 0.02
# Relative to white matter.
_CSF_INTENSITY = 0.3
# With spatial consistency, the Gaussian sigma of the velocities in field voxels.
_SIGMA_VOXELS_2D = 1.2
_SIGMA_VOXELS_3D = 0.6
# Each of these labels is one region of the regional loss.
LOSS_LABELS = np.append(0, OUTPUT_LABELS)
_REGION_BY_LABEL = np.searchsorted(LOSS_LABELS, np.arange(256)).astype(np.int32)
# The midpoint and the width in years of a logistic curve of age, and its amplitude for each diagnosis.
LogisticParameters = tuple[float, float, tuple[float, ...]]


def compute_field_stride(grid: Grid) -> tuple[int, ...]:
    """Prepared voxels per field voxel on each axis, for about 64 field voxels across a volume or 128 across a slice."""
    extent_mm = max(n * mm for n, mm in zip(grid.shape, grid.voxel_mm, strict=True) if n > 1)
    field_mm = extent_mm / (128 if grid.shape[0] == 1 else 64)
    return tuple(max(1, round(field_mm / mm)) if n > 1 else 1 for n, mm in zip(grid.shape, grid.voxel_mm, strict=True))


class RateConditioning(keras.Layer):
    """The rate of each velocity field: exp(a quadratic in age + a term for the diagnosis).

    The rates are constant outside `age_range`. `ventricle_curve` is the typical log volume of the ventricles by age.
    """

    _GAIN = 4.0  # These few weights need larger updates than a convolution's.
    _NODE_COUNT = 8  # Of the midpoint rule that integrates each rate over age.

    def __init__(self, age_range: tuple[float, float], ventricle_curve: LogisticParameters) -> None:
        super().__init__(dtype="float32")
        self.age_range = age_range
        self.ventricle_curve = ventricle_curve
        initial_weights = np.outer([1, 0], np.linspace(0, 0.8, VELOCITY_COUNT)) / self._GAIN
        self.age_weights = self.add_weight((2, VELOCITY_COUNT), keras.initializers.Constant(initial_weights))
        self.diagnosis_weights = self.add_weight((len(DIAGNOSES), VELOCITY_COUNT), "zeros")

    def call(self, age: tf.Tensor, diagnosis: tf.Tensor, target_age: tf.Tensor) -> tf.Tensor:
        """(batch, velocity + 1): each field's integration time in years, then the ventricles' log volume change."""
        years = (target_age - age)[:, None]
        ages = age[:, None] + years * (np.arange(self._NODE_COUNT, dtype=np.float32) + 0.5) / self._NODE_COUNT
        t = (tf.clip_by_value(ages, *self.age_range) - sum(self.age_range) / 2) / 25
        diagnosis_terms = tf.one_hot(diagnosis, len(DIAGNOSES)) @ self.diagnosis_weights.value
        log_rates = tf.stack([t, t * t], -1) @ self.age_weights.value + diagnosis_terms[:, None]
        midpoint, width, amplitudes = self.ventricle_curve
        log_change = tf.sigmoid((target_age - midpoint) / width) - tf.sigmoid((age - midpoint) / width)
        log_change *= tf.gather(tf.constant(amplitudes, tf.float32), diagnosis)
        return tf.concat([years * tf.reduce_mean(tf.exp(self._GAIN * log_rates), axis=1), log_change[:, None]], 1)


class VelocityFieldNetwork(keras.Layer):
    """In the paper's terms, E is the U-Net's encoder, and G is its decoder with the `RateConditioning`.

    Fields have `field_shape`: the prepared grid downsampled by `stride`, and padded to suit the U-Net's levels.
    """

    def __init__(
        self, grid: Grid, age_range: tuple[float, float], ventricle_curve: LogisticParameters, *, width: int, sp: bool
    ) -> None:
        super().__init__(dtype="float32")
        self.is_2d = is_2d = grid.shape[0] == 1
        self.stride = compute_field_stride(grid)
        self.sigma_voxels = (_SIGMA_VOXELS_2D if is_2d else _SIGMA_VOXELS_3D) if sp else 0
        widths = [2 * width, 3 * width, 4 * width][: 3 if is_2d else 2]
        multiple = 2 ** len(widths)
        self.field_shape = tuple(
            1 if n == 1 else -(-n // (s * multiple)) * multiple for n, s in zip(grid.shape, self.stride, strict=True)
        )
        self.padded_shape = tuple(n * s for n, s in zip(self.field_shape, self.stride, strict=True))

        image = keras.Input((*self.padded_shape, 1))
        coordinates = keras.Input((*self.field_shape, 4))
        kernel_size = [1 if n == 1 else s if s > 1 else 3 for n, s in zip(self.field_shape, self.stride, strict=True)]
        stem = Convolution3D(width, kernel_size, self.stride, kernel_initializer="he_normal")(image)
        features = apply_unet(layers.ReLU()(stem + Convolution3D(width, 1)(coordinates)), widths, is_2d=is_2d)
        output_layer = build_convolution(3 * VELOCITY_COUNT, is_2d=is_2d, zero_init=True, relu=False)
        self.unet = keras.Model([image, coordinates], output_layer(features))
        self.rate_conditioning = RateConditioning(age_range, ventricle_curve)
        self.built = True

    def predict_velocities(self, image: tf.Tensor) -> tf.Tensor:
        """The fields (batch, velocity, 3, slice, row, column) of prepared images, in field voxels a year."""
        mask = tf.sign(image)
        coverage = self._downsample_image(mask)
        axes = (np.linspace(-1.5, 1.5, n, dtype=np.float32) * (n > 1) for n in self.field_shape)
        coordinates = tf.stack([coverage, *(axis * coverage for axis in tf.meshgrid(*axes, indexing="ij"))], -1)
        centred_image = _pad_to_shape(3 * image - 2 * mask, self.padded_shape)
        outputs = tf.cast(self.unet([centred_image[..., None], coordinates]), tf.float32)
        outputs = tf.transpose(tf.reshape(outputs, [-1, math.prod(self.field_shape), 3 * VELOCITY_COUNT]), [0, 2, 1])
        outputs = tf.reshape(outputs, [-1, VELOCITY_COUNT, 3, *self.field_shape])
        # The window is 0 at the boundary of the mask, so the skull is not displaced.
        component_mask = np.asarray([n > 1 for n in self.field_shape], np.float32)[:, None, None, None]
        window = tf.nn.relu(2 * coverage - 1)[:, None, None] * (_VELOCITY_SCALE * component_mask)
        return (smooth_image(outputs, self.sigma_voxels) if self.sigma_voxels else outputs) * window

    def combine_velocities(self, velocities: tf.Tensor, integration_times: tf.Tensor) -> tf.Tensor:
        """The velocity (batch, 3, slice, row, column) for unit time, given the output of `rate_conditioning`.

        The wall of a ventricle with a constant relative growth rate accelerates, which a stationary field cannot
        express. The times are therefore lengthened forward and shortened backward. Otherwise a forecast and its
        reverse would overshoot by 10%.
        """
        times = integration_times[:, :-1] * (1 + tf.tanh(0.4 * integration_times[:, -1:]) / 2)
        basis = tf.reshape(velocities, [-1, VELOCITY_COUNT, 3 * math.prod(self.field_shape)])
        return tf.reshape(times[:, None] @ basis, [-1, 3, *self.field_shape])

    def call(self, batch: Batch) -> Batch:
        """The inputs of the losses and of D_b, on the grid of the fields."""
        volumes = augment_batch(batch, self.stride)
        velocities = self.predict_velocities(volumes["image"])
        image = self._downsample_image(volumes["image"])
        times = self.rate_conditioning(batch["age"], batch["diagnosis"], batch["target_age"])
        velocity = self.combine_velocities(velocities, times)
        # A first-order warp, because a discriminator would learn to detect the blur of interpolation.
        aged = image - compute_directional_derivative(velocity, image)
        slice_indices = np.unique(np.linspace(0, self.field_shape[0] - 1, 8)[1:-1].round()).astype(np.int32)
        tensors = {
            "image": image,
            "aged": aged,
            "velocity": velocity,
            "years": batch["target_age"] - batch["age"],
            "regions": _pad_to_shape(tf.gather(_REGION_BY_LABEL, volumes["labels"]), self.field_shape),
        }
        for name, images, age in (("real", image, batch["age"]), ("generated", aged, batch["target_age"])):
            tensors[name] = tf.reshape(tf.gather(images, slice_indices, axis=1), [-1, *self.field_shape[1:]])
            condition = tf.concat([(age[:, None] - 60) / 20, tf.one_hot(batch["diagnosis"], len(DIAGNOSES))], 1)
            tensors[f"{name}_condition"] = tf.repeat(condition, len(slice_indices), axis=0)
        if "follow_up" in batch:
            times = self.rate_conditioning(batch["age"], batch["diagnosis"], batch["follow_up_age"])
            tensors |= self._compare_visits(volumes["image"], volumes["follow_up"])
            tensors["pair_velocity"] = self.combine_velocities(velocities, times)
        return tensors

    def _downsample_image(self, values: tf.Tensor, derivative_axis: int | None = None) -> tf.Tensor:
        return average_blocks(_pad_to_shape(values, self.padded_shape), self.stride, derivative_axis=derivative_axis)

    def _compare_visits(self, image: tf.Tensor, follow_up: tf.Tensor) -> Batch:
        """The inputs of the follow-up loss. The visits' masks differ, so a voxel outside either is CSF in both."""
        mask = tf.sign(image * follow_up)
        difference = (follow_up - image) * mask
        mean = ((follow_up + image) / 2 - _CSF_INTENSITY) * mask
        if self.is_2d:
            difference, mean = (smooth_image(values, 0.8) for values in (difference, mean))
        return {
            "pair_difference": self._downsample_image(difference),
            "pair_gradient": tf.stack([self._downsample_image(mean, axis) for axis in range(3)], axis=1),
            "pair_mask": tf.cast(self._downsample_image(mask) > 0.7, tf.float32),
        }


def _pad_to_shape(values: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
    """Append zeros to each axis after the batch axis."""
    return tf.pad(values, [(0, 0), *((0, n - m) for n, m in zip(shape, values.shape[1:], strict=True))])
