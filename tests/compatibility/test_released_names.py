"""A program that follows the user docs of release 0.1.0 keeps working."""

import dataclasses
import inspect
from importlib import import_module

import pytest

import dani_tf
from dani_tf.cli.commands import COMMANDS

# Each function's arguments, in the order and under the names that those docs give.
RELEASED_PARAMETERS = {
    "simulate_scan": "image age diagnosis model history covariates",
    "measure_scan": "image",
    "denoise_scan": "image model",
    "read_cohort": "path options",
    "prepare": "cohort out settings",
    "train": "data out settings",
    "simulate": "scan out age diagnosis model settings covariates",
    "simulate_cohort": "cohort out model settings",
    "measure": "scan out",
    "measure_cohort": "cohort out shard",
    "evaluate": "data out model predictions settings",
    "list_pairs": "data out settings",
    "ablate": "data out training settings",
    "denoise": "scan out model",
    "denoise_cohort": "cohort out model shard",
    "train_denoiser": "source out settings",
    "evaluate_denoiser": "source out model settings",
    "train_synthesizer": "data out settings",
    "sample_slices": "model out data settings",
    "summarise_ratings": "ratings key out",
    "phantom": "out settings",
    "demo": "out",
}
RELEASED_MEMBERS = {
    "DaniError": "",
    "Model": "load",
    "Denoiser": "load",
    "Synthesizer": "load draw latents",
    "PreparedData": "open scan",
    "TableOptions": "",
    "PrepareSettings": "aligned",
    "PhantomSettings": "subjects seed visits form voxel_mm dirty",
    "SimulateSettings": "target_ages years extrapolate what_if history ground_truth bids partial shard",
    "EvaluateSettings": "split min_years",
    "AblateSettings": "split min_years seeds",
    "DenoiserSettings": "from_preset preset max_minutes steps seed snrs width batch_size learning_rate bfloat16",
    "DenoiserTest": "snrs noise max_scans seed",
    "SynthesisSettings": "from_preset max_minutes steps width batch_size learning_rate dropout neighbours refined",
    "SampleSettings": "count seed",
    "TrainSettings": """from_preset preset max_minutes steps seed covariates generator width batch_size micro_batch
        learning_rate pwf sp weight_def weight_reg weight_vox weight_b weight_z weight_pair weight_pair_reg refined
        image_size slice_count slice_step personalisation_steps slices""",
}
RELEASED_COMMANDS = """demo, simulate, measure, prepare, train, evaluate, ablate, phantom, denoise apply, denoise train,
    denoise evaluate, synthesize train, synthesize sample, synthesize ratings"""


@pytest.mark.parametrize("name", RELEASED_PARAMETERS)
def test_function_keeps_its_parameters(name):
    released = RELEASED_PARAMETERS[name].split()
    assert [
        parameter for parameter in inspect.signature(getattr(dani_tf, name)).parameters if parameter in released
    ] == released


@pytest.mark.parametrize("name", RELEASED_MEMBERS)
def test_class_keeps_its_members(name):
    public_class = getattr(dani_tf, name)
    fields = (
        [field.name for field in dataclasses.fields(public_class)] if dataclasses.is_dataclass(public_class) else []
    )
    assert inspect.isclass(public_class)
    assert set(RELEASED_MEMBERS[name].split()) <= {*dir(public_class), *fields}


def test_a_cohort_keeps_its_documented_members(slices):
    cohort = dani_tf.read_cohort(slices / "cohort.csv")
    assert len(cohort.people()["phantom5n000"]) == 3
    assert cohort.left_out == ()


def test_released_commands_exist():
    assert {name.strip() for name in RELEASED_COMMANDS.split(",")} <= COMMANDS.keys()
    assert callable(import_module("dani_tf.cli.main").main)
