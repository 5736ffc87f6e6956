"""Each loss against a reference implementation in NumPy, and for a finite, non-zero gradient."""

import math

import numpy as np
import pytest
import tensorflow as tf

from dani_tf.models.dani_net import losses as dani_net
from dani_tf.models.layers import adversarial_losses as adversarial
from dani_tf.models.velocity_net import losses as velocity_net

RNG = np.random.default_rng(0)
IMAGE = RNG.uniform(-1, 1, (3, 4, 5)).astype("f4")
SERIES = RNG.uniform(-1, 1, (3, 4, 4, 5)).astype("f4")
BIN_INDICES = np.int32([0, 2, 3])


def assert_loss(loss, initial_value, expected):
    variable = tf.Variable(initial_value)
    with tf.GradientTape() as tape:
        value = loss(variable)
    assert float(value) == pytest.approx(expected, rel=2e-4)
    gradient = tf.convert_to_tensor(tape.gradient(value, variable)).numpy()
    assert np.isfinite(gradient).all()
    assert np.abs(gradient).max() > 0


def compute_l2(a, b):
    return ((a - b) ** 2).mean()


def test_equation_1():
    blend = np.float32([[0, 0.25, 0.75, 0]] * 3)
    expected = np.mean([compute_l2(x, 0.25 * g[1] + 0.75 * g[2]) for x, g in zip(IMAGE, SERIES, strict=True)])
    assert_loss(lambda g: dani_net.compute_deformation_loss(IMAGE, g, blend), SERIES, expected)


def test_equations_2_and_3():
    def apply_sigmoid(logit):
        return 1 / (1 + math.exp(-logit))

    assert_loss(
        adversarial.generator_loss, [0.5, -2.0], -(math.log(apply_sigmoid(0.5)) + math.log(apply_sigmoid(-2))) / 2
    )
    assert_loss(
        lambda generated: adversarial.compute_discriminator_loss(tf.ones(1), generated),
        [0.5],
        -math.log(apply_sigmoid(1)) - math.log(1 - apply_sigmoid(0.5)),
    )


def test_equation_4():
    totals = []
    for g, a in zip(SERIES, BIN_INDICES, strict=True):
        differences = [g[a] - g[p] for p in range(a)] + [g[p] - g[a] for p in range(a + 1, 4)]
        totals.append(np.tanh(np.array(differences) / 0.05).sum() / (4 * 5 * 3))
    assert_loss(lambda g: dani_net.compute_sign_voxel_loss(g, BIN_INDICES), SERIES, np.mean(totals))


@pytest.mark.parametrize("weights", [[1, 1, 0], [0.5, 1.5, 0]], ids=["equation_5", "equation_8"])
def test_regional_loss(weights):
    regions = np.int32(np.arange(60).reshape(3, 4, 5) % 3 - 1)
    ratios = np.float32(RNG.uniform(0.8, 1.1, (3, 4, 3)))
    totals = []
    for g, a, region, ratio in zip(SERIES, BIN_INDICES, regions, ratios, strict=True):
        total = 0
        for i in (0, 1):
            sums = [((image[region == i] + 1) / 2).sum() + 0.1 for image in g]
            total += weights[i] * sum(
                (ratio[p, i] - sums[max(a, p)] / sums[min(a, p)]) ** 2 for p in range(4) if p != a
            )
        totals.append(total / (2 * 3))
    assert_loss(
        lambda g: dani_net.compute_regional_loss(g, BIN_INDICES, regions, ratios, np.float32([weights] * 3)),
        SERIES,
        np.mean(totals),
    )


def test_equation_7():
    membership = np.float32(RNG.dirichlet(np.ones(4), 3))
    expected = np.mean([sum(membership[n, i] * compute_l2(IMAGE[n], SERIES[n, i]) for i in range(4)) for n in range(3)])
    assert_loss(lambda g: dani_net.compute_fuzzy_deformation_loss(IMAGE, g, membership), SERIES, expected)


