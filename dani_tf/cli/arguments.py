"""The parsed arguments of one command."""

from dataclasses import dataclass
from typing import Any

from absl.flags import FlagValues

import dani_tf
from dani_tf.cli.flags import get_flag_values
from data_tools.cohort.cohort import Cohort
from data_tools.cohort.options import TableOptions
from data_tools.options import option


@dataclass(frozen=True)
class InputFlags:
    """The flags that name a command's inputs and its output. Each command accepts a subset of them."""

    out: str = option(None, "The output folder: new, empty, or written by this command before.")
    cohort: str | None = option(None, "A cohort table, a BIDS folder, or an ADNI or OASIS download.")
    input: str | None = option(None, "One T1-weighted scan: NIfTI, MGZ, Analyze or a DICOM folder.")
    before: str | None = option(None, "A person's earlier T1-weighted scan.")
    after: str | None = option(None, "The same person's later scan.")
    years: str | None = option(None, "The time from --before to --after, in years.")
    data: str | None = option(None, "The output folder of `dani prepare`.")
    model: str | None = option(
        None, "The output folder of the matching `train` command. Where it is optional, the default is bundled."
    )
    age: str | None = option(None, "The age at the scan, in years. With two scans, at the earlier.")
    sex: str | None = option(None, "The sex of the person in --input, F or M, for centiles.")
    diagnosis: str | None = option(None, "The diagnosis at that age: CN, SMC, MCI or AD.")
    covariates: tuple[str, ...] = option((), "The covariates of --input, such as sex=F,apoe4=1.")
    predictions: str | None = option(None, "Score the images in another tool's forecast.csv instead of a model.")
    ratings: tuple[str, ...] = option((), "The files that raters saved from the deck, one for each rater.")
    key: str | None = option(None, "The key.csv that `dani synthesize sample` wrote with the deck.")
    list_pairs: bool = option(False, "Only write pairs.csv: the forecasts that --predictions must hold.")


@dataclass(frozen=True, kw_only=True)
class Arguments(InputFlags):
    """A command's input flags, and the parsed `flag_values` from which its settings are built."""

    flag_values: FlagValues

    def get_overrides(self, settings_class: type) -> dict[str, Any]:
        """Return the fields of `settings_class` that were set by a flag."""
        return get_flag_values(self.flag_values, settings_class)

    def build_settings[Settings](self, settings_class: type[Settings], **defaults: Any) -> Settings:
        """Build and validate `settings_class` from its preset, if it has presets, `defaults` and the flags."""
        constructor = getattr(settings_class, "from_preset", settings_class)
        return constructor(**defaults | self.get_overrides(settings_class))

    def read_cohort(self) -> Cohort:
        """Read the cohort that --cohort and the flags of `TableOptions` describe."""
        options = self.build_settings(TableOptions)
        return dani_tf.read_cohort(self.cohort, options)
