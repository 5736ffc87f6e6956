import numpy as np
import pytest
import tensorflow as tf

from dani_tf.ops.filters import apply_separable_matrices, average_blocks


@pytest.mark.parametrize("static_shape", [(2, 4, 5, 6), (None, 4, 5, 6), (None,) * 4])
def test_the_separable_product_takes_static_and_dynamic_shapes(static_shape):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((2, 4, 5, 6), np.float32)
    matrices = [rng.standard_normal(shape) for shape in ((3, 4), (7, 5), (2, 6))]
    signature = [tf.TensorSpec(static_shape)]
    multiply = tf.function(lambda volumes: apply_separable_matrices(volumes, matrices), signature, autograph=False)
    np.testing.assert_allclose(multiply(values), np.einsum("nijk,ai,bj,ck->nabc", values, *matrices), atol=1e-4)


def test_block_averaging_gives_means_and_derivatives_per_block():
    ramp = tf.constant(np.tensordot([1.0, 2, 3], np.indices((8, 8, 12)), 1)[None], tf.float32)
    np.testing.assert_allclose(average_blocks(ramp, (2, 1, 3))[0, 0, 0, :2], [3.5, 12.5], rtol=1e-5)
    gradient = [average_blocks(ramp, (2, 1, 3), derivative_axis=axis)[0, 1, 4, 1] for axis in range(3)]
    np.testing.assert_allclose(gradient, [2, 2, 9], rtol=1e-4)
