"""An incomplete DICOM series is rejected with dcm2niix's message."""

import numpy as np
import pydicom
import pytest

from data_tools.errors import DaniError
from data_tools.io.image_reader import read_scan


def write_series(directory, positions, *, oriented=True):
    series_uid = pydicom.uid.generate_uid()
    for index, position in enumerate(positions):
        dataset = pydicom.Dataset()
        dataset.SOPClassUID = pydicom.uid.MRImageStorage
        dataset.SOPInstanceUID = pydicom.uid.generate_uid()
        dataset.update(
            {"SeriesInstanceUID": series_uid, "SeriesNumber": 1, "InstanceNumber": position + 1, "Modality": "MR"}
        )
        dataset.update({"PixelSpacing": [1, 1], "SliceThickness": 2})
        if oriented:
            dataset.update(
                {"ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "ImagePositionPatient": [0, 0, 2 * position]}
            )
        dataset.set_pixel_data(np.arange(1024, dtype="u2").reshape(32, 32), "MONOCHROME2", 16)
        dataset.save_as(directory / f"{index}.dcm", enforce_file_format=True)


@pytest.mark.parametrize(
    ("positions", "oriented", "expected_text"),
    [
        ([*range(10), *range(14, 30)], True, "Missing images"),
        ([*range(10), *range(11, 30)], True, "Interslice distance varies"),
        ([*range(30), 0, 1, 2], True, "Slice positions repeated"),
        (range(30), False, "Unable to determine spatial orientation"),
    ],
)
def test_missing_repeated_or_unoriented_slices(tmp_path, positions, oriented, expected_text):
    write_series(tmp_path, positions, oriented=oriented)
    with pytest.raises(DaniError, match=f"dcm2niix says.*{expected_text}"):
        read_scan(tmp_path)


def test_a_truncated_file(tmp_path):
    write_series(tmp_path, range(30))
    assert read_scan(tmp_path).voxels.shape == (30, 32, 32)
    (tmp_path / "9.dcm").write_bytes((tmp_path / "9.dcm").read_bytes()[:-500])
    with pytest.raises(DaniError, match=r"dcm2niix says.*FileSize"):
        read_scan(tmp_path)
