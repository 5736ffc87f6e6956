"""A trained DCGAN, loaded for inference."""

from functools import cached_property
from pathlib import Path
from typing import Any, Self

import nibabel as nib
import numpy as np

from dani_tf.training.saved_model import SavedModel, find_model
from data_tools.imaging.grid import Grid
from data_tools.imaging.image import Scan
from data_tools.io.files import PathLike

# Holds the path of the training data, for the novelty check. It is beside the exported model, not in it.
DATA_PATH_FILE = "data_path.txt"
_BATCH_SIZE = 50


class Synthesizer:
    """A trained DCGAN. Slices are (slice, row, column): rows run forward, columns right, and white matter is 1.

    Example:
        >>> synthesizer = Synthesizer.load("gan")
        >>> slices = synthesizer.draw(synthesizer.latents(8, seed=1))
    """

    def __init__(self, directory: Path, metadata: dict[str, Any]) -> None:
        self.directory = directory
        self.metadata = metadata
        self.grid = Grid.from_json(metadata["grid"])

    @classmethod
    def load(cls, run: PathLike) -> Self:
        """Open `run`, which is the output directory of `train_synthesizer` or its `saved_model`."""
        return cls(*find_model(run, "synthesis"))

    @cached_property
    def saved_model(self) -> SavedModel:
        return SavedModel(self.directory)

    def latents(self, count: int, seed: int = 0) -> np.ndarray:
        """`count` random inputs for `draw`, as (slice, latent). The same `seed` gives the same ones."""
        return np.random.default_rng(seed).uniform(-1, 1, (count, self.metadata["latent"]))

    def draw(self, latents: np.ndarray) -> np.ndarray:
        """One slice for each row of `latents`."""
        batches = np.split(latents, range(_BATCH_SIZE, len(latents), _BATCH_SIZE))
        return np.concatenate([self.saved_model(latent=batch)["slices"] for batch in batches])

    def draw_interpolation(self, latents: np.ndarray, step_count: int) -> np.ndarray:
        """`step_count` slices from each of `latents` to the next, in a loop, by spherical interpolation.

        Unlike linear interpolation, it preserves the norm of independent latents.
        """
        angles = np.linspace(0, np.pi / 2, step_count, endpoint=False)[:, None, None]
        path = np.cos(angles) * latents + np.sin(angles) * np.roll(latents, -1, axis=0)
        return self.draw(np.clip(path.swapaxes(0, 1).reshape(-1, latents.shape[1]), -1, 1))

    def to_nifti(self, pixels: np.ndarray) -> nib.Nifti1Image:
        """One slice (row, column) as an RAS NIfTI image, with its affine in the prepared space."""
        file_grid = self.grid.apply_orientation(nib.io_orientation(self.grid.affine))
        scan = Scan("a sample", pixels[None], self.grid, file_grid, file_grid.shape, space_code=2)
        return scan.to_nifti(scan.voxels, description="SYNTHETIC, drawn by dani; not a real scan")
