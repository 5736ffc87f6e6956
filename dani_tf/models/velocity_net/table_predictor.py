"""The predictor of a model with a rate table: the progression model gives the volumes, and the solver the image."""

import bisect
import math
from contextlib import nullcontext
from dataclasses import replace
from threading import Lock

import numpy as np

from dani_tf.deformation.deformable_scan import DeformableScan, Deformation, is_large_mask
from dani_tf.deformation.partial_volume import build_ageing_csf_matrix
from dani_tf.deformation.prior import DeformationPrior, build_network_prior
from dani_tf.deformation.solver import FORECAST_TOLERANCE
from dani_tf.models.ageing.forecast import Forecast, SubjectPredictor
from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.progression.model import Subject
from dani_tf.progression.rate_table import HEALTHY_DIAGNOSIS
from dani_tf.progression.scenario import MAIN_SCENARIO, Scenario
from dani_tf.training.saved_model import SavedModel
from data_tools.anatomy.csf import OUTER_CSF, SULCAL_CSF
from data_tools.anatomy.label_schema import get_labels
from data_tools.anatomy.regional_volumes import RegionalVolumes
from data_tools.cohort.cohort import DIAGNOSES
from data_tools.errors import ConvergenceError
from data_tools.preprocessing.normalisation import PreparedScan


class RateTablePredictor(SubjectPredictor):
    """Solves for the deformation that has the predicted volumes, with the network's velocities as its prior."""

    def __init__(
        self,
        saved_model: SavedModel,
        metadata: ModelMetadata,
        prepared: PreparedScan,
        subject: Subject,
        labels: np.ndarray | None,
    ) -> None:
        self.prepared = prepared
        self.subject = subject
        self._saved_model = saved_model
        self._metadata = metadata
        self._regions = metadata.space.get_regions(subject.volumes.source)
        self._setup_lock = Lock()
        # The solver's memory is large enough on a large mask that its forecasts run one at a time.
        self._forecast_lock = Lock() if is_large_mask(prepared.labels) else nullcontext()
        self._solver_inputs: tuple[DeformableScan, DeformationPrior] | None = None
        self._solver_labels = prepared.labels
        self._solver_volumes = subject.volumes
        if labels is not None:
            # Other segmenters omit the cortical CSF, or do not separate its sulcal part, so dani's is used.
            csf_labels = np.where(prepared.labels == SULCAL_CSF, SULCAL_CSF, OUTER_CSF) * (prepared.labels > 0)
            is_csf = np.isin(labels, (0, *get_labels("csf")))
            self._solver_labels = np.where(is_csf, csf_labels, labels).astype(np.uint8)
            self._solver_volumes = RegionalVolumes.from_labels(self._solver_labels, prepared.scan.grid.voxel_ml)

    def predict_volumes(self, subject: Subject, target_age: float) -> dict[str, float]:
        log_changes = self._predict_log_changes(subject, target_age, MAIN_SCENARIO)
        return subject.volumes.scale_labels(np.exp(log_changes)).to_dict(self._regions)

    def predict_forecast(self, target_age: float, scenario: Scenario = MAIN_SCENARIO) -> Forecast:
        """Raises `ConvergenceError`, which names the furthest feasible age, if the solver does not converge."""
        with self._forecast_lock:
            ratios, deformation = self.solve_deformation(target_age, scenario)
            if not deformation.converged:
                what_if = f" with the what-if {scenario.name}" if scenario.name else ""
                raise ConvergenceError(
                    f"The image at age {target_age:g}{what_if} cannot be made: no deformation of this scan was found "
                    "that gives the forecast volumes without folding. "
                    f"The furthest age that works is {self._find_furthest_age(target_age, scenario):g}."
                )
            intensity_change = deformation.compute_intensity_change()
            deformation = replace(deformation, image_displacement=None)

        def compute_displacement() -> np.ndarray:
            reconciled = deformation.reconcile_volumes(ratios)
            return (reconciled if reconciled.converged else deformation).compute_displacement()

        volumes = self.subject.volumes.scale_labels(ratios).to_dict(self._regions)
        scan, mask = self.prepared.scan, deformation.scan.mask
        return Forecast(scan, mask, intensity_change, target_age, scenario, volumes, compute_displacement)

    def solve_deformation(self, target_age: float, scenario: Scenario) -> tuple[np.ndarray, Deformation]:
        """Return the predicted volume ratios by label (256,), and the solver's deformation for them."""
        # The solver is set up on first use, because `predict_volumes` does not need it.
        with self._setup_lock:
            self._solver_inputs = self._solver_inputs or self._build_solver_inputs()
        deformable, prior = self._solver_inputs
        log_changes = self._predict_log_changes(self.subject, target_age, scenario)
        return np.exp(log_changes), deformable.solve_deformation(log_changes, FORECAST_TOLERANCE, prior)

    def _predict_log_changes(self, subject: Subject, target_age: float, scenario: Scenario) -> np.ndarray:
        subject = replace(subject, volumes=self._solver_volumes)
        return self._metadata.progression.predict_log_changes(subject, target_age, scenario)

    def _build_solver_inputs(self) -> tuple[DeformableScan, DeformationPrior]:
        scan = self.prepared.scan
        age, diagnosis = self.subject.age, self.subject.diagnosis
        deformable = DeformableScan(scan, self._solver_labels, build_ageing_csf_matrix(scan.grid.voxel_mm))
        outputs = self._saved_model("velocities", image=self.prepared.image[None])
        velocities = outputs["velocities"]
        index = DIAGNOSES.index(diagnosis if diagnosis in DIAGNOSES else HEALTHY_DIAGNOSIS)
        integration_times = self._saved_model("travel", age=[age], target_age=[age + 1], diagnosis=[index])["travel"]
        velocity_grid = self.prepared.normalisation.grid.downsample_blocks(outputs["stride"], velocities.shape[3:])
        return deformable, build_network_prior(
            deformable.solver.integrator,
            velocities,
            integration_times,
            deformable.solver_grid.get_transform_to(velocity_grid),
            is_longitudinal=self._metadata.has_follow_ups,
        )

    def _find_furthest_age(self, failed_age: float, scenario: Scenario) -> float:
        """Bisect for an integer age short of `failed_age` at which the solver converges, or else the baseline age."""
        baseline_age = self.subject.age
        low, high = sorted((baseline_age, failed_age))
        ages = sorted(range(math.floor(low) + 1, math.ceil(high)), key=lambda age: abs(age - baseline_age))
        index = bisect.bisect(ages, False, key=lambda age: not self.solve_deformation(age, scenario)[1].converged)
        return ages[index - 1] if index else baseline_age
