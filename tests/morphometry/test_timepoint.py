"""The labels of an aligned timepoint."""

import numpy as np
from morphometry.helpers import load_phantom_slice

from dani_tf.morphometry.timepoint import Timepoint
from data_tools.anatomy.clustering import CSF, VENTRICLE, WHITE
from data_tools.anatomy.segmentation import Segmentation
from data_tools.io.image_reader import read_scan


def test_a_midline_component_of_ventricle_is_relabelled_as_csf(slices):
    scan = read_scan(load_phantom_slice(slices))
    lateral, midline = np.s_[0, 40:80, 55:62], np.s_[0, 90:110, 63:65]
    labels = np.full(scan.grid.shape, WHITE, np.uint8)
    labels[lateral] = labels[midline] = VENTRICLE
    relabelled = Timepoint.from_aligned_scan(scan, Segmentation.from_labels(labels, scan.grid)).segmentation.labels
    assert (relabelled[lateral] == VENTRICLE).all()
    assert (relabelled[midline] == CSF).all()
