"""The result of an ageing model at one target age, and the interface that predicts it for one subject."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import nibabel as nib
import numpy as np

from dani_tf.progression.model import PredictionLimits, Subject
from dani_tf.progression.scenario import MAIN_SCENARIO, Scenario
from data_tools.imaging.image import Scan
from data_tools.phantom.rescan import Rescan


def build_volume_columns(volumes: dict[str, float]) -> dict[str, float | None]:
    """Build the `<region>_ml` columns. An absent region has no column, and an invalid one has an empty cell."""
    return {f"{region}_ml": None if np.isnan(ml) else round(ml, 5) for region, ml in volumes.items() if ml}


@dataclass(frozen=True, eq=False, repr=False)
class Forecast:
    """One brain at `target_age`. Only the voxels of `mask` are stored, so many forecasts fit in memory.

    Attributes:
        scan: The baseline scan.
        mask: The voxels that may change.
        intensity_change: (voxel of `mask`,), in the scan's units.
        target_age: In years.
        scenario: The main forecast or a what-if.
        volumes: The millilitres by region, with NaN for an invalid one.
        compute_displacement: Returns (3, voxel of `mask`), in voxels, from each voxel to its source. DANI-Net has none.
        intervals: The 90% limits of `volumes`.
        missing_intervals_reason: Why `intervals` is empty, if it is.
        intervals_note: The provenance of `intervals`, if they are not calibrated.
        rescan: The simulated acquisition, whose pose, bias field and noise are applied to `image`.
    """

    scan: Scan
    mask: np.ndarray
    intensity_change: np.ndarray
    target_age: float
    scenario: Scenario
    volumes: dict[str, float]
    compute_displacement: Callable[[], np.ndarray] | None = None
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    missing_intervals_reason: str = ""
    intervals_note: str = ""
    rescan: Rescan | None = None

    def __repr__(self) -> str:
        what_if = f", what if {self.scenario.name}" if self.scenario.name else ""
        return f"<Forecast at age {self.target_age:g}{what_if}: ventricles {self.volumes['ventricles']:.2f} mL>"

    def attach_limits(self, limits: PredictionLimits) -> Self:
        """Return this forecast with `limits` as intervals in millilitres."""
        if not limits.log_limits:
            return replace(self, missing_intervals_reason=limits.note)
        intervals = {
            region: tuple((ml * np.exp(limits.log_limits[region])).tolist())
            for region, ml in self.volumes.items()
            if region in limits.log_limits
        }
        return replace(self, intervals=intervals, intervals_note=limits.note)

    @property
    def columns(self) -> dict[str, float | None]:
        """The volumes and their intervals, named as in `forecast.csv`."""
        interval_columns = {
            f"{region}_ml_{suffix}": round(ml, 5)
            for region, limits in self.intervals.items()
            if np.isfinite(limits).all()
            for suffix, ml in zip(("low", "high"), limits, strict=True)
        }
        return build_volume_columns(self.volumes) | interval_columns

    def add_intensity_change(self, values: np.ndarray) -> np.ndarray:
        """Return a copy of `values` (slice, row, column) with `intensity_change` added."""
        result = values.copy()
        result.reshape(-1)[np.flatnonzero(self.mask)] += self.intensity_change
        return result

    @property
    def image(self) -> nib.Nifti1Image:
        """The forecast with the input's shape, affine, orientation and units."""
        description = f"SIMULATED by dani: age {self.target_age:g} {self.scenario.name}".strip() + "; not a real scan"
        if self.rescan:
            change = self.add_intensity_change(np.zeros_like(self.scan.voxels))
            return self.scan.to_nifti(self.rescan.simulate_acquisition(self.scan, change), description=description)
        return self.scan.to_nifti(self.add_intensity_change(self.scan.voxels), description=description)


class SubjectPredictor(ABC):
    """One subject's scan, with the part of the model's computation that is common to all target ages."""

    @abstractmethod
    def predict_forecast(self, target_age: float, scenario: Scenario = MAIN_SCENARIO) -> Forecast:
        """Predict the image and the volumes at `target_age`, without prediction intervals. It is thread-safe."""

    def predict_volumes(self, subject: Subject, target_age: float) -> dict[str, float]:
        """Predict the millilitres by region. `subject` is this predictor's, with any history and covariates."""
        return self.predict_forecast(target_age).volumes

    def select_spatial_consistency(self, enabled: bool) -> Self:
        """Return this predictor with or without DANI-Net's blending of slice models. Other models ignore it."""
        return self
