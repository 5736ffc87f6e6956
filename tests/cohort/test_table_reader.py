"""Plain cohort tables, in the formats in which users save them."""

import subprocess
import sys
from dataclasses import fields

import openpyxl
import pytest

from data_tools.cohort import spreadsheet
from data_tools.cohort.cohort import Visit
from data_tools.cohort.options import TableOptions
from data_tools.cohort.reader import read_cohort
from data_tools.cohort.values import parse_age, parse_diagnosis
from data_tools.errors import DaniError

HEADER = "subject,path,age,diagnosis"
PLAIN_TABLE = f"{HEADER},icv\n007,a.nii,72.5,CN,1450.25\nNA,b.nii,80,AD,\n"


@pytest.fixture
def read_table(tmp_path):
    for name in "abcdefgh":
        (tmp_path / f"{name}.nii").touch()

    def read_table(content, **options):
        (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_cohort(tmp_path / "t.csv", TableOptions(**options)).visits

    return read_table


@pytest.fixture
def get_error_message(read_table):
    def get_error_message(content, **options):
        with pytest.raises(DaniError) as error_info:
            read_table(content, **options)
        return str(error_info.value)

    return get_error_message


TABLE_VARIANTS = {
    "comma": PLAIN_TABLE,
    "semicolon": PLAIN_TABLE.replace(",", ";").replace("72.5", "72,5").replace("1450.25", "1.450,25"),
    "tab": PLAIN_TABLE.replace(",", "\t"),
    "bom": "\ufeff" + PLAIN_TABLE,
    "cr": PLAIN_TABLE.replace("\n", "\r"),
    "crlf": PLAIN_TABLE.replace("\n", "\r\n"),
    "empty rows": "\n" + PLAIN_TABLE.replace("\n", "\n\n,,,,\n"),
    "title": 'Ageing study; wave 2, "final"\n\n' + PLAIN_TABLE,
    "excel hint": "sep=,\n" + PLAIN_TABLE,
    "padded names": PLAIN_TABLE.replace(HEADER, " Subject , PATH,Age ,Diagnosis"),
    "quoted": PLAIN_TABLE.replace("72.5", ' "72,5"'),
    "index column": "," + PLAIN_TABLE.replace("\n007", "\n0,007").replace("\nNA", "\n1,NA"),
    "repeated header": PLAIN_TABLE.replace("\nNA", f"\n\ufeff{HEADER},icv\nNA"),
    "units and total": PLAIN_TABLE.replace("icv\n", "icv\n,,(years),,ml\n") + "Total,,152.5,,\n",
    "dashes for units": PLAIN_TABLE.replace("icv\n", "icv\n,,-,,-\n"),
    "bids names": PLAIN_TABLE.replace("subject", "participant_id").replace("diagnosis", "Group"),
    "adni names": PLAIN_TABLE.replace("subject", "PTID").replace("diagnosis", "DX"),
    "oasis names": PLAIN_TABLE.replace("subject", "Subject ID"),
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_every_table_variant_gives_the_same_cohort(read_table, tmp_path, variant):
    assert read_table(TABLE_VARIANTS[variant]) == (
        Visit("007", tmp_path / "a.nii", 72.5, "CN", covariates={"icv": "1450.25"}),
        Visit("NA", tmp_path / "b.nii", 80.0, "AD"),
    )


@pytest.mark.parametrize(
    ("encoding", "separator"), [("cp1252", ","), ("cp1252", ";"), ("utf-16", "\t"), ("utf-8", ",")]
)
@pytest.mark.parametrize("name", ["Zoë", "Müller", "Åse", "Núñez", "d\u2019Arc", "€1"])
def test_excel_encodings_preserve_accents(read_table, tmp_path, encoding, separator, name):
    (tmp_path / f"{name}.nii").touch()
    table = f"{HEADER}\r\n{name},{name}.nii,70,CN\r\n".replace(",", separator)
    assert read_table(table.encode(encoding)) == (Visit(name, tmp_path / f"{name}.nii", 70, "CN"),)


def test_workbook_is_read_from_the_sheet_with_the_table(read_table, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    worksheet = workbook.create_sheet("Scans")
    for row in ([], ["Study"], [*HEADER.split(","), "icv"], ["007", "a.nii", 72.5, "CN", 1450.25], []):
        worksheet.append(row)
    worksheet.append(["NA", "b.nii", 80, "AD"])
    workbook.save(tmp_path / "t.XLSX")
    assert read_cohort(tmp_path / "t.XLSX").visits == read_table(PLAIN_TABLE)
    worksheet["A4"], worksheet["C6"] = "#REF!", "89+"
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(DaniError, match=r"row 4: .*spreadsheet error.*\n.*row 6: The age"):
        read_cohort(tmp_path / "t.xlsx")
    workbook.copy_worksheet(worksheet)
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(DaniError, match="one sheet"):
        read_cohort(tmp_path / "t.xlsx")


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        (b"\x1f\x8b\x08\x00\x81\x00", "CSV UTF-8"),
        (PLAIN_TABLE.replace("NA", '"NA'), "unclosed"),
        (f"{HEADER}\ns,a.nii,72,5,CN", "row 2: There are more cells"),
        (f"{HEADER},Age\ns,a.nii,72,CN,73", "two columns named 'age'"),
        ("subject,path,dx\ns,a.nii,CN", "--columns=age=NAME"),
        ("subject,path,age\ns,a.nii,70", "--default_diagnosis"),
    ],
)
def test_unreadable_tables_name_the_cause(get_error_message, content, expected_text):
    assert expected_text in get_error_message(content)


@pytest.mark.parametrize(("name", "expected_text"), [("t.xlsx", "workbook"), ("t.xls", "xlsx"), ("", "not a BIDS")])
def test_invalid_paths_name_the_cause(tmp_path, name, expected_text):
    with pytest.raises(DaniError, match="no table at"):
        read_cohort(tmp_path / "absent.csv")
    (tmp_path / (name or "notes.txt")).write_text(PLAIN_TABLE)
    with pytest.raises(DaniError, match=expected_text):
        read_cohort(tmp_path / name)


def test_columns_flag_maps_any_column(read_table, get_error_message):
    table = "Code,path,Age,AgeAtScan,Group,DX,PTGENDER,split\ns,a.nii,70,72,CN,MCI,F,fold1"
    (visit,) = read_table(table, columns=("subject=code", "age=AgeAtScan", "sex=PTGENDER", "split="))
    assert (visit.subject, visit.age, visit.diagnosis, visit.split) == ("s", 72, "MCI", None)
    assert visit.covariates == {"original_age": "70", "group": "CN", "sex": "F", "original_split": "fold1"}
    assert "Years, which" in get_error_message(table, columns=("age=Years",))


@pytest.mark.parametrize(
    ("aliases", "diagnosis"),
    [
        ("CN NL Control Nondemented non-demented", "CN"),
        ("SMC", "SMC"),
        ("MCI EMCI lmci", "MCI"),
        ("AD Dementia Demented", "AD"),
    ],
)
def test_diagnosis_aliases(aliases, diagnosis):
    assert {parse_diagnosis(alias) for alias in aliases.split()} == {diagnosis}


def test_other_diagnoses_require_diagnosis_codes(read_table, get_error_message):
    table = f"{HEADER}\ns,a.nii,70,1.0\nt,b.nii,70,Converted\nu,c.nii,70,MCI?"
    lines = get_error_message(table).splitlines()
    assert "row 2" in lines[1]
    assert "--diagnosis_codes" in lines[1]
    assert "'Converted'" in lines[2]
    assert "CDR" in lines[2]
    assert "'MCI?'" in lines[3]
    assert "Nondemented" in lines[3]
    visits = read_table(table, diagnosis_codes=("1=CN", "converted=AD", "MCI?=SMC"))
    assert [visit.diagnosis for visit in visits] == ["CN", "AD", "SMC"]


def test_default_diagnosis_never_fills_a_blank(read_table, get_error_message):
    assert read_table("subject,path,age\ns,a.nii,70", default_diagnosis="control")[0].diagnosis == "CN"
    assert "diagnosis is missing" in get_error_message(f"{HEADER}\ns,a.nii,70,", default_diagnosis="CN")


@pytest.mark.parametrize("age", ["89+", "18-38", "n/a", "-", "-4", "0", "864", "inf", "7_2", "30 months"])
def test_invalid_ages_are_reported_by_row(get_error_message, age):
    message = get_error_message(f"Title\n\n{HEADER}\n\ns,a.nii,{age},CN")
    assert "row 5: The age" in message
    assert repr(age) in message


def test_ages_from_flags():
    assert [parse_age(age) for age in (120, "72,5", " 72 years", "072Y")] == [120, 72.5, 72, 72]
    for age in (float("nan"), float("inf"), 120.1, True):
        with pytest.raises(DaniError, match="target age"):
            parse_age(age, "target age")


def test_all_invalid_rows_are_reported_in_one_error(get_error_message, tmp_path):
    (tmp_path / "link.nii").symlink_to(tmp_path / "a.nii")
    (tmp_path / "sub").mkdir()
    for name in ("pair.hdr", "pair.img"):
        (tmp_path / name).touch()
    rows = [
        "s,a.nii,70,CN,train",
        "s,sub/../a.nii,71,CN,test",
        "t,link.nii,old,CN",
        "u,gone.nii,70,CN",
        "v,b.nii,70,CN,,lost.nii",
        ",c.nii,70,CN,fold1",
        "w,pair.hdr,70,CN",
        "w,pair.img,71,CN",
        "x,d.nii,70,CN",
    ]
    message = get_error_message("\n".join([f"{HEADER},split,labels", *rows]))
    for part in (
        "8 bad rows",
        "row 2, row 3, row 4: The scan",
        "row 2, row 3: 's' is in more than one split",
        "row 4: The age",
        "row 5: The scan gone.nii",
        "row 6: The labels file lost.nii",
        "row 7: The subject",
        "row 7: The split",
        "row 8, row 9: The scan",
    ):
        assert part in message


def test_optional_columns_and_paths(read_table, tmp_path):
    (tmp_path / "my scans" / "dicom").mkdir(parents=True)
    first, second = read_table(
        f"{HEADER},session,split,labels,target_age,field_strength, Sex \n"
        "s,my scans\\dicom,70,CN,bl,,n/a,,1.5T,n/a\n"
        f"s,{tmp_path}/a.nii,70,CN,m06,Val,.\\b.nii,75,2.89,F\n"
    )
    assert first == Visit("s", tmp_path / "my scans/dicom", 70, "CN", "bl", "validation", field_strength=1.5)
    assert second == Visit(
        "s", tmp_path / "a.nii", 70, "CN", "m06", "validation", tmp_path / "b.nii", 75, 3, {"sex": "F"}
    )


@pytest.mark.parametrize(
    ("separator", "cells", "expected"),
    [
        (",", ["1,450", "987"], ["1,450", "987"]),
        (",", ["1,450", "2,5"], ["1.450", "2.5"]),
        (",", ["1,450", "1,610.5"], ["1450", "1610.5"]),
        (";", ["1,450", "2.125"], ["1.450", "2.125"]),
        (";", ["1.450", "1.610,5"], ["1450", "1610.5"]),
        (";", ["1\xa0450,5", "1, 2 and 3"], ["1450.5", "1, 2 and 3"]),
    ],
)
def test_covariate_numbers_are_read_by_column(read_table, separator, cells, expected):
    rows = [f's,{name}.nii,70,CN,"{{}}"' for name in "ab"]
    table = "\n".join([f"{HEADER},x", *rows]).replace(",", separator).format(*cells)
    assert [visit.covariates["x"] for visit in read_table(table)] == expected


def test_read_rows(tmp_path):
    (tmp_path / "f.csv").write_text("Forecasts\n Subject ;Target Age;Note\n'=x;75\n")
    rows = spreadsheet.read_rows(tmp_path / "f.csv", ["subject", "target_age"])
    assert rows == [{"subject": "=x", "target_age": "75", "note": ""}]
    with pytest.raises(DaniError, match="no column path"):
        spreadsheet.read_rows(tmp_path / "f.csv", ["subject", "path"])


def test_large_tables_name_every_row_or_their_limit(get_error_message):
    message = get_error_message(HEADER + "".join(f"\ns{n},{n}.nii,70,CN" for n in range(5_000)))
    assert "5,000 bad rows" in message
    assert "row 5001: The scan 4999.nii" in message
    assert "too large" in get_error_message(HEADER + "\ns,a.nii,70,CN" * (spreadsheet.MAX_ROWS + 1))


@pytest.mark.parametrize(
    "options",
    [
        {"columns": ("age",)},
        {"columns": ("dignosis=DX",)},
        {"columns": ("age=A", "Age=B")},
        {"diagnosis_codes": ("1=healthy-ish",)},
        {"default_diagnosis": "1"},
        {"window_days": -1},
    ],
)
def test_invalid_options_name_their_flag(options):
    with pytest.raises(DaniError, match=f"--{next(iter(options))}"):
        TableOptions(**options)


def test_options_are_documented_and_import_no_numpy():
    assert all(option.metadata["help"] for option in fields(TableOptions))
    script = "import sys, data_tools.cohort.options; assert not {'pandas', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
