"""Complete forecasts as TensorFlow graphs, for batches of prepared images (batch, slice, row, column)."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dani_tf.deformation.partial_volume import PartialVolumeModel, build_ageing_csf_matrix
from dani_tf.deformation.prior import build_network_prior
from dani_tf.deformation.solver import FORECAST_TOLERANCE, DeformationSolver, build_solver_grid, compute_padding
from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.models.velocity_net.network import VelocityFieldNetwork
from dani_tf.models.velocity_net.network_predictor import limit_displacement
from dani_tf.models.velocity_net.volume_curves import interpolate_log_change, tabulate_log_volumes
from dani_tf.ops.filters import compute_distance_transform, pad_edges
from dani_tf.ops.interpolation import compute_spline_coefficients, interpolate_field, warp_cubic
from dani_tf.ops.mask_index import MaskIndex
from dani_tf.ops.vector_fields import integrate_velocity
from dani_tf.progression.saturation import SaturatingVolumes
from data_tools.imaging.grid import Grid

# The support of the cubic spline beyond the mask.
_MARGIN_VOXELS = 2


class GraphRequest(NamedTuple):
    """A forecast for each image of a batch. All are (batch,). Ages are in years, and `diagnosis` indexes DIAGNOSES."""

    age: tf.Tensor
    diagnosis: tf.Tensor
    target_age: tf.Tensor
    rate_factor: tf.Tensor


def forecast_from_table(
    metadata: ModelMetadata,
    network: VelocityFieldNetwork,
    images: tf.Tensor,
    labels: tf.Tensor,
    velocities: tf.Tensor,
    request: GraphRequest,
) -> tf.Tensor:
    """The images of `RateTablePredictor`, by the rates of the model's typical head, saturated for each scan."""
    age, diagnosis, target_age, rate_factor = request
    grid = metadata.space.grid
    padding = compute_padding(grid.shape, grid.voxel_mm)
    padded_labels = tf.pad(labels, [(0, 0), *padding])
    solver = DeformationSolver(padded_labels, grid.voxel_mm)

    unsaturated = interpolate_log_change(tabulate_log_volumes(metadata), age, target_age, diagnosis)
    volumes = SaturatingVolumes(tf.cast(solver.label_volumes, tf.float64), tf.experimental.numpy)
    volumes.apply_log_changes(tf.cast(unsaturated * rate_factor[:, None], tf.float64))
    log_changes = tf.cast(volumes.log_changes, tf.float32)

    velocity_grid = grid.downsample_blocks(network.stride, network.field_shape)
    prior = build_network_prior(
        solver.integrator,
        velocities,
        network.rate_conditioning(age, diagnosis, age + 1),
        build_solver_grid(grid, solver.stride).get_transform_to(velocity_grid),
        is_longitudinal=metadata.has_follow_ups,
    )
    result = solver.solve_displacement(log_changes, FORECAST_TOLERANCE, prior)
    message = "The image cannot be made, as the deformation did not converge. Give a target_age nearer to age than:"
    tf.debugging.Assert(tf.reduce_all(result.converged), [message, tf.boolean_mask(target_age, ~result.converged)])
    csf_matrix = build_ageing_csf_matrix(grid.voxel_mm)
    model = PartialVolumeModel(pad_edges(images, padding), padded_labels, solver, csf_matrix)
    change = model.compute_intensity_change(result.image_displacement, log_changes)
    return images + _crop_padding(solver.index.scatter_to_volumes(change), padding)


def forecast_from_network(
    grid: Grid, network: VelocityFieldNetwork, images: tf.Tensor, velocities: tf.Tensor, request: GraphRequest
) -> tf.Tensor:
    """The images of `NetworkPredictor`: `images` on `grid`, warped along the flow of the network's `velocities`."""
    age, diagnosis, target_age, rate_factor = request
    integration_times = network.rate_conditioning(age, diagnosis, target_age) * rate_factor[:, None]
    coarse_displacement = integrate_velocity(network.combine_velocities(velocities, integration_times))
    padding = [(_MARGIN_VOXELS, _MARGIN_VOXELS)] * 3
    index = MaskIndex(tf.pad(images > 0, [(0, 0), *padding]))
    stride = np.array(network.stride, np.float32)[:, None]
    coordinates = (tf.cast(index.compute_coordinates() - _MARGIN_VOXELS, tf.float32) - (stride - 1) / 2) / stride
    displacement = stride * interpolate_field(coarse_displacement, coordinates, index.batch_index)
    lengths_mm = tf.norm(displacement * grid.voxel_mm.astype(np.float32)[:, None], axis=0)
    depths_mm = tf.pad(compute_distance_transform(images > 0, grid.voxel_mm), [(0, 0), *padding], constant_values=1)
    displacement = limit_displacement(displacement, lengths_mm, index.gather_points(depths_mm)) * index.validity

    padded_images = pad_edges(images, padding)
    coefficients = index.flatten_volumes(compute_spline_coefficients(padded_images))
    warped = tf.nn.relu(warp_cubic(coefficients, index.points, displacement)[0])
    change = tf.where(lengths_mm > 0, warped - index.gather_points(padded_images), 0.0)
    return images + _crop_padding(index.scatter_to_volumes(change), padding)


def _crop_padding(images: tf.Tensor, padding: list[tuple[int, int]]) -> tf.Tensor:
    return images[:, *(slice(before, -after) for before, after in padding)]
