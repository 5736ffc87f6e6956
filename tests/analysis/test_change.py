"""`Change`: truncated scans, inverse consistency and notes."""

import nibabel as nib
import pytest
from morphometry.helpers import load_phantom_slice, simulate_expansion

from dani_tf import DaniError, change_scans
from dani_tf.analysis.change import measure_change, read_timepoint
from dani_tf.morphometry.expected_change import FollowUp


@pytest.mark.slow
def test_a_truncated_scan_is_compared_in_the_overlap_and_inverse_consistently(head):
    complete = read_timepoint(head, aligned=False)
    truncated = read_timepoint(simulate_expansion(nib.load(head), 0.02).slicer[:, :, 30:], aligned=False)
    forward, backward = measure_change(complete, truncated, FollowUp()), measure_change(truncated, complete, FollowUp())
    assert forward.regions.keys() == backward.regions.keys()
    for region, change in forward.regions.items():
        assert change.log_change == pytest.approx(-backward.regions[region].log_change, abs=2e-4), region
    assert forward.percent["left_thalamus"] == pytest.approx(6.1, abs=1.2)
    # The expansion of the centre compresses the surrounding brain by the same volume.
    assert abs(forward.percent["total_brain"]) < 0.4
    assert "later scan cuts off" in forward.note("total_brain")
    assert "earlier scan cuts off" in backward.note("total_brain")
    assert "cuts off" not in forward.note("left_thalamus")
    # The CSF's change is the balance, so its absolute error is at least the brain's.
    brain, csf = (forward.regions[region] for region in ("total_brain", "cortical_csf"))
    assert csf.sd * csf.ml > 0.9 * brain.sd * brain.ml


def test_identical_images_get_a_note_and_zero_change(slices):
    image = load_phantom_slice(slices)
    change = change_scans(image, image, aligned=True)
    assert "same image" in change.notes[0]
    assert max(map(abs, change.percent.values())) < 1e-3


def test_aligned_scans_on_different_grids_are_rejected(slices):
    image = load_phantom_slice(slices)
    with pytest.raises(DaniError, match="not on one grid"):
        change_scans(image, image.slicer[2:], aligned=True)
