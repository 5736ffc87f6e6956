"""The intensities of a T1-weighted scan after a deformation.

Interpolation alone has two errors. It smooths the noise, so here the anatomy is interpolated and the noise is copied
from the nearest voxel. And it cannot widen a sulcus that is thinner than a voxel. So each voxel is modelled as a linear
mixture of CSF and grey matter, whose CSF fraction changes with the labels' volumes.

A CSF matrix (256, 256) maps the labels' log volume changes to the change of logit(CSF fraction) within each label.
"""

import itertools

import numpy as np
import tensorflow as tf

from dani_tf.deformation.edge_interpolation import COARSE_VOXEL_RANGE_MM, EdgeInterpolant, fit_edge_interpolant
from dani_tf.deformation.label_fractions import CSF_INDICATOR, build_indicator
from dani_tf.deformation.poisson_flow import PoissonFlowIntegrator
from dani_tf.deformation.solver import DeformationSolver
from dani_tf.ops.filters import apply_separable_matrices, average_blocks, build_smoothing_matrix
from dani_tf.ops.interpolation import warp_nearest
from dani_tf.ops.mask_index import FlatPoints
from dani_tf.ops.saturation import saturate_change
from dani_tf.ops.xla import compile_with_xla
from data_tools.anatomy.csf import SULCAL_CSF
from data_tools.anatomy.label_schema import LABEL_COUNT, get_labels
from data_tools.imaging.resampling import build_tent_matrix

_CORTEX_INDICATOR = build_indicator("cortex")
# By label, a class number for each tissue of homogeneous intensity, in which high-frequency detail is noise.
_HOMOGENEOUS_CLASSES = np.uint8(
    build_indicator("ventricle") + 2 * build_indicator("white") + 3 * build_indicator("caudate", "putamen", "thalamus")
)
# The spline preserves part of the noise, so only this fraction is copied.
_COPIED_NOISE_FRACTION = 0.85
# Noise is clipped to this multiple of its mean absolute value. Larger detail is anatomy, such as a lesion.
_MAX_RELATIVE_NOISE = 6.0
# Expansion repeats noise voxels, which attenuates the noise by about this power of the volume ratio: the first for fine
# voxels and the second for coarse ones, where `EdgeInterpolant` preserves more detail. A limited gain compensates.
_NOISE_GAIN_EXPONENTS = (0.5, 0.3)
_MAX_NOISE_GAIN = 1.5
# Cortex above this fraction of its local mean intensity is taken to contain no CSF.
_PURE_GREY_INTENSITY = 0.88
# The intensity of CSF relative to cortex in a T1-weighted scan.
_CSF_INTENSITY = 0.3
# Local mean intensities use a Gaussian of this width, over which the bias field is taken to be constant.
_BIAS_SIGMA_MM = 15.0
_CSF_KNOT_COUNT = 32
# Sulci that are too thin to be labelled lie in cortical voxels. They expand by these multiples of the sulcal CSF's
# expansion and of the cortex's loss. Both were chosen on IXI's validation subjects: larger values make `measure`
# overestimate cortical loss, and smaller ones make intensity-based CSF volumes grow too slowly.
_SULCAL_TO_CORTEX_WEIGHT = 1.4
_CORTEX_LOSS_WEIGHT = 4.2
# A temporal horn lies partly in hippocampal voxels. These multiples of its expansion, in the hippocampus and in the
# horn itself, were chosen in the same way.
_HORN_TO_HIPPOCAMPUS_WEIGHT = 1.2
_HORN_WEIGHT = 0.4
# Those four weights are for voxels of the second size. They are 0 at the first size, which resolves every sulcus.
_PARTIAL_VOLUME_RANGE_MM = (0.6, 2.0)
# The change in superficial cortex relative to deep cortex. Its dark voxels mostly border on labelled CSF.
_SUPERFICIAL_WEIGHT = 0.55
# Cortex goes from superficial to deep as the brain fraction under a Gaussian of this width rises through the range.
_DEPTH_SIGMA_MM = 6.0
_DEPTH_FRACTION_RANGE = (0.7, 0.9)
# By label, the change of logit(CSF fraction) saturates here. The weights fit a decade of healthy ageing, which reaches
# about half of a tissue's limit. Compounded over decades of dementia, they would turn the whole cortex into CSF.
_MAX_LOGIT_CHANGES = 1.4 + 2 * CSF_INDICATOR


