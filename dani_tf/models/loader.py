"""Opens an exported ageing model as the implementation that its settings name."""

from dani_tf.assets import AGEING
from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.models.ageing.model import AgeingModel
from dani_tf.models.dani_net.model import DaniNetModel
from dani_tf.models.velocity_net.model import VelocityNetModel
from dani_tf.training.saved_model import find_model
from data_tools.errors import require
from data_tools.io.files import PathLike

# By the value of --generator.
_IMPLEMENTATIONS: dict[str, type[AgeingModel]] = {"deforming": VelocityNetModel, "redrawing": DaniNetModel}


def load_model(run: PathLike | None = None, *, partial: bool = False) -> AgeingModel:
    """Open an ageing model.

    Args:
        run: The output directory of `train`, or its `saved_model`. By default, the bundled model.
        partial: Accept a run of the paper's presets that still lacks some slice models.

    Returns:
        The model.

    Example:
        >>> model = Model.load("run")
        >>> simulate_scan("T1.nii.gz", age=70, diagnosis="CN", model=model)
    """
    directory, content = find_model(AGEING if run is None else run, "ageing")
    metadata = ModelMetadata.from_json(content)
    model = _IMPLEMENTATIONS[metadata.settings["generator"]](metadata, directory)
    require(
        not model.missing_slices or partial,
        f"The run {directory.parent} is not whole: slice models {model.missing_slices} are missing. Train them "
        "with `dani train --slices=...`, or give --partial to keep the input in their place.",
    )
    return model


class Model(AgeingModel):
    """An ageing model. Open it once with `Model.load`, and pass it to many calls of `simulate_scan`."""

    load = staticmethod(load_model)


# The implementations are virtual subclasses, so that `isinstance(Model.load(), Model)` holds.
for _implementation in _IMPLEMENTATIONS.values():
    Model.register(_implementation)
