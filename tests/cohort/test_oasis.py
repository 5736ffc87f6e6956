"""OASIS downloads and tables."""

import openpyxl
import pandas as pd
import pytest
from cohort.helpers import get_exclusion_reason, summarise_visits

from data_tools.errors import DaniError


def test_oasis2(write_file, read_source, tmp_path):
    for session in (1, 2, 3, 4):
        for name in ("1.nifti.hdr", "1.nifti.img", "2.nifti.hdr", "2.nifti.img"):
            write_file(f"OAS2_RAW_PART1/OAS2_0001_MR{session}/RAW/mpr-{name}")
    with pytest.raises(DaniError, match="demographics table"):
        read_source()
    book = openpyxl.Workbook()
    book.active.append(["Subject ID", "MRI ID", "Group", "Visit", "MR Delay", "M/F", "Age", "CDR"])
    visits = [(2, 457, 88, 0.5), (1, 0, 87, 0), (3, 1096, 90, 2), (4, 1500, 91, None), (5, 1900, 92, 2)]
    for visit, delay, age, cdr in visits:
        book.active.append(["OAS2_0001", f"OAS2_0001_MR{visit}", "Converted", visit, delay, "F", age, cdr])
    book.save(tmp_path / "oasis_longitudinal_demographics.xlsx")
    cohort = read_source()
    assert summarise_visits(cohort) == [("OAS2_0001", 87, "CN"), ("OAS2_0001", 88.25, "AD"), ("OAS2_0001", 90, "AD")]
    assert {visit.path.name for visit in cohort.visits} == {"mpr-1.nifti.hdr"}
    assert "mpr-1" in get_exclusion_reason(cohort, "MR1/RAW/mpr-2.nifti.hdr")
    assert "CDR" in get_exclusion_reason(cohort, "MR4/RAW/mpr-1.nifti.hdr")
    assert "not in the download" in get_exclusion_reason(cohort, "OAS2_0001_MR5")
    with pytest.raises(DaniError, match="Leave out --columns"):
        read_source(columns=("age=Age",))


@pytest.mark.parametrize(
    ("group", "cdr", "expected"),
    [("Demented", 0.5, "AD"), ("Demented", "", "AD"), ("Nondemented", 0.5, "CN"), ("Converted", 0, "CN")],
)
def test_oasis2_group_overrides_the_cdr(write_file, read_source, group, cdr, expected):
    write_file("OAS2_0002_MR1/RAW/mpr-1.nifti.hdr")
    write_file("table.csv", "Subject ID,MRI ID,Group,MR Delay,Age,CDR", f"OAS2_0002,OAS2_0002_MR1,{group},0,75,{cdr}")
    assert summarise_visits(read_source()) == [("OAS2_0002", 75, expected)]


@pytest.mark.parametrize(
    ("d1_flags", "dx1", "expected"),
    [
        ("0,1,,,1,0,", "uncertain dementia", "AD"),
        ("0,1,,,0,1,", "", "AD"),
        ("0,1,,,,,1", "", "AD"),
        ("1,,,,,,", "", "CN"),
        ("0,0,1,0,,,1", "AD Dementia", "MCI"),
        ("0,1,,,0,0,", "", "dementia that is not AD"),
        ("0,0,0,1,,,", "", "impairment that is not MCI"),
        (",,,,,,", "AD dem w/CVD not contrib", "AD"),
        (",,,,,,", "DAT", "AD"),
        (",,,,,,", "Cognitively normal", "CN"),
        (",,,,,,", "uncertain dementia", "MCI"),
        (",,,,,,", "DLBD- primary", "DLBD- primary"),
    ],
)
@pytest.mark.parametrize("source", [".", "b4.csv"])
def test_oasis3_diagnoses_override_the_cdr(write_file, read_source, source, d1_flags, dx1, expected):
    control, scan = (write_file(f"sub-OAS3000{number}_ses-d0010_T1w.nii.gz") for number in (1, 2))
    visit_columns = "OASISID,OASIS_session_label,days_to_visit,age at visit"
    write_file(
        "b4.csv",
        f"{visit_columns},CDRTOT,dx1,path",
        f"OAS30001,OAS30001_UDSb4_d0000,0,70,0,,{control}",
        f"OAS30002,OAS30002_UDSb4_d0000,0,70,0.5,{dx1},{scan}",
    )
    write_file(
        "d1.csv",
        f"{visit_columns},NORMCOG,DEMENTED,MCIAMEM,IMPNOMCI,PROBAD,POSSAD,alzdis",
        f"OAS30002,OAS30002_UDSd1_d0030,30,70.08,{d1_flags}",
    )
    cohort = read_source(source)
    if expected in ("CN", "MCI", "AD"):
        assert [visit.diagnosis for visit in cohort.visits] == ["CN", expected]
    else:
        assert expected in get_exclusion_reason(cohort, scan)


