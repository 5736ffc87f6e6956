"""The slices that the published method models, and their normalisation for its networks."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from dani_tf.models.ageing.metadata import ModelMetadata
from data_tools.imaging.grid import Grid
from data_tools.imaging.image import Image
from data_tools.imaging.resampling import resample_image

# The template's z coordinates of the centre of the cerebrum, and of the inferior end of the hippocampi.
_CENTRE_MM = 17.0
_HIPPOCAMPUS_MM = -32.0
# The z-score that maps to a network input of 1.
_MAX_Z_SCORE = 3.0


@dataclass(frozen=True, eq=False)
class SliceStack:
    """Slice model n generates slice `indices[n]` of `prepared_grid`, resampled to `size` by `size` pixels."""

    prepared_grid: Grid
    indices: range
    size: int

    @classmethod
    def from_metadata(cls, metadata: ModelMetadata) -> Self:
        """Centre the stack on the cerebrum, low enough to include the hippocampi. For aligned data, on the grid."""
        grid = metadata.space.grid
        settings = metadata.settings
        depth = grid.shape[0]
        count = min(settings["slice_count"], depth)
        step = min(settings["slice_step"], depth // count)
        span = (count - 1) * step
        first = (depth - span) // 2
        if not metadata.space.aligned:
            centre, lowest = (np.linalg.solve(grid.affine, [0, 0, mm, 1])[0] for mm in (_CENTRE_MM, _HIPPOCAMPUS_MM))
            first = round(min(centre - span / 2, lowest if count > 1 else centre))
        first = int(np.clip(first, 0, depth - 1 - span))
        return cls(grid, range(first, first + span + 1, step), settings["image_size"])

    def build_grid(self, prepared_grid: Grid) -> Grid:
        """The grid of the stack, in the space of `prepared_grid`, which may be a scan's own."""
        zooms = np.array(prepared_grid.shape[1:]) / self.size
        to_prepared = np.diag([self.indices.step, *zooms, 1.0])
        to_prepared[:3, 3] = [self.indices.start, *(zooms - 1) / 2]
        return Grid((len(self.indices), self.size, self.size), prepared_grid.affine @ to_prepared)

    def convert_to_network_input(
        self, slices: np.ndarray, mean: float | np.ndarray, sd: float | np.ndarray
    ) -> np.ndarray:
        """Prepared `slices` (slice, row, column) as resampled z-scores in [-1, 1], with the background at -1."""
        shifted = np.where(slices > 0, np.clip((slices - mean) / (_MAX_Z_SCORE * sd), -1, 1) + 1, 0).astype(np.float32)
        to_prepared = self.build_grid(self.prepared_grid).get_transform_to(self.prepared_grid)
        to_prepared[0] = [1, 0, 0, 0]
        image = Image(shifted[:, None], Grid((1, *slices.shape[1:]), np.eye(4)))
        return resample_image(image, Grid((1, self.size, self.size), to_prepared), antialias=True).voxels[:, 0] - 1

    @staticmethod
    def from_network_output(values: np.ndarray, mean: float, sd: float) -> np.ndarray:
        """Prepared intensities from `values` in [-1, 1], given the brain's `mean` and `sd`."""
        return np.maximum(mean + _MAX_Z_SCORE * sd * values, 0)

    @staticmethod
    def get_model_directory(saved_model: Path, model_index: int) -> Path:
        return saved_model / f"slice_{model_index:03d}"

    def format_missing_models(self, saved_model: Path) -> str:
        """The indices of the models that are not exported, as ranges such as `0-46, 48`."""
        missing = [n for n in range(len(self.indices)) if not self.get_model_directory(saved_model, n).exists()]
        groups = itertools.groupby(enumerate(missing), lambda pair: pair[1] - pair[0])
        ranges = ([index for _, index in group] for _, group in groups)
        return ", ".join(f"{indices[0]}-{indices[-1]}" if indices[1:] else str(indices[0]) for indices in ranges)
