"""The data that the viewer displays for one brain."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import linalg

from dani_tf.analysis.brain_crop import QuantisedImage
from dani_tf.reports.label_colours import LABEL_COLOURS
from dani_tf.reports.page import format_region
from dani_tf.reports.viewer.encoding import encode_image, encode_labels
from data_tools.anatomy.label_schema import REGIONS
from data_tools.anatomy.template import TEMPLATE_GRID
from data_tools.imaging.grid import Grid
from data_tools.preprocessing.quality_flags import QcFlag

# The byte budget of a scene's images. A page must stay under 15 MB with its tables and figures.
MAX_SCENE_BYTES = 12_000_000
# The possible limits of a colour scale.
_PERCENT_LIMITS = (2, 5, 10, 20, 50, 100)


@dataclass(frozen=True, eq=False)
class Frame:
    """The brain at one time.

    Attributes:
        title: Its caption, such as "Age 75".
        image: A real scan or, with `delta`, the scan that the frame was simulated from.
        delta: A simulated intensity change.
        is_simulated: Whether the viewer marks it as simulated or as real. With None, it is unmarked.
        time: Its position on the time axis.
        tick: Its label on that axis.
        captions: The caption's text for each region.
    """

    title: str
    image: QuantisedImage
    delta: QuantisedImage | None = None
    is_simulated: bool | None = False
    time: float = 0.0
    tick: str = ""
    captions: Mapping[str, str] = field(default_factory=dict)

    def to_json(self, image_indices: Mapping[QuantisedImage, int]) -> dict[str, Any]:
        return {
            "title": self.title,
            "image": image_indices[self.image],
            "delta": self.delta and image_indices[self.delta],
            "simulated": self.is_simulated,
            "time": self.time,
            "tick": self.tick,
            "captions": self.captions,
        }


@dataclass(frozen=True, eq=False)
class Overlay:
    """A colour map of change from -`limit` to +`limit` percent, whose ends are labelled `low` and `high`.

    It displays `percents` if given, and otherwise each frame's intensity minus that of `reference`.
    """

    title: str
    limit: float
    low: str
    high: str
    percents: QuantisedImage | None = None
    reference: QuantisedImage | None = None

    def to_json(self, image_indices: Mapping[QuantisedImage, int]) -> dict[str, Any]:
        return {
            "title": self.title,
            "limit": self.limit,
            "low": self.low,
            "high": self.high,
            "percents": self.percents and image_indices[self.percents],
            "reference": self.reference and image_indices[self.reference],
        }


def build_volume_overlay(title: str, percents: np.ndarray, grid: Grid, *, covered_percent: float) -> Overlay:
    """Build the overlay of a volume change map, with the smallest round limit that covers `covered_percent`."""
    limit = next((limit for limit in _PERCENT_LIMITS if covered_percent <= limit), _PERCENT_LIMITS[-1])
    return Overlay(
        title, limit, "shrank", "grew", percents=QuantisedImage.from_signed_values(percents, grid, limit=2 * limit)
    )


def locate_qc_flags(qc_flags: Iterable[QcFlag], prepared_grid: Grid) -> dict[str, np.ndarray]:
    """Return each focal flag's location in scanner millimetres. `prepared_grid` is the template's grid in those."""
    from_template = prepared_grid.affine @ np.linalg.inv(TEMPLATE_GRID.affine)
    return {flag.title: from_template[:3] @ [*flag.location_mm, 1] for flag in qc_flags if flag.location_mm}


@dataclass(frozen=True, eq=False)
class Scene:
    """Images and locations in one space of millimetres. The images need not share a grid.

    Attributes:
        series: The frames by title, such as a scenario's. The series are shown side by side, and have equal times.
        labels: MUSE labels.
        regions: The regions that a reader can navigate to.
        anatomical_grid: A grid whose axes run superior, anterior and right. The slices are sampled along them.
        overlay: The change map. The viewer opens with it on or, without one, with the labels on.
        locations: Other points to navigate to, by title. The viewer opens at the first.
        initial_region: The region that the viewer opens at, if there are no `locations`.
        initial_frame: The index of the frame that it opens at.
        axis: The name of the time axis.
        labels_note: A sentence on which scan the labels belong to.
    """

    series: Mapping[str, Sequence[Frame]]
    labels: QuantisedImage
    regions: Sequence[str]
    anatomical_grid: Grid
    overlay: Overlay | None = None
    locations: Mapping[str, np.ndarray] = field(default_factory=dict)
    initial_region: str = ""
    initial_frame: int = 0
    axis: str = "Age"
    labels_note: str = ""

    def to_json(self, max_bytes: int = MAX_SCENE_BYTES) -> dict[str, Any]:
        """Encode the scene for `static/viewer.js`, in RAS millimetres along the axes of `anatomical_grid`."""
        rotation = np.eye(4)
        rotation[:3, :3] = linalg.polar(self.anatomical_grid.affine[:3, 2::-1] / self.anatomical_grid.voxel_mm[::-1])[
            0
        ].T
        labels = encode_labels(self.labels.apply_transform(rotation), max_bytes // 3)
        images = self._get_image_weights()
        bytes_per_weight = (max_bytes - len(labels["deflated"])) // sum(images.values())
        image_indices = {image: index for index, image in enumerate(images)}

        # A region that this subsampling misses is too small to navigate to.
        is_present = np.zeros(256, bool)
        is_present[self.labels.voxels[:, ::2, ::2]] = True
        return {
            "images": [
                encode_image(image.apply_transform(rotation), bytes_per_weight * weight)
                for image, weight in images.items()
            ],
            "labels": labels,
            "series": [
                {"title": title, "frames": [frame.to_json(image_indices) for frame in frames]}
                for title, frames in self.series.items()
            ],
            "overlay": self.overlay and self.overlay.to_json(image_indices),
            "regions": [
                {"name": name, "title": format_region(name), "labels": REGIONS[name]}
                for name in self.regions
                if is_present[list(REGIONS[name])].any()
            ],
            "colours": LABEL_COLOURS.ravel().tolist(),
            "locations": [
                {"title": title, "point": (rotation[:3, :3] @ mm).tolist()} for title, mm in self.locations.items()
            ],
            "initialRegion": self.initial_region,
            "initialFrame": self.initial_frame,
            "axis": self.axis,
            "labelsNote": self.labels_note,
        }

    def _get_image_weights(self) -> dict[QuantisedImage, int]:
        """Return each image except the labels, with its weight in the byte budget. A scan outweighs a change map."""
        frames = [frame for frames in self.series.values() for frame in frames]
        changes = [*(frame.delta for frame in frames), self.overlay.percents if self.overlay else None]
        return {frame.image: 3 for frame in frames} | {change: 1 for change in changes if change}