def build_ageing_csf_matrix(voxel_mm: np.ndarray) -> np.ndarray:
    """The CSF matrix of ageing.

    A voxel of labelled CSF darkens as it expands, because the tissue in it does not. Unlabelled CSF in the cortex and
    the hippocampus expands too, and coarser voxels contain more of it.
    """
    unlabelled = -_CORTEX_LOSS_WEIGHT * np.diag(_CORTEX_INDICATOR)
    unlabelled[SULCAL_CSF] += _SULCAL_TO_CORTEX_WEIGHT * _CORTEX_INDICATOR
    unlabelled[get_labels("temporal_horn"), get_labels("hippocampus")] = _HORN_TO_HIPPOCAMPUS_WEIGHT
    unlabelled += _HORN_WEIGHT * np.diag(build_indicator("temporal_horn"))
    resolution_weight = np.float32(np.interp(voxel_mm.mean(), _PARTIAL_VOLUME_RANGE_MM, (0, 1)))
    return np.diag(CSF_INDICATOR) + unlabelled * resolution_weight


class PartialVolumeModel:
    """Renders any number of deformations of one batch of scans.

    Args:
        images: T1-weighted scans (batch, slice, row, column), with a background of 0.
        labels: The label maps that `solver` was given, of the same shape.
        solver: The source of the displacements.
        csf_matrix: If None, the CSF fractions do not change and the images are only warped.
    """

    def __init__(
        self, images: tf.Tensor, labels: tf.Tensor, solver: DeformationSolver, csf_matrix: np.ndarray | None
    ) -> None:
        index, integrator, voxel_mm = solver.index, solver.integrator, solver.voxel_mm
        self._points = index.points
        self._csf_matrix = np.zeros((LABEL_COUNT, LABEL_COUNT), np.float32) if csf_matrix is None else csf_matrix
        self._noise_exponent = float(np.interp(voxel_mm.mean(), COARSE_VOXEL_RANGE_MM, _NOISE_GAIN_EXPONENTS))
        self._intensities = index.gather_points(images)
        downsampled = integrator.index.gather_points(average_blocks(images, solver.stride.tolist()))
        grey = _PURE_GREY_INTENSITY * _estimate_cortex_intensity(downsampled, integrator)
        # A third channel reuses the kernel that XLA compiles for displacements.
        self._local_parameters = solver.upsample_values(tf.stack([grey, _compute_depth_weights(integrator), grey]))[:2]
        noise = _COPIED_NOISE_FRACTION * _extract_noise(images, labels)
        anatomy = fit_edge_interpolant(_fill_exterior_with_csf(images - noise, labels, voxel_mm), index, voxel_mm)
        self._sources = anatomy, index.flatten_volumes(noise), solver.labels.flat_segments

    def compute_intensity_change(self, displacement: tf.Tensor, log_changes: tf.Tensor) -> tf.Tensor:
        """(point,): the deformed images minus the input images. It is exactly 0 where the displacement is 0.

        Args:
            displacement: (3, point) on the image grid.
            log_changes: (batch, 256), the log volume changes that the displacement gives.
        """
        logit_changes = saturate_change(tf.matmul(log_changes, self._csf_matrix), _MAX_LOGIT_CHANGES, tf)
        noise_gains = tf.clip_by_value(tf.exp(self._noise_exponent * log_changes), 1, _MAX_NOISE_GAIN)
        by_segment = tf.reshape(tf.math.expm1(logit_changes), [-1]), tf.reshape(noise_gains, [-1])
        return _render_change(
            self._sources, self._points, displacement, by_segment, self._local_parameters, self._intensities
        )


