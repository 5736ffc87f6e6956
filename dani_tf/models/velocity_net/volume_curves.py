"""Log volume as a function of age, tabulated so that a TensorFlow graph can interpolate it without Python."""

import numpy as np
import tensorflow as tf

from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.ops.interpolation import build_tent_matrix
from dani_tf.progression.rate_table import HEALTHY_DIAGNOSIS
from data_tools.cohort.cohort import DIAGNOSES, MAX_AGE_YEARS

_AGE_STEP_YEARS = 2
TABULATED_AGES = np.arange(0, MAX_AGE_YEARS + _AGE_STEP_YEARS, _AGE_STEP_YEARS)


def tabulate_log_volumes(metadata: ModelMetadata) -> np.ndarray:
    """(diagnosis, age, label): log volume relative to age 0, by the model's unsaturated rates for its typical head."""
    assert metadata.rate_table is not None and metadata.median_ml is not None
    steps = [
        [
            metadata.rate_table.compute_unsaturated_changes(metadata.median_ml, (age, age + _AGE_STEP_YEARS, diagnosis))
            for age in TABULATED_AGES
        ]
        for diagnosis in (name if name in metadata.rate_table.diagnoses else HEALTHY_DIAGNOSIS for name in DIAGNOSES)
    ]
    return np.asarray(np.cumsum(steps, axis=1) - steps, np.float32)


def interpolate_log_change(
    log_volumes: tf.Tensor, age: tf.Tensor, target_age: tf.Tensor, diagnosis: tf.Tensor
) -> tf.Tensor:
    """(batch, region): the change from `age` to `target_age` in `log_volumes` (diagnosis, tabulated age, region)."""
    start, end = (build_tent_matrix(ages / _AGE_STEP_YEARS, len(TABULATED_AGES)) for ages in (age, target_age))
    return tf.linalg.matvec(tf.gather(log_volumes, diagnosis), end - start, transpose_a=True)
