"""The files of `simulate`, in a directory for each subject or as BIDS derivatives, and the rows of `forecast.csv`."""

import operator
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dani_tf.deformation.ground_truth import format_itk_transform
from dani_tf.models.ageing.forecast import Forecast, build_volume_columns
from dani_tf.reports.simulation import write_subject_report
from dani_tf.simulation.result import Simulation
from dani_tf.simulation.settings import SimulateSettings
from dani_tf.workflows.runner import Case, CaseOutputs
from data_tools.anatomy.label_schema import SINGLE_LABEL_REGIONS
from data_tools.io.csv_writer import write_csv
from data_tools.io.files import build_safe_name, compute_digest, write_json, write_text
from data_tools.io.image_writer import write_image
from data_tools.preprocessing.quality_control import is_stripped
from data_tools.runtime.parallel import map_in_parallel
from data_tools.runtime.resources import release_freed_memory

_BIDS_SUFFIXES = {
    "image": "desc-simulated_T1w",
    "labels": "desc-simulated_dseg",
    "displacement": "from-input_to-simulated_mode-image_xfm",
    "jacobian": "desc-simulated_jacobian",
    "label_ids": "desc-simulated_labelids",
    "label_shares": "desc-simulated_labelshares",
    "pose": "from-input_to-simulated_mode-image_desc-pose_xfm",
}
# The `kind` of an image of --also is this prefix followed by the file's stem.
_COREGISTERED_PREFIX = "also-"


def assign_directory_names(subjects: Sequence[str], *, bids: bool) -> dict[str, str]:
    """Return a unique directory name for each subject. A BIDS label must be alphanumeric."""
    if not bids:
        return {subject: build_safe_name(subject) for subject in subjects}
    labels = {subject: re.sub(r"^sub-|[^A-Za-z0-9]", "", subject)[:48] for subject in subjects}
    label_counts = Counter(label.lower() for label in labels.values())
    return {
        subject: f"sub-{label}{'' if label and label_counts[label.lower()] == 1 else compute_digest(subject)[:8]}"
        for subject, label in labels.items()
    }


def get_image_path(name: str, forecast: Forecast, kind: str, *, bids: bool, in_cohort: bool) -> Path:
    """Return the path of one of a forecast's files, relative to the output directory.

    Args:
        name: The subject's name, from `assign_directory_names`.
        forecast: Its target age and scenario are part of the file name.
        kind: `image`, `pose`, the name of a ground-truth image, or the prefixed name of a coregistered image.
        bids: Whether to follow BIDS.
        in_cohort: If False, a path outside BIDS has neither the subject's directory nor the digest in `name`.
    """
    age = f"{forecast.target_age:.9g}"
    scenario = forecast.scenario.name.replace("@", "at").replace("=", "")
    extension = ".tfm" if kind == "pose" else ".nii.gz"
    if bids:
        # A BIDS label must be alphanumeric, and a custom diagnosis such as BV_FTD may not be.
        session = "ses-" + re.sub(r"[^A-Za-z0-9]", "x", f"age{age}{scenario}".replace(".", "p"))
        return Path(name, session, "anat", f"{name}_{session}_{_get_bids_suffix(kind)}{extension}")
    stem = "_".join(filter(None, [f"age-{age}", scenario, "" if kind == "image" else kind]))
    return Path(name, f"{stem}{extension}") if in_cohort else Path(f"{name.rpartition('-')[0]}_{stem}{extension}")


def _get_bids_suffix(kind: str) -> str:
    """Return the final entities and suffix. A coregistered image keeps its suffix, such as FLAIR, after a digest."""
    suffix = re.sub(r"[^A-Za-z0-9]", "", kind.removeprefix(_COREGISTERED_PREFIX).rpartition("_")[2]) or "image"
    return _BIDS_SUFFIXES.get(kind, f"desc-also{compute_digest(kind)[:6]}_{suffix}")