OASIS3_TABLES = {
    "form B4": (
        "OASISID,OASIS_session_label,days_to_visit,age at visit,CDRTOT",
        "OAS30001,OAS30001_UDSb4_d0000,0000,65.2,0",
        "OAS30001,OAS30001_UDSb4_d0722,0722,67.18,0.5",
        "OAS30001,OAS30001_UDSb4_d0750,0750,67.25,",
    ),
    "ADRC": (
        "ADRC_ADRCCLINICALDATA ID,Subject,Age,ageAtEntry,cdr",
        "OAS30001_ClinicalData_d0000,OAS30001,,65.2,0",
        "OAS30001_ClinicalData_d0722,OAS30001,,65.2,0.5",
    ),
}


@pytest.mark.parametrize("release", OASIS3_TABLES)
@pytest.mark.parametrize("layout", ["OAS30001_MR_{}/anat2/NIFTI", "sub-OAS30001/ses-{}/anat"])
def test_oasis3(write_file, read_source, release, layout):
    def write_scan(day, suffix):
        return write_file(f"{layout.format(day)}/sub-OAS30001_sess-{day}_{suffix}")

    first, repeat = write_scan("d0129", "run-01_T1w.nii.gz"), write_scan("d0129", "run-02_T1w.nii.gz")
    first.with_name(first.name.replace(".nii.gz", ".json")).write_text('{"MagneticFieldStrength": 3}')
    write_scan("d0757", "T1w.nii.gz"), write_scan("d0757", "T2w.nii.gz")
    distant_scan = write_scan("d3132", "T1w.nii.gz")
    write_file("dataset_description.json", "{}")
    with pytest.raises(DaniError, match="CDR table"):
        read_source()
    write_file("clinical/files/table.csv", *OASIS3_TABLES[release])
    write_file("clinical/OASIS3_demographics.csv", "OASISID,GENDER,AgeatEntry", "OAS30001,2,")
    cohort = read_source()
    assert summarise_visits(cohort) == [("OAS30001", 65.55, "CN"), ("OAS30001", 67.27, "MCI")]
    visit = cohort.visits[0]
    assert (visit.path, visit.session, visit.field_strength, visit.covariates) == (first, "d0129", 3, {"sex": "F"})
    assert first.name in get_exclusion_reason(cohort, repeat)
    assert "2410 days away" in get_exclusion_reason(cohort, distant_scan)


def test_oasis2_table_with_paths_gives_the_cohort_of_the_download(write_file, read_source, tmp_path):
    header = "Subject ID,MRI ID,Group,Visit,MR Delay,M/F,Age,EDUC,MMSE,CDR"
    rows = [
        "OAS2_0018,OAS2_0018_MR1,Converted,1,0,F,87,14,30,0",
        "OAS2_0018,OAS2_0018_MR3,Converted,3,489,F,88,14,29,0",
        'OAS2_0018,OAS2_0018_MR4,Converted,4,"1,933",F,92,14,27,0.5',
    ]
    paths = [write_file(f"{row.split(',')[1]}/RAW/mpr-1.nifti.hdr") for row in rows]
    write_file("table.csv", f"{header},path", *(f"{row},{path}" for row, path in zip(rows, paths, strict=True)))
    table = read_source("table.csv")
    assert summarise_visits(table) == [("OAS2_0018", 87, "CN"), ("OAS2_0018", 88.34, "CN"), ("OAS2_0018", 92.29, "AD")]
    assert table.visits == read_source().visits
    assert not table.exclusions
    assert table.visits == read_source("table.csv", diagnosis_codes=("Converted=AD",)).visits
    pd.read_csv(tmp_path / "table.csv").drop(columns="MRI ID").to_csv(tmp_path / "extract.csv", index=False)
    assert summarise_visits(read_source("extract.csv")) == summarise_visits(table)


