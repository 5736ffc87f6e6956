"""Preparing a cohort: the cache, the shards and the manifest."""

import json
import subprocess
import sys

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy import ndimage

from dani_tf import DaniError, PreparedData
from data_tools.anatomy.label_schema import get_labels
from data_tools.dataset.manifest import list_follow_up_pairs
from data_tools.io.image_reader import read_scan
from data_tools.preprocessing.reference_space import ReferenceSpace


def test_shards_are_plain_tfrecords_by_split_and_slice(head_data):
    data = PreparedData.open(head_data)
    assert len(list((head_data / "train").glob("*.tfrecord"))) == 104
    records = list(tf.data.TFRecordDataset(str(head_data / "train" / "slice_060.tfrecord")))
    assert len(records) == len(data.splits["train"]) == 6
    for raw, record in zip(records, data.splits["train"], strict=True):
        feature = tf.train.Example.FromString(raw.numpy()).features.feature
        assert feature["age"].float_list.value[0] == pytest.approx(record.age)
        assert feature["image"].bytes_list.value[0] == data.read_slices(record, [60])[0].tobytes()
        np.testing.assert_array_equal(data.read_slices(record)[0], data.scan(record).quantised_image)


def test_visits_share_one_affine_and_keep_their_atrophy(head_data):
    data = PreparedData.open(head_data)
    for first, later in data.group_by_subject("train"):
        a, b = (record.normalisation.grid.affine for record in (first, later))
        linear_part = (b @ np.linalg.inv(a))[:3, :3]
        # Only the skull sets the scale, and the phantom's scanner does not drift.
        np.testing.assert_allclose(linear_part @ linear_part.T, np.eye(3), atol=0.003)
        images = [data.scan(record) for record in (first, later)]
        overlap = (images[0].quantised_image > 0) & (images[1].quantised_image > 0)
        assert np.corrcoef(images[0].image[overlap], images[1].image[overlap])[0, 1] > 0.95
        assert np.median(images[1].image[np.isin(images[1].labels, get_labels("white"))]) == pytest.approx(1, abs=0.04)
        ventricles = [np.isin(data.read_slices(record)[1], get_labels("ventricle")).sum() for record in (first, later)]
        assert ventricles[1] > ventricles[0]


def test_a_follow_up_slice_is_shifted_onto_the_first_and_its_change_is_measured(dani, table_of, tmp_path):
    rows, table = table_of([2], drop=["labels"])
    dani("prepare", "--aligned", cohort=table, out=tmp_path / "still")
    image = nib.load(table.parent / rows["path"][2])
    shifted = np.roll(image.get_fdata(), (2, -1), (0, 1)) ** 1.1
    nib.save(nib.Nifti1Image(shifted, image.affine), table.parent / rows["path"][2])
    dani("prepare", "--aligned", cohort=table, out=tmp_path / "shifted")

    labels = [read_scan(table.parent / path.replace("t1", "labels")).voxels for path in rows["path"][[0, 2]]]
    before, after = (np.isin(label_image, get_labels("ventricle")).sum() for label_image in labels)
    images = []
    for data in map(PreparedData.open, (tmp_path / "still", tmp_path / "shifted")):
        first, _, last = data.splits["train"]
        start, end = (record.get_regional_volumes("followed").sum_region("ventricles") for record in (first, last))
        assert np.log(end / start) == pytest.approx(np.log(after / before), rel=0.2)
        images.append(data.scan(last).image)
    assert np.corrcoef(images[0].ravel(), images[1].ravel())[0, 1] > 0.995


def test_a_slice_unlike_the_first_visit_is_kept_and_flagged(dani, table_of, tmp_path):
    rows, table = table_of([0], drop=["labels"])
    image = nib.load(table.parent / rows["path"][1])
    nib.save(nib.Nifti1Image(image.get_fdata()[:, ::-1], image.affine), table.parent / rows["path"][1])
    dani("prepare", "--aligned", cohort=table, out=tmp_path / "data")
    records = PreparedData.open(tmp_path / "data").splits["train"]
    assert ["followed" in record.volumes for record in records] == [True, False, True]
    assert "do not show the same head" in records[1].notes[0]


def read_cache_mtimes(directory):
    return {file.name: file.stat().st_mtime_ns for file in directory.glob("scans/*.npz")}


def test_a_bad_scan_is_listed_and_a_second_run_redoes_only_that(dani, table_of, tmp_path):
    rows, table = table_of(range(8), drop=["split"])
    damaged_path, out = table.parent / rows["path"][4], tmp_path / "data"
    content = damaged_path.read_bytes()
    damaged_path.write_bytes(content[:200])
    assert damaged_path.name in dani("prepare", "--aligned", cohort=table, out=out, status=1)
    assert "truncated" in pd.read_csv(out / "left_out.csv")["reason"][0]
    before = read_cache_mtimes(out)
    damaged_path.write_bytes(content)
    (table.parent / rows["path"][0]).touch()
    dani("prepare", "--aligned", cohort=table, out=out)
    assert len(before) == 23
    assert len(read_cache_mtimes(out)) == 24
    assert before.items() <= read_cache_mtimes(out).items()

    splits = pd.read_csv(out / "cohort.csv").set_index("subject")["split"].to_dict()
    dani("prepare", "--aligned", cohort=table_of(range(1, 20), drop=["split"])[1], out=out)
    new_splits = pd.read_csv(out / "cohort.csv").set_index("subject")["split"].to_dict()
    assert {subject for subject in splits if new_splits.get(subject) != splits[subject]} == {"phantom5n000"}
    assert len(read_cache_mtimes(out)) == 19 * 3


