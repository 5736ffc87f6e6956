"""One scan with prescribed regional volume changes, and its ground truth."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import nibabel as nib
import numpy as np

from dani_tf.analysis.measurement import Measurement
from dani_tf.deformation.composite_transform import CompositeTransform
from dani_tf.deformation.ground_truth import build_ground_truth
from dani_tf.deformation.rescan_correction import correct_displacement
from dani_tf.deformation.spline import resample_spline
from dani_tf.models.segmenter.inference import HEAD_MODELS, load_segmenter
from dani_tf.simulation.atrophy_request import (
    INFEASIBLE_MESSAGE,
    check_achieved_changes,
    compute_requested_changes,
    parse_changes,
)
from dani_tf.simulation.coregistered import CoregisteredImage
from data_tools.anatomy.label_schema import REGIONS
from data_tools.anatomy.regional_volumes import RegionalVolumes
from data_tools.errors import DaniError, require
from data_tools.imaging.image import Scan, unmask_values
from data_tools.io.image_reader import ScanLike, read_scan
from data_tools.options import convert_to_tuple
from data_tools.phantom.rescan import Rescan
from data_tools.preprocessing.reference_space import register_and_segment
from data_tools.runtime.resources import release_freed_memory
from data_tools.runtime.startup import load_tensorflow

if TYPE_CHECKING:
    from dani_tf.deformation.deformable_scan import Deformation

# The voxel count of a brain at 0.8 mm. A larger solver grid would take too much time and memory.
_MAX_SOLVER_VOXELS = 3_500_000


@dataclass(frozen=True, eq=False, repr=False)
class Atrophy:
    """A changed scan and its ground truth. Images have the input's grid.

    Attributes:
        image: The changed scan, in the input's units.
        truth: The images `displacement`, `jacobian`, `labels`, `label_ids`, `label_shares`, `input_labels`
            and `input_growth`. The manual's page on known atrophy defines them.
        before: Each region's millilitres in the input, as `measure` gives them. An invalid volume is NaN.
        percent: The volume change of each region that is present in the scan.
        pose: With a rescan, the 4x4 affine in RAS millimetres from the new scan to the input.
        also: The coregistered images, warped with the scan.
        measurement: The input, as `measure_scan` gives it.
    """

    image: nib.Nifti1Image
    truth: dict[str, nib.Nifti1Image]
    before: dict[str, float]
    percent: dict[str, float]
    pose: np.ndarray | None
    also: list[nib.Nifti1Image]
    measurement: Measurement

    @property
    def after(self) -> dict[str, float]:
        """Each region's millilitres in the changed scan."""
        return {region: ml * (1 + self.percent.get(region, 0) / 100) for region, ml in self.before.items()}


def atrophy_scan(
    image: ScanLike,
    change: Mapping[str, float],
    *,
    rescan: bool = False,
    seed: int = 0,
    also: Sequence[ScanLike] = (),
) -> Atrophy:
    """Change some regions' volumes by exact amounts, and write nothing.

    Other tissue and the ventricles keep their volumes, and the extracerebral CSF balances the total.

    Args:
        image: A T1-weighted scan, as a path or a nibabel image.
        change: Percent, for any regions of `volumes.csv`. A region overrides a union that contains it.
        rescan: Give the result a new pose, bias field and noise, as at a second visit.
        seed: The random seed of the rescan.
        also: Other images of the same visit, such as a FLAIR or a label map.

    Returns:
        The changed `image`, its `truth` images, each region's `before` and `after` in millilitres, and its `percent`.

    Raises:
        DaniError: If the changes contradict each other, or the CSF volume is insufficient for them.

    Example:
        >>> result = atrophy_scan("T1.nii.gz", {"left_hippocampus": -3, "total_brain": -1})
        >>> round(result.percent["left_hippocampus"], 1)
        -3.0
    """
    percents = parse_changes(change.items())
    scan = read_scan(image)
    load_segmenter()
    segmented = register_and_segment(scan, HEAD_MODELS)
    labels = segmented.segmentation.labels
    mask = labels > 0
    coregistered_images = [CoregisteredImage.read_image(other, scan, mask) for other in convert_to_tuple("also", also)]
    measurement = Measurement(scan, segmented.segmentation, segmented.registration.to_template, segmented.qc_flags)
    volumes = RegionalVolumes.from_labels(labels, scan.grid.voxel_ml)
    deformation = _solve_deformation(scan, labels, volumes, percents)
    displacement = deformation.compute_displacement()
    voxel_ratios = deformation.compute_voxel_ratios()
    intensity_change = deformation.compute_intensity_change()
    log_changes = volumes.compute_log_changes(volumes.scale_labels(deformation.volume_ratios), REGIONS)
    # Free the solver's memory before the ground truth is computed.
    del deformation

    acquisition = Rescan.draw_for_scan(scan, labels, seed, spline=resample_spline) if rescan else None
    transform = correct_displacement(CompositeTransform(scan, mask, displacement, acquisition), labels)
    voxels = unmask_values(intensity_change, mask)
    voxels = acquisition.simulate_acquisition(scan, voxels) if acquisition else scan.voxels + voxels
    release_freed_memory()
    truth = build_ground_truth(transform, labels)
    truth["input_labels"] = measurement.labels
    truth["input_growth"] = scan.to_nifti(
        unmask_values(voxel_ratios, mask, 1), description="SIMULATED by dani: growth of each voxel of the input"
    )
    return Atrophy(
        image=scan.to_nifti(voxels, description="SIMULATED by dani: known atrophy; not a real scan"),
        truth=truth,
        before=measurement.volumes,
        percent={region: 100 * math.expm1(log_change) for region, log_change in log_changes.items()},
        pose=acquisition.pose.matrix if acquisition else None,
        also=[coregistered.apply_transform(transform) for coregistered in coregistered_images],
        measurement=measurement,
    )


def _solve_deformation(
    scan: Scan, labels: np.ndarray, volumes: RegionalVolumes, percents: Mapping[str, float]
) -> Deformation:
    """Solve for a folding-free deformation whose Jacobian determinant and warped masks both give `percents`.

    The solver grid is 2 mm. If that fails, as it may for very large changes, the scan's own grid is used.
    """
    ml_by_label = volumes.ml_by_label
    log_changes = compute_requested_changes(ml_by_label, percents)
    load_tensorflow()
    from dani_tf.deformation.deformable_scan import DeformableScan
    from dani_tf.deformation.solver import GROUND_TRUTH_TOLERANCE, compute_solver_stride

    def solve_and_validate(*, full_resolution: bool) -> Deformation:
        deformation = (
            DeformableScan(scan, labels, full_resolution=full_resolution)
            .solve_deformation(log_changes, GROUND_TRUTH_TOLERANCE)
            .reconcile_volumes(np.exp(log_changes))
        )
        assert deformation.mask_volume_ratios is not None
        for ratios in (deformation.volume_ratios, deformation.mask_volume_ratios):
            check_achieved_changes(percents, log_changes, ml_by_label, ml_by_label * ratios)
        transform = CompositeTransform(scan, labels > 0, deformation.compute_displacement())
        require(transform.compute_jacobian_determinant().min() > 0, f"{INFEASIBLE_MESSAGE} Ask for less.")
        return deformation

    try:
        return solve_and_validate(full_resolution=False)
    except DaniError:
        if compute_solver_stride(scan.grid.voxel_mm).max() == 1 or np.count_nonzero(labels) > _MAX_SOLVER_VOXELS:
            raise
    return solve_and_validate(full_resolution=True)
