"""The random steps of a simulated MRI acquisition: head pose, bias field and noise.

Phantoms, rescans and the networks' training examples are all composed from these.
"""

from collections.abc import Callable

import numpy as np
from nibabel.affines import from_matvec
from scipy import fft, ndimage
from scipy.spatial.transform import Rotation

from data_tools.imaging.filters import apply_separable_matrices
from data_tools.imaging.resampling import build_tent_matrix

# Maps the size of an axis and an order to basis functions (size, coefficient).
Basis = Callable[[int, int], np.ndarray]

# For each axis: the smoothing of `correlated` noise, and the fraction of the frequencies that `scanner` noise has.
_CORRELATION_SIGMA_VOXELS = (0.5, 0.8, 0.65)
_ACQUIRED_FRACTIONS = (0.75, 0.6, 1.0)
# A standardised log bias field is clipped here, because it is extrapolated far outside its reference voxels.
_MAX_Z_SCORE = 5


def draw_rigid_matrix(
    rotation_sd_degrees: float,
    translation_sd_mm: float | np.ndarray,
    rng: np.random.Generator,
    *,
    centre_mm: np.ndarray | None = None,
    plane_normal: np.ndarray | None = None,
) -> np.ndarray:
    """Draw a 4x4 rigid transform whose rotation vector and translation are Gaussian on each axis.

    It rotates about `centre_mm` (3,), or the origin. With a unit `plane_normal` (3,), every point stays in its plane.
    """
    rotation_vector = rng.normal(0, rotation_sd_degrees, 3)
    translation_mm = rng.normal(0, translation_sd_mm, 3)
    if plane_normal is not None:
        rotation_vector = plane_normal * (rotation_vector @ plane_normal)
        translation_mm -= plane_normal * (translation_mm @ plane_normal)
    rotation = Rotation.from_rotvec(rotation_vector, degrees=True).as_matrix()
    if centre_mm is not None:
        translation_mm += centre_mm - rotation @ centre_mm
    return from_matvec(rotation, translation_mm)


def build_tent_basis(size: int, order: int, width: float = 1.0) -> np.ndarray:
    """Return tent functions (size, knot) of a half-`width` in knot spacings, with `order` knots across the axis.

    A tent wider than 1 gives a smoother field, and has further knots beyond both ends.
    """
    padding = round(2 * (width - 1))
    return build_tent_matrix(np.linspace(padding, padding + order - 1, size), order + 2 * padding, width=width)


def build_cosine_basis(size: int, order: int) -> np.ndarray:
    """Return the `order` cosines (size, order) of lowest frequency, the constant included."""
    return np.cos(np.outer(np.linspace(0, np.pi, size), np.arange(order))).astype(np.float32)


def generate_smooth_noise(
    shape: tuple[int, ...],
    order: int,
    rng: np.random.Generator,
    *,
    basis: Basis = build_tent_basis,
    normalise: bool = False,
) -> np.ndarray:
    """Generate a float32 Gaussian random field of `shape`: a separable `basis` with standard normal coefficients.

    `order` sets the number of basis functions along each axis. With `normalise`, the field is scaled to an RMS of 1.
    """
    matrices_by_size = {size: basis(size, order) for size in set(shape)}
    matrices = [matrices_by_size[size] for size in shape]
    coefficients = rng.standard_normal([matrix.shape[1] for matrix in matrices], np.float32)
    field = apply_separable_matrices(coefficients, matrices)
    return field / np.sqrt(np.mean(np.square(field))) if normalise else field


def generate_bias_field(
    shape: tuple[int, ...],
    magnitude: float,
    order: int,
    rng: np.random.Generator,
    *,
    basis: Basis = build_tent_basis,
    normalise: bool = False,
    reference_indices: np.ndarray | None = None,
) -> np.ndarray:
    """Generate a multiplicative bias field exp(`magnitude` * f), where f is from `generate_smooth_noise`.

    With flat `reference_indices`, f is standardised to a mean of 0 and a standard deviation of 1 at those voxels.
    """
    field = generate_smooth_noise(shape, order, rng, basis=basis, normalise=normalise)
    if reference_indices is not None:
        reference = field.take(reference_indices)
        field = np.clip((field - reference.mean()) / (reference.std() + 1e-9), -_MAX_Z_SCORE, _MAX_Z_SCORE)
    return np.exp(magnitude * field)


def add_noise(
    clean: np.ndarray, sigma: float | np.ndarray, rng: np.random.Generator, *, rician: bool, dtype: type = np.float32
) -> np.ndarray:
    """Add white Gaussian noise of standard deviation `sigma` to `clean`, drawn and returned as `dtype`.

    With `rician`, the result is the magnitude of a complex image that has this noise in both channels
    (Gudbjartsson and Patz 1995).
    """
    noisy = clean + sigma * rng.standard_normal(clean.shape, dtype)
    if rician:
        noisy = np.sqrt(noisy**2 + (sigma * rng.standard_normal(clean.shape, dtype)) ** 2)
    return np.asarray(noisy, dtype)


def add_masked_noise(
    clean: np.ndarray, sigma: float, mask: np.ndarray, kind: str, rng: np.random.Generator
) -> np.ndarray:
    """Add noise of RMS `sigma` to `clean` (slice, row, column) inside `mask`.

    The `kind`s "gaussian" and "rician" are white. "correlated" noise is Gaussian and smoothed, as by interpolation.
    "scanner" noise is Rician, band-limited as by zero-filling, and up to twice as strong in the centre, as in parallel
    imaging.
    """
    if kind in ("gaussian", "rician"):
        return add_noise(clean, np.float32(sigma) * mask, rng, rician=kind == "rician")

    def draw_channel() -> np.ndarray:
        noise = rng.standard_normal(clean.shape, np.float32)
        if kind == "correlated":
            noise = ndimage.gaussian_filter(noise, _CORRELATION_SIGMA_VOXELS)
        else:
            axes = zip(_ACQUIRED_FRACTIONS, clean.shape, strict=True)
            noise = fft.idctn(
                noise[*(slice(round(fraction * size)) for fraction, size in axes)], s=clean.shape, norm="ortho"
            )
            coordinates = np.ix_(*((2 * np.arange(size) + 1) / size - 1 for size in clean.shape))
            noise *= 1 + np.exp(-2 * sum(coordinate**2 for coordinate in coordinates))
        return noise * mask * np.float32(sigma / np.sqrt(np.mean(np.square(noise[mask]))))

    return clean + draw_channel() if kind == "correlated" else np.hypot(clean + draw_channel(), draw_channel())


def compute_noise_sigma(clean: np.ndarray, mask: np.ndarray, snr: float) -> float:
    """Return the noise standard deviation for `snr`, the mean squared signal in `mask` over the noise variance."""
    return float(np.sqrt(np.mean(np.square(clean[mask], dtype=float)) / snr))
