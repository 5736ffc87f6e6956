"""The page of `atrophy`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dani_tf.analysis.brain_crop import BrainCrop, QuantisedImage
from dani_tf.reports.page import format_ml, format_signed, select_key_regions, write_page
from dani_tf.reports.viewer.scene import Frame, Scene, build_volume_overlay
from data_tools.anatomy.label_schema import REGIONS
from data_tools.preprocessing.normalisation import NormalisationTransform

if TYPE_CHECKING:
    from dani_tf.simulation.atrophy import Atrophy


def write_atrophy_page(
    path: Path, name: str, result: Atrophy, requested: Mapping[str, float], files: Sequence[Path]
) -> None:
    """Write the page of `result`. `requested` has the requested percent changes, and `files` are linked."""
    # A region name without a side applies to both sides.
    requested_by_side = {
        region: percent
        for name, percent in requested.items()
        for region in ([name] if name in REGIONS else [f"left_{name}", f"right_{name}"])
        if region in result.percent
    } | {region: percent for region, percent in requested.items() if region in result.percent}
    write_page(
        path,
        "atrophy.html",
        name=name,
        result=result,
        after=result.after,
        requested=requested_by_side,
        summary_regions=list(dict.fromkeys([*requested_by_side, *select_key_regions(result.percent)])),
        scene=_build_scene(result, requested_by_side).to_json(),
        files=files,
    )


def _build_scene(result: Atrophy, requested: Mapping[str, float]) -> Scene:
    measurement = result.measurement
    scan = measurement.scan
    labels = measurement.segmentation.labels
    normalisation = measurement.normalisation
    crop = BrainCrop.from_scan(scan, labels, normalisation)
    before = crop.extract_brain(scan.signal)
    voxels = scan.read_nifti_voxels(result.image)
    if result.pose is None:
        change = (voxels[crop.box] - scan.voxels[crop.box]) * crop.gain
        image = before
        delta = QuantisedImage.from_signed_values(change, crop.grid)
    else:
        # A rescan has a different pose and bias field, so it is encoded as a full image and not as a difference.
        rescan = scan.replace_voxels(voxels)
        rescan_labels = scan.read_nifti_voxels(result.truth["labels"])
        rescan_normalisation = NormalisationTransform.fit_to_scan(
            rescan, rescan_labels, normalisation.grid, degree=normalisation.bias_field.degree
        )
        image = (
            BrainCrop.from_scan(rescan, rescan_labels, rescan_normalisation)
            .extract_brain(rescan.signal)
            .apply_transform(result.pose)
        )
        delta = None

    baseline_captions = {region: f"{format_ml(ml)} mL" for region, ml in result.before.items() if ml > 0}
    change_captions = {region: f"{format_signed(percent, 2)}%" for region, percent in result.percent.items()}
    frames = [
        Frame("Before", before, is_simulated=scan.is_simulated, tick="Before", captions=baseline_captions),
        Frame("After", image, delta, is_simulated=True, time=1, tick="After", captions=change_captions),
    ]
    percents = 100 * (scan.read_nifti_voxels(result.truth["input_growth"])[crop.box] - 1)
    largest = max(requested, key=lambda region: abs(requested[region]), default="")
    return Scene(
        series={"": frames},
        labels=crop.extract_labels(labels),
        regions=list(result.percent),
        anatomical_grid=normalisation.grid,
        overlay=build_volume_overlay(
            "True change of volume", percents, crop.grid, covered_percent=abs(requested.get(largest, 0))
        ),
        initial_region=largest,
        initial_frame=1,
        axis="",
        labels_note="Labels stay as they are before.",
    )
