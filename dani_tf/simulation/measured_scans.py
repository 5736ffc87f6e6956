"""Measures a subject's input scans: the baseline, which is aged, and the earlier ones, which give the history."""

from dataclasses import dataclass

import numpy as np

from dani_tf.analysis.brain_crop import BrainCrop, QuantisedImage
from dani_tf.models.segmenter.inference import HEAD_MODELS
from dani_tf.morphometry.visits import compare_visits
from dani_tf.simulation.request import InputScan
from data_tools.anatomy.label_reader import read_labels
from data_tools.anatomy.regional_volumes import COHORT_LABELS, RegionalVolumes
from data_tools.errors import require
from data_tools.io.image_reader import read_scan
from data_tools.preprocessing.normalisation import PreparedScan
from data_tools.preprocessing.reference_space import ReferenceSpace


@dataclass(frozen=True, eq=False)
class MeasuredScan:
    """An input scan, its `labels`, which are dani's or the cohort's, and their `volumes`."""

    prepared: PreparedScan
    labels: np.ndarray
    volumes: RegionalVolumes


@dataclass(frozen=True, eq=False)
class EarlierScan:
    """A scan of the history, registered to the baseline.

    Attributes:
        age: The age at the scan, in years.
        diagnosis: The diagnosis at the scan, if it is known.
        volumes: The millilitres by region.
        log_ventricle_ratio: log(ventricle volume in this scan / ventricle volume at the baseline).
        brain: The image for the viewer, in the baseline's world coordinates.
        is_simulated: Whether its header marks it as simulated.
        is_in_history: Whether the rate factor uses it. A scan with an implausible change is excluded.
    """

    age: float
    diagnosis: str | None
    volumes: dict[str, float]
    log_ventricle_ratio: float
    brain: QuantisedImage
    is_simulated: bool
    is_in_history: bool = False


@dataclass(frozen=True)
class ScanMeasurer:
    """Measures all of one subject's scans by one method.

    Attributes:
        space: The model's reference space.
        source: The source of the volumes: `CROSS_SECTIONAL` or `COHORT_LABELS`.
        label_scheme: The numbering of the cohort's labels.
    """

    space: ReferenceSpace
    source: str
    label_scheme: str

    def measure_scan(self, scan: InputScan) -> MeasuredScan:
        """Raises `DaniError` if `scan` cannot be read or fails quality control."""
        prepared = self.space.prepare_scan(read_scan(scan.image), HEAD_MODELS)
        if not (scan.labels and self.source == COHORT_LABELS):
            return MeasuredScan(prepared, prepared.labels, prepared.regional_volumes)
        labels = read_labels(scan.labels, prepared.scan, self.label_scheme)
        volumes = RegionalVolumes.from_labels(labels, prepared.scan.grid.voxel_ml, COHORT_LABELS)
        return MeasuredScan(prepared, labels, volumes.invalidate_regions(prepared.regional_volumes.invalid_regions))

    def compare_scan(self, scan: InputScan, baseline: PreparedScan) -> EarlierScan:
        """Measure an earlier `scan` by registration to `baseline`, which is more precise than two segmentations.

        Volumes of the cohort's labels are reported unchanged. Raises `DaniError` if `scan` cannot be used.
        """
        measured = self.measure_scan(scan)
        earlier = measured.prepared
        is_duplicate = np.array_equal(earlier.quantised_image, baseline.quantised_image)
        require(not is_duplicate, "It is the same image as the latest scan.")
        change = compare_visits(self.space, baseline, earlier)
        volumes = change.apply_to_volumes(baseline.regional_volumes)
        volumes = volumes.invalidate_regions(earlier.regional_volumes.invalid_regions)
        ventricle_ml = volumes.get_valid_ml("ventricles")
        require(ventricle_ml > 0, "The ventricles cannot be measured in both scans.")
        crop = BrainCrop.from_scan(earlier.scan, earlier.labels, earlier.normalisation)
        reported_volumes = measured.volumes if self.source == COHORT_LABELS else volumes
        return EarlierScan(
            age=scan.age,
            diagnosis=scan.diagnosis,
            volumes=reported_volumes.to_dict(self.space.get_regions(self.source)),
            log_ventricle_ratio=float(np.log(ventricle_ml / baseline.regional_volumes.sum_region("ventricles"))),
            brain=crop.extract_brain(earlier.scan.signal).apply_transform(change.transform.inverse.matrix),
            is_simulated=earlier.scan.is_simulated,
        )
