"""Deriving ages from dates and intervals, and reporting ambiguous ages and subject ids."""

from datetime import date, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_tools.cohort.ages import derive_ages
from data_tools.cohort.dates import parse_dates
from data_tools.cohort.listing import ScanListing, ScanRow
from data_tools.errors import DaniError


@pytest.fixture
def read_ages(write_file, read_source):
    def read_ages(header, *rows, **options):
        """Read a table's ages. The rows are of one subject, unless `header` has a subject column."""
        subject = ("", "") if "subject" in header or "PTID" in header else ("subject,", "s,")
        lines = [f"{subject[1]}{write_file(f'{index}.nii').name},{row}" for index, row in enumerate(rows)]
        write_file("t.csv", f"{subject[0]}path,{header}", *lines)
        return [round(visit.age, 2) for visit in read_source("t.csv", default_diagnosis="CN", **options).visits]

    return read_ages


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (["dob,scan_date", "1940-01-01,2010-07-02", ",2012-01-01"], [70.5, 72]),
        (["age,DOB,STUDY_DATE", "70,25/12/39,01/07/2010"], [70.52]),
        (["birth_year,Scan Date", "1940,2010-01-01", "1940,2011-01-01"], [69.5, 70.5]),
        (["age,scan_date", "71,2011-07-02", "70,2010-01-01"], [71.5, 70]),
        (["age,date", "70,2010-01-01", "70,2010-07-02"], [70, 70.5]),
        (["age,date", "70.3,2010-01-01", "70.3,2014-01-01"], [70.3, 74.3]),
        (["age,date", ",2010-01-01", "74,2014-01-01", "n/a,2015-01-01"], [70, 74, 75]),
        (["age,date", "87.2,2010-01-01", "89,2014-01-01", "90+,2018-01-01"], [87.2, 91.2, 95.2]),
        (["age,days_since_baseline", "70,0", '70,"1,461"'], [70, 74]),
        (["age,years_since_baseline", "70,1", "70,3"], [71, 73]),
        (["age,years_since_baseline", "71,1", "73,3.2"], [71, 73.2]),
        (["baseline_age,months_since_baseline", "70,6", "70,18"], [70.5, 71.5]),
        (["baseline_age,scan_date", "70,2010-01-01", "70,2012-01-01"], [70, 72]),
        (["age,VISCODE", "70.3,bl", "70.3,m06", "70.3,m24"], [70.3, 70.8, 72.3]),
        (["PTID,AGE,Years_bl", "a,70.3,2", "b,80,0"], [72.3, 80]),
        (["subject,age,date", "a,70,2010-01-01", "a,70,2012-01-01", "b,60,2010-01-01", "b,62,2012-01-01"],
         [70, 72, 60, 62]),
    ],
)  # fmt: skip
def test_ages_are_derived_from_dates_and_intervals(read_ages, table, expected):
    assert read_ages(*table) == expected


@pytest.mark.parametrize(
    "table",
    [
        ["age,scan_date", "72.5,2010-01-01", "74.6,2012-01-20"],
        ["age,dob,scan_date", "70.5,1940-01-01,2010-07-20"],
        ["age,date", "70,2010-01-01", "75,2010-01-01"],
        ["age,date", "70,unknown", "75,"],
        ["age,date", "70,01/02/2010", "72,03/09/2012"],
        ["age,years_since_baseline", "72,2"],
        ["age,session", "70,m01", "70,m02"],
    ],
)
def test_consistent_ages_are_unchanged(read_ages, table):
    assert read_ages(*table) == [float(row.split(",")[0]) for row in table[1:]]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (["age,age_at_scan", "70,70", "70,72"], "ambiguous: row 3 has age 70 and age_at_scan 72"),
        (["age,diagnosis,DX", "70,CN,NL", "72,CN,MCI"], "ambiguous: row 3 has diagnosis CN and dx MCI"),
        (["age,scan_date", "72,2010-01-01", "71.9,2010-03-01"], "row 2, row 3: The ages are ambiguous: they fall"),
        (["age,days_since_baseline", "70,0", "80,365"], "given as 80, but the dates or intervals make it 71.0"),
        (["age,dob,date", "60,1940-01-01,2010-01-01"], "given as 60"),
        (["subject,age", "P03,70", "p03,72"], "row 2, row 3: The ids 'P03' and 'p03' are ambiguous"),
        (["subject,age", "P 03,70", "P03,72"], "ambiguous"),
        (["age,date", "70,01/02/2010", "70,03/09/2012"], "01/02/2010 may be day or month first"),
        (["dob,date", "25/01/1940,01/25/2010"], "day or month first"),
        (["dob,date", "1940-01-01,2010-02-30"], "row 2: The age is missing.*'2010-02-30'"),
        (["age,date", "70,2010-01-01", "70,2014-01-01", "70,"], "row 4: The age is the same at every visit"),
        (["age,date", "89+,2010-01-01", "89+,2014-01-01"], r"row 2: The age '89\+'"),
        (["age,date", "70,2010-01-01", "18-38,2014-01-01"], "row 3: The age '18-38'"),
    ],
)
def test_ambiguities_are_reported(read_ages, table, message):
    with pytest.raises(DaniError, match=message):
        read_ages(*table)


def test_the_columns_flag_resolves_an_ambiguity(read_ages):
    assert read_ages("age,age_at_scan", "70,70", "70,72", columns=("age=age",)) == [70, 70]
    assert read_ages("age,date", "72,2010-01-01", "70,2012-01-01", columns=("scan_date=",)) == [72, 70]
    assert read_ages("age,Datum", "70,1.1.2010", "70,1.1.2012", columns=("scan_date=Datum",)) == [70, 72]


@pytest.mark.parametrize(
    "text",
    ["2011-03-25", "2011/3/25", "20110325", "2011-03-25T09:00:00Z", "3/25/2011 9:00 AM", "25/03/11", "25.03.2011",
     "25-03-2011", "25-Mar-11", "25 March 2011", "Mar 25, 2011", "25MAR2011", "40627"],
)  # fmt: skip
def test_date_notations(text):
    assert parse_dates([text], "t.csv") == {text: date(2011, 3, 25)}


@given(st.integers(20 * 365, 88 * 365), st.sets(st.integers(1, 9000), min_size=1, max_size=5), st.randoms())
def test_rounded_and_capped_ages_keep_their_true_intervals(first_age_days, follow_up_days, rng):
    days = [0, *follow_up_days]
    rng.shuffle(days)
    rows = [
        ScanRow(
            str(day),
            {"subject": "s", "age": str(min(89, int((first_age_days + day) / 365.25)))},
            time_cells={"scan_date": str(date(2000, 1, 1) + timedelta(day))},
        )
        for day in days
    ]
    derived_rows = derive_ages(ScanListing(None, rows=rows)).rows
    expected = [int(first_age_days / 365.25) + day / 365.25 for day in days]
    assert [float(row.cells["age"]) for row in derived_rows] == pytest.approx(expected, abs=1e-4)
