"""The spatial distribution of change that a network predicts. The requested volume changes set its magnitude."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from dani_tf.deformation.label_fractions import build_indicator
from dani_tf.deformation.poisson_flow import PoissonFlowIntegrator
from dani_tf.ops.interpolation import interpolate_field
from dani_tf.ops.vector_fields import compute_divergence

# The labels that the prior is fitted to. `CsfModel` distributes the change of the cortical CSF.
_FITTED_LABELS = build_indicator("ventricle", "cortex", "grey", "white", "other")
# Ridge regularisation of the fit, as a divergence per year. It suppresses a network that predicts less change.
_RIDGE_DIVERGENCE = 2e-4


@dataclass(frozen=True, eq=False)
class DeformationPrior:
    """One year of predicted change on the solver grid. The solver multiplies it by a fitted integration time.

    Attributes:
        regression_weights: (batch, 256). Their dot product with the log volume changes is that time, in years.
        velocity: (3, point), if the solver is to start from its flow and add only the remainder.
        divergence: (point,), the deviation of the divergence from its label's mean.
    """

    regression_weights: tf.Tensor
    velocity: tf.Tensor | None = None
    divergence: tf.Tensor | float = 0.0

    def fit_integration_time(self, log_changes: tf.Tensor) -> tf.Tensor:
        """(batch,): the years for which the prior best matches `log_changes` (batch, 256), by least squares."""
        return tf.reduce_sum(self.regression_weights * log_changes, axis=1)


def build_network_prior(
    integrator: PoissonFlowIntegrator,
    velocities: tf.Tensor | np.ndarray,
    integration_times: tf.Tensor | np.ndarray,
    to_network: np.ndarray,
    *,
    is_longitudinal: bool,
) -> DeformationPrior:
    """The prior of a `VelocityFieldNetwork`. Its scale shrinks to 0 if its changes are unlike the requested ones.

    Args:
        integrator: That of the solver.
        velocities: (batch, velocity, 3, slice, row, column), the network's fields.
        integration_times: (batch, velocity + 1), the weight of each field for one year. The last column is unused.
        to_network: The affine from solver voxels to the voxels of `velocities`.
        is_longitudinal: Whether the network was trained on follow-ups. If not, only its divergence is informative.
    """
    index, labels = integrator.index, integrator.labels
    annual_velocity = tf.reduce_sum(velocities * integration_times[:, :-1, None, None, None, None], axis=1)
    affine = to_network.astype(np.float32)
    coordinates = tf.matmul(affine[:3, :3], tf.cast(index.compute_coordinates(), tf.float32)) + affine[:3, 3:]
    divergence = interpolate_field(compute_divergence(annual_velocity)[:, None], coordinates, index.batch_index)[0]
    if not is_longitudinal:
        energy = tf.reduce_sum(labels.sum_by_label(tf.square(divergence)) * _FITTED_LABELS, axis=1, keepdims=True)
        weights = tf.math.divide_no_nan(labels.sum_by_label(divergence) * _FITTED_LABELS, energy)
        return DeformationPrior(weights, divergence=integrator.subtract_label_means(divergence, _FITTED_LABELS))
    means = integrator.average_by_label(divergence)
    volumes = integrator.label_volumes * _FITTED_LABELS
    energy = tf.reduce_sum(volumes * (tf.square(means) + _RIDGE_DIVERGENCE**2), axis=1, keepdims=True)
    velocity = tf.matmul(
        np.linalg.inv(affine[:3, :3]), interpolate_field(annual_velocity, coordinates, index.batch_index)
    )
    return DeformationPrior(tf.math.divide_no_nan(volumes * means, energy), velocity=velocity)
