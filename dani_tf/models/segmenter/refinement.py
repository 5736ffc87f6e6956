"""Upsampling of the network's 2 mm posteriors to a partial-volume segmentation at the scan's resolution."""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import expit

from dani_tf.models.segmenter.inputs import MAX_FINE_VOXEL_MM, STANDARD_GREY_RATIO, VOXEL_MM, TissueContrast
from data_tools.anatomy.csf import OUTER_CSF, SULCAL_CSF
from data_tools.anatomy.label_schema import STRUCTURE_LABELS, STRUCTURE_NAMES, STRUCTURES
from data_tools.anatomy.segmentation import Segmentation
from data_tools.imaging.grid import Box, Grid, transform_points
from data_tools.imaging.image import Image, Scan
from data_tools.imaging.resampling import build_trilinear_matrix, resample_image
from data_tools.runtime.parallel import map_in_parallel

# A block of this size fits the processor's cache, and contains only about a third of the structures.
_BLOCK_SIZE = 48
# A structure is omitted from a block in which its posterior stays below this.
_MIN_POSTERIOR = 2e-3
# Beyond these log odds, with and without the likelihood ratio, a voxel's effect on the volumes is negligible.
_MAX_LOG_ODDS = 7.0
# Each structure's standardised intensity. The deep nuclei lie between grey and white matter.
_TISSUE_INTENSITIES = dict.fromkeys(("background", "csf", "ventricle"), 0.35)
_TISSUE_INTENSITIES |= dict.fromkeys(("cortex", "grey"), STANDARD_GREY_RATIO)
_INTENSITIES = np.array([_TISSUE_INTENSITIES.get(structure.tissue, 1.0) for structure in STRUCTURES], np.float32)
_INTENSITIES[[STRUCTURE_NAMES.index(name) for name in ("thalamus", "putamen", "pallidum")]] = 0.87, 0.84, 0.95
# The standard deviation of a high-resolution voxel's intensity about its structure's.
_INTENSITY_SD = 0.2


@dataclass(frozen=True, eq=False)
class CoarseSegmentation:
    """The network's result on the 2 mm `grid`, which is in the scan's millimetres.

    Attributes:
        posteriors: (slice, row, column, structure).
        right_logit: Positive in the right hemisphere.
        hull_depth_mm: Positive where cortical CSF is sulcal.
        masked_brain: Where the brain has been masked out of the scan.
        image: The scan divided by `bias_field`.
        bias_field: The intensity of white matter, in the scan's units.
        contrast: The tissue contrast of `image`.
    """

    grid: Grid
    posteriors: np.ndarray
    right_logit: np.ndarray
    hull_depth_mm: np.ndarray
    masked_brain: np.ndarray
    image: np.ndarray
    bias_field: np.ndarray
    contrast: TissueContrast


@dataclass(frozen=True, eq=False)
class _Block:
    """A `box` of the scan, whose `mask` has the n voxels in or next to the brain.

    Attributes:
        structures: (2, n), the indices of the two most probable structures, in ascending order.
        log_odds: (n,), the network's log odds of the second against the first.
        log_likelihood_ratio: (n,), the same for the scan's high-frequency detail.
    """

    box: Box
    mask: np.ndarray
    structures: np.ndarray
    log_odds: np.ndarray
    log_likelihood_ratio: np.ndarray
    is_right: np.ndarray
    is_in_hull: np.ndarray

    @property
    def boundary_ids(self) -> np.ndarray:
        """(n,), a unique index for each pair of structures."""
        return self.structures[0].astype(np.int32) * len(STRUCTURES) + self.structures[1]


def upsample_segmentation(scan: Scan, coarse: CoarseSegmentation) -> Segmentation:
    """Interpolate the posteriors trilinearly, and refine each boundary by the detail that the 2 mm grid lacks.

    By Bayes's rule with Gaussian noise, a voxel that is brighter than the 2 mm image shifts towards the brighter of its
    two most probable structures.
    """
    shape = scan.grid.shape
    result = Segmentation(np.zeros(shape, np.uint8), np.zeros(shape, np.uint8), np.zeros(shape, np.float32), scan.grid)
    foreground = Image((coarse.posteriors[..., 0] < 0.995) & ~coarse.masked_brain, coarse.grid)
    if not foreground.voxels.any():
        return result
    channels = np.stack([coarse.right_logit, coarse.hull_depth_mm, coarse.image, coarse.bias_field], axis=-1)

    def interpolate_block(box: Box) -> _Block | None:
        grid = scan.grid.crop_to_box(box)
        mask = resample_image(foreground, grid, order=0).voxels
        if not mask.any():
            return None
        matrix, coarse_box = _build_sampling_matrix(np.array(np.nonzero(mask), np.float32), grid, coarse.grid)
        posteriors = coarse.posteriors[coarse_box]
        maxima = posteriors.max(axis=0).max(axis=0).max(axis=0)
        candidates = np.flatnonzero(maxima >= min(_MIN_POSTERIOR, np.sort(maxima)[-2]))
        columns, log_odds = _select_top_two(matrix @ posteriors.take(candidates, axis=-1).reshape(-1, len(candidates)))
        first, second = structures = candidates.astype(np.uint8).take(columns)
        right_logit, depth_mm, low_pass, bias = (matrix @ channels[coarse_box].reshape(-1, channels.shape[-1])).T
        log_ratio = np.zeros_like(log_odds)
        if scan.grid.voxel_mm.max() <= MAX_FINE_VOXEL_MM:
            standardise_image = coarse.contrast.standardise_image
            detail = standardise_image(scan.signal[box][mask] / bias) - standardise_image(low_pass)
            # Intensity is uninformative against the background, in which bone is dark and marrow is bright.
            log_ratio = detail * (_INTENSITIES[second] - _INTENSITIES[first]) / _INTENSITY_SD**2 * (first > 0)
        return _Block(box, mask, structures, log_odds, log_ratio, right_logit > 0, depth_mm > 0)

    blocks = list(filter(None, map_in_parallel(interpolate_block, _tile_mask(foreground, scan.grid))))
    offsets = _solve_volume_preserving_offsets(blocks)

    def write_block(block: _Block) -> None:
        log_odds = block.log_odds + block.log_likelihood_ratio + offsets[block.boundary_ids]
        labels = STRUCTURE_LABELS[block.structures, block.is_right.view(np.uint8)]
        labels[(labels == OUTER_CSF) & block.is_in_hull] = SULCAL_CSF
        result.labels[block.box][block.mask] = np.where(log_odds > 0, labels[1], labels[0])
        result.second_labels[block.box][block.mask] = np.where(log_odds > 0, labels[0], labels[1])
        result.second_fraction[block.box][block.mask] = expit(-np.abs(log_odds))

    list(map_in_parallel(write_block, blocks))
    return result


