"""Symmetric deformable registration of two timepoints, with a piecewise-constant prior on the divergence.

The displacement is the sum of two components. The first is curl-free, and its divergence is constant within each label.
It can widen a sulcus, and an *edge divergence* for each label adjusts the sharpness of its boundary. The second is any
smooth field. Both are fitted jointly with the bias field and the blur, so that neither is mistaken for atrophy.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.linalg import LinearOperator, cg

from dani_tf.morphometry.dct_basis import DctBasis
from dani_tf.morphometry.midpoint_space import MidpointSpace
from dani_tf.morphometry.nuisance import HomogeneousTissueMask, NuisanceRegression
from dani_tf.morphometry.residuals import (
    STENCIL_RADIUS,
    DifferenceTerms,
    compute_robust_weights,
    estimate_variance_inflation,
)
from data_tools.anatomy.label_schema import LABEL_COUNT, build_label_lookup
from data_tools.imaging.morphology import dilate_mask

# The weight of the smooth component's bending energy, relative to the squared whitened residual.
_BENDING_WEIGHT = 1500.0
# The highest frequency of the displacement, as a fraction of the Nyquist frequency.
_BANDWIDTH = 0.75
_IS_CSF = build_label_lookup("csf", "ventricle")
# The prior scale of each label's divergence. The prior is heavy-tailed, so it shrinks only poorly determined values.
_DIVERGENCE_PRIOR_SDS = np.where(_IS_CSF, 0.1, 0.02).astype(np.float32)
# The prior scale of an edge divergence, relative to its label's divergence. Tissue determines it less well than CSF.
_EDGE_PRIOR_RATIOS = np.where(_IS_CSF, 0.3, 0.12).astype(np.float32)
# In squared radians per voxel. An edge divergence amplifies the frequencies above it, and attenuates those below. It
# lies in the band that best determines a label's divergence, so that the two parameters are nearly uncorrelated.
_CROSSOVER_SQUARED_FREQUENCY = 0.6
# A larger residual log gamma is corrected in the scans themselves before they are resampled.
_MAX_LINEARISED_LOG_GAMMA = 0.01
_CG_STEP_COUNT = 5
_MIN_ITERATIONS = 4
_MAX_ITERATIONS = 12
# The iteration stops when 99.9% of the voxels move less than this.
_TOLERANCE_VOXELS = 0.08
# The flux through a voxel's two faces along an axis, with the displacement at each face interpolated cubically.
_FLUX_STENCIL = np.array([1, -10, 0, 10, -1]) / 16


@dataclass(frozen=True, eq=False)
class DeformableRegistrationResult:
    """A fitted displacement, and the statistics of the n voxels that were registered.

    Attributes:
        displacement: (3, slice, row, column), in voxels of the midpoint space, from the first timepoint to the second.
        precision: (n,), the inverse variance of the displacement along each voxel's gradient.
        label_divergences: (256,), each label's log volume change in the piecewise-constant component.
        edge_divergences: (256,), of the same sign if that change is sharper than its label, and opposite if smoother.
        mean_intensity: (n,), the mean of the two warped images, with white matter at 1.
        residual: (n,), the second warped image minus the first, after nuisance regression.
    """

    displacement: np.ndarray
    precision: np.ndarray
    label_divergences: np.ndarray
    edge_divergences: np.ndarray
    mean_intensity: np.ndarray
    residual: np.ndarray

    @property
    def divergence(self) -> np.ndarray:
        """(slice, row, column). In the midpoint space, it is the log Jacobian determinant to second order."""
        components = enumerate(self.displacement)
        return np.sum([ndimage.correlate1d(u, _FLUX_STENCIL, axis, mode="nearest") for axis, u in components], axis=0)


def register_deformable(
    space: MidpointSpace,
    tissues: HomogeneousTissueMask,
    label_fractions: sparse.csr_array,
    white_matter_field: np.ndarray,
) -> DeformableRegistrationResult:
    """Minimise a Cauchy loss of the image difference, plus the bending energy and the priors of the divergences.

    The method is Gauss-Newton with IRLS. Each step is solved inexactly by preconditioned conjugate gradients (CG).

    Args:
        space: The linearly registered timepoints.
        tissues: Where the contrast is estimated. Its `mask` has the voxels to register.
        label_fractions: (voxel of the grid, 256).
        white_matter_field: (slice, row, column), the local intensity of white matter in the mean image.
    """
    mask = tissues.mask
    support = dilate_mask(mask, STENCIL_RADIUS)
    model = _DisplacementModel(mask.shape, label_fractions)
    parameters = model.create_zero_parameters()
    displacement = np.zeros((3, *mask.shape), np.float32)

    def linearise_images() -> DifferenceTerms:
        offsets = None if space.is_single_slice else space.compute_voxel_offsets(mask, displacement)
        images = space.sample_images(support, displacement) / white_matter_field
        return DifferenceTerms.from_images(images, mask, offsets)

    terms = linearise_images()
    contrast, nuisance = tissues.fit_initial_contrast(terms)
    residual = nuisance.compute_residual(terms.difference - contrast @ terms.contrast_terms)
    for iteration in range(1, _MAX_ITERATIONS + 1):
        weights = compute_robust_weights(residual) / estimate_variance_inflation(residual, mask)
        nuisance = NuisanceRegression(terms, mask, weights)
        # The difference, extrapolated linearly to a displacement of 0.
        target = terms.difference - contrast @ terms.contrast_terms
        target -= np.sum(terms.gradient * displacement[:, mask], axis=0)
        parameters, residual = _GaussNewtonStep(model, terms, nuisance, parameters).solve_parameters(target)
        previous, displacement = displacement, model.compute_displacement(parameters)
        step_voxels = np.linalg.norm((displacement - previous)[:, mask], axis=0)
        if iteration >= _MIN_ITERATIONS and np.quantile(step_voxels, 0.999) < _TOLERANCE_VOXELS:
            break
        contrast = contrast + tissues.fit_contrast(residual, terms, nuisance)
        if abs(contrast[1]) > _MAX_LINEARISED_LOG_GAMMA:
            space = space.correct_gamma(float(contrast[1]))
            contrast[1] = 0
        terms = linearise_images()
    precision = weights * np.square(terms.gradient).sum(axis=0)
    label_divergences, edge_divergences = parameters.divergences
    return DeformableRegistrationResult(
        displacement, precision, label_divergences, edge_divergences, terms.mean, residual
    )


class _Parameters(NamedTuple):
    """The `smooth` component's coefficients (3, *counts), and each label's `divergences` (2, 256): constant, edge."""

    smooth: np.ndarray
    divergences: np.ndarray

    def to_vector(self) -> np.ndarray:
        return np.concatenate([array.ravel() for array in self], dtype=np.float32)

    def unpack_vector(self, vector: np.ndarray) -> _Parameters:
        """Return the parameters in `vector`, with the shapes of these."""
        smooth, divergences = np.split(vector, [self.smooth.size])
        return _Parameters(smooth.reshape(self.smooth.shape), divergences.reshape(self.divergences.shape))


class _DisplacementModel:
    """The linear map from parameters to a displacement on a grid of `shape`. It does not depend on the images."""

    def __init__(self, shape: tuple[int, ...], label_fractions: sparse.csr_array) -> None:
        self.shape = shape
        self.label_fractions = label_fractions
        self.basis = DctBasis(shape, tuple(int(np.ceil(_BANDWIDTH * size)) for size in shape))
        squared_frequency = np.square(self.basis.frequencies).sum(axis=0)
        self.bending_penalty = _BENDING_WEIGHT * np.square(squared_frequency)
        self.edge_filter = squared_frequency - np.float32(_CROSSOVER_SQUARED_FREQUENCY)
        self.label_squared_norms = (label_fractions * label_fractions).sum(axis=0)
        # From a divergence to its curl-free displacement: Poisson's equation with Neumann boundaries.
        self.poisson_filter = self.basis.frequencies / np.maximum(squared_frequency, 1e-9)

    def create_zero_parameters(self) -> _Parameters:
        return _Parameters(np.zeros_like(self.poisson_filter), np.zeros((2, LABEL_COUNT), np.float32))

    def compute_source(self, divergences: np.ndarray) -> np.ndarray:
        """Return the DCT coefficients of the Poisson equation's source term, given `divergences` (2, 256)."""
        constant, edge = (self.basis.project_field((self.label_fractions @ d).reshape(self.shape)) for d in divergences)
        return constant + self.edge_filter * edge

    def apply_source_adjoint(self, source: np.ndarray) -> np.ndarray:
        """Apply the adjoint of `compute_source`."""
        spectra = (source, self.edge_filter * source)
        return np.array([self.basis.evaluate_field(spectrum).ravel() @ self.label_fractions for spectrum in spectra])

    def compute_displacement(self, parameters: _Parameters) -> np.ndarray:
        total = parameters.smooth + self.poisson_filter * self.compute_source(parameters.divergences)
        return np.array([self.basis.evaluate_field(component, axis) for axis, component in enumerate(total)])


