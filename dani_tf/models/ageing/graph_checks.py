"""The assertions with which an exported ageing model validates its inputs, inside its TensorFlow graph."""

import tensorflow as tf

from dani_tf.models.ageing.metadata import AGE_MARGIN_YEARS, ModelMetadata
from dani_tf.progression.scenario import MAX_RATE_FACTOR
from data_tools.cohort.cohort import DIAGNOSES, MAX_AGE_YEARS


def check_request(metadata: ModelMetadata, diagnosis: tf.Tensor, *ages: tf.Tensor) -> None:
    """Assert what `metadata.check_diagnosis` and `metadata.check_age` require. Each tensor is (batch,)."""
    indices = {name: index for index, name in enumerate(DIAGNOSES) if name in metadata.diagnoses}
    choices = ", ".join(f"{index} ({name})" for name, index in indices.items())
    is_known = tf.reduce_any(tf.equal(diagnosis[:, None], list(indices.values())), axis=1)
    tf.debugging.Assert(tf.reduce_all(is_known), [f"This model knows the diagnoses {choices}. Received:", diagnosis])
    for name, index in indices.items():
        low, high = metadata.get_age_range(name)
        low, high = max(low - AGE_MARGIN_YEARS, 0), min(high + AGE_MARGIN_YEARS, MAX_AGE_YEARS)
        selected_ages = tf.boolean_mask(tf.stack(ages, axis=1), tf.equal(diagnosis, index))
        _check_range(selected_ages, low, high, f"For {name}, an age must be in years,")


def check_rate_factor(rate_factor: tf.Tensor) -> None:
    """Assert that `rate_factor` (batch,), the signature's input `pace`, is in the range of a `Scenario`'s."""
    _check_range(rate_factor, 0, MAX_RATE_FACTOR, "A pace must be")


def _check_range(values: tf.Tensor, low: float, high: float, message_prefix: str) -> None:
    is_in_range = tf.reduce_all((values >= float(low)) & (values <= float(high)))
    tf.debugging.Assert(is_in_range, [f"{message_prefix} from {low:g} to {high:g}. Received:", values])
