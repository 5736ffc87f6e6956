"""Binary morphology by whole-array shifts, which for small radii is many times faster than SciPy's routines."""

import numpy as np
from scipy import ndimage

# Squared distances are stored as 16-bit multiples of this area.
_AREA_UNIT_MM2 = 1 / 16


def dilate_mask(mask: np.ndarray, radius: int | np.ndarray) -> np.ndarray:
    """Dilate `mask` `radius` times by a cross. `radius` is in voxels, for all axes or for each."""
    radii = np.broadcast_to(radius, mask.ndim)
    for step in range(radii.max()):
        dilated = mask.copy()
        for axis in np.flatnonzero(radii > step):
            source, target = np.moveaxis(mask, axis, 0), np.moveaxis(dilated, axis, 0)
            target[1:] |= source[:-1]
            target[:-1] |= source[1:]
        mask = dilated
    return mask


def fill_holes(mask: np.ndarray) -> np.ndarray:
    """Fill the background components of `mask` that do not touch the border, by one connected-component pass."""
    components, _ = ndimage.label(np.pad(~mask, 1, constant_values=True))
    return components[(slice(1, -1),) * mask.ndim] != components.flat[0]


def compute_bounded_distance(mask: np.ndarray, voxel_mm: np.ndarray, max_distance_mm: float) -> np.ndarray:
    """Return each voxel's Euclidean distance in mm to `mask`, clipped at `max_distance_mm` (30 at most).

    The squared distance is a separable erosion by a parabola (Saito and Toriwaki 1994).
    """
    squared = ~mask * np.int16(max_distance_mm**2 / _AREA_UNIT_MM2)
    for axis, spacing_mm in enumerate(voxel_mm):
        source = np.moveaxis(squared.copy(), axis, 0)
        target = np.moveaxis(squared, axis, 0)
        for shift in range(1, min(int(max_distance_mm / spacing_mm) + 1, len(source))):
            shifted = source + np.int16(round((shift * spacing_mm) ** 2 / _AREA_UNIT_MM2))
            np.minimum(target[shift:], shifted[:-shift], out=target[shift:])
            np.minimum(target[:-shift], shifted[shift:], out=target[:-shift])
    return np.sqrt(squared * np.float32(_AREA_UNIT_MM2))
