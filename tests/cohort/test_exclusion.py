"""`dani cohort`, and `--exclude`."""

import shutil

import nibabel as nib
import pandas as pd
import pytest
from cohort.helpers import get_exclusion_reason, summarise_visits, write_dicom_header

from dani_tf import DaniError, PreparedData, read_cohort


@pytest.fixture
def table_path(write_file, tmp_path):
    for name in ("a/T1.nii", "b/T1.nii", "c.nii", "d.nii"):
        write_file(f"in/{name}")
    write_file("in/a/T1.json", '{"MagneticFieldStrength": 1.5}')
    write_dicom_header(tmp_path / "in/e/IM0001", MagneticFieldStrength=3)
    return write_file(
        "in/t.csv",
        "subject,session,path,age,diagnosis,date,split",
        "<b>x,1,a/T1.nii,70,CN,2010-01-01,test",
        "<b>x,2,b/T1.nii,71,MCI,2011-07-02,",
        "<b>x,3,e,74,AD,2014-01-01,",
        "007,1,c.nii,60,CN,,",
        "7,1,d.nii,60,CN,,",
    )


def test_the_command_reports_the_cohort_without_opening_a_scan(dani, table_path, tmp_path):
    output_directory = tmp_path / "out"
    output = dani("cohort", cohort=table_path, out=output_directory, exclude="d.nii")
    assert "4 scans of 2 people; 1 left out." in output
    assert output.count(str(output_directory / "report.html")) == 1
    saved_rows = pd.read_csv(output_directory / "cohort.csv")
    assert list(saved_rows["age"].round(1)) == [70, 71.5, 74, 60]
    assert saved_rows["split"].notna().all()
    assert list(saved_rows["field_strength"].fillna(0)) == [1.5, 0, 3, 0]
    assert "--exclude" in pd.read_csv(output_directory / "left_out.csv")["reason"][0]
    page = (output_directory / "report.html").read_text()
    assert "<b>x" not in page
    assert "field strength changes for 1 person (&lt;b&gt;x)" in page
    assert page.count("data:image/svg") == 2
    assert "<td>1.5 T</td>" in page
    assert "(007, 7)" in dani("cohort", cohort=table_path, out=tmp_path / "all")
    assert len(read_cohort(tmp_path / "all").visits) == 5