def test_oasis3_in_the_xnat_layout(write_file, read_source):
    def write_scan(day, tesla=None):
        resources = f"OAS30001_MR_{day}/scans/anat2-T1w/resources"
        if tesla:
            write_file(
                f"{resources}/BIDS/files/sub-OAS30001_ses-{day}_T1w.json", f'{{"MagneticFieldStrength": {tesla}}}'
            )
        return write_file(f"{resources}/NIFTI/files/sub-OAS30001_ses-{day}_T1w.nii.gz")

    first, later = write_scan("d0129", 1.494), write_scan("d0757")
    header, *rows = OASIS3_TABLES["form B4"]
    write_file("OASIS3_UDSb4_cdr.csv", header, *rows)
    write_file(
        "OASIS3_MR_json.csv",
        "subject_id,label,scan category,filename,MagneticFieldStrength",
        "OAS30001,OAS30001_MR_d0757,T1w,sub-OAS30001_ses-d0757_T1w.json,3",
    )
    download = read_source()
    assert [visit.field_strength for visit in download.visits] == [1.5, 3]
    write_file("mine.csv", f"{header},path", f"{rows[0]},{first}", f"{rows[1]},{later}", rows[2])
    assert read_source("mine.csv").visits == download.visits


OASIS1_TABLE = (
    "ID,M/F,Hand,Age,Educ,SES,MMSE,CDR,eTIV,nWBV,ASF,Delay",
    "OAS1_0003_MR1,F,R,73,4,3,27,0.5,1454,0.708,1.207,N/A",
    "OAS1_0061_MR1,F,R,20,,,,,1749,0.84,1.0,N/A",
    "OAS1_0061_MR2,F,R,20,,,,,1757,0.845,0.999,20",
    "OAS1_0070_MR1,M,R,75,,,,,1500,0.7,1.1,N/A",
)
OASIS1_EXPECTED_VISITS = [("OAS1_0003", 73, "AD"), ("OAS1_0061", 20, "CN"), ("OAS1_0061", 20.05, "CN")]


def test_oasis1(write_file, read_source):
    sessions = [row.split(",")[0] for row in OASIS1_TABLE[1:]]
    expected_paths = [write_file(f"disc1/{session}/RAW/{session}_mpr-1_anon.hdr") for session in sessions[1:]]
    expected_paths.insert(
        0, write_file("disc1/OAS1_0003_MR1/PROCESSED/MPRAGE/SUBJ_111/OAS1_0003_MR1_mpr_n4_anon_sbj_111.hdr")
    )
    for session in sessions:
        write_file(f"disc1/{session}/PROCESSED/MPRAGE/T88_111/{session}_mpr_n4_anon_111_t88_gfc.hdr")
    write_file("disc1/OAS1_0061_MR1/RAW/OAS1_0061_MR1_mpr-2_anon.hdr")
    write_file("oasis_cross-sectional.csv", *OASIS1_TABLE)
    cohort = read_source()
    assert summarise_visits(cohort) == OASIS1_EXPECTED_VISITS
    assert [visit.path for visit in cohort.visits] == expected_paths[:3]
    assert cohort.visits[0].covariates == {"sex": "F", "education_level": "4", "mmse": "27", "cdr": "0.5"}
    assert "CDR" in get_exclusion_reason(cohort, expected_paths[3])
    write_file(
        "mine.csv", *(f"{row},{path}" for row, path in zip(OASIS1_TABLE, ["path", *expected_paths], strict=True))
    )
    assert summarise_visits(read_source("mine.csv")) == OASIS1_EXPECTED_VISITS


def test_oasis1_discs_need_no_table(write_file, read_source):
    write_file("disc1/OAS1_0001_MR1/RAW/OAS1_0001_MR1_mpr-1_anon.hdr")
    lines = ("SESSION ID:   OAS1_0001_MR1", "AGE:          74", "M/F:          Female", "CDR:          1")
    write_file("disc1/OAS1_0001_MR1/OAS1_0001_MR1.txt", *lines)
    (visit,) = read_source().visits
    assert (visit.age, visit.diagnosis, visit.field_strength, visit.covariates["sex"]) == (74, "AD", 1.5, "F")
