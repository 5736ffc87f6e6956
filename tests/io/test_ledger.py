"""The ledger of an output directory, and output directories that have none."""

import os
import shutil
from pathlib import Path

import pytest

import dani_tf
from data_tools.io import ledger
from data_tools.io.files import claim_output_directory, remove_outputs, write_atomically, write_bytes, write_text

LEGACY_DATA = Path(__file__).parents[1] / "fixtures" / "format_2" / "data"


@pytest.fixture
def output_directory(tmp_path):
    return claim_output_directory(tmp_path / "out", "train")


@pytest.fixture(scope="module")
def slice_table(tmp_path_factory):
    settings = dani_tf.PhantomSettings(subjects=2, visits=2, form="slice")
    return dani_tf.phantom(tmp_path_factory.mktemp("slices"), settings)


def write_directory(path, **texts):
    with write_atomically(path) as temporary_path:
        for name, text in texts.items():
            write_text(temporary_path / name, text)


def read_texts(directory):
    paths = [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]
    return {path.as_posix(): (directory / path).read_text() for path in paths if not str(path).startswith(".")}


def test_an_edit_with_the_same_size_and_mtime_is_detected(output_directory):
    path = output_directory / "rates.csv"
    write_text(path, "-2.5")
    mtime_ns = path.stat().st_mtime_ns
    path.write_text("-3.5")
    os.utime(path, ns=(mtime_ns, mtime_ns))
    write_text(path, "-2.5")
    assert read_texts(output_directory) == {"rates.csv": "-2.5", "earlier/rates.csv": "-3.5"}


def test_a_large_file_is_read_only_if_its_mtime_changed(output_directory, monkeypatch):
    path = output_directory / "image.nii"
    write_bytes(path, bytes(2 << 20))
    with monkeypatch.context() as patch:
        patch.delattr(ledger, "compute_checksum")
        assert ledger.Ledger(output_directory).is_unmodified(path)
    os.utime(path, (0, 0))
    assert ledger.Ledger(output_directory).is_unmodified(path)
    path.write_bytes(b"1" * (2 << 20))
    assert not ledger.Ledger(output_directory).is_unmodified(path)


def test_a_copy_of_an_output_directory_archives_nothing(output_directory, tmp_path):
    write_text(output_directory / "table.csv", "old")
    copy = shutil.copytree(output_directory, tmp_path / "copy", copy_function=shutil.copy)
    write_text(copy / "table.csv", "new")
    assert read_texts(copy) == {"table.csv": "new"}


def test_replacing_a_directory_keeps_foreign_files_and_archives_edited_ones(output_directory):
    model = output_directory / "model"
    write_directory(model, weights="old", card="old", obsolete="old")
    for name in ("card", "notes", "added"):
        (model / name).write_text("user")
    write_directory(model, weights="new", added="new")
    assert read_texts(output_directory) == {
        **{"model/weights": "new", "model/added": "new", "model/notes": "user"},
        **{"earlier/model/card": "user", "earlier/model/added": "user"},
    }


def test_a_directory_of_an_earlier_release_is_archived_whole(output_directory):
    (output_directory / "samples").mkdir()
    (output_directory / "samples" / "second").write_text("old")
    write_directory(output_directory / "samples", first="new")
    assert read_texts(output_directory) == {"samples/first": "new", "earlier/samples/second": "old"}


def test_a_directory_or_link_with_the_name_of_an_output_is_preserved(output_directory, tmp_path):
    (output_directory / "page").mkdir()
    (output_directory / "page" / "notes").write_text("user")
    (tmp_path / "target").write_text("linked")
    (output_directory / "table").symlink_to(tmp_path / "target")
    write_text(output_directory / "page", "new")
    remove_outputs(output_directory, [output_directory / "table"])
    assert read_texts(output_directory) == {"page": "new", "earlier/page/notes": "user", "earlier/table": "linked"}


def test_prepare_leaves_foreign_files_in_its_cache(dani, slice_table, tmp_path):
    dani("prepare", "--aligned", cohort=slice_table, out=tmp_path)
    foreign = [tmp_path / name for name in ("scans/notes.txt", "people/list.json", "scans/mine/a.txt", "train/README")]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.write_text("user")
    dani("prepare", "--aligned", cohort=slice_table, out=tmp_path, exclude="phantom0n000")
    assert [path.read_text() for path in foreign] == ["user"] * 4
    assert len(list(tmp_path.glob("scans/*.npz"))) == 2
    assert not (tmp_path / "earlier").exists()


def test_prepare_replaces_the_cache_of_the_last_release(dani, slice_table, tmp_path):
    data = shutil.copytree(LEGACY_DATA, tmp_path / "data")
    (data / "manifest.json").touch()
    edited = data / "scans" / f"{dani_tf.PreparedData.open(data).splits['test'][0].cache_key}.jpg"
    os.utime(edited, (2**32, 2**32))
    (data / "scans" / "notes.txt").write_text("user")
    dani("prepare", "--aligned", cohort=slice_table, out=data)
    archived = {path.name for path in (data / "earlier").rglob("*") if path.is_file()}
    assert archived == {"cohort.csv", "manifest.json", edited.name}
    assert len(list(data.glob("scans/*.npz"))) == 4
    assert (data / "scans" / "notes.txt").exists()
    assert not (data / "test").exists()


def test_change_archives_the_pairs_of_an_excluded_scan(dani, slice_table, tmp_path):
    dani("change", "--aligned", cohort=slice_table, out=tmp_path)
    dani("change", "--aligned", cohort=slice_table, out=tmp_path, exclude="phantom0n000_1.nii.gz")
    dani("change", "--aligned", cohort=slice_table, out=tmp_path)
    assert not list(tmp_path.glob("phantom0n000*"))
    assert "phantom0n000" not in (tmp_path / "change.csv").read_text()
    assert len(list(tmp_path.glob("earlier/phantom0n000*/change.csv"))) == 1
