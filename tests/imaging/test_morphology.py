"""The shift-based morphology, against SciPy's."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from data_tools.imaging.morphology import compute_bounded_distance, dilate_mask, fill_holes

SEEDS = st.integers(0, 2**32 - 1)


def draw_mask(seed, fraction):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(1, 20, 3)) < fraction
    mask.flat[0] = True
    return mask


@given(SEEDS, st.integers(1, 4))
def test_dilation_equals_scipys(seed, radius):
    mask = draw_mask(seed, 0.01)
    np.testing.assert_array_equal(dilate_mask(mask, radius), ndimage.binary_dilation(mask, iterations=radius))


@given(SEEDS)
def test_hole_filling_equals_scipys(seed):
    mask = draw_mask(seed, 0.7)
    np.testing.assert_array_equal(fill_holes(mask), ndimage.binary_fill_holes(mask))


@given(SEEDS, st.lists(st.floats(0.7, 6), min_size=3, max_size=3))
def test_the_distance_is_euclidean_up_to_its_bound(seed, voxel_mm):
    mask = draw_mask(seed, 0.003)
    expected = np.minimum(ndimage.distance_transform_edt(~mask, voxel_mm), 12)
    np.testing.assert_allclose(compute_bounded_distance(mask, np.array(voxel_mm), 12), expected, atol=0.05)
