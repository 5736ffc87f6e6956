"""BIDS directories."""

import json
import os
import shutil
from pathlib import Path

import pytest
from cohort.helpers import get_exclusion_reason, summarise_visits

from data_tools.errors import DaniError


def write_t1w(write_file, subject, session="", entities=""):
    stem = "_".join(filter(None, (subject, session, entities)))
    return write_file(f"{subject}/{session}/anat/{stem}_T1w.nii.gz")


def test_bids_with_one_row_for_each_subject(write_file, read_source):
    write_file("participants.tsv", "participant_id age group sex", "sub-01 70 control F", "sub-02 89+ AD M",
        "sub-03 60 n/a M", "sub-04 60 AD M")  # fmt: skip
    write_file("T1w.json", '{"MagneticFieldStrength": 3}')
    write_file("sub-01/anat/sub-01_run-2_T1w.json", '{"MagneticFieldStrength": 1.494}')
    later, expected_path, contrast = (
        write_t1w(write_file, "sub-01", entities=entities) for entities in ("run-10", "run-2", "ce-gd")
    )
    capped_scan, undiagnosed_scan, unlisted_scan = (
        write_t1w(write_file, subject) for subject in ("sub-02", "sub-03", "sub-05")
    )
    write_file("derivatives/x/sub-04/anat/sub-04_T1w.nii.gz")
    cohort = read_source(default_diagnosis="CN")
    (visit,) = cohort.visits
    assert (visit.path, visit.age, visit.field_strength, visit.covariates) == (expected_path, 70, 1.5, {"sex": "F"})
    assert expected_path.name in get_exclusion_reason(cohort, later)
    assert expected_path.name in get_exclusion_reason(cohort, contrast)
    assert "'89+'" in get_exclusion_reason(cohort, capped_scan)
    assert "diagnosis is missing" in get_exclusion_reason(cohort, undiagnosed_scan)
    assert "no row" in get_exclusion_reason(cohort, unlisted_scan)
    assert "no T1w" in get_exclusion_reason(cohort, "sub-04")


@pytest.mark.parametrize("table", ["participants", "sessions"])
def test_bids_with_an_age_in_months_for_each_session(write_file, read_source, table):
    if table == "participants":
        write_file("participants.tsv", "participant_id session_id age dx", "01 a 840 1", "01 b 870 2")
    else:
        write_file("participants.tsv", "participant_id age group", "sub-01 69 CN")
        write_file("sub-01/sub-01_sessions.tsv", "session_id age dx", "ses-a 840 1", "ses-b 870 2")
    write_file(f"{table}.json", json.dumps({"age": {"Units": "Months"}, "dx": {"Levels": {"1": "Control"}}}))
    write_file("T1w.json", '{"MagneticFieldStrength": 3}')
    write_t1w(write_file, "sub-01", "ses-a"), write_t1w(write_file, "sub-01", "ses-b")
    cohort = read_source(diagnosis_codes=("2=MCI",))
    assert summarise_visits(cohort) == [("sub-01", 70, "CN"), ("sub-01", 72.5, "MCI")]
    assert [(visit.session, visit.field_strength) for visit in cohort.visits] == [("ses-a", 3), ("ses-b", 3)]


def test_bids_sessions_without_a_session_age(write_file, read_source):
    write_file("participants.tsv", "participant_id age", *(f"sub-{n} 70" for n in range(1, 5)))
    write_file("sub-1/sub-1_sessions.tsv", "session_id acq_time", "ses-a 2012-01-01T09:00:00", "ses-b 2010-01-01")
    write_file("sub-2/ses-a/sub-2_ses-a_scans.tsv", "filename acq_time", "anat/x 1900-01-01T00:00:00")
    write_file("sub-2/ses-b/sub-2_ses-b_scans.tsv", "filename acq_time", "anat/x 1901-01-01T00:00:00")
    for subject in ("sub-1", "sub-2", "sub-3"):
        write_t1w(write_file, subject, "ses-a"), write_t1w(write_file, subject, "ses-b")
    _, follow_up = write_t1w(write_file, "sub-4", "ses-M00"), write_t1w(write_file, "sub-4", "ses-M24")
    with pytest.raises(DaniError, match="--default_diagnosis"):
        read_source()
    cohort = read_source(default_diagnosis="CN")
    assert [age for _, age, _ in summarise_visits(cohort)] == [72, 70, 70, 71, 70, 70, 70]
    assert "no age" in get_exclusion_reason(cohort, follow_up)


def test_bids_whose_first_session_has_no_t1w(write_file, read_source):
    write_file("participants.tsv", "participant_id age group", "sub-1 70 CN", "sub-2 70 CN")
    write_file("sub-1/sub-1_sessions.tsv", "session_id acq_time", "ses-1 2010-01-01", "ses-2 2014-01-01")
    write_file("sub-2/ses-M00/pet/sub-2_ses-M00_pet.nii.gz")
    _, undated_scan = write_t1w(write_file, "sub-1", "ses-2"), write_t1w(write_file, "sub-2", "ses-M48")
    cohort = read_source()
    assert summarise_visits(cohort) == [("sub-1", 74, "CN")]
    assert "no age" in get_exclusion_reason(cohort, undated_scan)


