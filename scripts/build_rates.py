"""Derive the bundled table of published rates: python scripts/build_rates.py DATA

DATA/norms holds NiChart's centiles and the cortical pattern of Tustison et al. All rates are in percent a year.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from dani_tf.assets import PUBLISHED_RATES
from dani_tf.progression.rate_file import write_rates
from dani_tf.progression.rate_table import REFERENCE_AGE, Rate, RateTable

AGES = np.array([20, 35, 50, 60, 75, 95])
PATIENT_AGES = AGES >= 50
# A cross-sectional trend is the slope over this many years on each side of an age.
HALF_WINDOW_YEARS = 8
HEALTHY_BRAIN = np.array([-0.1, -0.2, -0.38, -0.5, -0.53, -0.65])
SULCAL_RATE = 2.6
SULCAL_TREND = 2.0
# A follow-up figure for the old is blended in from middle age on.
BLEND = np.interp(AGES, [35, REFERENCE_AGE], [0, 1])
# Dementia's excess over healthy ageing, as a fraction of that at 75.
EXCESS_BY_AGE = np.interp(AGES, [50, 60, REFERENCE_AGE, 95], [1.5, 1.4, 1, 0.45])
AT_75 = list(AGES).index(REFERENCE_AGE)

# Each region's variable in the norms. `_L` stands for both sides.
TISSUE_VARIABLES = {
    "frontal_cortex": "Frontal_GM_L",
    "parietal_cortex": "Parietal_GM_L",
    "temporal_cortex": "Temporal_GM_L",
    "occipital_cortex": "Occipital_GM_L",
    "cingulate_cortex": "LimbicCingulate_GM_L",
    "insular_cortex": "FrontalInsular_GM_L",
    "entorhinal_cortex": "EntorhinalArea_L",
    "parahippocampal_cortex": "ParahippocampalGyrus_L",
    "fusiform_cortex": "FusiformGyrus_L",
    "inferior_temporal_cortex": "InferiorTemporalGyrus_L",
    "precuneus": "Precuneus_L",
    "posterior_cingulate_cortex": "PosteriorCingulateGyrus_L",
    "hippocampus": "Hippocampus_L",
    "amygdala": "Amygdala_L",
    "thalamus": "ThalamusProper_L",
    "caudate": "Caudate_L",
    "putamen": "Putamen_L",
    "pallidum": "Pallidum_L",
    "accumbens": "AccumbensArea_L",
    "ventral_diencephalon": "VentralDC_L",
    "cerebellar_cortex": "CerebellumExterior_L",
    "cerebellar_white_matter": "Cerebellum_WM_L",
    "brainstem": "BrainStem",
}
CSF_VARIABLES = {
    "ventricles": "LateralVentricle_L",
    "temporal_horn": "InfLatVentricle_L",
    "third_ventricle": "3rdVentricle",
    "fourth_ventricle": "4thVentricle",
}
# The regions of the cortical pattern that make up each of ours.
PATTERN = {
    "frontal_cortex": "frontal|pars |precentral|paracentral",
    "parietal_cortex": "parietal|postcentral|precuneus|supramarginal",
    "temporal_cortex": "temporal|fusiform|parahippocampal|entorhinal",
    "occipital_cortex": "^cuneus|occipital|lingual|pericalcarine",
    "cingulate_cortex": "cingulate",
    "insular_cortex": "insula",
    "entorhinal_cortex": "entorhinal",
    "parahippocampal_cortex": "parahippocampal",
    "fusiform_cortex": "fusiform",
    "inferior_temporal_cortex": "inferior temporal",
    "precuneus": "precuneus",
    "posterior_cingulate_cortex": "posterior cingulate|isthmus",
}
LOBES = list(PATTERN)[:6]

BARNES = "Barnes 2009, Neurobiol Aging 30:1711"
COVER = "Cover 2011, Psychiatry Res 193:182"
SLUIMER = "Sluimer 2008, Radiology 248:590"
FOTENOS = "Fotenos 2005, Neurology 64:1032"
FJELL = "Fjell 2009, J Neurosci 29:15223"
META = "Tabatabaei-Jafari 2015, Alzheimers Dement (Amst)"
CEREBELLUM = "Tabatabaei-Jafari 2017, Hum Brain Mapp"
JACK = "Jack 1998, Neurology 51:993, not confirmed"
DU = "Du 2004, Neurology 62:422, not confirmed"
NESTOR = "Nestor 2008, Brain 131:2443, six months doubled, not confirmed"
TREND = "Derived: the trend across people in NiChart's norms"
WHITE_MATTER_NOTE = "Cerebral white matter takes what the other rows leave."
AGE_DEPENDENCE_NOTE = (
    "The excess over CN falls with age (Hua 2010, PMC2927200; Holland 2012, PLoS One e42325); how fast is a guess, "
    "and the same in every row."
)
# At 75: the longitudinal rate, its standard deviation between subjects, and the source.
LONGITUDINAL_RATES = {
    "CN": {
        "hippocampus": (-1.12, 1.38, f"mean of -1.41 ({BARNES}), -0.84 ({FJELL}, quoted elsewhere) and -1.12 (Fraser "
                                     f"2015, NeuroImage 112:364, quoted elsewhere). SD: {JACK}."),
        "entorhinal_cortex": (-0.95, None, f"mean of -1.4 ({DU}) and temporal cortex's -0.5 ({FJELL})."),
        "thalamus": (-0.69, None, f"{FJELL}, quoted elsewhere."),
        "putamen": (-0.43, None, f"{FJELL}, quoted elsewhere."),
        "ventricles": (3.7, None, f"mean of 4.4 ({FJELL}, quoted elsewhere) and 3.0 ({NESTOR})."),
    },
    "MCI": {
        "total_brain": (-1.10, 0.9, f"mean of -1.15 ({COVER}), -1.2 ({SLUIMER}, with the SD) and 1.8 times CN "
                                    f"({META}). {AGE_DEPENDENCE_NOTE} {WHITE_MATTER_NOTE}"),
        "hippocampus": (-2.5, None, f"mean of -2.55 (Jack 2000, Neurology 55:484) and 2.2 times CN ({META})."),
        "entorhinal_cortex": (-2.7, None, f"between 1.5 times CN ({META}) and the cortical pattern's -4.5. A guess."),
        "ventricles": (6.8, None, f"{NESTOR}."),
        "temporal_horn": (9.0, None, "a guess, half way from CN to AD."),
    },
    "AD": {
        "total_brain": (-1.57, 0.9, f"mean of -1.84 ({COVER}), -1.9 ({SLUIMER}, with the SD) and -0.98 in very mild "
                                    f"AD ({FOTENOS}). {AGE_DEPENDENCE_NOTE} {WHITE_MATTER_NOTE}"),
        "hippocampus": (-4.66, 1.92, f"{BARNES}. SD: {JACK}."),
        "ventricles": (9.3, None, f"mean of 11.4 ({NESTOR}), 9 (de Leon 1989, AJR 152:1257, quoted elsewhere) and 7.4 "
                                  "(the middle of the range in Cash 2015, NeuroImage 123:149, not confirmed)."),
        "temporal_horn": (13.0, None, f"CN plus the excess of 8.0 in {JACK}."),
    },
}  # fmt: skip
Rows = dict[str, tuple[np.ndarray, float | None, str]]


class Norms:
    """Median volumes by age, for a head of one size."""

    def __init__(self, directory: Path) -> None:
        table = pd.read_csv(directory / "centiles-head-size-corrected.csv").drop_duplicates(["VarName", "Age"])
        self.medians = table.pivot(index="Age", columns="VarName", values="centile_50")

    def get_volumes(self, variable: str) -> pd.Series:
        variables = {variable, variable[:-1] + "R"} if variable.endswith("_L") else {variable}
        return self.medians[list(variables)].sum(axis=1)

    def compute_trend(self, *variables: str) -> np.ndarray:
        logs = np.log(sum(map(self.get_volumes, variables)))
        first, last = (np.clip(AGES + side * HALF_WINDOW_YEARS, logs.index[0], logs.index[-1]) for side in (-1, 1))
        return 100 * np.expm1((logs[last].to_numpy() - logs[first].to_numpy()) / (last - first))


def derive_healthy_rates(norms: Norms) -> Rows:
    brain = (
        f"At 35 and 60: Hedman 2012, Hum Brain Mapp 33:1987. At 75: mean of -0.65 ({COVER}), -0.5 ({SLUIMER}, with "
        f"the SD) and -0.45 ({FOTENOS}). At 20 and 95: a guess. {WHITE_MATTER_NOTE}"
    )
    rows: Rows = {"total_brain": (HEALTHY_BRAIN, 0.5, brain)}
    # A cross-sectional trend understates longitudinal loss, so each tissue gets the whole brain's shortfall.
    shortfall = HEALTHY_BRAIN - norms.compute_trend("GM", "WM")
    for region, variable in TISSUE_VARIABLES.items():
        rows[region] = (
            norms.compute_trend(variable) + shortfall,
            None,
            f"{TREND}, plus what follow-ups add to the whole brain.",
        )
    for region, variable in CSF_VARIABLES.items():
        rows[region] = norms.compute_trend(variable), None, f"{TREND}."
    for region, (rate, sd, source) in LONGITUDINAL_RATES["CN"].items():
        trend = rows[region][0]
        rows[region] = trend + BLEND * (rate - trend[AT_75]), sd, f"At 75: {source} Its course with age: {TREND[9:]}."
    sulci = (
        "Derived: at this rate, the fluid that is read from a simulated image's sulci gains the 20% in ten years that "
        "it does across 80 IXI people over 45. Under 60 it follows the whole brain."
    )
    rows["sulcal_csf"] = SULCAL_RATE * np.minimum(HEALTHY_BRAIN / -0.5, 1), None, sulci
    return rows


def derive_patient_rates(diagnosis: str, healthy_rows: Rows, norms: Norms, pattern: pd.Series) -> Rows:
    """Each row is the healthy one plus an excess, which is set at 75."""
    longitudinal = LONGITUDINAL_RATES[diagnosis]
    healthy_rates = {region: rates[AT_75] for region, (rates, _, _) in healthy_rows.items()}
    excess = {region: rate - healthy_rates[region] for region, (rate, _, _) in longitudinal.items()}
    sources = {region: f"At 75: {source}" for region, (_, _, source) in longitudinal.items()}

    def add_excess(regions: str, rate: float | None, source: str) -> None:
        for region in regions.split():
            excess.setdefault(region, excess["total_brain"] if rate is None else rate)
            sources.setdefault(region, source)

    add_excess("amygdala", excess["hippocampus"], "A guess: the hippocampus's excess.")
    add_excess(
        "thalamus caudate putamen pallidum accumbens ventral_diencephalon", None, "A guess: the whole brain's excess."
    )
    for region in ("cerebellar_cortex", "cerebellar_white_matter"):
        ratio = {"MCI": 1.0, "AD": 1.49}[diagnosis]
        add_excess(region, (ratio - 1) * healthy_rates[region], f"At 75: {ratio:g} times CN ({CEREBELLUM}).")
    add_excess("brainstem fourth_ventricle", 0, "A guess: as CN.")
    add_excess("third_ventricle", excess["ventricles"] / 2, "A guess: half of the ventricles' excess.")
    relative_excess = excess["total_brain"] / healthy_rates["total_brain"]
    add_excess(
        "sulcal_csf",
        SULCAL_TREND * relative_excess,
        "A guess: the healthy trend of 2, times the whole brain's excess over its CN rate.",
    )

    # White matter is given the whole brain's excess, so the cortex must make up the rest of the grey matter's.
    volumes = {region: norms.get_volumes(variable)[REFERENCE_AGE] for region, variable in TISSUE_VARIABLES.items()}
    others = [region for region in TISSUE_VARIABLES if region not in PATTERN and region != "brainstem"]
    cortical_loss = sum(volumes[region] * excess["total_brain"] for region in [*LOBES, *others])
    cortical_loss -= sum(volumes[region] * excess[region] for region in others)
    weights = {region: pattern[pattern.index.str.contains(expression)].mean() for region, expression in PATTERN.items()}
    # The entorhinal cortex is too small to count as a full share of its lobe.
    weights["temporal_cortex"] = pattern[pattern.index.str.contains("temporal|fusiform|parahippocampal")].mean()
    scale = cortical_loss / sum(volumes[lobe] * weights[lobe] for lobe in LOBES)
    pattern_source = "Derived: the whole brain's excess, shared by the pattern in Tustison 2019, J Alzheimers Dis."
    for region, weight in weights.items():
        add_excess(region, scale * weight, pattern_source)
    return {
        region: (rates + excess[region] * EXCESS_BY_AGE, longitudinal.get(region, (0, None))[1], sources[region])
        for region, (rates, _, _) in healthy_rows.items()
    }


def main(data: Path) -> None:
    norms = Norms(data / "norms")
    pattern = pd.read_csv(data / "norms" / "cortical-pattern.csv", index_col=0).iloc[:, 0]
    healthy_rows = derive_healthy_rates(norms)
    smc_source = f"As CN in every region: -0.7 in 27 people was not told apart from CN's -0.5 in 10 ({SLUIMER})."
    tables = {"CN": healthy_rows, "SMC": {"total_brain": (HEALTHY_BRAIN, 0.7, smc_source)}}
    tables |= {diagnosis: derive_patient_rates(diagnosis, healthy_rows, norms, pattern) for diagnosis in ("MCI", "AD")}
    rows = {}
    for diagnosis, diagnosis_rows in tables.items():
        age_mask = PATIENT_AGES | (diagnosis in ("CN", "SMC"))
        rows[diagnosis] = {
            region: Rate(AGES[age_mask].tolist(), (rates[age_mask].round(2) + 0.0).tolist(), sd, source)
            for region, (rates, sd, source) in diagnosis_rows.items()
        }
    write_rates(PUBLISHED_RATES, RateTable(rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
