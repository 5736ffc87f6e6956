"""The truncated DCT basis."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dani_tf.morphometry.dct_basis import DctBasis


@given(st.tuples(st.sampled_from([1, 5]), st.integers(3, 9), st.integers(3, 9)), st.integers(0, 2))
def test_projection_is_the_adjoint_and_left_inverse_of_evaluation(shape, axis):
    basis = DctBasis(shape, tuple(max(size - 1, 1) for size in shape))
    rng = np.random.default_rng(0)
    coefficients, values = rng.normal(size=basis.counts), rng.normal(size=shape)
    expected = np.vdot(coefficients, basis.project_field(values, axis))
    assert np.vdot(basis.evaluate_field(coefficients, axis), values) == pytest.approx(expected, abs=1e-4)
    assert np.allclose(basis.project_field(basis.evaluate_field(coefficients)), coefficients, atol=1e-4)