def test_a_job_array_merges_into_what_one_job_gives(dani, table_of, tmp_path):
    _, table = table_of([0, 1, 2, 40, 70])
    dani("prepare", "--aligned", cohort=table, out=tmp_path / "one")
    assert "other jobs" in dani("prepare", "--aligned", cohort=table, out=tmp_path / "two", shard="1/2")
    assert not (tmp_path / "two" / "manifest.json").exists()
    dani("prepare", "--aligned", cohort=table, out=tmp_path / "two", shard="0/2")
    for name in ("manifest.json", "train/slice_000.tfrecord", "test/slice_000.tfrecord"):
        assert (tmp_path / "one" / name).read_bytes() == (tmp_path / "two" / name).read_bytes()


def test_an_outlier_grid_fails_alone_even_if_it_comes_first(dani, table_of, tmp_path):
    rows, table = table_of(range(3), drop=["labels"])
    image = nib.load(table.parent / rows["path"][0])
    nib.save(image.slicer[4:, :], table.parent / rows["path"][0])
    output = dani("prepare", "--aligned", cohort=table, out=tmp_path / "data", status=1)
    assert "not on the grid" in output
    assert "1 failed" in output


def test_pairs_across_field_strengths_are_no_follow_ups(dani, table_of, tmp_path):
    rows, table = table_of([0])
    rows.assign(field_strength=[1.5, 1.5, 3]).to_csv(table, index=False)
    dani("prepare", "--aligned", cohort=table, out=tmp_path / "data")
    (visits,) = PreparedData.open(tmp_path / "data").group_by_subject("train")
    assert list_follow_up_pairs(visits) == [(visits[0], visits[1])]


def test_a_newer_format_is_refused(dani, tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": 99}))
    assert "Upgrade dani" in dani("train", data=tmp_path, out=tmp_path / "run", status=1)


def test_data_tools_never_imports_the_networks():
    code = (
        "import data_tools, importlib, pkgutil, sys\n"
        "for module in pkgutil.walk_packages(data_tools.__path__, 'data_tools.'):\n"
        "    importlib.import_module(module.name)\n"
        "assert 'data_tools.dataset.prepare' in sys.modules and 'dani_tf' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_whole_head_is_not_taken_as_aligned(dani, heads, tmp_path):
    assert "not a stripped brain" in dani("prepare", "--aligned", cohort=heads / "cohort.csv", out=tmp_path, status=1)


def test_labels_count_only_if_all_of_a_subjects_visits_have_them(dani, table_of, tmp_path):
    rows, table = table_of([0, 1])
    rows.assign(labels=rows["labels"].drop(1)).to_csv(table, index=False)
    dani("prepare", "--aligned", cohort=table, out=tmp_path / "data")
    data = PreparedData.open(tmp_path / "data")
    assert ["labels" in record.volumes for record in data.splits["train"]] == [False] * 3 + [True] * 3

    dani("prepare", "--aligned", cohort=table_of([1, 2])[1], out=tmp_path / "data")
    with pytest.raises(DaniError, match="have changed"):
        data.read_slices(data.splits["train"][0])


def test_rows_may_be_deleted_from_the_prepared_table_in_place(dani, table_of, tmp_path):
    rows, table = table_of([0, 1], drop=["labels"])
    image = nib.load(table.parent / rows["path"][0])
    affine = nib.affines.from_matvec(image.affine[:3, :3], [5, 5, 5])
    nib.save(nib.Nifti1Image(image.get_fdata(), affine), table.parent / rows["path"][0])
    out = tmp_path / "data"
    dani("prepare", "--aligned", cohort=table, out=out)
    before = read_cache_mtimes(out)
    edited = pd.read_csv(out / "cohort.csv")[1:].to_csv(index=False, sep=";")
    (out / "cohort.csv").write_text(edited)
    dani("prepare", "--aligned", cohort=out / "cohort.csv", out=out)
    assert len(read_cache_mtimes(out)) == 5
    # The two later visits of the first subject have a new reference visit, and only they are redone.
    assert len(read_cache_mtimes(out).items() & before.items()) == 3
    assert (out / "cohort.csv").read_text() == edited


@pytest.mark.parametrize("rescaled", [False, True])
def test_ringing_around_a_resampled_slice_is_background(slices, rescaled):
    image = nib.load(next((slices / "t1").iterdir()))
    voxels = np.squeeze(image.get_fdata())
    ringing = ndimage.shift(voxels, (0.3, 0.25))
    ringing = (ringing - ringing.min()) / np.ptp(ringing) if rescaled else ringing.clip(0)
    scans = [read_scan(nib.Nifti1Image(v.reshape(image.shape), image.affine)) for v in (voxels, ringing)]
    expected, actual = (
        ReferenceSpace(scan.grid, aligned=True).prepare_scan(scan, None).regional_volumes.to_dict() for scan in scans
    )
    assert actual["intracranial"] == pytest.approx(expected["intracranial"], rel=0.03)
    assert actual["total_brain"] == pytest.approx(expected["total_brain"], rel=0.01)
    assert actual["ventricles"] == pytest.approx(expected["ventricles"], rel=0.05)


def test_another_segmenter_never_reuses_cached_labels(dani, head, tmp_path, monkeypatch):
    (tmp_path / "c.csv").write_text(f"subject,path,age,diagnosis\np,{head},60,CN\n")
    dani("prepare", cohort=tmp_path / "c.csv", out=tmp_path / "data")
    before = read_cache_mtimes(tmp_path / "data")
    monkeypatch.setattr("dani_tf.workflows.prepare.get_segmenter_fingerprint", lambda: "retrained")
    dani("prepare", cohort=tmp_path / "c.csv", out=tmp_path / "data")
    after = read_cache_mtimes(tmp_path / "data")
    assert len(before) == len(after) == 1
    assert before.keys() != after.keys()
