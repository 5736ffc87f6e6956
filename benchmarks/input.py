"""The input pipeline alone, beside a training step: python benchmarks/input.py PREPARED WORK

PREPARED holds whole heads with follow-ups. Its training subjects are repeated under new ids until there are 1,200
scans, ten times the usual cohort, which takes 4 GB in WORK. Batches are drawn as training draws them, in a compiled
loop.
"""

import os
import sys
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import tensorflow as tf

from dani_tf import PreparedData, TrainSettings
from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.models.dani_net.age_bins import AgeBins
from dani_tf.models.dani_net.examples import SliceExamples
from dani_tf.models.dani_net.slice_stack import SliceStack
from dani_tf.models.velocity_net.examples import VelocityNetExamples
from dani_tf.models.velocity_net.train import build_trainer
from dani_tf.training.input_pipeline import InputPipeline
from dani_tf.training.loop import TrainingLoop
from data_tools.dataset import tfrecords as shards

SCAN_COUNT = 1200


def replicate_training_split(data: PreparedData, work_directory: Path) -> PreparedData:
    train_records = data.splits["train"]
    sources = [train_records[index % len(train_records)] for index in range(SCAN_COUNT)]
    records = [
        replace(record, subject=f"{record.subject}-{index // len(train_records)}", index=index)
        for index, record in enumerate(sources)
    ]
    replicated_data = PreparedData(work_directory, data.space, {"train": records, "validation": [], "test": []})
    if not replicated_data.marker_paths["train"].exists():
        work_directory.mkdir(exist_ok=True)
        read_slices = cache(data.read_slices)
        shards.write_shards(
            work_directory / "train",
            data.space.grid.shape[0],
            ((*read_slices(record), record.age, 0) for record in sources),
        )
        replicated_data.marker_paths["train"].touch()
    return replicated_data


def evict_page_cache(directory: Path) -> None:
    """Evict the files from the page cache, so that they are read from the disk. This needs Linux."""
    for path in directory.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_batch_rate(pipeline: InputPipeline, count: int) -> float:
    batches = iter(pipeline.build_dataset())

    @tf.function
    def consume_batches(count: tf.Tensor) -> None:
        for _ in tf.range(count):
            next(batches)

    consume_batches(tf.constant(5))
    start_time = time.perf_counter()
    consume_batches(tf.constant(count))
    return count / (time.perf_counter() - start_time)


def main(prepared_directory: Path, work_directory: Path) -> None:
    data = replicate_training_split(PreparedData.open(prepared_directory), work_directory)
    metadata = ModelMetadata.from_cohort(data, TrainSettings())
    examples = VelocityNetExamples(data, metadata)
    start_time = time.perf_counter()
    pipeline = examples.build_pipeline("train", 1, 0)
    print(f"Reading and checking {SCAN_COUNT} scans: {time.perf_counter() - start_time:.1f} s")
    print(
        f"Heads, each with its labels and a follow-up, from memory: {measure_batch_rate(pipeline, 3000):.0f} a second"
    )
    settings = TrainSettings().resolve_loss_weights(has_longitudinal_heads=True)
    loop = TrainingLoop(build_trainer(metadata, settings, is_longitudinal=True), tf.distribute.get_strategy())
    print(f"A step consumes {1 / loop.measure_step_seconds(pipeline):.1f} a second")

    shards.MAX_MEMORY_FRACTION = 0
    pipeline = examples.build_pipeline("train", 1, 0)
    print(f"From files in the system's cache: {measure_batch_rate(pipeline, 200):.0f} a second")
    evict_page_cache(work_directory / "train")
    print(f"From the disk: {measure_batch_rate(pipeline, 200):.0f} a second")

    stack = SliceStack.from_metadata(ModelMetadata.from_cohort(data, TrainSettings.from_preset("paper")))
    slices = SliceExamples(
        data, stack, 47, AgeBins.from_ages([record.age for record in data.splits["train"]]), refined=True
    )
    slice_rate = 100 * measure_batch_rate(slices.build_pipeline("train", 100, 0), 1000)
    print(f"Slices for `paper`, from memory: {slice_rate:.0f} a second")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
