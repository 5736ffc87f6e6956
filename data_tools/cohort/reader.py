"""The entry point for every cohort: detects the kind of source, runs its reader, and validates the rows."""

from pathlib import Path

from data_tools.cohort import oasis
from data_tools.cohort.adni.images import find_images
from data_tools.cohort.adni.reader import read_adni_download
from data_tools.cohort.bids import is_bids, read_bids
from data_tools.cohort.cohort import Cohort
from data_tools.cohort.columns import list_header_names, validate_column_map
from data_tools.cohort.downloads import FileTree, StudyTables
from data_tools.cohort.exclusion import exclude_scans
from data_tools.cohort.listing import ScanListing, validate_listing
from data_tools.cohort.options import TableOptions
from data_tools.cohort.spreadsheet import read_sheet
from data_tools.cohort.study_table_reader import read_study_table
from data_tools.cohort.table_reader import read_plain_table
from data_tools.errors import DaniError, require
from data_tools.io.files import PathLike

_DEFAULT_OPTIONS = TableOptions()


def _read_download(directory: Path, options: TableOptions) -> ScanListing | None:
    """List the scans of the BIDS, ADNI or OASIS download in `directory`. Returns None if it holds none."""
    tree = FileTree(directory)
    tables = StudyTables(directory, tree.find_files(".*"))
    oasis3_runs = oasis.find_oasis3_runs(tree)
    # OASIS-3 also comes in a BIDS layout, whose ages and diagnoses are still in the study's own tables.
    is_oasis3 = oasis3_runs and (
        tables.find_tables(*oasis.OASIS3_CLINICAL_COLUMNS) or not (directory / "participants.tsv").is_file()
    )
    if is_bids(tree) and not is_oasis3:
        return read_bids(tree, options)
    adni_files = find_images(tree)
    runs = {"OASIS-1": oasis.find_oasis1_runs(tree), "OASIS-2": oasis.find_oasis2_runs(tree), "OASIS-3": oasis3_runs}
    studies = [study for study, scans in ({"ADNI": adni_files} | runs).items() if scans]
    # Other tools keep OASIS-1's file names for their outputs, so a cohort.csv beside them takes precedence.
    if not studies or (studies == ["OASIS-1"] and (directory / "cohort.csv").is_file()):
        return None
    require(len(studies) == 1, f"{directory} holds {' and '.join(studies)}. Give the directory of one download.")
    require(not options.columns, f"The columns of {studies[0]} are known. Leave out --columns.")
    if adni_files:
        return read_adni_download(tree, adni_files, tables, options)
    return oasis.READERS[studies[0]](runs[studies[0]], tables, options)


def _read_listing(source: Path, options: TableOptions) -> tuple[ScanListing, Path]:
    """Return the scans of `source`, and the download or table that lists them."""
    if source.is_dir():
        if listing := _read_download(source, options):
            return listing, source
        require(
            (source / "cohort.csv").is_file(),
            f"{source} is not a BIDS directory or an unpacked ADNI, OASIS-1, OASIS-2 or OASIS-3 download. "
            "Give one of those, or a table with the columns subject, path, age and diagnosis.",
        )
        source /= "cohort.csv"
    column_map = options.parse_column_map()
    sheet = read_sheet(source, list_header_names(column_map))
    validate_column_map(sheet.names, column_map, source)
    return read_study_table(sheet, options) or read_plain_table(sheet, options), source


def read_cohort(path: PathLike, options: TableOptions = _DEFAULT_OPTIONS) -> Cohort:
    """Read and validate a cohort. No voxel is read.

    Args:
        path: A table (CSV, TSV or xlsx), a BIDS directory, or an unpacked ADNI or OASIS download.
        options: Column names, diagnosis codes and scans to exclude.

    Returns:
        The usable scans, with ages in years. A download's unusable scans are in `left_out`, each with its reason.

    Raises:
        DaniError: One message names every invalid row of a table.

    Example:
        >>> cohort = read_cohort("study.xlsx", TableOptions(columns=("age=AgeAtScan",)))
        >>> [visit.age for visit in cohort.people()["007"]]
        [72.5, 74.6]
    """
    source = Path(path).expanduser().absolute()
    try:
        listing, source = _read_listing(source, options)
    except OSError as error:
        raise DaniError(f"{source} cannot be read ({error}). Check the path and its permissions.") from None
    return exclude_scans(validate_listing(listing, source, options), options.exclude)
