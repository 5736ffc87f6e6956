"""TFRecord shards: one file for each split and slice index, with one record for each scan.

All records of a file have one length, so any of them can be read without the ones before it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf

from data_tools.errors import DaniError
from data_tools.runtime.resources import get_memory_bytes

# A split is cached in memory if it takes at most this fraction of the memory.
MAX_MEMORY_FRACTION = 0.25
_SLICES_PER_BATCH = 256
_FEATURE_NAMES = ("image", "labels")
# Maps scan indices and feature names (`image`, `labels`) to uint8 tensors (scan, slice, row, column).
ShardReader = Callable[[tf.Tensor, Sequence[str]], list[tf.Tensor]]


def get_shard_path(directory: Path, index: int) -> Path:
    return directory / f"slice_{index:03d}.tfrecord"


def write_shards(directory: Path, slice_count: int, scans: Iterable[tuple[np.ndarray, np.ndarray, float, int]]) -> None:
    """Write (uint8 image, uint8 labels, age, diagnosis index) for each of `scans`, one at a time."""
    directory.mkdir()
    try:
        with ExitStack() as stack:
            writers = [
                stack.enter_context(tf.io.TFRecordWriter(str(get_shard_path(directory, i)))) for i in range(slice_count)
            ]
            for image, labels, age, diagnosis in scans:
                for index, writer in enumerate(writers):
                    example = tf.train.Example()
                    feature = example.features.feature
                    feature["image"].bytes_list.value.append(image[index].tobytes())
                    feature["labels"].bytes_list.value.append(labels[index].tobytes())
                    feature["age"].float_list.value.append(age)
                    feature["diagnosis"].int64_list.value.append(diagnosis)
                    feature["slice"].int64_list.value.append(index)
                    writer.write(example.SerializeToString(deterministic=True))
    except tf.errors.OpError as error:
        raise OSError(error.message) from error


@dataclass(frozen=True)
class Shards:
    """The shards of `slice_indices` in one split. Every read goes through `tf.data`, which verifies checksums."""

    directory: Path
    slice_indices: Sequence[int]
    scan_count: int
    slice_shape: tuple[int, ...]

    @contextmanager
    def translate_read_errors(self) -> Iterator[None]:
        """Convert TensorFlow's errors for a damaged or missing shard to `DaniError`."""
        try:
            yield
        except (tf.errors.DataLossError, tf.errors.NotFoundError) as error:
            raise self._build_damage_error() from error

    def iterate_batches(self) -> Iterator[dict[str, tf.Tensor]]:
        """Yield batches of `image` and `labels` (scan, slice, row, column) in order, reading each file once."""
        slice_count = len(self.slice_indices)
        records = tf.data.Dataset.from_tensor_slices(self._list_paths()).interleave(
            tf.data.TFRecordDataset, slice_count
        )
        scans = records.batch(slice_count, drop_remainder=True).batch(max(_SLICES_PER_BATCH // slice_count, 1))
        read_count = 0
        with self.translate_read_errors():
            for batch in scans.map(
                lambda records: dict(zip(_FEATURE_NAMES, self._parse_records(records, _FEATURE_NAMES), strict=True))
            ):
                read_count += len(batch["image"])
                yield batch
        if read_count != self.scan_count:
            raise self._build_damage_error()

    def read_images(self) -> np.ndarray:
        """Return the uint8 images (scan, slice, row, column) of all scans."""
        return np.concatenate([batch["image"] for batch in self.iterate_batches()])

    def verify_checksums(self) -> None:
        """Read every record, and raise `DaniError` if one is damaged."""
        for _ in self.iterate_batches():
            pass

    def create_disk_reader(self) -> ShardReader:
        """Return a reader that seeks to each scan's records, and caches nothing."""
        paths = self._list_paths()
        record_sizes = tf.constant([Path(path).stat().st_size // self.scan_count for path in paths], tf.int64)

        def read_scans(scan_indices: tf.Tensor, names: Sequence[str]) -> list[tf.Tensor]:
            offsets = tf.cast(scan_indices, tf.int64)[:, None] * record_sizes
            return self._parse_records(_read_records_at(tf.broadcast_to(paths, offsets.shape), offsets), names)

        return read_scans

    def create_reader(self) -> ShardReader:
        """Verify every record, and return a reader from memory if the split fits, else from disk."""
        shape = (self.scan_count, len(self.slice_indices), *self.slice_shape)
        if len(_FEATURE_NAMES) * np.prod(shape, dtype=float) > MAX_MEMORY_FRACTION * get_memory_bytes():
            self.verify_checksums()
            return self.create_disk_reader()
        with tf.device("CPU"):
            variables = {name: tf.Variable(tf.zeros(shape, tf.uint8), trainable=False) for name in _FEATURE_NAMES}
            start_index = 0
            for batch in self.iterate_batches():
                scan_indices = tf.range(start_index, start_index + len(batch["image"]))
                for name, values in batch.items():
                    variables[name].scatter_update(tf.IndexedSlices(values, scan_indices))
                start_index += len(scan_indices)
        return lambda scan_indices, names: [variables[name].sparse_read(scan_indices) for name in names]

    def _list_paths(self) -> list[str]:
        paths = [get_shard_path(self.directory, index) for index in self.slice_indices]
        if not all(
            path.exists() and path.stat().st_size and path.stat().st_size % self.scan_count == 0 for path in paths
        ):
            raise self._build_damage_error()
        return [str(path) for path in paths]

    def _parse_records(self, records: tf.Tensor, names: Sequence[str]) -> list[tf.Tensor]:
        """Decode `records` (scan, slice) to a uint8 tensor (scan, slice, row, column) for each of `names`."""
        features = {name: tf.io.FixedLenFeature([], tf.string) for name in names}
        parsed = tf.io.parse_example(tf.reshape(records, [-1]), features)
        shape = (-1, len(self.slice_indices), *self.slice_shape)
        return [tf.reshape(tf.io.decode_raw(parsed[name], tf.uint8), shape) for name in names]

    def _build_damage_error(self) -> DaniError:
        return DaniError(
            f"A shard in {self.directory} is damaged: it is missing or cut short, or fails its checksum. "
            "Run the same `dani prepare` again, which rebuilds it without redoing the scans."
        )


@tf.function(autograph=False, reduce_retracing=True)
def _read_records_at(paths: tf.Tensor, offsets: tf.Tensor) -> tf.Tensor:
    """Read the record at each byte offset of its file. Only the raw `TFRecordDataset` op takes offsets."""

    def open_record(path: tf.Tensor, offset: tf.Tensor) -> tf.data.Dataset:
        variant = tf.raw_ops.TFRecordDatasetV2(filenames=path, compression_type="", buffer_size=0, byte_offsets=offset)
        return tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string)).take(1)

    locations = tf.data.Dataset.from_tensor_slices((tf.reshape(paths, [-1]), tf.reshape(offsets, [-1])))
    records = locations.flat_map(open_record).batch(tf.size(offsets, tf.int64)).get_single_element()
    return tf.reshape(records, tf.shape(offsets))
