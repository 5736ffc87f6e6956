"""The inputs of one subject's simulation, and their validation against the model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Self

from dani_tf.models.ageing.metadata import AGE_MARGIN_YEARS
from dani_tf.models.ageing.model import AgeingModel
from dani_tf.models.loader import load_model
from dani_tf.progression.normative_model import parse_sex
from dani_tf.progression.rate_table import HEALTHY_DIAGNOSIS, RateTable
from dani_tf.simulation.coregistered import resolve_coregistered_paths
from dani_tf.simulation.settings import DEFAULT_YEARS, SimulateSettings
from data_tools.cohort.cohort import MAX_AGE_YEARS
from data_tools.cohort.values import is_missing
from data_tools.errors import require
from data_tools.io.files import PathLike
from data_tools.io.image_reader import ScanLike

NO_DISPLACEMENT_MESSAGE = "{flag} needs a model of the `fast` preset, which has a displacement field."


@dataclass(frozen=True)
class InputScan:
    """A path or nibabel `image`, the `age` at it, any `labels` of the cohort, and an earlier scan's `diagnosis`."""

    image: ScanLike
    age: float
    labels: Path | None = None
    diagnosis: str | None = None


@dataclass(frozen=True)
class SimulationRequest:
    """One subject's scans, diagnosis and covariates, and the target ages. `latest` is the baseline of the forecast."""

    latest: InputScan
    diagnosis: str
    target_ages: Sequence[float]
    history: Sequence[InputScan] = ()
    covariates: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()

    def resolve_for_model(
        self, model: AgeingModel, settings: SimulateSettings, cohort_diagnoses: Collection[str] = ()
    ) -> Self:
        """Validate the request before any scan is read, and default its `target_ages`.

        The result's `notes` name the user's rates that apply neither to this request nor to `cohort_diagnoses`.
        """
        metadata = model.metadata
        age = self.latest.age
        for scenario in settings.scenarios:
            metadata.check_diagnosis(scenario.diagnosis or self.diagnosis)
        target_ages, notes = self.target_ages, [*self.notes]
        if not target_ages:
            default_ages = [round(age + years, 6) for years in DEFAULT_YEARS]
            max_age = (
                MAX_AGE_YEARS if settings.extrapolate else metadata.get_age_range(self.diagnosis)[1] + AGE_MARGIN_YEARS
            )
            target_ages = sorted({min(default_age, max_age) for default_age in default_ages} - {age}) or default_ages
            if target_ages != default_ages:
                notes.append(f"The forecast ends at {max_age:g}, the oldest age that this model allows.")
        used_diagnoses = {self.diagnosis, *cohort_diagnoses, *(s.diagnosis or self.diagnosis for s in self.history)}
        for scenario, target_age in product(settings.scenarios, target_ages):
            for start, end, diagnosis in scenario.split_interval(age, target_age, self.diagnosis):
                if start != end:
                    used_diagnoses.add(diagnosis)
                # A conversion after the target age gives an empty interval, whose ages need not suit its diagnosis.
                if not settings.extrapolate and (start != end or target_age == age):
                    metadata.check_age(start, diagnosis)
                    metadata.check_age(end, diagnosis)
        metadata.rate_factor_model.compute_prior_factor(self.covariates)
        for name in ("what_if", "ground_truth", "also"):
            is_supported = model.has_displacement_field or not getattr(settings, name)
            require(is_supported, NO_DISPLACEMENT_MESSAGE.format(flag=f"--{name}"))
        resolve_coregistered_paths(settings.also)
        notes += _describe_unused_rates(metadata.rate_table, used_diagnoses)
        return replace(self, target_ages=target_ages, notes=notes)


def _describe_unused_rates(rate_table: RateTable | None, used_diagnoses: set[str]) -> list[str]:
    """Return a note for each diagnosis of the user's rates that is not in `used_diagnoses`, such as a misspelt one."""
    if rate_table is None or rate_table.base_table is None:
        return []
    # A diagnosis that the user defines inherits the user's CN rows.
    inherited = {HEALTHY_DIAGNOSIS} if used_diagnoses - {*rate_table.base_table.diagnoses} else set()
    return [
        f"The rows of --rates for {diagnosis} ({', '.join(rows)}) were not used: "
        f"this run simulates only {', '.join(sorted(used_diagnoses))}."
        for diagnosis, rows in rate_table.rows.items()
        if diagnosis not in used_diagnoses | inherited
    ]


def resolve_model(model: AgeingModel | PathLike | None, settings: SimulateSettings) -> AgeingModel:
    """Load `model` if it is a path or None, and apply `settings.rates`."""
    if not isinstance(model, AgeingModel):
        model = load_model(model, partial=settings.partial)
    return model.with_rates(settings.rates) if settings.rates else model


def parse_covariates(model: AgeingModel, covariates: Mapping[str, object]) -> dict[str, str]:
    """Convert `covariates` to text by lower-case name. Raises `DaniError` for one that `model` would ignore."""
    texts = {name.strip().lower(): str(value).strip() for name, value in covariates.items() if value is not None}
    valid_names = model.metadata.rate_factor_model.covariates
    if "sex" not in valid_names and not model.metadata.space.aligned:
        # The sex then selects the normative curves, and does not affect the forecast.
        parse_sex(texts.get("sex"))
        valid_names = [*valid_names, "sex"]
    for name in texts:
        require(
            name in valid_names,
            f"The model has no effect for the covariate {name!r}. It knows: {', '.join(valid_names) or 'none'}.",
        )
    return {name: text for name, text in texts.items() if not is_missing(text)}
