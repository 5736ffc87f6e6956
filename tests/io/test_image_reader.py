"""Reading each supported scan format, and rejecting invalid files."""

import gzip
import itertools
import subprocess
import sys
import tracemalloc

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid
from scipy import ndimage

from data_tools.anatomy.label_reader import read_labels
from data_tools.cohort.headers import read_scan_header
from data_tools.errors import DaniError
from data_tools.io.image_reader import read_scan
from data_tools.io.image_writer import write_image

AFFINE = np.array([[1.0, 0, 0, -8], [0, 1.5, 0, -12], [0, 0, 2, -20], [0, 0, 0, 1]])
VOXELS = np.pad(np.random.default_rng(0).integers(20, 1000, (10, 12, 14)), 3).astype("f4")
REFERENCE_SCAN = read_scan(nib.Nifti1Image(VOXELS, AFFINE))
ORIENTATIONS = [
    np.column_stack([axes, signs])
    for axes in itertools.permutations(range(3))
    for signs in itertools.product((1, -1), repeat=3)
]


def save_and_read(image, path):
    nib.save(image, path)
    return read_scan(path)


def assert_matches_reference(scan, scale=1.0):
    assert scan.grid.is_equivalent_to(REFERENCE_SCAN.grid)
    np.testing.assert_allclose(scan.signal / scale, REFERENCE_SCAN.voxels, rtol=1e-4, atol=0.05)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (nib.Nifti1Image, "a.nii"),
        (nib.Nifti1Image, "é b.nii.gz"),
        (nib.Nifti1Image, "A.NII.GZ"),
        (nib.Nifti1Image, "A.NII"),
        (nib.Nifti2Image, "a.nii"),
        (nib.MGHImage, "a.mgz"),
        (nib.MGHImage, "A.MGZ"),
        (nib.Nifti1Pair, "a.hdr"),
        (nib.Nifti1Pair, "A.IMG"),
        (nib.Spm2AnalyzeImage, "a.img"),
    ],
)
def test_each_format_reads_the_same(tmp_path, kind, name):
    kind(VOXELS, AFFINE).to_filename(tmp_path / name)
    assert_matches_reference(read_scan(tmp_path / name))


def test_all_48_axis_orders_read_the_same_and_are_written_back_unchanged():
    assert len(ORIENTATIONS) == 48
    for order in ORIENTATIONS:
        image = nib.Nifti1Image(VOXELS, AFFINE).as_reoriented(order)
        scan = read_scan(image)
        assert_matches_reference(scan)
        round_trip = scan.to_nifti(scan.voxels, description="")
        np.testing.assert_array_equal(round_trip.get_fdata(), image.get_fdata())
        np.testing.assert_allclose(round_trip.affine, image.affine)


@pytest.mark.parametrize("form", ["disagree", "qform_only", "sform_only", "pixdim"])
def test_the_qform_or_sform_is_read_and_both_are_written(tmp_path, form):
    image = nib.Nifti1Image(VOXELS, None)
    image.set_qform(AFFINE if form == "qform_only" else np.diag([-3, 3, 3, 1]), 0 if form == "sform_only" else 1)
    image.set_sform(np.eye(4) if form == "qform_only" else AFFINE, 0 if form == "qform_only" else 1)
    if form == "pixdim":
        image.header.set_zooms((5, 5, 5))
    scan = save_and_read(image, tmp_path / "a.nii")
    assert_matches_reference(scan)
    write_image(scan.to_nifti(scan.voxels, description=""), tmp_path / "out.nii.gz")
    written = nib.load(tmp_path / "out.nii.gz").header
    for affine, code in (written.get_qform(coded=True), written.get_sform(coded=True)):
        assert code > 0
        np.testing.assert_allclose(affine, AFFINE, atol=1e-4)


def test_plain_analyze_states_its_assumed_left_right_orientation(tmp_path):
    assert "left and right" in save_and_read(nib.AnalyzeImage(VOXELS, None), tmp_path / "a.img").notes[0]
    assert not REFERENCE_SCAN.notes


def test_a_singleton_fourth_axis_is_accepted(tmp_path):
    image = nib.Nifti1Image(VOXELS[..., None], AFFINE)
    image.header["pixdim"][4] = 0
    assert_matches_reference(save_and_read(image, tmp_path / "a.nii"))


