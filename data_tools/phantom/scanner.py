"""Simulated scans of a phantom subject: a fixed anatomy, with a new pose, bias field and noise at each visit."""

from functools import partial

import numpy as np
from scipy import ndimage

from data_tools.imaging.acquisition import (
    add_noise,
    build_tent_basis,
    draw_rigid_matrix,
    generate_bias_field,
    generate_smooth_noise,
)
from data_tools.imaging.grid import Grid, transform_points
from data_tools.imaging.resampling import interpolate_voxels
from data_tools.imaging.transforms import DisplacementField, integrate_velocity
from data_tools.phantom.anatomy import build_base_anatomy
from data_tools.phantom.settings import PhantomSettings
from data_tools.phantom.subjects import PhantomVisit

_INTEGRATION_STEP_COUNT = 3
_SMOOTH_BASIS = partial(build_tent_basis, width=2)
# It scales noise in `_SMOOTH_BASIS` to a standard deviation of about 1.
_BASIS_GAIN = 4.5
_LOG_BIAS_SD = 0.06


def _build_scanner_grid(settings: PhantomSettings) -> Grid:
    if settings.form == "slice":
        return Grid.create_axial((1, 128, 128), voxel_mm=1.5, centre_mm=(0, -16, 16))
    extent_mm = (184, 216, 184) if settings.form == "head" else (152, 184, 152)
    shape = tuple(round(mm / settings.voxel_mm) for mm in extent_mm)
    return Grid.create_axial(shape, voxel_mm=settings.voxel_mm, centre_mm=(0, -16, 6))


def _generate_unit_noise(shape: tuple[int, ...], order: int, rng: np.random.Generator) -> np.ndarray:
    return _BASIS_GAIN * generate_smooth_noise(shape, order, rng, basis=_SMOOTH_BASIS)


class PhantomHead:
    """One subject's anatomy: the base anatomy under a random scaling and a smooth random displacement."""

    def __init__(self, settings: PhantomSettings, rng: np.random.Generator) -> None:
        self.settings = settings
        self.grid = _build_scanner_grid(settings)
        self.scales = rng.normal(0.9, 0.03 if settings.form == "head" else 0.005, 3)
        field_grid = build_base_anatomy().velocity_grid
        draw_noise = partial(_generate_unit_noise, field_grid.shape, rng=rng)
        vectors_mm = np.stack([1.5 * draw_noise(7) + 0.9 * draw_noise(20) for _ in range(3)])
        self.displacement = DisplacementField(vectors_mm / float(field_grid.voxel_mm[0]), field_grid)

    def simulate_scan(self, visit: PhantomVisit, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the int16 image of `visit` and its true labels, on `grid`."""
        image, labels = self._warp_anatomy(visit, rng)
        if self.settings.dirty:
            image = image ** (rng.lognormal(0, 0.07) * (1.15 if visit.field_strength > 2 else 1))
        image = image * generate_bias_field(image.shape, _LOG_BIAS_SD * _BASIS_GAIN, 2, rng, basis=_SMOOTH_BASIS)
        image = add_noise(image, 0.035 if self.settings.dirty else 0.02, rng, rician=True, dtype=np.float64)
        if self.settings.form != "head":
            image *= self._draw_imperfect_mask(labels > 0, rng) if self.settings.dirty else labels > 0
        return np.asarray(image * rng.uniform(500, 1000), np.int16), labels

    def _warp_anatomy(self, visit: PhantomVisit, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the noise-free image and the labels on `grid`, in a random pose and with the atrophy of `visit`."""
        anatomy = build_base_anatomy()
        affine = self.grid.apply_transform(self._draw_pose(rng)).get_transform_to(anatomy.velocity_grid)
        coordinates = transform_points(affine, np.indices(self.grid.shape).reshape(3, -1))
        coordinates = self.displacement.transform_coordinates(coordinates)
        velocity = anatomy.combine_velocities(visit.integration_times)
        is_moving = interpolate_voxels(anatomy.velocities[0].any(axis=0), coordinates, order=0)
        coordinates[:, is_moving] = integrate_velocity(velocity, _INTEGRATION_STEP_COUNT, coordinates[:, is_moving])
        coordinates = transform_points(anatomy.velocity_grid.get_transform_to(anatomy.grid), coordinates)
        coordinates = coordinates.reshape(3, *self.grid.shape)
        return interpolate_voxels(anatomy.image, coordinates), interpolate_voxels(anatomy.labels, coordinates, order=0)

    def _draw_pose(self, rng: np.random.Generator) -> np.ndarray:
        """Draw the 4x4 affine from the scanner's millimetres to the base anatomy's."""
        if self.settings.form == "head":
            pose = draw_rigid_matrix(3.0, 2.5, rng)
        elif self.settings.dirty:
            pose = draw_rigid_matrix(0.3, np.array([0.2, 0.2, 0.6]), rng)
        else:
            # The identity is drawn too, so that every form takes the same numbers from `rng`.
            pose = draw_rigid_matrix(0.0, 0.0, rng)
        pose[:3] /= self.scales[:, None]
        return pose

    def _draw_imperfect_mask(self, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the brain `mask` with patches of scalp added, and patches of cortex removed."""
        smoothed = ndimage.gaussian_filter(np.float32(mask), 5 / self.grid.voxel_mm, mode="nearest")
        noise = _generate_unit_noise(mask.shape, 10, rng)
        return np.select([noise > 1, noise < -1.2], [smoothed > 0.04, smoothed > 0.85], mask)
