"""Segmentation of a scan by the bundled network."""

import threading
from functools import cache, partial

import numpy as np
from scipy import ndimage

from dani_tf.assets import COORDINATE_NET, SEGMENTER
from dani_tf.models.coordinate_net.inference import predict_correspondences
from dani_tf.models.segmenter.inputs import (
    TissueContrast,
    build_working_grid,
    estimate_white_matter_field,
    estimate_white_matter_intensity,
    sample_atlas_prior,
    sample_scan,
    scale_network_input,
)
from dani_tf.models.segmenter.refinement import CoarseSegmentation, upsample_segmentation
from dani_tf.training.saved_model import SavedModel, compute_model_fingerprint
from data_tools.anatomy.csf import compute_hull_depth_mm, dilate_cavity_cores, find_cavity_cores
from data_tools.anatomy.label_schema import LABEL_COUNT, STRUCTURE_LABELS, STRUCTURE_NAMES, compute_label_mask
from data_tools.anatomy.segmentation import SegmenterOutput
from data_tools.imaging.image import Scan
from data_tools.imaging.morphology import dilate_mask, fill_holes
from data_tools.imaging.transforms import AffineTransform
from data_tools.io.files import compute_digest, compute_file_digest
from data_tools.preprocessing.reference_space import HeadModels
from data_tools.preprocessing.registration import register_to_template

# The network uses every core, so a concurrent call would only double the memory.
_NETWORK_LOCK = threading.Lock()
_CSF, _VENTRICLE = STRUCTURE_NAMES.index("cortical_csf"), STRUCTURE_NAMES.index("lateral_ventricle")
# A wide body of CSF is a cavity if its mean posterior of cortical CSF exceeds this.
_MIN_CAVITY_POSTERIOR = 0.6
# A voxel below this fraction of white matter's intensity has no signal.
_MIN_SIGNAL = 0.03
# This is 2 mL. Less tissue without signal is only the network's uncertainty at the edge of a tight mask.
_MIN_MASKED_VOXEL_COUNT = 250


@cache
def load_segmenter() -> SavedModel:
    """Return the network. The first call starts to load it in the background."""
    return SavedModel(SEGMENTER)


@cache
def get_segmenter_fingerprint() -> str:
    """Return a digest of both networks' weights, for the cache key of any result that depends on the labels."""
    return compute_digest(compute_model_fingerprint(SEGMENTER), compute_file_digest([COORDINATE_NET]))


def segment_scan(scan: Scan, to_template: AffineTransform) -> SegmenterOutput:
    """Segment a registered head in two passes.

    The first pass labels an eighth of the voxels, from which the bias field and the tissue contrast are estimated. The
    second segments the image after both are corrected, which makes it nearly independent of the scanner.
    """
    grid = build_working_grid(scan.grid, to_template)
    template_grid = grid.apply_transform(to_template)
    image, in_view = sample_scan(scan, grid)
    prior = sample_atlas_prior(template_grid)

    intensity = np.float32(estimate_white_matter_intensity(image, template_grid))
    logits = _run_network("subsampled", image / intensity, prior)["logits"]
    initial_labels = np.zeros(grid.shape, np.uint8)
    initial_labels[1::2, 1::2, 1::2] = STRUCTURE_LABELS[logits.argmax(axis=-1), 0]
    initial_labels[~in_view] = 0
    bias_field = estimate_white_matter_field(image, initial_labels)
    image /= bias_field
    contrast = TissueContrast.from_labels(image, initial_labels)
    outputs = _run_network("serving_default", contrast.standardise_image(image), prior)
    posteriors, right_logit = outputs.pop("posteriors").copy(), outputs["right_logit"]
    _keep_largest_component(posteriors)
    labels = _compute_hard_labels(posteriors, right_logit)
    _relabel_cavities(posteriors, right_logit, labels)

    no_data = ~in_view | _find_masked_brain(image, labels)
    missing_ml = _sum_posteriors(posteriors[no_data], right_logit[no_data]) * grid.voxel_ml
    depth_mm = compute_hull_depth_mm(labels, grid.voxel_mm)
    coarse = CoarseSegmentation(grid, posteriors, right_logit, depth_mm, no_data & in_view, image, bias_field, contrast)
    segmentation = upsample_segmentation(scan, coarse)
    return SegmenterOutput(
        segmentation, template_grid, image, labels * ~no_data, no_data & (labels > 0), missing_ml, contrast.grey_ratio
    )


HEAD_MODELS = HeadModels(partial(register_to_template, predict=predict_correspondences), segment_scan)


def _run_network(signature: str, image: np.ndarray, prior: np.ndarray) -> dict[str, np.ndarray]:
    with _NETWORK_LOCK:
        outputs = load_segmenter()(signature, image=scale_network_input(image)[None], prior=prior[None])
    return {name: batch[0] for name, batch in outputs.items()}


def _compute_hard_labels(posteriors: np.ndarray, right_logit: np.ndarray) -> np.ndarray:
    return STRUCTURE_LABELS.take(2 * posteriors.argmax(axis=-1) + (right_logit > 0))


def _keep_largest_component(posteriors: np.ndarray) -> None:
    """Modify `posteriors` so that the foreground is its largest connected component, with the holes filled."""
    components, _ = ndimage.label(posteriors[..., 0] < 0.5)
    brain = fill_holes(components == 1 + np.bincount(components.ravel(), minlength=2)[1:].argmax())
    posteriors[~dilate_mask(brain, 2)] = np.eye(posteriors.shape[-1], dtype=np.float32)[0]
    posteriors[..., 0] *= dilate_mask(~brain, 2)


def _relabel_cavities(posteriors: np.ndarray, right_logit: np.ndarray, labels: np.ndarray) -> None:
    """Reassign ventricle to cortical CSF, in place, within each cavity. Its deep side resembles a large ventricle."""
    cores = find_cavity_cores(compute_label_mask(labels, "csf", "ventricle"))
    if not cores.any():
        return
    components, _ = ndimage.label(cores)
    sizes = np.maximum(np.bincount(components[cores]), 1)
    mean_posteriors = np.bincount(components[cores], posteriors[cores][:, _CSF]) / sizes
    cavity = dilate_mask(dilate_cavity_cores((mean_posteriors > _MIN_CAVITY_POSTERIOR)[components]), 1)
    posteriors[cavity, _CSF] += posteriors[cavity, _VENTRICLE]
    posteriors[cavity, _VENTRICLE] = 0
    labels[cavity] = _compute_hard_labels(posteriors[cavity], right_logit[cavity])


def _find_masked_brain(image: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the regions without signal in which the network predicts tissue, as in a zero-padded truncated scan."""
    no_signal = image < _MIN_SIGNAL
    tissue = compute_label_mask(labels, "cortex", "grey", "white", "other")
    masked_tissue = ndimage.binary_erosion(no_signal, iterations=2, mask=labels > 0) & tissue
    if np.count_nonzero(masked_tissue) < _MIN_MASKED_VOXEL_COUNT:
        return np.zeros_like(no_signal)
    return ndimage.binary_dilation(masked_tissue, iterations=4, mask=no_signal)


def _sum_posteriors(posteriors: np.ndarray, right_logit: np.ndarray) -> np.ndarray:
    """Return the expected voxel count (256,) of each foreground label, given `posteriors` (voxel, structure)."""
    counts = np.zeros(LABEL_COUNT)
    for side, is_on_side in enumerate((right_logit <= 0, right_logit > 0)):
        sums = posteriors[is_on_side, 1:].sum(axis=0, dtype=float)
        counts[STRUCTURE_LABELS[1 : len(sums) + 1, side]] += sums
    return counts