def test_equation_9():
    totals = [
        (compute_l2(x, g[:a].min(axis=0)) if a else 0) + (compute_l2(x, g[a + 1 :].max(axis=0)) if a < 3 else 0)
        for x, g, a in zip(IMAGE, SERIES, BIN_INDICES, strict=True)
    ]
    assert_loss(lambda g: dani_net.compute_min_max_voxel_loss(IMAGE, g, BIN_INDICES), SERIES, np.mean(totals) / 2)


def build_stretch_velocity(rate, size=12):
    """A velocity field with a uniform strain `rate` along the columns."""
    velocity = np.zeros((1, 3, size, size, size), "f4")
    velocity[0, 2] = rate * np.arange(size)
    return velocity


def test_smoothness_loss():
    # A gradient of 0.1 in five years is 0.2 in ten, at 11 of 12 voxels.
    assert_loss(
        lambda u: velocity_net.compute_smoothness_loss(u, tf.constant([5.0])),
        build_stretch_velocity(0.1),
        0.2**2 * 11 / 12,
    )


def test_hinge_voxel_loss_counts_brightening_forward_and_darkening_back():
    image, aged = np.zeros((2, 1, 1, 2), "f4"), np.float32([0.3, -0.1] * 2).reshape(2, 1, 1, 2)
    assert_loss(
        lambda x: velocity_net.compute_hinge_voxel_loss(image, x, tf.constant([5.0, -10.0])), aged, (0.6 + 0.1) / 4
    )


def test_volume_loss_follows_the_jacobian():
    regions = np.zeros((1, 12, 12, 12), "i4")
    regions[..., 4:8] = 1
    change, tolerance, weights = (np.float32([[0, 0.05, 9]]), np.float32([[1, 0.02, 1]]), np.float32([[0, 0.7, 1]]))
    expected = 0.7 * (math.hypot(1, (0.1 + 0.1**2 / 2 - 0.05) / 0.02) - 1)
    assert_loss(
        lambda u: velocity_net.compute_volume_loss(u, regions, change, tolerance, weights),
        build_stretch_velocity(0.1),
        expected,
    )


def test_follow_up_loss_is_the_residual_over_the_noise_variance():
    columns = np.arange(256, dtype="f4")
    image, later = (np.tile(np.sin((columns - shift) * np.pi / 8), (1, 1, 4, 1)) for shift in (0, 0.5))
    mask = np.zeros_like(image)
    mask[..., 16:-16] = 1
    velocity = np.zeros((1, 3, 1, 4, 256), "f4")
    velocity[0, 2] = 0.25

    gradient = np.stack([0 * image, 0 * image, np.gradient((image + later) / 2, axis=-1)], axis=1)

    def compute_robust_error(error):
        return (np.hypot(1, error / 0.1) - 1)[mask > 0].mean()

    variable = tf.Variable(velocity)
    with tf.GradientTape() as tape:
        half_shift_loss = velocity_net.compute_follow_up_loss(later - image, gradient, mask, variable)
    noise = np.exp(np.log((later - image)[mask > 0] ** 2 + 0.02**2).mean())
    assert float(half_shift_loss) == pytest.approx(compute_robust_error((later - image) / 2) * 0.1**2 / noise, rel=0.05)
    assert tape.gradient(half_shift_loss, variable).numpy()[0, 2].sum() < 0
    assert velocity_net.compute_follow_up_loss(later - image, gradient, mask, 2 * velocity) < 0.01
    assert velocity_net.compute_follow_up_loss(later - image + 0.3, gradient, mask, 2 * velocity) < 0.02


def test_collapse_penalty_is_higher_for_collinear_latents_than_for_the_prior():
    prior = RNG.uniform(-0.99, 0.99, (4, 200)).astype("f4")
    collinear = prior[:1] * np.float32([[1], [-1], [0.8], [-0.8]])
    prior_penalty, collinear_penalty = (
        float(dani_net.compute_collapse_penalty(np.arctanh(latents))) for latents in (prior, collinear)
    )
    assert collinear_penalty > 2 * prior_penalty
