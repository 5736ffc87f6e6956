"""The `AgeingModel` of the `fast` preset, which deforms the scan along stationary velocity fields."""

from functools import cached_property

import numpy as np

from dani_tf.models.ageing.forecast import SubjectPredictor
from dani_tf.models.ageing.model import AgeingModel
from dani_tf.models.velocity_net.network_predictor import NetworkPredictor
from dani_tf.progression.model import Subject
from dani_tf.training.saved_model import SavedModel
from data_tools.preprocessing.normalisation import PreparedScan
from data_tools.runtime.startup import load_tensorflow

# A model with a rate table has a second SavedModel here, with only the signatures that its predictor calls. It loads a
# second faster than the complete one.
STEPS_DIRECTORY = "assets.extra/steps"


class VelocityNetModel(AgeingModel):
    has_displacement_field = True

    @cached_property
    def saved_model(self) -> SavedModel:
        """The complete SavedModel."""
        return SavedModel(self.directory)

    @cached_property
    def _predictor_model(self) -> SavedModel:
        directory = self.directory / STEPS_DIRECTORY
        return SavedModel(directory) if directory.exists() else self.saved_model

    def preload_networks(self) -> None:
        _ = self._predictor_model

    def create_predictor(
        self, prepared: PreparedScan, subject: Subject, labels: np.ndarray | None = None
    ) -> SubjectPredictor:
        if self.metadata.rate_table is None:
            return NetworkPredictor(self._predictor_model, self.metadata, prepared, subject, labels)
        load_tensorflow()
        from dani_tf.models.velocity_net.table_predictor import RateTablePredictor

        return RateTablePredictor(self._predictor_model, self.metadata, prepared, subject, labels)