def _extract_noise(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """`images` minus their normalised convolution with a binomial kernel, in homogeneous tissue, and 0 elsewhere."""
    classes = tf.gather(_HOMOGENEOUS_CLASSES, tf.cast(labels, tf.int32))
    is_interior = classes > 0
    for axis, shift in itertools.product((1, 2, 3), (-1, 1)):
        is_interior &= classes == tf.roll(classes, shift, axis)
    interior = tf.cast(is_interior, tf.float32)
    kernels = [np.eye(size, k=-1) + 2 * np.eye(size) + np.eye(size, k=1) for size in images.shape[1:]]
    detail = (images - _apply_normalised_convolution(images, interior, kernels)) * interior
    axes = (1, 2, 3)
    mean_magnitude = tf.math.divide_no_nan(tf.reduce_sum(tf.abs(detail), axes), tf.reduce_sum(interior, axes))
    limit = _MAX_RELATIVE_NOISE * mean_magnitude[:, None, None, None]
    return tf.clip_by_value(detail, -limit, limit)


def _fill_exterior_with_csf(images: tf.Tensor, labels: tf.Tensor, voxel_mm: np.ndarray) -> tf.Tensor:
    """`images` with the local CSF intensity outside the mask, so that a receding brain leaves CSF and not bone."""
    # The intensity is smooth, so it is evaluated at a few knots along each axis and interpolated.
    kernels, upsamplers = [], []
    for size, spacing in zip(images.shape[1:], voxel_mm, strict=True):
        knots = np.linspace(0, size - 1, min(size, _CSF_KNOT_COUNT))
        kernels.append(build_tent_matrix(knots, size) @ build_smoothing_matrix(size, _BIAS_SIGMA_MM / spacing))
        upsamplers.append(build_tent_matrix(np.linspace(0, len(knots) - 1, size), len(knots)))
    at_knots = _apply_normalised_convolution(images, tf.gather(CSF_INDICATOR, tf.cast(labels, tf.int32)), kernels)
    return tf.where(labels > 0, images, apply_separable_matrices(at_knots, upsamplers))


def _apply_normalised_convolution(images: tf.Tensor, weights: tf.Tensor, kernels: list[np.ndarray]) -> tf.Tensor:
    weighted_sums = apply_separable_matrices(images * weights, kernels)
    return tf.math.divide_no_nan(weighted_sums, apply_separable_matrices(weights, kernels))


def _estimate_cortex_intensity(intensities: tf.Tensor, integrator: PoissonFlowIntegrator) -> tf.Tensor:
    """(point,): the local mean of `intensities` (point,) in the cortex, on the solver grid."""
    # Far from any cortex, the mean is that of all tissue.
    weights = integrator.labels.map_to_points(_CORTEX_INDICATOR) + 1e-4 * integrator.index.validity
    weighted_sums = integrator.smooth_values(weights * intensities, _BIAS_SIGMA_MM)
    return tf.math.divide_no_nan(weighted_sums, integrator.smooth_values(weights, _BIAS_SIGMA_MM))


def _compute_depth_weights(integrator: PoissonFlowIntegrator) -> tf.Tensor:
    """(point,) on the solver grid: from `_SUPERFICIAL_WEIGHT` at the brain's surface to 1 deep inside."""
    brain_fraction = integrator.smooth_values(integrator.labels.map_to_points(1 - CSF_INDICATOR), _DEPTH_SIGMA_MM)
    superficial, deep = _DEPTH_FRACTION_RANGE
    return tf.clip_by_value((brain_fraction - superficial) / (deep - superficial), _SUPERFICIAL_WEIGHT, 1)


@compile_with_xla
def _render_change(
    sources: tuple[EdgeInterpolant, tf.Tensor, tf.Tensor],
    points: FlatPoints,
    displacement: tf.Tensor,
    by_segment: tuple[tf.Tensor, tf.Tensor],
    local_parameters: tf.Tensor,
    intensities: tf.Tensor,
) -> tf.Tensor:
    """Warp the anatomy, noise and labels in `sources`, change the CSF fractions, and subtract `intensities`."""
    interpolant, flat_noise, flat_segments = sources
    anatomy = interpolant.warp_image(points, displacement)
    noise = warp_nearest(flat_noise, points, displacement)[0]
    segments = warp_nearest(flat_segments, points, displacement)[0]
    odds_change, noise_gain = (tf.gather(values, segments) for values in by_segment)
    grey, depth_weight = tf.unstack(local_parameters, 2)
    odds_change *= tf.maximum(depth_weight, tf.gather(CSF_INDICATOR, segments % LABEL_COUNT))

    contrast = (1 - _CSF_INTENSITY) * grey
    csf_fraction = tf.clip_by_value(tf.math.divide_no_nan(grey - anatomy, contrast), 0, 1)
    new_fraction = csf_fraction * (1 + odds_change) / (1 + odds_change * csf_fraction)
    deformed = tf.maximum(anatomy - contrast * (new_fraction - csf_fraction) + noise_gain * noise, 0)
    return tf.where(tf.reduce_any(displacement != 0, axis=0), deformed - intensities, 0.0)
