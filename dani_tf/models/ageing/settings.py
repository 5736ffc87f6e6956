"""The settings of `train`: those of both ageing models, of which `generator` selects one."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from dani_tf.training.run_directory import read_run_record
from dani_tf.training.settings import RunSettings, get_default_values
from data_tools.errors import DaniError, require
from data_tools.io.files import PathLike
from data_tools.options import convert_to_tuple, option

DEFAULT_STEPS = 2000
# With fewer steps, a slice model meets the export criterion but decodes only the mean brain.
PAPER_SMALL_STEPS = 2000
PUBLISHED_EPOCHS = 400
VOXEL_WEIGHT = 5.0
# The encoder downsamples a slice by 2 five times.
_SIZE_MULTIPLE = 32
_PUBLISHED_BATCH_SIZE = 100


@dataclass(frozen=True)
class AgeingSettings(RunSettings):
    """The settings of both models: the budget, the network's width, the optimiser and the loss weights."""

    NON_NEGATIVE_PREFIXES = ("weight_", "seed", "personalisation")

    preset: str = option("fast", "fast, paper, paper_small or dani_net_2d. It sets the defaults of the flags below.")
    steps: int | None = option(
        None,
        f"The length of the run, or of each slice model's. On a CPU, it and --seed fix the result. `fast`: "
        f"{DEFAULT_STEPS}. `paper_small`: {PAPER_SMALL_STEPS}. Otherwise {PUBLISHED_EPOCHS} epochs.",
    )
    generator: str = option("deforming", "deforming moves the scan's tissue; redrawing decodes each slice.")
    width: int = option(16, "Channels of the first layer. The others follow in proportion.")
    batch_size: int | None = option(None, "Examples in a step, over all devices. `fast`: 1 volume or 8 slices.")
    micro_batch: int = option(8, "Examples in memory at once on a device. Gradients are accumulated.")
    learning_rate: float = option(0.003, "Adam's learning rate.")
    pwf: bool = option(True, "Move the loss weights along the profile weight functions.")
    sp: bool = option(True, "Spatial consistency: smooth the fields, or average five neighbouring models.")
    weight_def: float = option(20.0, "Starting weight of the deformation loss.")
    weight_reg: float = option(0.1, "Starting weight of the regional loss.")
    weight_vox: float | None = option(
        None, f"Starting weight of the voxel loss. `fast`: {VOXEL_WEIGHT:g}, or 0 for whole heads with follow-ups."
    )
    weight_b: float | None = option(None, "Starting weight of the image discriminator. 0 omits it, as `fast` does.")

    @property
    def is_velocity_net(self) -> bool:
        return self.generator == "deforming"

    @property
    def default_steps(self) -> int | None:
        if self.is_velocity_net:
            return DEFAULT_STEPS
        return PAPER_SMALL_STEPS if self.preset == "paper_small" else None

    def resolve_loss_weights(self, *, has_longitudinal_heads: bool) -> Self:
        """Give each unset loss weight its default. The voxel loss adds nothing on whole heads with follow-ups."""
        defaults: dict[str, Any] = {"weight_vox": 0.0 if has_longitudinal_heads else VOXEL_WEIGHT, "weight_b": 0.0}
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})


@dataclass(frozen=True)
class VelocityNetSettings(AgeingSettings):
    """The settings of the velocity-field model, which is the `fast` preset."""

    covariates: tuple[str, ...] = option((), "fast: columns that may change a person's pace, such as sex,apoe4,mmse.")
    init: str = option(
        "bundled", "fast: the model that the network and the rates start from: bundled, a run's directory, or none."
    )
    weight_pair: float = option(0.5, "fast: starting weight of the loss against the real follow-up image.")
    weight_pair_reg: float = option(0.3, "fast: starting weight of the loss against its regional volumes.")

    def __post_init__(self) -> None:
        # A Python caller may pass a Path.
        object.__setattr__(self, "init", str(self.init))
        object.__setattr__(self, "covariates", convert_to_tuple("covariates", self.covariates, str))
        super().__post_init__()


