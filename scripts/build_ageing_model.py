"""Rebuild the bundled ageing model: python scripts/build_ageing_model.py PREPARED [RUN]

PREPARED is the IXI cohort, as `python scripts/ixi.py DATA PREPARED` prepares it. The network is that of RUN, from
`dani train --data=PREPARED --out=RUN --init=none --steps=1500`. Without RUN, the bundled network is kept: that is
enough after a change to the table of rates, to the segmenter or to the SavedModel's signatures.
"""

import sys
from dataclasses import replace
from pathlib import Path

from dani_tf import PreparedData, TrainSettings
from dani_tf.assets import AGEING
from dani_tf.models.ageing.metadata import ModelMetadata
from dani_tf.models.loader import load_model
from dani_tf.models.velocity_net.signatures import build_signatures
from dani_tf.models.velocity_net.train import build_generator
from dani_tf.progression.provenance import describe_published_rates
from dani_tf.progression.rate_file import load_published_rates
from dani_tf.progression.rate_fitting import compute_median_volumes
from dani_tf.training.export import export_saved_model, restore_weights

ORIGIN = (
    "This is the bundled model. How much each region changes comes from published rates. Where in a region it "
    "changes comes from a network that saw one-visit scans of healthy people in the IXI data set (CC BY-SA 3.0)."
)
# k in the weight T^2 / (T^2 + k) of T years of history. It is the square of the error of measuring a brain twice
# (0.8%) over the spread between healthy subjects (0.5% a year), which is 2.6, and rounded up for caution.
HISTORY_NOISE = 4.0


def apply_published_rates(metadata: ModelMetadata, data: PreparedData) -> ModelMetadata:
    rates = load_published_rates()
    return replace(
        metadata,
        origin=ORIGIN,
        rate_table=rates,
        median_ml=compute_median_volumes(data.group_by_subject("train")),
        rate_factor_model=replace(metadata.rate_factor_model, history_noise=HISTORY_NOISE),
        provenance=describe_published_rates(rates.diagnoses),
        prior_name="published group rates",
    )


def main(prepared: Path, run: Path | None = None) -> None:
    data = PreparedData.open(prepared)
    source = load_model(run)
    settings = TrainSettings(**source.metadata.settings)
    metadata = replace(
        ModelMetadata.from_cohort(data, settings), steps=source.metadata.steps, minutes=source.metadata.minutes
    )
    metadata = apply_published_rates(metadata, data)
    generator = build_generator(metadata, settings)
    restore_weights(source.directory, generator.weights)
    export_saved_model(AGEING, generator.weights, build_signatures(metadata, generator), lambda _: metadata.to_json())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
