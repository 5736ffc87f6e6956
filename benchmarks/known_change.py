"""Pairs of scans of a real head with a known change, made with none of the code that measures or simulates change.

There are three kinds of deformation. `pulled` follows the gradient of smoothed labels, with a random curl, so no
structure changes uniformly. `even` gives each tissue its own rate, balanced by the nearby CSF, so tissue is lost up to
its boundary. `smooth` is `even` with its rates smoothed, and its image is resampled linearly, which blurs it.
"""

from dataclasses import dataclass
from typing import Self

import nibabel as nib
import numpy as np
from scipy import fft, ndimage
from scipy.spatial.transform import Rotation

from data_tools.anatomy.label_schema import REGIONS, get_labels
from data_tools.imaging.image import Scan

KINDS = ("pulled", "even", "smooth")
NOISE_SD = 0.02
# A structure, its Gaussian sigma in millimetres, and its amplitude for one year of Alzheimer's disease.
_POTENTIAL_TERMS = (("ventricle", 5.0, 5.5), ("csf", 2.5, 2.0), ("hippocampus", 4.0, -2.0))
# The log change in one year of the disease. A later entry takes precedence.
_LOG_RATES = (("white", -0.01), ("grey", -0.012), ("cortex", -0.022), ("hippocampus", -0.05), ("ventricle", 0.09))
_SMOOTHING_SIGMA_MM = 2.5
_INTEGRATION_STEPS = 2


@dataclass(frozen=True, eq=False)
class KnownChange:
    """A head and its stationary `velocity` (3, slice, row, column), in voxels a year, which is zero in the skull."""

    scan: Scan
    labels: np.ndarray
    kind: str
    velocity: np.ndarray

    @classmethod
    def sample(cls, scan: Scan, labels: np.ndarray, kind: str, rng: np.random.Generator) -> Self:
        voxel_mm = scan.grid.voxel_mm
        velocity = (
            _build_gradient_velocity(labels, voxel_mm, rng)
            if kind == "pulled"
            else _build_uniform_velocity(labels, voxel_mm, rng, kind)
        )
        brain_mask = np.clip(2 * _smooth(labels > 0, 2 / voxel_mm), 0, 1)
        return cls(scan, labels, kind, np.float32(velocity * brain_mask / voxel_mm[:, None, None, None]))

    def compute_jacobian_determinant(self, years: float) -> np.ndarray:
        """Compute each voxel's volume ratio after `years`."""
        points = np.indices(self.labels.shape, np.float32).reshape(3, -1)
        components = (self._integrate(points, years) - points).reshape(self.velocity.shape)
        brain_mask = self.labels > 0
        gradients = np.array([_compute_gradient(component, np.ones(3))[:, brain_mask] for component in components]).T
        jacobian = np.ones(brain_mask.shape, np.float32)
        jacobian[brain_mask] = np.linalg.det(gradients + np.eye(3, dtype=np.float32))
        return jacobian

    def compute_percent_changes(self, years: float) -> dict[str, float]:
        """Compute each region's true volume change after `years`, in percent."""
        labels, jacobian = self.labels.ravel(), self.compute_jacobian_determinant(years).ravel()
        before, after = (np.bincount(labels, weights, 256) for weights in (None, jacobian))
        return {
            region: 100 * (after[list(region_labels)].sum() / before[list(region_labels)].sum() - 1)
            for region, region_labels in REGIONS.items()
            if before[list(region_labels)].any()
        }

    def render_visit(self, years: float, rng: np.random.Generator) -> nib.Nifti1Image:
        """Render the head after `years`, with new noise. A later visit has a new pose, scale, bias and contrast too."""
        white_matter_intensity = np.median(self.scan.signal[np.isin(self.labels, get_labels("white"))])
        image = self.scan.signal / white_matter_intensity
        if years:
            shape, voxel_mm = self.labels.shape, np.float32(self.scan.grid.voxel_mm[:, None])
            centre = (np.array(shape, np.float32)[:, None] - 1) / 2
            mm = (np.indices(shape, np.float32).reshape(3, -1) - centre) * voxel_mm
            rotation = Rotation.from_rotvec(rng.normal(0, 3, 3), degrees=True).as_matrix() * rng.normal(1, 0.004, 3)
            posed_mm = np.float32(rotation) @ mm + np.float32(rng.normal(0, 2, (3, 1)))
            points = self._integrate(posed_mm / voxel_mm + centre, -years)
            warped = ndimage.map_coordinates(image, points, order=1 if self.kind == "smooth" else 3, mode="nearest")
            cosines = np.cos(mm / 35 + np.float32(rng.normal(size=(3, 1))))
            bias = np.float32(rng.normal(0, 0.05, 3)) @ (mm / 80) + np.float32(rng.normal(0, 0.04, 3)) @ cosines
            image = (np.maximum(warped, 0) ** rng.uniform(0.85, 1.15) * np.exp(bias)).reshape(shape)
        real, imaginary = NOISE_SD * rng.standard_normal((2, *image.shape), np.float32)
        return self.scan.to_nifti(
            np.float32(np.hypot(image + real, imaginary) * white_matter_intensity), description="SIMULATED"
        )

    def _integrate(self, points: np.ndarray, years: float) -> np.ndarray:
        """Integrate `points` (3, n), in voxels, along the velocity by the midpoint method."""

        def compute_step(positions: np.ndarray) -> np.ndarray:
            components = [ndimage.map_coordinates(component, positions, order=1) for component in self.velocity]
            return np.stack(components) * np.float32(years / _INTEGRATION_STEPS)

        points = points.copy()
        is_in_support = ndimage.map_coordinates(self.velocity.any(axis=0), points, order=0)
        moving_points = points[:, is_in_support]
        for _ in range(_INTEGRATION_STEPS):
            moving_points += compute_step(moving_points + compute_step(moving_points) / 2)
        points[:, is_in_support] = moving_points
        return points


