"""ADNI downloads and tables. Series, tables and columns have the names that ADNI gives them."""

import pytest
from cohort.helpers import COLLECTION_HEADER, get_exclusion_reason, summarise_visits, write_dicom_header

from data_tools.errors import DaniError

SUBJECT = "002_S_0295"


@pytest.fixture
def add_series(write_file):
    """Add an image to the collection and the tree. Returns its path. `dicom` may give header fields."""
    rows = []

    def add_series(day, description="MPRAGE", *, subject=SUBJECT, group="CN", dicom=False, tesla=None, time="08_20_30"):
        image_id, (year, month, day_of_month) = 100 + len(rows), map(int, day.split("-"))
        rows.append(f"I{image_id},{subject},{group},F,70,sc,MRI,{description},Original,{month}/{day_of_month}/{year},,")
        write_file("study_1_01_2024.csv", COLLECTION_HEADER, *rows)
        stem = f"ADNI_{subject}_MR_series_S{image_id + 900}_I{image_id}"
        if tesla:
            write_file(f"ADNI/{stem}.xml", f'<idaxs><protocol term="Field Strength">{tesla}</protocol></idaxs>')
        directory = f"ADNI/{subject}/series/{day}_{time}.0"
        if not dicom:
            return write_file(f"{directory}/S{image_id + 900}/{stem}.nii")
        file = write_file(f"{directory}/I{image_id}/1.dcm")
        if dicom is not True:
            write_dicom_header(file, **dicom)
        return file.parent

    return add_series


def test_adni_with_adnimerge(write_file, read_source, add_series):
    write_file(
        "tables/ADNIMERGE.csv",
        "RID,PTID,VISCODE,EXAMDATE,DX_bl,AGE,PTEDUCAT,FLDSTRENG,DX,EXAMDATE_bl",
        f"295,{SUBJECT},bl,2010-01-01,SMC,70.3,16,1.5 Tesla MRI,CN,2010-01-01",
        f"295,{SUBJECT},m18,2011-12-30,SMC,70.3,16,,,2010-01-01",
        f"295,{SUBJECT},m24,2012-02-01,SMC,70.3,16,3 Tesla MRI,MCI,2010-01-01",
    )
    paths = [add_series("2009-12-14"), add_series("2012-01-01", dicom=True)]
    distant_scan, unknown_subject_scan = add_series("2013-02-01"), add_series("2010-01-01", subject="002_S_0001")
    cohort = read_source()
    assert summarise_visits(cohort) == [(SUBJECT, 70.25, "SMC"), (SUBJECT, 72.3, "MCI")]
    assert [(visit.path, visit.field_strength) for visit in cohort.visits] == list(zip(paths, (1.5, 3), strict=True))
    assert cohort.visits[0].covariates == {"sex": "F", "education": "16"}
    assert "366 days away" in get_exclusion_reason(cohort, distant_scan)
    assert "no dated diagnosis" in get_exclusion_reason(cohort, unknown_subject_scan)
    assert len(read_source(window_days=366).visits) == 3


@pytest.mark.parametrize(
    ("codes", "diagnosis"),
    [("1,,", "SMC"), ("3,-4,", "AD"), (",4,", "MCI"), (",5,", "AD"), (",8,", "MCI"), (",9,", "SMC"), (",,2", "MCI")],
)
def test_adni_with_dxsum(write_file, read_source, add_series, codes, diagnosis):
    header = "Phase,RID,VISCODE,EXAMDATE,DXCURREN,DXCHANGE,DIAGNOSIS"
    write_file("DXSUM.csv", header, "ADNI1,295,sc,2010-01-05,2,,", f"ADNI2,295,nv,2011-07-20,{codes}")
    add_series("2010-01-01", group="SMC"), add_series("2011-07-02", group="SMC")
    assert summarise_visits(read_source()) == [(SUBJECT, 70, "MCI"), (SUBJECT, 71.5, diagnosis)]


def test_one_series_is_selected_for_each_visit(write_file, read_source, add_series):
    corrected = "MPR; GradWarp; B1 Correction; N3"
    duplicates = [
        add_series("2010-01-01", tesla=1.5),
        add_series("2010-01-01", corrected.replace("MPR", "MPR-R"), tesla=1.5),
        add_series("2010-01-20", f"{corrected}; Scaled", tesla=3.0),
        add_series("2011-01-01", "MPRAGE GRAPPA2", tesla=1.5),
        add_series("2011-01-01", "MP-RAGE REPEAT", tesla=1.5),
    ]
    expected_paths = [add_series("2010-01-01", corrected, tesla=1.5), add_series("2011-01-01", tesla=1.5)]
    other_images = [add_series("2010-01-01", "Sagittal 3D FLAIR"), add_series("2010-01-01", f"{corrected} <- Mask")]
    add_series("2012-01-01").unlink()
    unlisted_scan = write_file(f"ADNI/{SUBJECT}/x/y/I999/a.nii")
    with pytest.raises(DaniError, match="ADNIMERGE or DXSUM"):
        read_source()
    cohort = read_source(default_diagnosis="CN")
    assert [visit.path for visit in cohort.visits] == expected_paths
    assert [get_exclusion_reason(cohort, path)[:4] for path in duplicates] == ["I105"] * 3 + ["I106"] * 2
    assert all("not a T1" in get_exclusion_reason(cohort, path) for path in other_images)
    assert "not in the download" in get_exclusion_reason(cohort, "I109")
    assert "no image collection" in get_exclusion_reason(cohort, unlisted_scan)


