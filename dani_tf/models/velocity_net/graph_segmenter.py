"""The bundled segmenter as part of a graph, so that a SavedModel can label the prepared scans that it is given."""

import zlib

import numpy as np
import tensorflow as tf

from dani_tf.assets import SEGMENTER
from dani_tf.models.segmenter.inputs import build_working_grid, sample_atlas_prior, scale_network_input
from dani_tf.models.segmenter.network import CHANNEL_COUNT, build_segmenter
from dani_tf.ops.filters import apply_separable_matrices, compute_distance_transform
from dani_tf.ops.interpolation import interpolate_trilinear
from dani_tf.training.export import restore_weights
from data_tools.anatomy.csf import EXTRACEREBRAL_STRUCTURES, HULL_RADIUS_MM, OUTER_CSF, SULCAL_CSF
from data_tools.anatomy.label_schema import STRUCTURE_LABELS, build_label_lookup
from data_tools.imaging.grid import Grid
from data_tools.imaging.resampling import build_resampling_matrices

# The atlas prior is quantised to integers from 0 to this value.
_PRIOR_SCALE = 127


class GraphSegmenter:
    """Labels prepared images (batch, slice, row, column) on `grid`, which lies in template space.

    A prepared image has no bias field, so one pass is enough. The weights become constants of the graph.
    """

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._working_grid = build_working_grid(grid)
        self._network = build_segmenter()
        restore_weights(SEGMENTER, self._network.weights)
        self._weights = [variable.numpy() for variable in self._network.weights]

    def __call__(self, images: tf.Tensor) -> tf.Tensor:
        """uint8 labels of the shape of `images`, with 0 where the image is 0."""
        shape = self._working_grid.shape
        resampled = apply_separable_matrices(images, build_resampling_matrices(self._grid, self._working_grid))
        prior = tf.repeat(self._embed_prior()[None], tf.shape(images)[0], axis=0)
        logits, _ = self._network.stateless_call(self._weights, [], [_scale_input(resampled), prior])
        structure_logits, side_logits = tf.split(tf.reshape(logits, [-1, CHANNEL_COUNT]), [CHANNEL_COUNT - 1, 1], 1)
        posteriors = tf.nn.softmax(structure_logits)
        depth_mm = self._compute_hull_depth_mm(tf.reshape(_decode_labels(posteriors, side_logits[:, 0]), [-1, *shape]))
        channels = tf.concat([posteriors, side_logits, tf.reshape(depth_mm, [-1, 1])], axis=1)
        channels = tf.reshape(channels, [-1, *shape, CHANNEL_COUNT + 1])

        brain_indices = tf.where(images > 0)
        affine = self._grid.get_transform_to(self._working_grid).astype(np.float32)
        coordinates = tf.transpose(tf.cast(brain_indices[:, 1:], tf.float32) * np.diag(affine)[:3] + affine[:3, 3])
        samples = interpolate_trilinear(channels, coordinates, tf.cast(brain_indices[:, 0], tf.int32))
        labels = tf.maximum(_decode_labels(samples[:, :-2], samples[:, -2]), OUTER_CSF)
        labels = tf.where((labels == OUTER_CSF) & (samples[:, -1] > 0), SULCAL_CSF, labels)
        volumes = tf.scatter_nd(brain_indices, labels, tf.shape(images, tf.int64))
        return tf.cast(tf.ensure_shape(volumes, images.shape), tf.uint8)

    def _embed_prior(self) -> tf.Tensor:
        """The atlas prior on the working grid. It is mostly zeros, so the graph stores it compressed."""
        quantised = np.rint(sample_atlas_prior(self._working_grid) * _PRIOR_SCALE).astype(np.int8)
        decoded = tf.io.decode_raw(tf.io.decode_compressed(zlib.compress(quantised.tobytes()), "ZLIB"), tf.int8)
        return tf.reshape(tf.cast(decoded, tf.float32) / _PRIOR_SCALE, quantised.shape)

    def _compute_hull_depth_mm(self, labels: tf.Tensor) -> tf.Tensor:
        """`compute_hull_depth_mm` for tensors: positive inside the morphological closing of the cerebrum."""
        is_extracerebral = tf.gather(build_label_lookup(*EXTRACEREBRAL_STRUCTURES), labels)
        voxel_mm = self._working_grid.voxel_mm
        is_dilated = compute_distance_transform(is_extracerebral, voxel_mm) <= HULL_RADIUS_MM
        return compute_distance_transform(is_dilated, voxel_mm) - HULL_RADIUS_MM


def _scale_input(images: tf.Tensor) -> tf.Tensor:
    """`scale_network_input` for tensors. It is a clipped linear function, so four values define it."""
    minimum, at_zero, at_one, maximum = scale_network_input(np.array([-np.inf, 0, 1, np.inf], np.float32))[:, 0]
    return tf.clip_by_value(at_zero + (at_one - at_zero) * images[..., None], minimum, maximum)


def _decode_labels(posteriors: tf.Tensor, side_logits: tf.Tensor) -> tf.Tensor:
    """(n,): the label of the most probable of `posteriors` (n, structure), on the right if `side_logits` > 0."""
    structures = tf.argmax(posteriors, axis=1, output_type=tf.int32)
    return tf.gather(STRUCTURE_LABELS.ravel().astype(np.int32), 2 * structures + tf.cast(side_logits > 0, tf.int32))
