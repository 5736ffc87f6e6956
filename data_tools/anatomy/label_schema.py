"""The structures that dani segments, their MUSE labels, and the regions that it reports.

A *structure* covers both hemispheres, and has one label for each. A *region* is a named set of labels.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

# Labels are uint8, and an array "by label" has this many entries.
LABEL_COUNT = 256


@dataclass(frozen=True)
class Structure:
    """One anatomical structure, in both hemispheres.

    Attributes:
        name: As in `volumes.csv`, without `left_` or `right_`.
        tissue: background, csf, ventricle, cortex, grey (other grey matter), white or other.
        left: The output label in the left hemisphere.
        right: The output label in the right hemisphere. It equals `left` for a midline structure.
        merged_labels: The other MUSE labels that are mapped to this structure.
        parent: The structure of which this is a substructure, if any. The parent's labels then mark its remainder.
    """

    name: str
    tissue: str
    left: int
    right: int
    merged_labels: tuple[int, ...] = ()
    parent: str | None = None


def _merge_gyri(name: str, *right_labels: int, parent: str | None = None) -> Structure:
    """Create a cortical structure from MUSE gyri, labelled as the first. A left label is the right label plus 1."""
    first, *others = right_labels
    merged_labels = tuple(label + side for label in others for side in (0, 1))
    return Structure(name, "cortex", first + 1, first, merged_labels, parent)


STRUCTURES = (
    Structure("background", "background", 0, 0),
    Structure("cortical_csf", "csf", 1, 1, (46, 63, 64, 69)),
    Structure("lateral_ventricle", "ventricle", 52, 51),
    Structure("third_ventricle", "ventricle", 4, 4),
    Structure("fourth_ventricle", "ventricle", 11, 11),
    Structure("brainstem", "other", 35, 35),
    Structure("cerebellar_cortex", "grey", 39, 38, (71, 72, 73)),
    Structure("cerebellar_white_matter", "white", 41, 40),
    Structure("hippocampus", "grey", 48, 47),
    Structure("amygdala", "grey", 32, 31),
    Structure("caudate", "grey", 37, 36),
    Structure("accumbens", "grey", 30, 23, (75, 76)),
    Structure("putamen", "grey", 58, 57),
    Structure("pallidum", "grey", 56, 55),
    Structure("thalamus", "grey", 60, 59),
    Structure("ventral_diencephalon", "white", 62, 61),
    Structure("cerebral_white_matter", "white", 82, 81, tuple(range(83, 96))),
    _merge_gyri("frontal_cortex", 190, 104, 112, 118, 120, 124, 136, 140, 142, 146, 150, 152, 162, 164, 178, 182,
                186, 192, 204),
    _merge_gyri("parietal_cortex", 198, 106, 148, 174, 176, 194),
    _merge_gyri("temporal_cortex", 154, 180, 184, 200, 202, 206),
    _merge_gyri("occipital_cortex", 144, 108, 114, 128, 134, 156, 160, 196),
    _merge_gyri("cingulate_cortex", 138, 100),
    _merge_gyri("insular_cortex", 102, 172),
    # Substructures must follow all parent structures.
    Structure("temporal_horn", "ventricle", 50, 49, parent="lateral_ventricle"),
    _merge_gyri("entorhinal_cortex", 116, parent="temporal_cortex"),
    _merge_gyri("parahippocampal_cortex", 170, parent="temporal_cortex"),
    _merge_gyri("fusiform_cortex", 122, parent="temporal_cortex"),
    _merge_gyri("inferior_temporal_cortex", 132, parent="temporal_cortex"),
    _merge_gyri("precuneus", 168, parent="parietal_cortex"),
    _merge_gyri("posterior_cingulate_cortex", 166, parent="cingulate_cortex"),
    # MUSE has no such label. `label_sulcal_csf` separates it from the rest of the cortical CSF.
    Structure("sulcal_csf", "csf", 2, 2, parent="cortical_csf"),
)  # fmt: skip
STRUCTURE_NAMES = tuple(structure.name for structure in STRUCTURES)

# (structure, side): the output labels. Side 0 is left.
STRUCTURE_LABELS = np.array([(structure.left, structure.right) for structure in STRUCTURES], np.uint8)
# Every output label but the background's, in the order of stored volumes.
OUTPUT_LABELS = np.unique(STRUCTURE_LABELS[1:])
# The index in `STRUCTURES` of each MUSE label, and -1 for other values.
STRUCTURE_BY_LABEL = np.full(LABEL_COUNT, -1, np.int8)
for _index, _structure in enumerate(STRUCTURES):
    STRUCTURE_BY_LABEL[[_structure.left, _structure.right, *_structure.merged_labels]] = _index

# MUSE numbers the right side first, except for the basal forebrain. The vermis and the corpus callosum are midline
# labels: they count as left here, and `read_labels` splits them at the midsagittal plane.
_RIGHT_LABELS = [23, 31, 36, 38, 40, 47, 49, 51, 55, 57, 59, 61, 76, *range(81, 95, 2), *range(100, 208, 2)]
SIDE_BY_LABEL = np.isin(np.arange(LABEL_COUNT), _RIGHT_LABELS).astype(np.uint8)
MIDLINE_LABELS = (0, 1, 2, 4, 11, 35, 46, 63, 64, 69, 71, 72, 73, 95)
# The output label of each MUSE label, and 0 for other values.
CANONICAL_BY_LABEL = STRUCTURE_LABELS[np.maximum(STRUCTURE_BY_LABEL, 0), SIDE_BY_LABEL]

# The parent structures are those that are no substructure. Data and models of format 1 have only these.
PARENT_STRUCTURE_COUNT = sum(structure.parent is None for structure in STRUCTURES)
PARENT_BY_STRUCTURE = np.array([STRUCTURE_NAMES.index(structure.parent or structure.name) for structure in STRUCTURES])
PARENT_BY_LABEL = STRUCTURE_LABELS[PARENT_BY_STRUCTURE[np.maximum(STRUCTURE_BY_LABEL, 0)], SIDE_BY_LABEL]
PARENT_OUTPUT_LABELS = np.unique(PARENT_BY_LABEL[OUTPUT_LABELS])


def get_labels(*kinds: str) -> tuple[int, ...]:
    """Return the output labels of every structure whose name, tissue or parent is in `kinds`."""
    selected = (
        structure for structure in STRUCTURES if {structure.name, structure.tissue, structure.parent} & {*kinds}
    )
    return tuple(dict.fromkeys(label for structure in selected for label in (structure.left, structure.right)))


def build_label_lookup(*kinds: str) -> np.ndarray:
    """Return whether each label (256,) is in `get_labels(*kinds)`."""
    return np.isin(np.arange(LABEL_COUNT), get_labels(*kinds))


def compute_label_mask(labels: np.ndarray, *kinds: str) -> np.ndarray:
    """Return whether each element of `labels` is in `get_labels(*kinds)`."""
    return build_label_lookup(*kinds)[labels.astype(np.uint8, copy=False)]


def _split_by_side(name: str, structures: list[Structure]) -> dict[str, tuple[int, ...]]:
    """Return the left and right regions of the union of `structures`, or one region if they are midline structures."""
    left = tuple(structure.left for structure in structures)
    right = tuple(structure.right for structure in structures)
    return {name: left} if left == right else {f"left_{name}": left, f"right_{name}": right}


def _build_structure_regions() -> tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]:
    """Return the regions of the parent structures, and those of the substructures and their parents' remainders."""
    parent_regions: dict[str, tuple[int, ...]] = {}
    subregions: dict[str, tuple[int, ...]] = {}
    for parent in STRUCTURES[1:PARENT_STRUCTURE_COUNT]:
        substructures = [structure for structure in STRUCTURES if structure.parent == parent.name]
        parent_regions |= _split_by_side(parent.name, [parent, *substructures])
        for substructure in substructures:
            subregions |= _split_by_side(substructure.name, [substructure])
        if substructures:
            remainder_name = "outer_csf" if parent.name == "cortical_csf" else f"other_{parent.name}"
            subregions |= _split_by_side(remainder_name, [parent])
    return parent_regions, subregions