def test_adni_resaved_dates_and_other_sources_of_field_strength(write_file, read_source, add_series, tmp_path):
    add_series("2010-03-04")
    collection = tmp_path / "study_1_01_2024.csv"
    write_file("ADNI1_Complete_1Yr_3T_1_01_2024.csv", collection.read_text().replace("3/4/2010", "04/03/2010"))
    collection.unlink()
    write_file("DXSUM.csv", "RID,EXAMDATE,DIAGNOSIS", "295,04/03/2010,2")
    with pytest.raises(DaniError, match="day or month first"):
        read_source()
    write_file("DXSUM.csv", "RID,EXAMDATE,DIAGNOSIS", "295,04/03/2010,2", "295,25/03/2011,3")
    (visit,) = read_source(window_days=0).visits
    assert (visit.session, visit.diagnosis, visit.field_strength) == ("I100", "MCI", 3)
    write_file("idaSearch.csv", "Subject ID,Imaging Protocol,Image ID", f"{SUBJECT},TE=3;Field Strength=1.5,100")
    assert read_source().visits[0].field_strength == 1.5


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "descriptions",
    [
        ["MPRAGE", "MPRAGE_ND"],
        ["MPRAGE_S2_DIS3D", "MPRAGE", "MPRAGE_ND", "cor mpr"],
        ["MPRAGE GRAPPA2_S4_DIS3D", "MPRAGE GRAPPA2"],
        ["MPRAGE GRAPPA 2", "MPRAGE GRAPPA 2_ND"],
        ["MT1; GradWarp; N3m", "MT1; N3m", "Sag IR-SPGR", "Accelerated Sag IR-SPGR"],
        ["MPR; ; N3; Scaled", "MPRAGE SENSE"],
        ["MPR-R; GradWarp", "MP-RAGE"],
        ["MP-RAGE REPEAT", "MPRAGE SENSE2"],
        ["Accelerated Sagittal MPRAGE", "Accelerated Sagittal MPRAGE_ND", "Accelerated Sagittal MPRAGE_MPR_Cor"],
        ["Accelerated Sag IR-FSPGR", "ORIG Accelerated Sag IR-FSPGR"],
        ["Accelerated Sagittal MPRAGE (MSV21)", "CS Sagittal MPRAGE (MSV22)", "HS Sagittal MPRAGE (MSV22)"],
    ],
)
def test_series_selection_is_independent_of_image_id_order(read_source, add_series, descriptions, order):
    """`descriptions` are in order of preference."""
    paths = {description: add_series("2012-01-01", description) for description in descriptions[::order]}
    assert [visit.path for visit in read_source(default_diagnosis="CN").visits] == [paths[descriptions[0]]]


def test_reformats_are_excluded(read_source, add_series):
    names = ["cor mpr", "sag mpr", "AXIAL REFORMAT 2", "Accelerated Sagittal MPRAGE_MPR_Tra", "MPRAGE_MPR_Sag"]
    reformats = [add_series(f"{2001 + year}-01-01", name) for year, name in enumerate(names)]
    reformats.append(add_series("2009-01-01", dicom={"ImageType": ["DERIVED", "PRIMARY", "MPR"]}))
    names = ["MP RAGE SAGITTAL", "IR-FSPGR (replaces MP-Rage)", "3D T1 SAG", "ADNI       MPRAGEASOREP", "MPRAGE 2ND"]
    scans = [add_series(f"{2011 + year}-01-01", name) for year, name in enumerate(names)]
    cohort = read_source(default_diagnosis="CN")
    assert [visit.path for visit in cohort.visits] == scans
    assert all("reformat" in get_exclusion_reason(cohort, path) for path in reformats)


