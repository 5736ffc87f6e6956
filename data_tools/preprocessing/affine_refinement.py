"""Intensity-based refinement of an affine registration to the template, by the Gauss-Newton method.

It minimises sum_x w(x) (T(x) - g(x) I(A x) - c)^2 over the affine A, a polynomial gain g and an offset c, where T is
the template and I the head (after Ashburner et al. 1997, "Incorporating prior knowledge into image registration"). The
weights w are Cauchy's, by IRLS, which limits the influence of lesions and large ventricles.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from nibabel.affines import from_matvec

from data_tools.anatomy.template import BRAIN_CENTRE_MM, COARSE_GRID, get_coarse_template
from data_tools.imaging.bias_field import evaluate_monomials
from data_tools.imaging.filters import smooth_image
from data_tools.imaging.grid import build_isotropic_grid, transform_points
from data_tools.imaging.image import Image
from data_tools.imaging.regression import compute_cauchy_weights, estimate_robust_sd, solve_least_squares
from data_tools.imaging.resampling import build_trilinear_matrix, interpolate_voxels, resample_image
from data_tools.imaging.transforms import AffineTransform

_BRAIN_RADIUS_MM = 80.0
# From template millimetres to about [-1, 1], which conditions the normal equations.
_TO_UNIT_BALL = np.linalg.inv(from_matvec(_BRAIN_RADIUS_MM * np.eye(3), BRAIN_CENTRE_MM))
# In robust standard deviations of the residual.
_CAUCHY_SCALE = 5.99
# The head is cropped to the brain's bounding box with this margin.
_MARGIN_MM = 24.0
# Scalp fat can be three times as bright as the brain, so the head is clipped at this percentile of the brain's
# intensities before it is smoothed.
_CLIP_PERCENTILE = 90
_RIDGE = 1e-3
_TOLERANCE_MM = 0.03


@dataclass(frozen=True)
class PyramidLevel:
    """One level of the multi-resolution search.

    Attributes:
        voxel_mm: The spacing to which the head is downsampled.
        sigma_mm: The Gaussian by which both images are then smoothed.
        gain_degree: The degree of the polynomial gain, which absorbs the bias field.
        stride: Every `stride`th voxel of the 3 mm template is sampled, along each axis.
        min_brain_fraction: Only voxels whose smoothed brain fraction exceeds this are sampled.
        max_iterations: The limit on Gauss-Newton steps.
    """

    voxel_mm: float
    sigma_mm: float
    gain_degree: int
    stride: int
    min_brain_fraction: float
    max_iterations: int


PYRAMID_LEVELS = (
    # Its samples exclude the brain's surface, which the smoothed scalp would attract.
    PyramidLevel(voxel_mm=4.0, sigma_mm=3.5, gain_degree=2, stride=3, min_brain_fraction=0.7, max_iterations=15),
    # The atlas and all stored transforms were fitted with no bias field. With one, heads would be 1 to 2 mm lower.
    PyramidLevel(voxel_mm=2.0, sigma_mm=0.0, gain_degree=0, stride=1, min_brain_fraction=0.35, max_iterations=12),
)


def refine_affine(head: Image, initial: AffineTransform) -> AffineTransform:
    """Refine `initial`, a transform from the millimetres of `head` to the template's that is within about 15 mm."""
    to_template = initial.matrix
    for level in PYRAMID_LEVELS:
        grid = build_isotropic_grid(head.grid, level.voxel_mm)
        coordinates = grid.apply_transform(to_template).to_voxels(_get_template_samples(level)[0])
        margin = _MARGIN_MM / level.voxel_mm
        start = np.clip(coordinates.min(axis=1) - margin, 0, np.array(grid.shape) - 2).astype(int)
        stop = np.clip(coordinates.max(axis=1) + margin, start + 2, grid.shape).astype(int)
        grid = grid.crop_to_box(tuple(map(slice, start.tolist(), stop.tolist(), strict=True)))
        voxels = resample_image(head, grid, antialias=True).voxels
        if level.sigma_mm:
            brain_intensities = interpolate_voxels(voxels, coordinates - start[:, None], order=0)
            voxels = np.minimum(voxels, np.percentile(brain_intensities, _CLIP_PERCENTILE))
            voxels = smooth_image(voxels, level.sigma_mm / level.voxel_mm)
        to_voxels = _optimise_level(voxels, np.linalg.inv(to_template @ grid.affine), level)
        to_template = np.linalg.inv(grid.affine @ to_voxels)
    return AffineTransform(to_template, initial.source, initial.target)


@cache
def _get_template_samples(level: PyramidLevel) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the points (3, n) in template millimetres, the template's intensity (n,) and the gain basis (term, n)."""
    template, brain_fraction = get_coarse_template()
    subsampled_fraction = smooth_image(brain_fraction, 1.0)[:: level.stride, :: level.stride, :: level.stride]
    indices = level.stride * np.array(np.nonzero(subsampled_fraction > level.min_brain_fraction))
    if level.stride == 1:
        indices = indices[:, indices.sum(axis=0) % 2 == 0]
    intensities = smooth_image(template, level.sigma_mm / COARSE_GRID.voxel_mm)[tuple(indices)]
    points_mm = COARSE_GRID.to_millimetres(indices)
    return points_mm, intensities, evaluate_monomials(transform_points(_TO_UNIT_BALL, points_mm), level.gain_degree)


def _optimise_level(voxels: np.ndarray, to_voxels: np.ndarray, level: PyramidLevel) -> np.ndarray:
    """Refine `to_voxels`, the 4x4 affine from template millimetres to the coordinates of `voxels`."""
    points_mm, template, gain_basis = _get_template_samples(level)
    unit_points = np.vstack([transform_points(_TO_UNIT_BALL, points_mm), np.ones_like(template)])
    channels = np.stack([voxels, *np.gradient(voxels)], axis=-1).reshape(-1, 4)
    last_index = np.array(voxels.shape)[:, None] - 1
    to_voxels = to_voxels.copy()
    weights = np.ones_like(template)
    for _ in range(level.max_iterations):
        coordinates = transform_points(to_voxels, points_mm)
        # The outermost voxels are partly outside the field of view.
        in_view = np.all((coordinates >= 1) & (coordinates <= last_index - 1), axis=0)
        if not in_view.any():
            break
        samples = (build_trilinear_matrix(coordinates, voxels.shape) @ channels).T
        intensity_terms = np.vstack([gain_basis * samples[0], np.ones_like(template)])
        coefficients = solve_least_squares(intensity_terms, template, weights * in_view, penalty=_RIDGE)
        residuals = template - coefficients @ intensity_terms
        weights = compute_cauchy_weights(residuals, _CAUCHY_SCALE * (estimate_robust_sd(residuals[in_view]) + 1e-6))

        gradient = samples[1:] * (coefficients[:-1] @ gain_basis)
        jacobian = np.vstack([(gradient[:, None] * unit_points).reshape(12, -1), intensity_terms])
        step = solve_least_squares(jacobian, residuals, weights * in_view, penalty=_RIDGE)[:12].reshape(3, 4)
        to_voxels[:3] += step @ _TO_UNIT_BALL
        if level.voxel_mm * np.linalg.norm(step) < _TOLERANCE_MM:
            break
    return to_voxels
