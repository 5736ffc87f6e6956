import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from dani_tf.ops.interpolation import (
    compute_spline_coefficients,
    interpolate_trilinear,
    splat_trilinear,
    upsample_trilinear,
    warp_cubic,
    warp_nearest,
    warp_trilinear,
)
from dani_tf.ops.mask_index import MaskIndex
from data_tools.imaging.resampling import build_trilinear_matrix

SEEDS = st.integers(0, 2**16)
MASK = np.pad(np.ones((2, 4, 5, 6), bool), [(0, 0), (3, 3), (3, 3), (3, 3)])


@pytest.fixture(scope="module")
def index():
    return MaskIndex(MASK)


def generate_volumes_and_displacement(seed, index):
    rng = np.random.default_rng(seed)
    displacement = np.float32(rng.uniform(-1, 1, (3, int(index.padded_count)))) * index.validity.numpy()
    return np.float32(rng.normal(size=MASK.shape)), displacement


@given(SEEDS, st.sampled_from([(5, 6, 7), (1, 6, 7)]))
def test_trilinear_interpolation_equals_scipys(seed, shape):
    rng = np.random.default_rng(seed)
    values, coordinates = np.float32(rng.normal(size=shape)), np.float32(rng.uniform(-1, 8, (3, 30)))
    expected = ndimage.map_coordinates(values, coordinates, order=1, mode="nearest")
    np.testing.assert_allclose(build_trilinear_matrix(coordinates, shape) @ values.ravel(), expected, atol=1e-5)
    batch = tf.constant(np.stack([-values, values])[..., None])
    np.testing.assert_allclose(
        interpolate_trilinear(batch, coordinates, np.ones(30, np.int32))[:, 0], expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("warp", "order", "tolerance"), [(warp_nearest, 0, 0), (warp_trilinear, 1, 1e-5), (warp_cubic, 3, 1e-4)]
)
@given(seed=SEEDS)
def test_warping_equals_scipys(index, warp, order, tolerance, seed):
    volumes, displacement = generate_volumes_and_displacement(seed, index)
    batch_index, *coordinates = np.nonzero(MASK)
    sources = np.vstack([batch_index, coordinates + displacement[:, : MASK.sum()]])
    coefficients = compute_spline_coefficients(tf.constant(volumes)) if order == 3 else volumes
    warped = warp(index.flatten_volumes(coefficients), index.points, displacement)[0, : MASK.sum()]
    expected = ndimage.map_coordinates(volumes, sources, order=order, mode="mirror")
    np.testing.assert_allclose(warped, expected, atol=tolerance)


def test_splatting_is_the_adjoint_of_trilinear_warping(index):
    volumes, displacement = generate_volumes_and_displacement(0, index)
    source, target = (index.gather_points(values) * index.validity for values in (volumes, volumes[::-1]))
    warped = warp_trilinear(index.scatter_to_flat(source), index.points, displacement)[0]
    assert np.dot(splat_trilinear(target, index, displacement), source) == pytest.approx(
        np.dot(warped, target), abs=1e-4
    )


@given(SEEDS, st.tuples(*[st.integers(1, 3)] * 3))
@settings(max_examples=4)
def test_upsampling_is_trilinear(index, seed, factors):
    volumes = generate_volumes_and_displacement(seed, index)[0] * MASK
    output_indices = tf.range(np.prod(factors) * index.padded_count)
    upsampled = upsample_trilinear.__wrapped__(
        index.gather_points(volumes)[None], index.neighbours, factors, output_indices
    )
    upsampled = upsampled.numpy().reshape(*factors, -1)[..., : MASK.sum()]
    for subvoxel in np.ndindex(factors):
        coordinates = np.array(np.nonzero(MASK), float)
        coordinates[1:] += ((np.array(subvoxel) + 0.5) / factors - 0.5)[:, None]
        expected = ndimage.map_coordinates(volumes, coordinates, order=1)
        np.testing.assert_allclose(upsampled[subvoxel], expected, atol=1e-5)