@pytest.mark.parametrize("scale", [1e-6, 1e4])
@pytest.mark.parametrize(("dtype", "order"), [("i2", "<"), ("i2", ">"), ("f8", ">")])
def test_scaled_integers_byte_order_and_extreme_units(tmp_path, scale, dtype, order):
    image = nib.Nifti1Image(VOXELS * scale, AFFINE, nib.Nifti1Header(endianness=order), dtype=dtype)
    scan = save_and_read(image, tmp_path / "a.nii")
    assert_matches_reference(scan, scale)
    write_image(scan.to_nifti(scan.voxels * 1.001, description=""), tmp_path / "out.nii")
    np.testing.assert_array_equal(read_scan(tmp_path / "out.nii").voxels, scan.voxels * 1.001)


@given(st.sampled_from([np.nan, np.inf, -1000, -1, 5, 300, 5000]))
def test_a_filled_background_is_background(fill):
    scan = read_scan(nib.Nifti1Image(np.where(VOXELS > 0, VOXELS, np.float32(fill)), AFFINE))
    np.testing.assert_array_equal(scan.signal > 0, REFERENCE_SCAN.voxels > 0)
    np.testing.assert_allclose(scan.signal, REFERENCE_SCAN.voxels, atol=5)


@given(st.sampled_from([-1024.0, -300.0, 100.0]))
def test_a_shift_of_all_values_is_undone(shift):
    assert_matches_reference(read_scan(nib.Nifti1Image(VOXELS + np.float32(shift), AFFINE)))


@given(st.floats(1e-3, 1e3), st.floats(-3, 3), st.sampled_from(["air", "stripped", "rippled"]))
def test_any_increasing_linear_map_leaves_the_signal_alone(gain, shift, background):
    voxels = np.pad(VOXELS, 6) / 1000
    if background == "air":
        voxels = np.hypot(voxels, np.random.default_rng(1).normal(0, 0.02, voxels.shape))
    if background == "rippled":
        voxels = ndimage.shift(voxels, (0.2, 0.3, 0.25))
    clean, mapped = (read_scan(nib.Nifti1Image(v, AFFINE)).signal for v in (voxels, gain * (voxels + shift)))
    np.testing.assert_allclose(mapped / gain, clean, atol=1e-3)


@given(st.floats(0, 1, exclude_max=True), st.integers(0, 7), st.sampled_from(["a.nii.gz", "a.mgz"]))
def test_a_flipped_bit_never_changes_a_voxel_unnoticed(tmp_path_factory, position, bit, name):
    path = tmp_path_factory.mktemp("flipped") / name
    nib.save(nib.Nifti1Image(VOXELS, AFFINE), path)
    content = bytearray(path.read_bytes())
    # The first bytes hold gzip's own name and date, which no checksum covers.
    content[20 + int(position * (len(content) - 21))] ^= 1 << bit
    path.write_bytes(content)
    with pytest.raises(DaniError, match=name):
        read_scan(path)


@pytest.mark.parametrize("name", ["small.nii", "small.nii.gz"])
def test_a_header_that_claims_more_than_the_file_holds_is_rejected(tmp_path, name):
    header = nib.Nifti1Header()
    header.set_data_shape((1000, 1000, 500))
    header.set_data_dtype("f8")
    content = header.binaryblock + bytes(100)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    with pytest.raises(DaniError, match="header claims 4,000,000"):
        read_scan(tmp_path / name)


def test_nrrd_is_named_with_a_converter_that_works(tmp_path):
    nib.save(nib.Nifti1Image(VOXELS, AFFINE), tmp_path / "a.nii")
    sitk.WriteImage(sitk.ReadImage(tmp_path / "a.nii"), tmp_path / "a.nrrd")
    with pytest.raises(DaniError, match="NRRD") as error:
        read_scan(tmp_path / "a.nrrd")
    code = str(error.value).split('"')[1].replace("'IN'", "'a.nrrd'")
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert_matches_reference(read_scan(tmp_path / "OUT.nii.gz"))


def write_oversized_header(path, shape):
    header = nib.Nifti1Header()
    header.set_data_shape(shape)
    path.write_bytes(header.binaryblock + bytes(100))


