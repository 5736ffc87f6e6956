"""`denoise apply`: one scan or a cohort, to NIfTI files."""

import re
import tempfile
from contextlib import suppress
from pathlib import Path

import nibabel as nib
import numpy as np

from dani_tf.models.denoiser.model import DESCRIPTION, SIMULATED_DESCRIPTION, Denoiser, build_denoised_image
from dani_tf.models.denoiser.settings import DenoiseOutputs
from dani_tf.training.saved_model import compute_model_fingerprint
from dani_tf.workflows.runner import (
    Case,
    CaseOutputs,
    CohortWorkflow,
    run_cohort,
)
from data_tools.cohort.cohort import Cohort, Visit
from data_tools.dataset.outcome import Outcome
from data_tools.errors import DaniError, require
from data_tools.imaging.image import Scan
from data_tools.io.files import PathLike, compute_digest, preserve_existing_file
from data_tools.io.image_reader import IMAGE_READ_ERRORS, read_file_stats, read_scan, resolve_existing_path
from data_tools.io.image_writer import write_image
from data_tools.io.ledger import Ledger

_RESIDUAL_DESCRIPTION = "NOISE removed by dani"
# A previous output, which may be replaced, is identified by its NIfTI description or its page title.
_OUTPUT_DESCRIPTIONS = {"denoised": (DESCRIPTION, SIMULATED_DESCRIPTION), "residual": (_RESIDUAL_DESCRIPTION,)}
_PAGE_TITLE = "<title>What denoising removed · dani</title>"


class DenoiseWorkflow(CohortWorkflow[DenoiseOutputs, Visit, tuple[Scan, np.ndarray]]):
    """Denoises each scan of a cohort, and writes a cohort table of the results."""

    command = "denoise apply"
    table_name = "cohort.csv"

    def __init__(self, out: PathLike, settings: DenoiseOutputs, denoiser: Denoiser) -> None:
        super().__init__(out, settings)
        self.denoiser = denoiser

    def list_cases(self, cohort: Cohort) -> list[Case[Visit]]:
        model_fingerprint = compute_model_fingerprint(self.denoiser.directory)
        config_hash = compute_digest(model_fingerprint, self.settings.residual, self.settings.report)
        cases = []
        for name, visit in cohort.get_visits_by_name().items():
            cache_key = compute_digest(config_hash, visit.to_json(), read_file_stats(visit.path))
            cases.append(Case(visit.subject, visit.path, cache_key, visit, name))
        return cases

    def process_case(self, case: Case[Visit]) -> tuple[Scan, np.ndarray]:
        return _denoise_file(case.source, self.denoiser)

    def write_outputs(self, case: Case[Visit], result: tuple[Scan, np.ndarray]) -> CaseOutputs:
        paths = {
            "denoised": Path(f"{case.name}.nii.gz"),
            "residual": Path("residuals", f"{case.name}.nii.gz"),
            "report": Path("reports", f"{case.name}.html"),
        }
        paths = _select_outputs(paths, self.settings)
        _write_files(*result, {kind: self.output_directory / path for kind, path in paths.items()})
        return [case.inputs.to_row() | {"path": paths["denoised"].as_posix()}], list(paths.values())


