"""Pages hold ids and file names, and no directory name."""

import html
import re
import shlex
import shutil
from pathlib import Path

import pytest

import dani_tf
from dani_tf.reports.redaction import redact_paths

MODEL = Path(__file__).parents[1] / "fixtures" / "format_2" / "ageing"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/data/Patient Name/T1.nii failed. Give SUBJECT/SESSION.", "T1.nii failed. Give SUBJECT/SESSION."),
        ("/a/Name (1)/x.nii and /a/O'Name/y.nii differ.", "x.nii and y.nii differ."),
        ("/a/Name/dicom is damaged (No file: '/a/Name/dicom/1').", "dicom is damaged (No file: '1')."),
        (r"C:\Users\A Name\T1.nii is bad ('C:\\Users\\A Name\\T1.nii')", "T1.nii is bad ('T1.nii')"),
        (r"See \\server\A Name\T1.nii", "See T1.nii"),
        ("https://doi.org/10.1/x, 1 / 2, mL/year, sub-1/ses-2", "https://doi.org/10.1/x, 1 / 2, mL/year, sub-1/ses-2"),
    ],
)
def test_absolute_paths_are_cut_to_file_names(text, expected):
    assert redact_paths(text) == expected


@pytest.fixture(scope="module")
def private_table(tmp_path_factory):
    """A table whose scans are all `T1.nii.gz` in private directories. One is damaged, and two share an age."""
    root = tmp_path_factory.mktemp("PRIVATE_root")
    settings = dani_tf.PhantomSettings(subjects=3, visits=2, form="slice")
    visits = dani_tf.read_cohort(dani_tf.phantom(root / "phantom", settings)).visits
    lines = ["subject,path,age,diagnosis"]
    for index, (visit, age) in enumerate(zip(visits, (70, 72, 70, 72, 70, 70), strict=True)):
        path = root / f"A PRIVATE name {index}" / "T1.nii.gz"
        path.parent.mkdir()
        shutil.copy(visit.path, path)
        lines.append(f"{visit.subject},{path},{age},CN")
    (root / "A PRIVATE name 1" / "T1.nii.gz").write_text("damaged")
    (root / "table.csv").write_text("\n".join(lines))
    return root / "table.csv"


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("cohort", {"exclude": "A PRIVATE name 1/T1.nii.gz"}),
        ("prepare", {"aligned": True, "status": 1}),
        ("change", {"aligned": True, "status": 1}),
        ("simulate", {"model": MODEL, "years": 2, "extrapolate": True, "status": 1}),
    ],
)
def test_pages_name_no_directory(dani, private_table, tmp_path, command, flags):
    dani(command, cohort=private_table, out=tmp_path, **flags)
    text = "".join(page.read_text() for page in tmp_path.rglob("*.html"))
    assert "T1.nii.gz" in text
    assert text.count("PRIVATE") == 0
    assert "PRIVATE" in (tmp_path / "left_out.csv").read_text()


def test_a_flag_from_the_qc_page_excludes_one_of_several_scans_with_the_same_name(dani, private_table, tmp_path):
    dani("prepare", "--aligned", cohort=private_table, out=tmp_path, status=1)
    flags = re.findall(r'value="(--exclude=[^"]*)"', (tmp_path / "qc.html").read_text())
    dani("prepare", "--aligned", *shlex.split(html.unescape(flags[0])), cohort=private_table, out=tmp_path, status=1)
    assert sum(map(len, dani_tf.PreparedData.open(tmp_path).splits.values())) == len(flags) - 1
