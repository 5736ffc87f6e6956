"""Voxel grids and their coordinate systems.

Arrays have the axes (slice, row, column). `coordinates` are continuous voxel indices along those axes, and `points_mm`
are RAS millimetres. Both have their three components first.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from nibabel.affines import from_matvec, voxel_sizes
from nibabel.orientations import axcodes2ornt, inv_ornt_aff, io_orientation, ornt_transform
from numpy.typing import ArrayLike

Box = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class Grid:
    """A 3D shape, and the 4x4 affine from its voxel indices to RAS millimetres."""

    shape: tuple[int, ...]
    affine: np.ndarray

    @classmethod
    def create_axial(cls, shape: tuple[int, ...], *, voxel_mm: float, centre_mm: tuple[float, ...]) -> Self:
        """Create an isotropic grid whose (slice, row, column) axes point superior, anterior and right."""
        linear = np.eye(3)[::-1] * voxel_mm
        return cls(shape, from_matvec(linear, np.array(centre_mm) - linear @ (np.array(shape) - 1) / 2))

    @property
    def voxel_mm(self) -> np.ndarray:
        return voxel_sizes(self.affine)

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine))) / 1000

    @property
    def extent_mm(self) -> np.ndarray:
        return self.voxel_mm * self.shape

    def apply_transform(self, transform: ArrayLike) -> Grid:
        """Return the same voxels in the target space of `transform`, an `AffineTransform` or its 4x4 matrix."""
        return Grid(self.shape, np.asarray(transform) @ self.affine)

    def crop_to_box(self, box: Box) -> Grid:
        """Return the grid of the voxels in `box`, whose bounds may lie outside this grid."""
        translation = from_matvec(np.eye(3), [span.start for span in box])
        return Grid(tuple(span.stop - span.start for span in box), self.affine @ translation)

    def downsample_blocks(self, stride: ArrayLike, shape: tuple[int, ...] | None = None) -> Grid:
        """Return the grid of the centres of blocks of `stride` (3,) voxels. `shape` defaults to the complete blocks."""
        stride = np.asarray(stride, float)
        shape = shape or tuple(int(count) for count in self.shape // stride)
        return Grid(shape, self.affine @ from_matvec(np.diag(stride), (stride - 1) / 2))

    def get_transform_to(self, other: Grid) -> np.ndarray:
        """Return the 4x4 affine from this grid's voxel coordinates to those of `other`."""
        return np.linalg.solve(other.affine, self.affine)

    def is_equivalent_to(self, other: Grid) -> bool:
        return self.shape == other.shape and np.allclose(self.get_transform_to(other), np.eye(4), atol=0.01)

    def to_voxels(self, points_mm: np.ndarray) -> np.ndarray:
        """Convert RAS millimetres (3, n) to float32 voxel coordinates."""
        return transform_points(np.linalg.inv(self.affine), points_mm)

    def to_millimetres(self, coordinates: np.ndarray) -> np.ndarray:
        """Convert voxel coordinates (3, n) to float32 RAS millimetres."""
        return transform_points(self.affine, coordinates)

    def compute_points_mm(self, mask: np.ndarray | None = None) -> np.ndarray:
        """Return the RAS millimetres (3, n) of the voxel centres in `mask`, or of all voxels, in C order."""
        coordinates = np.indices(self.shape, np.float32).reshape(3, -1) if mask is None else np.array(np.nonzero(mask))
        return self.to_millimetres(coordinates)

    def is_in_view(self, coordinates: np.ndarray, margin: float = 0.5) -> np.ndarray:
        """Return whether each of `coordinates` (3, ...) is at most `margin` voxels outside the outermost centres."""
        bounds = zip(coordinates, self.shape, strict=True)
        return np.all([(values >= -margin) & (values < size - 1 + margin) for values, size in bounds], axis=0)

    def get_axial_orientation(self) -> np.ndarray:
        """Return the nibabel orientation to axes that point superior, anterior and right, any singleton axis first."""
        orientation = io_orientation(self.affine)
        codes = "SAR"
        if 1 in self.shape:
            singleton_code = "RAS"[int(orientation[self.shape.index(1), 0])]
            codes = singleton_code + codes.replace(singleton_code, "")
        return ornt_transform(orientation, axcodes2ornt(codes))

    def apply_orientation(self, orientation: np.ndarray) -> Grid:
        """Return the grid of an array whose axes were permuted and flipped by a nibabel `orientation`."""
        shape = tuple(self.shape[axis] for axis in np.argsort(orientation[:, 0]))
        return Grid(shape, self.affine @ inv_ornt_aff(orientation, self.shape))

    def to_json(self) -> dict[str, Any]:
        return {"shape": [int(size) for size in self.shape], "affine": self.affine.tolist()}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        return cls(tuple(content["shape"]), np.array(content["affine"]))


def build_isotropic_grid(grid: Grid, voxel_mm: float) -> Grid:
    """Return a grid with the origin, axes and field of view of `grid`, and a spacing of `voxel_mm` on every axis."""
    step = voxel_mm / grid.voxel_mm
    shape = np.ceil(np.array(grid.shape) / step - 1e-3).astype(int)
    return Grid(tuple(shape.tolist()), grid.affine @ np.diag([*step, 1]))


def transform_points(affine: ArrayLike, points: np.ndarray) -> np.ndarray:
    """Apply a 4x4 `affine` to `points` (3, n), in float32."""
    affine = np.asarray(affine, np.float32)
    return affine[:3, :3] @ points.astype(np.float32, copy=False) + affine[:3, 3:]


def compute_bounding_box(mask: np.ndarray, margin: int | np.ndarray = 0) -> Box:
    """Return the bounding box of a non-empty `mask`, extended by `margin` voxels and clipped to the array."""
    box = []
    for axis, padding in enumerate(np.broadcast_to(margin, mask.ndim)):
        indices = np.flatnonzero(mask.any(axis=tuple(other for other in range(mask.ndim) if other != axis)))
        box.append(slice(max(int(indices[0] - padding), 0), min(int(indices[-1] + 1 + padding), mask.shape[axis])))
    return tuple(box)
