"""The settings that every training has, and presets: files in `configs` with one `--name=value` a line."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from dani_tf.training.run_directory import BUDGET_KEYS, read_run_record
from data_tools.errors import require
from data_tools.io.files import PathLike
from data_tools.options import option

# Located by path, because a user's own `configs` directory would shadow an import.
_CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"


@dataclass(frozen=True)
class RunSettings:
    """The base of every training's settings. The defaults of a subclass are its `fast` preset."""

    COMMAND: ClassVar[str] = "train"
    # Numeric fields with these prefixes may be 0. All others must be positive.
    NON_NEGATIVE_PREFIXES: ClassVar[tuple[str, ...]] = ("seed",)

    preset: str = option("fast", "fast or paper. It sets the defaults of the flags below.")
    max_minutes: float | None = option(
        None, "A time budget instead of --steps, resumed parts included. The result then varies between runs."
    )
    steps: int | None = option(None, "The length of the run. On a CPU, it and --seed fix the result.")
    seed: int = option(0, "The seed of the weights and of the order of examples.")
    require_learning: bool = field(
        default=True,
        kw_only=True,
        metadata={"help": "Export a network only if it has learnt. Turn this off to try a pipeline in a few steps."},
    )

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int | float) and not isinstance(value, bool):
                allows_zero = name.startswith(self.NON_NEGATIVE_PREFIXES)
                require(
                    math.isfinite(value) and (value > 0 or (allows_zero and value == 0)),
                    f"--{name} must be {'0 or more' if allows_zero else 'above 0'}. Received: {value}.",
                )
        require(self.steps is None or self.max_minutes is None, "Give --steps or --max_minutes, not both.")
        if self.preset != "fast":
            cls = type(self)
            preset_names = read_preset(cls, self.preset).keys() - {"preset"}
            require(
                any(getattr(self, name) != getattr(cls, name) for name in preset_names),
                f"preset={self.preset!r} alone changes nothing. Use {cls.__name__}.from_preset({self.preset!r}).",
            )

    @classmethod
    def from_preset(cls, preset: str = "fast", **changes: Any) -> Self:
        """The settings of a preset, with some fields overridden.

        Args:
            preset: The name of a file in this command's directory of `configs`.
            **changes: Fields of this class.

        Example:
            >>> TrainSettings.from_preset("paper", max_minutes=5)
        """
        return cls(**{**read_preset(cls, preset), **changes, "preset": preset})

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """The inverse of `to_json`."""
        values: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in content.items()}
        return cls(**values)

    def to_json(self) -> dict[str, Any]:
        """The settings as `run.json` and a model's metadata store them. The keys are the command's flags."""
        return {setting.name: _convert_to_json_value(getattr(self, setting.name)) for setting in fields(self)}

    @property
    def default_steps(self) -> int | None:
        """The budget of a new run without `steps` or `max_minutes`. None means the published number of epochs."""
        return None

    def resolve_budget(self, run_directory: PathLike) -> Self:
        """The settings with a budget: the given one, else the one that the run has pinned, else `default_steps`."""
        if self.steps or self.max_minutes:
            return self
        if pinned := read_run_record(run_directory)["settings"]:
            return replace(self, **{key: pinned.get(key) for key in BUDGET_KEYS})
        return replace(self, steps=self.default_steps)


def get_default_values(settings: Any) -> dict[str, Any]:
    """The default of each field of a settings dataclass, in the form of `RunSettings.to_json`."""
    return {setting.name: _convert_to_json_value(setting.default) for setting in fields(settings)}


def _convert_to_json_value(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def read_preset(settings_class: type[RunSettings], name: str) -> dict[str, Any]:
    """The field values of the preset `name`, merged over those of any preset that it extends."""
    directory = _CONFIG_DIRECTORY / settings_class.COMMAND.split()[0]
    paths = {path.stem: path for path in sorted(directory.glob("*.flags"))}
    require(name in paths, f"--preset must be one of {', '.join(paths)}. Received: {name!r}.")
    lines = paths[name].read_text("utf-8").splitlines()
    values = dict(_parse_flag(settings_class, line.removeprefix("--")) for line in lines if line.startswith("--"))
    return (read_preset(settings_class, values["preset"]) if "preset" in values else {}) | values


def _parse_flag(settings_class: type[RunSettings], flag: str) -> tuple[str, Any]:
    """The field name and the value in `width=8`, `snrs=1,10`, `refined` or `norefined`."""
    name, separator, text = flag.partition("=")
    if not separator:
        return (name, True) if hasattr(settings_class, name) else (name.removeprefix("no"), False)
    default = getattr(settings_class, name)
    if isinstance(default, tuple):
        return name, tuple(map(float, text.split(",")))
    return name, json.loads(text) if default is None else type(default)(text)
