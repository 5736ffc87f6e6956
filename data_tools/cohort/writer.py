"""Writing a cohort to an output directory, as the table that `read_cohort` reads."""

from collections.abc import Iterable
from pathlib import Path

from data_tools.cohort.cohort import Cohort, Exclusion, Visit
from data_tools.cohort.columns import COLUMN_ALIASES
from data_tools.cohort.exclusion import save_exclusion_rules
from data_tools.io.csv_writer import write_csv
from data_tools.io.files import PathLike, claim_output_directory


def is_source_directory(cohort: Cohort, directory: PathLike) -> bool:
    """Return whether `cohort` was read from the `cohort.csv` in `directory`, which a user may have edited."""
    table_path = Path(directory).expanduser().resolve() / "cohort.csv"
    return cohort.source is not None and cohort.source.resolve() == table_path


def claim_cohort_output(cohort: Cohort, out: PathLike, command: str, *, inputs: Iterable[Path] = ()) -> Path:
    """Claim the output directory `out` for `command`, and save the cohort's exclusion rules there.

    The cohort's table may be inside `out`. Its images and the other `inputs` may not.
    """
    images = (file for file in cohort.list_files() if file != cohort.source)
    output_directory = claim_output_directory(out, command, inputs=[*images, *inputs])
    save_exclusion_rules(output_directory, cohort.exclusion_rules)
    return output_directory


def save_cohort(cohort: Cohort, output_directory: PathLike) -> None:
    """Write the visits to `cohort.csv`, with absolute paths, and the exclusions to `left_out.csv`.

    A `cohort.csv` from which the cohort was read is not overwritten.
    """
    if not is_source_directory(cohort, output_directory):
        write_csv(Path(output_directory) / "cohort.csv", map(Visit.to_row, cohort.visits), list(COLUMN_ALIASES))
    write_exclusions(Path(output_directory), cohort.exclusions)


def write_exclusions(output_directory: Path, exclusions: Iterable[Exclusion]) -> None:
    """Write `left_out.csv`."""
    write_csv(output_directory / "left_out.csv", map(Exclusion.to_row, exclusions), ("subject", "source", "reason"))