def _build_sampling_matrix(indices: np.ndarray, grid: Grid, coarse: Grid) -> tuple[sparse.csr_array, Box]:
    """Return the matrix that interpolates a box of `coarse` at the voxels `indices` (3, n) of `grid`, and that box.

    A thick slice is averaged over several samples.
    """
    axis = grid.voxel_mm.argmax()
    sample_count = max(round(grid.voxel_mm[axis] / VOXEL_MM), 1)
    shifts = ((np.arange(sample_count) + 0.5) / sample_count - 0.5)[:, None, None] * np.eye(3)[:, [axis]]
    samples = np.array([transform_points(grid.get_transform_to(coarse), indices + np.float32(x)) for x in shifts])
    low = np.clip(samples.min(axis=(0, 2)), 0, np.array(coarse.shape) - 1).astype(int)
    high = np.clip(samples.max(axis=(0, 2)) + 2, low + 1, coarse.shape).astype(int)
    first, *others = (build_trilinear_matrix(x - low.astype(np.float32)[:, None], tuple(high - low)) for x in samples)
    matrix = sum(others, first) * np.float32(1 / sample_count) if others else first
    return matrix, tuple(map(slice, low, high, strict=True))


def _select_top_two(posteriors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's two largest columns (2, n) in ascending order of index, and the second's log odds (n,).

    `posteriors` (n, column) is overwritten.
    """
    rows = np.arange(len(posteriors))
    best = posteriors.argmax(axis=1)
    maxima = posteriors[rows, best]
    posteriors[rows, best] = -1
    second_best = posteriors.argmax(axis=1)
    log_odds = np.log((posteriors[rows, second_best] + 1e-9) / (maxima + 1e-9))
    columns = np.array([np.minimum(best, second_best), np.maximum(best, second_best)], np.uint8)
    return columns, np.where(second_best > best, log_odds, -log_odds)


def _solve_volume_preserving_offsets(blocks: list[_Block]) -> np.ndarray:
    """Return the log-odds offset of each boundary for which refinement moves no net volume, by Newton's method.

    The detail shifts a boundary to the steepest edge, which differs slightly from the training labels' convention.
    Without the offsets, the ventricles of a high-resolution scan would be 5% larger than at low resolution.
    """
    samples = []
    for block in blocks:
        uncertain = np.abs(block.log_odds) - np.abs(block.log_likelihood_ratio) < _MAX_LOG_ODDS
        samples.append([x[uncertain] for x in (block.boundary_ids, block.log_odds, block.log_likelihood_ratio)])
    boundary_ids, log_odds, log_ratio = map(np.concatenate, zip(*samples, strict=True))
    boundary_count = len(STRUCTURES) ** 2
    target_volumes = np.bincount(boundary_ids, expit(log_odds), boundary_count)
    offsets = np.zeros(boundary_count, np.float32)
    for _ in range(4):
        fractions = expit(log_odds + log_ratio + offsets[boundary_ids])
        derivatives = np.bincount(boundary_ids, fractions * (1 - fractions), boundary_count) + 1
        offsets += np.clip((target_volumes - np.bincount(boundary_ids, fractions, boundary_count)) / derivatives, -1, 1)
    return offsets


def _tile_mask(mask: Image, grid: Grid) -> list[Box]:
    """Return blocks of `grid` that cover the bounding box of a 2 mm `mask`."""
    coordinates = transform_points(mask.grid.get_transform_to(grid), np.array(np.nonzero(mask.voxels)))
    margin = VOXEL_MM / grid.voxel_mm + 1
    low = np.clip(coordinates.min(axis=1) - margin, 0, grid.shape).astype(int).tolist()
    high = np.clip(coordinates.max(axis=1) + margin + 1, 0, grid.shape).astype(int).tolist()
    spans = [
        [slice(index, min(index + _BLOCK_SIZE, stop)) for index in range(start, stop, _BLOCK_SIZE)]
        for start, stop in zip(low, high, strict=True)
    ]
    return list(itertools.product(*spans))
