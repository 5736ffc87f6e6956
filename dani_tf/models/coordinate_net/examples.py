"""Training examples for the coordinate network: a labelled head with a random pose, pathology and acquisition."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from dani_tf.models.coordinate_net.architecture import (
    COORDINATE_UNIT_MM,
    INPUT_GRID,
    OUTPUT_GRID,
    normalise_intensity,
)
from dani_tf.training.input_pipeline import Example
from data_tools.anatomy.label_schema import compute_label_mask
from data_tools.anatomy.template import BRAIN_CENTRE_MM
from data_tools.imaging.acquisition import add_noise, generate_smooth_noise
from data_tools.imaging.filters import smooth_image
from data_tools.imaging.grid import Grid, transform_points
from data_tools.imaging.image import Image
from data_tools.imaging.resampling import build_trilinear_matrix
from data_tools.preprocessing.registration import downsample_head

_INPUT_POINTS_MM = INPUT_GRID.compute_points_mm()
_OUTPUT_POINTS_MM = OUTPUT_GRID.compute_points_mm()
# The rest are nearly upright and centred, as a head is after the first pass.
_ANY_POSE_PROBABILITY = 0.65
_NO_HEAD_PROBABILITY = 0.04


@dataclass(frozen=True, eq=False)
class TrainingHead:
    """A head at 4 mm, on a `grid` in template space with an empty border.

    Attributes:
        channels: (voxel, 4): the brain's intensity, the extracranial intensity, the intracranial fraction, and a
            smooth map whose level sets are increasingly large ventricles. White matter has intensity 1.
    """

    channels: np.ndarray
    grid: Grid

    @classmethod
    def from_labels(cls, signal: np.ndarray, labels: np.ndarray, grid: Grid) -> Self:
        """Downsample `signal` and its MUSE `labels`, which are on `grid`, in template space."""
        image = signal / np.median(signal[compute_label_mask(labels, "white")])
        ventricles = smooth_image(compute_label_mask(labels, "lateral_ventricle"), 10 / grid.voxel_mm)
        maps = [image * (labels > 0), image * (labels == 0), labels > 0, ventricles / ventricles.max()]
        coarse = downsample_head(Image(np.array(maps, np.float32), grid))
        return cls(np.ascontiguousarray(coarse.voxels.reshape(4, -1).T), coarse.grid)


def generate_example(heads: Sequence[TrainingHead], index: int, rng: np.random.Generator) -> Example:
    """Generate the input `image`, and on the output grid the template `coordinates` and the `intracranial` fraction."""
    head = heads[index]
    to_template = _draw_pose(rng)
    points_mm = transform_points(to_template, _INPUT_POINTS_MM)
    # A smooth warp varies the anatomy, and hardly changes the affine.
    warped_mm = points_mm + np.stack([rng.uniform(0, 4) * _draw_smooth_noise(rng, 7) for _ in range(3)])
    mirror = np.diag([rng.choice([-1.0, 1.0]), 1, 1, 1])
    voxels = transform_points(np.linalg.solve(head.grid.affine, mirror), warped_mm)
    brain, extracranial, intracranial, ventricles = (build_trilinear_matrix(voxels, head.grid.shape) @ head.channels).T

    brain = _add_pathology(brain, ventricles, points_mm, rng)
    if rng.random() < _NO_HEAD_PROBABILITY:
        brain, extracranial, intracranial = _draw_negative_example(points_mm, rng), 0 * extracranial, 0 * intracranial
    in_view = _draw_field_of_view(points_mm, rng)
    image = _simulate_acquisition(brain + _vary_extracranial(extracranial, intracranial, points_mm, rng), rng) * in_view
    coordinates = (transform_points(to_template, _OUTPUT_POINTS_MM).T - BRAIN_CENTRE_MM) / COORDINATE_UNIT_MM
    coordinates[:, 0] = np.abs(coordinates[:, 0])
    return {
        "image": normalise_intensity(image.reshape(INPUT_GRID.shape)),
        "coordinates": coordinates.reshape(*OUTPUT_GRID.shape, 3).astype(np.float32),
        "intracranial": np.float32(intracranial * in_view).reshape(16, 2, 16, 2, 16, 2).mean(axis=(1, 3, 5)),
    }


def _draw_pose(rng: np.random.Generator) -> np.ndarray:
    """Draw an affine from the input grid's millimetres to the template's, which is larger than most heads."""
    is_any_pose = rng.random() < _ANY_POSE_PROBABILITY
    rotation = Rotation.random(rng=rng) if is_any_pose else Rotation.from_rotvec(rng.normal(0, 0.25, 3))
    stretch = rng.lognormal(0.07, 0.08) * (np.eye(3) + np.diag(rng.normal(0, 0.04, 3)) + rng.normal(0, 0.015, (3, 3)))
    # A neck shifts the centre of mass inferiorly.
    shift_mm = rng.normal(0, rng.choice([6, 18]), 3) - [0, 0, rng.uniform(0, 70) * (rng.random() < 0.5)]
    return from_matvec(stretch @ rotation.as_matrix(), BRAIN_CENTRE_MM + shift_mm)


def _draw_smooth_noise(rng: np.random.Generator, knot_count: int) -> np.ndarray:
    """Draw standard normal values at `knot_count` knots on each axis, interpolated to the flattened input grid."""
    return generate_smooth_noise(INPUT_GRID.shape, knot_count, rng).ravel()


def _draw_ellipsoid(points_mm: np.ndarray, rng: np.random.Generator, radii_mm: np.ndarray, sd_mm: float) -> np.ndarray:
    """Return the approximate signed depth in mm in an ellipsoid whose centre is about `sd_mm` from the brain's."""
    offsets_mm = points_mm - rng.normal(BRAIN_CENTRE_MM, sd_mm, 3).astype(np.float32)[:, None]
    return (1 - np.linalg.norm(offsets_mm / radii_mm.astype(np.float32)[:, None], axis=0)) * float(radii_mm.mean())


