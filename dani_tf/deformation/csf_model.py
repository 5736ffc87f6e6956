"""Heuristics for how the cortical CSF compensates for the brain's volume change inside a rigid skull."""

import tensorflow as tf

from dani_tf.deformation.label_fractions import CSF_INDICATOR, IS_OUTER_CSF, build_indicator
from dani_tf.deformation.poisson_flow import PoissonFlowIntegrator
from data_tools.anatomy.csf import OUTER_CSF, SULCAL_CSF

# CSF expands in proportion to the tissue loss that a Gaussian of this width averages.
_LOSS_SIGMA_MM = 10.0
# Cortical loss has triple weight, because the sulci widen with age far more than the cisterns.
_LOSS_WEIGHTS = 3 * build_indicator("cortex") + build_indicator("grey", "white", "other")
# Both banks of a sulcus recede equally, so its relative expansion is inversely proportional to its width. The proxy for
# width is the non-brain fraction under a Gaussian of this width, plus an offset that bounds the narrowest sulci's.
_WIDTH_SIGMA_MM = 3.0
_WIDTH_OFFSET = 0.1
# The limit of the local divergence of CSF, as a multiple of its label's mean.
_MAX_RELATIVE_DIVERGENCE = 2.5
# This fraction of the outer CSF's increase is expansion of its labelled voxels. The rest is a uniform gap that opens
# under the skull, also where no CSF is labelled. Otherwise a few small cisterns would take the whole increase.
_OUTER_EXPANSION_FRACTION = 0.45
# If outer CSF is scarce, as in a young head, its relative expansion is at most this multiple of the sulcal CSF's.
_MAX_OUTER_TO_SULCAL_RATIO = 0.8
# A gap wider than about a voxel would fold the field. Its volume is at most this times the mask's to the power 2/3.
_MAX_GAP_COEFFICIENT = 6.0
# The brain may translate towards the remaining CSF if it displaces most of the outer CSF: freely at the first of these
# log volume changes of that CSF, and not at all from the second upwards.
_DRIFT_LOG_CHANGES = (-1.1, -0.7)


class CsfModel:
    """The CSF's part in a request. `log_changes` and the baseline `label_volumes`, in voxels, are (batch, 256)."""

    def __init__(self, integrator: PoissonFlowIntegrator, label_volumes: tf.Tensor) -> None:
        self._integrator = integrator
        self._label_volumes = label_volumes
        brain_fraction = integrator.labels.map_to_points(1 - CSF_INDICATOR)
        self._widths = 1 - integrator.smooth_values(brain_fraction, _WIDTH_SIGMA_MM) + _WIDTH_OFFSET

    def balance_changes(self, log_changes: tf.Tensor) -> tf.Tensor:
        """`log_changes` with 0 for absent labels, and with the outer CSF's set to conserve the intracranial volume."""
        other_changes = tf.where((self._label_volumes == 0) | IS_OUTER_CSF, 0.0, log_changes)
        net_change = tf.reduce_sum(self._label_volumes * tf.math.expm1(other_changes), axis=1, keepdims=True)
        outer_ratio = 1 - tf.math.divide_no_nan(net_change, self._label_volumes[:, OUTER_CSF, None])
        return tf.where(IS_OUTER_CSF, tf.math.log(tf.clip_by_value(outer_ratio, 0.1, 10.0)), other_changes)

    def compute_expansion_fractions(self, log_changes: tf.Tensor) -> tf.Tensor:
        """By label, the fraction of its volume change that is expansion of its voxels: 1, except for the outer CSF."""
        changes = tf.math.expm1(log_changes)
        max_expansion = _MAX_OUTER_TO_SULCAL_RATIO * tf.maximum(changes[:, SULCAL_CSF, None], 0)
        fractions = tf.minimum(tf.math.divide_no_nan(max_expansion, changes), _OUTER_EXPANSION_FRACTION)
        max_gap = _MAX_GAP_COEFFICIENT * tf.reduce_sum(self._label_volumes, axis=1, keepdims=True) ** (2 / 3)
        fractions = tf.maximum(fractions, 1 - tf.math.divide_no_nan(max_gap, changes * self._label_volumes))
        return tf.where((changes > 0) & IS_OUTER_CSF, fractions, 1.0)

    def compute_local_divergence(self, log_changes: tf.Tensor) -> tf.Tensor:
        """(point,): the CSF's divergence minus its label's mean. It is largest in narrow CSF next to tissue loss."""
        integrator, labels = self._integrator, self._integrator.labels
        tissue_loss = labels.map_to_points(tf.abs(log_changes) * _LOSS_WEIGHTS)
        demand = integrator.smooth_values(tissue_loss, _LOSS_SIGMA_MM) / self._widths
        mean_demand = labels.map_to_points(integrator.average_by_label(demand))
        relative_demand = tf.minimum(tf.math.divide_no_nan(demand, mean_demand), _MAX_RELATIVE_DIVERGENCE)
        divergence = relative_demand * labels.map_to_points(log_changes * CSF_INDICATOR)
        return integrator.subtract_label_means(divergence, CSF_INDICATOR)

    @staticmethod
    def compute_drift_removal(log_changes: tf.Tensor) -> tf.Tensor:
        """(batch,): the fraction of the mean velocity to subtract, so that the brain does not translate."""
        free, fixed = _DRIFT_LOG_CHANGES
        fraction = tf.clip_by_value((log_changes[:, OUTER_CSF] - free) / (fixed - free), 0, 1)
        # A scan with no requested change must not move at all, even by rounding errors from the others in its batch.
        return fraction * tf.cast(tf.reduce_any(log_changes != 0, axis=1), tf.float32)