def test_an_uncorrected_visit_is_not_paired_with_a_corrected_one(read_source, add_series):
    uncorrected_header = {"ImageType": ["ORIGINAL", "PRIMARY", "M", "ND"], "MagneticFieldStrength": 3}
    corrected_header = uncorrected_header | {"ImageType": ["ORIGINAL", "PRIMARY", "M", "DIS3D"]}
    low_field_scan = add_series("2008-01-01", dicom=uncorrected_header | {"MagneticFieldStrength": 1.5})
    uncorrected_copy, corrected = (
        add_series("2017-01-01", dicom=uncorrected_header),
        add_series("2017-01-01", dicom=corrected_header),
    )
    uncorrected_visits = [add_series("2018-01-01", dicom=uncorrected_header), add_series("2019-01-01", "MPRAGE_ND")]
    cohort = read_source(default_diagnosis="CN")
    assert [visit.path for visit in cohort.visits] == [low_field_scan, corrected]
    assert "was chosen" in get_exclusion_reason(cohort, uncorrected_copy)
    assert all("no gradient correction" in get_exclusion_reason(cohort, path) for path in uncorrected_visits)


QUALITY_TABLES = {
    "ADNI1": ("RID,LONIUID,PASS", "295,S1000,0", "295,S1002,1", "295,S1003,0"),
    "ADNI2": ("RID,loni_image,series_quality,series_selected", "295,I100,4,0", "295,I102,2,1", "295,I103,4,0"),
    "ADNI3": ("LONI_SERIES,LONI_IMAGE,SERIES_QUALITY", "1000,100,4", "1002,102,-1", "1003,103,4"),
    "ADNI4": ("ParticipantID,LONIImage,SeriesQC", f"{SUBJECT},100,4", f"{SUBJECT},102,1", f"{SUBJECT},103,4"),
}


@pytest.mark.parametrize("phase", QUALITY_TABLES)
def test_a_scan_that_failed_qc_is_excluded_with_its_copies(write_file, read_source, add_series, phase):
    failed = [add_series("2012-01-01"), add_series("2012-01-01", "MPRAGE_S2_DIS3D")]
    rescan = add_series("2012-01-20")
    failed.append(add_series("2013-01-01"))
    assert "No MRI quality table" in read_source(default_diagnosis="CN").notes[1]
    write_file("quality.csv", *QUALITY_TABLES[phase])
    cohort = read_source(default_diagnosis="CN")
    assert [visit.path for visit in cohort.visits] == [rescan]
    assert all("quality control" in get_exclusion_reason(cohort, path) for path in failed)


def test_a_malformed_row_of_a_quality_table_is_skipped(write_file, read_source, add_series):
    add_series("2012-01-01", subject="002_S_4295")
    rescan = add_series("2012-01-20", subject="002_S_4295")
    write_file("DXSUM.csv", "RID,EXAMDATE,DIAGNOSIS", '"4,295",2012-01-05,2')
    write_file("quality.csv", "comment,loni_image,series_quality", ",100.0,4", "some, 101,4,1")
    cohort = read_source()
    assert [visit.path for visit in cohort.visits] == [rescan]
    assert "1 row of quality.csv" in cohort.notes[0]


def test_a_processed_image_has_the_grade_of_its_series(write_file, read_source, add_series):
    add_series("2012-01-01", "MT1; GradWarp; N3m")
    expected_path = add_series("2012-01-01", "MT1; GradWarp; N3m")
    write_file("quality.csv", "loni_series,loni_image,series_quality", "S1000,I7,3", "S1001,I8,1")
    assert [visit.path for visit in read_source(default_diagnosis="CN").visits] == [expected_path]


def test_field_strength_without_adnimerge(write_file, read_source, add_series):
    add_series("2008-01-01", dicom={"MagneticFieldStrength": 15000})
    add_series("2009-01-01").with_suffix(".json").write_text('{"MagneticFieldStrength": 1.494}')
    add_series("2012-01-01", dicom={"MagneticFieldStrength": 2.89362})
    add_series("2013-01-01"), add_series("2014-01-01")
    write_file("MPRAGEMETA.csv", "SubjectID,MagStrength,ImageUID", f"{SUBJECT},3.0,103")
    assert [visit.field_strength for visit in read_source(default_diagnosis="CN").visits] == [1.5, 1.5, 3, 3, None]


@pytest.mark.parametrize(
    ("birth", "apoe", "expected_count"),
    [
        (("PTDOB,PTDOBYY", "10/1939,1939-01-01"), ("GENOTYPE", "3/4"), "1"),
        (("PTDOBMM,PTDOBYY", "10,1939"), ("APGEN1,APGEN2", "4,4"), "2"),
        (("PTDOB,PTDOBYY", "Oct-39,1/1/1939"), ("GENOTYPE", "4-Apr"), "2"),
        (("PTDOB,PTDOBYY", "01/10/1939,1939"), ("GENOTYPE", "2024-02-03 00:00:00"), "0"),
    ],
)
def test_demographics_and_apoe_without_adnimerge(write_file, read_source, add_series, birth, apoe, expected_count):
    add_series("2010-01-15")
    write_file("DXSUM.csv", "PHASE,PTID,RID,EXAMDATE,DIAGNOSIS", f"ADNI3,{SUBJECT},295,2010-01-05,2")
    blank_row = "295,-4,-4,,"
    write_file("PTDEMOG.csv", f"RID,PTGENDER,PTEDUCAT,{birth[0]}", blank_row, f"295,2,18,{birth[1]}", blank_row)
    write_file("APOERES.csv", f"RID,{apoe[0]}", f"295,{apoe[1]}")
    cohort = read_source()
    assert summarise_visits(cohort) == [(SUBJECT, 70.25, "MCI")]
    assert cohort.visits[0].covariates == {"sex": "F", "education": "18", "apoe4": expected_count}


