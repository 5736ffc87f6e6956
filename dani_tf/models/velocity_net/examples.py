"""Training examples for the `fast` preset: a whole scan, a target age, and a real follow-up if there is one."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import tensorflow as tf

from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.models.velocity_net.network import compute_field_stride
from dani_tf.models.velocity_net.targets import RegionalTargets, get_label_volumes
from dani_tf.progression.records import has_follow_ups
from dani_tf.training.input_pipeline import Batch, GraphPipeline
from data_tools.cohort.cohort import DIAGNOSES
from data_tools.dataset.manifest import PreparedData, Record, list_follow_up_pairs
from data_tools.dataset.tfrecords import ShardReader

_MAX_YEARS = 12.0
# The probabilities of swapping a baseline with its follow-up, and of a younger target age.
_SWAP_PROBABILITY = 0.3
_YOUNGER_PROBABILITY = 1 / 3
# A target age may be this far outside the cohort's age range.
_AGE_MARGIN_YEARS = 5
_MAX_SHIFT_VOXELS = 3
# An axis of at most this length is not shifted, because the shift would wrap tissue around.
_MAX_SLAB_VOXELS = 32
_LOG_GAMMA_SD = 0.15
# The number of uniform samples for each random choice of an example.
_SAMPLE_COUNTS = {"pair": 1, "swap": 1, "years": 1, "younger": 1, "mirrored": 1, "gamma": 1, "shift": 3, "offset": 3}


class VelocityNetExamples:
    """Builds pipelines with one example of each subject an epoch. The targets are fitted on the training split."""

    def __init__(self, data: PreparedData, metadata: ModelMetadata) -> None:
        subjects = data.group_by_subject("train")
        self.data = data
        self.age_range = metadata.age_range
        self.is_longitudinal = has_follow_ups(subjects)
        self.targets = RegionalTargets.from_subjects(subjects, metadata)
        self.mirror_axis = _find_symmetry_axis(data, subjects) if data.space.aligned else 2

    def build_pipeline(self, split: str, batch_size: int, seed: int) -> GraphPipeline:
        subjects = self.data.group_by_subject(split)
        records = self.data.splits[split]
        tables = self._tabulate_pairs(subjects) | {
            "age": tf.constant([record.age for record in records], tf.float32),
            "diagnosis": tf.constant([DIAGNOSES.index(record.diagnosis) for record in records]),
            "ml": tf.constant(np.nan_to_num([get_label_volumes(record) for record in records]), tf.float32),
        }
        build_batch = partial(self._build_batch, self.data.open_shards(split).create_reader(), tables)
        return GraphPipeline(len(subjects), batch_size, seed, build_batch, sum(_SAMPLE_COUNTS.values()))

    def _tabulate_pairs(self, subjects: Sequence[Sequence[Record]]) -> Batch:
        """The scan indices `pairs` (pair, 2) of each baseline and follow-up, and their cumulative probabilities.

        In `pair_cdf`, the pairs of subject s divide the interval from s to s + 1 in proportion to their years. Each
        scan of a subject without a follow-up is paired with itself.
        """
        indices: list[tuple[int, int]] = []
        cdf: list[float] = []
        for subject_index, visits in enumerate(subjects):
            pairs = (list_follow_up_pairs(visits) if self.is_longitudinal else []) or [(v, v) for v in visits]
            years = np.cumsum([later.age - earlier.age or 1 for earlier, later in pairs])
            indices += [(earlier.index, later.index) for earlier, later in pairs]
            cdf += list(subject_index + years / years[-1])
        return {"pairs": tf.constant(indices, tf.int32), "pair_cdf": tf.constant(cdf, tf.float64)}

    def _build_batch(self, reader: ShardReader, tables: Batch, subjects: tf.Tensor, uniform: tf.Tensor) -> Batch:
        samples = dict(zip(_SAMPLE_COUNTS, tf.split(uniform, list(_SAMPLE_COUNTS.values()), axis=1), strict=True))
        quantiles = tf.cast(subjects, tf.float64) + tf.cast(samples["pair"][:, 0], tf.float64)
        pairs = tf.gather(tables["pairs"], tf.searchsorted(tables["pair_cdf"], quantiles, side="right"))
        diagnosis = tf.gather(tables["diagnosis"], pairs[:, 0])
        baseline, follow_up = tf.unstack(tf.where(samples["swap"] < _SWAP_PROBABILITY, pairs[:, ::-1], pairs), axis=1)
        age = tf.gather(tables["age"], baseline)
        years = 1 + (_MAX_YEARS - 1) * samples["years"][:, 0]
        years = tf.where(samples["younger"][:, 0] < _YOUNGER_PROBABILITY, -years, years)
        min_age, max_age = self.age_range[0] - _AGE_MARGIN_YEARS, self.age_range[1] + _AGE_MARGIN_YEARS
        years = tf.where((age + years > min_age) & (age + years < max_age), years, -years)
        change = self.targets.compute_change(age, age + years, diagnosis)
        weights = tf.broadcast_to(self.targets.weights, change.shape)
        image, labels = self._read_volumes(reader, baseline, ("image", "labels"))
        batch = self._sample_augmentation(samples) | {
            "image": image,
            "labels": labels,
            "age": age,
            "target_age": age + years,
            "diagnosis": diagnosis,
            "change": change,
            "tolerance": _compute_tolerance(change, years),
            "region_weights": weights,
        }
        if not self.is_longitudinal:
            return batch
        # A scan that is paired with itself has an interval of 0, so both follow-up losses have no gradient.
        follow_up_age = tf.gather(tables["age"], follow_up)
        baseline_ml, follow_up_ml = tf.gather(tables["ml"], baseline), tf.gather(tables["ml"], follow_up)
        is_valid = (baseline_ml > 0) & (follow_up_ml > 0) & (baseline != follow_up)[:, None]
        expected_change = self.targets.compute_change(age, follow_up_age, diagnosis)
        return batch | {
            "follow_up": self._read_volumes(reader, follow_up, ("image",))[0],
            "follow_up_age": follow_up_age,
            "pair_change": tf.math.divide_no_nan(follow_up_ml - baseline_ml, baseline_ml),
            "pair_tolerance": _compute_tolerance(expected_change, tf.abs(follow_up_age - age) + 2),
            "pair_weights": weights * tf.cast(is_valid, tf.float32),
        }

    def _read_volumes(self, reader: ShardReader, indices: tf.Tensor, names: Sequence[str]) -> list[tf.Tensor]:
        shape = (*indices.shape, *self.data.space.grid.shape)
        return [tf.ensure_shape(volumes, shape) for volumes in reader(indices, names)]

    def _sample_augmentation(self, samples: Batch) -> Batch:
        """The parameters of `augment_batch`, from uniform `samples`."""
        grid = self.data.space.grid
        shift = tf.cast(samples["shift"] * (2 * _MAX_SHIFT_VOXELS + 1), tf.int32) - _MAX_SHIFT_VOXELS
        normal = tf.math.ndtri(tf.clip_by_value(samples["gamma"][:, 0], 1e-3, 1 - 1e-3))
        return {
            "shift": shift * [int(length > _MAX_SLAB_VOXELS) for length in grid.shape],
            "mirrored": (samples["mirrored"] < 0.5) & [axis == self.mirror_axis for axis in range(3)],
            "gamma": tf.exp(_LOG_GAMMA_SD * normal),
            "label_offset": tf.cast(samples["offset"] * compute_field_stride(grid), tf.int32),
        }


def _find_symmetry_axis(data: PreparedData, subjects: Sequence[Sequence[Record]]) -> int | None:
    """The in-plane axis, if any, along which the mean image is symmetric. An aligned slice's header may not give it."""
    mean = np.mean([data.read_slices(visits[0])[0] for visits in subjects[:20]], axis=0, dtype=np.float32)
    correlations = {axis: np.corrcoef(mean.ravel(), np.flip(mean, axis).ravel())[0, 1] for axis in (1, 2)}
    best_axis = max(correlations, key=correlations.__getitem__)
    return best_axis if correlations[best_axis] > 0.9 else None


def _compute_tolerance(change: tf.Tensor, years: tf.Tensor) -> tf.Tensor:
    """The unit of the regional loss's error: 0.2% a year, plus 20% of `change`."""
    return 0.002 * tf.abs(years)[:, None] + 0.2 * tf.abs(change)
