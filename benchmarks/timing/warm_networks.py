"""One call of each SavedModel, and one training step of each network."""

import os
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import dani_tf
from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.models.dani_net.train import SliceJob
from dani_tf.models.layers.unet import SubpixelUpsampling
from dani_tf.models.segmenter.inference import load_segmenter
from dani_tf.models.segmenter.network import CHANNEL_COUNT
from dani_tf.models.velocity_net.examples import VelocityNetExamples
from dani_tf.models.velocity_net.model import VelocityNetModel
from dani_tf.models.velocity_net.train import build_trainer
from dani_tf.training.loop import TrainingLoop
from dani_tf.training.run import Run
from timing.baselines import time_non_local_means, time_warp
from timing.timer import PROCESSOR_TIME_VARIABLE, measure_warm_seconds, print_comparison

_MATRIX_SIZE = 4000
_PRODUCT_DESCRIPTION = f"a product of two {_MATRIX_SIZE}² matrices"


def time_saved_models(prepared_directory: str, generator_run: str) -> None:
    data = dani_tf.PreparedData.open(prepared_directory)
    scan = data.scan(data.splits["test"][0])
    model = dani_tf.Model.load()
    assert isinstance(model, VelocityNetModel)
    ageing_model = model.saved_model

    def time_forecast(count: int, signature: str = "serving_default", **extra_inputs: object) -> float:
        inputs = {"image": scan.image, "age": 60, "diagnosis": 0, "target_age": 70} | extra_inputs
        return measure_warm_seconds(
            lambda: ageing_model(signature, **{name: [value] * count for name, value in inputs.items()})
        )

    single_seconds = time_forecast(1)
    print_comparison(
        "Ageing SavedModel, one prepared scan", single_seconds, "one cubic SciPy warp", time_warp(scan.image, 3)
    )
    print_comparison("Ageing SavedModel, a batch of four", time_forecast(4), "four calls", 4 * single_seconds)
    print_comparison(
        "Ageing SavedModel, `labelled`",
        time_forecast(1, "labelled", pace=1, labels=scan.labels),
        "`serving_default`",
        single_seconds,
    )

    denoiser = dani_tf.Denoiser.load().saved_model
    for size in (48, 128):
        cube = np.random.default_rng(0).normal(1, 0.05, (size,) * 3).astype(np.float32)
        seconds = measure_warm_seconds(lambda cube=cube: denoiser(image=cube, magnitude=True))
        print_comparison(
            f"Denoiser SavedModel, {size}³ voxels", seconds, "3D non-local means", time_non_local_means(cube)
        )

    synthesizer = dani_tf.Synthesizer.load(generator_run)
    slice_seconds = measure_warm_seconds(lambda: synthesizer.saved_model(latent=synthesizer.latents(1)), 20)
    batch_seconds = measure_warm_seconds(lambda: synthesizer.draw(synthesizer.latents(200)))
    print_comparison(
        "`Synthesizer.draw`, 200 slices", batch_seconds, "its SavedModel on each alone", 200 * slice_seconds
    )


def time_training_steps(prepared_directory: str, denoiser_run: str, generator_run: str) -> None:
    """Time one step of each network. A training run records wall time, so all these rows use it."""
    os.environ[PROCESSOR_TIME_VARIABLE] = ""
    data = dani_tf.PreparedData.open(prepared_directory)
    matrix = tf.random.normal((_MATRIX_SIZE, _MATRIX_SIZE))
    product_seconds = measure_warm_seconds(lambda: matrix @ matrix, 2)
    fast_seconds, flops = _time_fast_step(data)
    job = _build_slice_job(data, "paper_small")
    image = np.zeros((1, 96, 104, 88, 1), np.float32)
    atlas = np.zeros((1, 48, 52, 44, CHANNEL_COUNT), np.float32)
    seconds = {
        "`fast` step, a whole head with follow-ups": fast_seconds,
        "`paper_small` step": job.loop.measure_step_seconds(job.build_pipeline(job.load_examples(24))),
        "Denoiser step": _read_step_seconds(denoiser_run),
        "DCGAN step": _read_step_seconds(generator_run),
        "Segmenter, one look at a head": measure_warm_seconds(lambda: load_segmenter()(image=image, prior=atlas), 2),
    }
    for name, step_seconds in seconds.items():
        print_comparison(name, step_seconds, _PRODUCT_DESCRIPTION, product_seconds)
    print_comparison(
        "`fast` step",
        flops / fast_seconds / 1e9,
        _PRODUCT_DESCRIPTION,
        2 * _MATRIX_SIZE**3 / product_seconds / 1e9,
        "GFLOP/s",
    )
    job = _build_slice_job(data, "paper")
    paper_slice_rate = (
        3
        * job.micro_batch_size
        / job.loop.measure_step_seconds(job.build_pipeline(job.load_examples(47), micro_batch_count=3))
    )
    print_comparison(
        "`fast` step", data.space.grid.shape[0] / fast_seconds, "`paper` step", paper_slice_rate, "slices/s"
    )


def _time_fast_step(data: dani_tf.PreparedData) -> tuple[float, float]:
    """Return a step's seconds and floating-point operations. The backward pass has twice the forward pass's."""
    settings = dani_tf.TrainSettings()
    metadata = ModelMetadata.from_cohort(data, settings)
    examples = VelocityNetExamples(data, metadata)
    trainer = build_trainer(metadata, settings, is_longitudinal=examples.is_longitudinal)
    pipeline = examples.build_pipeline("train", 1, 0)
    loop = TrainingLoop(trainer, tf.distribute.get_strategy())
    seconds = float(np.median([loop.measure_step_seconds(pipeline) for _ in range(3)]))
    return seconds, 3 * _count_forward_flops(trainer.networks["generator"].unet)


def _count_forward_flops(network: keras.Model) -> float:
    """Count the convolutions' operations only, so that the resulting rate is a lower bound."""
    total = 0
    for layer in network.layers:
        if isinstance(layer, keras.layers.Conv3D):
            total += 2 * np.prod(layer.kernel.shape) * np.prod(layer.output.shape[1:4])
        elif isinstance(layer, SubpixelUpsampling):
            total += 2 * np.prod(layer.dense.kernel.shape) * np.prod(layer.input.shape[1:4])
    return float(total)


def _build_slice_job(data: dani_tf.PreparedData, preset: str) -> SliceJob:
    settings = dani_tf.TrainSettings.from_preset(preset)
    run = Run(data.directory, tf.distribute.get_strategy(), settings)
    return SliceJob(run, settings, data, ModelMetadata.from_cohort(data, settings))


def _read_step_seconds(run: str) -> float:
    """Read a run's mean seconds a step. Its timer excludes the first step, which traces the graph."""
    count, seconds = np.load(Path(run, "checkpoints", "state.npz"))["position"]
    return float(seconds / (count - 1))
