"""The viewer: the scenes that it receives, and how it draws them."""

import base64
import io
import json
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from browser import assert_well_formatted, press_keys, read_pane_pixels, read_table_cells, wait_until_idle
from PIL import Image
from playwright.sync_api import expect
from scipy import ndimage

import dani_tf
from dani_tf.analysis.brain_crop import MASK_MARGIN_MM, BrainCrop, QuantisedImage
from dani_tf.reports import measurement as measurement_page
from dani_tf.reports.orthogonal_slices import OrthogonalSlices
from dani_tf.reports.viewer.scene import MAX_SCENE_BYTES, Frame, Scene
from data_tools.imaging.grid import Grid


@pytest.fixture(scope="module")
def output_directory(once, head):
    """A tilted head with mirrored axes, given a much smaller left hippocampus in a new pose, and then measured."""

    def build_outputs(output_directory):
        output_directory.mkdir()
        image = nib.load(head).as_reoriented([[2, -1], [0, -1], [1, 1]])
        affine = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.25, 0.1, 0.2)) @ image.affine
        nib.save(nib.Nifti1Image(image.get_fdata(dtype="f4"), affine), output_directory / "t1.nii")
        settings = dani_tf.AtrophySettings(change=("left_hippocampus=-30",), rescan=True)
        dani_tf.atrophy(output_directory / "t1.nii", output_directory / "atrophy", settings)
        (output_directory / "one.csv").write_text("subject,path,age,diagnosis\np,atrophy/atrophied.nii.gz,70,CN\n")
        dani_tf.measure_cohort(dani_tf.read_cohort(output_directory / "one.csv"), output_directory / "measure")

    return once("viewed", build_outputs)


def compute_centroid(mask):
    """Return the centroid of `mask`, as fractions of its height and width."""
    assert mask.sum() > 20
    return np.argwhere(mask).mean(axis=0) / mask.shape


def read_cursor(page):
    return np.array(page.evaluate("viewer.state.cursor"))


def test_the_change_is_drawn_on_the_side_that_the_marks_name(open_page, output_directory):
    page = open_page(output_directory / "atrophy" / "report.html")
    expect(page.locator(".stage figcaption")).to_contain_text(["Left hippocampus: -30.0"])
    expect(page.locator("[data-part=key]")).to_contain_text("shrank \N{MINUS SIGN}50%")
    for pane, marks in enumerate(("LRAP", "LRSI", "PASI")):
        expect(page.locator(".pane").nth(pane).locator(".mark")).to_have_text(list(marks))
    red, green, blue = read_pane_pixels(page, 1).transpose(2, 0, 1)
    y, x = compute_centroid((red > blue + 60) & (red > green + 40))
    assert y > 0.5
    assert x < 0.45
    assert_well_formatted(page)


def test_a_rescan_is_aligned_with_the_scan_and_a_tilted_head_is_reoriented(open_page, output_directory):
    page = open_page(output_directory / "atrophy" / "report.html")
    page.get_by_label("Go to").select_option("")
    page.locator(".pane").first.focus()
    press_keys(page, "c", "x", "PageUp", "PageUp", "PageUp")
    after = read_pane_pixels(page)[..., 0]
    expect(page.locator(".badge")).to_have_text("Simulated")
    press_keys(page, "ArrowLeft")
    expect(page.locator(".badge")).to_have_text("Real scan")
    before = read_pane_pixels(page)[..., 0]
    assert 0.99 < np.corrcoef(before.ravel(), after.ravel())[0, 1] < 1
    assert np.corrcoef(before.ravel(), before[:, ::-1].ravel())[0, 1] > 0.9


def test_the_planes_are_linked_and_all_works_by_keyboard(open_page, output_directory):
    page = open_page(next(output_directory.glob("measure/*/report.html")))
    # The header of the measured file marks it as simulated.
    expect(page.locator(".badge")).to_have_text("Simulated")
    press_keys(page, "g", *"Right thal")
    expect(page.locator("[data-part=readout]")).to_have_text("At the cross: Right thalamus")
    press_keys(page, *["Tab"] * 6)
    expect(page.get_by_role("application", name="Axial slice")).to_be_focused()
    start = read_cursor(page)
    press_keys(page, "x", "l")
    views = [read_pane_pixels(page, pane) for pane in range(3)]
    press_keys(page, "ArrowUp", "PageUp", "Shift+ArrowLeft")
    np.testing.assert_allclose(read_cursor(page) - start, [-1, 0, 11], atol=1e-6)
    assert [(read_pane_pixels(page, pane) != views[pane]).any() for pane in range(3)] == [True, False, True]
    brain = np.count_nonzero(read_pane_pixels(page) > 30)
    press_keys(page, "+", "+")
    assert np.count_nonzero(read_pane_pixels(page) > 30) > 1.5 * brain
    press_keys(page, "0")
    assert np.count_nonzero(read_pane_pixels(page) > 30) == brain


