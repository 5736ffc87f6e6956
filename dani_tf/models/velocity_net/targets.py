"""The targets of the regional loss of the `fast` preset: each region's volume change, and its weight."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import tensorflow as tf

from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.models.velocity_net.network import LOSS_LABELS
from dani_tf.models.velocity_net.volume_curves import TABULATED_AGES, interpolate_log_change, tabulate_log_volumes
from dani_tf.progression.logistic_regressors import fit_logistic_curves
from dani_tf.progression.rate_file import get_published_log_rates
from dani_tf.progression.records import get_intracranial_ml
from data_tools.anatomy.label_schema import STRUCTURE_BY_LABEL, STRUCTURE_NAMES
from data_tools.anatomy.regional_volumes import COHORT_LABELS
from data_tools.cohort.cohort import DIAGNOSES
from data_tools.dataset.manifest import Record

# Extracerebral CSF is unconstrained, as it fills the remaining volume. Small regions of interest are up-weighted.
_WEIGHT_FACTORS = {
    "background": 0,
    "cortical_csf": 0,
    "sulcal_csf": 0,
    "lateral_ventricle": 10,
    "temporal_horn": 10,
    "hippocampus": 8,
}
# The two hemispheres of a structure share a regressor, which halves its variance.
_STRUCTURE_BY_REGION = STRUCTURE_BY_LABEL[LOSS_LABELS]


def get_label_volumes(record: Record) -> np.ndarray:
    """The millilitres of each of `LOSS_LABELS`, with NaN for an invalid region."""
    return record.get_regional_volumes(COHORT_LABELS).valid_ml_by_label[LOSS_LABELS]


def _sum_structure_volumes(record: Record) -> np.ndarray:
    return np.bincount(_STRUCTURE_BY_REGION, get_label_volumes(record))


@dataclass(frozen=True, eq=False)
class RegionalTargets:
    """`log_volumes` (diagnosis, age, region) is tabulated, so that a batch needs no Python. `weights` sum to 1."""

    log_volumes: tf.Tensor
    weights: tf.Tensor

    @classmethod
    def from_subjects(cls, subjects: Sequence[Sequence[Record]], metadata: ModelMetadata) -> Self:
        """Tabulate the model's rate table or, without one, logistic regressors that are fitted to `subjects`."""
        if metadata.rate_table is None:
            prior_rates = get_published_log_rates(STRUCTURE_NAMES)
            curves = fit_logistic_curves(subjects, _sum_structure_volumes, get_intracranial_ml, prior_rates)
            by_structure = np.array([curves.compute_log_size(TABULATED_AGES, diagnosis) for diagnosis in DIAGNOSES])
            log_volumes = by_structure[..., _STRUCTURE_BY_REGION]
        else:
            log_volumes = tabulate_log_volumes(metadata)[..., LOSS_LABELS]
        median_ml = np.nanmedian([get_label_volumes(visits[0]) for visits in subjects], axis=0)
        factors = [_WEIGHT_FACTORS.get(name, 1) for name in np.take(STRUCTURE_NAMES, _STRUCTURE_BY_REGION)]
        weights = np.sqrt(np.nan_to_num(median_ml)) * factors
        weights /= max(weights.sum(), 1e-9)
        return cls(tf.constant(log_volumes, tf.float32), tf.constant(weights, tf.float32))

    def compute_change(self, age: tf.Tensor, target_age: tf.Tensor, diagnosis: tf.Tensor) -> tf.Tensor:
        """(batch, region): the volume at `target_age` divided by that at `age`, minus 1."""
        return tf.math.expm1(interpolate_log_change(self.log_volumes, age, target_age, diagnosis))
