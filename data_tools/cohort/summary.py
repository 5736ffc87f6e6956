"""Sentences that summarise a cohort: its size, and what a user should check before training on it."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

from data_tools.cohort.ages import AGE_CAPS
from data_tools.cohort.cohort import Cohort
from data_tools.cohort.listing import group_by_key
from data_tools.cohort.values import format_count, normalise_name

_MAX_LISTED_SUBJECTS = 5


def _format_subjects(subjects: Sequence[str]) -> str:
    ellipsis = ", …" if len(subjects) > _MAX_LISTED_SUBJECTS else ""
    return f"{format_count(len(subjects), 'person', 'people')} ({', '.join(subjects[:_MAX_LISTED_SUBJECTS])}{ellipsis})"


def _find_similar_ids(subjects: Iterable[str]) -> list[str]:
    """Find the ids that differ only in leading zeros, punctuation or a `sub` prefix, such as `007` and `7`."""
    groups = group_by_key(
        (re.sub(r"(?<!\d)0+(?=\d)", "", normalise_name(subject).removeprefix("sub")), subject) for subject in subjects
    )
    return [subject for group in groups.values() if len(group) > 1 for subject in group]


def format_cohort_size(cohort: Cohort) -> str:
    """State the numbers of scans, subjects and exclusions in one sentence."""
    subject_count = format_count(len(cohort.group_by_subject()), "person", "people")
    return f"{format_count(len(cohort.visits), 'scan')} of {subject_count}; {len(cohort.exclusions):,} left out."


def list_cohort_warnings(cohort: Cohort) -> list[str]:
    """List a sentence for each property of `cohort` that may be correct, but invalidates pairs of visits if not."""
    groups = cohort.group_by_subject()
    longitudinal = {subject: visits for subject, visits in groups.items() if len(visits) > 1}
    field_strengths = {subject: {visit.field_strength for visit in visits} for subject, visits in longitudinal.items()}
    subjects_by_warning = {
        "Two scans share an age for {}, so they make no follow-up. If they are different visits, give scan dates.": [
            subject for subject, visits in longitudinal.items() if any(a.age == b.age for a, b in pairwise(visits))
        ],
        "A later age is exactly 89 or 90 for {}. If the source caps ages there, give scan dates.": [
            subject for subject, visits in longitudinal.items() if visits[-1].age in AGE_CAPS
        ],
        "A field strength is unknown for {}, so their visits are paired as if the scanner had not changed.": [
            subject for subject, values in field_strengths.items() if None in values
        ],
        "The field strength changes for {}. Visits are not paired across the change.": [
            subject for subject, values in field_strengths.items() if len(values - {None}) > 1
        ],
        "Ids differ only in zeros or punctuation for {}, who are taken for different people.": _find_similar_ids(
            groups
        ),
    }
    return [warning.format(_format_subjects(subjects)) for warning, subjects in subjects_by_warning.items() if subjects]