def test_bids_with_no_usable_scan_reports_the_reasons(write_file, read_source):
    write_file("participants.tsv", "participant_id age dx", "sub-1 70 1", "sub-2 70 CN", "sub-3 70 CN", "sub-3 72 CN")
    write_t1w(write_file, "sub-1"), write_t1w(write_file, "sub-3")
    broken_link = write_t1w(write_file, "sub-2")
    broken_link.unlink()
    broken_link.symlink_to("annex/object")
    with pytest.raises(DaniError) as error_info:
        read_source()
    assert all(part in str(error_info.value) for part in ("--diagnosis_codes", "Fetch", "several rows"))


def write_meg_and_mri_sessions(write_file):
    """Reproduce the layout of ds000117, in which only the MEG session has dates."""
    write_file("sub-01/ses-meg/sub-01_ses-meg_scans.tsv", "filename acq_time", "meg/run-01_meg.fif 1801-05-05T12:04:14")
    write_t1w(write_file, "sub-01", "ses-mri", "acq-mprage")


@pytest.mark.parametrize("mri_date", [None, "n/a", "1869-05-05"])
def test_a_single_t1_session_inherits_the_subject_age(write_file, read_source, mri_date):
    write_file("participants.tsv", "participant_id age group", "sub-01 31 CN")
    write_meg_and_mri_sessions(write_file)
    if mri_date:
        write_file("sub-01/sub-01_sessions.tsv", "session_id age acq_time", f"ses-mri n/a {mri_date}")
    assert summarise_visits(read_source()) == [("sub-01", 31, "CN")]


@pytest.mark.parametrize("cap", ["89", "89+"])
def test_dates_give_the_intervals_above_the_age_cap(write_file, read_source, cap):
    write_file("participants.tsv", "participant_id group", "sub-1 CN", "sub-2 CN")
    rows = ("ses-1 88 2010-01-01", f"ses-2 {cap} 2014-01-01", f"ses-3 {cap} 2018-01-01")
    write_file("sub-1/sub-1_sessions.tsv", "session_id age acq_time", *rows)
    write_file("sub-2/sub-2_sessions.tsv", "session_id age acq_time", "ses-1 72 2010-01-01", "ses-2 70 2012-01-01")
    for session in ("ses-1", "ses-2", "ses-3"):
        write_t1w(write_file, "sub-1", session)
    conflicting_scans = [write_t1w(write_file, "sub-2", session) for session in ("ses-1", "ses-2")]
    cohort = read_source()
    assert [visit.age for visit in cohort.visits] == [88, 92, 96]
    assert all("ambiguous" in get_exclusion_reason(cohort, path) for path in conflicting_scans)


def test_sessions_with_intervals_or_only_some_dates(write_file, read_source):
    write_file("participants.tsv", "participant_id age group", *(f"sub-{n} 70 CN" for n in (1, 2, 3)))
    write_file("sub-1/sub-1_sessions.tsv", "session_id days_since_baseline", "ses-a 0", "ses-b 1461")
    write_file("sub-2/sub-2_sessions.tsv", "session_id acq_time", "ses-0 n/a", "ses-a 2010-01-01", "ses-b 2014-01-01")
    write_file("sub-3/sub-3_sessions.tsv", "session_id acq_time", "ses-a n/a", "ses-b 2014-01-01")
    *_, undated_scan = (write_t1w(write_file, f"sub-{n}", session) for n in (1, 2, 3) for session in ("ses-a", "ses-b"))
    cohort = read_source()
    assert [visit.age for visit in cohort.visits] == [70, 74, 70, 74, 70]
    assert "no age" in get_exclusion_reason(cohort, undated_scan)


REAL_LAYOUTS = {
    "ds005": lambda write_file: write_t1w(write_file, "sub-01"),
    "ds000117": write_meg_and_mri_sessions,
    "pet002": lambda write_file: write_t1w(write_file, "sub-01", "ses-baseline"),
    "synthetic": lambda write_file: write_t1w(write_file, "sub-01", "ses-01"),
}


@pytest.mark.skipif("DANI_TEST_DATA" not in os.environ, reason="DANI_TEST_DATA is not set")
@pytest.mark.parametrize(("name", "age"), [("ds005", 28), ("ds000117", 31), ("pet002", 21.5086), ("synthetic", 34)])
def test_real_bids_tables(write_file, read_source, tmp_path, name, age):
    source = Path(os.environ["DANI_TEST_DATA"], "bids-tables", name)
    for path in filter(Path.is_file, source.rglob("*")):
        shutil.copyfile(path, write_file(str(path.relative_to(source))))
    REAL_LAYOUTS[name](write_file)
    cohort = read_source(default_diagnosis="CN")
    assert [(visit.subject, visit.age) for visit in cohort.visits] == [("sub-01", age)]
    assert "no T1w" in get_exclusion_reason(cohort, "sub-02")