_PARENT_STRUCTURE_REGIONS, _SUBREGIONS = _build_structure_regions()
UNION_REGIONS = {
    "ventricles": get_labels("ventricle"),
    "peripheral_grey_matter": get_labels("cortex"),
    "grey_matter": get_labels("cortex", "grey"),
    "white_matter": get_labels("white"),
    "total_brain": get_labels("cortex", "grey", "white"),
    "intracranial": tuple(OUTPUT_LABELS.tolist()),
}
# The labels of every region of `volumes.csv`.
REGIONS = UNION_REGIONS | _PARENT_STRUCTURE_REGIONS | _SUBREGIONS
# `REGIONS`, and the bilateral regions that requests and rate tables may name, such as `hippocampus`.
REGION_LABELS = REGIONS | {
    name.removeprefix("left_"): (*labels, *REGIONS[name.replace("left_", "right_")])
    for name, labels in REGIONS.items()
    if name.startswith("left_")
}
PARENT_REGIONS = (*UNION_REGIONS, *_PARENT_STRUCTURE_REGIONS)
# One region for each of `OUTPUT_LABELS`.
SINGLE_LABEL_REGIONS = {region: labels for region, labels in REGIONS.items() if len(labels) == 1}
PAPER_REGIONS = (
    "left_hippocampus",
    "right_hippocampus",
    "peripheral_grey_matter",
    "ventricles",
    "grey_matter",
    "white_matter",
)
# The regions that intensity clustering distinguishes without an atlas.
TISSUE_REGIONS = ("ventricles", "grey_matter", "white_matter", "total_brain", "intracranial")


def build_region_matrix(regions: Iterable[str]) -> np.ndarray:
    """Return the float32 indicator matrix (256, region), whose product with values by label sums them by region."""
    return np.array([np.isin(np.arange(LABEL_COUNT), REGION_LABELS[region]) for region in regions], np.float32).T
