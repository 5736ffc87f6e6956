"""Voxel arrays that carry their geometry."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import nibabel as nib
import numpy as np
from nibabel.orientations import apply_orientation, ornt_transform
from numpy.typing import ArrayLike

from data_tools.imaging.background import subtract_background
from data_tools.imaging.grid import Box, Grid

_IDENTITY_ORIENTATION = np.array([[0, 1], [1, 1], [2, 1]])


@dataclass(frozen=True, eq=False)
class Image:
    """An array `voxels` (..., slice, row, column) on a `grid`. Any leading axes are channels."""

    voxels: np.ndarray
    grid: Grid

    def crop_to_box(self, box: Box) -> Image:
        """Return a view of the voxels in `box`."""
        return Image(self.voxels[..., box[0], box[1], box[2]], self.grid.crop_to_box(box))

    def apply_transform(self, transform: ArrayLike) -> Image:
        """Return the same voxels in the target space of an affine `transform`, without resampling them."""
        return Image(self.voxels, self.grid.apply_transform(transform))


@dataclass(frozen=True, eq=False)
class Scan:
    """A validated input image, with the header information that restores its file's layout.

    Attributes:
        name: Its name in messages, which is usually its path.
        voxels: (slice, row, column), in the file's intensity units. The axes point superior, anterior and right.
        grid: The grid of `voxels`.
        file_grid: The same grid, with the axes in the file's order.
        file_shape: The file's spatial shape, which has two entries for a 2D image.
        space_code: The NIfTI sform or qform code.
        notes: Warnings about the header, for the user.
        is_simulated: Whether the header marks it as simulated, as those of `simulate` and `atrophy` do.
    """

    name: str
    voxels: np.ndarray
    grid: Grid
    file_grid: Grid
    file_shape: tuple[int, ...]
    space_code: int = 1
    notes: tuple[str, ...] = ()
    is_simulated: bool = False

    @classmethod
    def from_image(cls, name: str, image: Image) -> Self:
        """Wrap an in-memory `image` that has no file."""
        return cls(name, image.voxels, image.grid, image.grid, image.grid.shape)

    @cached_property
    def signal(self) -> np.ndarray:
        """The voxels after background subtraction: the background is 0 and tissue is positive."""
        return subtract_background(self.voxels)

    @property
    def signal_image(self) -> Image:
        return Image(self.signal, self.grid)

    def replace_voxels(self, voxels: np.ndarray) -> Scan:
        """Return a scan with the same header and other `voxels`."""
        return replace(self, voxels=voxels)

    def to_file_order(self, values: np.ndarray) -> np.ndarray:
        """Return a view of `values` (slice, row, column, ...) with its spatial axes oriented as in the file."""
        return apply_orientation(values, ornt_transform(_IDENTITY_ORIENTATION, self.file_grid.get_axial_orientation()))

    def read_nifti_voxels(self, image: nib.Nifti1Image) -> np.ndarray:
        """Return the voxels (slice, row, column) of a 3D `image` from `to_nifti`."""
        voxels = np.reshape(image.dataobj, self.file_grid.shape)
        return apply_orientation(voxels, self.file_grid.get_axial_orientation())

    def to_nifti(self, values: np.ndarray, *, description: str) -> nib.Nifti1Image:
        """Convert `values` (slice, row, column, ...) to a NIfTI image with the file's shape, affine and orientation."""
        values = self.to_file_order(values)
        image = nib.Nifti1Image(values.reshape(self.file_shape) if values.ndim == 3 else values, None)
        image.set_sform(self.file_grid.affine, self.space_code)
        # A qform cannot represent a shear, so it is omitted where it would disagree with the sform.
        image.set_qform(self.file_grid.affine, self.space_code)
        if not np.allclose(image.get_qform(), self.file_grid.affine, atol=1e-3):
            image.set_qform(None, 0)
        image.header.set_xyzt_units("mm")
        image.header["descrip"] = description.encode()[:79]
        return image


def unmask_values(values: np.ndarray | np.floating | float, mask: np.ndarray, fill: float = 0.0) -> np.ndarray:
    """Scatter `values` (..., voxel of `mask`) into a float32 array (..., *mask.shape) that is `fill` elsewhere."""
    shape = (*np.shape(values)[:-1], *mask.shape)
    # The pages of `np.zeros` take no memory until they are written.
    result = np.full(shape, fill, np.float32) if fill else np.zeros(shape, np.float32)
    for channel in np.ndindex(shape[: -mask.ndim]):
        result[channel][mask] = np.asarray(values)[channel]
    return result