def denoise(
    scan: PathLike, out: PathLike, *, model: PathLike | None = None, residual: bool = False, report: bool = False
) -> Path:
    """Denoise one scan, and write it as a NIfTI file.

    Args:
        scan: A raw or stripped T1 scan.
        out: The file to write. An earlier result that differs moves to `earlier/`, and any other file is refused.
        model: The output directory of `train_denoiser`. By default, the bundled denoiser.
        residual: Also write what was removed. Beside `x.nii.gz`, it is `x_residual.nii.gz`.
        report: Also write a page with the brain before and after, and what was removed. It is `x_report.html`.

    Returns:
        The path of the new file.

    Example:
        >>> denoise("T1.nii.gz", "denoised.nii.gz")
    """
    source = resolve_existing_path(scan)
    target = Path(out).expanduser().resolve()
    match = re.fullmatch(r"(.*)(\.nii|\.nii\.gz)", target.name, re.IGNORECASE)
    if not match:
        raise DaniError(f"With --input, --out names a NIfTI file, such as denoised.nii.gz. Received: {out}.")
    paths = {
        "denoised": target,
        "residual": target.with_name(f"{match[1]}_residual{match[2]}"),
        "report": target.with_name(f"{match[1]}_report.html"),
    }
    requested_paths = _select_outputs(paths, DenoiseOutputs(residual, report))
    for kind, path in requested_paths.items():
        if path.exists():
            require(not path.samefile(source), f"{path} is the input, which is never overwritten. Choose another name.")
            require(
                _is_previous_output(kind, path),
                f"{path} exists, and `dani denoise apply` did not write it. Choose another name.",
            )
    result = _denoise_file(source, Denoiser.load(model))
    # The directory is the user's, so nothing is recorded in it, and every earlier result counts as possibly modified.
    ledger = Ledger(target.parent)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as temporary_directory:
        _write_files(*result, {kind: Path(temporary_directory, path.name) for kind, path in requested_paths.items()})
        obsolete_paths = (
            paths[kind] for kind in paths if kind not in requested_paths and _is_previous_output(kind, paths[kind])
        )
        ledger.archive_files(path for path in obsolete_paths if not path.samefile(source))
        for path in requested_paths.values():
            preserve_existing_file(ledger, path, Path(temporary_directory, path.name))
            Path(temporary_directory, path.name).replace(path)
    return target


def _select_outputs(paths: dict[str, Path], outputs: DenoiseOutputs) -> dict[str, Path]:
    is_requested = {"denoised": True, "residual": outputs.residual, "report": outputs.report}
    return {kind: path for kind, path in paths.items() if is_requested[kind]}


def _is_previous_output(kind: str, path: Path) -> bool:
    if not path.is_file():
        return False
    with suppress(*IMAGE_READ_ERRORS):
        if kind == "report":
            return _PAGE_TITLE.encode() in path.read_bytes()
        return nib.Nifti1Image.from_filename(path).header["descrip"].item().decode() in _OUTPUT_DESCRIPTIONS[kind]
    return False


def _denoise_file(source: Path, denoiser: Denoiser) -> tuple[Scan, np.ndarray]:
    _ = denoiser.saved_model  # TensorFlow loads while the scan is read.
    scan = read_scan(source)
    return scan, denoiser(scan.voxels)


def _write_files(scan: Scan, denoised: np.ndarray, paths: dict[str, Path]) -> None:
    write_image(build_denoised_image(scan, denoised), paths["denoised"])
    if "residual" in paths:
        write_image(scan.to_nifti(scan.voxels - denoised, description=_RESIDUAL_DESCRIPTION), paths["residual"])
    if "report" in paths:
        # A local import, because the segmenter and the reports would slow the start of every call.
        from dani_tf.reports.denoising import write_residual_page

        write_residual_page(paths["report"], scan, denoised)


def denoise_cohort(
    cohort: Cohort,
    out: PathLike,
    *,
    model: PathLike | None = None,
    shard: str = "0/1",
    residual: bool = False,
    report: bool = False,
) -> Outcome:
    """Denoise each scan of a cohort.

    Args:
        cohort: The scans, from `read_cohort`.
        out: The output directory.
        model: The output directory of `train_denoiser`. By default, the bundled denoiser.
        shard: This job's shard of a job array, as INDEX/COUNT.
        residual: Also write what was removed from each scan, in the directory `residuals`.
        report: Also write a page for each scan, in the directory `reports`.

    Returns:
        An outcome, whose path is a `cohort.csv` of the new scans that any other command reads.

    Example:
        >>> denoise_cohort(read_cohort("cohort.csv"), "denoised").failures
    """
    workflow = DenoiseWorkflow(out, DenoiseOutputs(residual, report), Denoiser.load(model))
    return run_cohort(workflow, cohort, shard)
