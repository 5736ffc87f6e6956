"""The bundled coordinate network, run by NumPy."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import expit

from dani_tf.assets import COORDINATE_NET
from dani_tf.models.coordinate_net.architecture import (
    COORDINATE_UNIT_MM,
    INPUT_GRID,
    LAYERS,
    OUTPUT_GRID,
    apply_layers,
    normalise_intensity,
)
from data_tools.anatomy.template import BRAIN_CENTRE_MM
from data_tools.imaging.image import Image
from data_tools.imaging.resampling import resample_image
from data_tools.preprocessing.registration import Correspondences

Weights = dict[str, np.ndarray]


@cache
def _load_weights() -> Weights:
    with np.load(COORDINATE_NET) as file:
        return {name: value.astype(np.float32) for name, value in file.items()}


def run_network(volumes: np.ndarray, weights: Weights) -> np.ndarray:
    """Compute `apply_layers`, with each convolution as one matrix product (im2col)."""

    def apply_convolution(name: str, features: np.ndarray) -> np.ndarray:
        _, size, stride, relu = LAYERS[name]
        # "Same" padding puts an odd voxel at the far end.
        padding = (size - stride) // 2, (size - stride + 1) // 2
        padded = np.pad(features, [(0, 0), padding, padding, padding, (0, 0)])
        windows = sliding_window_view(padded, (size,) * 3, axis=(1, 2, 3))[:, ::stride, ::stride, ::stride]
        kernel = weights[f"{name}_kernel"]
        result = np.moveaxis(windows, 4, -1).reshape(-1, len(kernel)) @ kernel + weights[f"{name}_bias"]
        return (np.maximum(result, 0) if relu else result).reshape(*windows.shape[:4], -1)

    return apply_layers(volumes, apply_convolution, np)


def predict_correspondences(head: Image) -> Correspondences:
    """Predict template coordinates for the 256 mm cube about the origin of `head`, which is already smoothed."""
    volume = normalise_intensity(resample_image(head, INPUT_GRID).voxels.clip(0))
    outputs = run_network(volume[None], _load_weights()).reshape(-1, 4).T
    return Correspondences(
        source_mm=OUTPUT_GRID.compute_points_mm(),
        template_mm=COORDINATE_UNIT_MM * outputs[:3] + BRAIN_CENTRE_MM[:, None],
        intracranial_ml=expit(outputs[3]) * OUTPUT_GRID.voxel_ml,
    )
