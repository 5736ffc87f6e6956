"""The volumes and the follow-ups of a training cohort's records. An invalid or absent region's volume is NaN."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from data_tools.anatomy.regional_volumes import COHORT_LABELS, CROSS_SECTIONAL, LONGITUDINAL
from data_tools.cohort.cohort import DIAGNOSES
from data_tools.dataset.manifest import Record, list_follow_up_pairs, list_longest_follow_up_pairs
from data_tools.io.files import compute_digest

# Each subject's visits, earliest first.
type RecordsBySubject = Sequence[Sequence[Record]]

MIN_LONGITUDINAL_SUBJECTS = 5


def get_region_volumes(record: Record, regions: Sequence[str], source: str = CROSS_SECTIONAL) -> np.ndarray:
    """Return the millilitres of `regions`, as an array (region,)."""
    return np.array(list(map(record.get_regional_volumes(source).get_valid_ml, regions)))


def get_intracranial_ml(record: Record) -> float:
    return record.get_regional_volumes().get_valid_ml("intracranial")


def get_ventricle_ml(record: Record) -> float:
    """Return the volume of the ventricles from the record's most precise source of their change."""
    return record.get_regional_volumes(COHORT_LABELS).get_valid_ml("ventricles")


def compute_intracranial_fractions(record: Record, regions: Sequence[str]) -> np.ndarray:
    return get_region_volumes(record, regions) / get_intracranial_ml(record)


def has_follow_ups(subjects: RecordsBySubject) -> bool:
    """Return whether enough subjects have follow-ups for a longitudinal fit."""
    return sum(bool(list_follow_up_pairs(visits)) for visits in subjects) >= MIN_LONGITUDINAL_SUBJECTS


def sample_subjects(max_count: int, subjects: RecordsBySubject) -> RecordsBySubject:
    """Sample by a hash of the id, because the order of a cohort table often follows the diagnosis."""
    if len(subjects) <= max_count:
        return subjects
    return sorted(subjects, key=lambda visits: compute_digest(visits[0].subject))[:max_count]


def count_longitudinal_subjects(subjects: RecordsBySubject) -> Counter[str]:
    """Count the subjects with a follow-up, for each baseline diagnosis."""
    return Counter(
        diagnosis
        for visits in subjects
        for diagnosis in {baseline.diagnosis for baseline, _ in list_follow_up_pairs(visits)}
    )


def find_imputed_diagnoses(subjects: RecordsBySubject) -> dict[str, str]:
    """Map each diagnosis whose rates the cohort cannot estimate to the reference diagnosis that they are imputed from.

    In a longitudinal cohort, those are the diagnoses without follow-ups. In a cross-sectional one, they are all but the
    least impaired, because a trend across patients does not estimate one patient's decline.
    """
    if has_follow_ups(subjects):
        counts = count_longitudinal_subjects(subjects)
        reference = max(DIAGNOSES, key=counts.__getitem__)
        return {diagnosis: reference for diagnosis in DIAGNOSES if not counts[diagnosis]}
    reference = min((visits[0].diagnosis for visits in subjects), key=DIAGNOSES.index)
    return {diagnosis: reference for diagnosis in DIAGNOSES if diagnosis != reference}


def compute_typical_rates(
    subjects: RecordsBySubject, regions: Sequence[str], *, longitudinal: bool = False
) -> np.ndarray:
    """Compute the cohort's yearly change of log volume (region,). It is 0 for a region that no subject has.

    It is the median over the subjects' longest follow-ups or, with too few of those, the cross-sectional slope.
    `longitudinal` uses the follow-ups whatever their number.
    """
    if not (longitudinal or has_follow_ups(subjects)):
        fractions = [compute_intracranial_fractions(visits[0], regions) for visits in subjects]
        log_fractions = np.ma.masked_invalid(np.log(fractions))
        ages = np.ma.array([[visits[0].age] * len(regions) for visits in subjects], mask=log_fractions.mask).anom(0)
        return np.ma.filled((ages * log_fractions).sum(axis=0) / np.ma.maximum((ages**2).sum(axis=0), 1.0), 0.0)
    rates = [
        np.log(get_region_volumes(later, regions, LONGITUDINAL) / get_region_volumes(baseline, regions, LONGITUDINAL))
        / (later.age - baseline.age)
        for baseline, later in list_longest_follow_up_pairs(subjects)
    ]
    return np.ma.filled(np.ma.median(np.ma.masked_invalid(rates), axis=0), 0.0)
