"""Training examples for one slice model."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from scipy import stats

from dani_tf.models.dani_net.age_bins import AgeBins
from dani_tf.models.dani_net.network import LATENT_SIZE
from dani_tf.models.dani_net.regions import RegionTable, cluster_pixels, convert_labels_to_regions, fit_region_table
from dani_tf.models.dani_net.slice_stack import SliceStack
from dani_tf.training.input_pipeline import Batch, GraphPipeline
from data_tools.anatomy.atlas import sample_atlas_labels
from data_tools.anatomy.regional_volumes import COHORT_LABELS
from data_tools.cohort.cohort import DIAGNOSES
from data_tools.dataset.manifest import PreparedData
from data_tools.imaging.grid import Grid
from data_tools.imaging.image import Image
from data_tools.imaging.resampling import resample_image
from data_tools.preprocessing.intensity import QUANTISATION_SCALE

# The regions are defined on the first visits of at most this many subjects.
_REGION_SUBJECT_COUNT = 50


def create_batch_builder(
    images: np.ndarray, ages: Sequence[float], diagnoses: Sequence[str], bins: AgeBins, table: RegionTable
) -> Callable[[tf.Tensor, tf.Tensor], Batch]:
    """The `build_batch` of a `GraphPipeline` over `images` (scan, row, column). Its samples become those of the prior.

    The batch includes the regressors, so the step calls no Python and one trace serves every slice.
    """
    with tf.device("CPU"):
        scans = {
            "image": tf.constant(images),
            "diagnosis": tf.constant([DIAGNOSES.index(diagnosis) for diagnosis in diagnoses]),
            "bin": tf.constant([bins.find_index(age) for age in ages]),
            "blend_weights": tf.constant(np.array([bins.compute_blend_weights(age) for age in ages])),
            "membership": tf.constant(np.array([bins.compute_membership(age) for age in ages])),
        }
        ratios = tf.constant(table.ratios)
        constants = {"regions": tf.constant(table.regions, tf.int8), "region_weights": tf.constant(table.weights)}

    def build_batch(indices: tf.Tensor, uniform: tf.Tensor) -> Batch:
        batch = {name: tf.gather(values, indices) for name, values in scans.items()}
        batch["ratios"] = tf.gather_nd(ratios, tf.stack([batch["diagnosis"], batch["bin"]], axis=1))
        batch["prior"] = 2 * uniform - 1
        return batch | {name: tf.gather(values[None], tf.zeros_like(indices)) for name, values in constants.items()}

    return build_batch


class SliceExamples:
    """Reads only the shards of slice model `model_index`, and holds them in memory as network inputs."""

    def __init__(
        self, data: PreparedData, stack: SliceStack, model_index: int, bins: AgeBins, *, refined: bool
    ) -> None:
        self.data = data
        self.stack = stack
        self.slice_index = stack.indices[model_index]
        self.bins = bins
        self.images = {split: self._read_images(split) for split in ("train", "validation") if data.splits[split]}
        regions = self._define_regions(model_index, refined=refined)
        self.table = fit_region_table(
            regions, data.group_by_subject("train"), self.images["train"], bins, refined=refined
        )

    def build_pipeline(
        self, split: str, batch_size: int, seed: int, *, micro_batch_size: int | None = None
    ) -> GraphPipeline:
        records = [record for visits in self.data.group_by_subject(split) for record in visits]
        images = self.images[split][[record.index for record in records]]
        ages = [record.age for record in records]
        diagnoses = [record.diagnosis for record in records]
        build_batch = create_batch_builder(images, ages, diagnoses, self.bins, self.table)
        return GraphPipeline(len(records), batch_size, seed, build_batch, LATENT_SIZE, micro_batch_size)

    def _read_images(self, split: str) -> np.ndarray:
        quantised = self.data.open_shards(split, [self.slice_index]).read_images()
        statistics = np.array([(record.mean, record.sd) for record in self.data.splits[split]], np.float32)
        mean, sd = statistics.T[:, :, None, None]
        return self.stack.convert_to_network_input(quantised[:, 0] / np.float32(QUANTISATION_SCALE), mean, sd)

    def _define_regions(self, model_index: int, *, refined: bool) -> np.ndarray:
        """If `refined`, the atlas's regions, or for aligned data the mode of the cohort's labels. Else clusters."""
        records = [visits[0] for visits in self.data.group_by_subject("train")[:_REGION_SUBJECT_COUNT]]
        prepared_grid = self.stack.prepared_grid
        grid = _crop_to_slice(self.stack.build_grid(prepared_grid), model_index)
        if refined and not self.data.space.aligned:
            return convert_labels_to_regions(sample_atlas_labels(grid)[0])
        if refined and all(COHORT_LABELS in record.volumes for record in records):
            mode = stats.mode([self.data.read_slices(record, [self.slice_index])[1] for record in records], axis=0).mode
            labels = Image(mode.astype(np.uint8), _crop_to_slice(prepared_grid, self.slice_index))
            return convert_labels_to_regions(resample_image(labels, grid, order=0).voxels[0])
        return cluster_pixels(self.images["train"][[record.index for record in records]])


def _crop_to_slice(grid: Grid, index: int) -> Grid:
    return grid.crop_to_box((slice(index, index + 1), *(slice(0, length) for length in grid.shape[1:])))
