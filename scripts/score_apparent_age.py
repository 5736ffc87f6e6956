"""How many simulated years a classifier of real heads sees: python scripts/score_apparent_age.py DATA PREPARED

PREPARED is from `python scripts/ixi.py DATA PREPARED`. The classifier tells training subjects over 60 from those under
40, with the ventricles and all near them masked. Its score is turned into years by its slope on held-out real subjects.
Real heads change about three times as fast at 70 as they do on average from 20 to 80, so the score is fitted with a
parabola, and the slope is taken at the middle of the simulated years. A straight line's reading is printed too.
"""

import sys
from pathlib import Path

import numpy as np
from ixi import read_ixi_cohort
from scipy import ndimage
from sklearn.linear_model import LogisticRegression

from dani_tf import Model, PreparedData, simulate_scan
from data_tools.anatomy.label_schema import get_labels

YOUNG, OLD = 40, 60
YEARS = 10
# Every voxel within this many of any training subject's ventricles is masked.
MARGIN_VOXELS = 2
BLUR_VOXELS = 1.5


def main(data: Path, prepared: Path) -> None:
    prepared_data, model = PreparedData.open(prepared), Model.load()
    train = [record for record in prepared_data.splits["train"] if not YOUNG <= record.age <= OLD]
    ventricles = np.zeros(prepared_data.space.grid.shape, bool)
    for record in prepared_data.splits["train"]:
        ventricles |= np.isin(prepared_data.read_labels(record, "measured"), get_labels("ventricle"))
    mask = ~ndimage.binary_dilation(ventricles, iterations=MARGIN_VOXELS)

    def extract_features(image: np.ndarray) -> np.ndarray:
        return ndimage.gaussian_filter(image * mask, BLUR_VOXELS)[::3, ::3, ::3].ravel()

    examples = [extract_features(prepared_data.scan(record).image) for record in train]
    classifier = LogisticRegression(max_iter=1000).fit(examples, [record.age > OLD for record in train])

    def compute_score(image: np.ndarray) -> float:
        return float(classifier.decision_function([extract_features(image)])[0])

    held_out = [*prepared_data.splits["validation"], *prepared_data.splits["test"]]
    ages, scores = (
        [record.age for record in held_out],
        [compute_score(prepared_data.scan(record).image) for record in held_out],
    )
    slopes = {name: np.polyder(np.polyfit(ages, scores, degree)) for name, degree in (("parabola", 2), ("line", 1))}
    print(f"Correlation of its score with age: {np.corrcoef(ages, scores)[0, 1]:.2f}, in {len(held_out)} subjects.")

    middle_ages = []
    score_changes = []
    for visit in read_ixi_cohort(data).visits:
        if visit.split == "test" and 55 <= visit.age <= 72:
            baseline = simulate_scan(visit.path, age=visit.age, diagnosis="CN", model=model, years=[YEARS])
            # The older head is aligned, stripped and normalised afresh, as a real one would be.
            later = simulate_scan(
                baseline.forecasts[0].image, age=visit.age + YEARS, diagnosis="CN", model=model, years=[0]
            )
            middle_ages.append(visit.age + YEARS / 2)
            score_changes.append(compute_score(later.prepared.image) - compute_score(baseline.prepared.image))
    for name, slope in slopes.items():
        apparent_years = score_changes / np.polyval(slope, middle_ages)
        value_range = f"{apparent_years.min():.1f} to {apparent_years.max():.1f}"
        print(f"By a {name}: {np.median(apparent_years):.1f} of {YEARS} years ({value_range}), n = {len(middle_ages)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
