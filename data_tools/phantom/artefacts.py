"""Common scan artefacts, applied to a labelled head so that the true volumes are known.

They are for tests and evaluation, and are independent of the segmenter's training augmentation.
"""

from collections.abc import Callable
from dataclasses import dataclass

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from data_tools.anatomy.label_schema import compute_label_mask
from data_tools.imaging.acquisition import add_noise, draw_rigid_matrix
from data_tools.imaging.grid import Grid, compute_bounding_box
from data_tools.imaging.image import Image
from data_tools.imaging.resampling import resample_image

# The standard deviation of added noise, as a fraction of white matter's intensity.
_RELATIVE_NOISE_SD = 0.02


@dataclass(frozen=True, eq=False)
class ReferenceHead:
    """Artefact-free `voxels` and dani's `labels` on one `grid`, whose axes point superior, anterior and right."""

    voxels: np.ndarray
    labels: np.ndarray
    grid: Grid

    def get_mask(self, *kinds: str) -> np.ndarray:
        """Return the mask of the structures or tissues in `kinds`."""
        return compute_label_mask(self.labels, *kinds)

    def compute_median_intensity(self, *kinds: str) -> float:
        return float(np.median(self.voxels[self.get_mask(*kinds)]))

    def to_nifti(self, voxels: np.ndarray, grid: Grid | None = None) -> nib.Nifti1Image:
        """Wrap `voxels` as a float32 NIfTI image on `grid`, which defaults to the head's."""
        return nib.Nifti1Image(np.asarray(voxels, np.float32), (grid or self.grid).affine)

    def remap_intensities(self, csf: float, grey: float, white: float) -> nib.Nifti1Image:
        """Map the three tissues piecewise linearly to these fractions of the original white matter intensity."""
        original = [0, *map(self.compute_median_intensity, ("ventricle", "cortex", "white"))]
        remapped = np.interp(self.voxels, original, original[-1] * np.array([0, csf, grey, white]))
        return self.to_nifti(np.where(self.labels > 0, remapped, self.voxels))


def add_intensity_offset(head: ReferenceHead) -> nib.Nifti1Image:
    """Add Rician noise, and a constant of 30% of white matter's intensity."""
    white = head.compute_median_intensity("white")
    noisy = add_noise(head.voxels, _RELATIVE_NOISE_SD * white, np.random.default_rng(0), rician=True)
    return head.to_nifti(noisy + 0.3 * white)


def strip_and_resample(head: ReferenceHead) -> nib.Nifti1Image:
    """Strip the skull, shift by a cubic spline, which rings, and rescale to [0, 1], which raises the background."""
    voxels = ndimage.shift(head.voxels * (head.labels > 0), (0.3, -0.2, 0.25))
    return head.to_nifti((voxels - voxels.min()) / np.ptp(voxels))


def strip_to_tissue(head: ReferenceHead) -> nib.Nifti1Image:
    """Strip the skull as SPM does, which also sets the CSF to 0."""
    return head.to_nifti(head.voxels * head.get_mask("cortex", "grey", "white", "other"))


def reduce_contrast(head: ReferenceHead) -> nib.Nifti1Image:
    return head.remap_intensities(0.42, 0.88, 1)


def simulate_flair(head: ReferenceHead) -> nib.Nifti1Image:
    return head.remap_intensities(0.2, 1, 0.82)


def add_contrast_agent(head: ReferenceHead) -> nib.Nifti1Image:
    """Add enhancing vessels to a sixth of the cortical CSF, and enhance the cortex by 6%."""
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=head.grid.shape), 2 / head.grid.voxel_mm)
    vessel_mask = head.get_mask("csf") & (noise > np.percentile(noise, 83))
    vessel_fraction = ndimage.gaussian_filter(np.float32(vessel_mask), 0.9 / head.grid.voxel_mm)
    enhancement = 1.3 * head.compute_median_intensity("white") * vessel_fraction
    return head.to_nifti(head.voxels * (1 + 0.06 * head.get_mask("cortex")) + enhancement)


