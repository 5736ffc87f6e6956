"""The bundled denoiser beside ANTs DenoiseImage: python benchmarks/denoising.py SCAN_AT_1MM PYTHON_WITH_ANTSPYX

Noise is added to a cube from the middle of the scan, as ANTs is slow. ANTs runs with its defaults under each of its
two models of noise, and the better counts. Times are processor seconds, without the start of either program.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy import ndimage

from dani_tf import Denoiser
from data_tools.imaging.acquisition import add_masked_noise, compute_noise_sigma
from data_tools.io.image_reader import read_scan

CUBE_SIZE = 64
CASES = (("gaussian", 10), ("rician", 100), ("correlated", 100), ("scanner", 10), ("scanner", 100))
ANTS_SCRIPT = """
import sys, time, ants, numpy as np
image, results = ants.from_numpy(np.load(sys.argv[1])), []
start = time.process_time()
for model in ("Rician", "Gaussian"):
    results.append(ants.denoise_image(image, noise_model=model).numpy())
print((time.process_time() - start) / 2)
np.save(sys.argv[1], results)
"""


def run_ants(python: str, noisy: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the result for each noise model, and the processor seconds of one."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "image.npy")
        np.save(path, noisy)
        output = subprocess.run([python, "-c", ANTS_SCRIPT, path], check=True, capture_output=True, text=True).stdout
        return np.load(path), float(output)


def run_dani(denoiser: Denoiser, noisy: np.ndarray) -> tuple[np.ndarray, float]:
    start = time.process_time()
    return denoiser(noisy), time.process_time() - start


def main(path: str, python: str) -> None:
    scan, denoiser = read_scan(path).signal, Denoiser.load()
    clean = scan[
        tuple(
            slice(int(centre) - CUBE_SIZE // 2, int(centre) + CUBE_SIZE // 2) for centre in ndimage.center_of_mass(scan)
        )
    ]
    score_mask = ndimage.binary_erosion(clean > 0, iterations=5)
    denoiser(clean)
    print("| noise | SNR | lead over ANTs | dani | ANTs | ratio |\n|---|---|---|---|---|---|")
    for kind, snr in CASES:
        noisy = add_masked_noise(
            clean, compute_noise_sigma(clean, clean > 0, snr), clean > 0, kind, np.random.default_rng(0)
        )
        dani_result, dani_seconds = run_dani(denoiser, noisy)
        ants_results, ants_seconds = run_ants(python, noisy)
        error, *ants_errors = (np.mean(np.square(image - clean)[score_mask]) for image in (dani_result, *ants_results))
        times = f"{dani_seconds:.2f} s | {ants_seconds:.2f} s | {dani_seconds / ants_seconds:.2f}"
        print(f"| {kind} | {snr} | {10 * np.log10(min(ants_errors) / error):.1f} dB | {times} |", flush=True)
    seconds = run_dani(denoiser, scan)[1]
    print(f"The whole scan: {seconds:.1f} s, or {1e6 * seconds / scan.size:.2f} µs a voxel.", end=" ")
    print(f"ANTs took {1e6 * ants_seconds / clean.size:.2f} µs a voxel on the cube.")


if __name__ == "__main__":
    main(*sys.argv[1:])
