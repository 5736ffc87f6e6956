"""The `dani` program: help, flag errors and signal handling."""

import inspect
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from absl.flags import FlagValues
from hypothesis import given
from hypothesis import strategies as st

import dani_tf
from dani_tf.cli import flags
from dani_tf.cli.commands import COMMANDS
from dani_tf.cli.main import _reraise_interrupt
from data_tools.io.files import build_safe_name, write_atomically


def test_help_and_flag_errors_import_no_numerical_library():
    code = (
        "import sys; from dani_tf.cli.main import run_command, COMMANDS\n"
        "assert run_command(['--help']) == 0\n"
        "assert all(run_command([*name.split(), '--help']) == 0 for name in COMMANDS)\n"
        "assert run_command(['train', '--stepz=1']) == 1\n"
        "assert run_command(['train', '--data=a', '--out=b', '--steps=0']) == 1\n"
        "assert not {'tensorflow', 'numpy', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_help_lists_only_the_flags_of_the_command(dani):
    output = dani("simulate", "--help")
    assert "--target_ages" in output
    assert "--max_minutes" not in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["simulat"], "Did you mean simulate?"),
        (["denoise", "aply"], "Did you mean denoise apply?"),
        (["denoise", "train", "--out=x"], "--data"),
        (["train", "--out=x"], "needs --data"),
        (["train", "--data=x", "--out=y", "--preset=big"], "paper_small"),
        (["train", "--data=x", "--out=y", "--steps=1", "--max_minutes=1"], "not both"),
        (["train", "--data=x", "--out=y", "--max_minutes=nan"], "above 0"),
        (["train", "--data=x", "--out=y"], "dani prepare"),
        (["train", "--data=x", "--out=y", "--image_size=128"], "--image_size is for the paper's presets"),
        (["train", "--data=x", "--out=y", "--preset=paper", "--weight_pair=1"], "is for the `fast` preset"),
        (["simulate", "--out=y"], "--input"),
        (["simulate", "--out=y", "--target_ages=70,", "80"], "no spaces"),
        (["prepare", "--cohort=x", "--out=y", "--shard=2/2"], "INDEX/COUNT"),
    ],
)
def test_invalid_arguments_are_reported(dani, arguments, message):
    assert message in dani(*arguments, status=1)


def test_preset_field_requires_from_preset():
    with pytest.raises(dani_tf.DaniError, match="from_preset"):
        dani_tf.TrainSettings(preset="paper", max_minutes=1)


def test_setting_of_another_generator_is_rejected_in_python():
    with pytest.raises(dani_tf.DaniError, match="slice_count is for the paper's presets"):
        dani_tf.TrainSettings(slice_count=8)
    assert dani_tf.TrainSettings(generator="redrawing", slice_count=8).slice_count == 8


@pytest.mark.parametrize(
    "preset",
    sorted((Path(__file__).parents[2] / "configs").glob("*/*.flags")),
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_preset_equals_its_flag_file(preset):
    class_names = {"train": "TrainSettings", "denoise": "DenoiserSettings", "synthesize": "SynthesisSettings"}
    settings_class, flag_values = getattr(dani_tf, class_names[preset.parent.name]), FlagValues()
    flags.define_flags(flag_values, settings_class)
    flags.parse_flags(flag_values, [f"--flagfile={preset}"])
    settings = settings_class.from_preset(preset.stem)
    assert all(
        getattr(settings, name) == value
        for name, value in flags.get_flag_values(flag_values, settings_class).items()
        if name != "preset"
    )


@pytest.mark.slow
def test_python_api_suppresses_tensorflow_log_messages():
    code = "import sys; from dani_tf import *; model = Model.load().saved_model\n"
    code += "print('kept', file=sys.stderr)\n"
    code += "model('travel', age=[60], diagnosis=[0], target_age=[70])"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    assert (
        subprocess.run([sys.executable, "-c", code], env=environment, check=True, capture_output=True).stderr
        == b"kept\n"
    )


def test_documentation_names_every_command_and_function():
    documentation = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    for name in COMMANDS:
        assert f"dani {name}" in documentation
    for name in dani_tf.__all__:
        assert getattr(dani_tf, name), name
        assert f"`{name}" in documentation, name


@given(st.text(), st.text())
def test_safe_name_is_valid_and_unique_for_any_id(first_id, second_id):
    assert Path(build_safe_name(first_id)).name == build_safe_name(first_id)
    assert build_safe_name(first_id)[0].isalnum()
    assert (build_safe_name(first_id).lower() == build_safe_name(second_id).lower()) == (first_id == second_id)


def test_discarded_interrupt_reaches_the_handler_without_os_kill(monkeypatch):
    """On Windows, `os.kill` terminates the process, so no checkpoint would be saved."""
    monkeypatch.delattr("os.kill")
    received = []
    previous_handler = signal.signal(signal.SIGTERM, lambda signal_number, _: received.append(signal_number))
    try:
        _reraise_interrupt(SimpleNamespace(exc_type=KeyboardInterrupt))
        deadline = time.monotonic() + 10
        while not received and time.monotonic() < deadline:
            time.sleep(0.05)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert received == [signal.SIGTERM]


def test_failed_atomic_write_keeps_the_previous_directory(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "old").touch()
    with pytest.raises(RuntimeError), write_atomically(tmp_path / "model") as temporary_directory:
        temporary_directory.mkdir()
        raise RuntimeError
    assert [path.name for path in tmp_path.rglob("*")] == ["model", "old"]


@pytest.mark.parametrize("name", COMMANDS)
def test_command_handler_accepts_its_flags(name):
    command = COMMANDS[name]
    if isinstance(command.handler, str):
        keywords = [*command.input_flags, *(["settings"] if command.settings_classes else [])]
        inspect.signature(getattr(dani_tf, command.handler)).bind(**dict.fromkeys(keywords))
    else:
        assert list(inspect.signature(command.handler).parameters) == ["arguments"]