def simulate_thick_slices(head: ReferenceHead) -> nib.Nifti1Image:
    """Average the axial slices to a thickness of about 6 mm."""
    stride = round(6 / head.grid.voxel_mm[0])
    averaged = ndimage.uniform_filter1d(head.voxels, stride, axis=0, origin=-(stride // 2))[::stride]
    return head.to_nifti(averaged, head.grid.downsample_blocks([stride, 1, 1], averaged.shape))


def compute_cavity_mask(head: ReferenceHead) -> np.ndarray:
    """Return the mask of `add_cavity`: a ball of 25 mm radius in the left hemisphere, without the ventricles."""
    centre = np.array(ndimage.center_of_mass(head.labels > 0)) + np.array([18, 5, -40]) / head.grid.voxel_mm
    distance_mm = np.linalg.norm((np.indices(head.grid.shape).T - centre) * head.grid.voxel_mm, axis=-1).T
    return (distance_mm < 25) & (head.labels > 0) & ~ndimage.binary_dilation(head.get_mask("ventricle"), iterations=2)


def add_cavity(head: ReferenceHead) -> nib.Nifti1Image:
    """Replace `compute_cavity_mask` by CSF, as after a stroke."""
    csf_fraction = ndimage.gaussian_filter(np.float32(compute_cavity_mask(head)), 0.8 / head.grid.voxel_mm)
    return head.to_nifti(head.voxels + csf_fraction * (head.compute_median_intensity("ventricle") - head.voxels))


def truncate_cerebellum(head: ReferenceHead) -> nib.Nifti1Image:
    """Crop the field of view 20 mm above the inferior end of the cerebellum."""
    start = compute_bounding_box(head.get_mask("cerebellar_cortex"))[0].start + round(20 / head.grid.voxel_mm[0])
    box = tuple(map(slice, (start, 0, 0), head.grid.shape, strict=True))
    return head.to_nifti(head.voxels[box], head.grid.crop_to_box(box))


def truncate_vertex(head: ReferenceHead) -> nib.Nifti1Image:
    """Zero the superior 25 mm of the brain and all above it, as when a truncated scan is padded."""
    voxels = head.voxels.copy()
    voxels[compute_bounding_box(head.get_mask("cortex"))[0].stop - round(25 / head.grid.voxel_mm[0]) :] = 0
    return head.to_nifti(voxels)


def rotate_header(head: ReferenceHead) -> nib.Nifti1Image:
    """Rotate the header's affine by 110 degrees about an oblique axis."""
    rotation = Rotation.from_rotvec(110 * np.array([0.6, 0.64, 0.48]), degrees=True)
    return head.to_nifti(head.voxels, head.grid.apply_transform(from_matvec(rotation.as_matrix())))


def simulate_repositioning(head: ReferenceHead, seed: int) -> nib.Nifti1Image:
    """Rotate the head by about 7 degrees, translate it by about 3 mm, and add Rician noise."""
    rng = np.random.default_rng(seed)
    centre_mm = apply_affine(head.grid.affine, ndimage.center_of_mass(head.labels > 0))
    posed_grid = head.grid.apply_transform(draw_rigid_matrix(4, 2, rng, centre_mm=centre_mm))
    voxels = resample_image(Image(head.voxels, head.grid), posed_grid, order=3).voxels
    return head.to_nifti(
        add_noise(voxels, _RELATIVE_NOISE_SD * head.compute_median_intensity("white"), rng, rician=True)
    )


# The artefacts that should leave every valid volume unchanged, by their names in the published scores.
VOLUME_PRESERVING_ARTEFACTS: dict[str, Callable[[ReferenceHead], nib.Nifti1Image]] = {
    "offset": add_intensity_offset,
    "stripped_and_resampled": strip_and_resample,
    "tissue_only": strip_to_tissue,
    "low_contrast": reduce_contrast,
    "contrast_agent": add_contrast_agent,
    "thick_slices": simulate_thick_slices,
}
