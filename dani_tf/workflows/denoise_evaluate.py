"""`denoise evaluate`: add known noise to unseen scans, and score the denoiser beside classic filters."""

from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.stats import ranksums

from dani_tf.evaluation import denoising_baselines as baselines
from dani_tf.evaluation.metrics import compute_image_similarity
from dani_tf.evaluation.summary import bootstrap_mean
from dani_tf.models.denoiser.model import Denoiser
from dani_tf.models.denoiser.settings import DenoiserTest
from dani_tf.models.denoiser.sources import get_middle_slice, open_clean_scans
from dani_tf.models.segmenter.inference import HEAD_MODELS
from dani_tf.reports.denoising import write_denoising_report
from dani_tf.training.subject_hashes import require_unseen_subjects
from data_tools.cohort.cohort import Cohort
from data_tools.cohort.exclusion import save_exclusion_rules
from data_tools.imaging.acquisition import add_masked_noise, compute_noise_sigma
from data_tools.imaging.grid import compute_bounding_box
from data_tools.imaging.image import Scan
from data_tools.imaging.noise import compute_head_mask
from data_tools.io.csv_writer import write_csv
from data_tools.io.files import PathLike, claim_output_directory, lock_directory, write_json
from data_tools.preprocessing.quality_control import is_stripped
from data_tools.preprocessing.reference_space import register_and_segment
from data_tools.runtime.parallel import map_in_parallel

# Bermudez et al. tune their filter at this SNR, and keep that setting for the others.
_BILATERAL_TUNING_SNR = 10
# The filters are slow, so they are tuned on this many slices of one scan.
_TUNING_SLICE_COUNT = 16


