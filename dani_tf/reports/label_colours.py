"""The colours of the labels."""

import colorsys

import numpy as np

from data_tools.anatomy.label_schema import STRUCTURE_BY_LABEL, STRUCTURES

# The range of hues of each tissue's structures, as fractions of the colour wheel.
_HUE_RANGES = {
    "csf": (0.52, 0.62),
    "ventricle": (0.66, 0.8),
    "cortex": (0.88, 1.4),
    "grey": (0.05, 0.95),
    "white": (0.12, 0.2),
    "other": (0.08, 0.08),
}


def _build_colour_table() -> np.ndarray:
    """Return uint8 RGB (256, 3) by label. Both sides of a structure have one colour."""
    colours = np.zeros((len(STRUCTURES), 3))
    for tissue, (first, last) in _HUE_RANGES.items():
        indices = [index for index, structure in enumerate(STRUCTURES) if structure.tissue == tissue]
        for index, hue in zip(indices, np.linspace(first, last, len(indices)), strict=True):
            saturation = 0.15 if tissue == "white" else 0.9
            colours[index] = colorsys.hsv_to_rgb(hue % 1, saturation, 1 - 0.3 * (index % 2))
    return np.asarray(255 * colours[STRUCTURE_BY_LABEL], np.uint8)


LABEL_COLOURS = _build_colour_table()
