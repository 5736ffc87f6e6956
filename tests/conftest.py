"""Small phantoms and models, built once and shared by all test processes."""

import os
import shutil
from pathlib import Path

import filelock
import hypothesis
import pandas as pd
import pytest
from browser import browser, open_page  # noqa: F401 (fixtures)

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# As on the command line. The test processes inherit it, and idle BLAS threads would busy-wait on each other's core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import dani_tf
from dani_tf.cli.main import run_command

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(name, build)` calls `build(directory)` in the first process that asks, and returns the directory.

    If DANI_TEST_CACHE names a directory, the results are kept there for later runs.
    """
    root = tmp_path_factory.getbasetemp()
    root = Path(os.environ.get("DANI_TEST_CACHE") or (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root))

    def get_directory(name, build):
        with filelock.FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                build(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return get_directory


@pytest.fixture
def dani(capsys):
    """Run a command in this process. Returns all that it printed, once its exit status is as expected."""

    def run(command, *arguments, status=0, **flags):
        capsys.readouterr()
        exit_status = run_command(
            [*command.split(), *arguments, *(f"--{name}={value}" for name, value in flags.items())]
        )
        printed = "".join(capsys.readouterr())
        assert exit_status == status, printed
        return printed

    return run


@pytest.fixture(scope="session")
def heads(once):
    """Four raw phantom heads with two visits each. The last subject is in the test split."""
    return once("heads", lambda directory: dani_tf.phantom(directory, dani_tf.PhantomSettings(subjects=4, visits=2)))


@pytest.fixture(scope="session")
def head(heads):
    return heads / "t1" / "phantom0n003_1.nii.gz"


@pytest.fixture(scope="session")
def head_data(once, heads):
    return once("head_data", lambda directory: dani_tf.prepare(dani_tf.read_cohort(heads / "cohort.csv"), directory))


@pytest.fixture(scope="session")
def slices(once):
    """Phantom slices of 75 subjects with three visits: 39 train, 24 validate and 12 are tested."""

    def build(directory):
        table = dani_tf.phantom(directory, dani_tf.PhantomSettings(subjects=75, form="slice", seed=5))
        rows = pd.read_csv(table)
        subject_numbers = rows["subject"].str[-3:].astype(int)
        rows["split"] = pd.cut(subject_numbers, [-1, 38, 62, 99], labels=["train", "validation", "test"])
        rows.to_csv(table, index=False)

    return once("slices", build)


@pytest.fixture(scope="session")
def slice_data(once, slices):
    aligned = dani_tf.PrepareSettings(aligned=True)
    return once(
        "slice_data", lambda directory: dani_tf.prepare(dani_tf.read_cohort(slices / "cohort.csv"), directory, aligned)
    )


@pytest.fixture(scope="session")
def slice_run(once, slice_data):
    settings = dani_tf.TrainSettings(steps=150, batch_size=4, covariates=("apoe4", "sex"))
    return once("slice_run", lambda directory: dani_tf.train(slice_data, directory, settings))


@pytest.fixture(scope="session")
def gan_run(once, slice_data):
    settings = dani_tf.SynthesisSettings(steps=10, width=2, batch_size=4, require_learning=False)
    return once("gan_run", lambda directory: dani_tf.train_synthesizer(slice_data, directory, settings))


@pytest.fixture(scope="session")
def samples(once, gan_run):
    return once(
        "samples", lambda directory: dani_tf.sample_slices(gan_run, directory, settings=dani_tf.SampleSettings(count=6))
    )


@pytest.fixture(scope="session")
def slab_data(once):
    """Ten tiny stripped volumes, prepared as aligned."""

    def build(directory):
        settings = dani_tf.PhantomSettings(subjects=10, visits=2, form="brain", voxel_mm=5)
        table = dani_tf.phantom(directory.with_name("slabs"), settings)
        dani_tf.prepare(dani_tf.read_cohort(table), directory, dani_tf.PrepareSettings(aligned=True))

    return once("slab_data", build)


@pytest.fixture
def table_of(slices, tmp_path):
    """`table_of(numbers)` copies those subjects of `slices`, and returns their rows and the path of their table."""

    def build(numbers, drop=()):
        rows = pd.read_csv(slices / "cohort.csv")
        rows = rows[rows["subject"].str[-3:].astype(int).isin(numbers)].reset_index(drop=True)
        for file in (*rows["path"], *rows["labels"]):
            (tmp_path / "in" / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(slices / file, tmp_path / "in" / file)
        rows = rows.drop(columns=list(drop))
        rows.to_csv(tmp_path / "in" / "cohort.csv", index=False)
        return rows, tmp_path / "in" / "cohort.csv"

    return build


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("DANI_TEST_DATA"):
        pytest.skip("DANI_TEST_DATA does not name a directory of real scans")
    return Path(os.environ["DANI_TEST_DATA"]).resolve()
