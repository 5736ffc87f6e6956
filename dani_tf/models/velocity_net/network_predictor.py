"""The predictor of a model without a rate table, whose network determines both the pattern and the amount of change.

Those are the models of aligned cohorts, which have no atlas, and all models of format 1.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import ndimage

from dani_tf.models.ageing.forecast import Forecast, SubjectPredictor
from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.progression.model import Subject
from dani_tf.progression.scenario import MAIN_SCENARIO, Scenario
from dani_tf.training.saved_model import SavedModel
from data_tools.anatomy.clustering import CSF
from data_tools.anatomy.label_schema import LABEL_COUNT
from data_tools.cohort.cohort import DIAGNOSES
from data_tools.imaging.grid import compute_bounding_box, transform_points
from data_tools.imaging.resampling import build_trilinear_matrix
from data_tools.preprocessing.normalisation import PreparedScan
from data_tools.runtime.parallel import map_in_parallel

# Volumes are estimated from at most this many evenly spaced voxels.
_MAX_VOLUME_SAMPLES = 500_000
# The margin of the cubic spline around the mask.
_MARGIN_VOXELS = 6
# The upper bound on a voxel's displacement, as a fraction of its distance from the edge of the mask.
_MAX_DEPTH_FRACTION = 0.8


def limit_displacement(displacement: Any, lengths_mm: Any, depth_mm: Any) -> Any:
    """Saturate `displacement` (3, n) smoothly, so that no source lies outside the mask. It takes arrays or tensors."""
    return displacement * (1 + (lengths_mm / (_MAX_DEPTH_FRACTION * depth_mm)) ** 4) ** -0.25


class NetworkPredictor(SubjectPredictor):
    """Runs the network once. Each age then costs one integration of its velocities, and one cubic resampling."""

    def __init__(
        self,
        saved_model: SavedModel,
        metadata: ModelMetadata,
        prepared: PreparedScan,
        subject: Subject,
        labels: np.ndarray | None,
    ) -> None:
        self._saved_model = saved_model
        self._progression = metadata.progression
        self._regions = metadata.space.get_regions(subject.volumes.source)
        self._scan = prepared.scan
        self._subject = subject
        self._mask = prepared.labels > 0

        box = compute_bounding_box(self._mask, _MARGIN_VOXELS)
        grid = self._scan.grid.crop_to_box(box)
        mask = self._mask[box]
        signal = self._scan.signal[box]
        self._voxels = np.array(np.nonzero(mask), np.float32)
        self._baseline_signal = signal[mask]
        # The skull is fixed, so CSF replaces the tissue that recedes from the edge of the mask.
        self._labels = np.where(mask, (prepared.labels if labels is None else labels)[box], np.uint8(CSF))
        self._samples = slice(None, None, 1 + self._voxels.shape[1] // _MAX_VOLUME_SAMPLES)
        self._baseline_counts = np.bincount(self._labels[mask][self._samples], minlength=LABEL_COUNT)

        outputs = saved_model("velocities", image=prepared.image[None])
        self._velocities = outputs["velocities"]
        velocity_grid = prepared.normalisation.grid.downsample_blocks(outputs["stride"], self._velocities.shape[3:])
        self._vectors_to_scan = np.float32(velocity_grid.get_transform_to(grid)[:3, :3])
        to_velocity_grid = grid.get_transform_to(velocity_grid)
        jobs: list[Callable] = [
            lambda: np.float32(ndimage.distance_transform_edt(mask, sampling=grid.voxel_mm)[mask]),
            lambda: build_trilinear_matrix(transform_points(to_velocity_grid, self._voxels), velocity_grid.shape),
            lambda: ndimage.spline_filter(np.squeeze(signal), output=np.float32),
        ]
        self._depth_mm, self._upsampling_matrix, self._spline_coefficients = map_in_parallel(operator.call, jobs)

    def predict_volumes(self, subject: Subject, target_age: float) -> dict[str, float]:
        integration_times = self._compute_integration_times(subject, target_age, MAIN_SCENARIO)
        return self._compute_warped_volumes(self._compute_displacement(integration_times))

    def predict_forecast(self, target_age: float, scenario: Scenario = MAIN_SCENARIO) -> Forecast:
        integration_times = self._compute_integration_times(self._subject, target_age, scenario)
        compute_displacement = partial(self._compute_displacement, integration_times)
        displacement = compute_displacement()
        intensity_change = np.zeros(displacement.shape[1], np.float32)
        if integration_times.any():
            # The spline of a single slice has only two axes.
            sources = (self._voxels + displacement)[np.array(self._labels.shape) > 1]
            warped = ndimage.map_coordinates(
                self._spline_coefficients, sources, order=3, mode="mirror", prefilter=False
            )
            intensity_change = np.maximum(warped, 0) - self._baseline_signal
        volumes = self._compute_warped_volumes(displacement)
        return Forecast(self._scan, self._mask, intensity_change, target_age, scenario, volumes, compute_displacement)

    def _compute_integration_times(self, subject: Subject, target_age: float, scenario: Scenario) -> np.ndarray:
        """Compute the integration time (1, velocity) of each velocity field, from the baseline to `target_age`."""
        starts, ends, diagnoses = zip(*scenario.split_interval(subject.age, target_age, subject.diagnosis), strict=True)
        indices = [DIAGNOSES.index(diagnosis) for diagnosis in diagnoses]
        times = self._saved_model("travel", age=starts, target_age=ends, diagnosis=indices)["travel"]
        return self._progression.estimate_rate_factor(subject) * scenario.rate_factor * times.sum(axis=0, keepdims=True)

    def _compute_displacement(self, integration_times: np.ndarray) -> np.ndarray:
        """Compute the displacement (3, voxel of the mask) from each voxel to its source, in the scan's voxels."""
        coarse = self._saved_model("offsets", velocities=self._velocities, travel=integration_times)["offsets"]
        displacement = np.ascontiguousarray(
            (self._upsampling_matrix @ (coarse.reshape(-1, 3) @ self._vectors_to_scan.T)).T
        )
        lengths_mm = np.sqrt(np.float32(self._scan.grid.voxel_mm**2) @ np.square(displacement))
        return limit_displacement(displacement, lengths_mm, self._depth_mm)

    def _compute_warped_volumes(self, displacement: np.ndarray) -> dict[str, float]:
        """Compute the millilitres by region of the labels, warped trilinearly so that they are smooth in age."""
        sources = self._voxels[:, self._samples] + displacement[:, self._samples]
        matrix = build_trilinear_matrix(sources, self._labels.shape)
        counts = np.bincount(self._labels.take(matrix.indices), matrix.data, LABEL_COUNT)
        change_ml = (counts - self._baseline_counts) * self._samples.step * self._scan.grid.voxel_ml
        volumes = self._subject.volumes
        return replace(volumes, ml_by_label=volumes.ml_by_label + change_ml).to_dict(self._regions)
