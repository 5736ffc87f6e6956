"""DANI-Net's forecasts: personalise each slice model, synthesise its slice at every age bin, and stack the slices."""

import json
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import tensorflow as tf
from scipy import ndimage

from dani_tf.models.ageing.forecast import Forecast, SubjectPredictor
from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.models.ageing.settings import TrainSettings
from dani_tf.models.ageing.trainer import AgeingTrainer, compute_loss_weights
from dani_tf.models.dani_net.age_bins import BIN_COUNT, AgeBins
from dani_tf.models.dani_net.examples import create_batch_builder
from dani_tf.models.dani_net.network import LATENT_SIZE
from dani_tf.models.dani_net.slice_model import build_trainer, load_slice_model
from dani_tf.models.dani_net.slice_stack import SliceStack
from dani_tf.models.segmenter.inference import HEAD_MODELS
from dani_tf.progression.model import Subject
from dani_tf.progression.scenario import MAIN_SCENARIO, Scenario
from data_tools.cohort.cohort import DIAGNOSES
from data_tools.imaging.grid import transform_points
from data_tools.preprocessing.normalisation import PreparedScan
from data_tools.runtime.parallel import create_progress_bar

# The paper's spatial consistency blends the neighbouring models under a Gaussian. Both values are in slices.
SPATIAL_CONSISTENCY_RADIUS = 2
SPATIAL_CONSISTENCY_SIGMA = 1.5
# All subjects share the one trainer that `_build_trainer_functions` caches.
_TRAINER_LOCK = threading.Lock()


def compute_spatial_consistency_weights(has_model: np.ndarray) -> np.ndarray:
    """Compute the Gaussian weights (slice, model), normalised over the neighbours for which `has_model` is true."""
    distances = np.abs(np.subtract.outer(*[np.arange(len(has_model))] * 2))
    weights = np.exp(-(distances**2) / (2 * SPATIAL_CONSISTENCY_SIGMA**2))
    weights *= (distances <= SPATIAL_CONSISTENCY_RADIUS) * has_model
    return np.asarray(weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-9), np.float32)


@lru_cache(maxsize=1)
def _build_trainer_functions(settings_json: str) -> tuple[AgeingTrainer, Callable, Callable]:
    """Build a trainer, and the graph functions that fine-tune its generator and that generate a series."""
    settings = TrainSettings.from_json(json.loads(settings_json))
    trainer = build_trainer(settings, trained_networks=("generator",), penalise_collapse=False)
    trainer.set_loss_weights(compute_loss_weights(settings, trainer.loss_names, 1))
    generator = trainer.networks["generator"]

    def fine_tune_generator(batch: dict[str, tf.Tensor]) -> None:
        def run_step(step: tf.Tensor) -> list[tf.Tensor]:
            prior = tf.random.stateless_uniform((1, LATENT_SIZE), [0, step], -1, 1)
            trainer.train_step(batch | {"prior": prior})
            return [step + 1]

        tf.while_loop(lambda step: step < settings.personalisation_steps, run_step, [0], parallel_iterations=1)

    def generate_series(images: tf.Tensor, diagnosis: tf.Tensor) -> tf.Tensor:
        return generator.decode_series(generator.encode_images(images), diagnosis)

    signature = [tf.TensorSpec((None, generator.size, generator.size)), tf.TensorSpec([None], tf.int32)]
    return (
        trainer,
        tf.function(fine_tune_generator, autograph=False),
        tf.function(generate_series, signature, autograph=False),
    )