@pytest.mark.parametrize("name", ["a/T1.nii", "in\\a\\T1.nii", "./in/b/../a/T1.nii", "<b>x/1"])
def test_excluding_a_scan_changes_no_other_age_or_split(read_source, table_path, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    cohort = read_source(table_path, exclude=(name,))
    assert cohort.visits == read_source(table_path).visits[1:]
    assert cohort.visits[0].split == "test"
    assert list(cohort.get_visits_by_name()) == list(read_source(table_path).get_visits_by_name())[1:]
    assert "--exclude" in get_exclusion_reason(cohort, "a/T1.nii")


def test_exclude_accepts_subjects_and_unique_names(dani, read_source, table_path, tmp_path):
    assert summarise_visits(read_source(table_path, exclude=("<b>x", "7"))) == [("007", 60, "CN")]
    assert "2 scans of 1 person" in dani(
        "cohort", "--exclude=7,007", "--exclude=e", cohort=table_path, out=tmp_path / "out"
    )
    for items, message in (
        (["T1.nii"], "fits 2 scans"),
        (["x"], "no subject or scan"),
        (["<b>x", "7", "007"], "no scan"),
    ):
        with pytest.raises(DaniError, match=message):
            read_source(table_path, exclude=items)


def test_an_edited_cohort_table_is_preserved(dani, table_path, tmp_path):
    output_directory = tmp_path / "checked"
    dani("cohort", cohort=table_path, out=output_directory)
    edited_text = (output_directory / "cohort.csv").read_text().replace("MCI", "SMC")
    (output_directory / "cohort.csv").write_text(edited_text)
    assert str(output_directory / "earlier" / "cohort.csv") in dani("cohort", cohort=table_path, out=output_directory)
    assert (output_directory / "earlier" / "cohort.csv").read_text() == edited_text
    dani("cohort", cohort=output_directory / "earlier" / "cohort.csv", out=output_directory)
    assert "SMC" in set(pd.read_csv(output_directory / "cohort.csv")["diagnosis"])


@pytest.mark.parametrize(("name", "expected_count"), [("<b>x/2", 4), ("<b>x", 2)])
def test_exclusions_persist_and_may_be_repeated(dani, table_path, tmp_path, name, expected_count):
    first, second, third = (tmp_path / directory for directory in ("first", "second", "third"))
    dani("cohort", cohort=table_path, out=first, exclude=name)
    assert "excluded.csv" in dani("cohort", cohort=table_path, out=first)
    assert len(read_cohort(first).visits) == expected_count
    for source, output_directory in ((first, first), (first, second), (second, third)):
        dani("cohort", cohort=source / "cohort.csv", out=output_directory, exclude=name)
        assert len(read_cohort(output_directory).visits) == expected_count
    assert "no subject or scan" in dani("cohort", cohort=first / "cohort.csv", out=first, exclude="typo", status=1)


def test_an_exclusion_applies_to_a_table_that_was_read_in_place(dani, table_path, tmp_path):
    output_directory = tmp_path / "checked"
    dani("cohort", cohort=table_path, out=output_directory)
    dani("cohort", cohort=output_directory / "cohort.csv", out=output_directory, exclude="d.nii")
    assert len(read_cohort(output_directory / "cohort.csv").visits) == 4


def test_an_exclusion_matches_moved_data_until_its_row_is_deleted(dani, table_path, tmp_path):
    output_directory = tmp_path / "out"
    dani("cohort", cohort=table_path, out=output_directory, exclude="b/T1.nii")
    table_path = table_path.parent.rename(tmp_path / "moved") / table_path.name
    assert "4 scans" in dani("cohort", cohort=table_path, out=output_directory)
    header, _ = (output_directory / "excluded.csv").read_text().splitlines()
    (output_directory / "excluded.csv").write_text(header)
    assert "5 scans" in dani("cohort", cohort=table_path, out=output_directory)


def test_legacy_exclusions_are_migrated(dani, write_file, table_path, tmp_path):
    write_file("out/.dani-cohort")
    write_file(
        "out/left_out.csv", "subject,source,reason", f"7,{table_path.parent / 'd.nii'},It was named in --exclude.", ""
    )
    for _ in range(2):
        assert "4 scans" in dani("cohort", cohort=table_path, out=tmp_path / "out")


def test_excluding_a_later_visit_recomputes_nothing(dani, heads, head_data, tmp_path):
    output_directory = tmp_path / "data"
    shutil.copytree(head_data, output_directory)
    previous_mtimes = {file: file.stat().st_mtime_ns for file in output_directory.glob("scans/*")}
    later = PreparedData.open(output_directory).splits["train"][1]
    dani("prepare", cohort=heads / "cohort.csv", out=output_directory, exclude=later.path)
    mtimes = {file: file.stat().st_mtime_ns for file in output_directory.glob("scans/*")}
    assert mtimes == {file: mtime for file, mtime in previous_mtimes.items() if file.stem != later.cache_key}


@pytest.mark.slow
def test_an_excluded_first_visit_has_no_effect_on_later_volumes(dani, heads, write_file, tmp_path):
    first, later = read_cohort(heads / "cohort.csv").visits[:2]
    image = nib.load(first.path)
    affine = image.affine.copy()
    affine[:3] *= 1.02
    nib.save(nib.Nifti1Image(image.get_fdata(), affine), tmp_path / "scaled.nii")
    table_path = write_file(
        "t.csv", "subject,path,age,diagnosis,split", "p,scaled.nii,70,CN,train", f"p,{later.path},72,CN,train"
    )
    output_directory = tmp_path / "data"
    dani("prepare", cohort=table_path, out=output_directory)
    dani("prepare", cohort=table_path, out=output_directory, exclude="scaled.nii")
    dani("prepare", cohort=table_path, out=output_directory)
    (record,) = PreparedData.open(output_directory).splits["train"]
    assert record.get_regional_volumes("followed").ml_by_label == pytest.approx(
        record.get_regional_volumes("measured").ml_by_label
    )
