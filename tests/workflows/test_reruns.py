"""Reruns into an output directory that has results, and `simulate`'s handling of a cohort's rows."""

import json
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from dani_tf import DaniError
from dani_tf.progression.rate_file import load_published_rates, write_rates
from dani_tf.workflows.runner import Case, CohortWorkflow, run_cohort
from data_tools.anatomy.label_schema import REGIONS
from data_tools.cohort.cohort import Cohort
from data_tools.io.files import claim_output_directory, compute_digest, write_text

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_2"


def read_visible_files(directory):
    """Return the text of each file that is not hidden, by relative path."""
    files = (file for file in directory.rglob("*") if file.is_file())
    files_by_name = {file.relative_to(directory).as_posix(): file for file in files}
    return {name: file.read_text() for name, file in files_by_name.items() if not name.startswith(".")}


class TextWorkflow(CohortWorkflow):
    """Its settings map each case's name to the text that the case writes, or to the exception that it raises."""

    command = "measure"
    table_name = "volumes.csv"

    def list_cases(self, cohort):
        return [Case(name, Path(name), repr(result), result, name) for name, result in self.settings.items()]

    def process_case(self, case):
        if isinstance(case.inputs, BaseException):
            raise case.inputs
        return case.inputs

    def write_outputs(self, case, result):
        path = Path(case.name, "result.txt")
        write_text(self.output_directory / path, result)
        return [{"text": result}], [path]


@pytest.fixture
def run_cases(tmp_path):
    return lambda **results: run_cohort(TextWorkflow(tmp_path, results), Cohort(()))


@pytest.mark.parametrize("failure", [DaniError("bad"), MemoryError(), KeyboardInterrupt()])
def test_failed_run_archives_all_previous_outputs(run_cases, tmp_path, failure):
    run_cases(alone="first")
    previous = read_visible_files(tmp_path)
    with pytest.raises(type(failure)):
        run_cases(alone=failure)
    assert read_visible_files(tmp_path) == {f"earlier/{name}": text for name, text in previous.items()}


def test_failed_case_archives_only_its_own_outputs(run_cases, tmp_path):
    run_cases(a="old", b="old")
    run_cases(a="new", b="new")
    assert not (tmp_path / "earlier").exists()
    assert len(run_cases(a="new", b=DaniError("bad")).failures) == 1
    contents = read_visible_files(tmp_path)
    assert "b/result.txt" not in contents
    assert contents["earlier/b/result.txt"] == contents["a/result.txt"] == "new"
    assert contents["volumes.csv"] == "text\nnew\n"
    with pytest.raises(DaniError):
        run_cases(b=DaniError("bad"))
    assert "volumes.csv" not in read_visible_files(tmp_path)


def test_manifest_with_released_keys_is_reused(run_cases, tmp_path):
    claim_output_directory(tmp_path, "measure")
    cache_key = compute_digest(repr("recomputed"), version("dani"))
    manifest = {"stamp": cache_key, "rows": [{"text": "cached"}], "files": [], "error": ""}
    write_text(tmp_path / ".done" / "a.json", json.dumps(manifest))
    assert run_cases(a="recomputed").path.read_text() == "text\ncached\n"


def test_case_with_an_empty_manifest_is_recomputed(run_cases, tmp_path):
    run_cases(a="first")
    (tmp_path / ".done" / "a.json").write_text("")
    assert run_cases(a="first").path.read_text() == "text\nfirst\n"


@pytest.mark.parametrize("failure", ["second", DaniError("bad")])
def test_edited_results_are_preserved_under_unique_names(run_cases, tmp_path, capsys, failure):
    for edit in ("first edit", "second edit"):
        run_cases(alone=edit.upper())
        (tmp_path / "alone" / "result.txt").write_text(edit)
        with suppress(DaniError):
            run_cases(alone=failure)
    assert (tmp_path / "earlier/alone/result.txt").read_text() == "first edit"
    assert (tmp_path / "earlier/alone/result~2.txt").read_text() == "second edit"
    assert str(tmp_path / "earlier/alone/result~2.txt") in capsys.readouterr().err


