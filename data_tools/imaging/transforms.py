"""Spatial transforms, each with its direction and units: affines, displacement fields and velocity fields."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import DTypeLike
from scipy import fft, linalg

from data_tools.imaging.grid import Grid, compute_bounding_box
from data_tools.imaging.image import Image, unmask_values
from data_tools.imaging.resampling import interpolate_voxels
from data_tools.runtime.parallel import map_in_parallel

_SLAB_SLICE_COUNT = 8


@dataclass(frozen=True, eq=False)
class AffineTransform:
    """A 4x4 `matrix` from RAS millimetres in the space named `source` to those in the space named `target`.

    `np.asarray` gives the matrix, so `Grid.apply_transform` and `transform_points` accept the transform itself.
    """

    matrix: np.ndarray
    source: str
    target: str

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.matrix, dtype, copy=copy)

    @property
    def inverse(self) -> AffineTransform:
        return AffineTransform(np.linalg.inv(self.matrix), self.target, self.source)

    @property
    def rotation(self) -> np.ndarray:
        """The orthogonal factor (3, 3) of the polar decomposition, which is the nearest rotation."""
        return linalg.polar(self.matrix[:3, :3])[0]

    @property
    def rotation_degrees(self) -> float:
        return float(np.degrees(np.arccos(np.clip((np.trace(self.rotation) - 1) / 2, -1, 1))))

    @property
    def volume_ratio(self) -> float:
        """A region's volume in `target` over its volume in `source`."""
        return abs(float(np.linalg.det(self.matrix)))


@dataclass(frozen=True, eq=False)
class DisplacementField:
    """A backward mapping: `vectors` (3, slice, row, column) lead from each voxel of `grid` to its source, in voxels."""

    vectors: np.ndarray
    grid: Grid

    @classmethod
    def from_masked(cls, vectors: np.ndarray, mask: np.ndarray, grid: Grid) -> Self:
        """Create the field that is `vectors` (3, voxel of `mask`) inside `mask`, and 0 elsewhere."""
        return cls(unmask_values(vectors, mask), grid)

    def transform_coordinates(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the source of each of `coordinates` (3, ...). The field is trilinear, and 0 outside `grid`."""
        return coordinates + interpolate_voxels(self.vectors, coordinates)

    def warp_voxels(self, values: np.ndarray, *, order: int = 1, mode: str = "constant") -> np.ndarray:
        """Interpolate `values` (..., slice, row, column), which is on `grid`, at each voxel's source."""
        coordinates = np.indices(self.grid.shape, np.float32) + self.vectors
        return interpolate_voxels(values, coordinates, order=order, mode=mode)


@dataclass(frozen=True, eq=False)
class VelocityField:
    """A stationary velocity field: `vectors` (3, slice, row, column) move tissue forward, in voxels per unit time."""

    vectors: np.ndarray
    grid: Grid


def integrate_velocity(velocity: VelocityField, step_count: int, coordinates: np.ndarray | None = None) -> np.ndarray:
    """Return the source of the tissue that `velocity` transports to `coordinates` (3, ...) in unit time.

    It integrates dx/dt = -v(x) by `step_count` explicit Euler steps. The velocity is interpolated trilinearly, and is 0
    outside its grid. `coordinates` default to every voxel centre. They and the result are in voxels.
    """
    if coordinates is None:
        coordinates = np.indices(velocity.grid.shape, np.float32)
    step_vectors = velocity.vectors / step_count
    for _ in range(step_count):
        coordinates = coordinates - interpolate_voxels(step_vectors, coordinates)
    return coordinates


def solve_poisson_equation(divergence: Image, smoothing_variance: float) -> VelocityField:
    """Return the curl-free velocity v = grad(p), where laplacian(p) = `divergence`, by FFT with periodic boundaries.

    Args:
        divergence: The rate of change of log volume, on an isotropic grid. Its mean is ignored.
        smoothing_variance: The variance of a Gaussian that smooths the velocity, in squared voxels.
    """
    frequencies = np.ix_(*(2 * np.pi * fft.fftfreq(size) for size in divergence.grid.shape))
    squared_norm = sum(frequency**2 for frequency in frequencies)
    transfer = np.exp(-squared_norm * smoothing_variance / 2) / np.where(squared_norm > 0, squared_norm, np.inf)
    potential = fft.fftn(divergence.voxels) * transfer
    vectors = np.stack([fft.ifftn(-1j * frequency * potential).real for frequency in frequencies])
    return VelocityField(vectors, divergence.grid)


def compute_jacobian_determinant(displacement: DisplacementField, mask: np.ndarray) -> np.ndarray:
    """Return det(I + grad u) (slice, row, column), by central differences, for a `displacement` that is 0 off `mask`.

    It is each voxel's volume in the source over its volume after warping, and is 0 or negative where the field folds.
    """
    box = compute_bounding_box(mask, 2)
    result = np.ones(mask.shape, np.float32)

    def compute_slab(start: int) -> None:
        stop = min(start + _SLAB_SLICE_COUNT, box[0].stop)
        halo_start = max(start - 1, box[0].start)
        slab = displacement.vectors[:, halo_start : min(stop + 1, box[0].stop), box[1], box[2]]
        (a, b, c), (d, e, f), (g, h, i) = (
            [np.gradient(component, axis=axis) if size > 1 else np.float32(0) for axis, size in enumerate(mask.shape)]
            for component in slab
        )
        a, e, i = a + 1, e + 1, i + 1
        determinants = np.asarray(a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g))
        result[start:stop, box[1], box[2]] = determinants[start - halo_start : stop - halo_start]

    list(map_in_parallel(compute_slab, range(box[0].start, box[0].stop, _SLAB_SLICE_COUNT)))
    return result
