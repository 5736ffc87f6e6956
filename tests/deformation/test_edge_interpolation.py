import numpy as np
import pytest
import tensorflow as tf

from dani_tf.deformation.edge_interpolation import fit_edge_interpolant
from dani_tf.ops.mask_index import MaskIndex


def build_disc(radius):
    """A dark disc in six slices, with partial volume from tenfold supersampling."""
    is_tissue = np.hypot(*(np.indices((240, 240)) / 10 - 11.7)) > radius
    return np.float32(0.3 + 0.7 * is_tissue.reshape(24, 10, 24, 10).mean(axis=(1, 3)))[None, None].repeat(6, axis=1)


def test_a_subvoxel_shift_of_an_edge_is_more_accurate_than_by_a_spline():
    before, after = build_disc(6.0), build_disc(6.3)
    mask = np.pad(np.ones((1, 2, 20, 20), bool), [(0, 0), (2, 2), (2, 2), (2, 2)])
    index = MaskIndex(mask)
    radial = (index.compute_coordinates().numpy() - 11.25) * [[0], [1], [1]]
    displacement = np.float32(-0.3 * radial / np.linalg.norm(radial, axis=0))
    errors = {}
    # At 1 mm, the interpolant is the plain spline.
    for voxel_mm in (2.0, 1.0):
        interpolant = fit_edge_interpolant(tf.constant(before), index, np.full(3, voxel_mm))
        warped = interpolant.warp_image(index.points, displacement).numpy()[: mask.sum()]
        assert np.sum(warped - before[mask]) == pytest.approx(np.sum((after - before)[mask]), rel=0.1)
        errors[voxel_mm] = np.linalg.norm(warped - after[mask])
    assert errors[2.0] < 0.7 * errors[1.0]
