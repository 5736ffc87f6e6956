"""Differential operators on vector fields, and the integration of stationary velocity fields.

Fields are (batch, 3, slice, row, column) and in voxels, unless a function says otherwise.
"""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from dani_tf.ops.filters import apply_axis_matrix, compute_derivative, list_nonsingleton_axes
from dani_tf.ops.interpolation import interpolate_field


def compute_directional_derivative(vectors: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """u . grad f, for the field u = `vectors` and the scalar f = `values` (batch, slice, row, column)."""
    components = tf.unstack(vectors, axis=-4)
    return tf.add_n([components[axis] * compute_derivative(values, axis) for axis in list_nonsingleton_axes(values)])


def compute_divergence(vectors: tf.Tensor) -> tf.Tensor:
    """(batch, slice, row, column): div u, by five-point central differences."""
    components = tf.unstack(vectors, axis=-4)
    return tf.add_n([compute_derivative(components[axis], axis) for axis in list_nonsingleton_axes(vectors)])


def compute_membrane_energy(vectors: tf.Tensor) -> tf.Tensor:
    """The diffusion regulariser: the mean over voxels of |grad u|^2, by forward differences."""
    mean_squares = []
    for axis in list_nonsingleton_axes(vectors):
        identity = np.eye(vectors.shape[axis - 3])
        differences = apply_axis_matrix(vectors, np.diff(identity, axis=0, append=identity[-1:]), axis)
        mean_squares.append(tf.reduce_mean(tf.square(differences)))
    return 3 * tf.add_n(mean_squares)


def approximate_volume_change(velocity: tf.Tensor) -> tf.Tensor:
    """det J - 1 of the unit-time flow of u = `velocity`, to second order: D + (D^2 + u . grad D) / 2, D = div u."""
    divergence = compute_divergence(velocity)
    return divergence + (tf.square(divergence) + compute_directional_derivative(velocity, divergence)) / 2


def compute_jacobian_determinant(displacement: tf.Tensor, neighbours: tf.Tensor) -> tf.Tensor:
    """(n,): det(I + grad u) by central differences, for u = `displacement` (3, point) at the points of a `MaskIndex`.

    `neighbours` (previous or next, axis, n) are those of the points to evaluate. The result is the source volume over
    the output volume, and is 0 or less where the field folds.
    """
    (a, b, c), (d, e, f), (g, h, i) = (
        tf.unstack((tf.gather(component, neighbours[1]) - tf.gather(component, neighbours[0])) / 2, 3)
        for component in tf.unstack(displacement, 3)
    )
    a, e, i = a + 1, e + 1, i + 1
    return a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)


def _square_dense_displacement(displacement: tf.Tensor) -> tf.Tensor:
    """u(x) + u(x + u(x)): the composition of a transform with itself, by trilinear interpolation."""
    shape = displacement.shape[2:]
    grid = tf.stack(tf.meshgrid(*(tf.range(size, dtype=tf.float32) for size in shape), indexing="ij"))
    coordinates = tf.reshape(tf.transpose(grid + displacement, [1, 0, 2, 3, 4]), [3, -1])
    batch_index = tf.repeat(tf.range(tf.shape(displacement)[0]), math.prod(shape))
    at_sources = tf.reshape(interpolate_field(displacement, coordinates, batch_index), [3, -1, *shape])
    return displacement + tf.transpose(at_sources, [1, 0, 2, 3, 4])


def integrate_velocity(
    velocity: tf.Tensor, step_count: int = 4, square: Callable[[tf.Tensor], tf.Tensor] = _square_dense_displacement
) -> tf.Tensor:
    """The displacement of exp(-v), which warps an image along the stationary `velocity` v for unit time.

    The method is scaling and squaring (Arsigny et al. 2006, "A log-Euclidean framework for statistics on
    diffeomorphisms"). The result is diffeomorphic as long as v / 2^`step_count` does not fold.

    Args:
        velocity: In voxels per unit time. The result has its shape.
        step_count: The number of squarings.
        square: Composes a displacement with itself. The default is for dense fields, and replicates their edge.
    """
    initial = -velocity / 2**step_count
    return tf.while_loop(lambda _: True, lambda field: [square(field)], [initial], maximum_iterations=step_count)[0]
