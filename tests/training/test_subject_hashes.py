"""`training_people.json` holds salted hashes, and still identifies the training subjects."""

import json

import pytest

from dani_tf import DaniError
from dani_tf.training.subject_hashes import record_training_subjects, require_unseen_subjects
from data_tools.io.files import compute_digest

FILE_NAME = "training_people.json"


@pytest.fixture
def create_run(tmp_path):
    def create_directory(name, subjects, initial_run=None):
        (tmp_path / name).mkdir(exist_ok=True)
        record_training_subjects(tmp_path / name, subjects, initial_run and initial_run / "saved_model")
        return tmp_path / name

    return create_directory


def read_hashes(run):
    return set(json.loads((run / FILE_NAME).read_text())["hashes"])


def test_unrelated_runs_share_no_hash(create_run):
    assert not read_hashes(create_run("first", ["P01"])) & read_hashes(create_run("second", ["P01"]))


def test_a_resume_keeps_the_hashes(create_run):
    assert read_hashes(create_run("run", ["P01"])) == read_hashes(create_run("run", ["P01"]))


@pytest.mark.parametrize("is_salted", [True, False])
def test_training_subjects_are_identified_and_inherited(create_run, is_salted):
    initial_run = create_run("start", ["P01"])
    if not is_salted:
        (initial_run / FILE_NAME).write_text(json.dumps([compute_digest("P01")]))
    run = create_run("run", ["P02"], initial_run)
    assert compute_digest("P01") not in read_hashes(run)
    for directory, expected in ((initial_run, "P01"), (run, "P01, P02")):
        with pytest.raises(DaniError, match=rf"\({expected}\)"):
            require_unseen_subjects(directory / "saved_model", ["P01", "P02", "P03"])