def _build_gradient_velocity(labels: np.ndarray, voxel_mm: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    potentials = (
        amplitude * rng.lognormal(0, 0.2) * _smooth(np.isin(labels, get_labels(name)), mm / voxel_mm)
        for name, mm, amplitude in _POTENTIAL_TERMS
    )
    velocity = -_compute_gradient(
        sum(potentials) * (1 + 0.2 * _sample_smooth_field(labels.shape, 40 / voxel_mm, rng)), voxel_mm
    )
    curl_terms = _compute_gradient(0.3 * _sample_smooth_field(labels.shape, 20 / voxel_mm, rng), voxel_mm)
    return velocity + np.stack(
        [curl_terms[1] - curl_terms[2], curl_terms[2] - curl_terms[0], curl_terms[0] - curl_terms[1]]
    )


def _build_uniform_velocity(
    labels: np.ndarray, voxel_mm: np.ndarray, rng: np.random.Generator, kind: str
) -> np.ndarray:
    rates_by_label = np.zeros(256, np.float32)
    for name, rate in _LOG_RATES:
        rates_by_label[list(get_labels(name))] = rate * rng.lognormal(0, 0.2, len(get_labels(name)))
    divergence = rates_by_label[labels] * (1 + 0.3 * _sample_smooth_field(labels.shape, 25 / voxel_mm, rng))
    csf_mask = np.isin(labels, get_labels("csf"))
    divergence -= csf_mask * _smooth(divergence / np.maximum(_smooth(csf_mask, 10 / voxel_mm), 0.05), 10 / voxel_mm)
    divergence -= csf_mask * divergence.sum() / csf_mask.sum()
    if kind == "smooth":
        divergence = _smooth(divergence, _SMOOTHING_SIGMA_MM / voxel_mm)
    axes = [(2 - 2 * np.cos(np.pi * np.arange(n) / n)) / mm**2 for n, mm in zip(labels.shape, voxel_mm, strict=True)]
    laplacian = np.float32(-sum(np.meshgrid(*axes, indexing="ij", sparse=True)))
    laplacian[0, 0, 0] = np.inf
    return _compute_gradient(fft.idctn(fft.dctn(divergence) / laplacian), voxel_mm)


def _smooth(values: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
    return ndimage.gaussian_filter(values.astype(np.float32), sigmas, truncate=3)


def _compute_gradient(values: np.ndarray, voxel_mm: np.ndarray) -> np.ndarray:
    return np.stack(np.gradient(values, *np.float32(voxel_mm)))


def _sample_smooth_field(shape: tuple[int, ...], wavelength_voxels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample a band-limited random field with a standard deviation of 1, and features of the given width."""
    coarse = rng.standard_normal(np.ceil(shape / wavelength_voxels).astype(int), np.float32)
    return fft.idctn(coarse, s=shape, norm="ortho") * np.float32(np.sqrt(np.prod(shape) / coarse.size))
