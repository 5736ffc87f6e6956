"""The segmenter's inputs, in training and inference: a 2 mm image with standardised intensities, and an atlas prior."""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np
from nibabel.affines import apply_affine, from_matvec

from data_tools.anatomy.atlas import sample_atlas
from data_tools.anatomy.label_schema import compute_label_mask
from data_tools.imaging.grid import Grid, build_isotropic_grid, transform_points
from data_tools.imaging.image import Scan
from data_tools.imaging.resampling import compute_antialiasing_sigma, interpolate_voxels, upsample_lattice
from data_tools.imaging.transforms import AffineTransform
from data_tools.preprocessing.intensity import estimate_bias_field

VOXEL_MM = 2.0
# A scan whose voxels are no larger than this can be rotated without a loss of detail at 2 mm.
MAX_FINE_VOXEL_MM = 1.45
# In template space, every intracranial volume lies inside the superellipsoid with this bounding box.
_BRAIN_BOUNDS_MM = np.array([[-80, 80], [-114, 82], [-80, 98]])
# The cosine of the largest angle between a grid's axes and the template's that the network was trained for.
_MIN_AXIS_COSINE = np.cos(np.radians(32))
_ANTIALIASING_SIGMA_MM = 0.55
_IDENTITY = AffineTransform(np.eye(4), "template", "template")

# The intensity of the cortex over that of white matter, after standardisation.
STANDARD_GREY_RATIO = 0.7
_MAX_GREY_RATIO = 0.93
# A tissue's intensity is not estimated from fewer voxels than this.
_MIN_TISSUE_VOXEL_COUNT = 300
_BIAS_LATTICE_SHAPE = (25, 25, 25)
_RANGE_SAMPLE_COUNT = 4000


def build_working_grid(grid: Grid, to_template: AffineTransform = _IDENTITY) -> Grid:
    """Return a 2 mm grid that contains the brain, in the millimetres of `grid`, which default to template space.

    For a high-resolution scan it has the template's axes, so the input is independent of the head's pose. A
    low-resolution scan keeps its own axes, because a rotation would blur it.
    """
    rotation = from_matvec(to_template.rotation)
    native = build_isotropic_grid(grid, VOXEL_MM)
    native = native.apply_orientation(native.apply_transform(rotation).get_axial_orientation())
    axis_cosines = np.abs(native.apply_transform(rotation).affine[:3, :3]).max(axis=0) / VOXEL_MM
    if grid.voxel_mm.max() > MAX_FINE_VOXEL_MM and axis_cosines.min() > _MIN_AXIS_COSINE:
        return _crop_to_brain(native, to_template)
    affine = rotation.T @ Grid.create_axial((1, 1, 1), voxel_mm=VOXEL_MM, centre_mm=(0, 0, 0)).affine
    affine[:3, 3] = apply_affine(to_template.inverse.matrix, _BRAIN_BOUNDS_MM.mean(axis=1))
    return _crop_to_brain(Grid((1, 1, 1), affine), to_template)


def _crop_to_brain(grid: Grid, to_template: AffineTransform) -> Grid:
    """Crop or extend `grid` to the brain, with sizes that are multiples of 8."""
    centre_mm = _BRAIN_BOUNDS_MM.mean(axis=1, keepdims=True)
    radii_mm = np.ptp(_BRAIN_BOUNDS_MM, axis=1, keepdims=True) / 2
    directions = np.array([d for d in itertools.product((-1, 0, 1), repeat=3) if any(d)], float).T
    surface_mm = centre_mm + radii_mm * directions / (np.abs(directions) ** 3).sum(axis=0) ** (1 / 3)
    coordinates = grid.apply_transform(to_template).to_voxels(surface_mm)
    low, high = coordinates.min(axis=1), coordinates.max(axis=1)
    shape = np.ceil((high - low) / 8).astype(int) * 8
    start = np.round((low + high - shape) / 2).astype(int)
    return grid.crop_to_box(tuple(map(slice, start.tolist(), (start + shape).tolist(), strict=True)))


