"""The losses of Ravi et al., each a mean over the batch.

`image` x is (batch, row, column) in [-1, 1]. `series` g is (batch, age bin, row, column). `bin_index` is each
example's age bin a. L2 is the mean squared difference.
"""

import tensorflow as tf

# Added to each regional sum.
EPSILON = 0.1
_SIGN_SCALE = 0.05
# Below this argument, the gradient of tanh is still large.
_SATURATION_THRESHOLD = 1.0
# The variance of the prior, which is uniform on [-1, 1].
_PRIOR_VARIANCE = 1 / 3
# Chosen on validation slices of real brains.
_SATURATION_WEIGHT = 10.0
_ORTHOGONALITY_WEIGHT = 30.0


def _compute_l2(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.square(first - second), axis=(-2, -1))


def _compare_bins(series: tf.Tensor, bin_index: tf.Tensor) -> tf.Tensor:
    """(batch, bin): -1 for the bins before a, 0 for a, and 1 for those after."""
    return tf.cast(tf.sign(tf.range(series.shape[1]) - bin_index[:, None]), tf.float32)


def compute_deformation_loss(image: tf.Tensor, series: tf.Tensor, blend_weights: tf.Tensor) -> tf.Tensor:
    """Eq. 1: L2(x, alpha g_a + (1 - alpha) g_a+1). `blend_weights` (batch, bin) holds those two weights."""
    return tf.reduce_mean(_compute_l2(image, tf.reduce_sum(series * blend_weights[:, :, None, None], axis=1)))


def compute_fuzzy_deformation_loss(image: tf.Tensor, series: tf.Tensor, membership: tf.Tensor) -> tf.Tensor:
    """Eq. 7: sum_i mu_i L2(x, g_i). `membership` (batch, bin) sums to 1 over the bins."""
    return tf.reduce_mean(tf.reduce_sum(membership * _compute_l2(image[:, None], series), axis=1))


def compute_sign_voxel_loss(series: tf.Tensor, bin_index: tf.Tensor) -> tf.Tensor:
    """Eq. 4: [sum_p<a sgn(g_a - g_p) + sum_p>a sgn(g_p - g_a)] / (MN (A - 1)), with sgn(d) = tanh(d / 0.05)."""
    signs = tf.tanh((series - tf.gather(series, bin_index, batch_dims=1)[:, None]) / _SIGN_SCALE)
    bin_losses = tf.reduce_mean(signs, axis=(2, 3)) * _compare_bins(series, bin_index)
    return tf.reduce_mean(tf.reduce_sum(bin_losses, axis=1)) / (series.shape[1] - 1)


def compute_min_max_voxel_loss(image: tf.Tensor, series: tf.Tensor, bin_index: tf.Tensor) -> tf.Tensor:
    """Eq. 9: [L2(x, min(g_1..g_a-1)) + L2(x, max(g_a+1..g_A))] / 2. A term without bins is 0."""
    order = _compare_bins(series, bin_index)
    terms = []
    for sign in (-1.0, 1.0):
        bin_mask = tf.cast(order == sign, tf.float32)
        # Images are in [-1, 1], so a bin that is lowered by 4 is never the maximum.
        extremum = sign * tf.reduce_max(sign * series - 4 * (1 - bin_mask[:, :, None, None]), axis=1)
        terms.append(_compute_l2(image, extremum) * tf.reduce_max(bin_mask, axis=1))
    return tf.reduce_mean(terms[0] + terms[1]) / 2


def compute_regional_loss(
    series: tf.Tensor, bin_index: tf.Tensor, regions: tf.Tensor, ratios: tf.Tensor, region_weights: tf.Tensor
) -> tf.Tensor:
    """Eq. 5 and 8: sum_i sum_p w_i (ratio_ip - (S_later + eps) / (S_earlier + eps))^2 / (R (A - 1)).

    S sums (g + 1) / 2 over region i, for bins p and a. `regions` (batch, row, column) holds region indices, with -1
    for none. `ratios` (batch, bin, region) is the regressors' later-to-earlier ratio. `region_weights` (batch, region)
    is 1 in Eq. 5, the square root of the area in Eq. 8, and 0 for an absent region.
    """
    masks = tf.one_hot(regions, ratios.shape[-1])
    sums = tf.einsum("bayx,byxr->bar", (series + 1) / 2, masks) + EPSILON
    order = _compare_bins(series, bin_index)[:, :, None]
    relative_sums = sums / tf.gather(sums, bin_index, batch_dims=1)[:, None]
    errors = tf.square(ratios - tf.where(order > 0, relative_sums, 1 / relative_sums)) * tf.abs(order)
    region_count = tf.maximum(tf.reduce_sum(tf.sign(region_weights), axis=1), 1)
    total = tf.reduce_sum(errors * region_weights[:, None], axis=(1, 2))
    return tf.reduce_mean(total / region_count) / (series.shape[1] - 1)


def compute_collapse_penalty(preactivation: tf.Tensor) -> tf.Tensor:
    """10 mean max(0, |h| - 1)^2 + 30 mean_ij (z_i . z_j / 200 - [i = j] / 3)^2, for z = tanh(h) and examples i, j.

    It is not in the paper. While G learns the mean slice, Adam saturates every z at -1 or 1, or makes all z collinear.
    D_z does not prevent that collapse, after which the model ignores its input. The second term matches the batch's
    Gram matrix to that of samples of the prior, which are orthogonal and of equal norm.
    """
    saturation = tf.reduce_mean(tf.square(tf.nn.relu(tf.abs(preactivation) - _SATURATION_THRESHOLD)))
    latent = tf.tanh(preactivation)
    gram_matrix = tf.matmul(latent, latent, transpose_b=True) / latent.shape[1]
    gram_error = tf.reduce_mean(tf.square(gram_matrix - _PRIOR_VARIANCE * tf.eye(tf.shape(latent)[0])))
    return _SATURATION_WEIGHT * saturation + _ORTHOGONALITY_WEIGHT * gram_error
