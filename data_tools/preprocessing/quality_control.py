"""The quality-control checks that reject a scan: it is not a T1-weighted head, or its registration failed."""

import numpy as np
from scipy import ndimage

from data_tools.anatomy.atlas import sample_atlas
from data_tools.anatomy.clustering import compute_brain_mask, compute_normalised_radius
from data_tools.anatomy.label_schema import PARENT_STRUCTURE_COUNT, STRUCTURE_NAMES, STRUCTURES, compute_label_mask
from data_tools.anatomy.segmentation import SegmenterOutput
from data_tools.errors import require
from data_tools.imaging.background import remove_ringing
from data_tools.imaging.grid import Grid
from data_tools.imaging.image import Image, Scan
from data_tools.imaging.morphology import fill_holes
from data_tools.preprocessing.registration import INPUT_ADVICE, RegistrationResult

# Typical heads reach 0.7 to 0.8, and one with ventricles of 270 mL about 0.5. A failed registration stays near 0.4.
MIN_TEMPLATE_CORRELATION = 0.48
# In template space.
_TYPICAL_INTRACRANIAL_ML = 2000
# The limit on both the CSF/cortex and the cortex/white matter intensity ratio. By partial volume with CSF, the second
# is only about 1 even in FLAIR. In T1 scans it is near 0.8, and 0.94 at the lowest contrast that can be segmented.
_MAX_INTENSITY_RATIO = 0.97
# FLAIR suppresses the CSF to about a third of the cortex. A T1 scan with CSF that dark has a high contrast.
_SUPPRESSED_CSF_RATIO = 0.43
_MAX_RATIO_WITH_SUPPRESSED_CSF = 0.92
_MIN_ATLAS_PERCENT = 65
_MAX_BRAIN_ML = 3200


def check_registration(scan: Scan, registration: RegistrationResult) -> None:
    """Raise `DaniError` if the correlation with the template is too low, or the scale is implausible."""
    require(
        registration.correlation >= MIN_TEMPLATE_CORRELATION,
        f"{scan.name} failed quality control: it is no T1 head, or its alignment failed (correlation with the "
        f"template {max(registration.correlation, 0):.2f}, and {MIN_TEMPLATE_CORRELATION} is needed). {INPUT_ADVICE}",
    )
    scales = np.linalg.svd(registration.to_template.matrix[:3, :3], compute_uv=False)
    require(
        scales.min() > 0.7 and scales.max() < 1.6,
        f"{scan.name} failed quality control: it fits the template only when stretched by "
        f"{scales.min():.2f} to {scales.max():.2f}. Check the voxel sizes in its header.",
    )


def check_segmentation(scan: Scan, output: SegmenterOutput, registration: RegistrationResult) -> None:
    """Raise `DaniError` if the intracranial volume is implausible, or the tissue contrast is not T1-weighted."""
    visible_ml = np.count_nonzero(output.labels) * output.grid.voxel_ml
    total_ml = visible_ml + registration.to_template.volume_ratio * output.missing_ml.sum()
    require(
        0.75 < total_ml / _TYPICAL_INTRACRANIAL_ML < 1.35 and visible_ml > 800,
        f"{scan.name} failed quality control: the segmented brain is {visible_ml / _TYPICAL_INTRACRANIAL_ML:.0%} of "
        f"the usual size. {INPUT_ADVICE}",
    )
    csf_ratio, grey_ratio = _compute_intensity_ratios(output)
    max_ratio = _MAX_INTENSITY_RATIO if csf_ratio > _SUPPRESSED_CSF_RATIO else _MAX_RATIO_WITH_SUPPRESSED_CSF
    require(
        max(csf_ratio, grey_ratio) < max_ratio,
        f"{scan.name} failed quality control: it is not T1-weighted, as its CSF, grey and white matter are not dark, "
        "grey and bright. It may be a FLAIR, T2 or PD scan. Give the T1-weighted one.",
    )


