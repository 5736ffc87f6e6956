"""For every command, a file that the user added to `--out` or edited there survives a rerun and a failed run."""

import errno
import itertools
import random
from functools import partial
from pathlib import Path

import pytest

import dani_tf
from dani_tf.cli.commands import COMMANDS
from dani_tf.workflows import demo
from data_tools.io import files

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_2"
TINY_TRAINING = {"batch_size": 2, "require_learning": False}
TINY_SLICEWISE = {"preset": "paper_small", "width": 2, "image_size": 32, "slice_count": 2, "require_learning": False}
# Some are the names of outputs, or look like the names in the cache of `prepare`.
USER_FILE_NAMES = ("notes.txt", ".hidden", "0123456789abcdef.npz", "p-01234567.json", "report.html", "volumes.csv")
# For each command, its flags in run number `index`. Each run asks for other outputs than the one before.
FLAGS_BY_COMMAND = {
    "cohort": lambda get_fixture, index: {"cohort": get_fixture("slice_tables")[index]},
    "prepare": lambda get_fixture, index: {"cohort": get_fixture("slice_tables")[index], "aligned": True},
    "change": lambda get_fixture, index: {"cohort": get_fixture("slice_tables")[index], "aligned": True},
    "simulate": lambda get_fixture, index: {
        "cohort": get_fixture("slice_tables")[index],
        "model": FIXTURES / "ageing",
        "years": index + 1,
        "extrapolate": True,
        "bids": True,
    },
    "denoise apply": lambda get_fixture, index: {
        "cohort": get_fixture("slice_tables")[index],
        "model": FIXTURES / "denoiser",
        "residual": index != 1,
    },
    "phantom": lambda get_fixture, index: {"subjects": 2, "visits": 2 + index, "form": "slice"},
    "evaluate": lambda get_fixture, index: {
        "data": FIXTURES / "data",
        "model": FIXTURES / "ageing",
        "min_years": 1 - index / 10,
    },
    "denoise evaluate": lambda get_fixture, index: {
        "data": FIXTURES / "data",
        "model": FIXTURES / "denoiser",
        "snrs": 10,
        "seed": index,
    },
    "synthesize sample": lambda get_fixture, index: {
        "model": FIXTURES / "synthesis",
        "data": FIXTURES / "data",
        "count": 4 - index,
        "seed": index,
    },
    "synthesize ratings": lambda get_fixture, index: write_ratings(get_fixture("tmp_path"), score=index + 1),
    "measure": lambda get_fixture, index: {"input": get_fixture("head"), "age": 60 + index},
    "atrophy": lambda get_fixture, index: {"input": get_fixture("head"), "change": f"hippocampus={-1 - index}"},
    "train": lambda get_fixture, index: {"data": FIXTURES / "data", "steps": 2 + index, "width": 2, **TINY_TRAINING},
    "denoise train": lambda get_fixture, index: {
        "data": FIXTURES / "data",
        "steps": 2 + index,
        "width": 4,
        **TINY_TRAINING,
    },
    "synthesize train": lambda get_fixture, index: {
        "data": FIXTURES / "data",
        "steps": 2 + index,
        "width": 1,
        **TINY_TRAINING,
    },
    "ablate": lambda get_fixture, index: {
        "data": get_fixture("slab_data"),
        "steps": 2,
        "personalisation_steps": 1,
        **TINY_SLICEWISE,
    },
    "demo": lambda get_fixture, index: get_fixture("short_demo"),
}
SLOW_COMMANDS = {
    "simulate",
    "denoise apply",
    "measure",
    "atrophy",
    "train",
    "denoise train",
    "synthesize train",
    "ablate",
    "demo",
    "denoise evaluate",
}


@pytest.fixture(scope="module")
def slice_tables(tmp_path_factory):
    """Three tables of two subjects with two visits. Each shares one subject with the next."""
    settings = dani_tf.PhantomSettings(subjects=4, visits=2, form="slice")
    table = dani_tf.phantom(tmp_path_factory.mktemp("slices"), settings)
    header, *rows = table.read_text().splitlines()
    tables = [table.with_stem(f"table_{index}") for index in range(3)]
    for index, path in enumerate(tables):
        path.write_text("\n".join([header, *rows[2 * index : 2 * index + 4]]))
    return tables


