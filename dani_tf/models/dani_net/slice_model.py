"""One slice model: its networks and losses, its signature, and its files."""

import json
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from dani_tf.models.ageing.graph_checks import check_request
from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.models.ageing.settings import DaniNetSettings
from dani_tf.models.ageing.trainer import AgeingTrainer, Loss
from dani_tf.models.dani_net import losses
from dani_tf.models.dani_net.age_bins import BIN_COUNT, AgeBins
from dani_tf.models.dani_net.network import LATENT_SIZE, ConditionalAutoencoder
from dani_tf.models.dani_net.regions import RegionTable
from dani_tf.models.layers.discriminators import ImageDiscriminator, LatentDiscriminator
from dani_tf.training.export import Signature, restore_weights
from dani_tf.training.saved_model import METADATA_PATH
from data_tools.cohort.cohort import DIAGNOSES

REGION_TABLE_PATH = METADATA_PATH.with_name("regions.npz")
# Eq. 5 and 8 differ only in their regressors and weights, which are in the batch.
ORIGINAL_LOSSES: dict[str, Loss] = {
    "def": lambda t: losses.compute_deformation_loss(t["image"], t["series"], t["blend_weights"]),
    "vox": lambda t: losses.compute_sign_voxel_loss(t["series"], t["bin"]),
    "reg": lambda t: losses.compute_regional_loss(
        t["series"], t["bin"], t["regions"], t["ratios"], t["region_weights"]
    ),
}
REFINED_LOSSES: dict[str, Loss] = ORIGINAL_LOSSES | {
    "def": lambda t: losses.compute_fuzzy_deformation_loss(t["image"], t["series"], t["membership"]),
    "vox": lambda t: losses.compute_min_max_voxel_loss(t["image"], t["series"], t["bin"]),
}


def build_trainer(
    settings: DaniNetSettings,
    *,
    trained_networks: Sequence[str] = ("generator", "z", "b"),
    penalise_collapse: bool = True,
) -> AgeingTrainer:
    """E, G, D_z and D_b, with an optimiser for each of `trained_networks`.

    `penalise_collapse` adds `compute_collapse_penalty`, which does not apply to the one subject of a personalisation.
    """
    size = settings.image_size
    width = settings.width
    generator = ConditionalAutoencoder(size=size, width=width, bin_count=BIN_COUNT)
    discriminators: dict[str, keras.Layer] = {}
    if settings.weight_z:
        discriminators["z"] = LatentDiscriminator(LATENT_SIZE)
    if settings.weight_b:
        discriminators["b"] = ImageDiscriminator(
            (size, size), BIN_COUNT + len(DIAGNOSES), width=max(width // 4, 4), hidden_units=16 * width, batch_norm=True
        )
    names = [name for name in ("generator", *discriminators) if name in trained_networks]
    return AgeingTrainer(
        generator,
        REFINED_LOSSES if settings.refined else ORIGINAL_LOSSES,
        discriminators,
        {name: keras.optimizers.Adam(settings.learning_rate, beta_1=0.5) for name in names},
        micro_batch_size=settings.micro_batch_shape[1],
        penalty=(lambda t: losses.compute_collapse_penalty(t["preactivation"])) if penalise_collapse else None,
    )


def build_signatures(metadata: ModelMetadata, bins: AgeBins, trainer: AgeingTrainer) -> dict[str, Signature]:
    """`serving_default` ages slices (batch, row, column), by linear interpolation between the age bins."""
    generator = trainer.networks["generator"]
    centres = np.asarray(bins.centres, np.float32)

    def age_slices(image: tf.Tensor, diagnosis: tf.Tensor, target_age: tf.Tensor) -> dict[str, tf.Tensor]:
        check_request(metadata, diagnosis, target_age)
        fractions = tf.clip_by_value((target_age[:, None] - centres[:-1]) / np.diff(centres), 0, 1)
        bin_coordinate = tf.reduce_sum(fractions, axis=1)
        weights = tf.nn.relu(1 - tf.abs(bin_coordinate[:, None] - np.arange(BIN_COUNT, dtype=np.float32)))
        series = generator.decode_series(generator.encode_images(image), diagnosis)
        return {"aged": tf.reduce_sum(series * weights[:, :, None, None], axis=1)}

    inputs = {
        "image": tf.TensorSpec((None, generator.size, generator.size)),
        "diagnosis": tf.TensorSpec([None], tf.int32),
        "target_age": tf.TensorSpec([None]),
    }
    return {"serving_default": (age_slices, inputs)}


def read_exported_steps(directory: Path) -> int:
    """The number of training steps of the slice model in `directory`, or 0 if there is none."""
    return int(json.loads((directory / METADATA_PATH).read_bytes())["steps"]) if directory.exists() else 0


def load_slice_model(directory: Path, trainer: AgeingTrainer) -> RegionTable:
    """Restore all networks of an exported slice model into `trainer`, reset its optimisers, and read its table."""
    restore_weights(directory, trainer.network_weights)
    trainer.reset_optimizers()
    return RegionTable.read_npz(directory / REGION_TABLE_PATH)
