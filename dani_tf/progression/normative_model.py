"""Centiles of regional volumes among healthy subjects of the same age, intracranial volume and sex.

`scripts/build_centiles.py` fits the bundled curves to NiChart's norms, and calibrates them to dani's segmenter.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.polynomial.chebyshev import chebval
from scipy.special import ndtr, ndtri

from dani_tf.assets import CENTILES
from data_tools.cohort.values import is_missing, normalise_name, parse_age
from data_tools.errors import require
from data_tools.imaging.image import Scan
from data_tools.preprocessing.quality_control import is_stripped
from data_tools.preprocessing.quality_flags import QcFlag, is_template_scaled

CENTILE_LEVELS = (5, 25, 50, 75, 95)
_MEDIAN_INDEX = CENTILE_LEVELS.index(50)
_Z_SCORES = ndtri(np.divide(CENTILE_LEVELS, 100))
# The curves are extrapolated as constants from the first range to the second.
FITTED_AGE_RANGE = (21, 93)
NORMATIVE_AGE_RANGE = (20, 95)
# The corrected norms are of volumes scaled to this intracranial volume.
STANDARD_INTRACRANIAL_ML = 1430.0
# Five levels do not determine the tails.
_CENTILE_RANGE = (0.1, 99.9)
_SEXES = {"f": "F", "female": "F", "woman": "F", "w": "F", "m": "M", "male": "M", "man": "M"}


def try_parse_sex(text: object) -> str | None:
    """Return F or M, or None for any other `text`, such as the codes 1 and 2, whose meaning differs by study."""
    return _SEXES.get(normalise_name(str(text)))


def get_sex_covariate(covariates: Mapping[str, str]) -> str | None:
    """Return F, M or None, from the covariate `sex` or `gender`."""
    return try_parse_sex(covariates.get("sex") or covariates.get("gender"))


def parse_sex(text: object) -> str | None:
    """Return F or M, or None for a missing value. Raises `DaniError` for any other `text`."""
    sex = try_parse_sex(text)
    require(sex or text is None or is_missing(str(text)), f"The sex must be F or M. Received: {text!r}.")
    return sex


def parse_demographics(age: float | str | None, sex: object) -> tuple[float | None, str | None]:
    """Parse the optional `age` and `sex` for centiles. A sex requires an age."""
    require(age is not None or not parse_sex(sex), "Centiles need an age as well as the sex. Give --age.")
    return None if age is None else parse_age(age), parse_sex(sex)


def normalise_age(age: float | np.ndarray) -> np.ndarray:
    """Map `FITTED_AGE_RANGE` to [-1, 1], the domain of the Chebyshev series, and clip."""
    return np.asarray(np.interp(age, FITTED_AGE_RANGE, (-1, 1)))


@cache
def load_normative_curves() -> dict[str, Any]:
    return json.loads(CENTILES.read_bytes())


@dataclass(frozen=True)
class NormativeModel:
    """The distribution of regional volumes against age, in healthy subjects like one subject.

    Attributes:
        sex: F, M or None.
        intracranial_ml: The subject's intracranial volume, or None if the scan does not show it, as after stripping.
        curves: The Chebyshev coefficients of each region's centiles. By default, the bundled ones.
    """

    sex: str | None = None
    intracranial_ml: float | None = None
    curves: Mapping[str, Any] | None = None

    def compute_centile_volumes(self, region: str, age: float | np.ndarray) -> np.ndarray | None:
        """Compute the millilitres (level, *age.shape) at `CENTILE_LEVELS`, or None for a region without norms."""
        curves = self.curves or load_normative_curves()
        if region not in curves:
            return None

        def evaluate_curves(group: str, name: str = region) -> np.ndarray:
            return chebval(normalise_age(age), np.transpose(curves[name][group]))

        if self.intracranial_ml is None:
            volumes = evaluate_curves(self.sex or "all")
        else:
            volumes = evaluate_curves("corrected") * self.intracranial_ml / STANDARD_INTRACRANIAL_ML
            if self.sex:
                # The effect of sex on this region, relative to its effect on the whole brain.
                region_ratio, brain_ratio = (
                    evaluate_curves(self.sex, name)[_MEDIAN_INDEX] / evaluate_curves("all", name)[_MEDIAN_INDEX]
                    for name in (region, "total_brain")
                )
                volumes = volumes * region_ratio / brain_ratio
        calibration = curves[region]["plain_match" if self.intracranial_ml is None else "corrected_match"]
        median = volumes[_MEDIAN_INDEX]
        return calibration["gain"] * (median + calibration["spread"] * (volumes - median))

    def compute_z_score(self, region: str, ml: float, age: float) -> float | None:
        """Interpolate or extrapolate the z-score of `ml` linearly. It is None without norms for `region` and `age`."""
        volumes = self.compute_centile_volumes(region, age)
        if volumes is None or not NORMATIVE_AGE_RANGE[0] <= age <= NORMATIVE_AGE_RANGE[1] or not ml > 0:
            return None
        index = np.clip(np.searchsorted(volumes, ml), 1, len(CENTILE_LEVELS) - 1)
        fraction = (ml - volumes[index - 1]) / (volumes[index] - volumes[index - 1])
        return float(_Z_SCORES[index - 1] + fraction * (_Z_SCORES[index] - _Z_SCORES[index - 1]))

    def compute_centile(self, region: str, ml: float, age: float) -> float | None:
        """Compute the percentage of healthy subjects whose `region` is below `ml`, or None as `compute_z_score`."""
        z_score = self.compute_z_score(region, ml, age)
        return None if z_score is None else round(float(np.clip(100 * ndtr(z_score), *_CENTILE_RANGE)), 1)

    def compute_centiles(self, volumes: Mapping[str, float], age: float) -> dict[str, float]:
        """Compute the centile of each region of `volumes` that has one."""
        centiles = {region: self.compute_centile(region, ml, age) for region, ml in volumes.items()}
        return {region: centile for region, centile in centiles.items() if centile is not None}


def build_normative_model(
    scan: Scan, qc_flags: Sequence[QcFlag], volumes: Mapping[str, float], sex: str | None
) -> NormativeModel | None:
    """Build the model for the subject of a measured `scan`, or return None if it was scaled to a template."""
    if is_template_scaled(qc_flags):
        return None
    # Skull stripping removes some CSF, which biases the intracranial volume.
    has_intracranial_volume = volumes["intracranial"] > 0 and not is_stripped(scan)
    return NormativeModel(sex, volumes["intracranial"] if has_intracranial_volume else None)