NIFTI_BYTES = nib.Nifti1Image(VOXELS, AFFINE).to_bytes()
RGB = np.dtype([("R", "u1"), ("G", "u1"), ("B", "u1")])
INVALID_FILE_WRITERS = {
    "4D series": lambda path: nib.save(nib.Nifti1Image(np.stack([VOXELS] * 2, -1), AFFINE), path),
    "RGB": lambda path: nib.save(nib.Nifti1Image(np.zeros((4, 4, 4), RGB), AFFINE), path),
    "complex": lambda path: nib.save(nib.Nifti1Image(VOXELS.astype("c8"), AFFINE), path),
    "empty": lambda path: nib.save(nib.Nifti1Image(0 * VOXELS, AFFINE), path),
    "truncated": lambda path: path.write_bytes(NIFTI_BYTES[:5000]),
    "not an image": lambda path: path.write_text("subject,age\n"),
    "1024 voxels a side": lambda path: write_oversized_header(path, (2000, 4, 4)),
    "512 M": lambda path: write_oversized_header(path, (1000, 1000, 1000)),
    "does not exist": lambda path: None,
}


@pytest.mark.parametrize("cause", INVALID_FILE_WRITERS)
def test_errors_name_the_file_and_the_cause(tmp_path, cause):
    INVALID_FILE_WRITERS[cause](tmp_path / "bad.nii")
    with pytest.raises(DaniError, match=rf"bad\.nii.*{cause}"):
        read_scan(tmp_path / "bad.nii")


@pytest.mark.parametrize(("units", "scale"), [("meter", 1e-3), ("micron", 1e3), ("meter", 1), ("unknown", 1)])
def test_spatial_units_are_converted_to_millimetres(units, scale):
    image = nib.Nifti1Image(np.arange(60, dtype="f4").reshape(3, 4, 5), np.diag([2 * scale] * 3 + [1]))
    image.header.set_xyzt_units(units)
    assert read_scan(image).grid.voxel_ml == pytest.approx(0.008)


def test_a_damaged_mgz_and_a_truncated_nibabel_image_are_rejected(tmp_path):
    (tmp_path / "junk.mgz").write_bytes(gzip.compress(b"junk" * 500))
    nib.save(nib.Nifti1Image(np.ones((9, 9, 9), "f4"), np.eye(4)), tmp_path / "cut.nii")
    (tmp_path / "cut.nii").write_bytes((tmp_path / "cut.nii").read_bytes()[:900])
    for source in (tmp_path / "junk.mgz", nib.load(tmp_path / "cut.nii")):
        with pytest.raises(DaniError, match="cannot be read"):
            read_scan(source)


def test_a_truncated_archive_is_rejected(tmp_path):
    (tmp_path / "bad.nii.gz").write_bytes(gzip.compress(NIFTI_BYTES)[:2000])
    with pytest.raises(DaniError, match="truncated"):
        read_scan(tmp_path / "bad.nii.gz")


def write_dicom(directory, series=1):
    directory.mkdir(exist_ok=True)
    series_id = uid.generate_uid()
    for k in range(VOXELS.shape[2]):
        file = pydicom.Dataset()
        file.SOPClassUID, file.SOPInstanceUID = uid.MRImageStorage, uid.generate_uid()
        file.SeriesInstanceUID, file.SeriesNumber, file.InstanceNumber, file.Modality = (series_id, series, k + 1, "MR")
        # DICOM's axes run left and back.
        file.ImageOrientationPatient, file.ImagePositionPatient = [-1, 0, 0, 0, -1, 0], [8, 12, -20 + 2 * k]
        file.PixelSpacing, file.SliceThickness = [1.5, 1], 2
        file.set_pixel_data(np.ascontiguousarray(VOXELS[:, :, k].T, "u2"), "MONOCHROME2", 16)
        file.save_as(directory / f"{series}_{k}.dcm", enforce_file_format=True)


def test_a_dicom_directory_must_hold_one_series(tmp_path):
    with pytest.raises(DaniError, match="no DICOM"):
        read_scan(tmp_path)
    write_dicom(tmp_path / "my scan")
    assert_matches_reference(read_scan(tmp_path / "my scan"))
    write_dicom(tmp_path / "my scan", series=2)
    with pytest.raises(DaniError, match="2 series"):
        read_scan(tmp_path / "my scan")


def create_sequence(**elements):
    item = pydicom.Dataset()
    item.update(elements)
    return [item]


