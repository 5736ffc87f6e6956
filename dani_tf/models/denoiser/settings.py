"""The settings of the `denoise` commands."""

import math
from dataclasses import dataclass

from dani_tf.training.settings import RunSettings
from data_tools.errors import require
from data_tools.options import option

DEFAULT_STEPS = 3000
NOISE_KINDS = ("gaussian", "rician", "correlated", "scanner")


def _validate_snrs(snrs: tuple[float, ...]) -> None:
    require(
        all(0 < snr < math.inf for snr in snrs) and len(set(snrs)) == len(snrs),
        f"--snrs must be different numbers above 0. Received: {', '.join(map(str, snrs))}.",
    )


@dataclass(frozen=True)
class DenoiseOutputs:
    """The optional outputs of `denoise apply`."""

    residual: bool = option(False, "Also write what was removed, as a NIfTI file.")
    report: bool = option(False, "Also write a page that shows the brain before and after, and what was removed.")


@dataclass(frozen=True)
class DenoiserSettings(RunSettings):
    """The settings of `train_denoiser`. `dani denoise train --help` describes each field.

    Example:
        >>> DenoiserSettings(steps=6000)  # The `fast` preset: one 3D network for any noise.
        >>> DenoiserSettings.from_preset("paper")  # The three published networks.
    """

    COMMAND = "denoise train"

    steps: int | None = option(
        None, f"The length of the run, by default {DEFAULT_STEPS}. On a CPU, it and --seed fix the result."
    )
    snrs: tuple[float, ...] = option(
        (), "Train the published 2D network once for each of these SNRs, in place of one 3D network for any."
    )
    width: int = option(48, "Channels of the first layer. The others follow in proportion.")
    batch_size: int = option(6, "Examples in a step, over all devices.")
    learning_rate: float = option(0.0015, "The learning rate at its peak.")
    bfloat16: bool | None = option(
        None,
        "Train in bfloat16, as is the default on GPUs that have it. It speeds up a few CPUs, and slows all others.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_snrs(self.snrs)

    @property
    def default_steps(self) -> int:
        return DEFAULT_STEPS


@dataclass(frozen=True)
class DenoiserTest:
    """The settings of `evaluate_denoiser`. `dani denoise evaluate --help` describes each field.

    Example:
        >>> DenoiserTest(snrs=(10,), noise="rician")
    """

    snrs: tuple[float, ...] = option((1.0, 10.0, 100.0), "Mean squared signal in the head, over the noise's variance.")
    noise: str = option(
        "gaussian",
        "The noise to add: gaussian or rician (both white), correlated, or scanner (correlated, uneven, Rician).",
    )
    max_scans: int = option(12, "Score at most this many people. Non-local means takes minutes for each at 1 mm.")
    seed: int = option(0, "The seed of the noise.")

    def __post_init__(self) -> None:
        _validate_snrs(self.snrs)
        require(self.snrs, "--snrs needs at least one level, such as --snrs=10.")
        require(
            self.noise in NOISE_KINDS, f"--noise must be one of {', '.join(NOISE_KINDS)}. Received: {self.noise!r}."
        )
        require(self.max_scans > 0, f"--max_scans must be above 0. Received: {self.max_scans}.")
        require(self.seed >= 0, f"--seed must be 0 or more. Received: {self.seed}.")
