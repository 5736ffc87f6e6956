"""Affine registration of a head to the template.

A network regresses each voxel's template coordinates, in any pose. A robust least-squares fit to those gives an affine
(Gopinath et al. 2024, "Registration by regression"), which `refine_affine` then refines on the intensities.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from data_tools.anatomy.template import BRAIN_CENTRE_MM, COARSE_GRID, TYPICAL_SCALE, get_coarse_template
from data_tools.errors import require
from data_tools.imaging.filters import smooth_image, smooth_in_mask
from data_tools.imaging.grid import build_isotropic_grid
from data_tools.imaging.image import Image, Scan
from data_tools.imaging.regression import compute_cauchy_weights, solve_least_squares
from data_tools.imaging.resampling import resample_image
from data_tools.imaging.transforms import AffineTransform
from data_tools.preprocessing.affine_refinement import refine_affine

INPUT_ADVICE = "Check that it is a T1-weighted scan of a whole adult head, and that its header gives its voxel sizes."
# Each pass runs the network on the head in the pose that the previous pass estimated.
_MAX_PASS_COUNT = 4
_CONVERGED_DEGREES = 10.0
_IRLS_ITERATION_COUNT = 6
_CAUCHY_SCALE_MM = 6.0
_MIN_INTRACRANIAL_ML = 300.0
# Real heads, even truncated or with artefacts, have 3 to 7 mm. Balls, cylinders, necks and noise have over 17 mm, or
# too little intracranial volume.
_MAX_RESIDUAL_MM = 14.0
# This ellipsoid in template space contains even large ventricles.
_VENTRICLE_CENTRE_MM = np.array([[0.0], [-18], [14]])
_VENTRICLE_RADII_MM = np.array([[42.0], [62], [36]])
# In voxels of the coarse template.
_DENOISING_SIGMA = 0.7
_BIAS_SIGMA = 6.0


@dataclass(frozen=True, eq=False)
class Correspondences:
    """Points (3, n) of an image, their predicted template coordinates (|x|, y, z), and their intracranial volumes."""

    source_mm: np.ndarray
    template_mm: np.ndarray
    intracranial_ml: np.ndarray


# Takes a head from `downsample_head`, in millimetres whose origin is near the centre of the head.
PredictCorrespondences = Callable[[Image], Correspondences]


@dataclass(frozen=True, eq=False)
class RegistrationResult:
    """The transform from a scan to the template, and the `correlation` of the two images under it."""

    to_template: AffineTransform
    correlation: float


def register_to_template(scan: Scan, predict: PredictCorrespondences) -> RegistrationResult:
    """Estimate the 12-parameter affine from a raw or skull-stripped head, in any pose, to the template.

    Raises:
        DaniError: If the image is not the size of a head, or the predicted coordinates fit no affine.
    """
    extent_mm = scan.grid.extent_mm
    require(
        min(scan.grid.shape) > 8 and extent_mm.min() > 60 and extent_mm.max() < 1000,
        f"{scan.name} spans {' x '.join(f'{mm:.0f}' for mm in extent_mm)} mm, which is no whole head. "
        "Check its voxel sizes. Single slices need a model trained on data prepared with --aligned.",
    )
    grid = build_isotropic_grid(scan.grid, 2.0)
    voxels = resample_image(scan.signal_image, grid, antialias=True).voxels
    require(voxels.any(), f"{scan.name} contains no head: it is all background.")
    head = Image(np.minimum(voxels / np.percentile(voxels[voxels > 0], 99.5), 1), grid)

    initial, residual_mm = regress_affine(downsample_head(head), predict)
    require(residual_mm <= _MAX_RESIDUAL_MM, f"{scan.name} failed quality control: it is no T1 head. {INPUT_ADVICE}")
    to_template = refine_affine(head, AffineTransform(initial, "scan", "template"))
    return RegistrationResult(to_template, compute_template_correlation(head.apply_transform(to_template)))


def downsample_head(head: Image) -> Image:
    """Resample `head` to 4 mm with a zero border, and smooth it enough to be sampled at 8 mm."""
    grid = build_isotropic_grid(head.grid, 4.0)
    grid = grid.crop_to_box(tuple(slice(-4, size + 4) for size in grid.shape))
    return Image(smooth_image(resample_image(head, grid, antialias=True).voxels, 0.6).clip(0), grid)


def regress_affine(head: Image, predict: PredictCorrespondences) -> tuple[np.ndarray, float]:
    """Return the 4x4 affine to the template that fits the predicted coordinates, and its mean residual in mm.

    The residual is infinite if the predicted intracranial volume is too small.
    """
    pose = from_matvec(np.eye(3), -apply_affine(head.grid.affine, ndimage.center_of_mass(head.voxels)))
    for pass_index in range(_MAX_PASS_COUNT):
        points = predict(head.apply_transform(pose))
        if points.intracranial_ml.sum() < _MIN_INTRACRANIAL_ML:
            return pose, np.inf
        matrix, residual_mm = fit_affine(points)
        update = AffineTransform(matrix, "network input", "template")
        to_template = matrix @ pose
        if pass_index and update.rotation_degrees < _CONVERGED_DEGREES:
            break
        # Uncertain predictions regress towards their mean, which biases the scale. So only the rigid part is kept.
        rotation = update.rotation
        centre_mm = np.average(points.source_mm, axis=1, weights=points.intracranial_ml)
        translation_mm = (apply_affine(matrix, centre_mm) - BRAIN_CENTRE_MM) / TYPICAL_SCALE - rotation @ centre_mm
        pose = from_matvec(rotation, translation_mm) @ pose
    return to_template, residual_mm


def fit_affine(points: Correspondences) -> tuple[np.ndarray, float]:
    """Fit a 4x4 affine to `points` with a Cauchy loss. Return it, and its mean residual in mm.

    Each IRLS iteration also re-estimates the sign of x, which the network does not predict.
    """
    terms = np.vstack([points.source_mm, np.ones_like(points.intracranial_ml)]).astype(float)
    weights = points.intracranial_ml
    target_mm = points.template_mm.copy()
    coefficients = solve_least_squares(terms, target_mm, weights)
    # Right is anterior cross superior. The initial midsagittal plane passes through the centroid.
    right = np.cross(coefficients[1, :3], coefficients[2, :3])
    coefficients[0] = [*right, -right @ np.average(points.source_mm, axis=1, weights=weights)]
    for _ in range(_IRLS_ITERATION_COUNT):
        target_mm[0] = np.copysign(points.template_mm[0], coefficients[0] @ terms)
        coefficients = solve_least_squares(terms, target_mm, weights)
        residuals_mm = np.linalg.norm(coefficients @ terms - target_mm, axis=0)
        weights = points.intracranial_ml * compute_cauchy_weights(residuals_mm, _CAUCHY_SCALE_MM)
    return np.vstack([coefficients, [0, 0, 0, 1]]), float(np.average(residuals_mm, weights=points.intracranial_ml))


def compute_template_correlation(head: Image) -> float:
    """Return the correlation of `head`, in template space, with the template's brain, after bias correction of both.

    Large ventricles differ from the template's under any registration, so this is the larger of two correlations: over
    the whole brain, and over the brain without its centre. It is -1 if `head` is constant or covers too little brain.
    """
    template, brain_fraction = get_coarse_template()
    brain = brain_fraction > 0.5
    voxels = resample_image(head, COARSE_GRID).voxels
    overlap = brain & (voxels > 0)
    if np.count_nonzero(overlap) < 0.3 * np.count_nonzero(brain):
        return -1.0
    images = np.array([voxels, template * brain])
    denoised = smooth_image(images, _DENOISING_SIGMA, kernel="sampled")
    corrected = denoised[:, overlap] / smooth_in_mask(images, overlap, _BIAS_SIGMA)[:, overlap]
    points_mm = COARSE_GRID.compute_points_mm(overlap)
    is_peripheral = np.linalg.norm((points_mm - _VENTRICLE_CENTRE_MM) / _VENTRICLE_RADII_MM, axis=0) > 1
    if corrected[0, is_peripheral].std() < 1e-4:
        return -1.0
    return float(max(np.corrcoef(corrected)[0, 1], np.corrcoef(corrected[:, is_peripheral])[0, 1]))
