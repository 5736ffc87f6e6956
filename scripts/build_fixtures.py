"""Write small stored files for later releases to open: python scripts/build_fixtures.py slices|heads OUTPUT_DIRECTORY

Run both parts once for each new format version. The slices go in `tests/fixtures/format_N`, and the heads, archived
by tar, in `tests/fixtures/heads_format_N.tar.xz`. The fixtures of a released version must never be written again. Only
the documented API is used, so that an earlier release can run this script.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd
import tensorflow as tf

import dani_tf

TINY_TRAINING: dict[str, Any] = {"batch_size": 2, "require_learning": False}


def prepare_phantoms(table: Path, splits: list[str], output_directory: Path, *, aligned: bool) -> Path:
    """Prepare one row of the phantom `table` for each of `splits`. Returns a copy of the last subject's first scan."""
    rows = pd.read_csv(table, nrows=len(splits)).assign(split=splits)
    rows.to_csv(table, index=False)
    dani_tf.prepare(dani_tf.read_cohort(table), output_directory / "data", dani_tf.PrepareSettings(aligned=aligned))
    scan = table.parent / rows.drop_duplicates("subject")["path"].iloc[-1]
    return Path(shutil.copy(scan, output_directory / "scan.nii.gz"))


def read_first_image(data_directory: Path, split: str) -> np.ndarray:
    """The first uint8 image of `split`, read from its TFRecords as docs/formats.md describes them."""
    shape = json.loads((data_directory / "manifest.json").read_bytes())["space"]["grid"]["shape"]
    records = [
        next(iter(tf.data.TFRecordDataset(path))) for path in sorted((data_directory / split).glob("*.tfrecord"))
    ]
    slices = [tf.io.parse_single_example(record, {"image": tf.io.FixedLenFeature((), tf.string)}) for record in records]
    return np.reshape([tf.io.decode_raw(features["image"], tf.uint8) for features in slices], shape)


def build_slices(work_directory: Path, output_directory: Path) -> dict[str, Any]:
    """Write prepared slices and a run of each network. Returns the results that they must keep giving."""
    table = dani_tf.phantom(work_directory, dani_tf.PhantomSettings(subjects=6, visits=2, form="slice"))
    scan = prepare_phantoms(table, ["train"] * 10 + ["test"] * 2, output_directory, aligned=True)
    data, ageing, denoiser, gan = (output_directory / name for name in ("data", "ageing", "denoiser", "synthesis"))
    dani_tf.train(data, ageing, dani_tf.TrainSettings(steps=40, width=2, weight_b=0, **TINY_TRAINING))
    dani_tf.train_denoiser(data, denoiser, dani_tf.DenoiserSettings(steps=10, width=4, **TINY_TRAINING))
    dani_tf.train_synthesizer(data, gan, dani_tf.SynthesisSettings(steps=10, width=1, **TINY_TRAINING))
    synthesizer = dani_tf.Synthesizer.load(gan)
    simulation = dani_tf.simulate_scan(scan, age=70, diagnosis="CN", model=ageing, years=[8], extrapolate=True)
    return {
        "stored": read_first_image(data, "test"),
        "ageing": simulation.forecasts[0].image.get_fdata(dtype=np.float32),
        "denoiser": dani_tf.denoise_scan(scan, model=denoiser).get_fdata(dtype=np.float32),
        "latents": synthesizer.latents(1),
        "synthesis": synthesizer.draw(synthesizer.latents(1)),
    }


def build_heads(work_directory: Path, output_directory: Path) -> dict[str, Any]:
    """Write prepared whole heads and an ageing run with a table of rates. Returns that model's forecast."""
    table = dani_tf.phantom(work_directory, dani_tf.PhantomSettings(subjects=2, visits=2))
    scan = prepare_phantoms(table, ["train"] * 3, output_directory, aligned=False)
    data, ageing = output_directory / "data", output_directory / "ageing"
    dani_tf.train(data, ageing, dani_tf.TrainSettings(steps=4, width=2, weight_b=0, **TINY_TRAINING))
    simulation = dani_tf.simulate_scan(scan, age=70, diagnosis="AD", model=ageing, years=[4], extrapolate=True)
    (forecast,), ((_, measured_ml),) = simulation.forecasts, simulation.measured
    return {
        "stored": read_first_image(data, "train")[::4],
        "change": (forecast.image.get_fdata() - nib.load(scan).get_fdata())[::3, ::3, ::3].astype(np.float16),
        "regions": list(forecast.volumes),
        "volume_ratios": [ml / measured_ml[region] for region, ml in forecast.volumes.items()],
    }


BUILDERS = {"slices": build_slices, "heads": build_heads}


def main(part: str, output_directory: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "out")
        np.savez_compressed(results / "expected.npz", **BUILDERS[part](Path(scratch, "phantom"), results))
        shutil.copytree(results, output_directory, ignore=shutil.ignore_patterns("logs", ".locks", "*.html"))
    for path in output_directory.rglob("*"):
        if path.suffix in (".json", ".csv", ".txt"):
            path.write_text(path.read_text().replace(scratch, "/study"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=BUILDERS)
    parser.add_argument("output_directory", type=Path)
    main(**vars(parser.parse_args()))
