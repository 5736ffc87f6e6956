"""Reading and writing rate tables, and the errors that name an invalid row or column."""

from functools import partial

import openpyxl
import pytest
from progression.helpers import write_rate_file

from dani_tf import DaniError
from dani_tf.assets import PUBLISHED_RATES
from dani_tf.progression.rate_file import load_published_rates, read_rates, write_rates

ONE_AGE = "diagnosis,region,age_75,sd,source"
TWO_AGES = "diagnosis,region,age_60,age_80,sd,source"


@pytest.fixture
def write_table(tmp_path):
    return partial(write_rate_file, tmp_path)


@pytest.mark.parametrize(
    ("value", "number_format"),
    [(-0.025, "0.0%"), (-0.025, "0%;[Red]-0%"), (-2.5, '0.0"%"'), (-2.5, r"0.0\%"), (-2.5, "General"), ("-2.5%", "@")],
)
def test_a_workbook_cell_is_read_as_displayed(tmp_path, value, number_format):
    workbook = openpyxl.Workbook()
    for row in ([], [None, "diagnosis", "region", "age_75"], [], [None, "AD", "hippocampus", value]):
        workbook.active.append(row)
    workbook.active["D4"].number_format = number_format
    workbook.save(tmp_path / "rates.xlsx")
    assert read_rates(tmp_path / "rates.xlsx").get_rate("hippocampus", "AD").percent_per_year == [-2.5]


@pytest.mark.parametrize("spelling", ["Alzheimer", "alzheimers", "Alzheimer disease"])
def test_spellings_of_ad_do_not_define_a_new_diagnosis(write_table, spelling):
    assert read_rates(write_table(ONE_AGE, f"{spelling},hippocampus,-2.5")).diagnoses == ["AD"]


@pytest.mark.parametrize(
    ("header", "values"),
    [
        (TWO_AGES, "-3,5,,"),
        (TWO_AGES, "-0,5,,"),
        (TWO_AGES, "3,05,,"),
        (TWO_AGES, "3,5,,,"),
        (TWO_AGES, "-1.5,-2,75,"),
        (ONE_AGE, "-3,5,,"),
        (ONE_AGE, "-5,2,,"),
        (ONE_AGE, "-3,5"),
        (ONE_AGE, "-2.5,1,5"),
    ],
)
def test_a_decimal_comma_between_commas_is_rejected(write_table, header, values):
    with pytest.raises(DaniError, match=r"row 1 .*hippocampus.* is ambiguous"):
        read_rates(write_table(header, f"AD,hippocampus,{values}"))


@pytest.mark.parametrize(
    ("values", "expected"),
    [("-3,-5,2,", [-3, -5]), ("3,5,,", [3, 5]), ("-3.0,5.0,,", [-3, 5]), ('"-3,5",,,', [-3.5]), ("-3,0,,", [-3, 0])],
)
def test_unambiguous_values_are_accepted(write_table, values, expected):
    table = read_rates(write_table(TWO_AGES, f"AD,hippocampus,{values}"))
    assert table.get_rate("hippocampus", "AD").percent_per_year == expected


@pytest.mark.parametrize("name", ["std", "Std. Dev.", "SD (%)"])
def test_aliases_of_sd_are_read(write_table, name):
    table = read_rates(write_table(f"diagnosis,region,age_75,{name},remarks", "AD,hippocampus,-2.5,1.5,a pilot"))
    assert table.get_rate("hippocampus", "AD").sd == 1.5


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("spread", 0.5, "'spread' is unknown"), ("side", "left", "'side' is unknown"), ("std", 0.5, "a second sd")],
)
def test_a_value_that_would_be_ignored_is_rejected(write_table, name, value, message):
    with pytest.raises(DaniError, match=message):
        read_rates(write_table(f"diagnosis,region,age_75,sd,{name}", f"AD,hippocampus,-2.5,1.5,{value}"))


def test_a_table_round_trips(tmp_path):
    write_rates(tmp_path / "copy.csv", load_published_rates())
    assert (tmp_path / "copy.csv").read_bytes() == PUBLISHED_RATES.read_bytes()


def test_names_and_numbers_are_normalised(write_table):
    path = write_table("Diagnosis;Region;Age 80;Age 60", "alzheimer's;Left Hippocampus;\N{MINUS SIGN}2,5%;-4")
    rate = read_rates(path).get_rate("left_hippocampus", "AD")
    assert (rate.ages, rate.percent_per_year, rate.sd) == ([60, 80], [-4, -2.5], None)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("AD,hipocampus,-3,", "Did you mean hippocampus"),
        ("AD,thalamus,fast,", "age_75 must be percent a year"),
        ("AD,thalamus,-300,", "from -50 to 50"),
        ("AD,thalamus,,", "no rate"),
        ("AD,thalamus,-1,-1", "sd must be 0 or more"),
        ("AD,ventricles,3,", "An earlier row"),
        ("AD,outer_csf,3,", "takes up the balance"),
        ("2,thalamus,-1,", "is a number"),
    ],
)
def test_an_invalid_row_is_named(write_table, row, message):
    with pytest.raises(DaniError, match=f"user_rates.csv, row 2 under the header .*{message}"):
        read_rates(write_table("diagnosis,region,age_75,sd", "AD,ventricles,9,", row))


def test_a_misnamed_rate_column_is_rejected(write_table):
    with pytest.raises(DaniError, match="column '80y'"):
        read_rates(write_table("diagnosis,region,age_60,80y", "AD,ventricles,9,7"))


def test_the_home_directory_is_expanded(write_table, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    path = write_table("diagnosis,region,age_75", "FTD,frontal_cortex,-4")
    assert "FTD" in read_rates(f"~/{path.name}").diagnoses
