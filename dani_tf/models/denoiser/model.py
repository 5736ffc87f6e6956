"""A trained denoiser, opened for use."""

import threading
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import nibabel as nib
import numpy as np

from dani_tf.assets import DENOISER
from dani_tf.training.saved_model import SavedModel, find_model
from data_tools.imaging.acquisition import compute_noise_sigma
from data_tools.imaging.grid import compute_bounding_box
from data_tools.imaging.image import Scan
from data_tools.imaging.noise import estimate_background, estimate_noise_sigma, estimate_tissue_intensity, is_clipped
from data_tools.io.files import PathLike
from data_tools.io.image_reader import ScanLike, read_scan

DESCRIPTION = "DENOISED by dani"
# A simulated scan stays marked as one, or a page of the denoised scan would call it real.
SIMULATED_DESCRIPTION = f"{DESCRIPTION}; not a real scan"
# A larger volume is split in two. The overlap covers nearly all of the network's receptive field.
TILE_VOXEL_COUNT = 6_000_000
_TILE_MARGIN = 20
# The network uses every core, so a concurrent call would only double the memory.
_INFERENCE_LOCK = threading.Lock()


class Denoiser:
    """A trained denoiser. Open it once with `Denoiser.load`, and pass it to many calls of `denoise_scan`.

    Attributes:
        directory: Its `saved_model` directory.
        snrs: For the `paper` preset, the SNRs that it has a network for. Otherwise there are none, and one 3D network.
        guided: Whether its network is conditioned on an estimate of the noise. Those of format 1 are not.

    Example:
        >>> denoiser = Denoiser.load("denoiser")
        >>> images = [denoise_scan(path, model=denoiser) for path in ("a.nii.gz", "b.nii.gz")]
    """

    def __init__(self, directory: Path, snrs: list[float], *, guided: bool = False) -> None:
        self.directory = directory
        self.snrs = snrs
        self.guided = guided

    @classmethod
    def load(cls, run: PathLike | None = None) -> Self:
        """Open `run`, the output directory of `train_denoiser` or its `saved_model`. By default, the bundled one."""
        directory, metadata = find_model(DENOISER if run is None else run, "denoiser")
        return cls(directory, metadata["settings"]["snrs"], guided=metadata["guided"])

    @cached_property
    def saved_model(self) -> SavedModel:
        return SavedModel(self.directory)

    def __call__(self, voxels: np.ndarray, *, snr: float | None = None) -> np.ndarray:
        """Denoise `voxels` (slice, row, column), in their original units. A constant background is unchanged.

        Of the published networks, the one nearest to `snr` is used, which is estimated if not given.
        """
        background, is_background = estimate_background(voxels)
        result = np.array(voxels, np.float32)
        if is_background.all():
            return result
        box = compute_bounding_box(~is_background, 4)
        image = np.where(is_background[box], 0, result[box] - np.float32(background))
        level = np.float32(estimate_tissue_intensity(image))
        image /= level
        # To the network, 0 is background.
        image[(image == 0) & ~is_background[box]] = 1e-6
        # Gaussian noise gives negative voxels. An image without them is a magnitude image, with Rician noise.
        magnitude = bool(np.count_nonzero(image < -0.01) <= 1e-5 * image.size)
        if self.guided:
            with _INFERENCE_LOCK:
                noise = self.saved_model("estimate", image=image)
            volumes = {"image": image, "level": noise.pop("level")}
            denoised = self._run_tiled("remove", volumes, {"magnitude": magnitude and not is_clipped(image), **noise})
        else:
            denoised = self._run_tiled(self._select_signature(image, snr), {"image": image}, {"magnitude": magnitude})
        denoised = np.maximum(denoised, 0) if magnitude else denoised
        np.copyto(result[box], denoised * level + np.float32(background), where=~is_background[box])
        return result

    def _select_signature(self, image: np.ndarray, snr: float | None) -> str:
        if not self.snrs:
            return "serving_default"
        snr = snr or max(
            (compute_noise_sigma(image, image != 0, 1) / max(estimate_noise_sigma(image), 1e-6)) ** 2 - 1, 1e-3
        )
        return f"snr_{min(self.snrs, key=lambda trained_snr: abs(np.log(trained_snr / snr))):g}"

    def _run_tiled(self, signature: str, volumes: dict[str, np.ndarray], parameters: dict[str, Any]) -> np.ndarray:
        """Call `signature` on overlapping tiles of `volumes`, each with the same `parameters`."""
        image = volumes["image"]
        # The published network keeps its features at full size, where they take eight times the memory.
        if image.size <= TILE_VOXEL_COUNT // (8 if self.snrs else 1) or max(image.shape) <= 3 * _TILE_MARGIN:
            with _INFERENCE_LOCK:
                return self.saved_model(signature, **volumes, **parameters)["denoised"]
        axis = int(np.argmax(image.shape))
        split_index = image.shape[axis] // 8 * 4
        tiles = [
            (*(slice(None),) * axis, span)
            for span in (slice(split_index + _TILE_MARGIN), slice(split_index - _TILE_MARGIN, None))
        ]
        first, second = (
            self._run_tiled(signature, {name: volume[tile] for name, volume in volumes.items()}, parameters)
            for tile in tiles
        )
        return np.concatenate(
            [np.split(first, [split_index], axis)[0], np.split(second, [_TILE_MARGIN], axis)[1]], axis
        )


def denoise_scan(image: ScanLike, *, model: Denoiser | PathLike | None = None) -> nib.Nifti1Image:
    """Denoise one scan in memory. The kind and level of the noise need not be known.

    Args:
        image: A raw or stripped T1 scan, as a path or a nibabel image.
        model: A `Denoiser`, or the directory of one. By default, the bundled one.

    Returns:
        An image with the input's shape, affine and units.

    Example:
        >>> denoise_scan("T1.nii.gz").to_filename("denoised.nii.gz")
    """
    denoiser = model if isinstance(model, Denoiser) else Denoiser.load(model)
    _ = denoiser.saved_model  # TensorFlow loads while the scan is read.
    scan = read_scan(image)
    return build_denoised_image(scan, denoiser(scan.voxels))


def build_denoised_image(scan: Scan, denoised: np.ndarray) -> nib.Nifti1Image:
    """The `denoised` voxels of `scan`, as a NIfTI image whose description marks it as denoised."""
    return scan.to_nifti(denoised, description=SIMULATED_DESCRIPTION if scan.is_simulated else DESCRIPTION)
