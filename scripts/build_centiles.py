"""Fit the bundled centile curves, and score them: python scripts/build_centiles.py DATA PREPARED

DATA/norms holds NiChart's centiles of DLMUSE volumes. PREPARED is the IXI cohort as `scripts/ixi.py` splits it,
prepared with the bundled segmenter. Run this again whenever that segmenter changes.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.polynomial.chebyshev import chebfit
from scipy.special import ndtr

from dani_tf import PreparedData
from dani_tf.assets import CENTILES
from dani_tf.progression.normative_model import CENTILE_LEVELS, NormativeModel, normalise_age, try_parse_sex
from data_tools.anatomy.label_schema import PAPER_REGIONS
from data_tools.dataset.manifest import Record
from data_tools.io.files import write_text

DEGREE = 5
GROUPS = {"corrected": "head-size-corrected", "all": "all", "F": "female", "M": "male"}
# Each region's variable in the norms. Where their definitions differ, the gain corrects the volume.
MIDLINE_VARIABLES = {
    "total_brain": "TotalBrain",
    "grey_matter": "GM",
    "peripheral_grey_matter": "GM",
    "white_matter": "WM",
    "ventricles": "Ventricles",
    "third_ventricle": "3rdVentricle",
    "fourth_ventricle": "4thVentricle",
    "brainstem": "BrainStem",
}
BILATERAL_VARIABLES = {
    "lateral_ventricle": "LateralVentricle",
    "temporal_horn": "InfLatVentricle",
    "cerebellar_cortex": "CerebellumExterior",
    "cerebellar_white_matter": "Cerebellum_WM",
    "hippocampus": "Hippocampus",
    "amygdala": "Amygdala",
    "caudate": "Caudate",
    "accumbens": "AccumbensArea",
    "putamen": "Putamen",
    "pallidum": "Pallidum",
    "thalamus": "ThalamusProper",
    "ventral_diencephalon": "VentralDC",
    "cerebral_white_matter": "WM",
    "frontal_cortex": "Frontal_GM",
    "parietal_cortex": "Parietal_GM",
    "temporal_cortex": "Temporal_GM",
    "occipital_cortex": "Occipital_GM",
    "cingulate_cortex": "LimbicCingulate_GM",
    "insular_cortex": "FrontalInsular_GM",
    "entorhinal_cortex": "EntorhinalArea",
    "parahippocampal_cortex": "ParahippocampalGyrus",
    "fusiform_cortex": "FusiformGyrus",
    "inferior_temporal_cortex": "InferiorTemporalGyrus",
    "precuneus": "Precuneus",
    "posterior_cingulate_cortex": "PosteriorCingulateGyrus",
}
VARIABLES = MIDLINE_VARIABLES | {
    f"{side}_{region}": f"{variable}_{side[0].upper()}"
    for region, variable in BILATERAL_VARIABLES.items()
    for side in ("left", "right")
}
ITERATION_COUNT = 4
# Subjects of one scanner vary less than those of many, so the norms are narrowed by no more than this.
MIN_SD_RATIO = 0.9


def fit_centile_curves(norms: Path) -> dict[str, dict[str, Any]]:
    """For each region and group, a polynomial in age for each level, in millilitres."""
    curves: dict[str, dict[str, Any]] = {region: {} for region in VARIABLES}
    for group, name in GROUPS.items():
        table = pd.read_csv(norms / f"centiles-{name}.csv").drop_duplicates(["VarName", "Age"])
        for region, variable in VARIABLES.items():
            rows = table[table["VarName"] == variable]
            ml = rows[[f"centile_{level}" for level in CENTILE_LEVELS]] / 1000
            curves[region][group] = chebfit(normalise_age(rows["Age"]), ml, DEGREE).T.round(4).tolist()
    return curves


def build_subject_models(
    records: Sequence[Record], curves: Any, *, corrected: bool
) -> list[tuple[NormativeModel, float, dict[str, float]]]:
    subjects = []
    for record in (record for record in records if not record.invalid_regions):
        ml = record.get_regional_volumes().to_dict()
        model = NormativeModel(
            try_parse_sex(record.covariates.get("sex")), ml["intracranial"] if corrected else None, curves
        )
        subjects.append((model, record.age, ml))
    return subjects


def calibrate_to_segmenter(curves: dict[str, dict[str, Any]], records: Sequence[Record]) -> None:
    """Fit each region's gain and spread, so that the subjects' z-scores have a median of 0 and unit scale."""
    for name, corrected in (("corrected_match", True), ("plain_match", False)):
        cohort = build_subject_models(records, curves, corrected=corrected)
        for region, region_curves in curves.items():
            region_curves[name] = {"gain": 1.0, "spread": 1.0}
            ratios = [
                ml[region] / model.compute_centile_volumes(region, age)[CENTILE_LEVELS.index(50)]
                for model, age, ml in cohort
            ]
            region_curves[name]["gain"] = round(float(np.median(ratios)), 4)
            for _ in range(ITERATION_COUNT):
                z = [model.compute_z_score(region, max(ml[region], 1e-6), max(age, 20)) for model, age, ml in cohort]
                # The mean absolute z, which is robust to an outlier, is 0.8 for a normal distribution.
                spread = region_curves[name]["spread"] * float(np.mean(np.abs(z)) / np.sqrt(2 / np.pi))
                region_curves[name]["spread"] = round(max(spread, MIN_SD_RATIO), 3)


def print_scores(curves: Any, records: Sequence[Record], *, corrected: bool) -> None:
    cohort = build_subject_models(records, curves, corrected=corrected)
    z = [{region: model.compute_z_score(region, ml[region], age) for region in curves} for model, age, ml in cohort]
    centiles = 100 * ndtr(pd.DataFrame(z, dtype=float).dropna(how="all"))
    table = pd.DataFrame(
        {"median": centiles.median(), "% outside 5-95": 100 * ((centiles < 5) | (centiles > 95)).mean()}
    )
    print(f"{len(centiles)} held-out subjects, {'with' if corrected else 'without'} head size")
    print(table.loc[["total_brain", *PAPER_REGIONS]].round().to_string())
    print(
        f"All {len(table)} regions: medians {table['median'].min():.0f} to {table['median'].max():.0f}, "
        f"{table['median'].between(30, 70).sum()} within 30-70; {table['% outside 5-95'].mean():.1f}% outside 5-95\n"
    )


def main(data: Path, prepared: Path) -> None:
    splits = PreparedData.open(prepared).splits
    curves = fit_centile_curves(data / "norms")
    calibrate_to_segmenter(curves, splits["train"])
    lines = (
        f"{json.dumps(region)}: {json.dumps(region_curves, separators=(',', ':'))}"
        for region, region_curves in curves.items()
    )
    write_text(CENTILES, "{\n" + ",\n".join(lines) + "\n}\n")
    for corrected in (True, False):
        print_scores(curves, [*splits["validation"], *splits["test"]], corrected=corrected)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
