"""The segmenter's losses. Volumes are in voxels, and those of augmented pairs are (example, 2, structure)."""

import numpy as np
import tensorflow as tf

from data_tools.anatomy.label_schema import STRUCTURE_NAMES

# Smoothing terms: a structure with fewer voxels than these in a batch contributes little to the loss.
_DICE_SMOOTHING_VOXELS = 8.0
_VOLUME_SMOOTHING_VOXELS = 30.0
_VOLUME_WEIGHT = 0.35
_INTRACRANIAL_WEIGHT = 10.0
_CHANGE_WEIGHT = 0.6
# The changes of these structures are the most used, and the slowest for the network to learn.
_KEY_STRUCTURES = ("hippocampus", "lateral_ventricle", "cerebral_white_matter", "thalamus", "cortical_csf")
_CHANGE_WEIGHT_BY_STRUCTURE = np.where(np.isin(STRUCTURE_NAMES, _KEY_STRUCTURES), 4, 1).astype(np.float32)


def compute_segmenter_losses(logits: tf.Tensor, batch: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Return each weighted loss. The channels of `logits` are the structures, and then the right hemisphere."""
    structure_count = logits.shape[-1] - 1
    channels = tf.split(tf.reshape(logits, [-1, structure_count + 1]), [structure_count, 1], axis=1)
    structure_logits, right_logit = (tf.cast(values, tf.float32) for values in channels)
    targets = tf.reshape(batch["structure"], [-1])
    side = tf.reshape(batch["side"], [-1])
    posteriors = tf.nn.softmax(structure_logits)
    target_posteriors = tf.gather(posteriors, targets, batch_dims=1)
    overlap = tf.math.unsorted_segment_sum(target_posteriors, targets, structure_count)
    predicted_pairs, true_pairs = _compute_pair_volumes(posteriors, targets, batch["whole_head"].shape[0])
    predicted = tf.reduce_sum(predicted_pairs, [0, 1])
    true = tf.reduce_sum(true_pairs, [0, 1])
    return {
        "loss/cross_entropy": -tf.reduce_mean(tf.math.log(target_posteriors + 1e-12)),
        "loss/dice": compute_dice_loss(overlap, predicted, true),
        "loss/volume": _VOLUME_WEIGHT * compute_volume_loss(predicted, true),
        "loss/side": tf.reduce_mean(tf.abs(side) * tf.nn.softplus(-side * right_logit[:, 0])),
        "loss/skull": _INTRACRANIAL_WEIGHT * compute_intracranial_loss(predicted_pairs, batch["whole_head"]),
        "loss/change": _CHANGE_WEIGHT * compute_change_loss(predicted_pairs, true_pairs),
    }


def _compute_pair_volumes(posteriors: tf.Tensor, targets: tf.Tensor, example_count: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the pairs' predicted and true volumes, from `posteriors` (voxel, structure) and `targets` (voxel,)."""
    structure_count = posteriors.shape[-1]
    patch_count = 2 * example_count
    predicted = tf.reduce_sum(tf.reshape(posteriors, [example_count, 2, -1, structure_count]), axis=2)
    segment_ids = tf.repeat(tf.range(patch_count), targets.shape[0] // patch_count) * structure_count + targets
    true = tf.math.unsorted_segment_sum(tf.ones_like(targets, tf.float32), segment_ids, patch_count * structure_count)
    return predicted, tf.reshape(true, predicted.shape)


def compute_dice_loss(overlap: tf.Tensor, predicted: tf.Tensor, true: tf.Tensor) -> tf.Tensor:
    """Return 1 minus the soft Dice coefficient, averaged over the structures with equal weights."""
    return 1 - tf.reduce_mean((2 * overlap + _DICE_SMOOTHING_VOXELS) / (predicted + true + _DICE_SMOOTHING_VOXELS))


def compute_volume_loss(predicted: tf.Tensor, true: tf.Tensor) -> tf.Tensor:
    """Return the mean absolute relative volume error. The Dice loss alone overestimates small structures."""
    return tf.reduce_mean(tf.abs(predicted - true) / (true + _VOLUME_SMOOTHING_VOXELS))


def compute_change_loss(predicted_pairs: tf.Tensor, true_pairs: tf.Tensor) -> tf.Tensor:
    """Return the mean absolute error of each structure's change within a pair, relative to its volume.

    Without it, the network underestimates atrophy, and reports some where only the acquisition differs.
    """
    errors = predicted_pairs - true_pairs
    relative = tf.abs(errors[:, 1] - errors[:, 0]) / (tf.reduce_mean(true_pairs, axis=1) + _VOLUME_SMOOTHING_VOXELS)
    return tf.reduce_mean(_CHANGE_WEIGHT_BY_STRUCTURE[: relative.shape[-1]] * relative)


def compute_intracranial_loss(predicted_pairs: tf.Tensor, whole_head: tf.Tensor) -> tf.Tensor:
    """Return the difference of the intracranial fraction within the pairs whose patches both show the skull.

    Without it, the network puts the inner skull at a typical distance from the brain, so it shrinks with atrophy.
    """
    background = predicted_pairs[..., 0] / tf.reduce_sum(predicted_pairs, axis=2)
    return tf.reduce_mean(whole_head * tf.sqrt(tf.square(background[:, 0] - background[:, 1]) + 1e-6))