@pytest.fixture
def short_demo(monkeypatch):
    monkeypatch.setattr(demo.demo, "__kwdefaults__", {"subjects": 4, "steps": 2})
    monkeypatch.setattr(demo, "TrainSettings", partial(dani_tf.TrainSettings, width=2, **TINY_TRAINING))
    return {}


def write_ratings(directory, score):
    (directory / "key.csv").write_text("slice,kind\na,real\nb,synthetic\n")
    (directory / "ratings.csv").write_text(f"slice,rating\na,{score}\nb,3\n")
    return {"key": directory / "key.csv", "ratings": directory / "ratings.csv"}


def list_visible(directory):
    paths = sorted(directory.rglob("*"))
    return [path for path in paths if not any(part.startswith(".") for part in path.relative_to(directory).parts)]


def modify_directory(output_directory, rng, protected=()):
    """Edit most files whose content is not in `protected`, and add some to each directory. Return the new contents."""
    contents = []
    for path in filter(Path.is_file, list_visible(output_directory)):
        # A later step could not read an edited SavedModel graph, or the edited phantom scans of `demo`.
        is_editable = path.suffix != ".pb" and not path.is_relative_to(output_directory / "phantom")
        if is_editable and path.read_bytes() not in protected and rng.random() < 0.7:
            # Trailing line breaks leave CSV, JSON and zip files readable, so the command does not refuse them.
            contents.append(path.read_bytes() + "".join(rng.choices(["\n", "\r\n"], k=32)).encode())
            path.write_bytes(contents[-1])
    (output_directory / "earlier").mkdir(exist_ok=True)
    for directory in [output_directory, *filter(Path.is_dir, list_visible(output_directory))]:
        for name in rng.sample(USER_FILE_NAMES, 3):
            if not (directory / name).exists():
                contents.append(rng.randbytes(16))
                (directory / name).write_bytes(contents[-1])
    return set(contents)


def count_lost_files(output_directory, expected_contents):
    return len(expected_contents - {path.read_bytes() for path in output_directory.rglob("*") if path.is_file()})


def test_every_command_has_a_case():
    assert FLAGS_BY_COMMAND.keys() == COMMANDS.keys()


@pytest.mark.parametrize(
    "command",
    [pytest.param(name, marks=[pytest.mark.slow] if name in SLOW_COMMANDS else []) for name in FLAGS_BY_COMMAND],
)
def test_user_files_survive_a_rerun_and_a_failed_run(dani, request, monkeypatch, tmp_path, command):
    rng = random.Random(command)
    output_directory = tmp_path / "out"
    replace = files._replace_path

    def run_command(index, failing_write=None):
        """Run the command, with a full disk from write number `failing_write`. Return the number of writes."""
        flags = FLAGS_BY_COMMAND[command](request.getfixturevalue, index)
        write_counter = itertools.count()

        def replace_until_disk_full(source, path):
            write_index = next(write_counter)
            if failing_write is not None and write_index >= failing_write:
                raise OSError(errno.ENOSPC, "No space left on device")
            replace(source, path)

        with monkeypatch.context() as patch:
            patch.setattr(files, "_replace_path", replace_until_disk_full)
            dani(command, out=output_directory, status=int(failing_write is not None), **flags)
        return next(write_counter)

    run_command(0)
    expected_contents = modify_directory(output_directory, rng)
    write_count = run_command(1)
    assert count_lost_files(output_directory, expected_contents) == 0

    expected_contents |= modify_directory(output_directory, rng, protected=expected_contents)
    run_command(2, failing_write=rng.randrange(write_count * 2 // 3))
    assert count_lost_files(output_directory, expected_contents) == 0
    run_command(2)
    assert count_lost_files(output_directory, expected_contents) == 0
