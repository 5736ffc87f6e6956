"""Fixtures that write a tree of tables and empty scan files, and read it as a cohort."""

import pytest

from data_tools.cohort.options import TableOptions
from data_tools.cohort.reader import read_cohort
from data_tools.cohort.writer import save_cohort


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, *lines):
        """Write a file. In a .tsv, spaces stand for tabs."""
        path, text = tmp_path / name, "\n".join(lines)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text.replace(" ", "\t") if name.endswith(".tsv") else text)
        return path

    return write_file


@pytest.fixture
def read_source(tmp_path, tmp_path_factory):
    def read_source(name="", **options):
        """Read a table or the whole directory, and check that the saved cohort reads back equal."""
        cohort = read_cohort(tmp_path / name, TableOptions(**options))
        output_directory = tmp_path_factory.mktemp("saved")
        save_cohort(cohort, output_directory)
        assert read_cohort(output_directory).visits == cohort.visits
        return cohort

    return read_source