def sample_scan(scan: Scan, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return the anti-aliased signal of `scan` on `grid`, and the mask of its field of view.

    The bundled network was trained with this edge rule: the edge is replicated for half a voxel, and is 0 beyond.
    """
    coordinates = transform_points(grid.get_transform_to(scan.grid), np.indices(grid.shape, np.float32).reshape(3, -1))
    in_view = scan.grid.is_in_view(coordinates, margin=0.51)
    sigmas = compute_antialiasing_sigma(scan.grid.voxel_mm, _ANTIALIASING_SIGMA_MM)
    image = interpolate_voxels(scan.signal, coordinates, mode="nearest", sigma_voxels=sigmas, truncate=2.5) * in_view
    return image.reshape(grid.shape), in_view.reshape(grid.shape)


def sample_atlas_prior(grid: Grid) -> np.ndarray:
    """Return the prior (slice, row, column, channel) at the odd voxels of a `grid` in template space.

    The channels are the square root of each structure's atlas probability, and then tanh(x / 10 mm) for the hemisphere.
    """
    shape = tuple(size // 2 for size in grid.shape)
    points_mm = grid.to_millimetres(2 * np.indices(shape).reshape(3, -1) + 1)
    root_probabilities = np.sqrt(np.arange(101, dtype=np.float32) / 100)[sample_atlas(points_mm)]
    return np.concatenate([root_probabilities, np.tanh(points_mm[0] / 10)[:, None]], axis=1).reshape(*shape, -1)


def estimate_white_matter_intensity(image: np.ndarray, grid: Grid) -> float:
    """Return the 85th percentile of `image` inside the atlas's brain. `grid` is in template space."""
    subsampled = image[::3, ::3, ::3]
    points_mm = grid.to_millimetres(3 * np.indices(subsampled.shape).reshape(3, -1))
    intensities = subsampled.ravel()[(sample_atlas(points_mm)[:, 0] < 5) & (subsampled.ravel() > 0)]
    return float(np.percentile(intensities, 85)) if intensities.size else 1.0


def estimate_white_matter_field(image: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the intensity of white matter at each voxel: a quartic bias field, evaluated on a coarse lattice."""
    mask = (labels > 0) & (image > 0)
    if np.count_nonzero(compute_label_mask(labels[mask], "cerebral_white_matter")) < _MIN_TISSUE_VOXEL_COUNT:
        return np.full_like(image, image.max() or 1)
    coordinates = 2 * np.array(np.nonzero(mask)) / (np.array(image.shape)[:, None] - 1) - 1
    field = estimate_bias_field(image[mask], labels[mask], coordinates, degree=4)
    knots = np.indices(_BIAS_LATTICE_SHAPE, np.float32).reshape(3, -1) * 2 / (_BIAS_LATTICE_SHAPE[0] - 1) - 1
    # The polynomial diverges outside the brain, so it is clipped to its range inside.
    samples = field.evaluate_at(coordinates[:, :: 1 + coordinates.shape[1] // _RANGE_SAMPLE_COUNT].astype(np.float32))
    lattice = np.clip(field.evaluate_at(knots), samples.min(), samples.max())
    return upsample_lattice(lattice.reshape(_BIAS_LATTICE_SHAPE), image.shape)


@dataclass(frozen=True)
class TissueContrast:
    """The median intensity of an image's white matter, and the ratio of the cortex's median to it."""

    white_intensity: float = 1.0
    grey_ratio: float = STANDARD_GREY_RATIO

    @classmethod
    def from_labels(cls, image: np.ndarray, labels: np.ndarray) -> Self:
        grey = image[compute_label_mask(labels, "cortex") & (image > 0)]
        white = image[compute_label_mask(labels, "cerebral_white_matter") & (image > 0)]
        if min(grey.size, white.size) < _MIN_TISSUE_VOXEL_COUNT:
            return cls()
        return cls(float(np.median(white)), min(float(np.median(grey) / np.median(white)), _MAX_GREY_RATIO))

    def standardise_image(self, image: np.ndarray) -> np.ndarray:
        """Map `image` piecewise linearly, so that its cortex is at `STANDARD_GREY_RATIO` and its white matter at 1."""
        # The slope continues above 1, so white matter's noise stays symmetric. Fat and vessels get a slope of 1.
        source, target = (
            [0, ratio, 1, 1 + (1 - ratio) / 2, 3 + (1 - ratio) / 2] for ratio in (self.grey_ratio, STANDARD_GREY_RATIO)
        )
        return np.asarray(np.interp(image / self.white_intensity, source, target), np.float32)


def scale_network_input(image: np.ndarray) -> np.ndarray:
    """Clip, centre and scale an `image` that has white matter near 1, and add a channel axis."""
    return (np.clip(image, 0, 2)[..., None] - np.float32(STANDARD_GREY_RATIO)) * np.float32(3)
