"""A small U-Net that regresses template coordinates (Gopinath et al. 2024, "Registration by regression").

The topology is written once, over an array library: Keras trains it and NumPy runs it. So a scan is registered, or
rejected, while TensorFlow is still being imported.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from data_tools.imaging.grid import Grid

# The field of view of the input and of the output, about a centre that the caller chooses.
INPUT_GRID = Grid.create_axial((32, 32, 32), voxel_mm=8.0, centre_mm=(0, 0, 0))
OUTPUT_GRID = Grid.create_axial((16, 16, 16), voxel_mm=16.0, centre_mm=(0, 0, 0))
# Coordinates are predicted in this unit, relative to the centre of the template's brain.
COORDINATE_UNIT_MM = 50.0


class LayerSpec(NamedTuple):
    """A 3D convolution with "same" padding, `width` output channels and a cubic kernel of `size` voxels."""

    width: int
    size: int = 3
    stride: int = 1
    relu: bool = True


LAYERS = {
    "down_16mm": LayerSpec(24, size=4, stride=2),
    "encode_16mm": LayerSpec(24),
    "down_32mm": LayerSpec(48, stride=2),
    "encode_32mm": LayerSpec(48),
    "down_64mm": LayerSpec(64, stride=2),
    "encode_64mm": LayerSpec(64),
    "decode_64mm": LayerSpec(64),
    "up_32mm": LayerSpec(8 * 48, size=1, relu=False),
    "decode_32mm": LayerSpec(48),
    "up_16mm": LayerSpec(8 * 24, size=1, relu=False),
    "decode_16mm": LayerSpec(24),
    "output": LayerSpec(4, size=1, relu=False),
}


def apply_layers(volumes: Any, apply_convolution: Callable[[str, Any], Any], ops: ModuleType) -> Any:
    """Compute the forward pass.

    Args:
        volumes: (batch, *INPUT_GRID.shape, 1), from `normalise_intensity`.
        apply_convolution: Applies the layer of `LAYERS` that has the given name.
        ops: `numpy` or `keras.ops`.

    Returns:
        (batch, *OUTPUT_GRID.shape, 4): the template coordinates |x|, y and z, and the logit of being intracranial.
        A brain is nearly symmetric, so the sign of x is hard to learn. It follows from the handedness of the axes.
    """

    def add_residual(name: str, features: Any) -> Any:
        return features + apply_convolution(name, features)

    def upsample_features(name: str, features: Any) -> Any:
        """Apply a transposed convolution of size and stride 2."""
        size = features.shape[1]
        width = LAYERS[name].width // 8
        blocks = ops.reshape(apply_convolution(name, features), (-1, size, size, size, 2, 2, 2 * width))
        return ops.reshape(ops.transpose(blocks, (0, 1, 4, 2, 5, 3, 6)), (-1, *[2 * size] * 3, width))

    at_16mm = add_residual("encode_16mm", apply_convolution("down_16mm", volumes))
    at_32mm = add_residual("encode_32mm", apply_convolution("down_32mm", at_16mm))
    at_64mm = add_residual("decode_64mm", add_residual("encode_64mm", apply_convolution("down_64mm", at_32mm)))
    features = add_residual("decode_32mm", upsample_features("up_32mm", at_64mm) + at_32mm)
    features = add_residual("decode_16mm", upsample_features("up_16mm", features) + at_16mm)
    return apply_convolution("output", features)


def normalise_intensity(volume: np.ndarray) -> np.ndarray:
    """Return a non-negative `volume` as the network's one channel, with the median of its foreground at 1."""
    foreground = volume[volume > volume.mean()]
    median = np.median(foreground) if foreground.size else 1.0
    return np.minimum(volume / median, 3).astype(np.float32)[..., None]
