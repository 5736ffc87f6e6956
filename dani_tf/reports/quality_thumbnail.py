"""The quality-control thumbnail that `prepare` stores for each scan."""

import io

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from dani_tf.reports.orthogonal_slices import OrthogonalSlices
from dani_tf.reports.raster import concatenate_images, convert_to_rgb, draw_texts
from data_tools.anatomy.template import TEMPLATE_GRID
from data_tools.preprocessing.normalisation import PreparedScan
from data_tools.preprocessing.quality_flags import sort_by_severity

# The thumbnail extends this far beyond the mask, to show excluded tissue. That is too little to reach the face.
_MARGIN_PIXELS = 4
_OUTLINE_RGB = (255, 140, 0)
_RING_RGB = (255, 40, 90)
_RING_RADIUS_PIXELS = 18


def render_quality_thumbnail(prepared: PreparedScan) -> bytes:
    """Render a JPEG of three views with the mask's outline, through the most severe focal flag, which is circled."""
    location_mm = next((flag.location_mm for flag in sort_by_severity(prepared.qc_flags) if flag.location_mm), None)
    sampler = OrthogonalSlices.from_scan(
        prepared.scan, prepared.labels, prepared.normalisation, location_mm=location_mm
    )
    views = [convert_to_rgb(view) for view in sampler.sample_views(prepared.scan.signal, margin_pixels=_MARGIN_PIXELS)]
    for view, mask in zip(views, sampler.masks, strict=True):
        view[mask & ~ndimage.binary_erosion(mask)] = _OUTLINE_RGB
    if location_mm:
        centre = prepared.normalisation.grid.get_transform_to(prepared.scan.grid) @ np.linalg.solve(
            TEMPLATE_GRID.affine, [*location_mm, 1]
        )
        views = [
            _draw_ring(view, coordinates, centre[:3])
            for view, coordinates in zip(views, sampler.coordinates, strict=True)
        ]
    image = concatenate_images(views)
    if len(views) > 1:
        image = draw_texts(image, {"L": (10, 12), "R": (views[0].shape[1] - 10, 12)}, 14)
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=80)
    return buffer.getvalue()


def _draw_ring(view: np.ndarray, coordinates: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Draw a ring around the pixel whose `coordinates` (3, row, column) in the scan are nearest to `centre`."""
    distances = np.linalg.norm(coordinates - centre[:, None, None], axis=0)
    y, x = divmod(int(distances.argmin()), distances.shape[1])
    image = Image.fromarray(view)
    corners = (x - _RING_RADIUS_PIXELS, y - _RING_RADIUS_PIXELS, x + _RING_RADIUS_PIXELS, y + _RING_RADIUS_PIXELS)
    ImageDraw.Draw(image).ellipse(corners, outline=_RING_RGB, width=2)
    return np.asarray(image)
