"""Rebuild the bundled atlas and segmenter: python scripts/build_segmenter.py DATA WORK

After a change to the SavedModel's signatures alone, `--export_only` keeps the atlas and the weights.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
from ixi import read_ixi_cohort

from dani_tf.assets import SEGMENTER
from dani_tf.models.segmenter.augmentation.heads import LabelledHead
from dani_tf.models.segmenter.inference import HEAD_MODELS
from dani_tf.models.segmenter.network import build_segmenter
from dani_tf.models.segmenter.train import build_signatures, train_segmenter
from dani_tf.training.export import export_saved_model, restore_weights
from dani_tf.training.saved_model import METADATA_PATH
from dani_tf.training.settings import RunSettings
from data_tools.anatomy.atlas import ATLAS_FILE, build_atlas
from data_tools.cohort.cohort import Visit
from data_tools.io.files import compute_digest, write_atomically
from data_tools.io.image_reader import read_scan
from data_tools.runtime.parallel import map_in_parallel


def export_bundled_weights() -> None:
    network = build_segmenter()
    restore_weights(SEGMENTER, network.weights)
    metadata = json.loads((SEGMENTER / METADATA_PATH).read_bytes())
    export_saved_model(SEGMENTER, network.weights, build_signatures(network), lambda _: metadata)


def main(data: Path, work: Path, steps: int, start: Path | None, *, bfloat16: bool | None) -> None:
    def load_head(visit: Visit) -> LabelledHead:
        scan = read_scan(visit.path)
        to_template = HEAD_MODELS.register_scan(scan).to_template
        labels = read_scan(visit.labels).voxels.astype(np.uint8)
        rng = np.random.default_rng(int(compute_digest(visit.subject), 16))
        return LabelledHead.from_labels(scan.signal, labels, scan.grid.apply_transform(to_template), rng)

    heads = list(
        map_in_parallel(load_head, [visit for visit in read_ixi_cohort(data).visits if visit.split == "train"])
    )
    np.savez_compressed(ATLAS_FILE, percent=build_atlas((head.labels, head.grid) for head in heads))
    train_segmenter(heads, work / "run", RunSettings(steps=steps), start, bfloat16=bfloat16)
    with write_atomically(SEGMENTER) as scratch:
        shutil.copytree(work / "run" / "saved_model", scratch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("work", type=Path, nargs="?")
    parser.add_argument("--export_only", action="store_true")
    parser.add_argument("--steps", type=int, default=29_300)
    parser.add_argument("--start", type=Path, help="a segmenter whose weights initialise the run")
    parser.add_argument("--bfloat16", action="store_const", const=True, help="for a processor that computes in it")
    options = vars(parser.parse_args())
    if options.pop("export_only"):
        export_bundled_weights()
    elif options["work"]:
        main(**options)
    else:
        parser.error("give DATA and WORK, or --export_only.")
