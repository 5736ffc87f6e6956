"""The resamplers, against SciPy and against closed forms."""

import numpy as np
import pytest
from nibabel.affines import from_matvec
from nibabel.eulerangles import euler2mat
from scipy import ndimage

from data_tools.imaging.grid import Grid, build_isotropic_grid
from data_tools.imaging.image import Image
from data_tools.imaging.resampling import interpolate_voxels, resample_image, upsample_lattice

POSE = from_matvec(euler2mat(0.1, -0.05, 0.08), [3, -2, 16])


def draw_noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float32])
def test_nearest_neighbour_resampling_equals_scipys(dtype):
    values = (10 * draw_noise(30, 40, 35)).clip(0).astype(dtype)
    source, target = Grid(values.shape, np.diag([1.1, 0.9, 1.3, 1])), Grid((37, 45, 41), POSE)
    affine = target.get_transform_to(source)[:3]
    expected = ndimage.affine_transform(values, affine, None, target.shape, order=0, mode="grid-constant")
    np.testing.assert_array_equal(resample_image(Image(values, source), target, order=0).voxels, expected)


def test_antialiasing_suppresses_frequencies_that_the_target_grid_cannot_represent():
    grid = Grid((32, 32, 32), np.eye(4))
    image = Image(np.float32(np.cos(np.pi * np.indices(grid.shape)[0])), grid)
    target = build_isotropic_grid(grid, 4.0).crop_to_box((slice(1, 7),) * 3)
    assert np.abs(resample_image(image, target).voxels).min() > 0.99
    assert np.abs(resample_image(image, target, antialias=True).voxels).max() < 0.15


def test_antialiasing_rejects_oblique_grids():
    image = Image(draw_noise(4, 4, 4), Grid((4, 4, 4), np.eye(4)))
    with pytest.raises(ValueError, match="parallel axes"):
        resample_image(image, Grid((4, 4, 4), POSE), antialias=True)


@pytest.mark.parametrize(("order", "mode", "sigma"), [(1, "constant", 0), (1, "nearest", 0.5), (3, "mirror", 0.5)])
def test_interpolation_equals_scipys_for_every_channel(order, mode, sigma):
    channels = draw_noise(2, 30, 32, 34)
    coordinates = np.random.default_rng(1).uniform(10, 20, (3, 5, 40))
    smoothed = ndimage.gaussian_filter(channels, sigma, axes=(1, 2, 3))
    expected = [ndimage.map_coordinates(channel, coordinates, order=order, mode=mode) for channel in smoothed]
    actual = interpolate_voxels(channels, coordinates, order=order, mode=mode, sigma_voxels=sigma)
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_lattice_upsampling_equals_scipys_zoom():
    lattice = draw_noise(3, 4, 5)
    np.testing.assert_allclose(upsample_lattice(lattice, (9, 12, 15)), ndimage.zoom(lattice, 3, order=1), atol=1e-5)
