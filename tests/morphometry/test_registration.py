"""Pairwise registration: transitivity, and the rejection of different heads."""

import nibabel as nib
import pytest
from morphometry.helpers import load_phantom_slice, measure_ventricles, simulate_expansion

from dani_tf import DaniError, change_scans
from dani_tf.analysis.change import read_timepoint


def test_log_changes_are_additive_over_three_timepoints(slices):
    image = load_phantom_slice(slices)
    images = [image, simulate_expansion(image, 0.03, shift=(0.7, -1.2, 0)), simulate_expansion(image, 0.08, seed=1)]
    first, second, third = (read_timepoint(image, aligned=True) for image in images)
    total = measure_ventricles(first, third)
    assert total.percent == pytest.approx(100 * (1.08**2 - 1), abs=2)
    step_sum = measure_ventricles(first, second).log_change + measure_ventricles(second, third).log_change
    assert step_sum == pytest.approx(total.log_change, abs=0.01)


def test_a_flipped_image_is_rejected(slices):
    image = load_phantom_slice(slices)
    with pytest.raises(DaniError, match="do not show the same head"):
        change_scans(image, nib.Nifti1Image(image.get_fdata()[:, ::-1], image.affine), aligned=True)