def personalise_slice_models(
    directory: Path, metadata: ModelMetadata, prepared: PreparedScan, subject: Subject
) -> DaniNetPredictor:
    """Fine-tune each slice model in `directory` on the scan. Each is reloaded, so no state passes between subjects."""
    stack = SliceStack.from_metadata(metadata)
    bins = AgeBins.from_json(metadata.age_bins)
    images = stack.convert_to_network_input(prepared.image[stack.indices], *prepared.brain_statistics)
    has_model = np.array([stack.get_model_directory(directory, index).exists() for index in range(len(images))])
    weights = compute_spatial_consistency_weights(has_model)
    unblended = np.repeat(images[:, None], BIN_COUNT, axis=1)
    blended = np.where(has_model[:, None, None, None], 0, unblended)
    with _TRAINER_LOCK, create_progress_bar("personalise", int(has_model.sum())) as progress_bar:
        trainer, fine_tune_generator, generate_series = _build_trainer_functions(json.dumps(metadata.settings))
        for index in np.flatnonzero(has_model).tolist():
            region_table = load_slice_model(stack.get_model_directory(directory, index), trainer)
            build_batch = create_batch_builder(
                images[index, None], [subject.age], [subject.diagnosis], bins, region_table
            )
            fine_tune_generator(build_batch(tf.zeros(1, tf.int32), tf.zeros((1, LATENT_SIZE))))
            neighbours = np.flatnonzero(weights[:, index] * has_model)
            diagnosis = np.full(len(neighbours), DIAGNOSES.index(subject.diagnosis), np.int32)
            series = generate_series(images[neighbours], diagnosis).numpy()
            unblended[index] = series[neighbours == index][0]
            blended[neighbours] += weights[neighbours, index, None, None, None] * series
            progress_bar.update()
    return DaniNetPredictor(metadata, prepared, {False: unblended, True: blended}, has_model, metadata.settings["sp"])


@dataclass(frozen=True, eq=False)
class DaniNetPredictor(SubjectPredictor):
    """A scan's personalised series. It ignores scenarios, covariates and history.

    Attributes:
        series: (slice, age bin, row, column), by whether spatial consistency is applied.
        has_model: (slice,), whether the slice has an exported model. The others keep the input.
        spatial_consistency: The key of `series` that forecasts use.
    """

    metadata: ModelMetadata
    prepared: PreparedScan
    series: dict[bool, np.ndarray]
    has_model: np.ndarray
    spatial_consistency: bool

    def select_spatial_consistency(self, enabled: bool) -> Self:
        return replace(self, spatial_consistency=enabled)

    def predict_forecast(self, target_age: float, scenario: Scenario = MAIN_SCENARIO) -> Forecast:
        """Resample the synthesised slices to the scan's grid and units, and segment the result for its volumes."""
        prepared = self.prepared
        scan = prepared.scan
        space = self.metadata.space
        stack = SliceStack.from_metadata(self.metadata)
        mask = prepared.labels > 0
        bin_weights = AgeBins.from_json(self.metadata.age_bins).compute_blend_weights(target_age)
        slices = np.tensordot(bin_weights, self.series[self.spatial_consistency], (0, 1))
        voxels = np.array(np.nonzero(mask))
        coordinates = transform_points(
            scan.grid.get_transform_to(stack.build_grid(prepared.normalisation.grid)), voxels
        )
        values = ndimage.map_coordinates(slices, coordinates, order=3, mode="nearest")
        values = stack.from_network_output(values, *prepared.brain_statistics)
        values *= prepared.normalisation.evaluate_bias_field(scan.grid, voxels)
        is_modelled = np.pad(self.has_model, 1).take(np.rint(coordinates[0]).astype(int) + 1, mode="clip")
        intensity_change = np.asarray(is_modelled * (values - scan.signal[mask]), np.float32)
        forecast = Forecast(scan, mask, intensity_change, target_age, scenario, {})
        forecast_scan = scan.replace_voxels(forecast.add_intensity_change(scan.signal))
        volumes = space.segment_scan(forecast_scan, prepared.normalisation.grid, HEAD_MODELS).regional_volumes
        volumes = volumes.invalidate_regions(prepared.regional_volumes.invalid_regions)
        return replace(forecast, volumes=volumes.to_dict(space.regions))
