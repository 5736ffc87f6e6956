"""`cohort`: report how a table or download was parsed, without processing its scans."""

from pathlib import Path

from dani_tf.reports.cohort import write_cohort_page
from data_tools.cohort.cohort import Cohort, assign_splits
from data_tools.cohort.exclusion import apply_saved_exclusions
from data_tools.cohort.writer import claim_cohort_output, save_cohort
from data_tools.io.files import PathLike, lock_directory


def describe_cohort(cohort: Cohort, out: PathLike) -> Path:
    """Write the cohort as it was parsed, and a page of its ages, diagnoses, intervals and field strengths.

    Args:
        cohort: What `read_cohort` returned.
        out: The directory for `cohort.csv`, `left_out.csv` and `report.html`.

    Returns:
        The page's path.

    Example:
        >>> describe_cohort(read_cohort("ADNI"), "checked").name
        'report.html'
    """
    return write_cohort_description(cohort, out)[0]


def write_cohort_description(cohort: Cohort, out: PathLike) -> tuple[Path, Cohort]:
    """Return the path of the report, and the cohort with its splits and without the scans that `out` excludes."""
    cohort = assign_splits(apply_saved_exclusions(cohort, out))
    output_directory = claim_cohort_output(cohort, out, "cohort")
    report_path = output_directory / "report.html"
    with lock_directory(output_directory):
        save_cohort(cohort, output_directory)
        write_cohort_page(report_path, cohort)
    return report_path, cohort
