"""The table of commands. A new command needs a workflow module, its name in `dani_tf/__init__.py`, and an entry here.

This module imports only settings classes, so that --help and flag errors load neither NumPy nor TensorFlow.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import dani_tf
from dani_tf.cli import handlers
from dani_tf.cli.arguments import Arguments
from dani_tf.evaluation.settings import AblateSettings, EvaluateSettings
from dani_tf.models.ageing.settings import TrainSettings
from dani_tf.models.dcgan.settings import SampleSettings, SynthesisSettings
from dani_tf.models.denoiser.settings import DenoiseOutputs, DenoiserSettings, DenoiserTest
from dani_tf.morphometry.settings import ChangeSettings
from dani_tf.simulation.settings import AtrophySettings, SimulateSettings
from data_tools.cohort.options import TableOptions
from data_tools.dataset.outcome import Outcome
from data_tools.dataset.settings import JobSettings, PrepareSettings
from data_tools.phantom.settings import PhantomSettings


@dataclass(frozen=True)
class Command:
    """One command of `dani`.

    Attributes:
        summary: Its line in `dani --help`.
        handler: The name of a function of `dani_tf`, which receives the input flags by name and the first of
            `settings_classes` as `settings`. A command whose flags map to a call in another way has a function here.
        required_flags: The fields of `InputFlags` that must be given.
        optional_flags: The fields of `InputFlags` that may be given.
        settings_classes: Dataclasses, each of whose fields is also a flag.
    """

    summary: str
    handler: str | Callable[[Arguments], Outcome | Path]
    required_flags: tuple[str, ...] = ("out",)
    optional_flags: tuple[str, ...] = ()
    settings_classes: tuple[type, ...] = ()

    @property
    def input_flags(self) -> tuple[str, ...]:
        return self.required_flags + self.optional_flags

    def run_handler(self, arguments: Arguments) -> Outcome | Path:
        """Run the command. Its settings are validated before its workflow is imported."""
        if callable(self.handler):
            return self.handler(arguments)
        keywords = {name: getattr(arguments, name) for name in self.input_flags}
        if self.settings_classes:
            keywords["settings"] = arguments.build_settings(self.settings_classes[0])
        return getattr(dani_tf, self.handler)(**keywords)


COMMANDS = {
    "demo": Command("Try it all on made-up heads, in a few minutes.", "demo"),
    "simulate": Command(
        "Show one brain, or a cohort, at other ages.",
        handlers.run_simulate,
        optional_flags=("input", "age", "diagnosis", "sex", "covariates", "cohort", "model"),
        settings_classes=(SimulateSettings, TableOptions),
    ),
    "measure": Command(
        "Segment scans and give regional volumes.",
        handlers.run_measure,
        optional_flags=("input", "age", "sex", "cohort"),
        settings_classes=(JobSettings, TableOptions),
    ),
    "change": Command(
        "Measure what changed between two visits, or in a cohort.",
        handlers.run_change,
        optional_flags=("before", "after", "age", "years", "diagnosis", "cohort"),
        settings_classes=(ChangeSettings, TableOptions),
    ),
    "cohort": Command(
        "Show how a table or download is understood, before the long work.",
        handlers.run_cohort,
        required_flags=("cohort", "out"),
        settings_classes=(TableOptions,),
    ),
    "atrophy": Command(
        "Change some regions of one scan by exact amounts, and write the ground truth.",
        handlers.run_atrophy,
        required_flags=("input", "out"),
        settings_classes=(AtrophySettings,),
    ),
    "prepare": Command(
        "Align, strip, normalise, split and shard a cohort.",
        handlers.run_prepare,
        required_flags=("cohort", "out"),
        settings_classes=(PrepareSettings, TableOptions),
    ),
    "train": Command(
        "Train a model, or resume, and export it.",
        "train",
        required_flags=("data", "out"),
        settings_classes=(TrainSettings,),
    ),
    "evaluate": Command(
        "Score a model, or another tool, on unseen people.",
        handlers.run_evaluate,
        required_flags=("data", "out"),
        optional_flags=("model", "predictions", "list_pairs"),
        settings_classes=(EvaluateSettings,),
    ),
    "ablate": Command(
        "Rerun the paper's Table 1. The preset is paper_small unless given, and lengths are for each training.",
        handlers.run_ablate,
        required_flags=("data", "out"),
        settings_classes=(AblateSettings, TrainSettings),
    ),
    "phantom": Command(
        "Make a longitudinal cohort with known atrophy.", "phantom", settings_classes=(PhantomSettings,)
    ),
    "denoise apply": Command(
        "Remove the noise from a cohort, or from one scan. For one, --out is a NIfTI file.",
        handlers.run_denoise_apply,
        optional_flags=("input", "cohort", "model"),
        settings_classes=(DenoiseOutputs, JobSettings, TableOptions),
    ),
    "denoise train": Command(
        "Train a denoiser on clean scans.",
        handlers.run_denoise_train,
        optional_flags=("data", "cohort"),
        settings_classes=(DenoiserSettings, TableOptions),
    ),
    "denoise evaluate": Command(
        "Score a denoiser beside two classic filters.",
        handlers.run_denoise_evaluate,
        optional_flags=("data", "cohort", "model"),
        settings_classes=(DenoiserTest, TableOptions),
    ),
    "synthesize train": Command(
        "Train a DCGAN on the middle axial slice.",
        "train_synthesizer",
        required_flags=("data", "out"),
        settings_classes=(SynthesisSettings,),
    ),
    "synthesize sample": Command(
        "Draw slices, check that they are new, and make a rating deck.",
        "sample_slices",
        required_flags=("model", "out"),
        optional_flags=("data",),
        settings_classes=(SampleSettings,),
    ),
    "synthesize ratings": Command(
        "Turn the raters' files into histograms and means.",
        "summarise_ratings",
        required_flags=("ratings", "key", "out"),
    ),
}