@dataclass(frozen=True)
class DaniNetSettings(AgeingSettings):
    """The settings of DANI-Net and 3D.S-DANI-Net, which are the paper's presets."""

    weight_z: float = option(0.0, "paper: starting weight of the latent discriminator. 0 omits it.")
    refined: bool = option(True, "paper: Eq. 7-9, logistic regressors and atlas regions, not DANI-Net's.")
    image_size: int = option(128, f"paper: the side of a slice in the network, a multiple of {_SIZE_MULTIPLE}.")
    slice_count: int = option(95, "paper: how many slices get a model.")
    slice_step: int = option(1, "paper: model every n-th slice, and interpolate between them.")
    personalisation_steps: int = option(50, "paper: steps on a person's scan before their forecast.")
    slices: str | None = option(None, "paper: this job's slice models, as FIRST-LAST or one number, from 0.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.image_size % _SIZE_MULTIPLE == 0,
            f"--image_size must be a multiple of {_SIZE_MULTIPLE}. Received: {self.image_size}.",
        )
        self.parse_slices(self.slice_count)

    @property
    def micro_batch_shape(self) -> tuple[int, int]:
        """The count and the size of a batch's equal micro-batches. Batch normalisation sees one, on any devices."""
        batch_size = self.batch_size or _PUBLISHED_BATCH_SIZE
        count = math.ceil(batch_size / self.micro_batch)
        return count, math.ceil(batch_size / count)

    def parse_slices(self, model_count: int) -> range:
        """The indices of the slice models that this job trains, out of `model_count`."""
        if self.slices is None:
            return range(model_count)
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", self.slices.strip())
        if not match or not int(match[1]) <= int(match[2] or match[1]) < model_count:
            raise DaniError(
                f"--slices must be FIRST-LAST or one number, within 0-{model_count - 1}. Received: {self.slices!r}."
            )
        return range(int(match[1]), int(match[2] or match[1]) + 1)


# For each value of --generator: the model's settings, and its name in messages.
_MODELS = {
    "deforming": (VelocityNetSettings, "the `fast` preset"),
    "redrawing": (DaniNetSettings, "the paper's presets"),
}


@dataclass(frozen=True)
class TrainSettings(DaniNetSettings, VelocityNetSettings):
    """The settings of `train`. `dani train --help` describes each field.

    The defaults are the `fast` preset, and `from_preset` gives the others. A setting that the selected model would
    ignore, such as `image_size` with `fast`, raises `DaniError`.

    Example:
        >>> TrainSettings(max_minutes=5, covariates=("apoe4",))
        >>> TrainSettings.from_preset("paper_small", slice_count=8)
    """

    def __post_init__(self) -> None:
        require(self.generator in _MODELS, f"--generator must be {' or '.join(_MODELS)}. Received: {self.generator!r}.")
        defaults = get_default_values(self)
        self._require_applicable_fields(name for name, value in super().to_json().items() if value != defaults[name])
        super().__post_init__()

    @classmethod
    def from_preset(cls, preset: str = "fast", **changes: Any) -> Self:
        settings = super().from_preset(preset, **changes)
        settings._require_applicable_fields(changes)
        return settings

    def to_json(self) -> dict[str, Any]:
        """The selected model's settings, without `slices`, which differs between the jobs of a run."""
        names = self._applicable_fields - {"slices"}
        return {name: value for name, value in super().to_json().items() if name in names}

    def resolve_run_defaults(self, run_directory: PathLike) -> Self:
        """Give unset fields the defaults that applied when the run started, where those have changed."""
        defaults = read_run_record(run_directory)["setting_defaults"]
        # A loss weight is unset if it is None. The learning rate always has a value.
        unset = {"learning_rate": self.from_preset(self.preset).learning_rate}
        return replace(self, **{key: value for key, value in defaults.items() if getattr(self, key) == unset.get(key)})

    @property
    def _applicable_fields(self) -> set[str]:
        return {field.name for field in fields(_MODELS[self.generator][0])}

    def _require_applicable_fields(self, names: Iterable[str]) -> None:
        title = _MODELS[self.generator][1]
        other_title = next(other for _, other in _MODELS.values() if other != title)
        for name in names:
            require(name in self._applicable_fields, f"--{name} is for {other_title}, and would do nothing in {title}.")
