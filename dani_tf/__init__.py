"""Simulate how a brain ages. Each public name is imported on first access, so importing the package is fast."""

from importlib import import_module
from typing import Any

from data_tools.runtime.startup import load_tensorflow

_MODULE_BY_NAME = {
    "DaniError": "data_tools.errors",
    "read_cohort": "data_tools.cohort.reader",
    "describe_cohort": "dani_tf.workflows.cohort",
    "TableOptions": "data_tools.cohort.options",
    "phantom": "data_tools.phantom.cohort",
    "PhantomSettings": "data_tools.phantom.settings",
    "prepare": "dani_tf.workflows.prepare",
    "PrepareSettings": "data_tools.dataset.settings",
    "PreparedData": "data_tools.dataset.manifest",
    "train": "dani_tf.workflows.ageing_training",
    "TrainSettings": "dani_tf.models.ageing.settings",
    "Model": "dani_tf.models.loader",
    "simulate": "dani_tf.workflows.simulate",
    "simulate_cohort": "dani_tf.workflows.simulate",
    "simulate_scan": "dani_tf.simulation.subject",
    "SimulateSettings": "dani_tf.simulation.settings",
    "atrophy": "dani_tf.workflows.atrophy",
    "atrophy_scan": "dani_tf.simulation.atrophy",
    "AtrophySettings": "dani_tf.simulation.settings",
    "measure": "dani_tf.workflows.measure",
    "measure_cohort": "dani_tf.workflows.measure",
    "measure_scan": "dani_tf.analysis.measurement",
    "change_pair": "dani_tf.workflows.change",
    "change_cohort": "dani_tf.workflows.change",
    "change_scans": "dani_tf.analysis.change",
    "ChangeSettings": "dani_tf.morphometry.settings",
    "evaluate": "dani_tf.workflows.evaluate",
    "list_pairs": "dani_tf.workflows.evaluate",
    "EvaluateSettings": "dani_tf.evaluation.settings",
    "ablate": "dani_tf.workflows.ablate",
    "AblateSettings": "dani_tf.evaluation.settings",
    "denoise": "dani_tf.workflows.denoise",
    "denoise_cohort": "dani_tf.workflows.denoise",
    "denoise_scan": "dani_tf.models.denoiser.model",
    "Denoiser": "dani_tf.models.denoiser.model",
    "train_denoiser": "dani_tf.models.denoiser.train",
    "DenoiserSettings": "dani_tf.models.denoiser.settings",
    "evaluate_denoiser": "dani_tf.workflows.denoise_evaluate",
    "DenoiserTest": "dani_tf.models.denoiser.settings",
    "train_synthesizer": "dani_tf.models.dcgan.train",
    "SynthesisSettings": "dani_tf.models.dcgan.settings",
    "Synthesizer": "dani_tf.models.dcgan.model",
    "sample_slices": "dani_tf.workflows.synthesize_sample",
    "SampleSettings": "dani_tf.models.dcgan.settings",
    "summarise_ratings": "dani_tf.workflows.synthesize_ratings",
    "demo": "dani_tf.workflows.demo",
}
# The modules of these names import TensorFlow, which `load_tensorflow` must configure first.
_TENSORFLOW_NAMES = ("train_denoiser", "train_synthesizer")
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _TENSORFLOW_NAMES:
        load_tensorflow()
    return getattr(import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    """Include the names that are not yet imported, for `help` and tab completion."""
    return sorted({*globals(), *_MODULE_BY_NAME})
