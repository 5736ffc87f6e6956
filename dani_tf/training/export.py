"""Export of any network as a SavedModel that depends only on TensorFlow."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from dani_tf.ops.convolution import disable_custom_gradients
from dani_tf.training.saved_model import write_metadata
from data_tools.errors import DaniError
from data_tools.io.files import write_atomically

# A function, and the spec of each of its keyword arguments.
Signature = tuple[Callable[..., dict[str, tf.Tensor]], dict[str, tf.TensorSpec]]


def export_saved_model(
    directory: Path,
    variables: Sequence[keras.Variable],
    signatures: dict[str, Signature],
    build_metadata: Callable[[Path], dict[str, Any]],
) -> None:
    """Write `directory` atomically.

    Args:
        directory: The SavedModel's directory.
        variables: The weights, which are stored by index.
        signatures: By name. A name such as `inner/name` creates a separate SavedModel in that subdirectory.
        build_metadata: Receives the temporary directory that holds the new SavedModel, and returns its metadata.
    """
    module = tf.Module()
    module.weights = [variable.value for variable in variables]
    functions_by_directory: dict[str, dict[str, Any]] = {"": {}}
    with disable_custom_gradients():
        for path, (function, inputs) in signatures.items():
            subdirectory, _, name = path.rpartition("/")
            specs = {key: tf.TensorSpec(spec.shape, spec.dtype, key) for key, spec in inputs.items()}
            concrete_function = tf.function(function, autograph=False).get_concrete_function(**specs)
            functions_by_directory.setdefault(subdirectory, {})[name] = concrete_function
    with write_atomically(directory) as temporary_directory:
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        try:
            for subdirectory, functions in functions_by_directory.items():
                tf.saved_model.save(module, str(temporary_directory / subdirectory), functions, options)
        except tf.errors.OpError as error:
            raise OSError(error.message) from error
        write_metadata(temporary_directory, build_metadata(temporary_directory))


def restore_weights(directory: Path, variables: Sequence[keras.Variable]) -> None:
    """Assign the weights of the SavedModel in `directory` to `variables`, in the order of their export."""
    try:
        reader = tf.train.load_checkpoint(str(directory / "variables" / "variables"))
        for index, variable in enumerate(variables):
            variable.assign(reader.get_tensor(f"weights/{index}/.ATTRIBUTES/VARIABLE_VALUE"))
    except (tf.errors.OpError, ValueError, IndexError) as error:
        raise DaniError(f"The model in {directory} is damaged. Delete it, and run `dani train` again.") from error
