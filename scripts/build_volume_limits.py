"""Derive the bundled floors and ceilings of regional volumes: python scripts/build_volume_limits.py DATA

DATA/norms holds NiChart's centiles. Their segmenter is not dani's, so only their ratios are used: each limit is a
multiple of the structure's volume in the bundled model's typical head.
"""

import sys
from pathlib import Path

import pandas as pd
from build_rates import CSF_VARIABLES, TISSUE_VARIABLES

from dani_tf.assets import VOLUME_LIMITS
from dani_tf.models.loader import load_model
from data_tools.anatomy.label_schema import STRUCTURES
from data_tools.io.csv_writer import write_csv

TYPICAL_AGE = 50
NORM_VARIABLES = (
    TISSUE_VARIABLES | CSF_VARIABLES | {"lateral_ventricle": CSF_VARIABLES["ventricles"], "cerebral_white_matter": "WM"}
)
DERIVED = "Derived: 3.3 SD of log volume from the median of NiChart's norms, at the most extreme age."
JUOTTONEN = "the entorhinal cortex is 40% smaller in early AD (Neurobiol Aging 1998, 19:15)"
HALLIDAY = "atrophy in AD concentrates here (Halliday 2003, Neurobiol Aging 24:797)"
# The norms are of healthy subjects. These factors lower the floors of the structures that AD affects most.
DEMENTIA_FACTORS = {
    "entorhinal_cortex": (0.6, f"The floor is 0.6 times that, as {JUOTTONEN}."),
    **dict.fromkeys(("hippocampus", "amygdala"), (0.6, "The floor is 0.6 times that: a guess, as entorhinal_cortex.")),
    **dict.fromkeys(
        ("parahippocampal_cortex", "fusiform_cortex", "inferior_temporal_cortex"),
        (0.85, f"The floor is 0.85 times that: a guess, as {HALLIDAY}."),
    ),
}
# The 5th centile of these ventricles is negative in the young, so it gives no floor.
NARROW_VENTRICLES = ("temporal_horn", "third_ventricle")
NARROW_VENTRICLE_FLOOR = 0.25
SULCAL_LIMITS = (0.5, 2.5)


def derive_limits(structure: str, centiles: pd.DataFrame) -> tuple[float, float, str]:
    """The floor and the ceiling as multiples of the typical volume, and their source."""
    if structure == "sulcal_csf":
        return *SULCAL_LIMITS, "A guess: the norms have no sulcal CSF."
    by_age = centiles.loc[NORM_VARIABLES[structure]]
    # The 5th and 95th centiles are 1.645 SD from the median, so squaring their ratio to it gives 3.3 SD.
    extremes = by_age[["centile_5", "centile_95"]].pow(2).div(by_age["centile_50"], axis=0)
    extremes /= by_age["centile_50"][TYPICAL_AGE]
    floor, ceiling = extremes["centile_5"].min(), extremes["centile_95"].max()
    if structure in NARROW_VENTRICLES:
        return NARROW_VENTRICLE_FLOOR, ceiling, f"{DERIVED} The floor is a guess."
    factor, source = DEMENTIA_FACTORS.get(structure, (1.0, ""))
    return factor * floor, ceiling, f"{DERIVED} {source}".strip()


def main(data_directory: Path) -> None:
    table = pd.read_csv(data_directory / "norms" / "centiles-head-size-corrected.csv")
    centiles = table.drop_duplicates(["VarName", "Age"]).set_index(["VarName", "Age"])
    typical_ml = load_model().metadata.median_ml
    assert typical_ml is not None
    rows = []
    for structure in STRUCTURES:
        if structure.name not in ("background", "cortical_csf"):
            floor, ceiling, source = derive_limits(structure.name, centiles)
            percent = 100 * typical_ml[[structure.left, structure.right]].mean() / typical_ml.sum()
            rows.append(
                {
                    "structure": structure.name,
                    "typical_percent": round(percent, 4),
                    "floor_ratio": round(floor, 2),
                    "ceiling_ratio": round(ceiling, 2),
                    "source": source,
                }
            )
    write_csv(VOLUME_LIMITS, rows, list(rows[0]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