ADNIMERGE_LINES = [
    "RID,PTID,VISCODE,EXAMDATE,DX_bl,AGE,PTGENDER,PTEDUCAT,APOE4,FLDSTRENG,DX,EXAMDATE_bl,Years_bl",
    f"295,{SUBJECT},bl,2010-01-01,SMC,70.3,Female,16,1,1.5 Tesla MRI,CN,2010-01-01,0",
    f"295,{SUBJECT},m06,2010-07-01,SMC,70.3,Female,16,1,,CN,2010-01-01,0.4956",
    f"295,{SUBJECT},m18,2011-11-01,SMC,70.3,Female,16,1,3 Tesla MRI,,2010-01-01,1.8316",
    f"295,{SUBJECT},m24,2012-02-01,SMC,70.3,Female,16,1,,MCI,2010-01-01,2.0835",
]


def append_column(lines, name, cells):
    return [f"{line},{cell}" for line, cell in zip(lines, [name, *cells], strict=True)]


def test_adnimerge_with_paths_gives_the_cohort_of_the_download(write_file, read_source, add_series):
    first, later = add_series("2009-12-14"), add_series("2011-11-03", dicom=True)
    write_file("ADNIMERGE.csv", *ADNIMERGE_LINES)
    download = read_source()
    write_file("mine.csv", *append_column(ADNIMERGE_LINES, "path", [first, "", later, "NA"]))
    table = read_source("mine.csv")
    assert table.visits == download.visits
    assert summarise_visits(table) == [(SUBJECT, 70.25, "SMC"), (SUBJECT, 72.14, "MCI")]
    assert read_source("mine.csv", columns=("subject=PTID", "age=AGE", "diagnosis=DX")).visits == download.visits
    assert get_exclusion_reason(table, "row 3") == "It has no path."


def test_moved_scans_keep_the_collection_dates(write_file, read_source, add_series, tmp_path):
    scan = add_series("2009-12-14")
    write_file("mine.csv", *append_column(ADNIMERGE_LINES, "path", [scan.name, "", "", ""]))
    scan.rename(tmp_path / scan.name)
    assert summarise_visits(read_source("mine.csv")) == summarise_visits(read_source()) == [(SUBJECT, 70.25, "SMC")]


def test_adnimerge_with_renamed_scans_and_user_columns(write_file, read_source):
    write_file("a.nii"), write_file("b.nii")
    lines = append_column(ADNIMERGE_LINES, "T1,split,mmse", [",,", "a.nii,test,29", ",,", "b.nii,,26"])
    write_file("mine.csv", *lines)
    cohort = read_source("mine.csv")
    assert summarise_visits(cohort) == [(SUBJECT, 70.8, "SMC"), (SUBJECT, 72.38, "MCI")]
    assert [(visit.session, visit.split, visit.covariates["mmse"]) for visit in cohort.visits] == [
        ("m06", "test", "29"),
        ("m24", "test", "26"),
    ]
    write_file("mine.csv", *(line.replace("b.nii", "a.nii") for line in lines), lines[2].replace("a.nii", "gone.nii"))
    with pytest.raises(DaniError, match=r"row 5: .* listed twice.*\n.*row 6: The scan gone.nii"):
        read_source("mine.csv")


def test_a_collection_with_paths_requires_a_diagnosis_table(write_file, read_source, add_series, tmp_path):
    paths = [add_series("2010-01-01", "MPRAGE_ND"), add_series("2010-01-01"), add_series("2012-01-01")]
    write_file("mine.csv", *append_column((tmp_path / "study_1_01_2024.csv").read_text().splitlines(), "path", paths))
    with pytest.raises(DaniError, match="needs ADNIMERGE or DXSUM"):
        read_source("mine.csv")
    write_file("ADNIMERGE.csv", *ADNIMERGE_LINES)
    assert (
        summarise_visits(read_source("mine.csv"))
        == summarise_visits(read_source())
        == [(SUBJECT, 70.3, "SMC"), (SUBJECT, 72.3, "MCI")]
    )
