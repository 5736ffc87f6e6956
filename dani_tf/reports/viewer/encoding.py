"""Encoding quantised images as JSON of bounded size. `static/volume.js` decodes them."""

import base64
import io
import math
from dataclasses import replace
from typing import Any

import numpy as np
from isal import isal_zlib
from PIL import Image

from dani_tf.analysis.brain_crop import QuantisedImage
from data_tools.imaging.grid import Grid

# The first of these JPEG qualities that fits is used. If none does, the voxels are made larger.
_JPEG_QUALITIES = (85, 70, 50)
# A single slice is small at any quality, and is viewed closely, so this quality is tried first.
_SLICE_QUALITY = 97
# Below this rate, JPEG's block artefacts look worse than downsampling.
_MIN_BYTES_PER_VOXEL = 0.04
# A brain at 0.7 mm. Safari cannot read back an image of over 16 million pixels.
_MAX_VOXEL_COUNT = 13_000_000


def encode_labels(image: QuantisedImage, max_bytes: int) -> dict[str, Any]:
    """Encode labels losslessly by deflate, downsampled until they take at most `max_bytes`."""
    if image.voxels.size <= _MAX_VOXEL_COUNT:
        deflated = _encode_base64(isal_zlib.compress(image.voxels.tobytes(), 2))
        if len(deflated) <= max_bytes:
            return _describe_image(image) | {"deflated": deflated}
    return encode_labels(_downsample_finest_axis(image, average=False), max_bytes)


def encode_image(image: QuantisedImage, max_bytes: int) -> dict[str, Any]:
    """Encode all slices as one JPEG montage, downsampled until it takes at most `max_bytes` of the page."""
    # Base64 encodes three bytes as four characters.
    max_jpeg_bytes = max_bytes * 3 // 4
    if image.voxels.size <= min(_MAX_VOXEL_COUNT, max_jpeg_bytes / _MIN_BYTES_PER_VOXEL):
        tile_columns = math.ceil(math.sqrt(len(image.voxels)))
        montage = Image.fromarray(_build_montage(image, tile_columns))
        for quality in (_SLICE_QUALITY, *_JPEG_QUALITIES) if len(image.voxels) == 1 else _JPEG_QUALITIES:
            buffer = io.BytesIO()
            montage.save(buffer, "JPEG", quality=quality)
            if buffer.tell() <= max_jpeg_bytes:
                return _describe_image(image) | {"jpeg": _encode_base64(buffer.getvalue()), "tileColumns": tile_columns}
    return encode_image(_downsample_finest_axis(image, average=True), max_bytes)


def _describe_image(image: QuantisedImage) -> dict[str, Any]:
    return {
        "shape": [int(length) for length in image.voxels.shape],
        "toVoxels": np.linalg.inv(image.grid.affine)[:3].tolist(),
        "toMillimetres": image.grid.affine[:3].tolist(),
        "scale": image.scale,
        "zeroPoint": image.zero_point,
    }


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _build_montage(image: QuantisedImage, tile_columns: int) -> np.ndarray:
    slice_count, rows, columns = image.voxels.shape
    tile_rows = math.ceil(slice_count / tile_columns)
    slices = np.pad(
        image.voxels, ((0, tile_rows * tile_columns - slice_count), (0, 0), (0, 0)), constant_values=image.zero_point
    )
    return (
        slices.reshape(tile_rows, tile_columns, rows, columns)
        .swapaxes(1, 2)
        .reshape(tile_rows * rows, tile_columns * columns)
    )


def _downsample_finest_axis(image: QuantisedImage, *, average: bool) -> QuantisedImage:
    """Halve the voxel count along the axis with the smallest voxels, by averaging or by decimation."""
    axis = int(np.argmin(np.where(np.array(image.grid.shape) > 1, image.grid.voxel_mm, np.inf)))
    slices = np.moveaxis(image.voxels, axis, 0)
    first, second = slices[:-1:2], slices[1::2]
    voxels = np.moveaxis((first.astype(np.uint16) + second) // 2 if average else first, 0, axis).astype(np.uint8)
    scaling = np.eye(4)
    scaling[axis, axis] = 2
    scaling[axis, 3] = 0.5 if average else 0
    return replace(image, voxels=voxels, grid=Grid(voxels.shape, image.grid.affine @ scaling))
