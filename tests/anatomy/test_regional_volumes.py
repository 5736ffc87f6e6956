"""Regional sums, and the validity that they carry."""

import numpy as np
import pytest

from data_tools.anatomy.label_schema import get_labels
from data_tools.anatomy.regional_volumes import COHORT_LABELS, RegionalVolumes
from data_tools.anatomy.segmentation import Segmentation
from data_tools.imaging.grid import Grid

LEFT_HIPPOCAMPUS, RIGHT_HIPPOCAMPUS = get_labels("hippocampus")
VOLUMES = RegionalVolumes.from_labels(np.repeat([0, LEFT_HIPPOCAMPUS, RIGHT_HIPPOCAMPUS], [9, 4, 6]), voxel_ml=0.5)


def test_a_region_is_the_sum_of_its_labels_without_the_background():
    assert VOLUMES.to_dict(["left_hippocampus", "hippocampus", "intracranial", "ventricles"]) == {
        "left_hippocampus": 2,
        "hippocampus": 5,
        "intracranial": 5,
        "ventricles": 0,
    }


def test_an_empty_region_has_no_valid_volume():
    assert np.isnan(VOLUMES.get_valid_ml("ventricles"))


def test_an_invalid_side_invalidates_the_bilateral_region_even_after_scaling():
    volumes = VOLUMES.invalidate_regions(["left_hippocampus"]).scale_labels(np.full(256, 2))
    assert np.isnan(volumes.to_dict()["left_hippocampus"])
    assert np.isnan(volumes.get_valid_ml("hippocampus"))
    assert np.flatnonzero(np.isnan(volumes.valid_ml_by_label)).tolist() == [LEFT_HIPPOCAMPUS]
    assert volumes.get_valid_ml("right_hippocampus") == 6
    assert volumes.sum_region("hippocampus") == 10


def test_a_segmentation_counts_partial_volumes_in_the_voxels_of_its_grid():
    grid = Grid.create_axial((2, 3, 4), voxel_mm=10, centre_mm=(0, 0, 0))
    labels, second_labels = (np.full(grid.shape, label, np.uint8) for label in (LEFT_HIPPOCAMPUS, RIGHT_HIPPOCAMPUS))
    segmentation = Segmentation(labels, second_labels, np.full(grid.shape, 0.25, np.float32), grid, COHORT_LABELS)
    volumes = segmentation.crop_to_box((slice(1, 2), slice(0, 3), slice(0, 4))).regional_volumes
    assert volumes.sum_region("left_hippocampus") == pytest.approx(9)
    assert volumes.sum_region("right_hippocampus") == pytest.approx(3)
    assert volumes.source == COHORT_LABELS