def _add_pathology(
    brain: np.ndarray, ventricles: np.ndarray, points_mm: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Add enlarged ventricles and a cavity, each with some probability."""
    csf_fraction = np.zeros_like(brain)
    if rng.random() < 0.3:
        csf_fraction = np.clip(0.5 + 4 * (ventricles - rng.uniform(0.12, 0.8)), 0, 1)
    if rng.random() < 0.15:
        cavity = np.clip(0.5 + _draw_ellipsoid(points_mm, rng, rng.uniform(15, 45, 3), 35) / 8, 0, 1)
        csf_fraction = np.maximum(csf_fraction, cavity)
    return brain * (1 - rng.uniform(0.55, 0.9) * csf_fraction)


def _draw_negative_example(points_mm: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a negative example: a textured ellipsoid."""
    depth_mm = _draw_ellipsoid(points_mm, rng, rng.uniform(60, 110) * rng.lognormal(0, rng.uniform(0, 0.3), 3), 10)
    texture = np.exp(rng.uniform(0, 0.6) * _draw_smooth_noise(rng, int(rng.integers(4, 24))))
    return np.clip(0.5 + depth_mm / 8, 0, 1) * texture


def _vary_extracranial(
    extracranial: np.ndarray, intracranial: np.ndarray, points_mm: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Simulate skull stripping, or vary the scalp's intensity and optionally add shoulders or background noise."""
    if rng.random() < 0.4:
        return extracranial * intracranial * rng.uniform(0, 1)
    extracranial = extracranial * np.exp(rng.normal(0, 0.35) + rng.uniform(0, 0.4) * _draw_smooth_noise(rng, 6))
    if rng.random() < 0.3:
        body = np.clip((rng.uniform(-170, -100) - points_mm[2]) / 20, 0, 1) * (_draw_smooth_noise(rng, 5) > -0.3)
        extracranial = np.maximum(extracranial, rng.uniform(0.3, 1) * body)
    if rng.random() < 0.1:
        extracranial = np.maximum(extracranial, rng.uniform(0, 0.6) * (1 - intracranial))
    return extracranial


def _draw_field_of_view(points_mm: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return 1 inside up to four cutting planes, as of a slab or of defacing, and 0 outside."""
    in_view = np.ones(points_mm.shape[1], np.float32)
    for _ in range(rng.choice([0, 0, 1, 2, 4])):
        normal = rng.normal(0, 0.2, 3) + np.eye(3)[rng.choice([0, 1, 2, 2])] * rng.choice([-1, 1])
        normal /= np.linalg.norm(normal)
        height_mm = np.float32(normal) @ points_mm - normal @ BRAIN_CENTRE_MM
        in_view *= np.clip((rng.uniform(40, 110) - height_mm) / 8, 0, 1)
    return in_view


def _simulate_acquisition(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply a random gamma, bias field and noise level."""
    image = image ** rng.lognormal(0, 0.3) * np.exp(rng.uniform(0, 0.35) * _draw_smooth_noise(rng, 3))
    return np.abs(add_noise(image, rng.uniform(0, 0.03), rng, rician=False))
