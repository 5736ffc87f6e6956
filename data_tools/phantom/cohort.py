"""Writing a phantom cohort."""

from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np

from data_tools.io.csv_writer import write_csv
from data_tools.io.files import PathLike, claim_output_directory, lock_directory, remove_outputs
from data_tools.io.image_writer import write_image
from data_tools.phantom.anatomy import ATROPHY_PROCESSES, build_base_anatomy
from data_tools.phantom.scanner import PhantomHead
from data_tools.phantom.settings import PhantomSettings
from data_tools.phantom.subjects import draw_subject
from data_tools.runtime.parallel import map_in_parallel

# Splits repeat every ten subjects and diagnoses every three, so each split has each diagnosis.
_SPLITS = ("train", "train", "train", "test", "train", "validation", "train", "test", "train", "train")

_Row = dict[str, object]


def phantom(out: PathLike, settings: PhantomSettings | None = None) -> Path:
    """Generate a cohort of synthetic subjects, whose true anatomy and atrophy are known.

    A subject depends only on the seed and their index, so a larger cohort starts with the smaller one.

    Args:
        out: The output directory. It gets the scans in `t1`, their true labels in `labels`, and `truth.csv`.
        settings: By default, 30 subjects with three visits each, as raw heads with voxels of 2 mm.

    Returns:
        The path of `cohort.csv`, which `read_cohort` takes.

    Example:
        >>> cohort = read_cohort(phantom("synthetic", PhantomSettings(subjects=4, visits=2)))
    """
    settings = settings or PhantomSettings()
    output_directory = claim_output_directory(out, "phantom")
    table_path = output_directory / "cohort.csv"
    with lock_directory(output_directory):
        remove_outputs(output_directory, [table_path])
        # It is cached before the threads start, so that it is built only once.
        build_base_anatomy()
        write_subject = partial(_write_subject, output_directory, settings)
        subjects = map_in_parallel(write_subject, range(settings.subjects), title="phantom")
        cohort_rows, truth_rows = zip(*(rows for visits in subjects for rows in visits), strict=True)
        write_csv(output_directory / "truth.csv", truth_rows)
        write_csv(table_path, cohort_rows, ("subject", "path", "age", "diagnosis"))
    return table_path


def _write_subject(output_directory: Path, settings: PhantomSettings, index: int) -> list[tuple[_Row, _Row]]:
    """Write the images of subject `index`. Return each visit's rows of `cohort.csv` and `truth.csv`."""
    rng = np.random.default_rng([settings.seed, index])
    subject_id = f"phantom{settings.seed}n{index:03d}"
    subject = draw_subject(index, settings, rng)
    head = PhantomHead(settings, rng)
    rows = []
    for session, visit in enumerate(subject.visits, 1):
        file_name = f"{subject_id}_{session}.nii.gz"
        paths = {"path": f"t1/{file_name}", "labels": f"labels/{file_name}"}
        for path, voxels in zip(paths.values(), head.simulate_scan(visit, rng), strict=True):
            image = nib.Nifti1Image(voxels.T, head.grid.affine[:, [2, 1, 0, 3]])
            image.header["descrip"] = b"dani phantom: no real person"
            write_image(image, output_directory / path)
        common = {"subject": subject_id, "session": session, "age": visit.age, "diagnosis": visit.diagnosis}
        cohort_row = common | paths | {"split": _SPLITS[index % len(_SPLITS)], "field_strength": visit.field_strength}
        atrophy = dict(zip(ATROPHY_PROCESSES, visit.integration_times.tolist(), strict=True))
        rows.append((cohort_row | subject.covariates, common | {"pace": subject.rate_factor} | atrophy))
    return rows
