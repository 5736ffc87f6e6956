"""The page of `measure` for one scan."""

from collections.abc import Sequence
from pathlib import Path

from dani_tf.analysis.brain_crop import MASK_MARGIN_MM, BrainCrop
from dani_tf.analysis.measurement import Measurement
from dani_tf.reports.label_colours import LABEL_COLOURS
from dani_tf.reports.page import Row, format_ml, select_key_regions, write_page
from dani_tf.reports.viewer.scene import Frame, Scene, locate_qc_flags


def write_measurement_page(
    path: Path, name: str, measurement: Measurement, rows: Sequence[Row], *, in_cohort: bool
) -> None:
    """Write the scan with its labels, its quality-control notes, and its `rows` of `volumes.csv`."""
    by_region = {row["region"]: row for row in rows}
    write_page(
        path,
        "measurement.html",
        name=name,
        is_in_cohort=in_cohort,
        measurement=measurement,
        scene=_build_scene(measurement).to_json(),
        rows=rows,
        summary_rows=[by_region[region] for region in select_key_regions(by_region)],
        colours={row["region"]: "#" + LABEL_COLOURS[row["label"]].tobytes().hex() for row in rows if row["label"]},
    )


def _build_scene(measurement: Measurement) -> Scene:
    labels = measurement.segmentation.labels
    anatomical_grid = measurement.normalisation.grid
    crop = BrainCrop.from_scan(measurement.scan, labels, measurement.normalisation, margin_mm=MASK_MARGIN_MM)
    captions = {region: f"{format_ml(ml)} mL" for region, ml in measurement.volumes.items() if ml > 0}
    for region, centile in measurement.centiles.items():
        captions[region] += f", centile {centile:.1f}"
    frame = Frame(
        "", crop.extract_brain(measurement.scan.signal), is_simulated=measurement.scan.is_simulated, captions=captions
    )
    locations = locate_qc_flags(measurement.qc_flags, anatomical_grid)
    return Scene(
        {"": [frame]}, crop.extract_labels(labels), list(measurement.volumes), anatomical_grid, locations=locations
    )
