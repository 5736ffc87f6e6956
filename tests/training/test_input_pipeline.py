"""The order and the sharding of batches, micro-batches, and corrupt input files."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from training.helpers import SMALL_DATA

from dani_tf import DaniError, PreparedData, TrainSettings
from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.models.dani_net.age_bins import AgeBins
from dani_tf.models.dani_net.examples import SliceExamples
from dani_tf.models.dani_net.slice_stack import SliceStack
from dani_tf.models.velocity_net.examples import VelocityNetExamples
from dani_tf.training.input_pipeline import SAMPLE_WEIGHT, GraphPipeline, NumpyPipeline
from dani_tf.training.trainer import average_micro_batches
from data_tools.dataset import tfrecords

NUMPY_PIPELINE = NumpyPipeline(8, 4, 0, lambda item, rng: {"item": item, "sample": rng.random()})
GRAPH_PIPELINE = GraphPipeline(8, 4, 0, lambda items, uniform: {"item": items, "sample": uniform[:, 0]}, 1)


@pytest.mark.parametrize("pipeline", [NUMPY_PIPELINE, GRAPH_PIPELINE])
def test_workers_read_disjoint_parts_of_the_same_batches_from_any_step(pipeline):
    def read_batches(first_step, context=None):
        batches = pipeline.build_dataset(first_step, context).take(4).as_numpy_iterator()
        return np.array([[batch["item"], batch["sample"]] for batch in batches])

    expected = read_batches(0)
    shards = [read_batches(0, tf.distribute.InputContext(2, worker, 2)) for worker in (0, 1)]
    np.testing.assert_array_equal(np.concatenate(shards, axis=2), expected)
    np.testing.assert_array_equal(read_batches(3)[0], expected[3])
    first_epoch, second_epoch = expected[:, 0].reshape(2, 8)
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(8))
    assert list(first_epoch) != list(second_epoch)
    assert len(set(expected[:, 1].ravel())) == 16


def test_published_batch_has_the_same_micro_batches_on_four_replicas_as_on_one():
    count, size = TrainSettings.from_preset("paper").micro_batch_shape
    pipeline = GraphPipeline(300, count * size, 0, lambda _, uniform: {"x": uniform[:, 0]}, 1, size)

    def compute_mean_variance(replica_count):
        """Like batch normalisation, a variance depends on which examples share a micro-batch."""
        batches = pipeline.build_dataset(0, tf.distribute.InputContext(1, 0, replica_count)).take(replica_count)
        variances = [
            average_micro_batches(lambda b: tf.math.reduce_variance(b["x"]), b, max_size=size) for b in batches
        ]
        return np.mean(variances)

    assert (count, size) == (25, 4)
    assert SAMPLE_WEIGHT not in pipeline.build_dataset().element_spec
    assert compute_mean_variance(4) == pytest.approx(compute_mean_variance(1), rel=1e-5)


def test_accumulated_gradient_equals_that_of_the_whole_batch():
    weight = tf.Variable([2.0, 3.0])
    batch = {"x": tf.reshape(tf.range(24.0), (12, 2))}

    def compute_gradient(examples):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(examples["x"] * weight))
        return tape.gradient(loss, weight)

    actual = tf.function(lambda: average_micro_batches(compute_gradient, batch, max_size=5))()
    np.testing.assert_allclose(actual, compute_gradient(batch), rtol=1e-6)


def test_ageing_pipelines_call_no_python_and_read_the_same_from_disk_and_memory(slab_data, monkeypatch):
    data = PreparedData.open(slab_data)
    stack = SliceStack.from_metadata(ModelMetadata.from_cohort(data, TrainSettings.from_preset("paper_small")))
    slices = SliceExamples(data, stack, 15, AgeBins.from_ages([60, 70, 80]), refined=True).build_pipeline("train", 2, 0)
    examples = VelocityNetExamples(data, ModelMetadata.from_cohort(data, TrainSettings()))
    from_memory = examples.build_pipeline("train", 2, 0)
    monkeypatch.setattr(tfrecords, "MAX_MEMORY_FRACTION", 0)
    from_disk = examples.build_pipeline("train", 2, 0)

    def serialise_graph(pipeline):
        function = tf.function(lambda: next(iter(pipeline.build_dataset()))).get_concrete_function()
        return function.graph.as_graph_def().SerializeToString()

    graphs = [serialise_graph(pipeline) for pipeline in (slices, from_memory, from_disk, NUMPY_PIPELINE)]
    assert [b"PyFunc" in graph for graph in graphs] == [False, False, False, True]
    assert b"TFRecordDataset" in graphs[2]
    batches = tf.data.Dataset.zip(from_memory.build_dataset(3), from_disk.build_dataset(3)).take(2)
    for memory_batch, disk_batch in batches.as_numpy_iterator():
        np.testing.assert_equal(memory_batch, disk_batch)
        record = next(record for record in data.splits["train"] if np.float32(record.age) == memory_batch["age"][0])
        np.testing.assert_array_equal(memory_batch["image"][0], data.scan(record).quantised_image)


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("corrupt_file", [flip_bit, truncate_file, lambda path: path.unlink()])
@pytest.mark.parametrize("command", ["train", "train --preset=paper_small", "synthesize train"])
def test_corrupt_shard_stops_training_with_a_message(dani, tmp_path, command, corrupt_file):
    data = shutil.copytree(SMALL_DATA, tmp_path / "data", ignore=shutil.ignore_patterns("scans"))
    corrupt_file(data / "train" / "slice_000.tfrecord")
    output = dani(command, data=data, out=tmp_path / "run", steps=2, width=2, status=1)
    assert f"A shard in {data / 'train'} is damaged" in output
    assert "Traceback" not in output


def test_prepare_rebuilds_only_a_corrupt_shard(dani, table_of, tmp_path):
    _, table = table_of([0, 1, 70])
    dani("prepare", "--aligned", cohort=table, out=tmp_path / "data")
    corrupt_shard, intact_shard = (tmp_path / "data" / split / "slice_000.tfrecord" for split in ("train", "test"))
    expected_content = corrupt_shard.read_bytes()
    expected_mtime = intact_shard.stat().st_mtime_ns
    flip_bit(corrupt_shard)
    dani("prepare", "--aligned", cohort=table, out=tmp_path / "data")
    assert corrupt_shard.read_bytes() == expected_content
    assert intact_shard.stat().st_mtime_ns == expected_mtime


def test_corruption_is_detected_when_one_scan_is_read(slab_data, tmp_path):
    data = PreparedData.open(shutil.copytree(slab_data, tmp_path / "data"))
    flip_bit(data.directory / "train" / "slice_010.tfrecord")
    with pytest.raises(DaniError, match="fails its checksum"):
        for record in data.splits["train"]:
            data.read_slices(record)


@pytest.mark.parametrize("pattern", ["scans/*.npz", "scans/*.json", "people/*.json"])
def test_truncated_cache_file_is_reported_and_rebuilt(dani, table_of, tmp_path, pattern):
    flags = {"cohort": table_of([0])[1], "out": tmp_path / "data"}
    dani("prepare", "--aligned", **flags)
    data = PreparedData.open(tmp_path / "data")

    def read_images():
        return [data.scan(record).quantised_image for record in data.splits["train"]]

    expected = read_images()
    truncate_file(path := min(data.directory.glob(pattern)))
    if path.suffix == ".npz":
        with pytest.raises(DaniError, match=f"{path.name} is missing or damaged"):
            read_images()
    dani("prepare", "--aligned", **flags)
    np.testing.assert_array_equal(read_images(), expected)
