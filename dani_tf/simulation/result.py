"""One subject's simulation, as `simulate_scan` returns it."""

# So that `inspect` can read a signature that names a type which is imported late.
from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import nibabel as nib
import numpy as np

from dani_tf.deformation.composite_transform import CompositeTransform
from dani_tf.deformation.ground_truth import build_ground_truth
from dani_tf.deformation.rescan_correction import correct_displacement
from dani_tf.models.ageing.forecast import Forecast, build_volume_columns
from dani_tf.models.ageing.model import AgeingModel
from dani_tf.progression.normative_model import NormativeModel
from dani_tf.simulation.coregistered import CoregisteredImage
from dani_tf.simulation.measured_scans import EarlierScan
from dani_tf.simulation.request import NO_DISPLACEMENT_MESSAGE
from data_tools.errors import DaniError
from data_tools.preprocessing.normalisation import PreparedScan

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Simulation:
    """One subject's forecasts, and the input scans that they start from.

    Attributes:
        model: The ageing model.
        prepared: The baseline, which is the latest scan.
        labels: The labels of `volumes`, on the baseline's grid: dani's, or the cohort's.
        age: The baseline age, in years.
        diagnosis: The baseline diagnosis.
        volumes: The baseline millilitres by region.
        pace: The subject's rate factor, where 1 is the mean for their age and diagnosis.
        forecasts: The main forecast at each target age, and then each what-if at each.
        notes: Warnings and other notes for the user.
        normative_model: The normative model of `compute_centiles`, if it applies to `volumes`.
        coregistered_images: The images of the setting `also`, by file name.
        earlier_scans: The earlier scans that could be registered to the baseline, earliest first.
    """

    model: AgeingModel
    prepared: PreparedScan
    labels: np.ndarray
    age: float
    diagnosis: str
    volumes: dict[str, float]
    pace: float
    forecasts: Sequence[Forecast]
    notes: Sequence[str]
    normative_model: NormativeModel | None = None
    coregistered_images: Mapping[str, CoregisteredImage] = field(default_factory=dict)
    earlier_scans: Sequence[EarlierScan] = ()

    @property
    def measured(self) -> list[tuple[float, dict[str, float]]]:
        """The age and the millilitres by region of each input scan, earliest first."""
        return [*((scan.age, scan.volumes) for scan in self.earlier_scans), (self.age, self.volumes)]

    @property
    def diagnoses(self) -> list[str]:
        """The baseline diagnosis, and those of the what-ifs."""
        return list(dict.fromkeys([self.diagnosis, *(f.scenario.diagnosis or self.diagnosis for f in self.forecasts)]))

    def compute_centiles(self, age: float, volumes: Mapping[str, float]) -> dict[str, float]:
        """Compute the centile at `age` of each region of `volumes` that has norms."""
        return self.normative_model.compute_centiles(volumes, age) if self.normative_model else {}

    def note(self, forecast: Forecast) -> str:
        """Return the provenance of the intervals and the rates of `forecast`, followed by `notes`."""
        diagnoses = [self.diagnosis, forecast.scenario.get_diagnosis(forecast.target_age, self.diagnosis)]
        intervals = (
            f"No intervals. {forecast.missing_intervals_reason}"
            if forecast.missing_intervals_reason
            else forecast.intervals_note
        )
        return " ".join(filter(None, [intervals, self.model.metadata.format_provenance(diagnoses), *self.notes]))

    def __repr__(self) -> str:
        title = f"Simulation from age {self.age:g}, {self.diagnosis}, at pace {self.pace:.2f}"
        return "\n  ".join([title, *map(repr, self.forecasts), *self.notes])

    def ground_truth(self, forecast: Forecast) -> dict[str, nib.Nifti1Image]:
        """Return the images that `--ground_truth` writes for `forecast`, by name."""
        return build_ground_truth(self._build_transform(forecast), self.labels)

    def also(self, forecast: Forecast) -> dict[str, nib.Nifti1Image]:
        """Return the images of the setting `also`, warped as `forecast` is, by file name."""
        if not self.coregistered_images:
            return {}
        transform = self._build_transform(forecast)
        return {name: image.apply_transform(transform) for name, image in self.coregistered_images.items()}

    def _build_transform(self, forecast: Forecast) -> CompositeTransform:
        if forecast.compute_displacement is None:
            raise DaniError(NO_DISPLACEMENT_MESSAGE.format(flag="--ground_truth"))
        transform = CompositeTransform(forecast.scan, forecast.mask, forecast.compute_displacement(), forecast.rescan)
        return correct_displacement(transform, self.labels)

    def table(self) -> pd.DataFrame:
        """Return the volumes of the input scans and then of the forecasts, with the columns of `forecast.csv`."""
        import pandas as pd  # Slow to import.

        rows = [
            {"age": age, "simulated": False, "scenario": ""} | build_volume_columns(ml) for age, ml in self.measured
        ]
        rows += [
            {"age": f.target_age, "simulated": True, "scenario": f.scenario.name, **f.columns, "note": self.note(f)}
            for f in self.forecasts
        ]
        return pd.DataFrame(rows).fillna({"note": " ".join(self.notes)})