def write_enhanced_dicom(path):
    file = pydicom.Dataset()
    file.SOPClassUID, file.SOPInstanceUID = uid.EnhancedMRImageStorage, uid.generate_uid()
    file.SeriesInstanceUID, file.SeriesNumber, file.InstanceNumber, file.Modality = uid.generate_uid(), 9, 1, "MR"
    file.MagneticFieldStrength = 3
    file.SharedFunctionalGroupsSequence = create_sequence(
        PixelMeasuresSequence=create_sequence(PixelSpacing=[1.5, 1], SliceThickness=2),
        PlaneOrientationSequence=create_sequence(ImageOrientationPatient=[-1, 0, 0, 0, -1, 0]),
    )
    file.PerFrameFunctionalGroupsSequence = [
        create_sequence(
            FrameContentSequence=create_sequence(InStackPositionNumber=index + 1, DimensionIndexValues=[1, index + 1]),
            PlanePositionSequence=create_sequence(ImagePositionPatient=[8, 12, -20 + 2 * index]),
        )[0]
        for index in range(VOXELS.shape[2])
    ]
    file.set_pixel_data(np.ascontiguousarray(VOXELS.T, "u2"), "MONOCHROME2", 16)
    file.save_as(path, enforce_file_format=True)


@pytest.mark.parametrize("name", ["T1.dcm", "T1.IMA", "IM_0001", "1.3.12.2.1107"])
def test_an_enhanced_dicom_file_is_read_without_its_siblings(tmp_path, name):
    write_dicom(tmp_path)
    write_enhanced_dicom(tmp_path / name)
    assert_matches_reference(read_scan(tmp_path / name))
    assert read_scan_header(tmp_path / name).field_strength == 3


def test_one_slice_of_a_dicom_series_is_rejected(tmp_path):
    write_dicom(tmp_path)
    with pytest.raises(DaniError, match="single DICOM slice"):
        read_scan(tmp_path / "1_8.dcm")


@pytest.mark.parametrize("scheme", ["freesurfer", "synthseg"])
def test_label_schemes_are_converted_to_muse(tmp_path, scheme):
    label_values = np.zeros(VOXELS.shape, "i2")
    label_values[3:8, 3:-3, 3:8], label_values[8:13, 3:-3, 3:8], label_values[3:13, 3:-3, 8:17] = 47, 53, 2
    label_values[3, 3, 3] = 2035
    nib.save(nib.Nifti1Image(label_values, AFFINE).as_reoriented(ORIENTATIONS[13]), tmp_path / "aseg.nii")
    labels = read_labels(tmp_path / "aseg.nii", REFERENCE_SCAN, scheme).T
    # Right cerebellum, right hippocampus, left white matter and right insula, as MUSE numbers them.
    assert [labels[label_values == n].max() for n in (47, 53, 2, 2035)] == [38, 47, 82, 102]
    with pytest.raises(DaniError, match="does not fit --label_scheme=muse"):
        read_labels(tmp_path / "aseg.nii", REFERENCE_SCAN, "muse")
    nib.save(nib.Nifti1Image(np.int16(VOXELS > 0) * 191, AFFINE), tmp_path / "muse.nii")
    with pytest.raises(DaniError, match="191"):
        read_labels(tmp_path / "muse.nii", REFERENCE_SCAN, scheme)


@pytest.mark.parametrize("degrees", [0, 20])
def test_freesurfers_unsided_labels_are_split_at_the_midline(tmp_path, degrees):
    right, forward, _ = np.indices((60, 80, 20)) - np.reshape([29.5, 39.5, 9.5], (3, 1, 1, 1))
    across = right * np.cos(np.radians(degrees)) + forward * np.sin(np.radians(degrees))
    along = forward * np.cos(np.radians(degrees)) - right * np.sin(np.radians(degrees))
    label_values = np.where(across > 0, 41, 2) * (np.hypot(across / 25, along / 35) < 1)
    label_values[(np.abs(across) < 4) & (np.abs(along) < 20)] = 253
    label_values[(np.abs(np.abs(across) - 12) < 2) & (np.abs(along) < 5)] = 77
    image = nib.Nifti1Image(np.int16(label_values), np.eye(4))
    nib.save(image, tmp_path / "aseg.nii")
    labels = read_labels(tmp_path / "aseg.nii", read_scan(image), "freesurfer").T
    is_off_midline = np.isin(label_values, (77, 253)) & (np.abs(across) > 0.5)
    np.testing.assert_array_equal(labels[is_off_midline], np.where(across > 0, 81, 82)[is_off_midline])


def test_a_large_empty_file_is_refused_before_its_conversion_to_float(tmp_path):
    voxels = np.zeros((400, 400, 400), np.uint8)
    nib.save(nib.Nifti1Image(voxels, np.eye(4)), tmp_path / "zeros.nii.gz")
    tracemalloc.start()
    with pytest.raises(DaniError, match="is empty"):
        read_scan(tmp_path / "zeros.nii.gz")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 4 * voxels.size
