"""The pages of `denoise apply` and `denoise evaluate`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dani_tf.analysis.brain_crop import MAX_DISPLAY_INTENSITY
from dani_tf.analysis.denoising_effect import DenoisingEffect, TissueMasks
from dani_tf.reports.page import encode_image_url, write_page
from dani_tf.reports.raster import add_title, concatenate_images, convert_to_rgb, encode_png, resize_to_height
from data_tools.imaging.grid import compute_bounding_box
from data_tools.imaging.image import Scan
from data_tools.io.files import write_bytes

_METHOD_TITLES = {
    "noisy": "Noisy",
    "bilateral": "Bilateral (for SUSAN)",
    "non_local_means": "Non-local means",
    "model": "Denoiser",
    "clean": "Clean",
}
# Each view's position as a fraction of the brain's extent: through the ventricles, and just off the midline.
_SLICE_FRACTIONS = {"Axial": 0.58, "Coronal": 0.5, "Sagittal": 0.42}
_PIXEL_MM = 0.4
_FIGURE_ROW_PIXELS = 260
# The residual is black or white at this many times its RMS.
_RESIDUAL_RANGE = 3


def write_denoising_report(
    output_directory: Path, metrics: Mapping[str, Any], views: Mapping[float, Mapping[str, np.ndarray]]
) -> None:
    """Write the figure and page of `denoise evaluate`. `views` has an axial slice for each SNR and method."""
    rows = []
    for snr, views_by_method in views.items():
        titles = _METHOD_TITLES | {"noisy": f"Noisy, SNR {snr:g}"}
        rows.append(
            concatenate_images(
                [
                    add_title(resize_to_height(convert_to_rgb(view[::-1]), _FIGURE_ROW_PIXELS), titles[name])
                    for name, view in views_by_method.items()
                ]
            )
        )
    figure = concatenate_images(rows, 0)
    write_bytes(output_directory / "figure.png", encode_png(figure))
    write_page(
        output_directory / "report.html",
        "denoising.html",
        metrics=metrics,
        titles=_METHOD_TITLES,
        figure=encode_image_url(figure),
    )


def write_residual_page(path: Path, scan: Scan, denoised: np.ndarray) -> None:
    """Write a scan before and after denoising, and the residual. `denoised` is on the scan's grid, in its units."""
    masks = TissueMasks.from_scan(scan)
    name = Path(scan.name).name
    if not masks.brain.any():
        write_page(path, "residual.html", name=name, effect=None)
        return
    residual = scan.voxels - denoised
    effect = DenoisingEffect.from_images(scan.signal, scan.signal - residual, masks)
    box = compute_bounding_box(masks.brain, 2)
    white_matter_intensity = np.percentile(scan.signal[masks.brain], 90)
    before = scan.signal[box] / white_matter_intensity
    residual = residual[box] / white_matter_intensity
    brain = masks.brain[box]
    limit = max(_RESIDUAL_RANGE * float(np.sqrt(np.mean(np.square(residual[brain])))), 1e-3)
    mid_grey = MAX_DISPLAY_INTENSITY / 2
    volumes = {"Before": before, "After": before - residual, "Residual": mid_grey * (1 + residual / limit)}
    figures = {}
    for axis, (title, fraction) in enumerate(_SLICE_FRACTIONS.items()):
        view_shape = np.delete(brain.shape, axis)
        if view_shape.min() > 1:
            index = int(fraction * brain.shape[axis])
            height, width = np.ceil(view_shape * np.delete(scan.grid.voxel_mm, axis) / _PIXEL_MM).astype(int)
            panels = []
            for label, volume in volumes.items():
                view = Image.fromarray(convert_to_rgb((volume.take(index, axis) * brain.take(index, axis))[::-1]))
                # Interpolation would smooth the noise that the figure is meant to show.
                panels.append(add_title(np.asarray(view.resize((width, height), Image.Resampling.NEAREST)), label))
            figures[title] = encode_image_url(concatenate_images(panels))
    write_page(path, "residual.html", name=name, effect=effect, figures=figures, limit=limit)
