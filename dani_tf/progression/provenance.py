"""The provenance of each diagnosis's rates, as a sentence for the model's metadata and for every result."""

from collections.abc import Iterable

from dani_tf.progression.records import (
    RecordsBySubject,
    count_longitudinal_subjects,
    find_imputed_diagnoses,
    has_follow_ups,
)


def describe_published_rates(diagnoses: Iterable[str]) -> dict[str, str]:
    sentence = (
        "These are published group rates, applied to this anatomy. No model was trained on patients or on follow-ups, "
        "and some of the rates are guesses: the report lists which."
    )
    return dict.fromkeys(diagnoses, sentence)


def describe_rates_with_prior(subjects: RecordsBySubject, diagnoses: Iterable[str], prior_name: str) -> dict[str, str]:
    """Describe the result of `fit_rates_with_prior`. `prior_name` is a noun phrase for the prior rates."""
    counts = count_longitudinal_subjects(subjects)
    fallback = "other diagnoses' follow-ups" if counts else "the trend across healthy people, which is weak evidence"
    return {
        name: f"The rates for {name} are {prior_name}, moved by the follow-ups of {_format_count(counts[name])}."
        if counts[name]
        else f"No training person with {name} has a follow-up, so its rates are {prior_name}, moved only by {fallback}."
        for name in diagnoses
    }


def describe_rates_without_prior(
    subjects: RecordsBySubject, diagnoses: Iterable[str], *, impute_diagnoses: bool
) -> dict[str, str]:
    """Describe rates that are fitted to the cohort alone.

    With `impute_diagnoses`, a diagnosis without follow-ups has a reference diagnosis's rates plus their published
    difference. Otherwise a longitudinal cohort's result omits it, so that the model rejects it.
    """
    counts = count_longitudinal_subjects(subjects)
    references = find_imputed_diagnoses(subjects)
    provenance = {}
    for name in diagnoses:
        if name in references and impute_diagnoses:
            provenance[name] = (
                f"The training cohort has too few follow-ups of {name}, so its rates are the cohort's for "
                f"{references[name]}, plus the published difference between the two."
            )
        elif not has_follow_ups(subjects):
            provenance[name] = f"The rates for {name} are a trend across people of different ages, with no follow-ups."
        elif counts[name]:
            provenance[name] = f"The rates for {name} are from the follow-ups of {_format_count(counts[name])}."
    return provenance


def _format_count(subject_count: int) -> str:
    return "one training person" if subject_count == 1 else f"{subject_count} training people"
