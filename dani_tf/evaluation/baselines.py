"""The baseline methods with which a model's forecasts are compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dani_tf.models.ageing.model import AgeingModel
from dani_tf.models.loader import load_model
from dani_tf.progression.records import compute_typical_rates, has_follow_ups
from data_tools.cohort.cohort import DIAGNOSES
from data_tools.dataset.manifest import PreparedData, list_follow_up_pairs
from data_tools.errors import require


@dataclass(frozen=True, eq=False)
class Baselines:
    """The baselines that are fitted or loaded. Rates are yearly changes of log volume, in the order of `regions`.

    Attributes:
        rates: The rates of the whole cohort.
        rates_by_diagnosis: The rates of the training subjects by baseline diagnosis. It is empty without follow-ups.
        bundled: The bundled model, unless it is the one being scored or the data is aligned.
    """

    regions: Sequence[str]
    rates: np.ndarray
    rates_by_diagnosis: Mapping[str, np.ndarray]
    bundled: AgeingModel | None

    @classmethod
    def from_data(cls, data: PreparedData, model: AgeingModel | None) -> Self:
        """Fit the rates to the training subjects of `data`. If it has none, use the rates of `model`."""
        subjects = data.group_by_subject("train")
        regions = data.space.regions
        require(
            subjects or model, f"{data.directory} has no training subjects, to which the baselines' rates are fitted."
        )
        rates = (
            np.array(model.metadata.typical_rates)
            if model and not subjects
            else compute_typical_rates(subjects, regions)
        )
        longitudinal_subjects = (
            [visits for visits in subjects if list_follow_up_pairs(visits)] if has_follow_ups(subjects) else []
        )
        subjects_by_diagnosis = {
            name: [visits for visits in longitudinal_subjects if visits[0].diagnosis == name] for name in DIAGNOSES
        }
        rates_by_diagnosis = {
            name: compute_typical_rates(group, regions, longitudinal=True)
            for name, group in subjects_by_diagnosis.items()
            if group
        }
        bundled = None if data.space.aligned else load_model()
        is_scored = bundled and model and bundled.fingerprint == model.fingerprint
        return cls(regions, rates, rates_by_diagnosis, None if is_scored else bundled)

    def compute_volume_ratios(self, diagnosis: str, years: float) -> dict[str, dict[str, float]]:
        """Return, for each rate baseline, each region's volume after `years` over its baseline volume."""
        rates = {"constant_rate": self.rates}
        if self.rates_by_diagnosis:
            rates["diagnosis_rate"] = self.rates_by_diagnosis.get(diagnosis, self.rates)
        # A model of format 1 has rates for the whole structures alone, which come first.
        return {
            method: dict(zip(self.regions, np.exp(method_rates * years).tolist(), strict=False))
            for method, method_rates in rates.items()
        }
