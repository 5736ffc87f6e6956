"""The non-saturating GAN losses on logits (Goodfellow et al., 2014; Eq. 2 and 3 of Ravi et al.), as batch means."""

import tensorflow as tf


def compute_discriminator_loss(real_logits: tf.Tensor, generated_logits: tf.Tensor) -> tf.Tensor:
    """-log D(real) - log(1 - D(generated))."""
    return tf.reduce_mean(tf.nn.softplus(-real_logits)) + tf.reduce_mean(tf.nn.softplus(generated_logits))


def generator_loss(generated_logits: tf.Tensor) -> tf.Tensor:
    """-log D(generated)."""
    return tf.reduce_mean(tf.nn.softplus(-generated_logits))


def compute_energy_loss(real: tf.Tensor, generated: tf.Tensor) -> tf.Tensor:
    """The energy distance up to a constant, 2 E|real - generated| - E|generated - generated'|, over 8x8 patches.

    It is minimal when the slices (batch, row, column) have the same distribution. It therefore penalises mode
    collapse, which a discriminator that sees one slice at a time can miss.
    """
    count = generated.shape[0]
    patches = tf.nn.space_to_depth(tf.concat([generated, real], 0)[..., None], 8)
    patches = tf.transpose(tf.reshape(patches, [2 * count, -1, 64]), [1, 0, 2])
    squared_norms = tf.reduce_sum(tf.square(patches), -1)
    products = tf.matmul(patches[:, :count], patches, transpose_b=True)
    squared_distances = squared_norms[:, :count, None] + squared_norms[:, None] - 2 * products
    within, between = tf.split(tf.reduce_mean(tf.sqrt(tf.nn.relu(squared_distances) / 64 + 1e-5), 0), 2, axis=1)
    return 2 * tf.reduce_mean(between) - tf.reduce_sum(within * (1 - tf.eye(count))) / max(count * (count - 1), 1)
