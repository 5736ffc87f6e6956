"""The `AgeingModel` of the paper's presets, which synthesises each slice with a conditional autoencoder."""

from functools import cached_property

import numpy as np

from dani_tf.models.ageing.forecast import SubjectPredictor
from dani_tf.models.ageing.model import AgeingModel
from dani_tf.models.dani_net.slice_stack import SliceStack
from dani_tf.progression.model import Subject
from data_tools.preprocessing.normalisation import PreparedScan
from data_tools.runtime.startup import load_tensorflow


class DaniNetModel(AgeingModel):
    has_displacement_field = False

    def preload_networks(self) -> None:
        """Do nothing: the predictor loads one slice model at a time."""

    @cached_property
    def missing_slices(self) -> str:
        return SliceStack.from_metadata(self.metadata).format_missing_models(self.directory)

    def create_predictor(
        self, prepared: PreparedScan, subject: Subject, labels: np.ndarray | None = None
    ) -> SubjectPredictor:
        load_tensorflow()
        from dani_tf.models.dani_net.predictor import personalise_slice_models

        return personalise_slice_models(self.directory, self.metadata, prepared, subject)