def write_bids_files(output_directory: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write the BIDS data set's description and tables, from the `rows` of `forecast.csv`."""
    description = {
        "Name": "Simulated brain ageing",
        "BIDSVersion": "1.10.0",
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": "dani", "Version": version("dani")}],
    }
    write_json(output_directory / "dataset_description.json", description)
    # Without this table, BIDS would read the labels as its own, where 1 is grey matter.
    write_text(
        output_directory / "dseg.tsv",
        "index\tname\n" + "".join(f"{label}\t{name}\n" for name, (label,) in SINGLE_LABEL_REGIONS.items()),
    )
    # The validator does not match a pattern such as `*_label*.nii.gz`, so each suffix is listed.
    ignore_patterns = (
        "earlier/ *.csv *.html *.png *.svg *.gif *_xfm.* *_jacobian.nii.gz *_labelids.nii.gz *_labelshares.nii.gz "
        "*_desc-also*"
    )
    write_text(output_directory / ".bidsignore", ignore_patterns.replace(" ", "\n") + "\n")
    sessions: dict[str, list[str]] = {}
    for row in rows:
        name, session, *_ = Path(str(row["path"])).parts
        sessions.setdefault(name, []).append(f"{session}\t{row['target_age']}\t{row['diagnosis']}\n")
    write_text(output_directory / "participants.tsv", "participant_id\n" + "".join(f"{name}\n" for name in sessions))
    for name, lines in sessions.items():
        write_text(output_directory / name / f"{name}_sessions.tsv", "session_id\tage\tdiagnosis\n" + "".join(lines))


def write_subject_outputs(
    output_directory: Path, case: Case, name: str, settings: SimulateSettings, simulation: Simulation
) -> CaseOutputs:
    """Write one subject's images, report and `measured.csv`. `name` is the subject's name in file names."""
    get_path = partial(get_image_path, name, bids=settings.bids, in_cohort=case.in_cohort)

    def write_images(forecast: Forecast) -> list[Path]:
        images = {"image": forecast.image}
        if settings.ground_truth:
            images |= simulation.ground_truth(forecast)
        images |= {_COREGISTERED_PREFIX + stem: image for stem, image in simulation.also(forecast).items()}
        paths = [get_path(forecast, kind) for kind in images]
        for image, path in zip(images.values(), paths, strict=True):
            write_image(image, output_directory / path)
        if settings.ground_truth and forecast.rescan:
            paths.append(get_path(forecast, "pose"))
            write_text(output_directory / paths[-1], format_itk_transform(forecast.rescan.pose))
        return paths

    release_freed_memory()
    # The report takes longest, so it starts first and the images are written concurrently.
    jobs = [partial(write_subject_report, simulation, case.subject, output_directory, case.subdirectory)]
    jobs += [partial(write_images, forecast) for forecast in simulation.forecasts]
    files, *paths_by_forecast = map_in_parallel(operator.call, jobs)
    files.append(case.subdirectory / "measured.csv")
    measured_rows = (
        _build_measured_row(case.subject, simulation, age, volumes) for age, volumes in simulation.measured
    )
    write_csv(output_directory / files[-1], measured_rows)
    if settings.bids:
        files.append(Path(name, f"{name}_desc-simulated_T1w.json"))
        sidecar = {"SkullStripped": is_stripped(simulation.prepared.scan), "Description": "Simulated. Not a real scan."}
        write_json(output_directory / files[-1], sidecar)
    rows = [
        _build_forecast_row(case.subject, simulation, forecast, paths[0])
        for forecast, paths in zip(simulation.forecasts, paths_by_forecast, strict=True)
    ]
    return rows, [*files, *(path for paths in paths_by_forecast for path in paths)]


def _build_measured_row(subject: str, simulation: Simulation, age: float, volumes: dict[str, float]) -> dict[str, Any]:
    centiles = {f"{region}_centile": centile for region, centile in simulation.compute_centiles(age, volumes).items()}
    note = " ".join(simulation.notes) if age == simulation.age else ""
    return {"subject": subject, "age": age, **build_volume_columns(volumes), **centiles, "note": note}


def _build_forecast_row(subject: str, simulation: Simulation, forecast: Forecast, path: Path) -> dict[str, Any]:
    row: dict[str, Any] = {
        "subject": subject,
        "age": simulation.age,
        "target_age": forecast.target_age,
        "diagnosis": forecast.scenario.get_diagnosis(forecast.target_age, simulation.diagnosis),
        "path": path.as_posix(),
    }
    row |= forecast.columns
    rate_factor = round(simulation.pace * forecast.scenario.rate_factor, 3)
    return row | {"scenario": forecast.scenario.name, "pace": rate_factor, "note": simulation.note(forecast)}
