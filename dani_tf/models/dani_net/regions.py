"""One slice's regions, and the regressors of their summed intensity between age bins."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
from sklearn.cluster import AgglomerativeClustering
from sklearn.feature_extraction.image import grid_to_graph
from sklearn.svm import SVR

from dani_tf.models.dani_net.age_bins import BIN_COUNT, AgeBins
from dani_tf.models.dani_net.losses import EPSILON
from dani_tf.progression.logistic_regressors import fit_logistic_curves
from dani_tf.progression.records import has_follow_ups
from data_tools.anatomy.label_schema import OUTPUT_LABELS
from data_tools.cohort.cohort import DIAGNOSES
from data_tools.dataset.manifest import Record, list_follow_up_pairs

_REGION_COUNT = len(OUTPUT_LABELS)
_CLUSTER_COUNT = 16
_SVR_PAIR_COUNT = 600
# The paper gives none of these: the scales of the two ages and the diagnosis, the insensitive zone, and RBF gamma.
_SVR_FEATURE_SCALES = (10, 10, 2)
_SVR_EPSILON = 0.005
_SVR_GAMMA = 0.5
# The background is -1.
_MIN_BRAIN_INTENSITY = -0.9


@dataclass(frozen=True)
class RegionTable:
    """The inputs of the regional loss for one slice.

    Attributes:
        regions: (row, column): region indices, with -1 for none.
        ratios: (diagnosis, a, p, region): the summed intensity in the later of bins a and p over that in the earlier.
        weights: (region,), with 0 for an absent region.
    """

    regions: np.ndarray
    ratios: np.ndarray
    weights: np.ndarray

    @classmethod
    def read_npz(cls, path: Path) -> Self:
        with np.load(path) as arrays:
            return cls(arrays["regions"], arrays["ratios"], arrays["weights"])

    def write_npz(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        np.savez_compressed(path, regions=self.regions, ratios=self.ratios, weights=self.weights)


def convert_labels_to_regions(labels: np.ndarray) -> np.ndarray:
    return np.where(labels > 0, np.searchsorted(OUTPUT_LABELS, labels), -1)


def cluster_pixels(images: np.ndarray) -> np.ndarray:
    """DANI-Net's regions: Ward's hierarchical clustering of adjacent pixels by their values in `images`."""
    count, rows, columns = images.shape
    clustering = AgglomerativeClustering(_CLUSTER_COUNT + 1, connectivity=grid_to_graph(rows, columns))
    regions = clustering.fit_predict(images.reshape(count, -1).T).reshape(rows, columns)
    return np.where(images.mean(axis=0) > _MIN_BRAIN_INTENSITY, regions, -1)


def sum_region_intensities(image: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """(region,): the sums that the regional loss compares, for a slice in [-1, 1]."""
    mask = regions >= 0
    return np.bincount(regions[mask], (image[mask] + 1) / 2, _REGION_COUNT) + EPSILON


def fit_region_table(
    regions: np.ndarray, subjects: Sequence[Sequence[Record]], images: np.ndarray, bins: AgeBins, *, refined: bool
) -> RegionTable:
    """Fit logistic regressors if `refined`, else DANI-Net's SVRs, to the training `images` (scan, row, column)."""
    areas = np.bincount(regions[regions >= 0], minlength=_REGION_COUNT)

    @cache
    def compute_sums(record: Record) -> np.ndarray:
        return sum_region_intensities(images[record.index], regions)

    earlier_ages = np.minimum.outer(bins.centres, bins.centres)
    later_ages = np.maximum.outer(bins.centres, bins.centres)
    if refined:
        curves = fit_logistic_curves(subjects, compute_sums, lambda _: 1.0)
        ratios = np.exp([curves.compute_log_ratio(earlier_ages, later_ages, diagnosis) for diagnosis in DIAGNOSES])
    else:
        ratios = _predict_svr_ratios(subjects, compute_sums, earlier_ages, later_ages, np.flatnonzero(areas))
    weights = np.sqrt(areas) if refined else np.sign(areas)
    weights = weights * np.count_nonzero(areas) / max(weights.sum(), 1)
    return RegionTable(regions.astype(np.int32), np.asarray(ratios, np.float32), np.asarray(weights, np.float32))


def _predict_svr_ratios(
    subjects: Sequence[Sequence[Record]],
    compute_sums: Callable[[Record], np.ndarray],
    earlier_ages: np.ndarray,
    later_ages: np.ndarray,
    region_indices: np.ndarray,
) -> np.ndarray:
    """One support vector regression a region, from two ages and the diagnosis to the ratio of the sums.

    Without follow-ups, it is fitted to random pairs of subjects.
    """
    rng = np.random.default_rng(0)
    pairs: list[Sequence[Record]]
    if has_follow_ups(subjects):
        pairs = [pair for visits in subjects for pair in list_follow_up_pairs(visits)]
    else:
        indices = rng.integers(len(subjects), size=(_SVR_PAIR_COUNT, 2))
        pairs = [sorted((subjects[i][0], subjects[j][0]), key=lambda record: record.age) for i, j in indices]
    pairs = [pairs[index] for index in rng.permutation(len(pairs))[:_SVR_PAIR_COUNT]]
    features = np.array(
        [(a.age, b.age, DIAGNOSES.index(b.diagnosis if a.subject != b.subject else a.diagnosis)) for a, b in pairs]
    )
    targets = np.array([compute_sums(b) / compute_sums(a) for a, b in pairs])
    queries = np.stack(np.broadcast_arrays(earlier_ages, later_ages, np.arange(len(DIAGNOSES))[:, None, None]), axis=-1)
    ratios = np.ones((*queries.shape[:3], _REGION_COUNT))
    for region in region_indices:
        svr = SVR(epsilon=_SVR_EPSILON, gamma=_SVR_GAMMA).fit(features / _SVR_FEATURE_SCALES, targets[:, region])
        ratios[..., region] = svr.predict(queries.reshape(-1, 3) / _SVR_FEATURE_SCALES).reshape(queries.shape[:3])
    ratios[:, range(BIN_COUNT), range(BIN_COUNT)] = 1
    return ratios