def test_a_click_moves_the_cross_and_a_name_in_the_table_goes_to_its_region(open_page, output_directory):
    page = open_page(output_directory / "measure" / "report.html")
    expect(page.locator("h1")).to_have_text("Volumes of 1 scan")
    assert 0 < float(read_table_cells(page, "#scans")[0][4]) < 100
    assert_well_formatted(page)
    page.get_by_role("link", name="p", exact=True).click()
    assert_well_formatted(wait_until_idle(page))
    page.locator("#volumes").get_by_role("button", name="Left putamen").click()
    expect(page.locator(".stage figcaption")).to_contain_text(["Left putamen"])
    red, green, blue = read_pane_pixels(page).transpose(2, 0, 1)
    y, x = compute_centroid((red == 255) & (green == 235) & (blue == 60))
    page.locator("canvas").first.click(position={"x": (1 - x) * red.shape[1], "y": y * len(red)})
    expect(page.locator("[data-part=readout]")).to_have_text("At the cross: Right putamen")
    page.get_by_label("Show").select_option("Coronal")
    expect(page.locator(".pane")).to_have_count(1)


def test_nothing_outside_the_brain_reaches_a_page_or_a_figure(head):
    measured = dani_tf.measure_scan(head)
    scan, labels, normalisation = measured.scan, measured.segmentation.labels, measured.normalisation

    def replace_face(margin_mm):
        distance_mm = ndimage.distance_transform_edt(labels == 0, scan.grid.voxel_mm)
        return np.where(distance_mm > margin_mm, np.float32(9999), scan.signal)

    sampler = OrthogonalSlices.from_scan(scan, labels, normalisation)
    for first, second in zip(sampler.sample_views(scan.signal), sampler.sample_views(replace_face(4)), strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-5)
        assert first.max() > 0.9
    crop = BrainCrop.from_scan(scan, labels, normalisation)
    np.testing.assert_array_equal(crop.extract_brain(scan.signal).voxels, crop.extract_brain(replace_face(0)).voxels)
    for box_view, full_view in zip(
        sampler.create_box_sampler(crop.box)(scan.signal[crop.box]), sampler.sample_views(scan.signal), strict=True
    ):
        np.testing.assert_allclose(box_view, full_view, atol=1e-3)

    other = replace(measured, scan=replace(scan))
    vars(other.scan)["signal"] = replace_face(MASK_MARGIN_MM + 1)
    assert measurement_page._build_scene(other).to_json() == measurement_page._build_scene(measured).to_json()


def test_a_scene_that_is_too_large_is_downsampled_without_a_shift():
    grid = Grid.create_axial((64, 64, 64), voxel_mm=1, centre_mm=(0, 0, 0))
    voxels = np.random.default_rng(0).integers(0, 100, grid.shape, np.uint8)
    voxels[8:24, 16:32, 40:56] = 255
    frames = [Frame("", QuantisedImage(voxels, grid)) for _ in range(5)]
    scene = Scene({"": frames}, QuantisedImage(np.ones_like(voxels), grid), ["intracranial"], grid)
    assert scene.to_json(MAX_SCENE_BYTES)["images"][0]["shape"] == [64, 64, 64]
    small = scene.to_json(100_000)
    assert len(json.dumps(small)) < 110_000
    image = small["images"][0]
    depth, rows, columns = image["shape"]
    montage = np.asarray(Image.open(io.BytesIO(base64.b64decode(image["jpeg"]))))
    slices = montage.reshape(-1, rows, image["tileColumns"], columns).swapaxes(1, 2).reshape(-1, rows, columns)[:depth]
    assert slices.size < voxels.size / 2
    point = np.array(image["toMillimetres"]) @ [*np.argwhere(slices > 180).mean(axis=0), 1]
    np.testing.assert_allclose(point, (grid.affine @ [15.5, 23.5, 47.5, 1])[:3], atol=0.1)