class _GaussNewtonStep:
    """The penalised linear least-squares problem about the `current` parameters.

    The smooth component can reproduce the low frequencies of the curl-free one, and that makes the problem
    ill-conditioned. So CG works in *decorrelated* parameters, whose smooth component includes those frequencies.
    """

    def __init__(
        self, model: _DisplacementModel, terms: DifferenceTerms, nuisance: NuisanceRegression, current: _Parameters
    ) -> None:
        self.model = model
        self.nuisance = nuisance
        self.current = current
        squared_divergences = np.square(current.divergences[0])
        variances = np.square(_DIVERGENCE_PRIOR_SDS) + squared_divergences
        edge_variances = np.square(_EDGE_PRIOR_RATIOS) * (np.square(_DIVERGENCE_PRIOR_SDS / 3) + squared_divergences)
        self.prior_precisions = 1 / np.array([variances, edge_variances])
        self.jacobian = -terms.gradient * nuisance.root_weights
        dimension_count = sum(size > 1 for size in model.shape)
        self.mean_precision = float(np.square(self.jacobian).sum(axis=0).mean()) / dimension_count + 1e-6
        self.high_pass = model.bending_penalty / (self.mean_precision + model.bending_penalty)
        self.low_pass_poisson = model.poisson_filter * (1 - self.high_pass)

    def solve_parameters(self, target: np.ndarray) -> tuple[_Parameters, np.ndarray]:
        """Return the parameters after `_CG_STEP_COUNT` steps, and their residual (n,) of the `target` difference."""
        target = self.nuisance.project_whitened(target * self.nuisance.root_weights)
        smooth, divergences = self.current
        initial = _Parameters(smooth + self.low_pass_poisson * self.model.compute_source(divergences), divergences)
        diagonal = self._approximate_diagonal().to_vector()
        shape = (diagonal.size, diagonal.size)

        def apply_normal_matrix(vector: np.ndarray) -> np.ndarray:
            return self._apply_adjoint(*self._predict_difference(initial.unpack_vector(vector))).to_vector()

        solution, _ = cg(
            LinearOperator(shape, apply_normal_matrix, dtype=np.float32),
            self._apply_adjoint(self.model.create_zero_parameters(), target).to_vector(),
            initial.to_vector(),
            maxiter=_CG_STEP_COUNT,
            M=LinearOperator(shape, lambda gradient: gradient / diagonal, dtype=np.float32),
        )
        parameters, predicted = self._predict_difference(initial.unpack_vector(solution))
        return parameters, (target - predicted) / self.nuisance.root_weights

    def _predict_difference(self, decorrelated: _Parameters) -> tuple[_Parameters, np.ndarray]:
        """Return the model's parameters for the `decorrelated` ones, and the whitened difference (n,) they cause."""
        model = self.model
        source = model.compute_source(decorrelated.divergences)
        smooth = decorrelated.smooth - self.low_pass_poisson * source
        total = smooth + model.poisson_filter * source
        vectors = [self.nuisance.gather_values(model.basis.evaluate_field(total[axis], axis)) for axis in range(3)]
        difference = self.nuisance.project_whitened(np.einsum("an,an->n", self.jacobian, vectors))
        return _Parameters(smooth, decorrelated.divergences), difference

    def _apply_adjoint(self, parameters: _Parameters, difference: np.ndarray) -> _Parameters:
        """Apply the adjoint of `_predict_difference` to `difference`, and add the penalties' gradient."""
        model = self.model
        volumes = map(self.nuisance.scatter_values, self.jacobian * difference)
        data_gradient = np.array([model.basis.project_field(volume, axis) for axis, volume in enumerate(volumes)])
        smooth = data_gradient + model.bending_penalty * parameters.smooth
        source = np.einsum("a...,a...->...", model.poisson_filter, data_gradient)
        source -= np.einsum("a...,a...->...", self.low_pass_poisson, smooth)
        return _Parameters(smooth, model.apply_source_adjoint(source) + self.prior_precisions * parameters.divergences)

    def _approximate_diagonal(self) -> _Parameters:
        """Approximate the diagonal of the normal matrix, for a Jacobi preconditioner."""
        model = self.model
        spectrum = self.mean_precision * self.high_pass * np.square(model.poisson_filter).sum(axis=0)
        # About a fifth of a label's energy is at the best-determined frequencies, and less for its edge divergence.
        curvatures = np.array([spectrum.max() / 5, np.max(spectrum * np.square(model.edge_filter)) / 8])
        smooth = np.broadcast_to(self.mean_precision + model.bending_penalty, model.poisson_filter.shape)
        return _Parameters(smooth, np.outer(curvatures, model.label_squared_norms) + self.prior_precisions)
