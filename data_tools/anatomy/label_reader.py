"""Reading a cohort's label images, and converting them to dani's labels."""

from pathlib import Path

import numpy as np

from data_tools.anatomy.csf import label_sulcal_csf
from data_tools.anatomy.label_schema import (
    CANONICAL_BY_LABEL,
    LABEL_COUNT,
    STRUCTURE_BY_LABEL,
    STRUCTURE_LABELS,
    STRUCTURE_NAMES,
    get_labels,
)
from data_tools.errors import require
from data_tools.imaging.image import Image, Scan
from data_tools.imaging.resampling import resample_image
from data_tools.io.image_reader import read_scan

# FreeSurfer's lookup table, which SynthSeg also uses: (left labels, right labels).
_ASEG_LABELS_BY_STRUCTURE: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {
    "background": ((0,), ()),
    "cortical_csf": ((24, 30, 72, 85), (62,)),
    "lateral_ventricle": ((4, 31), (43, 63)),
    "temporal_horn": ((5,), (44,)),
    "third_ventricle": ((14,), ()),
    "fourth_ventricle": ((15,), ()),
    "brainstem": ((16,), ()),
    "cerebellar_cortex": ((8,), (47,)),
    "cerebellar_white_matter": ((7,), (46,)),
    "hippocampus": ((17,), (53,)),
    "amygdala": ((18,), (54,)),
    "caudate": ((11,), (50,)),
    "accumbens": ((26,), (58,)),
    "putamen": ((12,), (51,)),
    "pallidum": ((13,), (52,)),
    "thalamus": ((9, 10), (48, 49)),
    "ventral_diencephalon": ((28,), (60,)),
    "cerebral_white_matter": ((2, 25, 29, 77, 78, 80, 81, 251, 252, 253, 254, 255), (41, 57, 61, 79, 82)),
    # An unparcellated cortex is mapped to one label.
    "frontal_cortex": ((3,), (42,)),
}
# Desikan-Killiany parcels: 1000 + n on the left, 2000 + n on the right.
_PARCELS_BY_STRUCTURE = {
    "frontal_cortex": (0, 3, 4, 12, 14, 17, 18, 19, 20, 24, 27, 28, 32),
    "parietal_cortex": (8, 22, 29, 31),
    "temporal_cortex": (1, 15, 30, 33, 34),
    "occipital_cortex": (5, 11, 13, 21),
    "cingulate_cortex": (2, 23, 26),
    "insular_cortex": (35,),
    "entorhinal_cortex": (6,),
    "fusiform_cortex": (7,),
    "inferior_temporal_cortex": (9,),
    "parahippocampal_cortex": (16,),
    "precuneus": (25,),
    # MUSE's posterior cingulate is FreeSurfer's isthmus. FreeSurfer's posterior cingulate is MUSE's middle one.
    "posterior_cingulate_cortex": (10,),
}
# The unlateralised labels of lateralised structures. FreeSurfer's are the hypointensities and the corpus callosum.
_UNLATERALISED_LABELS = {"muse": (71, 72, 73, 95), "freesurfer": (77, 80, 251, 252, 253, 254, 255)}
_MAX_UNKNOWN_FRACTION = 0.005
_MIN_OVERLAP_FRACTION = 0.7


def _build_scheme_lookup(scheme: str) -> np.ndarray:
    """Return dani's label for each label of `scheme`, or -1. The last entry applies to all larger labels."""
    lookup = np.full(3000, -1, np.int16)
    if scheme == "muse":
        lookup[:LABEL_COUNT] = np.where(STRUCTURE_BY_LABEL >= 0, CANONICAL_BY_LABEL.astype(int), -1)
        return lookup
    for side in (0, 1):
        for name, labels in _ASEG_LABELS_BY_STRUCTURE.items():
            lookup[list(labels[side])] = STRUCTURE_LABELS[STRUCTURE_NAMES.index(name), side]
        for name, parcels in _PARCELS_BY_STRUCTURE.items():
            lookup[1000 * (side + 1) + np.array(parcels)] = STRUCTURE_LABELS[STRUCTURE_NAMES.index(name), side]
    return lookup


def read_labels(path: Path, scan: Scan, scheme: str) -> np.ndarray:
    """Read the label image at `path`, numbered by `scheme`, as dani's uint8 labels on the grid of `scan`.

    Raises:
        DaniError: If the image is not a label image of `scheme`, or does not overlap the brain in `scan`.
    """
    label_scan = read_scan(path)
    scheme_labels = np.rint(label_scan.voxels).astype(np.int32)
    require(
        np.abs(label_scan.voxels - scheme_labels).max() < 0.05 and scheme_labels.min() >= 0,
        f"{path} is no label image: it contains fractional or negative values.",
    )
    labels = _build_scheme_lookup(scheme).take(scheme_labels, mode="clip")
    unknown_labels = scheme_labels[labels < 0]
    require(
        unknown_labels.size <= _MAX_UNKNOWN_FRACTION * np.count_nonzero(scheme_labels),
        f"{path} does not fit --label_scheme={scheme}, which has no label "
        f"{', '.join(map(str, np.unique(unknown_labels)[:8]))}. Choose between muse, freesurfer and synthseg.",
    )
    is_unlateralised = np.isin(scheme_labels, _UNLATERALISED_LABELS["muse" if scheme == "muse" else "freesurfer"])
    labels = _split_at_midline(np.maximum(labels, 0).astype(np.uint8), is_unlateralised)
    if not label_scan.grid.is_equivalent_to(scan.grid):
        labels = resample_image(Image(labels, label_scan.grid), scan.grid, order=0).voxels
    require(
        labels.any() and np.mean(scan.signal[labels > 0] > 0) > _MIN_OVERLAP_FRACTION,
        f"The labels in {path} do not lie on the brain in {scan.name}. Check the table's `labels` column.",
    )
    return label_sulcal_csf(labels, scan.grid.voxel_mm)


def _split_at_midline(labels: np.ndarray, is_unlateralised: np.ndarray) -> np.ndarray:
    """Relabel, in place, each unlateralised voxel by its side of the plane between the hemispheres' white matter."""
    left, right = (np.argwhere((labels == label) & ~is_unlateralised) for label in get_labels("cerebral_white_matter"))
    if not (is_unlateralised.any() and len(left) and len(right)):
        return labels
    # Fisher's linear discriminant is invariant to the head's rotation, and tolerates asymmetric hemispheres.
    normal = np.linalg.pinv(np.cov(left.T) + np.cov(right.T)) @ (right.mean(axis=0) - left.mean(axis=0))
    is_right = (np.argwhere(is_unlateralised) - (left.mean(axis=0) + right.mean(axis=0)) / 2) @ normal > 0
    labels[is_unlateralised] = STRUCTURE_LABELS[STRUCTURE_BY_LABEL[labels[is_unlateralised]], is_right.astype(int)]
    return labels
