"""`qc.html`, in a browser."""

import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from browser import HTML_INJECTION, assert_well_formatted, read_pane_pixels, wait_until_idle
from PIL import Image
from playwright.sync_api import expect
from scipy import ndimage

import dani_tf
from dani_tf.reports.quality import MAX_LISTED_SCANS, write_quality_page
from dani_tf.reports.quality_ranking import rank_scans
from data_tools.anatomy.label_reader import read_labels
from data_tools.cohort.cohort import Exclusion
from data_tools.io.image_reader import read_scan
from data_tools.phantom import artefacts


@pytest.fixture(scope="module")
def artefact_data(once, heads, head):
    """A clean head, a truncated one, and one with a cavity of 38 mL that no central slice intersects."""

    def build_outputs(directory):
        directory.mkdir()
        scan = read_scan(head)
        clean = artefacts.ReferenceHead(scan.voxels, read_labels(heads / "labels" / head.name, scan, "muse"), scan.grid)
        centre = ndimage.center_of_mass(clean.labels > 0) + np.array([30, -32, 28]) / scan.grid.voxel_mm
        distance_mm = np.linalg.norm((np.indices(scan.grid.shape).T - centre) * scan.grid.voxel_mm, axis=-1).T
        hole = np.where(
            (distance_mm < 21) & (clean.labels > 0), clean.compute_median_intensity("ventricle"), clean.voxels
        )
        nib.save(clean.to_nifti(hole), directory / "hole.nii")
        nib.save(artefacts.truncate_cerebellum(clean), directory / "cut.nii")
        rows = {"subject": ["clean", "cut", "hole"], "path": [head, "cut.nii", "hole.nii"]}
        pd.DataFrame(rows).assign(age=70, diagnosis="CN").to_csv(directory / "cohort.csv", index=False)
        dani_tf.prepare(dani_tf.read_cohort(directory / "cohort.csv"), directory / "data")

    return once("flawed", build_outputs) / "data"


def test_the_page_stands_alone_and_ranks_by_severity(open_page, artefact_data, tmp_path):
    assert_well_formatted(open_page(artefact_data / "qc.html"))
    page = open_page(shutil.copy(artefact_data / "qc.html", tmp_path))
    expect(page.locator(".answer")).to_contain_text("2 scans need a look: a hole (1), cut off (1).")
    expect(page.locator(".scan")).to_contain_text(["1. hole", "2. cut", "3. clean"])
    expect(page.locator(".problem")).to_have_text(["A hole.", "Cut off."])


def test_the_viewer_and_the_thumbnail_locate_the_problem(open_page, artefact_data):
    page = open_page(artefact_data / "qc.html")
    expect(page.locator("[data-part=readout]")).to_contain_text("CSF")
    page.get_by_label("Cross").uncheck()
    for pane in range(3):
        x, y = map(round, page.evaluate("pane => viewer.panes[pane].getPixelAt(viewer.state.cursor)", pane))
        assert 10 < read_pane_pixels(page, pane)[y - 8 : y + 8, x - 8 : x + 8].mean() < 90

    thumbnail = np.asarray(Image.open(rank_scans(dani_tf.PreparedData.open(artefact_data))[0].thumbnail_path), int)
    red, green, blue = thumbnail.transpose(2, 0, 1)
    rings, count = ndimage.label(ndimage.binary_dilation((red > green + 70) & (blue > green), iterations=3))
    assert count == 3
    for y, x in np.rint(ndimage.center_of_mass(rings > 0, rings, [1, 2, 3])).astype(int):
        assert 10 < thumbnail[y - 5 : y + 5, x - 5 : x + 5].mean() < 90

    page.get_by_role("button", name="Open in the viewer").nth(1).click()
    expect(page.locator(".stage figcaption")).to_contain_text(["cut.nii"])
    assert float(wait_until_idle(page).get_by_label("Move the axial slice").input_value()) < 15


def test_two_scans_of_a_subject_are_distinguished_and_the_checkboxes_give_valid_flags(
    dani, open_page, table_of, tmp_path
):
    rows, table = table_of([70, 71], drop=["labels"])
    rows["subject"] = np.repeat([HTML_INJECTION, "b"], 3)
    paths = ["a, 1/T1 $x.nii.gz", "a, 2/T1 $x.nii.gz", "it's.nii.gz", *rows["path"][3:]]
    for old, new in zip(rows["path"][[0, 1, 1]], paths, strict=False):
        (table.parent / new).parent.mkdir(exist_ok=True)
        shutil.copy(table.parent / old, table.parent / new)
    rows.assign(path=paths).to_csv(table, index=False)
    out = tmp_path / "out"
    dani("prepare", "--aligned", cohort=table, exclude=paths[5], out=out)
    page = open_page(out / "qc.html")
    expect(page.locator(".scan.flagged")).to_contain_text(["The same image twice"] * 2)
    for name in (f"age {rows['age'][1]:.1f},", paths[2]):
        page.locator(".scan", has_text=HTML_INJECTION).filter(has_text=name).get_by_label("Leave out").check()
    dani("prepare", "--aligned", *shlex.split(page.locator("#flags").inner_text()), cohort=table, out=out)
    included_rows = pd.read_csv(out / "cohort.csv")
    assert [Path(path).relative_to(table.parent).as_posix() for path in included_rows["path"]] == [
        paths[n] for n in (0, 3, 4)
    ]

    # The page's other method: deleting rows of cohort.csv.
    included_rows[:1].to_csv(out / "cohort.csv", index=False)
    dani("prepare", "--aligned", cohort=out / "cohort.csv", out=out)
    page = open_page(out / "qc.html")
    expect(page.locator("h1")).to_have_text("Quality of 1 prepared scan")
    assert_well_formatted(page)


def test_scans_with_no_problem_are_sorted_by_correlation_and_an_outlier_is_flagged(head_data):
    data = dani_tf.PreparedData.open(head_data)
    records = [record for records in data.splits.values() for record in records]
    correlations = [scan.correlation for scan in rank_scans(data)]
    assert len(correlations) == 8
    assert correlations == sorted(correlations)
    outlier_data = replace(
        data, splits={"train": [*records[:-1], replace(records[-1], template_correlation=min(correlations) - 0.2)]}
    )
    assert [list(scan.problems) for scan in rank_scans(outlier_data)] == [["Unlike the others"], *[[]] * 7]


def test_the_page_of_a_huge_cohort_stays_small(artefact_data, tmp_path):
    data = dani_tf.PreparedData.open(shutil.copytree(artefact_data, tmp_path / "data"))
    (clean,) = (record for records in data.splits.values() for record in records if record.subject == "clean")
    records = [replace(clean, subject=f"p{n}", path=f"/study/p{n}/T1.nii", fingerprint=str(n)) for n in range(10_000)]
    exclusions = [Exclusion(f"q{n}", f"/study/q{n}/T1.nii", "It is damaged. " * 20) for n in range(10_000)]
    write_quality_page(replace(data, splits={"train": records}), exclusions)
    text = (data.directory / "qc.html").read_text()
    assert len(text) < 14e6
    assert len(re.findall('<figure class="scan', text)) == MAX_LISTED_SCANS
    assert "does not list the best 7,000 scans" in text
