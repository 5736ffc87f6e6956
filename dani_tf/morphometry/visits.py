"""The morphometry of two prepared visits, for data preparation, personalisation, calibration and evaluation."""

import numpy as np

from dani_tf.morphometry.regional_change import compute_regional_changes
from dani_tf.morphometry.registration import register_timepoints
from dani_tf.morphometry.timepoint import Timepoint
from data_tools.anatomy.label_schema import LABEL_COUNT, SINGLE_LABEL_REGIONS
from data_tools.imaging.transforms import AffineTransform
from data_tools.preprocessing.normalisation import PreparedScan
from data_tools.preprocessing.reference_space import ReferenceSpace
from data_tools.preprocessing.visit_change import VisitChange


def compare_visits(space: ReferenceSpace, reference: PreparedScan, other: PreparedScan) -> VisitChange:
    """Measure each label's change as `dani change` does. A label outside the scans' overlap has a change of 0.

    Raises:
        DaniError: If the scans are not of one head, or overlap too little.
    """
    registration = register_timepoints(_create_timepoint(space, reference), _create_timepoint(space, other))
    log_changes = np.zeros(LABEL_COUNT)
    for region, change in compute_regional_changes(registration, tuple(SINGLE_LABEL_REGIONS)).items():
        log_changes[SINGLE_LABEL_REGIONS[region][0]] = change.log_change
    reference_pose, other_pose = registration.linear.space.poses
    transform = AffineTransform(other_pose @ np.linalg.inv(reference_pose), "reference scan", "other scan")
    return VisitChange(transform, log_changes)


def _create_timepoint(space: ReferenceSpace, prepared: PreparedScan) -> Timepoint:
    if space.aligned:
        return Timepoint.from_aligned_scan(prepared.scan, prepared.segmentation)
    to_template = space.get_template_transform(prepared.normalisation.grid)
    return Timepoint.from_template_transform(prepared.scan, prepared.segmentation, to_template, prepared.qc_flags)