@dataclass(frozen=True, eq=False)
class _ReferenceImage:
    """A clean image with a maximum of 1 in the brain. Noise is added in `head`, and errors are measured in `brain`."""

    clean: np.ndarray
    head: np.ndarray
    brain: np.ndarray

    @classmethod
    def from_scan(cls, scan: Scan, *, single_slice: bool) -> Self:
        head = brain = scan.signal > 0
        if not is_stripped(scan):
            brain = register_and_segment(scan, HEAD_MODELS).segmentation.labels > 0
            head = compute_head_mask(scan.signal) | brain
        images = [get_middle_slice(image) if single_slice else image for image in (scan.signal, head, brain)]
        clean, head, brain = (image[compute_bounding_box(images[1], 4)] for image in images)
        return cls(clean / clean[brain].max(), head, brain)

    def add_noise(self, snr: float, settings: DenoiserTest, scan_index: int) -> tuple[np.ndarray, float]:
        """Return the image with noise at `snr`, and the noise's sigma."""
        sigma = compute_noise_sigma(self.clean, self.head, snr)
        rng = np.random.default_rng([settings.seed, scan_index])
        return add_masked_noise(self.clean, sigma, self.head, settings.noise, rng), sigma

    @property
    def largest_slice_index(self) -> int:
        """The index of the slice with the most brain voxels."""
        return int(np.argmax(self.brain.sum(axis=(1, 2))))

    def extract_view(self, image: np.ndarray) -> np.ndarray:
        """Return the brain in the largest slice of `image`, with white matter near 1."""
        return (image * self.brain)[self.largest_slice_index] / np.percentile(self.clean[self.brain], 90)

    def crop_tuning_slab(self) -> Self:
        """Return the slices around the largest, on which the filters are tuned."""
        slice_range = slice(
            max(self.largest_slice_index - _TUNING_SLICE_COUNT // 2, 0),
            self.largest_slice_index + _TUNING_SLICE_COUNT // 2,
        )
        return replace(self, clean=self.clean[slice_range], head=self.head[slice_range], brain=self.brain[slice_range])

    def create_objective(self, snr: float, settings: DenoiserTest) -> baselines.FilterObjective:
        """Return a function that computes a filter's mean squared error in the brain at `snr`."""
        noisy, sigma = self.add_noise(snr, settings, 0)
        return lambda method: float(np.mean(np.square(method(noisy, sigma) - self.clean)[self.brain]))


def evaluate_denoiser(
    source: Cohort | PathLike, out: PathLike, *, model: PathLike | None = None, settings: DenoiserTest | None = None
) -> Path:
    """Add known noise to clean scans, and score a denoiser beside two classic filters.

    The published networks are scored on the middle slice, and given the SNR. Any other gets whole volumes.

    Args:
        source: A cohort, or the output directory of `prepare`. Its `test` split is scored.
        out: The output directory.
        model: The output directory of `train_denoiser`. By default the bundled denoiser, which is scored on all
            scans if the `test` split is empty.
        settings: The kind and the levels of noise.

    Returns:
        The path of `report.html`. `metrics.json` is in the same directory, with PSNR in dB.

    Example:
        >>> evaluate_denoiser("data", "scores", settings=DenoiserTest(snrs=(10,)))
    """
    settings = settings or DenoiserTest()
    denoiser = Denoiser.load(model)
    scans = open_clean_scans(source, out)
    fallback_scans = [scan for split in scans.splits.values() for scan in split] if model is None else []
    test_scans = (scans.splits["test"] or fallback_scans or scans.get_split("test"))[: settings.max_scans]
    single_slice = bool(denoiser.snrs)
    require_unseen_subjects(denoiser.directory, (scan.subject for scan in test_scans))
    output_directory = claim_output_directory(out, "denoise evaluate", inputs=[*scans.files, denoiser.directory])
    with lock_directory(output_directory):
        save_exclusion_rules(output_directory, scans.exclusions)
        slab = _ReferenceImage.from_scan(test_scans[0].read_scan(), single_slice=single_slice).crop_tuning_slab()
        tuned_filters = _tune_filters(slab, settings, as_published=single_slice)
        views: dict[float, dict[str, np.ndarray]] = {}

        def score_scan(scan_index: int) -> list[dict[str, Any]]:
            scan = test_scans[scan_index]
            reference = _ReferenceImage.from_scan(scan.read_scan(), single_slice=single_slice)
            rows = []
            for snr in settings.snrs:
                noisy, sigma = reference.add_noise(snr, settings, scan_index)
                filtered = {name: filters[snr](noisy, sigma) for name, filters in tuned_filters.items()}
                images = {"noisy": noisy, **filtered, "model": denoiser(noisy, snr=snr)}
                for method, image in images.items():
                    scores = compute_image_similarity(image, reference.clean, reference.brain)
                    rows.append({"subject": scan.subject, "snr": snr, "method": method} | scores)
                if scan_index == 0:
                    views[snr] = {
                        name: reference.extract_view(image)
                        for name, image in (images | {"clean": reference.clean}).items()
                    }
            return rows

        rows = [
            row
            for scan_rows in map_in_parallel(score_scan, range(len(test_scans)), title="evaluate")
            for row in scan_rows
        ]
        metrics = {
            "people": len(test_scans),
            "noise": settings.noise,
            "slices": single_slice,
            "tuned": {
                name: {f"{snr:g}": tuned_filter.keywords for snr, tuned_filter in filters.items()}
                for name, filters in tuned_filters.items()
            },
            "snr": _summarise_scores(rows),
        }
        write_csv(output_directory / "subjects.csv", rows)
        write_json(output_directory / "metrics.json", metrics)
        write_denoising_report(output_directory, metrics, views)
    return output_directory / "report.html"


def _tune_filters(
    slab: _ReferenceImage, settings: DenoiserTest, *, as_published: bool
) -> dict[str, dict[float, partial]]:
    """Tune each filter for each SNR. With `as_published`, the bilateral filter is tuned at one SNR only."""

    @cache
    def tune_bilateral(snr: float) -> partial:
        return baselines.tune_bilateral_filter(
            slab.create_objective(snr, settings), compute_noise_sigma(slab.clean, slab.head, snr)
        )

    return {
        "bilateral": {snr: tune_bilateral(_BILATERAL_TUNING_SNR if as_published else snr) for snr in settings.snrs},
        "non_local_means": {
            snr: baselines.tune_non_local_means(slab.create_objective(snr, settings)) for snr in settings.snrs
        },
    }


def _summarise_scores(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Return PSNR and SSIM by SNR and method, with the p-value of a Wilcoxon rank-sum test against the model."""
    summary: dict[str, Any] = {}
    for snr, snr_rows in pd.DataFrame(rows).groupby("snr", sort=False):
        model = snr_rows[snr_rows["method"] == "model"]
        summary[f"{snr:g}"] = {
            method: {
                name: bootstrap_mean(method_rows[name], method_rows["subject"])
                | ({} if method == "model" else {"p": float(ranksums(model[name], method_rows[name]).pvalue)})
                for name in ("psnr", "ssim")
            }
            for method, method_rows in snr_rows.groupby("method", sort=False)
        }
    return summary
