"""Synthetic volumes, records and rate files for the tests of the progression models."""

from dataclasses import dataclass

import numpy as np

from data_tools.anatomy.label_schema import REGION_LABELS
from data_tools.anatomy.regional_volumes import CROSS_SECTIONAL, RegionalVolumes


def build_label_volumes(ml_by_region):
    """Divide each region's volume equally among its labels. Later regions overwrite earlier ones."""
    ml_by_label = np.zeros(256)
    for region, ml in ml_by_region.items():
        ml_by_label[list(REGION_LABELS[region])] = ml / len(REGION_LABELS[region])
    return ml_by_label


HEAD_ML = build_label_volumes(
    {
        "intracranial": 400,
        "frontal_cortex": 180,
        "other_temporal_cortex": 70,
        "cerebral_white_matter": 450,
        "cortical_csf": 200,
        "ventricles": 8,
        "other_lateral_ventricle": 30,
        "hippocampus": 7,
        "entorhinal_cortex": 5,
    }
)


@dataclass(eq=False)
class FakeRecord:
    subject: str
    age: float
    diagnosis: str
    ml: np.ndarray
    invalid_regions: tuple[str, ...] = ()
    field_strength: None = None

    def get_regional_volumes(self, source=CROSS_SECTIONAL):
        return RegionalVolumes(self.ml, source, frozenset(self.invalid_regions))


def write_rate_file(directory, *lines):
    path = directory / "user_rates.csv"
    path.write_text("\n".join(lines), "utf-8")
    return path
