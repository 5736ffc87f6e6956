"""SavedModels and their metadata. They load in a background thread, so that registration overlaps the import."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from data_tools.errors import DaniError, require
from data_tools.io.files import PathLike, compute_file_digest
from data_tools.io.migrations import migrate_model_metadata
from data_tools.io.schema import read_versioned_json, write_versioned_json
from data_tools.runtime.startup import load_tensorflow

METADATA_PATH = Path("assets.extra", "dani.json")
_LOADER = ThreadPoolExecutor(1)
_COMMAND_BY_KIND = {"ageing": "train", "denoiser": "denoise train", "synthesis": "synthesize train"}


def find_model(run: PathLike, kind: str) -> tuple[Path, dict[str, Any]]:
    """The SavedModel directory that `run` is or contains, and its migrated metadata. TensorFlow is not imported."""
    path = Path(run).expanduser().resolve()
    directory = path if (path / METADATA_PATH).exists() else path / "saved_model"
    hint = f"Give the --out directory of a finished `dani {_COMMAND_BY_KIND[kind]}`."
    missing_message = f"There is no exported model in {path}. {hint}"
    metadata = read_versioned_json(directory / METADATA_PATH, missing_message=missing_message)
    require(metadata["kind"] == kind, f"{path} holds no {kind} model. {hint}")
    metadata = migrate_model_metadata(metadata)
    del metadata["kind"], metadata["format_version"]
    return directory, metadata


def write_metadata(directory: Path, metadata: dict[str, Any]) -> None:
    """Write the metadata of the SavedModel in `directory`, with the current `format_version`."""
    write_versioned_json(directory / METADATA_PATH, metadata)


def compute_model_fingerprint(directory: Path) -> str:
    """A digest of the metadata and of the weights, whose checksums are in `variables.index`."""
    return compute_file_digest([directory / METADATA_PATH, *sorted(directory.rglob("variables.index"))])


def _load_saved_model(directory: Path) -> Any:
    load_tensorflow()
    import tensorflow as tf

    try:
        return tf.saved_model.load(str(directory))
    except (OSError, tf.errors.OpError, ValueError, RuntimeError) as error:
        raise DaniError(f"The model in {directory} is damaged. Copy it again, or train it again.") from error


class SavedModel:
    """Calls a SavedModel's signatures with NumPy arrays, from any thread."""

    def __init__(self, directory: Path) -> None:
        # The future keeps the model referenced; without that, its signatures lose their variables.
        self._model = _LOADER.submit(_load_saved_model, directory)

    def __call__(self, signature: str = "serving_default", **inputs: Any) -> dict[str, np.ndarray]:
        function = self._model.result().signatures[signature]
        specs = function.structured_input_signature[1]
        arrays = {name: np.asarray(value, specs[name].dtype.as_numpy_dtype) for name, value in inputs.items()}
        return {name: np.asarray(value) for name, value in function(**arrays).items()}
