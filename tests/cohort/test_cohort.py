"""Serialising, splitting and reading a cohort, mostly on generated input."""

import csv
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from data_tools.cohort.cohort import DIAGNOSES, SPLITS, Cohort, Exclusion, Visit, assign_splits
from data_tools.cohort.reader import read_cohort
from data_tools.cohort.values import parse_age
from data_tools.cohort.writer import save_cohort
from data_tools.errors import DaniError

QUICK_SETTINGS = settings(derandomize=True, max_examples=60, deadline=None, database=None)
SUBJECT_IDS = st.text("aB07é€张=+-@'\",;/.<> \t\n", min_size=1, max_size=6).filter(lambda text: text == text.strip())
AGES = st.floats(0.01, 120)


@pytest.fixture(scope="module")
def scan_directory(tmp_path_factory):
    scan_directory = tmp_path_factory.mktemp("scans")
    for index in range(8):
        (scan_directory / f"{index}.nii").touch()
    return scan_directory


@QUICK_SETTINGS
@given(st.lists(st.tuples(SUBJECT_IDS, AGES, st.sampled_from(DIAGNOSES)), min_size=1, max_size=8))
@example([(subject, 70.0, "CN") for subject in ("=x", "'=x", "007", "7", "NA", "../a", "<b>", "Total")])
def test_a_saved_cohort_reads_back_equal(scan_directory, rows):
    optional_fields = {
        "labels": scan_directory / "0.nii",
        "field_strength": 3.0,
        "covariates": {"visit": "2", "z": "-1.5"},
    }
    visits = (
        Visit(subject, scan_directory / f"{index}.nii", age, diagnosis, **optional_fields)
        for index, (subject, age, diagnosis) in enumerate(rows)
    )
    cohort = assign_splits(Cohort(tuple(visits)))
    save_cohort(cohort, scan_directory / "saved")
    assert read_cohort(scan_directory / "saved" / "cohort.csv") == cohort


def test_a_visit_serialises_with_the_stored_keys():
    visit = Visit("s", Path("a.nii"), 70.5, "CN", "bl", "test", Path("b.nii"), 75, 3.0, {"sex": "F"})
    expected_header = [
        "subject",
        "path",
        "age",
        "diagnosis",
        "session",
        "split",
        "labels",
        "target_age",
        "field_strength",
    ]
    expected = dict(zip(expected_header, ("s", "a.nii", 70.5, "CN", "bl", "test", "b.nii", 75, 3.0), strict=True))
    assert visit.to_json() == expected | {"covariates": {"sex": "F"}}
    assert list(visit.to_row().items()) == [*expected.items(), ("sex", "F")]


def test_saved_tables_hold_no_formula(scan_directory, tmp_path):
    save_cohort(Cohort((Visit("=x", scan_directory / "0.nii", 70, "CN"),), (Exclusion("=y", "b", "why"),)), tmp_path)
    assert list(csv.reader((tmp_path / "cohort.csv").read_text().splitlines()))[1][0] == "'=x"
    assert (tmp_path / "left_out.csv").read_text() == "subject,source,reason\n'=y,b,why\n"


@QUICK_SETTINGS
@given(st.text('01.,;\t\r\n" \\/~aCN\ufeff', max_size=40), st.booleans())
def test_any_text_gives_a_cohort_or_a_user_error(scan_directory, text, header):
    (scan_directory / "any.csv").write_bytes((header * "subject,path,age,diagnosis\n" + text).encode())
    with suppress(DaniError):
        assert read_cohort(scan_directory / "any.csv").visits


@QUICK_SETTINGS
@given(AGES)
def test_ages_parse_equally_with_a_decimal_point_or_comma(age):
    assert parse_age(age) == parse_age(str(age).replace(".", ",")) == age


def compute_splits(subjects):
    cohort = assign_splits(Cohort(tuple(Visit(subject, Path(), 70, "CN") for subject in subjects)))
    return {visit.subject: visit.split for visit in cohort.visits}


@QUICK_SETTINGS
@given(st.lists(SUBJECT_IDS), st.lists(SUBJECT_IDS))
def test_adding_subjects_changes_no_split(subjects, new_subjects):
    assert compute_splits(subjects).items() <= compute_splits(new_subjects + subjects).items()


def test_split_fractions():
    counts = Counter(compute_splits(f"sub-{index}" for index in range(5000)).values())
    assert [counts[split] / 5000 for split in SPLITS] == pytest.approx([0.7, 0.15, 0.15], abs=0.02)


@pytest.mark.parametrize("split", SPLITS)
def test_an_explicit_split_applies_to_all_visits_of_a_subject(split):
    cohort = Cohort((Visit("s", Path("a"), 70, "CN"), Visit("s", Path("b"), 72, "CN", split=split)))
    assert [visit.split for visit in assign_splits(cohort).visits] == [split, split]
