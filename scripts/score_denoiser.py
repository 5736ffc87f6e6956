"""Score the bundled denoiser on scanners that it was not trained on: python scripts/score_denoiser.py DATA

First on the scans as they are, then with added noise beside non-local means. Colin27 was trained on: it is here to
show that a clean scan is kept. A volume that the field of view cuts is printed as nan.
"""

import sys
from pathlib import Path

import numpy as np
from scipy import ndimage

from dani_tf import Denoiser, measure_scan
from dani_tf.analysis.denoising_effect import DenoisingEffect, TissueMasks
from dani_tf.evaluation.denoising_baselines import DenoisingFilter, tune_non_local_means
from data_tools.anatomy.label_schema import PAPER_REGIONS
from data_tools.imaging.acquisition import add_masked_noise, compute_noise_sigma
from data_tools.imaging.grid import compute_bounding_box
from data_tools.io.image_reader import read_scan

NATIVE_NOISE_PATTERNS = ("heads/IXI533*", "ixi-1mm-stripped/*Guys*", "two-visits/study1*", "heads/colin27*")
ADDED_NOISE_PATTERNS = ("ixi-1mm-stripped/*Guys*", "heads/IXI533*")
LESION_DIAMETER_MM = 3.0
LESION_SPACING_MM = 12.0
LESION_CONTRASTS = (0.5, -0.5, 0.25, -0.25)
PATCH_SHAPE = np.array([56, 72, 64])
EROSION_VOXELS = 5


def score_native_noise(denoiser: Denoiser, path: Path) -> None:
    scan, measured = read_scan(path), measure_scan(path)
    masks = TissueMasks.from_labels(read_scan(measured.labels).voxels, scan.grid.voxel_mm)
    denoised = denoiser(scan.voxels)
    effect = DenoisingEffect.from_images(scan.voxels, denoised, masks)
    after = measure_scan(scan.to_nifti(denoised, description="")).volumes
    volume_changes = {region: after[region] / measured.volumes[region] - 1 for region in PAPER_REGIONS}
    print(
        f"{path.name}: texture {effect.texture_ratio:.2f}, edges {effect.edge_gradient_ratio:.3f}, "
        f"change {effect.relative_rms_change:.2%}"
    )
    print("  volumes:", ", ".join(f"{region} {fraction:+.2%}" for region, fraction in volume_changes.items()))
    print(
        f"  lesions of {LESION_DIAMETER_MM:g} mm keep:",
        measure_lesion_retention(denoiser, scan.voxels, scan.grid.voxel_mm, masks),
        flush=True,
    )


def measure_lesion_retention(denoiser: Denoiser, voxels: np.ndarray, voxel_mm: np.ndarray, masks: TissueMasks) -> str:
    """The fraction of each contrast that synthetic white-matter lesions retain. They carry the scan's own noise."""
    box = compute_bounding_box(masks.white_matter, 8)
    voxels, white = voxels[box], masks.white_matter[box]
    lattice = tuple(slice(None, None, round(LESION_SPACING_MM / mm)) for mm in voxel_mm)
    centres = np.zeros(white.shape, int)
    centres[lattice] = white[lattice]
    centres[centres > 0] = 1 + np.arange(centres.sum()) % len(LESION_CONTRASTS)
    distance_mm, nearest = ndimage.distance_transform_edt(centres == 0, voxel_mm, return_indices=True)
    kinds = centres[tuple(nearest)] * (distance_mm <= LESION_DIAMETER_MM / 2)
    lesions = np.array([0, *LESION_CONTRASTS], np.float32)[kinds] * np.median(voxels[white])
    retained = denoiser(voxels + lesions) - denoiser(voxels)
    return ", ".join(
        f"{retained[kinds == kind].sum() / lesions[kinds == kind].sum():.2f} of {contrast:+.0%}"
        for kind, contrast in enumerate(LESION_CONTRASTS, 1)
    )


def extract_central_patch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """A patch that holds the ventricles and some cortex, and the mask of the voxels to score."""
    brain = read_scan(measure_scan(path).labels).voxels > 0
    first = np.int64(ndimage.center_of_mass(brain)) - PATCH_SHAPE // [5, 2, 2]
    box = tuple(map(slice, first, first + PATCH_SHAPE, strict=True))
    return read_scan(path).voxels[box], ndimage.binary_erosion(brain[box], iterations=EROSION_VOXELS)


def compute_psnr_gains(
    denoiser: Denoiser, patches: list[tuple[np.ndarray, np.ndarray]], kind: str, snr: float
) -> list[float]:
    """The gain in dB over non-local means, which is tuned on the centre of the first patch, for each patch."""

    def add_test_noise(clean: np.ndarray) -> tuple[np.ndarray, float]:
        sigma = compute_noise_sigma(clean, clean > 0, snr)
        return add_masked_noise(clean, sigma, clean > 0, kind, np.random.default_rng(0)), sigma

    def compute_mse(method: DenoisingFilter, clean: np.ndarray, mask: np.ndarray) -> float:
        return float(np.mean(np.square(method(*add_test_noise(clean)) - clean)[mask]))

    middle = patches[0][0][12:-12, 12:-12, 12:-12]
    inner = ndimage.binary_erosion(middle > 0, iterations=EROSION_VOXELS)
    baseline = tune_non_local_means(lambda method: compute_mse(method, middle, inner))
    return [
        10 * np.log10(compute_mse(baseline, *patch) / compute_mse(lambda image, _: denoiser(image), *patch))
        for patch in patches
    ]


def main(data: Path) -> None:
    denoiser = Denoiser.load()
    for pattern in NATIVE_NOISE_PATTERNS:
        for path in sorted(data.glob(pattern)):
            score_native_noise(denoiser, path)
    patches = [extract_central_patch(path) for pattern in ADDED_NOISE_PATTERNS for path in sorted(data.glob(pattern))]
    for kind in ("gaussian", "correlated", "scanner"):
        for snr in (1, 10, 100):
            gains = compute_psnr_gains(denoiser, patches, kind, snr)
            print(f"{kind}, SNR {snr}: lead {np.mean(gains):.2f} dB; each", np.round(gains, 2), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
