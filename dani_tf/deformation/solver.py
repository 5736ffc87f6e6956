"""The solver for a displacement field with prescribed regional volume changes.

Objective: a displacement that is 0 outside the mask, has a positive Jacobian determinant, and gives each label its
requested volume ratio, as measured by the Jacobian. The outer CSF is unconstrained, and conserves the total volume.

Method, on a solver grid of about 2 mm:

1. The initial displacement is the flow of the `DeformationPrior`'s velocity, or 0.
2. Continuation: `PoissonFlowIntegrator` takes equal steps in log volume towards the request, and `FoldingCorrector`
   follows each.
3. Defect correction: the field is upsampled and measured on the image grid, and further steps remove the error.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dani_tf.deformation.csf_model import CsfModel
from dani_tf.deformation.folding import FoldingCorrector
from dani_tf.deformation.label_fractions import IS_OUTER_CSF, LabelFractions
from dani_tf.deformation.poisson_flow import PoissonFlowIntegrator
from dani_tf.deformation.prior import DeformationPrior
from dani_tf.ops.filters import average_blocks
from dani_tf.ops.interpolation import upsample_trilinear
from dani_tf.ops.mask_index import MaskIndex
from data_tools.imaging.grid import Grid

_SOLVER_VOXEL_MM = 2.0
# A solver voxel is movable if more than this fraction is in the mask. At 1, the brain could not recede from the skull.
_MIN_MOVABLE_FRACTION = 0.3
# The limit of a label's feedback gain, and the smallest relative volume change from which the gain is estimated.
_MAX_GAIN = 3.0
_MIN_INFORMATIVE_CHANGE = 1e-3
# The trust region: one step requests at most this relative change of a label's current volume.
_MAX_STEP_CHANGE = 0.5
# A solution has converged if each label's volume error is below the sum of this fraction of its requested change, this
# fraction of its volume, and this volume, which covers structures that are thinner than a solver voxel.
_CHANGE_TOLERANCE = 0.1
_VOLUME_TOLERANCE = 0.001
_RESOLUTION_ML = 0.3
# The most steps in one round of defect correction.
_MAX_CORRECTION_STEPS = 8
# After `SolverTolerance.round_count`, an unconverged solution gets up to this many more rounds, while each round
# multiplies its residual by less than the ratio.
_MAX_EXTRA_ROUNDS = 3
_STALL_RATIO = 0.9


@dataclass(frozen=True)
class SolverTolerance:
    """The step size and the stopping criterion of the solver.

    Attributes:
        max_log_step: The largest change of any label's log volume in one continuation step.
        relative: Correction stops when each label's error is below this fraction of its requested change,
        absolute: plus this fraction of its volume.
        round_count: The most rounds of defect correction for a solution that has converged.
    """

    max_log_step: float
    relative: float
    absolute: float
    round_count: int


FORECAST_TOLERANCE = SolverTolerance(max_log_step=0.3, relative=0.07, absolute=5e-4, round_count=1)
# Tight enough for `Deformation.reconcile_volumes` to remove the remaining error.
GROUND_TRUTH_TOLERANCE = SolverTolerance(max_log_step=0.1, relative=0.005, absolute=3e-4, round_count=2)


class SolverResult(NamedTuple):
    """A displacement field, and how closely it meets the request.

    Attributes:
        solver_displacement: (3, point) on the solver grid, in its voxels.
        image_displacement: (3, point) on the image grid, in its voxels.
        volume_ratios: (batch, 256), each label's volume over its baseline volume, by the Jacobian.
        residual: (batch,), the largest error of any label's volume as a multiple of its tolerance. It is infinite if
            the Jacobian determinant is not positive in every voxel.
    """

    solver_displacement: tf.Tensor
    image_displacement: tf.Tensor
    volume_ratios: tf.Tensor
    residual: tf.Tensor

    @property
    def converged(self) -> tf.Tensor:
        """(batch,): whether the field meets the request within the tolerance, and does not fold."""
        return self.residual <= 1


class _State(NamedTuple):
    """An iterate on the solver grid. By label, `gains` multiply the volume change that the next step requests."""

    displacement: tf.Tensor
    determinants: tf.Tensor
    volume_ratios: tf.Tensor
    gains: tf.Tensor


class _Request(NamedTuple):
    """The balanced `log_changes` (batch, 256) of one solve, and what `CsfModel` derives from them."""

    log_changes: tf.Tensor
    expansion_fractions: tf.Tensor
    drift_removal: tf.Tensor
    tolerance: SolverTolerance


def compute_solver_stride(voxel_mm: np.ndarray) -> np.ndarray:
    """The number of image voxels in a solver voxel, along each axis."""
    return np.maximum(np.rint(_SOLVER_VOXEL_MM / voxel_mm), 1).astype(int)


def compute_padding(shape: tuple[int, ...], voxel_mm: np.ndarray) -> list[tuple[int, int]]:
    """(before, after) for each axis, in image voxels: up to whole solver voxels, plus a border of two."""
    strides = compute_solver_stride(voxel_mm).tolist()
    return [(2 * stride, 2 * stride + -size % stride) for size, stride in zip(shape, strides, strict=True)]


def build_solver_grid(grid: Grid, stride: np.ndarray) -> Grid:
    """The solver grid of an image on `grid`, after `compute_padding`."""
    padding = compute_padding(grid.shape, grid.voxel_mm)
    box = tuple(slice(-before, size + after) for size, (before, after) in zip(grid.shape, padding, strict=True))
    return grid.crop_to_box(box).downsample_blocks(stride)


class DeformationSolver:
    """Solves any number of requests for one batch of label maps. No scan's result depends on the others.

    Args:
        labels: (batch, slice, row, column), padded by `compute_padding`. Voxels with label 0 are fixed.
        voxel_mm: The spacing of `labels`.
        full_resolution: Use the image grid as the solver grid, which is slower.
    """

    def __init__(self, labels: tf.Tensor, voxel_mm: np.ndarray, *, full_resolution: bool = False) -> None:
        self.voxel_mm = voxel_mm
        self.labels = LabelFractions.from_labels(labels)
        self.index = self.labels.index
        self.label_volumes = self.labels.sum_by_label(1.0)
        self.is_constrained = (self.label_volumes > 0) & ~IS_OUTER_CSF
        self.stride = np.ones(3, int) if full_resolution else compute_solver_stride(voxel_mm)
        self._is_downsampled = self.stride.max() > 1
        solver_labels, movable = self.labels, self.index.validity
        if self._is_downsampled:
            solver_labels, movable, self._subvoxel_indices = self._downsample_labels(labels)
        self.integrator = PoissonFlowIntegrator(solver_labels, movable, voxel_mm * self.stride)
        self._solver_corrector = FoldingCorrector(solver_labels.index, movable, int(self.stride.max()))
        self.image_corrector = FoldingCorrector(self.index, self.index.validity, 1)
        self._csf = CsfModel(self.integrator, self.label_volumes)

    def _downsample_labels(self, labels: tf.Tensor) -> tuple[LabelFractions, tf.Tensor, tf.Tensor]:
        """The solver grid's labels and movable points, and the image points' indices for `upsample_trilinear`."""
        stride = self.stride
        coverage = average_blocks(tf.cast(labels > 0, tf.float32), stride.tolist())
        coarse = MaskIndex(coverage > 0)
        coordinates = self.index.compute_coordinates()
        blocks = coordinates // stride[:, None]
        block_indices = tf.reduce_sum(blocks * coarse.points.strides[:, None], axis=0)
        parents = tf.gather(coarse.point_lookup, block_indices + self.index.batch_index * coarse.volume_size)
        slices, rows, columns = tf.unstack(coordinates - blocks * stride[:, None], 3)
        subvoxel_indices = parents + coarse.padded_count * ((slices * stride[1] + rows) * stride[2] + columns)
        movable = tf.cast(coarse.gather_points(coverage) > _MIN_MOVABLE_FRACTION, tf.float32)
        return self.labels.downsample_labels(coarse, parents, int(stride.prod())), movable, subvoxel_indices

    def upsample_values(self, values: tf.Tensor) -> tf.Tensor:
        """Interpolate `values` (channel, point) from the solver grid to the image grid."""
        if not self._is_downsampled:
            return values
        neighbours = self.integrator.index.neighbours
        return upsample_trilinear(values, neighbours, tuple(self.stride.tolist()), self._subvoxel_indices)

    def upsample_displacement(self, displacement: tf.Tensor) -> tf.Tensor:
        """Convert a `SolverResult.solver_displacement` to its `image_displacement`."""
        return self._upsample_and_unfold(displacement)[0] if self._is_downsampled else displacement

    def _upsample_and_unfold(self, displacement: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return self.image_corrector(self.upsample_values(displacement * self.stride.astype(np.float32)[:, None]))

    def solve_displacement(
        self, log_changes: tf.Tensor, tolerance: SolverTolerance, prior: DeformationPrior | None = None
    ) -> SolverResult:
        """Find a field that gives each label its change. The caller must check that the result has `converged`.

        Args:
            log_changes: (batch, 256), the log of each label's requested volume ratio. The outer CSF's is ignored.
            tolerance: The step size and the stopping criterion.
            prior: The distribution of the change within the labels. By default it is uniform in tissue.
        """
        ones = tf.ones_like(log_changes)
        index = self.integrator.index
        state = _State(tf.zeros((3, index.padded_count)), tf.ones([index.padded_count]), ones, ones)
        prior_divergence = 0.0
        if prior is not None:
            years = index.broadcast_to_points(prior.fit_integration_time(log_changes))
            prior_divergence = prior.divergence * years
            if prior.velocity is not None:
                state = self._build_state(self.integrator.integrate_stationary_velocity(prior.velocity * years), ones)
        csf = self._csf
        balanced = csf.balance_changes(log_changes)
        request = _Request(
            balanced, csf.compute_expansion_fractions(balanced), csf.compute_drift_removal(balanced), tolerance
        )
        return self._run_defect_correction(self._run_continuation(state, request, prior_divergence), request)

    def _run_continuation(self, state: _State, request: _Request, prior_divergence: tf.Tensor | float) -> _State:
        """Step from the volumes of `state` to those of `request`, in equal increments of log volume."""
        initial = tf.math.log(state.volume_ratios)
        remaining = request.log_changes - initial
        expansion = tf.math.log1p(tf.math.expm1(remaining) * request.expansion_fractions)
        divergence = prior_divergence + self._csf.compute_local_divergence(expansion)
        step_counts = tf.math.ceil(tf.reduce_max(tf.abs(remaining), 1, keepdims=True) / request.tolerance.max_log_step)

        def run_step(step: tf.Tensor, state: _State) -> tuple[tf.Tensor, _State]:
            is_active = step < step_counts
            step_size = tf.math.divide_no_nan(tf.cast(is_active, tf.float32), step_counts)
            target_ratios = tf.exp(self._csf.balance_changes(initial + remaining * (step + 1) * step_size))
            step_divergence = divergence * self.integrator.index.broadcast_to_points(step_size[:, 0])
            return step + 1, self._advance_state(state, request, target_ratios, is_active, step_divergence)

        return tf.while_loop(lambda step, _: step < tf.reduce_max(step_counts), run_step, (0.0, state))[1]

    def _run_defect_correction(self, state: _State, request: _Request) -> SolverResult:
        """Alternate between measuring the volumes on the image grid and correcting them on the solver grid."""
        tolerance = request.tolerance
        requested_ratios = tf.exp(request.log_changes)
        max_errors = tolerance.relative * tf.abs(requested_ratios - 1) + tolerance.absolute

        def exceeds_tolerance(ratios: tf.Tensor) -> tf.Tensor:
            is_inaccurate = self.is_constrained & (tf.abs(ratios - requested_ratios) > max_errors)
            return tf.reduce_any(is_inaccurate, axis=1, keepdims=True)

        def run_round(
            round_number: tf.Tensor, is_active: tf.Tensor, state: _State, previous: SolverResult
        ) -> tuple[tf.Tensor, tf.Tensor, _State, SolverResult]:
            defect = previous.volume_ratios - state.volume_ratios

            def needs_step(state: _State) -> tf.Tensor:
                return is_active & exceeds_tolerance(state.volume_ratios + defect)

            (state,) = tf.while_loop(
                lambda state: tf.reduce_any(needs_step(state)),
                lambda state: (self._advance_state(state, request, requested_ratios - defect, needs_step(state), 0.0),),
                (state,),
                maximum_iterations=_MAX_CORRECTION_STEPS,
            )
            result = self._evaluate_state(state, requested_ratios)
            is_improving = result.residual < _STALL_RATIO * previous.residual
            needs_round = (is_improving & ~result.converged)[:, None] | (round_number < tolerance.round_count)
            return round_number + 1, is_active & needs_round & exceeds_tolerance(result.volume_ratios), state, result

        result = self._evaluate_state(state, requested_ratios)
        return tf.while_loop(
            lambda _, is_active, *__: tf.reduce_any(is_active),
            run_round,
            (1, exceeds_tolerance(result.volume_ratios), state, result),
            maximum_iterations=tolerance.round_count + _MAX_EXTRA_ROUNDS,
        )[-1]

    def _advance_state(
        self,
        state: _State,
        request: _Request,
        target_ratios: tf.Tensor,
        is_active: tf.Tensor,
        local_divergence: tf.Tensor | float,
    ) -> _State:
        """One step towards `target_ratios` (batch, 256), for the scans that are `is_active` (batch, 1)."""
        limits = _MAX_STEP_CHANGE * state.volume_ratios / state.gains
        increments = tf.where(is_active, tf.clip_by_value(target_ratios - state.volume_ratios, -limits, limits), 0.0)
        volume_changes = increments * state.gains * request.expansion_fractions * self.integrator.label_volumes
        displacement = self.integrator.advance_displacement(
            state.displacement, volume_changes, state.volume_ratios, local_divergence, request.drift_removal
        )
        new_state = self._build_state(displacement, state.gains)
        achieved = new_state.volume_ratios - state.volume_ratios
        return new_state._replace(gains=_update_gains(state.gains, increments, achieved))

    def _build_state(self, displacement: tf.Tensor, gains: tf.Tensor) -> _State:
        """Remove the folds of `displacement`, and measure its volumes on the solver grid."""
        displacement, determinants = self._solver_corrector(displacement)
        changes = self.integrator.labels.measure_jacobian_changes(displacement, determinants)
        return _State(displacement, determinants, _convert_to_ratios(changes, self.integrator.label_volumes), gains)

    def _evaluate_state(self, state: _State, requested_ratios: tf.Tensor) -> SolverResult:
        """Measure the volumes and the Jacobian determinants of `state` on the image grid."""
        displacement, determinants, ratios, _ = state
        if self._is_downsampled:
            displacement, determinants = self._upsample_and_unfold(displacement)
            changes = self.labels.estimate_jacobian_changes(displacement, determinants)
            ratios = _convert_to_ratios(changes, self.label_volumes)
        residual = self.compute_residual(ratios, requested_ratios, determinants)
        return SolverResult(state.displacement, displacement, ratios, residual)

    def compute_residual(self, ratios: tf.Tensor, requested_ratios: tf.Tensor, determinants: tf.Tensor) -> tf.Tensor:
        """`SolverResult.residual`, from volume ratios by label and the image grid's `determinants` (point,)."""
        resolution = tf.math.divide_no_nan(_RESOLUTION_ML * 1000 / float(self.voxel_mm.prod()), self.label_volumes)
        tolerance = _CHANGE_TOLERANCE * tf.abs(requested_ratios - 1) + _VOLUME_TOLERANCE + resolution
        errors = tf.where(self.is_constrained, tf.abs(ratios - requested_ratios) / tolerance, 0.0)
        folded_scans = tf.boolean_mask(self.index.batch_index, ~(determinants > 0))
        fold_counts = tf.math.unsorted_segment_sum(tf.ones_like(folded_scans), folded_scans, self.index.batch_size)
        return tf.where(fold_counts == 0, tf.reduce_max(errors, axis=1), np.inf)


def _update_gains(gains: tf.Tensor, requested: tf.Tensor, achieved: tf.Tensor) -> tf.Tensor:
    """The secant estimate of each label's gain. A label next to the fixed skull achieves only part of a request."""
    response = tf.math.divide_no_nan(achieved, requested)
    is_informative = (response > 0) & (tf.abs(requested) > _MIN_INFORMATIVE_CHANGE) & ~IS_OUTER_CSF
    return tf.where(is_informative, tf.clip_by_value(tf.math.divide_no_nan(gains, response), 1, _MAX_GAIN), gains)


def _convert_to_ratios(volume_changes: tf.Tensor, baseline_volumes: tf.Tensor) -> tf.Tensor:
    return tf.maximum(1 + tf.math.divide_no_nan(volume_changes, baseline_volumes), 0.01)
