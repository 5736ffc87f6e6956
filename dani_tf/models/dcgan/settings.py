"""The settings of `synthesize train` and `synthesize sample`."""

from dataclasses import dataclass

from dani_tf.training.settings import RunSettings
from data_tools.errors import require
from data_tools.options import option

DEFAULT_STEPS = 18_000
PUBLISHED_EPOCHS = 1500
MAX_SAMPLE_COUNT = 2000


@dataclass(frozen=True)
class SynthesisSettings(RunSettings):
    """The settings of `train_synthesizer`. `dani synthesize train --help` describes each field.

    Example:
        >>> SynthesisSettings(steps=6000)  # The `fast` preset.
        >>> SynthesisSettings.from_preset("paper")
    """

    COMMAND = "synthesize train"
    NON_NEGATIVE_PREFIXES = ("seed", "neighbours", "dropout")

    steps: int | None = option(
        None,
        f"The length of the run. On a CPU, it and --seed fix the result. `fast`: {DEFAULT_STEPS}. "
        f"`paper`: {PUBLISHED_EPOCHS} epochs.",
    )
    width: int = option(16, "Channels next to the image. The others follow in proportion.")
    batch_size: int = option(
        8, "Real slices in a step, and as many synthetic ones, over all devices. `fast` gives each at least 4."
    )
    learning_rate: float = option(0.001, "Adam's learning rate.")
    dropout: float = option(0.0, "The fraction of the discriminator's features that is dropped.")
    neighbours: int = option(2, "Also learn from this many slices above and below the middle one.")
    refined: bool = option(True, "Add what small cohorts and CPUs need: augmentation, a gradient penalty and more.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.dropout < 1, f"--dropout must be below 1. Received: {self.dropout}.")

    @property
    def default_steps(self) -> int | None:
        return DEFAULT_STEPS if self.refined else None


@dataclass(frozen=True)
class SampleSettings:
    """The settings of `sample_slices`. `dani synthesize sample --help` describes each field.

    Example:
        >>> SampleSettings(count=20, seed=1)
    """

    count: int = option(100, "How many slices to draw. The rating deck has as many real ones, if there are enough.")
    seed: int = option(0, "The seed of the slices.")

    def __post_init__(self) -> None:
        require(
            2 <= self.count <= MAX_SAMPLE_COUNT,
            f"--count must be from 2 to {MAX_SAMPLE_COUNT}. Received: {self.count}.",
        )
        require(self.seed >= 0, f"--seed must be 0 or more. Received: {self.seed}.")