def _compute_intensity_ratios(output: SegmenterOutput) -> tuple[float, float]:
    """Return the CSF/cortex and the cortex/white matter intensity ratio, as medians over blocks of 16 mm.

    The blocks remove the bias field. The atlas separates cortex from white matter, because the segmenter labels the
    brighter tissue as white matter in any contrast.
    """
    indices = np.array(np.nonzero(output.labels))
    intensities = output.image[tuple(indices)]
    blocks = np.unique(np.ravel_multi_index(tuple(indices // 8), output.labels.shape), return_inverse=True)[1]
    percent = sample_atlas(output.grid.to_millimetres(indices))
    cortex_indices = [index for index in range(PARENT_STRUCTURE_COUNT) if STRUCTURES[index].tissue == "cortex"]
    is_csf = compute_label_mask(output.labels[tuple(indices)], "csf", "ventricle")
    is_grey = ~is_csf & (percent[:, cortex_indices].sum(axis=1) > _MIN_ATLAS_PERCENT)
    is_white = ~is_csf & (percent[:, STRUCTURE_NAMES.index("cerebral_white_matter")] > _MIN_ATLAS_PERCENT)

    def compute_block_means(mask: np.ndarray) -> np.ndarray:
        counts = np.bincount(blocks, mask)
        return np.bincount(blocks, intensities * mask) / np.where(counts >= 15, counts, np.nan)

    def compute_median_ratio(numerator_mask: np.ndarray, denominator_mask: np.ndarray) -> float:
        ratios = compute_block_means(numerator_mask) / (compute_block_means(denominator_mask) + 1e-9)
        return float(np.nanmedian(ratios)) if np.isfinite(ratios).any() else np.inf

    return compute_median_ratio(is_csf, is_grey), compute_median_ratio(is_grey, is_white)


def check_stripped(scan: Scan) -> None:
    """Raise `DaniError` unless an aligned `scan` is skull-stripped, and its adjacent voxels are correlated."""
    signal = scan.signal
    require(
        is_stripped(scan),
        f"{scan.name} is not a stripped brain on a plain background, which --aligned needs. "
        "Strip it, or prepare whole heads without --aligned.",
    )
    is_foreground_pair = (signal[..., 1:] > 0) & (signal[..., :-1] > 0)
    left, right = signal[..., :-1][is_foreground_pair], signal[..., 1:][is_foreground_pair]
    require(
        left.size > 1 and min(left.std(), right.std()) > 0 and np.corrcoef(left, right)[0, 1] > 0.2,
        f"{scan.name} failed quality control: it contains noise or a mask, not anatomy. Give the T1-weighted scan.",
    )


def is_stripped(scan: Scan) -> bool:
    """Return whether `scan` is a skull-stripped brain on a constant background."""
    # A spacing of about 2 mm suffices for a volume. A single slice is not subsampled.
    strides = np.maximum(np.floor(2.1 / scan.grid.voxel_mm) * (min(scan.grid.shape) > 1), 1).astype(int)
    signal = remove_ringing(np.ascontiguousarray(scan.signal[:: strides[0], :: strides[1], :: strides[2]]))
    image = Image(signal, Grid(signal.shape, scan.grid.affine @ np.diag([*strides, 1])))
    foreground_count = int(np.count_nonzero(signal))
    return 0.02 < foreground_count / signal.size < 0.97 and foreground_count >= 100 and not _is_whole_head(image)


def _is_whole_head(image: Image) -> bool:
    """Return whether the foreground is too large for a brain, has a dark periphery of bone and air, or has a scalp."""
    sample = image.voxels[:: 1 + len(image.voxels) // 64]
    radius = compute_normalised_radius(compute_brain_mask(sample))
    periphery = sample[np.isfinite(radius) & (radius > 0.75)]
    central_intensity = np.percentile(sample[radius <= np.median(radius[sample > 0])], 85)
    is_periphery_dark = np.count_nonzero(periphery < 0.12 * central_intensity) > periphery.size / 2
    is_too_large = np.count_nonzero(image.voxels) * image.grid.voxel_ml > _MAX_BRAIN_ML
    return bool(is_too_large or is_periphery_dark or _has_scalp(image))


def _has_scalp(image: Image) -> bool:
    """Return whether, in the largest slice, much of the outline is bright and has a dark band just inside it."""
    plane = image.voxels[np.argmax(np.count_nonzero(image.voxels, axis=(1, 2)))]
    mask = fill_holes(plane > 0.15 * np.percentile(plane[plane > 0], 85))
    depth_mm, nearest = ndimage.distance_transform_edt(mask, image.grid.voxel_mm[1:], return_indices=True)
    # Each pixel belongs to the ray from its nearest point of the outline.
    ray_ids = np.ravel_multi_index(tuple(nearest), plane.shape)
    outer_band, inner_band = mask & (depth_mm <= 7), (depth_mm > 6) & (depth_mm <= 20)
    if not (rays := np.intersect1d(ray_ids[outer_band], ray_ids[inner_band])).size:
        return False
    scalp = ndimage.maximum(plane[outer_band], ray_ids[outer_band], rays)
    bone = ndimage.minimum(plane[inner_band], ray_ids[inner_band], rays)
    # Incomplete stripping leaves scalp on up to half of the rays. A head with less has a neck at the border.
    has_neck = max(border.mean() for border in (mask[0], mask[-1], mask[:, 0], mask[:, -1])) > 0.15
    return bool(np.mean(bone < 0.25 * scalp) > (0.3 if has_neck else 0.55))
