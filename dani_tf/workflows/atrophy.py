"""`atrophy`: the files of one scan with prescribed regional volume changes, and of its ground truth."""

from dataclasses import asdict
from pathlib import Path

import numpy as np

from dani_tf.deformation.ground_truth import format_itk_transform
from dani_tf.models.segmenter.inference import get_segmenter_fingerprint
from dani_tf.reports.atrophy import write_atrophy_page
from dani_tf.simulation.atrophy import Atrophy, atrophy_scan
from dani_tf.simulation.atrophy_request import (
    parse_changes,
)
from dani_tf.simulation.coregistered import resolve_coregistered_paths
from dani_tf.simulation.settings import AtrophySettings
from dani_tf.workflows.runner import REPORT_NAME, Case, CaseOutputs, Workflow, run_single_case
from data_tools.dataset.outcome import Outcome
from data_tools.io.files import PathLike, compute_digest, write_text
from data_tools.io.image_reader import get_scan_name, read_file_stats, resolve_existing_path
from data_tools.io.image_writer import write_image
from data_tools.runtime.parallel import map_in_parallel


class AtrophyWorkflow(Workflow[AtrophySettings, None, Atrophy]):
    """Applies the requested regional changes to one scan."""

    command = "atrophy"
    table_name = "truth.csv"

    def __init__(self, out: PathLike, settings: AtrophySettings) -> None:
        super().__init__(out, settings)
        self.coregistered_paths = resolve_coregistered_paths(settings.also)
        self.percents = parse_changes(item.partition("=")[::2] for item in settings.change)

    def process_case(self, case: Case[None]) -> Atrophy:
        also = list(self.coregistered_paths.values())
        return atrophy_scan(case.source, self.percents, rescan=self.settings.rescan, seed=self.settings.seed, also=also)

    def write_outputs(self, case: Case[None], result: Atrophy) -> CaseOutputs:
        images = {"atrophied": result.image} | result.truth
        images |= {f"atrophied_{name}": image for name, image in zip(self.coregistered_paths, result.also, strict=True)}
        images_by_path = {Path(f"{name}.nii.gz"): image for name, image in images.items()}
        files = list(images_by_path)
        list(map_in_parallel(lambda path: write_image(images_by_path[path], self.output_directory / path), files))
        if result.pose is not None:
            files.append(Path("pose.tfm"))
            write_text(self.output_directory / files[-1], format_itk_transform(result.pose))
        after_ml = result.after
        rows = [
            {
                "region": region,
                "before_ml": _round_volume(result.before[region]),
                "after_ml": _round_volume(after_ml[region]),
                "percent": round(percent, 3) + 0.0,
            }
            for region, percent in result.percent.items()
        ]
        write_atrophy_page(
            self.output_directory / REPORT_NAME, get_scan_name(case.source), result, self.percents, files
        )
        return rows, [*files, Path(REPORT_NAME)]


def _round_volume(volume_ml: float) -> float | None:
    return None if np.isnan(volume_ml) else round(volume_ml, 5)


def atrophy(scan: PathLike, out: PathLike, settings: AtrophySettings) -> Outcome:
    """Change some regions of one scan by exact amounts, and write the image, its ground truth and `report.html`.

    Args:
        scan: A T1-weighted scan.
        out: A directory that is new, empty, or written by this function before.
        settings: The changes in percent, and the options of `dani atrophy`.

    Returns:
        The outcome, whose `path` is `truth.csv`. That has each region's millilitres before and after.

    Example:
        >>> atrophy("T1.nii.gz", "out", AtrophySettings(change=("hippocampus=-5",), rescan=True))
    """
    path = resolve_existing_path(scan)
    workflow = AtrophyWorkflow(out, settings)
    other_inputs = workflow.coregistered_paths.values()
    cache_key = compute_digest(get_segmenter_fingerprint(), asdict(settings), read_file_stats(path, *other_inputs))
    return run_single_case(workflow, Case(path.name, path, cache_key, None), other_inputs)