@pytest.fixture
def simulate_slice(dani, tmp_path, monkeypatch):
    """A function that simulates one slice into `out` in the working directory. It has been called once."""
    monkeypatch.chdir(tmp_path)

    def run_simulate(**flags):
        common_flags = {
            "input": FIXTURES / "scan.nii.gz",
            "model": FIXTURES / "ageing",
            "age": 70,
            "diagnosis": "CN",
            "years": 2,
        }
        return dani("simulate", out="out", **common_flags | flags)

    run_simulate()
    return run_simulate


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    "invalid_flags", [{"input": "absent.nii"}, {"age": 119}, {"years": "soon"}, {"rates": "absent.csv"}]
)
def test_validation_error_archives_nothing(simulate_slice, tmp_path, invalid_flags):
    expected = read_files(tmp_path / "out")
    simulate_slice(status=1, **invalid_flags)
    assert read_files(tmp_path / "out") == expected


def test_failed_simulate_archives_the_previous_subject(simulate_slice, tmp_path):
    output_directory = tmp_path / "out"
    expected = read_files(output_directory)
    (tmp_path / "bad.nii").write_text("no")
    assert str(output_directory / "earlier") in simulate_slice(status=1, input="bad.nii")
    assert not read_files(output_directory)
    assert read_files(output_directory / "earlier") == expected


def test_rates_can_be_edited_and_read_in_the_output_directory(dani, head, tmp_path):
    flags = {"input": head, "age": 70, "diagnosis": "CN", "years": 2, "out": tmp_path}
    claim_output_directory(tmp_path, "simulate")
    write_rates(tmp_path / "rates.csv", load_published_rates())
    edited = "diagnosis;region;age_70\nCN;hippocampus;-5\n"
    (tmp_path / "rates.csv").write_text(edited)
    dani("simulate", rates=tmp_path / "rates.csv", **flags)
    assert (tmp_path / "rates.csv").read_text() == edited
    assert not (tmp_path / "earlier").exists()
    baseline_ml, forecast_ml = (
        pd.read_csv(tmp_path / name)["left_hippocampus_ml"][0] for name in ("measured.csv", "forecast.csv")
    )
    assert forecast_ml / baseline_ml == pytest.approx(0.9, abs=0.02)


def test_only_the_last_of_two_visits_at_one_age_is_used(dani, slice_run, table_of, tmp_path):
    rows, table = table_of([69])
    rows = rows[:2].assign(age=70)
    common_flags = {"model": slice_run, "cohort": table, "years": 2, "out": tmp_path / "out"}
    rows.to_csv(table, index=False)
    dani("simulate", **common_flags)
    assert Path(rows["path"][1]).name in pd.read_csv(tmp_path / "out" / "forecast.csv")["note"][0]
    assert pd.read_csv(tmp_path / "out" / "left_out.csv")["source"][0].endswith(rows["path"][0])
    rows.assign(scan_date=["2010-01-01", "2010-10-02"]).to_csv(table, index=False)
    dani("simulate", **common_flags)
    (measured,) = tmp_path.glob("out/*/measured.csv")
    assert list(pd.read_csv(measured)["age"].round(2)) == [70, 70.75]
    assert pd.read_csv(tmp_path / "out" / "left_out.csv").empty


def test_a_labels_column_gives_the_volumes_of_a_whole_head(dani, heads, tmp_path):
    row = pd.read_csv(heads / "cohort.csv")[-1:].assign(age=60, diagnosis="CN")
    image = nib.load(heads / row["labels"].item())
    labels = np.asarray(image.dataobj).copy()
    # Half of one hippocampus goes to the other, which no segmenter would do.
    left, right = (REGIONS[f"{side}_hippocampus"][0] for side in ("left", "right"))
    labels[tuple(np.argwhere(labels == left)[::2].T)] = right
    # Another tool's brainstem may extend below the bounding box of dani's brain mask.
    x, y, z = min(np.argwhere(labels == REGIONS["brainstem"][0]), key=lambda voxel: voxel[2])
    labels[x - 1 : x + 2, y - 1 : y + 2, :z] = REGIONS["brainstem"][0]
    nib.save(nib.Nifti1Image(labels, image.affine), tmp_path / "labels.nii.gz")
    row.assign(path=heads / row["path"].item(), labels="labels.nii.gz").to_csv(tmp_path / "t.csv", index=False)
    dani("simulate", cohort=tmp_path / "t.csv", years=5, out=tmp_path / "out")
    expected = np.isin(labels, REGIONS["left_hippocampus"]).sum() * abs(np.linalg.det(image.affine)) / 1000
    (measured,) = tmp_path.glob("out/*/measured.csv")
    assert pd.read_csv(measured)["left_hippocampus_ml"].item() == pytest.approx(expected, rel=0.01)
    forecast = pd.read_csv(tmp_path / "out" / "forecast.csv")["left_hippocampus_ml"].item()
    assert forecast == pytest.approx(expected, rel=0.1)
