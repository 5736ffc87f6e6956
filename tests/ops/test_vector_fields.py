import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from dani_tf.ops.vector_fields import integrate_velocity


@given(st.integers(0, 2**16))
def test_an_integrated_velocity_is_diffeomorphic_where_one_euler_step_may_fold(seed):
    velocity = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(3, 1, 40, 40)), (0, 0, 3, 3))
    velocity[0] = 0
    velocity *= 1.5 / np.abs(np.gradient(velocity[1:, 0], axis=(1, 2))).max()
    displacement = np.moveaxis(integrate_velocity(tf.constant(velocity[None], tf.float32))[0, 1:, 0].numpy(), 0, -1)
    assert np.linalg.det(np.eye(2) + np.stack(np.gradient(displacement, axis=(0, 1)), -1)).min() > 0
    assert np.abs(displacement).max() > 1
