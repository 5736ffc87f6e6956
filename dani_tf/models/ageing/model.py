"""The interface of a trained ageing model, which `velocity_net` and `dani_net` implement."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from dani_tf.models.ageing.forecast import Forecast, SubjectPredictor
from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.progression.model import Subject
from dani_tf.progression.rate_file import read_rates
from dani_tf.progression.scenario import MAIN_SCENARIO, Scenario
from dani_tf.training.saved_model import compute_model_fingerprint
from data_tools.io.files import PathLike, compute_digest
from data_tools.preprocessing.normalisation import PreparedScan
from data_tools.runtime.parallel import map_in_parallel


@dataclass(frozen=True, eq=False, repr=False)
class AgeingModel(ABC):
    """An exported ageing model. TensorFlow is not loaded until its networks are needed.

    Attributes:
        metadata: Everything about the model but its weights, such as its diagnoses and its progression model.
        directory: The `saved_model` directory.
    """

    metadata: ModelMetadata
    directory: Path

    # A model that deforms the scan by a displacement field scales that field by a rate factor, and moves labels with
    # it. Only such a model supports what-ifs, ground truth, history, rate tables, intervals and a cohort's labels.
    has_displacement_field: ClassVar[bool]

    @abstractmethod
    def preload_networks(self) -> None:
        """Start loading the networks in the background."""

    @abstractmethod
    def create_predictor(
        self, prepared: PreparedScan, subject: Subject, labels: np.ndarray | None = None
    ) -> SubjectPredictor:
        """Create the predictor of the baseline scan `prepared`. The arguments are as in `predict`."""

    def predict(
        self,
        prepared: PreparedScan,
        subject: Subject,
        target_ages: Sequence[float],
        scenarios: Sequence[Scenario] = (MAIN_SCENARIO,),
        labels: np.ndarray | None = None,
    ) -> list[Forecast]:
        """Predict a subject's images, volumes and prediction intervals, in parallel.

        Args:
            prepared: The baseline scan.
            subject: Its volumes, age and diagnosis, and the subject's covariates and history.
            target_ages: In years.
            scenarios: The main forecast and any what-ifs.
            labels: The cohort's labels on the scan's grid, if `subject.volumes` were measured from those.

        Returns:
            A forecast for each target age of the first scenario, then for each of the second, and so on.
        """
        predictor = self.create_predictor(prepared, subject, labels)
        progression = self.metadata.progression

        def predict_case(case: tuple[Scenario, float]) -> Forecast:
            scenario, target_age = case
            forecast = predictor.predict_forecast(target_age, scenario)
            return forecast.attach_limits(progression.predict_limits(subject, target_age, scenario, forecast.volumes))

        return list(map_in_parallel(predict_case, list(product(scenarios, target_ages))))

    def with_rates(self, table: PathLike) -> Self:
        """Return this model with its rates overridden by those in a CSV file.

        Args:
            table: A table of `diagnosis`, `region` and columns such as `age_75`, in percent a year.

        Example:
            >>> simulate_scan("T1.nii.gz", age=70, diagnosis="FTD", model=Model.load().with_rates("ftd.csv"))
        """
        return replace(self, metadata=self.metadata.override_rates(read_rates(table)))

    @cached_property
    def missing_slices(self) -> str:
        """The indices of the slice models that are not exported yet, such as `0-46, 48`."""
        return ""

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the exported files and of the rate table, which a user may have overridden."""
        rate_table = self.metadata.rate_table
        return compute_digest(compute_model_fingerprint(self.directory), rate_table.to_json() if rate_table else None)
